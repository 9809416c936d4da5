//! D's subroutines for strings.

use super::common::{NULL, cut, optional, string};
use crate::script::builtins::entry::{Builtin, BuiltinCall, BuiltinResult, builtin};
use crate::script::dtrace::DFault;
use crate::script::value::ScriptValue;
use memchr::memmem;

#[rustfmt::skip]
pub const TABLE: &[Builtin] = &[
    builtin("strlen:size_t(s:string)", "The length in bytes.", |call| Ok(string(call, 0)?.len().into())),
    builtin("strjoin:string(left:string, right:string)", "One after the other.", |call| {
        let joined = [string(call, 0)?, string(call, 1)?].concat();
        cut(call, joined)
    }),
    builtin("substr:string(s:string, start:int, length:int?)",
        "That part. A negative `start` counts from the end, and a negative `length` leaves out so many bytes there.", substr),
    builtin("index:int(s:string, part:string, start:int?)", "Where `part` first occurs from `start` on, or -1.", index),
    builtin("rindex:int(s:string, part:string, start:int?)", "Where it last occurs up to `start`, or -1.", rindex),
    builtin("strchr:string(s:string, c:char)", "The rest from the first `c`, or `NULL`.", |call| {
        let text = string(call, 0)?;
        Ok(rest_from(text, memchr::memchr(call.long(1) as u8, text)))
    }),
    builtin("strrchr:string(s:string, c:char)", "The rest from the last `c`, or `NULL`.", |call| {
        let text = string(call, 0)?;
        Ok(rest_from(text, memchr::memrchr(call.long(1) as u8, text)))
    }),
    builtin("strstr:string(s:string, part:string)", "The rest from where `part` first occurs, or `NULL`.", |call| {
        let text = string(call, 0)?;
        Ok(rest_from(text, memmem::find(text, string(call, 1)?)))
    }),
    builtin("strtok:string(s:string, separators:string)",
        "The first token of `s`, or with `NULL` the next one of this clause's last string. After the last it is `NULL`.", strtok),
    builtin("toupper:string(s:string)", "With ASCII letters in upper case.", |call| Ok(string(call, 0)?.to_ascii_uppercase().into())),
    builtin("tolower:string(s:string)", "In lower case.", |call| Ok(string(call, 0)?.to_ascii_lowercase().into())),
    builtin("lltostr:string(n:int64_t)", "The number in decimal.", |call| cut(call, call.long(0).to_string())),
    builtin("strtoll:int64_t(s:string, base:int?)", "The number that it starts with, or 0. The base is 10 unless it is given.",
        |call| Ok(crate::script::builtins::strings::leading_number(string(call, 0)?, optional(call, 1).unwrap_or(10)).into())),
    builtin("basename:string(path:string)", "The last component, as basename(1) gives it.", |call| Ok(split_path(string(call, 0)?).1.into())),
    builtin("dirname:string(path:string)", "What comes before that, as dirname(1) gives it.", |call| Ok(split_path(string(call, 0)?).0.into())),
    builtin("cleanpath:string(path:string)", "Without `//`, `/./` and `name/../`.", |call| Ok(clean_path(string(call, 0)?).into())),
];

fn rest_from(text: &[u8], start: Option<usize>) -> ScriptValue {
    start.map_or(NULL, |start| text[start..].into())
}

fn substr(call: &mut BuiltinCall) -> BuiltinResult {
    let text = string(call, 0)?;
    let len = text.len() as i64;
    let start = if call.long(1) < 0 {
        call.long(1) + len
    } else {
        call.long(1)
    };
    let end = match optional(call, 2) {
        None => len,
        Some(length) if length < 0 => len + length,
        Some(length) => start + length,
    };
    let start = start.clamp(0, len);
    Ok(text[start as usize..end.clamp(start, len) as usize].into())
}

fn index(call: &mut BuiltinCall) -> BuiltinResult {
    let (text, part) = (string(call, 0)?, string(call, 1)?);
    let start = optional(call, 2).unwrap_or(0).clamp(0, text.len() as i64);
    let found = memmem::find(&text[start as usize..], part);
    Ok(found.map_or(-1, |at| start + at as i64).into())
}

fn rindex(call: &mut BuiltinCall) -> BuiltinResult {
    let (text, part) = (string(call, 0)?, string(call, 1)?);
    let start = optional(call, 2).unwrap_or(text.len() as i64);
    let end = (start + part.len() as i64).clamp(0, text.len() as i64);
    Ok(memmem::rfind(&text[..end as usize], part)
        .map_or(-1, |at| at as i64)
        .into())
}

fn strtok(call: &mut BuiltinCall) -> BuiltinResult {
    let separators = string(call, 1)?;
    let state = &mut call.state.d;
    if let ScriptValue::Text(text) = &call.arguments[0] {
        state.tokens = Some(text.to_vec());
    }
    let Some(rest) = &mut state.tokens else {
        return state.fail(
            DFault::BadAddress,
            0,
            "this string is NULL, and the clause has given `strtok` no other",
        );
    };
    let start = rest
        .iter()
        .take_while(|byte| separators.contains(byte))
        .count();
    let len = rest[start..]
        .iter()
        .take_while(|byte| !separators.contains(byte))
        .count();
    let token = if len == 0 {
        NULL
    } else {
        rest[start..start + len].into()
    };
    rest.drain(..start + len);
    Ok(token)
}

/// The folder and the last component of a path.
fn split_path(path: &[u8]) -> (&[u8], &[u8]) {
    fn without_last_slashes(path: &[u8]) -> &[u8] {
        &path[..path
            .iter()
            .rposition(|&byte| byte != b'/')
            .map_or(0, |last| last + 1)]
    }
    if path.is_empty() {
        return (b".", b".");
    }
    let path = without_last_slashes(path);
    match memchr::memrchr(b'/', path) {
        None if path.is_empty() => (b"/", b"/"),
        None => (b".", path),
        Some(slash) => match without_last_slashes(&path[..slash]) {
            [] => (b"/", &path[slash + 1..]),
            folder => (folder, &path[slash + 1..]),
        },
    }
}

/// A `/` at the end stays, and so does a `.` or `..` that no `/` follows.
fn clean_path(path: &[u8]) -> Vec<u8> {
    let mut kept: Vec<&[u8]> = Vec::new();
    let is_absolute = path.starts_with(b"/");
    for component in path.split_inclusive(|&byte| byte == b'/') {
        match component {
            b"/" => {}
            b"./" if is_absolute || !kept.is_empty() => {}
            b"../"
                if kept
                    .last()
                    .is_some_and(|last| *last != b"../" && *last != b"./") =>
            {
                _ = kept.pop()
            }
            b"../" if is_absolute => {}
            _ => kept.push(component),
        }
    }
    if is_absolute {
        kept.insert(0, b"/");
    }
    kept.concat()
}
