//! The files to which a re-run's descriptors refer: where its output is collected, and stand-ins for the pipes,
//! terminals and output files of another run.
//!
//! A change of descriptor is an `open` in the target, so everything here has a path. That is why output is collected
//! through FIFOs: the target can be pointed back at them after its command line has redirected it elsewhere.

use crate::attach::context::Reopen;
use crate::trace::context::{Descriptor, FileKind, Ids};
use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::{stat::Mode, termios};
use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

/// Of each stream. The rest is read and dropped.
const MAX_OUTPUT: usize = 4 << 20;
const FIFOS: [&str; 3] = ["stdin", "stdout", "stderr"];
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
    terminal: Option<Terminal>,
}

struct Terminal {
    master: File,
    path: PathBuf,
    /// With no one on this end, the master would signal a hang-up at every poll.
    slave: File,
}

/// The output of one run.
pub struct Collector<'s> {
    pipes: [File; 2],
    terminal: Option<&'s File>,
    pub output: [Vec<u8>; 2],
}

impl Streams {
    pub fn new(folder: &Path) -> io::Result<Streams> {
        for name in FIFOS {
            nix::unistd::mkfifo(&folder.join(name), Mode::S_IRUSR | Mode::S_IWUSR)?;
        }
        Ok(Streams {
            folder: folder.to_owned(),
            terminal: None,
        })
    }

    /// Also returns the ends that become the run's stdout and stderr.
    pub fn collect(&self) -> io::Result<(Collector<'_>, [File; 2])> {
        let [stdout, stderr] = [FIFOS[1], FIFOS[2]].map(|name| self.folder.join(name));
        let reader = |path| {
            OpenOptions::new()
                .read(true)
                .custom_flags(libc::O_NONBLOCK)
                .open(path)
        };
        let writer = |path| OpenOptions::new().write(true).open(path);
        if let Some(terminal) = &self.terminal {
            terminal.type_end_of_file()?;
        }
        let terminal = self.terminal.as_ref().map(|terminal| &terminal.master);
        let collector = Collector {
            pipes: [reader(&stdout)?, reader(&stderr)?],
            terminal,
            output: Default::default(),
        };
        Ok((collector, [writer(&stdout)?, writer(&stderr)?]))
    }

    /// A file of the same kind for a process with these ids. A file that another run wrote is never written again.
    pub fn stand_in(&mut self, descriptor: &Descriptor, ids: Option<&Ids>) -> io::Result<Reopen> {
        let flags =
            descriptor.flags & (libc::O_ACCMODE | libc::O_APPEND | libc::O_NONBLOCK | libc::O_PATH);
        let only_reads = flags & libc::O_ACCMODE == libc::O_RDONLY;
        let path = descriptor.path.as_path();
        let is_readable_file =
            only_reads && fs::metadata(path).is_ok_and(|file| file.is_file() || file.is_dir());
        let (ours, flags) = match descriptor.kind {
            _ if is_readable_file
                || HARMLESS_DEVICES
                    .iter()
                    .any(|device| path == Path::new(device)) =>
            {
                return Ok(Reopen {
                    path: descriptor.path.clone(),
                    flags,
                });
            }
            FileKind::Terminal => (self.terminal()?.path.clone(), flags),
            FileKind::Pipe | FileKind::Socket if only_reads || descriptor.number == 0 => {
                (self.folder.join(FIFOS[0]), flags & !libc::O_ACCMODE)
            }
            FileKind::Pipe | FileKind::Socket => (
                self.folder
                    .join(FIFOS[if descriptor.number == 2 { 2 } else { 1 }]),
                flags & !libc::O_ACCMODE | libc::O_WRONLY,
            ),
            FileKind::File if !only_reads => {
                let path = self.folder.join(format!("fd-{}", descriptor.number));
                OpenOptions::new()
                    .write(true)
                    .create(true)
                    .truncate(true)
                    .mode(0o600)
                    .open(&path)?;
                (path, flags | libc::O_TRUNC)
            }
            _ => {
                return Ok(Reopen {
                    path: "/dev/null".into(),
                    flags,
                });
            }
        };
        if let Some(ids) = ids.filter(|_| nix::unistd::geteuid().is_root()) {
            std::os::unix::fs::chown(&ours, Some(ids.euid), None)?;
        }
        Ok(Reopen {
            path: ours.into(),
            flags,
        })
    }

    fn terminal(&mut self) -> io::Result<&Terminal> {
        let terminal = self.terminal.take().map_or_else(Terminal::open, Ok)?;
        Ok(self.terminal.insert(terminal))
    }
}

impl Terminal {
    fn open() -> io::Result<Terminal> {
        let master = nix::pty::posix_openpt(
            OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK,
        )?;
        nix::pty::unlockpt(&master)?;
        let path = PathBuf::from(nix::pty::ptsname_r(&master)?);
        let slave = OpenOptions::new()
            .read(true)
            .write(true)
            .custom_flags(libc::O_NOCTTY)
            .open(&path)?;
        // Output must compare equal to the same output through a pipe.
        let mut settings = termios::tcgetattr(&slave)?;
        settings.output_flags.remove(termios::OutputFlags::OPOST);
        termios::tcsetattr(&slave, termios::SetArg::TCSANOW, &settings)?;
        Ok(Terminal {
            master: OwnedFd::from(master).into(),
            path,
            slave,
        })
    }

    /// A program that reads its terminal must not wait for a user.
    fn type_end_of_file(&self) -> io::Result<()> {
        termios::tcflush(&self.slave, termios::FlushArg::TCIFLUSH)?;
        (&self.master).write_all(&[4; 8])
    }
}

impl Collector<'_> {
    /// For a loop that waits for something else: closed pipes would let it spin.
    pub fn read_or_pause(&mut self) -> io::Result<()> {
        if !self.drain()? {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        Ok(())
    }

    /// Reads what arrives within a moment, and returns whether anyone still has the pipes open.
    pub fn drain(&mut self) -> io::Result<bool> {
        let sources: Vec<&File> = self.pipes.iter().chain(self.terminal).collect();
        let mut polled: Vec<_> = sources
            .iter()
            .map(|file| PollFd::new(file.as_fd(), PollFlags::POLLIN))
            .collect();
        // Whatever made it fail, the reads below do not wait.
        let _ = poll(&mut polled, PollTimeout::from(20u8));
        let (mut is_open, mut buffer) = (false, [0; 1 << 16]);
        for (index, mut source) in sources.into_iter().enumerate() {
            match source.read(&mut buffer) {
                Ok(len) => {
                    let output = &mut self.output[index % 2];
                    output.extend(&buffer[..len.min(MAX_OUTPUT - output.len())]);
                    is_open |= len > 0;
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    is_open |= index < self.pipes.len()
                }
                Err(error) => return Err(error),
            }
        }
        Ok(is_open)
    }
}
