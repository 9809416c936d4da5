//! Reading the target's memory.

use super::entry::{Builtin, BuiltinCall, BuiltinNeeds, BuiltinResult, builtin};
use super::strings::{escape_character, escaped_within};
use crate::script::capture::{BuiltinCapture, read_fault};
use crate::script::dtrace::write_dump;
use crate::script::value::ScriptValue;
use std::io::Write;

const TEXT: BuiltinCapture = BuiltinCapture::Text { bounded: false };
const BOUNDED_TEXT: BuiltinCapture = BuiltinCapture::Text { bounded: true };

const WIDE_TEXT: BuiltinNeeds =
    BuiltinNeeds::Stop("the end of a wide string is found only by reading it");

/// What `%m` and `%M` print.
pub static MEMORY: Builtin =
    builtin("%m:string(address:long, length:long)", "", buffer).captures(BuiltinCapture::Bytes);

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

    builtin("user_string_utf16:string(address:long)", "The UTF-16 string there, as UTF-8.", |call| wide_text(call, 2, false)).needs(WIDE_TEXT),
    builtin("user_string_utf32:string(address:long)", "The same for UTF-32.", |call| wide_text(call, 4, false)).needs(WIDE_TEXT),
    builtin("user_string_quoted_utf16:string(address:long)", "The UTF-16 string, escaped and in quotes.", |call| wide_text(call, 2, true)).needs(WIDE_TEXT),
    builtin("user_string_quoted_utf32:string(address:long)", "The same for UTF-32.", |call| wide_text(call, 4, true)).needs(WIDE_TEXT),
    builtin("user_buffer_quoted:string(address:long, n:long, width:long)",
        "`n` bytes, NULs included, escaped and in quotes in at most `width` bytes; or the address in hex.", quoted).captures(BuiltinCapture::Bytes),
    builtin("tracemem(address:long, length:long)",
        "Prints a dump as DTrace does: a ruler, then rows of an offset, 16 bytes in hex, and their ASCII.", dump).captures(BuiltinCapture::Bytes),
];

/// Each kind of number has three functions. For unreadable memory one gives 0, one also warns, and
/// one fails.
macro_rules! numbers {
    ($($name:literal $size:literal $signed:literal $noun:literal;)*) => {&[$(
        builtin(concat!("user_", $name, ":long(address:long)"), concat!("The ", $noun, " there, or 0 if it is unreadable."), number_or_zero)
            .captures(BuiltinCapture::Number { size: $size, signed: $signed }),
        builtin(concat!("user_", $name, "_warn:long(address:long)"), "Also warns then.", number_or_warn)
            .captures(BuiltinCapture::Number { size: $size, signed: $signed }),
        builtin(concat!("user_", $name, "_error:long(address:long)"), "Raises an error then.", |call| call.captured())
            .captures(BuiltinCapture::Number { size: $size, signed: $signed }),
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

fn number_or_zero(call: &mut BuiltinCall) -> BuiltinResult {
    Ok(call.captured().unwrap_or(ScriptValue::Long(0)))
}

fn number_or_warn(call: &mut BuiltinCall) -> BuiltinResult {
    match call.captured() {
        Ok(number) => Ok(number),
        Err(why) => {
            call.warn(why);
            Ok(ScriptValue::Long(0))
        }
    }
}

fn text(call: &mut BuiltinCall) -> BuiltinResult {
    let text = call.captured()?;
    if text.text().len() < call.state.limits.string_len {
        return Ok(text);
    }
    call.string(text.text())
}

/// The last argument if that is a string, or else "".
fn fallback(call: &BuiltinCall) -> ScriptValue {
    match call.arguments.last() {
        Some(text @ ScriptValue::Text(_)) => text.clone(),
        _ => "".into(),
    }
}

fn text_or(call: &mut BuiltinCall) -> BuiltinResult {
    Ok(text(call).unwrap_or_else(|_| fallback(call)))
}

fn text_or_warn(call: &mut BuiltinCall) -> BuiltinResult {
    match text(call) {
        Ok(text) => Ok(text),
        Err(why) => {
            call.warn(why);
            Ok(fallback(call))
        }
    }
}

fn quoted(call: &mut BuiltinCall) -> BuiltinResult {
    let most = call.state.limits.string_len as i64 - 1;
    let width = match call.arguments.get(2) {
        Some(width) if (1..most).contains(&width.long()) => width.long(),
        _ => most,
    };
    match call.captured() {
        Ok(bytes) => Ok(escaped_within(bytes.text(), width, true).into()),
        Err(_) => Ok(format!("{:#x}", call.long(0)).into()),
    }
}

/// The characters of the string at the first argument, whose units have `size` bytes. There are
/// more of them than a string can hold if it is too long.
fn wide_characters(call: &BuiltinCall, size: usize) -> BuiltinResult<Vec<char>> {
    let thread = call
        .event
        .thread
        .ok_or("this probe has no thread whose memory could be read")?;
    let mut units = Vec::new();
    // A character has at most two units.
    while units.len() < 2 * call.state.limits.string_len {
        let addr = (call.long(0) as u64).wrapping_add((units.len() * size) as u64);
        let mut bytes = [0; 4];
        thread
            .read(addr, &mut bytes[..size])
            .ok_or_else(|| read_fault(addr))?;
        match u32::from_le_bytes(bytes) {
            0 => break,
            unit => units.push(unit),
        }
    }
    let characters: Vec<Option<char>> = match size {
        2 => char::decode_utf16(units.iter().map(|&unit| unit as u16))
            .map(Result::ok)
            .collect(),
        _ => units.into_iter().map(char::from_u32).collect(),
    };
    Ok(characters
        .into_iter()
        .map(|found| found.unwrap_or(char::REPLACEMENT_CHARACTER))
        .collect())
}

/// No character and no escape is cut in two.
fn wide_text(call: &mut BuiltinCall, size: usize, is_quoted: bool) -> BuiltinResult {
    let (quote, ending_if_cut): (&[u8], &[u8]) = if is_quoted {
        (b"\"", b"\"...")
    } else {
        (b"", b"")
    };
    let most = call.state.limits.string_len - 1;
    let mut text = quote.to_vec();
    let mut kept_if_cut = text.len();
    for character in wide_characters(call, size)? {
        if is_quoted {
            escape_character(character, &mut text);
        } else {
            text.extend(character.to_string().bytes());
        }
        if text.len() + ending_if_cut.len() <= most {
            kept_if_cut = text.len();
        }
    }
    text.extend(quote);
    if text.len() > most {
        text.truncate(kept_if_cut);
        text.extend(ending_if_cut);
    }
    Ok(text.into())
}

fn buffer(call: &mut BuiltinCall) -> BuiltinResult {
    let bytes = call.captured()?;
    let wanted = call.long(1);
    if (bytes.text().len() as i64) < wanted {
        return Err(format!("{wanted} bytes are more than `-D MAXDUMP` allows"));
    }
    Ok(bytes)
}

/// `tracemem`
fn dump(call: &mut BuiltinCall) -> BuiltinResult {
    let bytes = call.captured()?;
    let mut text = Vec::new();
    write_dump(bytes.text(), &mut text);
    // The dump starts with a newline.
    if !call.state.is_mid_line() {
        text.remove(0);
    }
    let left_out = call.long(1).saturating_sub(bytes.text().len() as i64);
    if left_out > 0 {
        let advice = "raise the limit with -D MAXDUMP=N";
        // Writing to a vector cannot fail.
        let _ = writeln!(text, "            and {left_out} more bytes; {advice}");
    }
    call.print(text)
}
