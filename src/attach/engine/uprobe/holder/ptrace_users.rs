//! Finds the programs that use ptrace on themselves or on their children.
//!
//! A thread has at most one tracer, so being held would break such a program: a debugger could not
//! start its subject, a crash reporter could not read its parent, and LeakSanitizer would fail at
//! exit. Nothing can stop a thread on its way into `ptrace` without a cost to each system call on
//! the machine. So a process is let go as soon as it loads code that may make the call.

use crate::base::procfs;
use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSymbol, ReadCache};
use std::fs::File;

/// What an instrumented program calls to start a runtime that includes LeakSanitizer.
const LEAK_CHECKER_ENTRIES: [&[u8]; 2] = [b"__asan_init", b"__lsan_init"];

/// Whether a module calls `ptrace`, or is a runtime that makes that call by itself.
pub fn uses_ptrace<'data>(elf: &impl Object<'data>) -> bool {
    // A shared C library defines `ptrace` whether or not anything calls it. A static program has
    // it only if something does.
    let is_static = elf.dynamic_symbols().next().is_none();
    for symbol in elf.dynamic_symbols().chain(elf.symbols()) {
        let name = symbol.name_bytes().unwrap_or_default();
        if name == b"ptrace" && (is_static || symbol.is_undefined()) {
            return true;
        }
        if LEAK_CHECKER_ENTRIES.contains(&name) && !symbol.is_undefined() {
            return true;
        }
    }
    false
}

/// For a process whose libraries we shall not see: whether its program uses ptrace, or will load
/// a runtime that does.
pub fn program_uses_ptrace(pid: i32) -> bool {
    let Ok(file) = File::open(procfs::path(pid, "exe")) else {
        return false;
    };
    let contents = ReadCache::new(file);
    let Ok(elf) = ElfFile64::<LittleEndian, _>::parse(&contents) else {
        return false;
    };
    elf.dynamic_symbols().any(|symbol| {
        let name = symbol.name_bytes().unwrap_or_default();
        name == b"ptrace" || LEAK_CHECKER_ENTRIES.contains(&name)
    })
}
