//! The experiment that proves a cause.
//!
//! A cause is *sufficient* if the good side goes bad when given it, and *necessary* if the bad side
//! comes good without it. We look for a sufficient one first. That can fail although the context is
//! to blame: the bad side's command may prepare a file too, or a limit may be one that cannot be
//! raised. Then we look for a necessary one.

use super::hybrid::{Sides, add_placebos};
use super::judge::alternating_sides;
use super::shrink::shrink;
use crate::base::{Pair, Side};
use crate::trace::context::{ContextDifference, ContextItem};
use crate::why::error::Error;
use crate::why::run::rerun::{Coverage, Launch, Rerun};
use crate::why::run::runner::Rerunner;
use crate::why::run::survey::TraceSurvey;

/// How often each side of the final pair is run again before the cause counts as proved. A single
/// run of each could agree by luck.
const CONFIRMATIONS: usize = 2;

pub struct Experiment<'a, 'o> {
    pub runner: &'a mut Rerunner<'o>,
    pub sides: &'a Sides,
    /// What `judge` needs to have traced.
    pub coverage: Coverage,
    /// Tells which way a run went, if either.
    pub judge: &'a dyn Fn(&Rerun) -> Option<Side>,
}

pub struct Proved {
    /// The likeliest first.
    pub differences: Vec<ContextDifference>,
    /// The side that goes the other's way when these are swapped.
    pub base: Side,
    /// Swapping them on the other side turns that too.
    pub both_ways: bool,
    /// Two launches that differ in nothing else.
    pub launches: Pair<Launch>,
}

pub enum Conclusion {
    Proved(Box<Proved>),
    /// With all of the other side's context, neither side went the other's way. These are the
    /// surveys of the hybrids that kept to their own.
    Elsewhere(Pair<Option<TraceSurvey>>),
    /// With all of the other side's context, each side went a third way, or could not be started.
    Unclear,
    /// A set was found, and then did not hold.
    Unsteady,
    /// Some differences could not safely be tried, and the cause is not among the others.
    Unsafe,
}

/// What came of running one hybrid.
enum Trial {
    Went(Side, Box<Rerun>),
    /// It went a third way, or its context could not be brought about, or must not be.
    Inconclusive,
}

impl Trial {
    fn went(&self, side: Side) -> bool {
        matches!(self, Trial::Went(went, _) if *went == side)
    }
}

impl Experiment<'_, '_> {
    /// `bad_survey` tells what the bad run asked about, which is tried first.
    pub fn search(&mut self, bad_survey: &TraceSurvey) -> Result<Conclusion, Error> {
        let mut suspects = self.sides.swappable();
        suspects.sort_by_cached_key(|difference| suspicion(&difference.item(), bad_survey));
        tracing::debug!(suspects = ?names(&suspects), "searching for the cause");

        let mut unmoved = Pair::<Option<TraceSurvey>>::default();
        let mut one_way = None;
        let mut is_unsteady = false;
        for base in Side::BOTH {
            if suspects.is_empty() {
                break;
            }
            match self.try_hybrid(base, &suspects)? {
                Trial::Inconclusive => continue,
                Trial::Went(side, run) if side == base => {
                    unmoved[base] = Some(run.observed.survey);
                    continue;
                }
                Trial::Went(..) => {}
            }
            let cause = shrink(&suspects, &mut |swapped| self.turns(base, swapped))?;
            match self.confirm(base, cause)? {
                Some(proved) if proved.both_ways => return Ok(Conclusion::Proved(proved)),
                // It may be an accident of mixing, such as a relative path in another directory.
                // So the other way is tried too.
                Some(proved) => one_way = one_way.or(Some(proved)),
                None => is_unsteady = true,
            }
        }

        if let Some(proved) = one_way {
            return Ok(Conclusion::Proved(proved));
        }
        if is_unsteady {
            return Ok(Conclusion::Unsteady);
        }
        let may_mix = Side::BOTH.iter().any(|&base| self.sides.may_change(base));
        if self.sides.has_kept_arguments() || (!may_mix && !suspects.is_empty()) {
            return Ok(Conclusion::Unsafe);
        }
        if !suspects.is_empty() && unmoved.all(Option::is_none) {
            return Ok(Conclusion::Unclear);
        }
        Ok(Conclusion::Elsewhere(unmoved))
    }

    /// Whether `base` goes the other side's way when it is given that side's value of `swapped`.
    pub fn turns(&mut self, base: Side, swapped: &[ContextDifference]) -> Result<bool, Error> {
        Ok(self.try_hybrid(base, swapped)?.went(base.other()))
    }

    /// Runs `base` again with and without `differences`, each with placebos for the variables that
    /// only the other has. `None` if one of those runs went the wrong way.
    fn confirm(
        &mut self,
        base: Side,
        differences: Vec<ContextDifference>,
    ) -> Result<Option<Box<Proved>>, Error> {
        tracing::debug!(base = base.name(), cause = ?names(&differences), "confirming");
        let Some(changed) = self.sides.hybrid(base, &differences) else {
            return Ok(None);
        };
        let contexts = Pair::seen_from(base, &self.sides.contexts[base], &changed);
        let launches = Pair::try_of(|side| {
            let mut context = contexts[side].clone();
            add_placebos(&mut context, contexts[side.other()]);
            self.sides.launch(base, &context, &mut self.runner.streams)
        })?;
        for side in alternating_sides(CONFIRMATIONS) {
            if !self.try_launch(&launches[side])?.went(side) {
                return Ok(None);
            }
        }
        let both_ways = self.turns(base.other(), &differences)?;
        Ok(Some(Box::new(Proved {
            differences,
            base,
            both_ways,
            launches,
        })))
    }

    fn try_hybrid(&mut self, base: Side, swapped: &[ContextDifference]) -> Result<Trial, Error> {
        let Some(context) = self.sides.hybrid(base, swapped) else {
            tracing::debug!(base = base.name(), "this side may not be changed");
            return Ok(Trial::Inconclusive);
        };
        tracing::debug!(base = base.name(), swapped = ?names(swapped), "trying a hybrid");
        let launch = self
            .sides
            .launch(base, &context, &mut self.runner.streams)?;
        self.try_launch(&launch)
    }

    fn try_launch(&mut self, launch: &Launch) -> Result<Trial, Error> {
        let run = match self.runner.run(launch, &self.coverage) {
            Ok(run) => run,
            Err(Error::Record(_)) => return Ok(Trial::Inconclusive),
            Err(error) => return Err(error),
        };
        let went = (self.judge)(&run);
        tracing::debug!(
            went = went.map_or("a third way", Side::name),
            "judged the run"
        );
        Ok(match went {
            Some(side) => Trial::Went(side, Box::new(run)),
            None => Trial::Inconclusive,
        })
    }
}

/// For the debug log, which must not hold values: they may be secrets.
fn names(differences: &[ContextDifference]) -> Vec<String> {
    differences.iter().map(|it| it.item().phrase()).collect()
}

/// How early a difference is tried. Earlier variants come first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Suspicion {
    /// Where the users differ, every hybrid changes the ids along with whatever else it swaps. If
    /// they did not come first, their effect would be blamed on that.
    User,
    OtherId,
    AskedAbout,
    /// It can act without being asked about, as an argument or a limit does.
    NotAskedAbout,
    UnreadVariable,
}

fn suspicion(item: &ContextItem, bad_survey: &TraceSurvey) -> Suspicion {
    match item {
        ContextItem::User => Suspicion::User,
        ContextItem::Group | ContextItem::Groups => Suspicion::OtherId,
        _ if bad_survey.inputs().any(|input| input.reveals(item)) => Suspicion::AskedAbout,
        ContextItem::Variable(_) => Suspicion::UnreadVariable,
        _ => Suspicion::NotAskedAbout,
    }
}
