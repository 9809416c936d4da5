//! A task's stack, rebuilt from its hits.
//!
//! Nothing is recorded at a call or a return as such. Each hit carries the low 32 bits of its canonical frame address,
//! which is constant for the life of a frame and lower in a callee than in its caller. So a lower address opens a
//! frame and a higher one closes frames until it fits, and `longjmp` and exceptions need no case of their own.
//! Addresses are compared by their wrapping difference, which is right while a stack is under 2 GiB.
//!
//! At an equal address the frame is a new one if the site is an entry or lies in another function:
//! that is a second call from the same caller, or a tail call.
//!
//! A signal handler may run on another stack, so addresses say nothing across its start. It gets a floor that its hits
//! cannot close, until it returns or a hit lands in a frame under the floor, as after `siglongjmp`.
//!
//! Only functions with sites are seen, and a frame is closed by the first hit that cannot lie within it. A call from
//! untraced code can lie deeper than a frame that has ended, so where much is untraced, returns need sites too.

use super::note::Note;
use super::raw::SiteId;
use crate::base::LinkAddr;

/// An 8 MiB stack holds half as many. Past this the frames are not of one stack, and are forgotten.
const MAX_DEPTH: usize = 1 << 20;
/// Handlers that are left by a jump into untraced code never end, as far as can be seen.
const MAX_HANDLERS: usize = 64;

/// What `Frames` needs to know of a site. The fields are those of `Site`.
#[derive(Clone, Copy, Debug, Default)]
pub struct SiteShape {
    pub body: LinkAddr,
    pub entry: bool,
    pub watched: bool,
    /// The frame ends at this site.
    pub returns: bool,
}

#[derive(Clone, Debug)]
pub struct LiveFrame<T> {
    /// The low 32 bits of its canonical frame address.
    pub address: u32,
    pub body: LinkAddr,
    /// Its latest hit: in a caller, the statement that made the call.
    pub site: SiteId,
    /// Its latest hit was at a return. A frame that is closed without one, though its returns are probed, was unwound.
    pub returned: bool,
    watched: Option<SiteId>,
    /// The client's own, from `T::default()`.
    pub data: T,
}

/// What a hit did to the stack. To mirror it, cut a stack to `kept()` and push a frame if `opened`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FrameChange {
    /// The number of frames, that of the hit included.
    pub depth: usize,
    /// It is the first hit of its frame.
    pub opened: bool,
    /// The last watched site before it in the same frame.
    pub previous: Option<SiteId>,
}

impl FrameChange {
    /// How many of the frames from before the hit are still there.
    pub fn kept(self) -> usize {
        self.depth - usize::from(self.opened)
    }
}

/// A forked child starts with a clone of its parent's.
#[derive(Clone, Debug, Default)]
pub struct Frames<T> {
    stack: Vec<LiveFrame<T>>,
    /// For each running signal handler, the number of frames that it interrupted.
    floors: Vec<usize>,
}

impl<T: Default> Frames<T> {
    #[inline]
    pub fn step(&mut self, site: SiteId, shape: SiteShape, address: u32) -> FrameChange {
        let stays = self
            .stack
            .last()
            .is_some_and(|top| top.holds(shape, address))
            && self.floors.last() != Some(&self.stack.len());
        let opened = !stays && self.find_frame(site, shape, address);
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
            opened,
            previous,
        }
    }

    /// Brings the hit's frame to the top, and says whether it is new.
    #[inline]
    fn find_frame(&mut self, site: SiteId, shape: SiteShape, address: u32) -> bool {
        let floor = self.floors.last().copied().unwrap_or(0);
        while let Some(top) = self.stack[floor..].last() {
            if top.holds(shape, address) {
                return false;
            }
            if !top.returned && (address.wrapping_sub(top.address) as i32) < 0 {
                break;
            }
            self.stack.pop();
        }
        if !shape.entry
            && let Some(resumed) = self.stack[..floor]
                .iter()
                .rposition(|frame| frame.holds(shape, address))
        {
            self.stack.truncate(resumed + 1);
            self.floors.retain(|&floor| floor <= resumed);
            return false;
        }
        if self.stack.len() == MAX_DEPTH {
            self.clear();
        }
        self.stack.push(LiveFrame {
            address,
            body: shape.body,
            site,
            returned: false,
            watched: None,
            data: T::default(),
        });
        true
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
            Note::SignalReturn => self.stack.truncate(self.floors.pop().unwrap_or(usize::MAX)),
            Note::Exec { .. } => self.clear(),
            Note::Gap { .. } => self.stack.iter_mut().for_each(|frame| frame.watched = None),
            _ => {}
        }
    }

    fn clear(&mut self) {
        self.stack.clear();
        self.floors.clear();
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
}

impl<T> LiveFrame<T> {
    #[inline]
    fn holds(&self, shape: SiteShape, address: u32) -> bool {
        // A conditional tail call that was not taken is followed by more of the same frame, so `returned` is no proof.
        self.address == address && self.body == shape.body && !shape.entry
    }
}
