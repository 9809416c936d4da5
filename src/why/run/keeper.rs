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
use crate::base::{Bytes, log, procfs};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid, waitpid};
use nix::unistd::Pid;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::fs::{File, Permissions};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

/// How long the keeper goes on killing. A process of another user, or one that is stuck in the
/// kernel, may never end.
const LONGEST_KILLING: Duration = Duration::from_secs(5);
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
    /// A file, which is opened for reading and appending.
    pub stdin: Bytes,
    /// FIFOs that already have a reader.
    pub stdout: Bytes,
    pub stderr: Bytes,
}

/// Each is one line of JSON, and is answered by another. Before the first, the keeper sends the
/// path of the folder.
#[derive(Serialize, Deserialize)]
enum KeeperRequest {
    Start(Job),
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
        send(requests, request)?;
        self.receive()
    }

    fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        match receive::<Result<T, String>>(&mut self.replies)? {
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

fn send(pipe: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    pipe.write_all(&line)?;
    pipe.flush()
}

/// `None` if the other end has closed the pipe.
fn receive<T: DeserializeOwned>(pipe: &mut impl BufRead) -> io::Result<Option<T>> {
    let mut line = String::new();
    if pipe.read_line(&mut line)? == 0 {
        return Ok(None);
    }
    Ok(Some(serde_json::from_str(&line)?))
}

fn reply<T: Serialize>(result: io::Result<T>) -> io::Result<()> {
    send(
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
        match receive(&mut io::stdin().lock())?.ok_or(io::ErrorKind::UnexpectedEof)? {
            KeeperRequest::Start(job) => reply(runs.start(&job))?,
            KeeperRequest::Poll => reply(runs.poll())?,
            KeeperRequest::KillRun => {
                runs.kill_latest();
                reply(Ok(()))?;
            }
            KeeperRequest::Finish => return reply(Ok(())),
        }
    }
}

#[derive(Default)]
struct KeptRuns {
    /// The first process of the latest job.
    latest: Option<Child>,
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
            .stdin(
                File::options()
                    .read(true)
                    .append(true)
                    .open(job.stdin.as_path())?,
            )
            .stdout(open_fifo(&job.stdout)?)
            .stderr(open_fifo(&job.stderr)?)
            .spawn()?;
        Ok(self.latest.insert(child).id() as i32)
    }

    fn poll(&mut self) -> io::Result<Option<i32>> {
        let latest = self.latest.as_mut().ok_or(io::ErrorKind::NotFound)?;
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

    fn kill_latest(&mut self) {
        self.latest = None;
        kill_children_except(&self.daemons);
    }
}

/// Opens a FIFO for writing. If `why` has just died there is no reader, and this must not wait for
/// one.
fn open_fifo(path: &Bytes) -> io::Result<File> {
    let fifo = File::options()
        .write(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path.as_path())?;
    fcntl(&fifo, FcntlArg::F_SETFL(OFlag::empty()))?;
    Ok(fifo)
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
        std::thread::sleep(Duration::from_millis(1));
    }
}
