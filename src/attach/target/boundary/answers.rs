//! Reads and overwrites the fields of `AnswerField` at the exit of a successful call.

use super::thread::{CallInProgress, CallingThread};
use crate::attach::target::context::AnswerSwap;
use crate::base::Bytes;
use crate::trace::context::{AnswerField, AnswerPlace};
use std::collections::BTreeMap;
use std::io;

/// The address and the length of a field that lies in memory.
fn span(field: &AnswerField, call: &CallInProgress, result: i64) -> Option<(u64, usize)> {
    match field.place {
        AnswerPlace::Result => None,
        AnswerPlace::Field {
            argument,
            offset,
            len,
        } => Some((call.arguments[argument].wrapping_add(offset as u64), len)),
        AnswerPlace::Buffer { argument } => Some((call.arguments[argument], result as usize)),
    }
}

pub fn read(thread: &CallingThread, call: &CallInProgress, result: i64) -> BTreeMap<String, Bytes> {
    let mut answers = BTreeMap::new();
    for field in AnswerField::of_call(call.number) {
        let raw = match span(field, call, result) {
            Some((addr, len)) => thread.bytes(addr, len),
            None => Some(result.to_le_bytes().to_vec()),
        };
        if let Some(raw) = raw {
            answers.insert(field.name.to_owned(), AnswerField::trimmed(&raw));
        }
    }
    answers
}

pub fn overwrite(
    thread: &mut CallingThread,
    call: &CallInProgress,
    result: i64,
    swaps: &[AnswerSwap],
) -> io::Result<()> {
    for field in AnswerField::of_call(call.number) {
        let path = call.paths.last().map(|named| &named.path);
        let is_meant = |swap: &&AnswerSwap| swap.field == field.name && swap.path.as_ref() == path;
        let Some(swap) = swaps.iter().find(is_meant) else {
            continue;
        };
        let Some((addr, mut len)) = span(field, call, result) else {
            thread.set_result(AnswerField::number_in(&swap.value) as i64)?;
            continue;
        };
        // The other machine may have more CPUs than this kernel has bits for. The argument before
        // the buffer is its size.
        if let AnswerPlace::Buffer { argument } = field.place {
            let wanted = swap.value.len().next_multiple_of(size_of::<u64>());
            len = len.max(wanted.min(call.arguments[argument - 1] as usize));
            thread.set_result(len as i64)?;
        }
        let mut value = swap.value.to_vec();
        value.resize(len, 0);
        thread.memory.write(addr, &value)?;
    }
    Ok(())
}
