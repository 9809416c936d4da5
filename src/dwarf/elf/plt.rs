//! The stubs through which a module calls functions of other modules.

use super::layout::LoadLayout;
use super::relocations::symbols_by_slot;
use crate::arch::{PLT_SECTIONS, plt_entries};
use crate::base::LinkAddr;
use object::read::elf::SectionHeader;
use object::{LittleEndian as LE, Object, ObjectSection};
use std::ops::Range;

pub struct PltStub {
    pub code: Range<LinkAddr>,
    /// The symbol of the function that it leads to.
    pub symbol: &'static str,
}

/// One of the sections that make up the procedure linkage table.
pub struct PltSection {
    pub code: Range<LinkAddr>,
    entry_size: u64,
}

pub fn read_sections(layout: &LoadLayout) -> Vec<PltSection> {
    let mut sections = Vec::new();
    for name in PLT_SECTIONS {
        if let Some(section) = layout.elf().parsed().section_by_name(name)
            && let Some(code) = layout.text_at(LinkAddr(section.address()))
        {
            sections.push(PltSection {
                code: code.clone(),
                entry_size: section.elf_section_header().sh_entsize(LE),
            });
        }
    }
    sections
}

/// The stubs whose slots a relocation names, in rising order.
pub fn read_stubs(layout: &LoadLayout, sections: &[PltSection]) -> Vec<PltStub> {
    let symbols = symbols_by_slot(layout.elf());
    let mut stubs = Vec::new();
    for section in sections {
        for entry in plt_entries(layout, &section.code, section.entry_size) {
            if let Some(symbol) = symbols.get(&entry.slot) {
                stubs.push(PltStub {
                    code: entry.code,
                    symbol,
                });
            }
        }
    }
    stubs.sort_by_key(|stub| stub.code.start);
    stubs
}
