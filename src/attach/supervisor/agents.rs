//! Giving an interpreter its agent, and handing that agent's messages to the observer.
//!
//! At its exec a process is seen to be an interpreter. Its version is known once the module that holds
//! it is mapped, and the agent is loaded once all that it wraps is mapped too. All of that comes
//! before the program's first instruction.

use super::space::SpaceAgent;
use super::task::Task;
use super::tracer::Tracer;
use crate::attach::engine::agent::{AgentFile, LinkError, Mailbox};
use crate::attach::target::boundary::Boundary;
use crate::attach::target::modules::Mapped;
use crate::attach::target::stops::is_gone;
use crate::base::{cleaned, procfs};
use crate::language::{self, message::DOORBELL, message::NOT_TRACED};
use crate::probe::{ScriptFiles, Syscall};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

/// A larger script is traced without the text of its lines.
const MAX_SOURCE_BYTES: u64 = 16 << 20;

/// At the end of an exec: decides whether the new program is to get an agent.
pub fn expect(tracer: &mut Tracer, task: &Task) {
    let name = task.process.borrow().described.about.program.clone();
    let Some(interpreter) = language::interpreter_named(&name) else {
        return;
    };
    if let Ok(program) = tracer.loader.open_process(task.pid)
        && language::is_program_of(interpreter, &program)
        && let Some(request) =
            tracer
                .output
                .observer()
                .script_request(task.id, interpreter, &program)
    {
        tracing::debug!(pid = task.pid, ?name, "an interpreter is to get an agent");
        task.space.borrow_mut().agent = Some(SpaceAgent {
            interpreter,
            request,
            version: None,
            mailbox: None,
        });
    }
}

/// Looks at a module before it is armed. If it holds a version of the interpreter that the agent
/// cannot read, the process is traced as native code from here on.
pub fn meet_module(tracer: &mut Tracer, task: &Task, mapped: &Mapped) {
    let mut space = task.space.borrow_mut();
    let Some(agent) = space.agent.as_mut().filter(|it| it.version.is_none()) else {
        return;
    };
    match agent.interpreter.version(&mapped.module) {
        None => {}
        Some(Ok(version)) => agent.version = Some(version),
        Some(Err(name)) => {
            tracer.output.tally.warn(format!(
                "{} is {name}, so it is traced as native code; a script's own lines need {}",
                mapped.module.path().display(),
                agent.interpreter.known_versions()
            ));
            space.agent = None;
        }
    }
}

/// After new modules have been armed: loads the agent, if all that it needs is there now.
pub fn load_if_ready(tracer: &mut Tracer, task: &Task) -> io::Result<()> {
    let Some(agent) = task.space.borrow().agent.clone() else {
        return Ok(());
    };
    let (Some(version), None) = (agent.version, &agent.mailbox) else {
        return Ok(());
    };
    let file = AgentFile::new(agent.interpreter.agent());
    let found = {
        let space = task.space.borrow();
        let modules = space.patcher.traps.modules.iter();
        file.find_symbols(&modules.map(|it| &it.mapped).collect::<Vec<_>>())
    };
    let Some(found) = found else {
        return Ok(());
    };
    let memory = task.memory();
    let configure = |addr| Mailbox::configure(&memory, addr, version, agent.request.values);
    let loaded = task
        .injectable(&mut tracer.stops)
        .inject(|injector| Ok(file.load(injector, &found, configure)));
    match loaded.map_err(LinkError::from).flatten() {
        Ok(addr) => {
            tracing::debug!(pid = task.pid, version, "loaded an agent");
            let mailbox = Some(Mailbox::new(addr, task.id));
            task.space.borrow_mut().agent = Some(SpaceAgent { mailbox, ..agent });
        }
        Err(LinkError::Process(error)) if is_gone(&error) => return Err(error),
        Err(error) => {
            task.space.borrow_mut().agent = None;
            let program = procfs::program(task.pid);
            let warning = format!(
                "the script that {} runs is not traced: {error}; --lines native traces the \
                 interpreter itself",
                program.display()
            );
            tracer.output.note_gap(task, warning);
        }
    }
    Ok(())
}

/// At a stop of a thread that has been running: hands over the messages that it has left.
pub fn drain(tracer: &mut Tracer, task: &Task) {
    let is_writer = |agent: &SpaceAgent| {
        let mailbox = agent.mailbox.as_ref();
        mailbox.is_some_and(|it| it.writer == Some(task.id))
    };
    let has_messages = task.space.borrow().agent.as_ref().is_some_and(is_writer);
    if has_messages && hand_over(tracer, task).is_err() {
        let warning = format!(
            "process {} ended before the last lines of its script could be read",
            task.pid
        );
        tracer.output.note_gap(task, warning);
    }
}

/// At the entry of any call, in place of `drain`. Returns whether the call is the doorbell.
pub fn answer_doorbell(tracer: &mut Tracer, task: &Task, call: &Syscall) -> io::Result<bool> {
    if call.number as i64 != libc::SYS_getpid || call.arguments[0] != DOORBELL {
        return Ok(false);
    }
    let reply = hand_over(tracer, task)?;
    let memory = task.memory();
    if let Some(agent) = &mut task.space.borrow_mut().agent
        && let Some(mailbox) = &mut agent.mailbox
    {
        mailbox.answer(&memory, task.id, reply)?;
    }
    Ok(true)
}

/// Gives the new messages to the observer, as those of the thread that wrote them. Returns its answer
/// to the last.
fn hand_over(tracer: &mut Tracer, task: &Task) -> io::Result<u32> {
    let memory = task.memory();
    let (words, writer) = {
        let mut space = task.space.borrow_mut();
        let Some(mailbox) = space.agent.as_mut().and_then(|it| it.mailbox.as_mut()) else {
            return Ok(NOT_TRACED);
        };
        (mailbox.take(&memory)?, mailbox.writer)
    };
    // Messages without a writer are a copy of those that the parent still has.
    let Some(writer) = writer.filter(|_| !words.is_empty()) else {
        return Ok(NOT_TRACED);
    };
    let mut files = ThreadFiles {
        tid: task.tid,
        boundary: &mut tracer.boundary,
    };
    Ok(tracer.output.script_messages(writer, &words, &mut files))
}

/// In a forked child, only the thread that forked lives on.
pub fn forked(parent: &Task, child: &Task) {
    if let Some(agent) = &mut child.space.borrow_mut().agent
        && let Some(mailbox) = &mut agent.mailbox
    {
        mailbox.writer = (mailbox.writer == Some(parent.id)).then_some(child.id);
    }
}

/// Files as one thread sees them, with the stand-ins of a re-run in their places.
struct ThreadFiles<'b, 's> {
    tid: i32,
    boundary: &'b mut Boundary<'s>,
}

impl ScriptFiles for ThreadFiles<'_, '_> {
    fn absolute(&self, path: &Path) -> PathBuf {
        if path.is_absolute() {
            return cleaned(path);
        }
        let folder = procfs::path(self.tid, "cwd").read_link();
        cleaned(&folder.unwrap_or_default().join(path))
    }

    fn read(&mut self, path: &Path) -> Option<Vec<u8>> {
        // Names such as /dev/stdin would lead to files of our own.
        if path.starts_with("/proc") || path.starts_with("/dev") && !path.starts_with("/dev/shm") {
            return None;
        }
        let outside = self.boundary.path_from_outside(self.tid, path)?;
        // Opening a pipe or a device could take the script's own input.
        let status = outside.metadata().ok()?;
        if !status.is_file() || status.len() > MAX_SOURCE_BYTES {
            return None;
        }
        let mut options = std::fs::File::options();
        options.read(true).custom_flags(libc::O_NONBLOCK);
        let mut file = options.open(outside).ok()?.take(MAX_SOURCE_BYTES);
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).ok()?;
        Some(bytes)
    }
}
