//! Pairs the threads and processes of two runs by ancestry.
//!
//! Tasks pair only if their parents do. Among the children of one pair, those that do the same pair first, in the
//! order of their birth, so that one extra child does not shift the rest. Pids and timing play no part.

use super::spots::{Key, Keyed, Spots};
use super::walker::{Lane, Walker};
use super::{BAD, GOOD};
use crate::base::Bytes;
use crate::base::base_name;
use crate::base::escaped;
use crate::trace::Task;
use crate::trace::context::Context;
use crate::trace::note::{Birth, Note};
use crate::trace::raw::TaskId;
use rustc_hash::FxHashMap;
use std::collections::VecDeque;

/// Deeper ancestry than this is left out of a label.
const MAX_LABEL: usize = 120;

pub struct Pair<'t> {
    /// At least one is there.
    pub tasks: [Option<&'t Task>; 2],
    /// The index of the pair that started it.
    pub parent: Option<usize>,
    /// `server > process 2 (grep) > thread 1`
    pub label: String,
}

/// What a task did, most telling first.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Work<'t> {
    is_thread: bool,
    first_event: Option<Key>,
    program: Option<&'t str>,
    arguments: &'t [Bytes],
}

/// Parents come before their children.
pub fn pair_tasks<'t>(keyed: &'t Keyed<'t>) -> Vec<Pair<'t>> {
    let mut children: [FxHashMap<Option<TaskId>, Vec<&Task>>; 2] = Default::default();
    for side in [GOOD, BAD] {
        keyed.sides[side]
            .trace
            .tasks()
            .iter()
            .for_each(|task| children[side].entry(task.parent).or_default().push(task));
    }
    let mut pairs: Vec<Pair> = Vec::new();
    let mut parent = None;
    loop {
        let siblings = [GOOD, BAD].map(|side| {
            let key = parent.map_or(Some(None), |parent: usize| {
                Some(Some(pairs[parent].tasks[side]?.id))
            });
            key.and_then(|key| children[side].remove(&key))
                .unwrap_or_default()
        });
        let mut ordinals = [0; 2];
        for tasks in pair_siblings(keyed, &siblings) {
            let task = tasks[GOOD].or(tasks[BAD]).expect("a pair has a task");
            let ordinal = &mut ordinals[usize::from(is_thread(task))];
            *ordinal += 1;
            let label = label(parent.map(|parent| &*pairs[parent].label), task, *ordinal);
            pairs.push(Pair {
                tasks,
                parent,
                label,
            });
        }
        match parent.map_or(0, |parent| parent + 1) {
            next if next < pairs.len() => parent = Some(next),
            _ => return pairs,
        }
    }
}

fn pair_siblings<'t>(
    keyed: &'t Keyed<'t>,
    siblings: &[Vec<&'t Task>; 2],
) -> Vec<[Option<&'t Task>; 2]> {
    let works = [GOOD, BAD].map(|side| {
        siblings[side]
            .iter()
            .map(|task| work(&keyed.sides[side], task))
            .collect()
    });
    let [good_works, bad_works]: [Vec<Work>; 2] = works;
    let mut partners = vec![None; good_works.len()];
    let mut taken = vec![false; bad_works.len()];
    let likenesses: [fn(&Work<'t>) -> Work<'t>; 4] = [
        Work::clone,
        |work| Work {
            arguments: &[],
            ..*work
        },
        |work| Work {
            arguments: &[],
            program: None,
            ..*work
        },
        |work| Work {
            arguments: &[],
            program: None,
            first_event: None,
            ..*work
        },
    ];
    for likeness in likenesses {
        let mut free: FxHashMap<Work, VecDeque<usize>> = FxHashMap::default();
        for (index, work) in bad_works
            .iter()
            .enumerate()
            .filter(|&(index, _)| !taken[index])
        {
            free.entry(likeness(work)).or_default().push_back(index);
        }
        for (partner, work) in partners
            .iter_mut()
            .zip(&good_works)
            .filter(|(partner, _)| partner.is_none())
        {
            *partner = free
                .get_mut(&likeness(work))
                .and_then(VecDeque::pop_front)
                .inspect(|&index| taken[index] = true);
        }
    }
    let paired = siblings[GOOD]
        .iter()
        .zip(partners)
        .map(|(&good, bad)| [Some(good), bad.map(|at| siblings[BAD][at])]);
    let extra = siblings[BAD]
        .iter()
        .zip(taken)
        .filter(|(_, taken)| !taken)
        .map(|(&bad, _)| [None, Some(bad)]);
    paired.chain(extra).collect()
}

fn work<'t>(spots: &'t Spots<'t>, task: &'t Task) -> Work<'t> {
    let mut walker = Walker::new(spots, task, Lane::Main);
    walker.skip();
    let exec = execs(task).last();
    Work {
        is_thread: is_thread(task),
        first_event: walker.event().map(|event| event.spot.key),
        program: exec.map(|(name, _)| name),
        arguments: exec.map_or(&[], |(_, context)| &context.arguments),
    }
}

pub fn is_thread(task: &Task) -> bool {
    task.birth == Birth::Thread || task.process != task.id
}

/// The programs that a task ran, in order.
pub fn execs(task: &Task) -> impl Iterator<Item = (&str, &Context)> {
    task.facts.iter().filter_map(|fact| match &fact.note {
        Note::Exec { name, context } => Some((name.as_str(), &**context)),
        _ => None,
    })
}

fn label(parent: Option<&str>, task: &Task, ordinal: usize) -> String {
    let program = execs(task).last().map(|(name, _)| escaped(base_name(name)));
    let own = match (parent, program) {
        _ if is_thread(task) => format!("thread {ordinal}"),
        (None, program) if ordinal == 1 => program.unwrap_or_else(|| escaped(&task.name)),
        (_, Some(program)) => format!("process {ordinal} ({program})"),
        (_, None) => format!("process {ordinal}"),
    };
    match parent {
        Some(parent) if parent.len() > MAX_LABEL => format!("... > {own}"),
        Some(parent) => format!("{parent} > {own}"),
        None => own,
    }
}
