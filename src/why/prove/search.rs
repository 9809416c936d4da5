//! The experiment that proves a cause.
//!
//! A cause is *sufficient* if the good side goes bad when given it, and *necessary* if the bad side
//! comes good without it. Either is looked for one `Layer` of differences at a time, so that a cause
//! is found before its effects. The good side is tried first, since only that may be runnable here.
//!
//! 1. The side is given the layer's differences on top of those that have proved harmless. If it
//!    then fails in some new way, they are halved until the ones that spoil the run are left out.
//! 2. A set that turns it is shrunk, and what is left is made narrow.
//! 3. That is run again, in turn with a control. A cause whose control fails is dropped.
//! 4. If swapping it on the other side does not turn that too, what else it takes is looked for.
//! 5. If the cause names a path, steps 2 and 3 are taken again for what differs beneath that.

use super::judge::alternating_sides;
use super::narrow::{Narrowed, narrow};
use super::shrink::{shrink, shrink_within_budget};
use super::suspect::{Suspect, grouped, names};
use super::trials::Trials;
use crate::base::{Pair, Side};
use crate::trace::context::ContextItem;
use crate::why::differences::named::Naming;
use crate::why::differences::{Difference, FileRole, Layer};
use crate::why::error::Error;
use crate::why::run::rerun::Launch;
use crate::why::run::survey::TraceSurvey;

/// How often the final hybrid and its control are each run before the cause counts as proved. A
/// single run of each could agree by luck.
const CONFIRMATIONS: usize = 2;

/// More files than this say no more than their folder does.
const MAX_BENEATH: usize = 4;

pub struct Proved {
    /// The likeliest first.
    pub cause: Vec<Suspect>,
    /// Further causes, which must be undone too before the bad side comes good.
    pub further: Vec<Suspect>,
    /// Files or calls to which the cause leads by naming a path, and which turn a side without it.
    pub beneath: Vec<Suspect>,
    /// The side that goes the other's way when the cause is swapped.
    pub base: Side,
    /// Swapping it on the other side turns that too.
    pub both_ways: bool,
    /// Two launches that differ in nothing else.
    pub launches: Pair<Launch>,
}

impl Proved {
    /// Whether the cause is the build of the target itself.
    pub fn is_about_program(&self) -> bool {
        let mut differences = self.cause.iter().map(|suspect| &*suspect.difference);
        differences.all(|it| matches!(it, Difference::File(file) if file.role == FileRole::Program))
    }

    /// The things in which its two launches differ.
    pub fn items(&self) -> Vec<ContextItem> {
        let mut items = Vec::new();
        for group in grouped(&self.cause) {
            items.push(group.difference.item());
        }
        // Other data is followed back to where its file was chosen, but other code to the edit in it.
        let beneath = self.beneath.iter().map(|it| it.difference.item());
        items.extend(beneath.filter(|item| matches!(item, ContextItem::Library(_))));
        items
    }
}

pub enum Conclusion {
    Proved(Box<Proved>),
    /// Nothing that could be swapped turned either side.
    NotFound(Box<Pair<Exploration>>),
    /// A set was found, and then did not hold.
    Unsteady,
}

/// What has been learnt of the differences that one side was given.
#[derive(Default)]
pub struct Exploration {
    /// With all of these it still goes its own way.
    pub harmless: Vec<Suspect>,
    /// With one of these it goes a third way.
    pub spoilers: Vec<Suspect>,
    /// These turned it, but so did their controls.
    pub uncontrolled: Vec<Suspect>,
}

enum Confirmation {
    Holds(Box<Proved>),
    ControlFails,
    Unsteady,
}

pub fn search(trials: &mut Trials) -> Result<Conclusion, Error> {
    trials.runner.progress.begin_step("looking for the cause");
    let mut explored = Pair::<Exploration>::default();
    // After the layers, the spoilers get one more chance: they may work only together.
    for layer in Layer::ALL.map(Some).into_iter().chain([None]) {
        for base in Side::BOTH {
            let known = &mut explored[base];
            let mut suspects = trials.sides.givable(base);
            suspects.retain(|suspect| match layer {
                Some(layer) => suspect.difference.layer() == layer,
                None => known.spoilers.len() > 1 && known.spoilers.contains(suspect),
            });
            if let Some(conclusion) = search_among(trials, base, known, suspects, layer.is_some())?
            {
                return Ok(conclusion);
            }
        }
    }
    for base in Side::BOTH {
        if trials.sides.bases[base].is_repeatable && !is_steady(trials, base)? {
            return Ok(Conclusion::Unsteady);
        }
    }
    Ok(Conclusion::NotFound(Box::new(explored)))
}

/// Whether a side as it stands still goes its way. Its first runs may have done so by luck.
fn is_steady(trials: &mut Trials, base: Side) -> Result<bool, Error> {
    for _ in 0..=CONFIRMATIONS {
        if trials.try_hybrid(base, &[])? != Some(base) {
            return Ok(false);
        }
    }
    Ok(true)
}

fn search_among(
    trials: &mut Trials,
    base: Side,
    known: &mut Exploration,
    mut suspects: Vec<Suspect>,
    may_halve: bool,
) -> Result<Option<Conclusion>, Error> {
    while let Some(turning) = explore(trials, base, known, &suspects, may_halve)? {
        // The harmless ones are seldom needed, and they make the set slower to shrink.
        let mut all = turning.clone();
        if !known.harmless.is_empty() && !trials.turns(base, &turning)? {
            all = [&known.harmless[..], &turning].concat();
        }
        let whole = shrink(&all, &mut |swapped| trials.turns(base, swapped))?;
        trials.runner.progress.begin_step("narrowing the cause");
        let narrowed = narrow(trials, base, &whole)?;
        match confirm(trials, base, narrowed.cause.clone())? {
            Confirmation::Holds(proved) => {
                let mut proved = complete(trials, proved, &whole, narrowed)?;
                match find_beneath(trials, &proved) {
                    Ok(beneath) => proved.beneath = beneath,
                    // What has been proved still holds.
                    Err(error) if error.is_out_of_budget() => {}
                    Err(error) => return Err(error),
                }
                return Ok(Some(Conclusion::Proved(proved)));
            }
            Confirmation::Unsteady => return Ok(Some(Conclusion::Unsteady)),
            Confirmation::ControlFails => {
                known.harmless.retain(|it| !whole.contains(it));
                known.uncontrolled.extend(whole);
                let is_settled = |it: &Suspect| {
                    let lists = [&known.harmless, &known.spoilers, &known.uncontrolled];
                    lists.iter().any(|list| list.contains(it))
                };
                suspects.retain(|it| !is_settled(it));
            }
        }
    }
    Ok(None)
}

/// Some of `suspects` that turn `base`, on top of its harmless ones. The others that are tried on the
/// way are added to `known`.
fn explore(
    trials: &mut Trials,
    base: Side,
    known: &mut Exploration,
    suspects: &[Suspect],
    may_halve: bool,
) -> Result<Option<Vec<Suspect>>, Error> {
    if suspects.is_empty() {
        return Ok(None);
    }
    match trials.try_hybrid(base, &[&known.harmless[..], suspects].concat())? {
        Some(side) if side != base => return Ok(Some(suspects.to_vec())),
        Some(_) => known.harmless.extend_from_slice(suspects),
        None if !may_halve => {}
        None if suspects.len() == 1 => known.spoilers.extend_from_slice(suspects),
        None => {
            let (early, late) = suspects.split_at(suspects.len() / 2);
            if let Some(turning) = explore(trials, base, known, early, true)? {
                return Ok(Some(turning));
            }
            return explore(trials, base, known, late, true);
        }
    }
    Ok(None)
}

fn confirm(trials: &mut Trials, base: Side, cause: Vec<Suspect>) -> Result<Confirmation, Error> {
    tracing::debug!(base = base.name(), cause = ?names(&cause), "confirming");
    trials.runner.progress.begin_step("confirming the cause");
    // Without the side's own value there is no control.
    if !cause.iter().all(|suspect| suspect.difference.is_known()) {
        return Ok(Confirmation::ControlFails);
    }
    let launches = trials.with_control(base, &cause)?;
    for side in alternating_sides(CONFIRMATIONS) {
        let trial = trials.try_launch(&launches[side])?;
        // It may have been the guard that turned it.
        if trial.was_restrained && side != base {
            return Ok(Confirmation::ControlFails);
        }
        if trial.went == Some(side) {
            continue;
        }
        // If only the control goes astray, and does so again, the swapping itself disturbs the run.
        if side == base
            && is_steady(trials, base)?
            && trials.try_launch(&launches[side])?.went != Some(side)
        {
            return Ok(Confirmation::ControlFails);
        }
        return Ok(Confirmation::Unsteady);
    }
    let both_ways =
        may_give_all(trials, base.other(), &cause) && trials.turns(base.other(), &cause)?;
    Ok(Confirmation::Holds(Box::new(Proved {
        cause,
        further: Vec::new(),
        beneath: Vec::new(),
        base,
        both_ways,
        launches,
    })))
}

fn may_give_all(trials: &Trials, base: Side, suspects: &[Suspect]) -> bool {
    let mut differences = suspects.iter().map(|suspect| &suspect.difference);
    differences.all(|difference| trials.sides.may_give(base, difference))
}

/// `all` turn `base`. Returns as few of them as still do, or what is left when no run can be spared.
fn shrink_with_spare_runs(
    trials: &mut Trials,
    base: Side,
    all: &[Suspect],
) -> Result<Vec<Suspect>, Error> {
    shrink_within_budget(all, &mut |swapped| {
        let may_run = trials.runner.has_runs_to_spare();
        may_run.then(|| trials.turns(base, swapped)).transpose()
    })
}

/// The result is empty unless the cause is one difference that names a path, and something there is enough.
fn find_beneath(trials: &mut Trials, proved: &Proved) -> Result<Vec<Suspect>, Error> {
    let groups = grouped(&proved.cause);
    let ([cause], []) = (&groups[..], &proved.further[..]) else {
        return Ok(Vec::new());
    };
    for base in Side::BOTH {
        let found = find_beneath_for(trials, base, cause.difference)?;
        if !found.is_empty() {
            return Ok(found);
        }
    }
    Ok(Vec::new())
}

fn find_beneath_for(
    trials: &mut Trials,
    base: Side,
    cause: &Difference,
) -> Result<Vec<Suspect>, Error> {
    let (mut all, mut one_sided) = (Vec::new(), Vec::new());
    for named in trials.sides.named_by(cause) {
        if trials.sides.may_give(base, &named.difference) {
            all.push(Suspect::whole(named.difference.clone()));
            if named.naming == Naming::OneSided {
                one_sided.extend(all.last().cloned());
            }
        }
    }
    if all.is_empty() || !trials.runner.has_runs_to_spare() || !trials.turns(base, &all)? {
        return Ok(Vec::new());
    }
    trials.runner.progress.begin_step("narrowing the cause");
    let mut needed = shrink_with_spare_runs(trials, base, &all)?;
    if needed.len() > MAX_BENEATH {
        return Ok(Vec::new());
    }
    // A file and the one that it hides may share no more than their name, so their lines are not compared.
    if !needed.iter().any(|suspect| one_sided.contains(suspect)) {
        needed = narrow(trials, base, &needed)?.cause;
    }
    Ok(match confirm(trials, base, needed)? {
        Confirmation::Holds(found) => found.cause,
        Confirmation::ControlFails | Confirmation::Unsteady => Vec::new(),
    })
}

/// For a cause that turns only one side: finds what turns the other. `whole` is the cause before it
/// was narrowed.
fn complete(
    trials: &mut Trials,
    proved: Box<Proved>,
    whole: &[Suspect],
    narrowed: Narrowed,
) -> Result<Box<Proved>, Error> {
    let other = proved.base.other();
    // Of two inputs that differ all over, the one that fails mostly does so in many places.
    let is_other_input =
        |it: &Suspect| matches!(&*it.difference, Difference::File(file) if file.named_by.is_some());
    if proved.cause.iter().any(is_other_input) {
        let both_ways = may_give_all(trials, other, whole) && trials.turns(other, whole)?;
        return Ok(Box::new(Proved {
            both_ways,
            ..*proved
        }));
    }
    if proved.both_ways || !may_give_all(trials, other, &proved.cause) {
        return Ok(proved);
    }
    match try_to_complete(trials, &proved, whole, narrowed) {
        Ok(completed) => Ok(completed.unwrap_or(proved)),
        // What has been proved still holds.
        Err(error) if error.is_out_of_budget() => Ok(proved),
        Err(error) => Err(error),
    }
}

fn try_to_complete(
    trials: &mut Trials,
    proved: &Proved,
    whole: &[Suspect],
    narrowed: Narrowed,
) -> Result<Option<Box<Proved>>, Error> {
    trials
        .runner
        .progress
        .begin_step("looking for a further cause");
    let other = proved.base.other();
    let mut rest = trials.sides.givable(other);
    rest.retain(|suspect| !whole.contains(suspect));
    let mut all = [&proved.cause[..], &narrowed.spare_edits].concat();
    let mut has_turned = !narrowed.spare_edits.is_empty() && trials.turns(other, &all)?;
    for layer in Layer::ALL {
        let before = all.len();
        if !has_turned {
            all.extend(
                rest.iter()
                    .filter(|it| it.difference.layer() == layer)
                    .cloned(),
            );
            has_turned = all.len() > before && trials.turns(other, &all)?;
        }
    }
    if !has_turned {
        return Ok(None);
    }
    let needed = shrink_with_spare_runs(trials, other, &all)?;
    if !trials.runner.has_runs_to_spare() {
        return Ok(None);
    }
    let (first, extra): (Vec<Suspect>, Vec<Suspect>) =
        needed.into_iter().partition(|it| proved.cause.contains(it));
    let needed = narrow(trials, other, &[first.clone(), extra].concat())?.cause;
    let Confirmation::Holds(mut second) = confirm(trials, other, needed)? else {
        return Ok(None);
    };
    if first.len() == proved.cause.len() && other == Side::Bad {
        second.cause.retain(|it| !proved.cause.contains(it));
        return Ok(Some(Box::new(Proved {
            cause: proved.cause.clone(),
            further: second.cause,
            beneath: Vec::new(),
            base: proved.base,
            both_ways: true,
            launches: proved.launches.clone(),
        })));
    }
    // The first may have been an accident of mixing, such as a relative path in another directory.
    // But one of a later layer that takes its place is only its effect.
    let layer = |cause: &[Suspect]| cause.iter().map(|it| it.difference.layer()).min();
    let is_effect = layer(&second.cause) > layer(&proved.cause);
    Ok(Some(second).filter(|second| second.both_ways && !is_effect))
}

/// Puts differences in the order in which they are tried. `bad_survey` tells what the bad run asked
/// about.
pub fn in_order_of_suspicion(
    mut differences: Vec<Difference>,
    bad_survey: &TraceSurvey,
) -> Vec<Suspect> {
    differences.sort_by_cached_key(|difference| match difference {
        Difference::Context(it) => (Layer::Context, Some(suspicion(&it.item(), bad_survey))),
        _ => (difference.layer(), None),
    });
    differences.into_iter().map(Suspect::whole).collect()
}

/// How early a difference in the context is tried. Earlier variants come first.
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
