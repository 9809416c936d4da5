//! Finds types and file-level variables by name.
//!
//! The unit of the place is tried first, and the others are read only if that fails.

use super::frame::PlaceFrame;
use super::location::Location;
use super::scopes::DeclaredVariable;
use super::term::Term;
use super::types::{TypeDie, constant, keyword, scope_of};
use super::{got, tls};
use crate::base::parallel;
use crate::dwarf::cache::release_pages;
use crate::dwarf::read::declaration::symbol_name;
use crate::dwarf::read::entry_index::NameHash;
use crate::dwarf::read::unit::{DwarfFile, Unit};
use crate::dwarf::{Die, Module};
use crate::matcher::Glob;
use rustc_hash::{FxHashMap, FxHashSet};

/// Fewer units than this are read on one thread.
const UNITS_WORTH_THREADS: usize = 8;

fn is_type(die: Die) -> bool {
    keyword(die.tag()).is_some()
        || matches!(die.tag(), gimli::DW_TAG_typedef | gimli::DW_TAG_base_type)
}

/// Which units to search, and the definitions that have been found so far.
#[derive(Default)]
pub struct NameIndex {
    /// For the roots of some units: those units, and all that they import.
    nearby: FxHashMap<Vec<Die>, Vec<UnitPosition>>,
    /// All units, by the address of their module. The loader keeps each where it is.
    anywhere: FxHashMap<usize, Vec<UnitPosition>>,
    definitions: FxHashMap<TypeDie, TypeDie>,
}

impl NameIndex {
    /// The type under typedefs and qualifiers, with its members, if any unit has those.
    pub fn complete(&mut self, module: &Module, ty: TypeDie) -> Option<TypeDie> {
        let ty = ty.peeled()?;
        if !ty.is_declaration() {
            return Some(ty);
        }
        if let Some(&known) = self.definitions.get(&ty) {
            return Some(known);
        }
        let scope = ty.scope();
        let defines = |die: Die| {
            keyword(die.tag()).is_some()
                && !TypeDie::new(die).is_declaration()
                && scope_of(die) == scope
        };
        let found = self
            .find(module, Some(ty.die), &ty.name(), defines)
            .map_or(ty, TypeDie::new);
        self.definitions.insert(ty, found);
        Some(found)
    }

    /// `text` is as in the source: `struct stat`, `size_t`, `ns::Thing`, `unsigned long`.
    pub fn type_named(
        &mut self,
        module: &Module,
        near: Option<Die>,
        text: &str,
    ) -> Option<TypeDie> {
        let tagged = text
            .trim()
            .split_once(' ')
            .filter(|(word, _)| ["struct", "class", "union", "enum"].contains(word));
        let (scope, name) = split_scope(tagged.map_or(text, |(_, name)| name).trim());
        let fits = |die: Die| {
            let is_right_kind = if tagged.is_some() {
                keyword(die.tag()).is_some()
            } else {
                is_type(die)
            };
            is_right_kind && !TypeDie::new(die).is_declaration() && is_in(die, scope)
        };
        let found = spellings(name)
            .into_iter()
            .find_map(|name| self.find(module, near, &name, fits));
        found.map(TypeDie::new)
    }

    /// The variable outside functions that `text` means in the function `near`. `file` is a pattern
    /// for the source file of the variable's unit.
    pub fn variable(
        &mut self,
        frame: &PlaceFrame,
        near: Option<Die>,
        text: &str,
        file: Option<&str>,
    ) -> Option<(TypeDie, Location)> {
        let (scope, name) = split_scope(text);
        let file = file.map(Glob::new);
        let fits = |die: &Die| {
            let is_in_file =
                |file: &Glob| die.origins().any(|die| file.matches_path(&unit_path(die)));
            die.tag() == gimli::DW_TAG_variable
                && is_in(*die, scope)
                && file.as_ref().is_none_or(is_in_file)
        };
        let own_scope = near.map(scope_of).unwrap_or_default();
        let distance = |die: &Die| scope_distance(&own_scope, &scope_of(*die));

        let mut candidates: Vec<Die> = self.named_nearby(near, name).filter(fits).collect();
        // As in the source, the name means the variable in the nearest enclosing namespace or class.
        let meant = candidates.iter().copied().min_by_key(distance);
        if let Some(meant) = meant {
            let meant_scope = scope_of(meant);
            candidates.retain(|&die| scope_of(die) == meant_scope);
            if let Some(found) = candidates.iter().find_map(|&die| located(die, frame)) {
                return Some(found);
            }
        }

        let mut candidates: Vec<Die> = self
            .named_anywhere(frame.module, name)
            .filter(fits)
            .collect();
        if let Some(meant) = meant {
            // A static variable of another file is not the one that this file declares, and a static
            // one of this file can only be completed by an entry that refers to it, as under LTO.
            let is_same = |die: Die| {
                is_external(meant) && is_external(die) && scope_of(die) == scope_of(meant)
            };
            candidates.retain(|&die| is_same(die) || die.origins().any(|origin| origin == meant));
        }
        candidates.sort_by_cached_key(|die| (distance(die), !is_external(*die)));
        if let Some(found) = candidates.iter().find_map(|&die| located(die, frame)) {
            return Some(found);
        }
        let declared = meant.or(candidates.first().copied())?;
        let address = linked_address(frame.module, declared);
        Some((
            TypeDie::of(declared)?,
            address.map_or(Location::Absent, Location::Memory),
        ))
    }

    /// The value of the enumerator that `text` means in the function `near`. A name with two values
    /// that are as near as each other, as in two blocks of the function, has none.
    pub fn enumerator(&mut self, module: &Module, near: Option<Die>, text: &str) -> Option<u64> {
        let (scope, name) = split_scope(text);
        let fits = |die: &Die| {
            die.tag() == gimli::DW_TAG_enumerator
                && die.name().is_some_and(|own| own == name)
                && is_in(*die, scope)
        };
        let mut found = Vec::new();
        let mut unsearched: Vec<Die> = near.iter().flat_map(|die| die.origins()).collect();
        while let Some(die) = unsearched.pop() {
            found.extend(die.children().filter(fits));
            unsearched.extend(die.children().filter(|child| {
                matches!(
                    child.tag(),
                    gimli::DW_TAG_lexical_block | gimli::DW_TAG_enumeration_type
                )
            }));
        }
        if found.is_empty() {
            found.extend(self.named_nearby(near, name).filter(fits));
        }
        if found.is_empty() {
            found.extend(self.named_anywhere(module, name).filter(fits));
        }
        let mut values = found
            .into_iter()
            .map(|die| constant(die, gimli::DW_AT_const_value));
        let first = values.next()??;
        values.all(|value| value == Some(first)).then_some(first)
    }

    fn find(
        &mut self,
        module: &Module,
        near: Option<Die>,
        name: &str,
        fits: impl Fn(Die) -> bool,
    ) -> Option<Die> {
        let nearby = self.named_nearby(near, name).find(|&die| fits(die));
        nearby.or_else(|| self.named_anywhere(module, name).find(|&die| fits(die)))
    }

    /// The entries of this name in the units of `near`, and in those that they import.
    fn named_nearby(&mut self, near: Option<Die>, name: &str) -> impl Iterator<Item = Die> {
        let origins = near.iter().flat_map(|die| die.origins());
        let roots = origins.map(|die| die.unit.root()).collect();
        let units = self
            .nearby
            .entry(roots)
            .or_insert_with_key(|roots| with_imports(roots));
        named_in(units, name)
    }

    fn named_anywhere(&mut self, module: &Module, name: &str) -> impl Iterator<Item = Die> {
        let known = self.anywhere.entry(std::ptr::from_ref(module).addr());
        named_in(known.or_insert_with(|| indexed_units(module)), name)
    }
}

/// A unit that need not have been parsed.
#[derive(Clone, Copy)]
struct UnitPosition {
    file: &'static DwarfFile,
    position: usize,
}

fn named_in(units: &[UnitPosition], name: &str) -> impl Iterator<Item = Die> {
    release_pages();
    let hash = NameHash::of(name);
    let named = units
        .iter()
        .flat_map(move |unit| unit.file.named(unit.position, name, hash));
    named.inspect(|_| release_pages())
}

/// All the units of a module. Those that the cache has no index of are scanned now, side by side.
fn indexed_units(module: &Module) -> Vec<UnitPosition> {
    let mut units = Vec::new();
    for file in module.dwarf_files() {
        units.extend((0..file.unit_count()).map(|position| UnitPosition { file, position }));
    }
    let mut unscanned = units.clone();
    unscanned.retain(|unit| unit.file.stored_indexes.get().is_none());
    parallel::map(&unscanned, UNITS_WORTH_THREADS, |unit| {
        _ = unit.file.index(unit.position)
    });
    units
}

/// The units that have these roots, and all that they import.
fn with_imports(roots: &[Die]) -> Vec<UnitPosition> {
    let mut pending: Vec<&Unit> = roots.iter().map(|root| root.unit).collect();
    let mut seen = FxHashSet::default();
    let mut units = Vec::new();
    while let Some(unit) = pending.pop() {
        if seen.insert(unit.root()) {
            units.push(UnitPosition {
                file: unit.dwarf_file,
                position: unit.position,
            });
            pending.extend(unit.imports());
        }
    }
    units
}

/// The type and the location of a variable, if its entry gives it a location.
fn located(die: Die, frame: &PlaceFrame) -> Option<(TypeDie, Location)> {
    let variable = DeclaredVariable::new(die)?;
    match variable.location(frame) {
        Location::Absent => None,
        location => Some((variable.ty, location)),
    }
}

fn is_external(die: Die) -> bool {
    die.holder(gimli::DW_AT_external).is_some()
}

/// The address of a variable that the module only declares. A library's variable that a program uses,
/// such as `optind`, is copied into the program. Otherwise the loader tells the module where it is.
fn linked_address(module: &Module, declared: Die) -> Option<Term> {
    if !is_external(declared) {
        return None;
    }
    let name = symbol_name(declared)?;
    match module.symbol_named(&name) {
        Some(symbol) if !symbol.is_function && symbol.addr.0 != 0 => {
            got::exported_address(module, symbol.addr).or(Some(Term::module(symbol.addr)))
        }
        _ => got::imported_address(module, &name).or_else(|| tls::imported_address(module, &name)),
    }
}

/// How many scopes must be left from `inner` to reach `outer`; the most if `outer` does not enclose it.
fn scope_distance(inner: &str, outer: &str) -> usize {
    let components = |scope: &str| scope.split("::").filter(|name| !name.is_empty()).count();
    match inner.strip_prefix(outer) {
        Some(rest) if outer.is_empty() || rest.is_empty() || rest.starts_with("::") => {
            components(rest)
        }
        _ => usize::MAX,
    }
}

/// Splits at the last `::` that is outside template arguments.
fn split_scope(text: &str) -> (Option<&str>, &str) {
    match text[..text.find('<').unwrap_or(text.len())].rfind("::") {
        Some(at) => (Some(&text[..at]), &text[at + 2..]),
        None => (None, text),
    }
}

/// Whole components of the scope must match, from the inside out.
fn is_in(die: Die, scope: Option<&str>) -> bool {
    scope.is_none_or(|scope| {
        scope_of(die)
            .strip_suffix(scope)
            .is_some_and(|outer| outer.is_empty() || outer.ends_with("::"))
    })
}

fn unit_path(die: Die) -> String {
    let root = die.unit.root();
    let name = root.name().unwrap_or_default();
    match root.string(gimli::DW_AT_comp_dir) {
        Some(folder) if !name.starts_with('/') => format!("{folder}/{name}"),
        _ => name.into_owned(),
    }
}

/// gcc calls an `unsigned long` a `long unsigned int`.
fn spellings(name: &str) -> Vec<String> {
    let mut words: Vec<&str> = name.split_whitespace().collect();
    if words.is_empty()
        || !words
            .iter()
            .all(|word| ["unsigned", "long", "short"].contains(word))
    {
        return vec![name.to_owned()];
    }
    words.sort_by_key(|&word| word == "unsigned");
    vec![words.join(" ") + " int", name.to_owned()]
}
