//! One ELF file in memory.
//!
//! Opening a file copies its headers, code, data and symbols. Its DWARF, which is most of a large
//! file and is often never needed, is read later, section by section.

use super::copy::FileCopy;
use crate::arch;
use crate::dwarf::error::Error;
use object::read::elf::{ElfFile64, FileHeader, ProgramHeader, SectionHeader};
use object::{LittleEndian as LE, Object, ObjectSection, ReadCache, elf};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

/// A file's sections may unpack to this much, and to so many times its size besides. Real debug
/// info stays below 20 to 1.
const UNPACKED_ALLOWANCE: u64 = 256 << 20;
const MAX_COMPRESSION_RATIO: u64 = 32;

/// A section of plain data that is larger than this is a payload, such as code for a graphics card.
const PAYLOAD_BYTES: u64 = 64 << 20;

/// The data that is needed however large it is: jump tables and unwind tables.
const NEEDED_DATA: [&str; 4] = [".rodata", ".data.rel.ro", ".eh_frame", ".gcc_except_table"];

/// How gimli reads the bytes of a file.
pub type Reader = gimli::EndianSlice<'static, gimli::LittleEndian>;

pub fn reader(bytes: &'static [u8]) -> Reader {
    Reader::new(bytes, gimli::LittleEndian)
}

type Header = elf::FileHeader64<LE>;

pub struct ElfFile {
    path: PathBuf,
    copy: FileCopy,
    parsed: ElfFile64<'static, LE>,
    /// The size of the sections read so far. One limit holds for all, since any number of them can
    /// share their stored bytes.
    unpacked: AtomicU64,
}

impl ElfFile {
    /// Copies what is needed of the file, which the caller can then close.
    pub fn read(file: &File, path: &Path) -> Result<ElfFile, Error> {
        let mut start = [0; size_of::<Header>()];
        let len = file
            .read_at(&mut start, 0)
            .map_err(|source| Error::open(path, source))?;
        check_kind(&start[..len], path)?;
        let left_out = parts_to_leave_out(file).map_err(|error| Error::damaged(path, error))?;
        let copy = FileCopy::read(file, left_out).map_err(|source| Error::open(path, source))?;
        ElfFile::parse(copy, path)
    }

    pub fn parse(copy: FileCopy, path: &Path) -> Result<ElfFile, Error> {
        Ok(ElfFile {
            path: path.into(),
            parsed: ElfFile64::parse(copy.padded()).map_err(|error| Error::damaged(path, error))?,
            copy,
            unpacked: AtomicU64::new(0),
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The headers and tables. Sections of DWARF are to be read as a `StoredSection`.
    pub fn parsed(&self) -> &ElfFile64<'static, LE> {
        &self.parsed
    }

    pub fn copy(&self) -> &FileCopy {
        &self.copy
    }

    /// The size of the file.
    pub fn size(&self) -> u64 {
        self.copy.padded().len() as u64
    }

    /// A build-id of under two bytes counts as none, since it cannot name a debug file.
    pub fn build_id(&self) -> Option<&'static [u8]> {
        self.parsed.build_id().ok()?.filter(|id| id.len() >= 2)
    }

    pub fn has_section(&self, name: &str) -> bool {
        self.stored_size(name) > 0
    }

    pub fn has_dwarf(&self) -> bool {
        self.has_section(".debug_info") && self.has_section(".debug_line")
    }

    /// What the section takes up in the file.
    pub fn stored_size(&self, name: &str) -> u64 {
        let mut ranges = self
            .headers_named(name)
            .filter_map(|header| header.file_range(LE));
        ranges.next().map_or(0, |(_, size)| size)
    }

    /// The address and the bytes of a section that is not DWARF, and is never compressed.
    pub fn plain_section(&self, name: &str) -> Option<(u64, &'static [u8])> {
        let section = self.parsed.section_by_name(name)?;
        Some((section.address(), section.data().ok()?))
    }

    /// GNU's older form of compression renames `.debug_x` to `.zdebug_x`.
    pub(super) fn headers_named(
        &self,
        name: &str,
    ) -> impl Iterator<Item = &'static elf::SectionHeader64<LE>> {
        self.parsed
            .elf_section_table()
            .iter()
            .filter(move |header| {
                let own = self.name_of(header);
                own == name.as_bytes()
                    || own.starts_with(b".zdebug_") && name.as_bytes().get(1..) == own.get(2..)
            })
    }

    pub(super) fn name_of(&self, header: &elf::SectionHeader64<LE>) -> &'static [u8] {
        self.parsed
            .elf_section_table()
            .section_name(LE, header)
            .unwrap_or_default()
    }

    /// Adds a section to the total that has been unpacked, unless that would pass the limit.
    pub(super) fn count_unpacked(&self, name: &str, stored: u64, size: u64) -> Result<(), Error> {
        let limit = UNPACKED_ALLOWANCE + MAX_COMPRESSION_RATIO.saturating_mul(self.size());
        let with_it = |total: u64| total.checked_add(size).filter(|&total| total <= limit);
        if self
            .unpacked
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, with_it)
            .is_ok()
        {
            return Ok(());
        }
        let reason = format!(
            "{stored} bytes claim to unpack to {size}, and this file's limit is {limit} in all"
        );
        Err(self.damaged(name, &reason))
    }

    pub(super) fn damaged(&self, section: &str, reason: &str) -> Error {
        Error::damaged(&self.path, format_args!("{section}: {reason}"))
    }
}

fn byte_range(offset: u64, size: u64) -> Range<usize> {
    offset as usize..offset.saturating_add(size) as usize
}

/// The DWARF, payloads, and whatever has been appended to the file, as an archive can be.
fn parts_to_leave_out(file: &File) -> object::Result<Vec<Range<usize>>> {
    let data = &ReadCache::new(file);
    let header = Header::parse(data)?;
    let segments = header.program_headers(LE, data)?;
    let sections = header.sections(LE, data)?;
    let section_table_size = sections.len() * size_of::<elf::SectionHeader64<LE>>();
    let mut end = size_of::<Header>()
        .max(byte_range(header.e_phoff(LE), size_of_val(segments) as u64).end)
        .max(byte_range(header.e_shoff(LE), section_table_size as u64).end);
    for segment in segments {
        end = end.max(byte_range(segment.p_offset(LE), segment.p_filesz(LE)).end);
    }
    let mut left_out = Vec::new();
    for section in sections.iter() {
        let Some((offset, size)) = section.file_range(LE) else {
            continue;
        };
        end = end.max(byte_range(offset, size).end);
        let name = String::from_utf8_lossy(sections.section_name(LE, section).unwrap_or_default());
        if is_read_later(&name, section) || is_payload(&name, section) {
            left_out.push(byte_range(offset, size));
        }
    }
    left_out.push(end..usize::MAX);
    Ok(left_out)
}

/// Unwind tables and the link to dwz's file are wanted without the rest of the DWARF.
fn is_read_later(name: &str, section: &elf::SectionHeader64<LE>) -> bool {
    let kind = name
        .strip_prefix(".debug_")
        .or(name.strip_prefix(".zdebug_"));
    kind.is_some_and(|kind| kind != "frame" && kind != "sup")
        && !section.sh_flags(LE).contains(elf::SHF_ALLOC)
}

fn is_payload(name: &str, section: &elf::SectionHeader64<LE>) -> bool {
    section.sh_size(LE) > PAYLOAD_BYTES
        && section.sh_type(LE) == elf::SHT_PROGBITS
        && section.sh_flags(LE).contains(elf::SHF_ALLOC)
        && !section.sh_flags(LE).contains(elf::SHF_EXECINSTR)
        && !NEEDED_DATA.iter().any(|needed| name.starts_with(needed))
}

/// Refuses all but 64-bit ELF for our own processor, from the first bytes of a file.
fn check_kind(start: &[u8], path: &Path) -> Result<(), Error> {
    const MACHINE_AT: usize = std::mem::offset_of!(Header, e_machine);
    let what = match start.strip_prefix(&elf::ELFMAG) {
        None => return Err(Error::NotElf { path: path.into() }),
        Some([1, ..]) => "a 32-bit binary".to_owned(),
        Some([_, 2, ..]) => "a big-endian binary for another processor".to_owned(),
        Some(_) => {
            // The parser reports a header that is cut short.
            let Some(&[low, high]) = start.get(MACHINE_AT..MACHINE_AT + 2) else {
                return Ok(());
            };
            let name = match elf::Machine(u16::from_le_bytes([low, high])) {
                arch::ELF_MACHINE => return Ok(()),
                elf::EM_AARCH64 => "AArch64".to_owned(),
                elf::EM_RISCV => "RISC-V".to_owned(),
                other => format!("ELF machine {}", other.0),
            };
            format!("built for another processor ({name})")
        }
    };
    Err(Error::Foreign {
        path: path.into(),
        what,
    })
}
