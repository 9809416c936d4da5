//! Pairs the lines of two builds.
//!
//! Functions pair by name. A trace knows only the lines that ran, so a line that one run lacks may
//! be new, or may just not have been reached. Lines pair by their text, or without source by what
//! else is known of them; such a pair is an *anchor*. Those that are left pair as *edited* if they
//! lie equally far from a neighbouring anchor, which the two arms of an `if` never do.

use crate::base::{Pair, Side, base_name};
use crate::trace::{Probe, Site, Trace};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::hash::BuildHasher;

#[derive(Clone, Copy)]
pub struct PairedLine {
    /// Equal for two lines that pair. A line without a counterpart has a number of its own.
    pub pair: usize,
    pub is_edited: bool,
}

#[derive(PartialEq, Eq, Hash)]
struct LineName<'t> {
    function: &'t str,
    file: &'t str,
    line: u32,
}

impl LineName<'_> {
    fn of(probe: &Probe) -> LineName<'_> {
        LineName {
            function: &probe.function,
            file: &probe.file,
            line: probe.line,
        }
    }
}

pub struct BuildPairing<'t> {
    /// The ids of the builds that both runs used.
    common: FxHashSet<&'t str>,
    lines: Pair<FxHashMap<LineName<'t>, PairedLine>>,
    pair_count: usize,
    /// Some lines moved, and had to be paired without their source.
    pub is_approximate: bool,
}

/// The lines of one function that ran, each with its first probe.
type FunctionLines<'t> = BTreeMap<u32, &'t Probe>;
/// The functions of one name, by file.
type FunctionsByFile<'t> = BTreeMap<&'t str, FunctionLines<'t>>;

impl<'t> BuildPairing<'t> {
    pub fn new(traces: Pair<&'t Trace>) -> BuildPairing<'t> {
        let ids = traces.map(build_ids);
        let mut builds = BuildPairing {
            common: &ids.good & &ids.bad,
            lines: Pair::default(),
            pair_count: 0,
            is_approximate: false,
        };
        let mut by_name: BTreeMap<&str, Pair<FunctionsByFile>> = BTreeMap::new();
        for side in Side::BOTH {
            for site in traces[side].sites() {
                if builds.is_common(site) {
                    continue;
                }
                for probe in &site.probes {
                    let by_file = &mut by_name.entry(&probe.function).or_default()[side];
                    let lines = by_file.entry(&probe.file).or_default();
                    lines.entry(probe.line).or_insert(probe);
                }
            }
        }
        for functions in by_name.into_values() {
            builds.pair_functions(functions);
        }
        builds
    }

    /// Whether all that ran is in builds that both runs used.
    pub fn are_same(&self) -> bool {
        self.pair_count == 0
    }

    /// `None` in a build that both runs used.
    pub fn line(&self, side: Side, site: &Site, probe: &'t Probe) -> Option<PairedLine> {
        if self.is_common(site) {
            return None;
        }
        self.lines[side].get(&LineName::of(probe)).copied()
    }

    fn is_common(&self, site: &Site) -> bool {
        let id = site.build_id.as_deref();
        id.is_some_and(|id| self.common.contains(id))
    }

    /// Functions of one name pair by the name of their file, unless each build has only one.
    fn pair_functions(&mut self, Pair { good, mut bad }: Pair<FunctionsByFile<'t>>) {
        let is_unique = good.len() == 1 && bad.len() == 1;
        for (file, good_lines) in good {
            let mut files = bad.keys().copied();
            let bad_file = files.find(|other| is_unique || base_name(other) == base_name(file));
            let bad_lines = bad_file.and_then(|file| bad.remove(file));
            self.pair_lines(Pair::new(good_lines, bad_lines.unwrap_or_default()));
        }
        for bad_lines in bad.into_values() {
            self.pair_lines(Pair::new(FunctionLines::new(), bad_lines));
        }
    }

    fn pair_lines(&mut self, function: Pair<FunctionLines<'t>>) {
        let probes: Pair<Vec<&Probe>> = function.map(|lines| lines.into_values().collect());
        let has_source = probes.iter().flatten().all(|probe| probe.text.is_some());
        let fingerprints = probes.each_ref().map(|probes| {
            let each = probes.iter().map(|probe| fingerprint(probe, has_source));
            each.collect()
        });
        let (anchors, have_moved) = find_anchors(&probes, &fingerprints);
        self.is_approximate |= have_moved && !has_source;
        let at = |indexes: Pair<usize>| Pair::of(|side| Some(probes[side][indexes[side]]));
        for &anchor in &anchors {
            self.add(at(anchor), false);
        }
        for edit in find_edits(&probes, &anchors) {
            self.add(at(edit), has_source);
        }
        for side in Side::BOTH {
            for &probe in &probes[side] {
                self.add(Pair::seen_from(side, Some(probe), None), false);
            }
        }
    }

    /// A line keeps the first pair that it is given.
    fn add(&mut self, probes: Pair<Option<&'t Probe>>, is_edited: bool) {
        let pair = self.pair_count;
        self.pair_count += 1;
        for side in Side::BOTH {
            if let Some(probe) = probes[side] {
                let line = self.lines[side].entry(LineName::of(probe));
                line.or_insert(PairedLine { pair, is_edited });
            }
        }
    }
}

fn build_ids(trace: &Trace) -> FxHashSet<&str> {
    let sites = trace.sites().iter();
    sites.filter_map(|site| site.build_id.as_deref()).collect()
}

/// The text of a line without its spaces. Without source, only its column is known.
fn fingerprint(probe: &Probe, has_source: bool) -> u64 {
    match &probe.text {
        Some(text) if has_source => {
            FxBuildHasher.hash_one(text.split_whitespace().collect::<String>())
        }
        _ => FxBuildHasher.hash_one(probe.column),
    }
}

fn offset_in_function(probe: &Probe) -> i64 {
    i64::from(probe.line) - i64::from(probe.function_line)
}

/// The indexes of lines that look alike, and whether they moved within their function. Where the
/// function moved as a whole, position decides: a diff could pair two `return 0;` that have nothing
/// to do with each other.
fn find_anchors(
    probes: &Pair<Vec<&Probe>>,
    fingerprints: &Pair<Vec<u64>>,
) -> (Vec<Pair<usize>>, bool) {
    let mut by_position = Vec::new();
    for (good, probe) in probes.good.iter().enumerate() {
        let offset = offset_in_function(probe);
        let found = probes
            .bad
            .binary_search_by_key(&offset, |probe| offset_in_function(probe));
        if let Ok(bad) = found
            && fingerprints.good[good] == fingerprints.bad[bad]
        {
            by_position.push(Pair::new(good, bad));
        }
    }
    let mut by_diff = Vec::new();
    let Pair { good, bad } = fingerprints;
    for edit in similar::capture_diff_slices(similar::Algorithm::Myers, good, bad) {
        if edit.tag() == similar::DiffTag::Equal {
            for (good, bad) in edit.old_range().zip(edit.new_range()) {
                by_diff.push(Pair::new(good, bad));
            }
        }
    }
    let ends_alike = by_position
        .last()
        .is_some_and(|last| last.good + 1 == good.len() && last.bad + 1 == bad.len());
    if ends_alike || by_position.len() >= by_diff.len() {
        (by_position, false)
    } else {
        (by_diff, true)
    }
}

/// Pairs the lines between anchors by their distance from the anchor above. Where both builds have
/// equally many lines between two anchors, their distance from the one below will also do.
fn find_edits(probes: &Pair<Vec<&Probe>>, anchors: &[Pair<usize>]) -> Vec<Pair<usize>> {
    let shift = |lines: Pair<usize>| {
        offset_in_function(probes.bad[lines.bad]) - offset_in_function(probes.good[lines.good])
    };
    let mut edits = Vec::new();
    let mut above: Option<Pair<usize>> = None;
    for index in 0..=anchors.len() {
        let below = anchors.get(index).copied();
        let mut from = above.map_or(Pair::new(0, 0), |anchor| anchor.map(|line| line + 1));
        let to = below.unwrap_or(probes.each_ref().map(Vec::len));
        let mut shifts = vec![above.map_or(0, shift)];
        if to.good.checked_sub(from.good) == to.bad.checked_sub(from.bad) {
            shifts.extend(below.map(shift));
        }
        for good in from.good..to.good {
            let mut candidates = (from.bad..to.bad).map(|bad| Pair::new(good, bad));
            if let Some(edit) = candidates.find(|&lines| shifts.contains(&shift(lines))) {
                edits.push(edit);
                from.bad = edit.bad + 1;
            }
        }
        above = below;
    }
    edits
}
