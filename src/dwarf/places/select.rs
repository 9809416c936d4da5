//! Picks the functions that patterns mean, reading no more than it must.
//!
//! A file pattern is tried on each unit's file table, which rules out most units before any entry is read. A unit's own
//! name is never used: under LTO it has none of worth, and a header's functions are in every unit that uses them.

use super::outline::Outline;
use crate::arch::addresses_taken;
use crate::base::LinkAddr;
use crate::dwarf::elf::symbols::{Kind, RawSymbol};
use crate::dwarf::read::info::CodeUnit;
use crate::dwarf::read::naming;
use crate::dwarf::read::routine::{Origin, Routine};
use crate::dwarf::{Error, Module, SourceFile};
use crate::matcher::{Glob, SourceSpec};
use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::Arc;

/// An empty list of patterns allows everything.
#[derive(Clone, Copy)]
pub struct Filter<'f> {
    pub functions: &'f [Glob],
    pub files: &'f [Glob],
}

impl<'f> Filter<'f> {
    pub fn of(spec: &'f SourceSpec) -> Filter<'f> {
        Filter {
            functions: std::slice::from_ref(&spec.function),
            files: spec.file.as_slice(),
        }
    }

    pub fn allows_file(&self, file: &SourceFile) -> bool {
        self.files.is_empty() || self.files.iter().any(|pattern| file.matches(pattern))
    }

    fn allows_all_functions(&self) -> bool {
        self.functions.is_empty() || self.functions.iter().any(Glob::matches_all)
    }

    fn allows_unit(&self, code: CodeUnit) -> bool {
        self.files.is_empty()
            || self.files.iter().any(Glob::matches_all)
            || code.unit.files().any(|file| self.allows_file(file))
    }

    fn allows_symbol(&self, symbol: &RawSymbol) -> bool {
        self.allows_all_functions()
            || self
                .functions
                .iter()
                .any(|pattern| naming::symbol_matches(symbol.name, pattern))
    }
}

/// A routine in which something matches.
struct Candidate<'m> {
    code: CodeUnit<'m>,
    routine: &'m Routine,
    /// For each of its instances, whether the name matches.
    named: Vec<bool>,
}

impl Module {
    /// Collects what `visit` makes of each function in which a name matches, given which of its scopes do. Without
    /// a file pattern, functions that only a symbol tells of are among them.
    pub fn visit_functions<T: Send>(
        &self,
        filter: Filter,
        visit: impl Fn(&Outline, &[bool]) -> Vec<T> + Sync,
    ) -> Vec<T> {
        let by_symbol = self.matching_symbols(filter);
        let mut found = Vec::new();
        if let Ok(debug) = self.debug() {
            let in_unit = |code| {
                filter
                    .allows_unit(code)
                    .then(|| (code, candidates(code, filter, &by_symbol)))
            };
            let (units, candidates): (Vec<_>, Vec<_>) =
                debug.map_units(self, in_unit).into_iter().flatten().unzip();
            let mut entries = FxHashSet::default();
            let candidates: Vec<_> = candidates
                .into_iter()
                .flatten()
                .filter(|found| entries.insert(found.routine.entry))
                .collect();
            let visit = |found: &Candidate| {
                visit(
                    &Outline::new(self, Some(found.code), found.routine),
                    &found.named,
                )
            };
            let results = debug.spread(&candidates, visit);
            let probed = candidates
                .iter()
                .zip(&results)
                .filter(|(_, results)| !results.is_empty());
            self.warn_of_folding(&units, probed.map(|(found, _)| found.routine));
            found.reserve(results.iter().map(Vec::len).sum());
            found.extend(results.into_iter().flatten());
        }
        if filter.files.is_empty() {
            if let Some(error) = self
                .debug()
                .err()
                .filter(|error| !matches!(error, Error::NoDebugInfo { .. }))
            {
                self.warn(format_args!("using only its symbols, because {error}"));
            }
            let is_described = |addr| {
                self.debug()
                    .is_ok_and(|debug| debug.routine_at(self, addr).is_some())
            };
            for symbol in by_symbol.iter().filter(|symbol| !is_described(symbol.addr)) {
                found.extend(visit(
                    &Outline::new(self, None, &Routine::of_symbol(self, symbol)),
                    &[true],
                ));
            }
        }
        found
    }

    /// What `visit` makes of the function around an address.
    pub fn visit_function_at<T>(
        &self,
        addr: LinkAddr,
        visit: impl FnOnce(&Outline) -> T,
    ) -> Option<T> {
        if let Some((code, routine)) = self
            .debug()
            .ok()
            .and_then(|debug| debug.routine_at(self, addr))
        {
            return Some(visit(&Outline::new(self, Some(code), routine)));
        }
        self.text_at(addr)?;
        let symbol = self
            .function_symbol_at(addr)
            .copied()
            .or_else(|| self.unnamed_function(addr))?;
        Some(visit(&Outline::new(
            self,
            None,
            &Routine::of_symbol(self, &symbol),
        )))
    }

    /// One for each address, in rising order. An ifunc stands for every function that its resolver can choose, of
    /// which only the chosen one will run.
    fn matching_symbols(&self, filter: Filter) -> Vec<RawSymbol> {
        let mut matching = Vec::new();
        let functions = self
            .raw_symbols()
            .iter()
            .filter(|symbol| !symbol.is_cold() && self.text_at(symbol.addr).is_some());
        for symbol in
            functions.filter(|symbol| symbol.kind != Kind::Data && filter.allows_symbol(symbol))
        {
            if symbol.kind == Kind::Function {
                matching.push(*symbol);
            } else if !filter.allows_all_functions() {
                matching.extend(self.implementations(symbol));
            }
        }
        matching.sort_by_key(|symbol| symbol.addr);
        matching.dedup_by_key(|symbol| symbol.addr);
        matching
    }

    fn implementations(&self, ifunc: &RawSymbol) -> Vec<RawSymbol> {
        let taken = addresses_taken(
            self,
            &(ifunc.addr..LinkAddr(ifunc.addr.0.saturating_add(ifunc.size))),
        );
        let function = |addr| {
            let unnamed = || {
                self.unnamed_function(addr).map(|function| RawSymbol {
                    name: ifunc.name,
                    ..function
                })
            };
            self.function_symbol_at(addr)
                .copied()
                .or_else(unnamed)
                .filter(|function| function.addr == addr)
        };
        taken
            .into_iter()
            .filter(|&addr| self.text_at(addr).is_some())
            .filter_map(function)
            .collect()
    }

    fn unnamed_function(&self, addr: LinkAddr) -> Option<RawSymbol> {
        let range = self.unwind_range(addr)?;
        Some(RawSymbol {
            name: "",
            addr: range.start,
            size: range.end.0 - range.start.0,
            kind: Kind::Function,
            is_global: false,
        })
    }

    /// Identical functions can be folded into one, whose address then has the symbols of them all. An alias has a
    /// symbol too, but no definition of its own.
    fn warn_of_folding<'r>(&self, units: &[CodeUnit], probed: impl Iterator<Item = &'r Routine>) {
        let shared: Vec<&Routine> = probed
            .filter(|routine| self.aliases(routine.entry).len() > 1)
            .collect();
        if shared.is_empty() {
            return;
        }
        let symbol_name = |die| naming::linkage_name(die).or_else(|| die.name());
        let live = |code: &CodeUnit<'_>| {
            code.routines()
                .all
                .iter()
                .filter_map(|routine| routine.instances[0].die)
                .collect::<Vec<_>>()
        };
        let definitions = units
            .iter()
            .flat_map(|code| [live(code), code.routines().codeless.clone()])
            .flatten();
        let defined: FxHashSet<_> = definitions.filter_map(symbol_name).collect();
        let describe = |routine: &&Routine| {
            let own = &routine.instances[0].origin.declaration().name;
            let others = self
                .aliases(routine.entry)
                .iter()
                .filter(|symbol| symbol.kind == Kind::Function && defined.contains(symbol.name));
            let own_symbol = symbol_name(routine.instances[0].die?)?;
            let mut others = others
                .filter(|symbol| symbol.name != own_symbol)
                .map(|symbol| naming::demangle(symbol.name));
            others
                .find(|other| other != own)
                .map(|other| format!("{other} counts as {own}"))
        };
        let folded: Vec<String> = shared.iter().filter_map(describe).collect();
        if let Some(example) = folded.iter().min_by_key(|example| example.len()) {
            let more = if folded.len() > 1 {
                format!(", and {} more", folded.len() - 1)
            } else {
                String::new()
            };
            self.warn(format_args!(
                "identical functions were folded: {example}{more}"
            ));
        }
    }
}

fn candidates<'m>(
    code: CodeUnit<'m>,
    filter: Filter,
    by_symbol: &[RawSymbol],
) -> Vec<Candidate<'m>> {
    let mut verdicts: FxHashMap<*const Origin, bool> = FxHashMap::default();
    let mut is_named = |origin: &Arc<Origin>| {
        let judge = || origin.matches(filter.functions);
        filter.allows_all_functions() || *verdicts.entry(Arc::as_ptr(origin)).or_insert_with(judge)
    };
    let is_resolver = |routine: &Routine| {
        code.module
            .aliases(routine.entry)
            .iter()
            .any(|symbol| symbol.kind == Kind::Indirect && filter.allows_symbol(symbol))
    };
    let candidate = |routine: &'m Routine| {
        let mut named: Vec<bool> = routine
            .instances
            .iter()
            .map(|instance| is_named(&instance.origin))
            .collect();
        if !filter.allows_all_functions() {
            named[0] = by_symbol
                .binary_search_by_key(&routine.entry, |symbol| symbol.addr)
                .is_ok()
                || named[0] && !is_resolver(routine);
        }
        named.contains(&true).then_some(Candidate {
            code,
            routine,
            named,
        })
    };
    code.routines().all.iter().filter_map(candidate).collect()
}
