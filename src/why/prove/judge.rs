//! Tells whether a run went as the good ones did or as the bad ones did.
//!
//! The plainest sign that separates every good run from every bad one is used: the user's check,
//! the exit status, the output, or the files written. Output needs no masks. It is cut into
//! features, and only those count that all runs of one side have and no run of the other. That
//! leaves out whatever is new in each run.
//!
//! A run with that sign must also have the bad runs' status and `complaint`, or it has failed in some
//! other way.

use super::complaint::Complaint;
use crate::base::{Pair, Side};
use crate::trace::note::Ending;
use crate::why::error::Error;
use crate::why::run::rerun::{ObservedRun, OutputStream, Rerun, RunStatus};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

/// Hashes of the things that a run printed or wrote.
type Features = FxHashSet<u64>;

/// The runs of each side from which a judge is learnt. Each side has at least one.
pub type Samples<'r> = Pair<Vec<&'r ObservedRun>>;

pub enum Sign {
    Check,
    Status(Pair<BTreeSet<RunStatus>>),
    Output(TellingFeatures),
    Files(TellingFeatures),
}

pub struct RunJudge {
    pub sign: Sign,
    /// What else a run must share with the bad ones to count as bad. It is not asked for of a flaky
    /// failure, nor where the user's check decides.
    failure: Option<(BTreeSet<RunStatus>, Complaint)>,
}

/// How the two sides look from outside.
pub enum Separation<J = RunJudge> {
    Differ(J),
    /// Runs of one side go both ways. The judge knows the good side's usual way as good, and all
    /// else as bad.
    Flaky(J),
    Alike,
}

impl RunJudge {
    /// Finds the plainest sign that tells the sides apart.
    pub fn learn(runs: &Samples) -> Separation {
        match by_plainest_sign(runs) {
            Separation::Differ(sign) => {
                tracing::debug!(by = sign.name(), "the sides differ");
                let statuses = runs.bad.iter().map(|run| run.status).collect();
                let mut failure = Some((statuses, Complaint::learn(runs)));
                failure.take_if(|_| matches!(sign, Sign::Check));
                Separation::Differ(RunJudge { sign, failure })
            }
            Separation::Flaky(sign) => {
                tracing::debug!(by = sign.name(), "the runs are flaky");
                let failure = None;
                Separation::Flaky(RunJudge { sign, failure })
            }
            Separation::Alike => {
                tracing::debug!("the sides look alike from outside");
                Separation::Alike
            }
        }
    }

    /// For a judge that has learnt from a recording without output.
    pub fn forget_complaint(&mut self) {
        self.failure = None;
    }

    /// `None` if the run went a third way.
    pub fn side_of(&self, run: &ObservedRun) -> Option<Side> {
        let side = self.sign.side_of(run)?;
        if side == Side::Bad
            && let Some((statuses, complaint)) = &self.failure
            && !(statuses.contains(&run.status) && complaint.is_made_by(run))
        {
            tracing::debug!("it fails otherwise than the bad runs do");
            return None;
        }
        Some(side)
    }
}

impl Sign {
    fn side_of(&self, run: &ObservedRun) -> Option<Side> {
        match self {
            Sign::Check if run.passed_check == Some(true) => Some(Side::Good),
            Sign::Check => Some(Side::Bad),
            Sign::Status(known) => Side::BOTH
                .into_iter()
                .find(|&side| known[side].contains(&run.status)),
            Sign::Output(telling) => telling.side_of(&output_features(run)),
            Sign::Files(telling) => telling.side_of(&file_features(run)),
        }
    }

    /// As the report has it.
    pub fn name(&self) -> &'static str {
        match self {
            Sign::Check => "check",
            Sign::Status(_) => "exit status",
            Sign::Output(_) => "output",
            Sign::Files(_) => "files written",
        }
    }
}

/// Good, bad, bad, good, good, bad and so on. Neither a clock nor a fault that comes every other
/// run can follow that order.
pub fn alternating_sides(runs_a_side: usize) -> impl Iterator<Item = Side> {
    let order = [Side::Good, Side::Bad, Side::Bad, Side::Good];
    order.into_iter().cycle().take(2 * runs_a_side)
}

/// Runs each side as often as it takes to learn a judge from them.
pub fn sample(
    runs_a_side: usize,
    mut run: impl FnMut(Side) -> Result<Rerun, Error>,
) -> Result<Pair<Vec<Rerun>>, Error> {
    let mut runs = Pair::<Vec<Rerun>>::default();
    for side in alternating_sides(runs_a_side) {
        runs[side].push(run(side)?);
    }
    // The two bad runs came in a row, so they may both print a time that no good run does.
    if runs_a_side == 2 && matches!(by_status(&samples(&runs)), Separation::Alike) {
        runs.bad.push(run(Side::Bad)?);
    }
    Ok(runs)
}

pub fn samples(runs: &Pair<Vec<Rerun>>) -> Samples<'_> {
    Pair::of(|side| runs[side].iter().map(|run| &run.observed).collect())
}

fn by_plainest_sign(runs: &Samples) -> Separation<Sign> {
    for by_sign in [by_check, by_status, by_output, by_files] {
        let separation = by_sign(runs);
        if !matches!(separation, Separation::Alike) {
            return separation;
        }
    }
    Separation::Alike
}

fn by_check(runs: &Samples) -> Separation<Sign> {
    let passed: Pair<BTreeSet<bool>> = Pair::of(|side| {
        runs[side]
            .iter()
            .map(|run| run.passed_check == Some(true))
            .collect()
    });
    if passed.any(|results| results.len() > 1) {
        Separation::Flaky(Sign::Check)
    } else if passed.good.contains(&true) && passed.bad.contains(&false) {
        Separation::Differ(Sign::Check)
    } else {
        Separation::Alike
    }
}

fn by_status(runs: &Samples) -> Separation<Sign> {
    let seen: Pair<BTreeSet<RunStatus>> =
        Pair::of(|side| runs[side].iter().map(|run| run.status).collect());
    if seen.good.is_disjoint(&seen.bad) {
        return Separation::Differ(Sign::Status(seen));
    }
    // The lowest status of a good run counts as the good one.
    let all = seen.good.union(&seen.bad);
    let (good, bad): (BTreeSet<_>, _) = all.partition(|&it| seen.good.first() == Some(it));
    if bad.is_empty() {
        return Separation::Alike;
    }
    Separation::Flaky(Sign::Status(Pair { good, bad }))
}

fn by_output(runs: &Samples) -> Separation<Sign> {
    let features: Pair<Vec<Features>> =
        Pair::of(|side| runs[side].iter().map(|run| output_features(run)).collect());
    if let Some(telling) = TellingFeatures::learn(&features) {
        return Separation::Differ(Sign::Output(telling));
    }

    // Output that varies is mostly a time or a pid, and then no two runs are the same. It is flaky
    // only if all good runs and some bad ones print the very same.
    let usual = &features.good[0];
    let mut unusual = features.bad.clone();
    unusual.retain(|run| run != usual);
    let is_good_steady = features.good.iter().all(|run| run == usual);
    if !is_good_steady || unusual.is_empty() || unusual.len() == features.bad.len() {
        return Separation::Alike;
    }
    // A clock that ticks during the last run changes only digits.
    let usual_text = output_without_digits(runs.good[0]);
    if runs
        .bad
        .iter()
        .all(|run| output_without_digits(run) == usual_text)
    {
        return Separation::Alike;
    }
    match TellingFeatures::learn(&Pair::new(vec![usual.clone()], unusual)) {
        Some(telling) => Separation::Flaky(Sign::Output(telling)),
        None => Separation::Alike,
    }
}

fn output_without_digits(run: &ObservedRun) -> Vec<u8> {
    let bytes = run.output.stdout.iter().chain(&run.output.stderr);
    bytes
        .copied()
        .filter(|byte| !byte.is_ascii_digit())
        .collect()
}

fn by_files(runs: &Samples) -> Separation<Sign> {
    let features = Pair::of(|side| runs[side].iter().map(|run| file_features(run)).collect());
    match TellingFeatures::learn(&features) {
        Some(telling) => Separation::Differ(Sign::Files(telling)),
        None => Separation::Alike,
    }
}

/// For each side, the features that all of its runs have and no run of the other has.
pub struct TellingFeatures(Pair<Features>);

impl TellingFeatures {
    /// `None` if there are none on either side.
    fn learn(runs: &Pair<Vec<Features>>) -> Option<TellingFeatures> {
        let telling = Pair::of(|side| {
            let mut features = runs[side].first().cloned().unwrap_or_default();
            features.retain(|feature| {
                runs[side].iter().all(|run| run.contains(feature))
                    && !runs[side.other()].iter().any(|run| run.contains(feature))
            });
            features
        });
        if telling.all(Features::is_empty) {
            return None;
        }
        Some(TellingFeatures(telling))
    }

    /// Over two thirds of the features decide, and not all of them, so that a variable which is
    /// merely echoed does not become part of the cause.
    fn side_of(&self, run: &Features) -> Option<Side> {
        let Pair { good, bad } = &self.0;
        let like_bad = bad.intersection(run).count() + good.difference(run).count();
        let all = good.len() + bad.len();
        if 3 * like_bad > 2 * all {
            Some(Side::Bad)
        } else if 3 * like_bad < all {
            Some(Side::Good)
        } else {
            None
        }
    }
}

/// Each word, and each word with its space and the word before it, so that order and layout count.
/// How the target itself ended is here too, as a pipeline hides that from the exit status.
fn output_features(run: &ObservedRun) -> Features {
    let mut counter = FeatureCounter::default();
    for stream in [OutputStream::Stdout, OutputStream::Stderr] {
        let mut previous: &[u8] = &[];
        for word in run
            .output
            .of(stream)
            .split_inclusive(u8::is_ascii_whitespace)
        {
            counter.add((stream, word.trim_ascii_end()));
            counter.add((stream, previous, word));
            previous = word;
        }
    }
    for program in &run.survey.programs {
        if program.parent.is_none() && program.ending != Some(Ending::Exited(0)) {
            counter.add(program.ending.map(|ending| ending.to_string()));
        }
    }
    counter.features
}

/// A file goes by its position, since its name may be new in each run.
fn file_features(run: &ObservedRun) -> Features {
    let mut counter = FeatureCounter::default();
    for (position, state) in run.written.iter().filter_map(|file| file.state).enumerate() {
        counter.add(("mode", position, state.mode));
        counter.add(("contents", position, state.hash));
    }
    counter.features
}

/// Makes a new feature of each repeat of a thing, so that how often it comes counts too.
#[derive(Default)]
struct FeatureCounter {
    repeats: FxHashMap<u64, u64>,
    features: Features,
}

impl FeatureCounter {
    fn add(&mut self, thing: impl Hash) {
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(thing);
        let repeats = self.repeats.entry(hash).or_default();
        *repeats += 1;
        self.features.insert(hash.wrapping_add(*repeats));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::why::run::rerun::RunOutput;

    fn run(status: i32, stdout: &str) -> ObservedRun {
        ObservedRun {
            status: RunStatus::Exited(status),
            output: RunOutput {
                stdout: stdout.into(),
                stderr: Vec::new(),
            },
            passed_check: None,
            written: Vec::new(),
            survey: Default::default(),
        }
    }

    fn separate(good: &[ObservedRun], bad: &[ObservedRun]) -> Separation<Sign> {
        by_plainest_sign(&Pair::new(good, bad).map(|runs| runs.iter().collect()))
    }

    fn printing(texts: &[&str]) -> Vec<ObservedRun> {
        texts.iter().map(|text| run(0, text)).collect()
    }

    #[test]
    fn the_status_comes_before_the_output_and_a_new_one_is_a_third_way() {
        let Separation::Differ(judge) = separate(&[run(0, "yes")], &[run(2, "no")]) else {
            panic!("the sides differ");
        };
        assert_eq!(judge.name(), "exit status");
        let sides = [0, 2, 3].map(|status| judge.side_of(&run(status, "no")));
        assert_eq!(sides, [Some(Side::Good), Some(Side::Bad), None]);
    }

    #[test]
    fn words_that_are_new_in_each_run_do_not_count() {
        let good = printing(&["pid 11 says yes", "pid 14 says yes"]);
        let bad = printing(&["pid 12 says no", "pid 13 says no"]);
        let Separation::Differ(judge) = separate(&good, &bad) else {
            panic!("the sides differ");
        };
        assert_eq!(judge.side_of(&run(0, "pid 11 says no")), Some(Side::Bad));
        assert_eq!(judge.side_of(&run(0, "pid 12 says yes")), Some(Side::Good));
    }

    #[test]
    fn a_side_that_goes_both_ways_is_flaky() {
        let by_status = separate(&[run(0, ""), run(0, "")], &[run(1, ""), run(0, "")]);
        assert!(matches!(by_status, Separation::Flaky(Sign::Status(_))));
        let by_output = separate(&printing(&["yes", "yes"]), &printing(&["yes", "no"]));
        assert!(matches!(by_output, Separation::Flaky(Sign::Output(_))));
    }

    #[test]
    fn a_clock_that_ticks_in_the_last_run_is_not_flaky() {
        let separation = separate(&printing(&["at 7", "at 7"]), &printing(&["at 7", "at 8"]));
        assert!(matches!(separation, Separation::Alike));
    }
}
