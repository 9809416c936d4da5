//! The program's own signals, and keeping ours from disturbing them.
//!
//! When an instruction raises a signal that is blocked or ignored, the kernel unblocks it and resets its handler
//! before it tells us, even if we then swallow it. So we shadow the mask of each thread and the actions of the
//! signals that our code raises, and put them back. An action belongs to the whole process, so until then no other
//! thread may be given that signal: see `is_contested`.
//!
//! A handler must see the program's own registers, so a thread is rolled back before delivery. When the handler
//! returns, the thread goes on in our code again, past its site if that had fired.

use super::task::Task;
use super::{Next, Supervisor};
use crate::attach::engine::rewrite::Position;
use crate::attach::sys::ptrace::{self, Registers, Resume, SignalInfo};
use crate::attach::target::inject::Injector;
use crate::attach::target::memory::Stopped;
use crate::attach::target::restart::{hide_interruption, is_restarting};
use crate::attach::target::stops::Stop;
use crate::base::LinkAddr;
use crate::base::procfs::Status;
use crate::probe::Observer;
use crate::trace::{note::Note, raw::TaskId};
use libc::{SIGBUS, SIGSEGV, SIGTRAP};
use std::io;

const OURS: [i32; 3] = [SIGTRAP, SIGSEGV, SIGBUS];
/// Signals that do not end a process that has no handler for them.
const HARMLESS: [i32; 8] = {
    use libc::{SIGCHLD, SIGCONT, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH};
    [
        SIGCHLD, SIGCONT, SIGURG, SIGWINCH, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU,
    ]
};
/// A handler that leaves by `longjmp` never returns its frame, so the oldest are forgotten.
const MAX_FIRED_FRAMES: usize = 1024;
const SYSCALL: [u8; 2] = [0x0f, 0x05];

fn bit(signal: i32) -> u64 {
    1 << (signal - 1)
}

/// The kernel's `struct sigaction`: handler, flags, restorer and mask.
#[derive(Clone, Copy, Default)]
pub struct Action(pub [[u8; 8]; 4]);

impl Action {
    fn handler(&self) -> usize {
        usize::from_le_bytes(self.0[0])
    }

    fn install(mut self, injector: &mut Injector, signal: i32) -> io::Result<()> {
        let set = |this: &mut Injector, addr| {
            this.call(libc::SYS_rt_sigaction, &[signal as u64, addr, 0, 8])
        };
        injector
            .with_bytes(self.0.as_flattened_mut(), set)
            .map(drop)
    }

    fn resets_on_delivery(&self) -> bool {
        u64::from_le_bytes(self.0[1]) & u64::from(libc::SA_RESETHAND as u32) != 0
    }
}

/// The actions of `OURS`, as the program believes them to be.
#[derive(Clone, Copy, Default)]
pub struct Actions([Action; 3]);

impl Actions {
    /// After an exec a signal is ignored or has its default.
    pub fn without_handlers(ignored: u64) -> Actions {
        let action =
            |signal| Action([u64::from(ignored & bit(signal) != 0), 0, 0, 0].map(u64::to_le_bytes));
        Actions(OURS.map(action))
    }

    pub fn query(injector: &mut Injector) -> io::Result<Actions> {
        let mut actions = Actions::default();
        for (signal, action) in OURS.into_iter().zip(&mut actions.0) {
            let read = |this: &mut Injector, addr| {
                this.call(libc::SYS_rt_sigaction, &[signal as u64, 0, addr, 8])
            };
            injector.with_bytes(action.0.as_flattened_mut(), read)?;
        }
        Ok(actions)
    }

    pub fn of(&mut self, signal: i32) -> Option<&mut Action> {
        self.0
            .get_mut(OURS.iter().position(|&ours| ours == signal)?)
    }
}

/// Whether an instruction has raised a signal that has not been reported yet. The pc may then be just past a trap.
pub fn has_pending_fault(tid: i32) -> bool {
    (0..)
        .map_while(|position| ptrace::pending_signal(tid, position))
        .any(|info| info.is_fault())
}

impl Supervisor<'_> {
    pub(super) fn signal(&mut self, task: &mut Task, signal: i32) -> io::Result<Next> {
        let (mut registers, info) = (ptrace::registers(task.tid)?, ptrace::signal_info(task.tid)?);
        let was_stepping = std::mem::take(&mut task.stepping);
        if was_stepping && signal == SIGTRAP && info.code > 0 && info.code != libc::SI_KERNEL {
            return self.stepped(task, registers, &info);
        }
        // A trap while the program's own SIGTRAP was blocked and pending is reported as that one.
        let merged = !info.is_fault() && task.mask & bit(signal) != 0;
        let (at_trap, in_stub) = {
            let (space, pc) = (task.space.borrow(), registers.rip);
            let at_trap = signal == SIGTRAP
                && (info.code == libc::SI_KERNEL || merged)
                && space.has_trap_at(pc.wrapping_sub(1));
            let faulted = [SIGSEGV, SIGBUS].contains(&signal) && (info.is_fault() || merged);
            (
                at_trap,
                faulted && space.code_at(pc).is_some_and(|code| code.is_stub(pc)),
            )
        };
        if at_trap || in_stub {
            let next = if at_trap {
                self.trapped(task, registers)
            } else {
                self.faulted(task, registers, &info)
            };
            if merged {
                ptrace::signal_thread(task.tid, signal)?;
            }
            return next;
        }
        // A signal in place of a step's end means that no frame could be built, and then the reset is the kernel's own.
        let contested = !was_stepping && self.is_contested(task, signal);
        if contested {
            self.pause_others(task)?;
            if Status::of(task.tid).is_some_and(|status| status.bits("SigCgt") & bit(signal) == 0) {
                return self.reinstall_handler(task, signal);
            }
        }
        self.catch_up(task, &mut registers)?;
        hide_interruption(task.tid, &mut registers)?;
        let next = self.deliver(task, registers, info)?;
        if contested && matches!(next, Next::Step(_)) {
            self.focus = Some(task.tid);
        }
        Ok(next)
    }

    /// Whether the task expects a handler that another thread, which blocks the signal, resets whenever our code raises
    /// it there. The others then wait until the task is in that handler.
    fn is_contested(&self, task: &Task, signal: i32) -> bool {
        let blocks = |task: &Task| task.mask & bit(signal) != 0;
        task.process
            .borrow_mut()
            .actions
            .of(signal)
            .is_some_and(|action| action.handler() > libc::SIG_IGN)
            && !blocks(task)
            && self
                .tasks
                .values()
                .any(|other| other.pid == task.pid && blocks(other))
    }

    /// The signal comes again as the task's next stop, before which no other thread runs.
    fn reinstall_handler(&mut self, task: &Task, signal: i32) -> io::Result<Next> {
        let action = task
            .process
            .borrow_mut()
            .actions
            .of(signal)
            .copied()
            .unwrap_or_default();
        task.inject(&mut self.stops, |injector| {
            injector.keep_signal(signal);
            action.install(injector, signal)
        })?;
        // The stop with which every injection ends.
        ptrace::resume(task.tid, Resume::ToSyscall, 0)?;
        match self.stops.next_of(task.tid)? {
            Stop::Interrupted => self.focus = Some(task.tid),
            stop => self.stops.put_back(task.tid, stop),
        }
        Ok(Next::Run(0))
    }

    /// Puts back what the kernel changed when our code raised `signal`.
    pub(super) fn repair_signal(&mut self, task: &Task, signal: i32) -> io::Result<()> {
        let Some(action) = task.process.borrow_mut().actions.of(signal).copied() else {
            return Ok(());
        };
        let blocked = task.mask & bit(signal) != 0;
        if blocked {
            ptrace::set_signal_mask(task.tid, task.mask)?;
        }
        if action.handler() == libc::SIG_IGN || (blocked && action.handler() != libc::SIG_DFL) {
            task.inject(&mut self.stops, |injector| action.install(injector, signal))?;
        }
        Ok(())
    }

    fn deliver(
        &mut self,
        task: &mut Task,
        actual: Registers,
        mut info: SignalInfo,
    ) -> io::Result<Next> {
        let signal = info.number;
        let status =
            Status::of(task.tid).ok_or_else(|| io::Error::from_raw_os_error(libc::ESRCH))?;
        let handled = status.bits("SigCgt") & bit(signal) != 0;
        let fatal =
            !handled && status.bits("SigIgn") & bit(signal) == 0 && !HARMLESS.contains(&signal);
        let mut registers = actual;
        let position = task
            .space
            .borrow()
            .roll_back(&mut registers, task.area.as_ref());
        if handled
            && signal == libc::SIGURG
            && position.fired
            && must_finish_first(task, position.pc)
        {
            (task.stepping, task.owed_preemption) = (true, true);
            return Ok(Next::Step(0));
        }
        if handled || fatal {
            ptrace::set_registers(task.tid, &registers)?;
            // Its pc is now an original one, whatever has been promoted. That matters for a namespace's init, which
            // survives a signal that it does not handle.
            task.epoch = 0;
            if info.is_fault() && info.addr == actual.rip {
                info.addr = registers.rip;
                ptrace::set_signal_info(task.tid, &info)?;
            }
        }
        let fault_addr = info.is_fault().then_some(info.addr);
        self.note(
            task,
            Note::Signal {
                number: signal,
                pc: position.pc,
                fault_addr,
                handled,
            },
        );
        if !handled {
            if fatal {
                ptrace::interrupt(task.tid)?;
            }
            return Ok(Next::Run(signal));
        }
        // A call that is restarted runs its instruction again.
        let fired = if is_restarting(&registers) {
            Some(position.pc - 2)
        } else {
            position.fired.then_some(position.pc)
        };
        let frames = &mut task.space.borrow_mut().fired_frames;
        frames.retain(|&(sp, _)| sp != registers.rsp);
        frames.extend(fired.map(|pc| (registers.rsp, pc)));
        frames.drain(..frames.len().saturating_sub(MAX_FIRED_FRAMES));
        if let Some(action) = task
            .process
            .borrow_mut()
            .actions
            .of(signal)
            .filter(|action| action.resets_on_delivery())
        {
            *action = Action::default();
        }
        // The step ends at the handler's first instruction, where its mask can be read.
        task.stepping = true;
        Ok(Next::Step(signal))
    }

    fn stepped(
        &mut self,
        task: &mut Task,
        mut registers: Registers,
        info: &SignalInfo,
    ) -> io::Result<Next> {
        if info.code == libc::TRAP_TRACE {
            self.repair_signal(task, SIGTRAP)?;
        } else {
            task.mask = ptrace::signal_mask(task.tid)?;
        }
        self.catch_up(task, &mut registers)?;
        Ok(Next::Run(0))
    }

    /// At the exit of `rt_sigreturn`.
    pub(super) fn handler_returned(
        &mut self,
        task: &mut Task,
        registers: &Registers,
    ) -> io::Result<()> {
        self.note(task, Note::SignalReturn);
        let space = &mut *task.space.borrow_mut();
        let frame = space
            .fired_frames
            .iter()
            .rposition(|&(sp, _)| sp == registers.rsp);
        let fired = frame.is_some_and(|index| space.fired_frames.remove(index).1 == registers.rip);
        task.epoch = space.epoch;
        ptrace::set_pc(
            task.tid,
            space.continuation(Position {
                pc: registers.rip,
                fired,
            }),
        )
    }

    /// A stop that we asked for, or one of job control.
    pub(super) fn interrupted(&mut self, task: &mut Task) -> io::Result<Next> {
        let mut registers = ptrace::registers(task.tid)?;
        let stale = task.epoch != task.space.borrow().epoch;
        if (stale || task.sample_due) && has_pending_fault(task.tid) {
            return Ok(Next::Run(0));
        }
        self.catch_up(task, &mut registers)?;
        hide_interruption(task.tid, &mut registers)?;
        if std::mem::take(&mut task.sample_due) {
            self.with_thread(task, registers, |observer, id, nanos, thread| {
                observer.sampled(id, nanos, thread)
            });
        }
        Ok(Next::Run(0))
    }

    /// Shows the observer a stopped thread with the program's own registers, after all that came before.
    pub(super) fn with_thread(
        &mut self,
        task: &mut Task,
        mut registers: Registers,
        look: impl FnOnce(&mut dyn Observer, TaskId, u64, &Stopped),
    ) {
        task.space
            .borrow()
            .roll_back(&mut registers, task.area.as_ref());
        self.drain(task);
        let nanos = self.flush();
        look(
            self.delivery.observer,
            task.id,
            nanos,
            &Stopped::new(task.tid, &registers),
        );
    }

    /// Returns when the next sample is due.
    pub(super) fn interrupt_for_samples(&mut self, nanos: u64) -> Option<u64> {
        let period = self.needs.sample_every?;
        if nanos >= self.next_sample {
            self.next_sample = nanos + period;
            for task in self.tasks.values_mut().filter(|task| task.may_be_running()) {
                task.sample_due =
                    !self.stops.collect().has(task.tid) && ptrace::interrupt(task.tid).is_ok();
            }
        }
        Some(self.next_sample)
    }
}

/// Go's handler parks the goroutine and resumes it later without a signal frame, so we could not tell then that its
/// site had fired. It leaves system calls alone.
fn must_finish_first(task: &Task, pc: u64) -> bool {
    let space = task.space.borrow();
    space
        .module_at(pc)
        .map(|index| &space.modules[index])
        .is_some_and(|loaded| {
            let (module, addr) = (&loaded.mapped.module, loaded.linked(pc));
            module.is_go() && module.bytes(addr..LinkAddr(addr.0 + 2)) != Some(&SYSCALL)
        })
}
