//! Our copy of a process's signal actions.
//!
//! When an instruction raises a signal that is blocked or ignored, the kernel unblocks it and resets
//! its handler before it tells us, even if we then swallow it. So we keep the whole action of each
//! signal that our code raises, to put it back. Of the other signals we keep only what becomes of
//! them, for when `/proc` no longer tells us.

use crate::attach::target::inject::Injector;
use crate::base::procfs;
use libc::{SIGBUS, SIGSEGV, SIGSYS, SIGTRAP};
use std::io;

/// The signals that traps, stubs and dispatched system calls raise.
const OURS: [i32; 4] = [SIGTRAP, SIGSEGV, SIGBUS, SIGSYS];
/// The signals that do not end a process that has no handler for them.
const HARMLESS: [i32; 8] = [
    libc::SIGCHLD,
    libc::SIGCONT,
    libc::SIGURG,
    libc::SIGWINCH,
    libc::SIGSTOP,
    libc::SIGTSTP,
    libc::SIGTTIN,
    libc::SIGTTOU,
];
/// The size of the kernel's set of signals, which `rt_sigaction` is told.
const SET_BYTES: u64 = 8;

/// The bit of a signal in a set. A number that is no signal has none.
pub fn bit(signal: i32) -> u64 {
    match signal {
        1..=64 => 1 << (signal - 1),
        _ => 0,
    }
}

/// The kernel's `struct sigaction`: handler, flags, restorer and mask.
#[derive(Clone, Copy, Default)]
pub struct SignalAction([[u8; 8]; 4]);

impl SignalAction {
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.0.as_flattened_mut()
    }

    fn handler(&self) -> usize {
        usize::from_ne_bytes(self.0[0])
    }

    pub fn is_ignored(&self) -> bool {
        self.handler() == libc::SIG_IGN
    }

    pub fn has_handler(&self) -> bool {
        self.handler() != libc::SIG_DFL && !self.is_ignored()
    }

    fn resets_on_delivery(&self) -> bool {
        u64::from_ne_bytes(self.0[1]) & u64::from(libc::SA_RESETHAND as u32) != 0
    }

    /// Makes this the action of `signal` in the thread's process.
    pub fn install(mut self, injector: &mut Injector, signal: i32) -> io::Result<()> {
        injector.with_bytes(self.bytes_mut(), |injector, addr| {
            injector.call(libc::SYS_rt_sigaction, &[signal as u64, addr, 0, SET_BYTES])
        })?;
        Ok(())
    }
}

/// What a signal does when it is delivered.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Disposition {
    Handled,
    Fatal,
    /// It is ignored, or stops or continues the process.
    Harmless,
}

/// The actions of a process, as the program believes them to be.
#[derive(Clone, Copy, Default)]
pub struct SignalActions {
    ours: [SignalAction; OURS.len()],
    handled: u64,
    ignored: u64,
    /// The signals whose handler runs only once.
    one_shot: u64,
}

impl SignalActions {
    /// For a process without handlers, as after an exec: each signal is ignored or has its default.
    pub fn without_handlers(tid: i32) -> SignalActions {
        let mut actions = SignalActions {
            ignored: procfs::status(tid).map_or(0, |status| status.sigign),
            ..SignalActions::default()
        };
        for (signal, action) in OURS.into_iter().zip(&mut actions.ours) {
            if actions.ignored & bit(signal) != 0 {
                action.0[0] = libc::SIG_IGN.to_ne_bytes();
            }
        }
        actions
    }

    /// Asks a running process for its actions.
    pub fn query(injector: &mut Injector) -> io::Result<SignalActions> {
        let mut actions = SignalActions::without_handlers(injector.tid);
        actions.handled = procfs::status(injector.tid).map_or(0, |status| status.sigcgt);
        for signal in OURS {
            let mut action = SignalAction::default();
            injector.with_bytes(action.bytes_mut(), |injector, addr| {
                injector.call(libc::SYS_rt_sigaction, &[signal as u64, 0, addr, SET_BYTES])
            })?;
            actions.set(signal, action);
        }
        Ok(actions)
    }

    /// The action of a signal that our code raises.
    pub fn of(&self, signal: i32) -> Option<SignalAction> {
        let index = OURS.iter().position(|&ours| ours == signal)?;
        Some(self.ours[index])
    }

    /// Notes that the program has set an action.
    pub fn set(&mut self, signal: i32, action: SignalAction) {
        if let Some(index) = OURS.iter().position(|&ours| ours == signal) {
            self.ours[index] = action;
        }
        let facts = [
            (&mut self.handled, action.has_handler()),
            (&mut self.ignored, action.is_ignored()),
            (&mut self.one_shot, action.resets_on_delivery()),
        ];
        for (set, holds) in facts {
            *set &= !bit(signal);
            if holds {
                *set |= bit(signal);
            }
        }
    }

    /// Notes that a handler is about to run.
    pub fn delivered(&mut self, signal: i32) {
        if self.one_shot & bit(signal) != 0 {
            self.set(signal, SignalAction::default());
        }
    }

    /// What the kernel will do with a signal for the thread `tid`. It knows best, since it resets
    /// some actions by itself. But with `hidepid`, a process that has made itself undumpable
    /// disappears from `/proc`.
    pub fn disposition(&self, tid: i32, signal: i32) -> Disposition {
        let (handled, ignored) = match procfs::status(tid) {
            Some(status) => (status.sigcgt, status.sigign),
            None => (self.handled, self.ignored),
        };
        if handled & bit(signal) != 0 {
            return Disposition::Handled;
        }
        if ignored & bit(signal) != 0 || HARMLESS.contains(&signal) {
            return Disposition::Harmless;
        }
        Disposition::Fatal
    }
}
