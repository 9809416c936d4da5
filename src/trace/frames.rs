//! A task's stack, rebuilt from its hits.
//!
//! Nothing is recorded at a call or a return as such. Each hit carries the low 32 bits of its
//! canonical frame address, which is constant for the life of a frame and lower in a callee than in
//! its caller. Addresses are compared by their wrapping difference, which is right while a stack is
//! under 2 GiB.
//!
//! # Identity
//!
//! A hit at a function's entry opens a frame. Any other hit belongs to the latest frame that was
//! opened for its function at its address, and opens one only if there is none. That holds whatever
//! happened in between, so exceptions and `longjmp` need no case of their own: the frames that they
//! left are simply never hit again.
//!
//! # Nesting
//!
//! A hit closes the frames that cannot be its callers. For a hit in a known frame, those are the
//! ones above it. For a new frame, they are the ones at its own address and at lower addresses of
//! its machine stack. An address far from every known frame is on another machine stack, about
//! which comparing addresses says nothing. It closes none, so starting a coroutine looks like a
//! call wherever its stack happens to lie.
//!
//! A closed frame has mostly ended, but it may only have been suspended, by `swapcontext` or the
//! like. Where addresses suggest that, or where the client is waiting for its return, it is put
//! aside. A later hit in it brings it back, together with its callers, under the frame that had
//! called them.
//!
//! A signal handler may run on any stack, so it gets a floor that its calls cannot close. The floor
//! lasts until the handler returns, or until a hit lands in a frame under it, as after
//! `siglongjmp`.
//!
//! # Stacks that move
//!
//! Go copies a goroutine's stack to grow it, and runs goroutines on any thread. There a hit carries
//! its frame's offset within the goroutine's stack, which neither of those changes, and each
//! goroutine has `Frames` of its own: see `probe/goroutine.rs`.
//!
//! # What is not promised
//!
//! Only functions with sites are seen. A call from untraced code can lie deeper than a frame that
//! has ended, so where much is untraced, returns need sites too. Two coroutines whose stacks lie
//! side by side can likewise look like caller and callee if nothing is traced between them. Either
//! makes a depth too great, but gives no frame the data of another. And a coroutine whose stack is at the very
//! top of its scheduler's frame looks like a callee that has returned. Unless another coroutine has been
//! resumed before, it comes back without its callers.

use super::note::Note;
use super::raw::SiteId;
use super::suspended::SuspendedFrames;
use crate::base::LinkAddr;
use serde::{Deserialize, Serialize};

/// An 8 MiB stack holds half as many. Past this the frames are not of one stack, and are forgotten.
const MAX_DEPTH: usize = 1 << 20;
/// Handlers that are left by a jump into untraced code never end, as far as can be seen.
const MAX_HANDLERS: usize = 64;
/// Frames that lie further apart are on different machine stacks. Hardly any frame is this large,
/// and two unrelated stacks come this close in their low 32 bits in one run of 2,000.
const OTHER_STACK_DISTANCE: u32 = 1 << 20;
/// Frames that lie further apart may be on different stacks. No stack is smaller than
/// `MINSIGSTKSZ`.
const MIN_STACK_BYTES: u32 = 2 << 10;
/// A caller that lies further away than this is not brought back with its callee, since it is more
/// likely of the coroutine next door. This leaves room for the usual buffers of 4 and 8 KiB, and
/// stays under `PTHREAD_STACK_MIN`, which is also the least that coroutines are usually given.
const MAX_RESUMED_FRAME_BYTES: u32 = 12 << 10;

/// What `Frames` needs to know of a site. The fields are those of `Site`.
#[derive(Clone, Copy, Debug, Default)]
pub struct SiteShape {
    pub body: LinkAddr,
    pub entry: bool,
    pub watched: bool,
    /// The frame ends at this site.
    pub returns: bool,
}

/// What a client keeps in each frame.
pub trait FrameContents: Clone + Default {
    /// The contents of a new frame that takes this one's address, as after a tail call.
    fn successor(&mut self) -> Self {
        Self::default()
    }

    /// Whether the client is waiting for this frame's return, so that it must never be forgotten.
    fn awaits_return(&self) -> bool {
        false
    }
}

impl FrameContents for () {}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LiveFrame<T> {
    /// The low 32 bits of its canonical frame address.
    pub address: u32,
    pub body: LinkAddr,
    /// Its latest hit: in a caller, the statement that made the call.
    pub site: SiteId,
    /// Its latest hit was at a return.
    pub returned: bool,
    /// It was opened at an entry, so the next call of its function will be seen to be another.
    was_entered: bool,
    /// The index of the outermost frame of its machine stack. From there up, addresses fall.
    stack_start: u32,
    watched: Option<SiteId>,
    pub data: T,
}

/// What tells a frame from all others that exist at the same time.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct FrameName {
    address: u32,
    body: LinkAddr,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct SuspendedFrame<T> {
    frame: LiveFrame<T>,
    /// `None` if it was the outermost.
    caller: Option<FrameName>,
}

/// What a hit did to the stack. To mirror it, cut a stack to `kept()` and push frames up to
/// `depth`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FrameChange {
    /// The number of frames, that of the hit included.
    pub depth: usize,
    kept: usize,
    /// It is the first hit of its frame.
    pub opened: bool,
    /// The last watched site before it in the same frame.
    pub previous: Option<SiteId>,
}

impl FrameChange {
    /// How many of the frames from the last hit are still there.
    pub fn kept(self) -> usize {
        self.kept
    }

    /// Whether frames that had been suspended are back.
    pub fn has_resumed(self) -> bool {
        self.kept + usize::from(self.opened) < self.depth
    }
}

/// A forked child starts with a clone of its parent's. The JSON is part of the trace format.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(bound(deserialize = "T: Clone + Deserialize<'de>"))]
pub struct Frames<T> {
    stack: Vec<LiveFrame<T>>,
    /// How many of those have been there since the last hit.
    kept: usize,
    /// For each running signal handler, the number of frames that it interrupted.
    floors: Vec<usize>,
    suspended: SuspendedFrames<SuspendedFrame<T>>,
    /// A frame has been resumed, so from now on any closed frame is taken to be suspended.
    has_coroutines: bool,
}

impl<T: FrameContents> Frames<T> {
    /// Takes a hit, and brings its frame to the top.
    #[inline(always)]
    pub fn step(&mut self, site: SiteId, shape: SiteShape, address: u32) -> FrameChange {
        let name = FrameName {
            address,
            body: shape.body,
        };
        // A conditional tail call that was not taken is followed by more of the same frame, so
        // `returned` is no proof that a frame has ended.
        let stays = !shape.entry
            && self.stack.last().is_some_and(|top| top.name() == name)
            && self.floors.last() != Some(&self.stack.len());
        let opened = match (stays, shape.entry) {
            (true, _) => false,
            (false, true) if self.take_plain_call(site, name) => true,
            (false, false) if self.take_plain_return(name) => false,
            _ => self.change_frame(site, name, shape.entry),
        };
        let depth = self.stack.len();
        let top = &mut self.stack[depth - 1];
        let previous = top.watched;
        top.site = site;
        top.returned = shape.returns;
        if shape.watched {
            top.watched = Some(site);
        }
        FrameChange {
            depth,
            kept: std::mem::replace(&mut self.kept, depth),
            opened,
            previous,
        }
    }

    /// As `step`, for a hit at a watched site that is no entry, in the frame of the last hit. Returns
    /// that frame's data.
    #[inline(always)]
    pub(super) fn stay(&mut self, site: SiteId, shape: SiteShape) -> Option<&mut T> {
        let top = self.stack.last_mut()?;
        top.site = site;
        top.returned = shape.returns;
        top.watched = Some(site);
        Some(&mut top.data)
    }

    /// Takes account of signals, exec and gaps. All of a task's notes may be passed.
    pub fn note(&mut self, note: &Note) {
        match note {
            Note::Signal { handled: true, .. } => {
                if self.floors.len() == MAX_HANDLERS {
                    self.floors.remove(0);
                }
                self.floors.push(self.stack.len());
            }
            Note::SignalReturn => {
                if let Some(floor) = self.floors.pop() {
                    self.truncate(floor);
                }
            }
            Note::Exec { .. } => *self = Frames::default(),
            // Any frame may have ended in the gap, and another call may have taken its place.
            Note::Gap { .. } => {
                self.suspended = SuspendedFrames::default();
                for frame in &mut self.stack {
                    frame.watched = None;
                    if frame.data.awaits_return() {
                        frame.data = T::default();
                    }
                }
            }
            _ => {}
        }
    }

    /// As `note`, for the notes of a trace, which also tell of turns to another stack. `shape_of`
    /// gives `None` for a site that is not defined.
    pub(super) fn follow_note(
        &mut self,
        note: &Note,
        shape_of: impl Fn(SiteId) -> Option<SiteShape>,
    ) {
        let Note::StackSwitch(frames) = note else {
            return self.note(note);
        };
        let with_shape = |&(site, address): &(SiteId, u32)| Some((site, shape_of(site)?, address));
        self.switch_to(frames.iter().filter_map(with_shape));
    }

    /// The same frames with other contents.
    pub(super) fn map<U: Clone>(&self, convert: impl Fn(&T) -> U) -> Frames<U> {
        let converted = |frame: &LiveFrame<T>| LiveFrame {
            address: frame.address,
            body: frame.body,
            site: frame.site,
            returned: frame.returned,
            was_entered: frame.was_entered,
            stack_start: frame.stack_start,
            watched: frame.watched,
            data: convert(&frame.data),
        };
        Frames {
            stack: self.stack.iter().map(converted).collect(),
            kept: self.kept,
            floors: self.floors.clone(),
            suspended: self.suspended.map(|suspended| SuspendedFrame {
                frame: converted(&suspended.frame),
                caller: suspended.caller,
            }),
            has_coroutines: self.has_coroutines,
        }
    }

    /// Those on the stack, and those that are suspended.
    pub(super) fn count(&self) -> usize {
        self.stack.len() + self.suspended.len()
    }

    /// Whether frames that were read from a file can be used. `is_right` checks one of them.
    pub(super) fn are_valid(&self, is_right: impl Fn(&LiveFrame<T>) -> bool) -> bool {
        let mut numbered = self.stack.iter().enumerate();
        numbered.all(|(index, frame)| frame.stack_start as usize <= index && is_right(frame))
            && self.suspended.frames().all(|it| is_right(&it.frame))
            && self.stack.len() <= MAX_DEPTH
            && self.floors.len() <= MAX_HANDLERS
            && self.floors.is_sorted()
            && self.kept.max(self.floor()) <= self.stack.len()
    }

    /// The task turns to a stack with these frames, outermost first. Each is given by its latest
    /// hit.
    pub fn switch_to(&mut self, frames: impl Iterator<Item = (SiteId, SiteShape, u32)>) {
        self.truncate(self.floor());
        for (site, shape, address) in frames.take(MAX_DEPTH - self.stack.len()) {
            let body = shape.body;
            let mut frame = LiveFrame::new(site, FrameName { address, body }, T::default());
            frame.returned = shape.returns;
            if shape.watched {
                frame.watched = Some(site);
            }
            self.push(frame);
        }
    }

    /// Outermost first.
    pub fn stack(&self) -> &[LiveFrame<T>] {
        &self.stack
    }

    /// The client's data in the frame of the latest hit.
    pub fn data_mut(&mut self) -> Option<&mut T> {
        self.stack.last_mut().map(|frame| &mut frame.data)
    }

    /// How many signal handlers are running.
    pub fn handlers(&self) -> usize {
        self.floors.len()
    }

    /// Does what `change_frame` would if the top frame has called this one, which is nearly always so at an entry.
    #[inline(always)]
    fn take_plain_call(&mut self, site: SiteId, name: FrameName) -> bool {
        let Some(caller) = self.stack.last() else {
            return false;
        };
        let is_plain = (1..MIN_STACK_BYTES).contains(&caller.address.wrapping_sub(name.address))
            && is_below(
                name.address,
                self.stack[caller.stack_start as usize].address,
            )
            && !caller.returned
            && self.floors.is_empty()
            && self.stack.len() < MAX_DEPTH;
        if is_plain {
            self.stack.push(LiveFrame {
                was_entered: true,
                stack_start: caller.stack_start,
                ..LiveFrame::new(site, name, T::default())
            });
        }
        is_plain
    }

    /// Does what `change_frame` would if the top frame has returned to its caller, which has this name.
    #[inline(always)]
    fn take_plain_return(&mut self, name: FrameName) -> bool {
        let [.., caller, top] = &self.stack[..] else {
            return false;
        };
        let is_plain = caller.name() == name
            && caller.stack_start == top.stack_start
            && (1..MIN_STACK_BYTES).contains(&name.address.wrapping_sub(top.address))
            && !top.data.awaits_return()
            && !self.has_coroutines
            && self.floors.is_empty();
        if is_plain {
            self.truncate(self.stack.len() - 1);
        }
        is_plain
    }

    /// Finds or opens the frame of a hit that is not in the top one. Returns whether it is new.
    #[inline(never)]
    fn change_frame(&mut self, site: SiteId, name: FrameName, is_entry: bool) -> bool {
        if !is_entry {
            if let Some(depth) = self.depth_of(name) {
                self.return_to(depth, name.address);
                return false;
            }
            // A frame that is on the stack at this address is later than any that was put aside.
            let is_taken = self
                .stack
                .last()
                .is_some_and(|top| top.address == name.address);
            if !is_taken && self.resume(name) {
                return false;
            }
        }
        let callers = self.callers_of(name.address);
        let data = match self.stack.get_mut(callers) {
            Some(replaced) if replaced.address == name.address => replaced.data.successor(),
            _ => T::default(),
        };
        self.close_from(callers, name.address);
        if self.stack.len() >= MAX_DEPTH {
            *self = Frames::default();
        }
        let mut frame = LiveFrame::new(site, name, data);
        frame.was_entered = is_entry;
        self.push(frame);
        true
    }

    /// The number of frames up to and with the one of this name, if that is on the stack.
    #[inline]
    fn depth_of(&self, name: FrameName) -> Option<usize> {
        let mut end = self.stack.len();
        while end > 0 {
            let start = self.stack[end - 1].stack_start as usize;
            if !is_below(self.stack[start].address, name.address) {
                while is_below(self.stack[end - 1].address, name.address) {
                    end -= 1;
                }
                if self.stack[end - 1].name() == name {
                    return Some(end);
                }
            }
            end = start;
        }
        None
    }

    /// How many of the frames can be callers of a new one at this address.
    #[inline]
    fn callers_of(&self, address: u32) -> usize {
        let floor = self.floor();
        let mut callers = self.stack.len();
        let mut end = callers;
        while end > floor {
            let innermost = &self.stack[end - 1];
            let start = innermost.stack_start as usize;
            let lowest = innermost.address.wrapping_sub(OTHER_STACK_DISTANCE);
            let highest = self.stack[start].address.wrapping_add(OTHER_STACK_DISTANCE);
            if address.wrapping_sub(lowest) <= highest.wrapping_sub(lowest) {
                callers = end;
                while callers > start && !is_below(address, self.stack[callers - 1].address) {
                    callers -= 1;
                }
                break;
            }
            end = start;
        }
        while callers > floor && self.stack[callers - 1].returned {
            callers -= 1;
        }
        callers
    }

    /// Control is back in the frame at this depth, so the handlers that interrupted it are over.
    #[inline]
    fn return_to(&mut self, depth: usize, hit_address: u32) {
        self.close_from(depth, hit_address);
        while self.floors.last().is_some_and(|&floor| floor >= depth) {
            self.floors.pop();
        }
    }

    /// Closes the frames from this index up, and puts aside those that may only be suspended.
    #[inline]
    fn close_from(&mut self, first: usize, hit_address: u32) {
        let mut may_be_elsewhere = self.has_coroutines;
        let mut neighbour = hit_address;
        for index in first..self.stack.len() {
            let frame = &self.stack[index];
            may_be_elsewhere |= distance(frame.address, neighbour) >= MIN_STACK_BYTES;
            neighbour = frame.address;
            let has_ended = frame.returned || frame.address == hit_address;
            let is_wanted = (may_be_elsewhere && frame.was_entered) || frame.data.awaits_return();
            if is_wanted && !has_ended {
                self.suspend(index);
            }
        }
        self.truncate(first);
    }

    /// The frame is left on the stack, without its data.
    #[inline(never)]
    fn suspend(&mut self, index: usize) {
        let caller = self.stack[..index].last().map(LiveFrame::name);
        let frame = &mut self.stack[index];
        let frame = LiveFrame {
            data: std::mem::take(&mut frame.data),
            ..*frame
        };
        self.suspended
            .insert(frame.address, SuspendedFrame { frame, caller });
    }

    /// Brings back the suspended frame of this name, and its callers. Returns whether there was
    /// one.
    #[inline(never)]
    fn resume(&mut self, name: FrameName) -> bool {
        let Some(mut outermost) = self.take_suspended(name) else {
            return false;
        };
        self.has_coroutines = true;
        let mut callees = Vec::new();
        loop {
            let address = outermost.frame.address;
            let Some(caller) = outermost.caller else {
                self.return_to(0, name.address);
                break;
            };
            if let Some(depth) = self.depth_of(caller) {
                self.return_to(depth, name.address);
                break;
            }
            if caller.address.wrapping_sub(address) <= MAX_RESUMED_FRAME_BYTES
                && let Some(caller) = self.take_suspended(caller)
            {
                callees.push(std::mem::replace(&mut outermost, caller).frame);
            } else {
                self.close_from(self.callers_of(address), name.address);
                break;
            }
        }
        self.push(outermost.frame);
        for frame in callees.into_iter().rev() {
            self.push(frame);
        }
        true
    }

    fn take_suspended(&mut self, name: FrameName) -> Option<SuspendedFrame<T>> {
        if self.suspended.get(name.address)?.frame.name() != name {
            return None;
        }
        self.suspended.remove(name.address)
    }

    #[inline]
    fn push(&mut self, mut frame: LiveFrame<T>) {
        let index = self.stack.len();
        frame.stack_start = index as u32;
        if let Some(caller) = self.stack[self.floor()..].last()
            && (1..=OTHER_STACK_DISTANCE).contains(&caller.address.wrapping_sub(frame.address))
            && is_below(
                frame.address,
                self.stack[caller.stack_start as usize].address,
            )
        {
            frame.stack_start = caller.stack_start;
        }
        self.stack.push(frame);
    }

    #[inline]
    fn truncate(&mut self, depth: usize) {
        self.stack.truncate(depth);
        self.kept = self.kept.min(depth);
    }

    /// The number of frames that the innermost signal handler interrupted, or 0.
    #[inline]
    fn floor(&self) -> usize {
        self.floors.last().copied().unwrap_or(0)
    }
}

impl<T> LiveFrame<T> {
    #[inline]
    fn new(site: SiteId, name: FrameName, data: T) -> LiveFrame<T> {
        LiveFrame {
            address: name.address,
            body: name.body,
            site,
            returned: false,
            was_entered: false,
            stack_start: 0,
            watched: None,
            data,
        }
    }

    #[inline]
    fn name(&self) -> FrameName {
        FrameName {
            address: self.address,
            body: self.body,
        }
    }
}

#[inline]
fn is_below(address: u32, other: u32) -> bool {
    (address.wrapping_sub(other) as i32) < 0
}

#[inline]
fn distance(address: u32, other: u32) -> u32 {
    (address.wrapping_sub(other) as i32).unsigned_abs()
}
