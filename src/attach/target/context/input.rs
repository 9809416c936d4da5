//! Turns a finished system call into an input.

use super::capture::descriptor;
use crate::base::Bytes;
use crate::probe::Syscall;
use crate::trace::context::{FileKind, Input, LIMIT_NAMES, Limit, signal_name};
use crate::vars::Machine;

/// Of a longer read, only this much is hashed.
const MAX_HASHED: usize = 1 << 20;
/// A longer list of directory entries is kept as a hash.
const MAX_LISTING: usize = 4096;
/// The kernel's own codes for a call that it will start again.
const RESTARTS: std::ops::RangeInclusive<i64> = -516..=-512;

/// What a call asks about. The numbers are indexes of arguments.
#[derive(Clone, Copy)]
enum Subject {
    Nothing,
    /// The first argument.
    Path,
    /// A directory's descriptor, then a path.
    PathAt,
    /// The first argument, a descriptor.
    Descriptor,
    /// The same, but named by its file if it has one.
    Source,
    /// A path, whatever the call may take it to be relative to.
    Destination(usize),
    Limit(usize),
    Signal,
}

/// Where its answer lies. The numbers are indexes of arguments.
#[derive(Clone, Copy)]
enum Answer {
    Success,
    /// It is an input only when it fails: it gives nothing to the program, but meets limits.
    Failure,
    Number,
    Mode,
    Stat(usize),
    Statx(usize),
    Data(usize),
    /// A list of `iovec`s, with its length in the next argument.
    Scattered(usize),
    Text(usize),
    Entries(usize),
    WaitStatus(usize),
    WaitInfo(usize),
    Disposition(usize),
    Limit(usize),
}

fn describe(number: u64) -> Option<(&'static str, Subject, Answer)> {
    use {Answer as A, Subject as S};
    Some(match number as i64 {
        libc::SYS_open => ("open", S::Path, A::Success),
        libc::SYS_creat => ("create", S::Path, A::Success),
        libc::SYS_openat | libc::SYS_openat2 => ("open", S::PathAt, A::Success),
        libc::SYS_stat | libc::SYS_lstat => ("stat", S::Path, A::Stat(1)),
        libc::SYS_fstat => ("stat", S::Source, A::Stat(1)),
        libc::SYS_newfstatat => ("stat", S::PathAt, A::Stat(2)),
        libc::SYS_statx => ("stat", S::PathAt, A::Statx(4)),
        libc::SYS_access => ("access", S::Path, A::Success),
        libc::SYS_faccessat | libc::SYS_faccessat2 => ("access", S::PathAt, A::Success),
        libc::SYS_readlink => ("readlink", S::Path, A::Text(1)),
        libc::SYS_readlinkat => ("readlink", S::PathAt, A::Text(2)),
        libc::SYS_read | libc::SYS_pread64 | libc::SYS_recvfrom => ("read", S::Source, A::Data(1)),
        libc::SYS_readv | libc::SYS_preadv | libc::SYS_preadv2 => {
            ("read", S::Source, A::Scattered(1))
        }
        libc::SYS_getdents64 => ("readdir", S::Source, A::Entries(1)),
        libc::SYS_wait4 => ("wait", S::Nothing, A::WaitStatus(1)),
        libc::SYS_waitid => ("wait", S::Nothing, A::WaitInfo(2)),
        libc::SYS_ioctl => ("ioctl", S::Descriptor, A::Success),
        libc::SYS_getcwd => ("getcwd", S::Nothing, A::Text(0)),
        libc::SYS_umask => ("umask", S::Nothing, A::Mode),
        libc::SYS_getrlimit => ("getrlimit", S::Limit(0), A::Limit(1)),
        libc::SYS_prlimit64 => ("getrlimit", S::Limit(1), A::Limit(3)),
        libc::SYS_getuid => ("getuid", S::Nothing, A::Number),
        libc::SYS_geteuid => ("geteuid", S::Nothing, A::Number),
        libc::SYS_getgid => ("getgid", S::Nothing, A::Number),
        libc::SYS_getegid => ("getegid", S::Nothing, A::Number),
        libc::SYS_chdir => ("chdir", S::Path, A::Success),
        libc::SYS_mkdir => ("mkdir", S::Path, A::Success),
        libc::SYS_mkdirat => ("mkdir", S::PathAt, A::Success),
        libc::SYS_execve => ("exec", S::Path, A::Failure),
        libc::SYS_rename => ("rename", S::Destination(1), A::Success),
        libc::SYS_renameat | libc::SYS_renameat2 => ("rename", S::Destination(3), A::Success),
        libc::SYS_getrandom => ("getrandom", S::Nothing, A::Success),
        libc::SYS_rt_sigaction => ("sigaction", S::Signal, A::Disposition(2)),
        libc::SYS_write | libc::SYS_writev | libc::SYS_pwrite64 => ("write", S::Source, A::Failure),
        libc::SYS_lseek => ("seek", S::Source, A::Failure),
        libc::SYS_flock => ("flock", S::Source, A::Failure),
        libc::SYS_connect => ("connect", S::Nothing, A::Failure),
        libc::SYS_bind => ("bind", S::Nothing, A::Failure),
        libc::SYS_socket => ("socket", S::Nothing, A::Failure),
        libc::SYS_pipe | libc::SYS_pipe2 => ("pipe", S::Nothing, A::Failure),
        libc::SYS_dup | libc::SYS_dup2 | libc::SYS_dup3 => ("dup", S::Descriptor, A::Failure),
        libc::SYS_mmap | libc::SYS_mremap => ("mmap", S::Nothing, A::Failure),
        libc::SYS_clone | libc::SYS_clone3 | libc::SYS_fork | libc::SYS_vfork => {
            ("clone", S::Nothing, A::Failure)
        }
        _ => return None,
    })
}

/// Whether `input` can make anything of this system call.
pub fn wanted(number: u64) -> bool {
    describe(number).is_some()
}

/// For a thread that is stopped at the exit of `call`.
pub fn input(pid: i32, call: &Syscall, thread: &dyn Machine) -> Option<Input> {
    let (name, subject, answer) = describe(call.number)?;
    let result = call.result.filter(|result| !RESTARTS.contains(result))?;
    let failed = (-4095..0).contains(&result);
    if matches!(answer, Answer::Failure) && !failed {
        return None;
    }
    let mut input = Input {
        call: refine(name, call)?.to_owned(),
        result,
        ..Input::default()
    };
    (input.name, input.fd) = subject.name(pid, &call.arguments, thread);
    if failed {
        (input.result, input.errno) = (-1, Some(-result as i32));
    } else {
        // A call that was given no buffer for its answer, such as `wait(NULL)`, still tells of success.
        answer.fill(&mut input, &call.arguments, thread);
    }
    Some(input)
}

/// Some calls are one thing or another, or no input at all, by their arguments.
fn refine(name: &'static str, call: &Syscall) -> Option<&'static str> {
    let creates = |index: usize| call.arguments[index] as i32 & libc::O_CREAT != 0;
    match call.number as i64 {
        libc::SYS_open if creates(1) => Some("create"),
        libc::SYS_openat if creates(2) => Some("create"),
        libc::SYS_ioctl => match u64::from(call.arguments[1] as u32) {
            libc::TCGETS | libc::TCGETS2 => Some("isatty"),
            libc::TIOCGWINSZ => Some("winsize"),
            _ => None,
        },
        libc::SYS_rt_sigaction if call.arguments[2] == 0 => None,
        _ => Some(name),
    }
}

impl Subject {
    fn name(self, pid: i32, arguments: &[u64; 6], thread: &dyn Machine) -> (Bytes, Option<i32>) {
        let path = |index: usize| {
            thread
                .read_string(arguments[index], libc::PATH_MAX as usize)
                .unwrap_or_default()
        };
        let fd = arguments[0] as i32;
        let by_number = || Bytes::from(format!("fd {fd}"));
        // The standard streams go by number, so that one question can be seen to have had two answers.
        let by_file = || {
            let named = descriptor(pid, fd).filter(|file| {
                matches!(
                    file.kind,
                    FileKind::File | FileKind::Directory | FileKind::Device
                ) && fd > 2
            });
            named.map_or_else(by_number, |file| file.path)
        };
        match self {
            Subject::Nothing => (Bytes::default(), None),
            Subject::Path => (Bytes(path(0)), None),
            Subject::PathAt => match path(1) {
                path if fd == libc::AT_FDCWD || path.starts_with(b"/") => (Bytes(path), None),
                path if path.is_empty() => (by_file(), Some(fd)),
                path => (Bytes([&by_file()[..], &path].join(&b'/')), None),
            },
            Subject::Destination(index) => (Bytes(path(index)), None),
            Subject::Signal => (signal_name(arguments[0] as i32).into(), None),
            Subject::Descriptor => (by_number(), Some(fd)),
            Subject::Source => (by_file(), Some(fd)),
            Subject::Limit(index) => (
                LIMIT_NAMES
                    .get(arguments[index] as u32 as usize)
                    .copied()
                    .unwrap_or_default()
                    .into(),
                None,
            ),
        }
    }
}

impl Answer {
    fn fill(self, input: &mut Input, arguments: &[u64; 6], thread: &dyn Machine) -> Option<()> {
        let len = (input.result as usize).min(MAX_HASHED);
        let word =
            |index: usize, offset: u64| thread.read_word(arguments[index].wrapping_add(offset));
        let text = match self {
            Answer::Success | Answer::Failure => return None,
            Answer::Number => input.result.to_string(),
            Answer::Mode => format!("{:04o}", input.result),
            Answer::Stat(at) => describe_file(
                input,
                word(at, 24)? as u32,
                word(at, 40)?,
                word(at, 48)?,
                word(at, 88)?,
            ),
            Answer::Statx(at) => {
                let (mode, device) = (word(at, 28)? as u16, word(at, 128)?);
                let device = libc::makedev(device as u32, (device >> 32) as u32);
                describe_file(input, mode.into(), device, word(at, 40)?, word(at, 112)?)
            }
            Answer::Data(at) => return hash(input, &read(thread, arguments[at], len)?),
            Answer::Scattered(at) => {
                return hash(
                    input,
                    &gather(thread, arguments[at], arguments[at + 1], len)?,
                );
            }
            Answer::Text(at) => {
                input.value = thread.read_string(arguments[at], len).map(Bytes);
                return Some(());
            }
            Answer::Entries(at) => match entry_names(&read(thread, arguments[at], len)?) {
                names if names.len() > MAX_LISTING => return hash(input, &names),
                names => {
                    input.value = Some(Bytes(names));
                    return Some(());
                }
            },
            Answer::WaitStatus(_) if input.result == 0 => "none yet".to_owned(),
            Answer::WaitStatus(at) => match word(at, 0)? as i32 {
                status if libc::WIFEXITED(status) => format!("exit {}", libc::WEXITSTATUS(status)),
                status if libc::WIFSIGNALED(status) => signal_name(libc::WTERMSIG(status)),
                _ => "stopped or continued".to_owned(),
            },
            Answer::WaitInfo(at) => match (word(at, 8)? as i32, word(at, 24)? as i32) {
                (0, _) => "none yet".to_owned(),
                (libc::CLD_EXITED, status) => format!("exit {status}"),
                (_, signal) => signal_name(signal),
            },
            Answer::Disposition(at) => match word(at, 0)? as usize {
                libc::SIG_DFL => "default".to_owned(),
                libc::SIG_IGN => "ignored".to_owned(),
                _ => "handled".to_owned(),
            },
            Answer::Limit(at) => {
                let limit = |offset| {
                    word(at, offset).map(|limit| (limit != libc::RLIM_INFINITY).then_some(limit))
                };
                Limit {
                    soft: limit(0)?,
                    hard: limit(8)?,
                }
                .to_string()
            }
        };
        input.value = Some(text.into());
        Some(())
    }
}

fn describe_file(input: &mut Input, mode: u32, device: u64, size: u64, modified: u64) -> String {
    let kind = FileKind::of(mode, device);
    if kind == FileKind::File {
        (input.size, input.modified) = (Some(size), Some(modified as i64));
    }
    match kind {
        FileKind::File | FileKind::Directory => format!("{} {:04o}", kind.name(), mode & 0o7777),
        _ => kind.name().to_owned(),
    }
}

fn hash(input: &mut Input, bytes: &[u8]) -> Option<()> {
    input.hash = Some(xxhash_rust::xxh3::xxh3_64(bytes));
    Some(())
}

fn read(thread: &dyn Machine, addr: u64, len: usize) -> Option<Vec<u8>> {
    let mut bytes = vec![0; len];
    if len > 0 {
        thread.read(addr, &mut bytes)?;
    }
    Some(bytes)
}

fn gather(thread: &dyn Machine, vectors: u64, count: u64, len: usize) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    for vector in
        (0..count.min(libc::UIO_MAXIOV as u64)).map(|index| vectors.wrapping_add(16 * index))
    {
        let size = (thread.read_word(vector.wrapping_add(8))? as usize).min(len - bytes.len());
        bytes.extend(read(thread, thread.read_word(vector)?, size)?);
    }
    Some(bytes)
}

/// The names in a run of `linux_dirent64`s, sorted, with `/` between them.
fn entry_names(mut entries: &[u8]) -> Vec<u8> {
    const NAME_OFFSET: usize = 19;
    let mut names = Vec::new();
    while let Some(header) = entries.first_chunk::<NAME_OFFSET>() {
        let len = usize::from(u16::from_le_bytes([header[16], header[17]]));
        let Some(name) = entries.get(NAME_OFFSET..len) else {
            break;
        };
        names.extend(
            name.split(|&byte| byte == 0)
                .next()
                .filter(|name| !matches!(*name, b"." | b"..")),
        );
        entries = &entries[len..];
    }
    names.sort_unstable();
    names.join(&b'/')
}
