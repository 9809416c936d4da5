//! Call frame information: the unwind tables in `.eh_frame` and `.debug_frame`.

use super::cfa::CfaRules;
use super::file::{ElfFile, Reader, reader};
use super::layout::LoadLayout;
use super::section::StoredSection;
use crate::arch::Image;
use crate::base::LinkAddr;
use gimli::{
    BaseAddresses, CieOrFde, DebugFrame, EhFrame, EhFrameHdr, UnwindContext, UnwindSection,
};
use object::read::elf::ProgramHeader;
use object::{LittleEndian as LE, elf};
use std::sync::OnceLock;

/// A frame description entry: the unwind table of one function, or of its `.cold` part.
pub type Fde = gimli::FrameDescriptionEntry<Reader>;
pub type UnwindRow = gimli::UnwindTableRow<usize>;

/// Fetches the bytes of an expression that a row refers to.
pub type Expressions<'e> =
    dyn Fn(gimli::UnwindExpression<usize>) -> Option<gimli::Expression<Reader>> + 'e;
pub type UnwindRowVisitor<'v> = dyn FnMut(&Fde, &UnwindRow, &Expressions) + 'v;

pub type EhFrameTable = UnwindTable<EhFrame<Reader>>;
pub type DebugFrameTable = UnwindTable<DebugFrame<Reader>>;

const ADDRESS_BYTES: u8 = size_of::<u64>() as u8;

pub struct UnwindTable<Section> {
    section: Section,
    bases: BaseAddresses,
    /// The linker's sorted index. Static programs and `.debug_frame` have none, and get `starts`.
    header: Option<gimli::ParsedEhFrameHdr<Reader>>,
    starts: OnceLock<Vec<FdeStart>>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct FdeStart {
    addr: u64,
    /// Where the entry lies in its section.
    offset: usize,
}

impl EhFrameTable {
    /// A file without section headers still has the table, which its index points at.
    pub fn read(layout: &LoadLayout) -> Option<EhFrameTable> {
        let mut segments = layout.elf().parsed().elf_program_headers().iter();
        let mut bases = BaseAddresses::default().set_eh_frame_hdr(0);
        let mut header = None;
        if let Some(segment) = segments.find(|segment| segment.p_type(LE) == elf::PT_GNU_EH_FRAME) {
            let addr = segment.p_vaddr(LE);
            bases = bases.set_eh_frame_hdr(addr);
            let bytes = reader(layout.loaded_from(LinkAddr(addr)));
            header = EhFrameHdr::from(bytes).parse(&bases, ADDRESS_BYTES).ok();
        }
        let (addr, bytes) = match layout.elf().plain_section(".eh_frame") {
            Some(section) => section,
            None => {
                let addr = header.as_ref()?.eh_frame_ptr().direct().ok()?;
                (addr, layout.loaded_from(LinkAddr(addr)))
            }
        };
        Some(UnwindTable {
            section: EhFrame::from(reader(bytes)),
            bases: bases.set_eh_frame(addr),
            header,
            starts: OnceLock::new(),
        })
    }
}

impl DebugFrameTable {
    pub fn read(elf: &ElfFile) -> Option<DebugFrameTable> {
        let stored = StoredSection::find(elf, ".debug_frame", None).ok()?;
        Some(UnwindTable {
            section: DebugFrame::from(reader(stored.load().ok()?)),
            bases: BaseAddresses::default(),
            header: None,
            starts: OnceLock::new(),
        })
    }
}

impl<Section: UnwindSection<Reader>> UnwindTable<Section> {
    /// The entry that covers an address.
    pub fn fde(&self, addr: LinkAddr) -> Option<Fde> {
        let offset = match self.header.as_ref().and_then(|header| header.table()) {
            Some(index) => {
                let found = index.lookup(addr.0, &self.bases).ok()?.direct().ok()?;
                found.checked_sub(self.bases.eh_frame.section?)? as usize
            }
            None => {
                let starts = self.starts.get_or_init(|| self.read_starts());
                starts[..starts.partition_point(|start| start.addr <= addr.0)]
                    .last()?
                    .offset
            }
        };
        let fde =
            self.section
                .fde_from_offset(&self.bases, offset.into(), Section::cie_from_offset);
        fde.ok().filter(|fde| fde.contains(addr.0))
    }

    /// The rules of the function around an address, whose code is in `image`.
    pub fn cfa_rules(&self, addr: LinkAddr, image: &dyn Image) -> Option<CfaRules> {
        Some(CfaRules::read(
            &self.fde(addr)?,
            &self.section,
            &self.bases,
            image,
        ))
    }

    /// Visits the rows of the function around an address, and says whether the table has it.
    pub fn visit_rows(&self, addr: LinkAddr, visit: &mut UnwindRowVisitor) -> bool {
        let Some(fde) = self.fde(addr) else {
            return false;
        };
        let mut context = UnwindContext::new();
        let Ok(mut rows) = fde.rows(&self.section, &self.bases, &mut context) else {
            return false;
        };
        while let Ok(Some(row)) = rows.next_row() {
            visit(&fde, row, &|expression| expression.get(&self.section).ok());
        }
        true
    }

    fn read_starts(&self) -> Vec<FdeStart> {
        let mut starts = Vec::new();
        let mut entries = self.section.entries(&self.bases);
        while let Ok(Some(entry)) = entries.next() {
            if let CieOrFde::Fde(partial) = entry
                && let Ok(fde) = partial.parse(Section::cie_from_offset)
            {
                starts.push(FdeStart {
                    addr: fde.initial_address(),
                    offset: fde.offset(),
                });
            }
        }
        starts.sort_unstable();
        starts
    }
}
