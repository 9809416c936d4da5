//! Where a function is entered and left.
//!
//! Returns are seen at `ret` and at the jumps of tail calls. A return address is never changed, so exceptions,
//! `longjmp` and stack walks are not disturbed.

use super::outline::Outline;
use super::statements::Steps;
use crate::arch::{Effect, Instruction, sweep};
use crate::base::LinkAddr;
use crate::dwarf::{Detail, Guard, Module, Place, PlaceKind};
use rustc_hash::FxHashSet;
use std::{ops::Range, sync::Arc};

impl Outline<'_> {
    /// The entry of the function or of an inlined instance, if it has one.
    pub fn entry_place(&self, scope: usize) -> Option<Place> {
        if scope == 0 {
            let start = self.body_start();
            let guard = self.once_a_call(start, &self.steps(&|_| false));
            return Some(Place {
                guard,
                ..self.declared_place(start, PlaceKind::Call, 0)
            });
        }
        let (addr, view) = self.scopes[scope]
            .entry
            .filter(|_| !self.is_reunited_part(scope))?;
        self.graph().index_of(addr)?;
        Some(Place {
            view: view.into(),
            ..self.declared_place(addr, PlaceKind::Inline, scope)
        })
    }

    /// gcc can split a function and then inline the second half back, as a call on the very spot of the declaration.
    fn is_reunited_part(&self, scope: usize) -> bool {
        let (own, die) = (
            self.scopes[scope].declaration,
            self.routine.instances[scope].die,
        );
        let call = |name| die.and_then(|die| die.number(name)).unwrap_or(0) as u32;
        self.scopes[scope]
            .parent
            .is_some_and(|parent| self.scopes[parent].declaration.name == own.name)
            && (call(gimli::DW_AT_call_line), call(gimli::DW_AT_call_column))
                == (own.line, own.column)
    }

    /// The first address at which the parameters can be read, and which every call passes.
    pub fn body_start(&self) -> LinkAddr {
        let routine = self.routine;
        let is_optimised = self.code.is_none_or(|code| code.routines().is_optimised);
        let is_plain = routine.instances[0].die.is_some()
            && (!is_optimised || routine.has_stored_parameters && !routine.has_location_lists);
        let Some(part) = routine
            .parts
            .iter()
            .find(|part| part.contains(&routine.entry))
            .filter(|_| is_plain || self.is_go())
        else {
            return routine.entry;
        };
        let rows = || {
            self.rows
                .iter()
                .map(|(row, _)| row)
                .filter(|row| (routine.entry..part.end).contains(&row.addr))
        };
        let second = || {
            rows().nth(1).filter(|_| {
                self.code.is_some_and(|code| code.routines().is_from_gcc) && !self.is_assembly()
            })
        };
        let start = rows()
            .find(|row| row.ends_prologue)
            .or_else(second)
            .map(|row| row.addr);
        start
            .filter(|&start| self.is_always_passed(start))
            .unwrap_or(routine.entry)
    }

    fn is_always_passed(&self, start: LinkAddr) -> bool {
        let (graph, growth) = (self.graph(), self.stack_growth());
        let (Some(first), Some(last)) = (graph.index_of(self.routine.entry), graph.index_of(start))
        else {
            return false;
        };
        graph.instructions[first..last]
            .iter()
            .all(|instruction| match instruction.effect {
                Effect::Jump(target) | Effect::Branch(target) => {
                    (self.routine.entry..=start).contains(&target) || growth.contains(&target)
                }
                Effect::Computed { .. } | Effect::Return | Effect::Stop => false,
                Effect::Next | Effect::Nothing | Effect::Call(_) => true,
            })
    }

    /// In Go, the block that grows the stack and then starts the function over. When it runs is up to the runtime.
    pub fn stack_growth(&self) -> Range<LinkAddr> {
        let find = || {
            let graph = self.graph();
            let entry = graph.index_of(self.routine.entry)?;
            let restart = graph.jumps_to(entry).last()?;
            let is_checked_into = |index: &usize| graph.jumps_to(*index).next().is_some();
            let first = (entry + 1..=restart).rev().find(is_checked_into)?;
            let block = &graph.instructions[first..=restart];
            let grows = |instruction: &Instruction| {
                let Effect::Call(Some(callee)) = instruction.effect else {
                    return false;
                };
                self.module
                    .aliases(callee)
                    .iter()
                    .any(|symbol| symbol.name.starts_with("runtime.morestack"))
            };
            block
                .iter()
                .any(grows)
                .then(|| graph.instructions[first].addr..graph.instructions[restart].end())
        };
        self.is_go().then(find).flatten().unwrap_or_default()
    }

    fn is_go(&self) -> bool {
        self.code
            .is_some_and(|code| code.unit.language() == Some(gimli::DW_LANG_Go))
    }

    fn is_assembly(&self) -> bool {
        self.code
            .is_some_and(|code| code.unit.language() == Some(gimli::DW_LANG_Mips_Assembler))
    }

    /// The guard that keeps a place at `start` quiet when a loop leads back there; `None` if none does.
    pub fn once_a_call(&self, start: LinkAddr, steps: &Steps) -> Option<Arc<Guard>> {
        let graph = self.graph();
        let at = graph.index_of(start)?;
        let addr = |index: usize| graph.instructions[index].addr;
        let prologue = self.routine.entry..start;
        let latches: Vec<usize> = graph
            .jumps_to(at)
            .filter(|&from| !prologue.contains(&addr(from)))
            .collect();
        if latches.is_empty() {
            return None;
        }
        // Watching any instruction that is no row would hide the last row from the guards of statements.
        let arrivals = graph.arrivals(at, |index| {
            steps.is_step(index) || steps.is_empty() && latches.contains(&index)
        });
        let watched = arrivals
            .forwards
            .iter()
            .chain(&arrivals.backwards)
            .map(|&index| addr(index));
        let (mut fires_after, quiet_after): (Vec<_>, Vec<_>) =
            watched.partition(|addr| prologue.contains(addr));
        if prologue.is_empty() {
            // Nothing comes before the entry, so the end of the call before must be seen instead.
            fires_after.extend(self.exits().map(|(addr, _)| addr));
        } else {
            fires_after.push(self.routine.entry);
        }
        Some(Arc::new(Guard {
            quiet_after,
            fires_after,
        }))
    }

    pub fn returns(&self) -> Vec<Place> {
        let leaves = |instruction: &Instruction| matches!(instruction.effect, Effect::Branch(target) if !self.graph().contains(target));
        if self.graph().instructions.iter().any(leaves) {
            self.module.warn_about(
                "returns by a conditional jump are not seen in",
                [self.scopes[0].function.name.clone()],
            );
        }
        self.exits()
            .map(|(addr, tail_call)| self.place_within(addr, PlaceKind::Return { tail_call }, 0))
            .collect()
    }

    /// Each with whether it is a tail call.
    fn exits(&self) -> impl Iterator<Item = (LinkAddr, bool)> {
        let graph = self.graph();
        graph.instructions.iter().filter_map(
            move |&Instruction { addr, effect, .. }| match effect {
                Effect::Return => Some((addr, false)),
                Effect::Jump(target) if graph.contains(target) => None,
                Effect::Jump(target) if self.module.is_return_thunk(target) => Some((addr, false)),
                Effect::Jump(_) | Effect::Computed { dispatch: false } => {
                    (!self.module.has_frame_at(addr)).then_some((addr, true))
                }
                _ => None,
            },
        )
    }

    /// The labels of the source, each with its scope.
    pub fn labels(&self) -> impl Iterator<Item = (Place, usize)> {
        self.routine.labels.iter().filter_map(|&(die, scope)| {
            let addr = crate::dwarf::read::routine::address(die, gimli::DW_AT_low_pc)?;
            self.graph().index_of(addr)?;
            let mut place = self.declared_place(addr, PlaceKind::Statement, scope);
            place.line = die
                .origins()
                .find_map(|die| die.number(gimli::DW_AT_decl_line))
                .map_or(place.line, |line| line as u32);
            let own_row = self
                .rows_at(addr)
                .iter()
                .find(|(row, _)| row.line >= place.line);
            place.view = own_row.map_or(0, |(row, _)| row.view.into());
            place.detail = Some(Arc::new(Detail::Label(die.name()?.into_owned())));
            Some((place, scope))
        })
    }
}

impl Module {
    /// Where the call really ends that leaves at `tail_call`: the returns of the function jumped to, and of those that
    /// it jumps to in turn, all of which run in the same frame. Among them, a `tail_call` is one that cannot be
    /// followed, being indirect or into another module. If that holds of the first, the list is empty.
    pub fn tail_callee_returns(&self, tail_call: &Place) -> Vec<Place> {
        let callee = |place: &Place| match sweep(self, &(place.addr..self.text_at(place.addr)?.end))
            .next()?
            .effect
        {
            Effect::Jump(target) if !self.is_in_plt(target) && !self.is_return_thunk(target) => {
                Some(target)
            }
            _ => None,
        };
        let mut pending = Vec::from_iter(callee(tail_call));
        let (mut entries, mut ends) = (FxHashSet::default(), Vec::new());
        while let Some(target) = pending.pop() {
            let returns = self.visit_function_at(target, |outline| {
                entries
                    .insert(outline.routine.entry)
                    .then(|| outline.returns())
            });
            for place in returns.flatten().into_iter().flatten() {
                match callee(&place) {
                    Some(next) => pending.push(next),
                    None => ends.push(place),
                }
            }
        }
        ends.sort_by_key(|place| place.addr);
        ends
    }

    /// `-mfunction-return=thunk` spells `ret` as a jump.
    fn is_return_thunk(&self, addr: LinkAddr) -> bool {
        self.symbols_are_read()
            && self
                .aliases(addr)
                .iter()
                .any(|symbol| symbol.name == "__x86_return_thunk")
    }
}
