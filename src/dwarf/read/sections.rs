//! Loads the sections of one file of DWARF.

use crate::base::parallel;
use crate::dwarf::cache::CacheKey;
use crate::dwarf::elf::copy::{FileStamp, require_unwritten};
use crate::dwarf::elf::file::{ElfFile, Reader, reader};
use crate::dwarf::elf::section::StoredSection;
use crate::dwarf::error::Error;
use crate::dwarf::find::locator::Locator;
use gimli::SectionId;
use std::fs::File;

/// Threads pay for themselves from about this many bytes of DWARF.
pub const BYTES_WORTH_THREADS: u64 = 100 << 10;

/// With less DWARF than this, the cache would save a few milliseconds at most, and each small
/// program that is built and traced would push out something that is worth keeping.
const BYTES_WORTH_CACHING: u64 = 1 << 20;

/// The likeliest to be large are first and last, so that they are unpacked side by side. Macros and
/// name indexes are not read.
const SECTIONS: [SectionId; 13] = [
    SectionId::DebugInfo,
    SectionId::DebugAbbrev,
    SectionId::DebugAddr,
    SectionId::DebugAranges,
    SectionId::DebugLineStr,
    SectionId::DebugStrOffsets,
    SectionId::DebugTypes,
    SectionId::DebugLine,
    SectionId::DebugLoc,
    SectionId::DebugLocLists,
    SectionId::DebugRanges,
    SectionId::DebugRngLists,
    SectionId::DebugStr,
];

/// The DWARF of one file.
pub struct LoadedDwarf {
    pub dwarf: gimli::Dwarf<Reader>,
    /// `None` if nothing that is made from it is to be cached.
    pub stamp: Option<FileStamp>,
}

/// Reads a module's own DWARF, or dwz's alternate file. What is compressed is unpacked into the
/// cache, and so only once.
pub fn read_sections(locator: &Locator, elf: &ElfFile) -> Result<LoadedDwarf, Error> {
    let file = locator
        .reopen(elf, None)
        .map_err(|source| Error::open(elf.path(), source))?;
    let unreadable = |source| Error::open(elf.path(), source);
    let before = file.metadata().map_err(unreadable)?;
    let sections = find_all(elf, &file, |id| Some(id.name()))?;
    let sizes: Vec<u64> = sections.iter().map(StoredSection::size).collect();
    let mut stamp = None;
    if sizes.iter().sum::<u64>() >= BYTES_WORTH_CACHING {
        stamp = elf.copy().stamp();
    }
    if sections.iter().any(StoredSection::is_compressed)
        && let Some(key) = stamp.and_then(|it| CacheKey::new("sections", elf.build_id(), &[it]))
        && let Some(parts) = locator
            .cache()
            .get_or_copy(&key, sizes, &|index| sections[index].reader())
    {
        require_unwritten(&file, &before).map_err(unreadable)?;
        let dwarf = assemble(&parts)?;
        return Ok(LoadedDwarf { dwarf, stamp });
    }
    let dwarf = load_all(&sections)?;
    Ok(LoadedDwarf { dwarf, stamp })
}

/// Reads the DWARF of a `.dwo` file.
pub fn read_split_sections(elf: &ElfFile, file: &File) -> Result<gimli::Dwarf<Reader>, Error> {
    load_all(&find_all(elf, file, SectionId::dwo_name)?)
}

/// In the order of `SECTIONS`. `name` gives a section's name in this kind of file.
fn find_all<'f>(
    elf: &'f ElfFile,
    file: &'f File,
    name: fn(SectionId) -> Option<&'static str>,
) -> Result<Vec<StoredSection<'f>>, Error> {
    let find = |id| match name(id) {
        Some(name) => StoredSection::find(elf, name, Some(file)),
        None => Ok(StoredSection::empty(elf)),
    };
    SECTIONS.into_iter().map(find).collect()
}

fn load_all(sections: &[StoredSection]) -> Result<gimli::Dwarf<Reader>, Error> {
    let is_large = |section: &StoredSection| section.size() > BYTES_WORTH_THREADS;
    let worth = if sections.iter().any(is_large) {
        0
    } else {
        usize::MAX
    };
    let loaded = parallel::map(sections, worth, StoredSection::load);
    assemble(&loaded.into_iter().collect::<Result<Vec<_>, _>>()?)
}

/// `sections` are in the order of `SECTIONS`.
fn assemble(sections: &[&'static [u8]]) -> Result<gimli::Dwarf<Reader>, Error> {
    let mut dwarf = gimli::Dwarf::load(|id| {
        let index = SECTIONS.iter().position(|&known| known == id);
        let bytes = index.and_then(|index| sections.get(index).copied());
        Ok(reader(bytes.unwrap_or_default()))
    })?;
    // dwz gives thousands of units one table.
    dwarf.populate_abbreviations_cache(gimli::AbbreviationsCacheStrategy::Duplicates);
    Ok(dwarf)
}
