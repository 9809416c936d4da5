//! Follows a symptom through the tasks of two runs, from a parent into the child that it heard from.

use super::builds::{EditChain, find_edit};
use super::code::JointCode;
use super::library::{LibraryStep, deciding_step};
use super::lift::{ChainLink, LinkEffect, PathLifter};
use super::origins::{Relevance, relevance};
use super::path::PathOrigin;
use super::search::DependenceSearch;
use super::symptom::{Symptom, symptoms};
use super::task::TaskRun;
use super::writers::IndexedTask;
use crate::base::{Pair, Side};
use crate::diff::report::model::Finding;
use crate::trace::context::ContextItem;
use crate::trace::note::Ending;
use crate::trace::steps::{StepLog, TaskStart, TaskSteps};
use rustc_hash::FxHashMap;

/// A build starts many processes, of which few fail. Each that is searched is indexed first.
const MAX_SEARCHED_TASKS: usize = 16;

#[derive(Default)]
pub struct DependenceChain {
    /// From the origin to the symptom.
    pub links: Vec<ChainLink>,
    /// It reaches back to the cause.
    pub is_whole: bool,
    pub ends_in_crash: bool,
    /// Edits that are less likely to be the origin.
    pub other_edits: Vec<Finding>,
    /// Where a library acts on the origin. It is reported once its line has been looked up.
    pub library_step: Option<LibraryStep>,
    pub library_line: Option<Finding>,
}

impl DependenceChain {
    /// Mere copies of the text that was read are not the origin.
    pub fn drop_copies_of_input(&mut self) {
        if let Some((first, rest)) = self.links.split_first()
            && first.effect == LinkEffect::Reads
        {
            let copies = rest.iter().take_while(|it| it.effect == LinkEffect::Copies);
            self.links.drain(1..=copies.count());
        }
    }
}

/// What one pair of tasks adds to a chain.
struct TaskChain {
    links: Vec<ChainLink>,
    is_whole: bool,
    ends_in_crash: bool,
    other_edits: Vec<Finding>,
    library_step: Option<LibraryStep>,
    /// The bad run's child, if the path starts where it is waited for.
    child: Option<i32>,
}

/// `cause` is all that the runs were given differently, or empty if that is not known.
pub fn find_chain(logs: Pair<StepLog>, cause: &[ContextItem]) -> DependenceChain {
    let (code, tasks) = JointCode::of(logs);
    let mut candidates = pair_tasks(&tasks);
    let mut chain = DependenceChain::default();
    let mut searched = 0;
    while !candidates.is_empty() && !chain.is_whole && searched < MAX_SEARCHED_TASKS {
        let pair = candidates.remove(0);
        let Some(part) = search_tasks(&code, pair, cause, &mut searched) else {
            continue;
        };
        if chain.links.is_empty() {
            chain.ends_in_crash = part.ends_in_crash;
        }
        chain.links.splice(0..0, part.links);
        chain.is_whole = part.is_whole;
        chain.other_edits = part.other_edits;
        chain.library_step = part.library_step;
        if let Some(child) = part.child {
            candidates.sort_by_key(|pair| pair.bad.pid != child);
        }
    }
    chain
}

fn search_tasks(
    code: &JointCode,
    steps: Pair<&TaskSteps>,
    cause: &[ContextItem],
    searched: &mut usize,
) -> Option<TaskChain> {
    let (good, bad) = rayon::join(
        || TaskRun::new(code, steps.good),
        || TaskRun::new(code, steps.bad),
    );
    let (good, bad) = (good?, bad?);
    let symptoms = symptoms(Pair::new(&good, &bad));
    if symptoms.is_empty() {
        return None;
    }
    *searched += 1;
    tracing::debug!(steps.bad.name, steps = bad.len(), symptom = ?symptoms[0], "following a symptom");
    let (good, bad) = rayon::join(|| IndexedTask::new(good), || IndexedTask::new(bad));
    let is_code = |item: &ContextItem| match item {
        ContextItem::Program | ContextItem::Library(_) => true,
        ContextItem::File(path) => code
            .modules
            .iter()
            .any(|it| it.module.path.as_bytes() == &path[..]),
        _ => false,
    };
    let runs_other_program = good.id(0) != bad.id(0) && !steps.bad.lacks_start;
    let edit = || {
        let EditChain { links, others } = find_edit(Pair::new(&good, &bad), &symptoms[0])?;
        Some(TaskChain {
            links,
            is_whole: true,
            ends_in_crash: matches!(symptoms[0], Symptom::Crash { .. }),
            other_edits: others,
            library_step: None,
            child: None,
        })
    };
    let is_about_code = cause.is_empty() || cause.iter().any(is_code) || runs_other_program;
    if is_about_code && let Some(chain) = edit() {
        return Some(chain);
    }
    let path = DependenceSearch::run(Pair::new(&good, &bad), &symptoms, cause)?;
    // The cause has chosen the code, as an argument does that names a plug-in.
    if !is_about_code
        && path.origin == PathOrigin::OtherBuild
        && let Some(chain) = edit()
    {
        return Some(chain);
    }
    let tasks = Pair::new(&*good, &*bad);
    let mut part = TaskChain {
        links: PathLifter { tasks }.lift(&path),
        is_whole: path.origin != PathOrigin::Unseen,
        ends_in_crash: matches!(path.symptom, Symptom::Crash { .. }),
        other_edits: Vec::new(),
        library_step: deciding_step(tasks, &path),
        child: None,
    };
    if let PathOrigin::SystemCall { calls, offsets } = path.origin {
        part.is_whole = relevance(tasks, calls, offsets, cause) == Relevance::Cause;
        let call = calls.bad.map(|index| bad.system_call(index));
        let wait = call.filter(|call| call.number == libc::SYS_wait4);
        part.child = wait.and_then(|call| Some(call.result? as i32));
    }
    tracing::debug!(origin = ?path.origin, part.is_whole, links = part.links.len(), "found a path");
    Some(part)
}

/// Tasks pair by their program and their order. Those in which a failure is likeliest to show come
/// first: one that crashed, and then the last program of the first process.
fn pair_tasks(tasks: &Pair<Vec<TaskSteps>>) -> Vec<Pair<&TaskSteps>> {
    let mut keyed = Pair::of(|side: Side| {
        let mut counts: FxHashMap<(&str, TaskStart), usize> = FxHashMap::default();
        let mut keyed = Vec::new();
        for (index, task) in tasks[side].iter().enumerate() {
            // Two builds of the target may have two names.
            let is_first_program = index == 0 || task.name == tasks[side][0].name;
            let name = if is_first_program { "" } else { &task.name };
            let count = counts.entry((name, task.start)).or_default();
            keyed.push(((name, task.start, *count), task));
            *count += 1;
        }
        keyed
    });
    let good: FxHashMap<_, _> = keyed.good.drain(..).collect();
    let mut pairs = Vec::new();
    for (key, bad) in keyed.bad {
        pairs.extend(good.get(&key).map(|&good| Pair::new(good, bad)));
    }
    let root = tasks.bad.first().map(|task| task.pid);
    pairs.sort_by_key(|pair| {
        let bad = pair.bad;
        let has_crashed = bad
            .signal
            .is_some_and(|it| bad.ending == Some(Ending::Killed(it)));
        (Some(bad.pid) != root, !has_crashed, bad.ending.is_none())
    });
    pairs
}
