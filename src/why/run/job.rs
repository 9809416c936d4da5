//! Waits for a recorder's run or for a check, and ends it if it takes too long.
//!
//! The recorder's front process and the command share a process group. Its back process has another,
//! so when a run that hangs is killed by its group, the back process is left to finish the trace.

use super::keeper::Keeper;
use super::recorder::RecorderProcess;
use super::rerun::RunStatus;
use super::streams::OutputCollector;
use super::watch::{ReasonToLetGo, RecorderWatch};
use crate::attach;
use crate::record::RerunReply;
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use std::fs::File;
use std::io;
use std::time::{Duration, Instant};

/// How long output may still come once a command has ended, as from the `cat` of `> >(cat)`.
const GRACE: Duration = Duration::from_secs(2);
/// How often we look for the end of a process once there is no output left to wait for.
const PAUSE: Duration = Duration::from_millis(1);

/// A run, as far as it differs from a check.
pub struct RecordedJob<'a> {
    /// It is left there only if it can serve another run.
    pub recorder: &'a mut Option<RecorderProcess>,
    /// The file in which it replies.
    pub exchange: &'a mut File,
    pub watch: RecorderWatch<'a>,
}

pub struct RunningJob<'a> {
    pub keeper: &'a mut Keeper,
    /// The job's first process, and its process group.
    pub leader: Pid,
    pub collector: OutputCollector<'a>,
}

impl RunningJob<'_> {
    /// Waits for the job, and leaves nothing of it that could disturb the next one. A run that is
    /// let go gets `untraced_time` to come to its end.
    pub fn see_through(
        &mut self,
        timeout: Duration,
        untraced_time: Duration,
        mut run: Option<RecordedJob>,
    ) -> io::Result<RunStatus> {
        let status = self.wait_for_status(timeout, run.as_mut())?;
        match status {
            RunStatus::Exited(_) => {
                if !self.wait_for_end_of_output(GRACE)? {
                    // What is left would write into the next run's output.
                    self.kill_group();
                    if let Some(run) = run {
                        *run.recorder = None;
                    }
                }
            }
            RunStatus::TimedOut => {
                self.kill_group();
                // The recorder's back process holds the output until it has finished the trace.
                self.wait_for_end_of_output(GRACE)?;
                self.keeper.kill_run()?;
            }
            RunStatus::LetGo => {
                let has_ended =
                    self.wait_for_group(untraced_time)? && self.wait_for_end_of_output(GRACE)?;
                if !has_ended {
                    self.keeper.kill_run()?;
                }
            }
        }
        Ok(status)
    }

    fn wait_for_status(
        &mut self,
        timeout: Duration,
        mut run: Option<&mut RecordedJob>,
    ) -> io::Result<RunStatus> {
        let start = Instant::now();
        let mut recorder = run.as_mut().and_then(|run| run.recorder.take());
        let mut stop_reason = None;
        loop {
            let has_open_output = self.collector.read_some()?;
            if recorder.is_some()
                && let Some(run) = &mut run
                && let Some(RerunReply::Recorded {
                    status: Some(status),
                    ..
                }) = RerunReply::read_from(run.exchange)?
            {
                *run.recorder = recorder;
                return Ok(RunStatus::Exited(status.into()));
            }
            if let Some(status) = self.keeper.poll()? {
                return Ok(match stop_reason {
                    Some(ReasonToLetGo::Slow) => RunStatus::LetGo,
                    Some(ReasonToLetGo::CommandEnded) | None => RunStatus::Exited(status),
                });
            }
            if start.elapsed() >= timeout || attach::stop_requested() {
                return Ok(RunStatus::TimedOut);
            }
            if stop_reason.is_none()
                && let Some(run) = &mut run
                && let Some(reason) = run.watch.reason_to_stop(self.leader.as_raw())
            {
                tracing::debug!(?reason, "asking the recorder to let the run go");
                // Killing the target too could leave files behind that spoil its next run.
                kill(self.leader, Signal::SIGTERM)?;
                stop_reason = Some(reason);
                // The run may have just ended, and the recorder must not wait for another.
                recorder = None;
            }
            if !has_open_output {
                std::thread::sleep(PAUSE);
            }
        }
    }

    /// Returns whether the process group ended in time.
    fn wait_for_group(&mut self, time: Duration) -> io::Result<bool> {
        let start = Instant::now();
        while killpg(self.leader, None).is_ok() {
            if start.elapsed() >= time || attach::stop_requested() {
                return Ok(false);
            }
            if !self.collector.read_some()? {
                std::thread::sleep(PAUSE);
            }
            self.keeper.poll()?;
        }
        Ok(true)
    }

    /// Returns whether all processes closed the output in time.
    fn wait_for_end_of_output(&mut self, time: Duration) -> io::Result<bool> {
        let start = Instant::now();
        while self.collector.read_some()? {
            if start.elapsed() >= time || attach::stop_requested() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn kill_group(&self) {
        // The group may be gone by now.
        let _ = killpg(self.leader, Signal::SIGKILL);
    }

    /// After an error, which may be that the keeper has died.
    pub fn abandon(&mut self) {
        if self.keeper.kill_run().is_err() {
            self.kill_group();
        }
    }
}
