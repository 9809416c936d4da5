//! Makes a finding of each stretch in which the runs are apart.
//!
//! The finding stands at the statement that decided: the last one that both runs ran in the
//! innermost frame that either of them is still in. It says what each run did next. If one run left
//! a loop in which the other stayed, it gives their numbers of iterations instead.

use super::values::{Classification, LastWriter, Provenance, ValueTracker};
use crate::base::{Pair, Side, base_name, escaped};
use crate::diff::align::{Divergence, KeyedProbe, Rejoining, TaskWalker, WalkerAt};
use crate::diff::finding::{FindingDetails, FindingId, Occurrence};
use crate::diff::ledger::{Filed, Ledger};
use crate::diff::report::model::Noise;
use crate::trace::RecordedTask;
use crate::trace::context::signal_name;
use crate::trace::note::Ending;

/// Of a stretch, this many statements are searched for assignments. Lexing all would be expensive.
const MAX_LINES_SEARCHED: u64 = 200;

/// A divergence after which the runs have not rejoined yet.
pub struct OpenDivergence {
    classification: Classification,
    /// Set if this is the finding's first occurrence, which is the one that it describes.
    new_finding: Option<FindingId>,
    /// How many of the frames from before the divergence each run is still in.
    shared_frames: Pair<usize>,
    events: u64,
    is_insertion: bool,
    uneven_loop: Option<UnevenLoop>,
}

impl OpenDivergence {
    pub fn begin<'t>(
        walkers: &Pair<TaskWalker<'t>>,
        divergence: Divergence,
        values: &ValueTracker<'t>,
        provenance: &Provenance,
        ledger: &mut Ledger,
    ) -> OpenDivergence {
        let depth = deciding_depth(walkers);
        let mut stack: Vec<&KeyedProbe> = walkers.good.callers(depth).collect();
        let decider = stack.first().copied();
        let mut events = walkers.each_ref().map(|walker| walker.position_at(depth));
        if decider.is_none() {
            // Untraced code decided, so the finding stands at the first statement that it led to.
            let first_unpaired = [Side::Bad, Side::Good]
                .into_iter()
                .filter(|&side| divergence.lengths[side] > 0)
                .find_map(|side| Some((side, walkers[side].event()?)));
            if let Some((side, event)) = first_unpaired {
                stack.push(event.probe);
                events = Pair::seen_from(side, walkers[side].position(), None);
            }
        }
        let actions = || {
            let action = |side: Side, line_words: &str| {
                let length = divergence.lengths[side];
                next_action(&walkers[side], depth, decider, length, line_words)
            };
            let mut actions = Pair::of(|side| action(side, "line"));
            if actions.good == actions.bad {
                actions.bad = action(Side::Bad, "another statement of line");
            }
            actions
        };
        let mut open = OpenDivergence {
            classification: Classification::Finding(None),
            new_finding: None,
            shared_frames: walkers.each_ref().map(|walker| walker.stack.len()),
            events: 0,
            is_insertion: divergence.rejoining == Rejoining::AfterInsertion,
            uneven_loop: None,
        };

        let mut noise =
            decider.and_then(|decider| noise_at(decider, depth, divergence, values, ledger));
        if noise.is_none() {
            let occurrence = Occurrence {
                bad_line: walkers.bad.statement_at(depth).map(|probe| probe.line),
                events,
                ..Occurrence::of_flow(&stack)
            };
            let nanos = walkers.good.nanos().saturating_add(walkers.bad.nanos());
            let filed = ledger.file(occurrence, nanos);
            match filed {
                Filed::New(id) => open.new_finding = Some(id),
                Filed::Unstable => noise = Some(Noise::Unstable),
                Filed::Again(_) | Filed::Dropped => {}
            }
            open.classification = Classification::Finding(filed.id());
            if let Some(id) = filed.id()
                && divergence.rejoining == Rejoining::Never
            {
                ledger.mark_lasting(id);
            }
        }
        if let Some(noise) = noise {
            ledger.set_aside(noise, stack.first().copied(), None, actions);
            open.classification = Classification::Noise(noise);
        }

        if let Some(id) = open.new_finding {
            let is_indirect = is_indirect(walkers, depth);
            let details = FindingDetails {
                values: actions(),
                detail: detail(divergence, is_indirect),
                reasons: values.reasons_for_branch(depth, decider, provenance, ledger),
                is_indirect,
                ..FindingDetails::default()
            };
            ledger.complete(id, details);
            if !open.is_insertion {
                open.uneven_loop = UnevenLoop::at(walkers, depth);
            }
        }
        open
    }

    /// Whether the stretch is whole iterations of a loop that only one run has.
    pub fn is_insertion(&self) -> bool {
        self.is_insertion
    }

    /// Takes an event of the stretch. `is_unique` says that the other run never reaches its
    /// statement.
    pub fn pass<'t>(
        &mut self,
        walker: &TaskWalker<'t>,
        side: Side,
        is_unique: bool,
        provenance: &mut Provenance<'t>,
        ledger: &mut Ledger,
    ) {
        let Some(event) = walker.event() else { return };
        self.note_writes(walker, side, provenance);
        if let Some(uneven) = &mut self.uneven_loop
            && uneven.stayer == side
        {
            uneven.count(walker);
        }
        if let Some(id) = self.classification.finding()
            && is_unique
        {
            ledger.mark_lasting(id);
        }
        self.events += 1;
        if self.events <= MAX_LINES_SEARCHED
            && let Some(id) = self.new_finding
            && let Some(line) = event.probe.source()
        {
            if event.probe.is_edited {
                ledger.mark_on_edited_line(id);
            }
            provenance.note_assignments(line, id, &event.probe.variables);
        }
    }

    /// The walkers are where the runs rejoin, or at a gap or their end.
    pub fn end<'t>(
        mut self,
        walkers: &Pair<TaskWalker<'t>>,
        provenance: &mut Provenance<'t>,
        ledger: &mut Ledger,
    ) {
        for side in Side::BOTH {
            self.note_writes(&walkers[side], side, provenance);
        }
        provenance.just_rejoined = Some(self.classification);
        if let Some(id) = self.classification.finding() {
            ledger.touch(id);
        }
        if let (Some(id), Some(uneven)) = (self.new_finding, &mut self.uneven_loop) {
            uneven.count(&walkers[uneven.stayer]);
            if uneven.iterations.good != uneven.iterations.bad {
                ledger.restate_flow(id, Pair::of(|side| uneven.describe(&walkers[side], side)));
            }
        }
    }

    /// Remembers which statement changed each variable of a shared frame.
    fn note_writes<'t>(
        &mut self,
        walker: &TaskWalker<'t>,
        side: Side,
        provenance: &mut Provenance<'t>,
    ) {
        let Some(event) = walker.event() else { return };
        self.shared_frames[side] = self.shared_frames[side].min(event.kept);
        if event.depth == self.shared_frames[side]
            && let Some(statement) = walker.statement_at(event.depth)
        {
            let hit = walker.hit();
            for (slot, &key) in hit.site.slots.iter().enumerate() {
                if hit.changed(slot) {
                    let position = walker.position_at(event.depth);
                    let writer = LastWriter {
                        side,
                        statement,
                        position,
                    };
                    provenance.last_writers.insert(key, writer);
                }
            }
        }
    }
}

/// The noise that explains why `decider`, in the frame at `depth`, went two ways.
fn noise_at<'t>(
    decider: &'t KeyedProbe<'t>,
    depth: usize,
    divergence: Divergence,
    values: &ValueTracker<'t>,
    ledger: &Ledger,
) -> Option<Noise> {
    if ledger.options().no_mask {
        return values
            .reads_unstable(depth, decider)
            .then_some(Noise::Unstable);
    }
    // String functions that are written in assembly branch on how their arguments are aligned.
    if decider.file.ends_with(".S") && divergence.rejoining == Rejoining::Rejoins {
        return Some(Noise::Pointer);
    }
    if decider.is_in_getenv() {
        return Some(Noise::Environment);
    }
    if values.reads_unstable(depth, decider) {
        return Some(Noise::Unstable);
    }
    None
}

/// A loop that one run leaves, and in which the other stays.
struct UnevenLoop {
    stayer: Side,
    /// That of its frame.
    depth: usize,
    /// How many loops of the frame lie around it.
    nesting: usize,
    iterations: Pair<u64>,
    /// The stayer has left it too.
    has_ended: bool,
    /// The loop is one line, so its test cannot be told from its body, and only events can be
    /// counted.
    is_one_line: bool,
}

impl UnevenLoop {
    fn at(walkers: &Pair<TaskWalker>, depth: usize) -> Option<UnevenLoop> {
        let loops = walkers
            .each_ref()
            .map(|walker| loops_around_next(walker, depth));
        if loops.good == loops.bad {
            return None;
        }
        let stayer = if loops.good > loops.bad {
            Side::Good
        } else {
            Side::Bad
        };
        let leaver = &walkers[stayer.other()];
        // A run that has ended did not choose to leave.
        leaver.event()?;
        let last = walkers[stayer].statement_at(depth).map(|probe| probe.id);
        let is_one_line = walkers[stayer]
            .event()
            .is_some_and(|event| event.kept == event.depth && Some(event.probe.id) == last);
        let mut uneven = UnevenLoop {
            stayer,
            depth,
            nesting: loops[stayer.other()],
            iterations: Pair::new(0, 0),
            has_ended: false,
            is_one_line,
        };
        uneven.iterations[stayer.other()] = uneven.iterations_so_far(leaver).unwrap_or(0);
        Some(uneven)
    }

    /// Follows the run that stays.
    fn count(&mut self, walker: &TaskWalker) {
        if self.has_ended {
            return;
        }
        let counted = self.iterations[self.stayer];
        match self.iterations_so_far(walker) {
            Some(iterations) => self.iterations[self.stayer] = iterations.max(counted),
            None => self.has_ended = counted > 0,
        }
    }

    /// `None` outside the loop. An iteration does not count until it has passed the loop's first
    /// statement, which is mostly its test.
    fn iterations_so_far(&self, walker: &TaskWalker) -> Option<u64> {
        let mut of_frame = walker
            .loops
            .iter()
            .filter(|running| running.depth == self.depth);
        let running = of_frame.nth(self.nesting)?;
        let is_past_test =
            self.is_one_line || walker.statement_at(self.depth)?.rank != running.head;
        Some(running.iterations + u64::from(is_past_test))
    }

    /// Completes "the good run …".
    fn describe(&self, walker: &TaskWalker, side: Side) -> String {
        let may_go_on =
            side == self.stayer && !self.has_ended && matches!(walker.at, WalkerAt::Gap(_));
        let at_least = if may_go_on { "at least " } else { "" };
        match self.iterations[side] {
            0 => "never enters the loop".to_owned(),
            1 => format!("runs the loop {at_least}once"),
            times if self.is_one_line => {
                format!("passes this line {at_least}{times} times in its loop")
            }
            times => format!("runs the loop {at_least}{times} times"),
        }
    }
}

/// How many loops of the frame at `depth` a run is in at its next event.
fn loops_around_next(walker: &TaskWalker, depth: usize) -> usize {
    match walker.event() {
        Some(event) if event.kept < depth => 0,
        Some(event) if event.depth == depth => event.probe.loops.len(),
        // A run that calls from a statement is still in that statement's loops.
        Some(_) => walker
            .statement_at(depth)
            .map_or(0, |probe| probe.loops.len()),
        None => 0,
    }
}

/// The depth, in the good run, of the frame whose statement sent the runs different ways. It is 0
/// if untraced code did that.
fn deciding_depth(walkers: &Pair<TaskWalker>) -> usize {
    let good_depth = walkers.good.stack.len();
    let kept = walkers.each_ref().map(|walker| {
        let kept = walker.event().map_or(0, |event| event.kept);
        (kept + good_depth).saturating_sub(walker.stack.len())
    });
    let depth = kept.good.max(kept.bad);
    // A run that ends where the other goes on did so at its last statement.
    if depth > 0 && walkers.any(|walker| walker.event().is_none() && !walker.ends_with_return()) {
        return good_depth;
    }
    depth
}

/// Whether untraced code decided, or both runs have come back from a call to the statement at this
/// depth, and one of them calls again.
fn is_indirect(walkers: &Pair<TaskWalker>, depth: usize) -> bool {
    let calls = |walker: &TaskWalker| {
        let event = walker.event();
        event.is_some_and(|event| event.kept == depth && event.depth > depth)
    };
    depth == 0 || (walkers.good.stack.len() > depth && walkers.any(calls))
}

/// Completes "the good run …". `length` is how many events it runs alone. `line_words` stand before the number of
/// a line of the same function.
fn next_action(
    walker: &TaskWalker,
    depth: usize,
    decider: Option<&KeyedProbe>,
    length: u64,
    line_words: &str,
) -> String {
    let Some(event) = walker.event() else {
        return match ending(walker.task()) {
            _ if walker.ends_with_return() => "returns".to_owned(),
            Some(ending) => format!("ends: {ending}"),
            None => "ends".to_owned(),
        };
    };
    let function = escaped(&event.probe.function);
    let line = event.probe.line;
    match decider {
        None if length == 0 => "does not come here".to_owned(),
        None => format!("enters {function} from untraced code"),
        Some(decider) if event.kept < depth => {
            format!("returns from {}", escaped(&decider.function))
        }
        Some(_) if event.probe.is_raise() => format!("raises an error at line {line}"),
        Some(_) if event.depth != event.kept => format!("calls {function}"),
        Some(decider) if decider.function == event.probe.function => {
            format!("goes on to {line_words} {line}")
        }
        Some(_) => {
            let file = escaped(base_name(&event.probe.file));
            format!("goes on to {file}:{line} in {function}")
        }
    }
}

fn detail(divergence: Divergence, is_indirect: bool) -> Option<String> {
    let Pair { good, bad } = divergence.lengths;
    let detail = match divergence.rejoining {
        _ if is_indirect => {
            "the choice was made in untraced code, or between two calls of this statement"
        }
        Rejoining::Rejoins => return None,
        Rejoining::AfterInsertion if good > 0 => {
            "the good run has iterations of a loop that the bad run lacks"
        }
        Rejoining::AfterInsertion => "the bad run has iterations of a loop that the good run lacks",
        Rejoining::Never => &format!("they never meet again ({good} more events against {bad})"),
        Rejoining::Unknown => "a gap hides whether they meet again",
    };
    Some(detail.to_owned())
}

/// How a task ended, if it was seen to.
pub fn ending(task: &RecordedTask) -> Option<String> {
    match task.ending()? {
        Ending::Exited(status) => Some(format!("exit status {status}")),
        Ending::Killed(signal) => Some(format!("killed by {}", signal_name(signal))),
        Ending::Detached => None,
    }
}
