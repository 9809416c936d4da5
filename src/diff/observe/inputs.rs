//! Pairs what two tasks asked for: the first `open("a")` with the first, the second with the second.
//!
//! A descriptor's number may stand for one file and then for another, so requests by number pair only if one statement
//! makes them.
//!
//! A request that only one run makes is a consequence of something else, and no finding. The exception is a call that
//! is recorded only when it fails, since the other run may well have made it with success.

use crate::base::Bytes;
use crate::diff::align::{Asked, BAD, GOOD, Key};
use crate::diff::ledger::{EntryId, Filed, Ledger, Sighting};
use crate::diff::noise::Runs;
use crate::diff::noise::calibration::Kinds;
use crate::diff::report::model::{FindingKind, Noise};
use crate::trace::context::Input;
use rustc_hash::FxHashMap;
use std::collections::VecDeque;

/// Once this many requests wait for their counterparts, more of them are not compared.
const MAX_WAITING: usize = 100_000;
const MAX_FAILURES: usize = 1_000;

/// The call, what it asks about, and for a descriptor the statement.
type Request = (String, Bytes, Option<Key>);

#[derive(Default)]
pub struct Inputs<'t> {
    /// Those of one request are all of one run.
    waiting: FxHashMap<Request, VecDeque<(usize, Asked<'t>)>>,
    count: usize,
    /// Calls that failed in one run since the runs were last at a common statement.
    failures: Vec<(usize, Asked<'t>)>,
    /// Whether the other run failed alike is unknown for now.
    pub is_in_gap: bool,
    pub overflowed: bool,
}

impl<'t> Inputs<'t> {
    /// Returns the finding, if the request has had another answer in the other run.
    pub fn add(
        &mut self,
        side: usize,
        asked: Asked<'t>,
        runs: &Runs,
        ledger: &mut Ledger,
    ) -> Option<EntryId> {
        let input = &asked.input;
        if input.is_retry() {
            return None;
        }
        if input.errno.is_some() && input.call.is_recorded_only_on_failure() {
            let is_twin =
                |(other, theirs): &(usize, Asked)| *other != side && theirs.input == *input;
            match self.failures.iter().position(is_twin) {
                Some(twin) => drop(self.failures.remove(twin)),
                None if self.is_in_gap => ledger.count(Noise::Unknown, 1),
                None if self.failures.len() < MAX_FAILURES => self.failures.push((side, asked)),
                None => self.overflowed = true,
            }
            return None;
        }
        let statement = asked
            .stack
            .first()
            .filter(|_| input.name.starts_with(b"fd "))
            .map(|spot| spot.key);
        let queue = self
            .waiting
            .entry((input.call.to_string(), input.name.clone(), statement))
            .or_default();
        if let Some((_, other)) = queue.pop_front_if(|(other, ..)| *other != side) {
            self.count -= 1;
            return compare(
                if side == GOOD {
                    [asked, other]
                } else {
                    [other, asked]
                },
                runs,
                ledger,
            );
        }
        if self.count < MAX_WAITING {
            queue.push_back((side, asked));
            self.count += 1;
        } else {
            self.overflowed = true;
        }
        None
    }

    /// At the end of a pair of tasks.
    pub fn finish(&mut self, ledger: &mut Ledger) {
        self.file_failures(ledger);
        self.waiting.clear();
        (self.count, self.is_in_gap) = (0, false);
    }

    #[inline]
    pub fn has_failures(&self) -> bool {
        !self.failures.is_empty()
    }

    /// Once both runs have come equally far.
    pub fn file_failures(&mut self, ledger: &mut Ledger) {
        for (side, asked) in self.failures.drain(..) {
            let mut outcomes = [(); 2].map(|()| "no such failure".to_owned());
            outcomes[side] = asked.input.outcome();
            file(&asked, &[&asked.input], outcomes, asked.nanos, ledger);
        }
    }
}

fn compare(both: [Asked; 2], runs: &Runs, ledger: &mut Ledger) -> Option<EntryId> {
    let inputs = both.each_ref().map(|asked| &asked.input);
    let is_same = |[good, bad]: [&Input; 2]| {
        (good.errno, &good.value, good.hash) == (bad.errno, &bad.value, bad.hash)
    };
    if is_same(inputs) {
        return None;
    }
    let outcomes = inputs.map(Input::outcome);
    let side = if both[GOOD].stack.is_empty() {
        BAD
    } else {
        GOOD
    };
    let noise = match inputs.map(|input| input.value.as_deref()) {
        _ if ledger.options.no_mask => None,
        _ if inputs.iter().all(|input| input.is_volatile()) => Some(Noise::Random),
        [Some(good), Some(bad)] if !inputs[GOOD].is_getenv() => runs.noise_in_texts([good, bad]),
        _ => None,
    };
    if let Some(noise) = noise {
        ledger.put_aside(
            noise,
            both[side].stack.first().copied(),
            Some(&inputs[GOOD].question()),
            || outcomes,
        );
        return None;
    }
    file(
        &both[side],
        &inputs,
        outcomes,
        both[GOOD].nanos.saturating_add(both[BAD].nanos),
        ledger,
    )
}

fn file(
    asked: &Asked,
    inputs: &[&Input],
    outcomes: [String; 2],
    nanos: u64,
    ledger: &mut Ledger,
) -> Option<EntryId> {
    let question = asked.input.question();
    let fails = inputs.iter().any(|input| input.errno.is_some());
    let mut sighting = Sighting {
        kind: FindingKind::Input,
        stack: &asked.stack,
        bad_line: None,
        name: if inputs.len() == 1 {
            asked.input.call.to_string()
        } else {
            question.clone()
        },
        variable: Some(question),
        kinds: if fails {
            Kinds::MINUS_ONE
        } else {
            Kinds::OTHER
        },
        reveals: None,
    };
    if ledger.is_unstable(&sighting) {
        ledger.put_aside(
            Noise::Unstable,
            asked.stack.first().copied(),
            sighting.variable.as_deref(),
            || outcomes,
        );
        return None;
    }
    sighting.reveals = ledger.circumstances.behind_input(inputs);
    let filed = ledger.file(sighting, nanos);
    if let Filed::New(id) = filed {
        ledger.describe(id, outcomes, None, Vec::new());
    }
    filed.id()
}
