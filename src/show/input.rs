//! A file to show, which may be a trace or a text log.

use super::error::Error;
use crate::trace::Trace;
use std::io::{self, BufRead, BufReader};
use std::{fs::File, os::fd::AsFd, path::Path};

/// As much as a pipe holds.
const BUFFER_BYTES: usize = 64 << 10;

pub struct ShowInput<'p> {
    pub path: &'p Path,
    /// Its buffer holds the first bytes of the file.
    pub reader: BufReader<File>,
    /// `None` for standard input, a pipe or a device.
    pub size: Option<u64>,
}

impl ShowInput<'_> {
    /// Opens the file at `path`, or standard input for `-`, and reads its first bytes.
    pub fn open(path: &Path) -> Result<ShowInput<'_>, Error> {
        let unreadable = |source| Error::Read {
            path: path.into(),
            source,
        };
        let is_stdin = path == "-";
        // Opening /dev/stdin fails for a socket, and for a pipe that another user made.
        let file = if is_stdin {
            io::stdin().as_fd().try_clone_to_owned().map(File::from)
        } else {
            File::open(path)
        };
        let file = file.map_err(unreadable)?;
        let size = match file.metadata() {
            Ok(metadata) if metadata.is_file() && !is_stdin => Some(metadata.len()),
            _ => None,
        };
        let mut reader = BufReader::with_capacity(BUFFER_BYTES, file);
        reader.fill_buf().map_err(unreadable)?;
        Ok(ShowInput { path, reader, size })
    }

    /// Whether the signature or the name says that this is a trace.
    pub fn claims_to_be_trace(&self) -> bool {
        Trace::has_signature(self.reader.buffer())
            || self.path.extension() == Some("trace".as_ref())
    }
}
