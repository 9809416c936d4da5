//! A file to show, which may be a trace or a text log.

use super::error::Error;
use crate::base::unpacked;
use crate::trace::{self, Trace};
use std::io::{self, BufRead, BufReader, Read};
use std::{fs::File, os::fd::AsFd, path::Path};

/// As much as a pipe holds.
const BUFFER_BYTES: usize = 64 << 10;

pub struct ShowInput<'p> {
    pub path: &'p Path,
    /// Its buffer holds the first bytes of the file, unpacked if that is compressed.
    pub reader: BufReader<Box<dyn Read + Send>>,
    /// `None` for standard input, a pipe, a device or a compressed file.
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
        let mut size = match file.metadata() {
            Ok(metadata) if metadata.is_file() && !is_stdin => Some(metadata.len()),
            _ => None,
        };
        let (contents, was_packed) =
            unpacked(BufReader::with_capacity(BUFFER_BYTES, file)).map_err(unreadable)?;
        size.take_if(|_| was_packed);
        let mut reader = BufReader::with_capacity(BUFFER_BYTES, contents);
        reader.fill_buf().map_err(unreadable)?;
        Ok(ShowInput { path, reader, size })
    }

    pub fn into_trace(self) -> Result<Trace, trace::Error> {
        match self.size {
            Some(_) => Trace::open(self.path),
            None => Trace::read(self.reader, self.path),
        }
    }

    pub fn has_trace_signature(&self) -> bool {
        Trace::has_signature(self.reader.buffer())
    }

    /// Whether the signature or the name says that this is a trace.
    pub fn claims_to_be_trace(&self) -> bool {
        self.has_trace_signature() || self.path.extension() == Some("trace".as_ref())
    }
}
