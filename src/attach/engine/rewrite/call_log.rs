//! The log in which a thread notes the system calls that it makes without a stop.
//!
//! The supervisor lists the calls that need no stop as *permits*, and has the kernel raise SIGSYS at any call
//! while the *selector* byte says so. The stub in front of a call finds its permit, and lets that one call
//! through. The stub behind it appends an entry. `supervisor/call_log` has the whole theory.

use super::area::Area;
use super::layout::{
    ENTRY_CURSOR, ENTRY_DATA, ENTRY_PERMIT, ENTRY_RESULT, ENTRY_STAMP, LOG_CURSOR, LOG_END,
    LOG_START, MAX_PERMITS, PENDING_ENTRY, PENDING_RETURN, PERMIT_BYTES, PERMIT_DATA_MASK,
    PERMIT_DESCRIPTOR, PERMIT_MAX_BYTES, PERMIT_NUMBER, PERMITS, PERMITS_LENGTH, SELECTOR,
    SELECTOR_AFTER_CALL, WORD_BYTES,
};

/// The kernel's two values of the selector.
pub const ALLOW: u64 = 0;
const BLOCK: u64 = 1;
/// No entry has this offset.
const NOTHING_PENDING: u64 = u64::MAX;

/// A system call on one descriptor that a thread may make without a stop.
#[derive(Clone, Copy, Debug)]
pub struct Permit {
    pub number: u64,
    pub descriptor: u64,
    /// The most that its third argument may be.
    pub max_bytes: u64,
    /// Its entry gets the bytes that it has moved, which lie at its second argument.
    pub keeps_data: bool,
}

/// A call that has succeeded.
pub struct LoggedCall<'a> {
    /// The index of its permit.
    pub permit: usize,
    pub result: u64,
    /// Where the thread's records had got to.
    pub cursor: u64,
    pub ticks: u64,
    pub data: Vec<u8>,
    /// The entries that follow.
    pub rest: &'a [u64],
}

/// The part of an area that has the log and the permits.
#[derive(Clone, Copy)]
pub struct CallLog<'a>(pub &'a Area);

impl<'a> CallLog<'a> {
    pub const MAX_PERMITS: usize = MAX_PERMITS;

    /// The selector's address in the target.
    pub fn selector(self) -> u64 {
        self.0.base + SELECTOR as u64
    }

    /// Empties the log, and permits these calls. The thread must be stopped outside any stub.
    pub fn open(self, permits: impl Iterator<Item = Permit>) {
        let mut at = PERMITS;
        for permit in permits.take(MAX_PERMITS) {
            let mask = if permit.keeps_data { u64::MAX } else { 0 };
            self.0.set(at + PERMIT_NUMBER, permit.number);
            self.0.set(at + PERMIT_DESCRIPTOR, permit.descriptor);
            self.0.set(at + PERMIT_MAX_BYTES, permit.max_bytes);
            self.0.set(at + PERMIT_DATA_MASK, mask);
            at += PERMIT_BYTES;
        }
        self.0.set(PERMITS_LENGTH, (at - PERMITS) as u64);
        self.0.set(LOG_CURSOR, LOG_START as u64);
        self.0.set(PENDING_ENTRY, NOTHING_PENDING);
        self.0.set(SELECTOR, BLOCK);
        self.0.set(SELECTOR_AFTER_CALL, BLOCK);
    }

    /// No further call is let through. The thread may be running.
    pub fn revoke_permits(self) {
        self.0.set(PERMITS_LENGTH, 0);
    }

    /// Every call is let through from now on, for a thread that we must leave without having stopped it.
    pub fn allow_all(self) {
        self.revoke_permits();
        self.0.set(SELECTOR_AFTER_CALL, ALLOW);
        self.0.set(SELECTOR, ALLOW);
    }

    /// For a stopped thread: if it was let through to a call that has no entry yet, the address at which the
    /// program goes on after that call. The stubs then leave that call to us.
    pub fn take_pending(self) -> Option<u64> {
        let is_pending = self.0.get(PENDING_ENTRY) == self.0.get(LOG_CURSOR);
        self.0.set(PENDING_ENTRY, NOTHING_PENDING);
        is_pending.then(|| self.0.get(PENDING_RETURN))
    }

    /// The index of the permit by which that call was let through.
    pub fn pending_permit(self) -> usize {
        let at = self
            .0
            .get(LOG_CURSOR)
            .clamp(LOG_START as u64, LOG_END as u64) as i32;
        self.0.get(at - at % WORD_BYTES + ENTRY_PERMIT) as usize / PERMIT_BYTES as usize
    }

    /// The entries after the first `taken` words, or `None` if the target has written over the log's cursor.
    pub fn entries(self, taken: usize) -> Option<&'a [u64]> {
        let start = LOG_START + taken * WORD_BYTES as usize;
        let end = self.0.get(LOG_CURSOR) as usize;
        let is_sound = end.is_multiple_of(WORD_BYTES as usize) && (start..=LOG_END).contains(&end);
        is_sound.then(|| self.0.words(start..end))
    }
}

impl LoggedCall<'_> {
    /// The first of some entries, or `None` if it is none that a stub has written under these permits.
    pub fn first_of(
        words: &[u64],
        permit_at: impl Fn(usize) -> Option<Permit>,
    ) -> Option<LoggedCall<'_>> {
        let (head, rest) = words.split_at_checked((ENTRY_DATA / WORD_BYTES) as usize)?;
        let field = |offset: i32| head[(offset / WORD_BYTES) as usize];
        let index = field(ENTRY_PERMIT) as usize / PERMIT_BYTES as usize;
        let result = field(ENTRY_RESULT);
        let len = if permit_at(index)?.keeps_data {
            result as usize
        } else {
            0
        };
        let (data, rest) = rest.split_at_checked(len.div_ceil(WORD_BYTES as usize))?;
        let mut bytes: Vec<u8> = data.iter().flat_map(|word| word.to_ne_bytes()).collect();
        bytes.truncate(len);
        Some(LoggedCall {
            permit: index,
            result,
            cursor: field(ENTRY_CURSOR),
            ticks: field(ENTRY_STAMP),
            data: bytes,
            rest,
        })
    }
}
