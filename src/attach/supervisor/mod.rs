//! The supervisor: follows processes with ptrace, for the trap and rewrite engines.
//!
//! A traced thread stops at each of our traps, and at each system call. The calls tell us of new
//! modules before their first instruction, with any dynamic loader, and of changes to code that we
//! have patched. They yield inputs. And they keep our copy of the signal state exact, which we need
//! because the kernel resets a blocked or ignored signal when a trap raises it. Only a thread that
//! keeps reading and writing is spared those stops, as `call_log` explains.
//!
//! Each stop is decoded once, handled, and answered with one `Next`. A ptrace request can fail at
//! any time because the thread was killed. The handler then gives up, and the thread's end arrives
//! as its next stop. Any other error lets that thread's process go, with a gap in the trace.
//!
//! | Files | Their job |
//! |---|---|
//! | `event_loop`, `pace`, `sampler` | The loop, when it sleeps, and its periodic interrupts. |
//! | `attaching`, `exec`, `spawning`, `follow` | How a thread becomes a task, or is only followed. |
//! | `syscalls`, `mappings`, `signals`, `traps`, `stubs` | The handlers of a task's stops. |
//! | `crossings` | Noting and swapping what enters the process tree. |
//! | `call_log`, `repeated_calls` | Frequent system calls without stops. |
//! | `overhead` | Dropping the sites that cost a running process too much. |
//! | `agents` | Giving an interpreter its agent, and taking the messages of that. |
//! | `footprint` | Giving up our memory when the program reaches a limit. |
//! | `arming` | Keeping the traps in step with the modules. |
//! | `gather`, `rescue` | Stopping a whole space and letting it go: as usual, and after a failure. |
//! | `tracer` | What a handler works with. |
//! | `output`, `delivery`, `timebase` | Handing events to the observer, in order. |
//! | `task`, `space`, `actions` | What we know of threads, address spaces and signal actions. |

mod actions;
mod agents;
mod arming;
mod attaching;
mod call_log;
mod crossings;
mod delivery;
mod event_loop;
mod exec;
mod follow;
mod footprint;
mod gather;
mod mappings;
mod output;
mod overhead;
mod pace;
mod repeated_calls;
mod rescue;
mod sampler;
mod signals;
mod space;
mod spawning;
mod stubs;
mod syscalls;
mod task;
mod timebase;
mod tracer;
mod traps;

use super::error::Error;
use super::overhead::{Handover, ProbeCosts};
use super::run::{Options, TraceOutcome};
use super::sys::fatal;
use crate::dwarf::Loader;
use crate::probe::Observer;
use event_loop::Supervisor;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use output::EventOutput;
use std::panic::{AssertUnwindSafe, catch_unwind};
use tracer::Tracer;

/// Traces the target of `options` until it has ended or been let go. With a `handover`, it goes on with a run that
/// the uprobe engine has begun.
pub fn trace(
    options: &Options,
    loader: &Loader,
    observer: &mut dyn Observer,
    handover: Option<Handover>,
) -> Result<TraceOutcome, Error> {
    let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
    let children = SignalFd::with_flags(&SigSet::from(Signal::SIGCHLD), flags)
        .map_err(Error::system("watch children"))?;
    fatal::run_before_dying(rescue::before_dying);
    let began = handover.as_ref().map(|it| it.began);
    let mut output = EventOutput::new(observer, timebase::calibrate(began));
    output.costs = ProbeCosts::of_run(options);
    let mut supervisor = Supervisor::new(Tracer::new(options, loader, output), handover);
    if catch_unwind(AssertUnwindSafe(|| supervisor.run(&children))).is_err() {
        supervisor.release_after_panic();
        return Err(Error::Panicked);
    }
    supervisor.finish()
}
