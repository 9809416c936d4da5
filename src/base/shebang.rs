//! The `#!` line of a script.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::{ffi::OsStrExt, fs::FileExt};
use std::path::PathBuf;

/// As much of a script's first line as the kernel reads: its `BINPRM_BUF_SIZE`.
const SHEBANG_BYTES: usize = 256;

/// The words after `#!`, if the file is a script. The first is its interpreter.
pub fn shebang(file: &File) -> Option<Vec<PathBuf>> {
    let mut head = [0; SHEBANG_BYTES];
    let length = file.read_at(&mut head, 0).ok()?;
    let line = head[..length]
        .strip_prefix(b"#!")?
        .split(|&byte| byte == b'\n')
        .next()?;
    let words = line
        .split(u8::is_ascii_whitespace)
        .filter(|word| !word.is_empty());
    Some(words.map(|word| OsStr::from_bytes(word).into()).collect())
}
