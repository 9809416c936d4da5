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
    let given = item_at(exec, offset);
    let is_shown = |item: &ContextItem| match (item, &given) {
        (ContextItem::Variable(_), _) => given.as_ref() == Some(item),
        // An added argument moves the later ones, and changes their count.
        (ContextItem::Argument(_), given) => !matches!(given, Some(ContextItem::Variable(_))),
        _ => false,
    };
    if cause.is_empty() || cause.iter().any(is_shown) {
        Relevance::Cause
    } else {
        Relevance::Other
    }
}

/// Which argument or variable holds a byte of what an exec left on the stack.
pub fn item_at(exec: &SteppedCall, offset: u32) -> Option<ContextItem> {
    let region = exec.received.first()?;
    let holds_it = |pointer: u64| {
        let start = pointer.wrapping_sub(region.range.start) as usize;
        let before = region.bytes.get(start..offset as usize);
        before.is_some_and(|before| !before.contains(&0))
    };
    // After the count come the pointers to the arguments and to the variables, each list with a null.
    let (words, _) = region.bytes.as_chunks();
    let mut words = words.iter().skip(1).map(|&word| u64::from_ne_bytes(word));
    if let Some(index) = words.by_ref().take_while(|&it| it != 0).position(holds_it) {
        return Some(ContextItem::Argument(index));
    }
    words.take_while(|&it| it != 0).find(|&it| holds_it(it))?;
    let entry = string_at(exec, offset)?;
    Some(ContextItem::Variable(entry.split_variable().0.into()))
}

/// The text of the argument or variable that holds a byte of what an exec left on the stack. `None` if the byte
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
