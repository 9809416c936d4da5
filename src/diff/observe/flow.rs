//! Makes a finding of each stretch in which the runs are apart.

use super::values::{Clues, Status, Tracker, Writer};
use crate::base::base_name;
use crate::base::escaped;
use crate::diff::align::{At, BAD, Event, GOOD, Outcome, Parting, Spot, Walker};
use crate::diff::ledger::{EntryId, Filed, Ledger, Sighting};
use crate::diff::noise::calibration::Kinds;
use crate::diff::report::model::{FindingKind, Noise};
use crate::diff::source;
use crate::trace::Task;
use crate::trace::context::signal_name;
use crate::trace::note::Ending;

/// Of a stretch, this many statements are searched for assignments.
const MAX_READ: u64 = 200;

/// A stretch that has begun.
pub struct Apart {
    pub status: Status,
    /// Set if this is the finding's first stretch, which is the one that it describes.
    first: Option<EntryId>,
    /// By run, the frames that are still shared.
    shared: [usize; 2],
    passed: u64,
    pub has_slipped: bool,
    surplus: Option<Surplus>,
}

/// One run leaves a loop in which the other stays.
struct Surplus {
    stayer: usize,
    depth: usize,
    /// How many loops of the frame lie around it.
    nesting: usize,
    turns: [u64; 2],
    has_left: bool,
    /// The loop is one line, so its test cannot be told from its body, and only its events can be counted.
    is_one_line: bool,
}

impl Apart {
    pub fn begin<'t>(
        walkers: &[Walker<'t>; 2],
        parting: Parting,
        tracker: &Tracker<'t>,
        clues: &Clues,
        ledger: &mut Ledger,
    ) -> Apart {
        let events = walkers.each_ref().map(Walker::event);
        let depth = deciding_depth(walkers);
        let mut stack: Vec<&Spot> = walkers[GOOD].callers(depth).collect();
        let decider = stack.first().copied();
        if stack.is_empty() {
            let alone = [BAD, GOOD]
                .into_iter()
                .filter(|&side| parting.lengths[side] > 0)
                .find_map(|side| events[side]);
            stack.extend(alone.map(|event| event.spot));
        }
        let sighting = Sighting {
            kind: FindingKind::Flow,
            stack: &stack,
            bad_line: walkers[BAD]
                .callers(depth)
                .next()
                .map(|spot| spot.probe.line),
            variable: None,
            name: String::new(),
            kinds: Kinds::OTHER,
            reveals: None,
        };
        let steps = || {
            [GOOD, BAD].map(|side| next_step(&walkers[side], depth, decider, parting.lengths[side]))
        };
        let filed = match decider {
            Some(spot) if is_assembly(spot) && parting.outcome == Outcome::Meet => {
                Err(Noise::Pointer)
            }
            Some(spot) if spot.is_in_getenv() && !ledger.options.no_mask => Err(Noise::Environment),
            Some(spot) if tracker.reads_unstable(depth, spot) => Err(Noise::Unstable),
            _ => {
                let before = ledger.latest;
                match ledger.file(
                    sighting,
                    walkers[GOOD].nanos().saturating_add(walkers[BAD].nanos()),
                ) {
                    Filed::Unstable => Err(Noise::Unstable),
                    filed => Ok((filed, before)),
                }
            }
        };
        let shared = walkers.each_ref().map(|walker| walker.stack.len());
        let has_slipped = parting.outcome == Outcome::Slip;
        let mut apart = Apart {
            status: Status::Found(None),
            first: None,
            shared,
            passed: 0,
            has_slipped,
            surplus: None,
        };
        match filed {
            Err(noise) => {
                ledger.put_aside(noise, stack.first().copied(), None, steps);
                apart.status = Status::Noise(noise);
            }
            Ok((filed, before)) => {
                apart.status = Status::Found(filed.id());
                if let Filed::New(id) = filed {
                    ledger.latest = before;
                    let (reasons, walks_environment) =
                        tracker.reasons(depth, decider, clues, ledger);
                    let is_indirect = is_indirect(walkers, depth);
                    let indirect = is_indirect
                        .then(|| "the choice was made in untraced code, or between two calls of this statement".into());
                    ledger.describe(id, steps(), indirect.or(detail(parting)), reasons);
                    ledger.entries[id].is_indirect = is_indirect;
                    ledger.entries[id].doubt = walks_environment.then_some(Noise::Environment);
                    ledger.touch(id);
                    (apart.first, apart.surplus) = (
                        Some(id),
                        Surplus::at(walkers, depth).filter(|_| !has_slipped),
                    );
                }
                if let Some(id) = filed.id() {
                    ledger.entries[id].lasting |= parting.outcome == Outcome::Apart;
                }
            }
        }
        apart
    }

    /// `is_unique` says that the other run never reaches this statement.
    pub fn pass<'t>(
        &mut self,
        walker: &Walker<'t>,
        side: usize,
        is_unique: bool,
        clues: &mut Clues<'t>,
        ledger: &mut Ledger,
    ) {
        let Some(event) = walker.event() else { return };
        self.note_writes(walker, side, clues);
        if let Some(surplus) = &mut self.surplus {
            surplus.count(walker, side);
        }
        if let Status::Found(Some(id)) = self.status {
            ledger.entries[id].lasting |= is_unique;
        }
        self.passed += 1;
        if let Some((id, line)) = self
            .first
            .zip(event.spot.probe.text.as_deref())
            .filter(|_| self.passed <= MAX_READ)
        {
            ledger.entries[id].on_edited_line |= event.spot.edited;
            let is_local = |name: &&str| {
                event
                    .spot
                    .probe
                    .variables
                    .iter()
                    .any(|variable| variable.name == *name)
            };
            clues.assigned.extend(
                source::assigned(line)
                    .filter(|name| !is_local(name))
                    .map(|name| (name, id)),
            );
        }
    }

    /// Remembers which statement changed each variable of a shared frame.
    pub fn note_writes<'t>(&mut self, walker: &Walker<'t>, side: usize, clues: &mut Clues<'t>) {
        let Some(event) = walker.event() else { return };
        self.shared[side] = self.shared[side].min(event.kept);
        if event.depth == self.shared[side]
            && let Some(spot) = walker.callers(event.depth).next()
        {
            let hit = walker.hit();
            let changed = hit
                .site
                .slots
                .iter()
                .enumerate()
                .filter(|&(slot, _)| hit.changed(slot));
            clues
                .writers
                .extend(changed.map(|(_, &key)| (key, Writer { side, spot })));
        }
    }

    pub fn end(mut self, walkers: &[Walker; 2], ledger: &mut Ledger) {
        if let Status::Found(Some(id)) = self.status {
            ledger.touch(id);
        }
        let (Some(id), Some(surplus)) = (self.first, &mut self.surplus) else {
            return;
        };
        surplus.count(&walkers[surplus.stayer], surplus.stayer);
        if surplus.turns[GOOD] != surplus.turns[BAD] {
            let finding = &mut ledger.entries[id].finding;
            let next = format!(
                "here the good run {}, and the bad run {}",
                finding.good, finding.bad
            );
            finding.detail.get_or_insert(next);
            [finding.good, finding.bad] = [GOOD, BAD].map(|side| {
                let goes_on = side == surplus.stayer
                    && !surplus.has_left
                    && matches!(walkers[side].at, At::Gap(_));
                let at_least = if goes_on { "at least " } else { "" };
                match surplus.turns[side] {
                    0 => "never enters the loop".to_owned(),
                    turns @ 2.. if surplus.is_one_line => {
                        format!("passes this line {at_least}{turns} times in its loop")
                    }
                    1 => format!("runs the loop {at_least}once"),
                    turns => format!("runs the loop {at_least}{turns} times"),
                }
            });
        }
    }
}

impl Surplus {
    fn at(walkers: &[Walker; 2], depth: usize) -> Option<Surplus> {
        // A run that calls from a statement is still in that statement's loops.
        let loops = |side: usize| match walkers[side].event().filter(|event| event.kept >= depth) {
            Some(event) if event.depth == depth => event.spot.loops.len(),
            Some(_) => walkers[side]
                .callers(depth)
                .next()
                .map_or(0, |spot| spot.loops.len()),
            None => 0,
        };
        let stayer = if loops(GOOD) > loops(BAD) { GOOD } else { BAD };
        let (nesting, mut turns) = (loops(1 - stayer), [0; 2]);
        let last = walkers[stayer].callers(depth).next().map(|spot| spot.id);
        let is_one_line = walkers[stayer]
            .event()
            .is_some_and(|event| event.kept == event.depth && Some(event.spot.id) == last);
        turns[1 - stayer] =
            turns_so_far(&walkers[1 - stayer], depth, nesting, is_one_line).unwrap_or(0);
        let leaves = walkers[1 - stayer].event().is_some();
        (loops(stayer) > nesting && leaves).then_some(Surplus {
            stayer,
            depth,
            nesting,
            turns,
            has_left: false,
            is_one_line,
        })
    }

    fn count(&mut self, walker: &Walker, side: usize) {
        if side == self.stayer && !self.has_left {
            match turns_so_far(walker, self.depth, self.nesting, self.is_one_line) {
                Some(turns) => self.turns[side] = turns.max(self.turns[side]),
                None => self.has_left = self.turns[side] > 0,
            }
        }
    }
}

/// A turn that has come no further than the loop's first statement, which is mostly its test, does not count.
fn turns_so_far(walker: &Walker, depth: usize, nesting: usize, is_one_line: bool) -> Option<u64> {
    let turns = walker
        .loops
        .iter()
        .filter(|turns| turns.depth == depth)
        .nth(nesting)?;
    Some(turns.count + u64::from(is_one_line || walker.callers(depth).next()?.rank != turns.head))
}

/// The depth of the frame whose statement sent the runs different ways; 0 if that was untraced code.
fn deciding_depth(walkers: &[Walker; 2]) -> usize {
    let kept = walkers
        .each_ref()
        .map(|walker| walker.event().map(|event| event.kept));
    let of_good = |side: usize| {
        (kept[side].unwrap_or(0) + walkers[GOOD].stack.len())
            .saturating_sub(walkers[side].stack.len())
    };
    let depth = of_good(GOOD).max(of_good(BAD));
    // A run that ends where the other goes on did so at its last statement.
    if kept.contains(&None) && depth > 0 {
        walkers[GOOD].stack.len()
    } else {
        depth
    }
}

/// Whether both runs have come back from a call to the statement at this depth, and one of them calls again.
fn is_indirect(walkers: &[Walker; 2], depth: usize) -> bool {
    let calls = |walker: &Walker| {
        walker
            .event()
            .is_some_and(|event| event.kept == depth && event.depth > depth)
    };
    depth == 0 || walkers[GOOD].stack.len() > depth && walkers.iter().any(calls)
}

/// Hand-written string functions branch on how their arguments are aligned.
fn is_assembly(spot: &Spot) -> bool {
    spot.probe.file.ends_with(".S")
}

fn next_step(walker: &Walker, depth: usize, decider: Option<&Spot>, length: u64) -> String {
    let At::Event(Event {
        spot,
        kept,
        depth: own,
    }) = walker.at
    else {
        return ending(walker.task())
            .map_or_else(|| "ends".to_owned(), |ending| format!("ends: {ending}"));
    };
    let (function, line) = (escaped(&spot.probe.function), spot.probe.line);
    match decider {
        None if length == 0 => "does not come here".to_owned(),
        None => format!("enters {function} from untraced code"),
        Some(decider) if kept < depth => {
            format!("returns from {}", escaped(&decider.probe.function))
        }
        Some(decider) if own == kept && decider.probe.function == spot.probe.function => {
            format!("goes on to line {line}")
        }
        _ if own == kept => format!(
            "goes on to {}:{line} in {function}",
            escaped(base_name(&spot.probe.file))
        ),
        _ => format!("calls {function}"),
    }
}

fn detail(parting: Parting) -> Option<String> {
    let [good, bad] = parting.lengths;
    match parting.outcome {
        Outcome::Meet => None,
        Outcome::Slip if good > 0 => {
            Some("the good run has turns of a loop that the bad run lacks".into())
        }
        Outcome::Slip => Some("the bad run has turns of a loop that the good run lacks".into()),
        Outcome::Apart => Some(format!(
            "they never meet again ({good} more events against {bad})"
        )),
        Outcome::Unknown => Some("a gap hides whether they meet again".into()),
    }
}

/// How a task ended, if it was seen to.
pub fn ending(task: &Task) -> Option<String> {
    match task.ending()? {
        Ending::Exited(status) => Some(format!("exit status {status}")),
        Ending::Killed(signal) => Some(format!("killed by {}", signal_name(signal))),
        Ending::Detached => None,
    }
}
