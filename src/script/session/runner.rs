//! Runs handlers, and carries out what they leave behind: output, warnings, commands and errors.

use super::Output;
use crate::script::diagnostic::{Diagnostic, Sources};
use crate::script::event::Event;
use crate::script::program::{Handler, When};
use crate::script::run::Runtime;
use crate::script::value::Value;

use std::os::unix::ffi::OsStrExt;
use std::process::{Command, Stdio};

/// Output is handed on in pieces of about this size, and whenever the engine has nothing more for us.
const FLUSH_BYTES: usize = 60 << 10;

pub struct Runner<'p> {
    pub runtime: Runtime<'p>,
    pub output: Output,
    pub sources: &'p Sources,
    pub show_warnings: bool,
    pub errors: usize,
    /// Only the first error is reported, and none ends the script.
    pub suppresses_errors: bool,
}

impl Runner<'_> {
    pub fn has_failed(&self) -> bool {
        !self.suppresses_errors && self.errors > self.runtime.world.limits.errors
    }

    pub fn is_over(&self) -> bool {
        self.runtime.world.exiting
    }

    #[inline]
    pub fn fire(&mut self, handler: &Handler, event: &Event) {
        let is_unhurried = matches!(handler.when, When::Begin(_) | When::End(_) | When::Error(_));
        let actions = self.runtime.world.limits.actions * if is_unhurried { 10 } else { 1 };
        let result = self
            .runtime
            .run(&handler.body, handler.body.roots[0], event, actions);
        let world = &self.runtime.world;
        if result.is_err()
            || world.out.len() >= FLUSH_BYTES
            || !world.warnings.is_empty()
            || !world.commands.is_empty()
        {
            self.flush();
        }
        if let Err(error) = result {
            match self.errors {
                0 if self.suppresses_errors => self.warn(error.into_warning()),
                _ if self.suppresses_errors => {}
                _ => self.sources.report(&error),
            }
            self.errors += 1;
            self.runtime.world.exiting |= self.has_failed();
        }
    }

    /// An error is kept like a value, and raised only if the `.return` handler uses it.
    pub fn save(&mut self, handler: &Handler, event: &Event) -> Vec<Result<Value, Diagnostic>> {
        let actions = self.runtime.world.limits.actions;
        handler
            .entry
            .roots
            .iter()
            .map(|&root| self.runtime.run(&handler.entry, root, event, actions))
            .collect()
    }

    pub fn flush(&mut self) {
        let mut written = 0;
        for (position, command) in std::mem::take(&mut self.runtime.world.commands) {
            self.output
                .write(&self.runtime.world.out[written..position]);
            written = position;
            self.output.settle();
            let mut shell = Command::new("/bin/sh");
            if let Err(error) = shell
                .arg("-c")
                .arg(std::ffi::OsStr::from_bytes(&command))
                .stdin(Stdio::null())
                .status()
            {
                self.warn(Diagnostic::warning(
                    None,
                    format!("system() cannot start /bin/sh: {error}"),
                ));
            }
        }
        let world = &mut self.runtime.world;
        self.output.write(&world.out[written..]);
        world.mid_line = world
            .out
            .last()
            .map_or(world.mid_line, |&last| last != b'\n');
        world.out.clear();
        for warning in std::mem::take(&mut world.warnings) {
            self.warn(warning);
        }
    }

    pub fn warn(&self, warning: Diagnostic) {
        if self.show_warnings {
            self.sources.report(&warning);
        }
    }
}
