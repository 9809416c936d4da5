//! Where functions begin and end when no DWARF says, and who calls them.
//!
//! A function has a main part, and can have cold parts, which the compiler has moved elsewhere
//! because they seldom run. Symbols tell these best, but reading them can cost a search for the
//! debug file. `.eh_frame` nearly always spares that, so symbols come first only once they are read.

use super::binary::ElfBinary;
use crate::arch::{Effect, Instruction, sweep};
use crate::base::LinkAddr;
use std::ops::Range;

/// A direct call or jump.
pub struct Transfer {
    pub instruction: Instruction,
    pub target: LinkAddr,
}

/// The part of a function that holds an address.
pub fn part_at(binary: &ElfBinary, addr: LinkAddr) -> Option<Range<LinkAddr>> {
    binary.layout().text_at(addr)?;
    if let Some(symbols) = binary.symbols_if_read()
        && let Some(symbol) = symbols.function_at(addr)
    {
        return Some(symbol.range());
    }
    binary
        .unwind_range(addr)
        .or_else(|| Some(binary.symbols().function_at(addr)?.range()))
}

/// The main part of the function that holds an address, as far as the symbols tell.
pub fn main_part_at(binary: &ElfBinary, addr: LinkAddr) -> Option<Range<LinkAddr>> {
    let own = part_at(binary, addr)?;
    Some(owner_of_cold(binary, &own).unwrap_or(own))
}

fn owner_of_cold(binary: &ElfBinary, part: &Range<LinkAddr>) -> Option<Range<LinkAddr>> {
    let symbols = binary.symbols_if_read()?;
    let cold = symbols
        .aliases(part.start)
        .iter()
        .find(|symbol| symbol.is_cold())?;
    let (name, _) = cold.name.rsplit_once(".cold")?;
    // Static functions can share a name, so the owner is the one that jumps here.
    symbols
        .raw()
        .iter()
        .filter(|symbol| symbol.name == name)
        .filter_map(|symbol| part_at(binary, symbol.addr))
        .find(|main| parts_from(binary, main.clone()).contains(part))
}

/// `main` and the cold parts that it jumps to, in rising order.
pub fn parts_from(binary: &ElfBinary, main: Range<LinkAddr>) -> Vec<Range<LinkAddr>> {
    let mut parts = vec![main.clone()];
    for instruction in sweep(binary.layout(), &main) {
        if let Effect::Jump(target) | Effect::Branch(target) = instruction.effect
            && !parts.iter().any(|part| part.contains(&target))
            && let Some(part) = part_at(binary, target)
            && is_cold(binary, &part)
            && parts
                .iter()
                .all(|known| known.end <= part.start || part.end <= known.start)
        {
            parts.push(part);
        }
    }
    parts.sort_by_key(|part| part.start);
    parts
}

/// A cold part is known by its symbol, or else by starting with a frame already on the stack.
fn is_cold(binary: &ElfBinary, part: &Range<LinkAddr>) -> bool {
    if let Some(symbols) = binary.symbols_if_read()
        && let names @ [_, ..] = symbols.aliases(part.start)
    {
        return names.iter().any(|symbol| symbol.is_cold());
    }
    !binary.is_in_plt(part.start) && binary.has_frame_at(part.start)
}

/// Where control can enter the module's functions: the start of each, and wherever another function
/// jumps into one, as hand-written assembly does. In rising order.
pub fn entries(binary: &ElfBinary) -> Vec<LinkAddr> {
    let mut entries = Vec::new();
    for part in all_parts(binary) {
        entries.push(part.start);
        for instruction in sweep(binary.layout(), &part) {
            if let Effect::Jump(target) | Effect::Branch(target) = instruction.effect
                && !part.contains(&target)
                && starts_instruction(binary, target)
            {
                entries.push(target);
            }
        }
    }
    entries.sort_unstable();
    entries.dedup();
    entries
}

/// Data among the code can look like a jump to anywhere.
fn starts_instruction(binary: &ElfBinary, addr: LinkAddr) -> bool {
    let Some(part) = part_at(binary, addr).filter(|_| !binary.is_in_plt(addr)) else {
        return false;
    };
    let before = sweep(binary.layout(), &(part.start..addr));
    part.start == addr || before.last().is_some_and(|last| last.end() == addr)
}

/// The parts of all functions outside the PLT, in rising order.
fn all_parts(binary: &ElfBinary) -> Vec<Range<LinkAddr>> {
    let mut parts = Vec::new();
    for text in binary.layout().text() {
        if binary.is_in_plt(text.start) {
            continue;
        }
        let mut addr = text.start;
        while addr < text.end {
            let Some(part) = part_at(binary, addr) else {
                addr.0 += 1;
                continue;
            };
            addr = part.end.max(LinkAddr(addr.0 + 1));
            parts.push(part);
        }
    }
    parts
}

/// Every direct call and unconditional jump in the module to a wanted target.
pub fn transfers_to(binary: &ElfBinary, is_wanted: impl Fn(LinkAddr) -> bool) -> Vec<Transfer> {
    let mut transfers = Vec::new();
    let mut done = LinkAddr(0);
    // Padding can put a sweep out of step, so each function is decoded from its own start.
    for part in all_parts(binary) {
        for instruction in sweep(binary.layout(), &part) {
            if let Effect::Call(Some(target)) | Effect::Jump(target) = instruction.effect
                && instruction.addr >= done
                && is_wanted(target)
            {
                transfers.push(Transfer {
                    instruction,
                    target,
                });
            }
        }
        done = part.end;
    }
    transfers
}
