//! Dropping the sites that take too much of a running process's time. `attach::overhead` says when.

use super::gather;
use super::space::Purpose;
use super::tracer::Tracer;
use crate::base::{escaped, remark};
use crate::trace::note::Note;
use crate::trace::raw::SiteId;
use indexmap::IndexSet;
use rustc_hash::FxHashSet;

/// A message names so many of the functions.
const NAMED_FUNCTIONS: usize = 5;
const REASON: &str = "it took too much of the process's time";

/// To be called between stops, with the time of the run.
pub fn review(tracer: &mut Tracer, nanos: u64) {
    let Some(costs) = &mut tracer.output.costs else {
        return;
    };
    let limit = costs.limit_percent;
    let Some(excess) = costs.review(nanos) else {
        return;
    };
    let mut chosen: FxHashSet<SiteId> = excess.sites.into_iter().collect();
    chosen.retain(|site| !tracer.dropped_sites.contains(site));

    let mut functions = IndexSet::new();
    let earlier = tracer.dropped_sites.len();
    let mut affected = Vec::new();
    let mut spaces = FxHashSet::default();
    for task in tracer.others.iter() {
        if !spaces.insert(task.space.as_ptr()) {
            continue;
        }
        let mut has_any = false;
        for module in &mut task.space.borrow_mut().patcher.traps.modules {
            let mut sites = module.wanted.to_vec();
            sites.retain(|site| chosen.contains(&site.site) && !site.internal);
            for site in &sites {
                tracer.dropped_sites.insert(site.site);
                functions.extend(
                    module
                        .mapped
                        .module
                        .symbol_at(site.addr)
                        .map(|it| escaped(&it.name)),
                );
            }
            tracer.output.tally.skip(&sites, REASON);
            module.is_stale |= !sites.is_empty();
            has_any |= !sites.is_empty();
        }
        if has_any {
            affected.push(task.space.clone());
        }
    }
    if affected.is_empty() {
        return;
    }

    let mut names = Vec::from_iter(functions.iter().take(NAMED_FUNCTIONS).map(String::as_str));
    if functions.len() > NAMED_FUNCTIONS {
        names.push("others");
    }
    let reason = format!(
        "the probes took about {:.0}% of a thread's time, so {} sites are no longer traced, in {}",
        excess.percent,
        tracer.dropped_sites.len() - earlier,
        if names.is_empty() {
            "code without symbols".to_owned()
        } else {
            names.join(", ")
        },
    );
    remark(format_args!(
        "{reason}; --max-overhead is {limit}, and --engine rewrite has no limit"
    ));
    for space in affected {
        for task in tracer.others.in_space(&space) {
            let reason = reason.clone();
            tracer.output.note(task, Note::Gap { lost: 0, reason });
        }
        space.borrow_mut().request(Purpose::Refresh);
        gather::ask_others(tracer, &space);
    }
}
