//! What built-ins keep between calls, and the effects that they leave for the session to carry out.

use crate::script::diagnostic::{Diagnostic, Span};
use crate::script::dialect::Dialect;
use crate::script::dtrace::DState;
use crate::script::limits::ScriptLimits;
use crate::script::value::{ScriptValue, Text};
use nix::time::{ClockId, clock_gettime};
use regex::bytes::Regex;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::{rc::Rc, time::Duration};

#[derive(Default)]
pub struct BuiltinState {
    pub limits: ScriptLimits,
    pub dialect: Dialect,
    pub d: DState,
    /// What has been printed, and not yet written.
    pub out: Vec<u8>,
    /// What was written before `out` ends in the middle of a line.
    wrote_partial_line: bool,
    pub warnings: Vec<Diagnostic>,
    pub commands: Vec<ShellCommand>,
    /// The script is to end once the running handler has.
    pub exiting: bool,
    /// The running handler is being left by `abort()`.
    pub aborted: bool,
    /// Tells whether the user has asked us to stop.
    pub stop_requested: Option<fn() -> bool>,
    /// The pid of `-c` or `-x`, or 0.
    pub target: i32,
    /// The target and its living descendants.
    pub target_set: FxHashSet<i32>,
    /// The two clocks, in nanoseconds, when tracing began.
    pub(super) wall_origin: u64,
    pub(super) monotonic_origin: u64,
    /// By thread id. A thread whose depth is 0 has no entry.
    pub(super) indents: FxHashMap<i32, Indentation>,
    pub(super) last_speculation: i64,
    pub(super) speculations: BTreeMap<i64, Vec<u8>>,
    pub(super) stopwatches: FxHashMap<Vec<u8>, Stopwatch>,
    /// What `tokenize` has not yet given out, back to front.
    pub(super) tokens: Vec<u8>,
    pub(super) last_match: Option<RegexMatch>,
    /// Random numbers are the hashes of a counter, under a key that differs from run to run.
    random_key: RandomState,
    random_counter: u64,
    has_cut_string: bool,
    /// What `warn()` has said.
    warned: FxHashSet<Vec<u8>>,
}

/// A call of `system()`.
pub struct ShellCommand {
    pub line: Text,
    /// How much of `out` had been printed then, and so must be written before it runs.
    pub output_len: usize,
}

#[derive(Clone, Copy)]
pub struct Indentation {
    pub depth: i64,
    /// When the depth was last 0.
    pub since: u64,
}

#[derive(Clone, Copy, Default)]
pub struct Stopwatch {
    /// How long it had run when it was last started or stopped.
    pub nanos: u64,
    pub running_since: Option<u64>,
}

/// A `=~` that matched.
pub struct RegexMatch {
    pub pattern: Rc<Regex>,
    pub text: ScriptValue,
}

fn clock(id: ClockId) -> u64 {
    clock_gettime(id).map_or(0, |time| Duration::from(time).as_nanos() as u64)
}

impl BuiltinState {
    pub fn new(limits: ScriptLimits, dialect: Dialect) -> BuiltinState {
        let mut state = BuiltinState {
            limits,
            // SystemTap never says so. We keep as quiet only for someone who has chosen the length.
            has_cut_string: dialect.is_stap
                && limits.string_len != ScriptLimits::default().string_len,
            dialect,
            ..BuiltinState::default()
        };
        state.set_time(0);
        state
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

    /// Forgets what lasts for only one run of a handler.
    #[inline]
    pub fn start_handler(&mut self) {
        self.tokens.clear();
        self.last_match = None;
        self.aborted = false;
    }

    /// Whether all that has been printed ends in the middle of a line.
    pub fn is_mid_line(&self) -> bool {
        match self.out.last() {
            Some(&last) => last != b'\n',
            None => self.wrote_partial_line,
        }
    }

    /// Empties `out`, which has been written.
    pub fn clear_output(&mut self) {
        self.wrote_partial_line = self.is_mid_line();
        self.out.clear();
    }

    /// Aborts the running handler if the user has asked us to stop, and says whether it did.
    pub fn abort_if_interrupted(&mut self) -> bool {
        self.aborted = self.stop_requested.is_some_and(|requested| requested());
        self.aborted
    }

    /// Whether `warn()` is to say this. SystemTap says each thing once.
    pub fn is_new_warning(&mut self, message: &[u8]) -> bool {
        if !self.dialect.is_stap || self.dialect.repeats_warnings {
            return true;
        }
        if self.warned.len() >= self.limits.map_entries {
            self.warned.clear();
        }
        self.warned.insert(message.to_vec())
    }

    /// Cuts a string to `MAXSTRINGLEN`, and says so the first time.
    #[inline]
    pub fn string(&mut self, text: &[u8], span: Span) -> ScriptValue {
        let most = self.limits.string_len - 1;
        if text.len() > most && !self.has_cut_string {
            self.has_cut_string = true;
            let warning = Diagnostic::warning(
                span,
                format!("this string, and any others as long, are cut to {most} bytes"),
            );
            self.warnings
                .push(warning.help("raise the limit with `-D MAXSTRINGLEN=N`"));
        }
        text[..text.len().min(most)].into()
    }

    /// `=~`. The groups are worked out only if `matched()` asks for them.
    pub fn try_match(&mut self, pattern: &Rc<Regex>, text: ScriptValue) -> bool {
        if !pattern.is_match(text.text()) {
            self.last_match = None;
            return false;
        }
        self.last_match = Some(RegexMatch {
            pattern: pattern.clone(),
            text,
        });
        true
    }

    /// A number from 0 to `bound - 1`.
    pub fn random(&mut self, bound: u64) -> u64 {
        self.random_counter += 1;
        self.random_key.hash_one(self.random_counter) % bound.max(1)
    }
}
