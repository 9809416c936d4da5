//! Shrinks a cause from within: a file to its guilty lines, and a list to its element.

use super::shrink::{shrink_by_removal, shrink_within_budget};
use super::suspect::Suspect;
use super::trials::Trials;
use crate::base::Side;
use crate::trace::context::{ContentId, ContextDifference, FileState};
use crate::why::differences::edits::{self, Edits};
use crate::why::differences::named::Naming;
use crate::why::differences::{Difference, FileAspect, FileRole};
use crate::why::error::Error;
use crate::why::run::rerun::{Coverage, Launch};

/// It takes about twenty trials to find one line among a thousand. A cause that needs more than this
/// many is a large part of the value, and a larger part will do.
const MAX_TRIALS: usize = 60;

/// A cause of more edits than this says no more than the whole difference does.
const MAX_EDITS: usize = 200;
/// A complaint that needs more edits than this quotes a count or a position, which innocent ones change.
const MAX_EXACT_EDITS: usize = 12;

/// A cause in its smallest form.
pub struct Narrowed {
    pub cause: Vec<Suspect>,
    /// The edits of the same differences that are not needed.
    pub spare_edits: Vec<Suspect>,
}

/// `cause` turns `base`, and so does the result.
pub fn narrow(trials: &mut Trials, base: Side, cause: &[Suspect]) -> Result<Narrowed, Error> {
    let mut narrowed = Narrowed {
        cause: with_own_states(trials, base, cause)?,
        spare_edits: Vec::new(),
    };
    for suspect in narrowed.cause.clone() {
        let position = narrowed.cause.iter().position(|it| *it == suspect);
        let position = position.expect("only its own turn takes a suspect out");
        let mut others = narrowed.cause.clone();
        others.remove(position);
        let with_others = |part: &[Suspect]| [&others[..], part].concat();

        let mut whole = suspect;
        if let Some(file) = file_behind(trials, &whole.difference)
            && trials.runner.has_runs_to_spare()
            && trials.turns(base, &with_others(std::slice::from_ref(&file)))?
        {
            whole = file;
        }
        let mut all = edits_of(trials, &whole);
        let mut trials_left = MAX_TRIALS;
        let mut needed = shrink_within_budget(&all, &mut |part| {
            if trials_left == 0 || !trials.runner.has_runs_to_spare() {
                return Ok(None);
            }
            trials_left -= 1;
            trials.turns(base, &with_others(part)).map(Some)
        })?;
        if needed.len() > MAX_EDITS {
            narrowed.cause[position] = whole;
            continue;
        }
        let is_input = matches!(&*whole.difference, Difference::File(it) if it.named_by.is_some());
        if is_input && base == Side::Good {
            needed = with_same_words(trials, &others, &all, needed)?;
        }
        all.retain(|edit| !needed.contains(edit));
        narrowed.spare_edits.extend(all);
        narrowed.cause.splice(position..=position, needed);
    }
    Ok(narrowed)
}

/// Half of a change can break an input by itself, as one entry of a pair that must add up does. The
/// complaint then differs only in its numbers. So if the good run fails without the `found` edits
/// too, those are looked for with which it says exactly what it says with `all`.
fn with_same_words(
    trials: &mut Trials,
    others: &[Suspect],
    all: &[Suspect],
    found: Vec<Suspect>,
) -> Result<Vec<Suspect>, Error> {
    let mut said_with = |edits: &[Suspect]| {
        if !trials.runner.has_runs_to_spare() {
            return Ok::<_, Error>(None);
        }
        let trial = trials.run_hybrid(Side::Good, &[others, edits].concat())?;
        Ok((trial.went == Some(Side::Bad)).then_some(trial.stderr))
    };
    let mut rest = all.to_vec();
    rest.retain(|edit| !found.contains(edit));
    if rest.is_empty() || said_with(&rest)?.is_none() {
        return Ok(found);
    }
    let wanted = said_with(all)?;
    if wanted.is_none() || wanted == said_with(&found)? || wanted != said_with(all)? {
        return Ok(found);
    }
    let mut trials_left: usize = 2 * MAX_TRIALS;
    let exact = shrink_by_removal(all, &mut |part| {
        trials_left = trials_left.checked_sub(1).ok_or(None)?;
        Ok(said_with(part).map_err(Some)? == wanted)
    });
    let exact = match exact {
        Ok(exact) => exact,
        Err(None) => return Ok(found),
        Err(Some(error)) => return Err(error),
    };
    Ok(if exact.len() <= MAX_EXACT_EDITS {
        exact
    } else {
        found
    })
}

/// Fills in what `base` has at each path to which only the other side's runs came.
fn with_own_states(
    trials: &mut Trials,
    base: Side,
    cause: &[Suspect],
) -> Result<Vec<Suspect>, Error> {
    let mut cause = cause.to_vec();
    if cause.iter().all(|suspect| suspect.difference.is_known()) {
        return Ok(cause);
    }
    let launch = Launch {
        keeps_files: true,
        ..trials.launch(base, &cause)?
    };
    let found = trials
        .runner
        .run(&launch, &Coverage::Outside)?
        .observed
        .survey
        .files;
    for suspect in &mut cause {
        if let Difference::File(file) = &*suspect.difference
            && file.states[base].is_none()
        {
            let mut file = file.clone();
            file.states[base] = found.state_at(&file.paths[base]).map(|it| it.state);
            *suspect = Suspect::whole(Difference::File(file));
        }
    }
    Ok(cause)
}

/// If an argument, a variable or a descriptor names another file on each side: the difference in the
/// contents of those two.
fn file_behind(trials: &Trials, difference: &Difference) -> Option<Suspect> {
    for named in trials.sides.named_by(difference) {
        let has_contents =
            |state: &Option<FileState>| state.as_ref().is_some_and(|it| it.contents.is_some());
        if let Difference::File(file) = &named.difference
            && named.naming == Naming::Itself
            && file.aspect == FileAspect::Contents
            && file.states.all(has_contents)
        {
            let mut file = file.clone();
            file.role = FileRole::Data;
            file.named_by = Some(named.by.clone());
            return Some(Suspect::whole(Difference::File(file)));
        }
    }
    None
}

/// The edits of which a difference consists, or the difference alone if it cannot be cut.
fn edits_of(trials: &Trials, whole: &Suspect) -> Vec<Suspect> {
    let edits = match &*whole.difference {
        _ if whole.edit.is_some() => None,
        Difference::Context(ContextDifference::Variable { values, .. }) => {
            Edits::of_list(values.each_ref().map(Option::as_deref))
        }
        Difference::Stdin(read) => Some(Edits::of_contents(read.each_ref().map(|it| &it[..]))),
        Difference::File(file)
            if file.aspect == FileAspect::Contents && file.role == FileRole::Data =>
        {
            let is_small = |id: &ContentId| id.size <= edits::MAX_BYTES;
            let read = |state: &Option<FileState>| {
                let id = state.as_ref()?.contents.filter(is_small)?;
                let bytes = trials.runner.store.read(id).ok()?;
                // Half of one program and half of another is no program.
                (!bytes.starts_with(b"\x7fELF")).then_some(bytes)
            };
            let contents = file.states.each_ref().map(read).transpose();
            contents.map(|both| Edits::of_contents(both.each_ref().map(|it| &it[..])))
        }
        _ => None,
    };
    match edits.filter(|it| !it.differing().is_empty()) {
        Some(edits) => whole.cut_into(edits),
        None => vec![whole.clone()],
    }
}
