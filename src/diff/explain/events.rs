//! Gives findings the numbers of their events, by which `show` and `view` find them.

use crate::base::{Pair, Side, base_name, escaped};
use crate::diff::report::model::{Finding, FindingRole, Report};
use crate::trace::{Event, EventPosition, EventSearch, Probe, Trace};

/// It may be called again once findings have been added.
pub fn cite_events(report: &mut Report, traces: Pair<&Trace>) {
    let crash = report.crash.as_ref().map(|it| (it.line, it.position));
    for &index in &report.chain {
        let finding = &mut report.findings[index];
        if finding.events.any(Option::is_some) {
            continue;
        }
        // A link that was found among the instructions is not tied to any one hit of its line.
        finding.events = Pair::of(|side| only_event_at(finding, side, traces[side]));
        if let Some((line, Some(position))) = crash
            && finding.roles.contains(&FindingRole::Symptom)
            && finding.line_in(Side::Bad) == line
        {
            finding.events.bad = Some(position);
        }
    }
    for side in Side::BOTH {
        let mut cited = Vec::new();
        for finding in &mut report.findings {
            let number = Pair::new(&mut finding.event, &mut finding.bad_event).into_side(side);
            cited.extend(finding.events[side].map(|position| (position, number)));
        }
        if let Some(crash) = report.crash.as_mut().filter(|_| side == Side::Bad) {
            cited.extend(crash.position.map(|position| (position, &mut crash.event)));
        }
        let positions: Vec<EventPosition> = cited.iter().map(|&(position, _)| position).collect();
        for ((_, slot), number) in cited.into_iter().zip(traces[side].numbers(&positions)) {
            *slot = Some(number);
        }
    }
}

/// The event at a finding's line, if the run has just one there.
fn only_event_at(finding: &Finding, side: Side, trace: &Trace) -> Option<EventPosition> {
    let (line, file) = (
        finding.line_in(side)?,
        base_name(&finding.location.as_ref()?.file),
    );
    let is_there = |probe: &Probe| probe.line == line && escaped(base_name(&probe.file)) == file;
    let is_event_there = |event: &Event| event.fired().is_some_and(|it| is_there(it.probe));
    let sites = trace.sites_where(|_, probe| is_there(probe));
    let mut only = None;
    for task in trace.tasks() {
        let mut cursor = trace.cursor(task);
        let mut from = 0;
        while let Some(found) =
            cursor.first(&EventSearch::new(from..u64::MAX, sites), is_event_there)
        {
            if only.replace(found).is_some() {
                return None;
            }
            from = found.index + 1;
        }
    }
    only
}
