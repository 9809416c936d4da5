//! `.callee` and `.callees`: functions, only as called from others.
//!
//! Callees are found from the direct calls in the caller's machine code, so they are there at every level of
//! optimisation. A real callee's places carry the return addresses that count; an inlined one is in the caller already.

use super::outline::Outline;
use crate::arch::Effect;
use crate::base::LinkAddr;
use crate::dwarf::read::naming;
use crate::dwarf::{Detail, Function, Module, Place};
use crate::matcher::{SourceSpec, Spec, Suffix};
use rustc_hash::FxHashSet;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// One search from all the callers that a point names, level by level.
struct Search<'s> {
    module: &'s Module,
    callee: &'s SourceSpec,
    suffix: Suffix,
}

/// A call of a real function.
struct Call {
    /// The function that the point names, however many levels up.
    root: Arc<Function>,
    target: LinkAddr,
    returns_to: Return,
    /// How many more levels may follow.
    remaining: u32,
}

enum Return {
    To(LinkAddr),
    /// After a tail call: to whoever called the function with this entry.
    AsFrom(LinkAddr),
}

enum Found {
    Inlined(Place),
    Call(Call),
}

impl Module {
    pub fn callee_places(
        &self,
        caller: &Spec,
        callee: &SourceSpec,
        depth: u32,
        suffix: Suffix,
    ) -> Vec<Place> {
        let search = Search {
            module: self,
            callee,
            suffix,
        };
        let mut pending =
            std::collections::VecDeque::from(self.visit_declared(caller, |outline, scopes| {
                scopes
                    .iter()
                    .flat_map(|&scope| {
                        search.within(outline, scope, &outline.scopes[scope].function, depth)
                    })
                    .collect()
            }));
        let (mut places, mut calls, mut explored) = (Vec::new(), Vec::new(), FxHashSet::default());
        while let Some(found) = pending.pop_front() {
            match found {
                Found::Inlined(place) => places.push(place),
                Found::Call(call) => {
                    if call.remaining > 0 && explored.insert(call.target) {
                        let deeper = self.visit_function_at(call.target, |outline| {
                            search.within(outline, 0, &call.root, call.remaining)
                        });
                        pending.extend(deeper.into_iter().flatten());
                    }
                    calls.push(call);
                }
            }
        }
        places.extend(search.real_callees(calls));
        let mut seen = FxHashSet::default();
        let is_inlined = |place: &Place| matches!(place.kind, crate::dwarf::PlaceKind::Inline);
        places.retain(|place| {
            !is_inlined(place) || seen.insert(place.function.as_ref().map(|function| function.die))
        });
        places
    }
}

impl Search<'_> {
    /// What `scope` calls, down to `depth` levels of inlining.
    fn within(
        &self,
        outline: &Outline,
        scope: usize,
        root: &Arc<Function>,
        depth: u32,
    ) -> Vec<Found> {
        let level = |inner: usize| {
            outline
                .chain(inner)
                .position(|outer| outer == scope)
                .map(|level| level as u32)
        };
        let inlined = (0..outline.scopes.len())
            .filter(|&inner| level(inner).is_some_and(|level| (1..=depth).contains(&level)));
        let inlined: Vec<usize> = inlined
            .filter(|&inner| self.is_named(outline, inner))
            .collect();
        let detail = Arc::new(Detail::Callee {
            caller: root.clone(),
            return_addresses: Vec::new(),
        });
        let places = outline.function_places(&inlined, self.suffix).into_iter();
        let mut found: Vec<Found> = places
            .map(|place| {
                Found::Inlined(Place {
                    detail: Some(detail.clone()),
                    ..place
                })
            })
            .collect();
        let graph = outline.graph();
        for instruction in &graph.instructions {
            let (target, returns_to) = match instruction.effect {
                Effect::Call(Some(target)) => (target, Return::To(instruction.end())),
                Effect::Jump(target) | Effect::Branch(target) if !graph.contains(target) => {
                    (target, Return::AsFrom(outline.routine.entry))
                }
                _ => continue,
            };
            let remaining = level(outline.scope_at(instruction.addr))
                .and_then(|level| depth.checked_sub(level + 1));
            let call = remaining
                .zip(self.definition(target))
                .map(|(remaining, target)| Call {
                    root: root.clone(),
                    target,
                    returns_to,
                    remaining,
                });
            found.extend(call.map(Found::Call));
        }
        found
    }

    /// A library calls its own exported functions through stubs.
    fn definition(&self, target: LinkAddr) -> Option<LinkAddr> {
        match self.module.stub_at(target) {
            Some(stub) => Some(self.module.symbol_named(stub.symbol)?.addr),
            None => Some(target).filter(|&target| !self.module.is_in_plt(target)),
        }
    }

    fn real_callees(&self, calls: Vec<Call>) -> Vec<Place> {
        let leavers: FxHashSet<LinkAddr> = calls
            .iter()
            .filter_map(|call| {
                if let Return::AsFrom(entry) = call.returns_to {
                    Some(entry)
                } else {
                    None
                }
            })
            .collect();
        let mut transfers = if leavers.is_empty() {
            Vec::new()
        } else {
            self.module.transfers_to(|target| leavers.contains(&target))
        };
        transfers.retain(|(transfer, _)| matches!(transfer.effect, Effect::Call(_)));
        let mut grouped: BTreeMap<(LinkAddr, String), (Arc<Function>, BTreeSet<LinkAddr>)> =
            BTreeMap::new();
        for Call {
            root,
            target,
            returns_to,
            ..
        } in calls
        {
            let (_, addresses) = grouped
                .entry((target, root.name.clone()))
                .or_insert_with(|| (root, BTreeSet::new()));
            match returns_to {
                Return::To(addr) => drop(addresses.insert(addr)),
                Return::AsFrom(entry) => addresses.extend(
                    transfers
                        .iter()
                        .filter(|(_, to)| *to == entry)
                        .map(|(call, _)| call.end()),
                ),
            }
        }
        let mut places = Vec::new();
        for ((target, _), (caller, addresses)) in grouped
            .into_iter()
            .filter(|(_, (_, addresses))| !addresses.is_empty())
        {
            let detail = Some(Arc::new(Detail::Callee {
                caller,
                return_addresses: Vec::from_iter(addresses),
            }));
            let own = self.module.visit_function_at(target, |outline| {
                (outline.routine.entry == target && self.is_named(outline, 0))
                    .then(|| outline.function_places(&[0], self.suffix))
            });
            places.extend(own.flatten().into_iter().flatten().map(|place| Place {
                detail: detail.clone(),
                ..place
            }));
        }
        places
    }

    fn is_named(&self, outline: &Outline, scope: usize) -> bool {
        let pattern = &self.callee.function;
        let by_alias = || {
            self.module
                .aliases(outline.routine.entry)
                .iter()
                .any(|symbol| naming::symbol_matches(symbol.name, pattern))
        };
        (outline.routine.instances[scope]
            .origin
            .matches(std::slice::from_ref(pattern))
            || scope == 0 && by_alias())
            && outline.is_declared_in(scope, self.callee)
    }
}
