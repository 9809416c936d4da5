//! Text from a target, a binary or a trace, made safe for a terminal.
//!
//! A backslash is left as it is, so text that has been escaped does not change if it is escaped
//! again.

use std::fmt::{self, Write};

/// Writes the bytes with an escape in place of each control character, and of each byte that is not
/// UTF-8.
pub fn write_escaped(out: &mut impl Write, bytes: &[u8]) -> fmt::Result {
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            match c {
                '\n' | '\r' | '\t' => write!(out, "{}", c.escape_default())?,
                _ if c.is_ascii_control() => write!(out, "\\x{:02x}", c as u32)?,
                _ if c.is_control() || is_layout_control(c) => {
                    write!(out, "{}", c.escape_unicode())?
                }
                _ => out.write_char(c)?,
            }
        }
        for byte in chunk.invalid() {
            write!(out, "\\x{byte:02x}")?;
        }
    }
    Ok(())
}

/// Whether it is one of Unicode's `Bidi_Control` characters, which reorder the text around them and
/// so can disguise it, or the separator of lines or of paragraphs.
fn is_layout_control(c: char) -> bool {
    matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// For a name or a value, which must stay on one line.
pub fn escaped(text: &str) -> String {
    let is_plain = text.bytes().all(|byte| matches!(byte, b' '..=b'~'));
    if is_plain {
        return text.to_owned();
    }
    let mut shown = String::with_capacity(text.len());
    write_escaped(&mut shown, text.as_bytes()).expect("a string takes any text");
    shown
}

/// For running text, which keeps its newlines and tabs.
pub fn escaped_lines(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for piece in text.split_inclusive(['\n', '\t']) {
        let body = piece.trim_end_matches(['\n', '\t']);
        shown += &escaped(body);
        shown += &piece[body.len()..];
    }
    shown
}
