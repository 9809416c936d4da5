//! From the kernel's events to runs of handlers.

use super::Session;
use crate::probe::{KernelEvent, KernelHook, SYSCALL_RESULT, Syscall};
use crate::script::event::ProbeEvent;
use crate::script::process::ScriptProcess;
use crate::script::value::Text;
use crate::trace::context::{Context, Ids};
use std::rc::Rc;

/// The thread of the latest event. Most events come from the same one as the last.
#[derive(Default)]
pub struct KernelThread {
    name: Text,
    process: ScriptProcess,
}

impl KernelThread {
    /// `traced` is the process as an engine knows it, if one does.
    #[inline]
    fn update(
        &mut self,
        event: &KernelEvent,
        reads_command_line: bool,
        traced: Option<&ScriptProcess>,
    ) {
        if *self.name != *event.name {
            self.name = event.name.into();
        }
        match traced {
            Some(traced) => self.process = traced.clone(),
            None if self.process.pid != event.pid => {
                self.process = ScriptProcess {
                    pid: event.pid,
                    ..ScriptProcess::default()
                }
            }
            None => {}
        }
        if event.credentials.is_none() && !reads_command_line {
            return;
        }
        let mut context = Context::default();
        if let Some(found) = event.credentials {
            self.process.parent = Some(found.parent);
            context.ids = Some(Ids {
                uid: found.uid,
                euid: found.euid,
                gid: found.gid,
                egid: found.egid,
                groups: Vec::new(),
            });
        }
        if reads_command_line
            && let Some(copy) = event.copies.last().filter(|copy| !copy.bytes.is_empty())
        {
            let words = copy
                .bytes
                .strip_suffix(b"\0")
                .unwrap_or(&copy.bytes)
                .split(|&byte| byte == 0);
            context.arguments = words.map(|word| word.into()).collect();
        }
        self.process.context = Rc::new(context);
    }
}

impl Session<'_> {
    pub(super) fn take_kernel_event(&mut self, kernel: &KernelEvent) {
        self.pass_time(kernel.nanos);
        let planned = &self.script.kernel.probes[kernel.probe];
        let syscall = match (planned.probe.hook, kernel.arguments.first_chunk()) {
            (KernelHook::Syscall { number, .. }, Some(&arguments)) => Some(Syscall {
                number: number.into(),
                arguments,
                result: kernel
                    .arguments
                    .get(SYSCALL_RESULT)
                    .map(|&result| result as i64),
            }),
            _ => None,
        };
        let thread = &mut self.kernel_thread;
        let is_new_process = thread.process.pid != kernel.pid;
        thread.update(
            kernel,
            planned.reads_command_line,
            self.tasks.processes.get(&kernel.pid),
        );
        // With a target, the probes fire in it and in its descendants alone.
        let state = &mut self.runner.runtime.state;
        if is_new_process && state.target != 0 {
            state.target_set.insert(kernel.pid);
        }
        let types = self.sites.binder.planner.types();
        for &index in &planned.handlers {
            if self.runner.is_over() {
                return;
            }
            let siteless = &self.siteless[self.siteless_positions[index]];
            let event = ProbeEvent {
                syscall: syscall.as_ref(),
                arguments: kernel.arguments,
                kernel: Some(kernel),
                ..ProbeEvent::new(
                    kernel.nanos,
                    kernel.tid,
                    &thread.name,
                    &thread.process,
                    &siteless.probe,
                    types,
                )
            };
            self.open_calls.fire(&mut self.runner, siteless, &event);
        }
    }
}
