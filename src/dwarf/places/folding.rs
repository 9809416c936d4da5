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
use crate::dwarf::read::declaration::{Declaration, linkage_name};
use crate::dwarf::read::die::Die;
use crate::dwarf::read::info::{CodeUnit, DebugInfo};
use crate::dwarf::read::lines::LineSequence;
use crate::dwarf::read::routine::{FunctionOrigin, Routine};
use rustc_hash::FxHashSet;
use std::borrow::Cow;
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
    let mut folded = folded_by_symbol(binary, units, probed);
    let sizes: FxHashSet<u64> = probed.iter().map(|routine| routine.code_size()).collect();
    let entries: FxHashSet<LinkAddr> = probed.iter().map(|routine| routine.entry).collect();
    let is_asked_for = |origin: &FunctionOrigin| {
        filter.allows_function(origin)
            && origin
                .declaration()
                .file
                .is_some_and(|file| filter.allows_file(file))
    };
    for &code in units {
        // This spares reading the line tables of most units when few functions are probed.
        let may_matter = |&die: &Die| {
            stated_size(die).is_some_and(|size| sizes.contains(&size))
                || filter.allows_function(&FunctionOrigin::of_die(die, die.unit.language()))
        };
        if !code.routines().codeless.iter().any(may_matter) {
            continue;
        }
        for FoldedFunction { origin, survivor } in folded_by_rows(debug, code) {
            if entries.contains(&survivor.entry) || is_asked_for(&origin) {
                let name = &origin.declaration().name;
                folded
                    .entry(survivor.entry)
                    .or_insert_with(|| describe(name, survivor));
            }
        }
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
    format!("{folded} counts as {}", survivor.declaration().name)
}

/// A description for each entry that has the symbol of another function. A mere alias has a symbol
/// too, but no definition of its own.
fn folded_by_symbol(
    binary: &ElfBinary,
    units: &[CodeUnit],
    probed: &[&Routine],
) -> BTreeMap<LinkAddr, String> {
    let symbols = binary.symbols();
    let mut folded = BTreeMap::new();
    let mut defined = None;
    for routine in probed {
        let aliases = symbols.aliases(routine.entry);
        if aliases.len() < 2 {
            continue;
        }
        let Some(own_symbol) = routine.die().and_then(symbol_name) else {
            continue;
        };
        let defined = defined.get_or_insert_with(|| defined_symbols(units));
        for alias in aliases {
            if alias.kind == SymbolKind::Function
                && alias.name != own_symbol
                && defined.contains(alias.name)
                && let name = demangle(alias.name)
                && name != routine.declaration().name
            {
                folded.insert(routine.entry, describe(&name, routine));
                break;
            }
        }
    }
    folded
}

fn defined_symbols(units: &[CodeUnit]) -> FxHashSet<Cow<'static, str>> {
    let mut defined = FxHashSet::default();
    for code in units {
        let routines = code.routines();
        let live = routines.all.iter().filter_map(Routine::die);
        defined.extend(
            live.chain(routines.codeless.iter().copied())
                .filter_map(symbol_name),
        );
    }
    defined
}

fn symbol_name(function: Die) -> Option<Cow<'static, str>> {
    linkage_name(function).or_else(|| function.name())
}

/// The functions of a unit that have no code, but whose rows lie in another function's.
pub fn folded_by_rows<'m>(debug: &'m DebugInfo, code: CodeUnit<'m>) -> Vec<FoldedFunction<'m>> {
    let mut folded = Vec::new();
    if code.routines().codeless.is_empty() {
        return folded;
    }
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
            if let Some(origin) = codeless_owner(code, sequence, survivor)
                && origin.declaration().name != survivor.declaration().name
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
    code: CodeUnit,
    sequence: &LineSequence,
    survivor: &Routine,
) -> Option<FunctionOrigin> {
    let first = code.lines().rows_of(sequence).first()?;
    let size = sequence.code.end.0.checked_sub(sequence.code.start.0)?;
    let line_before = |declared: &Declaration| {
        let is_before =
            declared.file?.name_key == first.file.name_key && declared.line <= first.line;
        if is_before { Some(declared.line) } else { None }
    };
    let mut owner = None;
    let mut nearest = line_before(survivor.declaration());
    for &die in &code.routines().codeless {
        if stated_size(die) != Some(size) {
            continue;
        }
        let origin = FunctionOrigin::of_die(die, die.unit.language());
        let line = line_before(origin.declaration());
        if line.is_some() && line >= nearest {
            nearest = line;
            owner = Some(origin);
        }
    }
    owner
}

/// The size that a function had before the linker dropped it.
fn stated_size(function: Die) -> Option<u64> {
    function.number(gimli::DW_AT_high_pc)
}
