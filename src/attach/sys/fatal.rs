//! Running a last function when this process is about to die of a fault of its own.
//!
//! A failed allocation aborts, a stack that overflows raises SIGSEGV, and neither unwinds. Only the
//! thread that attached to a tracee can let it go, so the last function must run on that thread. It
//! runs in a signal handler, on top of whatever failed, and never returns there. That is sound for
//! the state which it reaches through `RefCell`s, since a borrow that was cut short makes them
//! refuse. It is not async-signal-safe: it allocates, and would hang if the fault lay in the
//! allocator itself. An alarm ends the process in that case.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::SeqCst};
use std::{mem, ptr};

const FATAL_SIGNALS: [i32; 7] = [
    libc::SIGABRT,
    libc::SIGSEGV,
    libc::SIGBUS,
    libc::SIGILL,
    libc::SIGFPE,
    libc::SIGSYS,
    libc::SIGTRAP,
];
/// The handler's own stack, with room for unoptimised code.
const STACK_BYTES: usize = 512 << 10;
/// Address space that is given back first, so that the last function can allocate under a limit.
const RESERVE_BYTES: usize = 8 << 20;
/// How long the tracing thread gets to leave in the usual way after another thread has failed.
const GRACE_SECONDS: u32 = 2;
/// How long the last function may take. It waits for threads for a few seconds at most.
const LIMIT_SECONDS: u32 = 30;

struct LastFunction {
    run: fn(signal: i32) -> u8,
    pid: i32,
    /// The thread on which it must run.
    tid: i32,
}

static LAST_FUNCTION: OnceLock<LastFunction> = OnceLock::new();
static RESERVE: AtomicPtr<libc::c_void> = AtomicPtr::new(ptr::null_mut());
static HAS_STARTED: AtomicBool = AtomicBool::new(false);

/// From now on a fatal signal in any thread has the calling thread run `run`, and the process exit
/// with its result.
pub fn run_before_dying(run: fn(signal: i32) -> u8) {
    let pid = nix::unistd::getpid().as_raw();
    let tid = nix::unistd::gettid().as_raw();
    if LAST_FUNCTION.set(LastFunction { run, pid, tid }).is_err() {
        return;
    }
    RESERVE.store(map(RESERVE_BYTES), SeqCst);
    let stack = libc::stack_t {
        ss_sp: map(STACK_BYTES),
        ss_flags: 0,
        ss_size: STACK_BYTES,
    };
    // SAFETY: the stack is never unmapped, and the module's header says what the handler may do.
    unsafe {
        if !stack.ss_sp.is_null() {
            libc::sigaltstack(&stack, ptr::null_mut());
        }
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = on_fatal_signal as extern "C" fn(_, _, _) as libc::sighandler_t;
        action.sa_flags = libc::SA_ONSTACK | libc::SA_SIGINFO;
        for signal in FATAL_SIGNALS {
            libc::sigaction(signal, &action, ptr::null_mut());
        }
    }
}

/// New memory, or null.
fn map(bytes: usize) -> *mut libc::c_void {
    let protection = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: the kernel chooses addresses that are free.
    let addr = unsafe { libc::mmap(ptr::null_mut(), bytes, protection, flags, -1, 0) };
    if addr == libc::MAP_FAILED {
        return ptr::null_mut();
    }
    addr
}

extern "C" fn on_fatal_signal(signal: i32, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
    let Some(last) = LAST_FUNCTION.get() else {
        return;
    };
    // SAFETY: the kernel passes a valid `info`, in which a sent signal has the sender's pid. The
    // calls take no pointers, except `munmap`, which is given the reserve that nothing uses.
    unsafe {
        if libc::getpid() != last.pid {
            // A forked helper has nothing to let go, and dies as it would without the handler.
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
            return;
        }
        let is_from_outside = (*info).si_code <= 0 && (*info).si_pid() != libc::getpid();
        if is_from_outside {
            // Nothing has failed, so we can leave in the usual way.
            super::process::request_stop(signal);
            return;
        }
        let reserve = RESERVE.swap(ptr::null_mut(), SeqCst);
        if !reserve.is_null() {
            libc::munmap(reserve, RESERVE_BYTES);
        }
        if libc::gettid() != last.tid {
            // The tracing thread may be in the middle of anything, or be waiting for this one.
            super::process::request_stop(signal);
            libc::sleep(GRACE_SECONDS);
            libc::syscall(libc::SYS_tgkill, libc::getpid(), last.tid, signal);
            libc::sleep(LIMIT_SECONDS);
            libc::_exit(crate::base::exit::OUR_FAILURE.into());
        }
        if HAS_STARTED.swap(true, SeqCst) {
            libc::_exit(crate::base::exit::OUR_FAILURE.into());
        }
        libc::signal(libc::SIGALRM, libc::SIG_DFL);
        libc::alarm(LIMIT_SECONDS);
        libc::_exit((last.run)(signal).into());
    }
}
