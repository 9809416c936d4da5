//! Gives each re-run the same hash seed.
//!
//! Interpreters and Rust programs seed their hash tables from `getrandom`, and then no two runs take the same path
//! through a lookup. Such a request is told by its shape: it is the process's first of 16 to 32 bytes that must not
//! block. Key material is asked for with a call that may block, and is left alone.

use super::Changes;
use crate::attach::target::memory::Memory;
use crate::probe::Syscall;
use rustc_hash::FxHashSet;
use std::io;

#[derive(Default)]
pub struct Seeder {
    seeded: FxHashSet<i32>,
}

impl Seeder {
    /// For a process that is stopped at the exit of `call`.
    pub fn overrule(&mut self, changes: &Changes, pid: i32, call: &Syscall) -> io::Result<()> {
        let [addr, len, flags, ..] = call.arguments;
        let never_blocks = flags as u32 & (libc::GRND_NONBLOCK | libc::GRND_INSECURE) != 0;
        let is_for_table =
            call.number == libc::SYS_getrandom as u64 && never_blocks && (16..=32).contains(&len);
        match changes.hash_seed {
            Some(seed)
                if is_for_table && call.result == Some(len as i64) && self.seeded.insert(pid) =>
            {
                Memory::open(pid)?.write(addr, &seed[..len as usize])
            }
            _ => Ok(()),
        }
    }
}
