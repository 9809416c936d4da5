//! What a process runs, or is about to run, and by which path it asked for it.

use crate::base::procfs;
pub use crate::base::shebang;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity(u64, u64);

impl Identity {
    pub fn of(metadata: &Metadata) -> Identity {
        Identity(metadata.dev(), metadata.ino())
    }
}

/// A file that is run.
#[derive(Clone, Debug)]
pub struct Runnable {
    /// With symlinks resolved, as the process sees it.
    pub path: PathBuf,
    pub identity: Identity,
    /// The absolute path by which it was asked for.
    pub invoked_as: Option<PathBuf>,
}

impl Runnable {
    pub fn of(file: &File, invoked_as: Option<PathBuf>) -> Option<Runnable> {
        use std::os::fd::AsRawFd;
        Runnable::behind(format!("/proc/self/fd/{}", file.as_raw_fd()), invoked_as)
    }

    fn behind(link: String, invoked_as: Option<PathBuf>) -> Option<Runnable> {
        let path = procfs::without_deleted(fs::read_link(&link).ok()?.as_os_str()).into();
        Some(Runnable {
            path,
            identity: Identity::of(&fs::metadata(link).ok()?),
            invoked_as,
        })
    }
}

#[derive(Clone, Debug)]
pub struct Exec {
    pub program: Runnable,
    /// The `#!` script that `program` interprets.
    pub script: Option<Runnable>,
}

impl Exec {
    pub fn of_process(pid: i32, invoked_as: Option<&Path>) -> Option<Exec> {
        let mut program = Runnable::behind(format!("/proc/{pid}/exe"), None)?;
        let invoked_as = invoked_as
            .map(Path::to_owned)
            .or_else(|| procfs::invoked_as(pid));
        let invoked_as = invoked_as.map(|path| absolute_for(pid, &path));
        let invoked_script = invoked_as.as_deref().and_then(|path| script_at(pid, path));
        if let Some((script, line)) = invoked_script {
            program.invoked_as = line.into_iter().next();
            return Some(Exec {
                program,
                script: Some(script),
            });
        }
        program.invoked_as = invoked_as;
        Some(Exec {
            script: script_among_arguments(pid, &program),
            program,
        })
    }

    /// The folder that would have to be watched to see this exec.
    pub fn folder(&self) -> Option<&Path> {
        self.script.as_ref().unwrap_or(&self.program).path.parent()
    }
}

/// The script that `#!/usr/bin/env python3` handed on: an early argument, whose first line names this program.
fn script_among_arguments(pid: i32, program: &Runnable) -> Option<Runnable> {
    let arguments = fs::read(format!("/proc/{pid}/cmdline")).ok()?;
    let argument = arguments
        .split(|&byte| byte == 0)
        .skip(1)
        .take(4)
        .find(|word| !word.starts_with(b"-"))?;
    let (script, line) = script_at(pid, &absolute_for(pid, &path_of(argument)))?;
    let own_names = [
        program.path.file_name(),
        program.invoked_as.as_deref().and_then(Path::file_name),
    ];
    line.iter()
        .any(|word| word.file_name().is_some() && own_names.contains(&word.file_name()))
        .then_some(script)
}

fn script_at(pid: i32, path: &Path) -> Option<(Runnable, Vec<PathBuf>)> {
    let file = open_for(pid, path)?;
    let line = shebang(&file)?;
    Some((Runnable::of(&file, Some(path.to_owned()))?, line))
}

/// Opens a regular file by an absolute path, as the thread would: inside its container, if it has one.
pub fn open_for(tid: i32, path: &Path) -> Option<File> {
    use std::os::fd::AsRawFd;
    let root = File::open(format!("/proc/{tid}/root")).ok()?;
    let how = OpenHow::new()
        .flags(OFlag::O_PATH | OFlag::O_CLOEXEC)
        .resolve(ResolveFlag::RESOLVE_IN_ROOT);
    // Opening a device or a FIFO can have effects, so look before opening.
    let place = File::from(openat2(&root, path, how).ok()?);
    place.metadata().ok().filter(Metadata::is_file)?;
    File::open(format!("/proc/self/fd/{}", place.as_raw_fd())).ok()
}

fn absolute_for(tid: i32, path: &Path) -> PathBuf {
    if path.is_absolute() {
        return path.to_owned();
    }
    let link = |name| fs::read_link(format!("/proc/{tid}/{name}")).unwrap_or_default();
    let cwd = link("cwd");
    Path::new("/")
        .join(cwd.strip_prefix(link("root")).unwrap_or(&cwd))
        .join(path)
}

/// The absolute path that a thread, which waits inside `execve`, has passed to it.
pub fn exec_path_of_call(tid: i32) -> Option<PathBuf> {
    // The thread queues its event first and goes to sleep afterwards; until then it has no registers to show.
    let asleep = |_| {
        let text = fs::read_to_string(format!("/proc/{tid}/syscall")).unwrap_or_default();
        if text.starts_with("running") {
            std::thread::sleep(std::time::Duration::from_micros(20));
            return None;
        }
        Some(text)
    };
    let text = (0..200).find_map(asleep)?;
    let mut words = text.split_whitespace();
    words
        .next()
        .filter(|number| number.parse() == Ok(libc::SYS_execve))?;
    let addr = u64::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok()?;
    Some(absolute_for(tid, &procfs::path_at(tid, addr)?))
}

pub fn path_of(bytes: &[u8]) -> PathBuf {
    OsStr::from_bytes(bytes).into()
}
