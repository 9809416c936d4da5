//! A text log, cleaned of the ways in which it was saved.

use crate::base::read_text;
use regex::Regex;
use std::borrow::Cow;
use std::io::{self, Read};
use std::sync::LazyLock;

/// Both logs are held in memory, with 17 bytes for each word, and about 200 more for each distinct one while `similar`
/// compares them.
pub(super) const MAX_BYTES: u64 = 256 << 20;
const MAX_WORDS: usize = 16 << 20;
pub(super) const MAX_DISTINCT_WORDS: usize = 3 << 20;
/// The masks of a line are held together.
const MAX_LINE_BYTES: usize = 64 << 20;

/// What Windows puts where Latin-1 has control characters, from 0x80 on.
const WINDOWS_1252: &str = "€\u{81}‚ƒ„…†‡ˆ‰Š‹Œ\u{8d}Ž\u{8f}\u{90}‘’“”•–—˜™š›œ\u{9d}žŸ";

/// Control sequences such as colours, titles and links, and choices of character set.
static TERMINAL_CODES: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[()][0-9A-B])")
        .expect("a valid pattern")
});

#[derive(Debug, thiserror::Error)]
pub enum LogError {
    #[error("cannot read {name}: {source}")]
    Read { name: String, source: io::Error },
    #[error("{name} is over {} MiB or {MAX_WORDS} words, the most that the word view takes; cut it with head or grep", MAX_BYTES >> 20)]
    TooLong { name: String },
    #[error("{name} has a line of over {} MiB, so it is hardly a log; break it with fold", MAX_LINE_BYTES >> 20)]
    LongLine { name: String },
    #[error("{name} makes over {} MiB or {MAX_WORDS} words; give -3, or record fewer functions", MAX_BYTES >> 20)]
    TooManyEvents { name: String },
    #[error(
        "{} and {} share over {MAX_DISTINCT_WORDS} distinct words, the most that the word view takes; hide counters and \
         times with --mask, or cut the logs with head or grep", names[0], names[1]
    )]
    TooVaried { names: [String; 2] },
}

pub struct Log {
    pub(super) name: String,
    /// Each line ends with `\n`.
    pub(super) text: String,
}

impl Log {
    /// `source` may be a pipe.
    pub fn read(name: &str, source: impl Read) -> Result<Log, LogError> {
        let bytes = read_text(source, MAX_BYTES).map_err(|source| LogError::Read {
            name: name.to_owned(),
            source,
        })?;
        let log = bytes
            .and_then(decode)
            .and_then(|text| Log::new(name, cleaned(text)));
        match log.ok_or_else(|| LogError::TooLong {
            name: name.to_owned(),
        })? {
            log if log.text.lines().any(|line| line.len() > MAX_LINE_BYTES) => {
                Err(LogError::LongLine { name: log.name })
            }
            log => Ok(log),
        }
    }

    /// `None` if the text is too long.
    pub(super) fn new(name: &str, text: String) -> Option<Log> {
        let words = || {
            text.as_bytes()
                .split(|byte| matches!(byte, b' ' | b'\t'..=b'\r'))
                .filter(|word| !word.is_empty())
        };
        (text.len() as u64 <= MAX_BYTES && words().nth(MAX_WORDS).is_none()).then(|| Log {
            name: name.to_owned(),
            text,
        })
    }
}

/// Without terminal codes, and with one `\n` after each line.
fn cleaned(mut text: String) -> String {
    if let Cow::Owned(plain) = TERMINAL_CODES.replace_all(&text, "") {
        text = plain;
    }
    let mut cleaned = String::with_capacity(text.len() + 1);
    for part in text
        .split_terminator('\n')
        .flat_map(|line| line.trim_end_matches('\r').split('\r'))
    {
        cleaned.extend([part, "\n"]);
    }
    cleaned
}

/// As UTF-8 in which any stray byte is Latin-1. `None` if that makes it too long.
fn decode(bytes: Vec<u8>) -> Option<String> {
    let bytes = match String::from_utf8(bytes) {
        Ok(text) => return Some(text),
        Err(error) => error.into_bytes(),
    };
    let high: Vec<char> = WINDOWS_1252.chars().chain('\u{a0}'..='\u{ff}').collect();
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(
            chunk
                .invalid()
                .iter()
                .map(|&byte| high[usize::from(byte & 0x7f)]),
        );
        if text.len() as u64 > MAX_BYTES {
            return None;
        }
    }
    Some(text)
}
