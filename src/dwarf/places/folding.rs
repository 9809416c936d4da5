//! Finds the functions that were folded into an identical one, whose events then pass for its own.
//!
//! A folded function keeps an entry in the DWARF, with no code or with that of the survivor. Where
//! it went shows in one of two ways. Most linkers leave its symbol at the survivor's address. A
//! symbol can be dropped, as by mold with `--gc-sections`, but the function's sequence in the line
//! table is still pointed at the survivor. An unused function has neither.

use super::filter::SourceFilter;
use crate::base::LinkAddr;
use crate::dwarf::elf::binary::ElfBinary;
use crate::dwarf::elf::demangle::demangle;
use crate::dwarf::elf::symbols::SymbolKind;
use crate::dwarf::read::declaration::symbol_name;
use crate::dwarf::read::die::Die;
use crate::dwarf::read::info::{CodeUnit, DebugInfo};
use crate::dwarf::read::lines::LineSequence;
use crate::dwarf::read::routine::{FunctionOrigin, Routine};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;

/// A function that has no symbol or code left, and the one that runs in its place.
pub struct FoldedFunction<'m> {
    pub origin: FunctionOrigin,
    pub survivor: &'m Routine,
}

/// Warns of each of the `probed` functions that stands for others too, and of each function that
/// `filter` asks for in vain. `units` are those that the filter allows.
pub fn warn_of_folding(
    binary: &ElfBinary,
    debug: &DebugInfo,
    filter: SourceFilter,
    units: &[CodeUnit],
    probed: &[&Routine],
) {
    let mut folded = folded_by_symbol(binary, debug, units, probed);
    let sizes: FxHashSet<u64> = probed.iter().map(|routine| routine.code_size()).collect();
    let entries: FxHashSet<LinkAddr> = probed.iter().map(|routine| routine.entry).collect();
    let is_asked_for = |origin: &FunctionOrigin| {
        filter.allows_function(origin)
            && origin
                .declaration()
                .file
                .is_some_and(|file| filter.allows_file(file))
    };
    debug.prepare_lookups();
    let by_unit = debug.spread(units, |&code| {
        let mut found = Vec::new();
        // This spares reading the line tables of most units when few functions are probed.
        let may_matter = |&die: &Die| {
            stated_size(die).is_some_and(|size| sizes.contains(&size))
                || filter.allows_function(&FunctionOrigin::of_die(die, die.unit.language()))
        };
        if !code.routines().codeless.iter().any(may_matter) {
            return found;
        }
        for FoldedFunction { origin, survivor } in folded_by_rows(debug, code) {
            if entries.contains(&survivor.entry) || is_asked_for(&origin) {
                found.push((survivor.entry, describe(&origin.name().full, survivor)));
            }
        }
        found
    });
    for (entry, description) in by_unit.into_iter().flatten() {
        folded.entry(entry).or_insert(description);
    }
    let Some(example) = folded.values().min_by_key(|example| example.len()) else {
        return;
    };
    let more = match folded.len() - 1 {
        0 => String::new(),
        others => format!(", and {others} more"),
    };
    binary.warnings().add(format_args!(
        "identical functions were folded: {example}{more}"
    ));
}

fn describe(folded: &str, survivor: &Routine) -> String {
    format!("{folded} counts as {}", survivor.origin.name().full)
}

/// A description for each entry that has the symbol of another function. A mere alias has a symbol
/// too, but no definition of its own.
fn folded_by_symbol(
    binary: &ElfBinary,
    debug: &DebugInfo,
    units: &[CodeUnit],
    probed: &[&Routine],
) -> BTreeMap<LinkAddr, String> {
    let mut suspects = Vec::new();
    for &routine in probed {
        let aliases = binary.symbols().aliases(routine.entry);
        if aliases.len() < 2 {
            continue;
        }
        let Some(own_symbol) = routine.die().and_then(symbol_name) else {
            continue;
        };
        for alias in aliases {
            if alias.kind == SymbolKind::Function && alias.name != own_symbol {
                suspects.push((routine, alias.name));
            }
        }
    }
    let mut folded = BTreeMap::new();
    if suspects.is_empty() {
        return folded;
    }
    let symbols = suspects.iter().map(|&(_, symbol)| symbol).collect();
    let by_unit = debug.spread(units, |&code| defined_among(code, &symbols));
    let defined: FxHashSet<&str> = by_unit.into_iter().flatten().collect();
    for (routine, symbol) in suspects {
        if defined.contains(symbol)
            && let name = demangle(symbol)
            && name != routine.origin.name().full
        {
            folded
                .entry(routine.entry)
                .or_insert_with(|| describe(&name, routine));
        }
    }
    folded
}

/// Those of the symbols whose functions a unit defines.
fn defined_among(code: CodeUnit, symbols: &FxHashSet<&'static str>) -> Vec<&'static str> {
    let routines = code.routines();
    let live = routines.all.iter().filter_map(Routine::die);
    live.chain(routines.codeless.iter().copied())
        .filter_map(|function| symbols.get(&*symbol_name(function)?).copied())
        .collect()
}

/// The functions of a unit that have no code, but whose rows lie in another function's.
pub fn folded_by_rows<'m>(debug: &'m DebugInfo, code: CodeUnit<'m>) -> Vec<FoldedFunction<'m>> {
    let mut folded = Vec::new();
    if code.routines().codeless.is_empty() {
        return folded;
    }
    let codeless = codeless_by_size(code);
    let sequences = code.lines().sequences();
    for group in sequences.chunk_by(|a, b| a.code.start == b.code.start) {
        let start = group[0].code.start;
        let own = code.routines().at(start);
        if own.is_some() && group.len() == 1 {
            continue;
        }
        let Some(survivor) = own.or_else(|| Some(debug.routine_at(start)?.1)) else {
            continue;
        };
        for sequence in group {
            // A template that several units define is kept once too, but is the same function.
            if let Some(origin) = codeless_owner(&codeless, sequence, survivor)
                && origin.name().full != survivor.origin.name().full
            {
                folded.push(FoldedFunction { origin, survivor });
            }
        }
    }
    folded
}

/// A sequence is of the function of its size that is declared last before its first row. `None` if
/// that is the survivor.
fn codeless_owner(
    codeless: &CodelessBySize,
    sequence: &LineSequence,
    survivor: &Routine,
) -> Option<FunctionOrigin> {
    let size = sequence.code.end.0.checked_sub(sequence.code.start.0)?;
    let candidates = codeless.get(&size)?;
    let line_before = |origin: &FunctionOrigin| {
        let declared = origin.declaration();
        let is_before =
            declared.file?.name_key == sequence.first_file && declared.line <= sequence.first_line;
        if is_before { Some(declared.line) } else { None }
    };
    let mut owner = None;
    let mut nearest = line_before(&survivor.origin);
    for (die, origin) in candidates {
        let line = line_before(origin);
        if line.is_some() && line >= nearest {
            nearest = line;
            owner = Some(*die);
        }
    }
    owner.map(|die| FunctionOrigin::of_die(die, die.unit.language()))
}

type CodelessBySize = FxHashMap<u64, Vec<(Die, FunctionOrigin)>>;

fn codeless_by_size(code: CodeUnit) -> CodelessBySize {
    let mut by_size = CodelessBySize::default();
    for &die in &code.routines().codeless {
        if let Some(size) = stated_size(die) {
            let origin = FunctionOrigin::of_die(die, die.unit.language());
            by_size.entry(size).or_default().push((die, origin));
        }
    }
    by_size
}

/// The size that a function had before the linker dropped it.
fn stated_size(function: Die) -> Option<u64> {
    function.number(gimli::DW_AT_high_pc)
}
