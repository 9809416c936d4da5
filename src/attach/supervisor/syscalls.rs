//! What a traced thread's system calls mean for us.

use super::clock;
use super::signals::Action;
use super::task::Task;
use super::{Next, Supervisor};
use crate::attach::engine::rewrite::Area;
use crate::attach::sys::ptrace::{self, Registers};
use crate::attach::target::context;
use crate::attach::target::memory::{Memory, Stopped};
use crate::attach::target::restart::{hide_interruption, is_restarting};
use crate::probe::Syscall;
use crate::trace::note::{Mapping, Note};
use std::io;

const ARCH_SET_GS: u64 = 0x1001;
const ARCH_SHSTK_ENABLE: u64 = 0x5001;
/// Stands for any call of the 32-bit convention, whose numbers mean other things.
const FOREIGN: u64 = u64::MAX;

/// The flags of a call that makes a thread or a process.
pub fn clone_flags(task: &Task, call: &Syscall) -> Option<u64> {
    let mut word = [0; 8];
    match call.number as i64 {
        libc::SYS_fork => Some(0),
        libc::SYS_vfork => Some((libc::CLONE_VM | libc::CLONE_VFORK) as u64),
        libc::SYS_clone => Some(call.arguments[0]),
        libc::SYS_clone3 => task
            .space
            .borrow()
            .memory
            .read(call.arguments[0], &mut word)
            .ok()
            .map(|()| u64::from_le_bytes(word)),
        _ => None,
    }
}

impl Supervisor<'_> {
    pub(super) fn syscall(&mut self, task: &mut Task) -> io::Result<Next> {
        let (mut registers, (is_entry, native)) = (
            ptrace::registers(task.tid)?,
            ptrace::syscall_side(task.tid)?,
        );
        if is_entry {
            let number = if native { registers.orig_rax } else { FOREIGN };
            let call = Syscall {
                number,
                arguments: registers.syscall_arguments(),
                result: None,
            };
            task.syscall = Some(call);
            self.catch_up(task, &mut registers)?;
            self.entered(task, &call);
            self.show_syscall(task, &call, registers);
        } else if let Some(call) = task.syscall.take() {
            if call.number as i64 == libc::SYS_rt_sigreturn {
                self.handler_returned(task, &registers)?;
            } else {
                self.catch_up(task, &mut registers)?;
            }
            if hide_interruption(task.tid, &mut registers)? {
                // The kernel looks at the restart code only on its way through a stop or a signal.
                ptrace::interrupt(task.tid)?;
            }
            let call = Syscall {
                result: Some(registers.rax as i64),
                ..call
            };
            self.exited(task, &call, &registers)?;
            self.show_syscall(task, &call, registers);
        }
        Ok(Next::Run(0))
    }

    fn show_syscall(&mut self, task: &mut Task, call: &Syscall, registers: Registers) {
        if self.needs.syscalls && call.number != FOREIGN {
            self.with_thread(task, registers, |observer, id, nanos, thread| {
                observer.syscall(id, nanos, call, thread)
            });
        }
    }

    fn entered(&mut self, task: &mut Task, call: &Syscall) {
        let [first, second, ..] = call.arguments;
        match (call.number as i64, clone_flags(task, call)) {
            // The pending stop makes the kernel restart the call, which then happens after we have gone.
            (_, Some(flags)) if flags & libc::CLONE_UNTRACED as u64 != 0 => {
                let reason =
                    "it starts a thread that may not be traced, as LeakSanitizer does at exit";
                self.give_up_on(
                    task,
                    format!(
                        "process {} was let go: {reason}; use --engine uprobe",
                        task.pid
                    ),
                );
            }
            // The child would have our traps, and we could neither serve them nor take them out.
            (_, Some(flags))
                if flags & libc::CLONE_VM as u64 == 0 && Memory::open(task.tid).is_err() =>
            {
                let reason =
                    "it forks after making itself undumpable, so its child is closed to us";
                self.give_up_on(
                    task,
                    format!(
                        "process {} was let go: {reason}; run with CAP_SYS_PTRACE",
                        task.pid
                    ),
                );
            }
            // The child's memory is copied now, so our books must not change until we have copied them too.
            (_, Some(_)) => self.focus = Some(task.tid),
            (libc::SYS_rt_sigaction, _) => {
                let mut new = Action::default();
                if let Some(action) = task.process.borrow_mut().actions.of(first as i32)
                    && task
                        .space
                        .borrow()
                        .memory
                        .read(second, new.0.as_flattened_mut())
                        .is_ok()
                {
                    *action = new;
                }
            }
            _ => {}
        }
    }

    fn exited(&mut self, task: &mut Task, call: &Syscall, registers: &Registers) -> io::Result<()> {
        let (number, result) = (call.number as i64, registers.rax);
        let failed = (-4095..0).contains(&(result as i64));
        self.drain(task);
        task.area.iter().for_each(Area::rewind);
        self.clocks.advance(clock::now());
        if let Some(changes) = &self.options.changes {
            self.seeder.overrule(changes, task.pid, call)?;
        }
        if self.needs.inputs && context::wanted(call.number) && !is_restarting(registers) {
            let input = context::input(task.tid, call, &Stopped::new(task.tid, registers));
            input
                .into_iter()
                .for_each(|input| self.note(task, Note::Input(input)));
        }
        match (number, call.arguments[0]) {
            (libc::SYS_rt_sigprocmask | libc::SYS_rt_sigreturn, _) => {
                task.mask = ptrace::signal_mask(task.tid)?
            }
            _ if failed => {}
            (libc::SYS_arch_prctl, ARCH_SET_GS) if self.rewrites() => {
                self.demote(task, "the program uses %gs")
            }
            (libc::SYS_arch_prctl, ARCH_SHSTK_ENABLE) => {
                self.give_up_on(
                    task,
                    format!(
                        "process {} was let go: it has a shadow stack; use --engine uprobe",
                        task.pid
                    ),
                );
            }
            (
                libc::SYS_mmap
                | libc::SYS_mprotect
                | libc::SYS_mremap
                | libc::SYS_munmap
                | libc::SYS_brk,
                _,
            ) => {
                return self.mapped(task, call, result);
            }
            (
                libc::SYS_shmat | libc::SYS_pkey_mprotect | libc::SYS_ftruncate | libc::SYS_madvise,
                _,
            ) => {
                self.forget_bad_pages(task);
            }
            _ => {}
        }
        // A loader maps all of a file's segments in a row, and makes some other call before it runs any of them.
        if std::mem::take(&mut task.mapped_code) {
            self.arm_modules(task)?;
        }
        Ok(())
    }

    fn mapped(&mut self, task: &mut Task, call: &Syscall, result: u64) -> io::Result<()> {
        let [addr, len, third, flags, ..] = call.arguments;
        let executable = third & libc::PROT_EXEC as u64 != 0;
        let in_module = |task: &Task| task.space.borrow().module_at(addr).is_some();
        self.forget_bad_pages(task);
        let (start, end, name) = match call.number as i64 {
            libc::SYS_munmap if in_module(task) => return self.arm_modules(task).map(drop),
            libc::SYS_mmap => {
                task.mapped_code |= executable && flags & libc::MAP_ANONYMOUS as u64 == 0;
                (result, result.saturating_add(len), "")
            }
            libc::SYS_mremap => (result, result.saturating_add(third), ""),
            libc::SYS_brk => (
                task.process
                    .borrow_mut()
                    .program_break
                    .replace(result)
                    .unwrap_or(result),
                result,
                "[heap]",
            ),
            _ => return Ok(()),
        };
        if start < end {
            self.note(
                task,
                Note::Mapped(vec![Mapping {
                    start,
                    end,
                    name: name.to_owned(),
                }]),
            );
        }
        Ok(())
    }

    fn forget_bad_pages(&mut self, task: &mut Task) {
        let others = self
            .tasks
            .values_mut()
            .filter(|other| other.is_in(&task.space));
        others
            .filter_map(|other| other.area.as_ref())
            .for_each(Area::forget_bad_pages);
        task.area.iter().for_each(Area::forget_bad_pages);
    }
}
