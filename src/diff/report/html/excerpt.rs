//! Chooses which steps of two traces go on the page, which must stay small however long they are.
//!
//! The steps around each finding are shown. Further ones are folded, and past a budget only
//! counted.

use crate::base::Pair;
use crate::diff::{self, AlignedRow, ComparedVariable, Finding, FindingKind, Options, RowPosition};
use crate::trace::{Probe, Trace};
use std::collections::BTreeMap;
use std::ops::ControlFlow;

/// Steps shown before a finding, and after.
const BEFORE: u64 = 4;
const AFTER: u64 = 6;
/// Steps kept in the folds on either side of a finding.
const NEAR: u64 = 40;
/// How many folded steps are kept in all: near a finding, and far from any.
const NEAR_BUDGET: usize = 700;
const FAR_BUDGET: usize = 300;
/// Further pairs of tasks get a lane only if they have a finding.
const MAX_LANES: usize = 200;

#[derive(Default)]
pub struct ExcerptLane {
    pub label: String,
    pub steps: u64,
    pub stretches: Vec<StepStretch>,
    /// The row of each finding in it, with the finding's index.
    pub findings: Vec<(RowPosition, usize)>,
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

pub struct ExcerptStep {
    pub presence: Presence,
    pub probes: Pair<Option<Probe>>,
    pub depth: usize,
    pub variables: Vec<ComparedVariable>,
    /// Indexes of findings.
    pub findings: Vec<usize>,
}

pub fn lanes(
    [good, bad]: [&Trace; 2],
    options: &Options,
    findings: &[Finding],
) -> Vec<ExcerptLane> {
    let mut marked = BTreeMap::<RowPosition, Vec<usize>>::new();
    for (index, finding) in findings
        .iter()
        .enumerate()
        .filter(|(_, finding)| finding.location.is_some())
    {
        if let Some(position) = finding.position {
            marked.entry(position).or_default().push(index);
        }
    }
    let mut lanes = BTreeMap::<usize, ExcerptLane>::new();
    let (mut near_budget, mut far_budget) = (NEAR_BUDGET, FAR_BUDGET);
    let mut unplaced = vec![true; findings.len()];
    let labels = diff::walk(good, bad, options, &mut |row| {
        let RowPosition { pair, row: number } = row.position;
        let is_marked = |from, to| {
            marked
                .range(RowPosition { pair, row: from }..=RowPosition { pair, row: to })
                .next()
                .is_some()
        };
        if pair >= MAX_LANES && !is_marked(0, u64::MAX) {
            return ControlFlow::Break(());
        }
        let is_shown = is_marked(number.saturating_sub(AFTER), number + BEFORE);
        let budget = if is_marked(number.saturating_sub(NEAR), number + NEAR) {
            &mut near_budget
        } else {
            &mut far_budget
        };
        let mut step = None;
        if is_shown || *budget > 0 {
            step = Some(ExcerptStep::new(
                row,
                claimed(row, findings, &marked, &mut unplaced),
            ));
        }
        let mut fold = None;
        if !is_shown {
            *budget = budget.saturating_sub(1);
            fold = Some(presence(row));
        }
        lanes.entry(pair).or_default().push(fold, step);
        ControlFlow::Continue(())
    });
    for (position, indexes) in marked {
        lanes
            .entry(position.pair)
            .or_default()
            .findings
            .extend(indexes.into_iter().map(|index| (position, index)));
    }
    let labelled = |(pair, lane): (usize, ExcerptLane)| ExcerptLane {
        label: labels.get(pair).cloned().unwrap_or_default(),
        ..lane
    };
    lanes.into_iter().map(labelled).collect()
}

/// The findings to mark at a row. One about a branch or an input is seen at the row after its
/// statement, but belongs on the statement.
fn claimed(
    row: &AlignedRow,
    findings: &[Finding],
    marked: &BTreeMap<RowPosition, Vec<usize>>,
    unplaced: &mut [bool],
) -> Vec<usize> {
    let at = |row_number| {
        marked
            .get(&RowPosition {
                row: row_number,
                ..row.position
            })
            .into_iter()
            .flatten()
            .copied()
    };
    let is_here = |&index: &usize| {
        let place = findings[index].location.as_ref().zip(row.good);
        findings[index].kind != FindingKind::Value
            && place.is_some_and(|(place, step)| {
                place.line == step.probe.line && *place.function == *step.probe.function
            })
    };
    let all = at(row.position.row).chain(at(row.position.row + 1).filter(is_here));
    all.filter(|&index| std::mem::take(&mut unplaced[index]))
        .collect()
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
    fn new(row: &AlignedRow, findings: Vec<usize>) -> ExcerptStep {
        ExcerptStep {
            presence: presence(row),
            probes: Pair::new(row.good, row.bad).map(|step| step.map(|step| step.probe.clone())),
            depth: row.good.or(row.bad).map_or(0, |step| step.depth),
            variables: row.variables(),
            findings,
        }
    }
}

impl ExcerptLane {
    fn push(&mut self, fold: Option<Presence>, step: Option<ExcerptStep>) {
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
