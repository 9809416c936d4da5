//! A module's global offset table, through which a plan finds what only the dynamic loader knows.
//!
//! A plan knows where its own module was loaded, and no other. But the loader has written what the
//! module's own code needs into this table, and the relocations say where.

use super::location::Location;
use super::term::{Term, TermLeaf};
use crate::arch::tls::GotContents;
use crate::base::LinkAddr;
use crate::dwarf::Module;
use crate::dwarf::elf::relocations::{GotEntry, GotSymbol};
use object::read::elf::FileHeader;
use object::{LittleEndian as LE, elf};

/// Unlike the entries for calls through the PLT, those for these functions are filled at load time.
/// All that starts up through libc has one. They are neither indirect nor, in practice, interposed.
const LIBC_ANCHORS: [&str; 2] = ["__libc_start_main", "__cxa_finalize"];

impl GotEntry {
    /// What the loader wrote. Some kinds of entry have a second word.
    pub fn word(&self, index: u64) -> Term {
        Term::module(self.addr).plus(8 * index).load(8)
    }
}

pub(super) fn entries(module: &Module) -> impl Iterator<Item = &GotEntry> {
    module.binary().got_entries().iter()
}

/// The address at which a library's own code finds the variable that it defines at `addr`, if the
/// loader decides that. When a program uses a library's variable, the one that counts is usually a
/// copy in the program, and the library's own keeps its initial value for ever.
pub(super) fn exported_address(module: &Module, addr: LinkAddr) -> Option<Term> {
    let is_for_it = |entry: &&GotEntry| {
        entry.contents == GotContents::Address
            && entry.symbol == GotSymbol::Exported
            && entry.value == addr.0
    };
    Some(entries(module).find(is_for_it)?.word(0))
}

/// The address of something that the module's code uses and another module defines.
pub(super) fn imported_address(module: &Module, name: &str) -> Option<Term> {
    let is_for_it =
        |entry: &&GotEntry| entry.contents == GotContents::Address && entry.imports(name);
    Some(entries(module).find(is_for_it)?.word(0))
}

/// How far the C library `libc` was loaded from where it was linked, for a plan in `module`.
pub(super) fn libc_bias(module: &Module, libc: &Module) -> Option<Term> {
    if std::ptr::eq(module, libc) {
        return Some(Term::module(LinkAddr(0)));
    }
    LIBC_ANCHORS.iter().find_map(|name| {
        let linked = libc.symbol_named(name)?.addr;
        Some(imported_address(module, name)?.plus(linked.0.wrapping_neg()))
    })
}

/// The location of a variable of `owner`, for a plan in `module`. That is only known if `owner` is
/// loaded at a fixed address, or is the C library.
pub fn seen_from(module: &Module, owner: &Module, location: &Location) -> Option<Location> {
    let moved = |term: &Term| {
        let &Term::Leaf(TermLeaf::Module(addr)) = term else {
            return None;
        };
        if owner.elf().elf_header().e_type(LE) == elf::ET_EXEC {
            return Some(Term::Const(addr.0));
        }
        Some(libc_bias(module, owner)?.plus(addr.0))
    };
    match location {
        // It is reached through its owner's table.
        Location::Memory(Term::Load(entry, size)) => {
            Some(Location::Memory(moved(entry)?.load(*size)))
        }
        Location::Memory(addr) => Some(Location::Memory(moved(addr)?)),
        _ => None,
    }
}
