//! One task's events, with the statement and the loop iterations that each frame has reached.
//!
//! Nothing is recorded at the head of a loop. A frame has begun another iteration when it goes from
//! one statement to another that does not come later in reverse postorder, since only a loop can
//! lead that way.

use super::keys::{FlowRank, KeyedProbe, KeyedTrace};
use crate::base::Pair;
use crate::trace::context::Input;
use crate::trace::note::{Ending, Note};
use crate::trace::raw::SiteId;
use crate::trace::{EventPosition, FiredProbe, FrameChange, Hit, RecordedTask, Stream, StreamItem};
use std::ops::Range;
use std::thread::Scope;

/// How many callers a finding names. Deep recursion would otherwise fill the report.
const MAX_CALLERS: usize = 48;

/// Which of a task's events a walker gives. A signal comes at another statement in each run, so
/// handlers are aligned apart from the code that they interrupt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AlignmentPass {
    Main,
    SignalHandlers,
}

#[derive(Clone, Copy)]
pub struct TaskEvent<'t> {
    pub probe: &'t KeyedProbe<'t>,
    /// The number of frames, its own included.
    pub depth: usize,
    /// How many of those were there at the last event.
    pub kept: usize,
    /// Its place among the events of its task.
    pub index: u64,
}

/// The last event of a frame.
#[derive(Clone, Copy, Default)]
pub struct WalkedFrame<'t> {
    /// `None` if it has had none.
    probe: Option<&'t KeyedProbe<'t>>,
    /// Its index and its time. `None` also if it came before the walker did.
    event: Option<(u64, u64)>,
}

#[derive(Clone, Copy)]
pub enum WalkerAt<'t> {
    Event(TaskEvent<'t>),
    /// Hits are missing: this many, or 0 if that is unknown.
    Gap(u64),
    End,
}

/// An input, with the place in the program that asked for it.
pub struct PlacedInput<'t> {
    pub input: Input,
    /// The statements that were waiting for it, innermost first.
    pub stack: Vec<&'t KeyedProbe<'t>>,
    pub depth: usize,
    pub nanos: u64,
    /// That of the first of those, or else its own.
    pub position: EventPosition,
}

#[derive(Clone, Copy)]
pub struct RunningLoop {
    /// That of its frame.
    pub depth: usize,
    pub head: FlowRank,
    /// How often it has gone back to its head.
    pub iterations: u64,
}

/// `stack` and `loops` describe the task as it was just before the event that it is `at`.
#[derive(Clone)]
pub struct TaskWalker<'t> {
    pub at: WalkerAt<'t>,
    /// Outermost first.
    pub stack: Vec<WalkedFrame<'t>>,
    /// Outermost first.
    pub loops: Vec<RunningLoop>,
    pub has_run_handlers: bool,
    /// Hits that were lost in gaps, and that the stream has not counted.
    lost: u64,
    keyed: &'t KeyedTrace<'t>,
    stream: Stream<'t>,
    pass: AlignmentPass,
    /// In the pass over handlers: the number of frames that the running one interrupted.
    interrupted_frames: Option<usize>,
    /// The latest hit, and those of its probes that are still to be looked at.
    site: SiteId,
    step: FrameChange,
    remaining_probes: &'t [KeyedProbe<'t>],
    /// The index that the next of those has if it fires.
    next_index: u64,
    /// The events that are walked: those of one call, or all.
    events: Range<u64>,
    /// The frames outside that call, which are not counted.
    outer_frames: usize,
}

impl<'t> TaskWalker<'t> {
    /// It is before the first event until it is advanced.
    pub fn new(
        keyed: &'t KeyedTrace<'t>,
        task: &'t RecordedTask,
        pass: AlignmentPass,
    ) -> TaskWalker<'t> {
        let call = keyed.call.as_ref();
        let events = call.map_or(0..u64::MAX, |call| call.events.clone());
        let stream = keyed.trace.stream_before(task, events.start);
        let mut stack = Vec::new();
        if pass == AlignmentPass::Main && call.is_none() {
            // A forked child starts in the middle of its parent's calls.
            for frame in stream.frames().stack() {
                stack.push(WalkedFrame::at(keyed, frame.site));
            }
        }
        TaskWalker {
            at: WalkerAt::Gap(0),
            stack,
            loops: Vec::new(),
            has_run_handlers: false,
            lost: 0,
            keyed,
            stream,
            pass,
            interrupted_frames: None,
            site: SiteId(0),
            step: FrameChange::default(),
            remaining_probes: &[],
            next_index: 0,
            events,
            outer_frames: call.map_or(0, |call| call.outer_frames),
        }
    }

    /// Whether its end is only that of a call, after which the task goes on.
    pub fn ends_with_return(&self) -> bool {
        self.keyed.call.as_ref().is_some_and(|call| call.returns)
    }

    /// That of the event that it is at.
    pub fn position(&self) -> Option<EventPosition> {
        Some(self.position_from((self.event()?.index, self.nanos())))
    }

    /// That of the event of `statement_at`.
    pub fn position_at(&self, depth: usize) -> Option<EventPosition> {
        let frames = self.stack[..depth.min(self.stack.len())].iter().rev();
        let frame = frames
            .take(MAX_CALLERS)
            .find(|frame| frame.probe.is_some())?;
        Some(self.position_from(frame.event?))
    }

    fn position_from(&self, (index, nanos): (u64, u64)) -> EventPosition {
        let task = self.task().id;
        EventPosition { task, index, nanos }
    }

    /// The event that it is at, as the trace has it.
    pub fn fired(&self) -> Option<FiredProbe<'_>> {
        let earlier = self
            .event()?
            .index
            .checked_sub(self.stream.position().index)?;
        self.hit().fired().nth(earlier as usize)
    }

    /// `None` at a gap and at the end.
    #[inline]
    pub fn event(&self) -> Option<TaskEvent<'t>> {
        match self.at {
            WalkerAt::Event(event) => Some(event),
            _ => None,
        }
    }

    /// The hit of the event that it is at.
    #[inline]
    pub fn hit(&self) -> Hit<'_> {
        self.stream.hit_at(self.site, self.step)
    }

    pub fn task(&self) -> &'t RecordedTask {
        self.stream.task()
    }

    pub fn nanos(&self) -> u64 {
        self.stream.nanos()
    }

    /// The hits so far, lost or not.
    pub fn hits(&self) -> u64 {
        self.stream.hits().wrapping_add(self.lost)
    }

    /// The statements at which the outermost `depth` frames stand, innermost first.
    pub fn callers(&self, depth: usize) -> impl Iterator<Item = &'t KeyedProbe<'t>> {
        let frames = &self.stack[..depth.min(self.stack.len())];
        frames
            .iter()
            .rev()
            .take(MAX_CALLERS)
            .filter_map(|frame| frame.probe)
    }

    /// The first of `callers`.
    pub fn statement_at(&self, depth: usize) -> Option<&'t KeyedProbe<'t>> {
        self.callers(depth).next()
    }

    /// The last event of exactly the frame at this depth, which counts from 1.
    pub fn last_in_frame(&self, depth: usize) -> Option<&'t KeyedProbe<'t>> {
        self.stack.get(depth - 1)?.probe
    }

    /// See `Stream::read_ahead`.
    pub fn read_ahead<'s>(&mut self, scope: &'s Scope<'s, '_>)
    where
        't: 's,
    {
        self.stream.read_ahead(scope);
    }

    /// Moves on without listening for inputs.
    pub fn skip(&mut self) {
        self.advance(None);
    }

    /// Moves on to the next event, gap or end. The inputs on the way are added to `inputs`.
    #[inline(always)]
    pub fn advance(&mut self, inputs: Option<&mut Vec<PlacedInput<'t>>>) {
        if let WalkerAt::Event(event) = self.at {
            self.leave(event);
        }
        let mut kept = self.stack.len();
        // The usual case is short enough to inline: one hit after another, with no handler running.
        self.at = loop {
            if let Some(event) = self.next_event_of_hit(kept) {
                break event;
            }
            if self.pass == AlignmentPass::Main
                && let Some((site, step)) = self.stream.next_plain_hit()
            {
                kept = kept.min(step.kept().saturating_sub(self.outer_frames));
                self.begin_hit(site, step);
            } else {
                break self.advance_slowly(kept, inputs);
            }
        };
    }

    #[inline(always)]
    fn begin_hit(&mut self, site: SiteId, step: FrameChange) {
        self.site = site;
        self.step = step;
        self.remaining_probes = self.keyed.probes_at(site);
        self.next_index = self.stream.position().index;
    }

    /// `kept` is how many frames have lasted since the last event.
    #[inline(always)]
    fn next_event_of_hit(&mut self, kept: usize) -> Option<WalkerAt<'t>> {
        loop {
            let probe = self.remaining_probes.split_off_first()?;
            if probe.may_be_quiet && !probe.fires_after(self.step.previous) {
                continue;
            }
            let index = self.next_index;
            self.next_index = index.wrapping_add(1);
            if index >= self.events.end {
                return Some(WalkerAt::End);
            }
            if !probe.is_left_out && index >= self.events.start {
                let below = self.interrupted_frames.unwrap_or(self.outer_frames);
                let depth = self.step.depth.saturating_sub(below).max(1);
                let kept = kept.min(depth);
                return Some(WalkerAt::Event(TaskEvent {
                    probe,
                    depth,
                    kept,
                    index,
                }));
            }
        }
    }

    /// Brings `stack` and `loops` up to date with an event that has been dealt with.
    #[inline(always)]
    fn leave(&mut self, event: TaskEvent<'t>) {
        let TaskEvent {
            probe,
            depth,
            kept,
            index,
        } = event;
        if kept < self.stack.len() {
            self.stack.truncate(kept);
            while self.loops.last().is_some_and(|last| last.depth > kept) {
                self.loops.pop();
            }
        }
        if self.stack.len() < depth {
            self.add_frames(depth);
        }
        let frame = &mut self.stack[depth - 1];
        let previous = frame.probe.replace(probe);
        frame.event = Some((index, self.stream.nanos()));
        // Most events stay within the same loops, and need nothing of `follow_loops`.
        match previous {
            None if probe.loop_nest == 0 => return,
            Some(previous) if previous.loop_nest == probe.loop_nest => {
                if (previous.rank, previous.id) < (probe.rank, probe.id) {
                    return;
                }
                if let Some(innermost) = self.loops.last_mut()
                    && innermost.depth == depth
                {
                    innermost.iterations += 1;
                    return;
                }
            }
            _ => {}
        }
        follow_loops(&mut self.loops, previous, probe, depth);
    }

    /// The callers in a coroutine that is resumed stand at the statements where they stopped. Any
    /// other frame that appears has had no event yet.
    #[inline]
    fn add_frames(&mut self, depth: usize) {
        if self.step.has_resumed() && self.pass == AlignmentPass::Main {
            let frames = self.stream.frames().stack();
            let callers = frames.iter().skip(self.outer_frames).take(depth - 1);
            for caller in callers.skip(self.stack.len()) {
                self.stack.push(WalkedFrame::at(self.keyed, caller.site));
            }
        }
        self.stack.resize(depth, WalkedFrame::default());
    }

    #[inline(never)]
    fn advance_slowly(
        &mut self,
        mut kept: usize,
        mut inputs: Option<&mut Vec<PlacedInput<'t>>>,
    ) -> WalkerAt<'t> {
        loop {
            if let Some(event) = self.next_event_of_hit(kept) {
                return event;
            }
            let (hits_before, index) = (self.stream.hits(), self.stream.events());
            if index >= self.events.end {
                return WalkerAt::End;
            }
            match self.stream.next() {
                Some(StreamItem::Note(_))
                    if index <= self.events.start && self.keyed.call.is_some() => {}
                Some(StreamItem::Hit(Hit { id, step, .. })) => {
                    kept = kept.min(self.take_hit(id, step));
                }
                Some(StreamItem::Note(Note::Input(input))) => {
                    if self.pass == AlignmentPass::Main
                        && let Some(inputs) = &mut inputs
                    {
                        let input = input.clone();
                        inputs.push(self.place(input, kept));
                    }
                }
                Some(StreamItem::Note(&Note::Gap { lost, .. })) => {
                    // The stream counts the hits of missing blocks, but not those that an engine
                    // lost.
                    if self.stream.hits() == hits_before {
                        self.lost = self.lost.wrapping_add(lost);
                    }
                    return WalkerAt::Gap(lost);
                }
                Some(StreamItem::Note(Note::End { how, .. })) if *how == Ending::Detached => {
                    return WalkerAt::Gap(0);
                }
                Some(StreamItem::Note(Note::Exec { .. })) => kept = 0,
                Some(StreamItem::Note(Note::SignalReturn)) => {
                    if self.interrupted_frames.take().is_some() {
                        kept = 0;
                    }
                }
                Some(StreamItem::Note(_)) => {}
                None => return WalkerAt::End,
            }
        }
    }

    /// Begins the hit if it belongs to this pass. Returns how many frames can have outlasted it.
    fn take_hit(&mut self, site: SiteId, step: FrameChange) -> usize {
        let is_in_handler = self.stream.frames().handlers() > 0;
        self.has_run_handlers |= is_in_handler;
        match (self.pass, is_in_handler) {
            (AlignmentPass::Main, false) => {
                self.begin_hit(site, step);
                step.kept().saturating_sub(self.outer_frames)
            }
            (AlignmentPass::Main, true) => usize::MAX,
            (AlignmentPass::SignalHandlers, true) => {
                self.begin_hit(site, step);
                let below = *self.interrupted_frames.get_or_insert(step.depth - 1);
                step.kept().saturating_sub(below)
            }
            (AlignmentPass::SignalHandlers, false) => {
                self.interrupted_frames = None;
                0
            }
        }
    }

    fn place(&self, input: Input, kept: usize) -> PlacedInput<'t> {
        let frames = self
            .stream
            .frames()
            .stack()
            .get(self.outer_frames..)
            .unwrap_or_default();
        let mut depth = kept.min(frames.len());
        while depth > 0 && frames[depth - 1].returned {
            depth -= 1;
        }
        // Where libc is traced too, the question is still that of `getenv`'s caller.
        let mut asker = depth;
        while input.is_getenv()
            && self
                .statement_at(asker)
                .is_some_and(KeyedProbe::is_in_getenv)
        {
            asker -= 1;
        }
        PlacedInput {
            input,
            stack: self.callers(asker).collect(),
            depth,
            position: self.position_at(asker).unwrap_or(self.stream.position()),
            nanos: self.nanos(),
        }
    }
}

impl<'t> WalkedFrame<'t> {
    /// For a frame whose latest hit, at this site, came before the walker did.
    fn at(keyed: &'t KeyedTrace<'t>, site: SiteId) -> WalkedFrame<'t> {
        WalkedFrame {
            probe: keyed.probes_at(site).last().filter(|it| !it.is_left_out),
            event: None,
        }
    }
}

/// Whether both are at the same statement, having left and entered as many frames to get there.
#[inline]
pub fn in_step(walkers: &Pair<TaskWalker>) -> bool {
    let (WalkerAt::Event(good), WalkerAt::Event(bad)) = (walkers.good.at, walkers.bad.at) else {
        return false;
    };
    good.probe.key == bad.probe.key
        && good.depth - good.kept == bad.depth - bad.kept
        && walkers.good.stack.len() - good.kept == walkers.bad.stack.len() - bad.kept
}

/// Follows a frame from one statement to the next: loops are left, go back, and are entered.
fn follow_loops(
    loops: &mut Vec<RunningLoop>,
    from: Option<&KeyedProbe>,
    to: &KeyedProbe,
    depth: usize,
) {
    let of_callers = match loops.iter().rposition(|running| running.depth < depth) {
        Some(last) => last + 1,
        None => 0,
    };
    let common = loops[of_callers..]
        .iter()
        .zip(&to.loops)
        .take_while(|(running, head)| running.head == **head)
        .count();
    loops.truncate(of_callers + common);
    // An inner loop stands at its head, since its exit may rank below some of its body.
    let rank = |probe: &KeyedProbe| probe.loops.get(common).copied().unwrap_or(probe.rank);
    let goes_back = match from {
        Some(from) if from.rank == to.rank => to.id <= from.id,
        Some(from) => rank(to) <= rank(from),
        None => false,
    };
    if goes_back && let Some(innermost) = loops[of_callers..].last_mut() {
        innermost.iterations += 1;
    }
    for &head in &to.loops[common..] {
        loops.push(RunningLoop {
            depth,
            head,
            iterations: 0,
        });
    }
}
