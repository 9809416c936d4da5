//! Pairs the threads and processes of two runs by ancestry.
//!
//! Tasks pair only if their parents do. Among the children of one pair, those that do the same pair
//! first, in the order of their birth, so that one extra child does not shift the rest. Pids and
//! timing play no part.

use super::keys::{KeyedTrace, KeyedTraces, ProbeKey};
use super::walker::{AlignmentPass, TaskWalker};
use crate::base::{Bytes, Pair, base_name, escaped};
use crate::trace::context::Context;
use crate::trace::note::{Birth, Note};
use crate::trace::raw::TaskId;
use crate::trace::{RecordedTask, Trace};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;

/// Once a label is longer than this, those of the task's children leave their ancestry out.
const MAX_LABEL_BYTES: usize = 120;

pub struct TaskPair<'t> {
    /// At least one is there.
    pub tasks: Pair<Option<&'t RecordedTask>>,
    /// The index of the pair that started it.
    pub parent: Option<usize>,
    /// Such as `server > process 2 (grep) > thread 1`.
    pub label: String,
}

/// What a task did. A thread never pairs with a process; the rest is weighed by `TaskLikeness`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct TaskWork<'t> {
    is_thread: bool,
    first_event: Option<ProbeKey>,
    program: Option<&'t str>,
    arguments: &'t [Bytes],
}

/// How much two tasks must have in common to pair. Each includes those after it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum TaskLikeness {
    Arguments,
    Program,
    FirstEvent,
    Kind,
}

impl<'t> TaskWork<'t> {
    fn of(keyed: &'t KeyedTrace<'t>, task: &'t RecordedTask) -> TaskWork<'t> {
        let mut walker = TaskWalker::new(keyed, task, AlignmentPass::Main);
        walker.skip();
        let exec = execs(task).last();
        TaskWork {
            is_thread: is_thread(task),
            first_event: walker.event().map(|event| event.probe.key),
            program: exec.map(|(name, _)| name),
            arguments: exec.map_or(&[], |(_, context)| &context.arguments),
        }
    }

    /// Leaves out what `likeness` does not ask for.
    fn reduced_to(mut self, likeness: TaskLikeness) -> TaskWork<'t> {
        if likeness > TaskLikeness::Arguments {
            self.arguments = &[];
        }
        if likeness > TaskLikeness::Program {
            self.program = None;
        }
        if likeness > TaskLikeness::FirstEvent {
            self.first_event = None;
        }
        self
    }
}

/// Parents come before their children.
pub fn pair_tasks<'t>(keyed: &'t KeyedTraces<'t>) -> Vec<TaskPair<'t>> {
    if let Some(calls) = keyed
        .sides
        .each_ref()
        .map(|it| it.call.as_ref())
        .transpose()
    {
        return vec![TaskPair {
            tasks: Pair::of(|side| keyed.sides[side].trace.task(calls[side].task)),
            parent: None,
            label: calls.bad.label.clone(),
        }];
    }
    let mut children = keyed.traces().map(tasks_by_parent);
    let mut pairs = Vec::new();
    let roots = Pair::of(|side| children[side].remove(&None).unwrap_or_default());
    add_siblings(&mut pairs, None, pair_siblings(keyed, &roots));
    let mut parent = 0;
    while parent < pairs.len() {
        let siblings = Pair::of(|side| match pairs[parent].tasks[side] {
            Some(task) => children[side].remove(&Some(task.id)).unwrap_or_default(),
            None => Vec::new(),
        });
        add_siblings(&mut pairs, Some(parent), pair_siblings(keyed, &siblings));
        parent += 1;
    }
    pairs
}

fn tasks_by_parent(trace: &Trace) -> FxHashMap<Option<TaskId>, Vec<&RecordedTask>> {
    let mut children: FxHashMap<_, Vec<_>> = FxHashMap::default();
    for task in trace.tasks() {
        children.entry(task.parent).or_default().push(task);
    }
    children
}

fn add_siblings<'t>(
    pairs: &mut Vec<TaskPair<'t>>,
    parent: Option<usize>,
    siblings: Vec<Pair<Option<&'t RecordedTask>>>,
) {
    let (mut threads, mut processes) = (0, 0);
    for tasks in siblings {
        let task = tasks.good.or(tasks.bad).expect("a pair has a task");
        let ordinal = if is_thread(task) {
            &mut threads
        } else {
            &mut processes
        };
        *ordinal += 1;
        let label = label(parent.map(|parent| &*pairs[parent].label), task, *ordinal);
        pairs.push(TaskPair {
            tasks,
            parent,
            label,
        });
    }
}

/// The good run's tasks in order, with their partners, and then those that only the bad run has.
fn pair_siblings<'t>(
    keyed: &'t KeyedTraces<'t>,
    siblings: &Pair<Vec<&'t RecordedTask>>,
) -> Vec<Pair<Option<&'t RecordedTask>>> {
    use TaskLikeness::{Arguments, FirstEvent, Kind, Program};
    let works: Pair<Vec<TaskWork>> = Pair::of(|side| {
        let work = |task| TaskWork::of(&keyed.sides[side], task);
        siblings[side].iter().copied().map(work).collect()
    });
    let mut pairs: Vec<_> = Vec::new();
    for &good in &siblings.good {
        pairs.push(Pair::new(Some(good), None));
    }
    let mut unpaired_bad: Vec<_> = siblings.bad.iter().copied().map(Some).collect();
    for likeness in [Arguments, Program, FirstEvent, Kind] {
        let mut candidates: FxHashMap<TaskWork, VecDeque<usize>> = FxHashMap::default();
        for (index, work) in works.bad.iter().enumerate() {
            if unpaired_bad[index].is_some() {
                let alike = candidates.entry(work.reduced_to(likeness)).or_default();
                alike.push_back(index);
            }
        }
        for (pair, work) in pairs.iter_mut().zip(&works.good) {
            if pair.bad.is_none()
                && let Some(alike) = candidates.get_mut(&work.reduced_to(likeness))
                && let Some(oldest) = alike.pop_front()
            {
                pair.bad = unpaired_bad[oldest].take();
            }
        }
    }
    for bad in unpaired_bad.into_iter().flatten() {
        pairs.push(Pair::new(None, Some(bad)));
    }
    pairs
}

/// Whether it is anything but the first task of its process.
pub fn is_thread(task: &RecordedTask) -> bool {
    task.birth == Birth::Thread || task.process != task.id
}

/// The name and the context of each program that a task ran, in order.
pub fn execs(task: &RecordedTask) -> impl Iterator<Item = (&str, &Context)> {
    task.facts.iter().filter_map(|fact| match &fact.note {
        Note::Exec { name, context } => Some((name.as_str(), &**context)),
        _ => None,
    })
}

fn label(parent: Option<&str>, task: &RecordedTask, ordinal: usize) -> String {
    let program = execs(task).last().map(|(name, _)| escaped(base_name(name)));
    let own = if is_thread(task) {
        format!("thread {ordinal}")
    } else if parent.is_none() && ordinal == 1 {
        program.unwrap_or_else(|| escaped(&task.name))
    } else if let Some(program) = program {
        format!("process {ordinal} ({program})")
    } else {
        format!("process {ordinal}")
    };
    match parent {
        Some(parent) if parent.len() > MAX_LABEL_BYTES => format!("... > {own}"),
        Some(parent) => format!("{parent} > {own}"),
        None => own,
    }
}
