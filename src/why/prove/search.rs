//! The experiment that proves a cause.
//!
//! A cause is *sufficient* if the good side goes bad when given it, and *necessary* if the bad side comes good
//! without it. We look for a sufficient one first. That can fail although the context is to blame: the bad side's
//! command may prepare a file too, or a limit may be one that cannot be raised. Then we look for a necessary one.

use super::hybrid::{Sides, add_placebos};
use super::shrink::shrink;
use crate::trace::context::{Difference, Kind};
use crate::why::run::runner::{Launch, Run, Runner, Tracing};
use crate::why::run::survey::Survey;
use crate::why::{Error, Pair, Side};

/// How often each side of the final pair is run again before the cause counts as proved.
const CONFIRMATIONS: usize = 2;

pub struct Experiment<'a, 'o> {
    pub runner: &'a mut Runner<'o>,
    pub sides: &'a Sides,
    /// What `judge` needs to have traced.
    pub tracing: Tracing,
    pub judge: &'a dyn Fn(&Run) -> Option<Side>,
}

pub struct Proved {
    /// The likeliest first.
    pub differences: Vec<Difference>,
    /// The side that goes the other's way when these are swapped.
    pub base: Side,
    /// Swapping them on the other side turns that too.
    pub both_ways: bool,
    /// Two launches that differ in nothing else.
    pub pair: Pair<Launch>,
}

pub enum Conclusion {
    Proved(Box<Proved>),
    /// With all of the other side's context, neither side went the other's way. The runs are those that kept to
    /// their own.
    Elsewhere(Pair<Vec<Run>>),
    /// With all of the other side's context, each side went a third way, or could not be started.
    Unclear,
    /// A set was found, and then did not hold.
    Unsteady,
}

impl Experiment<'_, '_> {
    /// `asked` is of a bad run.
    pub fn search(&mut self, asked: &Survey) -> Result<Conclusion, Error> {
        let suspects = by_suspicion(self.sides.swappable(), asked);
        let (mut unmoved, mut one_way, mut is_unsteady) =
            (Pair::<Vec<Run>>::default(), None, false);
        for base in [Side::Good, Side::Bad]
            .into_iter()
            .filter(|_| !suspects.is_empty())
        {
            match self.run_hybrid(base, &suspects)? {
                Some((Some(side), _)) if side != base => {}
                Some((Some(_), run)) => {
                    unmoved[base].push(run);
                    continue;
                }
                _ => continue,
            }
            let cause = shrink(&suspects, &mut |swapped| self.turns(base, swapped))?;
            match self.confirm(base, cause)? {
                Some(proved) if proved.both_ways => return Ok(Conclusion::Proved(proved)),
                // It may be an accident of mixing, such as a relative path in another directory. Try the other way.
                Some(proved) => one_way = one_way.or(Some(proved)),
                None => is_unsteady = true,
            }
        }
        Ok(match one_way {
            Some(proved) => Conclusion::Proved(proved),
            None if is_unsteady => Conclusion::Unsteady,
            None if !suspects.is_empty() && unmoved.good.is_empty() && unmoved.bad.is_empty() => {
                Conclusion::Unclear
            }
            None => Conclusion::Elsewhere(unmoved),
        })
    }

    fn confirm(
        &mut self,
        base: Side,
        differences: Vec<Difference>,
    ) -> Result<Option<Box<Proved>>, Error> {
        let plain = Pair::of(|side| {
            self.sides
                .hybrid(base, if side == base { &[] } else { &differences })
        });
        let pair = Pair::try_of(|side| {
            let mut context = plain[side].clone();
            add_placebos(&mut context, &plain[side.other()]);
            self.sides.launch(base, &context, &mut self.runner.streams)
        })?;
        for side in Side::turns(CONFIRMATIONS) {
            if self.run(&pair[side])?.and_then(|(went, _)| went) != Some(side) {
                return Ok(None);
            }
        }
        let both_ways = self.turns(base.other(), &differences)?;
        Ok(Some(Box::new(Proved {
            differences,
            base,
            both_ways,
            pair,
        })))
    }

    fn turns(&mut self, base: Side, swapped: &[Difference]) -> Result<bool, Error> {
        Ok(self
            .run_hybrid(base, swapped)?
            .is_some_and(|(went, _)| went == Some(base.other())))
    }

    fn run_hybrid(
        &mut self,
        base: Side,
        swapped: &[Difference],
    ) -> Result<Option<(Option<Side>, Run)>, Error> {
        let launch = self.sides.launch(
            base,
            &self.sides.hybrid(base, swapped),
            &mut self.runner.streams,
        )?;
        self.run(&launch)
    }

    /// The run and the way that it went, or `None` if its context could not be brought about.
    fn run(&mut self, launch: &Launch) -> Result<Option<(Option<Side>, Run)>, Error> {
        match self.runner.run(launch, &self.tracing) {
            Ok(run) => Ok(Some(((self.judge)(&run), run))),
            Err(Error::Record(_)) => Ok(None),
            Err(error) => Err(error),
        }
    }
}

/// What the program asked about goes first, and variables that it did not ask for go last. Ids lead, since between
/// two traces they change along with anything else.
fn by_suspicion(mut differences: Vec<Difference>, asked: &Survey) -> Vec<Difference> {
    differences.sort_by_cached_key(|difference| match difference.kind {
        Kind::Id => (0, difference.name != "uid"),
        kind => (
            if asked.inputs().any(|input| input.reads(difference)) {
                1
            } else {
                2 + u8::from(kind == Kind::Env)
            },
            false,
        ),
    });
    differences
}
