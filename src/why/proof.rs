//! What the re-runs showed, for the eye and for the JSON.

use super::differences::describe::excerpt;
use super::error::Error;
use super::prove::complaint::telling_line;
use super::prove::judge::{RunJudge, Samples, Sign};
use super::prove::search::{Conclusion, Exploration, Proved};
use super::prove::suspect::{Suspect, grouped};
use super::prove::trials::Trials;
use super::run::rerun::{ObservedRun, RunStatus};
use crate::base::{Bytes, Pair, Side, escaped};
use crate::diff::{Cause, Report, Secrets};
use indexmap::IndexSet;
use serde::Serialize;
use std::collections::BTreeMap;

/// What `judged_by` says of runs that look alike from outside.
pub const BY_DIVERGENCE: &str = "divergence";
pub const NO_STATEMENTS: &str =
    "no statement was traced: build the program with -g, or install its debug package";
pub const NO_OWN_LINES: &str =
    "the program's own lines are unknown: build it with -g, or install its debug package";
const TRACE_LESS: &str = "trace less with --file or --function";

#[derive(Clone, Copy, Debug, Serialize)]
pub struct FlakyRuns {
    pub passed: usize,
    pub failed: usize,
}

#[derive(Debug, Default, Serialize)]
pub struct Proof {
    pub runs: usize,
    /// What told good runs from bad: `check`, `exit status`, `output`, `files written` or
    /// `divergence`.
    pub judged_by: Option<&'static str>,
    /// Runs of one command went both ways.
    pub flaky: bool,
    /// Under `--flaky`, how often the command went each way.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub flaky_runs: Option<FlakyRuns>,
    /// How each side's runs went.
    pub good: Option<String>,
    pub bad: Option<String>,
    /// What the experiments showed, in sentences.
    pub evidence: Vec<String>,
    /// The bad run's failure was seen again: in a run of its own, or in a hybrid.
    pub reproduced: bool,
    /// With no proof: the differences that may be the cause, the likeliest first.
    pub suspects: Vec<Cause>,
    /// A bound was reached, so the report may lack something.
    pub bounded: bool,
    /// Which, and what to do about it.
    pub bounds: Vec<String>,
    /// A shell command that goes wrong as the bad run did.
    pub reproduce: Option<String>,
    /// The sides of which `bounds` says that they were traced in part.
    #[serde(skip)]
    is_cut: Pair<bool>,
    #[serde(skip)]
    is_proved: bool,
}

impl Proof {
    /// Labels, each with one line of text. `cause` is the report's.
    pub fn rows(&self, cause: Option<&Cause>) -> Vec<(&'static str, String)> {
        let mut rows = Vec::new();
        let cause = cause.filter(|it| it.confirmed);
        if let Some(cause) = cause {
            let lines = cause.detail.iter().flat_map(|detail| detail.lines());
            rows.extend(lines.map(|line| ("detail", line.to_owned())));
            rows.extend(cause.process.clone().map(|name| ("process", name)));
        } else {
            for suspect in &self.suspects {
                let detail = suspect.detail.as_deref().unwrap_or_default();
                let text = format!("{}: {}", suspect.item.phrase(), detail.replace('\n', "; "));
                rows.push(("suspect", text));
            }
        }
        let advice = cause.and_then(|it| it.advice.clone());
        let sections = [
            ("good", self.good.as_slice()),
            ("bad", self.bad.as_slice()),
            ("proof", self.evidence.as_slice()),
            ("change", advice.as_slice()),
            ("repro", self.reproduce.as_slice()),
            ("bound", self.bounds.as_slice()),
        ];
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
        runs: &Samples,
        judge: Option<&RunJudge>,
        show_secrets: bool,
    ) {
        self.judged_by = judge.map(|it| it.sign.name());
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

    /// Says how each side's recording went.
    pub(super) fn describe_recorded(&mut self, runs: &Samples, show_secrets: bool) {
        let texts = Pair::of(|side| {
            let status = match runs[side][0].status {
                RunStatus::TimedOut => "recorded to no end".to_owned(),
                status => status.to_string(),
            };
            match distinctive_output(runs, side, show_secrets) {
                Some(output) => format!("{status}; {output}"),
                None => status,
            }
        });
        self.good = Some(texts.good);
        self.bad = Some(texts.bad);
    }

    /// The suspect that stands as the report's unconfirmed cause: the only one that is left.
    pub(super) fn only_suspect(&self) -> Option<Cause> {
        match &self.suspects[..] {
            [only] => Some(only.clone()),
            _ => None,
        }
    }

    /// Under `--flaky`, whether the command went only one way, so that nothing could be compared.
    pub fn has_one_kind_of_run(&self) -> bool {
        self.flaky_runs.is_some() && !self.flaky
    }

    pub(super) fn is_unproved(&self) -> bool {
        !self.is_proved
    }

    fn count_outcomes(&self, runs: &[&ObservedRun], judge: Option<&RunJudge>) -> Vec<String> {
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

    fn outcome(&self, run: &ObservedRun, judge: Option<&RunJudge>) -> String {
        let status = run.status;
        let went_well = judge.is_some_and(|it| it.side_of(run) == Some(Side::Good));
        match judge.map(|it| &it.sign) {
            Some(Sign::Check) if went_well => format!("{status}, and the check passes"),
            Some(Sign::Check) => format!("{status}, and the check fails"),
            Some(Sign::Output(_)) if self.flaky && !went_well => {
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
        self.say(
            "`stepdiff why --flaky CMD` compares the passing and the failing runs of one command",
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
        trials: &Trials,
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
            Conclusion::NotFound(explored) => self.say_not_found(explored, trials),
        }
        for sentence in trials.sides.experiments_left_out() {
            self.say(sentence);
        }
        Ok(Some(conclusion))
    }

    fn say_not_found(&mut self, explored: &Pair<Exploration>, trials: &Trials) {
        let count = |list: fn(&Exploration) -> &Vec<Suspect>| {
            let both = [&list(&explored.good)[..], list(&explored.bad)].concat();
            grouped(&both).len()
        };
        match count(|known| &known.harmless) {
            0 => self.say("none: no difference could be swapped and judged"),
            _ => self.say("none: no run turned when the differences were swapped"),
        }
        if count(|known| &known.spoilers) > 0 {
            self.say(
                "with some differences a run went neither way; say what a good run is with --check",
            );
        }
        let uncontrolled = explored.iter().flat_map(|known| &known.uncontrolled);
        let phrases: IndexSet<String> = uncontrolled
            .map(|suspect| suspect.difference.item().phrase())
            .collect();
        for phrase in phrases {
            self.say(format!(
                "swapping {phrase} turns a run, but the control does not hold"
            ));
        }
        if let Some(subject) = trials.refused.first() {
            self.say(format!(
                "a run with the other's values was kept from changing {subject}, which its own \
                 command leaves alone"
            ));
        }
        if let Some(message) = trials.failures.first() {
            self.say(escaped(message));
        }
    }

    fn say_proved(&mut self, proved: &Proved) {
        self.reproduced = true;
        self.is_proved = true;
        let what = match grouped(&proved.cause).len() {
            1 if proved.further.is_empty() => "this alone",
            1 => "the first alone",
            _ => "these together",
        };
        let judge = self.judged_by.unwrap_or(BY_DIVERGENCE);
        if !proved.further.is_empty() {
            self.say(format!(
                "given {what}, the good run goes bad; the bad run comes good only without all of \
                 them (by {judge})"
            ));
        } else if proved.both_ways {
            self.say(format!(
                "given {what}, the good run goes bad; without, the bad run comes good (by {judge})"
            ));
        } else if proved.base == Side::Good {
            self.say(format!(
                "given {what}, the good run fails as the bad one did (by {judge})"
            ));
            self.say("undoing it in the bad run was not possible, or not enough");
        } else {
            self.say(format!(
                "without {what}, the bad run comes good (by {judge})"
            ));
            self.say("giving it to the good run was not possible, or not enough");
        }
    }
}

/// The secrets that any program of these runs was given, or `None` if they are to be shown.
pub fn secrets(runs: &Samples, show_secrets: bool) -> Option<Secrets> {
    let programs = runs.iter().flatten().flat_map(|run| &run.survey.programs);
    (!show_secrets).then(|| Secrets::of(programs.map(|program| &program.context)))
}

pub(super) fn distinctive_output(runs: &Samples, side: Side, show_secrets: bool) -> Option<String> {
    let line = telling_line(runs, side)?;
    let secrets = secrets(runs, show_secrets).map(|it| it.and_those_in([&line.text[..]]));
    let text = excerpt(secrets.unwrap_or_default().hide(&line.text).to_string());
    Some(format!("{}: {text}", line.stream.name()))
}

/// The first file that this side leaves otherwise than the other, if files are what tells them
/// apart.
fn distinctive_file(runs: &Samples, side: Side, judge: &RunJudge) -> Option<String> {
    if !matches!(judge.sign, Sign::Files(_)) {
        return None;
    }
    let theirs = &runs[side.other()][0].written;
    for (index, file) in runs[side][0].written.iter().enumerate() {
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
