//! Writes a swapped file's mode, owner, size, time or link over what the kernel has answered.

use super::thread::{CallInProgress, CallingThread};
use crate::attach::target::context::FileSwap;
use std::io;
use std::mem::offset_of;

const NANOS_PER_SECOND: i64 = 1_000_000_000;

/// The offsets of the fields in the answer of one call. The low 16 bits of the mode, and the low 32
/// of the nanoseconds, are all that is written of those.
struct StatusLayout {
    argument: usize,
    mode: usize,
    user: usize,
    group: usize,
    size: usize,
    seconds: usize,
    nanos: usize,
}

fn layout_of(number: i64) -> Option<StatusLayout> {
    let stat = |argument| StatusLayout {
        argument,
        mode: offset_of!(libc::stat, st_mode),
        user: offset_of!(libc::stat, st_uid),
        group: offset_of!(libc::stat, st_gid),
        size: offset_of!(libc::stat, st_size),
        seconds: offset_of!(libc::stat, st_mtime),
        nanos: offset_of!(libc::stat, st_mtime_nsec),
    };
    match number {
        libc::SYS_fstat => Some(stat(1)),
        libc::SYS_newfstatat => Some(stat(2)),
        libc::SYS_statx => Some(StatusLayout {
            argument: 4,
            mode: offset_of!(libc::statx, stx_mode),
            user: offset_of!(libc::statx, stx_uid),
            group: offset_of!(libc::statx, stx_gid),
            size: offset_of!(libc::statx, stx_size),
            seconds: offset_of!(libc::statx, stx_mtime.tv_sec),
            nanos: offset_of!(libc::statx, stx_mtime.tv_nsec),
        }),
        _ => None,
    }
}

pub fn is_status_call(number: i64) -> bool {
    layout_of(number).is_some()
}

/// At the exit of a successful call about the file of `swap`.
pub fn overwrite(thread: &CallingThread, call: &CallInProgress, swap: &FileSwap) -> io::Result<()> {
    let Some(layout) = layout_of(call.number) else {
        return Ok(());
    };
    let addr = |offset: usize| call.arguments[layout.argument].wrapping_add(offset as u64);
    let write = |offset, bytes: &[u8]| thread.memory.write(addr(offset), bytes);
    let mut old_mode = [0; 2];
    thread.memory.read(addr(layout.mode), &mut old_mode)?;
    let kind = u32::from(u16::from_ne_bytes(old_mode)) & libc::S_IFMT;
    // The swapped values are those of what a link leads to.
    if kind == libc::S_IFLNK {
        return Ok(());
    }
    if let Some(mode) = swap.mode {
        let whole = kind | (mode & !libc::S_IFMT);
        write(layout.mode, &(whole as u16).to_ne_bytes())?;
    }
    if let Some(owner) = swap.owner {
        write(layout.user, &owner.user.to_ne_bytes())?;
        write(layout.group, &owner.group.to_ne_bytes())?;
    }
    if let Some(size) = swap.size {
        write(layout.size, &size.to_ne_bytes())?;
    }
    if let Some(nanos) = swap.modified {
        let fraction = nanos.rem_euclid(NANOS_PER_SECOND) as u32;
        write(
            layout.seconds,
            &nanos.div_euclid(NANOS_PER_SECOND).to_ne_bytes(),
        )?;
        write(layout.nanos, &fraction.to_ne_bytes())?;
    }
    Ok(())
}

/// At the entry of a `readlinkat`: has it answer with `text`.
pub fn answer_link(thread: &CallingThread, call: &mut CallInProgress, text: &[u8]) {
    let [_, _, addr, room, ..] = call.arguments;
    let text = &text[..text.len().min(room as usize)];
    match thread.memory.write(addr, text) {
        Ok(()) => call.skip(text.len() as i64),
        Err(_) => call.fail(libc::EFAULT),
    }
}
