//! The files to which a re-run's descriptors refer: where its output is collected, and stand-ins
//! for the pipes, terminals and output files of another run.
//!
//! A change of descriptor is an `open` in the target, so everything here has a path. That is why
//! output is collected through FIFOs: the target can be pointed back at them after its command has
//! redirected it elsewhere.

use super::rerun::RunOutput;
use crate::attach::context::Reopen;
use crate::base::Bytes;
use crate::trace::context::{ContentId, Descriptor, FileKind, Ids, TerminalSize};
use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::stat::Mode;
use nix::sys::termios;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

/// How much of each stream is kept in memory, for each run. The rest is read and dropped.
const MAX_OUTPUT: usize = 4 << 20;
/// How long one read waits for output. It bounds how late a time-out or a Ctrl-C is noticed.
const POLL_MILLIS: u8 = 20;
/// What a pipe holds by default.
const PIPE_BYTES: usize = 64 << 10;
/// The names of the FIFOs. Nobody writes to the first, so it reads as empty.
const STDIN: &str = "stdin";
const STDOUT: &str = "stdout";
const STDERR: &str = "stderr";
/// Opening one of these changes nothing.
const HARMLESS_DEVICES: [&str; 6] = [
    "/dev/null",
    "/dev/zero",
    "/dev/full",
    "/dev/random",
    "/dev/urandom",
    "/dev/ptmx",
];

pub struct Streams {
    folder: PathBuf,
    /// One of each size, made when a run first needs it.
    terminals: Vec<PseudoTerminal>,
}

impl Streams {
    pub fn new(folder: &Path) -> io::Result<Streams> {
        for name in [STDIN, STDOUT, STDERR] {
            nix::unistd::mkfifo(&folder.join(name), Mode::S_IRUSR | Mode::S_IWUSR)?;
        }
        Ok(Streams {
            folder: folder.to_owned(),
            terminals: Vec::new(),
        })
    }

    /// The FIFOs that `collect` reads, for stdout and for stderr.
    pub fn outputs(&self) -> [Bytes; 2] {
        [STDOUT, STDERR].map(|name| self.folder.join(name).into())
    }

    /// Opens the reading ends for one run. It must be called before the run's job is started.
    pub fn collect(&self) -> io::Result<OutputCollector<'_>> {
        let open = |name| {
            let path = self.folder.join(name);
            File::options()
                .read(true)
                .custom_flags(libc::O_NONBLOCK)
                .open(path)
        };
        for terminal in &self.terminals {
            terminal.type_end_of_file()?;
        }
        Ok(OutputCollector {
            stdout: open(STDOUT)?,
            stderr: open(STDERR)?,
            terminals: self.terminals.iter().map(|it| &it.master).collect(),
            buffer: vec![0; PIPE_BYTES],
            output: RunOutput::default(),
        })
    }

    /// A file of the same kind as `descriptor`'s, for a process with these ids. A file that another
    /// run wrote is never written again.
    pub fn stand_in(&mut self, descriptor: &Descriptor, ids: Option<&Ids>) -> io::Result<Reopen> {
        let kept_flags = libc::O_ACCMODE | libc::O_APPEND | libc::O_NONBLOCK | libc::O_PATH;
        let mut flags = descriptor.flags & kept_flags;
        if can_be_opened_again(descriptor) {
            let path = descriptor.path.clone();
            return Ok(Reopen { path, flags });
        }
        let path = match descriptor.kind {
            FileKind::Terminal => self
                .terminal(descriptor.size.unwrap_or_default())?
                .path
                .clone(),
            FileKind::Pipe | FileKind::Socket => {
                let (fifo, access) = match descriptor.number {
                    number if number == 0 || descriptor.is_read_only() => (STDIN, libc::O_RDONLY),
                    2 => (STDERR, libc::O_WRONLY),
                    _ => (STDOUT, libc::O_WRONLY),
                };
                flags = (flags & !libc::O_ACCMODE) | access;
                self.folder.join(fifo)
            }
            FileKind::File if !descriptor.is_read_only() => {
                let path = self.folder.join(format!("fd-{}", descriptor.number));
                File::options()
                    .write(true)
                    .create(true)
                    .truncate(true)
                    .mode(0o600)
                    .open(&path)?;
                flags |= libc::O_TRUNC;
                path
            }
            _ => {
                let path = "/dev/null".into();
                return Ok(Reopen { path, flags });
            }
        };
        hand_over(path, flags, ids)
    }

    /// A file that has these bytes, to stand in for a pipe from which another run read them.
    pub fn input(&self, bytes: &[u8], ids: Option<&Ids>) -> io::Result<Reopen> {
        let name = ContentId::of(bytes).file_name();
        let path = self.folder.join(format!("input-{name}"));
        if !path.exists() {
            let mut options = File::options();
            let mut file = options
                .write(true)
                .create_new(true)
                .mode(0o600)
                .open(&path)?;
            file.write_all(bytes)?;
        }
        hand_over(path, libc::O_RDONLY, ids)
    }

    fn terminal(&mut self, size: TerminalSize) -> io::Result<&PseudoTerminal> {
        let known = self.terminals.iter().position(|it| it.size == size);
        if known.is_none() {
            self.terminals.push(PseudoTerminal::open(size)?);
        }
        Ok(&self.terminals[known.unwrap_or(self.terminals.len() - 1)])
    }
}

/// Lets a process with these ids open one of our files.
fn hand_over(path: PathBuf, flags: i32, ids: Option<&Ids>) -> io::Result<Reopen> {
    // At most one side is not root, and root can open that side's files.
    if let Some(ids) = ids
        && ids.euid != 0
        && nix::unistd::geteuid().is_root()
    {
        std::os::unix::fs::chown(&path, Some(ids.euid), None)?;
    }
    let path = path.into();
    Ok(Reopen { path, flags })
}

/// Whether a re-run can be given the very file, since opening it changes nothing.
pub fn can_be_opened_again(descriptor: &Descriptor) -> bool {
    let path = descriptor.path.as_path();
    if HARMLESS_DEVICES
        .iter()
        .any(|device| path == Path::new(device))
    {
        return true;
    }
    descriptor.is_read_only() && fs::metadata(path).is_ok_and(|it| it.is_file() || it.is_dir())
}

struct PseudoTerminal {
    size: TerminalSize,
    master: File,
    path: PathBuf,
    /// With no one on this end, the master would signal a hang-up at every poll.
    slave: File,
}

impl PseudoTerminal {
    fn open(size: TerminalSize) -> io::Result<PseudoTerminal> {
        let flags = OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK;
        let master = nix::pty::posix_openpt(flags)?;
        nix::pty::unlockpt(&master)?;
        let path = PathBuf::from(nix::pty::ptsname_r(&master)?);
        let slave = File::options()
            .read(true)
            .write(true)
            .custom_flags(libc::O_NOCTTY)
            .open(&path)?;
        // Output must compare equal to the same output through a pipe.
        let mut settings = termios::tcgetattr(&slave)?;
        settings.output_flags.remove(termios::OutputFlags::OPOST);
        termios::tcsetattr(&slave, termios::SetArg::TCSANOW, &settings)?;
        let window = rustix::termios::Winsize {
            ws_row: size.rows,
            ws_col: size.columns,
            ws_xpixel: 0,
            ws_ypixel: 0,
        };
        rustix::termios::tcsetwinsize(&slave, window)?;
        Ok(PseudoTerminal {
            size,
            master: OwnedFd::from(master).into(),
            path,
            slave,
        })
    }

    /// A program that reads its terminal must not wait for a user. Each Ctrl-D ends one read, and
    /// a program may try a few times.
    fn type_end_of_file(&self) -> io::Result<()> {
        const CTRL_D: u8 = 4;
        termios::tcflush(&self.slave, termios::FlushArg::TCIFLUSH)?;
        (&self.master).write_all(&[CTRL_D; 8])
    }
}

/// Gathers the output of one run. What it writes to the terminal counts as stdout.
pub struct OutputCollector<'s> {
    stdout: File,
    stderr: File,
    terminals: Vec<&'s File>,
    buffer: Vec<u8>,
    pub output: RunOutput,
}

impl OutputCollector<'_> {
    /// Reads what has arrived, or else waits a moment for more. Returns whether more may come.
    pub fn read_some(&mut self) -> io::Result<bool> {
        let buffer = &mut self.buffer;
        let stdout = read_into(&self.stdout, buffer, &mut self.output.stdout)?;
        let stderr = read_into(&self.stderr, buffer, &mut self.output.stderr)?;
        let is_open = stdout != ReadResult::Closed || stderr != ReadResult::Closed;
        let mut results = vec![(&self.stdout, stdout), (&self.stderr, stderr)];
        for &terminal in &self.terminals {
            // We hold the terminal open ourselves, so it is never closed.
            let result = read_into(terminal, buffer, &mut self.output.stdout)?;
            results.push((terminal, result));
        }

        let mut polled = Vec::new();
        for (source, result) in results {
            match result {
                ReadResult::Data => return Ok(true),
                ReadResult::NothingYet => {
                    polled.push(PollFd::new(source.as_fd(), PollFlags::POLLIN))
                }
                // It would end every wait at once.
                ReadResult::Closed => {}
            }
        }
        if is_open {
            // Whatever made it fail, the next reads do not wait.
            let _ = poll(&mut polled, PollTimeout::from(POLL_MILLIS));
        }
        Ok(is_open)
    }
}

#[derive(PartialEq)]
enum ReadResult {
    Data,
    NothingYet,
    Closed,
}

fn read_into(mut source: &File, buffer: &mut [u8], output: &mut Vec<u8>) -> io::Result<ReadResult> {
    match source.read(buffer) {
        Ok(0) => Ok(ReadResult::Closed),
        Ok(len) => {
            output.extend(&buffer[..len.min(MAX_OUTPUT - output.len())]);
            Ok(ReadResult::Data)
        }
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(ReadResult::NothingYet),
        Err(error) => Err(error),
    }
}
