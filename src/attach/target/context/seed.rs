//! Gives each re-run the same hash seed.
//!
//! Interpreters and Rust programs seed their hash tables from `getrandom`, and then no two runs
//! take the same path through a lookup. Such a request is told by its shape: it asks for 16 to 32
//! bytes and must not block. Key material is asked for with a call that may block, and is left
//! alone.
//!
//! Only the first such request of each thread is answered, and the first again after an exec. Rust
//! asks once in each thread. A program that asks again may be looking for a name that is not taken,
//! and would never find one.
//!
//! Since Linux 6.11 the vDSO has a `getrandom` that makes no system call, and glibc 2.41 and Go use
//! it where they find it. So it is hidden from them.

use super::changes::Changes;
use super::vdso::hide_in_vdso;
use crate::attach::target::memory::Memory;
use crate::probe::Syscall;
use rustc_hash::FxHashSet;
use std::io;
use std::ops::RangeInclusive;

/// Rust asks for 16 bytes, and CPython for 24.
const SEED_BYTES: RangeInclusive<u64> = 16..=32;

#[derive(Default)]
pub struct Seeder {
    /// The threads that have had their seed.
    seeded: FxHashSet<i32>,
}

impl Seeder {
    /// For a process that is stopped at the end of an exec.
    pub fn exec(&mut self, changes: &Changes, pid: i32) -> io::Result<()> {
        if changes.hash_seed.is_none() {
            return Ok(());
        }
        self.seeded.remove(&pid);
        hide_in_vdso(pid, &["getrandom"])
    }

    /// Replaces the answer if `call` asked for a hash seed. The thread is stopped at its exit.
    pub fn overrule(&mut self, changes: &Changes, tid: i32, call: &Syscall) -> io::Result<()> {
        let Some(seed) = &changes.hash_seed else {
            return Ok(());
        };
        if !is_request_for_seed(call) || !self.seeded.insert(tid) {
            return Ok(());
        }
        tracing::debug!(tid, "giving the thread the fixed hash seed");
        let [addr, len, ..] = call.arguments;
        Memory::open(tid)?.write(addr, &seed[..len as usize])
    }
}

fn is_request_for_seed(call: &Syscall) -> bool {
    let [_, len, flags, ..] = call.arguments;
    let never_blocks = flags as u32 & (libc::GRND_NONBLOCK | libc::GRND_INSECURE) != 0;
    call.number == libc::SYS_getrandom as u64
        && never_blocks
        && SEED_BYTES.contains(&len)
        && call.result == Some(len as i64)
}
