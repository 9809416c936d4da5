//! Opening a FIFO without waiting for its other end.

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// Opens a FIFO, or any other file. Whoever had the other end may have died, so this never waits:
/// with no reader it fails, and with no writer the FIFO reads as empty. Reads and writes block as usual.
pub fn open_fifo(path: &Path, options: &mut OpenOptions) -> io::Result<File> {
    let fifo = options.custom_flags(libc::O_NONBLOCK).open(path)?;
    fcntl(&fifo, FcntlArg::F_SETFL(OFlag::empty()))?;
    Ok(fifo)
}
