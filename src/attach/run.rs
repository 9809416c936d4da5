//! What one run of the tracer is asked to do, and how it ended.

use super::sys::{process, ptrace};
use super::target::context::Changes;
use super::target::stops::Stop;
use crate::probe::{Engine, Target};
use crate::trace::{Service, note::Ending};
use std::time::Duration;

#[derive(Default)]
pub struct Options {
    pub target: Target,
    pub engine: Engine,
    /// The user as whom a command is run.
    pub user: Option<String>,
    /// Made at the exec of each process that is caught.
    pub changes: Option<Changes>,
    pub verbose: bool,
}

pub struct Outcome {
    /// How the command ended, if we started one: `Detached` while it runs on.
    pub command: Option<Ending>,
    pub command_pid: Option<i32>,
    /// The signal that made us let go, if one did.
    pub interrupted: Option<i32>,
    pub service: Service,
}

impl Outcome {
    /// Waits for a command that was let go before its end, unless a stop is requested.
    pub fn await_command(&mut self) {
        while let (Some(Ending::Detached), Some(pid), None) =
            (self.command, self.command_pid, self.interrupted)
        {
            // Any child: the parent of a tracee that was exiting when we let go can reap it only after us.
            match ptrace::wait(-1, false)
                .map(|status| status.map(|(tid, status)| (tid, Stop::decode(status))))
            {
                Ok(Some((tid, Stop::Ended(how)))) if tid == pid => self.command = Some(how),
                Ok(Some(_)) => {}
                Ok(None) => std::thread::sleep(Duration::from_millis(2)),
                Err(_) => return,
            }
            self.interrupted = process::stop_signal();
        }
    }
}
