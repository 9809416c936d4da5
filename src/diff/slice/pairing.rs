//! Pairs the steps of two tasks that run the same code.
//!
//! Steps pair for as long as they are the same instruction. Where a branch goes two ways, each run
//! goes on alone until it comes to the branch's join in the same frame, or else until the frame ends.

use super::joins::Joins;
use super::task::{Step, TaskRun};
use crate::arch::OperationKind;
use crate::base::{Pair, Side};
use rustc_hash::FxHashMap;
use std::hash::{Hash, Hasher};

/// Two windows that begin in the middle of their runs are brought into step where this many steps in
/// a row have the same instructions and words. That spans a few iterations of most loops.
const MATCHING_STEPS: Step = 64;

/// Steps that pair one after another.
struct PairedStretch {
    start: Pair<Step>,
    len: Step,
}

pub struct StepPairing(Vec<PairedStretch>);

impl StepPairing {
    pub fn of(tasks: Pair<&TaskRun>) -> StepPairing {
        let joins = Joins::of(tasks.good, &[tasks.bad]);
        let mut stretches = Vec::new();
        let mut next = Some(Pair::new(0, 0));
        if tasks.any(|task| task.steps.lacks_start) {
            next = first_match(tasks);
        }
        while let Some(start) = next {
            let rest = Pair::of(|side| &tasks[side].steps.instructions[start[side] as usize..]);
            let equal = rest.good.iter().zip(rest.bad).take_while(|(a, b)| a == b);
            let len = equal.count() as Step;
            if len == 0 {
                break;
            }
            stretches.push(PairedStretch { start, len });
            next = rejoin(tasks, &joins, start.map(|step| step + len - 1));
        }
        StepPairing(stretches)
    }

    /// The last stretch that starts at or before a step.
    fn stretch_before(&self, side: Side, step: Step) -> Option<&PairedStretch> {
        self.0[..self.0.partition_point(|it| it.start[side] <= step)].last()
    }

    /// The step of the other run that pairs with this one.
    pub fn partner(&self, side: Side, step: Step) -> Option<Step> {
        let stretch = self.stretch_before(side, step)?;
        let offset = step - stretch.start[side];
        (offset < stretch.len).then(|| stretch.start[side.other()] + offset)
    }

    /// For a step without a partner: the last steps that paired, which sent the runs different ways.
    pub fn decider(&self, side: Side, step: Step) -> Option<Pair<Step>> {
        let stretch = self.stretch_before(side, step)?;
        Some(stretch.start.map(|start| start + stretch.len - 1))
    }
}

/// The first steps that pair again after those of `decider`.
fn rejoin(tasks: Pair<&TaskRun>, joins: &Joins, decider: Pair<Step>) -> Option<Pair<Step>> {
    let mut calls = Pair::of(|side| tasks[side].caller(decider[side]));
    if tasks.bad.operation(decider.bad).kind == OperationKind::Call {
        calls = decider.map(Some);
    } else if let Some(join) = joins.after(tasks.bad.id(decider.bad)) {
        let reach_join = |side: Side| {
            let task = tasks[side];
            let later = std::iter::successors(Some(decider[side]), |&it| task.next_in_frame(it));
            later.skip(1).find(|&step| task.id(step) == join)
        };
        if let Some(steps) = Pair::of(reach_join).transpose() {
            return Some(steps);
        }
    }
    // An exception may have taken one run further out than the other.
    while let Some(both) = calls.transpose() {
        let ends = Pair::of(|side| tasks[side].end_of_call(both[side])).transpose()?;
        let is_later = ends.good > decider.good && ends.bad > decider.bad;
        if is_later && tasks.good.id(ends.good) == tasks.bad.id(ends.bad) {
            return Some(ends);
        }
        calls = Pair::of(|side| tasks[side].caller(both[side]));
    }
    None
}

/// The earliest stretch of the bad task that the good one has exactly once.
fn first_match(tasks: Pair<&TaskRun>) -> Option<Pair<Step>> {
    let mut in_bad: FxHashMap<u64, Step> = FxHashMap::default();
    let last_start = |task: &TaskRun| task.len().saturating_sub(MATCHING_STEPS);
    for start in (0..last_start(tasks.bad)).step_by(MATCHING_STEPS.pow(2) as usize) {
        in_bad.entry(digest(tasks.bad, start)).or_insert(start);
    }
    let mut is_first = vec![false; tasks.bad.code.instructions.len()];
    for &start in in_bad.values() {
        is_first[tasks.bad.id(start) as usize] = true;
    }
    let mut matches: FxHashMap<Step, Option<Step>> = FxHashMap::default();
    for good in 0..last_start(tasks.good) {
        if is_first[tasks.good.id(good) as usize]
            && let Some(&bad) = in_bad.get(&digest(tasks.good, good))
        {
            let only = matches.entry(bad).and_modify(|known| *known = None);
            only.or_insert(Some(good));
        }
    }
    let unique = matches
        .into_iter()
        .filter_map(|(bad, good)| Some(Pair::new(good?, bad)));
    unique.min_by_key(|steps| steps.bad)
}

fn digest(task: &TaskRun, start: Step) -> u64 {
    let mut hasher = rustc_hash::FxHasher::default();
    for step in start..start + MATCHING_STEPS {
        task.id(step).hash(&mut hasher);
        for index in 0..task.operation(step).words {
            let word = task.word(step, index);
            if !super::task::is_pointer(word) {
                word.hash(&mut hasher);
            }
        }
    }
    hasher.finish()
}
