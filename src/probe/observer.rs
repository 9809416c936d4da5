//! The contract between an engine and whoever consumes its events: the recorder, or a script.
//!
//! All calls come from one thread, and the target may be waiting while they run. Within a task, hits and notes
//! arrive in the order in which they happened.

use super::kernel::{KernelEvent, KernelProbe};
use super::script::{ScriptBatch, ScriptFiles, ScriptRequest};
use crate::base::{LinkAddr, LoadBias};
use crate::dwarf::Module;
use crate::language::{Interpreter, message::NOT_TRACED};
use crate::trace::context::ContentId;
use crate::trace::note::Note;
use crate::trace::raw::{Batch, SiteId, TaskId, Timebase};
use crate::trace::shadow::ChangeBatch;
use crate::trace::steps::ForcedChange;
use crate::vars::{Machine, plan::Plan};
use std::{path::PathBuf, sync::Arc};

pub trait Observer {
    fn needs(&self) -> Needs;

    /// Called before `started`, with the clock that the engine stamps its events by.
    fn use_clock(&mut self, _clock: EngineClock) {}

    /// Called once, before any event. `root` is the command's pid, or the first that was attached to.
    fn started(&mut self, _root: Option<i32>, _nanos: u64) {}

    /// The sites to arm in a module that `process` has just mapped, or none. The program comes before its libraries.
    /// It is asked again for each process and each mapping, and a site keeps its id and plan throughout.
    fn sites(&mut self, process: &Process, module: &Arc<Module>, bias: LoadBias) -> Arc<[Armed]>;

    /// Asked after the `Note::Exec` of an interpreter: whether the script's own lines are wanted. Only the engines
    /// that use ptrace ask.
    fn script_request(
        &mut self,
        _task: TaskId,
        _interpreter: &'static dyn Interpreter,
        _program: &Module,
    ) -> Option<ScriptRequest> {
        None
    }

    /// Takes the place of `sites` in a process whose script is traced. Each hit of these stops the thread.
    fn sites_beside_script(&mut self, _process: &Process, _module: &Arc<Module>) -> Arc<[Armed]> {
        Arc::default()
    }

    /// What the agent in an interpreter has to tell. Returns the answer to the last message.
    fn script_messages(
        &mut self,
        _task: TaskId,
        _batch: ScriptBatch<'_>,
        _files: &mut dyn ScriptFiles,
    ) -> u32 {
        NOT_TRACED
    }

    /// What to capture at a site. An engine asks when it first needs to know, at the latest before the first hit.
    fn plan(&mut self, site: SiteId) -> Arc<Plan>;

    /// The target can write over its own buffer, so a site id in a batch may be one that was never given out.
    fn hits(&mut self, task: TaskId, batch: Batch<'_>);

    /// Takes the place of `hits` for the records of stubs, which have only what has changed. If any of the batch is
    /// left unread, the engine takes it that the target has written over its buffer.
    fn changes(&mut self, task: TaskId, batch: &mut ChangeBatch<'_>) {
        batch.expand(|whole| self.hits(task, whole));
    }

    /// Takes the place of `hits` for a site that is `stopping`: the thread waits at it, and all that came before has
    /// been handed over. The one hit in `batch` has the capture of the site's plan.
    fn stopped(&mut self, task: TaskId, batch: Batch<'_>, _thread: &dyn Machine) {
        self.hits(task, batch);
    }

    /// Asked after `stopped`: what the thread is to do in place of what it would.
    fn take_forced_change(&mut self) -> Option<ForcedChange> {
        None
    }

    /// With `Needs::syscalls`: the thread waits at the entry of a system call, or at its exit with `result`.
    fn syscall(&mut self, _task: TaskId, _nanos: u64, _call: &Syscall, _thread: &dyn Machine) {}

    /// With `Needs::sample_every`: the thread was running when the period came round, and now waits.
    fn sampled(&mut self, _task: TaskId, _nanos: u64, _thread: &dyn Machine) {}

    /// The probes that are wanted in the kernel. It is asked once, before `started`.
    fn kernel_probes(&mut self) -> Vec<KernelProbe> {
        Vec::new()
    }

    /// One of those has fired. Its thread has run on, and need not be one that has had a `Note::Begin`.
    fn kernel_event(&mut self, _event: &KernelEvent<'_>) {}

    /// A probe with `KernelCapture::only_counts` has fired so many more times.
    fn kernel_events_counted(&mut self, _probe: usize, _count: u64) {}

    fn kernel_events_lost(&mut self, _count: u64, _reason: &str) {}

    fn note(&mut self, task: TaskId, nanos: u64, note: Note);

    /// With `Needs::files`: the contents to which a `Note::File` is about to refer. It is called once
    /// for each `id`.
    fn keep(&mut self, _id: ContentId, _contents: &[u8]) {}

    /// Called often, and with `Needs::ordered` only when all events up to `nanos` have been handed over.
    /// Returns the time by which it wants to be called again.
    fn tick(&mut self, nanos: u64) -> Option<u64>;

    /// Once this holds, the engine hands over what is buffered and lets the target go.
    fn is_done(&self) -> bool;
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Needs {
    /// Events of different tasks must arrive in time order.
    pub ordered: bool,
    /// Every hit must have its own stamp.
    pub exact_time: bool,
    /// `Observer::syscall` is wanted.
    pub syscalls: bool,
    /// `Note::Input` for system calls is wanted.
    pub inputs: bool,
    /// With `inputs`: `Note::File`, `Note::Changed` and `Observer::keep` are wanted.
    pub files: bool,
    /// With `files`: the package of each library is wanted too.
    pub packages: bool,
    /// A function's copy records a step for each instruction that runs, in place of its sites' hits.
    pub steps: bool,
    /// Some site may be a stopping one.
    pub stops: bool,
    /// The period, in nanoseconds, of `Observer::sampled`.
    pub sample_every: Option<u64>,
    /// `Observer::kernel_probes` gives some.
    pub kernel: bool,
    /// With `kernel`: no sites and no notes are wanted, so no engine runs.
    pub only_kernel: bool,
    /// With `kernel`: even where the target has no root, the probes fire only in processes that are traced.
    pub kernel_only_in_target: bool,
}

#[derive(Clone, Copy)]
pub struct EngineClock {
    pub timebase: Timebase,
    pub ticks: fn() -> u64,
}

impl EngineClock {
    /// Nanoseconds since tracing began.
    pub fn now(self) -> u64 {
        self.timebase.nanos((self.ticks)())
    }
}

/// A process, at the moment when its modules are armed.
#[derive(Clone, Debug)]
pub struct Process {
    pub pid: i32,
    pub program: PathBuf,
    /// The path that was passed to exec, if known: a symlink or a script, where `program` is what they lead to.
    pub invoked_as: Option<PathBuf>,
    /// Which of `Target::names` it goes by.
    pub names: Vec<usize>,
}

#[derive(Clone, Copy, Debug)]
pub struct Armed {
    pub site: SiteId,
    pub addr: LinkAddr,
    /// A counter of 2 bytes that is raised while the site is armed.
    pub semaphore: Option<LinkAddr>,
    /// The thread must wait while the observer looks at it.
    pub stopping: bool,
    /// The observer adds this site for its own ends, and it counts in no summary.
    pub internal: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Syscall {
    pub number: u64,
    pub arguments: [u64; 6],
    pub result: Option<i64>,
}
