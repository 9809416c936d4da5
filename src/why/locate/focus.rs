//! Chooses the code to trace with values, from two traces of all code without them.
//!
//! First come the functions that were running when the program asked about the cause, then those on
//! the stacks of the leading findings, and then the other functions of their files, each as long as
//! the hits fit a budget. A hot function such as an interpreter's loop is thus passed over unless
//! the runs part in it. A small program is taken whole, since runs that take one path can still
//! differ in their values.

use super::profile::{CallStack, HitProfile, LEADING, STACK_DEPTH, TracedFunction};
use crate::base::{Pair, base_name};
use crate::diff::{Cause, Report};
use crate::dwarf::is_runtime_name;
use crate::record::Selection;
use crate::trace::Trace;
use indexmap::{IndexMap, IndexSet};

/// How many hits with values one run may have. Up to six such runs are recorded and compared.
const HIT_BUDGET: u64 = 50_000;
/// Comparing two runs with more hits than this takes seconds.
const LONG_RUN: u64 = 3_000_000;
/// Planning the capture of a function's variables takes longer than most runs do.
const MAX_FUNCTIONS: usize = 80;
/// With nothing to say where the runs part, it is worth planning more.
const MAX_FUNCTIONS_UNGUIDED: usize = 10 * MAX_FUNCTIONS;
/// How many of a stack's innermost functions bring the rest of their files along: the one that
/// asked, and the one that acts on the answer.
const FUNCTIONS_WITH_NEIGHBOURS: usize = 2;
/// The sources of the C library's start-up code, wrappers, string functions and allocator. They
/// decide nothing, and with them left out an input stands at the statement that called them.
const UNDECIDING_SOURCES: [&str; 7] = [
    "csu/",
    "libc_start",
    "sysdeps/unix/",
    crate::arch::LIBC_SOURCES,
    "malloc/",
    "string/",
    "getenv.c",
];
const HEADER_SUFFIXES: [&str; 4] = [".h", ".hh", ".hpp", ".tcc"];

/// The places to trace with values. It names none if no statement ran.
///
/// `compare` compares the two traces. It is not called if they are long and their inputs already
/// show where the cause comes in.
pub fn choose(
    traces: Pair<&Trace>,
    cause: Option<&Cause>,
    compare: impl FnOnce() -> Report,
) -> Selection {
    let profile = HitProfile::of(traces, cause);
    let is_long = profile.hits.values().sum::<u64>() > LONG_RUN;
    let report = if is_long && cause.is_some() && !profile.asking_stacks.is_empty() {
        tracing::debug!("the traces are long, so their inputs alone choose the code");
        Report::default()
    } else {
        compare()
    };
    let mut stacks = profile.asking_stacks;
    let placed = report
        .findings
        .iter()
        .filter(|finding| finding.location.is_some());
    for finding in placed.take(LEADING) {
        stacks.push(
            finding
                .stack
                .iter()
                .map(String::as_str)
                .take(STACK_DEPTH)
                .collect(),
        );
    }
    selection_of(&choose_functions(&profile.hits, &stacks))
}

/// `stacks` are those at which the runs seem to part, the likeliest first.
fn choose_functions<'t>(
    hits: &IndexMap<TracedFunction<'t>, u64>,
    stacks: &[CallStack],
) -> Vec<TracedFunction<'t>> {
    let mut candidates: Vec<TracedFunction> = hits.keys().copied().collect();
    candidates.retain(|function| !decides_nothing(function));

    let mut wanted = IndexSet::<TracedFunction>::new();
    let mut neighbours = Vec::<TracedFunction>::new();
    for stack in stacks {
        let mut running = Vec::<TracedFunction>::new();
        for name in stack {
            running.extend(candidates.iter().filter(|function| function.name == *name));
        }
        let outside_headers = running.iter().filter(|function| !is_in_header(function));
        for inner in outside_headers.take(FUNCTIONS_WITH_NEIGHBOURS) {
            let shares_file =
                |it: &&TracedFunction| it.module == inner.module && it.file == inner.file;
            neighbours.extend(candidates.iter().filter(shares_file));
        }
        wanted.extend(running);
    }
    let parting = wanted.first().copied();
    wanted.extend(neighbours);

    let mut own = candidates;
    own.retain(|function| !is_in_runtime(function));
    let is_small = own.len() <= MAX_FUNCTIONS;
    if is_small || parting.is_none() {
        own.sort_by_key(|function| hits[function]);
        wanted.extend(own);
    }

    let mut chosen = Vec::new();
    let mut hits_left = HIT_BUDGET;
    for function in wanted {
        if Some(function) == parting {
            // The function in which the runs part is traced at any price.
            chosen.push(function);
        } else if (is_small || !is_in_header(&function)) && hits[&function] <= hits_left {
            hits_left -= hits[&function];
            chosen.push(function);
        }
    }
    chosen.truncate(match parting {
        Some(_) => MAX_FUNCTIONS,
        None => MAX_FUNCTIONS_UNGUIDED,
    });
    chosen
}

fn is_in_runtime(function: &TracedFunction) -> bool {
    is_runtime_name(base_name(function.module))
}

fn decides_nothing(function: &TracedFunction) -> bool {
    is_in_runtime(function)
        && UNDECIDING_SOURCES
            .iter()
            .any(|part| function.file.contains(part))
}

/// Code from a header is inlined all over, so tracing it means reading all debug info.
fn is_in_header(function: &TracedFunction) -> bool {
    HEADER_SUFFIXES
        .iter()
        .any(|suffix| function.file.ends_with(suffix))
}

fn selection_of(functions: &[TracedFunction]) -> Selection {
    let mut runtimes = IndexSet::new();
    let mut files = IndexSet::new();
    let mut names = IndexSet::new();
    for function in functions {
        if is_in_runtime(function) {
            runtimes.insert(function.module);
        }
        files.insert(base_name(function.file));
        names.insert(function.name);
    }
    let list = |patterns: IndexSet<&str>| patterns.into_iter().map(String::from).collect();
    Selection {
        libraries: list(runtimes),
        files: list(files),
        functions: list(names),
        ..Selection::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIBC: &str = "/lib/libc.so.6";

    /// Each function is given as its module, its file, its name and its hits.
    fn chosen(functions: &[(&str, &str, &str, u64)], stack: &[&str]) -> Selection {
        let mut hits = IndexMap::new();
        for &(module, file, name, count) in functions {
            hits.insert(TracedFunction { module, file, name }, count);
        }
        selection_of(&choose_functions(&hits, &[stack.to_vec()]))
    }

    #[test]
    fn a_hot_function_is_traced_only_if_the_runs_part_in_it() {
        let program = [
            ("app", "a.c", "main", 9),
            ("app", "b.c", "eval", 2 * HIT_BUDGET),
        ];
        assert_eq!(chosen(&program, &["main"]).functions, ["main"]);
        assert_eq!(
            chosen(&program, &["eval", "main"]).functions,
            ["eval", "main"]
        );
    }

    #[test]
    fn of_the_c_library_only_the_code_that_decides_is_traced() {
        let program = [
            ("app", "a.c", "main", 9),
            (LIBC, "stdlib/getenv.c", "getenv", 9),
            (LIBC, "posix/getopt.c", "initialize", 9),
            (LIBC, "posix/getopt.c", "exchange", 9),
            (LIBC, "libio/ioputs.c", "puts", 9),
        ];
        let selection = chosen(&program, &["getenv", "initialize", "main"]);
        assert_eq!(selection.functions, ["initialize", "main", "exchange"]);
        assert_eq!(selection.files, ["getopt.c", "a.c"]);
        assert_eq!(selection.libraries, [LIBC]);
    }

    #[test]
    fn of_a_large_program_only_the_files_near_the_parting_are_traced() {
        let names: Vec<String> = (0..2 * MAX_FUNCTIONS)
            .map(|index| format!("f{index}"))
            .collect();
        let mut program = vec![("app", "a.c", "check", 9), ("app", "a.c", "helper", 9)];
        program.extend(names.iter().map(|name| ("app", "rest.c", name.as_str(), 1)));
        assert_eq!(chosen(&program, &["check"]).functions, ["check", "helper"]);
        assert_eq!(chosen(&program, &[]).functions.len(), program.len());
    }
}
