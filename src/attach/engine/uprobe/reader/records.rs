//! Turning the ring's records into hits and notes.

use super::arming::{Occasion, unarmed_gap};
use super::{Process, Reader};
use crate::attach::engine::uprobe::channel::{Kind, header};
use crate::attach::target::catching::Catching;
use crate::attach::target::context;
use crate::attach::target::stops::Stop;
use crate::base::LoadBias;
use crate::base::procfs;
use crate::probe;
use crate::trace::note::{Birth, Ending, Note};
use crate::trace::raw::{STAMP, TaskId};

const BATCH_WORDS: usize = 8 << 10;

#[derive(Clone, Copy)]
struct Ids {
    pid: i32,
    tid: i32,
}

impl From<u64> for Ids {
    fn from(word: u64) -> Ids {
        Ids {
            pid: (word >> 32) as i32,
            tid: word as i32,
        }
    }
}

fn name_in(words: &[u64]) -> String {
    let bytes: Vec<u8> = words
        .iter()
        .flat_map(|word| word.to_le_bytes())
        .take_while(|&byte| byte != 0)
        .collect();
    String::from_utf8_lossy(&bytes).into_owned()
}

impl Reader<'_> {
    pub(super) fn read_up_to(&mut self, position: u64) {
        let (ring, mut record) = (&self.channel.ring, Vec::new());
        while ring.consumed() < position {
            match ring.peek(&mut record) {
                Some(next) => {
                    self.record(&record);
                    ring.consume(next);
                }
                // The kernel is in the middle of copying it.
                None => std::thread::yield_now(),
            }
        }
    }

    fn record(&mut self, words: &[u64]) {
        let (head, rest) = words.split_at(header::END as usize / 8);
        let field = |offset: i32| head[offset as usize / 8];
        let (kind, image) = (
            Kind::ALL[field(header::KIND) as u32 as usize],
            (field(header::KIND) >> 32) as usize,
        );
        let (ids, detail) = (Ids::from(field(header::IDS)), field(header::DETAIL));
        self.ticks = self.ticks.max(field(header::NANOS));
        if self.is_system_wide()
            && matches!(kind, Kind::Found | Kind::Hits)
            && !self.processes.contains_key(&ids.pid)
        {
            self.found(
                ids,
                if kind == Kind::Found {
                    name_in(rest)
                } else {
                    procfs::name(ids.pid)
                },
            );
        }
        let task = if matches!(kind, Kind::Exec | Kind::Exit) {
            self.known_task(ids)
        } else {
            self.task(ids)
        };
        if let Some(task) = task {
            self.note_losses(task, field(header::LOST));
        }
        match (kind, task) {
            (Kind::Hits | Kind::Remapped, Some(task)) => {
                if self.is_system_wide() {
                    self.account_for(ids.pid, image, LoadBias(detail));
                }
                self.hits(task, rest);
                if kind == Kind::Remapped {
                    self.update_modules(ids.pid, Occasion::Record);
                }
            }
            (Kind::Spawn, _) => self.spawn(ids, task, detail.into(), name_in(rest)),
            (Kind::Exec, _) => self.exec(ids.pid, name_in(rest)),
            (Kind::Exit, _) => {
                let how = if let Stop::Ended(how) = Stop::decode(detail as i32) {
                    how
                } else {
                    Ending::Detached
                };
                self.end_thread(ids, how);
            }
            (Kind::Signal, Some(task)) => self.signal(task, detail as i32, rest),
            (Kind::Found, _) | (Kind::Hits | Kind::Remapped | Kind::Signal, None) => {}
        }
    }

    fn hits(&mut self, task: TaskId, words: &[u64]) {
        if self.batch.0 != task || self.batch.1.len() >= BATCH_WORDS {
            self.hand_over();
            self.batch.0 = task;
        }
        if !words.is_empty() {
            self.batch
                .1
                .extend([u64::from(STAMP), self.ticks].iter().chain(words));
        }
    }

    fn note_losses(&mut self, task: TaskId, lost: u64) {
        if lost > 0 {
            self.note(
                task,
                Note::Gap {
                    lost,
                    reason: "the kernel's buffer was full, and the thread could not wait"
                        .to_owned(),
                },
            );
        }
    }

    fn known_task(&self, ids: Ids) -> Option<TaskId> {
        *self.processes.get(&ids.pid)?.threads.get(&ids.tid)?
    }

    /// Begins a task for a thread of a traced process, if we have not heard of it.
    fn task(&mut self, ids: Ids) -> Option<TaskId> {
        self.known_task(ids).or_else(|| {
            self.processes.get(&ids.pid)?.about.as_ref()?;
            Some(self.begin(ids, None, Birth::Attached, procfs::name(ids.tid)))
        })
    }

    fn begin(
        &mut self,
        Ids { pid, tid }: Ids,
        parent: Option<TaskId>,
        birth: Birth,
        name: String,
    ) -> TaskId {
        let task = TaskId(self.tasks_begun);
        self.tasks_begun += 1;
        self.processes
            .entry(pid)
            .or_default()
            .threads
            .insert(tid, Some(task));
        parent
            .into_iter()
            .for_each(|parent| self.note(parent, Note::Spawn { child: task }));
        self.note(
            task,
            Note::Begin {
                pid,
                tid,
                parent,
                birth,
                name,
            },
        );
        task
    }

    /// Makes tasks of a followed process's threads, unless they are, and tells what it runs.
    pub(super) fn begin_process(
        &mut self,
        about: probe::Process,
        is_script: bool,
        birth: Birth,
        name: String,
    ) {
        let pid = about.pid;
        let process = self.processes.entry(pid).or_default();
        (process.about, process.is_script) = (Some(about), is_script);
        let mut threads: Vec<_> = process
            .threads
            .iter()
            .map(|(&tid, &task)| (tid, task))
            .collect();
        threads.sort_by_key(|&(tid, _)| tid != pid);
        for (index, (tid, task)) in threads.into_iter().enumerate() {
            let own_name = if index == 0 {
                name.clone()
            } else {
                procfs::name(tid)
            };
            let task =
                task.unwrap_or_else(|| self.begin(Ids { pid, tid }, None, birth, own_name.clone()));
            if index == 0 {
                self.note(
                    task,
                    Note::Exec {
                        name: own_name,
                        context: Box::new(context::capture(pid)),
                    },
                );
            }
        }
    }

    fn found(&mut self, ids: Ids, name: String) {
        let (about, _) = self.describe(ids.pid);
        let threads = procfs::threads(ids.pid)
            .into_iter()
            .chain([ids.tid])
            .map(|tid| (tid, None))
            .collect();
        self.processes.insert(
            ids.pid,
            Process {
                threads,
                ..Process::default()
            },
        );
        self.begin_process(about, false, Birth::Attached, name);
    }

    fn spawn(&mut self, ids: Ids, task: Option<TaskId>, child: Ids, name: String) {
        // We may have come upon it in `/proc` before we read this.
        if self
            .processes
            .get(&child.pid)
            .is_some_and(|process| process.threads.contains_key(&child.tid))
        {
            return;
        }
        let Some(parent) = self.processes.get_mut(&ids.pid) else {
            return self.channel.unfollow(child.pid);
        };
        if child.pid == ids.pid {
            parent.threads.insert(child.tid, None);
            if task.is_some() {
                self.begin(child, task, Birth::Thread, name);
            }
            return;
        }
        let mut process = Process {
            about: parent.about.clone().map(|about| probe::Process {
                pid: child.pid,
                ..about
            }),
            threads: [(child.tid, None)].into(),
            modules: parent.modules.clone(),
            generation: 0,
            links: Default::default(),
            ..*parent
        };
        let images = parent.links.keys().copied().collect();
        let missed = self.link(child.pid, &mut process, images) && self.ran_ahead(&process);
        self.processes.insert(child.pid, process);
        if task.is_some() {
            let task = self.begin(child, task, Birth::Fork, name);
            if missed {
                self.note(task, unarmed_gap());
            }
        }
    }

    /// The other threads have ended by now, and the one that is left has taken the process's number.
    fn exec(&mut self, pid: i32, name: String) {
        let Some(mut process) = self.processes.remove(&pid) else {
            return;
        };
        self.unlink(&mut process);
        let task = std::mem::take(&mut process.threads)
            .into_values()
            .next_back()
            .flatten();
        process.threads.insert(pid, task);
        let (mut about, is_script) = self.describe(pid);
        if let Some(wrapper) = process
            .about
            .as_ref()
            .filter(|_| process.is_script && about.names.is_empty())
        {
            about.names = wrapper.names.clone();
        }
        self.processes.insert(pid, process);
        let is_named = self.options.target.names.is_empty() || !about.names.is_empty();
        if !is_named || (task.is_none() && !self.catcher.wants_more()) {
            return self.pass_over(pid, task);
        }
        self.begin_process(about, is_script, Birth::Caught, name);
        if task.is_none() {
            self.count_catch();
        }
        self.update_modules(pid, Occasion::Record);
    }

    /// For a process that has just run a program that is not to be traced.
    fn pass_over(&mut self, pid: i32, task: Option<TaskId>) {
        if self.options.target.root.is_none() || !self.catcher.wants_more() {
            return self.drop_process(pid);
        }
        task.into_iter().for_each(|task| {
            self.note(
                task,
                Note::End {
                    how: Ending::Detached,
                    last: true,
                },
            )
        });
        let process = self.processes.entry(pid).or_default();
        (process.about, process.is_script, process.threads) = (None, false, [(pid, None)].into());
    }

    fn end_thread(&mut self, Ids { pid, tid }: Ids, how: Ending) {
        let Some(process) = self.processes.get_mut(&pid) else {
            return;
        };
        let Some(task) = process.threads.remove(&tid) else {
            return;
        };
        let last = process.threads.is_empty();
        if let Some(task) = task {
            self.note_losses(task, self.channel.take_lost(tid));
            self.note(task, Note::End { how, last });
        }
        if let Some(mut process) = last.then(|| self.processes.remove(&pid)).flatten() {
            self.channel.unfollow(pid);
            self.unlink(&mut process);
        }
    }

    pub(super) fn drop_process(&mut self, pid: i32) {
        let tids: Vec<i32> = self
            .processes
            .get(&pid)
            .iter()
            .flat_map(|process| process.threads.keys().copied())
            .collect();
        tids.into_iter()
            .for_each(|tid| self.end_thread(Ids { pid, tid }, Ending::Detached));
    }

    fn signal(&mut self, task: TaskId, number: i32, words: &[u64]) {
        use libc::{SIGBUS, SIGFPE, SIGILL, SIGSEGV};
        let &[pc, code, addr] = words else { return };
        let is_fault = code as i32 > 0 && [SIGSEGV, SIGBUS, SIGILL, SIGFPE].contains(&number);
        self.note(
            task,
            Note::Signal {
                number,
                pc,
                fault_addr: is_fault.then_some(addr),
                handled: false,
            },
        );
    }
}
