//! A `PTRACE_SEIZE` that cannot deadlock with an exec.
//!
//! The request sleeps while any thread of the process is in an exec. That exec kills the other threads
//! and waits until they are gone, and those that we have seized already are gone only when we have
//! resumed and waited for them. So the caller must get a turn while the request sleeps.
//!
//! A signal ends the sleep, but the kernel then always restarts the call, with or without `SA_RESTART`.
//! So a timer sends the signal, and its handler changes the call that is to be restarted into one that
//! fails at once. A second thread would not do: only the tracing thread can resume a tracee.

use super::ptrace;
use crate::arch::signal_context::RestartedCall;
use nix::sys::signal::{
    SaFlags, SigAction, SigEvent, SigHandler, SigSet, SigevNotify, SigmaskHow, Signal, sigaction,
};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

/// A request that nothing holds up takes microseconds.
const LONGEST_SLEEP: Duration = Duration::from_millis(20);
/// It is ignored by default, so one that arrives after the handler is gone does no harm.
const TIMER_SIGNAL: Signal = Signal::SIGURG;
/// No thread has this id.
const NO_THREAD: u64 = 0;

static WAS_CANCELLED: AtomicBool = AtomicBool::new(false);

/// Becomes the thread's tracer without stopping it. While an exec holds that up, `let_threads_end` is
/// called again and again. It must resume the tracees that are in their exit stops, and wait for those
/// that have ended.
pub fn seize(tid: i32, options: i32, mut let_threads_end: impl FnMut()) -> io::Result<()> {
    loop {
        let result = seize_or_cancel(tid, options);
        if !WAS_CANCELLED.swap(false, SeqCst) {
            return result;
        }
        let_threads_end();
    }
}

/// The signal's action and mask are put back, since a command that we start inherits them.
fn seize_or_cancel(tid: i32, options: i32) -> io::Result<()> {
    let action = SigAction::new(
        SigHandler::SigAction(cancel_seize),
        SaFlags::SA_RESTART,
        SigSet::empty(),
    );
    let mask_before = SigSet::from(TIMER_SIGNAL).thread_swap_mask(SigmaskHow::SIG_UNBLOCK)?;
    // SAFETY: the handler changes only its own context and an atomic.
    let action_before = unsafe { sigaction(TIMER_SIGNAL, &action) }?;
    // A timer needs room under RLIMIT_SIGPENDING. Without one, the request is made all the same.
    let timer = start_timer();
    let result = ptrace::seize(tid, options);
    drop(timer);
    // SAFETY: this was the signal's action a moment ago.
    unsafe { sigaction(TIMER_SIGNAL, &action_before) }?;
    mask_before.thread_set_mask()?;
    result
}

/// It repeats, in case its first signal comes before the request.
fn start_timer() -> nix::Result<Timer> {
    let event = SigEvent::new(SigevNotify::SigevThreadId {
        signal: TIMER_SIGNAL,
        thread_id: nix::unistd::gettid().as_raw(),
        si_value: 0,
    });
    let mut timer = Timer::new(ClockId::CLOCK_MONOTONIC, event)?;
    let expiration = Expiration::Interval(LONGEST_SLEEP.into());
    timer.set(expiration, TimerSetTimeFlags::empty())?;
    Ok(timer)
}

extern "C" fn cancel_seize(_: i32, _: *mut libc::siginfo_t, context: *mut libc::c_void) {
    // SAFETY: the kernel passes this thread's saved context, which nothing else uses meanwhile.
    let context = unsafe { &mut *context.cast::<libc::ucontext_t>() };
    let mut call = RestartedCall(context);
    if call.number() == libc::SYS_ptrace && call.first_argument() == u64::from(libc::PTRACE_SEIZE) {
        call.set_second_argument(NO_THREAD);
        WAS_CANCELLED.store(true, SeqCst);
    }
}
