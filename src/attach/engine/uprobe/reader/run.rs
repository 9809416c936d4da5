//! One run of the engine: setting up, the loop, and letting go.

use super::arming::Armer;
use super::events::EventSink;
use super::linker::{HitFilter, Linker};
use super::overhead::{self, Departure};
use super::tracker::{AfterRecord, ProcessTracker};
use super::{repairs, system_wide};
use crate::attach::engine::uprobe::channel::{Channel, ControlWord};
use crate::attach::engine::uprobe::choice::is_system_wide;
use crate::attach::engine::uprobe::holder::Holder;
use crate::attach::engine::uprobe::programs;
use crate::attach::engine::uprobe::record::RingRecord;
use crate::attach::engine::uprobe::trial::CapableKernel;
use crate::attach::error::Error;
use crate::attach::front;
use crate::attach::overhead::{Handover, ProbeCosts};
use crate::attach::run::{Options, TraceOutcome};
use crate::attach::sys::ptrace;
use crate::attach::target::catching::{Catcher, Catching};
use crate::attach::target::launch::Launched;
use crate::attach::target::stops::Stop;
use crate::attach::target::wait::Seizer;
use crate::base::monotonic_nanos;
use crate::base::procfs;
use crate::dwarf::Loader;
use crate::probe::{Observer, Root, Target};
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

/// Hits do not wake us, so this is how long they may lie in the ring.
const LONGEST_SLEEP: Duration = Duration::from_millis(10);
/// How often we look whether the command has become ours to reap, once all its threads have ended.
const REAP_POLL: Duration = Duration::from_micros(200);
/// How often we look for what the kernel could not tell us.
const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// With many processes or sites, the checks are spaced so that they take one part in this many of
/// our time.
const CHECK_SHARE: u32 = 20;
/// The most that is read between two looks at whether we should stop.
const BYTES_AT_ONCE: u64 = 256 << 10;
/// How long a thread that has just run a copy of a trap is given to report it to the holder.
const STRAY_TRAP_DELAY: Duration = Duration::from_millis(100);

struct RingReader<'a> {
    target: &'a Target,
    channel: &'a Channel,
    tracker: ProcessTracker<'a>,
    command: Option<Launched>,
    /// Those at the tracepoints, and those of system-wide probes.
    global_links: Vec<OwnedFd>,
    departure: Option<Departure>,
}

pub enum UprobesEnded {
    ForGood(TraceOutcome),
    TooExpensive(Handover),
}

/// Traces as `attach::trace` says.
pub fn trace(
    kernel: CapableKernel,
    options: &Options,
    loader: &Loader,
    observer: &mut dyn Observer,
) -> Result<UprobesEnded, Error> {
    let target = &options.target;
    // First, so that it inherits nothing that we set up for ourselves.
    let command = match &target.root {
        Some(Root::Command(words)) => Some(Launched::hold(words, options.user.as_deref())?),
        _ => None,
    };
    front::leave_terminal();
    let channel = Channel::new(kernel.layout).map_err(Error::system("set up BPF maps"))?;
    let mut holder = None;
    let mut filter = HitFilter::Followed;
    if is_system_wide(target) {
        let names = system_wide::name_filter(&target.execnames);
        filter = HitFilter::Everyone(names.map_err(Error::system("set up BPF maps"))?);
    } else {
        holder = Some(Holder::start(&channel).map_err(Error::system("start a helper"))?);
    }
    let global_links = programs::attach_tracepoints(&channel, !is_system_wide(target))
        .map_err(Error::system("attach to the kernel's tracepoints"))?;
    let linker = Linker::new(&channel, filter, options.verbose);
    let mut tracker = ProcessTracker {
        channel: &channel,
        holder,
        catcher: Catcher::new(target),
        armer: Armer::new(&channel, loader, linker, command.is_some()),
        events: EventSink::new(observer),
        processes: BTreeMap::new(),
        departure_reason: None,
    };
    tracker.events.costs = ProbeCosts::of_run(options);
    let mut reader = RingReader {
        target,
        channel: &channel,
        tracker,
        command,
        global_links,
        departure: None,
    };
    let ran = catch_unwind(AssertUnwindSafe(|| {
        reader.start()?;
        reader.run()
    }));
    reader.let_go();
    ran.unwrap_or(Err(Error::Panicked))?;
    reader.finish()
}

impl RingReader<'_> {
    /// Gets hold of the target: starts it, attaches to it, waits for it, or probes everywhere.
    fn start(&mut self) -> Result<(), Error> {
        let tracker = &mut self.tracker;
        let root = match &self.target.root {
            Some(Root::Pids(pids)) => pids.first().copied(),
            _ => self.command.as_ref().map(|command| command.pid),
        };
        tracker.catcher.watch(Seizer::OtherProcess)?;
        let nanos = tracker.events.timebase.nanos(monotonic_nanos());
        tracker.events.observer.started(root, nanos);
        if let Some(command) = &self.command {
            tracker.follow(command.pid)?;
            command.release();
        } else if is_system_wide(self.target) {
            let links = system_wide::probe_everywhere(
                self.target,
                &mut tracker.armer,
                &mut tracker.events,
            )?;
            self.global_links.extend(links);
        } else {
            tracker.get_ready()?;
        }
        Ok(())
    }

    fn run(&mut self) -> Result<(), Error> {
        let ring = &self.channel.ring;
        // The ring itself counts as readable whenever it is not empty, which would have us read
        // hits one by one. An edge comes only with a record that asks to wake us.
        let wake_ups =
            Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(Error::system("watch the ring"))?;
        let edges = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0);
        wake_ups
            .add(&ring.map, edges)
            .map_err(Error::system("watch the ring"))?;
        let mut next_check = Instant::now() + CHECK_INTERVAL;
        while !front::stop_requested()
            && !self.tracker.events.observer.is_done()
            && !self.is_finished()
            && self.departure.is_none()
        {
            let started = monotonic_nanos();
            let end = ring.produced();
            self.read_up_to(end.min(ring.consumed() + BYTES_AT_ONCE));
            let has_caught_up = ring.consumed() >= end;
            if has_caught_up {
                self.tracker.events.advance_to(started);
                self.recover_from_stall();
            }
            if Instant::now() >= next_check {
                let took = self.check_processes();
                next_check = Instant::now() + CHECK_INTERVAL.max(took * CHECK_SHARE);
            }
            self.tracker.meet_candidates();
            self.reap_command();
            self.departure = overhead::review(&mut self.tracker);
            let until_due = self.tracker.events.tick();
            if has_caught_up && !self.is_finished() {
                self.sleep(&wake_ups, until_due);
            }
        }
        for process in self.tracker.processes.values_mut() {
            repairs::audit(
                &mut self.tracker.armer.linker,
                process,
                &mut self.tracker.events,
            );
        }
        Ok(())
    }

    fn read_up_to(&mut self, position: u64) {
        let ring = &self.channel.ring;
        let mut words = Vec::new();
        while ring.consumed() < position {
            let Some(next) = ring.peek(&mut words) else {
                // The kernel is in the middle of copying the record.
                std::thread::yield_now();
                continue;
            };
            if self.tracker.handle(&RingRecord::decode(&words)) == AfterRecord::CountCatch {
                self.tracker.count_catch();
            }
            ring.consume(next);
        }
    }

    fn read_all(&mut self) {
        self.read_up_to(self.channel.ring.produced());
    }

    /// Threads may be held again once all that happened without a wait has been read.
    fn recover_from_stall(&mut self) {
        if self.channel.is_set(ControlWord::Stalled) {
            tracing::debug!("a thread could not wait for the reader any longer");
            self.read_all();
            self.channel.set(ControlWord::Stalled, 0);
        }
    }

    /// Looks for what the kernel could not tell us. Returns how long the looking took.
    fn check_processes(&mut self) -> Duration {
        self.tracker.check_holder();
        let mut gone: Vec<i32> = self.tracker.processes.keys().copied().collect();
        gone.retain(|&pid| has_ended(pid));
        // Their ends are in the ring, unless they were under way when we attached.
        self.read_all();
        for pid in gone {
            self.tracker.drop_process(pid);
        }
        let start = Instant::now();
        self.tracker.audit_all();
        start.elapsed()
    }

    fn sleep(&self, wake_ups: &Epoll, until_due: Option<Duration>) {
        let mut limit = until_due.unwrap_or(LONGEST_SLEEP).min(LONGEST_SLEEP);
        if self.tracker.processes.is_empty() && self.command.is_some() {
            limit = limit.min(REAP_POLL);
        }
        let mut fds = vec![PollFd::new(wake_ups.0.as_fd(), PollFlags::POLLIN)];
        if let Some(watcher) = &self.tracker.catcher.watcher {
            limit = limit.min(watcher.interval());
            fds.extend(watcher.fd().map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
        }
        // An interruption only shortens the sleep.
        let _ = ppoll(&mut fds, Some(limit.into()), None);
        let _ = wake_ups.wait(&mut [EpollEvent::empty()], 0u8);
    }

    fn is_finished(&self) -> bool {
        let processes = &self.tracker.processes;
        if !self.tracker.catcher.wants_more() {
            return processes.values().all(|process| process.traced.is_none());
        }
        let command_runs = self.command.as_ref().is_some_and(Launched::is_running);
        processes.is_empty() && self.target.root.is_some() && !command_runs
    }

    fn reap_command(&mut self) {
        if let Some(command) = &mut self.command
            && command.is_running()
            && let Ok(Some((_, status))) = ptrace::wait(command.pid, false)
            && let Stop::Ended(how) = Stop::decode(status)
        {
            command.ending = how;
        }
    }

    /// Frees the target. Nothing here involves the observer, which may be what failed.
    fn let_go(&mut self) {
        tracing::debug!("letting go");
        let tracker = &mut self.tracker;
        self.channel.set(ControlWord::Stopped, 1);
        tracker.catcher.watcher = None;
        let linker = &mut tracker.armer.linker;
        for process in tracker.processes.values_mut() {
            linker.release(std::mem::take(&mut process.program.links));
        }
        for link in self.global_links.drain(..) {
            linker.close(link);
        }
        linker.wait_for_closes();
        // No trap can be copied any more. The holder stays until the copies are gone too.
        let mut any_copies = false;
        for process in tracker.processes.values() {
            any_copies |= repairs::remove_all_copies(linker, process, &mut tracker.events);
        }
        if any_copies {
            std::thread::sleep(STRAY_TRAP_DELAY);
        }
        tracker.holder = None;
    }

    fn finish(mut self) -> Result<UprobesEnded, Error> {
        self.read_all();
        self.reap_command();
        let mut tracker = self.tracker;
        tracker.events.advance_to(monotonic_nanos());
        let elsewhere = self.channel.get(ControlWord::LostElsewhere);
        if elsewhere > 0 {
            tracker.events.tally.warn(format!(
                "{elsewhere} more hits were lost, in threads that could not be told apart"
            ));
        }
        let pids: Vec<i32> = tracker.processes.keys().copied().collect();
        let mut traced = pids.clone();
        traced.retain(|pid| tracker.processes[pid].traced.is_some());
        for pid in pids {
            tracker.drop_process(pid);
        }
        tracker.events.flush();
        if self.departure == Some(Departure::ToRewrite) && !front::stop_requested() {
            let elapsed = Duration::from_nanos(tracker.events.timebase.nanos(monotonic_nanos()));
            return Ok(UprobesEnded::TooExpensive(Handover {
                began: Instant::now() - elapsed,
                pids: traced,
                task_numbers: tracker.events.task_numbers,
                tally: tracker.events.tally,
            }));
        }
        let mut service = tracker.events.tally.into_service(false);
        service.engines = vec!["uprobe".to_owned()];
        TraceOutcome::conclude(self.command, service).map(UprobesEnded::ForGood)
    }
}

/// Only what can be read counts, since `/proc` also shows nothing when we have no descriptor left.
fn has_ended(pid: i32) -> bool {
    if !procfs::path(pid, "").exists() {
        return true;
    }
    !procfs::threads(pid).is_empty() && procfs::live_threads(pid).next().is_none()
}
