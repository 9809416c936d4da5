//! What built-ins keep between calls, and the effects that they leave for the session to carry out.

use crate::script::diagnostic::{Diagnostic, Span};
use crate::script::limits::Limits;
use crate::script::value::{Text, Value};
use nix::time::{ClockId, clock_gettime};
use regex::bytes::Regex;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::{rc::Rc, time::Duration};

#[derive(Default)]
pub struct World {
    pub limits: Limits,
    /// Printed, and not yet written.
    pub out: Vec<u8>,
    /// What has been written ends in the middle of a line.
    pub mid_line: bool,
    pub warnings: Vec<Diagnostic>,
    /// From `system()`, each with the length that `out` had then.
    pub commands: Vec<(usize, Text)>,
    pub exiting: bool,
    /// The running handler is being left by `abort()`.
    pub aborted: bool,
    /// Whether the user has asked us to stop.
    pub stop_requested: Option<fn() -> bool>,
    pub target: i32,
    /// The target and its living descendants.
    pub target_set: FxHashSet<i32>,
    /// The two clocks, in nanoseconds, when tracing began.
    pub(super) wall_origin: u64,
    pub(super) monotonic_origin: u64,
    /// For each thread, its depth, and when that was last 0.
    pub(super) indents: FxHashMap<i32, (i64, u64)>,
    pub(super) last_speculation: i64,
    pub(super) speculations: BTreeMap<i64, Vec<u8>>,
    /// For each name, the time so far, and since when it has been running.
    pub(super) stopwatches: FxHashMap<Vec<u8>, (u64, Option<u64>)>,
    /// What `tokenize` has not yet given out, back to front.
    pub(super) tokens: Vec<u8>,
    pub(super) last_match: Option<(Rc<Regex>, Value)>,
    random: (RandomState, u64),
    has_cut_string: bool,
}

fn clock(id: ClockId) -> u64 {
    clock_gettime(id).map_or(0, |time| Duration::from(time).as_nanos() as u64)
}

impl World {
    pub fn new(limits: Limits) -> World {
        let mut world = World {
            limits,
            ..World::default()
        };
        world.set_time(0);
        world
    }

    /// Says that it is now `nanos` since tracing began.
    pub fn set_time(&mut self, nanos: u64) {
        self.wall_origin = clock(ClockId::CLOCK_REALTIME).saturating_sub(nanos);
        self.monotonic_origin = clock(ClockId::CLOCK_MONOTONIC).saturating_sub(nanos);
    }

    /// Nanoseconds since tracing began.
    pub fn now(&self) -> u64 {
        clock(ClockId::CLOCK_MONOTONIC).saturating_sub(self.monotonic_origin)
    }

    #[inline]
    pub fn start_handler(&mut self) {
        self.tokens.clear();
        self.last_match = None;
        self.aborted = false;
    }

    /// Whether a long handler should be left, since the user is waiting. It then ends as by `abort()`.
    pub fn must_give_up(&mut self) -> bool {
        self.aborted = self.stop_requested.is_some_and(|requested| requested());
        self.aborted
    }

    /// Cuts a string to `MAXSTRINGLEN`, and says so the first time.
    #[inline]
    pub fn string(&mut self, text: &[u8], span: Span) -> Value {
        let most = self.limits.string_len - 1;
        if text.len() > most && !std::mem::replace(&mut self.has_cut_string, true) {
            let warning = Diagnostic::warning(
                span,
                format!("this string, and any others as long, are cut to {most} bytes"),
            );
            self.warnings
                .push(warning.help("raise the limit with `-D MAXSTRINGLEN=N`"));
        }
        text[..text.len().min(most)].into()
    }

    /// The groups are worked out only if `matched()` asks for them.
    pub fn try_match(&mut self, pattern: &Rc<Regex>, text: Value) -> bool {
        self.last_match = pattern
            .is_match(text.text())
            .then(|| (pattern.clone(), text));
        self.last_match.is_some()
    }

    /// A number from 0 to `bound - 1`.
    pub fn random(&mut self, bound: u64) -> u64 {
        self.random.1 += 1;
        self.random.0.hash_one(self.random.1) % bound.max(1)
    }
}
