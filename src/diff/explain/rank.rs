//! Puts the findings in order, likeliest origin first, and gives them their parts in the story.
//!
//! The first difference is often innocent, so time is only the last of the things that count. First
//! a suspect is chosen among the differences in context, unless the cause is known. The origin is
//! then the first finding that shows the suspect, or that comes after the program first read it and
//! has consequences. Without a suspect it is the first from which something lasting follows.
//!
//! The *symptom* is the last branch that lasts, or failing that the last branch or the last
//! finding. If a thread has crashed, only its own findings count: the others end wherever they happen
//! to be. The *turning point* is the first branch after the origin, with preference for one that
//! lasts and then for one that follows from the origin. Links point backwards only, so what follows
//! from a finding is worked out in one pass.

use crate::base::base_name;
use crate::diff::finding::{DraftFinding, FindingId, ValueKinds};
use crate::diff::report::model::{
    Cause, Certainty, ContextEntry, Finding, FindingKind, FindingLink, FindingRole,
};
use crate::dwarf::is_runtime_name;
use crate::trace::context::{ContextItem, ContextKind, is_same_path};

/// After the origin come this many other functions that read its cause, then the turning point,
/// then the rest.
const OTHER_READERS: usize = 2;

/// A value among this many of the first findings is taken to follow from the origin.
const LEADING_FINDINGS: usize = 5;

/// What follows from a finding, itself included.
#[derive(Clone, Copy, Default)]
struct Consequences {
    /// Any other finding that is not doubtful.
    anything: bool,
    lasting: bool,
    symptom: bool,
}

/// How likely a finding is to be the origin. Earlier variants rank first, and `false` before
/// `true`.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Promise {
    ShowsOrFollowsCause,
    Other {
        /// It follows from a difference in context that is not the cause, or looks like noise and
        /// has no consequences.
        is_doubtful: bool,
        is_not_an_edit_that_matters: bool,
        /// Neither the symptom nor anything lasting follows from it.
        does_not_matter: bool,
    },
}

pub struct Ranked {
    pub findings: Vec<Finding>,
    pub cause: Option<Cause>,
}

struct Ranking<'a> {
    drafts: &'a [DraftFinding],
    context: &'a [ContextEntry],
    by_time: Vec<FindingId>,
    /// By finding, its place in `by_time`.
    time: Vec<usize>,
    symptom: Option<FindingId>,
    reach: Vec<Consequences>,
    cause: Option<Cause>,
    /// Two calls of one function are compared. The structures that they are given always differ in
    /// counters and times, and whatever passes those on seems to follow from them.
    are_calls: bool,
}

/// `crashed` is the label of the task that faulted in the bad run.
pub fn rank(
    drafts: &[DraftFinding],
    context: &[ContextEntry],
    cause: Option<&Cause>,
    crashed: Option<&str>,
    are_calls: bool,
) -> Ranked {
    let mut ranking = Ranking::new(drafts, context, crashed, are_calls);
    ranking.cause = cause.cloned().or_else(|| ranking.suspect());
    let order = ranking.order();
    let (places, roles) = (
        inverse(&order),
        order.first().map(|&origin| ranking.roles(origin)),
    );
    let findings = order.iter().map(|&id| Finding {
        roles: roles
            .iter()
            .flatten()
            .filter(|(_, holder)| *holder == Some(id))
            .map(|(role, _)| *role)
            .collect(),
        follows: link(
            &drafts[id],
            context,
            ranking.cause.as_ref().filter(|_| ranking.shows_cause(id)),
            &places,
        ),
        ..drafts[id].finding.clone()
    });
    Ranked {
        findings: findings.collect(),
        cause: ranking.cause,
    }
}

impl<'a> Ranking<'a> {
    fn new(
        drafts: &'a [DraftFinding],
        context: &'a [ContextEntry],
        crashed: Option<&str>,
        are_calls: bool,
    ) -> Ranking<'a> {
        let mut by_time: Vec<FindingId> = (0..drafts.len()).collect();
        by_time.sort_by_key(|&id| (drafts[id].nanos, drafts[id].finding.position));
        let crashed = crashed.filter(|&task| {
            drafts
                .iter()
                .any(|it| it.finding.task == task && is_placed(it))
        });
        let mut candidates = by_time.clone();
        candidates.retain(|&id| crashed.is_none_or(|task| drafts[id].finding.task == task));
        let last = |holds: fn(&DraftFinding) -> bool| {
            candidates.iter().copied().rfind(|&id| holds(&drafts[id]))
        };
        let symptom = last(|draft| is_branch(draft) && draft.lasting)
            .or(last(is_branch))
            .or(last(is_placed));
        Ranking {
            drafts,
            context,
            time: inverse(&by_time),
            by_time,
            symptom,
            reach: consequences(drafts, symptom),
            cause: None,
            are_calls,
        }
    }

    /// A difference that was read to no lasting effect is a suspect only if there is no better.
    fn suspect(&self) -> Option<Cause> {
        let revealing = self
            .by_time
            .iter()
            .filter(|&&id| self.drafts[id].reveals.is_some());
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
            .filter(|it| it.read || it.item.kind() != ContextKind::Fd)
            .count()
            == 1;
        let has_rival = self.reach.iter().any(|reach| reach.lasting)
            && !self.reach[id].lasting
            && !self.reach[id].symptom;
        if has_rival && !is_only_one {
            return None;
        }
        let item = &self.context[self.drafts[id].reveals?].item;
        Some(Cause::suspected(item.clone()))
    }

    fn shows_cause(&self, id: FindingId) -> bool {
        let shown = self.drafts[id]
            .reveals
            .map(|index| &self.context[index].item);
        shown
            .zip(self.cause.as_ref())
            .is_some_and(|(item, cause)| is_part_of(item, cause))
    }

    /// By finding, whether it is one of these, or follows from one.
    fn descendants(&self, is_root: impl Fn(FindingId) -> bool) -> Vec<bool> {
        let mut follows = vec![false; self.drafts.len()];
        for (id, draft) in self.drafts.iter().enumerate() {
            follows[id] = is_root(id) || draft.reasons.iter().any(|reason| follows[reason.from]);
        }
        follows
    }

    fn by_likelihood(&self) -> Vec<FindingId> {
        let first_read = self.by_time.iter().position(|&id| self.shows_cause(id));
        let is_innocent = self.descendants(|id| {
            self.cause.is_some() && self.drafts[id].reveals.is_some() && !self.shows_cause(id)
        });
        let mut places = self
            .drafts
            .iter()
            .filter_map(|it| it.finding.location.as_ref());
        let has_own_lines = places.any(|place| !is_runtime_name(base_name(&place.module)));
        let has_placed_reader =
            (0..self.drafts.len()).any(|id| self.shows_cause(id) && is_placed(&self.drafts[id]));
        let is_proved = self.cause.as_ref().is_some_and(|cause| cause.confirmed);
        let mut order = self.by_time.clone();
        order.sort_by_key(|&id| {
            let (draft, reach) = (&self.drafts[id], self.reach[id]);
            let matters = reach.lasting || reach.symptom;
            let follows_first_read = first_read.is_some_and(|read| self.time[id] > read)
                && !is_innocent[id]
                && draft.doubt.is_none();
            let is_promising =
                self.shows_cause(id) || (follows_first_read && (matters || reach.anything));
            let promise = if is_promising {
                Promise::ShowsOrFollowsCause
            } else {
                Promise::Other {
                    is_doubtful: is_innocent[id]
                        || (draft.doubt.is_some() && (self.are_calls || !reach.anything)),
                    is_not_an_edit_that_matters: !(draft.on_edited_line && matters),
                    does_not_matter: !matters,
                }
            };
            // The C library's lines only report a call that has failed, or what the program has made of a cause
            // that it has read itself.
            let has_failed = draft.kinds.covers(ValueKinds::MINUS_ONE);
            let says_more_than_lines = self.shows_cause(id)
                && !has_own_lines
                && (has_failed || is_proved && !has_placed_reader);
            (!(is_placed(draft) || says_more_than_lines), promise)
        });
        order
    }

    /// The origin, other readers of its cause, the turning point, what else follows from the origin
    /// in time order, and then the rest by likelihood.
    fn order(&self) -> Vec<FindingId> {
        let mut order = self.by_likelihood();
        let Some(&origin) = order.first() else {
            return order;
        };
        let mut readers = vec![origin];
        for &id in self
            .by_time
            .iter()
            .filter(|&&id| self.shows_cause(id) && is_placed(&self.drafts[id]))
        {
            let is_elsewhere = |&other: &FindingId| {
                self.drafts[other].key.function != self.drafts[id].key.function
            };
            if readers.len() <= OTHER_READERS
                && self.drafts[id].finding.kind == FindingKind::Input
                && readers.iter().all(is_elsewhere)
            {
                readers.push(id);
            }
        }
        let follows = self.descendants(|id| id == origin);
        readers.extend(
            self.turning_point(origin)
                .filter(|&id| follows[id] && is_placed(&self.drafts[id])),
        );
        order.sort_by_key(
            |&id| match readers.iter().position(|&reader| reader == id) {
                Some(place) => (0, place),
                None if follows[id] && is_placed(&self.drafts[id]) => (1, self.time[id]),
                None => (2, 0),
            },
        );
        order
    }

    fn turning_point(&self, origin: FindingId) -> Option<FindingId> {
        let follows = self.descendants(|id| id == origin);
        let later = self.by_time[self.time[origin]..]
            .iter()
            .copied()
            .filter(|&id| is_branch(&self.drafts[id]));
        later.min_by_key(|&id| (!self.drafts[id].lasting, !follows[id]))
    }

    fn roles(&self, origin: FindingId) -> [(FindingRole, Option<FindingId>); 3] {
        let symptom = self
            .symptom
            .filter(|&id| self.time[id] >= self.time[origin]);
        [
            (FindingRole::Origin, Some(origin)),
            (FindingRole::TurningPoint, self.turning_point(origin)),
            (FindingRole::Symptom, symptom),
        ]
    }
}

/// Whether it stands at a statement.
fn is_placed(draft: &DraftFinding) -> bool {
    draft.finding.location.is_some()
}

/// Whether it is a branch that surely went two ways at its statement.
fn is_branch(draft: &DraftFinding) -> bool {
    draft.finding.kind == FindingKind::Flow && draft.doubt.is_none() && !draft.is_indirect
}

/// By finding, its place in `order`.
fn inverse(order: &[FindingId]) -> Vec<usize> {
    let mut places = vec![0; order.len()];
    for (place, &id) in order.iter().enumerate() {
        places[id] = place;
    }
    places
}

/// Whether a difference in `item` is the cause, or one of its parts.
pub fn is_part_of(item: &ContextItem, cause: &Cause) -> bool {
    cause.items().any(|part| match (part, item) {
        (ContextItem::File(cause), ContextItem::File(path)) => {
            let (cause, path) = (cause.as_path(), path.as_path());
            // A file that is there in one run only also shows in the listing of its folder.
            let folder = cause.parent().filter(|folder| folder.file_name().is_some());
            is_same_path(cause, path) || folder.is_some_and(|folder| is_same_path(folder, path))
        }
        _ => part == item,
    })
}

/// By finding, what follows from it.
fn consequences(drafts: &[DraftFinding], symptom: Option<FindingId>) -> Vec<Consequences> {
    let mut reach = vec![Consequences::default(); drafts.len()];
    for (id, draft) in drafts.iter().enumerate().rev() {
        reach[id].lasting |= draft.lasting && draft.doubt.is_none();
        reach[id].symptom |= symptom == Some(id);
        let own = reach[id];
        for reason in &draft.reasons {
            let earlier = &mut reach[reason.from];
            earlier.anything |= draft.doubt.is_none() || own.anything;
            earlier.lasting |= own.lasting;
            earlier.symptom |= own.symptom;
        }
    }
    reach
}

/// `cause` is given if the finding shows it.
fn link(
    draft: &DraftFinding,
    context: &[ContextEntry],
    cause: Option<&Cause>,
    places: &[usize],
) -> Option<FindingLink> {
    let from_context = draft.reveals.map(|index| {
        let item = &context[index].item;
        let certainty = if cause.is_some_and(|cause| cause.confirmed) {
            Certainty::Confirmed
        } else {
            Certainty::Observed
        };
        let subject = item.phrase();
        let verb = if draft.finding.kind == FindingKind::Input {
            "it asks about"
        } else {
            "it holds"
        };
        FindingLink {
            finding: None,
            certainty,
            reason: format!("{verb} {subject}"),
        }
    });
    let from_finding = draft.reasons.first().map(|reason| FindingLink {
        finding: Some(places[reason.from]),
        certainty: reason.certainty,
        reason: reason.why.to_owned(),
    });
    from_context.or(from_finding)
}

impl Ranked {
    /// From the origin to the symptom: the links that lead from the one to the other if there are such,
    /// and else the findings that have a part, with the first value that follows from the origin.
    pub fn chain(&self) -> Vec<usize> {
        let findings = &self.findings;
        let with_role = |role| findings.iter().position(|it| it.roles.contains(&role));
        let symptom = with_role(FindingRole::Symptom);
        let earlier = |&index: &usize| findings[index].follows.as_ref()?.finding;
        let mut linked: Vec<usize> = std::iter::successors(symptom, earlier).collect();
        if let Some(origin) = linked.iter().position(|&index| index == 0) {
            linked.truncate(origin + 1);
            linked.reverse();
            return linked;
        }
        let mut leading = findings.iter().take(LEADING_FINDINGS);
        let first_value = leading.position(|it| it.kind == FindingKind::Value);
        let mut middle = [first_value, with_role(FindingRole::TurningPoint)];
        middle.sort_by_key(|index| index.map(|it| findings[it].position));
        let origin = with_role(FindingRole::Origin);
        let mut chain = Vec::new();
        for index in [origin]
            .into_iter()
            .chain(middle)
            .chain([symptom])
            .flatten()
        {
            if !chain.contains(&index) {
                chain.push(index);
            }
        }
        chain
    }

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
fn a_file_that_is_the_cause_is_shown_by_its_path_and_by_its_folder() {
    let cause = Cause::suspected(ContextItem::File("lib/libz.so".into()));
    let shows = |path: &str| is_part_of(&ContextItem::File(path.into()), &cause);
    assert!(shows("/opt/app/lib/libz.so") && shows("/opt/app/lib"));
    assert!(!shows("/opt/app/etc") && !shows("/opt/app/mylib"));
}
