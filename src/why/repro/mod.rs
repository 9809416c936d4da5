//! The `repro` command: a short one that goes wrong as the bad run did.
//!
//! We compose it, so we never run it: a mistake in it could do anything. It is right by
//! construction instead. It starts the program in a context in which a re-run has gone bad, and it
//! states every way in which that context differs from our own. Where the user's command does more
//! than start the program, or a difference cannot be written for a shell, nothing is composed.

mod shell;

pub use shell::BashCommand;

use super::differences::Difference;
use super::error::Error;
use super::prove::hybrid::{ContextSource, Sides};
use super::prove::judge::RunJudge;
use super::prove::search::Proved;
use super::prove::suspect::Suspect;
use super::prove::trials::Trials;
use super::run::rerun::{Coverage, KILLED, ObservedRun, Rerun, RunStatus};
use super::run::runner::Rerunner;
use super::run::survey::{StartedProgram, TraceSurvey};
use crate::attach::context::capture;
use crate::base::{Bytes, Side};
use crate::trace::context::{
    Context, ContextDifference, ContextItem, Descriptor, FileKind, compare_contexts,
};
use crate::trace::note::Ending;
use shell::{RESERVED_SIGNALS, quoted};

/// A shell sets these by itself.
const SHELL_VARIABLES: [&str; 4] = ["_", "SHLVL", "PWD", "OLDPWD"];

/// The context of a shell of ours, if all that the command of `survey` did was to start one target.
/// `survey` covers the whole command, with the shell as its first program.
pub fn shell_that_only_starts(
    survey: &TraceSurvey,
    is_target: impl Fn(&StartedProgram) -> bool,
) -> Option<&Context> {
    let shell = survey.programs.first()?;
    let is_inside = survey.membership(|it| !std::ptr::eq(it, shell) && is_target(it));
    let mut targets = 0;
    for (index, program) in survey.programs.iter().enumerate().skip(1) {
        if !is_inside[index] && !program.is_wrapper {
            return None;
        }
        if is_inside[index] && !program.parent.is_some_and(|parent| is_inside[parent]) {
            targets += 1;
        }
    }
    // A redirection to a device looks like the making of a file.
    let prepares_file = survey.inputs.iter().any(|it| {
        !is_inside[it.program] && it.input.creates_file() && !it.input.name.starts_with(b"/dev/")
    });
    if targets != 1 || prepares_file {
        return None;
    }
    Some(&shell.context)
}

/// Whether the command ended as its target did, so that the target alone shows the failure. `run`
/// traced only the target.
pub fn ends_as_its_target(run: &ObservedRun) -> bool {
    let ending = run.survey.programs.first().and_then(|target| target.ending);
    match (run.status, ending) {
        (RunStatus::TimedOut, _) => true,
        (RunStatus::Exited(status), Some(Ending::Exited(own))) => status == own,
        (RunStatus::Exited(status), Some(Ending::Killed(signal))) => status == KILLED + signal,
        _ => false,
    }
}

/// The context that a command gets which is typed where we run.
pub fn our_shell() -> Context {
    let mut shell = capture(std::process::id() as i32);
    shell.ignored_signals = 0;
    shell.blocked_signals = 0;
    // A descriptor that exec closes cannot have come from the shell: it is one that we opened.
    shell
        .descriptors
        .retain(|descriptor| descriptor.flags & libc::O_CLOEXEC == 0);
    // As a re-run has them.
    let streams = [
        (0, FileKind::Device, "/dev/null", libc::O_RDONLY),
        (1, FileKind::Pipe, "", libc::O_WRONLY),
        (2, FileKind::Pipe, "", libc::O_WRONLY),
    ];
    for (number, kind, path, flags) in streams {
        let path = path.into();
        shell.set_descriptor(
            number,
            Some(Descriptor {
                number,
                kind,
                path,
                flags,
                size: None,
            }),
        );
    }
    shell
}

/// The good side's program with the cause, as it would be typed in `shell`. With a `judge`, one
/// more experiment may make it shorter.
pub fn good_with_cause(
    runner: &mut Rerunner,
    sides: &Sides,
    proved: &Proved,
    shell: &Context,
    judge: Option<&RunJudge>,
) -> Result<Option<String>, Error> {
    // No command can state a file's contents or an answer of the kernel.
    let mut swapped = Vec::new();
    for suspect in &proved.cause {
        match (&*suspect.difference, suspect.difference.in_context()) {
            (Difference::Context(_), _) => swapped.push(suspect.clone()),
            (_, Some(named_by)) => swapped.extend(whole_in_context(sides, named_by)),
            (_, None) => return Ok(None),
        }
    }
    let needs_swaps = !sides.bases.good.restored.is_empty() || sides.bases.good.stdin.is_some();
    if (proved.base == Side::Bad && !proved.both_ways) || needs_swaps {
        return Ok(None);
    }
    let cause = swapped.clone();
    let shorter = with_what_the_shell_has(sides, &cause, shell);
    if let Some(judge) = judge
        && shorter.len() > swapped.len()
    {
        let side_of = |run: &Rerun| judge.side_of(&run.observed);
        match Trials::new(runner, sides, Coverage::Outside, &side_of).turns(Side::Good, &shorter) {
            Ok(true) => swapped = shorter,
            Ok(false) => {}
            Err(error) if error.is_out_of_budget() => {}
            Err(error) => return Err(error),
        }
    }
    let show_secrets = runner.options.diff.show_secrets;
    let wanted = sides.hybrid(Side::Good, &swapped, &runner.store)?;
    // What ran only under a guard must not be offered for running without one.
    if wanted.is_guarded() {
        return Ok(None);
    }
    Ok(compose(
        &wanted.context,
        shell,
        &cause,
        sides.source,
        show_secrets,
    ))
}

fn whole_in_context(sides: &Sides, wanted: &ContextDifference) -> Option<Suspect> {
    let mut suspects = sides.suspects.iter();
    suspects
        .find(|suspect| suspect.difference.in_context() == Some(wanted))
        .cloned()
}

/// `cause`, and each innocent difference in which the bad side is like the shell. A command need
/// not state those.
fn with_what_the_shell_has(sides: &Sides, cause: &[Suspect], shell: &Context) -> Vec<Suspect> {
    let unlike_bad = differing_items(shell, &sides.contexts.bad);
    let mut innocent = sides.givable(Side::Good);
    innocent.retain(|suspect| {
        let Some(item) = suspect.difference.in_context().map(ContextDifference::item) else {
            return false;
        };
        let is_like_shell = !unlike_bad.contains(&item) && !is_left_to_the_shell(&item);
        is_like_shell && !cause.iter().any(|part| part.is_part_of(suspect))
    });
    [cause, &innocent].concat()
}

fn differing_items(shell: &Context, other: &Context) -> Vec<ContextItem> {
    compare_contexts(shell, other)
        .iter()
        .map(ContextDifference::item)
        .collect()
}

/// Whether a command gets this right, or has no say in it, without stating it.
fn is_left_to_the_shell(item: &ContextItem) -> bool {
    match item {
        ContextItem::Variable(name) => SHELL_VARIABLES.iter().any(|it| it.as_bytes() == &name[..]),
        ContextItem::Signal(signal) => RESERVED_SIGNALS.contains(signal),
        ContextItem::Argument(_) | ContextItem::Program => true,
        _ => false,
    }
}

/// The command that starts a program in the context `wanted` when it is typed in `shell`, if there
/// is one. The `cause` is stated even where the shell has it already.
pub fn compose(
    wanted: &Context,
    shell: &Context,
    cause: &[Suspect],
    source: ContextSource,
    show_secrets: bool,
) -> Option<String> {
    let mut stated: Vec<ContextItem> = cause.iter().map(|it| it.difference.item()).collect();
    for item in differing_items(shell, wanted) {
        if stated.contains(&item) || is_left_to_the_shell(&item) {
            continue;
        }
        match (&item, source) {
            // Re-runs of a trace had our own attributes, whatever it recorded.
            (ContextItem::Attribute(_), ContextSource::Traces) => continue,
            // They go with the user, which is stated.
            (ContextItem::Attribute(name), _)
                if name == "capabilities" && wanted.ids != shell.ids =>
            {
                continue;
            }
            (ContextItem::Descriptor(number), _) => match wanted.descriptor(*number) {
                Some(file) if file.kind == FileKind::Terminal && *number <= 2 => continue,
                // We cannot tell what the user's command wrote into it.
                Some(file) if source == ContextSource::Commands && is_input_stream(file) => {
                    return None;
                }
                _ => {}
            },
            _ => {}
        }
        stated.push(item);
    }
    if source == ContextSource::Commands && wanted.is_more_confined_than(shell) {
        return None;
    }
    stated.sort_by_cached_key(|item| (item.kind(), item.name()));
    let command = BashCommand::compose(wanted, shell, &stated, show_secrets);
    tracing::debug!(
        is_composed = command.is_some(),
        items = stated.len(),
        "the repro command"
    );
    Some(command?.to_string())
}

fn is_input_stream(file: &Descriptor) -> bool {
    match file.kind {
        FileKind::Pipe => file.is_read_only(),
        FileKind::Socket => true,
        _ => false,
    }
}

/// One of the user's own commands, on one line and safe for a terminal.
pub fn users_command(command: &Bytes) -> String {
    let shown = command.to_string();
    if shown.as_bytes() == &command[..] {
        shown
    } else {
        // Escapes would mean something else to the shell.
        format!("bash -c {}", quoted(command))
    }
}
