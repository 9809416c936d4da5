//! Reads a section of DWARF, which may be compressed, and may have been left out of the file's copy.

use super::copy::{address_space, keep, require_unwritten};
use super::file::ElfFile;
use crate::dwarf::error::Error;
use object::read::elf::SectionHeader;
use object::{LittleEndian as LE, elf};
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;

/// Compressed bytes are read in pieces of this size, which fit in the processor's cache.
const BUFFER_BYTES: u64 = 128 << 10;

/// A section as its file has it.
pub struct StoredSection<'f> {
    elf: &'f ElfFile,
    file: Option<&'f File>,
    name: &'static str,
    /// A split object is never linked, so it has a section of one name for each type unit.
    pieces: Vec<StoredPiece>,
}

struct StoredPiece {
    /// Without the compression header.
    stored: Range<u64>,
    compression: Option<elf::CompressionType>,
    size: u64,
}

impl<'f> StoredSection<'f> {
    /// It is empty if there is none of that name. What the copy has left out is read from `file`.
    pub fn find(
        elf: &'f ElfFile,
        name: &'static str,
        file: Option<&'f File>,
    ) -> Result<StoredSection<'f>, Error> {
        let mut section = StoredSection {
            file,
            name,
            ..StoredSection::empty(elf)
        };
        for header in elf.headers_named(name) {
            if let Some((offset, size)) = header.file_range(LE) {
                let piece = section.read_piece(header, offset..offset.saturating_add(size))?;
                elf.count_unpacked(name, piece.stored.end - piece.stored.start, piece.size)?;
                section.pieces.push(piece);
            }
        }
        Ok(section)
    }

    pub fn empty(elf: &'f ElfFile) -> StoredSection<'f> {
        StoredSection {
            elf,
            file: None,
            name: "",
            pieces: Vec::new(),
        }
    }

    /// How large it is unpacked.
    pub fn size(&self) -> u64 {
        self.pieces.iter().map(|piece| piece.size).sum()
    }

    pub fn is_compressed(&self) -> bool {
        self.pieces.iter().any(|piece| piece.compression.is_some())
    }

    /// The unpacked bytes. Each call reads and unpacks anew, so callers keep the result.
    pub fn load(&self) -> Result<&'static [u8], Error> {
        if self.size() == 0 {
            return Ok(&[]);
        }
        if let [only] = &self.pieces[..]
            && only.compression.is_none()
            && let Some(bytes) = self.in_copy(&only.stored)
        {
            return Ok(bytes);
        }
        let unreadable = |source| Error::open(self.elf.path(), source);
        let before = self
            .file
            .map(File::metadata)
            .transpose()
            .map_err(unreadable)?;
        let mut bytes = address_space(self.size() as usize).map_err(unreadable)?;
        let outcome = self.reader().read_exact(&mut bytes);
        if let Some((file, before)) = self.file.zip(before) {
            require_unwritten(file, &before).map_err(unreadable)?;
        }
        match outcome {
            Ok(()) => Ok(keep(bytes)),
            Err(error) if error.raw_os_error().is_some() => Err(unreadable(error)),
            Err(error) => Err(self.elf.damaged(self.name, &error.to_string())),
        }
    }

    /// Gives the unpacked bytes as they are read, without keeping them.
    pub fn reader(&self) -> Box<dyn Read + '_> {
        Box::new(SectionReader {
            section: self,
            unread: &self.pieces,
            current: Box::new(io::empty()),
            left: 0,
        })
    }

    fn read_piece(
        &self,
        header: &elf::SectionHeader64<LE>,
        stored: Range<u64>,
    ) -> Result<StoredPiece, Error> {
        let damaged = |reason| self.elf.damaged(self.name, reason);
        if stored.end > self.elf.size() {
            return Err(damaged("it lies past the end of the file"));
        }
        let read_header = if header.sh_flags(LE).contains(elf::SHF_COMPRESSED) {
            standard_header
        } else if self.elf.name_of(header).starts_with(b".zdebug_") {
            gnu_header
        } else {
            return Ok(StoredPiece {
                size: stored.end - stored.start,
                compression: None,
                stored,
            });
        };
        let found = self.stored_bytes(&stored).ok().and_then(read_header);
        let found = found.ok_or_else(|| damaged("it has no compression header"))?;
        if ![elf::ELFCOMPRESS_ZLIB, elf::ELFCOMPRESS_ZSTD].contains(&found.method) {
            return Err(Error::UnknownCompression {
                path: self.elf.path().into(),
                section: self.name,
                method: found.method.0,
            });
        }
        Ok(StoredPiece {
            stored: stored.start + found.own_size..stored.end,
            compression: Some(found.method),
            size: found.unpacked_size,
        })
    }

    fn in_copy(&self, range: &Range<u64>) -> Option<&'static [u8]> {
        let from_start = self.elf.copy().bytes_from(range.start as usize);
        from_start.get(..(range.end - range.start) as usize)
    }

    fn stored_bytes(&self, range: &Range<u64>) -> io::Result<Box<dyn Read + 'f>> {
        match (self.in_copy(range), self.file) {
            (Some(bytes), _) => Ok(Box::new(bytes)),
            (None, Some(file)) => Ok(Box::new(FileRange {
                file,
                unread: range.clone(),
            })),
            (None, None) => Err(io::Error::other("it overlaps another section")),
        }
    }

    fn unpacked_bytes(&self, piece: &StoredPiece) -> io::Result<Box<dyn Read + 'f>> {
        let stored = self.stored_bytes(&piece.stored)?;
        let Some(method) = piece.compression else {
            return Ok(stored);
        };
        let capacity = BUFFER_BYTES.min(piece.stored.end - piece.stored.start);
        let stored = BufReader::with_capacity(capacity as usize, stored);
        if method == elf::ELFCOMPRESS_ZSTD {
            Ok(Box::new(zstd::Decoder::with_buffer(stored)?))
        } else {
            Ok(Box::new(flate2::bufread::ZlibDecoder::new(stored)))
        }
    }
}

struct CompressionHeader {
    method: elf::CompressionType,
    unpacked_size: u64,
    own_size: u64,
}

/// A section with `SHF_COMPRESSED` starts with an `Elf64_Chdr`.
fn standard_header(mut stored: Box<dyn Read + '_>) -> Option<CompressionHeader> {
    let mut bytes = [0; size_of::<elf::CompressionHeader64<LE>>()];
    stored.read_exact(&mut bytes).ok()?;
    let (method, rest) = bytes.split_first_chunk()?;
    let (_reserved, rest) = rest.split_first_chunk::<4>()?;
    Some(CompressionHeader {
        method: elf::CompressionType(u32::from_le_bytes(*method)),
        unpacked_size: u64::from_le_bytes(*rest.first_chunk()?),
        own_size: bytes.len() as u64,
    })
}

/// A `.zdebug_` section starts with a word and its size.
fn gnu_header(mut stored: Box<dyn Read + '_>) -> Option<CompressionHeader> {
    let mut bytes = [0; 12];
    stored.read_exact(&mut bytes).ok()?;
    Some(CompressionHeader {
        method: elf::ELFCOMPRESS_ZLIB,
        unpacked_size: u64::from_be_bytes(*bytes.strip_prefix(b"ZLIB")?.first_chunk()?),
        own_size: bytes.len() as u64,
    })
}

/// Reads the pieces of a section in turn, and fails if one is not of the size that it claims.
struct SectionReader<'s, 'f> {
    section: &'s StoredSection<'f>,
    unread: &'s [StoredPiece],
    current: Box<dyn Read + 'f>,
    /// How much of the current piece is still to come.
    left: u64,
}

impl Read for SectionReader<'_, '_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.left == 0 {
            let Some(piece) = self.unread.split_off_first() else {
                return Ok(0);
            };
            self.current = self.section.unpacked_bytes(piece)?;
            self.left = piece.size;
        }
        let wanted = buffer.len().min(self.left as usize);
        let len = self.current.read(&mut buffer[..wanted])?;
        self.left -= len as u64;
        if len == 0 && wanted > 0 {
            return Err(io::Error::other("it unpacks to less than it claims"));
        }
        // A decoder tests its checksum only when it reaches the end.
        if self.left == 0 && self.current.read(&mut [0])? > 0 {
            return Err(io::Error::other("it unpacks to more than it claims"));
        }
        Ok(len)
    }
}

/// Reads without the file's own position, so that threads can share the file.
struct FileRange<'f> {
    file: &'f File,
    unread: Range<u64>,
}

impl Read for FileRange<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = buffer
            .len()
            .min((self.unread.end - self.unread.start) as usize);
        let len = self
            .file
            .read_at(&mut buffer[..wanted], self.unread.start)?;
        self.unread.start += len as u64;
        Ok(len)
    }
}
