//! Numbers the probes of two traces, and gives one key to those that stand for the same statement.

use super::builds::BuildPairing;
use super::calls::CallSpan;
use crate::base::{LinkAddr, Pair, Side, base_name};
use crate::diff::report::model::SourceLocation;
use crate::matcher::CodeScope;
use crate::trace::raw::SiteId;
use crate::trace::{Probe, ProbeKind, Site, Trace};
use rustc_hash::FxHashMap;
use std::hash::Hash;
use std::ops::{Deref, Range};

/// Equal for a probe of one trace and its counterparts in the other. Keys count up from 0.
pub type ProbeKey = u32;

/// Where code lies in its function, such that only a loop leads to a lower rank.
pub type FlowRank = u64;

/// By reverse postorder, and then by address.
fn flow_rank(site: &Site) -> FlowRank {
    (u64::from(site.order) << 32) | (site.addr.0 & 0xffff_ffff)
}

/// A probe of a trace, with what alignment needs to know of it. It derefs to the probe.
pub struct KeyedProbe<'t> {
    probe: &'t Probe,
    pub site: &'t Site,
    /// Its index among the probes of its trace.
    pub id: u32,
    pub key: ProbeKey,
    pub rank: FlowRank,
    /// The loops around it, outermost first, each known by the lowest rank within it.
    pub loops: Box<[FlowRank]>,
    /// Equal for two probes of a function that lie in the same loops; 0 outside any.
    pub loop_nest: u64,
    /// It has a `quiet_after`. Knowing that here spares most events a look at the probe itself.
    pub may_be_quiet: bool,
    /// Its line was changed or added between two builds.
    pub is_edited: bool,
    /// Its events are not compared.
    pub is_left_out: bool,
}

impl Deref for KeyedProbe<'_> {
    type Target = Probe;

    #[inline]
    fn deref(&self) -> &Probe {
        self.probe
    }
}

impl KeyedProbe<'_> {
    /// Its source line, if the trace has that.
    pub fn source(&self) -> Option<&str> {
        self.text.as_deref()
    }

    pub fn location(&self) -> SourceLocation {
        SourceLocation::of(self.site, self.probe)
    }

    /// How far `getenv` must search depends on the whole environment. What it finds is an input.
    pub fn is_in_getenv(&self) -> bool {
        self.function.ends_with("getenv") && base_name(&self.site.module).starts_with("libc.so")
    }
}

/// One trace, with keys for its probes.
pub struct KeyedTrace<'t> {
    pub trace: &'t Trace,
    /// Set if only this call is compared.
    pub call: Option<CallSpan>,
    probes: Vec<KeyedProbe<'t>>,
    by_site: Vec<Range<usize>>,
}

impl<'t> KeyedTrace<'t> {
    #[inline]
    pub fn probes_at(&self, site: SiteId) -> &[KeyedProbe<'t>] {
        &self.probes[self.by_site[site.0 as usize].clone()]
    }

    pub fn probes(&self) -> &[KeyedProbe<'t>] {
        &self.probes
    }

    fn new(
        trace: &'t Trace,
        side: Side,
        builds: &BuildPairing<'t>,
        keys: &mut FxHashMap<(StatementIdentity<'t>, KindIdentity<'t>), ProbeKey>,
    ) -> KeyedTrace<'t> {
        let loop_ranks = loop_ranks(trace);
        let mut probes = Vec::new();
        let mut by_site = Vec::new();
        for site in trace.sites() {
            let first = probes.len();
            for probe in &site.probes {
                let paired_line = builds.line(side, site, probe);
                let statement = match paired_line {
                    Some(line) => StatementIdentity::PairedLines(line.pair),
                    None => StatementIdentity::InCommonBuild {
                        build_id: site.build_id.as_deref().unwrap_or_default(),
                        addr: site.addr,
                        function: &probe.function,
                        line: probe.line,
                    },
                };
                let rank_of_loop = |&head| loop_ranks[&(&*site.module, head)];
                let loops: Box<[FlowRank]> = site.loops.iter().map(rank_of_loop).collect();
                // Nested loops can share their lowest rank, so their number is mixed in.
                let loop_nest = match loops.last() {
                    Some(innermost) => innermost.wrapping_mul(64).wrapping_add(loops.len() as u64),
                    None => 0,
                };
                probes.push(KeyedProbe {
                    probe,
                    site,
                    id: probes.len() as u32,
                    key: intern(keys, (statement, KindIdentity::of(probe))),
                    rank: flow_rank(site),
                    loops,
                    loop_nest,
                    may_be_quiet: !probe.quiet_after.is_empty(),
                    is_edited: paired_line.is_some_and(|line| line.is_edited),
                    is_left_out: false,
                });
            }
            by_site.push(first..probes.len());
        }
        KeyedTrace {
            trace,
            call: None,
            probes,
            by_site,
        }
    }
}

/// The two traces of a comparison.
pub struct KeyedTraces<'t> {
    pub sides: Pair<KeyedTrace<'t>>,
    /// Every key is less than this.
    pub key_count: usize,
    pub builds: BuildPairing<'t>,
}

impl<'t> KeyedTraces<'t> {
    pub fn new(traces: Pair<&'t Trace>) -> KeyedTraces<'t> {
        let builds = BuildPairing::new(traces);
        let mut keys = FxHashMap::default();
        let sides = Pair::of(|side| KeyedTrace::new(traces[side], side, &builds, &mut keys));
        KeyedTraces {
            sides,
            key_count: keys.len(),
            builds,
        }
    }

    /// Leaves out the events of other code, and those outside the calls if there are any.
    pub fn narrowed(
        mut self,
        scope: &CodeScope,
        calls: Option<&Pair<CallSpan>>,
    ) -> KeyedTraces<'t> {
        for side in Side::BOTH {
            let keyed = &mut self.sides[side];
            keyed.call = calls.map(|calls| calls[side].clone());
            for (site, probes) in keyed.by_site.iter().enumerate() {
                let is_reached = keyed.call.as_ref().is_none_or(|call| call.has_site[site]);
                for probe in &mut keyed.probes[probes.clone()] {
                    probe.is_left_out =
                        !is_reached || !scope.contains(&probe.file, &probe.function);
                }
            }
        }
        self
    }

    pub fn traces(&self) -> Pair<&'t Trace> {
        self.sides.each_ref().map(|side| side.trace)
    }
}

#[derive(PartialEq, Eq, Hash)]
enum StatementIdentity<'t> {
    /// Several statements can share an address, so that alone does not name one.
    InCommonBuild {
        build_id: &'t str,
        addr: LinkAddr,
        function: &'t str,
        line: u32,
    },
    /// In builds that differ: the number of a pair of lines.
    PairedLines(usize),
}

/// A `ProbeKind` without what may differ between two builds of one program.
#[derive(PartialEq, Eq, Hash)]
enum KindIdentity<'t> {
    Statement,
    Call,
    Return,
    Mark(&'t str),
}

impl KindIdentity<'_> {
    fn of(probe: &Probe) -> KindIdentity<'_> {
        match &probe.kind {
            ProbeKind::Statement => KindIdentity::Statement,
            ProbeKind::Call => KindIdentity::Call,
            ProbeKind::Return { .. } => KindIdentity::Return,
            ProbeKind::Mark { name, .. } => KindIdentity::Mark(name),
        }
    }
}

/// Numbers things from 0, in the order in which they are first seen.
pub fn intern<T: Eq + Hash>(numbers: &mut FxHashMap<T, u32>, thing: T) -> u32 {
    let next = numbers.len() as u32;
    *numbers.entry(thing).or_insert(next)
}

/// The lowest rank of any probe within each loop, by the loop's module and head.
fn loop_ranks(trace: &Trace) -> FxHashMap<(&str, LinkAddr), FlowRank> {
    let mut ranks = FxHashMap::default();
    for site in trace.sites().iter().filter(|site| !site.probes.is_empty()) {
        let rank = flow_rank(site);
        for &head in &site.loops {
            let lowest = ranks.entry((&*site.module, head)).or_insert(rank);
            *lowest = rank.min(*lowest);
        }
    }
    ranks
}
