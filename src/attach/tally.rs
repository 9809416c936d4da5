//! The account of how the sites of a run were served.

use crate::probe::Armed;
use crate::trace::{Service, raw::SiteId};
use std::collections::{BTreeMap, BTreeSet};

#[derive(Default)]
pub struct Tally {
    /// The engine's name, once it has met a process.
    pub engine: Option<&'static str>,
    fallbacks: SitesByReason,
    skipped: SitesByReason,
    warnings: Vec<String>,
}

impl Tally {
    /// Counts sites that are served by traps although the engine is `rewrite`.
    pub fn fall_back(&mut self, sites: &[Armed], reason: &str) {
        self.fallbacks.add(sites, reason);
    }

    /// Counts sites that are not probed.
    pub fn skip(&mut self, sites: &[Armed], reason: &str) {
        self.skipped.add(sites, reason);
    }

    /// Keeps a warning for the end of the run, once however often it is given.
    pub fn warn(&mut self, warning: String) {
        if !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }

    /// The account as a trace stores it. `inputs` says whether system calls were recorded.
    pub fn into_service(self, inputs: bool) -> Service {
        Service {
            engines: self.engine.into_iter().map(String::from).collect(),
            fallbacks: self.fallbacks.counts(),
            skipped: self.skipped.counts(),
            inputs,
            warnings: self.warnings,
        }
    }
}

/// A site is counted once, however many processes have it.
#[derive(Default)]
struct SitesByReason(BTreeMap<String, BTreeSet<SiteId>>);

impl SitesByReason {
    fn add(&mut self, sites: &[Armed], reason: &str) {
        let visible = sites.iter().filter(|site| !site.internal);
        let ids: Vec<SiteId> = visible.map(|site| site.site).collect();
        if !ids.is_empty() {
            self.0.entry(reason.to_owned()).or_default().extend(ids);
        }
    }

    fn counts(self) -> BTreeMap<String, u64> {
        let mut counts = BTreeMap::new();
        for (reason, sites) in self.0 {
            counts.insert(reason, sites.len() as u64);
        }
        counts
    }
}
