//! Text files as editors and shells save them: with a byte-order mark, in UTF-16, or with CRLF or CR.

use encoding_rs_io::DecodeReaderBytesBuilder;
use std::io::{self, Read};

/// The text without its byte-order mark, and in UTF-8 if the mark said UTF-16. Each line ends with
/// LF. Any other bytes pass unchanged, whether they are UTF-8 or not.
pub fn decoded(input: impl Read) -> impl Read {
    let text = DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(input);
    LineEnds {
        text,
        follows_cr: false,
    }
}

/// Reads CRLF and CR as LF.
struct LineEnds<R> {
    text: R,
    follows_cr: bool,
}

impl<R: Read> Read for LineEnds<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let len = self.text.read(buffer)?;
            if !self.follows_cr && memchr::memchr(b'\r', &buffer[..len]).is_none() {
                return Ok(len);
            }
            let mut kept = 0;
            for index in 0..len {
                let byte = buffer[index];
                if !(self.follows_cr && byte == b'\n') {
                    buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
                    kept += 1;
                }
                self.follows_cr = byte == b'\r';
            }
            if kept > 0 || len == 0 {
                return Ok(kept);
            }
        }
    }
}

/// All of a `decoded` text, or `None` if it has more than `most` bytes, as a device may.
pub fn read_text(input: impl Read, most: u64) -> io::Result<Option<Vec<u8>>> {
    let mut text = Vec::new();
    decoded(input).take(most + 1).read_to_end(&mut text)?;
    if text.len() as u64 > most {
        return Ok(None);
    }
    text.shrink_to_fit();
    Ok(Some(text))
}
