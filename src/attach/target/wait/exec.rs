//! What a process runs, or is about to run, and by which path it asked for it.

use crate::base::{procfs, shebang};
use ::procfs::process::Syscall;
use nix::fcntl::{OFlag, open, openat, readlinkat};
use nix::sys::stat::Mode;
use nix::sys::statfs::{PROC_SUPER_MAGIC, fstatfs};
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// The kernel's own limit on the symlinks in one path.
pub const MAX_LINKS: usize = 40;
/// `#!/usr/bin/env -S python3 -u` puts options before the script, but not many.
const MAX_SCRIPT_POSITION: usize = 4;
/// How long a thread may take to go to sleep after it has queued its fanotify event. That takes it
/// microseconds, unless it loses its processor on the way.
const SLEEP_LIMIT: Duration = Duration::from_millis(500);

/// A file, whatever its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Inode {
    device: u64,
    number: u64,
}

impl Inode {
    /// The file to which a path leads.
    pub fn at(path: &Path) -> Option<Inode> {
        let metadata = fs::metadata(path).ok()?;
        Some(Inode {
            device: metadata.dev(),
            number: metadata.ino(),
        })
    }
}

/// A file that is run.
#[derive(Clone, Debug)]
pub struct Runnable {
    /// With symlinks resolved, as the process sees it.
    pub path: PathBuf,
    pub inode: Inode,
    /// The absolute path by which it was asked for.
    pub invoked_as: Option<PathBuf>,
}

impl Runnable {
    pub fn of(file: &File, invoked_as: Option<PathBuf>) -> Option<Runnable> {
        Runnable::behind(&link_to(file), invoked_as)
    }

    /// The file behind one of `/proc`'s links.
    fn behind(link: &Path, invoked_as: Option<PathBuf>) -> Option<Runnable> {
        let path = procfs::without_deleted(fs::read_link(link).ok()?.as_os_str()).into();
        Some(Runnable {
            path,
            inode: Inode::at(link)?,
            invoked_as,
        })
    }
}

fn link_to(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// What a process runs.
#[derive(Clone, Debug)]
pub struct Exec {
    pub program: Runnable,
    /// The `#!` script that `program` interprets.
    pub script: Option<Runnable>,
}

impl Exec {
    /// `invoked_as` is the path that the process passed to exec, if the caller has read it already.
    pub fn of_process(pid: i32, invoked_as: Option<&Path>) -> Option<Exec> {
        let mut program = Runnable::behind(&procfs::path(pid, "exe"), None)?;
        let invoked_as = invoked_as
            .map(Path::to_owned)
            .or_else(|| procfs::invoked_as(pid));
        let invoked_as = invoked_as.map(|path| absolute_for(pid, &path));
        if let Some(path) = &invoked_as
            && let Some(script) = ShebangScript::at(pid, path)
        {
            program.invoked_as = script.words.into_iter().next();
            return Some(Exec {
                program,
                script: Some(script.file),
            });
        }
        program.invoked_as = invoked_as;
        let script = script_among_arguments(pid, &program);
        Some(Exec { program, script })
    }

    /// The file that the user started: the script, if there is one.
    pub fn started(&self) -> &Runnable {
        self.script.as_ref().unwrap_or(&self.program)
    }
}

struct ShebangScript {
    file: Runnable,
    /// Those of its `#!` line.
    words: Vec<PathBuf>,
}

impl ShebangScript {
    fn at(pid: i32, path: &Path) -> Option<ShebangScript> {
        let located = locate_for(pid, path)?;
        // Opening a file breaks a lease on it, so a file that cannot be run is left alone.
        if located.metadata().ok()?.mode() & 0o111 == 0 {
            return None;
        }
        let file = File::options()
            .read(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(link_to(&located))
            .ok()?;
        Some(ShebangScript {
            words: shebang(&file)?,
            file: Runnable::of(&file, Some(path.to_owned()))?,
        })
    }
}

/// The script that `#!/usr/bin/env python3` handed on: an early argument, whose first line names
/// this program.
fn script_among_arguments(pid: i32, program: &Runnable) -> Option<Runnable> {
    let arguments = fs::read(procfs::path(pid, "cmdline")).ok()?;
    let mut early = arguments
        .split(|&byte| byte == 0)
        .skip(1)
        .take(MAX_SCRIPT_POSITION);
    // What follows `-c` is a command, even if it is also the name of a script.
    let is_command_flag = |word: &[u8]| word.ends_with(b"c") && !word.starts_with(b"--");
    let argument = early.find(|word| !word.starts_with(b"-") || is_command_flag(word))?;
    let argument = OsStr::from_bytes(argument);
    let script = ShebangScript::at(pid, &absolute_for(pid, Path::new(argument)))?;
    let own_names = [
        program.path.file_name(),
        program.invoked_as.as_deref().and_then(Path::file_name),
    ];
    let mut named = script.words.iter().filter_map(|word| word.file_name());
    if named.any(|name| own_names.contains(&Some(name))) {
        Some(script.file)
    } else {
        None
    }
}

/// Finds a regular file by an absolute path as the thread would: inside its container, if it has
/// one. The result is an `O_PATH` descriptor, since really opening a file can have effects.
///
/// `openat2` could do this walk, but Linux before 5.6 lacks it and some seccomp profiles deny it.
pub fn locate_for(tid: i32, path: &Path) -> Option<File> {
    let flags = OFlag::O_PATH | OFlag::O_CLOEXEC;
    let root = File::from(open(&procfs::path(tid, "root"), flags, Mode::empty()).ok()?);
    let mut current = root.try_clone().ok()?;
    // How many folders `current` is below the root.
    let mut depth = 0;
    let mut links = 0;
    // The components that are still to be walked, the next one last.
    let mut rest: Vec<OsString> = path.iter().rev().map(OsStr::to_owned).collect();
    while let Some(name) = rest.pop() {
        if name == "." || (name == ".." && depth == 0) {
            continue;
        }
        if name == "/" {
            current = root.try_clone().ok()?;
            depth = 0;
            continue;
        }
        let next =
            File::from(openat(&current, &*name, flags | OFlag::O_NOFOLLOW, Mode::empty()).ok()?);
        if !next.metadata().ok()?.is_symlink() {
            current = next;
            depth += if name == ".." { -1 } else { 1 };
            continue;
        }
        links += 1;
        // A link in `/proc`, such as `self`, leads elsewhere for us than for the thread.
        if links > MAX_LINKS || fstatfs(&next).ok()?.filesystem_type() == PROC_SUPER_MAGIC {
            return None;
        }
        let target = PathBuf::from(readlinkat(&next, "").ok()?);
        rest.extend(target.iter().rev().map(OsStr::to_owned));
    }
    if current.metadata().as_ref().is_ok_and(Metadata::is_file) {
        Some(current)
    } else {
        None
    }
}

/// The absolute form of a path that the thread used, within the thread's own root.
fn absolute_for(tid: i32, path: &Path) -> PathBuf {
    if path.is_absolute() {
        return path.to_owned();
    }
    let link = |name| fs::read_link(procfs::path(tid, name)).unwrap_or_default();
    let cwd = link("cwd");
    let cwd_within_root = cwd.strip_prefix(link("root")).unwrap_or(&cwd);
    Path::new("/").join(cwd_within_root).join(path)
}

/// The absolute path that a thread, which waits for fanotify inside `execve`, has passed to it.
pub fn path_passed_to_exec(tid: i32) -> Option<PathBuf> {
    let start = Instant::now();
    loop {
        match procfs::syscall(tid).ok()? {
            // It queues its event first and sleeps afterwards. Until then it shows no registers.
            Syscall::Running if start.elapsed() < SLEEP_LIMIT => {
                std::thread::sleep(Duration::from_micros(20))
            }
            Syscall::Blocked {
                syscall_number: libc::SYS_execve,
                argument_registers: [path, ..],
                ..
            } => {
                return Some(absolute_for(tid, &procfs::path_at(tid, path)?));
            }
            _ => return None,
        }
    }
}
