//! How the contexts of two runs differ, and which of those differences a value or an input reveals.

use super::align::{TaskPair, execs};
use super::parts::{DifferingPart, number, text};
use super::report::model::ContextEntry;
use super::report::secrets::{HIDDEN, MIN_DISTINCTIVE_LEN, Secrets, is_secret_name};
use crate::base::{Bytes, Pair, Side, escaped, library_name};
use crate::trace::RecordedTask;
use crate::trace::context::{ContextDifference, ContextItem, ContextKind, Input, compare_contexts};
use crate::trace::note::Note;
use crate::vars::Data;
use rustc_hash::FxHashSet;
use std::collections::BTreeMap;

/// As many digits of a build id as tell two builds apart in a report.
const BUILD_ID_DIGITS: usize = 12;

pub struct ContextDifferences {
    /// One for each thing that differs, in any pair of processes.
    pub entries: Vec<ContextEntry>,
    pub secrets: Secrets,
}

impl ContextDifferences {
    pub fn new(pairs: &[TaskPair]) -> ContextDifferences {
        let mut found = Vec::new();
        for pair in pairs {
            let Some(tasks) = pair.tasks.transpose() else {
                continue;
            };
            for ((_, good), (_, bad)) in execs(tasks.good).zip(execs(tasks.bad)) {
                for difference in compare_contexts(good, bad) {
                    // A child's arguments are the program's own doing.
                    if difference.kind() != ContextKind::Arg || pair.parent.is_none() {
                        found.push(difference);
                    }
                }
            }
            found.extend(library_differences(tasks));
        }
        let mut seen = FxHashSet::default();
        found.retain(|difference| seen.insert(difference.item()));
        let unread = |difference| ContextEntry::new(difference, false);
        let tasks = pairs.iter().flat_map(|pair| pair.tasks).flatten();
        ContextDifferences {
            entries: found.iter().map(unread).collect(),
            secrets: Secrets::of(tasks.flat_map(execs).map(|(_, context)| context)),
        }
    }

    /// The index of the difference that made a question get two answers, or fail in one run only.
    /// It is marked as read. A file that both runs asked about becomes one if nothing else explains
    /// it.
    pub fn behind_input(&mut self, inputs: Pair<Option<&Input>>) -> Option<usize> {
        for (index, entry) in self.entries.iter_mut().enumerate() {
            if inputs
                .iter()
                .flatten()
                .any(|input| input.reveals(&entry.item))
            {
                entry.read = true;
                return Some(index);
            }
        }
        let inputs = inputs.transpose()?;
        if !inputs.good.is_about_file() || inputs.good.name != inputs.bad.name {
            return None;
        }
        let difference = ContextDifference::File {
            path: inputs.good.name.clone(),
            answers: inputs.map(|input| Some(input.outcome())),
        };
        self.entries.push(ContextEntry::new(&difference, true));
        Some(self.entries.len() - 1)
    }

    /// The index of the difference whose two sides are these two values.
    pub fn behind_value(&self, part: &DifferingPart) -> Option<usize> {
        use ContextKind::{Arg, Cwd, Env, Id, Rlimit, Umask};
        let data = part.data();
        let texts = data.map(|data| text(data).map(|text| Bytes::from(text).to_string()));
        self.entries.iter().position(|entry| {
            matches!(entry.item.kind(), Env | Arg | Cwd | Umask | Rlimit | Id)
                && Side::BOTH
                    .into_iter()
                    .all(|side| holds_given(entry, side, data[side], &texts))
        })
    }

    /// Replaces the values that are secrets, or that hold one.
    pub fn hide_secrets(&mut self) {
        for entry in &mut self.entries {
            for value in [&mut entry.good, &mut entry.bad].into_iter().flatten() {
                let has_secret_name = match &entry.item {
                    ContextItem::Variable(name) => is_secret_name(name.to_string().as_bytes()),
                    ContextItem::Argument(_) => value
                        .split_once('=')
                        .is_some_and(|(option, _)| is_secret_name(option.as_bytes())),
                    _ => false,
                };
                if has_secret_name || self.secrets.are_in(value) {
                    *value = HIDDEN.into();
                }
            }
        }
    }
}

/// Whether one side's value is what that side was given. `texts` has both values, if they are text.
fn holds_given(
    entry: &ContextEntry,
    side: Side,
    data: &Data,
    texts: &Pair<Option<String>>,
) -> bool {
    let given = Pair::new(entry.good.as_deref(), entry.bad.as_deref());
    let is_distinctive = |text: &str| text.len() >= MIN_DISTINCTIVE_LEN;
    match (given[side], &texts[side]) {
        (Some(given), Some(text)) => {
            given == text || (is_distinctive(given) && text.contains(given))
        }
        (Some(_), None) => number(data).is_some() && entry.numbers[side] == number(data),
        // This side was given nothing, so it is the other side that must be convincing.
        (None, _) if matches!(data, Data::Pointer { addr: 0, .. }) => texts[side.other()].is_some(),
        (None, _) => given[side.other()].is_some_and(is_distinctive),
    }
}

#[derive(Clone, Copy, PartialEq)]
struct LoadedFile<'t> {
    path: &'t str,
    build_id: Option<&'t str>,
}

impl LoadedFile<'_> {
    fn describe(self) -> String {
        match self.build_id {
            Some(id) => {
                let short = id.get(..BUILD_ID_DIGITS).unwrap_or(id);
                escaped(&format!("{} (build {short})", self.path))
            }
            None => escaped(self.path),
        }
    }
}

/// Files of one name that came from another path or another build. One that only one run loaded is
/// a consequence of something else.
fn library_differences(tasks: Pair<&RecordedTask>) -> Vec<ContextDifference> {
    let by_name = tasks.map(|task| {
        let mut by_name = BTreeMap::new();
        for fact in &task.facts {
            if let Note::Load { path, build_id, .. } = &fact.note {
                let build_id = build_id.as_deref();
                by_name.insert(library_name(path), LoadedFile { path, build_id });
            }
        }
        by_name
    });
    let mut differences = Vec::new();
    for (name, &good) in &by_name.good {
        if let Some(&bad) = by_name.bad.get(name)
            && good != bad
        {
            differences.push(ContextDifference::Library {
                path: bad.path.into(),
                builds: Pair::new(good, bad).map(LoadedFile::describe),
            });
        }
    }
    differences
}
