//! The parts of `stepdiff doctor` that need more than the command line. Each tries one thing on a
//! process of our own, and gives the reason and the remedy if that fails.

use super::sys::{helper, mark, ptrace};
use super::target::wait::{self, Seizer};
use std::io::Read;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

/// The probe point that `pass_mark_for` passes.
pub const TRIAL_POINT: &str = r#"process.provider("stepdiff").mark("trial")"#;

/// Passes `TRIAL_POINT` at least once, and then again and again until the time is over.
pub fn pass_mark_for(time: Duration) {
    /// Too short for anyone to notice, and long enough to cost nothing.
    const PAUSE: Duration = Duration::from_millis(5);
    let start = Instant::now();
    mark::pass_trial_mark();
    while start.elapsed() < time {
        std::thread::sleep(PAUSE);
        mark::pass_trial_mark();
    }
}

/// Holds the exec of a child, and seizes it.
pub fn try_holding_an_exec() -> Result<(), String> {
    match wait::can_hold(Seizer::ThisThread) {
        Ok(_) => Ok(()),
        Err(obstacle) => Err(obstacle.to_string()),
    }
}

/// Seizes a child that has made itself undumpable, which takes the same privilege as seizing
/// another user's process.
pub fn try_seizing_a_protected_process() -> Result<(), String> {
    let (mut ready, unready) = std::io::pipe().map_err(|error| format!("pipe fails ({error})"))?;
    let child = helper::Child::fork(&[unready.as_fd()], || {
        if nix::sys::prctl::set_dumpable(false).is_ok()
            && nix::unistd::write(&unready, b"!").is_ok()
        {
            let _ = nix::sys::prctl::set_pdeathsig(nix::sys::signal::SIGKILL);
            nix::unistd::pause();
        }
    });
    let child = child.map_err(|errno| format!("fork fails ({})", errno.desc()))?;
    drop(unready);
    ready
        .read_exact(&mut [0])
        .map_err(|_| "a child of ours could not protect itself".to_owned())?;
    ptrace::seize(child.pid().as_raw(), 0)
        .map_err(|_| "it needs root, or CAP_SYS_PTRACE".to_owned())
}
