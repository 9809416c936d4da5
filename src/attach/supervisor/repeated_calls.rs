//! What we know of the system calls that one thread keeps making. `call_log` acts on it.

use crate::attach::engine::rewrite::{Area, CallLog, LoggedCall, Permit};
use crate::attach::target::boundary::{OpenFiles, RepeatableCall};
use std::cell::Cell;

#[derive(Default)]
pub struct RepeatedCalls {
    /// How many of its last calls were of the kinds that can be logged.
    pub in_a_row: u32,
    /// How many of its calls could have been logged, in all.
    pub earned: u32,
    /// Those that have a permit, in the order of the permits.
    pub repeated: Vec<RepeatableCall>,
    /// Another thread may have changed their descriptors.
    pub are_outdated: bool,
    /// The kernel cannot dispatch its calls for us, or does so for the program.
    pub is_refused: bool,
    /// Its log has been open since its last call that stopped, so a SIGSYS may be ours.
    pub may_be_dispatched: bool,
    /// While its log is open: how many words of that have been taken.
    taken: Option<Cell<usize>>,
}

impl RepeatedCalls {
    pub fn start_over(&mut self) {
        self.in_a_row = 0;
        self.repeated.clear();
    }

    pub fn permits(&self) -> impl Iterator<Item = Permit> {
        self.repeated.iter().map(permit_for)
    }

    /// Whether the thread runs without stops at its calls.
    pub fn is_logging(&self) -> bool {
        self.taken.is_some()
    }

    pub fn open_log(&mut self) {
        self.taken = Some(Cell::new(0));
        self.may_be_dispatched = true;
    }

    /// Its entries must have been taken. A stub that was under way may still add one, which is never read.
    pub fn close_log(&mut self, files: &mut OpenFiles) {
        self.taken = None;
        for call in &self.repeated {
            call.count_successes_in(files);
        }
    }

    /// Shows `visit` each new entry of the log. Returns their number of words, or `None` if the target has written
    /// over the log, or `visit` has given up.
    pub fn take_entries(
        &self,
        area: &Area,
        mut visit: impl FnMut(&RepeatableCall, LoggedCall) -> Option<()>,
    ) -> Option<usize> {
        let Some(taken) = &self.taken else {
            return Some(0);
        };
        let all = CallLog(area).entries(taken.get())?;
        let mut words = all;
        while !words.is_empty() {
            let entry =
                LoggedCall::first_of(words, |index| self.repeated.get(index).map(permit_for))?;
            taken.set(taken.get() + words.len() - entry.rest.len());
            words = entry.rest;
            visit(&self.repeated[entry.permit], entry)?;
        }
        Some(all.len())
    }
}

fn permit_for(call: &RepeatableCall) -> Permit {
    Permit {
        number: call.number as u64,
        descriptor: call.descriptor as u64,
        max_bytes: call.max_bytes,
        keeps_data: call.needs_data(),
    }
}
