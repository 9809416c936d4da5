//! The facts of two runs against which values are tested: their pids, their clocks and what they
//! were given.

use crate::base::{Pair, Side, base_name};
use crate::diff::align::{TaskPair, execs};
use crate::diff::parts::common_prefix;
use crate::diff::report::model::Noise;
use crate::trace::Trace;
use crate::trace::note::Note;
use crate::vars::Types;
use rustc_hash::FxHashSet;
use std::ops::RangeInclusive;

const NANOS_PER_SECOND: i128 = 1_000_000_000;
const SECONDS_PER_DAY: i128 = 86_400;
/// All time zones lie a multiple of a quarter of an hour apart.
const TIME_ZONE_STEP_SECONDS: i128 = 900;
/// Added to both ends of a run: for coarse clocks, and for the time between its last note and its
/// end.
const SLACK_NANOS: i128 = NANOS_PER_SECOND / 20;
/// In text, smaller numbers than these are not taken for a pid on its own, or for a clock's
/// reading.
const MIN_PID_IN_TEXT: i128 = 100;
const MIN_CLOCK_IN_TEXT: i128 = 1_000_000;

/// The nanoseconds that each clock showed during one run.
struct ClockRanges {
    wall: RangeInclusive<i128>,
    monotonic: RangeInclusive<i128>,
}

/// What the processes of one run were started with.
#[derive(Default)]
struct StartedWith<'t> {
    /// Whole entries, as `NAME=value`.
    environment: FxHashSet<&'t [u8]>,
    /// The paths of the programs, and their last components.
    programs: FxHashSet<&'t [u8]>,
    /// The first process's arguments, and the values of its environment.
    given: Vec<&'t [u8]>,
}

pub struct RunFacts<'t> {
    pub types: Pair<&'t Types>,
    /// The pids and tids of tasks that pair.
    pids: FxHashSet<Pair<i128>>,
    clocks: Pair<ClockRanges>,
    started_with: Pair<StartedWith<'t>>,
}

impl<'t> RunFacts<'t> {
    pub fn new(traces: Pair<&'t Trace>, pairs: &[TaskPair<'t>]) -> RunFacts<'t> {
        let mut pids = FxHashSet::default();
        for tasks in pairs.iter().filter_map(|pair| pair.tasks.transpose()) {
            pids.insert(tasks.map(|task| task.pid.into()));
            pids.insert(tasks.map(|task| task.tid.into()));
        }
        RunFacts {
            types: traces.map(Trace::types),
            pids,
            clocks: traces.map(ClockRanges::of),
            started_with: traces.map(StartedWith::of),
        }
    }

    /// Whether these are the ids of two tasks that pair.
    pub fn are_pids(&self, numbers: Pair<i128>) -> bool {
        self.pids.contains(&numbers)
    }

    /// Whether these bytes are part of what the first process was started with.
    pub fn was_given(&self, side: Side, bytes: &[u8]) -> bool {
        let mut given = self.started_with[side].given.iter();
        !bytes.is_empty() && given.any(|given| memchr::memmem::find(given, bytes).is_some())
    }

    pub fn is_environment_entry(&self, side: Side, text: &[u8]) -> bool {
        self.started_with[side].environment.contains(text)
    }

    pub fn is_program_name(&self, side: Side, text: &[u8]) -> bool {
        self.started_with[side].programs.contains(text)
    }

    /// Whether each is a time within its own run, in the same unit and by the same clock.
    pub fn are_clock_readings(&self, numbers: Pair<i128>, at_least: i128) -> bool {
        if numbers.any(|&number| number < at_least) {
            return false;
        }
        let clocks = self.clocks.each_ref();
        for ranges in [clocks.map(|it| &it.wall), clocks.map(|it| &it.monotonic)] {
            for nanos_per_unit in [1, 1_000, 1_000_000, NANOS_PER_SECOND] {
                let is_within = |side: Side| {
                    let first = ranges[side].start() / nanos_per_unit;
                    let last = ranges[side].end() / nanos_per_unit;
                    (first..=last).contains(&numbers[side])
                };
                if Side::BOTH.into_iter().all(is_within) {
                    return true;
                }
            }
        }
        false
    }

    /// Whether two numbers are as far apart as the runs were, in units of so many seconds. With a
    /// `cycle`, as the minutes of the hour have one, whole cycles do not count.
    pub fn are_as_far_apart(
        &self,
        numbers: Pair<i128>,
        unit_seconds: i128,
        cycle: Option<i128>,
    ) -> bool {
        let unit = unit_seconds * NANOS_PER_SECOND;
        let first = Pair::of(|side| self.clocks[side].wall.start() / unit);
        let last = Pair::of(|side| self.clocks[side].wall.end() / unit);
        let least = first.bad - last.good;
        let most = last.bad - first.good;
        let mut beyond_least = numbers.bad.wrapping_sub(numbers.good).wrapping_sub(least);
        if let Some(cycle) = cycle {
            beyond_least = beyond_least.rem_euclid(cycle);
        }
        (0..=most - least).contains(&beyond_least)
    }

    /// The noise, if two texts are the same but for pids and times written in decimal.
    pub fn noise_in_texts(&self, texts: Pair<&[u8]>) -> Option<Noise> {
        let pieces = TextPieces::of(texts)?;
        let mut noise = None;
        for at in 0..pieces.len() {
            if pieces.0.good[at] == pieces.0.bad[at] {
                continue;
            }
            let numbers = pieces.numbers(at)?;
            if self.are_pids(numbers) && (numbers.good >= MIN_PID_IN_TEXT || pieces.len() > 1) {
                noise = Some(Noise::Pid);
            } else if self.are_clock_readings(numbers, MIN_CLOCK_IN_TEXT)
                || self.is_in_time_of_day(&pieces, at)
            {
                noise = Some(Noise::Clock);
            } else {
                return None;
            }
        }
        noise
    }

    /// Whether the number at `at` is the hours, minutes, seconds or fraction of an `HH:MM:SS.F`
    /// that was the present in both runs.
    fn is_in_time_of_day(&self, pieces: &TextPieces, at: usize) -> bool {
        let possible_starts = (0..4).filter_map(|field| at.checked_sub(2 * field));
        let mut times = possible_starts.filter_map(|start| pieces.seconds_of_day(start));
        times.any(|seconds| {
            let is_now_in_some_zone = |side: Side| {
                let first = self.clocks[side].wall.start() / NANOS_PER_SECOND;
                let last = self.clocks[side].wall.end() / NANOS_PER_SECOND;
                (seconds[side] - first).rem_euclid(TIME_ZONE_STEP_SECONDS) <= last - first
            };
            Side::BOTH.into_iter().all(is_now_in_some_zone)
                && self.are_as_far_apart(seconds, 1, Some(SECONDS_PER_DAY))
        })
    }

    /// `mkstemp` and its kin fill in six letters and digits, and other libraries about as many.
    pub fn are_temporary_names(&self, texts: Pair<&[u8]>) -> bool {
        if texts.good.len() != texts.bad.len() {
            return false;
        }
        let start = common_prefix(texts);
        let from_the_end = texts.good.iter().rev().zip(texts.bad.iter().rev());
        let end = texts.good.len() - from_the_end.take_while(|(a, b)| a == b).count();
        let parts = texts.map(|text| text.get(start..end).unwrap_or_default());
        let may_be_filled_in = |side: Side| {
            (4..=10).contains(&parts[side].len())
                && parts[side].iter().all(u8::is_ascii_alphanumeric)
                && !self.was_given(side, parts[side])
        };
        let is_word = |part: &&[u8]| {
            part.iter().skip(1).all(u8::is_ascii_lowercase)
                || part.iter().all(u8::is_ascii_uppercase)
                || part.iter().all(u8::is_ascii_digit)
        };
        let prefix = texts.good[..start].to_ascii_lowercase();
        let mentions = |word: &[u8]| memchr::memmem::find(&prefix, word).is_some();
        (mentions(b"tmp") || mentions(b"temp"))
            && Side::BOTH.into_iter().all(may_be_filled_in)
            && !parts.all(is_word)
    }
}

/// Two texts, each cut into equally many runs of digits and runs of other bytes.
struct TextPieces<'a>(Pair<Vec<&'a [u8]>>);

impl<'a> TextPieces<'a> {
    fn of(texts: Pair<&'a [u8]>) -> Option<TextPieces<'a>> {
        let are_alike = |a: &u8, b: &u8| a.is_ascii_digit() == b.is_ascii_digit();
        let pieces: Pair<Vec<_>> = texts.map(|text| text.chunk_by(are_alike).collect());
        if pieces.good.len() != pieces.bad.len() {
            return None;
        }
        Some(TextPieces(pieces))
    }

    fn len(&self) -> usize {
        self.0.good.len()
    }

    fn numbers(&self, at: usize) -> Option<Pair<i128>> {
        Pair::of(|side| str::from_utf8(self.0[side].get(at)?).ok()?.parse().ok()).transpose()
    }

    /// Reads `HH:MM:SS` from the piece at `at` on. The hours may have a date joined to their front.
    fn seconds_of_day(&self, at: usize) -> Option<Pair<i128>> {
        let (hours, minutes, seconds) = (
            self.numbers(at)?,
            self.numbers(at + 2)?,
            self.numbers(at + 4)?,
        );
        if self.0.good[at + 1] != b":" || self.0.good[at + 3] != b":" {
            return None;
        }
        Some(Pair::of(|side| {
            (hours[side] % 100 * 60 + minutes[side] % 100) * 60 + seconds[side] % 100
        }))
    }
}

impl<'t> StartedWith<'t> {
    fn of(trace: &'t Trace) -> StartedWith<'t> {
        let mut started = StartedWith::default();
        for (index, (_, context)) in trace.tasks().iter().flat_map(execs).enumerate() {
            if index == 0 {
                started.given.extend(context.variables().into_values());
                started
                    .given
                    .extend(context.arguments.iter().map(|word| &**word));
            }
            started
                .environment
                .extend(context.environment.iter().map(|entry| &**entry));
            let paths = [
                Some(&context.program),
                context.invoked_as.as_ref(),
                context.arguments.first(),
            ];
            for path in paths.into_iter().flatten() {
                started.programs.insert(path);
                if let Ok(path) = str::from_utf8(path) {
                    started.programs.insert(base_name(path).as_bytes());
                }
            }
        }
        started
    }
}

impl ClockRanges {
    fn of(trace: &Trace) -> ClockRanges {
        let recording = trace.recording();
        let facts = || trace.tasks().iter().flat_map(|task| &task.facts);
        // Events count their time from a little after the recording began. An exec shows by how
        // much.
        let delay = facts().find_map(|fact| match &fact.note {
            Note::Exec { context, .. } => {
                let since_recording = context.wall_clock.saturating_sub(recording.unix_nanos);
                Some(since_recording.saturating_sub(fact.nanos))
            }
            _ => None,
        });
        let last_fact = facts().map(|fact| fact.nanos).max();
        let length = i128::from(delay.unwrap_or(0)) + i128::from(last_fact.unwrap_or(0));
        let from =
            |start: u64| i128::from(start) - SLACK_NANOS..=i128::from(start) + length + SLACK_NANOS;
        ClockRanges {
            wall: from(recording.unix_nanos),
            monotonic: from(recording.monotonic_nanos),
        }
    }
}
