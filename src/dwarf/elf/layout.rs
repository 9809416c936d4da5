//! How a program or library is loaded: its segments, its code and its dynamic section.

use super::file::ElfFile;
use crate::arch::{Image, LINK_ADDRESS_BITS};
use crate::base::{FileOffset, LinkAddr};
use crate::dwarf::error::Error;
use crate::dwarf::warnings::Warnings;
use object::read::elf::{Dyn, FileHeader, ProgramHeader, SectionHeader};
use object::{LittleEndian as LE, elf};
use std::ops::Range;

/// A Go program has at least one of these, however it was linked and stripped.
const GO_SECTIONS: [&str; 3] = [".go.buildinfo", ".note.go.buildid", ".gopclntab"];

/// A `PT_LOAD` entry.
pub struct Segment {
    pub addr: LinkAddr,
    pub memory_size: u64,
    pub offset: FileOffset,
    pub file_size: u64,
    pub executable: bool,
    pub writable: bool,
}

/// An ELF file that can be loaded, by link address.
pub struct LoadLayout {
    elf: ElfFile,
    segments: Vec<Segment>,
    /// The executable sections, in rising order and apart. Segments are too coarse to show up the
    /// addresses of discarded functions.
    text: Vec<Range<LinkAddr>>,
    is_go: bool,
}

impl LoadLayout {
    pub fn new(elf: ElfFile, warnings: &Warnings) -> Result<LoadLayout, Error> {
        if ![elf::ET_EXEC, elf::ET_DYN].contains(&elf.parsed().elf_header().e_type(LE)) {
            return Err(Error::Foreign {
                path: elf.path().into(),
                what: "an object file or a core dump".to_owned(),
            });
        }
        let segments = read_segments(&elf);
        let mut text = read_text(&elf, &segments);
        let claimed = text.len();
        text.dedup_by(|later, earlier| later.start < earlier.end);
        if text.len() < claimed {
            warnings.add(
                "its sections of code overlap, so only the first of them is probed; \
                 rebuild or reinstall it",
            );
        }
        Ok(LoadLayout {
            is_go: GO_SECTIONS.iter().any(|name| elf.has_section(name)),
            elf,
            segments,
            text,
        })
    }

    pub fn elf(&self) -> &ElfFile {
        &self.elf
    }

    pub fn segments(&self) -> &[Segment] {
        &self.segments
    }

    /// The executable sections, in rising order.
    pub fn text(&self) -> &[Range<LinkAddr>] {
        &self.text
    }

    /// The executable section around an address.
    pub fn text_at(&self, addr: LinkAddr) -> Option<&Range<LinkAddr>> {
        let index = self.text.partition_point(|range| range.end <= addr);
        self.text.get(index).filter(|range| range.contains(&addr))
    }

    /// What there is of a range that the debug info states. `None` if the linker discarded it.
    pub fn live_part(&self, stated: &Range<u64>) -> Option<Range<LinkAddr>> {
        if stated.is_empty() {
            return None;
        }
        let text = self.text_at(LinkAddr(stated.start))?;
        Some(LinkAddr(stated.start)..text.end.min(LinkAddr(stated.end)))
    }

    /// What the file holds from `addr` to the end of its segment; empty if nothing.
    pub fn loaded_from(&self, addr: LinkAddr) -> &'static [u8] {
        let Some((segment, within)) = self.segment_at(addr) else {
            return &[];
        };
        let bytes = self
            .elf
            .copy()
            .bytes_from(segment.offset.0.saturating_add(within) as usize);
        &bytes[..bytes.len().min((segment.file_size - within) as usize)]
    }

    pub fn file_offset(&self, addr: LinkAddr) -> Option<FileOffset> {
        let (segment, within) = self.segment_at(addr)?;
        segment.offset.0.checked_add(within).map(FileOffset)
    }

    /// A position-independent program is of the same ELF type as a library, and some libraries can
    /// be run.
    pub fn is_library(&self) -> bool {
        let is_pie = self
            .dynamic(elf::DT_FLAGS_1)
            .any(|flags| flags & elf::DF_1_PIE.0 != 0);
        let is_shared = self.elf.parsed().elf_header().e_type(LE) == elf::ET_DYN;
        is_shared && !is_pie && (self.soname().is_some() || self.interpreter().is_none())
    }

    pub fn is_go(&self) -> bool {
        self.is_go
    }

    /// The path of the dynamic loader that it asks for.
    pub fn interpreter(&self) -> Option<&'static [u8]> {
        let file = self.elf.parsed();
        file.elf_program_headers()
            .iter()
            .find_map(|header| header.interpreter(LE, file.data()).ok()?)
    }

    pub fn soname(&self) -> Option<&'static str> {
        str::from_utf8(self.dynamic_strings(elf::DT_SONAME).next()?).ok()
    }

    /// The strings that the dynamic section's entries of this tag point at.
    pub fn dynamic_strings(&self, tag: elf::DynamicTag) -> impl Iterator<Item = &'static [u8]> {
        let table_addr = self.dynamic(elf::DT_STRTAB).next();
        let table = table_addr.map(|addr| self.loaded_from(LinkAddr(addr)));
        self.dynamic(tag).filter_map(move |offset| {
            let rest = table?.get(offset as usize..)?;
            rest.split(|&byte| byte == 0).next()
        })
    }

    fn dynamic(&self, tag: elf::DynamicTag) -> impl Iterator<Item = u64> {
        let file = self.elf.parsed();
        let mut headers = file.elf_program_headers().iter();
        let table = headers.find_map(|header| header.dynamic(LE, file.data()).ok()?);
        table
            .unwrap_or_default()
            .iter()
            .filter(move |entry| entry.d_tag(LE) == tag)
            .map(|entry| entry.d_val(LE))
    }

    /// The segment whose part of the file holds `addr`, and how far into it that lies.
    fn segment_at(&self, addr: LinkAddr) -> Option<(&Segment, u64)> {
        for segment in &self.segments {
            if let Some(within) = addr.0.checked_sub(segment.addr.0)
                && within < segment.file_size
            {
                return Some((segment, within));
            }
        }
        None
    }
}

impl Image for LoadLayout {
    fn bytes_from(&self, addr: LinkAddr) -> &[u8] {
        self.loaded_from(addr)
    }
}

fn read_segments(elf: &ElfFile) -> Vec<Segment> {
    let mut segments = Vec::new();
    for header in elf.parsed().elf_program_headers() {
        if header.p_type(LE) == elf::PT_LOAD {
            segments.push(Segment {
                addr: LinkAddr(header.p_vaddr(LE)),
                memory_size: header.p_memsz(LE),
                offset: FileOffset(header.p_offset(LE)),
                file_size: header.p_filesz(LE),
                executable: header.p_flags(LE).contains(elf::PF_X),
                writable: header.p_flags(LE).contains(elf::PF_W),
            });
        }
    }
    segments
}

/// The executable sections, or the executable segments of a file that has no such sections.
fn read_text(elf: &ElfFile, segments: &[Segment]) -> Vec<Range<LinkAddr>> {
    let mut spans = Vec::new();
    for header in elf.parsed().elf_section_table().iter() {
        if header.sh_flags(LE).contains(elf::SHF_EXECINSTR) {
            spans.push((header.sh_addr(LE), header.sh_size(LE)));
        }
    }
    if spans.is_empty() {
        for segment in segments.iter().filter(|segment| segment.executable) {
            spans.push((segment.addr.0, segment.file_size));
        }
    }
    spans.sort_unstable();
    let mut text = Vec::new();
    for (start, size) in spans {
        // Code is scanned, so it may not claim to be larger than its file. The limit on addresses
        // keeps sums of addresses and sizes from overflowing.
        if (1..=elf.size()).contains(&size) && start >> LINK_ADDRESS_BITS == 0 {
            text.push(LinkAddr(start)..LinkAddr(start + size));
        }
    }
    text
}
