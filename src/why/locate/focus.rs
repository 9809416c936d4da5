//! Chooses the code to trace with values, from two traces of all code without them.
//!
//! First come the functions that were running when the program asked about the cause, then those on the stacks of the
//! leading findings, then the other functions of their files, each as long as the hits fit a budget. A hot function
//! such as an interpreter's loop is thus passed over unless the runs part in it. A small program is taken whole,
//! since runs that take one path can still differ in their values.

use crate::base::base_name;
use crate::diff::{Cause, Report};
use crate::trace::context::{Difference, Input};
use crate::trace::{Item, Stream, Trace, note::Note};
use crate::why::{Pair, Side};
use indexmap::{IndexMap, IndexSet};
use rustc_hash::FxHashSet;

/// Hits in a run.
const BUDGET: u64 = 50_000;
/// Comparing two runs with more hits than this takes seconds.
const LONG_RUN: u64 = 3_000_000;
/// Planning the capture of a function's variables takes longer than most runs do.
const MAX_FUNCTIONS: usize = 80;
const LEADING: usize = 4;
const CALLERS: usize = 14;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Function<'t> {
    module: &'t str,
    file: &'t str,
    name: &'t str,
}

impl Function<'_> {
    fn is_runtime(&self) -> bool {
        let name = base_name(self.module);
        ["libc.so", "libc-", "ld-linux", "ld-musl", "libstdc++"]
            .iter()
            .any(|start| name.starts_with(start))
    }

    /// The C library's start-up code, wrappers, string functions and allocator decide nothing. With them left out,
    /// an input stands at the statement that called them.
    fn is_plumbing(&self) -> bool {
        let parts = [
            "csu/",
            "libc_start",
            "sysdeps/unix/",
            "sysdeps/x86",
            "malloc/",
            "string/",
            "getenv.c",
        ];
        self.is_runtime() && parts.iter().any(|part| self.file.contains(part))
    }

    /// Code from a header is inlined all over, so tracing it means reading all debug info.
    fn is_in_header(&self) -> bool {
        [".h", ".hh", ".hpp", ".tcc"]
            .iter()
            .any(|ending| self.file.ends_with(ending))
    }
}

/// What one trace says without the other.
struct Profile<'t> {
    hits_by_site: Vec<u64>,
    /// The inputs that could reveal the cause, each with the functions that were running, innermost first.
    askers: Vec<(Input, Vec<&'t str>)>,
}

/// Flags for `record`; none if no statement ran. `compare` is spared where the traces are long and the inputs
/// already show where the cause comes in.
pub fn choose(
    traces: &Pair<&Trace>,
    cause: Option<&Cause>,
    compare: impl FnOnce() -> Report,
) -> Vec<String> {
    let profiles = Pair::of(|side| Profile::of(traces[side], cause));
    let costs = costs(traces, &profiles);
    let mut stacks: Vec<Vec<&str>> = askers(&profiles).collect();
    let is_long = costs.values().sum::<u64>() > LONG_RUN;
    let report = if is_long && cause.is_some() && !stacks.is_empty() {
        Report::default()
    } else {
        compare()
    };
    let leading = report
        .findings
        .iter()
        .filter(|finding| finding.location.is_some())
        .take(LEADING);
    stacks.extend(leading.map(|finding| {
        finding
            .stack
            .iter()
            .map(String::as_str)
            .take(CALLERS)
            .collect()
    }));

    let candidates = || {
        costs
            .keys()
            .copied()
            .filter(|function| !function.is_plumbing())
    };
    let named = |name: &str| {
        candidates()
            .filter(|function| function.name == name)
            .collect::<Vec<_>>()
    };
    let stacks: Vec<Vec<Function>> = stacks
        .iter()
        .map(|stack| stack.iter().flat_map(|name| named(name)).collect())
        .collect();
    let first = stacks.iter().flatten().next().copied();
    let innermost = stacks.iter().flat_map(|stack| {
        stack
            .iter()
            .filter(|function| !function.is_in_header())
            .take(2)
    });
    let neighbours = innermost.flat_map(|running| {
        candidates()
            .filter(|function| (function.module, function.file) == (running.module, running.file))
    });
    let mut own: Vec<_> = candidates()
        .filter(|function| !function.is_runtime())
        .collect();
    let is_small = own.len() <= MAX_FUNCTIONS;
    own.retain(|_| is_small || first.is_none());
    own.sort_by_key(|function| costs[function]);
    let mut wanted: IndexSet<Function> = stacks
        .iter()
        .flatten()
        .copied()
        .chain(neighbours)
        .chain(own)
        .collect();
    let mut left = BUDGET;
    let mut fits = |function: &Function| {
        left.checked_sub(costs[function])
            .map(|rest| left = rest)
            .is_some()
    };
    // The function in which the runs part is traced at any price.
    wanted.retain(|function| {
        Some(*function) == first || ((is_small || !function.is_in_header()) && fits(function))
    });
    wanted.truncate(if first.is_none() {
        10 * MAX_FUNCTIONS
    } else {
        MAX_FUNCTIONS
    });
    flags(&wanted)
}

fn flags(functions: &IndexSet<Function>) -> Vec<String> {
    let runtimes = functions
        .iter()
        .filter(|function| function.is_runtime())
        .map(|function| ["--lib", function.module]);
    let places = functions.iter().flat_map(|function| {
        [
            ["--file", base_name(function.file)],
            ["--function", function.name],
        ]
    });
    runtimes
        .chain(places)
        .collect::<IndexSet<_>>()
        .into_iter()
        .flatten()
        .map(String::from)
        .collect()
}

/// The stacks at the first inputs about the cause that got an answer which the other run never got.
fn askers<'p>(profiles: &'p Pair<Profile>) -> impl Iterator<Item = Vec<&'p str>> {
    [Side::Bad, Side::Good].into_iter().flat_map(|side| {
        let others: FxHashSet<String> = profiles[side.other()]
            .askers
            .iter()
            .map(|(input, _)| input.to_string())
            .collect();
        let own = profiles[side]
            .askers
            .iter()
            .filter(move |(input, _)| !others.contains(&input.to_string()));
        own.map(|(_, stack)| stack.clone())
            .collect::<IndexSet<_>>()
            .into_iter()
            .take(LEADING)
    })
}

/// For each function that ran, its hits in the run that had more. Optimised code has stray lines of other files in a
/// function, so its file is the one with most of its sites.
fn costs<'t>(traces: &Pair<&'t Trace>, profiles: &Pair<Profile>) -> IndexMap<Function<'t>, u64> {
    let mut seen = IndexMap::<(&str, &str), (Pair<u64>, IndexMap<&str, usize>)>::new();
    for side in Side::turns(1) {
        for (site, count) in traces[side]
            .sites()
            .iter()
            .zip(&profiles[side].hits_by_site)
        {
            for probe in &site.probes {
                let (hits, files) = seen.entry((&site.module, &probe.function)).or_default();
                hits[side] += count;
                *files.entry(&probe.file).or_default() += 1;
            }
        }
    }
    let costs = seen
        .into_iter()
        .filter_map(|((module, name), (hits, files))| {
            let (file, _) = files.into_iter().max_by_key(|&(_, sites)| sites)?;
            Some((Function { module, file, name }, hits.good.max(hits.bad)))
        });
    costs.collect()
}

impl<'t> Profile<'t> {
    fn of(trace: &'t Trace, cause: Option<&Cause>) -> Profile<'t> {
        const MAX_ASKERS: usize = 10_000;
        let with = cause
            .iter()
            .flat_map(|cause| &cause.with)
            .map(|other| (other.kind(), other.name()));
        let parts = cause
            .map(|cause| (cause.item.kind(), cause.item.name()))
            .into_iter()
            .chain(with);
        let parts: Vec<_> = parts
            .map(|(kind, name)| Difference {
                kind,
                name: name.clone(),
                good: None,
                bad: None,
            })
            .collect();
        let is_telling = |input: &Input| {
            !input.is_volatile() && (parts.is_empty() || parts.iter().any(|part| input.reads(part)))
        };
        let mut profile = Profile {
            hits_by_site: vec![0; trace.sites().len()],
            askers: Vec::new(),
        };
        for task in trace.tasks() {
            let mut stream = trace.stream(task);
            while let Some(item) = stream.next() {
                match item {
                    Item::Hit(hit) => profile.hits_by_site[hit.id.0 as usize] += 1,
                    Item::Note(Note::Input(input))
                        if profile.askers.len() < MAX_ASKERS && is_telling(input) =>
                    {
                        let input = input.clone();
                        profile
                            .askers
                            .push((input, running_functions(trace, &stream)));
                    }
                    Item::Note(_) => {}
                }
            }
        }
        profile
    }
}

fn running_functions<'t>(trace: &'t Trace, stream: &Stream) -> Vec<&'t str> {
    let probes = stream
        .frames()
        .stack()
        .iter()
        .rev()
        .filter_map(|frame| trace.site(frame.site).probes.last());
    let names = probes.flat_map(|probe| {
        [&probe.function]
            .into_iter()
            .chain(probe.inlined_into.iter().map(|(name, _)| name))
    });
    names.take(CALLERS).map(|name| &**name).collect()
}
