//! Finds the differences in what the kernel answered: failures, facts of the machine, the clocks, and
//! piped input.

use super::difference::{Difference, OneSidedFailure, RunsOfSides, last_runs};
use super::reason::reason_for;
use crate::arch::syscalls;
use crate::attach::context::{FailureSubject, FailureSwap};
use crate::base::{Bytes, Pair, Side};
use crate::trace::context::{AnswerField, ClockKind, Context, Input, InputCall};
use crate::why::run::files::{absolute_path, is_made_by_kernel};
use crate::why::run::survey::{SurveyedInput, TraceSurvey};
use indexmap::IndexMap;
use rustc_hash::FxHashSet;
use std::path::Path;

/// Clocks that are closer than this, in nanoseconds, are taken to be the same clock.
const LEAST_CLOCK_DIFFERENCE: i64 = 2_000_000_000;
/// A run that fails in more ways than this is walking a tree that it may not read. The last are
/// enough to stand for the rest, and the one that ends a run is among them.
const MAX_FAILURES: usize = 500;

pub fn compare_stdin(runs: &RunsOfSides) -> Option<Difference> {
    let read = |survey: &'_ TraceSurvey| survey.streams[0].bytes.clone();
    let all: Pair<Vec<Vec<u8>>> = Pair::of(|side| runs[side].iter().map(|it| read(it)).collect());
    let differs = |good: &Vec<u8>| all.bad.iter().all(|bad| good != bad);
    let is_whole = runs.iter().flatten().all(|run| !run.streams[0].is_cut);
    if !is_whole || !all.good.iter().all(differs) {
        return None;
    }
    let values = Pair::of(|side| Bytes(read(last_runs(runs)[side])));
    Some(Difference::Stdin(values))
}

/// Whether a failure can be the doing of something outside the tree, other than the state of a file
/// or the kind of a descriptor. Those are swapped as what they are.
fn comes_from_outside(input: &Input, errno: i32) -> bool {
    match errno {
        // A container or a changed root may lack `/proc`, few of whose files have stand-ins.
        libc::ENOENT => input.call == InputCall::Connect || is_made_by_kernel(input.subject()),
        libc::EEXIST | libc::ENOTEMPTY | libc::ENOTDIR | libc::EISDIR => false,
        libc::EBADF | libc::ENOTTY | libc::ESPIPE | libc::EPIPE | libc::EFAULT => false,
        libc::ECHILD | libc::ESRCH | libc::EINTR | libc::EINPROGRESS | libc::ERANGE => false,
        libc::EAGAIN => !matches!(input.call, InputCall::Read | InputCall::Write),
        libc::EINVAL => input.call != InputCall::Readlink,
        _ => true,
    }
}

/// The failures of one run, each with the first input that shows it. They are given as they would be
/// injected into a run like `other`. `earlier` is left 0, since it may vary from run to run.
fn failures<'s>(
    survey: &'s TraceSurvey,
    other: &TraceSurvey,
) -> IndexMap<FailureSwap, &'s SurveyedInput> {
    let mut found = IndexMap::new();
    let mut failed = Vec::new();
    let mut seen = FxHashSet::default();
    for surveyed in &survey.inputs {
        let input = &surveyed.input;
        if let Some(errno) = input.errno.filter(|&it| comes_from_outside(input, it))
            && seen.insert((
                surveyed.program,
                input.syscall_name(),
                input.subject(),
                errno,
            ))
        {
            failed.push((surveyed, errno));
        }
    }
    for &(surveyed, errno) in &failed[failed.len().saturating_sub(MAX_FAILURES)..] {
        let input = &surveyed.input;
        let program = &survey.programs[surveyed.program];
        let subject = match absolute_path(input, &program.context) {
            Some(path) => counterpart(path, input, survey, other),
            None if input.subject().is_empty() => FailureSubject::Any,
            None => FailureSubject::Exactly(input.subject().clone()),
        };
        let swap = FailureSwap {
            program: program.file_name(),
            syscall: syscall_of(input),
            subject,
            earlier: 0,
            errno,
            is_fatal: input.is_fatal,
        };
        found.entry(swap).or_insert(surveyed);
    }
    found
}

/// The first release stored only the family of a call.
fn syscall_of(input: &Input) -> String {
    let number = match input.call {
        _ if input.syscall.is_some() => return input.syscall_name().to_owned(),
        InputCall::Open | InputCall::Create => libc::SYS_openat,
        InputCall::Exec => libc::SYS_execve,
        _ => return input.syscall_name().to_owned(),
    };
    syscalls::name(number)
}

/// What stands for `path` in the other run: the same path, or one of the same name, or for a file
/// that the run was making, any that is made in the same place.
fn counterpart(
    path: Bytes,
    input: &Input,
    own: &TraceSurvey,
    other: &TraceSurvey,
) -> FailureSubject {
    let has = |survey: &TraceSurvey, path: &Bytes| {
        survey.files.records.contains_key(path) || survey.files.changed.contains(path)
    };
    if has(other, &path) {
        return FailureSubject::Exactly(path);
    }
    let mut theirs = other.files.records.keys().chain(&other.files.changed);
    let name = path.as_path().file_name();
    if let Some(namesake) = theirs.find(|it| it.as_path().file_name() == name && !has(own, it)) {
        return FailureSubject::Exactly(namesake.clone());
    }
    let is_being_made = own.files.changed.contains(&path)
        || matches!(input.call, InputCall::Create | InputCall::Mkdir);
    let has_changes = |folder: &&Path| {
        let mut changed = other.files.changed.iter();
        changed.any(|it| it.as_path().starts_with(folder))
    };
    match path.as_path().ancestors().skip(1).find(has_changes) {
        Some(folder) if is_being_made => FailureSubject::Beneath(folder.to_owned().into()),
        _ => FailureSubject::Exactly(path),
    }
}

pub fn compare_failures(runs: &RunsOfSides, contexts: &Pair<Context>) -> Vec<Difference> {
    let by_run: Pair<Vec<_>> = Pair::of(|side| {
        let other = last_runs(runs)[side.other()];
        runs[side].iter().map(|run| failures(run, other)).collect()
    });
    let mut found = Vec::new();
    for side in [Side::Bad, Side::Good] {
        let surveys = last_runs(runs);
        let latest = &by_run[side][by_run[side].len() - 1];
        // The failure that ends a run is mostly among its last.
        for (swap, surveyed) in latest.iter().rev() {
            let program = &surveys[side].programs[surveyed.program];
            let input = &surveyed.input;
            let subject = absolute_path(input, &program.context);
            let subject = subject.unwrap_or_else(|| input.subject().clone());
            // The other side names the same failure by this side's path.
            let mirrored = FailureSwap {
                subject: FailureSubject::Exactly(subject.clone()),
                ..swap.clone()
            };
            let mut others = by_run[side.other()].iter();
            if !by_run[side].iter().all(|run| run.contains_key(swap))
                || others.any(|run| run.contains_key(swap) || run.contains_key(&mirrored))
            {
                continue;
            }
            let mut failure = OneSidedFailure {
                side,
                swap: swap.clone(),
                subject,
                process: surveys[side].name_of(surveyed.program),
                reason: None,
            };
            failure.swap.earlier = input.earlier.unwrap_or(0);
            // Two builds of one program may have different names.
            if program.context.program == contexts[side].program {
                let name = contexts[side.other()].program.as_path().file_name();
                failure.swap.program = name.unwrap_or_default().to_owned().into();
            }
            let compared = Pair::seen_from(side, &program.context, &contexts[side.other()]);
            failure.reason = reason_for(&failure, compared, surveys);
            found.push(Difference::Failure(Box::new(failure)));
        }
    }
    found
}

pub fn compare_answers(runs: &RunsOfSides) -> Vec<Difference> {
    let by_run: Pair<Vec<_>> = Pair::of(|side| runs[side].iter().map(|it| answers(it)).collect());
    let latest = Pair::of(|side| &by_run[side][by_run[side].len() - 1]);
    let mut found = Vec::new();
    for (question, &(value, program)) in latest.bad {
        let Some((good_value, _)) = latest.good.get(question) else {
            continue;
        };
        let values: Pair<Vec<&Bytes>> = Pair::of(|side| {
            let answered = by_run[side].iter().filter_map(|run| run.get(question));
            answered.map(|&(value, _)| value).collect()
        });
        let &(name, path) = question;
        if let Some(field) = AnswerField::named(name)
            && values.good.iter().all(|good| !values.bad.contains(good))
        {
            found.push(Difference::Answer {
                field,
                path: path.cloned(),
                values: Pair::new(*good_value, value).map(Bytes::clone),
                process: last_runs(runs).bad.name_of(program),
            });
        }
    }
    found
}

/// The name of a field, and the path that was asked about.
type Question<'s> = (&'s str, Option<&'s Bytes>);

/// The first answer to each question, and the index of the program that got it.
fn answers(survey: &TraceSurvey) -> IndexMap<Question<'_>, (&Bytes, usize)> {
    let mut found = IndexMap::new();
    for SurveyedInput { program, input } in &survey.inputs {
        let path = Some(input.subject()).filter(|path| !path.is_empty());
        for (name, value) in &input.answers {
            found.entry((&name[..], path)).or_insert((value, *program));
        }
    }
    found
}

/// The sides take turns, so one and the same clock gives them readings that overlap.
pub fn compare_clocks(runs: &RunsOfSides) -> Vec<Difference> {
    let mut found = Vec::new();
    for clock in ClockKind::ALL {
        let readings: Pair<Vec<i64>> = Pair::of(|side| {
            let first_programs = runs[side].iter().filter_map(|run| run.programs.first());
            first_programs
                .filter_map(|program| program.context.clock(clock))
                .collect()
        });
        let is_ahead = |side: Side| {
            let earliest = readings[side].iter().min();
            let bounds = earliest.zip(readings[side.other()].iter().max());
            bounds.is_some_and(|(own, other)| own.saturating_sub(*other) > LEAST_CLOCK_DIFFERENCE)
        };
        if Side::BOTH.into_iter().any(is_ahead) {
            let starts = Pair::of(|side| readings[side][readings[side].len() - 1]);
            found.push(Difference::Clock { clock, starts });
        }
    }
    found
}
