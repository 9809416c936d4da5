//! The words that the dynamic loader fills in, which make up the global offset table.

use super::file::ElfFile;
use crate::arch::tls::GotContents;
use crate::base::LinkAddr;
use object::read::elf::{Rela, SectionHeader, Sym};
use object::{LittleEndian as LE, elf};
use rustc_hash::FxHashMap;

pub struct GotEntry {
    pub contents: GotContents,
    pub addr: LinkAddr,
    pub symbol: GotSymbol,
    /// Its symbol's value in this module, plus the addend.
    pub value: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum GotSymbol {
    /// The entry is about this module, whatever else is loaded.
    Local,
    /// This module defines the symbol, but the loader prefers a definition in an earlier module.
    Exported,
    Imported(&'static [u8]),
}

impl GotEntry {
    pub fn imports(&self, name: &str) -> bool {
        matches!(self.symbol, GotSymbol::Imported(own) if own == name.as_bytes())
    }
}

/// The entries through which the module's code finds data.
pub fn got_entries(elf: &ElfFile) -> Vec<GotEntry> {
    let symbols = elf.parsed().elf_dynamic_symbol_table();
    let read = |relocation: &elf::Rela64<LE>| {
        let contents = GotContents::of(relocation.r_type(LE, false))?;
        let named = symbol_of(elf, relocation);
        let symbol = match named {
            Some(named) if named.is_undefined(LE) => {
                GotSymbol::Imported(symbols.symbol_name(LE, named).ok()?)
            }
            Some(named) if !named.is_local() => GotSymbol::Exported,
            _ => GotSymbol::Local,
        };
        let symbol_value = named.map_or(0, |named| named.st_value(LE));
        Some(GotEntry {
            contents,
            addr: LinkAddr(relocation.r_offset(LE)),
            symbol,
            value: symbol_value.wrapping_add_signed(relocation.r_addend(LE)),
        })
    };
    dynamic_relocations(elf).filter_map(read).collect()
}

/// For each word that gets the address of a symbol, the name of that symbol.
pub fn symbols_by_slot(elf: &ElfFile) -> FxHashMap<LinkAddr, &'static str> {
    let symbols = elf.parsed().elf_dynamic_symbol_table();
    let mut by_slot = FxHashMap::default();
    for relocation in dynamic_relocations(elf) {
        if let Some(symbol) = symbol_of(elf, relocation)
            && let Ok(name) = symbols.symbol_name(LE, symbol)
            && let Ok(name) = str::from_utf8(name)
        {
            by_slot.insert(LinkAddr(relocation.r_offset(LE)), name);
        }
    }
    by_slot
}

fn dynamic_relocations(elf: &ElfFile) -> impl Iterator<Item = &'static elf::Rela64<LE>> {
    let file = elf.parsed();
    file.elf_section_table()
        .iter()
        .filter_map(|section| section.rela(LE, file.data()).ok()?)
        .filter(|(_, symbols)| *symbols == file.elf_dynamic_symbol_table().section())
        .flat_map(|(relocations, _)| relocations)
}

fn symbol_of(elf: &ElfFile, relocation: &elf::Rela64<LE>) -> Option<&'static elf::Sym64<LE>> {
    let symbols = elf.parsed().elf_dynamic_symbol_table();
    symbols.symbol(relocation.symbol(LE, false)?).ok()
}
