//! Runs hybrids, and tells which way each went.

use super::hybrid::{Sides, add_placebos};
use super::suspect::{Suspect, names};
use crate::base::{Bytes, Pair, Side};
use crate::why::error::Error;
use crate::why::run::rerun::{Coverage, Launch, Rerun};
use crate::why::run::runner::Rerunner;
use indexmap::IndexSet;

/// What came of one run.
#[derive(Default)]
pub struct Trial {
    /// `None` if it went a third way, or could not be brought about.
    pub went: Option<Side>,
    /// The guard has made one of its calls fail.
    pub was_restrained: bool,
    pub stderr: Vec<u8>,
}

pub struct Trials<'a, 'o> {
    pub runner: &'a mut Rerunner<'o>,
    pub sides: &'a Sides,
    /// What `judge` needs to have traced.
    coverage: Coverage,
    /// Tells which way a run went, if either.
    judge: &'a dyn Fn(&Rerun) -> Option<Side>,
    /// What the guard has kept runs from changing.
    pub refused: IndexSet<Bytes>,
    /// Why hybrids could not be brought about.
    pub failures: IndexSet<String>,
}

impl<'a, 'o> Trials<'a, 'o> {
    pub fn new(
        runner: &'a mut Rerunner<'o>,
        sides: &'a Sides,
        coverage: Coverage,
        judge: &'a dyn Fn(&Rerun) -> Option<Side>,
    ) -> Trials<'a, 'o> {
        Trials {
            runner,
            sides,
            coverage,
            judge,
            refused: IndexSet::new(),
            failures: IndexSet::new(),
        }
    }

    /// Whether `base` goes the other side's way when it is given that side's value of `swapped`.
    pub fn turns(&mut self, base: Side, swapped: &[Suspect]) -> Result<bool, Error> {
        Ok(self.try_hybrid(base, swapped)? == Some(base.other()))
    }

    /// `None` if it went a third way, or could not be brought about.
    pub fn try_hybrid(&mut self, base: Side, swapped: &[Suspect]) -> Result<Option<Side>, Error> {
        Ok(self.run_hybrid(base, swapped)?.went)
    }

    pub fn run_hybrid(&mut self, base: Side, swapped: &[Suspect]) -> Result<Trial, Error> {
        tracing::debug!(base = base.name(), swapped = ?names(swapped), "trying a hybrid");
        let launch = self.launch(base, swapped)?;
        self.try_launch(&launch)
    }

    pub fn launch(&mut self, base: Side, swapped: &[Suspect]) -> Result<Launch, Error> {
        let hybrid = self.sides.hybrid(base, swapped, &self.runner.store)?;
        self.sides.launch(&hybrid, &mut self.runner.streams)
    }

    /// The hybrid and its control, each under the side whose way it should go. Each has placebos for
    /// the variables that only the other has.
    pub fn with_control(&mut self, base: Side, swapped: &[Suspect]) -> Result<Pair<Launch>, Error> {
        let control = self.sides.control(base, swapped, &self.runner.store)?;
        let hybrid = self.sides.hybrid(base, swapped, &self.runner.store)?;
        let mut both = Pair::seen_from(base, control, hybrid);
        let contexts = both.each_ref().map(|it| it.context.clone());
        Pair::try_of(|side| {
            add_placebos(&mut both[side].context, &contexts[side.other()]);
            self.sides.launch(&both[side], &mut self.runner.streams)
        })
    }

    pub fn try_launch(&mut self, launch: &Launch) -> Result<Trial, Error> {
        let run = match self.runner.run(launch, &self.coverage) {
            Ok(run) => run,
            Err(Error::Record(message)) => {
                self.failures.insert(message);
                return Ok(Trial::default());
            }
            Err(error) => return Err(error),
        };
        let went = (self.judge)(&run);
        let refused = &run.observed.survey.refused;
        self.refused.extend(refused.iter().cloned());
        tracing::debug!(
            went = went.map_or("a third way", Side::name),
            "judged the run"
        );
        Ok(Trial {
            went,
            was_restrained: !refused.is_empty(),
            stderr: run.observed.output.stderr,
        })
    }
}
