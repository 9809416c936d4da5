//! What the re-runs showed, for the eye and for the JSON.

use super::prove::judge::Judge;
use super::prove::search::{Conclusion, Proved};
use super::run::runner::Run;
use super::{Error, Pair, Side};
use crate::base::Bytes;
use crate::diff::{Cause, Report, Secrets};
use crate::trace::context::Difference;
use serde::Serialize;
use std::collections::BTreeMap;

/// What `judged_by` says of runs that look alike from outside.
pub const BY_DIVERGENCE: &str = "divergence";
const NARROW: &str = "trace less with --file or --function";
/// Characters of a line of output that are shown.
const EXCERPT: usize = 100;

#[derive(Debug, Default, Serialize)]
pub struct Proof {
    pub runs: usize,
    /// What told good runs from bad: `check`, `exit status`, `output`, `files written` or `divergence`.
    pub judged_by: Option<&'static str>,
    /// Runs of one command went both ways.
    pub flaky: bool,
    /// How each side's runs went.
    pub good: Option<String>,
    pub bad: Option<String>,
    /// What the experiments showed, in sentences.
    pub evidence: Vec<String>,
    /// A bound was reached, so the report may lack something.
    pub bounded: bool,
    /// Which, and what to do about it.
    pub bounds: Vec<String>,
    /// A shell line that goes wrong as the bad run did.
    pub reproduce: Option<String>,
    /// The sides of which `bounds` says that they were traced in part.
    #[serde(skip)]
    cut: Pair<bool>,
}

impl Proof {
    /// Labels, each with one line of text.
    pub fn rows(&self) -> Vec<(&'static str, String)> {
        let evidence = self
            .evidence
            .iter()
            .map(|sentence| ("proof", Some(sentence)));
        let rows = [("good", self.good.as_ref()), ("bad", self.bad.as_ref())]
            .into_iter()
            .chain(evidence);
        let rows = rows.chain([("repro", self.reproduce.as_ref())]);
        let rows = rows.chain(self.bounds.iter().map(|sentence| ("bound", Some(sentence))));
        rows.filter_map(|(label, text)| Some((label, text?.clone())))
            .collect()
    }

    pub(super) fn describe(
        &mut self,
        runs: &Pair<Vec<Run>>,
        judge: Option<&Judge>,
        show_secrets: bool,
    ) {
        self.judged_by = judge.map(Judge::name);
        let Pair { good, bad } = Pair::of(|side| {
            let mut counts = BTreeMap::<String, usize>::new();
            runs[side]
                .iter()
                .for_each(|run| *counts.entry(outcome(run, judge, self.flaky)).or_default() += 1);
            let all = runs[side].len();
            let counted = |(text, count)| {
                if count == all {
                    text
                } else {
                    format!("{text} in {count} of {all}")
                }
            };
            let mut parts: Vec<String> = counts.into_iter().map(counted).collect();
            if judge.is_some() && !self.flaky {
                parts.extend(
                    own_line(runs, side, show_secrets).or_else(|| own_file(runs, side, judge)),
                );
            }
            parts.join("; ")
        });
        (self.good, self.bad) = (Some(good), Some(bad));
    }

    pub(super) fn say(&mut self, sentence: impl Into<String>) {
        self.evidence.push(sentence.into());
    }

    pub(super) fn say_flaky(&mut self) {
        self.flaky = true;
        self.say(
            "none: runs with one and the same context went both ways, so the failure is flaky",
        );
    }

    pub(super) fn say_given_up(&mut self, error: &Error) {
        if error.is_out_of_budget() {
            self.say("none: the search was cut short");
            self.say_bound(error.to_string());
        } else {
            self.say(format!("none: {error}"));
        }
    }

    pub(super) fn say_bound(&mut self, sentence: String) {
        self.bounded = true;
        if !self.bounds.contains(&sentence) {
            self.bounds.push(sentence);
        }
    }

    pub(super) fn say_cut(&mut self, side: Side, hits: u64) {
        if !std::mem::replace(&mut self.cut[side], true) {
            let (side, hits) = (side.name(), indicatif::HumanCount(hits));
            self.say_bound(format!(
                "only the first {hits} hits of the {side} run were traced; {NARROW}, or raise --max-hits and --max-time"
            ));
        }
    }

    pub(super) fn say_if_unfinished(&mut self, report: &Report) {
        if report.is_unfinished {
            self.say_bound(format!(
                "the traces were too long to compare to their ends; {NARROW}, or raise --max-time"
            ));
        }
    }

    /// Says how a search ended. One that ran out of runs or time has not failed: it has found nothing.
    pub(super) fn conclude(
        &mut self,
        searched: Result<Conclusion, Error>,
    ) -> Result<Option<Conclusion>, Error> {
        match &searched {
            Ok(Conclusion::Proved(proved)) => self.say_proved(proved),
            Ok(Conclusion::Unsteady) => self.say_flaky(),
            Ok(Conclusion::Unclear) => {
                self.say("none: mixtures of the two contexts went neither way; say what a good run is with --check")
            }
            Ok(Conclusion::Elsewhere(_)) => self
                .say("none: the cause is not in the context, and a re-run cannot swap files, libraries or piped input"),
            Err(error) if error.is_out_of_budget() => {
                self.say_given_up(error);
                return Ok(None);
            }
            Err(_) => {}
        }
        searched.map(Some)
    }

    fn say_proved(&mut self, proved: &Proved) {
        let what = if proved.differences.len() == 1 {
            "this alone"
        } else {
            "these together"
        };
        let judge = self.judged_by.unwrap_or(BY_DIVERGENCE);
        self.say(match (proved.base, proved.both_ways) {
            (_, true) => format!(
                "given {what}, the good run goes bad; without, the bad run comes good (by {judge})"
            ),
            (Side::Good, false) => format!("given {what}, the good run goes bad (by {judge})"),
            (Side::Bad, false) => format!("without {what}, the bad run comes good (by {judge})"),
        });
        match (proved.base, proved.both_ways) {
            (_, true) => {}
            (Side::Good, false) => {
                self.say("undoing it in the bad run was not possible, or not enough")
            }
            (Side::Bad, false) => {
                self.say("giving it to the good run was not possible, or not enough")
            }
        }
    }
}

/// `differences` is not empty.
pub fn cause(differences: &[Difference], confirmed: bool) -> Cause {
    let with = differences[1..].iter().map(Difference::item).collect();
    Cause {
        item: differences[0].item(),
        confirmed,
        with,
    }
}

fn outcome(run: &Run, judge: Option<&Judge>, is_flaky: bool) -> String {
    let went_well = judge.is_some_and(|judge| judge.side_of(run) == Some(Side::Good));
    match judge {
        Some(Judge::Check) => format!(
            "{}, and the check {}",
            run.status,
            if went_well { "passes" } else { "fails" }
        ),
        Some(Judge::Output(_)) if is_flaky && !went_well => {
            format!("{} with other output", run.status)
        }
        _ => run.status.to_string(),
    }
}

/// The first line of output that all runs of this side have, and none of the other. Errors come first.
fn own_line(runs: &Pair<Vec<Run>>, side: Side, show_secrets: bool) -> Option<String> {
    let (stream, line) = [1, 0].into_iter().find_map(|stream| {
        let sets = Pair::of(|side| {
            Vec::from_iter(runs[side].iter().map(|run| lines(run, stream).collect()))
        });
        let has = |set: &rustc_hash::FxHashSet<&[u8]>, line: &[u8]| set.contains(line);
        let is_own = |line: &&[u8]| {
            sets[side].iter().all(|set| has(set, line))
                && !sets[side.other()].iter().any(|set| has(set, line))
        };
        lines(&runs[side][0], stream)
            .find(is_own)
            .map(|line| (stream, line))
    })?;
    let mut text = secrets(runs, show_secrets).hide(line).to_string();
    if let Some((cut, _)) = text.char_indices().nth(EXCERPT) {
        text.replace_range(cut.., "…");
    }
    Some(format!("{}: {text}", ["stdout", "stderr"][stream]))
}

pub fn secrets(runs: &Pair<Vec<Run>>, show_secrets: bool) -> Secrets {
    let programs = runs
        .good
        .iter()
        .chain(&runs.bad)
        .flat_map(|run| &run.survey.programs);
    Secrets::of(
        programs
            .map(|program| &program.context)
            .filter(|_| !show_secrets),
    )
}

fn lines(run: &Run, stream: usize) -> impl Iterator<Item = &[u8]> {
    run.output[stream]
        .split(|&byte| byte == b'\n')
        .filter(|line| !line.trim_ascii().is_empty())
}

/// The first file that this side leaves otherwise than the other.
fn own_file(runs: &Pair<Vec<Run>>, side: Side, judge: Option<&Judge>) -> Option<String> {
    let (ours, theirs) = (&runs[side][0], &runs[side.other()][0]);
    let paths = ours
        .survey
        .written_files()
        .into_iter()
        .filter(|_| matches!(judge, Some(Judge::Files(_))));
    let files = paths.zip(&ours.written).enumerate();
    let mut differing = files.filter(|(index, (_, file))| theirs.written.get(*index) != Some(file));
    let (path, (mode, hash)) = differing.find_map(|(_, (path, file))| Some((path, (*file)?)))?;
    Some(format!(
        "leaves {} with mode {:04o}, hash {:08x}",
        Bytes::from(path),
        mode & 0o7777,
        hash >> 32
    ))
}
