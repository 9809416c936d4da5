//! A text log, cleaned of the ways in which it was saved.

use crate::base::read_text;
use regex::Regex;
use std::borrow::Cow;
use std::io::{self, Read};
use std::sync::LazyLock;

/// Both logs are held in memory, with 17 bytes for each word, and about 200 more for each distinct
/// one while `similar` compares them. The first two limits bound the former. Logs that share more distinct
/// words than the third are compared a part at a time.
pub(super) const MAX_BYTES: u64 = 256 << 20;
pub(super) const MAX_WORDS: usize = 16 << 20;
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
        "{name} makes over {} MiB or {MAX_WORDS} words; give -3 without -s, or choose less with --function or --file",
        MAX_BYTES >> 20
    )]
    TooManyEvents { name: String },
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
        // The limits are checked before the slower work, so that a refusal comes soon.
        let bytes = bytes
            .filter(|it| count_words(it) <= MAX_WORDS)
            .ok_or_else(too_long)?;
        let name = name.to_owned();
        let mut line_start = 0;
        for end in memchr::memchr_iter(b'\n', &bytes).chain([bytes.len()]) {
            let line = &bytes[line_start..end];
            if line.len() > MAX_LINE_BYTES && line[line.len() - MAX_LINE_BYTES] != 0 {
                return Err(LogError::LongLine { name });
            }
            line_start = end + 1;
        }
        let text = cleaned(escape_invalid_bytes(bytes).ok_or_else(too_long)?);
        Ok(Log { name, text })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn text(&self) -> &str {
        &self.text
    }
}

/// It has no branch, so the compiler can look at many bytes at once.
pub(super) fn count_words(text: &[u8]) -> usize {
    let is_space = |byte: u8| (byte == b' ') | (b'\t'..=b'\r').contains(&byte);
    let later = text.iter().zip(text.iter().skip(1));
    let starts = later.map(|(&before, &byte)| usize::from(is_space(before) & !is_space(byte)));
    starts.sum::<usize>() + usize::from(text.first().is_some_and(|&byte| !is_space(byte)))
}

/// The text without terminal codes, and with one `\n` after each line. NULs before a line are a hole in
/// the file, as logrotate's copytruncate leaves one.
fn cleaned(mut text: String) -> String {
    if let Cow::Owned(plain) = TERMINAL_CODES.replace_all(&text, "") {
        text = plain;
    }
    let mut cleaned = String::with_capacity(text.len() + 1);
    for line in text.split_terminator('\n') {
        cleaned += line.trim_start_matches('\0');
        cleaned.push('\n');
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
