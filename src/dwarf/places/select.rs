//! Picks the functions that patterns mean, reading no more than it must.
//!
//! A file pattern is tried on each unit's file table, which rules out most units before any entry is
//! read. Rows and code are read only for the functions in which some name matches.

use super::filter::SourceFilter;
use super::folding::warn_of_folding;
use super::outline::Outline;
use super::scope_tree::OUTERMOST;
use crate::arch::addresses_taken;
use crate::base::LinkAddr;
use crate::dwarf::elf::binary::ElfBinary;
use crate::dwarf::elf::symbols::{RawSymbol, SymbolKind};
use crate::dwarf::error::Error;
use crate::dwarf::read::info::{CodeUnit, DebugInfo, LazyDebugInfo, require_memory};
use crate::dwarf::read::routine::{FunctionOrigin, Routine};
use crate::matcher::Spec;
use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::Arc;

/// The memory that probing takes, with places, plans and sites, for each byte of code. Recording
/// all of Debian's python3.11d takes 220 MB for under 3 MB of code.
const MEMORY_PER_CODE_BYTE: u64 = 64;

/// Refuses to probe so many bytes of code if there is not enough memory.
pub fn require_memory_to_probe(binary: &ElfBinary, code_size: u64) -> Result<(), Error> {
    require_memory(
        binary,
        code_size.saturating_mul(MEMORY_PER_CODE_BYTE) as usize,
    )
}

/// Visits the functions of one module, with or without debug info.
#[derive(Clone, Copy)]
pub struct FunctionSelector<'m> {
    binary: &'m ElfBinary,
    debug: &'m LazyDebugInfo,
}

/// A routine in which some name matches.
struct MatchedRoutine<'m> {
    code: CodeUnit<'m>,
    routine: &'m Routine,
    /// For each of its instances, whether the name matches.
    named: Vec<bool>,
}

impl<'m> FunctionSelector<'m> {
    pub fn new(binary: &'m ElfBinary, debug: &'m LazyDebugInfo) -> FunctionSelector<'m> {
        FunctionSelector { binary, debug }
    }

    /// Collects what `visit` makes of each function in which a name matches, given for each of its
    /// scopes whether that one's does. Without a file pattern, functions that only a symbol tells of
    /// are among them. This fails only for lack of memory.
    pub fn visit_matching<T: Send>(
        &self,
        filter: SourceFilter,
        visit: impl Fn(&Outline, &[bool]) -> Vec<T> + Sync,
    ) -> Result<Vec<T>, Error> {
        let symbols = self.matching_symbols(filter);
        let mut found = match self.debug.get() {
            Ok(debug) => self.visit_described(debug, filter, &symbols, &visit)?,
            Err(error @ Error::OutOfMemory { .. }) => return Err(error.clone()),
            Err(Error::NoDebugInfo { .. }) => Vec::new(),
            Err(error) => {
                if filter.files.is_empty() {
                    self.binary
                        .warnings()
                        .add(format_args!("using only its symbols, because {error}"));
                }
                Vec::new()
            }
        };
        if filter.files.is_empty() {
            for symbol in &symbols {
                if self.described_at(symbol.addr).is_none() {
                    let routine = Routine::of_symbol(self.binary, symbol);
                    found.extend(visit(&Outline::new(self.binary, None, &routine), &[true]));
                }
            }
        }
        Ok(found)
    }

    /// Visits the functions that `spec` means, with those of their scopes whose name and declaring
    /// file match.
    pub fn visit_declared<T: Send>(
        &self,
        spec: &Spec,
        visit: impl Fn(&Outline, &[usize]) -> Vec<T> + Sync,
    ) -> Result<Vec<T>, Error> {
        let spec = match spec {
            Spec::Address(addr) => {
                let found = self.visit_at(LinkAddr(*addr), |outline| visit(outline, &[OUTERMOST]));
                return Ok(found.unwrap_or_default());
            }
            Spec::Source(spec) => spec,
        };
        if !spec.function.is_literal() && spec.lines.as_ref().is_some_and(|lines| !lines.is_all()) {
            let warnings = self.binary.warnings();
            warnings.add(
                "a line number does not narrow .function(); to probe a line, use .statement()",
            );
        }
        self.visit_matching(SourceFilter::of(spec), |outline, named| {
            let is_meant = |&scope: &usize| named[scope] && outline.is_declared_in(scope, spec);
            let scopes: Vec<usize> = (0..named.len()).filter(is_meant).collect();
            if scopes.is_empty() {
                Vec::new()
            } else {
                visit(outline, &scopes)
            }
        })
    }

    /// What `visit` makes of the function around an address.
    pub fn visit_at<T>(&self, addr: LinkAddr, visit: impl FnOnce(&Outline) -> T) -> Option<T> {
        if let Some((code, routine)) = self.described_at(addr) {
            return Some(visit(&Outline::new(self.binary, Some(code), routine)));
        }
        let routine = Routine::of_symbol(self.binary, &self.symbol_around(addr)?);
        Some(visit(&Outline::new(self.binary, None, &routine)))
    }

    fn described_at(&self, addr: LinkAddr) -> Option<(CodeUnit<'m>, &'m Routine)> {
        self.debug.get().ok()?.routine_at(addr)
    }

    /// An unnamed one, if only the unwind table knows of the function.
    fn symbol_around(&self, addr: LinkAddr) -> Option<RawSymbol> {
        self.binary.layout().text_at(addr)?;
        match self.binary.symbols().function_at(addr) {
            Some(symbol) => Some(*symbol),
            None => self.binary.unwind_range(addr).map(RawSymbol::unnamed),
        }
    }

    fn visit_described<T: Send>(
        &self,
        debug: &'m DebugInfo,
        filter: SourceFilter,
        symbols: &[RawSymbol],
        visit: &(impl Fn(&Outline, &[bool]) -> Vec<T> + Sync),
    ) -> Result<Vec<T>, Error> {
        let select = |code| (code, self.matching_routines(code, filter, symbols));
        // A unit's own name is never used: under LTO it has none of worth, and a header's functions
        // are in every unit that uses them.
        let by_unit = if filter.allows_all_files() {
            debug.map_units(select)
        } else {
            debug.map_units_at(
                &debug.units_with_file(|file| filter.allows_file(file)),
                select,
            )
        };
        let mut units = Vec::new();
        let mut matched = Vec::new();
        // Each unit that uses a template can describe the one copy that the linker kept.
        let mut entries = FxHashSet::default();
        for (code, in_unit) in by_unit {
            units.push(code);
            matched.extend(
                in_unit
                    .into_iter()
                    .filter(|one| entries.insert(one.routine.entry)),
            );
        }
        let code_size: u64 = matched.iter().map(|one| one.routine.code_size()).sum();
        tracing::debug!(
            module = ?self.binary.path(),
            units = units.len(),
            functions = matched.len(),
            code_size,
            "selected functions"
        );
        require_memory_to_probe(self.binary, code_size)?;
        let results = debug.spread(&matched, |one| {
            visit(
                &Outline::new(self.binary, Some(one.code), one.routine),
                &one.named,
            )
        });
        let mut found = Vec::with_capacity(results.iter().map(Vec::len).sum());
        let mut probed = Vec::new();
        for (one, result) in matched.iter().zip(results) {
            if !result.is_empty() {
                probed.push(one.routine);
                found.extend(result);
            }
        }
        warn_of_folding(self.binary, debug, filter, &units, &probed);
        Ok(found)
    }

    /// `symbols` are those that match, in rising order.
    fn matching_routines(
        &self,
        code: CodeUnit<'m>,
        filter: SourceFilter,
        symbols: &[RawSymbol],
    ) -> Vec<MatchedRoutine<'m>> {
        let mut verdicts: FxHashMap<*const FunctionOrigin, bool> = FxHashMap::default();
        let mut matched = Vec::new();
        for routine in &code.routines().all {
            let mut named = vec![true; routine.instances().len()];
            if !filter.allows_all_functions() {
                for (is_named, instance) in named.iter_mut().zip(routine.instances()) {
                    let origin = &instance.origin;
                    *is_named = *verdicts
                        .entry(Arc::as_ptr(origin))
                        .or_insert_with(|| filter.allows_function(origin));
                }
                if symbols
                    .binary_search_by_key(&routine.entry, |symbol| symbol.addr)
                    .is_ok()
                {
                    named[OUTERMOST] = true;
                } else if named[OUTERMOST] && self.resolves_matching_ifunc(routine, filter) {
                    named[OUTERMOST] = false;
                }
            }
            if named.contains(&true) {
                matched.push(MatchedRoutine {
                    code,
                    routine,
                    named,
                });
            }
        }
        matched
    }

    /// The name of an ifunc means the functions that its resolver chooses, not the resolver.
    fn resolves_matching_ifunc(&self, routine: &Routine, filter: SourceFilter) -> bool {
        let aliases = self.binary.symbols().aliases(routine.entry);
        aliases
            .iter()
            .any(|symbol| symbol.kind == SymbolKind::Indirect && filter.allows_symbol(symbol.name))
    }

    /// One for each address, in rising order. An ifunc stands for every function that its resolver
    /// can choose, of which only the chosen one will run.
    fn matching_symbols(&self, filter: SourceFilter) -> Vec<RawSymbol> {
        let mut matching = Vec::new();
        for symbol in self.binary.symbols().raw() {
            if symbol.kind == SymbolKind::Data
                || symbol.is_cold()
                || self.binary.layout().text_at(symbol.addr).is_none()
                || !filter.allows_symbol(symbol.name)
            {
                continue;
            }
            if symbol.kind == SymbolKind::Function {
                matching.push(*symbol);
            } else if !filter.allows_all_functions() {
                matching.extend(self.implementations(symbol));
            }
        }
        matching.sort_by_key(|symbol| symbol.addr);
        matching.dedup_by_key(|symbol| symbol.addr);
        matching
    }

    /// The functions whose addresses an ifunc's resolver takes. One without a name gets the ifunc's.
    fn implementations(&self, ifunc: &RawSymbol) -> Vec<RawSymbol> {
        let mut functions = Vec::new();
        for addr in addresses_taken(self.binary.layout(), &ifunc.range()) {
            if let Some(mut function) = self.symbol_around(addr)
                && function.addr == addr
            {
                if function.name.is_empty() {
                    function.name = ifunc.name;
                }
                functions.push(function);
            }
        }
        functions
    }
}
