//! What one run of the tracer is asked to do, and how it ended.

use super::error::Error;
use super::sys::{process, ptrace};
use super::target::context::Changes;
use super::target::launch::Launched;
use super::target::stops::Stop;
use crate::probe::{Engine, Target};
use crate::trace::{Service, note::Ending};
use nix::unistd::Pid;
use std::time::Duration;

/// How often we look whether a command that was let go has ended. A blocking wait would not notice
/// a stop request.
const COMMAND_POLL: Duration = Duration::from_millis(2);

#[derive(Default)]
pub struct Options {
    pub target: Target,
    pub engine: Engine,
    /// The percentage of a thread's time that the probes may take under `Engine::Auto`, if the user has said.
    pub max_overhead: Option<f64>,
    /// The user as whom a command is run.
    pub user: Option<String>,
    /// Made at the exec of each process that is caught.
    pub changes: Option<Changes>,
    /// The process group that a command joins, in place of ours.
    pub process_group: Option<Pid>,
    pub verbose: bool,
}

pub struct TraceOutcome {
    /// How the command ended, if we started one: `Detached` while it runs on.
    pub command: Option<Ending>,
    pub command_pid: Option<i32>,
    /// The signal that made us let go, if one did.
    pub interrupted: Option<i32>,
    pub service: Service,
}

impl TraceOutcome {
    /// Sums up a run once the engine has let go. Fails if the command could not be started.
    pub fn conclude(command: Option<Launched>, service: Service) -> Result<TraceOutcome, Error> {
        let outcome = TraceOutcome {
            command: command.as_ref().map(|command| command.ending),
            command_pid: command.as_ref().map(|command| command.pid),
            interrupted: process::stop_signal(),
            service,
        };
        if let Some(command) = command
            && matches!(command.ending, Ending::Exited(_))
        {
            command.check()?;
        }
        Ok(outcome)
    }

    /// Waits for a command that was let go before its end, unless a stop is requested.
    pub fn await_command(&mut self) {
        while self.command == Some(Ending::Detached) && self.interrupted.is_none() {
            // Any child is waited for: a tracee that was exiting when we let go can be reaped by
            // its parent only after us.
            match ptrace::wait(-1, false) {
                Ok(Some((tid, status))) => match Stop::decode(status) {
                    Stop::Ended(how) if Some(tid) == self.command_pid => self.command = Some(how),
                    Stop::Ended(_) => {}
                    // A thread that could not be stopped when we left is let go now.
                    stop => _ = ptrace::resume(tid, ptrace::Resume::Detach, stop.signal()),
                },
                Ok(None) => std::thread::sleep(COMMAND_POLL),
                Err(_) => return,
            }
            self.interrupted = process::stop_signal();
        }
    }
}
