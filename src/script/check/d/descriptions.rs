//! From `provider:module:function:name` to probes, for the providers that are in no process.

use super::checker::DChecker;
use super::probe::{
    DerivedProbe, DescriptionEnd, DescriptionPattern, ListedProbe, ProbeArguments, ProbeMatch, fits,
};
use crate::kernel::{self, Btf, Tracepoint, syscalls};
use crate::script::diagnostic::{Diagnostic, Result, Span};
use crate::script::dtrace::{ProbeNaming, period_nanos};
use crate::script::front::ast::Identifier;
use crate::script::program::{FiresAt, SyscallSet, TaskMilestone};
use std::rc::Rc;

/// The timers that `-l` shows. Any other is made when a description names it.
const LISTED_TIMERS: [&str; 7] = [
    "profile-97",
    "profile-199",
    "profile-499",
    "profile-997",
    "tick-1",
    "tick-10",
    "tick-100",
];

/// Providers that need probes on the kernel's functions, or DTrace's own changes to the kernel.
const NOT_PROVIDED: [&str; 12] = [
    "fbt",
    "rawfbt",
    "lockstat",
    "cpc",
    "sched",
    "io",
    "ip",
    "tcp",
    "udp",
    "vminfo",
    "sysinfo",
    "plockstat",
];

/// What serves a probe of the proc provider.
#[derive(Clone, Copy)]
enum ProcSource {
    Task(TaskMilestone),
    Syscall { name: &'static str, returns: bool },
    Tracepoint(&'static str),
}

/// Whether a row of `PROC_PROBES` is for a run that has a target, for one that has none, or for both.
#[derive(Clone, Copy, PartialEq)]
enum Run {
    WithTarget,
    SystemWide,
    Any,
}

type ProcRow = (
    &'static str,
    Run,
    ProcSource,
    Option<&'static str>,
    &'static [&'static str],
);

/// The name of each probe, when the row applies, its source, its condition and its arguments. A
/// target is followed with ptrace, which needs no root.
#[rustfmt::skip]
const PROC_PROBES: [ProcRow; 19] = {
    use {ProcSource::*, Run::*};
    [
        ("create", WithTarget, Task(TaskMilestone::CreatesProcess), None, &["__child"]),
        ("create", SystemWide, Tracepoint("sched_process_fork"), Some("__forks_process"), &["__forked_process"]),
        ("lwp-create", WithTarget, Task(TaskMilestone::CreatesThread), None, &["__new_thread"]),
        ("lwp-create", SystemWide, Tracepoint("sched_process_fork"), None, &["__forked_thread"]),
        ("start", WithTarget, Task(TaskMilestone::ProcessStarts), None, &[]),
        ("lwp-start", WithTarget, Task(TaskMilestone::ThreadStarts), None, &[]),
        ("exec", Any, Syscall { name: "execve", returns: false }, None, &["__first_path"]),
        ("exec", Any, Syscall { name: "execveat", returns: false }, None, &["__second_path"]),
        ("exec-failure", Any, Syscall { name: "execve", returns: true }, Some("__errno"), &["__errno"]),
        ("exec-failure", Any, Syscall { name: "execveat", returns: true }, Some("__errno"), &["__errno"]),
        ("exec-success", WithTarget, Task(TaskMilestone::HasExecuted), None, &[]),
        ("exec-success", SystemWide, Tracepoint("sched_process_exec"), None, &[]),
        ("exit", WithTarget, Task(TaskMilestone::ProcessEnds), None, &["__first"]),
        ("exit", SystemWide, Tracepoint("sched_process_exit"), Some("__is_last_thread"), &["__exit_reason"]),
        ("lwp-exit", WithTarget, Task(TaskMilestone::ThreadEnds), None, &[]),
        ("lwp-exit", SystemWide, Tracepoint("sched_process_exit"), None, &[]),
        ("signal-handle", WithTarget, Task(TaskMilestone::GetsSignal), None, &["__first"]),
        ("signal-handle", SystemWide, Tracepoint("signal_deliver"), None, &["__first"]),
        ("signal-send", Any, Tracepoint("signal_generate"), Some("__is_not_for_tracer"), &["__signalled_thread", "__signalled_process", "__first"]),
    ]
};

impl DescriptionPattern {
    /// Whether it matches a probe that has only a provider and a name.
    fn fits_bare(&self, provider: &str, name: &str) -> bool {
        fits(&self.provider, provider)
            && fits(&self.module, "")
            && fits(&self.function, "")
            && fits(&self.name, name)
    }
}

fn tracepoints(span: Span) -> Result<&'static [Tracepoint]> {
    kernel::tracepoints().map_err(|why| Diagnostic::semantic(span, why))
}

impl DChecker<'_> {
    /// The probes that a description matches. To match none is an error, unless `-Z` was given.
    pub fn match_description(
        &mut self,
        written: &Identifier,
        end: DescriptionEnd,
    ) -> Result<Vec<ProbeMatch>> {
        let span = written.span;
        let description = self.split_description(written, end)?;
        let mut matches = own_probes(&description);
        matches.extend(self.timers(&description));
        matches.extend(syscall_probes(&description));
        matches.extend(self.proc_probes(&description, span)?);
        matches.extend(self.process_probes(&description, span)?);
        // Reading the kernel's types takes a while, and `BEGIN` should not have to wait for it.
        let names_one = !description.name.is_empty() && !description.name.contains(['*', '?', '[']);
        if matches.is_empty() || !names_one || !description.provider.is_empty() {
            match tracepoint_probes(&description, span) {
                Ok(found) => matches.extend(found),
                Err(error) if description.provider == "sdt" => return Err(error),
                Err(_) => {}
            }
        }
        if matches.is_empty() && !self.program.options.allows_no_match {
            let help = match &*description.provider {
                provider if NOT_PROVIDED.contains(&provider) => {
                    format!("there is no provider `{provider}`; the kernel is probed at its tracepoints, which `-l -P sdt` lists")
                }
                "proc" if self.finder.target.root.is_none() => "`start` and `lwp-start` need -c or -p; `-l -P proc` lists the others".into(),
                _ => "-l lists probes, and -Z lets a description match none; a provider in a process is written `name$target`".into(),
            };
            return Err(Diagnostic::semantic(
                span,
                format!("`{}` does not match any probes", written.text),
            )
            .help(help));
        }
        Ok(matches)
    }

    /// Expands the macros but for `$target`, and finds which parts have been left out.
    fn split_description(
        &mut self,
        written: &Identifier,
        end: DescriptionEnd,
    ) -> Result<DescriptionPattern> {
        let mut text = String::new();
        let mut rest = &*written.text;
        while let Some((before, after)) = rest.split_once('$') {
            let after = after.strip_prefix('$').unwrap_or(after);
            let is_numbered = after.starts_with(|first: char| first.is_ascii_digit());
            let len = after
                .bytes()
                .take_while(|byte| {
                    if is_numbered {
                        byte.is_ascii_digit()
                    } else {
                        byte.is_ascii_alphabetic()
                    }
                })
                .count();
            let value = self.macro_text(&after[..len], written.span)?;
            text += before;
            text += &value.map_or("$target".into(), |bytes| {
                String::from_utf8_lossy(&bytes).into_owned()
            });
            rest = &after[len..];
        }
        text += rest;
        let mut parts: Vec<String> = text.split(':').map(String::from).collect();
        let Some(missing) = (end as usize).checked_sub(parts.len()) else {
            let error = Diagnostic::semantic(
                written.span,
                format!("this description has more than {} parts", end as usize),
            );
            return Err(error
                .help("it is `provider:module:function:name`; write `?` for a colon in a name"));
        };
        parts.splice(0..0, vec![String::new(); missing]);
        parts.resize(4, String::new());
        let [provider, module, function, name] = parts.try_into().expect("there are four");
        Ok(DescriptionPattern {
            provider,
            module,
            function,
            name,
        })
    }

    fn timers(&mut self, description: &DescriptionPattern) -> Vec<ProbeMatch> {
        let is_pattern = description.name.is_empty() || description.name.contains(['*', '?', '[']);
        let names = if is_pattern {
            &LISTED_TIMERS[..]
        } else {
            &[&*description.name]
        };
        let mut matches = Vec::new();
        for name in names
            .iter()
            .filter(|name| description.fits_bare("profile", name))
        {
            let Some((kind, Some(period))) = name
                .split_once('-')
                .map(|(kind, rate)| (kind, period_nanos(rate)))
            else {
                continue;
            };
            let (when, arguments) = match kind {
                "tick" => (FiresAt::Timer { period, spread: 0 }, ProbeArguments::None),
                "profile" => (FiresAt::Profile { period }, ProbeArguments::Profile),
                _ => continue,
            };
            let position = self
                .timers
                .iter()
                .position(|known| known == name)
                .unwrap_or_else(|| {
                    self.timers.push((*name).to_owned());
                    self.timers.len() - 1
                });
            let id = ProbeNaming::FIRST_TIMER_ID + position as u32;
            matches.push(ProbeMatch::single(
                when,
                arguments,
                ListedProbe::new(Some(id), ["profile", "", "", name]),
            ));
        }
        matches
    }

    fn proc_probes(&self, description: &DescriptionPattern, span: Span) -> Result<Vec<ProbeMatch>> {
        let this_run = if self.finder.target.root.is_some() {
            Run::WithTarget
        } else {
            Run::SystemWide
        };
        let mut matches = Vec::new();
        for (name, run, source, condition, arguments) in PROC_PROBES {
            if run != this_run && run != Run::Any || !description.fits_bare("proc", name) {
                continue;
            }
            let (when, raw_arguments) = match source {
                ProcSource::Task(event) => (FiresAt::Task(event), ProbeArguments::OfEvent(1)),
                ProcSource::Syscall { name, returns } => {
                    let numbers = crate::arch::syscalls::number(name)
                        .map(|number| number as u32)
                        .into_iter()
                        .collect();
                    (
                        FiresAt::Syscalls(Rc::new(SyscallSet { numbers, returns })),
                        ProbeArguments::Syscall { returns },
                    )
                }
                ProcSource::Tracepoint(name) => {
                    let Some(tracepoint) = tracepoints(span)?.iter().find(|it| it.name == name)
                    else {
                        continue;
                    };
                    (
                        FiresAt::Tracepoint(tracepoint),
                        ProbeArguments::Tracepoint(tracepoint),
                    )
                }
            };
            let position = PROC_PROBES
                .iter()
                .position(|row| row.0 == name)
                .unwrap_or(0);
            let probe = ListedProbe::new(
                Some(ProbeNaming::FIRST_PROC_ID + position as u32),
                ["proc", "", "", name],
            );
            let mut matched = ProbeMatch::single(when, raw_arguments, probe);
            matched.derived = Some(DerivedProbe {
                condition,
                arguments,
            });
            // Two rows that serve one probe are listed once.
            if matches
                .last()
                .is_some_and(|last: &ProbeMatch| last.naming.id == matched.naming.id)
            {
                matched.listed.clear();
            }
            matches.push(matched);
        }
        Ok(matches)
    }
}

fn own_probes(description: &DescriptionPattern) -> Vec<ProbeMatch> {
    let all = [
        ("BEGIN", FiresAt::Begin(0), ProbeArguments::None),
        ("END", FiresAt::End(0), ProbeArguments::None),
        ("ERROR", FiresAt::Fault, ProbeArguments::OfEvent(6)),
    ];
    let mut matches = Vec::new();
    for (id, (name, when, arguments)) in (1..).zip(all) {
        if description.fits_bare("dtrace", name) {
            matches.push(ProbeMatch::single(
                when,
                arguments,
                ListedProbe::new(Some(id), ["dtrace", "", "", name]),
            ));
        }
    }
    matches
}

fn syscall_probes(description: &DescriptionPattern) -> Vec<ProbeMatch> {
    let mut matches = Vec::new();
    for (name, returns) in [("entry", false), ("return", true)] {
        if !fits(&description.provider, "syscall")
            || !fits(&description.module, "vmlinux")
            || !fits(&description.name, name)
        {
            continue;
        }
        let mut numbers = Vec::new();
        let mut listed = Vec::new();
        for call in syscalls::all()
            .iter()
            .filter(|call| fits(&description.function, &call.name))
        {
            numbers.push(call.number);
            let id = ProbeNaming::syscall_id(call.number, returns);
            let mut probe = ListedProbe::new(Some(id), ["syscall", "vmlinux", &call.name, name]);
            if !returns {
                probe.arguments.extend(
                    call.parameters
                        .iter()
                        .map(|parameter| format!("long {}", parameter.name)),
                );
            }
            listed.push(probe);
        }
        let Some(first) = listed.first().cloned() else {
            continue;
        };
        let when = FiresAt::Syscalls(Rc::new(SyscallSet { numbers, returns }));
        let mut matched = ProbeMatch {
            listed,
            ..ProbeMatch::single(when, ProbeArguments::Syscall { returns }, first)
        };
        matched.naming.id = None;
        matched.naming.function = None;
        matches.push(matched);
    }
    matches
}

/// The module of a tracepoint is its subsystem.
fn tracepoint_probes(description: &DescriptionPattern, span: Span) -> Result<Vec<ProbeMatch>> {
    let mut matches = Vec::new();
    if !fits(&description.provider, "sdt") || !fits(&description.function, "") {
        return Ok(matches);
    }
    let name = if description.name.contains('[') {
        description.name.clone()
    } else {
        description.name.replace('-', "_")
    };
    for tracepoint in tracepoints(span)?
        .iter()
        .filter(|tracepoint| fits(&name, tracepoint.name))
    {
        let module = tracepoint.subsystem().unwrap_or("vmlinux");
        if !fits(&description.module, module) && description.module != "vmlinux" {
            continue;
        }
        let id = ProbeNaming::FIRST_TRACEPOINT_ID + tracepoint.index as u32;
        let mut probe = ListedProbe::new(Some(id), ["sdt", module, "", tracepoint.name]);
        if let Ok(types) = Btf::of_this_kernel() {
            probe.arguments.extend(
                tracepoint
                    .arguments
                    .iter()
                    .map(|(name, ty)| format!("{} {name}", types.spell(*ty))),
            );
        }
        matches.push(ProbeMatch::single(
            FiresAt::Tracepoint(tracepoint),
            ProbeArguments::Tracepoint(tracepoint),
            probe,
        ));
    }
    Ok(matches)
}
