//! The facts of two runs against which values are tested: their pids, their clocks and what they were given.

use crate::base::base_name;
use crate::diff::align::{BAD, GOOD, Pair, execs};
use crate::diff::observe::values::common_prefix;
use crate::diff::report::model::Noise;
use crate::trace::Trace;
use crate::trace::note::Note;
use crate::vars::Types;
use rustc_hash::FxHashSet;
use std::ops::RangeInclusive;

const NANOS: i128 = 1_000_000_000;
/// For coarse clocks, and for the time between a run's last note and its end.
const SLACK: i128 = NANOS / 20;

pub struct Runs<'t> {
    pub types: [&'t Types; 2],
    pids: FxHashSet<[i128; 2]>,
    /// The nanoseconds that the wall clock and the monotonic clock showed during each run.
    clocks: [[RangeInclusive<i128>; 2]; 2],
    pub(super) environments: [FxHashSet<&'t [u8]>; 2],
    /// The arguments and the values of the environment.
    given: [Vec<&'t [u8]>; 2],
    pub(super) programs: [FxHashSet<&'t [u8]>; 2],
}

impl<'t> Runs<'t> {
    pub fn new(traces: [&'t Trace; 2], pairs: &[Pair<'t>]) -> Runs<'t> {
        let contexts = traces.map(|trace| {
            trace
                .tasks()
                .iter()
                .flat_map(execs)
                .map(|(_, it)| it)
                .collect::<Vec<_>>()
        });
        let mut pids = FxHashSet::default();
        for [good, bad] in pairs
            .iter()
            .filter_map(|pair| Some([pair.tasks[GOOD]?, pair.tasks[BAD]?]))
        {
            pids.extend([[good.pid, bad.pid], [good.tid, bad.tid]].map(|ids| ids.map(i128::from)));
        }
        let environments = contexts.each_ref().map(|all| {
            all.iter()
                .flat_map(|it| &it.environment)
                .map(|it| &**it)
                .collect()
        });
        let given = contexts.each_ref().map(|all| {
            let values = all
                .iter()
                .take(1)
                .flat_map(|it| it.variables().into_values());
            values
                .chain(
                    all.iter()
                        .take(1)
                        .flat_map(|it| &it.arguments)
                        .map(|it| &**it),
                )
                .collect()
        });
        let programs = contexts.each_ref().map(|all| {
            let paths = all.iter().flat_map(|it| {
                [
                    Some(&it.program),
                    it.invoked_as.as_ref(),
                    it.arguments.first(),
                ]
            });
            let with_name = |path: &'t [u8]| {
                [
                    path,
                    str::from_utf8(path).map_or(path, |path| base_name(path).as_bytes()),
                ]
            };
            paths.flatten().flat_map(|path| with_name(path)).collect()
        });
        Runs {
            types: traces.map(Trace::types),
            pids,
            clocks: traces.map(clocks),
            environments,
            given,
            programs,
        }
    }

    /// Whether these are the ids of two tasks that pair.
    pub fn are_pids(&self, numbers: [i128; 2]) -> bool {
        self.pids.contains(&numbers)
    }

    /// Whether these bytes are part of what the process was started with.
    pub fn was_given(&self, side: usize, bytes: &[u8]) -> bool {
        !bytes.is_empty()
            && self.given[side]
                .iter()
                .any(|given| memchr::memmem::find(given, bytes).is_some())
    }

    /// Whether each is a time within its own run, in the same unit and by the same clock.
    pub fn are_clock_readings(&self, numbers: [i128; 2], at_least: i128) -> bool {
        let is_within = |side: usize, clock: usize, unit: i128| {
            let range = &self.clocks[side][clock];
            numbers[side] >= at_least
                && (range.start() / unit..=range.end() / unit).contains(&numbers[side])
        };
        let units = [1, 1_000, 1_000_000, NANOS];
        (0..2).any(|clock| {
            units
                .iter()
                .any(|&unit| is_within(GOOD, clock, unit) && is_within(BAD, clock, unit))
        })
    }

    /// Whether two numbers are as far apart as the runs were, in units of so many seconds. With a `cycle`, as the
    /// minutes of the hour have one, whole cycles do not count.
    pub fn are_as_far_apart(
        &self,
        [good, bad]: [i128; 2],
        unit: i128,
        cycle: Option<i128>,
    ) -> bool {
        let [first, last] = [RangeInclusive::start, RangeInclusive::end].map(|end| {
            self.clocks
                .each_ref()
                .map(|[wall, _]| end(wall) / (unit * NANOS))
        });
        let (least, most) = (first[BAD] - last[GOOD], last[BAD] - first[GOOD]);
        let beyond = bad.wrapping_sub(good).wrapping_sub(least);
        (0..=most - least).contains(&cycle.map_or(beyond, |cycle| beyond.rem_euclid(cycle)))
    }

    /// The noise, if two texts are the same but for pids and times written in decimal.
    pub fn noise_in_texts(&self, texts: [&[u8]; 2]) -> Option<Noise> {
        let [good, bad] =
            texts.map(|text| text.chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()));
        let pieces: [Vec<&[u8]>; 2] = [good.collect(), bad.collect()];
        if pieces[GOOD].len() != pieces[BAD].len() {
            return None;
        }
        let numbers = |at: usize| {
            let [good, bad] = pieces
                .each_ref()
                .map(|pieces| str::from_utf8(pieces.get(at)?).ok()?.parse::<i128>().ok());
            Some([good?, bad?])
        };
        let time_of_day = |at: usize| {
            let is_colon = |at: usize| pieces[GOOD].get(at).is_some_and(|piece| piece == b":");
            let [hours, minutes, seconds] = [numbers(at)?, numbers(at + 2)?, numbers(at + 4)?];
            let total = |side: usize| {
                (hours[side] % 100 * 60 + minutes[side] % 100) * 60 + seconds[side] % 100
            };
            let is_now = |side: usize| self.is_time_of_day(side, total(side));
            let is_clock = is_now(GOOD)
                && is_now(BAD)
                && self.are_as_far_apart([GOOD, BAD].map(total), 1, Some(86_400));
            (is_colon(at + 1) && is_colon(at + 3) && is_clock).then_some(())
        };
        let mut noise = None;
        for at in (0..pieces[GOOD].len()).filter(|&at| pieces[GOOD][at] != pieces[BAD][at]) {
            let numbers = numbers(at)?;
            // The last of these finds the time of which this is the fraction.
            let is_time = || {
                (0..4)
                    .filter_map(|field| at.checked_sub(2 * field))
                    .any(|at| time_of_day(at).is_some())
            };
            noise = Some(match () {
                _ if self.are_pids(numbers) && (numbers[GOOD] >= 100 || pieces[GOOD].len() > 1) => {
                    Noise::Pid
                }
                _ if self.are_clock_readings(numbers, 1_000_000) || is_time() => Noise::Clock,
                _ => return None,
            });
        }
        noise
    }

    /// In some time zone: they lie quarters of an hour apart.
    fn is_time_of_day(&self, side: usize, seconds: i128) -> bool {
        let [first, last] =
            [self.clocks[side][0].start(), self.clocks[side][0].end()].map(|nanos| nanos / NANOS);
        (seconds - first).rem_euclid(900) <= last - first
    }

    /// `mkstemp` and its kin fill in six letters and digits.
    pub fn are_temporary_names(&self, texts: [&[u8]; 2]) -> bool {
        let start = common_prefix(texts);
        let same_end = texts[GOOD]
            .iter()
            .rev()
            .zip(texts[BAD].iter().rev())
            .take_while(|(a, b)| a == b)
            .count();
        let is_scrambled = |side: usize| {
            let part = texts[side]
                .get(start..texts[side].len() - same_end)
                .unwrap_or_default();
            let is_word = part.iter().skip(1).all(u8::is_ascii_lowercase)
                || part.iter().all(u8::is_ascii_uppercase)
                || part.iter().all(u8::is_ascii_digit);
            let may_be_name =
                (4..=10).contains(&part.len()) && part.iter().all(u8::is_ascii_alphanumeric);
            (may_be_name && !self.was_given(side, part)).then_some(!is_word)
        };
        let folder = texts[GOOD][..start].to_ascii_lowercase();
        texts[GOOD].len() == texts[BAD].len()
            && [&b"tmp"[..], b"temp"]
                .iter()
                .any(|name| memchr::memmem::find(&folder, name).is_some())
            && is_scrambled(GOOD)
                .zip(is_scrambled(BAD))
                .is_some_and(|(good, bad)| good || bad)
    }
}

fn clocks(trace: &Trace) -> [RangeInclusive<i128>; 2] {
    let recording = trace.recording();
    let facts = || trace.tasks().iter().flat_map(|task| &task.facts);
    // Events count their time from a little after the recording began, and an exec shows by how much.
    let delay = facts().find_map(|fact| match &fact.note {
        Note::Exec { context, .. } => Some(
            context
                .wall_clock
                .saturating_sub(recording.unix_nanos)
                .saturating_sub(fact.nanos),
        ),
        _ => None,
    });
    let length = i128::from(delay.unwrap_or(0))
        + i128::from(facts().map(|fact| fact.nanos).max().unwrap_or(0));
    let during = |start: u64| i128::from(start) - SLACK..=i128::from(start) + length + SLACK;
    [recording.unix_nanos, recording.monotonic_nanos].map(during)
}
