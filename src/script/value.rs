//! What a script computes with.

use std::io::Write;
use std::rc::Rc;

/// Strings are bytes, since they come from the target as they are.
pub type Text = Rc<[u8]>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ScriptValue {
    Long(i64),
    Text(Text),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScriptType {
    Long,
    Text,
    /// What a function that returns nothing gives.
    Void,
}

impl ScriptType {
    /// The value of a variable that was never assigned.
    pub fn zero(self) -> ScriptValue {
        if self == ScriptType::Text {
            ScriptValue::Text(Text::default())
        } else {
            ScriptValue::NOTHING
        }
    }

    /// What messages call a value of this type.
    pub fn noun(self) -> &'static str {
        match self {
            ScriptType::Long => "a number",
            ScriptType::Text => "a string",
            ScriptType::Void => "no value",
        }
    }
}

impl ScriptValue {
    /// The result of a statement, which the checker lets nobody look at.
    pub const NOTHING: ScriptValue = ScriptValue::Long(0);

    /// The number that the checker has found it to be.
    #[inline]
    pub fn long(&self) -> i64 {
        match self {
            ScriptValue::Long(number) => *number,
            ScriptValue::Text(_) => unreachable!("the checker let a string pass for a number"),
        }
    }

    /// The string that the checker has found it to be.
    #[inline]
    pub fn text(&self) -> &[u8] {
        match self {
            ScriptValue::Text(text) => text,
            ScriptValue::Long(_) => unreachable!("the checker let a number pass for a string"),
        }
    }

    pub fn ty(&self) -> ScriptType {
        match self {
            ScriptValue::Long(_) => ScriptType::Long,
            ScriptValue::Text(_) => ScriptType::Text,
        }
    }

    /// Makes it 0 or "".
    pub fn clear(&mut self) {
        *self = self.ty().zero();
    }

    /// Appends it as `print` shows it.
    #[inline]
    pub fn print(&self, out: &mut Vec<u8>) {
        match self {
            ScriptValue::Text(text) => out.extend_from_slice(text),
            ScriptValue::Long(number) => {
                out.extend_from_slice(itoa::Buffer::new().format(*number).as_bytes())
            }
        }
    }
}

macro_rules! convert {
    ($($from:ty => |$it:ident| $value:expr;)*) => {
        $(impl From<$from> for ScriptValue {
            #[inline]
            fn from($it: $from) -> ScriptValue {
                $value
            }
        })*
    };
}

convert! {
    i64 => |number| ScriptValue::Long(number);
    u64 => |number| ScriptValue::Long(number as i64);
    usize => |number| ScriptValue::Long(number as i64);
    i32 => |number| ScriptValue::Long(number.into());
    u32 => |number| ScriptValue::Long(number.into());
    bool => |truth| ScriptValue::Long(truth.into());
    &[u8] => |bytes| ScriptValue::Text(bytes.into());
    Vec<u8> => |bytes| ScriptValue::Text(bytes.into());
    &str => |text| text.as_bytes().into();
    String => |text| text.as_bytes().into();
}

/// The letters of C's escapes, each with the byte that it stands for.
pub const LETTER_ESCAPES: [(u8, u8); 7] = [
    (b'a', 0x07),
    (b'b', 0x08),
    (b't', b'\t'),
    (b'n', b'\n'),
    (b'v', 0x0b),
    (b'f', 0x0c),
    (b'r', b'\r'),
];

/// A number as C writes it, with its sign. Those from 2^63 up wrap around.
pub fn parse_number(text: &str) -> Option<i64> {
    match text.strip_prefix('-') {
        Some(magnitude) => Some(parse_magnitude(magnitude)?.wrapping_neg()),
        None => parse_magnitude(text),
    }
}

fn parse_magnitude(text: &str) -> Option<i64> {
    let (digits, radix) = match text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        Some(digits) => (digits, 16),
        None if text.starts_with('0') => (text, 8),
        None => (text, 10),
    };
    Some(u64::from_str_radix(digits, radix).ok()? as i64)
}

/// Appends a byte as C would write it between the quotes `quote`.
pub fn escape(byte: u8, quote: u8, out: &mut Vec<u8>) {
    if byte == quote || byte == b'\\' {
        out.extend([b'\\', byte]);
    } else if matches!(byte, b' '..=b'~') {
        out.push(byte);
    } else if let Some(&(letter, _)) = LETTER_ESCAPES.iter().find(|(_, code)| *code == byte) {
        out.extend([b'\\', letter]);
    } else {
        // Writing to a vector cannot fail.
        let _ = write!(out, "\\{byte:03o}");
    }
}

/// The text as C would write it, without the quotes around it.
pub fn escaped(text: &[u8]) -> String {
    let mut out = Vec::new();
    for &byte in text {
        escape(byte, b'"', &mut out);
    }
    out.into_iter().map(char::from).collect()
}

/// The text as a string literal of C.
pub fn quoted(text: &[u8]) -> String {
    format!("\"{}\"", escaped(text))
}
