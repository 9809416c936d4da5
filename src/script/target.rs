//! Which processes a script needs traced.
//!
//! `-c` and `-x` settle that. Without them the probe points do: a pid is attached to, the name of a
//! program is waited for, and a library alone means every process that has it.

use super::builtins;
use super::diagnostic::{Diagnostic, Result};
use super::filter::threads_of_handler;
use super::find::{MatchedPoint, NO_TARGET};
use super::program::{CheckedScript, FiresAt, Operation, ProbeHandler};
use crate::matcher::ProcessSpec;
use crate::probe::{Root, Target, ThreadTest};
use std::ffi::{OsStr, OsString};

/// A name of at least so many hexadecimal digits is a build id. The shortest kind has 8 bytes.
const MIN_BUILD_ID_DIGITS: usize = 16;

/// Adds what the probe points name to the target of the command line. Gives `None` if the script
/// needs no process.
pub fn processes_to_trace(
    program: &mut CheckedScript,
    mut target: Target,
    warnings: &mut Vec<Diagnostic>,
) -> Result<Option<Target>> {
    let root_was_given = target.root.is_some();
    for handler in &program.handlers {
        add_pid(handler, &mut target)?;
    }
    for handler in &program.handlers {
        let Some(matched) = handler.matched_point() else {
            continue;
        };
        let ProcessSpec::Name(name) = &matched.point.process else {
            continue;
        };
        if target.root.is_none() {
            let libraries = matched.libraries().map(|library| library.path().into());
            extend_without_repeats(&mut target.libraries, libraries);
            extend_without_repeats(&mut target.names, names_to_wait_for(name, matched));
        } else if !root_was_given && matched.libraries().next().is_none() {
            let message = "this covers only the processes named by pid, and their descendants";
            warnings.push(Diagnostic::warning(handler.span, message));
        }
    }
    if !target.names.is_empty() {
        // The points of libraries then apply to the named programs, and not to every process.
        target.libraries.clear();
        target.running = true;
    } else if !target.libraries.is_empty() {
        target.execnames = execnames_of_script(program).unwrap_or_default();
    } else if target.root.is_none() {
        program
            .handlers
            .iter_mut()
            .for_each(replace_samples_by_timer);
        refuse_handlers_that_need_a_target(program)?;
        return Ok(None);
    }
    Ok(Some(target))
}

/// If the handler's point is `process(PID)`, adds that process to the target.
fn add_pid(handler: &ProbeHandler, target: &mut Target) -> Result<()> {
    let Some(matched) = handler.matched_point() else {
        return Ok(());
    };
    let ProcessSpec::Pid(pid) = matched.point.process else {
        return Ok(());
    };
    match &mut target.root {
        None => target.root = Some(Root::Pids(vec![pid])),
        Some(Root::Pids(pids)) => extend_without_repeats(pids, [pid]),
        Some(Root::Command(_)) => {
            let message = "with -c, only the command and its descendants are traced";
            return Err(Diagnostic::semantic(handler.span, message)
                .help("leave out -c, or write a bare `process` for the command"));
        }
    }
    Ok(())
}

/// A `timer.profile` that asks nothing about the running thread is only a fast timer.
fn replace_samples_by_timer(handler: &mut ProbeHandler) {
    let FiresAt::Profile { period } = handler.when else {
        return;
    };
    let mut needs_thread = !handler.body.reads.is_empty();
    for function in &handler.body.functions {
        function.body.each(&mut |node| {
            if let Operation::Builtin { builtin, .. } = node.op {
                needs_thread |= !builtins::needs_no_thread(builtin);
            }
        });
    }
    if !needs_thread {
        handler.when = FiresAt::Timer { period, spread: 0 };
    }
}

fn refuse_handlers_that_need_a_target(program: &CheckedScript) -> Result<()> {
    for handler in &program.handlers {
        if handler.matched_point().is_some() {
            return Err(Diagnostic::semantic(handler.span, NO_TARGET));
        }
        if handler.stops_at_no_site() {
            let message = "this samples the target; give one with -c, or its pid";
            return Err(Diagnostic::semantic(handler.span, message));
        }
    }
    Ok(())
}

fn extend_without_repeats<T: PartialEq>(list: &mut Vec<T>, items: impl IntoIterator<Item = T>) {
    for item in items {
        if !list.contains(&item) {
            list.push(item);
        }
    }
}

/// The name as it was written. If that is a pattern or a build id, or names libraries, it is the
/// paths of the programs that it stands for.
fn names_to_wait_for(name: &OsStr, matched: &MatchedPoint) -> Vec<OsString> {
    let text = name.to_string_lossy();
    let is_pattern = text.contains(['*', '?', '[']);
    let is_build_id =
        text.len() >= MIN_BUILD_ID_DIGITS && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    if !is_pattern && !is_build_id && matched.libraries().next().is_none() {
        return vec![name.into()];
    }
    let programs = matched
        .programs
        .iter()
        .filter(|module| !module.is_library());
    programs.map(|program| program.path().into()).collect()
}

/// The names of the only processes in which the script does anything, if every handler of a process
/// says so. The kernel can then drop the hits of all others.
fn execnames_of_script(program: &CheckedScript) -> Option<Vec<String>> {
    let mut names = Vec::new();
    for handler in program
        .handlers
        .iter()
        .filter(|handler| handler.matched_point().is_some())
    {
        for test in threads_of_handler(handler)? {
            let ThreadTest::Name(name) = test else {
                return None;
            };
            names.push(String::from_utf8(name).ok()?);
        }
    }
    Some(names)
}
