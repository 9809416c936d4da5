//! Text from a target, a binary or a trace, made safe for a terminal.

use super::Bytes;

/// For a name or a value, which must stay on one line.
pub fn escaped(text: &str) -> String {
    let is_plain = text.bytes().all(|byte| matches!(byte, b' '..=b'~'));
    if is_plain {
        text.to_owned()
    } else {
        Bytes::from(text).to_string()
    }
}

/// For running text, which keeps its newlines and tabs.
pub fn escaped_lines(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for piece in text.split_inclusive(['\n', '\t']) {
        let body = piece.trim_end_matches(['\n', '\t']);
        shown.extend([&escaped(body), &piece[body.len()..]]);
    }
    shown
}
