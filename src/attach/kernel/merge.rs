//! Puts the kernel's events among an engine's, in the order of time.
//!
//! An engine that is asked for order hands over nothing before all that is earlier. So it is enough
//! to empty the ring up to the time of each hit, note or tick before passing that on.
//!
//! The kernel stamps its events by `CLOCK_MONOTONIC`, and an engine may have a clock of its own whose
//! rate is only roughly known. Within seconds the two would drift apart by more than a system call
//! takes. So both are read together again and again, and an event is placed by its distance from
//! the latest reading.

use super::maps::Following;
use super::source::{KernelSource, POLL};
use crate::attach::error::Error;
use crate::base::monotonic_nanos;
use crate::base::{LoadBias, procfs};
use crate::dwarf::Module;
use crate::language::Interpreter;
use crate::probe::{
    Armed, EngineClock, Needs, Observer, Process, Root, ScriptBatch, ScriptFiles, ScriptRequest,
    Syscall, Target,
};
use crate::trace::context::ContentId;
use crate::trace::note::{Ending, Note};
use crate::trace::raw::{Batch, Record, SiteId, TaskId};
use crate::trace::steps::ForcedChange;
use crate::vars::{Machine, plan::Plan};
use rustc_hash::FxHashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// An interrupt can spoil one reading of the two clocks, and hardly all of these.
const READINGS: usize = 3;

/// An engine sees a thread end before the last tracepoints of its exit fire. We wait this long for them.
const EXIT_PATIENCE: Duration = Duration::from_secs(1);

/// The engine's time and the kernel's, at one moment.
#[derive(Clone, Copy, Default)]
struct ClockPair {
    engine: u64,
    kernel: u64,
}

impl ClockPair {
    /// The reading that took the least time.
    fn read(clock: EngineClock) -> ClockPair {
        let mut best = (u64::MAX, ClockPair::default());
        for _ in 0..READINGS {
            let before = clock.now();
            let kernel = monotonic_nanos();
            let after = clock.now();
            let took = after.saturating_sub(before);
            if took < best.0 {
                best = (
                    took,
                    ClockPair {
                        engine: before.midpoint(after),
                        kernel,
                    },
                );
            }
        }
        best.1
    }
}

/// Turns the kernel's time into the engine's, along the line through two readings.
#[derive(Clone, Copy, Default)]
struct TimeConversion {
    first: ClockPair,
    latest: ClockPair,
}

impl TimeConversion {
    fn engine_nanos(self, kernel: u64) -> u64 {
        let TimeConversion { first, latest } = self;
        let mut rate = 1.0;
        if latest.kernel > first.kernel {
            rate = latest.engine.saturating_sub(first.engine) as f64
                / (latest.kernel - first.kernel) as f64;
        }
        let distance = kernel.wrapping_sub(latest.kernel) as i64;
        latest
            .engine
            .saturating_add_signed((distance as f64 * rate) as i64)
    }
}

/// An observer that passes everything on to another, and adds the kernel's events.
pub struct KernelMerger<'o> {
    inner: &'o mut dyn Observer,
    source: KernelSource,
    /// What the root of the target is to the kernel's probes.
    root: Following,
    clock: Option<EngineClock>,
    /// The thread of each task that has begun and not ended.
    threads: FxHashMap<TaskId, i32>,
    /// Threads that the engine has seen end, and that may still be on their way out of the kernel.
    exiting: Vec<i32>,
    times: TimeConversion,
}

impl<'o> KernelMerger<'o> {
    pub fn open(inner: &'o mut dyn Observer, target: &Target) -> Result<KernelMerger<'o>, Error> {
        let only_followed = target.root.is_some() || inner.needs().kernel_only_in_target;
        let root = match &target.root {
            _ if !target.names.is_empty() => Following::No,
            Some(Root::Command(_)) => Following::AfterExec,
            _ => Following::Yes,
        };
        let source = KernelSource::open(inner.kernel_probes(), only_followed)?;
        Ok(KernelMerger {
            inner,
            source,
            root,
            clock: None,
            threads: FxHashMap::default(),
            exiting: Vec::new(),
            times: TimeConversion::default(),
        })
    }

    /// Once the engine has let go: hands over the events that are left.
    pub fn finish(mut self) {
        let deadline = Instant::now() + EXIT_PATIENCE;
        while self.exiting.iter().any(|&tid| procfs::is_alive(tid)) && Instant::now() < deadline {
            std::thread::sleep(POLL);
        }
        self.read_clocks();
        let times = self.times;
        self.source
            .finish(|nanos| times.engine_nanos(nanos), self.inner);
    }

    fn read_clocks(&mut self) {
        if let Some(clock) = self.clock {
            self.times.latest = ClockPair::read(clock);
        }
    }

    fn deliver_up_to(&mut self, nanos: u64) {
        let times = self.times;
        self.source
            .deliver(nanos, |nanos| times.engine_nanos(nanos), self.inner);
    }

    fn catch_up(&mut self, nanos: u64) {
        self.read_clocks();
        self.deliver_up_to(nanos);
    }
}

impl Observer for KernelMerger<'_> {
    fn needs(&self) -> Needs {
        Needs {
            ordered: true,
            exact_time: true,
            ..self.inner.needs()
        }
    }

    fn use_clock(&mut self, clock: EngineClock) {
        let first = ClockPair::read(clock);
        self.clock = Some(clock);
        self.times = TimeConversion {
            first,
            latest: first,
        };
    }

    fn started(&mut self, root: Option<i32>, nanos: u64) {
        if let Some(pid) = root {
            self.source.follow(pid, self.root);
        }
        self.inner.started(root, nanos);
    }

    fn hits(&mut self, task: TaskId, batch: Batch<'_>) {
        self.read_clocks();
        // The batch is cut before each stamp.
        let mut unsent = batch.words;
        let mut rest = batch;
        loop {
            let before_record = rest.words;
            let nanos = match rest.next() {
                Some(Record::Stamp { nanos }) => nanos,
                Some(Record::Hit { .. }) => continue,
                None => break,
            };
            let words = &unsent[..unsent.len() - before_record.len()];
            if !words.is_empty() {
                self.inner.hits(task, Batch { words, ..batch });
            }
            unsent = before_record;
            self.deliver_up_to(nanos);
        }
        self.inner.hits(
            task,
            Batch {
                words: unsent,
                ..batch
            },
        );
    }

    fn stopped(&mut self, task: TaskId, batch: Batch<'_>, thread: &dyn Machine) {
        let mut records = batch;
        if let Some(Record::Stamp { nanos }) = records.next() {
            self.catch_up(nanos);
        }
        self.inner.stopped(task, batch, thread);
    }

    fn syscall(&mut self, task: TaskId, nanos: u64, call: &Syscall, thread: &dyn Machine) {
        self.catch_up(nanos);
        self.inner.syscall(task, nanos, call, thread);
    }

    fn sampled(&mut self, task: TaskId, nanos: u64, thread: &dyn Machine) {
        self.catch_up(nanos);
        self.inner.sampled(task, nanos, thread);
    }

    fn note(&mut self, task: TaskId, nanos: u64, note: Note) {
        match note {
            Note::Begin { tid, .. } => _ = self.threads.insert(task, tid),
            Note::End { how, .. } => {
                self.exiting.retain(|&tid| procfs::is_alive(tid));
                self.exiting.extend(
                    self.threads
                        .remove(&task)
                        .filter(|_| how != Ending::Detached),
                );
            }
            _ => {}
        }
        // A process that is caught by its name, or is one of several pids, is known only now.
        if let Note::Begin {
            pid, parent: None, ..
        } = note
        {
            self.source.follow(pid, Following::Yes);
            self.inner.note(task, nanos, note);
            return;
        }
        self.catch_up(nanos);
        self.inner.note(task, nanos, note);
    }

    fn tick(&mut self, nanos: u64) -> Option<u64> {
        self.catch_up(nanos);
        self.source.report_losses(self.inner);
        let next_poll = nanos + POLL.as_nanos() as u64;
        Some(
            self.inner
                .tick(nanos)
                .map_or(next_poll, |due| due.min(next_poll)),
        )
    }

    fn sites(&mut self, process: &Process, module: &Arc<Module>, bias: LoadBias) -> Arc<[Armed]> {
        // The process is stopped now, and may run before the note of its beginning comes.
        self.source.follow(process.pid, Following::Yes);
        self.inner.sites(process, module, bias)
    }

    fn script_request(
        &mut self,
        task: TaskId,
        interpreter: &'static dyn Interpreter,
        program: &Module,
    ) -> Option<ScriptRequest> {
        self.inner.script_request(task, interpreter, program)
    }

    fn sites_beside_script(&mut self, process: &Process, module: &Arc<Module>) -> Arc<[Armed]> {
        self.source.follow(process.pid, Following::Yes);
        self.inner.sites_beside_script(process, module)
    }

    fn script_messages(
        &mut self,
        task: TaskId,
        batch: ScriptBatch<'_>,
        files: &mut dyn ScriptFiles,
    ) -> u32 {
        self.inner.script_messages(task, batch, files)
    }

    fn plan(&mut self, site: SiteId) -> Arc<Plan> {
        self.inner.plan(site)
    }

    fn take_forced_change(&mut self) -> Option<ForcedChange> {
        self.inner.take_forced_change()
    }

    fn keep(&mut self, id: ContentId, contents: &[u8]) {
        self.inner.keep(id, contents);
    }

    fn is_done(&self) -> bool {
        self.inner.is_done()
    }
}
