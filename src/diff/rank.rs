//! Puts the findings in order, likeliest origin first, and gives them their parts in the story.
//!
//! The first difference is often innocent, so time is only the last of the things that count. Before it come whether a
//! finding stands in traced code, whether it shows the known cause, and whether anything lasting follows from it.

use super::ledger::{Entry, EntryId};
use super::report::{Cause, Certainty, ContextEntry, Finding, FindingKind, Link, Role};
use crate::trace::context::{Difference, Kind};

/// After the origin, this many other places that read its cause come before its consequences.
const OTHER_READERS: usize = 2;

/// What follows from an entry, itself included.
#[derive(Clone, Copy, Default)]
struct Reach {
    anything: bool,
    lasting: bool,
    symptom: bool,
}

pub struct Ranked {
    pub findings: Vec<Finding>,
    /// The difference in context that the origin shows.
    pub suspect: Option<usize>,
}

pub fn rank(entries: Vec<Entry>, context: &[ContextEntry], cause: Option<&Cause>) -> Ranked {
    let mut by_time: Vec<EntryId> = (0..entries.len()).collect();
    by_time.sort_by_key(|&id| (entries[id].nanos, entries[id].finding.position));
    let is_flow = |id: &&EntryId| entries[**id].finding.kind == FindingKind::Flow && !entries[**id].doubtful;
    let symptom = by_time.iter().rfind(|id| is_flow(id) && entries[**id].lasting).or(by_time.iter().rfind(is_flow));
    let symptom = symptom.or(by_time.iter().rfind(|&&id| entries[id].finding.location.is_some())).copied();
    let reach = reach(&entries, symptom);
    let shows_cause = |id: EntryId| {
        entries[id].reveals.zip(cause).is_some_and(|(index, cause)| is_part_of(&context[index].difference, cause))
    };
    let mut order = by_time.clone();
    order.sort_by_key(|&id| {
        let entry = &entries[id];
        let is_rooted = entry.reveals.is_some() || entry.on_edited_line;
        let is_innocent = cause.is_some_and(|cause| cause.confirmed) && entry.reveals.is_some() && !shows_cause(id);
        (
            entry.finding.location.is_none(),
            !shows_cause(id),
            is_innocent || entry.doubtful && !reach[id].anything,
            !(is_rooted && reach[id].symptom),
            !(reach[id].lasting
                || reach[id].symptom
                || is_rooted && (reach[id].anything || entry.finding.kind != FindingKind::Input)),
        )
    });
    let Some(&origin) = order.first() else { return Ranked { findings: Vec::new(), suspect: None } };
    let follows = descendants(&entries, origin);
    let reads_too = |id: &EntryId| {
        let entry = &entries[*id];
        let is_elsewhere =
            entry.finding.location.is_some() && entry.subject.function != entries[origin].subject.function;
        entry.reveals.is_some()
            && entry.reveals == entries[origin].reveals
            && is_elsewhere
            && entry.finding.kind == FindingKind::Input
    };
    let readers: Vec<EntryId> = by_time.iter().copied().filter(reads_too).take(OTHER_READERS).collect();
    let time = inverse(&by_time);
    order.sort_by_key(|&id| match () {
        _ if id == origin => (0, 0),
        _ if readers.contains(&id) => (1, 0),
        _ if follows[id] && entries[id].finding.location.is_some() => (2, time[id]),
        _ => (3, 0),
    });
    let later = || by_time[time[origin]..].iter().filter(is_flow);
    let turning_point =
        later().find(|&&id| follows[id] && entries[id].lasting).or(later().find(|&&id| entries[id].lasting));
    let turning_point = turning_point.or(later().next()).copied();
    let roles = [
        (Role::Origin, Some(origin)),
        (Role::TurningPoint, turning_point),
        (Role::Symptom, symptom.filter(|&id| time[id] >= time[origin])),
    ];
    let suspect = entries[origin].reveals.or_else(|| by_time.iter().find_map(|&id| entries[id].reveals));
    let places = inverse(&order);
    let link = |id: EntryId| link(&entries[id], context, cause.filter(|_| shows_cause(id)), &places);
    let findings = order.iter().map(|&id| Finding {
        roles: roles.iter().filter(|(_, holder)| *holder == Some(id)).map(|(role, _)| *role).collect(),
        follows: link(id),
        ..entries[id].finding.clone()
    });
    Ranked { findings: findings.collect(), suspect }
}

fn inverse(order: &[EntryId]) -> Vec<usize> {
    let mut places = vec![0; order.len()];
    order.iter().enumerate().for_each(|(place, &id)| places[id] = place);
    places
}

pub fn is_part_of(difference: &Difference, cause: &Cause) -> bool {
    let is = |kind: Kind, name: &str| {
        let is_same_file =
            || kind == Kind::File && (name.ends_with(&difference.name) || difference.name.ends_with(name));
        kind == difference.kind && (name == difference.name || is_same_file())
    };
    is(cause.kind, &cause.name) || cause.with.iter().any(|other| is(other.kind, &other.name))
}

fn reach(entries: &[Entry], symptom: Option<EntryId>) -> Vec<Reach> {
    let mut reach = vec![Reach::default(); entries.len()];
    for (id, entry) in entries.iter().enumerate().rev() {
        reach[id].lasting |= entry.lasting && !entry.doubtful;
        reach[id].symptom |= symptom == Some(id);
        let own = reach[id];
        for reason in &entry.reasons {
            let earlier = &mut reach[reason.from];
            earlier.anything |= !entry.doubtful || own.anything;
            earlier.lasting |= own.lasting;
            earlier.symptom |= own.symptom;
        }
    }
    reach
}

fn descendants(entries: &[Entry], origin: EntryId) -> Vec<bool> {
    let mut follows = vec![false; entries.len()];
    for (id, entry) in entries.iter().enumerate().skip(origin) {
        follows[id] = id == origin || entry.reasons.iter().any(|reason| follows[reason.from]);
    }
    follows
}

/// `cause` is given if the entry shows it.
fn link(entry: &Entry, context: &[ContextEntry], cause: Option<&Cause>, places: &[usize]) -> Option<Link> {
    let from_context = entry.reveals.map(|index| {
        let Difference { kind, name, .. } = &context[index].difference;
        let certainty =
            if cause.is_some_and(|cause| cause.confirmed) { Certainty::Confirmed } else { Certainty::Observed };
        let subject = kind.phrase(name);
        let verb = if entry.finding.kind == FindingKind::Input { "it asks about" } else { "it holds" };
        Link { finding: None, certainty, reason: format!("{verb} {subject}") }
    });
    let from_finding = entry.reasons.first().map(|reason| Link {
        finding: Some(places[reason.from]),
        certainty: reason.certainty,
        reason: reason.why.to_owned(),
    });
    from_context.or(from_finding)
}

impl Ranked {
    /// Keeps the first findings, and those that have a part in the story.
    pub fn truncate(&mut self, len: usize) {
        let rest = self.findings.split_off(len);
        self.findings.extend(rest.into_iter().filter(|finding| !finding.roles.is_empty()));
        for finding in &mut self.findings {
            finding.follows.take_if(|link| link.finding.is_some_and(|index| index >= len));
        }
    }
}
