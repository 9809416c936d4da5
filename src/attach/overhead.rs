//! How much of a running process's time the probes take, under `--engine auto`.
//!
//! Hits are counted, and each is taken to cost what the benchmarks have measured for its kind. What counts is the
//! thread that loses most. Past the limit, uprobes give way to the rewrite engine. That one drops its most expensive
//! sites. Unless the user has set a limit, it does so only for traps: its stubs are the cheapest way that we have.

use super::run::Options;
use super::tally::Tally;
use super::target::catching::TaskNumbers;
use crate::probe::{Engine, Root};
use crate::trace::raw::{SiteId, TaskId};
use crate::trace::shadow::ChangeBatch;
use rustc_hash::FxHashMap;
use std::time::Instant;

/// A service that has lost a fifth of its time is slower, and still does its work.
pub const DEFAULT_PERCENT: f64 = 20.0;
/// Short enough that a busy process hardly notices, and long enough that one request does not count as load.
const WINDOW_NANOS: u64 = 250_000_000;

/// In a virtual machine, with the single step that most instructions need.
const UPROBE_NANOS: u64 = 3_000;
const TRAP_NANOS: u64 = 20_000;
const STUB_NANOS: u64 = 5;
const CAPTURED_WORD_NANOS: u64 = 2;

/// What the uprobe engine leaves to the supervisor.
pub struct Handover {
    /// Time 0 of the run.
    pub began: Instant,
    pub pids: Vec<i32>,
    pub task_numbers: TaskNumbers,
    pub tally: Tally,
}

/// A window in which the probes have taken too much.
pub struct Excess {
    pub percent: f64,
    /// The fewest sites without which they would not have.
    pub sites: Vec<SiteId>,
}

/// The costs in the current window.
pub struct ProbeCosts {
    pub limit_percent: f64,
    pub is_users_limit: bool,
    /// `None` until the first review.
    window_start: Option<u64>,
    by_task: FxHashMap<TaskId, u64>,
    by_site: FxHashMap<SiteId, u64>,
}

impl ProbeCosts {
    /// `None` if the user has named an engine, or if the target starts under our eyes and has no limit.
    pub fn of_run(options: &Options) -> Option<ProbeCosts> {
        let target = &options.target;
        let is_running = match &target.root {
            Some(Root::Command(_)) => false,
            Some(Root::Pids(_)) => target.names.is_empty(),
            None => target.running || target.names.is_empty(),
        };
        if options.engine != Engine::Auto || !is_running && options.max_overhead.is_none() {
            return None;
        }
        Some(ProbeCosts {
            limit_percent: options.max_overhead.unwrap_or(DEFAULT_PERCENT),
            is_users_limit: options.max_overhead.is_some(),
            window_start: None,
            by_task: FxHashMap::default(),
            by_site: FxHashMap::default(),
        })
    }

    pub fn add_uprobe(&mut self, task: TaskId) {
        *self.by_task.entry(task).or_default() += UPROBE_NANOS;
    }

    pub fn add_trap(&mut self, task: TaskId, site: SiteId) {
        *self.by_task.entry(task).or_default() += TRAP_NANOS;
        *self.by_site.entry(site).or_default() += TRAP_NANOS;
    }

    pub fn add_stubs(&mut self, task: TaskId, batch: &mut ChangeBatch) {
        if !self.is_users_limit {
            return;
        }
        let of_task = self.by_task.entry(task).or_default();
        batch.preview(|site, captured_words| {
            let nanos = STUB_NANOS + CAPTURED_WORD_NANOS * captured_words as u64;
            *of_task += nanos;
            *self.by_site.entry(site).or_default() += nanos;
        });
    }

    /// To be called often, with the time of the run. It has a result only at the end of a window.
    pub fn review(&mut self, nanos: u64) -> Option<Excess> {
        let window = nanos.saturating_sub(*self.window_start.get_or_insert(nanos));
        if window < WINDOW_NANOS {
            return None;
        }
        self.window_start = Some(nanos);
        let worst = self
            .by_task
            .drain()
            .map(|(_, cost)| cost)
            .max()
            .unwrap_or(0);
        let mut sites = Vec::from_iter(self.by_site.drain());
        // The costs are estimates, and may come to more than the whole.
        let percent = (100.0 * worst as f64 / window as f64).min(99.0);
        if percent <= self.limit_percent {
            return None;
        }
        // A thread spends the time that it gets back on more hits, so what counts is the cost beside its own work.
        let beside_work = |percent: f64| percent / (100.0 - percent);
        let all: u64 = sites.iter().map(|&(_, cost)| cost).sum();
        let affordable = all as f64 * beside_work(self.limit_percent) / beside_work(percent);
        sites.sort_unstable_by_key(|&(site, cost)| (cost, site));
        let mut kept = 0;
        sites.retain(|&(_, cost)| {
            kept += cost;
            kept as f64 > affordable
        });
        Some(Excess {
            percent,
            sites: sites.iter().rev().map(|&(site, _)| site).collect(),
        })
    }
}

#[test]
fn the_fewest_sites_are_dropped_that_leave_the_thread_its_share() {
    let options = Options {
        max_overhead: Some(10.0),
        ..Options::default()
    };
    let mut costs = ProbeCosts::of_run(&options).unwrap();
    let mut window = |end: u64, hits: [u64; 3]| {
        for (site, count) in (0..).zip(hits) {
            for _ in 0..count {
                costs.add_trap(TaskId(0), SiteId(site));
            }
        }
        costs.review(end * WINDOW_NANOS).map(|excess| excess.sites)
    };
    assert_eq!(window(0, [0, 0, 0]), None);
    assert_eq!(window(1, [400, 400, 400]), None);
    assert_eq!(window(2, [100, 5_000, 500]), Some(vec![SiteId(1)]));
    assert_eq!(
        window(3, [10, 9_000, 1_000]),
        Some(vec![SiteId(1), SiteId(2)])
    );
}
