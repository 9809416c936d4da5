//! Taking strings apart, and making them.

use super::entry::{Builtin, BuiltinCall, BuiltinResult, builtin};
use super::state::RegexMatch;
use crate::script::value::{escape, escaped, quoted};
use memchr::memmem;

#[rustfmt::skip]
pub const TABLE: &[Builtin] = &[
    builtin("strlen:long(s:string)", "The length in bytes.", |call| Ok(call.text(0).len().into())),
    builtin("substr:string(s:string, start:long, length:long)", "As much of that part as there is. Positions count from 0.", |call| {
        let rest = call.text(0).get(call.long(1) as usize..).unwrap_or_default();
        Ok(rest[..rest.len().min(call.long(2).max(0) as usize)].into())
    }),
    builtin("stringat:long(s:string, position:long)", "The byte there; an error past the end.", |call| {
        let byte = call.text(0).get(call.long(1) as usize).ok_or("the position is outside the string")?;
        Ok(i64::from(*byte).into())
    }),
    builtin("isinstr:long(s:string, part:string)", "Whether `s` contains `part`.",
        |call| Ok(memmem::find(call.text(0), call.text(1)).is_some().into())),
    builtin("strpos:long(s:string, part:string)", "Where `part` first occurs, or -1.",
        |call| Ok(memmem::find(call.text(0), call.text(1)).map_or(-1, |at| at as i64).into())),
    builtin("isdigit:long(s:string)", "Whether it starts with a digit.",
        |call| Ok(call.text(0).first().is_some_and(u8::is_ascii_digit).into())),
    builtin("str_replace:string(s:string, old:string, new:string)", "With each `old` replaced.", replace),
    builtin("strtol:long(s:string, base:long)", "The number that it starts with, or 0. Base 0 goes by the prefix, as in C.",
        strtol),
    builtin("tokenize:string(s:string, separators:string)",
        "The first token of `s`; if `s` is \"\", the next token of the handler's last string. It gives \"\" after the last.",
        |call| tokenize(call, call.text(0), call.text(1))),
    builtin("tokenize:string(separators:string)", "The next token.", |call| tokenize(call, b"", call.text(0))),
    builtin("text_str:string(s:string)", "With C's escapes for all but printable ASCII.", |call| call.string(escaped(call.text(0)))),
    builtin("text_strn:string(s:string, length:long, quote:long)",
        "The same in at most `length` bytes, unless that is 0; with `quote`, in quotes, and with `...` after them if it was cut.",
        |call| call.string(escaped_within(call.text(0), call.long(1), call.long(2) != 0))),
    builtin("string_quoted:string(s:string)", "Escaped, and in quotes.", string_quoted),
    builtin("matched:string(group:long)", "A group of the handler's last `=~`; 0 is the whole match.", |call| group(call, call.long(0))),
    builtin("matched_str:string()", "The whole match.", |call| group(call, 0)),
    builtin("ngroups:long()", "The number of groups, the whole match included.",
        |call| Ok(call.state.last_match.as_ref().ok_or(NO_MATCH)?.pattern.captures_len().into())),
];

const NO_MATCH: &str = "the last `=~` in this handler did not match";

fn group(call: &BuiltinCall, index: i64) -> BuiltinResult {
    let RegexMatch { pattern, text } = call.state.last_match.as_ref().ok_or(NO_MATCH)?;
    if index as usize >= pattern.captures_len() {
        return Err(format!("the regular expression has no group {index}"));
    }
    let found = pattern
        .captures(text.text())
        .and_then(|groups| groups.get(index as usize));
    Ok(found.map_or(&[][..], |found| found.as_bytes()).into())
}

fn replace(call: &mut BuiltinCall) -> BuiltinResult {
    let mut rest = call.text(0);
    let old = call.text(1);
    let new = call.text(2);
    let mut replaced = Vec::new();
    // The result is cut to this length anyway, and could otherwise be far longer.
    let most = call.state.limits.string_len;
    while !old.is_empty()
        && replaced.len() < most
        && let Some(at) = memmem::find(rest, old)
    {
        replaced.extend_from_slice(&rest[..at]);
        replaced.extend_from_slice(new);
        rest = &rest[at + old.len()..];
    }
    replaced.extend_from_slice(rest);
    call.string(replaced)
}

/// SystemTap writes the characters of UTF-8 as `\u` escapes.
fn string_quoted(call: &mut BuiltinCall) -> BuiltinResult {
    if !call.state.dialect.is_stap {
        return call.string(quoted(call.text(0)));
    }
    let mut text = vec![b'"'];
    for chunk in call.text(0).utf8_chunks() {
        for character in chunk.valid().chars() {
            escape_character(character, &mut text);
        }
        text.extend(escaped(chunk.invalid()).bytes());
    }
    text.push(b'"');
    call.string(text)
}

/// Appends a character as C would write it in a string, in ASCII.
pub(super) fn escape_character(character: char, out: &mut Vec<u8>) {
    match u32::from(character) {
        code @ ..0x80 => escape(code as u8, b'"', out),
        code @ ..0x1_0000 => out.extend(format!("\\u{code:04X}").bytes()),
        code => out.extend(format!("\\U{code:08X}").bytes()),
    }
}

/// SystemTap's is the kernel's, which passes over no white space.
fn strtol(call: &mut BuiltinCall) -> BuiltinResult {
    let text = call.text(0);
    if call.state.dialect.is_stap && text.first().is_some_and(u8::is_ascii_whitespace) {
        return Ok(0.into());
    }
    Ok(leading_number(text, call.long(1)).into())
}

pub(super) fn leading_number(text: &[u8], base: i64) -> i64 {
    let (sign, text) = match text.trim_ascii_start() {
        [b'-', rest @ ..] => (-1, rest),
        [b'+', rest @ ..] | rest => (1, rest),
    };
    let (base, digits) = match (base, text) {
        (0 | 16, [b'0', b'x' | b'X', digits @ ..]) => (16, digits),
        (0, [b'0', ..]) => (8, text),
        (0, _) => (10, text),
        (2..=36, _) => (base, text),
        _ => return 0,
    };
    let mut number = 0i64;
    for &digit in digits {
        let Some(digit) = char::from(digit).to_digit(base as u32) else {
            break;
        };
        number = number.wrapping_mul(base).wrapping_add(digit.into());
    }
    number.wrapping_mul(sign)
}

fn tokenize(call: &mut BuiltinCall, text: &[u8], separators: &[u8]) -> BuiltinResult {
    let remaining = &mut call.state.tokens;
    if !text.is_empty() {
        *remaining = text.iter().rev().copied().collect();
    }
    let mut token = Vec::new();
    while let Some(byte) = remaining.pop() {
        if !separators.contains(&byte) {
            token.push(byte);
        } else if !token.is_empty() {
            break;
        }
    }
    Ok(token.into())
}

/// The text with C's escapes, in at most `length` bytes if that is above 0. An escape is never cut
/// in two. With `quote` it is in quotes, and `...` follows them if it was cut.
pub fn escaped_within(text: &[u8], length: i64, quote: bool) -> Vec<u8> {
    let length = if length > 0 {
        length as usize
    } else {
        usize::MAX
    };
    let quotation_mark: &[u8] = if quote { b"\"" } else { b"" };
    let ending_if_cut: &[u8] = if quote { b"\"..." } else { b"" };
    let mut out = quotation_mark.to_vec();
    let mut kept_if_cut = out.len();
    for &byte in text {
        escape(byte, b'"', &mut out);
        if out.len() + ending_if_cut.len() <= length {
            kept_if_cut = out.len();
        }
    }
    if out.len() + quotation_mark.len() <= length {
        out.extend_from_slice(quotation_mark);
    } else {
        out.truncate(kept_if_cut);
        out.extend_from_slice(ending_if_cut);
    }
    out
}
