//! The process that starts the runs, and cleans up after `why` however that ends.
//!
//! `why` cannot clean up after SIGKILL, so it owns neither the runs nor the temporary folder. The
//! keeper does. It is stepdiff again, in a process group of its own, so that a signal from the
//! terminal or from `timeout` does not reach it. It serves requests from a pipe. When the pipe
//! closes without a `Finish`, it kills everything that any run started. Either way it then removes
//! the folder.
//!
//! Killing a process group would not be enough, since `timeout`, `setsid` and daemons leave theirs.
//! The keeper is a subreaper instead, so every orphan of a run becomes its child. It kills its
//! children until it has none. It signals nothing else, and the pid of a child that has not been
//! waited for cannot be given to another process, so it cannot hit a bystander.
//!
//! If the keeper is killed too, nothing is cleaned up.

use super::rerun::KILLED;
use crate::attach;
use crate::base::exit::OUR_FAILURE;
use crate::base::{Bytes, log, open_fifo, procfs, read_json_line, write_json_line};
use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid, waitpid};
use nix::unistd::Pid;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::fs::{File, Permissions};
use std::io::{self, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

/// How long the keeper goes on killing. A process of another user, or one that is stuck in the
/// kernel, may never end.
const LONGEST_KILLING: Duration = Duration::from_secs(5);
/// How often it looks whether a process has ended.
const PAUSE: Duration = Duration::from_millis(1);
/// Others may pass through the folder: a target that runs as another user must reach the stand-ins
/// that are handed to it.
pub const FOLDER_MODE: u32 = 0o711;

/// The parts of `why` that run as processes of their own.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum WhyHelper {
    Keeper,
    Recorder,
}

impl WhyHelper {
    /// The command that starts it.
    pub fn command(self) -> io::Result<Vec<Bytes>> {
        let flag = match self {
            WhyHelper::Keeper => "--helper=keeper",
            WhyHelper::Recorder => "--helper=recorder",
        };
        Ok(vec![
            std::env::current_exe()?.into(),
            "why".into(),
            flag.into(),
        ])
    }
}

/// A command for the keeper to start, in a process group of its own.
#[derive(Serialize, Deserialize)]
pub struct Job {
    pub command: Vec<Bytes>,
    /// Added to the environment.
    pub variables: Vec<(String, Bytes)>,
    pub stdin: Bytes,
    /// FIFOs that already have a reader, or `/dev/null`.
    pub stdout: Bytes,
    pub stderr: Bytes,
    /// It may stay for further runs. Any other job is a check.
    pub is_recorder: bool,
}

/// Each is one line of JSON, and is answered by another. Before the first, the keeper sends the
/// path of the folder.
#[derive(Serialize, Deserialize)]
enum KeeperRequest {
    Start(Job),
    ResumeRecorder,
    Poll,
    KillRun,
    /// `why` ends in good order, and a daemon that a command started may stay.
    Finish,
}

/// `why`'s end of the keeper.
pub struct Keeper {
    process: Child,
    /// Closing it ends the keeper.
    requests: Option<ChildStdin>,
    replies: BufReader<ChildStdout>,
    folder: PathBuf,
}

impl Keeper {
    pub fn start() -> io::Result<Keeper> {
        let mut process = command(&WhyHelper::Keeper.command()?)?
            // A recorder's debug log would end up in the output by which its run is judged.
            .env_remove(log::VARIABLE)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()?;
        let replies = process.stdout.take().expect("stdout was made a pipe");
        let mut keeper = Keeper {
            requests: process.stdin.take(),
            replies: BufReader::new(replies),
            process,
            folder: PathBuf::new(),
        };
        keeper.folder = keeper.receive::<Bytes>()?.as_path().to_owned();
        Ok(keeper)
    }

    /// A temporary folder that lasts as long as the keeper.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Returns the pid of the job's first process, which is also the id of its process group.
    pub fn start_job(&mut self, job: Job) -> io::Result<Pid> {
        self.ask(&KeeperRequest::Start(job)).map(Pid::from_raw)
    }

    /// Makes the recorder the latest job again, unless it has ended or another process is left. That
    /// might be in its process group, and be killed with a later run.
    pub fn resume_recorder(&mut self) -> io::Result<bool> {
        self.ask(&KeeperRequest::ResumeRecorder)
    }

    /// The exit status of the latest job's first process, once it has ended. Processes that have
    /// ended stay zombies until this is called.
    pub fn poll(&mut self) -> io::Result<Option<i32>> {
        self.ask(&KeeperRequest::Poll)
    }

    /// Kills all that is left of the latest job, in whatever group or session.
    pub fn kill_run(&mut self) -> io::Result<()> {
        self.ask(&KeeperRequest::KillRun)
    }

    fn ask<T: DeserializeOwned>(&mut self, request: &KeeperRequest) -> io::Result<T> {
        let requests = self.requests.as_mut().ok_or(io::ErrorKind::BrokenPipe)?;
        write_json_line(requests, request)?;
        self.receive()
    }

    fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        match read_json_line::<Result<T, String>>(&mut self.replies)? {
            Some(reply) => reply.map_err(io::Error::other),
            None => Err(io::Error::other(
                "the process that starts the runs has ended",
            )),
        }
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        if !attach::stop_requested() && !std::thread::panicking() {
            // It fails only if the keeper has gone.
            let _ = self.ask::<()>(&KeeperRequest::Finish);
        }
        self.requests = None;
        let has_cleaned_up = self.process.wait().is_ok_and(|status| status.success());
        if !has_cleaned_up && self.folder.is_absolute() {
            // There is nothing more to try if this fails too.
            let _ = std::fs::remove_dir_all(&self.folder);
        }
    }
}

fn reply<T: Serialize>(result: io::Result<T>) -> io::Result<()> {
    write_json_line(
        &mut io::stdout(),
        &result.map_err(|error| error.to_string()),
    )
}

fn command(words: &[Bytes]) -> io::Result<Command> {
    let (program, arguments) = words.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let mut command = Command::new(program.as_os_str());
    command.args(arguments.iter().map(Bytes::as_os_str));
    command.process_group(0);
    Ok(command)
}

/// The keeper's main function, which returns its exit status. Requests come on standard input.
pub fn serve_as_keeper() -> u8 {
    // A `kill` of every stepdiff process ends `why`, and the keeper must still be there to see it.
    attach::catch_interrupts();
    let folder = match prepare() {
        Ok(folder) => folder,
        Err(error) => {
            // If nobody hears this, nobody is waiting for it.
            let _ = reply::<()>(Err(error));
            return OUR_FAILURE;
        }
    };
    if serve_until_finish(folder.path()).is_err() {
        kill_children_except(&[]);
    }
    match folder.close() {
        Ok(()) => 0,
        Err(_) => OUR_FAILURE,
    }
}

fn prepare() -> io::Result<tempfile::TempDir> {
    nix::sys::prctl::set_child_subreaper(true)?;
    tempfile::Builder::new()
        .prefix("stepdiff-why")
        .permissions(Permissions::from_mode(FOLDER_MODE))
        .tempdir()
}

/// Any error means that `why` has died.
fn serve_until_finish(folder: &Path) -> io::Result<()> {
    reply(Ok(Bytes::from(folder.to_owned())))?;
    let mut runs = KeptRuns::default();
    loop {
        match read_json_line(&mut io::stdin().lock())?.ok_or(io::ErrorKind::UnexpectedEof)? {
            KeeperRequest::Start(job) => reply(runs.start(&job))?,
            KeeperRequest::ResumeRecorder => reply(Ok(runs.resume_recorder()))?,
            KeeperRequest::Poll => reply(runs.poll())?,
            KeeperRequest::KillRun => {
                runs.kill_latest();
                reply(Ok(()))?;
            }
            KeeperRequest::Finish => {
                runs.await_recorder();
                return reply(Ok(()));
            }
        }
    }
}

#[derive(Default)]
struct KeptRuns {
    /// The first process of the latest recorder, and that of a check which has come after it.
    recorder: Option<Child>,
    check: Option<Child>,
    /// The children that earlier jobs left running.
    daemons: Vec<Pid>,
}

impl KeptRuns {
    fn start(&mut self, job: &Job) -> io::Result<i32> {
        self.daemons = children();
        let mut command = command(&job.command)?;
        for (name, value) in &job.variables {
            command.env(name, value.as_os_str());
        }
        let child = command
            .stdin(open_fifo(job.stdin.as_path(), File::options().read(true))?)
            .stdout(open_fifo(
                job.stdout.as_path(),
                File::options().write(true),
            )?)
            .stderr(open_fifo(
                job.stderr.as_path(),
                File::options().write(true),
            )?)
            .spawn()?;
        let pid = child.id() as i32;
        self.check = None;
        if job.is_recorder {
            self.recorder = Some(child);
        } else {
            self.check = Some(child);
        }
        Ok(pid)
    }

    fn resume_recorder(&mut self) -> bool {
        let Some(recorder) = &mut self.recorder else {
            return false;
        };
        let pid = Pid::from_raw(recorder.id() as i32);
        if !matches!(recorder.try_wait(), Ok(None)) {
            return false;
        }
        let mut others = children();
        others.retain(|&child| child != pid);
        for &child in &others {
            reap(child);
        }
        others.retain(|&child| peek(Id::Pid(child)) != Err(Errno::ECHILD));
        self.check = None;
        self.daemons = others;
        self.daemons.is_empty()
    }

    fn poll(&mut self) -> io::Result<Option<i32>> {
        let latest = self.check.as_mut().or(self.recorder.as_mut());
        let latest = latest.ok_or(io::ErrorKind::NotFound)?;
        let status = latest.try_wait()?;
        // A command may be waiting for one of its orphans to be gone.
        if !matches!(
            peek(Id::All),
            Ok(WaitStatus::StillAlive) | Err(Errno::ECHILD)
        ) {
            for child in children() {
                if status.is_some() || child.as_raw() != latest.id() as i32 {
                    reap(child);
                }
            }
        }
        Ok(status.map(|it| it.code().unwrap_or(KILLED + it.signal().unwrap_or(0))))
    }

    /// It exits once `why` has closed its requests.
    fn await_recorder(&mut self) {
        let start = Instant::now();
        while let Some(recorder) = &mut self.recorder
            && matches!(recorder.try_wait(), Ok(None))
            && start.elapsed() < LONGEST_KILLING
        {
            std::thread::sleep(PAUSE);
        }
    }

    fn kill_latest(&mut self) {
        if self.check.take().is_none() {
            self.recorder = None;
        }
        kill_children_except(&self.daemons);
    }
}

/// Asks whether a child has ended, and leaves it as it is.
#[expect(
    clippy::disallowed_methods,
    reason = "callers take its error for a real-time signal as an end"
)]
fn peek(child: Id) -> nix::Result<WaitStatus> {
    waitid(
        child,
        WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT,
    )
}

#[expect(clippy::disallowed_methods, reason = "the status is not used")]
fn reap(child: Pid) {
    // How an orphan ended is of no interest.
    let _ = waitpid(child, Some(WaitPidFlag::WNOHANG));
}

/// `/proc` only suggests pids. It is the kernel's `waitid` that says which are our children.
fn children() -> Vec<Pid> {
    if peek(Id::All) == Err(Errno::ECHILD) {
        return Vec::new();
    }
    let pids = procfs::processes().into_iter().map(Pid::from_raw);
    pids.filter(|&pid| peek(Id::Pid(pid)) != Err(Errno::ECHILD))
        .collect()
}

/// The children of each one that dies become ours, and are killed in the next round.
fn kill_children_except(spared: &[Pid]) {
    let start = Instant::now();
    while start.elapsed() < LONGEST_KILLING {
        let mut doomed = children();
        doomed.retain(|child| !spared.contains(child));
        if doomed.is_empty() {
            return;
        }
        for child in doomed {
            // It fails only for a process that is not ours to kill.
            let _ = kill(child, Signal::SIGKILL);
            reap(child);
        }
        std::thread::sleep(PAUSE);
    }
}
