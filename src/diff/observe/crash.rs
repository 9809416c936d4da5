//! Describes the crash of the bad run: its signal, and where its thread stood.

use crate::base::{base_name, escaped};
use crate::diff::align::TaskPair;
use crate::diff::report::model::Crash;
use crate::diff::report::secrets::{Secrets, hidden, names_secret};
use crate::dwarf::is_runtime_name;
use crate::trace::context::signal_name;
use crate::trace::note::{Ending, Note};
use crate::trace::{Probe, RecordedTask, StreamItem, Trace};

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

/// The first task of the bad run that died of its own fault, unless its counterpart did so too.
/// `secrets` is `None` if they are to be shown.
pub fn find_crash(bad: &Trace, pairs: &[TaskPair], secrets: Option<&Secrets>) -> Option<Crash> {
    for pair in pairs {
        let endings = pair.tasks.map(|task| task.and_then(RecordedTask::ending));
        if let (Some(task), Some(Ending::Killed(signal))) = (pair.tasks.bad, endings.bad)
            && FAULTS.contains(&signal)
            && endings.good != endings.bad
            && let Some((mut crash, hit)) = at_signal(bad, task, signal)
        {
            crash.task.clone_from(&pair.label);
            add_variables(&mut crash, bad, task, hit, secrets);
            return Some(crash);
        }
    }
    None
}

/// Also returns the number of the statement's hit. `None` if another thread took the signal.
fn at_signal(trace: &Trace, task: &RecordedTask, signal: i32) -> Option<(Crash, u64)> {
    let mut stream = trace.stream(task);
    // By frame, the number of its latest hit.
    let mut latest_hits: Vec<u64> = Vec::new();
    let mut found = None;
    while let Some(item) = stream.next() {
        let (pc, fault_addr) = match item {
            StreamItem::Hit(hit) => {
                let depth = hit.stack().len();
                let is_event = !hit.site.probes.is_empty();
                latest_hits.resize(depth, 0);
                if let Some(latest) = latest_hits.last_mut().filter(|_| is_event) {
                    *latest = stream.hits();
                }
                continue;
            }
            // A handler that raises the signal again only passes the first one on.
            StreamItem::Note(&Note::Signal {
                number,
                pc,
                fault_addr,
                ..
            }) if number == signal => (pc, fault_addr),
            StreamItem::Note(Note::SignalReturn) => {
                found = None;
                continue;
            }
            StreamItem::Note(_) => continue,
        };
        if found.is_some() {
            continue;
        }
        let mut crash = Crash {
            signal: signal_name(signal).to_string(),
            address: fault_addr.map(|addr| format!("{addr:#x}")),
            inside: stream.symbol(pc).map(|(name, _)| escaped(name)),
            ..Crash::default()
        };
        let mut statements: Vec<(&Probe, bool, u64)> = Vec::new();
        for (depth, frame) in stream.frames().stack().iter().enumerate().rev() {
            let site = trace.site(frame.site);
            if let Some(probe) = site.probes.last().filter(|_| !frame.returned) {
                let is_own = !is_runtime_name(base_name(&site.module));
                statements.push((probe, is_own, latest_hits.get(depth).copied().unwrap_or(0)));
            }
        }
        for (probe, ..) in statements.iter().take(MAX_FRAMES) {
            crash.stack.push(escaped(&probe.function));
            crash
                .stack
                .extend(probe.inlined_into.iter().map(|(name, _)| escaped(name)));
        }
        let own = statements.iter().find(|(_, is_own, _)| *is_own);
        let mut hit = 0;
        if let Some(&(probe, _, latest)) = own.or(statements.first()) {
            crash.function = Some(escaped(&probe.function));
            crash.file = Some(escaped(&probe.file));
            crash.line = Some(probe.line);
            crash.source = probe
                .text
                .as_ref()
                .map(|it| escaped(&it.trim().replace('\t', " ")));
            crash.inside.take_if(|name| crash.stack.contains(name));
            hit = latest;
        }
        found = Some((crash, hit));
    }
    found
}

fn add_variables(
    crash: &mut Crash,
    trace: &Trace,
    task: &RecordedTask,
    hit: u64,
    secrets: Option<&Secrets>,
) {
    let mut stream = trace.stream(task);
    while stream.hits() < hit
        && let Some(item) = stream.next()
    {
        let StreamItem::Hit(found) = item else {
            continue;
        };
        if found.stream().hits() != hit {
            continue;
        }
        for variable in found
            .site
            .probes
            .last()
            .iter()
            .flat_map(|probe| &probe.variables)
        {
            let mut value = variable.value(trace.types(), &found).to_string();
            let is_named =
                names_secret(&variable.name) || value.contains('=') && names_secret(&value);
            if secrets.is_some_and(|secrets| is_named || secrets.are_in(&value)) {
                value = hidden(value);
            }
            crash.vars.insert(escaped(&variable.name), value);
        }
    }
}
