//! Text files as editors and shells save them: with a byte-order mark, or in UTF-16.

use encoding_rs_io::DecodeReaderBytesBuilder;
use std::io::{self, Read};

/// The text without its byte-order mark, and in UTF-8 if the mark said UTF-16. Any other bytes pass
/// unchanged, whether they are UTF-8 or not.
pub fn decoded(input: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(input)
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
