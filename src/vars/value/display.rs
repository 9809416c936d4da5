//! Values as text in SystemTap's syntax. Whatever comes from the target or its debug info is escaped.

use super::script::display::InSyntax;
use super::script::syntax::ValueSyntax;
use super::tree::{Absence, Data, Field, Rest, Value};
use super::types::UNKNOWN_LEN;
use std::fmt::{self, Display, Formatter, Write};

impl Display for Value {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if let Some(syntax) = ValueSyntax::of(self.ty) {
            return InSyntax(self, syntax).fmt(f);
        }
        match &self.data {
            Data::Absent(Absence::OptimisedOut) => f.write_str("?"),
            Data::Absent(Absence::Unreadable { .. }) => f.write_str("<unreadable>"),
            Data::Absent(Absence::CutShort) => f.write_str("..."),
            Data::Absent(Absence::NotCaptured) => f.write_str("<not captured>"),
            Data::Signed(number) | Data::Enum { number, name: None } => {
                // Printing all 128 bits takes twice as long.
                match i64::try_from(*number) {
                    Ok(small) => f.write_str(itoa::Buffer::new().format(small)),
                    Err(_) => number.fmt(f),
                }
            }
            Data::Unsigned(number) => match u64::try_from(*number) {
                Ok(small) => f.write_str(itoa::Buffer::new().format(small)),
                Err(_) => number.fmt(f),
            },
            Data::Bool(truth) => write!(f, "{truth}"),
            Data::Char(code) => write_char(f, *code),
            Data::Float(number) => write_float(f, *number),
            Data::Literal(text)
            | Data::Enum {
                name: Some(text), ..
            } => write_name(f, text),
            Data::Pointer { addr, target: None } => write!(f, "{addr:#x}"),
            Data::Pointer {
                addr,
                target: Some(target),
            } => match target.data {
                Data::Absent(Absence::Unreadable { .. }) => write!(f, "{addr:#x}{target}"),
                _ => target.fmt(f),
            },
            Data::Function { addr: 0, .. } => f.write_str("0x0"),
            Data::Function { addr, name: None } => write!(f, "<function>:{addr:#x}"),
            Data::Function {
                name: Some(name), ..
            } => {
                f.write_str("<function>:")?;
                write_name(f, name)
            }
            Data::Text { bytes, rest, .. } => write_text(f, bytes, *rest),
            Data::Struct {
                name,
                is_union,
                fields,
            } => write_struct(f, name.as_deref(), *is_union, fields),
            Data::List { items, len } => {
                write_items(f, ['[', ']'], items, *len, |f, item| item.fmt(f))
            }
            Data::Map { entries, len, .. } => {
                write_items(f, ['{', '}'], entries, *len, write_entry)
            }
        }
    }
}

/// Writes the items between brackets, and says so if the whole has more of them.
fn write_items<T>(
    f: &mut Formatter<'_>,
    [open, close]: [char; 2],
    items: &[T],
    len: u64,
    write_item: impl Fn(&mut Formatter<'_>, &T) -> fmt::Result,
) -> fmt::Result {
    f.write_char(open)?;
    let mut separator = "";
    for item in items {
        f.write_str(separator)?;
        separator = ", ";
        write_item(f, item)?;
    }
    if len > items.len() as u64 {
        write!(f, "{separator}...")?;
        if len != UNKNOWN_LEN && !items.is_empty() {
            write!(f, "({len} items)")?;
        }
    }
    f.write_char(close)
}

fn write_entry(f: &mut Formatter<'_>, (key, value): &(Value, Value)) -> fmt::Result {
    match &value.data {
        Data::Struct {
            name: None, fields, ..
        } if fields.is_empty() => key.fmt(f),
        _ => write!(f, "[{key}]={value}"),
    }
}

fn write_struct(
    f: &mut Formatter<'_>,
    name: Option<&str>,
    is_union: bool,
    fields: &[Field],
) -> fmt::Result {
    if let Some(name) = name {
        write_name(f, name)?;
        if fields.is_empty() {
            return Ok(());
        }
    }
    if !is_union && fields.first().is_some_and(|(name, _)| &**name == "0") {
        return write_items(f, ['(', ')'], fields, 0, |f, (_, value)| value.fmt(f));
    }
    write_items(f, ['{', '}'], fields, 0, |f, (name, value)| {
        match (&**name, &value.data) {
            ("", Data::Absent(Absence::CutShort)) => value.fmt(f),
            ("", _) => write!(f, "<union>={value}"),
            _ => {
                f.write_char('.')?;
                write_name(f, name)?;
                f.write_char('=')?;
                value.fmt(f)
            }
        }
    })
}

/// Names come from debug info, which is no more to be trusted with a terminal than the target's strings are.
fn write_name(f: &mut Formatter<'_>, name: &str) -> fmt::Result {
    if !name.contains(char::is_control) {
        return f.write_str(name);
    }
    for c in name.chars() {
        if c.is_control() {
            write_escaped(f, c, '"')?;
        } else {
            f.write_char(c)?;
        }
    }
    Ok(())
}

fn write_float(f: &mut Formatter<'_>, number: f64) -> fmt::Result {
    if number.is_nan() {
        f.write_str(if number.is_sign_negative() {
            "-nan"
        } else {
            "nan"
        })
    } else if number == 0.0 || (1e-5..1e17).contains(&number.abs()) {
        write!(f, "{number}")
    } else {
        write!(f, "{number:e}")
    }
}

fn write_char(f: &mut Formatter<'_>, code: u32) -> fmt::Result {
    f.write_char('\'')?;
    match u8::try_from(code) {
        Ok(byte) if byte.is_ascii() => write_escaped(f, byte.into(), '\'')?,
        Ok(byte) => write!(f, "\\{byte:03o}")?,
        Err(_) => write_code_point(f, code)?,
    }
    f.write_char('\'')
}

fn write_text(f: &mut Formatter<'_>, bytes: &[u8], rest: Option<Rest>) -> fmt::Result {
    f.write_char('"')?;
    // Without an early end this loop compiles to vector instructions, and most text needs no escape.
    let is_plain = !bytes
        .iter()
        .fold(false, |any, &byte| any | needs_escape(byte));
    match str::from_utf8(bytes) {
        Ok(text) if is_plain => f.write_str(text)?,
        _ => write_with_escapes(f, bytes)?,
    }
    f.write_char('"')?;
    match rest {
        None => Ok(()),
        Some(Rest::Unknown) => f.write_str("..."),
        Some(Rest::Digest { len, hash }) => write!(f, "...({len} bytes, hash {hash:016x})"),
    }
}

fn needs_escape(byte: u8) -> bool {
    !matches!(byte, b' '..=b'~') || byte == b'"' || byte == b'\\'
}

fn write_with_escapes(f: &mut Formatter<'_>, bytes: &[u8]) -> fmt::Result {
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            write_escaped(f, c, '"')?;
        }
        for byte in chunk.invalid() {
            write!(f, "\\{byte:03o}")?;
        }
    }
    Ok(())
}

fn write_escaped(f: &mut Formatter<'_>, c: char, quote: char) -> fmt::Result {
    match c {
        '\x07'..='\r' => write!(f, "\\{}", char::from(b"abtnvfr"[c as usize - 7])),
        _ if c == quote || c == '\\' => write!(f, "\\{c}"),
        ' '..='~' => f.write_char(c),
        _ if c.is_ascii() => write!(f, "\\{:03o}", u32::from(c)),
        _ => write_code_point(f, c.into()),
    }
}

pub fn write_code_point(out: &mut impl Write, code: u32) -> fmt::Result {
    if code <= 0xffff {
        write!(out, "\\u{code:04X}")
    } else {
        write!(out, "\\U{code:08X}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::vars::value::types::TypeId;

    fn shown(data: Data) -> String {
        Value {
            ty: TypeId(0),
            data,
        }
        .to_string()
    }

    #[test]
    fn characters_are_escaped_as_systemtap_does() {
        let all = [b'A', b'\n', 7, b'\'', b'"', b'\\', 0, 0o310]
            .map(|byte| shown(Data::Char(byte.into())));
        assert_eq!(
            all.join(" "),
            r#"'A' '\n' '\a' '\'' '"' '\\' '\000' '\310'"#
        );
    }

    #[test]
    fn text_cannot_reach_a_terminal_raw() {
        let bytes = b"a\"\\\t\x1b[0m\xc3\xa9\xff\xf0\x9f\x98\x80".to_vec();
        assert_eq!(
            shown(Data::Text {
                addr: None,
                bytes,
                rest: None
            }),
            r#""a\"\\\t\033[0m\u00E9\377\U0001F600""#
        );
        assert_eq!(
            shown(Data::Enum {
                number: 1,
                name: Some("A\x1b".into())
            }),
            r"A\033"
        );
    }
}
