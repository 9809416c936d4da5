//! What the user should hear about a module, though it stops nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

/// A warning about many functions names this many, so that it fits on a line or two.
const SUBJECTS_SHOWN: usize = 3;

/// The warnings of one module. Each is given out once.
pub struct Warnings {
    module: PathBuf,
    messages: Mutex<Messages>,
}

/// Each message, with the functions that it is about, if any.
pub type WarningList = BTreeMap<String, BTreeSet<String>>;

#[derive(Default)]
struct Messages {
    fresh: WarningList,
    taken: BTreeSet<String>,
}

impl Warnings {
    pub fn new(module: &Path) -> Warnings {
        Warnings {
            module: module.into(),
            messages: Mutex::default(),
        }
    }

    pub fn add(&self, message: impl Display) {
        self.add_about(message, None);
    }

    /// Warnings with the same message are shown as one, with the first few of their subjects.
    pub fn add_about(&self, message: impl Display, subjects: impl IntoIterator<Item = String>) {
        let mut messages = self.messages.lock().unwrap_or_else(PoisonError::into_inner);
        messages
            .fresh
            .entry(message.to_string())
            .or_default()
            .extend(subjects);
    }

    pub fn add_all(&self, list: WarningList) {
        for (message, subjects) in list {
            self.add_about(message, subjects);
        }
    }

    /// Does some work, and returns the warnings that it gives in place of adding them.
    pub fn intercept<T>(&self, work: impl FnOnce() -> T) -> (T, WarningList) {
        let swap = |list| {
            let mut messages = self.messages.lock().unwrap_or_else(PoisonError::into_inner);
            std::mem::replace(&mut messages.fresh, list)
        };
        let earlier = swap(WarningList::new());
        let result = work();
        (result, swap(earlier))
    }

    /// The warnings since the last call, each led by the module's path.
    pub fn take(&self) -> Vec<String> {
        let mut messages = self.messages.lock().unwrap_or_else(PoisonError::into_inner);
        let mut warnings = Vec::new();
        for (message, subjects) in std::mem::take(&mut messages.fresh) {
            let warning = format!("{}: {message}{}", self.module.display(), examples(subjects));
            if messages.taken.insert(warning.clone()) {
                warnings.push(warning);
            }
        }
        warnings
    }
}

fn examples(subjects: BTreeSet<String>) -> String {
    if subjects.is_empty() {
        return String::new();
    }
    let hidden = subjects.len().saturating_sub(SUBJECTS_SHOWN);
    let shown = Vec::from_iter(subjects.into_iter().take(SUBJECTS_SHOWN)).join(", ");
    if hidden == 0 {
        format!(": {shown}")
    } else {
        format!(": {shown} and {hidden} more")
    }
}
