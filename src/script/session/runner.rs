//! Runs handlers, and carries out what they leave behind: output, warnings, commands and errors.

use super::output::ScriptOutput;
use super::returns::SavedValues;
use crate::script::builtins::d;
use crate::script::diagnostic::{Diagnostic, SourceMap};
use crate::script::event::{BoundProbe, ProbeEvent};
use crate::script::program::{FiresAt, ProbeHandler};
use crate::script::run::Runtime;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::process::{Command, Stdio};
use std::rc::Rc;

/// Output is handed on in pieces of about this size, which is a little under what a pipe holds, and
/// whenever the engine has nothing more for us.
const FLUSH_BYTES: usize = 60 << 10;

/// So many faults of one clause are reported in full. One that fails at every event would otherwise
/// bury the output.
const FAULTS_IN_FULL: u64 = 3;

/// In D an error ends only its clause, and then fires `ERROR`.
pub struct Faults<'p> {
    handlers: Rc<[(&'p ProbeHandler, BoundProbe)]>,
    /// How many each clause has had, by its number.
    counts: BTreeMap<usize, u64>,
}

impl<'p> Faults<'p> {
    pub fn new(handlers: Vec<(&'p ProbeHandler, BoundProbe)>) -> Faults<'p> {
        Faults {
            handlers: handlers.into(),
            counts: BTreeMap::new(),
        }
    }
}

pub struct HandlerRunner<'p> {
    pub runtime: Runtime<'p>,
    /// `None` unless the script is a D program.
    pub faults: Option<Faults<'p>>,
    pub output: ScriptOutput,
    pub sources: &'p SourceMap,
    pub show_warnings: bool,
    /// How many runs of handlers have ended in an error.
    pub errors: usize,
    /// Only the first error is reported, and none ends the script.
    pub suppresses_errors: bool,
}

impl HandlerRunner<'_> {
    /// Whether there have been more errors than the script may have.
    pub fn has_failed(&self) -> bool {
        !self.suppresses_errors && self.errors > self.runtime.state.limits.errors
    }

    /// Whether the script has called `exit()`, has failed, or has run out of time.
    pub fn is_over(&self) -> bool {
        self.runtime.state.exiting
    }

    /// Runs a handler's body for one event.
    #[inline]
    pub fn fire(&mut self, handler: &ProbeHandler, event: &ProbeEvent) {
        let mut actions = self.runtime.state.limits.actions;
        if matches!(
            handler.when,
            FiresAt::Begin(_) | FiresAt::End(_) | FiresAt::Error(_)
        ) {
            actions = self.runtime.state.limits.actions_in_begin_and_end();
        }
        let result = self
            .runtime
            .run(&handler.body, handler.body.roots[0], event, actions);
        let state = &self.runtime.state;
        let has_side_effects = !state.warnings.is_empty() || !state.commands.is_empty();
        if result.is_err() || has_side_effects || state.out.len() >= FLUSH_BYTES {
            self.flush();
        }
        match result {
            Err(error) if self.faults.is_some() => self.report_fault(error, handler, event),
            Err(error) => self.report_error(error),
            Ok(_) => {}
        }
    }

    #[cold]
    fn report_fault(&mut self, error: Diagnostic, failed: &ProbeHandler, event: &ProbeEvent) {
        let Some(faults) = &mut self.faults else {
            return;
        };
        let state = &mut self.runtime.state;
        if state.aborted {
            return;
        }
        let clause = state.d.program.clauses[state.d.clause].number;
        let id = d::probe_id(&mut state.d, event);
        let count = faults.counts.entry(clause).or_default();
        *count += 1;
        if *count <= FAULTS_IN_FULL {
            self.sources.report(&error.related(
                failed.span,
                format!("in the probe {}", d::full_name(&state.d, event)),
            ));
        }
        if matches!(failed.when, FiresAt::Fault) {
            return;
        }
        // DTrace's `arg3` is a position in its own bytecode.
        let (fault, value) = state.d.fault;
        let arguments = [0, id.into(), clause as u64, 0, fault as u64, value];
        let was_over = self.is_over();
        let Some(handlers) = self.faults.as_ref().map(|faults| faults.handlers.clone()) else {
            return;
        };
        for (handler, probe) in handlers.iter() {
            if was_over || !self.is_over() {
                self.fire(
                    handler,
                    &ProbeEvent {
                        probe,
                        arguments: &arguments,
                        syscall: None,
                        ..*event
                    },
                );
            }
        }
    }

    /// Prints what DTrace prints after `END`, and says what has gone unreported.
    pub fn finish_d(&mut self) {
        let state = &mut self.runtime.state;
        state.d.write_remaining_aggregations(&mut state.out);
        let mut warn = |message| state.warnings.push(Diagnostic::warning(None, message));
        for (clause, count) in self.faults.iter().flat_map(|faults| &faults.counts) {
            if *count > FAULTS_IN_FULL {
                warn(format!(
                    "clause {} has failed {count} times in all",
                    clause + 1
                ));
            }
        }
        if state.d.failed_speculations > 0 {
            warn(format!(
                "{} speculations have failed, since none was free; raise -x nspec=N",
                state.d.failed_speculations
            ));
        }
    }

    #[cold]
    fn report_error(&mut self, error: Diagnostic) {
        if !self.suppresses_errors {
            self.sources.report(&error);
        } else if self.errors == 0 {
            self.warn(error.into_warning());
        }
        self.errors += 1;
        if self.has_failed() {
            self.runtime.state.exiting = true;
        }
    }

    /// Runs the entry routine of a `.return` handler. An error is kept like a value, and raised
    /// only if the handler uses it.
    pub fn save(&mut self, handler: &ProbeHandler, event: &ProbeEvent) -> SavedValues {
        let actions = self.runtime.state.limits.actions;
        let mut saved = Vec::with_capacity(handler.entry.roots.len());
        for &root in &handler.entry.roots {
            saved.push(self.runtime.run(&handler.entry, root, event, actions));
        }
        saved
    }

    /// Writes what handlers have printed, runs their commands where they stood in that output, and
    /// then writes their warnings.
    pub fn flush(&mut self) {
        let mut written = 0;
        for command in std::mem::take(&mut self.runtime.state.commands) {
            self.output
                .write(&self.runtime.state.out[written..command.output_len]);
            written = command.output_len;
            self.output.wait_until_written();
            self.run_command(&command.line);
        }
        let state = &mut self.runtime.state;
        self.output.write(&state.out[written..]);
        state.clear_output();
        for warning in std::mem::take(&mut state.warnings) {
            self.warn(warning);
        }
    }

    fn run_command(&self, line: &[u8]) {
        let mut shell = Command::new("/bin/sh");
        shell
            .arg("-c")
            .arg(OsStr::from_bytes(line))
            .stdin(Stdio::null());
        if let Err(error) = shell.status() {
            let message = format!("system() cannot start /bin/sh: {error}");
            self.warn(Diagnostic::warning(None, message));
        }
    }

    /// Writes a warning, unless `-w` was given.
    pub fn warn(&self, warning: Diagnostic) {
        if self.show_warnings {
            self.sources.report(&warning);
        }
    }
}
