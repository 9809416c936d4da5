//! Numbers the probes of two traces, and gives the same key to those that stand for the same statement.

use super::builds::Builds;
use super::{BAD, GOOD};
use crate::base::LinkAddr;
use crate::base::base_name;
use crate::base::escaped;
use crate::diff::SourceLocation;
use crate::trace::raw::SiteId;
use crate::trace::{Probe, ProbeKind, Site, Trace};
use rustc_hash::FxHashMap;
use std::hash::Hash;
use std::ops::Range;

/// Equal for a probe of one trace and its counterparts in the other. Keys count up from 0.
pub type Key = u32;

/// Where code lies in its function, such that only a loop leads to a lower rank.
pub type Rank = u64;

fn rank(site: &Site) -> Rank {
    u64::from(site.order) << 32 | site.addr.0 & 0xffff_ffff
}

/// One probe of one site.
pub struct Spot<'t> {
    /// Its index among the spots of its trace.
    pub id: u32,
    pub key: Key,
    pub site: &'t Site,
    pub probe: &'t Probe,
    pub rank: Rank,
    /// The loops around it, outermost first, each known by the lowest rank within it.
    pub loops: Box<[Rank]>,
    /// Equal for two spots of a function that lie in the same loops; 0 outside any.
    pub nest: u64,
    pub may_be_quiet: bool,
    /// Its line was changed or added between two builds.
    pub edited: bool,
}

impl Spot<'_> {
    pub fn location(&self) -> SourceLocation {
        SourceLocation {
            module: escaped(&self.site.module),
            function: escaped(&self.probe.function),
            file: escaped(&self.probe.file),
            line: self.probe.line,
            source: self
                .probe
                .text
                .as_deref()
                .map(|text| escaped(&text.trim().replace('\t', " "))),
        }
    }

    /// How far `getenv` must search depends on the whole environment. What it finds is an input.
    pub fn is_in_getenv(&self) -> bool {
        self.probe.function.ends_with("getenv")
            && base_name(&self.site.module).starts_with("libc.so")
    }

    /// Its function, and those that it is inlined into.
    pub fn functions(&self) -> Vec<&str> {
        let callers = self.probe.inlined_into.iter().map(|(name, _)| &**name);
        let mut functions: Vec<&str> = std::iter::once(&*self.probe.function)
            .chain(callers)
            .collect();
        // gcc splits a function in two, and then inlines one part into the other.
        functions.dedup();
        functions
    }
}

/// The spots of one trace.
pub struct Spots<'t> {
    pub trace: &'t Trace,
    all: Vec<Spot<'t>>,
    by_site: Vec<Range<usize>>,
}

impl<'t> Spots<'t> {
    #[inline]
    pub fn of(&self, site: SiteId) -> &[Spot<'t>] {
        &self.all[self.by_site[site.0 as usize].clone()]
    }

    pub fn all(&self) -> &[Spot<'t>] {
        &self.all
    }
}

pub struct Keyed<'t> {
    pub sides: [Spots<'t>; 2],
    pub keys: usize,
    pub builds: Builds<'t>,
}

#[derive(PartialEq, Eq, Hash)]
enum Identity<'t> {
    /// In a build that both runs used.
    Address(&'t str, LinkAddr),
    /// In builds that differ: the number of a pair of lines.
    Line(usize),
}

impl<'t> Keyed<'t> {
    pub fn new(traces: [&'t Trace; 2]) -> Keyed<'t> {
        let builds = Builds::new(traces);
        let mut keys = FxHashMap::default();
        let sides = [GOOD, BAD].map(|side| {
            let (trace, heads) = (traces[side], loop_ranks(traces[side]));
            let (mut all, mut by_site) = (Vec::new(), Vec::new());
            for site in trace.sites() {
                let start = all.len();
                for probe in &site.probes {
                    let line = builds.line(side, site, probe);
                    let identity = match line {
                        Some(line) => (Identity::Line(line.pair), 0, ""),
                        None => {
                            let build = site.build_id.as_deref().unwrap_or_default();
                            (
                                Identity::Address(build, site.addr),
                                probe.line,
                                &*probe.function,
                            )
                        }
                    };
                    let loops: Box<[Rank]> = site
                        .loops
                        .iter()
                        .map(|&head| heads[&(&*site.module, head)])
                        .collect();
                    all.push(Spot {
                        id: all.len() as u32,
                        key: number(&mut keys, (identity, kind_of(probe))),
                        site,
                        probe,
                        rank: rank(site),
                        nest: loops.last().map_or(0, |head| {
                            head.wrapping_mul(64).wrapping_add(loops.len() as u64)
                        }),
                        loops,
                        may_be_quiet: !probe.quiet_after.is_empty(),
                        edited: line.is_some_and(|line| line.edited),
                    });
                }
                by_site.push(start..all.len());
            }
            Spots {
                trace,
                all,
                by_site,
            }
        });
        Keyed {
            sides,
            keys: keys.len(),
            builds,
        }
    }
}

/// Numbers things in the order in which they are first seen.
pub fn number<T: Eq + Hash>(numbers: &mut FxHashMap<T, u32>, thing: T) -> u32 {
    let next = numbers.len() as u32;
    *numbers.entry(thing).or_insert(next)
}

fn kind_of(probe: &Probe) -> (u8, &str) {
    match &probe.kind {
        ProbeKind::Statement => (0, ""),
        ProbeKind::Call => (1, ""),
        ProbeKind::Return { .. } => (2, ""),
        ProbeKind::Mark { name, .. } => (3, name),
    }
}

fn loop_ranks(trace: &Trace) -> FxHashMap<(&str, LinkAddr), Rank> {
    let mut ranks = FxHashMap::default();
    for site in trace.sites().iter().filter(|site| !site.probes.is_empty()) {
        let rank = rank(site);
        for &head in &site.loops {
            let lowest = ranks.entry((&*site.module, head)).or_insert(rank);
            *lowest = rank.min(*lowest);
        }
    }
    ranks
}
