//! Compressed files, as logrotate leaves them.

use std::io::{self, BufRead, Read};

/// The first bytes of the formats that we do not unpack, each with the command that does.
const OTHER_FORMATS: [(&[u8], &str); 3] = [
    (b"BZh91AY&SY", "bzcat"),
    (b"PK\x03\x04", "unzip -p"),
    (b"\x04\x22\x4d\x18", "lz4cat"),
];

/// The contents of a file, and whether it was compressed with gzip, zstd or xz.
pub fn unpacked(
    mut input: impl BufRead + Send + 'static,
) -> io::Result<(Box<dyn Read + Send>, bool)> {
    let start = input.fill_buf()?;
    if let Some((_, command)) = OTHER_FORMATS
        .iter()
        .find(|(magic, _)| start.starts_with(magic))
    {
        return Err(io::Error::other(format!(
            "it is compressed; give <({command} FILE) in its place"
        )));
    }
    Ok(match start {
        [0x1f, 0x8b, ..] => (Box::new(flate2::bufread::MultiGzDecoder::new(input)), true),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => (Box::new(zstd::Decoder::with_buffer(input)?), true),
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => {
            (Box::new(lzma_rust2::XzReader::new(input, true)), true)
        }
        _ => (Box::new(input), false),
    })
}
