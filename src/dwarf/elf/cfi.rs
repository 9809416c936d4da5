//! Call frame information, from `.eh_frame` or else `.debug_frame`.

use crate::arch::Reg;
use crate::base::LinkAddr;
use crate::dwarf::Module;
use crate::dwarf::read::unit::{Reader, reader};
use gimli::{
    BaseAddresses, CieOrFde, DebugFrame, EhFrame, EhFrameHdr, UnwindContext, UnwindSection,
};
use object::read::elf::ProgramHeader;
use object::{LittleEndian as LE, elf};
use std::ops::Range;
use std::sync::{Mutex, OnceLock, PoisonError};

pub type Fde = gimli::FrameDescriptionEntry<Reader>;
pub type UnwindRow = gimli::UnwindTableRow<usize>;

/// The canonical frame address at one instruction: a general register plus a constant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CfaRule {
    pub reg: Reg,
    pub offset: i64,
    /// With `Some(addend)`, the CFA is the word stored at `reg + offset`, plus `addend`.
    /// A function that realigns its stack keeps its CFA in its frame in this way.
    pub after_load: Option<i64>,
}

impl CfaRule {
    /// The rule `reg + offset`.
    pub const fn direct(reg: Reg, offset: i64) -> CfaRule {
        CfaRule {
            reg,
            offset,
            after_load: None,
        }
    }

    /// Only the return address is on the stack, as at an entry, a `ret` or a tail call.
    const NO_FRAME: CfaRule = CfaRule::direct(Reg::RSP, 8);
}

#[derive(Default)]
pub struct Cache {
    eh_frame: OnceLock<Option<Table<EhFrame<Reader>>>>,
    debug_frame: OnceLock<Option<Table<DebugFrame<Reader>>>>,
    /// The rules of the function asked about last, since its sites are asked about together.
    recent: Mutex<Vec<(Range<u64>, Option<CfaRule>)>>,
}

struct Table<Section> {
    section: Section,
    bases: BaseAddresses,
    /// The linker's sorted index. Static programs and `.debug_frame` have none, and get `starts`.
    header: Option<gimli::ParsedEhFrameHdr<Reader>>,
    starts: OnceLock<Vec<(u64, usize)>>,
}

impl<Section: UnwindSection<Reader>> Table<Section> {
    fn fde(&self, addr: LinkAddr) -> Option<Fde> {
        let offset = match self.header.as_ref().and_then(|header| header.table()) {
            Some(index) => {
                let found = index.lookup(addr.0, &self.bases).ok()?.direct().ok()?;
                found.checked_sub(self.bases.eh_frame.section?)? as usize
            }
            None => {
                let starts = self.starts.get_or_init(|| self.read_starts());
                starts[..starts.partition_point(|&(start, _)| start <= addr.0)]
                    .last()?
                    .1
            }
        };
        self.section
            .fde_from_offset(&self.bases, offset.into(), Section::cie_from_offset)
            .ok()
            .filter(|fde| fde.contains(addr.0))
    }

    fn read_starts(&self) -> Vec<(u64, usize)> {
        let mut starts = Vec::new();
        let mut entries = self.section.entries(&self.bases);
        while let Ok(Some(entry)) = entries.next() {
            if let CieOrFde::Fde(partial) = entry
                && let Ok(fde) = partial.parse(Section::cie_from_offset)
            {
                starts.push((fde.initial_address(), fde.offset()));
            }
        }
        starts.sort_unstable();
        starts
    }

    fn visit_rows(&self, addr: LinkAddr, visit: &mut RowVisitor) -> Option<()> {
        let fde = self.fde(addr)?;
        let mut context = UnwindContext::new();
        let mut rows = fde.rows(&self.section, &self.bases, &mut context).ok()?;
        while let Ok(Some(row)) = rows.next_row() {
            visit(&fde, row, &|expression| expression.get(&self.section).ok());
        }
        Some(())
    }
}

/// Fetches the bytes of an expression that a row refers to.
pub type Expressions<'e> =
    dyn Fn(gimli::UnwindExpression<usize>) -> Option<gimli::Expression<Reader>> + 'e;
type RowVisitor<'v> = dyn FnMut(&Fde, &UnwindRow, &Expressions) + 'v;

impl Module {
    pub fn cfa_rule(&self, addr: LinkAddr) -> Option<CfaRule> {
        let find = |rules: &[(Range<u64>, Option<CfaRule>)]| {
            let (range, rule) =
                rules.get(rules.partition_point(|(range, _)| range.end <= addr.0))?;
            range.contains(&addr.0).then_some(*rule)
        };
        let mut recent = self
            .frames
            .recent
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let rule = find(&recent).or_else(|| {
            recent.clear();
            self.visit_unwind_rows(addr, &mut |_, row, _| {
                recent.push((row.start_address()..row.end_address(), simple_rule(row)))
            });
            find(&recent)
        });
        // Linkers describe the PLT with an expression or not at all, but at the start of a stub the answer is plain.
        rule.flatten()
            .or_else(|| self.is_stub(addr).then_some(CfaRule::NO_FRAME))
    }

    /// Whether the function is known to have more than its return address on the stack.
    pub fn has_frame_at(&self, addr: LinkAddr) -> bool {
        self.cfa_rule(addr)
            .is_some_and(|rule| rule != CfaRule::NO_FRAME)
    }

    /// Visits the rows of the function around `addr`.
    pub fn visit_unwind_rows(&self, addr: LinkAddr, visit: &mut RowVisitor) {
        if self
            .eh_frame()
            .and_then(|table| table.visit_rows(addr, visit))
            .is_none()
        {
            self.debug_frame()
                .and_then(|table| table.visit_rows(addr, visit));
        }
    }

    /// What `.eh_frame` has for an address.
    pub fn fde(&self, addr: LinkAddr) -> Option<Fde> {
        self.eh_frame()?.fde(addr)
    }

    /// The code that one entry of `.eh_frame` describes: a function, or its `.cold` part.
    pub fn unwind_range(&self, addr: LinkAddr) -> Option<Range<LinkAddr>> {
        let (fde, text) = (self.fde(addr)?, self.text_at(addr)?);
        Some(
            text.start.max(LinkAddr(fde.initial_address()))
                ..text.end.min(LinkAddr(fde.end_address())),
        )
    }

    fn eh_frame(&self) -> Option<&Table<EhFrame<Reader>>> {
        let read = || {
            let segment = self
                .elf()
                .elf_program_headers()
                .iter()
                .find(|header| header.p_type(LE) == elf::PT_GNU_EH_FRAME);
            let header_addr = segment.map(|segment| segment.p_vaddr(LE));
            let bases = BaseAddresses::default().set_eh_frame_hdr(header_addr.unwrap_or(0));
            let header = header_addr.and_then(|addr| {
                EhFrameHdr::from(reader(self.loaded_from(LinkAddr(addr))))
                    .parse(&bases, 8)
                    .ok()
            });
            let through_header = || {
                header
                    .as_ref()?
                    .eh_frame_ptr()
                    .direct()
                    .ok()
                    .map(|addr| (addr, self.loaded_from(LinkAddr(addr))))
            };
            let (addr, bytes) = self
                .elf
                .plain_section(".eh_frame")
                .or_else(through_header)?;
            Some(Table {
                section: EhFrame::from(reader(bytes)),
                bases: bases.set_eh_frame(addr),
                header,
                starts: OnceLock::new(),
            })
        };
        self.frames.eh_frame.get_or_init(read).as_ref()
    }

    fn debug_frame(&self) -> Option<&Table<DebugFrame<Reader>>> {
        let read = || {
            let section = DebugFrame::from(reader(
                self.debug_elf()
                    .unwrap_or(&self.elf)
                    .section(".debug_frame")
                    .ok()?,
            ));
            Some(Table {
                section,
                bases: BaseAddresses::default(),
                header: None,
                starts: OnceLock::new(),
            })
        };
        self.frames.debug_frame.get_or_init(read).as_ref()
    }
}

fn simple_rule(row: &UnwindRow) -> Option<CfaRule> {
    match *row.cfa() {
        gimli::CfaRule::RegisterAndOffset { register, offset } => {
            Some(CfaRule::direct(Reg(register.0), offset)).filter(|rule| rule.reg.is_general())
        }
        gimli::CfaRule::Expression(_) => None,
    }
}
