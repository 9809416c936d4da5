//! Single values as DTrace prints them where no format is given.

use super::options::DOptions;
use crate::script::capture::narrow;
use crate::script::value::ScriptValue;
use std::io::Write;

/// As much of a value's type as printing it needs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DatumKind {
    /// Also a pointer.
    Integer {
        size: u8,
        signed: bool,
    },
    /// The value is its bits.
    Float {
        size: u8,
    },
    String,
    /// A structure, a union or an array, as its bytes.
    Bytes,
    /// The value is a line for each frame.
    Stack,
    /// The value is the name.
    Symbol,
}

/// The bytes of a value that is not a number. A null string has none.
pub(super) fn text_of(value: &ScriptValue) -> &[u8] {
    match value {
        ScriptValue::Text(text) => text,
        ScriptValue::Long(_) => &[],
    }
}

fn write_left_aligned(text: &[u8], width: usize, out: &mut Vec<u8>) {
    out.extend_from_slice(b"  ");
    out.extend_from_slice(text);
    out.extend(std::iter::repeat_n(b' ', width.saturating_sub(text.len())));
}

/// The value of an integer of this size, whatever has been left above its bytes.
pub(super) fn integer(value: i64, size: u8, signed: bool) -> i128 {
    match signed {
        true => narrow(value, size, true).into(),
        false => (narrow(value, size, false) as u64).into(),
    }
}

// Writing to a vector cannot fail, here and below.
impl DatumKind {
    /// As `trace()` prints it.
    pub fn write_traced(self, value: &ScriptValue, options: &DOptions, out: &mut Vec<u8>) {
        match self {
            DatumKind::Integer { size, .. } | DatumKind::Float { size } if options.raw_bytes => {
                write_dump(&value.long().to_le_bytes()[..size.into()], out);
            }
            DatumKind::Float { size } => {
                write_dump(&value.long().to_le_bytes()[..size.into()], out)
            }
            DatumKind::Integer { size, signed } => {
                let number = integer(value.long(), size, signed);
                let width = match (size, signed) {
                    (1, _) => 3,
                    (2, _) => 5,
                    (4, _) => 10,
                    (_, true) => 19,
                    (_, false) => 20,
                };
                let _ = match options.quiet {
                    true => write!(out, "{number}"),
                    false => write!(out, " {number:width$}"),
                };
            }
            DatumKind::String if options.raw_bytes => {
                let mut bytes = text_of(value).to_vec();
                bytes.resize(options.string_size + 1, 0);
                write_dump(&bytes, out);
            }
            DatumKind::String if options.quiet => out.extend_from_slice(text_of(value)),
            DatumKind::String => write_left_aligned(text_of(value), 33, out),
            DatumKind::Bytes | DatumKind::Stack | DatumKind::Symbol => {
                self.write_key(value, options, out)
            }
        }
    }

    /// As a key of an aggregation is printed.
    pub fn write_key(self, value: &ScriptValue, options: &DOptions, out: &mut Vec<u8>) {
        match self {
            DatumKind::Integer { size, signed } => {
                let width = match size {
                    1 => 3,
                    2 => 5,
                    4 => 8,
                    _ => 16,
                };
                // Later keys may be wider than the first, which gave the type.
                let number = integer(value.long(), size_of::<i64>() as u8, signed);
                let _ = write!(out, " {number:width$}");
            }
            DatumKind::Float { size } => {
                write_dump(&value.long().to_le_bytes()[..size.into()], out)
            }
            DatumKind::String | DatumKind::Symbol => write_left_aligned(text_of(value), 50, out),
            DatumKind::Bytes => write_dump(text_of(value), out),
            DatumKind::Stack => write_stack(text_of(value), options.stack_indent, out),
        }
    }
}

pub fn write_stack(frames: &[u8], indent: usize, out: &mut Vec<u8>) {
    out.push(b'\n');
    for frame in frames.split_inclusive(|&byte| byte == b'\n') {
        out.extend(std::iter::repeat_n(b' ', indent));
        out.extend_from_slice(frame);
    }
}

/// A newline, a ruler, and then rows of an offset, 16 bytes in hex, and their ASCII.
pub fn write_dump(bytes: &[u8], out: &mut Vec<u8>) {
    const ROW_BYTES: usize = 16;
    out.extend_from_slice(
        b"\n             0  1  2  3  4  5  6  7  8  9  a  b  c  d  e  f  0123456789abcdef\n",
    );
    for (index, row) in bytes.chunks(ROW_BYTES).enumerate() {
        let _ = write!(out, "{:10x}:", index * ROW_BYTES);
        for byte in row {
            let _ = write!(out, " {byte:02x}");
        }
        out.extend(std::iter::repeat_n(b' ', 3 * (ROW_BYTES - row.len()) + 2));
        for &byte in row {
            out.push(if matches!(byte, b' '..=b'~') {
                byte
            } else {
                b'.'
            });
        }
        out.push(b'\n');
    }
}
