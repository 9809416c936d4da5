//! The bounds on a running script, which `-D` changes.

use super::diagnostic::{Diagnostic, Result};
use super::dialect::Dialect;
use std::ops::RangeInclusive;

/// No target waits for `begin`, `end` and `error`, so they may run so many times `MAXACTION`, as in
/// SystemTap.
const BEGIN_END_ACTION_FACTOR: usize = 10;

/// What one speculation may hold. One that is never committed or discarded would grow for ever.
pub const MAX_SPECULATION_BYTES: usize = 16 << 20;

/// The most that `MAXACTION` can be. No handler lives to reach it.
pub const UNLIMITED_ACTIONS: usize = usize::MAX / BEGIN_END_ACTION_FACTOR;

/// Limits of SystemTap's kernel runtime, or their prefixes. Command lines often set them, and they
/// mean nothing here.
const IGNORED: [&str; 7] = [
    "STP_",
    "MAPHASHBIAS",
    "MAXSKIPPED",
    "MAXTRYLOCK",
    "TRYLOCKDELAY",
    "MAXUPROBES",
    "MINSTACKSPACE",
];

/// As in SystemTap.
pub const HISTOGRAM_MARGIN: usize = 2;

#[derive(Clone, Copy, Debug)]
pub struct ScriptLimits {
    /// Statements and loop iterations in one run of a handler.
    pub actions: usize,
    /// The same in `begin`, `end` and `error`, if that was set by itself.
    pub interruptible_actions: Option<usize>,
    /// Entries in an array that is declared without a size.
    pub map_entries: usize,
    /// Bytes in a string. As in C, this counts a terminating NUL.
    pub string_len: usize,
    /// Calls of the script's functions within each other.
    pub nesting: usize,
    /// Frames in a backtrace.
    pub backtrace: usize,
    /// Uncaught errors that a script survives.
    pub errors: usize,
    /// Bytes that one call copies out of the target.
    pub dump: usize,
    /// Empty buckets that a histogram shows on each side of a full one. With `None` it shows all
    /// from the first that is full to the last.
    pub histogram_margin: Option<usize>,
}

impl Default for ScriptLimits {
    fn default() -> ScriptLimits {
        ScriptLimits {
            actions: 1000,
            interruptible_actions: None,
            map_entries: 2048,
            string_len: 512,
            nesting: 64,
            backtrace: 64,
            errors: 0,
            dump: 4096,
            histogram_margin: Some(HISTOGRAM_MARGIN),
        }
    }
}

/// A limit as `-D` knows it.
struct NamedLimit<'a> {
    name: &'static str,
    value: &'a mut usize,
    allowed: RangeInclusive<usize>,
}

impl ScriptLimits {
    fn by_name(&mut self) -> [NamedLimit<'_>; 7] {
        let limit = |name, value, allowed| NamedLimit {
            name,
            value,
            allowed,
        };
        [
            limit("MAXACTION", &mut self.actions, 1..=UNLIMITED_ACTIONS),
            limit("MAXMAPENTRIES", &mut self.map_entries, 1..=usize::MAX),
            limit("MAXSTRINGLEN", &mut self.string_len, 2..=1 << 24),
            limit("MAXNESTING", &mut self.nesting, 1..=1 << 20),
            limit("MAXBACKTRACE", &mut self.backtrace, 1..=1 << 16),
            limit("MAXERRORS", &mut self.errors, 0..=usize::MAX),
            limit("MAXDUMP", &mut self.dump, 1..=1 << 16),
        ]
    }

    fn named(&mut self, name: &str) -> Option<NamedLimit<'_>> {
        self.by_name().into_iter().find(|limit| limit.name == name)
    }

    pub fn actions_in_begin_and_end(&self) -> usize {
        self.interruptible_actions
            .unwrap_or(self.actions * BEGIN_END_ACTION_FACTOR)
    }

    /// Applies one `-D NAME=VALUE`.
    pub fn define(&mut self, definition: &str, dialect: &Dialect) -> Result<()> {
        let (name, value) = definition.split_once('=').unwrap_or((definition, ""));
        if IGNORED.iter().any(|prefix| name.starts_with(prefix)) {
            return Ok(());
        }
        if name == "HIST_ELISION" {
            let margin: i16 = value.parse().map_err(|_| {
                Diagnostic::semantic(None, "-D HIST_ELISION needs a small number, or -1")
            })?;
            self.histogram_margin = margin.try_into().ok();
            return Ok(());
        }
        if name == "MAXACTION_INTERRUPTIBLE"
            && dialect.is_stap
            && let Ok(limit @ 1..) = value.parse::<usize>()
        {
            // SystemTap ends a handler when its count reaches the limit.
            self.interruptible_actions = Some(limit - 1);
            return Ok(());
        }
        let names = self.by_name().map(|limit| limit.name);
        let wanted = if name == "MAXACTION_INTERRUPTIBLE" {
            "MAXACTION"
        } else {
            name
        };
        let Some(limit) = self.named(wanted) else {
            return Err(
                Diagnostic::semantic(None, format!("-D {name} names no limit"))
                    .help(format!("the limits are {}", names.join(", ")))
                    .suggest(name, names),
            );
        };
        match value.parse() {
            Ok(value) if limit.allowed.contains(&value) => {
                *limit.value = value;
                Ok(())
            }
            _ => {
                let (least, most) = limit.allowed.into_inner();
                let message = format!("-D {name} needs a number from {least} to {most}");
                Err(Diagnostic::semantic(None, message))
            }
        }
    }

    /// The limit that `-D` knows by this name, for `@const`.
    pub fn get(mut self, name: &str) -> Option<usize> {
        Some(*self.named(name)?.value)
    }
}
