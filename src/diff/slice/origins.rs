//! Says whether a system call is where the cause came in.

use super::task::TaskRun;
use crate::base::{Bytes, Pair};
use crate::trace::context::{ContextItem, InputCall};
use crate::trace::steps::SteppedCall;

/// How likely it is that a difference in a call's answer is the origin.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Relevance {
    /// Any two runs differ in it, as in a pid, an address or random bytes.
    Noise,
    Other,
    /// It tells what another process of the run did, and can be followed into that.
    OtherProcess,
    /// It shows the cause. If none is known, every answer that is not noise counts as this.
    Cause,
}

/// `offsets` are those of the differing byte within what each call received.
pub fn relevance(
    tasks: Pair<&TaskRun>,
    calls: Pair<Option<usize>>,
    offsets: Pair<u32>,
    cause: &[ContextItem],
) -> Relevance {
    let mut highest = Relevance::Noise;
    for side in crate::base::Side::BOTH {
        if let Some(index) = calls[side] {
            let call = tasks[side].system_call(index);
            highest = highest.max(relevance_of(call, offsets[side], cause));
        }
    }
    highest
}

fn relevance_of(call: &SteppedCall, offset: u32, cause: &[ContextItem]) -> Relevance {
    if call.number == libc::SYS_execve && call.position == 0 {
        return relevance_at_start(call, offset, cause);
    }
    let name = crate::arch::syscalls::name(call.number);
    let is_shown = |item: &ContextItem| match (item, &call.input) {
        (ContextItem::Syscall(cause), _) if *cause == name => true,
        // The argument or variable may only name the file whose contents are the cause.
        (ContextItem::Argument(_) | ContextItem::Variable(_), Some(input)) => {
            input.call == InputCall::Read && !input.names_descriptor() && !input.is_volatile()
        }
        (ContextItem::File(_), _) if call.number == libc::SYS_getdents64 => true,
        (ContextItem::File(_), _) if call.number == libc::SYS_mmap => !call.received.is_empty(),
        // The file was opened before the exec.
        (ContextItem::File(_), Some(input)) if input.fd == Some(libc::STDIN_FILENO) => true,
        (_, Some(input)) => input.reveals(item),
        (_, None) => false,
    };
    if cause.iter().any(is_shown) {
        return Relevance::Cause;
    }
    match &call.input {
        Some(input) if input.is_volatile() => Relevance::Noise,
        Some(input) if input.call == InputCall::Wait => Relevance::OtherProcess,
        Some(_) if cause.is_empty() => Relevance::Cause,
        Some(input) if input.call == InputCall::Read && input.errno.is_none() => {
            Relevance::OtherProcess
        }
        Some(_) => Relevance::Other,
        None => Relevance::Noise,
    }
}

fn relevance_at_start(exec: &SteppedCall, offset: u32, cause: &[ContextItem]) -> Relevance {
    let text = string_at(exec, offset).unwrap_or_default();
    let is_shown = |item: &ContextItem| match item {
        ContextItem::Variable(name) => text.split_variable().0 == &name[..],
        ContextItem::Argument(_) => !is_in_environment(exec, offset),
        _ => false,
    };
    if cause.is_empty() || cause.iter().any(is_shown) {
        Relevance::Cause
    } else {
        Relevance::Other
    }
}

/// Whether a byte of what an exec left on the stack lies in a variable.
fn is_in_environment(exec: &SteppedCall, offset: u32) -> bool {
    let Some(region) = exec.received.first() else {
        return false;
    };
    // The count of the arguments, their pointers and a null pointer come before those of the variables.
    let (words, _) = region.bytes.as_chunks();
    let mut words = words.iter().map(|&word| u64::from_ne_bytes(word));
    let count = words.next().unwrap_or_default() as usize;
    let variables = words.skip(count.saturating_add(1));
    let mut starts = variables.take_while(|&pointer| pointer != 0);
    starts.any(|pointer| {
        let start = pointer.wrapping_sub(region.range.start) as usize;
        let before = region.bytes.get(start..offset as usize);
        before.is_some_and(|before| !before.contains(&0))
    })
}

/// The argument or variable that holds a byte of what an exec left on the stack. `None` if the byte
/// is in none, but among the pointers to them.
pub fn string_at(exec: &SteppedCall, offset: u32) -> Option<Bytes> {
    let region = exec.received.first()?;
    let (words, _) = region.bytes.as_chunks();
    let first_string = u64::from_ne_bytes(*words.get(1)?).checked_sub(region.range.start)?;
    let strings = region.bytes.get(first_string as usize..)?;
    let (before, after) =
        strings.split_at_checked(u64::from(offset).checked_sub(first_string)? as usize)?;
    let head = before.rsplit(|&byte| byte == 0).next()?;
    let tail = after.split(|&byte| byte == 0).next()?;
    Some(Bytes([head, tail].concat()))
}
