//! Loads the sections of one file of DWARF.

use crate::base::parallel;
use crate::dwarf::elf::file::{ElfFile, Reader, reader};
use crate::dwarf::error::Error;
use gimli::SectionId;
use std::fs::File;

/// Threads pay for themselves from about this many bytes of DWARF.
pub const BYTES_WORTH_THREADS: u64 = 100 << 10;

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

/// Reads the DWARF of `elf` from its `file`. `name` gives a section's name in this kind of file.
pub fn read_sections(
    elf: &ElfFile,
    file: &File,
    name: fn(SectionId) -> Option<&'static str>,
) -> Result<gimli::Dwarf<Reader>, Error> {
    let info_size = name(SectionId::DebugInfo).map_or(0, |name| elf.stored_size(name));
    let worth = if info_size > BYTES_WORTH_THREADS {
        0
    } else {
        usize::MAX
    };
    let sections = parallel::map(&SECTIONS, worth, |&id| match name(id) {
        Some(name) => elf.section(name, Some(file)),
        None => Ok(&[][..]),
    });
    gimli::Dwarf::load(|id| match SECTIONS.iter().position(|&known| known == id) {
        Some(index) => sections[index].clone().map(reader),
        None => Ok(reader(&[])),
    })
}
