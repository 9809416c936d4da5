//! What the re-runs showed, for the eye and for the JSON.

use super::error::Error;
use super::prove::judge::RunJudge;
use super::prove::search::{Conclusion, Proved};
use super::run::rerun::{OutputStream, Rerun};
use crate::base::{Bytes, Pair, Side};
use crate::diff::{Report, Secrets};
use rustc_hash::FxHashSet;
use serde::Serialize;
use std::collections::BTreeMap;

/// What `judged_by` says of runs that look alike from outside.
pub const BY_DIVERGENCE: &str = "divergence";
const TRACE_LESS: &str = "trace less with --file or --function";
/// How many characters of a line of output are shown. More would wrap in most terminals.
const EXCERPT_CHARS: usize = 100;

#[derive(Debug, Default, Serialize)]
pub struct Proof {
    pub runs: usize,
    /// What told good runs from bad: `check`, `exit status`, `output`, `files written` or
    /// `divergence`.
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
    /// A shell command that goes wrong as the bad run did.
    pub reproduce: Option<String>,
    /// The sides of which `bounds` says that they were traced in part.
    #[serde(skip)]
    is_cut: Pair<bool>,
}

impl Proof {
    /// Labels, each with one line of text.
    pub fn rows(&self) -> Vec<(&'static str, String)> {
        let sections = [
            ("good", self.good.as_slice()),
            ("bad", self.bad.as_slice()),
            ("proof", self.evidence.as_slice()),
            ("repro", self.reproduce.as_slice()),
            ("bound", self.bounds.as_slice()),
        ];
        let mut rows = Vec::new();
        for (label, texts) in sections {
            for text in texts {
                rows.push((label, text.clone()));
            }
        }
        rows
    }

    /// Says how each side's runs went.
    pub(super) fn describe(
        &mut self,
        runs: &Pair<Vec<Rerun>>,
        judge: Option<&RunJudge>,
        show_secrets: bool,
    ) {
        self.judged_by = judge.map(RunJudge::name);
        let texts = Pair::of(|side| {
            let mut parts = self.count_outcomes(&runs[side], judge);
            if let Some(judge) = judge
                && !self.flaky
            {
                let output = distinctive_output(runs, side, show_secrets);
                parts.extend(output.or_else(|| distinctive_file(runs, side, judge)));
            }
            parts.join("; ")
        });
        self.good = Some(texts.good);
        self.bad = Some(texts.bad);
    }

    fn count_outcomes(&self, runs: &[Rerun], judge: Option<&RunJudge>) -> Vec<String> {
        let mut counts = BTreeMap::<String, usize>::new();
        for run in runs {
            *counts.entry(self.outcome(run, judge)).or_default() += 1;
        }
        let mut parts = Vec::new();
        for (outcome, count) in counts {
            if count == runs.len() {
                parts.push(outcome);
            } else {
                parts.push(format!("{outcome} in {count} of {}", runs.len()));
            }
        }
        parts
    }

    fn outcome(&self, run: &Rerun, judge: Option<&RunJudge>) -> String {
        let status = run.observed.status;
        let went_well = judge.is_some_and(|it| it.side_of(&run.observed) == Some(Side::Good));
        match judge {
            Some(RunJudge::Check) if went_well => format!("{status}, and the check passes"),
            Some(RunJudge::Check) => format!("{status}, and the check fails"),
            Some(RunJudge::Output(_)) if self.flaky && !went_well => {
                format!("{status} with other output")
            }
            _ => status.to_string(),
        }
    }

    pub(super) fn say(&mut self, sentence: impl Into<String>) {
        let sentence = sentence.into();
        tracing::debug!("proof: {sentence}");
        self.evidence.push(sentence);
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
            tracing::debug!("bound: {sentence}");
            self.bounds.push(sentence);
        }
    }

    /// Says, once for each side, that a run was traced only up to so many hits.
    pub(super) fn say_cut(&mut self, side: Side, hits: u64) {
        if self.is_cut[side] {
            return;
        }
        self.is_cut[side] = true;
        self.say_bound(format!(
            "only the first {} hits of the {} run were traced; {TRACE_LESS}, \
             or raise --max-hits and --max-time",
            indicatif::HumanCount(hits),
            side.name(),
        ));
    }

    pub(super) fn say_if_unfinished(&mut self, report: &Report) {
        if report.is_unfinished {
            self.say_bound(format!(
                "the traces were too long to compare to their ends; {TRACE_LESS}, \
                 or raise --max-time"
            ));
        }
    }

    /// Says how a search ended, and which experiments it had to leave out. A search that ran out of
    /// runs or time has not failed: it has found nothing, and gives `None`.
    pub(super) fn conclude(
        &mut self,
        searched: Result<Conclusion, Error>,
        left_out: Vec<String>,
    ) -> Result<Option<Conclusion>, Error> {
        let conclusion = match searched {
            Ok(conclusion) => conclusion,
            Err(error) if error.is_out_of_budget() => {
                self.say_given_up(&error);
                return Ok(None);
            }
            Err(error) => return Err(error),
        };
        match &conclusion {
            Conclusion::Proved(proved) => self.say_proved(proved),
            Conclusion::Unsteady => self.say_flaky(),
            Conclusion::Unclear => self.say(
                "none: mixtures of the two contexts went neither way; \
                 say what a good run is with --check",
            ),
            Conclusion::Elsewhere(_) => self.say(
                "none: the cause is not in the context, and a re-run cannot swap files, \
                 libraries or piped input",
            ),
            Conclusion::Unsafe => self.say("none: the experiments that it needs would not be safe"),
        }
        for sentence in left_out {
            self.say(sentence);
        }
        Ok(Some(conclusion))
    }

    fn say_proved(&mut self, proved: &Proved) {
        let what = if proved.differences.len() == 1 {
            "this alone"
        } else {
            "these together"
        };
        let judge = self.judged_by.unwrap_or(BY_DIVERGENCE);
        if proved.both_ways {
            self.say(format!(
                "given {what}, the good run goes bad; without, the bad run comes good (by {judge})"
            ));
        } else if proved.base == Side::Good {
            self.say(format!("given {what}, the good run goes bad (by {judge})"));
            self.say("undoing it in the bad run was not possible, or not enough");
        } else {
            self.say(format!(
                "without {what}, the bad run comes good (by {judge})"
            ));
            self.say("giving it to the good run was not possible, or not enough");
        }
    }
}

/// The secrets that any program of these runs was given, or none if they are to be shown.
pub fn secrets(runs: &Pair<Vec<Rerun>>, show_secrets: bool) -> Secrets {
    if show_secrets {
        return Secrets::default();
    }
    let programs = runs
        .iter()
        .flatten()
        .flat_map(|run| &run.observed.survey.programs);
    Secrets::of(programs.map(|program| &program.context))
}

/// The first line of output that all runs of this side have, and none of the other. Errors come
/// first.
fn distinctive_output(runs: &Pair<Vec<Rerun>>, side: Side, show_secrets: bool) -> Option<String> {
    for stream in [OutputStream::Stderr, OutputStream::Stdout] {
        let sets: Pair<Vec<FxHashSet<&[u8]>>> = Pair::of(|side| {
            runs[side]
                .iter()
                .map(|run| output_lines(run, stream).collect())
                .collect()
        });
        for line in output_lines(&runs[side][0], stream) {
            let is_in_all_own = sets[side].iter().all(|set| set.contains(line));
            let is_in_any_other = sets[side.other()].iter().any(|set| set.contains(line));
            if is_in_all_own && !is_in_any_other {
                let mut text = secrets(runs, show_secrets).hide(line).to_string();
                if let Some((cut, _)) = text.char_indices().nth(EXCERPT_CHARS) {
                    text.replace_range(cut.., "…");
                }
                return Some(format!("{}: {text}", stream.name()));
            }
        }
    }
    None
}

fn output_lines(run: &Rerun, stream: OutputStream) -> impl Iterator<Item = &[u8]> {
    let lines = run.observed.output.of(stream).split(|&byte| byte == b'\n');
    lines.filter(|line| !line.trim_ascii().is_empty())
}

/// The first file that this side leaves otherwise than the other, if files are what tells them
/// apart.
fn distinctive_file(runs: &Pair<Vec<Rerun>>, side: Side, judge: &RunJudge) -> Option<String> {
    if !matches!(judge, RunJudge::Files(_)) {
        return None;
    }
    let theirs = &runs[side.other()][0].observed.written;
    for (index, file) in runs[side][0].observed.written.iter().enumerate() {
        if let Some(state) = file.state
            && theirs.get(index).and_then(|other| other.state) != Some(state)
        {
            return Some(format!(
                "leaves {} with mode {:04o}, hash {:08x}",
                Bytes::from(file.path.clone()),
                state.mode & !libc::S_IFMT,
                state.hash >> 32
            ));
        }
    }
    None
}
