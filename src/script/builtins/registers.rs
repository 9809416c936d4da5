//! Registers, and arguments by their position, which need no debug info.

use super::entry::{Builtin, BuiltinCall, BuiltinFunction, BuiltinResult, builtin};
use crate::arch::Reg;
use crate::script::capture::{BuiltinCapture, RegisterPart, narrow};
use crate::script::value::{ScriptValue, quoted};

/// The size of a C `int`.
const INT_BYTES: u8 = size_of::<i32>() as u8;

const RESULT: BuiltinCapture = BuiltinCapture::Register(|_| Ok(RegisterPart::whole(Reg::RESULT)));
const NAMED: BuiltinCapture = BuiltinCapture::Register(named);

/// An entry for an argument that fills its register.
const fn by_position(signature: &'static str, doc: &'static str, run: BuiltinFunction) -> Builtin {
    builtin(signature, doc, run).captures(BuiltinCapture::Register(argument))
}

/// An entry for an `int` argument. Its result is not the value of the whole register, and must not
/// be planned as such.
const fn narrow_by_position(
    signature: &'static str,
    doc: &'static str,
    run: BuiltinFunction,
) -> Builtin {
    builtin(signature, doc, run).captures(BuiltinCapture::Register(int_argument))
}

#[rustfmt::skip]
pub const TABLE: &[Builtin] = &[
    builtin("register:long(name:string)", "A general register or a part of one, by its name in assembler, with its sign extended.",
        named_part::<true>).captures(NAMED),
    builtin("u_register:long(name:string)", "The same, without a sign.",
        named_part::<false>).captures(NAMED),
    builtin("dwarf_register:long(number:long)", "A general register by its number in DWARF, as `@uregister` and `@kregister` give it.",
        |call| call.captured()).captures(BuiltinCapture::Register(numbered)),
    builtin("returnval:long()", "In a `.return` probe, the register that holds the result.", result)
        .captures(RESULT),
    builtin("returnstr:string(base:long)", "That result, as `return_str` writes it.",
        |call| Ok(super::numbers::describe_result(call.long(0), result(call)?.long()).into())).captures(RESULT),
    by_position("long_arg:long(n:long)", "At a function's entry, its integer argument 1 to 6.", whole),
    by_position("ulong_arg:long(n:long)", "The same.", whole),
    by_position("longlong_arg:long(n:long)", "The same.", whole),
    by_position("ulonglong_arg:long(n:long)", "The same.", whole),
    by_position("s64_arg:long(n:long)", "The same.", whole),
    by_position("u64_arg:long(n:long)", "The same.", whole),
    by_position("pointer_arg:long(n:long)", "The same.", whole),
    narrow_by_position("int_arg:long(n:long)", "That argument as an `int`.", int_part::<true>),
    narrow_by_position("s32_arg:long(n:long)", "The same.", int_part::<true>),
    narrow_by_position("uint_arg:long(n:long)", "That argument as an `unsigned int`.", int_part::<false>),
    narrow_by_position("u32_arg:long(n:long)", "The same.", int_part::<false>),
];

/// A system call's arguments are in other registers than a function's.
fn whole(call: &mut BuiltinCall) -> BuiltinResult {
    let Some(syscall) = call.event.syscall else {
        return call.captured();
    };
    argument(call.arguments)?;
    Ok(syscall.arguments[call.long(0) as usize - 1].into())
}

fn result(call: &mut BuiltinCall) -> BuiltinResult {
    match call.event.syscall.and_then(|syscall| syscall.result) {
        Some(result) => Ok(result.into()),
        None => call.captured(),
    }
}

fn int_part<const SIGNED: bool>(call: &mut BuiltinCall) -> BuiltinResult {
    Ok(narrow(whole(call)?.long(), INT_BYTES, SIGNED).into())
}

fn named_part<const SIGNED: bool>(call: &mut BuiltinCall) -> BuiltinResult {
    let whole = call.captured()?.long();
    Ok(narrow(whole, named(call.arguments)?.size, SIGNED).into())
}

/// The register of the function's argument that the call names by its position, counted from 1.
fn argument(arguments: &[ScriptValue]) -> BuiltinResult<RegisterPart> {
    let index = (arguments[0].long() as usize).wrapping_sub(1);
    match Reg::ARGUMENTS.get(index) {
        Some(&reg) => Ok(RegisterPart::whole(reg)),
        None => Err(format!(
            "only arguments 1 to {} are in registers; name the others, as in `$seventh`",
            Reg::ARGUMENTS.len()
        )),
    }
}

fn int_argument(arguments: &[ScriptValue]) -> BuiltinResult<RegisterPart> {
    Ok(RegisterPart {
        size: INT_BYTES,
        ..argument(arguments)?
    })
}

/// The register whose number in DWARF the call gives.
fn numbered(arguments: &[ScriptValue]) -> BuiltinResult<RegisterPart> {
    match u16::try_from(arguments[0].long()) {
        Ok(number) if number <= Reg::PC.0 => Ok(RegisterPart::whole(Reg(number))),
        _ => Err(format!(
            "the general registers have the numbers 0 to {}",
            Reg::PC.0
        )),
    }
}

/// The register that the call names.
fn named(arguments: &[ScriptValue]) -> BuiltinResult<RegisterPart> {
    let name = arguments[0].text();
    match Reg::from_name(&String::from_utf8_lossy(name)) {
        Some((reg, size)) => Ok(RegisterPart { reg, size }),
        None => Err(format!("there is no register {}", quoted(name))),
    }
}
