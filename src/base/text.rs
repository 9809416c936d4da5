//! Text files as editors and shells save them: with a byte-order mark, or in UTF-16.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Read, Write};

const UTF8_MARK: &[u8] = b"\xef\xbb\xbf";

type Unit = fn([u8; 2]) -> u16;

fn utf16_unit(start: &[u8]) -> Option<Unit> {
    match start {
        [0xff, 0xfe, ..] => Some(u16::from_le_bytes),
        [0xfe, 0xff, ..] => Some(u16::from_be_bytes),
        _ => None,
    }
}

pub fn is_utf16(start: &[u8]) -> bool {
    utf16_unit(start).is_some()
}

/// The text without its mark, and in UTF-8 if the mark said UTF-16.
pub fn unmarked<'r>(mut input: impl BufRead + 'r) -> io::Result<Box<dyn Read + 'r>> {
    let start = input.fill_buf()?;
    if let Some(unit) = utf16_unit(start) {
        input.consume(2);
        return Ok(Box::new(Utf16 {
            input,
            unit,
            undecoded: Vec::new(),
            decoded: VecDeque::new(),
        }));
    }
    if start.starts_with(UTF8_MARK) {
        input.consume(UTF8_MARK.len());
    }
    Ok(Box::new(input))
}

/// All of an `unmarked` text, or `None` if it has more than `most` bytes, as a device may.
pub fn read_text(input: impl Read, most: u64) -> io::Result<Option<Vec<u8>>> {
    let mut text = Vec::new();
    let len = unmarked(BufReader::new(input))?
        .take(most + 1)
        .read_to_end(&mut text)?;
    text.shrink_to_fit();
    Ok((len as u64 <= most).then_some(text))
}

struct Utf16<R> {
    input: R,
    unit: Unit,
    /// The start of a character whose rest is still to come.
    undecoded: Vec<u8>,
    decoded: VecDeque<u8>,
}

impl<R: BufRead> Read for Utf16<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        while self.decoded.is_empty() {
            let more = self.input.fill_buf()?;
            let len = more.len();
            self.undecoded.extend_from_slice(more);
            self.input.consume(len);
            if len == 0 {
                self.decoded.extend(self.undecoded.drain(..));
                break;
            }
            let mut units: Vec<u16> = self
                .undecoded
                .as_chunks()
                .0
                .iter()
                .copied()
                .map(self.unit)
                .collect();
            units.pop_if(|last| (0xd800..0xdc00).contains(last));
            self.undecoded.drain(..2 * units.len());
            for character in char::decode_utf16(units) {
                match character {
                    Ok(character) => self
                        .decoded
                        .extend(character.encode_utf8(&mut [0; 4]).as_bytes()),
                    Err(error) => write!(self.decoded, "\\u{{{:x}}}", error.unpaired_surrogate())?,
                }
            }
        }
        self.decoded.read(into)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_character_may_be_split_between_reads() {
        let wide: Vec<u8> = "\u{feff}é\u{1f600}\n"
            .encode_utf16()
            .chain([0xdc00])
            .flat_map(u16::to_be_bytes)
            .collect();
        for capacity in 2..8 {
            let text = io::read_to_string(
                unmarked(BufReader::with_capacity(capacity, &wide[..])).unwrap(),
            );
            assert_eq!(text.unwrap(), "é\u{1f600}\n\\u{dc00}");
        }
    }
}
