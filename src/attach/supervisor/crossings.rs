//! Lets the `Boundary` see a task's execs and system calls, and passes on what it has to tell.

use super::task::Task;
use super::tracer::Tracer;
use crate::arch::Registers;
use crate::attach::target::boundary::{Boundary, CallingThread};

/// Runs one step of the boundary on a stopped task. `registers` are kept as the thread has them.
pub fn cross<'a, T>(
    tracer: &mut Tracer<'a>,
    task: &Task,
    registers: &mut Registers,
    step: impl FnOnce(&mut Boundary<'a>, &mut CallingThread) -> T,
) -> T {
    let outcome = {
        let process = &mut *task.process.borrow_mut();
        let mut thread = CallingThread {
            tid: task.tid,
            program: &process.described.about.program,
            memory: &task.memory(),
            registers,
            files: &mut process.open_files,
        };
        step(&mut tracer.boundary, &mut thread)
    };
    let news = tracer.boundary.take_news();
    for (id, contents) in news.contents {
        tracer.output.observer().keep(id, &contents);
    }
    for note in news.notes {
        tracer.output.note(task, note);
    }
    for warning in news.warnings {
        tracer.output.tally.warn(warning);
    }
    outcome
}
