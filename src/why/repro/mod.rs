//! The `repro` command: a short one that goes wrong as the bad run did.
//!
//! We compose it, so we never run it: a mistake in it could do anything. It is right by
//! construction instead. It starts the program in a context in which a re-run has gone bad, and it
//! states every way in which that context differs from our own. Where the user's command does more
//! than start the program, or a difference cannot be written for a shell, nothing is composed.

mod shell;

pub use shell::BashCommand;

use super::error::Error;
use super::prove::hybrid::{ContextSource, Sides};
use super::prove::judge::RunJudge;
use super::prove::search::{Experiment, Proved};
use super::run::rerun::{Coverage, KILLED, ObservedRun, RunStatus};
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
    if proved.base == Side::Bad && !proved.both_ways {
        return Ok(None);
    }
    let mut swapped = proved.differences.clone();
    let shorter = with_what_the_shell_has(sides, &swapped, shell);
    if let Some(judge) = judge
        && shorter.len() > swapped.len()
    {
        let mut experiment = Experiment {
            runner: &mut *runner,
            sides,
            coverage: Coverage::Outside,
            judge: &|run| judge.side_of(&run.observed),
        };
        match experiment.turns(Side::Good, &shorter) {
            Ok(true) => swapped = shorter,
            Ok(false) => {}
            Err(error) if error.is_out_of_budget() => {}
            Err(error) => return Err(error),
        }
    }
    let show_secrets = runner.options.diff.show_secrets;
    let wanted = sides.hybrid(Side::Good, &swapped);
    Ok(wanted.and_then(|it| compose(&it, shell, &proved.differences, sides.source, show_secrets)))
}

/// `cause`, and each innocent difference in which the bad side is like the shell. A command need
/// not state those.
fn with_what_the_shell_has(
    sides: &Sides,
    cause: &[ContextDifference],
    shell: &Context,
) -> Vec<ContextDifference> {
    let unlike_bad = differing_items(shell, &sides.contexts.bad);
    let mut all = sides.swappable();
    all.retain(|difference| {
        let item = difference.item();
        let is_like_shell = !unlike_bad.contains(&item) && !is_left_to_the_shell(&item);
        cause.contains(difference) || is_like_shell
    });
    all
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
    cause: &[ContextDifference],
    source: ContextSource,
    show_secrets: bool,
) -> Option<String> {
    let mut stated: Vec<ContextItem> = cause.iter().map(ContextDifference::item).collect();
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
