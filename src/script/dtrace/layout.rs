//! Objects as `print()` shows them: each member that is not 0, with its type.

use super::datum::integer;
use crate::script::value::escape;
use std::io::Write;
use std::rc::Rc;

/// DTrace indents an object to where the actions' output starts.
const INDENT: usize = 44;

/// As much of a type as printing an object of it needs.
pub struct ValueLayout {
    pub type_name: String,
    pub size: usize,
    pub kind: LayoutKind,
}

pub enum LayoutKind {
    Integer {
        signed: bool,
    },
    Character,
    /// A pointer, and anything else that is shown in hexadecimal.
    Address,
    Enum(Vec<(Rc<str>, i64)>),
    Array(Rc<ValueLayout>),
    Record(Vec<LayoutMember>),
}

pub struct LayoutMember {
    pub name: Rc<str>,
    pub bit_offset: usize,
    /// The width of a bit-field, or 0.
    pub bits: usize,
    pub layout: Rc<ValueLayout>,
}

// Writing to a vector cannot fail.
impl ValueLayout {
    /// `bytes` may be fewer than the object has.
    pub fn print(&self, addr: u64, bytes: &[u8], out: &mut Vec<u8>) {
        let _ = write!(out, "{addr:#x} = *\n{:INDENT$}", "");
        self.write(bytes, INDENT, out);
        out.push(b'\n');
    }

    fn write(&self, bytes: &[u8], indent: usize, out: &mut Vec<u8>) {
        let _ = write!(out, "({})", self.type_name);
        let mut word = [0; 8];
        let len = bytes.len().min(word.len());
        word[..len].copy_from_slice(&bytes[..len]);
        let number = |signed| {
            integer(
                i64::from_le_bytes(word),
                self.size.clamp(1, 8) as u8,
                signed,
            )
        };
        match &self.kind {
            LayoutKind::Integer { signed } => _ = write!(out, "{}", number(*signed)),
            LayoutKind::Address => _ = write!(out, "{:#x}", number(false)),
            LayoutKind::Character => {
                out.push(b'\'');
                escape(word[0], b'\'', out);
                out.push(b'\'');
            }
            LayoutKind::Enum(values) => match values
                .iter()
                .find(|(_, value)| i128::from(*value) == number(true))
            {
                Some((name, _)) => out.extend_from_slice(name.as_bytes()),
                None => _ = write!(out, "{}", number(true)),
            },
            LayoutKind::Array(element) => {
                out.extend_from_slice(b" [\n");
                for bytes in bytes.chunks(element.size.max(1)) {
                    if matches!(element.kind, LayoutKind::Character) && bytes == [0] {
                        break;
                    }
                    element.write_part("", bytes, indent + 1, out);
                }
                let _ = write!(out, "{:indent$}]", "");
            }
            LayoutKind::Record(members) => {
                out.extend_from_slice(b" {\n");
                for member in members {
                    let bytes = member.bytes_in(bytes);
                    if bytes.iter().any(|&byte| byte != 0) {
                        member
                            .layout
                            .write_part(&member.name, &bytes, indent + 1, out);
                    }
                }
                let _ = write!(out, "{:indent$}}}", "");
            }
        }
    }

    /// Writes a line for a member or an element, unless it is a number that was cut in two.
    fn write_part(&self, name: &str, bytes: &[u8], indent: usize, out: &mut Vec<u8>) {
        if bytes.len() < self.size
            && !matches!(self.kind, LayoutKind::Array(_) | LayoutKind::Record(_))
        {
            return;
        }
        let _ = write!(out, "{:indent$}", "");
        if !name.is_empty() {
            let _ = write!(out, ".{name} = ");
        }
        self.write(bytes, indent, out);
        out.extend_from_slice(b",\n");
    }
}

impl LayoutMember {
    /// As many of its bytes as `record` has. A bit-field is widened to its type.
    fn bytes_in(&self, record: &[u8]) -> Vec<u8> {
        let rest = record.get(self.bit_offset / 8..).unwrap_or_default();
        if self.bits == 0 {
            return rest[..rest.len().min(self.layout.size)].to_vec();
        }
        let mut wide = [0; 16];
        let len = (self.bit_offset % 8 + self.bits).div_ceil(8);
        let (Some(bytes), Some(room)) = (rest.get(..len), wide.get_mut(..len)) else {
            return Vec::new();
        };
        room.copy_from_slice(bytes);
        let at_top = u128::from_le_bytes(wide) << (128 - self.bit_offset % 8 - self.bits);
        let value = match self.layout.kind {
            LayoutKind::Integer { signed: true } => (at_top as i128 >> (128 - self.bits)) as u128,
            _ => at_top >> (128 - self.bits),
        };
        value
            .to_le_bytes()
            .into_iter()
            .take(self.layout.size)
            .collect()
    }
}
