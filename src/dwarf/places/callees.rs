//! `.callee` and `.callees`: functions, only as called from others.
//!
//! Callees are found from the direct calls in the caller's machine code, so they are there at every
//! level of optimisation. A real callee's places carry the return addresses that count; an inlined
//! one is in the caller already.

use super::entries::function_places;
use super::outline::Outline;
use super::place::{Detail, Function, Place};
use super::scope_tree::OUTERMOST;
use super::select::FunctionSelector;
use crate::arch::Effect;
use crate::base::LinkAddr;
use crate::dwarf::elf::binary::ElfBinary;
use crate::dwarf::elf::demangle::symbol_matches;
use crate::dwarf::elf::extents::transfers_to;
use crate::dwarf::elf::symbols::find_by_name;
use crate::dwarf::error::Error;
use crate::matcher::{SourceSpec, Spec, Suffix};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

/// One search for the callees that a point names.
pub struct CalleeSearch<'s> {
    pub binary: &'s ElfBinary,
    pub functions: FunctionSelector<'s>,
    pub callee: &'s SourceSpec,
    pub suffix: Suffix,
}

enum CallFound {
    /// The entry of an inlined callee whose name matches.
    Inlined(Place),
    Real(RealCall),
}

/// A call of a real function, whatever its name.
struct RealCall {
    /// The caller that the point names, however many levels up.
    root: Arc<Function>,
    target: LinkAddr,
    returns: CallReturn,
    /// How many more levels may follow.
    remaining: u32,
}

enum CallReturn {
    To(LinkAddr),
    /// After a tail call: to whoever called the function with this entry.
    ToCallerOf(LinkAddr),
}

/// The calls of one function from under one root.
struct CallGroup {
    root: Arc<Function>,
    return_addresses: BTreeSet<LinkAddr>,
}

impl CalleeSearch<'_> {
    /// The places of what `caller` calls, through at most `depth` levels.
    pub fn run(&self, caller: &Spec, depth: u32) -> Result<Vec<Place>, Error> {
        let first_level = self.functions.visit_declared(caller, |outline, scopes| {
            let mut found = Vec::new();
            for &scope in scopes {
                found.extend(self.calls_from(
                    outline,
                    scope,
                    outline.scopes.function(scope),
                    depth,
                ));
            }
            found
        })?;
        // Level by level, so that each function is explored with the most depth that it can have.
        let mut pending = VecDeque::from(first_level);
        let mut explored = FxHashSet::default();
        let mut seen_instances = FxHashSet::default();
        let mut places = Vec::new();
        let mut calls = Vec::new();
        while let Some(found) = pending.pop_front() {
            match found {
                CallFound::Inlined(place) => {
                    if seen_instances.insert(place.function.as_ref().map(|function| function.die)) {
                        places.push(place);
                    }
                }
                CallFound::Real(call) => {
                    if call.remaining > 0 && explored.insert(call.target) {
                        let deeper = self.functions.visit_at(call.target, |outline| {
                            self.calls_from(outline, OUTERMOST, &call.root, call.remaining)
                        });
                        pending.extend(deeper.unwrap_or_default());
                    }
                    calls.push(call);
                }
            }
        }
        places.extend(self.real_callees(calls));
        Ok(places)
    }

    /// What `scope` calls, down to `depth` levels of inlining.
    fn calls_from(
        &self,
        outline: &Outline,
        scope: usize,
        root: &Arc<Function>,
        depth: u32,
    ) -> Vec<CallFound> {
        // How deeply a scope is inlined into ours, if it is.
        let level_of = |inner: usize| {
            Some(
                outline
                    .scopes
                    .chain(inner)
                    .position(|outer| outer == scope)? as u32,
            )
        };
        let mut inlined = Vec::new();
        for inner in 0..outline.scopes.all().len() {
            if level_of(inner).is_some_and(|level| (1..=depth).contains(&level))
                && self.is_named(outline, inner)
            {
                inlined.push(inner);
            }
        }
        let mut found = Vec::new();
        let detail = Arc::new(Detail::Callee {
            caller: root.clone(),
            return_addresses: Vec::new(),
        });
        for mut place in function_places(outline, &inlined, self.suffix) {
            place.detail = Some(detail.clone());
            found.push(CallFound::Inlined(place));
        }
        let graph = outline.graph();
        for instruction in &graph.instructions {
            let (target, returns) = match instruction.effect {
                Effect::Call(Some(target)) => (target, CallReturn::To(instruction.end())),
                Effect::Jump(target) | Effect::Branch(target) if !graph.contains(target) => {
                    (target, CallReturn::ToCallerOf(outline.routine.entry))
                }
                _ => continue,
            };
            if let Some(level) = level_of(outline.scopes.at(instruction.addr))
                && let Some(remaining) = depth.checked_sub(level + 1)
                && let Some(target) = self.definition(target)
            {
                found.push(CallFound::Real(RealCall {
                    root: root.clone(),
                    target,
                    returns,
                    remaining,
                }));
            }
        }
        found
    }

    /// The function of this module that a call leads to. A library calls its own exported functions
    /// through stubs.
    fn definition(&self, target: LinkAddr) -> Option<LinkAddr> {
        if !self.binary.is_in_plt(target) {
            return Some(target);
        }
        Some(find_by_name(self.binary.elf(), self.binary.stub_at(target)?.symbol)?.addr)
    }

    fn real_callees(&self, calls: Vec<RealCall>) -> Vec<Place> {
        let after_tail_calls = self.return_addresses_of_tail_callers(&calls);
        // By the callee's entry and the root's name.
        let mut groups: BTreeMap<(LinkAddr, String), CallGroup> = BTreeMap::new();
        for call in calls {
            let group = groups
                .entry((call.target, call.root.name.clone()))
                .or_insert_with(|| CallGroup {
                    root: call.root,
                    return_addresses: BTreeSet::new(),
                });
            match call.returns {
                CallReturn::To(addr) => group.return_addresses.extend([addr]),
                CallReturn::ToCallerOf(entry) => {
                    group.return_addresses.extend(&after_tail_calls[&entry])
                }
            }
        }
        let mut places = Vec::new();
        for ((target, _), group) in groups {
            if group.return_addresses.is_empty() {
                continue;
            }
            let detail = Arc::new(Detail::Callee {
                caller: group.root,
                return_addresses: Vec::from_iter(group.return_addresses),
            });
            self.functions.visit_at(target, |outline| {
                if outline.routine.entry == target && self.is_named(outline, OUTERMOST) {
                    for mut place in function_places(outline, &[OUTERMOST], self.suffix) {
                        place.detail = Some(detail.clone());
                        places.push(place);
                    }
                }
            });
        }
        places
    }

    /// For the entry of each function that makes a tail call, where the direct calls of it return.
    fn return_addresses_of_tail_callers(
        &self,
        calls: &[RealCall],
    ) -> FxHashMap<LinkAddr, Vec<LinkAddr>> {
        let mut by_entry: FxHashMap<LinkAddr, Vec<LinkAddr>> = FxHashMap::default();
        for call in calls {
            if let CallReturn::ToCallerOf(entry) = call.returns {
                by_entry.entry(entry).or_default();
            }
        }
        // This spares decoding the whole module.
        if by_entry.is_empty() {
            return by_entry;
        }
        for transfer in transfers_to(self.binary, |target| by_entry.contains_key(&target)) {
            if let Effect::Call(_) = transfer.instruction.effect {
                by_entry
                    .entry(transfer.target)
                    .or_default()
                    .push(transfer.instruction.end());
            }
        }
        by_entry
    }

    fn is_named(&self, outline: &Outline, scope: usize) -> bool {
        let pattern = &self.callee.function;
        let has_matching_symbol = || {
            let aliases = self.binary.symbols().aliases(outline.routine.entry);
            aliases
                .iter()
                .any(|symbol| symbol_matches(symbol.name, pattern))
        };
        let origin = outline.scopes[scope].origin;
        let name_matches = origin.matches(std::slice::from_ref(pattern))
            || scope == OUTERMOST && has_matching_symbol();
        name_matches && outline.is_declared_in(scope, self.callee)
    }
}
