//! Runs a command under `stepdiff record`, within the bounds on the number and time of runs.
//!
//! Each run is a process of its own, in a process group of its own, so that one that hangs can be ended whole.

use super::streams::{Collector, Streams};
use super::survey::Survey;
use super::watch::{self, Reason, Watch};
use crate::attach;
use crate::attach::context::Changes;
use crate::record::Vars;
use crate::trace::Trace;
use crate::why::{Error, Options, Side, longest_step};
use clap::ValueEnum;
use nix::sys::personality::{self, Persona};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use std::ffi::{OsStr, OsString};
use std::fs::{File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use tempfile::{NamedTempFile, TempDir};

/// Until a run has ended and shown how long they take.
const FIRST_TIMEOUT: Duration = Duration::from_secs(60);
const LEAST_TIMEOUT: Duration = Duration::from_secs(5);
/// For what a command leaves running, such as the `cat` of `> >(cat)`.
const GRACE: Duration = Duration::from_secs(2);
const MAX_TRACE: &str = "256M";
/// A hit without values is about this much cheaper to record and to compare.
const BARE_HITS: u64 = 5;
/// `record`'s own failure.
const RECORD_FAILED: i32 = 125;

/// How to start one run.
#[derive(Clone, Debug, Default)]
pub struct Launch {
    pub command: Vec<OsString>,
    /// With none, the target is the command itself.
    pub name: Option<OsString>,
    pub changes: Changes,
    /// Run it without address-space randomisation.
    pub fixed_addresses: bool,
}

impl Launch {
    pub fn shell(line: &OsStr) -> Launch {
        let path = std::env::var_os("PATH").unwrap_or_default();
        let has_bash = std::env::split_paths(&path).any(|folder| folder.join("bash").is_file());
        let shell = if has_bash { "bash" } else { "/bin/sh" };
        Launch {
            command: vec![shell.into(), "-c".into(), line.into()],
            ..Launch::default()
        }
    }
}

/// What is traced in a run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Tracing {
    /// The context and the inputs.
    Outside,
    /// Also the statements that these flags of `record` select, with these values.
    Statements(Vec<String>, Vars),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Status {
    /// As a shell has it: 128 plus the signal, if it was killed.
    Exited(i32),
    TimedOut,
    /// Enough was recorded, and it went on untraced to an end that we did not see.
    LetGo,
}

impl std::fmt::Display for Status {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {
            Status::Exited(status @ 129..=159) => {
                write!(
                    f,
                    "exit status {status} ({})",
                    crate::trace::context::signal_name(status - 128)
                )
            }
            Status::Exited(status) => write!(f, "exit status {status}"),
            Status::TimedOut => f.write_str("no end in time"),
            Status::LetGo => f.write_str("let go"),
        }
    }
}

pub struct Run {
    pub trace: Trace,
    pub survey: Survey,
    pub status: Status,
    /// stdout and stderr.
    pub output: [Vec<u8>; 2],
    /// The status of the user's check.
    pub check: Option<Status>,
    /// The mode and a hash of each file that it wrote, in order; `None` for one that was gone by the end.
    pub written: Vec<Option<(u32, u64)>>,
}

pub struct Runner<'o> {
    pub options: &'o Options,
    pub streams: Streams,
    pub runs: usize,
    /// For all runs whose statements are traced. The others keep their own seeds, so that a proof holds for any.
    hash_seed: [u8; 32],
    folder: TempDir,
    started: Instant,
    /// How long each run took that came to an end.
    times: Vec<(Tracing, Duration)>,
    /// Once one run has hung, more will, and each is given less time.
    has_hung: bool,
}

impl<'o> Runner<'o> {
    pub fn new(options: &'o Options) -> Result<Runner<'o>, Error> {
        // A target that runs as another user must reach the stand-ins that are handed to it.
        let folder = tempfile::Builder::new()
            .prefix("stepdiff-why")
            .permissions(Permissions::from_mode(0o711))
            .tempdir();
        let folder = folder.map_err(Error::io("make a temporary folder"))?;
        let streams =
            Streams::new(folder.path()).map_err(Error::io("make pipes in the temporary folder"))?;
        let mut hash_seed = [0; 32];
        let drawn =
            File::open("/dev/urandom").and_then(|mut random| random.read_exact(&mut hash_seed));
        drawn.map_err(Error::io("read /dev/urandom"))?;
        Ok(Runner {
            options,
            streams,
            hash_seed,
            runs: 0,
            folder,
            started: Instant::now(),
            times: Vec::new(),
            has_hung: false,
        })
    }

    pub fn run(&mut self, launch: &Launch, tracing: &Tracing) -> Result<Run, Error> {
        if self.runs >= self.options.max_runs {
            return Err(Error::TooManyRuns(self.options.max_runs));
        }
        self.runs += 1;
        let path = self.folder.path().join("trace");
        let changes = Changes {
            hash_seed: (*tracing != Tracing::Outside).then_some(self.hash_seed),
            ..launch.changes.clone()
        };
        let changes = self.file(&serde_json::to_vec(&changes).expect("changes are plain data"))?;
        let (start, persona) = (
            Instant::now(),
            launch.fixed_addresses.then(FixedAddresses::begin),
        );
        let command = self.record(launch, tracing, &path, changes.path())?;
        let watch = Watch::new(&path, self.patience(tracing));
        let (status, output) = self.execute(command, self.timeout(tracing), Some(watch))?;
        drop(persona);
        let trace = Trace::open(&path);
        let is_cut = trace
            .as_ref()
            .is_ok_and(|trace| watch::hits(trace) > self.max_hits(tracing));
        let status = if is_cut && record_failure(status, &output[1]).is_none() {
            Status::LetGo
        } else {
            status
        };
        if self.options.verbose {
            let traced = if *tracing == Tracing::Outside {
                "context and inputs"
            } else {
                "statements"
            };
            let seconds = start.elapsed().as_secs_f64();
            crate::base::remark(format_args!(
                "run {}, tracing {traced}: {status} after {seconds:.2} s",
                self.runs
            ));
        }
        self.has_hung |= status == Status::TimedOut;
        if let Status::Exited(_) = status {
            self.times.push((tracing.clone(), start.elapsed()));
        }
        // An open trace needs no name, and the next run must not write into it.
        let _ = std::fs::remove_file(&path);
        if let Some(message) = record_failure(status, &output[1]) {
            return Err(Error::Record(message));
        }
        if status == Status::TimedOut && trace.is_err() {
            return Err(Error::SlowStart);
        }
        let trace = trace?;
        let survey = Survey::of(&trace);
        let written = survey
            .written_files()
            .iter()
            .map(|path| fingerprint(path))
            .collect();
        let check = self
            .options
            .check
            .as_ref()
            .filter(|_| status != Status::LetGo);
        let check = check
            .map(|line| self.check(line, status, &output))
            .transpose()?;
        Ok(Run {
            trace,
            survey,
            status,
            output,
            check,
            written,
        })
    }

    /// A side as it stands, with no statement traced.
    pub fn run_plain(&mut self, launch: &Launch, side: Side) -> Result<Run, Error> {
        let timeout = self.timeout(&Tracing::Outside);
        let run = self.run(launch, &Tracing::Outside)?;
        let hangs = side == Side::Good && run.status == Status::TimedOut && run.check.is_none();
        if hangs {
            Err(Error::GoodHangs(timeout))
        } else {
            Ok(run)
        }
    }

    /// All that follows a recording takes time in proportion to its hits, and the size of a trace says nothing of
    /// those: a hot loop packs a billion into a few megabytes.
    fn max_hits(&self, tracing: &Tracing) -> u64 {
        match tracing {
            Tracing::Outside => u64::MAX,
            Tracing::Statements(_, Vars::None) => self.options.max_hits.saturating_mul(BARE_HITS),
            Tracing::Statements(..) => self.options.max_hits,
        }
    }

    fn patience(&self, tracing: &Tracing) -> Option<Duration> {
        let untraced = self.longest(&Tracing::Outside).unwrap_or_default();
        (*tracing != Tracing::Outside).then(|| untraced + longest_step(self.options.max_time))
    }

    fn timeout(&self, tracing: &Tracing) -> Duration {
        let least = if self.has_hung {
            LEAST_TIMEOUT / 5
        } else {
            LEAST_TIMEOUT
        };
        let learnt = |tracing| self.longest(tracing).map(|longest| least.max(10 * longest));
        let outside = self
            .options
            .timeout
            .or(learnt(&Tracing::Outside))
            .unwrap_or(FIRST_TIMEOUT);
        // Most of a traced run's time goes on arming its sites, which is the same on both sides.
        match (tracing, self.longest(tracing)) {
            (Tracing::Outside, _) => outside,
            (_, Some(longest)) if self.has_hung => outside + 2 * longest,
            _ => outside
                .max(FIRST_TIMEOUT)
                .max(learnt(tracing).unwrap_or_default()),
        }
    }

    fn longest(&self, tracing: &Tracing) -> Option<Duration> {
        self.times
            .iter()
            .filter(|(of, _)| of == tracing)
            .map(|&(_, time)| time)
            .max()
    }

    fn record(
        &self,
        launch: &Launch,
        tracing: &Tracing,
        trace: &Path,
        changes: &Path,
    ) -> Result<Command, Error> {
        let mut command =
            Command::new(std::env::current_exe().map_err(Error::io("find stepdiff's own file"))?);
        command.args(["record", "--quiet", "-o"]).arg(trace);
        match tracing {
            Tracing::Outside => command.arg("--no-sites"),
            Tracing::Statements(flags, vars) => {
                let vars = vars.to_possible_value().expect("no depth is hidden");
                command
                    .args(flags)
                    .args(["--vars", vars.get_name()])
                    .args(&self.options.record_flags)
                    .args([
                        "--max-size",
                        MAX_TRACE,
                        "--max-hits",
                        &self.max_hits(tracing).to_string(),
                    ])
            }
        };
        command.arg("--change-context").arg(changes);
        if let Some(name) = &launch.name {
            command.arg("--name").arg(name);
        }
        command.arg("--").args(&launch.command).stdin(Stdio::null());
        Ok(command)
    }

    fn check(&self, line: &OsStr, status: Status, output: &[Vec<u8>; 2]) -> Result<Status, Error> {
        let (stdout, stderr) = (self.file(&output[0])?, self.file(&output[1])?);
        let words = Launch::shell(line).command;
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).stdin(
            stdout
                .reopen()
                .map_err(Error::io("read a temporary file"))?,
        );
        command
            .env("STEPDIFF_STDOUT", stdout.path())
            .env("STEPDIFF_STDERR", stderr.path());
        command.env(
            "STEPDIFF_STATUS",
            if let Status::Exited(status) = status {
                status
            } else {
                124
            }
            .to_string(),
        );
        Ok(self
            .execute(command, self.options.timeout.unwrap_or(FIRST_TIMEOUT), None)?
            .0)
    }

    fn file(&self, contents: &[u8]) -> Result<NamedTempFile, Error> {
        let file = NamedTempFile::new_in(self.folder.path());
        file.and_then(|mut file| file.write_all(contents).map(|()| file))
            .map_err(Error::io("write a temporary file"))
    }

    fn execute(
        &self,
        mut command: Command,
        timeout: Duration,
        watch: Option<Watch>,
    ) -> Result<(Status, [Vec<u8>; 2]), Error> {
        let failed = Error::io("run the command");
        let left = self.options.max_time.saturating_sub(self.started.elapsed());
        if left.is_zero() {
            return Err(Error::TooLong(self.options.max_time));
        }
        let (mut collector, [stdout, stderr]) = self.streams.collect().map_err(&failed)?;
        let mut child = command
            .stdout(stdout)
            .stderr(stderr)
            .process_group(0)
            .spawn()
            .map_err(&failed)?;
        // It holds the writing ends, and would keep us from seeing the end of the output.
        drop(command);
        let status = wait(&mut child, &mut collector, timeout.min(left), watch);
        let rest = if let Ok(Status::LetGo) = status {
            self.timeout(&Tracing::Outside)
        } else {
            Duration::ZERO
        };
        let ended = end_group(&child, &mut collector, rest.min(left));
        let status = ended.and(status).map_err(&failed)?;
        match status {
            _ if attach::stop_requested() => Err(Error::Interrupted),
            Status::TimedOut if left < timeout => Err(Error::TooLong(self.options.max_time)),
            _ => Ok((status, collector.output)),
        }
    }
}

/// While this lasts, what this thread starts has the same addresses in each run. A sandbox may forbid that, which
/// only leaves more noise.
struct FixedAddresses(nix::Result<Persona>);

impl FixedAddresses {
    fn begin() -> FixedAddresses {
        FixedAddresses(
            personality::get().and_then(|old| personality::set(old | Persona::ADDR_NO_RANDOMIZE)),
        )
    }
}

impl Drop for FixedAddresses {
    fn drop(&mut self) {
        let _ = self.0.and_then(personality::set);
    }
}

fn wait(
    child: &mut Child,
    collector: &mut Collector,
    timeout: Duration,
    mut watch: Option<Watch>,
) -> io::Result<Status> {
    let (start, pid, mut reason) = (Instant::now(), Pid::from_raw(child.id() as i32), None);
    loop {
        collector.read_or_pause()?;
        match child.try_wait()? {
            Some(_) if reason == Some(Reason::Slow) => return Ok(Status::LetGo),
            Some(status) => {
                return Ok(Status::Exited(
                    status
                        .code()
                        .unwrap_or_else(|| 128 + status.signal().unwrap_or(0)),
                ));
            }
            None => {}
        }
        if start.elapsed() >= timeout || attach::stop_requested() {
            // The tracing process is in a group of its own: it outlives this, and finishes the trace.
            killpg(pid, Signal::SIGKILL)?;
            child.wait()?;
            return Ok(Status::TimedOut);
        }
        if let Some(found) = watch
            .as_mut()
            .and_then(|watch| watch.reason_to_stop(child.id()))
        {
            // `record` alone: killing the target could leave files behind that spoil its next run.
            kill(pid, Signal::SIGTERM)?;
            (reason, watch) = (Some(found), None);
        }
    }
}

/// Gives the processes that outlive `child` so much time, and then reads the last of their output.
fn end_group(child: &Child, collector: &mut Collector, time: Duration) -> io::Result<()> {
    let (start, group) = (Instant::now(), Pid::from_raw(child.id() as i32));
    while start.elapsed() < time && killpg(group, None).is_ok() && !attach::stop_requested() {
        collector.read_or_pause()?;
    }
    // The group may be gone by now.
    let end = || killpg(group, Signal::SIGKILL).unwrap_or(());
    if !time.is_zero() {
        end();
    }
    let ended = Instant::now();
    while collector.drain()? {
        if ended.elapsed() >= GRACE {
            // What is left would write into the next run's output.
            end();
            break;
        }
    }
    Ok(())
}

/// The command may exit with the same status, but does not sign its messages with our name.
fn record_failure(status: Status, stderr: &[u8]) -> Option<String> {
    let stderr = String::from_utf8_lossy(stderr);
    let (_, message) = stderr
        .rsplit_once("stepdiff: ")
        .filter(|_| status == Status::Exited(RECORD_FAILED))?;
    Some(message.trim_end().to_owned())
}

fn fingerprint(path: &Path) -> Option<(u32, u64)> {
    const MAX_HASHED: u64 = 16 << 20;
    let file = std::fs::metadata(path).ok()?;
    let mut contents = Vec::new();
    if file.is_file() {
        // A file that we may not read still has its mode.
        let _ = File::open(path).and_then(|file| file.take(MAX_HASHED).read_to_end(&mut contents));
    }
    Some((
        file.permissions().mode(),
        xxhash_rust::xxh3::xxh3_64(&contents),
    ))
}
