//! Records the steps of two launches, and follows the symptom back through them.

use crate::attach::context::GuardRules;
use crate::base::{Bytes, Pair, Side};
use crate::diff::{Cause, Chain, find_chain};
use crate::record::Selection;
use crate::trace::steps::{ForcedStep, StepLog};
use crate::why::error::Error;
use crate::why::proof::Proof;
use crate::why::prove::judge::RunJudge;
use crate::why::run::rerun::{Coverage, Launch, RunStatus};
use crate::why::run::runner::Rerunner;
use indexmap::IndexSet;
use std::collections::BTreeSet;
use std::ops::Range;

/// How many steps of a run are kept. With their index they take about 600 MB.
const WINDOW_STEPS: u64 = 20_000_000;
/// Each test of a link takes one run, and two more if it succeeds.
const MAX_FORCED_LINKS: usize = 3;

pub struct SymptomFollower<'a, 'o> {
    pub runner: &'a mut Rerunner<'o>,
    pub launches: &'a Pair<Launch>,
    pub judge: &'a RunJudge,
    /// The paths that either side changes, and the addresses that it uses.
    pub changed: BTreeSet<Bytes>,
    pub proof: &'a mut Proof,
}

impl SymptomFollower<'_, '_> {
    /// It has no links if the program has no lines of its own, or if the steps show no path.
    pub fn follow(&mut self, cause: Option<&Cause>) -> Result<Chain, Error> {
        let mut window = 0..WINDOW_STEPS;
        let Some(mut bad) = self.record(Side::Bad, &window)? else {
            return Ok(Chain::default());
        };
        if !bad.modules.iter().any(|module| module.has_own_lines) {
            return Ok(Chain::default());
        }
        if bad.total > WINDOW_STEPS {
            // The next run may be a little longer.
            let end = bad.total + WINDOW_STEPS / 20;
            window = end - WINDOW_STEPS..end;
            drop(bad);
            let Some(last) = self.record(Side::Bad, &window)? else {
                return Ok(Chain::default());
            };
            bad = last;
        }
        let Some(good) = self.record(Side::Good, &window)? else {
            return Ok(Chain::default());
        };
        let items: Vec<_> = cause.iter().flat_map(|it| it.items()).cloned().collect();
        let mut chain = find_chain(Pair::new(good, bad), &items);
        if chain.is_whole {
            chain.drop_copies_of_input();
            self.confirm(&mut chain)?;
        }
        if !chain.is_whole && window.start > 0 {
            self.proof.say_bound(format!(
                "only the last {} steps of the bad run were followed, and the origin lies before them",
                indicatif::HumanCount(WINDOW_STEPS)
            ));
        }
        Ok(chain)
    }

    /// Tests the first links that can be forced, until one makes the bad run come good.
    fn confirm(&mut self, chain: &mut Chain) -> Result<(), Error> {
        let links = chain.links.iter_mut();
        let forceable = links.filter_map(|link| Some((link.forcing?, &mut link.finding)));
        for (step, finding) in forceable.take(MAX_FORCED_LINKS) {
            let control = ForcedStep {
                change: None,
                ..step
            };
            if self.force(step)? == Some(Side::Good)
                && self.force(control)? == Some(Side::Bad)
                && self.force(step)? == Some(Side::Good)
            {
                finding.is_confirmed = true;
                break;
            }
        }
        Ok(())
    }

    /// Which way the bad run goes with a forced step, if either.
    fn force(&mut self, step: ForcedStep) -> Result<Option<Side>, Error> {
        let mut launch = self.launch(Side::Bad);
        // It is now in a state that neither run was in, and must change only what those do.
        launch.changes.swaps.guard.get_or_insert_with(|| GuardRules {
            changed: self.changed.clone(),
        });
        match self.runner.run(&launch, &Coverage::Forced(step)) {
            Ok(run) if run.observed.survey.refused.is_empty() => Ok(self.judge.side_of(&run.observed)),
            Err(Error::Interrupted) => Err(Error::Interrupted),
            // The chain stands without a test.
            Ok(_) | Err(_) => Ok(None),
        }
    }

    fn launch(&self, side: Side) -> Launch {
        // Equal addresses make equal pointers.
        Launch {
            fixed_addresses: self.launches.all(|it| it.changes.personality.is_none()),
            ..self.launches[side].clone()
        }
    }

    /// `None` unless the run ends, and goes its side's way.
    fn record(&mut self, side: Side, window: &Range<u64>) -> Result<Option<StepLog>, Error> {
        let launch = self.launch(side);
        let run = self.runner.run(&launch, &Coverage::Steps(window.clone()))?;
        if run.observed.status == RunStatus::LetGo {
            self.proof.say_bound(format!(
                "the {} run is too long to follow step by step; --max-hits raises the bound",
                side.name()
            ));
            return Ok(None);
        }
        if self.judge.side_of(&run.observed) != Some(side) {
            tracing::debug!(side = side.name(), "with its steps recorded, it went another way");
            return Ok(None);
        }
        Ok(run.steps)
    }
}

/// The functions that a chain passes through.
pub fn selection_along(chain: &Chain) -> Selection {
    let mut files = IndexSet::new();
    let mut functions = IndexSet::new();
    for place in chain.links.iter().filter_map(|it| it.finding.location.as_ref()) {
        files.insert(crate::base::base_name(&place.file).to_owned());
        functions.insert(place.function.clone());
    }
    Selection {
        files: files.into_iter().collect(),
        functions: functions.into_iter().collect(),
        ..Selection::default()
    }
}
