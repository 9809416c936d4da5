//! The bounds on a running script, which `-D` changes.

use super::diagnostic::{Diagnostic, Result};

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Statements and loop turns in one run of a handler; ten times as many in `begin`, `end` and `error`.
    pub actions: usize,
    pub map_entries: usize,
    /// As in C, this counts a terminating NUL.
    pub string_len: usize,
    pub nesting: usize,
    pub backtrace: usize,
    /// Uncaught errors that a script survives.
    pub errors: usize,
    /// Bytes that one call copies out of the target.
    pub dump: usize,
}

impl Default for Limits {
    fn default() -> Limits {
        Limits {
            actions: 1000,
            map_entries: 2048,
            string_len: 512,
            nesting: 64,
            backtrace: 64,
            errors: 0,
            dump: 4096,
        }
    }
}

/// Limits of SystemTap's kernel runtime, which command lines often set and which mean nothing here.
const IGNORED: [&str; 6] = [
    "STP_",
    "MAXSKIPPED",
    "MAXTRYLOCK",
    "TRYLOCKDELAY",
    "MAXUPROBES",
    "MINSTACKSPACE",
];

impl Limits {
    /// Each limit with its name, and the least and the most that it can be.
    fn by_name(&mut self) -> [(&'static str, &mut usize, usize, usize); 7] {
        [
            ("MAXACTION", &mut self.actions, 1, usize::MAX / 10),
            ("MAXMAPENTRIES", &mut self.map_entries, 1, usize::MAX),
            ("MAXSTRINGLEN", &mut self.string_len, 2, 1 << 24),
            ("MAXNESTING", &mut self.nesting, 1, 1 << 20),
            ("MAXBACKTRACE", &mut self.backtrace, 1, 1 << 16),
            ("MAXERRORS", &mut self.errors, 0, usize::MAX),
            ("MAXDUMP", &mut self.dump, 1, 1 << 16),
        ]
    }

    /// Applies one `-D NAME=VALUE`.
    pub fn define(&mut self, definition: &str) -> Result<()> {
        let (name, value) = definition.split_once('=').unwrap_or((definition, ""));
        if IGNORED.iter().any(|prefix| name.starts_with(prefix)) {
            return Ok(());
        }
        let names = self.by_name().map(|(name, ..)| name);
        let wanted = if name == "MAXACTION_INTERRUPTIBLE" {
            "MAXACTION"
        } else {
            name
        };
        let Some((_, limit, least, most)) = self
            .by_name()
            .into_iter()
            .find(|(known, ..)| *known == wanted)
        else {
            let error = Diagnostic::semantic(None, format!("-D {name} names no limit"));
            return Err(error
                .help(format!("the limits are {}", names.join(", ")))
                .suggest(name, names));
        };
        *limit = (value
            .parse()
            .ok()
            .filter(|value| (least..=most).contains(value)))
        .ok_or_else(|| {
            Diagnostic::semantic(
                None,
                format!("-D {name} needs a number from {least} to {most}"),
            )
        })?;
        Ok(())
    }

    pub fn get(mut self, name: &str) -> Option<usize> {
        self.by_name()
            .into_iter()
            .find(|(known, ..)| *known == name)
            .map(|(_, limit, ..)| *limit)
    }
}
