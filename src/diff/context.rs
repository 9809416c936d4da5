//! How the contexts of two runs differ, and which of those differences a value or an input reveals.

use super::align::{BAD, GOOD, Pair, execs};
use super::observe::values::{Leaf, number, text};
use super::report::model::ContextEntry;
use super::report::secrets::{HIDDEN, Secrets, TELLING_LEN, is_secret_name};
use crate::base::Bytes;
use crate::base::escaped;
use crate::base::library_name;
use crate::trace::Task;
use crate::trace::context::{Difference, Input, Kind, differences};
use crate::trace::note::Note;
use crate::vars::Data;
use rustc_hash::FxHashSet;
use std::collections::BTreeMap;

pub struct Circumstances {
    pub entries: Vec<ContextEntry>,
    pub secrets: Secrets,
}

impl Circumstances {
    pub fn new(pairs: &[Pair]) -> Circumstances {
        let mut found = Vec::new();
        for pair in pairs {
            let [Some(good), Some(bad)] = pair.tasks else {
                continue;
            };
            for ((_, good), (_, bad)) in execs(good).zip(execs(bad)) {
                // A child's arguments are the program's own doing.
                found.extend(
                    differences(good, bad)
                        .into_iter()
                        .filter(|it| it.kind != Kind::Arg || pair.parent.is_none()),
                );
            }
            found.extend(library_differences([good, bad]));
        }
        let mut seen = FxHashSet::default();
        found.retain(|difference| seen.insert((difference.kind, difference.name.clone())));
        let tasks = pairs.iter().flat_map(|pair| pair.tasks).flatten();
        Circumstances {
            entries: found
                .into_iter()
                .map(|difference| ContextEntry {
                    difference,
                    read: false,
                })
                .collect(),
            secrets: Secrets::of(tasks.flat_map(execs).map(|(_, context)| context)),
        }
    }

    /// The difference that made a request get two answers. A file that differs becomes one if nothing else explains it.
    pub fn behind_input(&mut self, inputs: &[&Input]) -> Option<usize> {
        let index = self
            .entries
            .iter()
            .position(|entry| inputs.iter().any(|input| input.reads(&entry.difference)));
        let index = index.or_else(|| {
            let &[good, bad] = inputs else { return None };
            let (name, good, bad) = (
                good.is_about_file().then(|| good.name.to_string())?,
                good.outcome(),
                bad.outcome(),
            );
            let difference = Difference {
                kind: Kind::File,
                name,
                good: Some(good),
                bad: Some(bad),
            };
            self.entries.push(ContextEntry {
                difference,
                read: true,
            });
            Some(self.entries.len() - 1)
        })?;
        self.entries[index].read = true;
        Some(index)
    }

    /// The difference whose two sides these two values are.
    pub fn behind_value(&self, leaf: &Leaf) -> Option<usize> {
        let shown = leaf
            .values
            .map(|value| text(&value.data).map(|text| Bytes::from(text).to_string()));
        self.entries
            .iter()
            .position(|ContextEntry { difference, .. }| {
                let sides = [&difference.good, &difference.bad].map(Option::as_deref);
                let holds = |side: usize| match (sides[side], &shown[side], &leaf.values[side].data)
                {
                    (Some(given), Some(shown), _) => {
                        given == shown || given.len() >= TELLING_LEN && shown.contains(given)
                    }
                    (Some(given), None, data) => {
                        number(data).is_some() && as_number(difference.kind, given) == number(data)
                    }
                    (None, _, Data::Pointer { addr: 0, .. }) => shown[1 - side].is_some(),
                    (None, ..) => sides[1 - side].is_some_and(|other| other.len() >= TELLING_LEN),
                };
                matches!(
                    difference.kind,
                    Kind::Env | Kind::Arg | Kind::Cwd | Kind::Umask | Kind::Rlimit | Kind::Id
                ) && holds(GOOD)
                    && holds(BAD)
            })
    }

    pub fn hide_secrets(&mut self) {
        for ContextEntry {
            difference:
                Difference {
                    kind,
                    name,
                    good,
                    bad,
                },
            ..
        } in &mut self.entries
        {
            for value in [good, bad].into_iter().flatten() {
                let is_named = match kind {
                    Kind::Env => is_secret_name(name.as_bytes()),
                    Kind::Arg => value
                        .split_once('=')
                        .is_some_and(|(option, _)| is_secret_name(option.as_bytes())),
                    _ => false,
                };
                if is_named || self.secrets.are_in(value) {
                    *value = HIDDEN.into();
                }
            }
        }
    }
}

fn as_number(kind: Kind, given: &str) -> Option<i128> {
    i128::from_str_radix(
        given.split(' ').next()?,
        if kind == Kind::Umask { 8 } else { 10 },
    )
    .ok()
}

/// Files of one name that came from another path or another build. One that only one run loaded is a consequence.
fn library_differences(tasks: [&Task; 2]) -> Vec<Difference> {
    let [good, bad] = tasks.map(|task| {
        let loads = task.facts.iter().filter_map(|fact| match &fact.note {
            Note::Load { path, build_id, .. } => Some((library_name(path), (path, build_id))),
            _ => None,
        });
        loads.collect::<BTreeMap<_, _>>()
    });
    let describe = |(path, build_id): (&String, &Option<String>)| match build_id {
        Some(id) => Some(escaped(&format!(
            "{path} (build {})",
            id.get(..12).unwrap_or(id)
        ))),
        None => Some(escaped(path)),
    };
    let pairs = good
        .iter()
        .filter_map(|(name, &good)| Some((good, *bad.get(name)?)))
        .filter(|(good, bad)| good != bad);
    let difference = |(good, bad): (_, (&String, _))| Difference {
        kind: Kind::Library,
        name: escaped(bad.0),
        good: describe(good),
        bad: describe(bad),
    };
    pairs.map(difference).collect()
}
