//! Finds the files that differ between two sides.
//!
//! A file differs only if every run of one side found it otherwise than every run of the other. One
//! that the runs change themselves must also be the same in all runs of a side. That leaves out what
//! one run leaves behind for the next.

use super::difference::{FileAspect, FileDifference, FileRole, RunsOfSides, last_runs};
use crate::base::{Bytes, Pair, Side, is_library_name};
use crate::trace::context::{FileKind, FileState};
use crate::why::run::files::{FileRecord, NANOS_PER_SECOND};
use crate::why::run::survey::TraceSurvey;
use indexmap::IndexSet;
use rustc_hash::{FxHashMap, FxHashSet};
use std::ffi::OsStr;

const ASPECTS: [FileAspect; 7] = [
    FileAspect::Contents,
    FileAspect::Mode,
    FileAspect::Owner,
    FileAspect::Size,
    FileAspect::Link,
    FileAspect::Order,
    FileAspect::Time,
];

/// `programs` are the paths of the targets. Those that are known to differ come first.
pub fn compare(
    runs: &RunsOfSides,
    programs: &Pair<Bytes>,
    ignored: &[Bytes],
) -> Vec<FileDifference> {
    let comparison = FileComparison { runs, programs };
    let last = last_runs(runs);
    let mut found = Vec::new();
    let mut one_sided = Pair::<Vec<Bytes>>::default();
    for path in all_paths(last) {
        if ignored.contains(&path) {
            continue;
        }
        let is_known = last.map(|survey| survey.files.state_at(&path).is_some());
        if is_known.all(|&known| known) {
            found.extend(comparison.differences(Pair::of(|_| path.clone())));
        }
        for side in Side::BOTH {
            let has_come_to = |side: Side| last[side].files.records.contains_key(&path);
            if has_come_to(side) && !is_known[side.other()] {
                one_sided[side].push(path.clone());
            }
        }
    }
    if programs.good != programs.bad {
        let mut differences = comparison.differences(programs.clone());
        differences.retain(|it| it.aspect == FileAspect::Contents);
        found.extend(differences);
        for side in Side::BOTH {
            one_sided[side].retain(|path| *path != programs[side]);
        }
    }
    for paths in namesakes(&one_sided, last) {
        found.extend(comparison.differences(paths));
    }
    found.sort_by_key(|difference| difference.role);
    for side in Side::BOTH {
        for path in &one_sided[side] {
            let record = &last[side].files.records[path];
            let states = Pair::seen_from(side, Some(record.state.clone()), None);
            let process = last[side].name_of(record.program);
            let paths = Pair::of(|_| path.clone());
            found.push(comparison.difference(paths, FileAspect::Contents, states, process));
        }
    }
    found
}

/// The paths that either run came to, and the entries that only one saw in a folder that both listed.
fn all_paths(surveys: Pair<&TraceSurvey>) -> IndexSet<Bytes> {
    let mut paths = IndexSet::new();
    for side in [Side::Bad, Side::Good] {
        paths.extend(surveys[side].files.records.keys().cloned());
    }
    for (folder, record) in &surveys.bad.files.records {
        let good = surveys.good.files.records.get(folder);
        let listings = Pair::new(good, Some(record)).map(|it| it?.state.entries.as_ref());
        let Some(listings) = listings.transpose() else {
            continue;
        };
        let names: Pair<IndexSet<&Bytes>> =
            listings.map(|entries| entries.iter().map(|entry| &entry.name).collect());
        for name in names.good.symmetric_difference(&names.bad) {
            paths.insert(folder.as_path().join(name.as_path()).into());
        }
    }
    paths
}

/// Pairs files that only one run came to, where each run has one such file of that name: the same
/// library in another folder, or a configuration under another home. A run that looked for the name
/// and found it nowhere counts with the first place where it looked.
fn namesakes(one_sided: &Pair<Vec<Bytes>>, surveys: Pair<&TraceSurvey>) -> Vec<Pair<Bytes>> {
    let chosen = Pair::of(|side| {
        let records = &surveys[side].files.records;
        let mut by_name = FxHashMap::<&OsStr, Vec<&Bytes>>::default();
        for path in &one_sided[side] {
            if records[path].state.kind != Some(FileKind::Directory) {
                let name = path.as_path().file_name().unwrap_or_default();
                by_name.entry(name).or_default().push(path);
            }
        }
        let mut found_names = FxHashSet::default();
        for (path, record) in records {
            if !record.state.is_missing() {
                found_names.extend(path.as_path().file_name());
            }
        }
        by_name.retain(|name, paths| {
            if found_names.contains(name) {
                paths.retain(|&path| !records[path].state.is_missing());
            } else {
                paths.truncate(1);
            }
            paths.len() == 1
        });
        by_name
    });
    let mut pairs = Vec::new();
    for (name, good) in &chosen.good {
        if let Some(bad) = chosen.bad.get(name) {
            pairs.push(Pair::new(good[0].clone(), bad[0].clone()));
        }
    }
    pairs.sort_by(|a, b| a.bad.cmp(&b.bad));
    pairs
}

pub(super) struct FileComparison<'a> {
    pub runs: &'a RunsOfSides<'a>,
    pub programs: &'a Pair<Bytes>,
}

impl FileComparison<'_> {
    pub fn differences(&self, paths: Pair<Bytes>) -> Vec<FileDifference> {
        let records: Pair<Vec<FileRecord>> = Pair::of(|side| {
            let runs = self.runs[side].iter();
            runs.filter_map(|run| run.files.state_at(&paths[side]))
                .collect()
        });
        let Some(last) = records.each_ref().map(|all| all.last()).transpose() else {
            return Vec::new();
        };
        let is_changed_by_a_run = Side::BOTH.iter().any(|&side| {
            last_runs(self.runs)[side]
                .files
                .changed
                .contains(&paths[side])
        });
        let mut found = Vec::new();
        for aspect in ASPECTS {
            let differs_from_all = |good| {
                let mut bad = records.bad.iter();
                bad.all(|bad| differs(aspect, Pair::new(good, bad)))
            };
            let varies = |all: &Vec<FileRecord>| {
                let mut later = all.iter().skip(1);
                later.any(|record| differs(aspect, Pair::new(&all[0], record)))
            };
            let is_left_by_a_run = is_changed_by_a_run && records.any(varies);
            if !is_left_by_a_run && records.good.iter().all(differs_from_all) {
                let states = last.map(|record| Some(record.state.clone()));
                let process = last_runs(self.runs).bad.name_of(last.bad.program);
                found.push(self.difference(paths.clone(), aspect, states, process));
            }
        }
        found
    }

    fn difference(
        &self,
        paths: Pair<Bytes>,
        aspect: FileAspect,
        states: Pair<Option<FileState>>,
        process: String,
    ) -> FileDifference {
        let is_loaded = |side: Side| {
            let record = last_runs(self.runs)[side].files.records.get(&paths[side]);
            record.is_some_and(FileRecord::was_read_by_loader)
        };
        let role = if paths == *self.programs {
            FileRole::Program
        } else if is_library_name(paths.bad.as_path()) && Side::BOTH.into_iter().any(is_loaded) {
            FileRole::Library
        } else {
            FileRole::Data
        };
        FileDifference {
            paths,
            aspect,
            role,
            states,
            process,
            named_by: None,
        }
    }
}

fn differs(aspect: FileAspect, records: Pair<&FileRecord>) -> bool {
    fn known_to_differ<T: PartialEq>(values: Pair<Option<T>>) -> bool {
        values.transpose().is_some_and(|it| it.good != it.bad)
    }
    let states = records.map(|record| &record.state);
    if states.any(|state| state.is_missing()) {
        // A link to nothing is still an entry of its folder.
        let presence = states.map(|state| (state.is_missing(), state.link.is_some()));
        return aspect == FileAspect::Contents && presence.good != presence.bad;
    }
    let has_other_contents = records.good.has_other_contents(records.bad);
    match aspect {
        FileAspect::Contents => {
            let is_folder = states.map(|state| match state.kind {
                Some(FileKind::Directory) => Some(true),
                Some(FileKind::File) => Some(false),
                _ => None,
            });
            has_other_contents || known_to_differ(is_folder)
        }
        FileAspect::Mode => known_to_differ(states.map(|state| state.mode)),
        FileAspect::Owner => known_to_differ(states.map(|state| state.owner)),
        FileAspect::Size => !has_other_contents && known_to_differ(states.map(|state| state.size)),
        FileAspect::Link => known_to_differ(states.map(|state| state.link.as_ref())),
        FileAspect::Order => has_other_order(states),
        FileAspect::Time => {
            let is_exact = records.all(|record| record.is_kept);
            let unit = if is_exact { 1 } else { NANOS_PER_SECOND };
            known_to_differ(states.map(|state| Some(state.modified? / unit)))
        }
    }
}

/// Entries that only one folder has count too, since where they stand may matter.
fn has_other_order(states: Pair<&FileState>) -> bool {
    let listings = states.map(|state| state.entries.as_ref()).transpose();
    listings.is_some_and(|listings| {
        let names = listings.map(|entries| entries.iter().map(|entry| &entry.name));
        !names.good.eq(names.bad)
    })
}
