//! Tasks beginning and ending: clone, fork, exec and exit.

use super::follow::Followed;
use super::signals::Actions;
use super::space::Space;
use super::syscalls::clone_flags;
use super::task::{Process, Shared, Task};
use super::{Next, Supervisor};
use crate::attach::sys::process;
use crate::attach::sys::ptrace::{self, Registers, Resume};
use crate::attach::target::catching::Catching;
use crate::attach::target::context;
use crate::attach::target::memory::Stopped;
use crate::attach::target::stops::Stop;
use crate::base::procfs;
use crate::base::procfs::Status;
use crate::probe::Root;
use crate::trace::note::{Birth, Ending, Note};
use crate::trace::raw::TaskId;
use crate::vars::Machine;
use nix::unistd::{getegid, geteuid};
use std::os::unix::fs::MetadataExt;
use std::{cell::RefCell, io, rc::Rc};

const CLONE_CLEAR_SIGHAND: u64 = 1 << 32;
/// The code segment of a 64-bit process.
const USER_CS: u64 = 0x33;

pub fn shared<T>(value: T) -> Shared<T> {
    Rc::new(RefCell::new(value))
}

fn ignored_signals(tid: i32) -> u64 {
    Status::of(tid).map_or(0, |status| status.bits("SigIgn"))
}

impl Supervisor<'_> {
    pub(super) fn new_task(
        &mut self,
        tid: i32,
        process: Shared<Process>,
        space: Shared<Space>,
        mask: u64,
    ) -> Task {
        self.tasks_begun += 1;
        Task::new(TaskId(self.tasks_begun - 1), tid, process, space, mask)
    }

    pub(super) fn begin(&mut self, task: &mut Task, parent: Option<TaskId>, birth: Birth) {
        let (pid, tid) = (task.pid, task.tid);
        self.note(
            task,
            Note::Begin {
                pid,
                tid,
                parent,
                birth,
                name: procfs::name(tid),
            },
        );
    }

    pub(super) fn describe(&self, pid: i32, tid: i32) -> Process {
        let crate::attach::target::catching::Described {
            about,
            is_script: follows_exec,
        } = self.catcher.describe(pid, tid);
        Process {
            about,
            actions: Actions::default(),
            follows_exec,
            program_break: None,
        }
    }

    pub(super) fn spawned(&mut self, parent: &mut Task, tid: i32) -> io::Result<Next> {
        let flags = parent
            .syscall
            .and_then(|call| clone_flags(parent, &call))
            .unwrap_or(0);
        let has = |flag: i32| flags & flag as u64 != 0;
        let first_stop = self.stops.next_of(tid)?;
        self.stops.put_back(tid, first_stop);
        if matches!(first_stop, Stop::Ended(_) | Stop::Exiting) {
            return Ok(Next::Run(0));
        }
        let space = if has(libc::CLONE_VM) {
            parent.space.clone()
        } else {
            shared(parent.space.borrow().forked(tid)?)
        };
        let process = if has(libc::CLONE_THREAD) {
            parent.process.clone()
        } else {
            let mut process = parent.process.borrow().clone();
            process.about.pid = tid;
            if flags & CLONE_CLEAR_SIGHAND != 0 {
                process.actions = Actions::without_handlers(ignored_signals(tid));
            }
            shared(process)
        };
        // It has inherited its parent's area, and must fault to get its own. That fails only if it was killed.
        if parent.area.is_some() {
            let _ = ptrace::registers(tid).and_then(|mut old| {
                old.set_area_base(0);
                ptrace::set_registers(tid, &old)
            });
        }
        let mut child = self.new_task(tid, process, space, parent.mask);
        child.vforked = has(libc::CLONE_VFORK) && has(libc::CLONE_VM);
        self.note(parent, Note::Spawn { child: child.id });
        self.begin(
            &mut child,
            Some(parent.id),
            if has(libc::CLONE_THREAD) {
                Birth::Thread
            } else {
                Birth::Fork
            },
        );
        self.tasks.insert(tid, child);
        Ok(Next::Run(0))
    }

    pub(super) fn exiting(&mut self, task: &mut Task) -> io::Result<Next> {
        // Killed between making a child and telling us. The child has our traps, and lives on.
        let child = ptrace::registers(task.tid)?.rax as i32;
        let was_cloning = task
            .syscall
            .is_some_and(|call| clone_flags(task, &call).is_some());
        if was_cloning
            && child > 0
            && !self.tasks.contains_key(&child)
            && !self.followed.contains_key(&child)
            && procfs::is_our_tracee(child)
        {
            self.spawned(task, child)?;
        }
        let Stop::Ended(how) = Stop::decode(ptrace::event_message(task.tid)? as i32) else {
            return Ok(Next::Run(0));
        };
        self.end(task, how);
        self.follow(task.tid, Stop::Exiting);
        Ok(Next::Gone)
    }

    pub(super) fn end(&mut self, task: &mut Task, how: Ending) -> Next {
        let last = self.tasks.values().all(|other| other.pid != task.pid);
        self.note(task, Note::End { how, last });
        task.space.borrow_mut().spare_areas.extend(task.area.take());
        Next::Gone
    }

    /// The exec of any thread is reported under the pid of its process.
    pub(super) fn exec(&mut self, pid: i32, stop: Stop) {
        let former = match ptrace::event_message(pid) {
            Ok(tid) if stop == Stop::Exec => tid as i32,
            _ => pid,
        };
        self.followed.remove(&former);
        self.followed.remove(&pid);
        let mut old = self.tasks.remove(&former);
        if let Some(mut leader) = self.tasks.remove(&pid) {
            self.note(
                &mut leader,
                Note::End {
                    how: Ending::Exited(0),
                    last: old.is_none(),
                },
            );
        }
        let old_space = old.as_mut().map(|old| {
            self.drain(old);
            old.space.borrow_mut().spare_areas.extend(old.area.take());
            old.space.clone()
        });
        let outcome = self.enter_program(pid, stop, old.as_ref());
        match (outcome, old) {
            (Ok(Some(task)), old) => self.with_task(task, Stop::Syscall, |this, task| {
                this.start_program(task, old.is_none())
            }),
            (outcome, old) => {
                if let Some(mut old) = old {
                    self.end(&mut old, Ending::Detached);
                }
                match outcome {
                    Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                    Err(error) => {
                        self.tally.warn(untraced_warning(pid, &error));
                        self.follow_on(pid);
                    }
                    Ok(_) => self.follow_on(pid),
                }
            }
        }
        // A vforked child has left its parent's space.
        old_space
            .iter()
            .for_each(|space| self.proceed_if_gathered(space));
    }

    /// Makes the task for a process that is at its exec, if it is to be traced.
    fn enter_program(
        &mut self,
        pid: i32,
        stop: Stop,
        old: Option<&Task>,
    ) -> io::Result<Option<Task>> {
        // Calls can be made only once the exec itself has returned.
        if stop == Stop::Exec {
            ptrace::resume(pid, Resume::ToSyscall, 0)?;
            let stop = self.stops.next_of(pid)?;
            if stop != Stop::Syscall {
                self.stops.put_back(pid, stop);
                self.followed.insert(pid, Followed::default());
                return Err(io::Error::from_raw_os_error(libc::ESRCH));
            }
        }
        let registers = ptrace::registers(pid)?;
        if registers.cs == USER_CS && lost_privileges(pid) {
            self.exec_again_untraced(pid, &registers)?;
            return Err(io::Error::from_raw_os_error(libc::ESRCH));
        }
        let mut process = self.describe(pid, pid);
        let wrapped = old
            .map(|old| old.process.borrow())
            .filter(|old| old.follows_exec);
        if let (Some(wrapper), true) = (&wrapped, process.about.names.is_empty()) {
            process.about.names = wrapper.about.names.clone();
        }
        let named = self.options.target.names.is_empty() || !process.about.names.is_empty();
        if self.leaving || !named || (old.is_none() && !self.catcher.wants_more()) {
            return Ok(None);
        }
        if registers.cs != USER_CS {
            return Err(io::Error::other(
                "it is a 32-bit program, and stepdiff traces x86-64 only",
            ));
        }
        let (process, space) = (shared(process), shared(Space::new(pid)?));
        Ok(Some(match old {
            Some(old) => Task::new(old.id, pid, process, space, 0),
            None => self.new_task(pid, process, space, 0),
        }))
    }

    fn start_program(&mut self, task: &mut Task, is_caught: bool) -> io::Result<Next> {
        let mut given = None;
        if is_caught {
            self.begin(task, None, Birth::Caught);
            self.count_catch();
            if let Some(changes) = self
                .options
                .changes
                .as_ref()
                .filter(|changes| changes.affect_exec())
            {
                match task.inject(&mut self.stops, |injector| {
                    Ok(context::apply(changes, injector))
                })? {
                    Ok(context) => given = Some(context),
                    Err(error) => {
                        self.failure = Some(error.into());
                        ptrace::signal_thread(task.tid, libc::SIGKILL)?;
                    }
                }
            }
        }
        task.mask = ptrace::signal_mask(task.tid)?;
        task.process.borrow_mut().actions = Actions::without_handlers(ignored_signals(task.tid));
        let context = Box::new(given.unwrap_or_else(|| context::capture(task.pid)));
        self.note(
            task,
            Note::Exec {
                name: procfs::name(task.tid),
                context,
            },
        );
        let mappings = self.arm_modules(task)?;
        self.note(task, mappings);
        Ok(Next::Run(0))
    }

    /// Has a process that is at the end of its exec repeat it, with us gone.
    fn exec_again_untraced(&mut self, pid: i32, registers: &Registers) -> io::Result<()> {
        let program = procfs::program(pid);
        let is_command = matches!(self.options.target.root, Some(Root::Command(_)));
        let remedy = if is_command {
            "run stepdiff as root, with --user"
        } else {
            "run stepdiff as root"
        };
        self.tally.warn(format!(
            "{} is not traced, or it would lose its privileges; {remedy}",
            program.display()
        ));
        let space = Space::new(pid)?;
        let arguments = Stopped::new(pid, registers).read_word(registers.rsp);
        let (Some(count), Some(path)) = (arguments, procfs::auxiliary(pid, libc::AT_EXECFN)) else {
            return ptrace::resume(pid, Resume::Detach, 0);
        };
        let (argv, envp) = (registers.sp() + 8, registers.sp() + 16 + 8 * count);
        let mut again = *registers;
        again.prepare_syscall(space.gadget, libc::SYS_execve, [path, argv, envp, 0, 0, 0]);
        ptrace::set_registers(pid, &again)?;
        ptrace::resume(pid, Resume::Detach, 0)
    }
}

fn untraced_warning(pid: i32, error: &io::Error) -> String {
    if error.kind() != io::ErrorKind::PermissionDenied {
        return format!("{} is not traced: {error}", procfs::program(pid).display());
    }
    // Its path is hidden from us too, and so is the stack from which it could repeat its exec.
    let reason = "we may not read it, and if it is setuid it runs without its privileges";
    format!(
        "{} is not traced: {reason}; run stepdiff as root, with CAP_SYS_PTRACE",
        procfs::name(pid)
    )
}

/// Whether the kernel withheld a program's set-user-id, set-group-id or capabilities because we trace it without
/// privileges.
fn lost_privileges(pid: i32) -> bool {
    let program = procfs::path(pid, "exe");
    let withheld = |file: std::fs::Metadata| {
        (file.mode() & libc::S_ISUID != 0 && file.uid() != geteuid().as_raw())
            || (file.mode() & libc::S_ISGID != 0 && file.gid() != getegid().as_raw())
            || process::file_has_capabilities(&program)
    };
    // A script's interpreter gets nothing from the script's mode, and must not be given its arguments twice.
    let by_its_own_name = || {
        procfs::invoked_as(pid).is_some_and(|path| {
            let invoked = procfs::path(pid, "cwd")
                .join(path)
                .metadata()
                .map(|file| file.ino());
            invoked.ok() == program.metadata().map(|file| file.ino()).ok()
        })
    };
    !geteuid().is_root() && program.metadata().is_ok_and(withheld) && by_its_own_name()
}
