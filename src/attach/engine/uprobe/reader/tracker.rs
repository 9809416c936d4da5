//! The processes that we follow, and what each record of the ring means for them.

use super::arming::{Armer, Occasion};
use super::events::EventSink;
use super::process::{FollowedProcess, RunningProgram, live_thread};
use super::repairs;
use super::system_wide::announce_module;
use crate::attach::engine::uprobe::channel::{Channel, ControlWord, FollowEntry};
use crate::attach::engine::uprobe::holder::{Holder, is_debugged, program_uses_ptrace};
use crate::attach::engine::uprobe::record::{RecordKind, RingRecord, ThreadIds};
use crate::attach::error::Error;
use crate::attach::target::catching::{Catcher, Described};
use crate::attach::target::context;
use crate::attach::target::stops::Stop;
use crate::base::{LoadBias, procfs, remark};
use crate::trace::note::{Birth, Ending, Note};
use crate::trace::raw::TaskId;
use std::collections::BTreeMap;
use tracing::{debug, trace};

/// What is left for the caller to do after a record.
#[must_use]
#[derive(PartialEq)]
pub enum AfterRecord {
    Nothing,
    /// A process that we were waiting for has begun to be traced.
    CountCatch,
}

pub struct ProcessTracker<'a> {
    pub channel: &'a Channel,
    /// `None` for system-wide probes, and once it has ended.
    pub holder: Option<Holder>,
    pub catcher: Catcher<'a>,
    pub armer: Armer<'a>,
    pub events: EventSink<'a>,
    /// By pid.
    pub processes: BTreeMap<i32, FollowedProcess>,
    /// Why we let go of processes that the user still wants traced.
    pub departure_reason: Option<String>,
}

impl ProcessTracker<'_> {
    /// From now on the kernel reports on the process. If ptrace is to be had, the holder keeps it
    /// from running ahead.
    pub fn follow(&mut self, pid: i32) -> Result<(), Error> {
        // The holder lets go of whatever stops without such an entry.
        let entry = FollowEntry {
            generation: 0,
            held: self.holder.is_some(),
        };
        self.channel
            .follow(pid, entry)
            .map_err(Error::system("follow one more process"))?;
        // The kernel reports all that becomes of these, such as an exec while they are being seized.
        let mut process = FollowedProcess::new(pid, procfs::live_threads(pid));
        let seized = self.holder.as_ref().map(|holder| holder.seize(pid));
        if process.threads.is_empty() {
            self.channel.unfollow(pid);
            return Err(Error::NoSuchProcess(pid));
        }
        debug!(pid, ?seized, "following");
        process.held = entry.held;
        process.debugged = is_debugged(pid);
        self.processes.insert(pid, process);
        if let Some(Err(error)) = seized {
            let why = match procfs::tracer_of(pid) {
                Some(tracer) => format!("process {tracer} traces it"),
                None => error.to_string(),
            };
            remark(format_args!(
                "process {pid} cannot be held ({why}), so its trace may have gaps"
            ));
            self.stop_holding(pid);
        }
        Ok(())
    }

    fn stop_holding(&mut self, pid: i32) {
        if let Some(process) = self.processes.get_mut(&pid) {
            process.held = false;
        }
        if let Some(mut entry) = self.channel.entry(pid) {
            entry.held = false;
            // The key is there, so the map cannot be too full for it.
            let _ = self.channel.follow(pid, entry);
        }
        if let Some(holder) = &self.holder {
            holder.release(pid);
        }
    }

    /// Makes tasks of a followed process's threads, unless they are, and tells what it runs.
    pub fn begin_process(&mut self, traced: Described, birth: Birth, name: String) {
        let pid = traced.about.pid;
        let Some(process) = self.processes.get_mut(&pid) else {
            return;
        };
        process.traced = Some(traced);
        let mut threads: Vec<_> = process.threads.iter_mut().collect();
        threads.sort_by_key(|(tid, _)| **tid != pid);
        for (index, (&tid, task)) in threads.into_iter().enumerate() {
            let is_first = index == 0;
            let name = if is_first {
                name.clone()
            } else {
                procfs::name(tid)
            };
            let ids = ThreadIds { pid, tid };
            let task =
                *task.get_or_insert_with(|| self.events.begin_task(ids, None, birth, name.clone()));
            if is_first {
                let context = Box::new(context::capture(pid));
                self.events.note(task, Note::Exec { name, context });
            }
        }
    }

    /// Brings a process's modules and links up to date.
    pub fn update_modules(&mut self, pid: i32, occasion: Occasion) {
        let Some(process) = self.processes.get_mut(&pid) else {
            return;
        };
        self.armer.update(process, occasion, &mut self.events);
        if occasion == Occasion::Attach {
            repairs::audit(&mut self.armer.linker, process, &mut self.events);
        }
        if process.held && process.program.uses_ptrace {
            debug!(pid, "no longer held: it may use ptrace itself");
            self.stop_holding(pid);
        }
    }

    pub fn handle(&mut self, record: &RingRecord<'_>) -> AfterRecord {
        let RingRecord { kind, ids, .. } = *record;
        trace!(?kind, ?ids, "record");
        self.events.advance_to(record.nanos);
        let is_system_wide = self.armer.linker.is_system_wide();
        if is_system_wide && !self.processes.contains_key(&ids.pid) {
            match kind {
                RecordKind::Found => self.found(ids, record.name()),
                // Its `Found` did not fit into the ring.
                RecordKind::Hits | RecordKind::ModulesHook => {
                    self.found(ids, procfs::name(ids.pid))
                }
                _ => {}
            }
        }
        let task = match kind {
            RecordKind::Exec | RecordKind::Exit | RecordKind::Exiting => self.known_task(ids),
            _ => self.task(ids),
        };
        if let Some(task) = task {
            self.events.lost_hits(task, record.lost);
        }
        match (kind, task) {
            (RecordKind::Hits | RecordKind::ModulesHook | RecordKind::EndHook, Some(task)) => {
                self.hits(task, record)
            }
            (RecordKind::Signal, Some(task)) => self.signal(task, record),
            (RecordKind::StrayTrap, Some(task)) => self.stray_trap(task, record),
            (RecordKind::Spawn, _) => self.spawn(task, record),
            (RecordKind::Exec, _) => return self.exec(ids.pid, record.name()),
            (RecordKind::Exiting, _) => self.exiting(ids.pid, record.detail != 0),
            (RecordKind::Exit, _) => match Stop::decode(record.detail as i32) {
                Stop::Ended(how) => self.end_thread(ids, how),
                _ => self.end_thread(ids, Ending::Detached),
            },
            (RecordKind::Found, _) | (_, None) => {}
        }
        AfterRecord::Nothing
    }

    fn known_task(&self, ids: ThreadIds) -> Option<TaskId> {
        *self.processes.get(&ids.pid)?.threads.get(&ids.tid)?
    }

    /// Begins a task for a thread of a traced process, if we have not heard of it.
    fn task(&mut self, ids: ThreadIds) -> Option<TaskId> {
        let process = self.processes.get_mut(&ids.pid)?;
        if let Some(&Some(task)) = process.threads.get(&ids.tid) {
            return Some(task);
        }
        process.traced.as_ref()?;
        let name = procfs::name(ids.tid);
        let task = self.events.begin_task(ids, None, Birth::Attached, name);
        process.threads.insert(ids.tid, Some(task));
        Some(task)
    }

    /// Begins to trace a process that has come to a system-wide site.
    fn found(&mut self, ids: ThreadIds, name: String) {
        let traced = self.catcher.describe(ids.pid, live_thread(ids.pid));
        let tids = procfs::threads(ids.pid).into_iter().chain([ids.tid]);
        self.processes
            .insert(ids.pid, FollowedProcess::new(ids.pid, tids));
        self.begin_process(traced, Birth::Attached, name);
    }

    fn hits(&mut self, task: TaskId, record: &RingRecord<'_>) {
        let pid = record.ids.pid;
        let set = record.probe_set;
        if self.armer.linker.is_system_wide() {
            if let Some(process) = self.processes.get_mut(&pid) {
                let bias = LoadBias(record.detail);
                announce_module(process, set, bias, &mut self.armer, &mut self.events);
            }
            self.events.hits(task, record.body);
            return;
        }
        self.events.hits(task, record.body);
        match record.kind {
            RecordKind::ModulesHook => self.update_modules(pid, Occasion::Hook(set)),
            RecordKind::EndHook => self.audit_before_end(pid),
            _ => {}
        }
    }

    fn signal(&mut self, task: TaskId, record: &RingRecord<'_>) {
        use libc::{SIGBUS, SIGFPE, SIGILL, SIGSEGV};
        let &[pc, code, addr] = record.body else {
            return;
        };
        let number = record.detail as i32;
        // A positive code means that the kernel raised it, and no process sent it.
        let is_fault = code as i32 > 0 && [SIGSEGV, SIGBUS, SIGILL, SIGFPE].contains(&number);
        let signal = Note::Signal {
            number,
            pc,
            fault_addr: if is_fault { Some(addr) } else { None },
            handled: false,
        };
        self.events.note(task, signal);
    }

    fn stray_trap(&mut self, task: TaskId, record: &RingRecord<'_>) {
        if let Some(process) = self.processes.get_mut(&record.ids.pid) {
            repairs::stray_trap(
                &mut self.armer.linker,
                process,
                task,
                record.detail,
                &mut self.events,
            );
        }
    }

    /// `parent_task` is `None` if the parent is not traced.
    fn spawn(&mut self, parent_task: Option<TaskId>, record: &RingRecord<'_>) {
        let ids = ThreadIds::from_word(record.detail);
        // We may have come upon it in `/proc` before we read this.
        if let Some(known) = self.processes.get(&ids.pid)
            && known.threads.contains_key(&ids.tid)
        {
            return;
        }
        let Some(parent) = self.processes.get_mut(&record.ids.pid) else {
            self.channel.unfollow(ids.pid);
            return;
        };
        let is_thread = ids.pid == parent.pid;
        let birth = if is_thread {
            Birth::Thread
        } else {
            Birth::Fork
        };
        let mut task = None;
        if parent_task.is_some() {
            task = Some(
                self.events
                    .begin_task(ids, parent_task, birth, record.name()),
            );
        }
        if is_thread {
            parent.threads.insert(ids.tid, task);
            return;
        }
        debug!(parent = parent.pid, child = ids.pid, "fork");
        let mut child = parent.forked(ids.pid);
        child.threads.insert(ids.tid, task);
        // It was forked just before its parent was seized, or with `CLONE_UNTRACED`.
        let has_escaped = child.held
            && procfs::tracer_of(ids.pid) != self.holder.as_ref().map(Holder::pid)
            && procfs::is_alive(ids.pid);
        child.held &= !has_escaped;
        self.armer.arm_child(&mut child, parent, &mut self.events);
        self.processes.insert(ids.pid, child);
        if has_escaped {
            self.stop_holding(ids.pid);
        }
    }

    /// The other threads have ended by now, and the one that is left has taken the process's number.
    fn exec(&mut self, pid: i32, name: String) -> AfterRecord {
        let Some(process) = self.processes.get_mut(&pid) else {
            return AfterRecord::Nothing;
        };
        self.armer.release_all_links(process);
        process.program = RunningProgram::default();
        // A debugger's child asks to be traced just before its exec.
        process.debugged = !process.held && is_debugged(pid);
        let task = process.threads.values().next_back().copied().flatten();
        process.threads = BTreeMap::from([(pid, task)]);
        let Some(traced) = self.catcher.after_exec(pid, process.traced.as_ref()) else {
            self.pass_over(pid, task);
            return AfterRecord::Nothing;
        };
        self.begin_process(traced, Birth::Caught, name);
        self.update_modules(pid, Occasion::Start);
        match task {
            None => AfterRecord::CountCatch,
            Some(_) => AfterRecord::Nothing,
        }
    }

    /// For a process that has just run a program that is not to be traced.
    fn pass_over(&mut self, pid: i32, task: Option<TaskId>) {
        if !self.catcher.keeps_following() {
            self.drop_process(pid);
            return;
        }
        if let Some(task) = task {
            let how = Ending::Detached;
            self.events.note(task, Note::End { how, last: true });
        }
        let Some(process) = self.processes.get_mut(&pid) else {
            return;
        };
        process.traced = None;
        process.threads.insert(pid, None);
        if process.held && program_uses_ptrace(pid) {
            debug!(pid, "no longer held: it may use ptrace itself");
            self.stop_holding(pid);
        }
    }

    /// The process's first thread is held at its exit, and its memory is still there.
    fn exiting(&mut self, pid: i32, others_end_too: bool) {
        let Some(process) = self.processes.get(&pid) else {
            return;
        };
        if process.traced.is_none() || (!others_end_too && process.threads.len() > 1) {
            return;
        }
        self.audit_before_end(pid);
        if let Some(process) = self.processes.get_mut(&pid) {
            self.armer.release_all_links(process);
        }
    }

    /// The last look at the memory of a program that is about to end.
    fn audit_before_end(&mut self, pid: i32) {
        let Some(process) = self.processes.get_mut(&pid) else {
            return;
        };
        repairs::audit(&mut self.armer.linker, process, &mut self.events);
        let is_last_chance = !process.may_be_loading();
        self.armer
            .find_unannounced_modules(process, is_last_chance, &mut self.events);
    }

    fn end_thread(&mut self, ids: ThreadIds, how: Ending) {
        let Some(process) = self.processes.get_mut(&ids.pid) else {
            return;
        };
        let Some(task) = process.threads.remove(&ids.tid) else {
            return;
        };
        let last = process.threads.is_empty();
        if let Some(task) = task {
            self.events.lost_hits(task, self.channel.take_lost(ids.tid));
            if let (Some(reason), Ending::Detached) = (&self.departure_reason, how) {
                self.events.gap(task, reason);
            }
            self.events.note(task, Note::End { how, last });
        }
        if last {
            debug!(pid = ids.pid, ?how, "no longer followed");
            self.channel.unfollow(ids.pid);
            self.armer.release_all_links(process);
            self.processes.remove(&ids.pid);
        }
    }

    /// Ends the tasks of a process that runs on, or whose end we have missed.
    pub fn drop_process(&mut self, pid: i32) {
        let Some(process) = self.processes.get(&pid) else {
            return;
        };
        let tids: Vec<i32> = process.threads.keys().copied().collect();
        for tid in tids {
            self.end_thread(ThreadIds { pid, tid }, Ending::Detached);
        }
    }

    /// If the holder has died, goes on without it.
    pub fn check_holder(&mut self) {
        if self.holder.take_if(|holder| !holder.is_alive()).is_none() {
            return;
        }
        self.channel.set(ControlWord::HolderIsGone, 1);
        self.events.tally.warn(
            "the helper that holds threads was killed, so events after a fork or exec may be missing"
                .into(),
        );
        for process in self.processes.values_mut() {
            process.held = false;
        }
    }

    /// Looks in each traced process for what no record tells us.
    pub fn audit_all(&mut self) {
        if self.armer.linker.is_system_wide() {
            return;
        }
        for process in self.processes.values_mut() {
            if process.traced.is_none() {
                continue;
            }
            repairs::audit(&mut self.armer.linker, process, &mut self.events);
            // A process under a debugger has no loader hook to wait for.
            if process.debugged {
                self.armer.update(process, Occasion::Poll, &mut self.events);
            } else {
                self.armer
                    .find_unannounced_modules(process, false, &mut self.events);
            }
            self.armer.release_unused_links(process);
        }
    }
}
