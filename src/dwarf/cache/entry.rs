//! The format of an entry.
//!
//! | Field | Bytes |
//! |---|---|
//! | the CRC-32 of all that follows | 4 |
//! | the size of the header | 4 |
//! | the header: the key's identity, and the size of each part | |
//! | the parts, with nothing between them | |
//!
//! Nothing is synced to the disk. What a crash leaves half written fails the checksum.

use crate::base::parallel;
use crc32fast::Hasher;
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;

const CHECKSUM_BYTES: u64 = 4;
const PREAMBLE_BYTES: u64 = 8;

/// A part takes about three bytes of the header, and the largest programs have 100,000 units.
const MAX_HEADER_BYTES: u32 = 16 << 20;

/// Bytes are copied and summed in pieces of this size, which fit in the processor's cache.
const BUFFER_BYTES: u64 = 256 << 10;

/// A thread checks this much of an entry at a time, in about 2 ms. A smaller entry is also written
/// by one thread.
const BYTES_PER_THREAD: u64 = 8 << 20;
const PIECES_WORTH_THREADS: usize = 4;

#[derive(Serialize, Deserialize)]
struct Header<'h> {
    identity: &'h str,
    sizes: Vec<u64>,
}

/// Gives the bytes of the part with some index.
pub type PartSource<'s> = dyn Fn(usize) -> Box<dyn Read + 's> + Sync + 's;

/// An entry that is about to be written.
pub struct EntryWriter {
    /// All before the parts, but for the checksum.
    head: Vec<u8>,
    pub parts: Vec<Range<u64>>,
    pub size: u64,
}

impl EntryWriter {
    pub fn new(identity: &str, sizes: Vec<u64>) -> io::Result<EntryWriter> {
        let header = Header { identity, sizes };
        let bytes = postcard::to_extend(&header, Vec::new()).map_err(io::Error::other)?;
        let start = PREAMBLE_BYTES + bytes.len() as u64;
        let (parts, size) = lay_out(start, &header.sizes)?;
        Ok(EntryWriter {
            head: [&(bytes.len() as u32).to_le_bytes(), &bytes[..]].concat(),
            parts,
            size,
        })
    }

    pub fn write(&self, file: &File, source: &PartSource) -> io::Result<()> {
        // From here on, other runs count it at its full size.
        file.set_len(self.size)?;
        let indexes = Vec::from_iter(0..self.parts.len());
        let worth = if self.size > BYTES_PER_THREAD {
            2
        } else {
            usize::MAX
        };
        let sums = parallel::map(&indexes, worth, |&index| {
            let mut part = source(index);
            checksum(self.parts[index].clone(), |buffer, offset| {
                part.read_exact(buffer)?;
                file.write_all_at(buffer, offset)
            })
        });
        let mut whole = Hasher::new();
        whole.update(&self.head);
        for sum in sums {
            whole.combine(&sum?);
        }
        file.write_all_at(&self.head, CHECKSUM_BYTES)?;
        file.write_all_at(&whole.finalize().to_le_bytes(), 0)
    }
}

/// Where the parts of an entry are, if it is whole and has this identity.
pub fn check(file: &File, identity: &str) -> io::Result<Vec<Range<u64>>> {
    let read_word = |offset| {
        let mut word = [0; 4];
        file.read_exact_at(&mut word, offset)?;
        io::Result::Ok(u32::from_le_bytes(word))
    };
    let header_size = read_word(CHECKSUM_BYTES)?;
    if header_size > MAX_HEADER_BYTES {
        return Err(io::Error::other("its header is too large"));
    }
    let mut bytes = vec![0; header_size as usize];
    file.read_exact_at(&mut bytes, PREAMBLE_BYTES)?;
    let header: Header = postcard::from_bytes(&bytes).map_err(io::Error::other)?;
    if header.identity != identity {
        return Err(io::Error::other(
            "it is from another stepdiff, or of other files",
        ));
    }
    let (parts, size) = lay_out(PREAMBLE_BYTES + u64::from(header_size), &header.sizes)?;
    if size != file.metadata()?.len() {
        return Err(io::Error::other("it has the wrong size"));
    }

    let starts = Vec::from_iter((CHECKSUM_BYTES..size).step_by(BYTES_PER_THREAD as usize));
    let sums = parallel::map(&starts, PIECES_WORTH_THREADS, |&start| {
        let end = size.min(start + BYTES_PER_THREAD);
        checksum(start..end, |buffer, offset| {
            file.read_exact_at(buffer, offset)
        })
    });
    let mut whole = Hasher::new();
    for sum in sums {
        whole.combine(&sum?);
    }
    if whole.finalize() != read_word(0)? {
        return Err(io::Error::other("its checksum is wrong"));
    }
    Ok(parts)
}

/// The ranges of parts that follow each other from `start` on, and the end of the last.
fn lay_out(start: u64, sizes: &[u64]) -> io::Result<(Vec<Range<u64>>, u64)> {
    let mut parts = Vec::new();
    let mut next = start;
    for &size in sizes {
        let end = next.checked_add(size).ok_or(io::ErrorKind::FileTooLarge)?;
        parts.push(next..end);
        next = end;
    }
    Ok((parts, next))
}

/// The checksum of a range of the file, whose bytes `fill` gives piece by piece.
fn checksum(
    range: Range<u64>,
    mut fill: impl FnMut(&mut [u8], u64) -> io::Result<()>,
) -> io::Result<Hasher> {
    let mut sum = Hasher::new();
    let mut buffer = vec![0; BUFFER_BYTES.min(range.end - range.start) as usize];
    for offset in range.clone().step_by(BUFFER_BYTES as usize) {
        let piece = &mut buffer[..BUFFER_BYTES.min(range.end - offset) as usize];
        fill(piece, offset)?;
        sum.update(piece);
    }
    Ok(sum)
}

/// Checks arbitrary bytes as an entry, and then as the only part of one.
#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    let file = tempfile::tempfile().expect("a temporary file can be made");
    file.write_all_at(data, 0).expect("it can be written");
    for part in check(&file, "").unwrap_or_default() {
        assert!(part.end <= data.len() as u64, "a part lies past the end");
    }
    let writer = EntryWriter::new("", vec![data.len() as u64]).expect("it is small");
    let written = writer.write(&file, &|_| Box::new(data));
    written.expect("it can be written");
    assert_eq!(check(&file, "").expect("it is whole"), writer.parts);
}
