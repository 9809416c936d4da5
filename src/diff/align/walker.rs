//! One task's events, with the statement and the loop turns that each of its frames has reached.

use super::spots::{Rank, Spot, Spots};
use crate::trace::context::Input;
use crate::trace::note::{Ending, Note};
use crate::trace::raw::SiteId;
use crate::trace::{Hit, Item, Step, Stream, Task};
use std::thread::Scope;

/// How many callers a finding names.
const MAX_CALLERS: usize = 48;

/// A signal comes at another statement in each run, so its handler is aligned apart from the code that it interrupts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Main,
    Handlers,
}

#[derive(Clone, Copy)]
pub struct Event<'t> {
    pub spot: &'t Spot<'t>,
    /// The number of frames, its own included.
    pub depth: usize,
    /// How many of those were there at the last event.
    pub kept: usize,
}

#[derive(Clone, Copy)]
pub enum At<'t> {
    Event(Event<'t>),
    /// Hits are missing: this many, or 0 if that is unknown.
    Gap(u64),
    End,
}

/// An input, with the statements that were waiting for it, innermost first.
pub struct Asked<'t> {
    pub input: Input,
    pub stack: Vec<&'t Spot<'t>>,
    pub depth: usize,
    pub nanos: u64,
}

/// A loop that is running.
#[derive(Clone, Copy)]
pub struct Turns {
    pub depth: usize,
    pub head: Rank,
    /// How often it has gone back.
    pub count: u64,
}

/// `stack` and `loops` describe the task as it was just before the event that it is `at`.
#[derive(Clone)]
pub struct Walker<'t> {
    pub at: At<'t>,
    /// The last event of each frame, outermost first.
    pub stack: Vec<Option<&'t Spot<'t>>>,
    pub loops: Vec<Turns>,
    /// Hits that gaps have swallowed and the stream has not counted.
    lost: u64,
    pub ran_handlers: bool,
    spots: &'t Spots<'t>,
    stream: Stream<'t>,
    lane: Lane,
    /// The frames below the running signal handler.
    base: Option<usize>,
    hit: (SiteId, Step),
    /// The probes of `hit` that have not had their turn.
    waiting: &'t [Spot<'t>],
}

impl<'t> Walker<'t> {
    /// It is before the first event until it is advanced.
    pub fn new(spots: &'t Spots<'t>, task: &'t Task, lane: Lane) -> Walker<'t> {
        let stream = spots.trace.stream(task);
        let inherited = stream
            .frames()
            .stack()
            .iter()
            .filter(|_| lane == Lane::Main);
        Walker {
            at: At::Gap(0),
            stack: inherited.map(|frame| spots.of(frame.site).last()).collect(),
            loops: Vec::new(),
            lost: 0,
            ran_handlers: false,
            spots,
            stream,
            lane,
            base: None,
            hit: (
                SiteId(0),
                Step {
                    depth: 0,
                    opened: false,
                    previous: None,
                },
            ),
            waiting: &[],
        }
    }

    #[inline]
    pub fn event(&self) -> Option<Event<'t>> {
        if let At::Event(event) = self.at {
            Some(event)
        } else {
            None
        }
    }

    /// The hit of the event that it is at.
    #[inline]
    pub fn hit(&self) -> Hit<'_> {
        self.stream.hit_at(self.hit.0, self.hit.1)
    }

    pub fn task(&self) -> &'t Task {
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
    pub fn callers(&self, depth: usize) -> impl Iterator<Item = &'t Spot<'t>> {
        self.stack[..depth.min(self.stack.len())]
            .iter()
            .rev()
            .take(MAX_CALLERS)
            .flatten()
            .copied()
    }

    /// Moves on without listening for inputs.
    pub fn skip(&mut self) {
        self.advance(None);
    }

    #[inline(always)]
    pub fn advance(&mut self, asked: Option<&mut Vec<Asked<'t>>>) {
        if let At::Event(event) = self.at {
            self.leave(event);
        }
        let mut kept = self.stack.len();
        // The usual case is kept short enough to inline: one hit after another, with no handler running.
        self.at = loop {
            if let Some(event) = self.next_of_hit(kept) {
                break At::Event(event);
            }
            match if self.lane == Lane::Main {
                self.stream.next_plain_hit()
            } else {
                None
            } {
                Some((id, step)) => {
                    kept = kept.min(step.kept());
                    (self.hit, self.waiting) = ((id, step), self.spots.of(id));
                }
                None => break self.next(kept, asked),
            }
        };
    }

    pub fn read_ahead<'s>(&mut self, scope: &'s Scope<'s, '_>)
    where
        't: 's,
    {
        self.stream.read_ahead(scope);
    }

    #[inline(always)]
    fn next_of_hit(&mut self, kept: usize) -> Option<Event<'t>> {
        loop {
            let spot = self.waiting.split_off_first()?;
            if !spot.may_be_quiet || spot.probe.fires_after(self.hit.1.previous) {
                let depth = self
                    .hit
                    .1
                    .depth
                    .saturating_sub(self.base.unwrap_or(0))
                    .max(1);
                return Some(Event {
                    spot,
                    depth,
                    kept: kept.min(depth),
                });
            }
        }
    }

    #[inline(always)]
    fn leave(&mut self, Event { spot, depth, kept }: Event<'t>) {
        if kept < self.stack.len() {
            self.stack.truncate(kept);
            while self.loops.pop_if(|turns| turns.depth > kept).is_some() {}
        }
        while self.stack.len() < depth {
            self.stack.push(None);
        }
        match self.stack[depth - 1].replace(spot) {
            None if spot.nest == 0 => {}
            Some(from) if from.nest == spot.nest && (from.rank, from.id) < (spot.rank, spot.id) => {
            }
            Some(from)
                if from.nest == spot.nest
                    && let Some(turns) = self.loops.last_mut().filter(|it| it.depth == depth) =>
            {
                turns.count += 1
            }
            from => turn(&mut self.loops, from, spot, depth),
        }
    }

    #[inline(never)]
    fn next(&mut self, mut kept: usize, mut asked: Option<&mut Vec<Asked<'t>>>) -> At<'t> {
        loop {
            if let Some(event) = self.next_of_hit(kept) {
                return At::Event(event);
            }
            let counted = self.stream.hits();
            match self.stream.next() {
                Some(Item::Hit(hit)) => {
                    let (id, step, in_handler) =
                        (hit.id, hit.step, hit.stream().frames().handlers() > 0);
                    self.ran_handlers |= in_handler;
                    if self.lane == Lane::Handlers && !in_handler {
                        (self.base, kept) = (None, 0);
                    } else if self.lane == Lane::Handlers {
                        kept = kept.min(
                            step.kept()
                                .saturating_sub(*self.base.get_or_insert(step.depth - 1)),
                        );
                        (self.hit, self.waiting) = ((id, step), self.spots.of(id));
                    } else if !in_handler {
                        kept = kept.min(step.kept());
                        (self.hit, self.waiting) = ((id, step), self.spots.of(id));
                    }
                }
                Some(Item::Note(Note::Input(input))) => {
                    if let Some(asked) = asked.as_mut().filter(|_| self.lane == Lane::Main) {
                        let input = input.clone();
                        asked.push(self.place(input, kept));
                    }
                }
                Some(Item::Note(&Note::Gap { lost, .. })) => return self.gap(lost, counted),
                Some(Item::Note(Note::End {
                    how: Ending::Detached,
                    ..
                })) => return At::Gap(0),
                Some(Item::Note(Note::Exec { .. })) => kept = 0,
                Some(Item::Note(Note::SignalReturn)) if self.base.is_some() => {
                    (self.base, kept) = (None, 0)
                }
                Some(Item::Note(_)) => {}
                None => return At::End,
            }
        }
    }

    fn gap(&mut self, lost: u64, counted: u64) -> At<'t> {
        if self.stream.hits() == counted {
            self.lost = self.lost.wrapping_add(lost);
        }
        At::Gap(lost)
    }

    fn place(&self, input: Input, kept: usize) -> Asked<'t> {
        let frames = self.stream.frames().stack();
        let depth = frames[..kept.min(frames.len())]
            .iter()
            .rposition(|frame| !frame.returned)
            .map_or(0, |at| at + 1);
        // Where libc is traced too, the question is still its caller's.
        let stack = self
            .callers(depth)
            .skip_while(|spot| input.is_getenv() && spot.is_in_getenv())
            .collect();
        Asked {
            input,
            stack,
            depth,
            nanos: self.nanos(),
        }
    }
}

/// Follows a frame from one statement to the next: loops are left, go back, and are entered.
fn turn(loops: &mut Vec<Turns>, from: Option<&Spot>, to: &Spot, depth: usize) {
    let outer = loops
        .iter()
        .rposition(|turns| turns.depth < depth)
        .map_or(0, |at| at + 1);
    let common = loops[outer..]
        .iter()
        .zip(&to.loops)
        .take_while(|(turns, head)| turns.head == **head)
        .count();
    loops.truncate(outer + common);
    // An inner loop stands at its head, since its exit may rank below some of its body.
    let rank = |spot: &Spot| spot.loops.get(common).copied().unwrap_or(spot.rank);
    let goes_back = from.is_some_and(|from| {
        if from.rank == to.rank {
            to.id <= from.id
        } else {
            rank(to) <= rank(from)
        }
    });
    if goes_back && let Some(turns) = loops[outer..].last_mut() {
        turns.count += 1;
    }
    loops.extend(to.loops[common..].iter().map(|&head| Turns {
        depth,
        head,
        count: 0,
    }));
}
