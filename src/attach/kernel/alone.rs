//! The loop of a run that has only the kernel's probes.

use super::maps::Following;
use super::source::{KernelSource, POLL};
use crate::attach::error::Error;
use crate::attach::front;
use crate::attach::run::{Options, TraceOutcome};
use crate::attach::sys::ptrace;
use crate::attach::target::launch::Launched;
use crate::attach::target::stops::Stop;
use crate::base::monotonic_nanos;
use crate::base::{procfs, remark};
use crate::probe::{Observer, Root};
use crate::trace::Service;
use std::time::Duration;

/// Traces as `attach::trace` says.
pub fn trace(options: &Options, observer: &mut dyn Observer) -> Result<TraceOutcome, Error> {
    // The command is forked first, so that it inherits nothing that we set up for ourselves.
    let (mut command, pids) = match &options.target.root {
        Some(Root::Command(words)) => (
            Some(Launched::hold(words, options.user.as_deref())?),
            &[][..],
        ),
        Some(Root::Pids(pids)) => (None, &pids[..]),
        None => (None, &[][..]),
    };
    front::leave_terminal();
    let mut source = KernelSource::open(observer.kernel_probes(), options.target.root.is_some())?;
    for &pid in pids {
        if !is_running(pid) {
            return Err(Error::of_seize(
                pid,
                std::io::Error::from_raw_os_error(libc::ESRCH),
            ));
        }
        source.follow(procfs::process_of(pid), Following::Yes);
    }

    let origin = monotonic_nanos();
    let since_origin = |nanos: u64| nanos.saturating_sub(origin);
    let root = command.as_ref().map(|command| command.pid);
    observer.started(root.or(pids.first().copied()), 0);
    match &command {
        Some(command) => {
            source.follow(command.pid, Following::AfterExec);
            command.release();
        }
        None => remark("ready; the kernel's probes are attached"),
    }

    while !front::stop_requested() && !observer.is_done() {
        let has_ended = match &mut command {
            Some(command) => reap(command),
            None => !pids.is_empty() && !pids.iter().any(|&pid| is_running(pid)),
        };
        if has_ended {
            break;
        }
        let now = since_origin(monotonic_nanos());
        source.deliver(now, since_origin, observer);
        source.report_losses(observer);
        let next_poll = now + POLL.as_nanos() as u64;
        let due = observer
            .tick(now)
            .map_or(next_poll, |due| due.min(next_poll));
        std::thread::sleep(Duration::from_nanos(
            due.saturating_sub(since_origin(monotonic_nanos())),
        ));
    }
    source.finish(since_origin, observer);
    let service = Service {
        engines: vec!["tracepoint".to_owned()],
        ..Service::default()
    };
    TraceOutcome::conclude(command, service)
}

fn is_running(pid: i32) -> bool {
    procfs::is_alive(pid) || procfs::live_threads(pid).next().is_some()
}

/// Notes how the command has ended, and says whether it has.
fn reap(command: &mut Launched) -> bool {
    if let Ok(Some((_, status))) = ptrace::wait(command.pid, false)
        && let Stop::Ended(how) = Stop::decode(status)
    {
        command.ending = how;
    }
    !command.is_running()
}
