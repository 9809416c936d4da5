//! A text log, cleaned of the ways in which it was saved.

use crate::base::read_text;
use regex::Regex;
use std::borrow::Cow;
use std::io::{self, Read};
use std::sync::LazyLock;

/// Both logs are held in memory, with 17 bytes for each word, and about 200 more for each distinct
/// one while `similar` compares them. These three limits bound that.
pub(super) const MAX_BYTES: u64 = 256 << 20;
const MAX_WORDS: usize = 16 << 20;
pub(super) const MAX_DISTINCT_WORDS: usize = 3 << 20;
/// All the masks of one line are held in memory at once.
const MAX_LINE_BYTES: usize = 64 << 20;

/// Control sequences such as colours, titles and links, and choices of character set.
static TERMINAL_CODES: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[()][0-9A-B])")
        .expect("a valid pattern")
});

#[derive(Debug, thiserror::Error)]
pub enum LogError {
    #[error("cannot read {name}: {source}")]
    Read { name: String, source: io::Error },
    #[error(
        "{name} is over {} MiB or {MAX_WORDS} words, the most that the word view takes; cut it \
         with head or grep",
        MAX_BYTES >> 20
    )]
    TooLong { name: String },
    #[error(
        "{name} has a line of over {} MiB, so it is hardly a log; break it with fold",
        MAX_LINE_BYTES >> 20
    )]
    LongLine { name: String },
    #[error(
        "{name} makes over {} MiB or {MAX_WORDS} words; give -3, or record fewer functions",
        MAX_BYTES >> 20
    )]
    TooManyEvents { name: String },
    #[error(
        "{} and {} share over {MAX_DISTINCT_WORDS} distinct words, the most that the word view \
         takes; hide counters and times with --mask, or cut the logs with head or grep",
        names[0], names[1]
    )]
    TooVaried { names: [String; 2] },
}

pub struct Log {
    pub(super) name: String,
    /// Each line ends with `\n`.
    pub(super) text: String,
}

impl Log {
    /// Reads a log that messages are to call `name`. `source` may be a pipe.
    pub fn read(name: &str, source: impl Read) -> Result<Log, LogError> {
        let too_long = || LogError::TooLong {
            name: name.to_owned(),
        };
        let bytes = read_text(source, MAX_BYTES).map_err(|source| LogError::Read {
            name: name.to_owned(),
            source,
        })?;
        let text = escape_invalid_bytes(bytes.ok_or_else(too_long)?).ok_or_else(too_long)?;
        let log = Log::new(name, cleaned(text)).ok_or_else(too_long)?;
        if log.text.lines().any(|line| line.len() > MAX_LINE_BYTES) {
            return Err(LogError::LongLine { name: log.name });
        }
        Ok(log)
    }

    /// `None` if the text is too long.
    pub(super) fn new(name: &str, text: String) -> Option<Log> {
        let pieces = text
            .as_bytes()
            .split(|byte| matches!(byte, b' ' | b'\t'..=b'\r'));
        let mut words = pieces.filter(|word| !word.is_empty());
        if text.len() as u64 > MAX_BYTES || words.nth(MAX_WORDS).is_some() {
            return None;
        }
        Some(Log {
            name: name.to_owned(),
            text,
        })
    }
}

/// The text without terminal codes, and with one `\n` after each line. A lone `\r` ends a line too.
fn cleaned(mut text: String) -> String {
    if let Cow::Owned(plain) = TERMINAL_CODES.replace_all(&text, "") {
        text = plain;
    }
    let mut cleaned = String::with_capacity(text.len() + 1);
    for line in text.split_terminator('\n') {
        for part in line.trim_end_matches('\r').split('\r') {
            cleaned += part;
            cleaned.push('\n');
        }
    }
    cleaned
}

/// Writes each byte that is not UTF-8 as the `\xNN` that it is shown as. It is then compared like
/// any other text, and the `.` of a mask matches it. Gives `None` if the text grows too long.
fn escape_invalid_bytes(bytes: Vec<u8>) -> Option<String> {
    let bytes = match String::from_utf8(bytes) {
        Ok(text) => return Some(text),
        Err(error) => error.into_bytes(),
    };
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text += chunk.valid();
        text.extend(chunk.invalid().escape_ascii().map(char::from));
        if text.len() as u64 > MAX_BYTES {
            return None;
        }
    }
    Some(text)
}
