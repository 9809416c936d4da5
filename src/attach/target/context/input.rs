//! Turns a finished system call into an input.
//!
//! `describe` has a row for each system call that is one. It says what the call is recorded as,
//! which argument names the thing that is asked about, and where the answer lies. Any other call is
//! an input only if it fails.

use super::capture::descriptor;
use crate::arch::syscalls::{self, error_number, modern_form};
use crate::base::Bytes;
use crate::probe::Syscall;
use crate::trace::context::{
    ANSWER_FIELDS, FileKind, Input, InputCall, LIMIT_NAMES, Limit, NO_CHILD_YET, signal_name,
};
use crate::vars::Machine;
use std::mem::offset_of;
use std::ops::RangeInclusive;

/// Of a longer read only this much is hashed, since the target waits while we copy it.
const MAX_HASHED: usize = 1 << 20;
/// A longer list of directory entries is kept as a hash, to keep the trace small.
const MAX_LISTING: usize = 4096;
/// The kernel's own results for a call that it will start again: `ERESTARTSYS` and its relatives.
const RESTARTS: RangeInclusive<i64> = -516..=-512;
/// Where `si_status` lies in a `siginfo_t`. It is in a union, which the libc crate does not expose.
const SIGINFO_STATUS: usize = 24;

/// What a call asks about. The numbers are indexes of arguments.
#[derive(Clone, Copy)]
enum CallSubject {
    Nothing,
    /// A path, whatever the call may take it to be relative to.
    Path(usize),
    /// A directory's descriptor and then a path, as the first two arguments.
    PathAt,
    /// A descriptor as the first argument, named by its number.
    Descriptor,
    /// The same, but named by its file if it has one.
    OpenFile,
    Limit(usize),
    Signal(usize),
}

/// What is kept of a call that succeeds. The numbers are indexes of arguments, which point at the
/// answer.
#[derive(Clone, Copy)]
enum CallAnswer {
    Nothing,
    /// The result, in decimal.
    Number,
    /// The result, in octal.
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

/// `number` is that of a call's modern form.
fn describe(number: i64) -> Option<(InputCall, CallSubject, CallAnswer)> {
    use {CallAnswer as A, CallSubject as S, InputCall as C};
    Some(match number {
        libc::SYS_openat | libc::SYS_openat2 => (C::Open, S::PathAt, A::Nothing),
        libc::SYS_fstat => (C::Stat, S::OpenFile, A::Stat(1)),
        libc::SYS_newfstatat => (C::Stat, S::PathAt, A::Stat(2)),
        libc::SYS_statx => (C::Stat, S::PathAt, A::Statx(4)),
        libc::SYS_faccessat | libc::SYS_faccessat2 => (C::Access, S::PathAt, A::Nothing),
        libc::SYS_readlinkat => (C::Readlink, S::PathAt, A::Text(2)),
        libc::SYS_read | libc::SYS_pread64 | libc::SYS_recvfrom => {
            (C::Read, S::OpenFile, A::Data(1))
        }
        libc::SYS_readv | libc::SYS_preadv | libc::SYS_preadv2 => {
            (C::Read, S::OpenFile, A::Scattered(1))
        }
        libc::SYS_getdents64 => (C::Readdir, S::OpenFile, A::Entries(1)),
        libc::SYS_wait4 => (C::Wait, S::Nothing, A::WaitStatus(1)),
        libc::SYS_waitid => (C::Wait, S::Nothing, A::WaitInfo(2)),
        libc::SYS_ioctl => (C::Isatty, S::Descriptor, A::Nothing),
        libc::SYS_getcwd => (C::Getcwd, S::Nothing, A::Text(0)),
        libc::SYS_umask => (C::Umask, S::Nothing, A::Mode),
        libc::SYS_prlimit64 => (C::Getrlimit, S::Limit(1), A::Limit(3)),
        libc::SYS_getuid => (C::Getuid, S::Nothing, A::Number),
        libc::SYS_geteuid => (C::Geteuid, S::Nothing, A::Number),
        libc::SYS_getgid => (C::Getgid, S::Nothing, A::Number),
        libc::SYS_getegid => (C::Getegid, S::Nothing, A::Number),
        libc::SYS_chdir => (C::Chdir, S::Path(0), A::Nothing),
        libc::SYS_mkdirat => (C::Mkdir, S::PathAt, A::Nothing),
        libc::SYS_execve => (C::Exec, S::Path(0), A::Nothing),
        libc::SYS_renameat2 => (C::Rename, S::Path(3), A::Nothing),
        libc::SYS_getrandom => (C::Getrandom, S::Nothing, A::Nothing),
        libc::SYS_rt_sigaction => (C::Sigaction, S::Signal(0), A::Disposition(2)),
        libc::SYS_write | libc::SYS_writev | libc::SYS_pwrite64 => {
            (C::Write, S::OpenFile, A::Nothing)
        }
        libc::SYS_lseek => (C::Seek, S::OpenFile, A::Nothing),
        libc::SYS_flock => (C::Flock, S::OpenFile, A::Nothing),
        libc::SYS_connect => (C::Connect, S::Nothing, A::Nothing),
        libc::SYS_bind => (C::Bind, S::Nothing, A::Nothing),
        libc::SYS_socket => (C::Socket, S::Nothing, A::Nothing),
        libc::SYS_pipe2 => (C::Pipe, S::Nothing, A::Nothing),
        libc::SYS_dup | libc::SYS_dup3 => (C::Dup, S::Descriptor, A::Nothing),
        libc::SYS_mmap | libc::SYS_mremap => (C::Mmap, S::Nothing, A::Nothing),
        libc::SYS_clone | libc::SYS_clone3 => (C::Clone, S::Nothing, A::Nothing),
        libc::SYS_uname => (C::Uname, S::Nothing, A::Nothing),
        libc::SYS_sched_getaffinity => (C::Affinity, S::Nothing, A::Nothing),
        libc::SYS_sysinfo => (C::Sysinfo, S::Nothing, A::Nothing),
        libc::SYS_statfs => (C::Statfs, S::Path(0), A::Nothing),
        _ => return None,
    })
}

/// Whether a failure of a call that has no row in `describe` is part of waiting for something. How
/// often those come depends on timing.
fn is_part_of_waiting(number: i64, errno: i32) -> bool {
    let only_waits = matches!(
        number,
        libc::SYS_futex | libc::SYS_rt_sigreturn | libc::SYS_restart_syscall
    );
    let is_refused_lock = number == libc::SYS_fcntl && errno == libc::EAGAIN;
    only_waits
        || (matches!(errno, libc::EINTR | libc::EAGAIN | libc::ETIMEDOUT) && !is_refused_lock)
}

/// Some calls are one thing or another, or no input at all, by their arguments.
fn refine(call: InputCall, number: i64, arguments: &[u64; 6]) -> Option<InputCall> {
    match number {
        libc::SYS_openat if arguments[2] as i32 & libc::O_CREAT != 0 => Some(InputCall::Create),
        libc::SYS_ioctl => match u64::from(arguments[1] as u32) {
            libc::TCGETS | libc::TCGETS2 => Some(InputCall::Isatty),
            libc::TIOCGWINSZ => Some(InputCall::Winsize),
            _ => None,
        },
        // It only sets the action, and does not ask for the old one.
        libc::SYS_rt_sigaction if arguments[2] == 0 => None,
        _ => Some(call),
    }
}

/// The input that `call` amounts to, if any. The thread is stopped at the call's exit.
pub fn input(pid: i32, call: &Syscall, thread: &dyn Machine) -> Option<Input> {
    let (number, arguments) = modern_form(call.number as i64, call.arguments);
    let result = call.result?;
    let errno = error_number(result);
    let (family, subject, answer) = match describe(number) {
        Some(row) => row,
        None if is_part_of_waiting(number, errno?) => return None,
        None => {
            let family = InputCall::Unknown(syscalls::name(number));
            (family, CallSubject::Nothing, CallAnswer::Nothing)
        }
    };
    if RESTARTS.contains(&result) || (errno.is_none() && family.is_recorded_only_on_failure()) {
        return None;
    }
    let mut input = Input {
        call: refine(family, number, &arguments)?,
        result: if errno.is_some() { -1 } else { result },
        errno,
        ..Input::default()
    };
    let finished = FinishedCall {
        pid,
        arguments,
        thread,
    };
    finished.read_subject(subject, &mut input);
    if errno.is_none() {
        // A call that was given no buffer for its answer, such as `wait(NULL)`, still succeeded.
        let _ = finished.read_answer(answer, &mut input);
    }
    Some(input)
}

struct FinishedCall<'a> {
    pid: i32,
    arguments: [u64; 6],
    thread: &'a dyn Machine,
}

impl FinishedCall<'_> {
    /// Sets the input's `name` and `fd`.
    fn read_subject(&self, subject: CallSubject, input: &mut Input) {
        let fd = self.arguments[0] as i32;
        match subject {
            CallSubject::Nothing => {}
            CallSubject::Path(index) => input.name = self.path(index),
            CallSubject::PathAt => {
                let path = self.path(1);
                if fd == libc::AT_FDCWD || path.starts_with(b"/") {
                    input.name = path;
                } else if path.is_empty() {
                    self.read_subject(CallSubject::OpenFile, input);
                } else {
                    input.name = Bytes([&self.name_of_file(fd)[..], &path].join(&b'/'));
                }
            }
            CallSubject::Descriptor => {
                input.name = name_of_descriptor(fd);
                input.fd = Some(fd);
            }
            CallSubject::OpenFile => {
                input.name = self.name_of_file(fd);
                input.fd = Some(fd);
            }
            CallSubject::Limit(index) => {
                if let Some(&name) = LIMIT_NAMES.get(self.arguments[index] as u32 as usize) {
                    input.name = name.into();
                }
            }
            CallSubject::Signal(index) => {
                input.name = signal_name(self.arguments[index] as i32).into();
            }
        }
    }

    fn path(&self, index: usize) -> Bytes {
        let path = self
            .thread
            .read_string(self.arguments[index], libc::PATH_MAX as usize);
        Bytes(path.unwrap_or_default())
    }

    /// The standard streams go by number, so that one request can be seen to have had two answers.
    fn name_of_file(&self, fd: i32) -> Bytes {
        if fd > libc::STDERR_FILENO
            && let Some(file) = descriptor(self.pid, fd)
            && matches!(
                file.kind,
                FileKind::File | FileKind::Directory | FileKind::Device
            )
        {
            return file.path;
        }
        name_of_descriptor(fd)
    }

    /// Sets the input's `value` or `hash`. Returns `None` if the answer could not be read.
    fn read_answer(&self, answer: CallAnswer, input: &mut Input) -> Option<()> {
        let len = (input.result as usize).min(MAX_HASHED);
        let mut value = None;
        match answer {
            CallAnswer::Nothing => {}
            CallAnswer::Number => value = Some(input.result.to_string()),
            CallAnswer::Mode => value = Some(format!("{:04o}", input.result)),
            CallAnswer::Stat(index) => self.stat(index)?.store_in(input),
            CallAnswer::Statx(index) => self.statx(index)?.store_in(input),
            CallAnswer::Data(index) => {
                input.hash = Some(hash_of_data(&self.bytes(self.arguments[index], len)?));
            }
            CallAnswer::Scattered(index) => {
                let [list, count] = [index, index + 1].map(|it| self.arguments[it]);
                input.hash = Some(hash_of_data(&gather(self.thread, list, count, len)?));
            }
            CallAnswer::Text(index) => {
                input.value = Some(Bytes(self.thread.read_string(self.arguments[index], len)?));
            }
            CallAnswer::Entries(index) => {
                let names = entry_names(&self.bytes(self.arguments[index], len)?);
                if names.len() > MAX_LISTING {
                    input.hash = Some(hash_of_data(&names));
                } else {
                    input.value = Some(Bytes(names));
                }
            }
            CallAnswer::WaitStatus(_) if input.result == 0 => value = Some(NO_CHILD_YET.into()),
            CallAnswer::WaitStatus(index) => value = Some(self.wait_status(index)?),
            CallAnswer::WaitInfo(index) => value = Some(self.wait_info(index)?),
            CallAnswer::Disposition(index) => value = Some(self.disposition(index)?.into()),
            CallAnswer::Limit(index) => value = Some(self.limit(index)?.to_string()),
        }
        if let Some(text) = value {
            input.value = Some(text.into());
        }
        Some(())
    }

    /// The word at an offset in the structure that an argument points at. A narrower field is in
    /// its low bits.
    fn field(&self, index: usize, offset: usize) -> Option<u64> {
        self.thread
            .read_word(self.arguments[index].wrapping_add(offset as u64))
    }

    fn stat(&self, index: usize) -> Option<FileStatus> {
        Some(FileStatus {
            mode: self.field(index, offset_of!(libc::stat, st_mode))? as u32,
            device: self.field(index, offset_of!(libc::stat, st_rdev))?,
            size: self.field(index, offset_of!(libc::stat, st_size))?,
            modified: self.field(index, offset_of!(libc::stat, st_mtime))? as i64,
        })
    }

    fn statx(&self, index: usize) -> Option<FileStatus> {
        let major = self.field(index, offset_of!(libc::statx, stx_rdev_major))?;
        let minor = self.field(index, offset_of!(libc::statx, stx_rdev_minor))?;
        let mode = self.field(index, offset_of!(libc::statx, stx_mode))? as u16;
        Some(FileStatus {
            mode: mode.into(),
            device: libc::makedev(major as u32, minor as u32),
            size: self.field(index, offset_of!(libc::statx, stx_size))?,
            modified: self.field(index, offset_of!(libc::statx, stx_mtime.tv_sec))? as i64,
        })
    }

    fn wait_status(&self, index: usize) -> Option<String> {
        let status = self.field(index, 0)? as i32;
        Some(if libc::WIFEXITED(status) {
            format!("exit {}", libc::WEXITSTATUS(status))
        } else if libc::WIFSIGNALED(status) {
            signal_name(libc::WTERMSIG(status))
        } else {
            "stopped or continued".to_owned()
        })
    }

    fn wait_info(&self, index: usize) -> Option<String> {
        let code = self.field(index, offset_of!(libc::siginfo_t, si_code))? as i32;
        let status = self.field(index, SIGINFO_STATUS)? as i32;
        Some(match code {
            0 => NO_CHILD_YET.to_owned(),
            libc::CLD_EXITED => format!("exit {status}"),
            _ => signal_name(status),
        })
    }

    /// The handler is the first field of the kernel's `struct sigaction`.
    fn disposition(&self, index: usize) -> Option<&'static str> {
        Some(match self.field(index, 0)? as usize {
            libc::SIG_DFL => "default",
            libc::SIG_IGN => "ignored",
            _ => "handled",
        })
    }

    fn limit(&self, index: usize) -> Option<Limit> {
        let finite = |value: u64| Some(value).filter(|&value| value != libc::RLIM_INFINITY);
        Some(Limit {
            soft: finite(self.field(index, offset_of!(libc::rlimit, rlim_cur))?),
            hard: finite(self.field(index, offset_of!(libc::rlimit, rlim_max))?),
        })
    }

    fn bytes(&self, addr: u64, len: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; len];
        if len > 0 {
            self.thread.read(addr, &mut bytes)?;
        }
        Some(bytes)
    }
}

/// The first `len` bytes of the buffers in the list of `count` `iovec`s at `list`.
pub fn gather(thread: &dyn Machine, list: u64, count: u64, len: usize) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    for index in 0..count.min(libc::UIO_MAXIOV as u64) as usize {
        let field = |offset| {
            let offset = index * size_of::<libc::iovec>() + offset;
            thread.read_word(list.wrapping_add(offset as u64))
        };
        let start = bytes.len();
        let size = field(offset_of!(libc::iovec, iov_len))? as usize;
        bytes.resize(start + size.min(len - start), 0);
        if bytes.len() > start {
            thread.read(
                field(offset_of!(libc::iovec, iov_base))?,
                &mut bytes[start..],
            )?;
        }
    }
    Some(bytes)
}

/// Gives an input that has `answers` and no other value the first of them as its value. Later ones,
/// such as the free space, may be new in each run.
pub fn show_answers(input: &mut Input) {
    let first = ANSWER_FIELDS
        .iter()
        .find_map(|field| Some(field.show(input.answers.get(field.name)?)));
    if input.value.is_none() {
        input.value = first.map(Bytes::from);
    }
}

/// What is kept of a `stat`.
struct FileStatus {
    mode: u32,
    /// The device that it stands for, if it is one.
    device: u64,
    size: u64,
    modified: i64,
}

impl FileStatus {
    fn store_in(self, input: &mut Input) {
        let kind = FileKind::of(self.mode, self.device);
        let permissions = self.mode & !libc::S_IFMT;
        let text = match kind {
            FileKind::File | FileKind::Directory => format!("{} {permissions:04o}", kind.name()),
            _ => kind.name().to_owned(),
        };
        input.value = Some(text.into());
        input.mode = Some(self.mode);
        if kind == FileKind::File {
            input.size = Some(self.size);
            input.modified = Some(self.modified);
        }
    }
}

fn name_of_descriptor(fd: i32) -> Bytes {
    format!("fd {fd}").into()
}

/// The hash that an input has of what was read.
pub fn hash_of_data(bytes: &[u8]) -> u64 {
    xxhash_rust::xxh3::xxh3_64(bytes)
}

/// The names in what `getdents64` returned, sorted, with `/` between them.
fn entry_names(mut entries: &[u8]) -> Vec<u8> {
    const LENGTH: usize = offset_of!(libc::dirent64, d_reclen);
    const NAME: usize = offset_of!(libc::dirent64, d_name);
    let mut names = Vec::new();
    while let Some(header) = entries.first_chunk::<NAME>() {
        let len = usize::from(u16::from_ne_bytes([header[LENGTH], header[LENGTH + 1]]));
        let Some(padded) = entries.get(NAME..len) else {
            break;
        };
        let name = &padded[..memchr::memchr(0, padded).unwrap_or(padded.len())];
        if !matches!(name, b"." | b"..") {
            names.push(name);
        }
        entries = &entries[len..];
    }
    names.sort_unstable();
    names.join(&b'/')
}
