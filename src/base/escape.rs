//! Text from a target, a binary or a trace, made safe for a terminal.
//!
//! A backslash is left as it is, so text that has been escaped does not change if it is escaped
//! again.

use serde::Serialize;
use std::fmt::{self, Write};
use std::io;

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

/// Writes a line of JSON for the user. JSON itself asks for few escapes, and this adds those that a terminal needs.
pub fn print_json(mut out: impl io::Write, value: &impl Serialize) -> io::Result<()> {
    let mut serializer = serde_json::Serializer::with_formatter(&mut out, JsonEscapes);
    value.serialize(&mut serializer)?;
    writeln!(out)
}

struct JsonEscapes;

impl serde_json::ser::Formatter for JsonEscapes {
    fn write_string_fragment<W: io::Write + ?Sized>(
        &mut self,
        out: &mut W,
        text: &str,
    ) -> io::Result<()> {
        let mut written = 0;
        if !text.bytes().all(|byte| byte <= b'~') {
            for (at, c) in text.char_indices() {
                if c.is_control() || is_layout_control(c) {
                    write!(out, "{}\\u{:04x}", &text[written..at], c as u32)?;
                    written = at + c.len_utf8();
                }
            }
        }
        out.write_all(&text.as_bytes()[written..])
    }
}

#[test]
fn json_has_no_controls_and_still_says_the_same() {
    let text = "a\x1b\x7f\u{9b}é\u{202e}z";
    let mut json = Vec::new();
    print_json(&mut json, &text).unwrap();
    assert_eq!(
        json.trim_ascii_end(),
        r#""a\u001b\u007f\u009bé\u202ez""#.as_bytes()
    );
    assert_eq!(serde_json::from_slice::<String>(&json).unwrap(), text);
}
