//! One ELF file in memory, and its sections, decompressed.
//!
//! Files stay mapped until the process ends; `unit` gives the reason.

use crate::dwarf::Error;
use object::read::elf::{ElfFile64, FileHeader, SectionHeader};
use object::{CompressedData, CompressionFormat, LittleEndian as LE, Object, ObjectSection, elf};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{fs::File, io, path::Path, path::PathBuf};

/// A file's sections may unpack to this much, and to so many times its size besides. Real debug info stays below
/// 20 to 1.
const UNPACKED_ALLOWANCE: u64 = 256 << 20;
const MAX_COMPRESSION_RATIO: u64 = 32;

pub struct Elf {
    pub path: PathBuf,
    pub parsed: ElfFile64<'static, LE>,
    /// The size of the sections read so far. One bound holds for all, since any number can share their stored bytes.
    unpacked: AtomicU64,
}

/// Refuses all but regular files, and does not wait on a pipe to do so.
pub fn open_file(path: &Path) -> io::Result<File> {
    regular(
        File::options()
            .read(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(path)?,
    )
}

pub fn regular(file: File) -> io::Result<File> {
    if file.metadata()?.is_file() {
        Ok(file)
    } else {
        Err(io::Error::other("not a regular file"))
    }
}

pub use crate::base::hex;

impl Elf {
    pub fn map(file: &File, path: &Path) -> Result<Elf, Error> {
        // SAFETY: the mapping is read-only, and all that is read from it is checked like any outside data. Linkers and
        // package managers replace a file rather than write into it, which would break the programs that run it too.
        #[allow(unsafe_code)]
        let map =
            unsafe { memmap2::Mmap::map(file) }.map_err(|source| Error::open(path, source))?;
        check_kind(&map, path)?;
        Elf::parse(Box::leak(Box::new(map)), path)
    }

    pub fn parse(data: &'static [u8], path: &Path) -> Result<Elf, Error> {
        let damaged = |error: object::Error| Error::Damaged {
            path: path.into(),
            reason: error.to_string(),
        };
        Ok(Elf {
            path: path.into(),
            parsed: ElfFile64::parse(data).map_err(damaged)?,
            unpacked: AtomicU64::new(0),
        })
    }

    pub fn data(&self) -> &'static [u8] {
        self.parsed.data()
    }

    pub fn build_id(&self) -> Option<&'static [u8]> {
        self.parsed.build_id().ok()?.filter(|id| id.len() >= 2)
    }

    pub fn has_section(&self, name: &str) -> bool {
        self.stored_size(name) > 0
    }

    /// What the section takes up in the file.
    pub fn stored_size(&self, name: &str) -> u64 {
        self.parsed
            .section_by_name(name)
            .and_then(|section| section.file_range())
            .map_or(0, |(_, size)| size)
    }

    /// The address and the bytes of a section that is never compressed.
    pub fn plain_section(&self, name: &str) -> Option<(u64, &'static [u8])> {
        let section = self.parsed.section_by_name(name)?;
        Some((section.address(), section.data().ok()?))
    }

    /// Empty if there is none. Each call decompresses anew, so callers keep the result.
    pub fn section(&self, name: &'static str) -> Result<&'static [u8], Error> {
        let Some(first) = self.parsed.section_by_name(name) else {
            return Ok(&[]);
        };
        // A split object is never linked, so it has a section of one name for each of its type units.
        let repeats = self
            .parsed
            .sections()
            .filter(|other| other.index().0 > first.index().0 && other.name() == Ok(name));
        let mut parts = vec![self.contents(name, &first)?];
        for section in repeats {
            parts.push(self.contents(name, &section)?);
        }
        Ok(if let [only] = parts[..] {
            only
        } else {
            parts.concat().leak()
        })
    }

    fn contents(
        &self,
        name: &'static str,
        section: &object::read::elf::ElfSection64<'static, '_, LE>,
    ) -> Result<&'static [u8], Error> {
        let damaged = |reason: String| Error::Damaged {
            path: self.path.clone(),
            reason: format!("{name}: {reason}"),
        };
        if let Ok(Some((header, ..))) = section.elf_section_header().compression(LE, self.data())
            && let method = header.ch_type.get(LE)
            && ![elf::ELFCOMPRESS_ZLIB, elf::ELFCOMPRESS_ZSTD].contains(&method)
        {
            return Err(Error::UnknownCompression {
                path: self.path.clone(),
                section: name,
                method: method.0,
            });
        }
        let stored = section
            .compressed_data()
            .map_err(|error| damaged(error.to_string()))?;
        let (size, limit) = (
            stored.uncompressed_size,
            UNPACKED_ALLOWANCE + MAX_COMPRESSION_RATIO * self.data().len() as u64,
        );
        let with_it = |total: u64| total.checked_add(size).filter(|&total| total <= limit);
        if self
            .unpacked
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, with_it)
            .is_err()
        {
            let len = stored.data.len();
            return Err(damaged(format!(
                "{len} bytes claim to unpack to {size}, and this file's limit is {limit} in all"
            )));
        }
        decompress(stored).map_err(damaged)
    }
}

fn decompress(stored: CompressedData<'static>) -> Result<&'static [u8], String> {
    if stored.format == CompressionFormat::None {
        return Ok(stored.data);
    }
    let mut bytes = Vec::new();
    bytes
        .try_reserve_exact(stored.uncompressed_size as usize)
        .map_err(|error| error.to_string())?;
    if stored.format == CompressionFormat::Zstandard {
        zstd::zstd_safe::decompress(&mut bytes, stored.data)
            .map_err(|code| zstd::zstd_safe::get_error_name(code).to_owned())?;
    } else {
        let has_zlib_header = true;
        flate2::Decompress::new(has_zlib_header)
            .decompress_vec(stored.data, &mut bytes, flate2::FlushDecompress::Finish)
            .map_err(|error| error.to_string())?;
    }
    if bytes.len() as u64 != stored.uncompressed_size {
        return Err(format!(
            "it unpacks to {} bytes, and claims {}",
            bytes.len(),
            stored.uncompressed_size
        ));
    }
    Ok(bytes.leak())
}

fn check_kind(data: &[u8], path: &Path) -> Result<(), Error> {
    let foreign = |what: &str| {
        Err(Error::Foreign {
            path: path.into(),
            what: what.to_owned(),
        })
    };
    match data {
        [0x7f, b'E', b'L', b'F', 1, ..] => foreign("a 32-bit binary"),
        [0x7f, b'E', b'L', b'F', _, 2, ..] => foreign("a big-endian binary for another processor"),
        [0x7f, b'E', b'L', b'F', ..] => {
            match elf::FileHeader64::<LE>::parse(data).map(|header| header.e_machine(LE)) {
                Ok(elf::EM_X86_64) | Err(_) => Ok(()),
                Ok(elf::EM_AARCH64) => foreign("built for another processor (AArch64)"),
                Ok(elf::EM_RISCV) => foreign("built for another processor (RISC-V)"),
                Ok(machine) => foreign(&format!(
                    "built for another processor (ELF machine {})",
                    machine.0
                )),
            }
        }
        _ => Err(Error::NotElf { path: path.into() }),
    }
}
