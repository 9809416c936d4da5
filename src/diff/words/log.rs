//! A text log, cleaned of the ways in which it was saved.

use regex::Regex;
use std::borrow::Cow;
use std::io::{self, Read};
use std::sync::LazyLock;

/// Both logs are held in memory, with 17 bytes for each word.
pub(super) const MAX_BYTES: u64 = 512 << 20;

/// What Windows puts where Latin-1 has control characters, from 0x80 on.
const WINDOWS_1252: &str = "€\u{81}‚ƒ„…†‡ˆ‰Š‹Œ\u{8d}Ž\u{8f}\u{90}‘’“”•–—˜™š›œ\u{9d}žŸ";

/// Control sequences such as colours, titles and links, and choices of character set.
static TERMINAL_CODES: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[()][0-9A-B])").expect("a valid pattern")
});

#[derive(Debug, thiserror::Error)]
pub enum LogError {
    #[error("cannot read {name}: {source}")]
    Read { name: String, source: io::Error },
    #[error("{name} is over {} MiB, the most that the word view takes; cut it with head or grep", MAX_BYTES >> 20)]
    TooLong { name: String },
    #[error("{name} makes over {} MiB of words; give -3, or record fewer functions", MAX_BYTES >> 20)]
    TooManyEvents { name: String },
}

pub struct Log {
    pub(super) name: String,
    /// Each line ends with `\n`.
    pub(super) text: String,
}

impl Log {
    /// `source` may be a pipe.
    pub fn read(name: &str, source: impl Read) -> Result<Log, LogError> {
        let mut bytes = Vec::new();
        match source.take(MAX_BYTES + 1).read_to_end(&mut bytes) {
            Err(source) => Err(LogError::Read { name: name.to_owned(), source }),
            Ok(len) if len as u64 > MAX_BYTES => Err(LogError::TooLong { name: name.to_owned() }),
            Ok(_) => Ok(Log::new(name, &bytes)),
        }
    }

    pub(super) fn new(name: &str, bytes: &[u8]) -> Log {
        let decoded = decode(bytes);
        let plain = TERMINAL_CODES.replace_all(decoded.trim_start_matches('\u{feff}'), "");
        let mut text = String::with_capacity(plain.len() + 1);
        for line in plain.split_terminator('\n') {
            for part in line.trim_end_matches('\r').split('\r') {
                text.extend([part, "\n"]);
            }
        }
        Log { name: name.to_owned(), text }
    }
}

/// UTF-16 by its byte-order mark, or else UTF-8 in which any stray byte is Latin-1.
fn decode(bytes: &[u8]) -> Cow<'_, str> {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let units = bytes.as_chunks().0.iter().map(|pair| unit(*pair));
        char::decode_utf16(units).collect::<Result<String, _>>().ok().filter(|_| bytes.len().is_multiple_of(2))
    };
    let wide = match bytes {
        [0xff, 0xfe, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] => utf16(u16::from_be_bytes),
        _ => None,
    };
    if let Some(text) = wide.map(Cow::Owned).or_else(|| str::from_utf8(bytes).ok().map(Cow::Borrowed)) {
        return text;
    }
    let high: Vec<char> = WINDOWS_1252.chars().chain('\u{a0}'..='\u{ff}').collect();
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().iter().map(|&byte| high[usize::from(byte & 0x7f)]));
    }
    Cow::Owned(text)
}
