//! What is done when uprobes take too much of a running process's time. `attach::overhead` says when.

use super::tracker::ProcessTracker;
use crate::arch;
use crate::base::monotonic_nanos;
use crate::base::remark;

/// Why the engine lets go of a target that runs on.
#[derive(Clone, Copy, PartialEq)]
pub enum Departure {
    /// The rewrite engine takes over.
    ToRewrite,
    ForGood,
}

/// To be called often. If the engine is to let go, this has said so.
pub fn review(tracker: &mut ProcessTracker) -> Option<Departure> {
    let costs = tracker.events.costs.as_mut()?;
    let excess = costs.review(tracker.events.timebase.nanos(monotonic_nanos()))?;
    let is_users_limit = costs.is_users_limit;
    let cost = format!(
        "uprobes took about {:.0}% of a thread's time",
        excess.percent
    );
    if can_be_rewritten(tracker) {
        remark(format_args!(
            "{cost}, so the rewrite engine takes over, after a gap; --engine uprobe would stay"
        ));
        tracker.departure_reason = Some(format!("{cost}, so the rewrite engine took over"));
        return Some(Departure::ToRewrite);
    }
    if is_users_limit {
        let reason =
            format!("{cost}, which is over --max-overhead, and no other engine can serve it");
        tracker
            .events
            .tally
            .warn(format!("{reason}; select fewer lines"));
        tracker.departure_reason = Some(reason);
        return Some(Departure::ForGood);
    }
    remark(format_args!(
        "warning: {cost}, and no other engine can serve it; select fewer lines, or set --max-overhead"
    ));
    tracker.events.costs = None;
    None
}

/// Whether ptrace is to be had for all processes, and their functions can be copied.
fn can_be_rewritten(tracker: &ProcessTracker) -> bool {
    let mut traced = tracker
        .processes
        .values()
        .filter(|process| process.traced.is_some());
    tracker.holder.is_some()
        && traced.all(|process| {
            process.held && !arch::has_shadow_stack(process.pid) && !process.runs_go()
        })
}
