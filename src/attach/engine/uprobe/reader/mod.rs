//! The engine's loop: reads the ring, tells the observer, and keeps each process's links up to date.
//!
//! A record is given back to the ring only when all that follows from it has been done, because the reader's position
//! is what waiting threads wait for.

mod arming;
mod records;
mod targets;

use super::bpf::{Map, MapKind};
use super::channel::{Channel, Shared};
use super::holder::Holder;
use super::image::{Closer, Image};
use super::{Kernel, life};
use crate::attach::sys::{process, ptrace};
use crate::attach::tally::Tally;
use crate::attach::target::catching::{Catcher, Catching};
use crate::attach::target::launch::Launched;
use crate::attach::target::modules::Mapped;
use crate::attach::target::stops::Stop;
use crate::attach::target::wait::Watcher;
use crate::attach::{Error, Options, Outcome, front};
use crate::base::procfs;
use crate::dwarf::Loader;
use crate::probe::{self, Observer, Root};
use crate::trace::note::{Ending, Note};
use crate::trace::raw::{Batch, TaskId, Timebase};
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

/// Hits don't wake us, so this is how long they may lie in the ring.
const LONGEST_SLEEP: Duration = Duration::from_millis(10);
/// How often we look for what the kernel could not tell us.
const ROUND: Duration = Duration::from_millis(100);
/// Of records read between two looks at whether we should stop.
const TURN_BYTES: u64 = 256 << 10;

struct Reader<'a> {
    options: &'a Options,
    loader: &'a Loader,
    observer: &'a mut dyn Observer,
    channel: &'a Channel,
    holder: Option<Holder>,
    /// For system-wide probes: the names that pass the kernel's filter.
    execnames: Option<Map>,
    system_links: Vec<OwnedFd>,
    images: Vec<Image>,
    closer: Closer,
    processes: BTreeMap<i32, Process>,
    generations: u32,
    tasks_begun: u32,
    catcher: Catcher<'a>,
    command: Option<(Launched, Ending)>,
    tally: Tally,
    timebase: Timebase,
    /// The time of the latest event. Two threads can read the clock in one order and write in the other.
    ticks: u64,
    /// Hits of one task that have not been handed over yet.
    batch: (TaskId, Vec<u64>),
}

/// A process in the kernel's map of followed ones.
#[derive(Default)]
struct Process {
    /// `None` for one that we follow only to see what it starts.
    about: Option<probe::Process>,
    /// By tid. Those of a traced process have tasks.
    threads: BTreeMap<i32, Option<TaskId>>,
    held: bool,
    /// Another tracer has it, whose own breakpoint is where our hook in the dynamic loader would go.
    debugged: bool,
    /// It runs a `#!` script, which keeps its names across an exec.
    is_script: bool,
    modules: Vec<Mapped>,
    generation: u32,
    /// By the index of the image.
    links: BTreeMap<usize, Option<OwnedFd>>,
}

pub fn trace(
    kernel: Kernel,
    options: &Options,
    loader: &Loader,
    observer: &mut dyn Observer,
) -> Result<Outcome, Error> {
    let target = &options.target;
    // First, so that it inherits nothing that we set up for ourselves.
    let command = match &target.root {
        Some(Root::Command(words)) => Some((
            Launched::hold(words, options.user.as_deref())?,
            Ending::Detached,
        )),
        _ => None,
    };
    front::leave_terminal();
    let channel = Channel::new(kernel.layout).map_err(Error::system("set up BPF maps"))?;
    let system_wide = target.root.is_none() && target.names.is_empty();
    let holder = (!system_wide)
        .then(|| Holder::start(&channel))
        .transpose()
        .map_err(Error::system("start a helper"))?;
    let reports = life::attach(&channel, !system_wide)
        .map_err(Error::system("attach to the kernel's tracepoints"))?;
    let execnames =
        (system_wide && !target.execnames.is_empty()).then(|| name_filter(&target.execnames));
    let origin = now();
    let mut reader = Reader {
        options,
        loader,
        observer,
        channel: &channel,
        holder,
        execnames: execnames
            .transpose()
            .map_err(Error::system("set up BPF maps"))?,
        system_links: Vec::new(),
        images: Vec::new(),
        closer: Closer::default(),
        processes: BTreeMap::new(),
        generations: 0,
        tasks_begun: 0,
        catcher: Catcher::new(target),
        command,
        tally: Tally::default(),
        timebase: Timebase {
            origin,
            nanos_per_tick: 1 << 32,
        },
        ticks: origin,
        batch: (TaskId(0), Vec::new()),
    };
    reader.set_patience(false);
    let ran = catch_unwind(AssertUnwindSafe(|| {
        reader.start().and_then(|()| reader.run())
    }));
    reader.let_go(reports);
    ran.unwrap_or(Err(Error::Panicked))?;
    reader.finish()
}

/// On the clock that BPF reads.
fn now() -> u64 {
    nix::time::ClockId::CLOCK_MONOTONIC
        .now()
        .map_or(0, |time| Duration::from(time).as_nanos() as u64)
}

fn name_filter(names: &[String]) -> std::io::Result<Map> {
    const BYTES: usize = life::NAME_BYTES as usize;
    let map = Map::new(MapKind::Hash, BYTES, 8, names.len())?;
    // The kernel's name for a thread is never longer, so no thread could pass under such a name.
    for name in names.iter().filter(|name| name.len() < BYTES) {
        let mut key = [0; BYTES];
        key[..name.len()].copy_from_slice(name.as_bytes());
        map.insert(&key, &[0; 8])?;
    }
    Ok(map)
}

impl Reader<'_> {
    fn run(&mut self) -> Result<(), Error> {
        // The ring itself counts as readable whenever it isn't empty, which would have us read hits one by one.
        let woken =
            Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(Error::system("watch the ring"))?;
        let edges = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0);
        woken
            .add(&self.channel.ring.map, edges)
            .map_err(Error::system("watch the ring"))?;
        let mut last_round = Instant::now();
        while !front::stop_requested() && !self.observer.is_done() && !self.is_finished() {
            let before = now();
            let ring = &self.channel.ring;
            let end = ring.produced();
            self.read_up_to(end.min(ring.consumed() + TURN_BYTES));
            let caught_up = ring.consumed() >= end;
            if caught_up {
                self.ticks = self.ticks.max(before);
                self.recover_from_stall();
                if last_round.elapsed() >= ROUND {
                    last_round = Instant::now();
                    self.make_round();
                }
            }
            self.meet_candidates();
            self.hand_over();
            self.reap_command();
            let due = self.observer.tick(self.timebase.nanos(self.ticks));
            if caught_up && !self.is_finished() {
                self.sleep(&woken, due);
            }
        }
        Ok(())
    }

    fn sleep(&self, woken: &Epoll, due: Option<u64>) {
        let until_due =
            due.map(|due| Duration::from_nanos(due.saturating_sub(self.timebase.nanos(now()))));
        // All have ended, and the command is about to become ours to reap.
        let reaping = (self.processes.is_empty() && self.command.is_some())
            .then_some(Duration::from_micros(200));
        let limits = [
            until_due,
            reaping,
            self.catcher.watcher.as_ref().map(Watcher::interval),
        ];
        let limit = limits
            .into_iter()
            .flatten()
            .fold(LONGEST_SLEEP, Duration::min);
        let fds = [
            Some(woken.0.as_fd()),
            self.catcher.watcher.as_ref().and_then(Watcher::fd),
        ]
        .into_iter()
        .flatten();
        // An interruption only shortens the sleep.
        let _ = ppoll(
            &mut fds
                .map(|fd| PollFd::new(fd, PollFlags::POLLIN))
                .collect::<Vec<_>>(),
            Some(limit.into()),
            None,
        );
        let _ = woken.wait(&mut [EpollEvent::empty()], 0u8);
    }

    fn is_finished(&self) -> bool {
        if !self.catcher.wants_more() {
            return self
                .processes
                .values()
                .all(|process| process.about.is_none());
        }
        let command_runs = matches!(self.command, Some((_, Ending::Detached)));
        self.processes.is_empty() && self.options.target.root.is_some() && !command_runs
    }

    fn is_system_wide(&self) -> bool {
        self.options.target.root.is_none() && self.options.target.names.is_empty()
    }

    /// A command of ours may wait for ever, as it would for a full pipe. Anyone else's process has work to do.
    fn set_patience(&self, arming: bool) {
        let seconds = if arming { 30 } else { 2 };
        let nanos = if self.command.is_some() {
            u64::MAX
        } else {
            seconds * 1_000_000_000
        };
        self.channel.shared(Shared::Patience).store(nanos, SeqCst);
    }

    /// Threads may be held again, once all that happened without a wait has been read.
    fn recover_from_stall(&mut self) {
        let stalled = self.channel.shared(Shared::Stalled);
        if stalled.load(SeqCst) != 0 {
            self.read_up_to(self.channel.ring.produced());
            stalled.store(0, SeqCst);
        }
    }

    fn make_round(&mut self) {
        if self
            .holder
            .as_ref()
            .is_some_and(|holder| !holder.is_alive())
        {
            self.tally
                .warn("the helper that holds threads was killed, so events after a fork or exec may be missing".into());
            self.processes
                .values_mut()
                .for_each(|process| process.held = false);
        }
        let is_gone = |pid: i32| procfs::live_threads(pid).next().is_none();
        let gone: Vec<i32> = self
            .processes
            .keys()
            .copied()
            .filter(|&pid| is_gone(pid))
            .collect();
        // Their ends are in the ring, unless they were under way when we attached.
        self.read_up_to(self.channel.ring.produced());
        gone.into_iter().for_each(|pid| self.drop_process(pid));
        let unhooked = self
            .processes
            .iter()
            .filter(|(_, process)| process.debugged && process.about.is_some());
        for pid in unhooked.map(|(&pid, _)| pid).collect::<Vec<_>>() {
            self.update_modules(pid, arming::Occasion::Round);
        }
    }

    fn reap_command(&mut self) {
        if let Some((launched, ending @ Ending::Detached)) = &mut self.command
            && let Ok(Some((_, status))) = ptrace::wait(launched.pid, false)
            && let Stop::Ended(how) = Stop::decode(status)
        {
            *ending = how;
        }
    }

    fn note(&mut self, task: TaskId, note: Note) {
        self.hand_over();
        self.observer
            .note(task, self.timebase.nanos(self.ticks), note);
    }

    fn hand_over(&mut self) {
        let (task, words) = &mut self.batch;
        if !words.is_empty() {
            self.observer.hits(
                *task,
                Batch {
                    words,
                    timebase: self.timebase,
                },
            );
            words.clear();
        }
    }

    /// Frees the target. Nothing here involves the observer, which may be what failed.
    fn let_go(&mut self, reports: Vec<OwnedFd>) {
        self.channel.shared(Shared::Stopped).store(1, SeqCst);
        (self.catcher.watcher, self.holder) = (None, None);
        let links = self
            .processes
            .values_mut()
            .flat_map(|process| process.links.values_mut().filter_map(Option::take));
        links
            .chain(self.system_links.drain(..))
            .chain(reports)
            .for_each(|link| self.closer.close(link));
        self.closer.wait();
    }

    fn finish(mut self) -> Result<Outcome, Error> {
        self.read_up_to(self.channel.ring.produced());
        self.ticks = self.ticks.max(now());
        let elsewhere = self.channel.shared(Shared::LostElsewhere).load(SeqCst);
        if elsewhere > 0 {
            self.tally.warn(format!(
                "{elsewhere} more hits were lost, in threads that could not be told apart"
            ));
        }
        for pid in self.processes.keys().copied().collect::<Vec<_>>() {
            self.drop_process(pid);
        }
        self.hand_over();
        self.reap_command();
        let (command, command_pid) = self
            .command
            .as_ref()
            .map(|(launched, ending)| (*ending, launched.pid))
            .unzip();
        if let Some((launched, Ending::Exited(_))) = self.command {
            launched.check()?;
        }
        let mut service = self.tally.into_service(false);
        service.engines = vec!["uprobe".to_owned()];
        Ok(Outcome {
            command,
            command_pid,
            interrupted: process::stop_signal(),
            service,
        })
    }
}
