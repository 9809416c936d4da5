//! Reading the target's memory.

use super::strings::escaped_within;
use super::{Builtin, Call, Capture, Outcome, builtin};
use crate::script::diagnostic::Diagnostic;
use crate::script::value::Value;
use std::fmt::Write;

const TEXT: Capture = Capture::Text { bounded: false };
const BOUNDED_TEXT: Capture = Capture::Text { bounded: true };

/// What `%m` and `%M` print.
pub static MEMORY: Builtin =
    builtin("%m:string(address:long, length:long)", "", buffer).captures(Capture::Bytes);

#[rustfmt::skip]
pub const TABLE: &[Builtin] = &[
    builtin("user_string:string(address:long)", "The C string there; an error if it is unreadable.", text).captures(TEXT),
    builtin("user_string:string(address:long, fallback:string)", "Gives `fallback` in place of the error.", text_or).captures(TEXT),
    builtin("user_string2:string(address:long, fallback:string)", "An older name of the same.", text_or).captures(TEXT),
    builtin("user_string_nofault:string(address:long)", "Gives \"\" in place of the error.", text_or).captures(TEXT),
    builtin("user_string_warn:string(address:long)", "Warns, and gives \"\".", text_or_warn).captures(TEXT),
    builtin("user_string_warn:string(address:long, fallback:string)", "Warns, and gives `fallback`.", text_or_warn).captures(TEXT),
    builtin("user_string2_warn:string(address:long, fallback:string)", "An older name of the same.", text_or_warn).captures(TEXT),
    builtin("user_string_quoted:string(address:long)", "Escaped and in quotes; the address in hex if it is unreadable.", quoted).captures(TEXT),

    builtin("user_string_n:string(address:long, n:long)", "The C string there, or its first `n` bytes.", text).captures(BOUNDED_TEXT),
    builtin("user_string_n:string(address:long, n:long, fallback:string)", "Gives `fallback` in place of an error.", text_or).captures(BOUNDED_TEXT),
    builtin("user_string_n2:string(address:long, n:long, fallback:string)", "An older name of the same.", text_or).captures(BOUNDED_TEXT),
    builtin("user_string_n_nofault:string(address:long, n:long)", "Gives \"\" in place of an error.", text_or).captures(BOUNDED_TEXT),
    builtin("user_string_n_warn:string(address:long, n:long)", "Warns, and gives \"\".", text_or_warn).captures(BOUNDED_TEXT),
    builtin("user_string_n_warn:string(address:long, n:long, fallback:string)", "Warns, and gives `fallback`.", text_or_warn).captures(BOUNDED_TEXT),
    builtin("user_string_n_quoted:string(address:long, n:long)", "Escaped and in quotes, or the address in hex.", quoted).captures(BOUNDED_TEXT),
    builtin("user_string_n_quoted:string(address:long, n:long, width:long)", "The same in at most `width` bytes.", quoted).captures(BOUNDED_TEXT),

    builtin("user_buffer_quoted:string(address:long, n:long, width:long)",
        "`n` bytes, NULs included, escaped and in quotes in at most `width` bytes; or the address in hex.", quoted).captures(Capture::Bytes),
    builtin("tracemem(address:long, length:long)",
        "Prints a dump as DTrace does: a ruler, then rows of an offset, 16 bytes in hex, and their ASCII.", dump).captures(Capture::Bytes),
];

/// Each kind of number has a function that gives 0 for unreadable memory, one that also warns, and one that fails.
macro_rules! numbers {
    ($($name:literal $size:literal $signed:literal $noun:literal;)*) => {&[$(
        builtin(concat!("user_", $name, ":long(address:long)"), concat!("The ", $noun, " there, or 0 if it is unreadable."), number_or_zero)
            .captures(Capture::Number { size: $size, signed: $signed }),
        builtin(concat!("user_", $name, "_warn:long(address:long)"), "Also warns then.", number_or_warn)
            .captures(Capture::Number { size: $size, signed: $signed }),
        builtin(concat!("user_", $name, "_error:long(address:long)"), "Raises an error then.", |call| call.captured())
            .captures(Capture::Number { size: $size, signed: $signed }),
    )*]};
}

pub const NUMBERS: &[Builtin] = numbers! {
    "char" 1 true "`char`";
    "short" 2 true "`short`";
    "ushort" 2 false "`unsigned short`";
    "int" 4 true "`int`";
    "long" 8 true "`long` or pointer";
    "ulong" 8 false "`unsigned long`";
    "int8" 1 true "`int8_t`";
    "uint8" 1 false "`uint8_t`";
    "int16" 2 true "`int16_t`";
    "uint16" 2 false "`uint16_t`";
    "int32" 4 true "`int32_t`";
    "uint32" 4 false "`uint32_t`";
    "int64" 8 true "`int64_t`";
    "uint64" 8 false "`uint64_t`";
};

fn warn(call: &mut Call, why: String) {
    call.world.warnings.push(Diagnostic::warning(None, why));
}

fn number_or_zero(call: &mut Call) -> Outcome {
    call.captured().or(Ok(Value::Long(0)))
}

fn number_or_warn(call: &mut Call) -> Outcome {
    call.captured()
        .map_err(|why| warn(call, why))
        .or(Ok(Value::Long(0)))
}

fn text(call: &mut Call) -> Outcome {
    let text = call.captured()?;
    if text.text().len() < call.world.limits.string_len {
        Ok(text)
    } else {
        call.string(text.text())
    }
}

/// The last argument if that is a string, or else "".
fn fallback(call: &Call) -> Outcome {
    Ok(call
        .arguments
        .last()
        .filter(|last| matches!(last, Value::Text(_)))
        .cloned()
        .unwrap_or_else(|| "".into()))
}

fn text_or(call: &mut Call) -> Outcome {
    text(call).or_else(|_| fallback(call))
}

fn text_or_warn(call: &mut Call) -> Outcome {
    text(call)
        .map_err(|why| warn(call, why))
        .or_else(|()| fallback(call))
}

fn quoted(call: &mut Call) -> Outcome {
    let most = call.world.limits.string_len as i64 - 1;
    let width = call
        .arguments
        .get(2)
        .map(Value::long)
        .filter(|width| (1..most).contains(width))
        .unwrap_or(most);
    Ok(match call.captured() {
        Ok(bytes) => escaped_within(bytes.text(), width, true).into(),
        Err(_) => format!("{:#x}", call.long(0)).into(),
    })
}

fn buffer(call: &mut Call) -> Outcome {
    let bytes = call.captured()?;
    if (bytes.text().len() as i64) < call.long(1) {
        return Err(format!(
            "{} bytes are more than `-D MAXDUMP` allows",
            call.long(1)
        ));
    }
    Ok(bytes)
}

fn dump(call: &mut Call) -> Outcome {
    let bytes = call.captured()?;
    let mid_line = call
        .world
        .out
        .last()
        .map_or(call.world.mid_line, |&last| last != b'\n');
    let mut text = String::from(if mid_line { "\n" } else { "" });
    text += "             0  1  2  3  4  5  6  7  8  9  a  b  c  d  e  f  0123456789abcdef\n";
    // Writing to a string cannot fail.
    for (index, row) in bytes.text().chunks(16).enumerate() {
        let hex: String = row.iter().map(|byte| format!("{byte:02x} ")).collect();
        let ascii: String = row
            .iter()
            .map(|&byte| {
                if matches!(byte, b' '..=b'~') {
                    char::from(byte)
                } else {
                    '.'
                }
            })
            .collect();
        let _ = writeln!(text, "{:10x}: {hex:48} {ascii}", index * 16);
    }
    if let rest @ 1.. = call.long(1).saturating_sub(bytes.text().len() as i64) {
        let _ = writeln!(
            text,
            "            and {rest} more bytes; raise the limit with -D MAXDUMP=N"
        );
    }
    call.print(text)
}
