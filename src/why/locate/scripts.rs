//! Looks for the line in a run's scripts, before any interpreter's own code is traced.
//!
//! A script's lines are few and cheap, so all of the program's are traced with values. The native
//! programs that it starts are traced beside them, as far as they have debug info of their own. Only if
//! that shows nothing are the libraries of the scripts traced too.
//!
//! A script's line is not always the whole answer. A variable that the interpreter reads as it starts
//! acts in the interpreter's own code, and of a program that is given on the command line there is no
//! line to show. If the interpreter has debug info, its own line then comes first.

use super::examine::{Examination, Examined};
use super::focus;
use crate::base::Pair;
use crate::diff::{Cause, Finding, Report};
use crate::language;
use crate::record::{ScriptReach, Selection, Vars, WhoseLines};
use crate::trace::note::Note;
use crate::trace::{StreamItem, Trace};
use crate::why::error::Error;
use crate::why::options::WhyOptions;
use crate::why::run::rerun::Coverage;
use crate::why::run::survey::TraceSurvey;
use std::path::PathBuf;

/// How many of the script's findings follow the interpreter's first.
const FINDINGS_AFTER_NATIVE: usize = 2;

pub struct ExaminedScripts {
    pub examined: Examined,
    /// The interpreter's own code should be examined too.
    pub needs_native: bool,
}

/// The interpreters whose scripts the runs would have traced.
pub fn interpreters(options: &WhyOptions, surveys: Pair<&TraceSurvey>) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    if options.selection.names_places() || options.selection.lines == WhoseLines::Native {
        return paths;
    }
    for program in surveys.iter().flat_map(|survey| &survey.programs) {
        let path = program.context.program.as_path();
        let arguments = &program.context.arguments;
        if let Some(interpreter) = language::interpreter_named(path)
            && !language::is_shell_command(interpreter.language(), arguments)
            && !paths.iter().any(|known| known == path)
        {
            paths.push(path.to_owned());
        }
    }
    paths
}

/// `None` if no line of a script shows a difference.
pub fn examine(
    examination: &mut Examination,
    interpreters: &[PathBuf],
) -> Result<Option<ExaminedScripts>, Error> {
    let native = native_code(examination)?;
    for reach in [ScriptReach::Program, ScriptReach::Libraries] {
        let selection = Selection {
            scripts: Some(reach),
            ..native.clone()
        };
        let examined = examination.compare(&covering(selection))?;
        let Some(first) = examined.report.findings.iter().find(|it| is_in_script(it)) else {
            let is_placed = |finding: &Finding| finding.location.is_some();
            if examined.report.findings.iter().any(is_placed) {
                break;
            }
            tracing::debug!(?reach, "no line of a script differs");
            continue;
        };
        let options = examination.runner.options;
        let has_debug_info = |path: &PathBuf| {
            let interpreter = examination.runner.modules.open(path);
            interpreter.is_some_and(|it| it.has_debug_file())
        };
        let has_no_text = first
            .location
            .as_ref()
            .is_some_and(|it| it.source.is_none());
        let cause = examination.cause.as_ref();
        let is_early = cause.is_some_and(|it| is_read_only_at_start(it, examined.first_traces()));
        let needs_native = (has_no_text || is_early)
            && options.selection.lines == WhoseLines::Auto
            && interpreters.iter().any(has_debug_info);
        return Ok(Some(ExaminedScripts {
            examined,
            needs_native,
        }));
    }
    Ok(None)
}

fn is_in_script(finding: &Finding) -> bool {
    let location = finding.location.as_ref();
    location.is_some_and(|it| it.language.is_some())
}

fn covering(selection: Selection) -> Coverage {
    Coverage::Statements {
        selection,
        allow_empty: true,
    }
}

/// What to trace of the native programs that run beside the scripts.
fn native_code(examination: &mut Examination) -> Result<Selection, Error> {
    let all = Selection {
        scripts: Some(ScriptReach::Program),
        vars: Vars::None,
        ..Selection::default()
    };
    let wide = examination.trace_once(&covering(all))?;
    let traces = Pair::of(|side| &wide[side][0]);
    let has_native_lines = traces.any(|trace| {
        let mut probes = trace.sites().iter().flat_map(|site| &site.probes);
        probes.any(|probe| probe.language.is_none())
    });
    let mut chosen = Selection::default();
    if has_native_lines {
        let cause = examination.cause.clone();
        chosen = focus::choose(traces, cause.as_ref(), || examination.report(&wide));
    }
    let users = &examination.runner.options.selection;
    Ok(Selection {
        without_usual: !chosen.names_places(),
        vars: users.vars,
        exact_time: users.exact_time,
        ..chosen
    })
}

/// Whether the cause is a variable that an interpreter reads before its script's first line, and that
/// no traced line reads.
fn is_read_only_at_start(cause: &Cause, traces: Pair<&Trace>) -> bool {
    let mut is_read_at_start = false;
    for trace in traces.iter() {
        for task in trace.tasks() {
            let mut stream = trace.stream(task);
            let mut is_interpreter_starting = false;
            while let Some(item) = stream.next() {
                match item {
                    StreamItem::Hit(_) => is_interpreter_starting = false,
                    StreamItem::Note(Note::Exec { context, .. }) => {
                        let program = context.program.as_path();
                        is_interpreter_starting = language::interpreter_named(program).is_some();
                    }
                    StreamItem::Note(Note::Input(input))
                        if input.is_getenv() && input.reveals(&cause.item) =>
                    {
                        if !stream.frames().stack().is_empty() {
                            return false;
                        }
                        is_read_at_start |= is_interpreter_starting;
                    }
                    StreamItem::Note(_) => {}
                }
            }
        }
    }
    is_read_at_start
}

/// Puts the first findings in a script after the `native` first ones of the interpreter's own code.
pub fn add_after_native(report: &mut Report, native: usize, scripts: Report) {
    let added = scripts.findings.into_iter().filter(is_in_script);
    let mut added: Vec<Finding> = added.take(FINDINGS_AFTER_NATIVE).collect();
    for finding in &mut added {
        // These refer to the other comparison.
        finding.roles.clear();
        finding.follows = None;
        finding.position = None;
        (finding.event, finding.bad_event, finding.events) = Default::default();
    }
    report.insert_findings(report.findings.len().min(native), added);
}
