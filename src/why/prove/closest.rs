//! Brings the good input as near to the bad one as it can come and still pass.
//!
//! A guilty line mostly differs from its good form in innocent words too, and the symptom may well
//! depend on each. With those made equal, only the difference that matters is left to follow.

use super::search::Proved;
use super::suspect::grouped;
use super::trials::Trials;
use crate::base::{Pair, Side};
use crate::why::differences::edits::{EditUnit, Edits};
use crate::why::error::Error;
use crate::why::run::rerun::Launch;
use std::time::{Duration, Instant};

/// One trial for each word of a few lines.
const MAX_TRIALS: usize = 40;
/// The line is mostly found without this, so it is not worth a long wait.
const MAX_TIME: Duration = Duration::from_secs(10);

/// Changes the launches of a cause that is some lines of one text, if a word of them is innocent.
pub fn bring_inputs_together(trials: &mut Trials, proved: &mut Proved) -> Result<(), Error> {
    match closest_launches(trials, proved) {
        Ok(Some(launches)) => proved.launches = launches,
        Err(error) if !error.is_out_of_budget() => return Err(error),
        Ok(None) | Err(_) => {}
    }
    Ok(())
}

fn closest_launches(trials: &mut Trials, proved: &Proved) -> Result<Option<Pair<Launch>>, Error> {
    let groups = grouped(&proved.cause);
    let [group] = &groups[..] else {
        return Ok(None);
    };
    let lines = group
        .part
        .as_ref()
        .filter(|(edits, _)| edits.unit == EditUnit::Line);
    let Some((lines, guilty)) = lines.filter(|_| proved.base == Side::Good) else {
        return Ok(None);
    };
    let texts = Pair::new(&[][..], guilty)
        .map(|chosen| lines.mixed(Side::Good, chosen).unwrap_or_default());
    let words = Edits::of_words(texts.each_ref().map(Vec::as_slice));
    let all = proved.cause[0].cut_into(words);

    let start = Instant::now();
    let mut innocent = Vec::new();
    for word in all.iter().take(MAX_TRIALS) {
        let is_last = innocent.len() + 1 == all.len();
        if is_last || start.elapsed() > MAX_TIME || !trials.runner.has_runs_to_spare() {
            break;
        }
        innocent.push(word.clone());
        if trials.try_hybrid(Side::Good, &innocent)? != Some(Side::Good) {
            innocent.pop();
        }
    }
    if innocent.is_empty() {
        return Ok(None);
    }
    let swapped = Pair::new(innocent, all);
    Pair::try_of(|side| trials.launch(Side::Good, &swapped[side])).map(Some)
}
