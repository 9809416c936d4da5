//! Pairs the lines of two builds.
//!
//! Functions pair by name. A trace knows only the lines that ran, so a line that one run lacks may be new, or may
//! just not have been reached. Lines pair by their text, or without source by what else is known of them. Those that
//! are left pair as *edited* if they lie equally far from a neighbouring pair: the two arms of an `if` never do.

use super::{BAD, GOOD};
use crate::base::base_name;
use crate::trace::{Probe, Site, Trace};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::hash::BuildHasher;

#[derive(Clone, Copy)]
pub struct Line {
    /// Equal for two lines that pair.
    pub pair: usize,
    pub edited: bool,
}

pub struct Builds<'t> {
    /// The builds that both runs loaded.
    common: FxHashSet<&'t str>,
    lines: [FxHashMap<(&'t str, &'t str, u32), Line>; 2],
    pairs: usize,
    /// Some lines moved, and had to be paired without their source.
    pub approximate: bool,
}

/// The lines of one function that ran.
type Body<'t> = BTreeMap<u32, &'t Probe>;
/// The functions of one name, by file.
type Namesakes<'t> = BTreeMap<&'t str, Body<'t>>;

impl<'t> Builds<'t> {
    pub fn new(traces: [&'t Trace; 2]) -> Builds<'t> {
        let [good, bad] = traces.map(build_ids);
        let common = good.intersection(&bad).copied().collect();
        let mut builds = Builds {
            common,
            lines: Default::default(),
            pairs: 0,
            approximate: false,
        };
        let mut functions: BTreeMap<&str, [Namesakes; 2]> = BTreeMap::new();
        for side in [GOOD, BAD] {
            for site in traces[side]
                .sites()
                .iter()
                .filter(|site| !builds.is_common(site))
            {
                for probe in &site.probes {
                    let body = functions.entry(&probe.function).or_default()[side]
                        .entry(&probe.file)
                        .or_default();
                    body.entry(probe.line).or_insert(probe);
                }
            }
        }
        for [good, mut bad] in functions.into_values() {
            let only_one = good.len() == 1 && bad.len() == 1;
            for (file, body) in good {
                let twin = bad
                    .keys()
                    .find(|other| only_one || base_name(other) == base_name(file))
                    .copied();
                builds.pair_bodies([
                    &body,
                    &twin.and_then(|file| bad.remove(file)).unwrap_or_default(),
                ]);
            }
            bad.values()
                .for_each(|body| builds.pair_bodies([&Body::new(), body]));
        }
        builds
    }

    pub fn are_same(&self) -> bool {
        self.pairs == 0
    }

    fn is_common(&self, site: &Site) -> bool {
        site.build_id
            .as_deref()
            .is_some_and(|id| self.common.contains(id))
    }

    /// `None` in a build that both runs used.
    pub fn line(&self, side: usize, site: &Site, probe: &'t Probe) -> Option<Line> {
        self.lines[side]
            .get(&(&*probe.function, &*probe.file, probe.line))
            .copied()
            .filter(|_| !self.is_common(site))
    }

    fn pair_bodies(&mut self, bodies: [&Body<'t>; 2]) {
        let probes = bodies.map(|body| body.values().copied().collect::<Vec<_>>());
        let has_source = probes.iter().flatten().all(|probe| probe.text.is_some());
        let prints = probes.each_ref().map(|probes| {
            probes
                .iter()
                .map(|it| fingerprint(it, has_source))
                .collect()
        });
        let (anchors, moved) = anchors(&probes, &prints);
        self.approximate |= moved && !has_source;
        let edits = edits(&probes, &anchors);
        let pairs = anchors
            .iter()
            .map(|pair| (pair, false))
            .chain(edits.iter().map(|pair| (pair, has_source)));
        for (&[good, bad], edited) in pairs {
            self.add(
                &[(GOOD, probes[GOOD][good]), (BAD, probes[BAD][bad])],
                edited,
            );
        }
        for side in [GOOD, BAD] {
            probes[side]
                .iter()
                .for_each(|probe| self.add(&[(side, probe)], false));
        }
    }

    /// A line keeps the first pair that it is given.
    fn add(&mut self, lines: &[(usize, &'t Probe)], edited: bool) {
        for &(side, probe) in lines {
            let line = Line {
                pair: self.pairs,
                edited,
            };
            self.lines[side]
                .entry((&probe.function, &probe.file, probe.line))
                .or_insert(line);
        }
        self.pairs += 1;
    }
}

fn build_ids(trace: &Trace) -> FxHashSet<&str> {
    trace
        .sites()
        .iter()
        .filter_map(|site| site.build_id.as_deref())
        .collect()
}

fn fingerprint(probe: &Probe, has_source: bool) -> u64 {
    match &probe.text {
        Some(text) if has_source => {
            FxBuildHasher.hash_one(text.split_whitespace().collect::<String>())
        }
        _ => FxBuildHasher.hash_one(probe.column),
    }
}

fn offset(probe: &Probe) -> i64 {
    i64::from(probe.line) - i64::from(probe.function_line)
}

/// The indexes of lines that look alike, and whether they moved within their function. Where the function moved as a
/// whole, position decides: a diff could pair two `return 0;` that have nothing to do with each other.
fn anchors(probes: &[Vec<&Probe>; 2], prints: &[Vec<u64>; 2]) -> (Vec<[usize; 2]>, bool) {
    let at_same_offset = |good: usize| {
        let bad = probes[BAD]
            .binary_search_by_key(&offset(probes[GOOD][good]), |probe| offset(probe))
            .ok()?;
        (prints[GOOD][good] == prints[BAD][bad]).then_some([good, bad])
    };
    let by_position: Vec<_> = (0..probes[GOOD].len()).filter_map(at_same_offset).collect();
    let ops = similar::capture_diff_slices(similar::Algorithm::Myers, &prints[GOOD], &prints[BAD]);
    let equal = ops.iter().filter(|op| op.tag() == similar::DiffTag::Equal);
    let by_diff: Vec<_> = equal
        .flat_map(|op| op.old_range().zip(op.new_range()))
        .map(<[usize; 2]>::from)
        .collect();
    let ends_alike = by_position
        .last()
        .is_some_and(|&[good, bad]| [good + 1, bad + 1] == prints.each_ref().map(Vec::len));
    if ends_alike || by_position.len() >= by_diff.len() {
        (by_position, false)
    } else {
        (by_diff, true)
    }
}

/// Pairs the lines between anchors by their distance from the anchor above, or else from the one below.
fn edits(probes: &[Vec<&Probe>; 2], anchors: &[[usize; 2]]) -> Vec<[usize; 2]> {
    let shift = |[good, bad]: [usize; 2]| offset(probes[BAD][bad]) - offset(probes[GOOD][good]);
    let mut edits = Vec::new();
    for index in 0..=anchors.len() {
        let (above, below) = (
            index.checked_sub(1).map(|index| anchors[index]),
            anchors.get(index).copied(),
        );
        let mut from = above.map_or([0, 0], |pair| pair.map(|index| index + 1));
        let to = below.unwrap_or(probes.each_ref().map(Vec::len));
        let is_one_for_one = to[GOOD].checked_sub(from[GOOD]) == to[BAD].checked_sub(from[BAD]);
        let shifts = [
            Some(above.map_or(0, shift)),
            below.map(shift).filter(|_| is_one_for_one),
        ];
        for good in from[GOOD]..to[GOOD] {
            if let Some(bad) =
                (from[BAD]..to[BAD]).find(|&bad| shifts.contains(&Some(shift([good, bad]))))
            {
                edits.push([good, bad]);
                from[BAD] = bad + 1;
            }
        }
    }
    edits
}
