//! Keeping our mappings from using up the program's limits on memory.
//!
//! What we map into a process counts towards its `RLIMIT_AS`, and `mlockall` weighs it against
//! `RLIMIT_MEMLOCK`. Most programs never come near those, so we do not hold back beforehand. If the
//! kernel refuses the program memory that it would have got without us, we give ours up and have it
//! try again, before it has seen the failure. That means going back to traps, and if even their slots
//! are too much, letting the process go.

use super::task::Task;
use super::tracer::Tracer;
use crate::arch::{self, PAGE_BYTES};
use crate::base::procfs;
use crate::probe::Syscall;
use ::procfs::FromRead;
use ::procfs::process::{LimitValue, Limits};

const REASON: &str = "our memory would exceed the program's limit";

/// Memory that the kernel has refused.
#[derive(Clone, Copy, Debug)]
enum RefusedMemory {
    /// This many more bytes of address space.
    Mapping(u64),
    /// Locking all that is mapped.
    LockingAll,
}

/// At the exit of any call. Returns whether it has failed because of us, and must be made again.
pub fn give_way_to_call(tracer: &mut Tracer, task: &Task, call: &Syscall, result: i64) -> bool {
    let [addr, len, new_len, ..] = call.arguments;
    let is_out_of_memory = arch::syscalls::error_number(result) == Some(libc::ENOMEM);
    let refused = match call.number as i64 {
        // It fails by returning the old end of the heap.
        libc::SYS_brk if addr > result as u64 => RefusedMemory::Mapping(addr - result as u64),
        _ if !is_out_of_memory => return false,
        libc::SYS_mmap => RefusedMemory::Mapping(len),
        libc::SYS_mremap => RefusedMemory::Mapping(new_len.saturating_sub(len)),
        // The size is not among its arguments.
        libc::SYS_shmat => RefusedMemory::Mapping(0),
        libc::SYS_mlockall => RefusedMemory::LockingAll,
        _ => return false,
    };
    give_way(tracer, task, refused)
}

/// For a thread that has faulted at `addr`. Returns whether its stack could not grow because of us,
/// so that it must try again.
pub fn give_way_to_stack(tracer: &mut Tracer, task: &Task, addr: u64) -> bool {
    // Some programs fault all the time, so the cheaper test comes first.
    let Some(room) = room_left(task.tid, RefusedMemory::Mapping(0)) else {
        return false;
    };
    let maps = procfs::maps(task.tid).unwrap_or_default();
    let Some(above) = maps.iter().find(|map| map.range.end > addr) else {
        return false;
    };
    let growth = above
        .range
        .start
        .saturating_sub(addr)
        .next_multiple_of(PAGE_BYTES);
    above.name == "[stack]"
        && i128::from(growth) > room.max(0)
        && give_way(tracer, task, RefusedMemory::Mapping(growth))
}

/// Has our memory unmapped before the task runs again, if that makes room for what was refused.
fn give_way(tracer: &mut Tracer, task: &Task, refused: RefusedMemory) -> bool {
    // A vforked child cannot be made to wait for the other tasks of its space.
    if task.is_vforked {
        return false;
    }
    let Some(room) = room_left(task.tid, refused) else {
        return false;
    };
    let mut space = task.space.borrow_mut();
    let for_copies = i128::from(space.patcher.bytes_for_copies());
    let in_all = i128::from(space.patcher.mapped_bytes());
    // If the copies' memory is still there after an earlier fallback, it could not be unmapped.
    let can_drop_copies = space.patcher.copies.traps_only.is_none() || space.gathering.is_some();
    tracing::debug!(?refused, %room, %for_copies, %in_all, "the program is refused memory");
    if can_drop_copies && for_copies > 0 && room + for_copies >= 0 {
        space.fall_back_to_traps(REASON);
        return true;
    }
    drop(space);
    if room < 0 && room + in_all >= 0 {
        tracer
            .output
            .give_up_on(task, format!("{REASON}; raise that, or select fewer lines"));
        return true;
    }
    false
}

/// How far the process would be below its limit with what was refused, or `None` if it has no limit.
fn room_left(tid: i32, refused: RefusedMemory) -> Option<i128> {
    let limits = Limits::from_file(procfs::path(tid, "limits")).ok()?;
    let (limit, wanted) = match refused {
        RefusedMemory::Mapping(bytes) => (limits.max_address_space, bytes),
        RefusedMemory::LockingAll => (limits.max_locked_memory, 0),
    };
    let LimitValue::Value(limit) = limit.soft_limit else {
        return None;
    };
    let mapped = procfs::status(tid)?.vmsize? * 1024;
    let wanted = wanted.checked_next_multiple_of(PAGE_BYTES)?;
    Some(i128::from(limit) - i128::from(mapped) - i128::from(wanted))
}

/// At the exit of a call that has succeeded. `mlockall` has locked our memory too, which would leave
/// the program less to lock later.
pub fn after_syscall(tracer: &mut Tracer, task: &Task, call: &Syscall) {
    if call.number as i64 == libc::SYS_mlockall && task.space.borrow().patcher.has_mappings() {
        // At worst it stays locked.
        let _ = task
            .injectable(&mut tracer.stops)
            .inject(|injector| task.space.borrow().patcher.unlock_all(injector));
    }
}
