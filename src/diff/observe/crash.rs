//! Describes the crash of the bad run: its signal, and where its thread stood.

use crate::base::{Pair, base_name, escaped};
use crate::diff::align::{CallSpan, TaskPair};
use crate::diff::report::model::{Crash, SourceLocation};
use crate::dwarf::is_runtime_name;
use crate::trace::context::signal_name;
use crate::trace::note::{Ending, Note};
use crate::trace::{RecordedTask, Stream, StreamItem, Trace};

/// The signals that a thread raises by what it does. Any other comes from outside, at no line.
const FAULTS: [i32; 7] = [
    libc::SIGSEGV,
    libc::SIGBUS,
    libc::SIGFPE,
    libc::SIGILL,
    libc::SIGABRT,
    libc::SIGTRAP,
    libc::SIGSYS,
];
/// A runaway recursion would otherwise fill the report.
const MAX_FRAMES: usize = 64;

/// The first task of the bad run that died of its own fault, unless its counterpart did so too. Of two
/// `calls`, the bad one must be the one that it died in.
pub fn find_crash(
    bad: &Trace,
    pairs: &[TaskPair],
    calls: Option<&Pair<CallSpan>>,
) -> Option<Crash> {
    for pair in pairs {
        let mut endings = pair.tasks.map(|task| task.and_then(RecordedTask::ending));
        if let Some(calls) = calls {
            endings = Pair::of(|side| endings[side].filter(|_| !calls[side].returns));
        }
        if let (Some(task), Some(Ending::Killed(signal))) = (pair.tasks.bad, endings.bad)
            && FAULTS.contains(&signal)
            && endings.good != endings.bad
            && let Some(mut crash) = at_signal(bad, task, signal)
        {
            crash.task.clone_from(&pair.label);
            return Some(crash);
        }
    }
    None
}

/// `None` if another thread took the signal.
fn at_signal(trace: &Trace, task: &RecordedTask, signal: i32) -> Option<Crash> {
    let mut stream = trace.stream(task);
    let mut found = None;
    while let Some(item) = stream.next() {
        match item {
            // A handler that raises the signal again only passes the first one on. A new fault means that
            // the handler of the earlier one was left by a jump.
            StreamItem::Note(&Note::Signal {
                number,
                pc,
                fault_addr,
                ..
            }) if number == signal && (found.is_none() || fault_addr.is_some()) => {
                found = Some((stream.clone(), pc, fault_addr))
            }
            StreamItem::Note(Note::SignalReturn) => found = None,
            _ => {}
        }
    }
    let (stream, pc, fault_addr) = found?;
    let mut crash = Crash {
        signal: signal_name(signal).to_string(),
        address: fault_addr.map(|addr| format!("{addr:#x}")),
        inside: stream.symbol(pc).map(|(name, _)| escaped(name)),
        ..Crash::default()
    };
    add_stack(&mut crash, &stream);
    Some(crash)
}

/// The place of the crash is the innermost statement of the program's own, or else the innermost.
fn add_stack(crash: &mut Crash, stream: &Stream) -> Option<()> {
    let trace = stream.trace();
    let mut statements = Vec::new();
    for frame in stream
        .frames()
        .stack()
        .iter()
        .rev()
        .filter(|it| !it.returned)
    {
        let latest = frame.data.history.latest;
        let site = trace.site(latest.map_or(frame.site, |latest| latest.site));
        statements.extend(site.probes.last().map(|probe| (site, probe, latest)));
    }
    for (_, probe, _) in statements.iter().take(MAX_FRAMES) {
        crash.stack.push(escaped(&probe.function));
        crash
            .stack
            .extend(probe.inlined_into.iter().map(|(name, _)| escaped(name)));
    }
    let own = statements
        .iter()
        .find(|(site, ..)| !is_runtime_name(base_name(&site.module)));
    let &(site, probe, latest) = own.or(statements.first())?;
    let place = SourceLocation::of(site, probe);
    crash.function = Some(place.function);
    crash.file = Some(place.file);
    crash.line = Some(place.line);
    crash.source = place.source;
    crash.inside.take_if(|name| crash.stack.contains(name));

    let mut cursor = trace.cursor(trace.task(latest?.task)?);
    let event = cursor.seek(latest?.index)?;
    crash.position = Some(event.position);
    let hit = event.fired()?.hit;
    for variable in probe.variables_and_globals() {
        let value = variable.value(trace.types(), &hit).to_string();
        crash.vars.insert(escaped(&variable.name), value);
    }
    Some(())
}
