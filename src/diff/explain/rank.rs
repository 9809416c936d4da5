//! Puts the findings in order, likeliest origin first, and gives them their parts in the story.
//!
//! The first difference is often innocent, so time is only the last of the things that count. First a suspect is
//! chosen among the differences in context, unless the cause is known. The origin is then the first finding that shows
//! the suspect, or that comes after the program first read it and has consequences. Without a suspect it is the first
//! from which something lasting follows.

use crate::diff::ledger::{Entry, EntryId};
use crate::diff::report::model::{
    Cause, Certainty, ContextEntry, Finding, FindingKind, Link, Role,
};
use crate::trace::context::{Difference, Kind};

/// After the origin come this many other functions that read its cause, then the turning point, then the rest.
const OTHER_READERS: usize = 2;

/// What follows from an entry, itself included.
#[derive(Clone, Copy, Default)]
struct Reach {
    /// Any other finding that is not doubtful.
    anything: bool,
    lasting: bool,
    symptom: bool,
}

pub struct Ranked {
    pub findings: Vec<Finding>,
    pub cause: Option<Cause>,
}

struct Story<'a> {
    entries: &'a [Entry],
    context: &'a [ContextEntry],
    by_time: Vec<EntryId>,
    /// By entry, its place in `by_time`.
    time: Vec<usize>,
    symptom: Option<EntryId>,
    reach: Vec<Reach>,
    cause: Option<Cause>,
}

pub fn rank(entries: &[Entry], context: &[ContextEntry], cause: Option<&Cause>) -> Ranked {
    let mut story = Story::new(entries, context);
    story.cause = cause.cloned().or_else(|| story.suspect());
    let order = story.order();
    let (places, roles) = (
        inverse(&order),
        order.first().map(|&origin| story.roles(origin)),
    );
    let findings = order.iter().map(|&id| Finding {
        roles: roles
            .iter()
            .flatten()
            .filter(|(_, holder)| *holder == Some(id))
            .map(|(role, _)| *role)
            .collect(),
        follows: link(
            &entries[id],
            context,
            story.cause.as_ref().filter(|_| story.shows_cause(id)),
            &places,
        ),
        ..entries[id].finding.clone()
    });
    Ranked {
        findings: findings.collect(),
        cause: story.cause,
    }
}

impl<'a> Story<'a> {
    fn new(entries: &'a [Entry], context: &'a [ContextEntry]) -> Story<'a> {
        let mut by_time: Vec<EntryId> = (0..entries.len()).collect();
        by_time.sort_by_key(|&id| (entries[id].nanos, entries[id].finding.position));
        let last =
            |holds: fn(&Entry) -> bool| by_time.iter().copied().rfind(|&id| holds(&entries[id]));
        let symptom = last(|entry| is_branch(entry) && entry.lasting)
            .or(last(is_branch))
            .or(last(is_placed));
        Story {
            entries,
            context,
            time: inverse(&by_time),
            by_time,
            symptom,
            reach: reach(entries, symptom),
            cause: None,
        }
    }

    /// A difference that was read to no lasting effect is a suspect only if there is no better.
    fn suspect(&self) -> Option<Cause> {
        let revealing = self
            .by_time
            .iter()
            .filter(|&&id| self.entries[id].reveals.is_some());
        let &id = revealing.min_by_key(|&&id| {
            (
                !self.reach[id].symptom,
                !self.reach[id].lasting,
                !self.reach[id].anything,
            )
        })?;
        let is_only_one = self
            .context
            .iter()
            .filter(|entry| entry.read || entry.difference.kind != Kind::Fd)
            .count()
            == 1;
        let has_rival = self.reach.iter().any(|reach| reach.lasting)
            && !self.reach[id].lasting
            && !self.reach[id].symptom;
        let Difference { kind, name, .. } = &self.context[self.entries[id].reveals?].difference;
        (is_only_one || !has_rival).then(|| Cause {
            kind: *kind,
            name: name.clone(),
            confirmed: false,
            with: Vec::new(),
        })
    }

    fn shows_cause(&self, id: EntryId) -> bool {
        let shown = self.entries[id]
            .reveals
            .map(|index| &self.context[index].difference);
        shown
            .zip(self.cause.as_ref())
            .is_some_and(|(difference, cause)| is_part_of(difference, cause))
    }

    /// By entry, whether it is one of these, or follows from one.
    fn descendants(&self, is_root: impl Fn(EntryId) -> bool) -> Vec<bool> {
        let mut follows = vec![false; self.entries.len()];
        for (id, entry) in self.entries.iter().enumerate() {
            follows[id] = is_root(id) || entry.reasons.iter().any(|reason| follows[reason.from]);
        }
        follows
    }

    fn by_likelihood(&self) -> Vec<EntryId> {
        let first_read = self.by_time.iter().position(|&id| self.shows_cause(id));
        let is_innocent = self.descendants(|id| {
            self.cause.is_some() && self.entries[id].reveals.is_some() && !self.shows_cause(id)
        });
        let mut order = self.by_time.clone();
        order.sort_by_key(|&id| {
            let (entry, reach) = (&self.entries[id], self.reach[id]);
            let matters = reach.lasting || reach.symptom;
            let is_in_wake = first_read.is_some_and(|read| self.time[id] > read)
                && !is_innocent[id]
                && entry.doubt.is_none();
            let is_promising = self.shows_cause(id) || is_in_wake && (matters || reach.anything);
            let otherwise = (
                is_innocent[id] || entry.doubt.is_some() && !reach.anything,
                !(entry.on_edited_line && matters),
                !matters,
            );
            (!is_placed(entry), (!is_promising).then_some(otherwise))
        });
        order
    }

    fn order(&self) -> Vec<EntryId> {
        let mut order = self.by_likelihood();
        let Some(&origin) = order.first() else {
            return order;
        };
        let mut readers = vec![origin];
        for &id in self
            .by_time
            .iter()
            .filter(|&&id| self.shows_cause(id) && is_placed(&self.entries[id]))
        {
            let is_elsewhere = |&other: &EntryId| {
                self.entries[other].subject.function != self.entries[id].subject.function
            };
            if readers.len() <= OTHER_READERS
                && self.entries[id].finding.kind == FindingKind::Input
                && readers.iter().all(is_elsewhere)
            {
                readers.push(id);
            }
        }
        let follows = self.descendants(|id| id == origin);
        readers.extend(
            self.turning_point(origin)
                .filter(|&id| follows[id] && is_placed(&self.entries[id])),
        );
        order.sort_by_key(
            |&id| match readers.iter().position(|&reader| reader == id) {
                Some(place) => (0, place),
                None if follows[id] && is_placed(&self.entries[id]) => (1, self.time[id]),
                None => (2, 0),
            },
        );
        order
    }

    fn turning_point(&self, origin: EntryId) -> Option<EntryId> {
        let follows = self.descendants(|id| id == origin);
        let later = self.by_time[self.time[origin]..]
            .iter()
            .copied()
            .filter(|&id| is_branch(&self.entries[id]));
        later.min_by_key(|&id| (!self.entries[id].lasting, !follows[id]))
    }

    fn roles(&self, origin: EntryId) -> [(Role, Option<EntryId>); 3] {
        let symptom = self
            .symptom
            .filter(|&id| self.time[id] >= self.time[origin]);
        [
            (Role::Origin, Some(origin)),
            (Role::TurningPoint, self.turning_point(origin)),
            (Role::Symptom, symptom),
        ]
    }
}

fn is_placed(entry: &Entry) -> bool {
    entry.finding.location.is_some()
}

fn is_branch(entry: &Entry) -> bool {
    entry.finding.kind == FindingKind::Flow && entry.doubt.is_none() && !entry.is_indirect
}

fn inverse(order: &[EntryId]) -> Vec<usize> {
    let mut places = vec![0; order.len()];
    order
        .iter()
        .enumerate()
        .for_each(|(place, &id)| places[id] = place);
    places
}

pub fn is_part_of(difference: &Difference, cause: &Cause) -> bool {
    let is = |kind: Kind, name: &str| {
        let is_same =
            |path: &str| path.ends_with(&difference.name) || difference.name.ends_with(path);
        // A file that is there in one run only also shows in the listing of its folder.
        let folder = name
            .rsplit_once('/')
            .map(|(folder, _)| folder)
            .filter(|folder| !folder.is_empty());
        let is_same_file = || kind == Kind::File && (is_same(name) || folder.is_some_and(is_same));
        kind == difference.kind && (name == difference.name || is_same_file())
    };
    is(cause.kind, &cause.name) || cause.with.iter().any(|other| is(other.kind, &other.name))
}

fn reach(entries: &[Entry], symptom: Option<EntryId>) -> Vec<Reach> {
    let mut reach = vec![Reach::default(); entries.len()];
    for (id, entry) in entries.iter().enumerate().rev() {
        reach[id].lasting |= entry.lasting && entry.doubt.is_none();
        reach[id].symptom |= symptom == Some(id);
        let own = reach[id];
        for reason in &entry.reasons {
            let earlier = &mut reach[reason.from];
            earlier.anything |= entry.doubt.is_none() || own.anything;
            earlier.lasting |= own.lasting;
            earlier.symptom |= own.symptom;
        }
    }
    reach
}

/// `cause` is given if the entry shows it.
fn link(
    entry: &Entry,
    context: &[ContextEntry],
    cause: Option<&Cause>,
    places: &[usize],
) -> Option<Link> {
    let from_context = entry.reveals.map(|index| {
        let Difference { kind, name, .. } = &context[index].difference;
        let certainty = if cause.is_some_and(|cause| cause.confirmed) {
            Certainty::Confirmed
        } else {
            Certainty::Observed
        };
        let subject = kind.phrase(name);
        let verb = if entry.finding.kind == FindingKind::Input {
            "it asks about"
        } else {
            "it holds"
        };
        Link {
            finding: None,
            certainty,
            reason: format!("{verb} {subject}"),
        }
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
        self.findings
            .extend(rest.into_iter().filter(|finding| !finding.roles.is_empty()));
        for finding in &mut self.findings {
            finding
                .follows
                .take_if(|link| link.finding.is_some_and(|index| index >= len));
        }
    }
}

#[test]
fn the_listing_of_a_folder_shows_a_file_that_is_the_cause() {
    let cause = Cause {
        kind: Kind::File,
        name: "lib/libz.so".into(),
        confirmed: false,
        with: Vec::new(),
    };
    let shows = |name: &str| {
        is_part_of(
            &Difference {
                kind: Kind::File,
                name: name.into(),
                good: None,
                bad: None,
            },
            &cause,
        )
    };
    assert_eq!(
        ["/opt/app/lib/libz.so", "/opt/app/lib", "/opt/app/etc"].map(shows),
        [true, true, false]
    );
}
