//! Runs a command under a recorder, within the bounds on the number and time of runs.
//!
//! Each run has a recorder of its own, which the keeper starts. The recorder's front process and
//! the command share a process group. Its back process has another, so when a run that hangs is
//! killed by its group, the back process is left to finish the trace.

use super::keeper::{FOLDER_MODE, Job, Keeper, WhyHelper};
use super::progress::RunProgress;
use super::rerun::{
    Coverage, KILLED, Launch, LeftFile, ObservedRun, Rerun, RunOutput, RunStatus, WrittenFile,
};
use super::store::ContentStore;
use super::streams::{OutputCollector, Streams};
use super::survey::TraceSurvey;
use super::timing::{FIRST_TIMEOUT, RunTimes};
use super::watch::{ReasonToLetGo, RecorderWatch};
use crate::attach;
use crate::base::{Bytes, Side, remark};
use crate::record::{
    RecorderSettings, RerunReply, RerunRequest, Selection, StepRequest, StepWork, Vars,
};
use crate::trace::Trace;
use crate::trace::steps::StepLog;
use crate::why::error::Error;
use crate::why::options::{WhyOptions, longest_step};
use indexmap::IndexSet;
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use std::ffi::OsStr;
use std::fs::{File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use tempfile::NamedTempFile;

/// How long output may still come once a command has ended, as from the `cat` of `> >(cat)`.
const GRACE: Duration = Duration::from_secs(2);
/// Up to six traces with statements lie in the temporary folder at once.
const MAX_TRACE_BYTES: u64 = 256 << 20;
/// A hit without values is about this many times cheaper to record and to compare.
const BARE_HITS_PER_HIT: u64 = 5;
/// A step is about this many times cheaper to take and to count.
const STEPS_PER_HIT: u64 = 200;
/// What a check is told of a run that did not end in time. It is the status that `timeout` gives.
const TIMED_OUT_STATUS: i32 = 124;

pub struct Rerunner<'o> {
    pub options: &'o WhyOptions,
    pub streams: Streams,
    pub store: ContentStore,
    pub progress: RunProgress,
    /// What the recorders have warned of, without repeats.
    pub warnings: IndexSet<String>,
    /// A debuginfod server has failed, and no later run is to wait for it.
    is_offline: bool,
    /// How many runs have been started.
    pub runs: usize,
    /// For all runs whose statements are traced. The others keep their own seeds, so that a proof
    /// holds for any seed.
    hash_seed: [u8; 32],
    started: Instant,
    times: RunTimes,
    keeper: Keeper,
}

impl<'o> Rerunner<'o> {
    pub fn new(options: &'o WhyOptions) -> Result<Rerunner<'o>, Error> {
        let keeper = Keeper::start().map_err(Error::io("make a temporary folder"))?;
        let streams = Streams::new(keeper.folder())
            .map_err(Error::io("make pipes in the temporary folder"))?;
        let mut hash_seed = [0; 32];
        File::open("/dev/urandom")
            .and_then(|mut random| random.read_exact(&mut hash_seed))
            .map_err(Error::io("read /dev/urandom"))?;
        Ok(Rerunner {
            options,
            streams,
            store: ContentStore::new(keeper.folder())
                .map_err(Error::io("make a folder in the temporary folder"))?,
            progress: RunProgress::new(!options.verbose),
            warnings: IndexSet::new(),
            is_offline: false,
            runs: 0,
            hash_seed,
            started: Instant::now(),
            times: RunTimes::new(options.timeout),
            keeper,
        })
    }

    /// Runs a side as it stands, with no statement traced. A good side that hangs is an error.
    pub fn run_plain(&mut self, launch: &Launch, side: Side) -> Result<Rerun, Error> {
        let timeout = self.times.timeout(&Coverage::Outside);
        let run = self.run(launch, &Coverage::Outside)?;
        self.warnings
            .extend(run.trace.service().warnings.iter().cloned());
        let has_no_check = run.observed.passed_check.is_none();
        if side == Side::Good && run.observed.status == RunStatus::TimedOut && has_no_check {
            return Err(Error::GoodHangs(timeout));
        }
        Ok(run)
    }

    /// Whether so much is left of the runs and the time that some can go on making a cause smaller.
    /// The rest is for confirming it and finding its line.
    pub fn has_runs_to_spare(&self) -> bool {
        const RESERVED_RUNS: usize = 25;
        self.runs + RESERVED_RUNS < self.options.max_runs
            && self.started.elapsed() < self.options.max_time / 3
    }

    /// Runs and records one launch, and then runs the user's check.
    pub fn run(&mut self, launch: &Launch, coverage: &Coverage) -> Result<Rerun, Error> {
        if self.runs >= self.options.max_runs {
            return Err(Error::TooManyRuns(self.options.max_runs));
        }
        self.runs += 1;
        self.progress.begin_run();
        let path = self.keeper.folder().join("trace");
        let recorded = self.record(launch, coverage, &path);
        let trace = Trace::open(&path);
        // An open trace needs no name, and the next run must not write into it. There may be none.
        let _ = std::fs::remove_file(&path);
        let steps = StepLog::read(&self.steps_path()).ok();
        let _ = std::fs::remove_file(self.steps_path());
        let (status, output) = recorded?;
        if status == RunStatus::TimedOut && trace.is_err() {
            return Err(Error::SlowStart);
        }
        let trace = trace?;

        let survey = TraceSurvey::of(&trace);
        let mut written = Vec::new();
        for path in survey.written_files() {
            let state = LeftFile::of(&path);
            written.push(WrittenFile { path, state });
        }
        let mut passed_check = None;
        if let Some(check) = &self.options.check
            && status != RunStatus::LetGo
        {
            passed_check = Some(self.check(check, status, &output)?);
        }
        let observed = ObservedRun {
            status,
            output,
            passed_check,
            written,
            survey,
        };
        Ok(Rerun {
            observed,
            trace,
            steps,
        })
    }

    fn steps_path(&self) -> PathBuf {
        self.keeper.folder().join("steps")
    }

    fn record(
        &mut self,
        launch: &Launch,
        coverage: &Coverage,
        trace: &Path,
    ) -> Result<(RunStatus, RunOutput), Error> {
        let start = Instant::now();
        let mut request = self.request(launch, coverage, trace);
        if !request.changes.swaps.files.is_empty() {
            request.changes.swaps.folder = self.empty_folder_for_stand_ins()?.into();
        }
        let mut exchange = self.temporary_file(&[])?;
        request
            .write_to(exchange.as_file_mut())
            .map_err(Error::io("write a temporary file"))?;
        let command = WhyHelper::Recorder
            .command()
            .map_err(Error::io("find stepdiff's own file"))?;
        let job = self.streams.job(command, exchange.path());
        let timeout = self.times.timeout(coverage);
        tracing::debug!(run = self.runs, target = ?launch.name, ?timeout, "starting a run");

        let watch = RecorderWatch::new(trace, self.tracing_limit(coverage));
        let (mut status, output) = self.execute(job, timeout, Some(watch))?;
        let reply = RerunReply::read_from(exchange.as_file_mut())
            .map_err(Error::io("read the recorder's reply"))?;
        tracing::debug!(run = self.runs, %status, ?reply, "the run has ended");
        if let Some(RerunReply::Recorded {
            has_lost_server: true,
            ..
        }) = reply
        {
            self.is_offline = true;
            self.progress.remark(
                "warning: a debuginfod server does not answer, and is not asked again; \
                 correct or unset DEBUGINFOD_URLS",
            );
        }
        let mut failure = None;
        match (reply, status) {
            (Some(RerunReply::Recorded { hits, .. }), _) if hits > request.max_hits => {
                status = RunStatus::LetGo;
            }
            (Some(RerunReply::Failed { message }), RunStatus::Exited(_)) => failure = Some(message),
            // A command that kills its own process group takes the front process with it.
            (None, RunStatus::Exited(code)) if code < KILLED => {
                failure = Some(format!(
                    "the recorder ended with status {code} before it had finished; \
                     `stepdiff record` on the same command may tell why"
                ));
            }
            _ => {}
        }

        self.times.learn(coverage, status, start.elapsed());
        if self.options.verbose {
            let traced = match coverage {
                Coverage::Outside => "context and inputs",
                Coverage::Statements { .. } => "statements",
                Coverage::Steps(_) => "steps",
                Coverage::Forced(_) => "context and inputs, with one step forced",
            };
            let (run, seconds) = (self.runs, start.elapsed().as_secs_f64());
            remark(format_args!(
                "run {run}, tracing {traced}: {status} after {seconds:.2} s"
            ));
        }
        match failure {
            Some(message) => Err(Error::Record(message)),
            None => Ok((status, output)),
        }
    }

    /// It has the same path in each run, so that their traces compare equal.
    fn empty_folder_for_stand_ins(&self) -> Result<PathBuf, Error> {
        let folder = self.keeper.folder().join("stand-ins");
        // There is none before the first such run, and any other failure shows in the next step.
        let _ = std::fs::remove_dir_all(&folder);
        std::fs::create_dir(&folder)
            .and_then(|()| std::fs::set_permissions(&folder, Permissions::from_mode(FOLDER_MODE)))
            .map_err(Error::io("make a folder in the temporary folder"))?;
        Ok(folder)
    }

    fn request(&self, launch: &Launch, coverage: &Coverage, trace: &Path) -> RerunRequest {
        let mut request = RerunRequest {
            command: launch.command.clone(),
            name: launch.name.clone().map(Bytes::from),
            changes: launch.changes.clone(),
            fixed_addresses: launch.fixed_addresses,
            selection: Selection::no_sites(),
            allow_empty: true,
            settings: RecorderSettings::default(),
            is_offline: self.is_offline || *coverage == Coverage::Outside,
            contents: launch
                .keeps_files
                .then(|| self.store.folder().to_owned().into()),
            output: trace.to_owned().into(),
            max_bytes: None,
            max_hits: u64::MAX,
            steps: None,
        };
        if *coverage != Coverage::Outside {
            request.settings = self.options.recorder.clone();
            request.changes.hash_seed = Some(self.hash_seed).filter(|_| !launch.has_own_seed);
        }
        if let Coverage::Steps(window) = coverage {
            request.max_hits = self.options.max_hits.saturating_mul(STEPS_PER_HIT);
            request.steps = Some(StepWork::Record(StepRequest {
                output: self.steps_path().into(),
                window: window.clone(),
                max_steps: request.max_hits,
            }));
        }
        if let Coverage::Forced(step) = coverage {
            request.steps = Some(StepWork::Force(*step));
        }
        if let Coverage::Statements {
            selection,
            allow_empty,
        } = coverage
        {
            request.selection = selection.clone();
            request
                .selection
                .excluded
                .clone_from(&self.options.selection.excluded);
            request.allow_empty = *allow_empty;
            request.max_bytes = Some(MAX_TRACE_BYTES);
            // All that follows a recording takes time in proportion to its hits. The size of a
            // trace says nothing of those: a hot loop packs a billion into a few megabytes.
            request.max_hits = match selection.vars {
                Vars::None => self.options.max_hits.saturating_mul(BARE_HITS_PER_HIT),
                Vars::Flat | Vars::Deep => self.options.max_hits,
            };
        }
        request
    }

    /// How long a run's statements may be traced before it is let go.
    fn tracing_limit(&self, coverage: &Coverage) -> Option<Duration> {
        if *coverage == Coverage::Outside {
            return None;
        }
        let untraced = self.times.longest(&Coverage::Outside).unwrap_or_default();
        Some(untraced + longest_step(self.options.max_time))
    }

    /// Runs the user's check on what a run did, and returns whether it succeeded.
    fn check(
        &mut self,
        check: &OsStr,
        status: RunStatus,
        output: &RunOutput,
    ) -> Result<bool, Error> {
        let stdout = self.temporary_file(&output.stdout)?;
        let stderr = self.temporary_file(&output.stderr)?;
        let status = match status {
            RunStatus::Exited(status) => status,
            RunStatus::TimedOut | RunStatus::LetGo => TIMED_OUT_STATUS,
        };
        let mut job = self
            .streams
            .job(Launch::shell(check).command, stdout.path());
        job.variables = vec![
            ("STEPDIFF_STDOUT".into(), stdout.path().to_owned().into()),
            ("STEPDIFF_STDERR".into(), stderr.path().to_owned().into()),
            ("STEPDIFF_STATUS".into(), status.to_string().into()),
        ];
        let timeout = self.options.timeout.unwrap_or(FIRST_TIMEOUT);
        let (status, _) = self.execute(job, timeout, None)?;
        tracing::debug!(run = self.runs, %status, "the check has ended");
        Ok(status == RunStatus::Exited(0))
    }

    fn temporary_file(&self, contents: &[u8]) -> Result<NamedTempFile, Error> {
        let failed = Error::io("write a temporary file");
        let mut file = NamedTempFile::new_in(self.keeper.folder()).map_err(&failed)?;
        file.write_all(contents).map_err(&failed)?;
        Ok(file)
    }

    /// Starts a job, and collects its output until it has ended or its time is up.
    fn execute(
        &mut self,
        job: Job,
        timeout: Duration,
        watch: Option<RecorderWatch>,
    ) -> Result<(RunStatus, RunOutput), Error> {
        let failed = Error::io("run the command");
        let time_left = self.options.max_time.saturating_sub(self.started.elapsed());
        if attach::stop_requested() {
            return Err(Error::Interrupted);
        }
        if time_left.is_zero() {
            return Err(Error::TooLong(self.options.max_time));
        }
        let mut running = RunningJob {
            collector: self.streams.collect().map_err(&failed)?,
            leader: self.keeper.start_job(job).map_err(&failed)?,
            keeper: &mut self.keeper,
        };
        let untraced_time = self.times.timeout(&Coverage::Outside).min(time_left);
        let ended = running.see_through(timeout.min(time_left), untraced_time, watch);
        if ended.is_err() {
            running.abandon();
        }
        let status = ended.map_err(&failed)?;
        if attach::stop_requested() {
            return Err(Error::Interrupted);
        }
        if status == RunStatus::TimedOut && time_left < timeout {
            return Err(Error::TooLong(self.options.max_time));
        }
        Ok((status, running.collector.output))
    }
}

struct RunningJob<'a> {
    keeper: &'a mut Keeper,
    /// The job's first process, and its process group.
    leader: Pid,
    collector: OutputCollector<'a>,
}

impl RunningJob<'_> {
    /// Waits for the job, and leaves nothing of it that could disturb the next one. A run that is
    /// let go gets `untraced_time` to come to its end.
    fn see_through(
        &mut self,
        timeout: Duration,
        untraced_time: Duration,
        watch: Option<RecorderWatch>,
    ) -> io::Result<RunStatus> {
        let status = self.wait_for_leader(timeout, watch)?;
        match status {
            RunStatus::Exited(_) => {
                if !self.wait_for_end_of_output(GRACE)? {
                    // What is left would write into the next run's output.
                    self.kill_group();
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

    fn wait_for_leader(
        &mut self,
        timeout: Duration,
        mut watch: Option<RecorderWatch>,
    ) -> io::Result<RunStatus> {
        let start = Instant::now();
        let mut stop_reason = None;
        loop {
            self.collector.read_or_pause()?;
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
                && let Some(watch) = &mut watch
                && let Some(reason) = watch.reason_to_stop(self.leader.as_raw())
            {
                tracing::debug!(?reason, "asking the recorder to let the run go");
                // Killing the target too could leave files behind that spoil its next run.
                kill(self.leader, Signal::SIGTERM)?;
                stop_reason = Some(reason);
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
            self.collector.read_or_pause()?;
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
    fn abandon(&mut self) {
        if self.keeper.kill_run().is_err() {
            self.kill_group();
        }
    }
}
