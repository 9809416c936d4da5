//! From the kernel's events to runs of handlers.

use super::Session;
use crate::probe::{KernelEvent, KernelHook, SYSCALL_RESULT, Syscall};
use crate::script::event::ProbeEvent;

impl Session<'_> {
    /// Runs a probe's handlers once for so many events, of which they need to know nothing else.
    ///
    /// No timer fires first, so that one which is due now sees all that came before it.
    pub(super) fn take_kernel_count(&mut self, probe: usize, count: u64) {
        let planned = &self.script.kernel.probes[probe];
        let syscall = match planned.probe.hook {
            KernelHook::Syscall { number, returns } => Some(Syscall {
                number: number.into(),
                arguments: Default::default(),
                result: returns.then_some(0),
            }),
            KernelHook::Tracepoint { .. } => None,
        };
        let (now, process) = (self.now(), &self.own_process);
        let types = self.sites.binder.planner.types();
        for &index in &planned.handlers {
            if self.runner.is_over() {
                return;
            }
            let siteless = &self.siteless[self.siteless_positions[index]];
            let event = ProbeEvent {
                syscall: syscall.as_ref(),
                repeats: count as i64,
                ..ProbeEvent::new(
                    now,
                    process.pid,
                    &self.own_name,
                    process,
                    &siteless.probe,
                    types,
                )
            };
            self.runner.fire(siteless.handler, &event);
        }
    }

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
