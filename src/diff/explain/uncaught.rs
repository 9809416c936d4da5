//! The errors that ended a run's scripts, as a report shows them.

use crate::base::escaped;
use crate::diff::report::secrets::{HIDDEN, Secrets};
use crate::trace::Trace;
use crate::trace::note::{Note, UncaughtError};

/// One error mostly brings the others about, in the scripts that started its own.
const MAX_ERRORS: usize = 4;

/// The first ones, in the order in which they happened. `secrets` is `None` if those may be shown.
pub fn uncaught_errors(trace: &Trace, secrets: Option<&Secrets>) -> Vec<UncaughtError> {
    let mut found = Vec::new();
    for fact in trace.tasks().iter().flat_map(|task| &task.facts) {
        if let Note::Uncaught(error) = &fact.note {
            found.push((fact.nanos, error));
        }
    }
    found.sort_by_key(|&(nanos, _)| nanos);
    let mut errors = Vec::new();
    for (_, error) in found.into_iter().take(MAX_ERRORS) {
        let is_secret = secrets.is_some_and(|secrets| secrets.are_in(&error.error));
        errors.push(UncaughtError {
            language: error.language,
            function: escaped(&error.function),
            file: escaped(&error.file),
            line: error.line,
            error: escaped(if is_secret { HIDDEN } else { &error.error }),
        });
    }
    errors
}
