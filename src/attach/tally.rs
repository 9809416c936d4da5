//! The account of how the sites of a run were served.

use crate::probe::Armed;
use crate::trace::{Service, raw::SiteId};
use std::collections::{BTreeMap, BTreeSet};

/// A site is counted once, however many processes have it.
#[derive(Default)]
pub struct Tally {
    pub engine: Option<&'static str>,
    fallbacks: BTreeMap<String, BTreeSet<SiteId>>,
    skipped: BTreeMap<String, BTreeSet<SiteId>>,
    warnings: Vec<String>,
}

impl Tally {
    pub fn fall_back(&mut self, sites: &[Armed], reason: &str) {
        count(&mut self.fallbacks, sites, reason);
    }

    pub fn skip(&mut self, sites: &[Armed], reason: &str) {
        count(&mut self.skipped, sites, reason);
    }

    pub fn warn(&mut self, warning: String) {
        if !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }

    pub fn into_service(self, inputs: bool) -> Service {
        let sizes = |by_reason: BTreeMap<String, BTreeSet<SiteId>>| {
            by_reason
                .into_iter()
                .map(|(reason, sites)| (reason, sites.len() as u64))
                .collect()
        };
        Service {
            engines: self.engine.into_iter().map(String::from).collect(),
            fallbacks: sizes(self.fallbacks),
            skipped: sizes(self.skipped),
            inputs,
            warnings: self.warnings,
        }
    }
}

fn count(by_reason: &mut BTreeMap<String, BTreeSet<SiteId>>, sites: &[Armed], reason: &str) {
    let mut ids = sites
        .iter()
        .filter(|site| !site.internal)
        .map(|site| site.site)
        .peekable();
    if ids.peek().is_some() {
        by_reason.entry(reason.to_owned()).or_default().extend(ids);
    }
}
