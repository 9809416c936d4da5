//! The split into a front process, which the user sees and may kill, and a back process, which traces.
//!
//! A tracer that dies leaves traps in its target, and the next one kills it. So the process that a shell, a
//! `timeout` or a service manager knows about holds nothing. Its death, by any signal, asks the back one to let go.

use super::limits;
use super::sys::{process, ptrace};
use crate::base::exit::OUR_FAILURE;
use crate::base::remark;
use nix::sys::{prctl, signal::SigSet, signal::Signal};
use nix::unistd::{getpid, getppid, setsid};

/// Forks, and runs `work` in the back process, whose result is the exit status. The front process only waits and
/// passes signals on. No thread may have been started yet.
pub fn in_back_process(work: impl FnOnce() -> u8) -> u8 {
    process::catch_stop_signals();
    let front = getpid();
    match process::fork_single_threaded() {
        Err(error) => {
            remark(format_args!("cannot start the tracing process: {error}"));
            OUR_FAILURE
        }
        Ok(Some(back)) => wait_for_back(back),
        Ok(None) => {
            // None of these can fail for a fresh child. Threads inherit the mask, and SIGCHLD is read from a
            // descriptor.
            let _ = SigSet::from(Signal::SIGCHLD).thread_block();
            let _ = (SigSet::from(Signal::SIGTERM) | Signal::SIGINT).thread_unblock();
            let _ = prctl::set_pdeathsig(Signal::SIGTERM);
            if getppid() != front {
                return OUR_FAILURE;
            }
            work()
        }
    }
}

fn wait_for_back(back: i32) -> u8 {
    process::forward_stop_signals(back);
    let _ = (SigSet::from(Signal::SIGTERM) | Signal::SIGINT).thread_unblock();
    match ptrace::wait(back, true) {
        Ok(Some((_, status))) if libc::WIFEXITED(status) => libc::WEXITSTATUS(status) as u8,
        _ => {
            remark(format_args!(
                "the tracing process {back} was killed; restart the target, which may hold traps"
            ));
            OUR_FAILURE
        }
    }
}

/// Takes the back process out of the terminal's reach, so that Ctrl-Z cannot stop it while others wait for it.
/// A command must have been forked already, as it stays where the user started it.
pub fn leave_terminal() {
    // It fails only if we lead a process group, which is then not the terminal's.
    let _ = setsid();
    limits::allow_all_descriptors();
}

/// Whether a signal has asked us to stop, or the front process has died.
pub fn stop_requested() -> bool {
    process::stop_signal().is_some()
}
