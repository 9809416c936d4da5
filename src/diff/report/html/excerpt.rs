//! Chooses which steps of two traces go on the page, which must stay small however long they are.
//!
//! The steps around each marked event are shown. Further ones are folded, and past a budget only
//! counted.

use crate::base::{Pair, Side};
use crate::diff::{self, AlignedRow, Options, Secrets, ShownPart, SourceLocation, ValueVerdict};
use crate::trace::raw::TaskId;
use crate::trace::{EventPosition, LastSeen, ProbeKind, Trace};
use std::collections::BTreeMap;
use std::ops::ControlFlow;

/// Events shown before a mark, and after.
const BEFORE: u64 = 4;
const AFTER: u64 = 6;
/// Events kept in the folds on either side of a mark.
const NEAR: u64 = 40;
/// How many folded steps are kept in all: near a mark, and far from any.
const NEAR_BUDGET: usize = 700;
const FAR_BUDGET: usize = 300;
/// Once the values on the page take this much, further folded steps are only counted.
const MAX_VALUE_BYTES: usize = 2 << 20;
/// Further pairs of tasks get a lane only if they have a mark.
const MAX_LANES: usize = 200;

/// What a card is about.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum CardSubject {
    /// By its index.
    Finding(usize),
    Crash,
}

#[derive(Default)]
pub struct ExcerptLane {
    pub label: String,
    pub steps: u64,
    pub stretches: Vec<StepStretch>,
    /// Each mark in it, after how many steps.
    pub marks: Vec<(u64, CardSubject)>,
}

/// Consecutive steps that are all shown, or all folded and of one `Presence`.
pub struct StepStretch {
    pub fold: Option<Presence>,
    /// Empty if the steps are only counted.
    pub steps: Vec<ExcerptStep>,
    pub len: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Presence {
    Both,
    OnlyGood,
    OnlyBad,
    /// One trace has a gap here.
    Unknown,
}

pub struct ExcerptEvent {
    pub location: SourceLocation,
    pub kind: ProbeKind,
    position: EventPosition,
    pub number: u64,
}

pub struct ExcerptVariable {
    pub name: String,
    pub values: Pair<Option<String>>,
    /// Of one that is optimised out.
    pub last_seen: Pair<Option<String>>,
    pub verdict: ValueVerdict,
    /// Those that differ, if it does.
    pub parts: Vec<ShownPart>,
}

pub struct ExcerptStep {
    pub presence: Presence,
    pub events: Pair<Option<ExcerptEvent>>,
    pub depth: usize,
    pub variables: Vec<ExcerptVariable>,
    pub marks: Vec<CardSubject>,
}

pub struct Excerpt {
    pub lanes: Vec<ExcerptLane>,
    /// All that the page must hide. They are hidden in the lanes already.
    pub secrets: Secrets,
}

/// By task and index, the marks of each run's events.
type MarkedEvents = Pair<BTreeMap<(TaskId, u64), Vec<CardSubject>>>;

impl Excerpt {
    /// A mark that has an event in both runs stands at the bad run's. `secrets` are those of the report.
    pub fn new(
        traces: Pair<&Trace>,
        options: &Options,
        marks: &[(CardSubject, Pair<Option<EventPosition>>)],
        secrets: &Secrets,
    ) -> Excerpt {
        let mut marked = MarkedEvents::default();
        for &(mark, events) in marks {
            let side = if events.bad.is_some() {
                Side::Bad
            } else {
                Side::Good
            };
            if let Some(event) = events[side] {
                marked[side]
                    .entry((event.task, event.index))
                    .or_default()
                    .push(mark);
            }
        }
        let mut lanes = BTreeMap::<usize, ExcerptLane>::new();
        let mut last_seen = traces.map(|trace| LastSeen::new(trace, |_| true));
        let (mut near_budget, mut far_budget, mut value_bytes) = (NEAR_BUDGET, FAR_BUDGET, 0);
        let mut was_kept = true;
        let walked = diff::walk(traces, options, &mut |row| {
            let positions = Pair::new(row.good, row.bad).map(|it| it.map(|it| it.position));
            let is_within = |before: u64, after: u64| {
                Side::BOTH.into_iter().any(|side| {
                    positions[side].is_some_and(|EventPosition { task, index, .. }| {
                        let marks = (task, index.saturating_sub(after))
                            ..=(task, index.saturating_add(before));
                        marked[side].range(marks).next().is_some()
                    })
                })
            };
            if row.position.pair >= MAX_LANES
                && row.position.row == 0
                && !is_within(u64::MAX, u64::MAX)
            {
                return ControlFlow::Break(());
            }
            let is_near = is_within(NEAR, NEAR);
            let is_shown = is_near && is_within(BEFORE, AFTER);
            let budget = if is_near {
                &mut near_budget
            } else {
                &mut far_budget
            };
            let mut step = None;
            if is_shown || (*budget > 0 && value_bytes < MAX_VALUE_BYTES) {
                if !was_kept {
                    for side in Side::BOTH {
                        last_seen[side].forget_all();
                    }
                }
                let mut kept = ExcerptStep::new(row, &mut last_seen, &marked);
                value_bytes += kept.texts().map(|text| text.len()).sum::<usize>();
                step = Some(kept);
            }
            was_kept = step.is_some();
            let mut fold = None;
            if !is_shown {
                *budget = budget.saturating_sub(1);
                fold = Some(presence(row));
            }
            lanes.entry(row.position.pair).or_default().push(fold, step);
            ControlFlow::Continue(())
        });
        for (&pair, lane) in &mut lanes {
            lane.label = walked.labels.get(pair).cloned().unwrap_or_default();
        }
        let mut excerpt = Excerpt {
            lanes: lanes.into_values().collect(),
            secrets: secrets.and_learnt(&walked.learnt_secrets),
        };
        excerpt.finish(traces);
        excerpt
    }

    /// Numbers the events, and hides the secrets, some of which are known only by now.
    fn finish(&mut self, traces: Pair<&Trace>) {
        let stretches = self.lanes.iter_mut().flat_map(|lane| &mut lane.stretches);
        let mut steps: Vec<&mut ExcerptStep> = stretches.flat_map(|it| &mut it.steps).collect();
        for side in Side::BOTH {
            let events: Vec<_> = steps
                .iter_mut()
                .flat_map(|it| &mut it.events[side])
                .collect();
            let positions: Vec<EventPosition> = events.iter().map(|it| it.position).collect();
            for (event, number) in events.into_iter().zip(traces[side].numbers(&positions)) {
                event.number = number;
                if let Some(source) = &mut event.location.source {
                    *source = self.secrets.hide(source.as_bytes()).to_string();
                }
            }
        }
        for text in steps.into_iter().flat_map(ExcerptStep::texts) {
            self.secrets.conceal(text);
        }
    }

    pub fn has(&self, mark: CardSubject) -> bool {
        self.lanes
            .iter()
            .flat_map(|lane| &lane.marks)
            .any(|&(_, it)| it == mark)
    }
}

fn presence(row: &AlignedRow) -> Presence {
    match (row.good, row.bad) {
        _ if row.unknown => Presence::Unknown,
        (Some(_), Some(_)) => Presence::Both,
        (Some(_), None) => Presence::OnlyGood,
        (None, _) => Presence::OnlyBad,
    }
}

impl ExcerptStep {
    fn new(row: &AlignedRow, last_seen: &mut Pair<LastSeen>, marked: &MarkedEvents) -> ExcerptStep {
        let fired = Pair::of(|side| row.fired(side));
        let mut marks = Vec::new();
        let events = Pair::of(|side| {
            let fired = fired[side]?;
            last_seen[side].observe(&fired);
            let position = fired.hit.position_of(fired.index);
            marks.extend(
                marked[side]
                    .get(&(position.task, position.index))
                    .into_iter()
                    .flatten(),
            );
            Some(ExcerptEvent {
                location: SourceLocation::of(fired.hit.site, fired.probe),
                kind: fired.probe.kind.clone(),
                position,
                number: 0,
            })
        });
        marks.sort();
        let mut variables = Vec::new();
        for compared in row.variables() {
            let name = compared.name;
            let last_seen = Pair::of(|side| {
                let fired = fired[side]?;
                let variable = fired.probe.variables.iter().find(|it| it.name == name)?;
                Some(row.concealed(&name, last_seen[side].value(&fired, variable)?.to_string()))
            });
            let differs = compared.verdict == ValueVerdict::Differs;
            variables.push(ExcerptVariable {
                values: Pair::new(compared.good, compared.bad),
                last_seen,
                verdict: compared.verdict,
                parts: differs
                    .then(|| row.differing_parts(&name))
                    .flatten()
                    .unwrap_or_default(),
                name,
            });
        }
        ExcerptStep {
            presence: presence(row),
            events,
            depth: row.good.or(row.bad).map_or(0, |step| step.depth),
            variables,
            marks,
        }
    }

    /// All the values that it has.
    fn texts(&mut self) -> impl Iterator<Item = &mut String> {
        self.variables.iter_mut().flat_map(|variable| {
            let wholes = variable
                .values
                .iter_mut()
                .chain(variable.last_seen.iter_mut());
            let parts = variable
                .parts
                .iter_mut()
                .flat_map(|part| part.values.iter_mut());
            wholes.flatten().chain(parts)
        })
    }
}

impl ExcerptLane {
    fn push(&mut self, fold: Option<Presence>, step: Option<ExcerptStep>) {
        let marks = step.iter().flat_map(|step| &step.marks);
        self.marks.extend(marks.map(|&mark| (self.steps, mark)));
        self.steps += 1;
        match self.stretches.last_mut() {
            // Steps that are only counted make one stretch of whatever kind, or their number would
            // bound nothing.
            Some(last) if last.steps.is_empty() && step.is_none() => {
                last.len += 1;
                last.fold = if last.fold == fold {
                    fold
                } else {
                    Some(Presence::Unknown)
                };
            }
            Some(last) if last.fold == fold && !last.steps.is_empty() && step.is_some() => {
                last.len += 1;
                last.steps.extend(step);
            }
            _ => self.stretches.push(StepStretch {
                fold,
                steps: Vec::from_iter(step),
                len: 1,
            }),
        }
    }
}

impl CardSubject {
    /// The id of its card. That of its step has `at-` in front.
    pub fn id(self) -> String {
        match self {
            CardSubject::Finding(index) => format!("finding-{}", index + 1),
            CardSubject::Crash => "crash".to_owned(),
        }
    }

    pub fn label(self) -> String {
        match self {
            CardSubject::Finding(index) => (index + 1).to_string(),
            CardSubject::Crash => "!".to_owned(),
        }
    }
}
