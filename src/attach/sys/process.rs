//! Forking, our own signals, and starting a command with the state that we were given.
//!
//! Rust's runtime ignores SIGPIPE and reopens closed standard descriptors before `main`. Either may be the very
//! difference that a user is looking for, so a constructor notes them first, and a command gets them back.

use super::check;
use crate::base::exit::OUR_FAILURE;
use nix::NixPath;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::time::TimeSpec;
use std::ffi::{CStr, CString, c_char};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::Duration;
use std::{io, mem, path::Path, ptr};

/// The signals besides SIGINT and SIGTERM that end a process by default, and that no fault of its
/// own raises. Those that a fault raises are in `fatal`.
const OTHER_ENDING_SIGNALS: [i32; 11] = [
    libc::SIGHUP,
    libc::SIGQUIT,
    libc::SIGUSR1,
    libc::SIGUSR2,
    libc::SIGALRM,
    libc::SIGSTKFLT,
    libc::SIGXCPU,
    libc::SIGVTALRM,
    libc::SIGPROF,
    libc::SIGIO,
    libc::SIGPWR,
];
/// As a shell's, for a command that cannot be run. The real reason goes through a pipe.
const CANNOT_RUN: i32 = 127;

/// The state that we were started with.
struct Inherited {
    /// Indexed by signal.
    ignored: [bool; 32],
    mask: libc::sigset_t,
    closed: [bool; 3],
}

static INHERITED: OnceLock<Inherited> = OnceLock::new();
static STOP_SIGNAL: AtomicI32 = AtomicI32::new(0);
static FORWARD_TO: AtomicI32 = AtomicI32::new(0);

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = note_inherited;

extern "C" fn note_inherited() {
    // SAFETY: these calls only query, into zeroed values of their own types.
    let inherited = unsafe {
        let mut mask = mem::zeroed();
        libc::sigprocmask(libc::SIG_BLOCK, ptr::null(), &mut mask);
        let ignored = std::array::from_fn(|signal| is_ignored(signal as i32));
        Inherited {
            ignored,
            mask,
            closed: [0, 1, 2].map(|fd| libc::fcntl(fd, libc::F_GETFD) == -1),
        }
    };
    INHERITED.get_or_init(|| inherited);
}

fn set_handler(signal: i32, handler: libc::sighandler_t) {
    // SAFETY: the handler is a constant, or `on_stop_signal`, which is async-signal-safe.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = handler;
        action.sa_flags = libc::SA_RESTART;
        libc::sigaction(signal, &action, ptr::null_mut());
    }
}

/// Makes `stop_signal` return this signal, unless another came first. It is async-signal-safe.
pub fn request_stop(signal: i32) {
    let _ = STOP_SIGNAL.compare_exchange(0, signal, Ordering::SeqCst, Ordering::SeqCst);
}

extern "C" fn on_stop_signal(signal: i32) {
    request_stop(signal);
    let to = FORWARD_TO.load(Ordering::SeqCst);
    if to > 0 {
        // SAFETY: `kill` takes no pointers, and is async-signal-safe.
        unsafe { libc::kill(to, signal) };
    }
}

fn is_ignored(signal: i32) -> bool {
    // SAFETY: the call only queries, into a zeroed value of its own type.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

/// From now on a signal that would end us only sets `stop_signal`. One that we were given as ignored
/// stays so, as SIGHUP under `nohup`. SIGINT and SIGTERM always count.
pub fn catch_interrupts() {
    let handler = on_stop_signal as extern "C" fn(i32) as libc::sighandler_t;
    set_handler(libc::SIGINT, handler);
    set_handler(libc::SIGTERM, handler);
    let real_time = libc::SIGRTMIN()..=libc::SIGRTMAX();
    for signal in OTHER_ENDING_SIGNALS.into_iter().chain(real_time) {
        if !is_ignored(signal) {
            set_handler(signal, handler);
        }
    }
    // Children must be waited for.
    set_handler(libc::SIGCHLD, libc::SIG_DFL);
}

/// As `catch_interrupts`, for a process whose children do not simply inherit its signals.
pub fn catch_stop_signals() {
    catch_interrupts();
    // A file that reaches its size limit is an error to report.
    set_handler(libc::SIGXFSZ, libc::SIG_IGN);
}

/// Passes each stop signal on to another process, also one that has come already.
pub fn forward_stop_signals(to: i32) {
    FORWARD_TO.store(to, Ordering::SeqCst);
    if let Some(signal) = stop_signal() {
        on_stop_signal(signal);
    }
}

/// The first signal that asked us to stop.
pub fn stop_signal() -> Option<i32> {
    match STOP_SIGNAL.load(Ordering::SeqCst) {
        0 => None,
        signal => Some(signal),
    }
}

/// Sleeps until SIGCHLD is pending, which must be blocked, or until the time is up.
pub fn await_child_signal(limit: Duration) {
    let child = SigSet::from(Signal::SIGCHLD);
    let limit = TimeSpec::from_duration(limit);
    // SAFETY: the kernel reads the set and the time, and a null `info` is allowed.
    unsafe { libc::sigtimedwait(child.as_ref(), ptr::null_mut(), limit.as_ref()) };
}

/// Returns the child's pid in the parent, and `None` in the child.
pub fn fork_single_threaded() -> io::Result<Option<i32>> {
    if std::fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() > 1) {
        return Err(io::Error::other("threads were started before the fork"));
    }
    // SAFETY: there is no other thread whose locks the child could inherit.
    let pid = check(unsafe { libc::fork() })?;
    Ok(if pid == 0 { None } else { Some(pid) })
}

/// Whether running the file grants capabilities, as `ping` often does.
pub fn file_has_capabilities(path: &Path) -> bool {
    // SAFETY: both names end in a NUL, and with a size of 0 the kernel writes nothing.
    let size = |path: &CStr| unsafe {
        libc::getxattr(
            path.as_ptr(),
            c"security.capability".as_ptr(),
            ptr::null_mut(),
            0,
        )
    };
    path.with_nix_path(size).is_ok_and(|size| size > 0)
}

pub struct Credentials {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

/// Forks a child that waits for a byte on `go`, and then runs `words` with the signal state and descriptors that we
/// inherited. If it cannot, it writes the errno to `failure`. `ours` are the other ends of those pipes.
pub fn fork_command(
    words: &[CString],
    credentials: Option<&Credentials>,
    [go, failure]: [OwnedFd; 2],
    ours: [&OwnedFd; 2],
) -> io::Result<i32> {
    let argv: Vec<*const c_char> = words
        .iter()
        .map(|word| word.as_ptr())
        .chain([ptr::null()])
        .collect();
    let inherited = INHERITED
        .get()
        .ok_or_else(|| io::Error::other("the inherited signal state was not noted"))?;
    // SAFETY: other threads may hold locks, so the child must neither allocate nor lock. It uses
    // memory that was prepared above, and never returns. POSIX does not list `execvp` and `setgroups`
    // as async-signal-safe. But in glibc and musl the first searches PATH on the stack, and the
    // second is a bare system call in a process with one thread.
    unsafe {
        let pid = check(libc::fork())?;
        if pid != 0 {
            return Ok(pid);
        }
        for fd in ours {
            libc::close(fd.as_raw_fd());
        }
        for (signal, &ignored) in inherited.ignored.iter().enumerate().skip(1) {
            set_handler(
                signal as i32,
                if ignored {
                    libc::SIG_IGN
                } else {
                    libc::SIG_DFL
                },
            );
        }
        libc::sigprocmask(libc::SIG_SETMASK, &inherited.mask, ptr::null_mut());
        if libc::read(go.as_raw_fd(), [0u8].as_mut_ptr().cast(), 1) != 1 {
            libc::_exit(OUR_FAILURE.into());
        }
        for fd in (0..3).filter(|&fd| inherited.closed[fd as usize]) {
            libc::close(fd);
        }
        let as_user = credentials.is_none_or(|to| {
            libc::setgroups(to.groups.len(), to.groups.as_ptr()) == 0
                && libc::setgid(to.gid) == 0
                && libc::setuid(to.uid) == 0
        });
        if as_user {
            libc::execvp(argv[0], argv.as_ptr());
        }
        let errno = (*libc::__errno_location()).to_ne_bytes();
        libc::write(failure.as_raw_fd(), errno.as_ptr().cast(), errno.len());
        libc::_exit(CANNOT_RUN)
    }
}
