//! What a script computes with.

use std::io::Write;
use std::rc::Rc;

/// Strings are bytes, since they come from the target as they are.
pub type Text = Rc<[u8]>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Value {
    Long(i64),
    Text(Text),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    Long,
    Text,
    /// What a function that returns nothing gives.
    Void,
}

impl Type {
    /// The value of a variable that was never assigned.
    pub fn zero(self) -> Value {
        if self == Type::Text {
            Value::Text(Text::default())
        } else {
            Value::NOTHING
        }
    }

    pub fn noun(self) -> &'static str {
        match self {
            Type::Long => "a number",
            Type::Text => "a string",
            Type::Void => "no value",
        }
    }
}

impl Value {
    /// The result of a statement, which the checker lets nobody look at.
    pub const NOTHING: Value = Value::Long(0);

    #[inline]
    pub fn long(&self) -> i64 {
        match self {
            Value::Long(number) => *number,
            Value::Text(_) => unreachable!("the checker let a string pass for a number"),
        }
    }

    #[inline]
    pub fn text(&self) -> &[u8] {
        match self {
            Value::Text(text) => text,
            Value::Long(_) => unreachable!("the checker let a number pass for a string"),
        }
    }

    /// Makes it 0 or "".
    pub fn clear(&mut self) {
        *self = if matches!(self, Value::Long(_)) {
            Type::Long
        } else {
            Type::Text
        }
        .zero();
    }

    /// Appends it as `print` shows it.
    #[inline]
    pub fn print(&self, out: &mut Vec<u8>) {
        match self {
            Value::Text(text) => out.extend_from_slice(text),
            // Writing to a vector cannot fail.
            Value::Long(number) => _ = write!(out, "{number}"),
        }
    }
}

macro_rules! convert {
    ($($from:ty => |$it:ident| $value:expr;)*) => {
        $(impl From<$from> for Value {
            #[inline]
            fn from($it: $from) -> Value {
                $value
            }
        })*
    };
}

convert! {
    i64 => |number| Value::Long(number);
    u64 => |number| Value::Long(number as i64);
    usize => |number| Value::Long(number as i64);
    i32 => |number| Value::Long(number.into());
    u32 => |number| Value::Long(number.into());
    bool => |truth| Value::Long(truth.into());
    &[u8] => |bytes| Value::Text(bytes.into());
    Vec<u8> => |bytes| Value::Text(bytes.into());
    &str => |text| text.as_bytes().into();
    String => |text| text.as_bytes().into();
}

/// Appends a byte as C would write it between the quotes `quote`.
pub fn escape(byte: u8, quote: u8, out: &mut Vec<u8>) {
    match byte {
        7..=13 => out.extend([b'\\', b"abtnvfr"[usize::from(byte - 7)]]),
        _ if byte == quote || byte == b'\\' => out.extend([b'\\', byte]),
        b' '..=b'~' => out.push(byte),
        _ => out.extend([
            b'\\',
            b'0' + (byte >> 6),
            b'0' + (byte >> 3 & 7),
            b'0' + (byte & 7),
        ]),
    }
}

/// The text as C would write it, without the quotes around it.
pub fn escaped(text: &[u8]) -> String {
    let mut out = Vec::new();
    text.iter().for_each(|&byte| escape(byte, b'"', &mut out));
    out.into_iter().map(char::from).collect()
}

pub fn quoted(text: &[u8]) -> String {
    format!("\"{}\"", escaped(text))
}
