//! The system calls that change a process's mappings, and what they mean for our patches.
//!
//! A call can drop, move or replace pages that hold our traps, or make them writable so that the
//! program can change them. No thread may run until memory and our books agree again. So the other
//! threads are paused at such a call's entry, and at its exit the space is refreshed: every copy is
//! taken out, and the traps are planted afresh from what memory then holds.

use super::arming;
use super::space::Purpose;
use super::task::Task;
use super::tracer::Tracer;
use crate::arch::{self, PAGE_BYTES};
use crate::probe::Syscall;
use crate::trace::note::{Mapping, Note};
use std::{io, ops::Range};

/// The advice for `madvise` that discards the contents of private pages.
const DISCARDING: [i32; 4] = [
    libc::MADV_DONTNEED,
    libc::MADV_DONTNEED_LOCKED,
    libc::MADV_FREE,
    libc::MADV_REMOVE,
];

fn pages(addr: u64, len: u64) -> Range<u64> {
    let len = len.checked_next_multiple_of(PAGE_BYTES).unwrap_or(u64::MAX);
    addr..addr.saturating_add(len)
}

fn has(flags: u64, flag: i32) -> bool {
    flags & flag as u64 != 0
}

/// The addresses whose contents or protection a call may change. Unused ranges are empty.
fn affected(call: &Syscall) -> [Range<u64>; 2] {
    let [addr, len, third, fourth, fifth, _] = call.arguments;
    let named = pages(addr, len);
    match call.number as i64 {
        libc::SYS_munmap | libc::SYS_mprotect | libc::SYS_pkey_mprotect => [named, 0..0],
        libc::SYS_mmap if has(fourth, libc::MAP_FIXED) => [named, 0..0],
        libc::SYS_madvise if DISCARDING.contains(&(third as i32)) => [named, 0..0],
        libc::SYS_mremap if has(fourth, libc::MREMAP_FIXED) => [named, pages(fifth, third)],
        libc::SYS_mremap => [named, 0..0],
        _ => [0..0, 0..0],
    }
}

/// Whether a call unmaps only whole modules among those that it touches, as `dlclose` does.
fn unloads_modules(task: &Task, call: &Syscall) -> bool {
    if call.number as i64 != libc::SYS_munmap {
        return false;
    }
    let [range, _] = affected(call);
    let space = task.space.borrow();
    let mut unloads = false;
    for module in &space.patcher.traps.modules {
        let whole = &module.mapped.range;
        if range.start <= whole.start && whole.end <= range.end {
            unloads = true;
        } else if module.has_code_in(&range) {
            return false;
        }
    }
    unloads
}

/// Whether a call may change code that has sites, and leave its module loaded.
fn touches_code(task: &Task, call: &Syscall) -> bool {
    let touches = |range: &Range<u64>| task.space.borrow().patcher.has_code_in(range);
    affected(call).iter().any(touches) && !unloads_modules(task, call)
}

/// At the entry of any call.
pub fn entered(tracer: &mut Tracer, task: &Task, call: &Syscall) -> io::Result<()> {
    if touches_code(task, call) {
        tracer.pause_others(task)?;
        tracer.focus = Some(task.tid);
    }
    Ok(())
}

/// At the exit of any call.
pub fn exited(tracer: &mut Tracer, task: &mut Task, call: &Syscall, result: i64) -> io::Result<()> {
    // Even a call that fails may have changed some of its pages.
    if touches_code(task, call) {
        tracing::debug!(
            tid = task.tid,
            call.number,
            "a call has touched code with sites"
        );
        let mut space = task.space.borrow_mut();
        for range in affected(call) {
            space.patcher.mark_stale(&range);
        }
        space.request(Purpose::Refresh);
    }
    if arch::syscalls::is_error(result) {
        return arm_new_code(tracer, task);
    }
    let [addr, len, third, ..] = call.arguments;
    let result = result as u64;
    match call.number as i64 {
        libc::SYS_mmap => {
            note_new_file(task, call, result);
            note_mapping(tracer, task, result..result.saturating_add(len), "");
        }
        libc::SYS_mremap => note_mapping(tracer, task, result..result.saturating_add(third), ""),
        libc::SYS_brk => {
            let old_end = task.process.borrow_mut().program_break.replace(result);
            note_mapping(tracer, task, old_end.unwrap_or(result)..result, "[heap]");
        }
        libc::SYS_munmap => {
            task.space
                .borrow_mut()
                .mapped_files
                .remove(&pages(addr, len));
            let is_in_module = task.space.borrow().patcher.traps.module_at(addr).is_some();
            if is_in_module || unloads_modules(task, call) {
                arming::update_modules(tracer, task)?;
            }
        }
        libc::SYS_mprotect | libc::SYS_pkey_mprotect => {
            // A loader may map a file first and make it executable afterwards, and then run it at once.
            let range = pages(addr, len);
            if has(third, libc::PROT_EXEC) && task.space.borrow().mapped_files.has_any_of(&range) {
                task.new_code = Some(addr);
                arming::update_modules(tracer, task)?;
            }
        }
        libc::SYS_shmat | libc::SYS_ftruncate | libc::SYS_madvise => arm_new_code(tracer, task)?,
        _ => return arm_new_code(tracer, task),
    }
    task.space.borrow().patcher.copies.forget_bad_pages();
    Ok(())
}

/// A loader maps all of a file's segments in a row, and makes some other call before it runs any.
fn arm_new_code(tracer: &mut Tracer, task: &mut Task) -> io::Result<()> {
    if let Some(addr) = task.new_code
        && !arming::add_one_module(tracer, task, addr)?
    {
        arming::update_modules(tracer, task)?;
    }
    Ok(())
}

fn note_new_file(task: &mut Task, call: &Syscall, addr: u64) {
    let [_, len, protection, flags, ..] = call.arguments;
    if has(flags, libc::MAP_ANONYMOUS) || has(flags, libc::MAP_SHARED) {
        return;
    }
    task.space.borrow_mut().mapped_files.add(pages(addr, len));
    if has(protection, libc::PROT_EXEC) {
        let module = task
            .space
            .borrow()
            .mapped_files
            .around(addr)
            .unwrap_or_default();
        task.has_scattered_code |= task
            .new_code
            .is_some_and(|earlier| !module.contains(&earlier));
        task.new_code = Some(addr);
    } else if has(flags, libc::MAP_FIXED) {
        // The last segment of a load that was under way when we attached.
        task.new_code.get_or_insert(addr);
    }
}

fn note_mapping(tracer: &mut Tracer, task: &Task, range: Range<u64>, name: &str) {
    if !range.is_empty() {
        let mapping = Mapping {
            start: range.start,
            end: range.end,
            name: name.to_owned(),
        };
        tracer.output.note(task, Note::Mapped(vec![mapping]));
    }
}
