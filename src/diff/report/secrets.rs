//! The secrets that a process was given, so that their copies can be kept out of a report.
//!
//! A secret is known by the name of its variable or option, or as the password in a URL. Its copies
//! have other names, and are known by their text.

use crate::base::Bytes;
use crate::trace::context::{Context, is_named_as_secret, looks_secret, names_secret};
use regex::bytes::Regex;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

pub const HIDDEN: &str = "<hidden>";
/// Shorter text turns up inside other text by chance.
pub const MIN_DISTINCTIVE_LEN: usize = 4;
/// A long value is captured or shown only in part, so any piece of this length gives it away.
const PIECE_LEN: usize = 32;
const IS_VALID: &str = "the pattern is a constant";

/// A secret has few values in a run, and they are not short. What else a variable with such a name
/// holds, as the keys of a table, would hide much that is no secret.
const MIN_LEARNT_LEN: usize = 6;
const MAX_LEARNT_VALUES: usize = 8;

/// The texts of variables and members that were hidden for their names, by those names.
#[derive(Default)]
pub struct LearntSecrets(BTreeMap<String, BTreeSet<String>>);

impl LearntSecrets {
    /// Takes a variable that is hidden, with its value as it would have been shown.
    pub fn learn(&mut self, variable: &str, shown: &str) {
        static TEXT: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r#"(?-u)([\w-]+)["'\]]*(?:=| => |: )b?["']([^"']+)["']"#).expect(IS_VALID)
        });
        for found in TEXT.captures_iter(format!("{variable}={shown}").as_bytes()) {
            let text = String::from_utf8_lossy(&found[2]);
            let text = text.trim_end_matches("\\n").trim_end_matches("\\r");
            if is_secret_name(&found[1]) && text.len() >= MIN_LEARNT_LEN {
                let known = self
                    .0
                    .entry(String::from_utf8_lossy(&found[1]).into())
                    .or_default();
                if known.len() <= MAX_LEARNT_VALUES {
                    known.insert(text.to_owned());
                }
            }
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Secrets {
    /// The longest first, as one may contain another.
    values: Vec<Bytes>,
    /// As they are displayed.
    pieces: Vec<String>,
}

impl Secrets {
    pub fn of<'c>(contexts: impl IntoIterator<Item = &'c Context>) -> Secrets {
        let given = contexts.into_iter().flat_map(named_values);
        let mut values = Vec::new();
        for (name, value) in given {
            if is_secret_name(name) {
                values.push(Bytes::from(value));
            }
            values.extend(url_passwords(name).chain(url_passwords(value)));
        }
        Secrets::with_values(values)
    }

    /// These, and the secrets that lines of a file set, as in `password = …` or in a URL.
    pub fn and_those_in<'t>(&self, lines: impl IntoIterator<Item = &'t [u8]>) -> Secrets {
        static SETTING: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r#"(?-u)([\w-]+)["']?[ \t]*[=: ][ \t]*["']?([^\s"',;]+)"#).expect(IS_VALID)
        });
        let mut values = self.values.clone();
        for line in lines {
            values.extend(url_passwords(line));
            // A match that is no secret may end in the name of one, as in `export TOKEN=…`.
            let mut start = 0;
            while let Some(setting) = SETTING.captures_at(line, start) {
                if is_secret_name(&setting[1]) {
                    values.push(Bytes::from(&setting[2]));
                }
                start = setting.get(2).map_or(line.len(), |value| value.start());
            }
        }
        Secrets::with_values(values)
    }

    pub fn and_learnt(&self, learnt: &LearntSecrets) -> Secrets {
        let few = learnt.0.values().filter(|it| it.len() <= MAX_LEARNT_VALUES);
        let texts = few.flatten().map(|text| Bytes::from(text.as_bytes()));
        Secrets::with_values(self.values.iter().cloned().chain(texts).collect())
    }

    /// Whether a variable's value must not be shown: for its name, for that of a member, or for its text.
    pub fn cover(&self, variable: &str, shown: &str) -> bool {
        is_named_as_secret(variable, shown) || self.are_in(shown)
    }

    /// Replaces a whole value that gives one away.
    pub fn conceal(&self, shown: &mut String) {
        if self.are_in(shown) {
            *shown = HIDDEN.into();
        }
    }

    fn with_values(mut values: Vec<Bytes>) -> Secrets {
        values.retain(|value| value.len() >= MIN_DISTINCTIVE_LEN);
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

/// The passwords in the likes of `https://user:password@host`.
fn url_passwords(text: &[u8]) -> impl Iterator<Item = Bytes> {
    static URL: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?-u)://[^/:@\s]*:([^/\s]+)@").expect(IS_VALID));
    // Most texts have no `@`, and then the pattern need not even be compiled.
    let urls = text.contains(&b'@').then(|| URL.captures_iter(text));
    urls.into_iter().flatten().map(|url| Bytes::from(&url[1]))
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

/// Whether all that a file holds is taken for a secret, as in a key or in a list of passwords.
pub fn is_secret_file(path: &str) -> bool {
    const NAMES: [&str; 5] = [".pgpass", ".netrc", ".htpasswd", "shadow", "credentials"];
    let mut parts = path.rsplit('/');
    let (name, folder) = (parts.next().unwrap_or_default(), parts.next());
    NAMES.contains(&name)
        || name.ends_with(".key")
        || name.ends_with(".pem")
        || name.starts_with("id_") && !name.contains('.')
        || folder == Some("secrets")
        || names_secret(name) && name != "passwd"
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
