//! Text from a process, which need not be UTF-8.

use super::escape::write_escaped;
use serde::{Deserialize, Serialize};
use std::ffi::{OsStr, OsString};
use std::fmt;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

/// In JSON it is a string if it is UTF-8, and otherwise a list of numbers. `Display` escapes it for
/// a terminal.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(from = "Stored", into = "Stored")]
pub struct Bytes(pub Vec<u8>);

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Stored {
    Text(String),
    Raw(Vec<u8>),
}

impl Bytes {
    pub fn as_os_str(&self) -> &OsStr {
        OsStr::from_bytes(self)
    }

    pub fn as_path(&self) -> &Path {
        Path::new(self.as_os_str())
    }

    /// The name and the value of an entry of the environment.
    pub fn split_variable(&self) -> (&[u8], &[u8]) {
        match memchr::memchr(b'=', self) {
            Some(at) => (&self[..at], &self[at + 1..]),
            None => (self, &[]),
        }
    }
}

impl std::ops::Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl AsRef<[u8]> for Bytes {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_escaped(f, self)
    }
}

impl From<Stored> for Bytes {
    fn from(stored: Stored) -> Bytes {
        match stored {
            Stored::Text(text) => Bytes(text.into_bytes()),
            Stored::Raw(bytes) => Bytes(bytes),
        }
    }
}

impl From<Bytes> for Stored {
    fn from(bytes: Bytes) -> Stored {
        match String::from_utf8(bytes.0) {
            Ok(text) => Stored::Text(text),
            Err(error) => Stored::Raw(error.into_bytes()),
        }
    }
}

impl From<&[u8]> for Bytes {
    fn from(bytes: &[u8]) -> Bytes {
        Bytes(bytes.to_vec())
    }
}

impl From<&str> for Bytes {
    fn from(text: &str) -> Bytes {
        text.as_bytes().into()
    }
}

impl From<String> for Bytes {
    fn from(text: String) -> Bytes {
        Bytes(text.into_bytes())
    }
}

impl From<OsString> for Bytes {
    fn from(text: OsString) -> Bytes {
        Bytes(text.into_vec())
    }
}

impl From<PathBuf> for Bytes {
    fn from(path: PathBuf) -> Bytes {
        path.into_os_string().into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_bytes_survive_json() {
        for (bytes, json) in [(&b"caf\xc3\xa9"[..], "\"café\""), (b"\xe9\0", "[233,0]")] {
            assert_eq!(serde_json::to_string(&Bytes::from(bytes)).unwrap(), json);
            assert_eq!(&*serde_json::from_str::<Bytes>(json).unwrap(), bytes);
        }
    }

    #[test]
    fn nothing_shown_can_drive_a_terminal() {
        assert_eq!(
            Bytes::from(&b"\x1b[2J\n\xff\xc2\x9b"[..]).to_string(),
            "\\x1b[2J\\n\\xff\\u{9b}"
        );
    }
}
