//! Runs a command under a recorder, within the bounds on the number and time of runs.

use super::job::{RecordedJob, RunningJob};
use super::keeper::{FOLDER_MODE, Job, Keeper};
use super::modules::LoadedModules;
use super::progress::RunProgress;
use super::recorder::RecorderProcess;
use super::rerun::{
    Coverage, KILLED, Launch, LeftFile, ObservedRun, Rerun, RunOutput, RunStatus, WrittenFile,
};
use super::store::ContentStore;
use super::streams::Streams;
use super::survey::TraceSurvey;
use super::timing::{FIRST_TIMEOUT, RunTimes};
use super::watch::RecorderWatch;
use crate::attach;
use crate::base::{Bytes, Side, remark};
use crate::record::{
    RerunEngine, RerunReply, RerunRequest, Selection, StepRequest, StepWork, Vars,
};
use crate::trace::Trace;
use crate::trace::steps::StepLog;
use crate::why::error::Error;
use crate::why::options::{WhyOptions, longest_step};
use indexmap::IndexSet;
use nix::unistd::Pid;
use std::ffi::OsStr;
use std::fs::{File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use tempfile::NamedTempFile;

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
    pub modules: LoadedModules,
    pub progress: RunProgress,
    /// What the recorders have warned of, without repeats.
    pub warnings: IndexSet<String>,
    /// There is no debuginfod server, or one has failed and no later run is to wait for it.
    is_offline: bool,
    /// How many runs have been started.
    pub runs: usize,
    /// For all runs whose statements are traced. The others keep their own seeds, so that a proof
    /// holds for any seed.
    hash_seed: [u8; 32],
    started: Instant,
    times: RunTimes,
    /// The one that waits for the next run. It must be dropped before the keeper.
    recorder: Option<RecorderProcess>,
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
            modules: LoadedModules::new(&options.recorder),
            progress: RunProgress::new(!options.verbose),
            warnings: IndexSet::new(),
            is_offline: !options.recorder.loader().has_servers(),
            runs: 0,
            hash_seed,
            started: Instant::now(),
            times: RunTimes::new(options.timeout),
            recorder: None,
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
        self.modules.add(&survey);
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
        let timeout = self.times.timeout(coverage);
        tracing::debug!(run = self.runs, target = ?launch.name, ?timeout, "starting a run");

        let work = Work::Run {
            request: &request,
            exchange: &mut exchange,
            watch: RecorderWatch::new(trace, self.tracing_limit(coverage)),
        };
        let (mut status, output) = self.execute(work, timeout)?;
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
        let [stdout, stderr] = self.streams.outputs();
        let mut request = RerunRequest {
            command: launch.command.clone(),
            stdout,
            stderr,
            name: launch.name.clone().map(Bytes::from),
            changes: launch.changes.clone(),
            fixed_addresses: launch.fixed_addresses,
            selection: Selection::no_sites(),
            allow_empty: true,
            settings: self.options.recorder.clone(),
            is_offline: self.is_offline || *coverage == Coverage::Outside,
            contents: launch
                .keeps_files
                .then(|| self.store.folder().to_owned().into()),
            output: trace.to_owned().into(),
            max_bytes: None,
            max_hits: u64::MAX,
            steps: None,
        };
        if *coverage == Coverage::Outside {
            request.settings.engine = RerunEngine::Auto;
        } else {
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
            request.selection = Selection {
                excluded: self.options.selection.excluded.clone(),
                ..selection.clone()
            };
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
        let variables = vec![
            ("STEPDIFF_STDOUT".into(), stdout.path().to_owned().into()),
            ("STEPDIFF_STDERR".into(), stderr.path().to_owned().into()),
            ("STEPDIFF_STATUS".into(), status.to_string().into()),
        ];
        let stdin = stdout.path().to_owned().into();
        let [own_stdout, own_stderr] = self.streams.outputs();
        let job = Job {
            command: Launch::shell(check).command,
            variables,
            stdin,
            stdout: own_stdout,
            stderr: own_stderr,
            is_recorder: false,
        };
        let timeout = self.options.timeout.unwrap_or(FIRST_TIMEOUT);
        let (status, _) = self.execute(Work::Check(job), timeout)?;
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
    fn execute(&mut self, work: Work, timeout: Duration) -> Result<(RunStatus, RunOutput), Error> {
        let failed = Error::io("run the command");
        let time_left = self.options.max_time.saturating_sub(self.started.elapsed());
        if attach::stop_requested() {
            return Err(Error::Interrupted);
        }
        if time_left.is_zero() {
            return Err(Error::TooLong(self.options.max_time));
        }
        let collector = self.streams.collect().map_err(&failed)?;
        let (leader, run) = work
            .start(&mut self.keeper, &mut self.recorder)
            .map_err(&failed)?;
        let mut running = RunningJob {
            collector,
            leader,
            keeper: &mut self.keeper,
        };
        let untraced_time = self.times.timeout(&Coverage::Outside).min(time_left);
        let ended = running.see_through(timeout.min(time_left), untraced_time, run);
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

enum Work<'a> {
    Run {
        request: &'a RerunRequest,
        /// It holds the request.
        exchange: &'a mut NamedTempFile,
        watch: RecorderWatch<'a>,
    },
    Check(Job),
}

impl<'a> Work<'a> {
    /// Returns the job's process group. `waiting` is used if it can be, and otherwise replaced.
    fn start(
        self,
        keeper: &mut Keeper,
        waiting: &'a mut Option<RecorderProcess>,
    ) -> io::Result<(Pid, Option<RecordedJob<'a>>)> {
        match self {
            Work::Check(job) => Ok((keeper.start_job(job)?, None)),
            Work::Run {
                request,
                exchange,
                watch,
            } => {
                let mut recorder = match waiting.take() {
                    Some(it) if it.has_downloads_for(request) && keeper.resume_recorder()? => it,
                    _ => RecorderProcess::start(keeper, request)?,
                };
                recorder.send(exchange.path())?;
                let leader = recorder.leader;
                *waiting = Some(recorder);
                let run = RecordedJob {
                    recorder: waiting,
                    exchange: exchange.as_file_mut(),
                    watch,
                };
                Ok((leader, Some(run)))
            }
        }
    }
}
