//! Makes a process use system calls in place of functions of the vDSO.

use crate::attach::target::memory::Memory;
use crate::base::procfs;
use std::io;

/// Hides the functions whose names end in one of `endings`, in a process that is stopped at the end
/// of an exec. Their names are changed in its own copy of the vDSO, so its runtime does not find
/// them, and does as it would on an older kernel.
pub fn hide_in_vdso(pid: i32, endings: &[&str]) -> io::Result<()> {
    let maps = procfs::maps(pid)?;
    let Some(vdso) = maps.iter().find(|map| map.name == "[vdso]") else {
        return Ok(());
    };
    let memory = Memory::open(pid)?;
    let image = memory.bytes(vdso.range.clone())?;
    for ending in endings {
        for offset in memchr::memmem::find_iter(&image, &format!("{ending}\0")) {
            tracing::debug!(pid, ending, "hiding a function of the vDSO");
            let addr = vdso.range.start + offset as u64;
            memory.write(addr, ending.to_uppercase().as_bytes())?;
        }
    }
    Ok(())
}
