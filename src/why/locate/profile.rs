//! What two traces without values say before they are compared: how often each function was hit,
//! and which functions were running when the program asked about the cause.

use crate::base::{Pair, Side};
use crate::diff::Cause;
use crate::trace::context::Input;
use crate::trace::note::Note;
use crate::trace::{Stream, StreamItem, Trace};
use indexmap::{IndexMap, IndexSet};
use rustc_hash::FxHashSet;

/// How many findings, and how many requests of each side, suggest functions to trace. The line is
/// mostly at one of the first few.
pub const LEADING: usize = 4;
/// How many functions of a stack are taken. It must reach from a request deep in a library out to
/// the program's own code.
pub const STACK_DEPTH: usize = 14;
/// Bounds the memory for a run that asks without end.
const MAX_REQUESTS: usize = 10_000;

/// The names of the functions that were running, innermost first.
pub type CallStack<'t> = Vec<&'t str>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TracedFunction<'t> {
    pub module: &'t str,
    pub file: &'t str,
    pub name: &'t str,
}

pub struct HitProfile<'t> {
    /// For each function that ran, its hits in the run that had more.
    pub hits: IndexMap<TracedFunction<'t>, u64>,
    /// The stacks at the first requests about the cause that got an answer which the other run never
    /// got. Those of the bad run come first.
    pub asking_stacks: Vec<CallStack<'t>>,
}

impl<'t> HitProfile<'t> {
    /// With no `cause`, any request counts.
    pub fn of(traces: Pair<&'t Trace>, cause: Option<&Cause>) -> HitProfile<'t> {
        let runs = traces.map(|trace| RunProfile::of(trace, cause));
        let mut asking_stacks = Vec::new();
        for side in [Side::Bad, Side::Good] {
            let others = runs[side.other()].requests.iter();
            let answered_there: FxHashSet<_> = others.map(|it| &it.shown).collect();
            let mut stacks = IndexSet::new();
            for request in &runs[side].requests {
                if !answered_there.contains(&request.shown) {
                    stacks.insert(request.stack.clone());
                }
            }
            asking_stacks.extend(stacks.into_iter().take(LEADING));
        }
        HitProfile {
            hits: hits_by_function(traces, &runs),
            asking_stacks,
        }
    }
}

/// An input that could reveal the cause.
struct TellingRequest<'t> {
    /// With its answer.
    shown: String,
    stack: CallStack<'t>,
}

struct RunProfile<'t> {
    hits_by_site: Vec<u64>,
    requests: Vec<TellingRequest<'t>>,
}

impl<'t> RunProfile<'t> {
    fn of(trace: &'t Trace, cause: Option<&Cause>) -> RunProfile<'t> {
        let mut profile = RunProfile {
            hits_by_site: vec![0; trace.sites().len()],
            requests: Vec::new(),
        };
        for task in trace.tasks() {
            let mut stream = trace.stream(task);
            while let Some(item) = stream.next() {
                match item {
                    StreamItem::Hit(hit) => profile.hits_by_site[hit.id.0 as usize] += 1,
                    StreamItem::Note(Note::Input(input))
                        if profile.requests.len() < MAX_REQUESTS && is_telling(input, cause) =>
                    {
                        let shown = input.to_string();
                        let stack = running_functions(trace, &stream);
                        profile.requests.push(TellingRequest { shown, stack });
                    }
                    StreamItem::Note(_) => {}
                }
            }
        }
        profile
    }
}

fn is_telling(input: &Input, cause: Option<&Cause>) -> bool {
    if input.is_volatile() {
        return false;
    }
    let Some(cause) = cause else {
        return true;
    };
    input.reveals(&cause.item) || cause.with.iter().any(|item| input.reveals(item))
}

fn running_functions<'t>(trace: &'t Trace, stream: &Stream) -> CallStack<'t> {
    let mut names = CallStack::new();
    for frame in stream.frames().stack().iter().rev() {
        if names.len() >= STACK_DEPTH {
            break;
        }
        if let Some(probe) = trace.site(frame.site).probes.last() {
            names.push(&probe.function);
            names.extend(probe.inlined_into.iter().map(|(name, _)| &**name));
        }
    }
    names.truncate(STACK_DEPTH);
    names
}

fn hits_by_function<'t>(
    traces: Pair<&'t Trace>,
    runs: &Pair<RunProfile>,
) -> IndexMap<TracedFunction<'t>, u64> {
    #[derive(Default)]
    struct Counts<'t> {
        hits: Pair<u64>,
        sites_by_file: IndexMap<&'t str, usize>,
    }

    let mut by_module_and_name = IndexMap::<(&str, &str), Counts>::new();
    for side in Side::BOTH {
        for (site, hits) in traces[side].sites().iter().zip(&runs[side].hits_by_site) {
            for probe in site.probes.iter().filter(|it| it.language.is_none()) {
                let counts = by_module_and_name
                    .entry((&site.module, &probe.function))
                    .or_default();
                counts.hits[side] += hits;
                *counts.sites_by_file.entry(&probe.file).or_default() += 1;
            }
        }
    }
    let mut hits = IndexMap::new();
    for ((module, name), counts) in by_module_and_name {
        // Optimised code has stray lines of other files in a function, so its file is the one with
        // most of its sites.
        if let Some((file, _)) = counts
            .sites_by_file
            .into_iter()
            .max_by_key(|&(_, sites)| sites)
        {
            let most = counts.hits.good.max(counts.hits.bad);
            hits.insert(TracedFunction { module, file, name }, most);
        }
    }
    hits
}
