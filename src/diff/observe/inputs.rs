//! Pairs what two tasks asked for: the first `open("a")` with the first, the second with the
//! second.
//!
//! A descriptor's number may stand for one file and then for another, so questions by number pair
//! only if one statement asks them.
//!
//! A question that only one run asks is a consequence of something else, and no finding, though the
//! report lists its failures and its files. There are two exceptions. A call that is recorded only
//! when it fails may well have been made with success by the other run. And where one statement asks
//! about another path in each run, the two calls pair if only one of them fails.
//!
//! A pipe or a socket gives its data in pieces whose sizes depend on the scheduler. Once two reads of
//! one have differed in size, only the sum of all is compared.

use crate::base::{Bytes, Pair, Side};
use crate::diff::align::{PlacedInput, ProbeKey};
use crate::diff::finding::{FindingId, Occurrence, ValueKinds};
use crate::diff::ledger::{Filed, Ledger};
use crate::diff::noise::facts::RunFacts;
use crate::diff::report::model::{FindingKind, Noise, OneSidedCall};
use crate::trace::context::{Input, InputCall};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;

/// These bound memory: once so many inputs or failures wait for their counterparts, more of them
/// are not compared, and the report says so.
const MAX_WAITING: usize = 100_000;
const MAX_FAILURES: usize = 1_000;

/// Two inputs can pair if these are equal.
#[derive(Clone, PartialEq, Eq, Hash)]
struct InputKey {
    call: InputCall,
    name: Bytes,
    /// Only for a question about a descriptor.
    statement: Option<ProbeKey>,
    /// For a read of a file: how many came before it since the file was opened.
    earlier_reads: u64,
}

/// An input that has no counterpart yet.
struct WaitingInput<'t> {
    side: Side,
    placed: PlacedInput<'t>,
}

/// The reads that one statement has made of a pipe or a socket.
#[derive(Default)]
struct StreamReads {
    bytes: Pair<i64>,
    /// The finding, if it began with two reads of different sizes.
    uneven: Option<FindingId>,
    has_differed: bool,
}

#[derive(Default)]
pub struct InputMatcher<'t> {
    /// Those under one key are all of one run.
    waiting: FxHashMap<InputKey, VecDeque<WaitingInput<'t>>>,
    waiting_count: usize,
    /// Calls that have failed in one run since the runs were last at a common statement.
    failures: Vec<WaitingInput<'t>>,
    /// Each run's latest question about a path since then, if it still waits.
    latest_paths: Pair<Option<InputKey>>,
    /// Whether the other run failed alike cannot be known for now.
    is_in_gap: bool,
    has_overflowed: bool,
    /// By descriptor, how often each run has read it since it was opened.
    reads: Pair<FxHashMap<i32, u64>>,
    streams: FxHashMap<InputKey, StreamReads>,
}

impl<'t> InputMatcher<'t> {
    /// Returns the finding, if the question has had another answer in the other run.
    pub fn add(
        &mut self,
        side: Side,
        placed: PlacedInput<'t>,
        facts: &RunFacts,
        ledger: &mut Ledger,
    ) -> Option<FindingId> {
        let input = &placed.input;
        if input.is_retry() {
            return None;
        }
        if input.errno.is_some() && input.call.is_recorded_only_on_failure() {
            self.add_failure(side, placed, ledger);
            return None;
        }
        let key = InputKey {
            earlier_reads: self.count_read(side, input),
            call: input.call.clone(),
            name: input.name.clone(),
            statement: match placed.stack.first() {
                Some(probe) if input.names_descriptor() => Some(probe.key),
                _ => None,
            },
        };
        if input.is_about_file() && !placed.stack.is_empty() {
            self.latest_paths[side] = Some(key.clone());
        }
        let mut stream = None;
        if input.call == InputCall::Read && input.names_descriptor() && input.errno.is_none() {
            let reads = self.streams.entry(key.clone()).or_default();
            reads.bytes[side] = reads.bytes[side].saturating_add(input.result);
            stream = Some(reads);
        }
        let queue = self.waiting.get_mut(&key);
        if let Some(queue) = queue
            && let Some(other) = queue.pop_front_if(|waiting| waiting.side != side)
        {
            // Each read of a file has a key of its own.
            if queue.is_empty() {
                self.waiting.remove(&key);
            }
            self.waiting_count -= 1;
            let both = Pair::seen_from(side, placed, other.placed);
            let is_uneven = both.all(|it| it.input.errno.is_none())
                && both.good.input.result != both.bad.input.result;
            let earlier_findings = ledger.findings().len();
            let finding = compare(both, facts, ledger)?;
            if let Some(reads) = stream
                && !std::mem::replace(&mut reads.has_differed, true)
                && is_uneven
                && finding >= earlier_findings
            {
                reads.uneven = Some(finding);
            }
            return Some(finding);
        }
        if self.waiting_count < MAX_WAITING {
            let queue = self.waiting.entry(key).or_default();
            queue.push_back(WaitingInput { side, placed });
            self.waiting_count += 1;
        } else {
            self.has_overflowed = true;
        }
        None
    }

    fn count_read(&mut self, side: Side, input: &Input) -> u64 {
        match (&input.call, input.fd) {
            (InputCall::Open | InputCall::Create, _) => {
                self.reads[side].remove(&(input.result as i32));
                0
            }
            (InputCall::Read, Some(fd)) if !input.names_descriptor() => {
                let count = self.reads[side].entry(fd).or_default();
                *count += 1;
                *count - 1
            }
            _ => 0,
        }
    }

    fn add_failure(&mut self, side: Side, placed: PlacedInput<'t>, ledger: &mut Ledger) {
        let is_counterpart =
            |other: &WaitingInput| other.side != side && other.placed.input.fails_as(&placed.input);
        if let Some(counterpart) = self.failures.iter().position(is_counterpart) {
            self.failures.remove(counterpart);
        } else if self.is_in_gap {
            ledger.count(Noise::Unknown, 1);
        } else if self.failures.len() < MAX_FAILURES {
            self.failures.push(WaitingInput { side, placed });
        } else {
            self.has_overflowed = true;
        }
    }

    /// The gap lasts until `reach_paired_events`.
    pub fn begin_gap(&mut self) {
        self.is_in_gap = true;
    }

    #[inline]
    pub fn reach_paired_events(&mut self, ledger: &mut Ledger) {
        if !self.failures.is_empty() || self.latest_paths.any(Option::is_some) {
            self.file_failures(ledger);
        }
        self.is_in_gap = false;
    }

    /// Makes findings of the failures that only one run had. Both runs must have come equally far.
    pub fn file_failures(&mut self, ledger: &mut Ledger) {
        if let Some(keys) = std::mem::take(&mut self.latest_paths).transpose() {
            self.pair_other_paths(keys, ledger);
        }
        for WaitingInput { side, placed } in self.failures.drain(..) {
            file(
                &placed,
                Pair::seen_from(side, Some(&placed), None),
                placed.nanos,
                ledger,
            );
        }
    }

    fn pair_other_paths(&mut self, keys: Pair<InputKey>, ledger: &mut Ledger) -> Option<()> {
        let latest = |side: Side| {
            self.waiting
                .get(&keys[side])?
                .back()
                .filter(|it| it.side == side)
        };
        let both = Pair::of(latest).transpose()?.map(|it| &it.placed);
        let has_failed = both.map(|it| it.input.errno.is_some());
        let is_same_call =
            keys.good.call == keys.bad.call && both.good.stack[0].key == both.bad.stack[0].key;
        if !is_same_call || has_failed.good == has_failed.bad {
            return None;
        }
        let both = Pair::of(|side| self.waiting.get_mut(&keys[side])?.pop_back()).transpose()?;
        self.waiting_count -= 2;
        let inputs = both.each_ref().map(|it| Some(&it.placed));
        let nanos = both.good.placed.nanos.saturating_add(both.bad.placed.nanos);
        let failed = if has_failed.bad {
            &both.bad
        } else {
            &both.good
        };
        file(&failed.placed, inputs, nanos, ledger);
        Some(())
    }

    /// Lists the failed calls and the opened files that are left without a counterpart.
    fn list_one_sided(&self, ledger: &mut Ledger) {
        let mut left: Vec<&WaitingInput> = self.waiting.values().flatten().collect();
        left.sort_by_key(|it| (it.placed.nanos, it.placed.input.name.clone()));
        for WaitingInput { side, placed } in left {
            let input = &placed.input;
            let is_open = matches!(input.call, InputCall::Open | InputCall::Create);
            if (is_open || input.errno.is_some()) && !input.is_volatile() {
                ledger.add_one_sided(OneSidedCall {
                    run: side.name(),
                    call: input.question(),
                    result: input.outcome(),
                    location: placed.stack.first().map(|probe| probe.location()),
                });
            }
        }
    }

    /// At the end of a pair of tasks.
    pub fn finish_tasks(&mut self, ledger: &mut Ledger) {
        // The bad run may have ended before it came to a call that fails harmlessly in every run.
        self.failures.retain(|failure| {
            failure.side == Side::Bad || !matches!(failure.placed.input.call, InputCall::Unknown(_))
        });
        self.file_failures(ledger);
        if !self.is_in_gap {
            self.list_one_sided(ledger);
        }
        for (_, reads) in self.streams.drain() {
            if let Some(finding) = reads.uneven
                && reads.bytes.good == reads.bytes.bad
                && !ledger.options().no_mask
            {
                ledger.mark_as_noise(finding, Noise::Scheduling);
            }
        }
        self.reads = Pair::default();
        self.waiting.clear();
        self.waiting_count = 0;
        self.is_in_gap = false;
    }

    /// Whether some inputs were not compared for lack of room.
    pub fn has_overflowed(&self) -> bool {
        self.has_overflowed
    }
}

fn compare(both: Pair<PlacedInput>, facts: &RunFacts, ledger: &mut Ledger) -> Option<FindingId> {
    let inputs = both.each_ref().map(|placed| &placed.input);
    let answers = inputs.map(|input| (input.errno, &input.value, input.hash));
    if answers.good == answers.bad {
        return None;
    }
    let placed = if both.good.stack.is_empty() {
        &both.bad
    } else {
        &both.good
    };
    if !ledger.options().no_mask
        && let Some(noise) = noise_in(inputs, facts)
    {
        let statement = placed.stack.first().copied();
        let question = inputs.good.question();
        ledger.set_aside(noise, statement, Some(&question), || {
            inputs.map(Input::outcome)
        });
        return None;
    }
    let nanos = both.good.nanos.saturating_add(both.bad.nanos);
    file(placed, both.each_ref().map(Some), nanos, ledger)
}

fn noise_in(inputs: Pair<&Input>, facts: &RunFacts) -> Option<Noise> {
    if inputs.all(|input| input.is_volatile()) {
        return Some(Noise::Random);
    }
    if inputs.good.is_getenv() {
        return None;
    }
    facts.noise_in_texts(inputs.map(|input| input.value.as_deref()).transpose()?)
}

/// The finding stands where `placed` was asked. A side without an input is one whose call did not
/// fail.
fn file(
    placed: &PlacedInput,
    both: Pair<Option<&PlacedInput>>,
    nanos: u64,
    ledger: &mut Ledger,
) -> Option<FindingId> {
    let inputs = both.map(|it| it.map(|it| &it.input));
    let outcomes = inputs.map(|input| match input {
        Some(input) if input.name != placed.input.name => {
            format!("{} for \"{}\"", input.outcome(), input.name)
        }
        Some(input) => input.outcome(),
        None => "no such failure".to_owned(),
    });
    let question = placed.input.question();
    let has_failed = inputs.iter().flatten().any(|input| input.errno.is_some());
    let mut occurrence = Occurrence {
        kind: FindingKind::Input,
        stack: &placed.stack,
        bad_line: None,
        events: both.map(|it| it.map(|it| it.position)),
        name: if inputs.any(Option::is_none) {
            placed.input.call.to_string()
        } else {
            question.clone()
        },
        variable: Some(question.clone()),
        kinds: if has_failed {
            ValueKinds::MINUS_ONE
        } else {
            ValueKinds::OTHER
        },
        reveals: None,
    };
    // This is asked first, so that an unstable file does not become a difference in context.
    if ledger.is_unstable(&occurrence) {
        let statement = placed.stack.first().copied();
        ledger.set_aside(Noise::Unstable, statement, Some(&question), || outcomes);
        return None;
    }
    occurrence.reveals = ledger.context_behind_input(inputs);
    let filed = ledger.file(occurrence, nanos);
    if let Filed::New(id) = filed {
        ledger.complete(id, outcomes.into());
    }
    filed.id()
}
