//! Registers, and arguments by their position, which need no debug info.

use super::{Builtin, Call, Capture, ChooseRegister, Outcome, builtin};
use crate::arch::Reg;
use crate::script::value::{Value, quoted};

const fn by_position(
    signature: &'static str,
    doc: &'static str,
    run: fn(&mut Call) -> Outcome,
) -> Builtin {
    builtin(signature, doc, run).captures(Capture::Register(argument))
}

/// A result that is narrower than its register is not that register's value, and must not be planned as such.
const fn narrow_by_position(
    signature: &'static str,
    doc: &'static str,
    run: fn(&mut Call) -> Outcome,
) -> Builtin {
    builtin(signature, doc, run).captures(Capture::Register(|arguments| {
        Ok((argument(arguments)?.0, 4))
    }))
}

const RESULT: Capture = Capture::Register(|_| Ok((Reg::RAX, 8)));
const NAMED: Capture = Capture::Register(named as ChooseRegister);

#[rustfmt::skip]
pub const TABLE: &[Builtin] = &[
    builtin("register:long(name:string)", "A register such as `rdi`, `eax` or `r8`, with its sign extended.",
        |call| Ok(narrow(call.captured()?.long(), named(call.arguments)?.1, true).into())).captures(NAMED),
    builtin("u_register:long(name:string)", "The same, without a sign.",
        |call| Ok(narrow(call.captured()?.long(), named(call.arguments)?.1, false).into())).captures(NAMED),
    builtin("returnval:long()", "In a `.return` probe, the register that holds the result.", whole)
        .captures(RESULT),
    builtin("returnstr:string(base:long)", "That result, as `return_str` writes it.",
        |call| Ok(super::numbers::result(call.long(0), call.captured()?.long()).into())).captures(RESULT),
    by_position("long_arg:long(n:long)", "At a function's entry, its integer argument 1 to 6.", whole),
    by_position("ulong_arg:long(n:long)", "The same.", whole),
    by_position("longlong_arg:long(n:long)", "The same.", whole),
    by_position("ulonglong_arg:long(n:long)", "The same.", whole),
    by_position("s64_arg:long(n:long)", "The same.", whole),
    by_position("u64_arg:long(n:long)", "The same.", whole),
    by_position("pointer_arg:long(n:long)", "The same.", whole),
    narrow_by_position("int_arg:long(n:long)", "That argument as an `int`.", half::<true>),
    narrow_by_position("s32_arg:long(n:long)", "The same.", half::<true>),
    narrow_by_position("uint_arg:long(n:long)", "That argument as an `unsigned int`.", half::<false>),
    narrow_by_position("u32_arg:long(n:long)", "The same.", half::<false>),
];

/// The low `size` bytes of a number, extended to 64 bits.
pub fn narrow(number: i64, size: u8, signed: bool) -> i64 {
    let unused = 64 - 8 * u32::from(size);
    if signed {
        number << unused >> unused
    } else {
        ((number as u64) << unused >> unused) as i64
    }
}

fn whole(call: &mut Call) -> Outcome {
    call.captured()
}

fn half<const SIGNED: bool>(call: &mut Call) -> Outcome {
    Ok(narrow(call.captured()?.long(), 4, SIGNED).into())
}

fn argument(arguments: &[Value]) -> Outcome<(Reg, u8)> {
    let reg = Reg::ARGUMENTS.get((arguments[0].long() as usize).wrapping_sub(1));
    Ok((
        *reg.ok_or("only arguments 1 to 6 are in registers; name the others, as in `$seventh`")?,
        8,
    ))
}

fn named(arguments: &[Value]) -> Outcome<(Reg, u8)> {
    let name = arguments[0].text();
    (std::str::from_utf8(name).ok().and_then(register))
        .ok_or_else(|| format!("there is no register {}", quoted(name)))
}

/// A general register or the pc by its name, such as `rax`, `esi` or `r8d`, and how many of its bytes that means.
fn register(name: &str) -> Option<(Reg, u8)> {
    const STEMS: [&str; 8] = ["ax", "dx", "cx", "bx", "si", "di", "bp", "sp"];
    let stem = |stem: &str| match stem {
        "ip" => Some(Reg::PC),
        _ => STEMS
            .iter()
            .position(|known| *known == stem)
            .map(|index| Reg(index as u16)),
    };
    let numbered = |digits: &str| {
        digits
            .parse()
            .ok()
            .filter(|number| (8..16).contains(number))
            .map(Reg)
    };
    match name.split_at_checked(1)? {
        ("r", rest) if rest.ends_with('d') => Some((numbered(rest.trim_end_matches('d'))?, 4)),
        ("r", rest) => Some((stem(rest).or_else(|| numbered(rest))?, 8)),
        ("e", rest) => Some((stem(rest)?, 4)),
        _ => Some((stem(name)?, 2)),
    }
}
