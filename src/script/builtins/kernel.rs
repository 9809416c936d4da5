//! Reading the kernel's memory, and the thread as the kernel knows it.

use super::entry::{Builtin, BuiltinCall, BuiltinNeeds, BuiltinResult, KernelUse, builtin};
use super::strings::escaped_within;
use crate::base::procfs;
use crate::script::capture::{narrow, read_fault};
use crate::script::dtrace::{DFault, OwnMemory};
use crate::script::event::NOT_COPIED;
use crate::vars::{Machine, capture};

const TEXT: KernelUse = KernelUse::Text { bounded: false };
const BOUNDED_TEXT: KernelUse = KernelUse::Text { bounded: true };

const fn number<const SIZE: u8, const SIGNED: bool>(
    signature: &'static str,
    doc: &'static str,
) -> Builtin {
    builtin(signature, doc, load::<SIZE, SIGNED>).uses(KernelUse::Number {
        size: SIZE,
        signed: SIGNED,
    })
}

/// What following a pointer comes to in either language, by the number of bytes less 1.
pub static LOADS: [Builtin; 8] = [
    number::<1, false>("load:long(address:long)", ""),
    number::<2, false>("load:long(address:long)", ""),
    number::<3, false>("load:long(address:long)", ""),
    number::<4, false>("load:long(address:long)", ""),
    number::<5, false>("load:long(address:long)", ""),
    number::<6, false>("load:long(address:long)", ""),
    number::<7, false>("load:long(address:long)", ""),
    number::<8, false>("load:long(address:long)", ""),
];

#[rustfmt::skip]
pub const TABLE: &[Builtin] = &[
    builtin("cpu:long()", "The processor on which the probe fired.", processor).needs(BuiltinNeeds::Processor),
    builtin("task_current:long()", "In a probe of the kernel, the address of the thread's `struct task_struct`.",
        current_task).uses(KernelUse::Task),
    builtin("kernel_string:string(address:long)", "The C string there; an error if it is unreadable.", text).uses(TEXT),
    builtin("kernel_string:string(address:long, fallback:string)", "Gives `fallback` in place of the error.",
        |call| Ok(text(call).unwrap_or_else(|_| call.arguments[1].clone()))).uses(TEXT),
    builtin("kernel_string_n:string(address:long, n:long)", "The C string there, or its first `n` bytes.", text)
        .uses(BOUNDED_TEXT),
    builtin("kernel_string_quoted:string(address:long)", "Escaped and in quotes; the address in hex if it is unreadable.",
        |call| Ok(match text(call) {
            Ok(text) => escaped_within(text.text(), 0, true).into(),
            Err(_) => format!("{:#x}", call.long(0)).into(),
        })).uses(TEXT),
    builtin("kernel_buffer_quoted:string(address:long, n:long)", "`n` bytes, NULs included, escaped and in quotes.",
        |call| {
            let bytes = read_bytes(call, call.long(0) as u64, call.long(1).max(0) as usize)?;
            call.string(escaped_within(&bytes, 0, true))
        }).uses(KernelUse::Bytes { len_argument: 1 }),
    number::<1, true>("kernel_char:long(address:long)", "The `char` there; an error if it is unreadable."),
    number::<2, true>("kernel_short:long(address:long)", "The `short` there."),
    number::<4, true>("kernel_int:long(address:long)", "The `int` there."),
    number::<8, true>("kernel_long:long(address:long)", "The `long` there."),
    number::<8, false>("kernel_pointer:long(address:long)", "The pointer there."),
];

pub(super) fn current_task(call: &mut BuiltinCall) -> BuiltinResult {
    match call.event.kernel {
        Some(event) => Ok(event.task.into()),
        None => Err("only a probe of the kernel knows the thread's task_struct".into()),
    }
}

/// A thread that is stopped is still listed with the processor that it last ran on.
pub(super) fn processor(call: &mut BuiltinCall) -> BuiltinResult {
    match call.event.kernel {
        Some(event) => Ok(event.cpu.into()),
        None => Ok(procfs::processor(call.event.tid)
            .ok_or("the processor of this event is not known")?
            .into()),
    }
}

fn load<const SIZE: u8, const SIGNED: bool>(call: &mut BuiltinCall) -> BuiltinResult {
    let bytes = read_bytes(call, call.long(0) as u64, SIZE.into())?;
    let word = capture::words_of(&bytes).next().unwrap_or(0);
    Ok(narrow(word as i64, SIZE, SIGNED).into())
}

fn text(call: &mut BuiltinCall) -> BuiltinResult {
    let most = match call.arguments.get(1) {
        Some(crate::script::value::ScriptValue::Long(most)) => (*most).max(0) as usize,
        _ => usize::MAX,
    };
    Ok(read_string(call, call.long(0) as u64, most)?.into())
}

/// The kernel has the upper half of the addresses.
pub(super) fn is_kernel_address(addr: u64) -> bool {
    (addr as i64) < 0
}

/// Reads the kernel's memory, or a D program's own.
pub(super) fn read_bytes(call: &mut BuiltinCall, addr: u64, len: usize) -> BuiltinResult<Vec<u8>> {
    if let Some(bytes) = call.state.d.memory.bytes(addr, len) {
        return Ok(bytes.to_vec());
    }
    if let Some(event) = call.event.kernel
        && is_kernel_address(addr)
        && len <= crate::probe::MAX_KERNEL_COPY_BYTES
    {
        let mut bytes = vec![0; len];
        if len == 0 || event.read(addr, &mut bytes).is_some() {
            return Ok(bytes);
        }
    }
    unreadable(call, addr)
}

/// Reads at most `most` bytes of a C string, likewise.
pub(super) fn read_string(
    call: &mut BuiltinCall,
    addr: u64,
    most: usize,
) -> BuiltinResult<Vec<u8>> {
    let most = most.min(call.state.limits.string_len - 1);
    if let Some(bytes) = call.state.d.memory.from(addr) {
        let len = memchr::memchr(0, bytes).unwrap_or(bytes.len());
        return Ok(bytes[..len.min(most)].to_vec());
    }
    if let Some(event) = call.event.kernel
        && is_kernel_address(addr)
        && let Some(text) = event.read_string(addr, most)
    {
        return Ok(text);
    }
    unreadable(call, addr)
}

fn unreadable<T>(call: &mut BuiltinCall, addr: u64) -> BuiltinResult<T> {
    let reason = match call.event.kernel {
        _ if OwnMemory::is_own(addr) => ": it is outside what this clause has allocated".to_owned(),
        _ if addr < crate::arch::PAGE_BYTES => String::new(),
        _ if !is_kernel_address(addr) => {
            ": it is no address of the kernel's; read a process with `copyin` or `user_long` and their kin".to_owned()
        }
        Some(event) if event.has_failed_at(addr) => String::new(),
        Some(_) => format!(": {NOT_COPIED}"),
        None => ": the kernel can be read only in a probe of the kernel".to_owned(),
    };
    call.state
        .d
        .fail(DFault::BadAddress, addr, read_fault(addr) + &reason)
}
