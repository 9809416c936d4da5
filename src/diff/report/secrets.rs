//! The secrets that a process was given, so that their copies can be kept out of a report.
//!
//! A secret is known by the name of its variable or option. Its copies have other names, and are
//! known by their text.

use crate::base::Bytes;
use crate::trace::context::{Context, looks_secret};
use std::cmp::Reverse;

pub const HIDDEN: &str = "<hidden>";
/// Shorter text turns up inside other text by chance.
pub const MIN_DISTINCTIVE_LEN: usize = 4;
/// A long value is captured or shown only in part, so any piece of this length gives it away.
const PIECE_LEN: usize = 32;

#[derive(Default)]
pub struct Secrets {
    /// The longest first, as one may contain another.
    values: Vec<Bytes>,
    /// As they are displayed.
    pieces: Vec<String>,
}

impl Secrets {
    pub fn of<'c>(contexts: impl IntoIterator<Item = &'c Context>) -> Secrets {
        let given = contexts.into_iter().flat_map(named_values);
        let secret = given
            .filter(|(name, value)| value.len() >= MIN_DISTINCTIVE_LEN && is_secret_name(name));
        let mut values: Vec<Bytes> = secret.map(|(_, value)| value.into()).collect();
        values.sort_by_cached_key(|value| (Reverse(value.len()), value.clone()));
        values.dedup();
        let pieces = values
            .iter()
            .flat_map(|value| value.chunks_exact(PIECE_LEN.min(value.len())));
        Secrets {
            pieces: pieces.map(|piece| Bytes::from(piece).to_string()).collect(),
            values,
        }
    }

    /// Whether text that is about to be displayed gives one away.
    pub fn are_in(&self, shown: &str) -> bool {
        self.pieces.iter().any(|piece| shown.contains(piece))
    }

    /// Replaces each whole secret in raw text.
    pub fn hide(&self, text: &[u8]) -> Bytes {
        let mut text = text.to_vec();
        for value in &self.values {
            let starts: Vec<usize> = memchr::memmem::find_iter(&text, &value[..]).collect();
            for start in starts.into_iter().rev() {
                text.splice(start..start + value.len(), HIDDEN.bytes());
            }
        }
        Bytes(text)
    }
}

/// What a report shows for a secret's value. That a secret is missing is no secret, and may be the
/// cause.
pub fn hidden(value: String) -> String {
    if ["0x0", "NULL", "\"\""].contains(&&*value) {
        value
    } else {
        HIDDEN.into()
    }
}

/// Whether a name in a variable's path, or in a struct that is shown whole, is that of a secret.
pub fn names_secret(text: &str) -> bool {
    text.split(|c: char| !c.is_alphanumeric() && c != '_')
        .any(looks_secret)
}

/// Of a variable, or of an option such as `--api-token`.
pub fn is_secret_name(name: &[u8]) -> bool {
    str::from_utf8(name)
        .is_ok_and(|name| !name.contains(' ') && looks_secret(&name.replace('-', "_")))
}

/// `NAME=value` in the environment or the arguments, and `--name value`.
fn named_values(context: &Context) -> impl Iterator<Item = (&[u8], &[u8])> {
    let joined = context
        .environment
        .iter()
        .chain(&context.arguments)
        .map(Bytes::split_variable);
    let takes_value = |word: &[u8]| {
        word.starts_with(b"-") && !word.starts_with(b"--no-") && !word.contains(&b'=')
    };
    let pairs = context
        .arguments
        .iter()
        .zip(context.arguments.iter().skip(1));
    let apart =
        pairs.filter(move |(option, value)| takes_value(option) && !value.starts_with(b"-"));
    joined.chain(apart.map(|(option, value)| (&option[..], &value[..])))
}
