//! Runs handlers, and carries out what they leave behind: output, warnings, commands and errors.

use super::output::ScriptOutput;
use super::returns::SavedValues;
use crate::script::diagnostic::{Diagnostic, SourceMap};
use crate::script::event::ProbeEvent;
use crate::script::limits::BEGIN_END_ACTION_FACTOR;
use crate::script::program::{FiresAt, ProbeHandler};
use crate::script::run::Runtime;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::process::{Command, Stdio};

/// Output is handed on in pieces of about this size, which is a little under what a pipe holds, and
/// whenever the engine has nothing more for us.
const FLUSH_BYTES: usize = 60 << 10;

pub struct HandlerRunner<'p> {
    pub runtime: Runtime<'p>,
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
            actions *= BEGIN_END_ACTION_FACTOR;
        }
        let result = self
            .runtime
            .run(&handler.body, handler.body.roots[0], event, actions);
        let state = &self.runtime.state;
        let has_side_effects = !state.warnings.is_empty() || !state.commands.is_empty();
        if result.is_err() || has_side_effects || state.out.len() >= FLUSH_BYTES {
            self.flush();
        }
        if let Err(error) = result {
            self.report_error(error);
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
