//! The differences in files and calls to which one in the context leads, by naming another path.
//!
//! That `HOME` is the cause says little. What the user must change is a line of some file under it.

use super::difference::{Difference, FileAspect, RunsOfSides, last_runs};
use super::files::FileComparison;
use crate::base::{Bytes, Pair, Side, cleaned};
use crate::trace::context::{Context, ContextDifference};
use indexmap::IndexSet;
use std::path::{Path, PathBuf};

pub struct NamedDifference {
    /// The argument, variable, descriptor or working directory that names the paths.
    pub by: ContextDifference,
    pub naming: Naming,
    pub difference: Difference,
}

/// What a difference has to do with the paths that are named.
#[derive(Clone, Copy, PartialEq)]
pub enum Naming {
    /// Each side names one path, and it is about those two.
    Itself,
    /// Each side names one folder, and it is about the same place in both.
    SamePlace,
    /// It is about something beneath a path that only one side names, as a library is that hides another.
    OneSided,
}

/// `found` are all the differences of the runs.
pub fn find(
    runs: &RunsOfSides,
    contexts: &Pair<Context>,
    found: &[Difference],
) -> Vec<NamedDifference> {
    let programs = &contexts.each_ref().map(Context::program_inside_root);
    let comparison = FileComparison { runs, programs };
    let mut named = Vec::new();
    for difference in found {
        let Difference::Context(by) = difference else {
            continue;
        };
        let mut add = |naming, difference| {
            named.push(NamedDifference {
                by: by.clone(),
                naming,
                difference,
            })
        };
        let paths = paths_of_one_side(by, contexts);
        let is_one_for_one = paths.all(|paths| paths.len() == 1);
        if is_one_for_one {
            let roots = paths.each_ref().map(|paths| paths[0].as_path());
            for place in places_beneath(roots, runs) {
                let is_root = place.as_os_str().is_empty();
                let naming = if is_root {
                    Naming::Itself
                } else {
                    Naming::SamePlace
                };
                for file in
                    comparison.differences(roots.map(|root| cleaned(&root.join(place)).into()))
                {
                    add(naming, Difference::File(Box::new(file)));
                }
            }
        }
        let is_beneath = |side: Side, path: &Bytes| {
            paths[side]
                .iter()
                .any(|root| path.as_path().starts_with(root))
        };
        for other in found {
            let is_led_to = match other {
                Difference::Failure(failure) => is_beneath(failure.side, &failure.subject),
                Difference::File(file) if !is_one_for_one && file.paths.good != file.paths.bad => {
                    Side::BOTH
                        .into_iter()
                        .any(|side| is_beneath(side, &file.paths[side]))
                }
                _ => false,
            };
            if is_led_to {
                add(Naming::OneSided, other.clone());
            }
        }
    }
    // Any two files have two times, and any two folders two orders.
    named.retain(|it| match &it.difference {
        Difference::File(file) => !matches!(file.aspect, FileAspect::Time | FileAspect::Order),
        _ => true,
    });
    named
}

/// For each side, the paths that its value may name and the other's does not.
fn paths_of_one_side(by: &ContextDifference, contexts: &Pair<Context>) -> Pair<Vec<PathBuf>> {
    let all = Pair::of(|side| {
        let directory = contexts[side].directory.clone().unwrap_or_default();
        let mut paths = IndexSet::new();
        for name in names(by, side).into_iter().filter(|name| !name.is_empty()) {
            paths.insert(cleaned(
                &directory.as_path().join(Bytes::from(name).as_path()),
            ));
        }
        paths
    });
    Pair::of(|side| all[side].difference(&all[side.other()]).cloned().collect())
}

fn names(by: &ContextDifference, side: Side) -> Vec<&[u8]> {
    match by {
        ContextDifference::Variable { values, .. } => {
            let value = values[side].as_deref().unwrap_or_default();
            value.split(|&byte| byte == b':').collect()
        }
        ContextDifference::Argument { words, .. } => match &words[side] {
            Some(option) if option.starts_with(b"-") => vec![option.split_variable().1],
            Some(word) => vec![word],
            None => Vec::new(),
        },
        ContextDifference::Descriptor { files, .. } => {
            files[side].iter().map(|file| &file.path[..]).collect()
        }
        ContextDifference::Directory(paths) => vec![&paths[side]],
        _ => Vec::new(),
    }
}

/// The roots themselves, as the empty path, and what only one run came to beneath its own root.
fn places_beneath<'a>(roots: Pair<&Path>, runs: &RunsOfSides<'a>) -> IndexSet<&'a Path> {
    let records = last_runs(runs).map(|survey| &survey.files.records);
    let mut places = IndexSet::from([Path::new("")]);
    for side in [Side::Bad, Side::Good] {
        for path in records[side].keys() {
            if let Ok(place) = path.as_path().strip_prefix(roots[side])
                && !records[side.other()].contains_key(path)
            {
                places.insert(place);
            }
        }
    }
    places
}
