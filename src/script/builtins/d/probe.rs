//! Which probe has fired, and the start of the line that says so.

use crate::base::base_name;
use crate::kernel::syscalls;
use crate::script::builtins::state::BuiltinState;
use crate::script::dtrace::{DState, ProbeNaming};
use crate::script::event::ProbeEvent;
use std::io::Write;

fn naming(state: &DState) -> &ProbeNaming {
    &state.program.clauses[state.clause].naming
}

/// A provider in a process has that process's pid in its name.
pub fn provider(state: &DState, event: &ProbeEvent) -> String {
    if let Some(provider) = &naming(state).provider {
        return provider.clone();
    }
    let provider = event
        .probe
        .mark
        .as_ref()
        .map_or("pid", |mark| &mark.provider);
    format!("{provider}{}", event.process.pid)
}

pub fn module(state: &DState, event: &ProbeEvent) -> String {
    match (&naming(state).module, event.site) {
        (Some(module), _) => module.clone(),
        (None, Some((module, _))) => base_name(&module.path().to_string_lossy()).to_owned(),
        (None, None) => String::new(),
    }
}

pub fn function(state: &DState, event: &ProbeEvent) -> String {
    if let Some(function) = &naming(state).function {
        return function.clone();
    }
    if let Some(call) = event.syscall {
        return syscalls::numbered(call.number)
            .map(|call| call.name.clone())
            .unwrap_or_default();
    }
    if event.probe.function.is_empty()
        && let Some((module, addr)) = event.site
        && let Some(symbol) = module.symbol_at(addr)
    {
        return symbol.name.clone();
    }
    String::from_utf8_lossy(&event.probe.function).into_owned()
}

pub fn name(state: &DState, event: &ProbeEvent) -> String {
    match (&naming(state).name, &event.probe.mark) {
        (Some(name), _) => name.clone(),
        (None, Some(mark)) => mark.name.replace("__", "-"),
        (None, None) => String::new(),
    }
}

/// `provider:module:function:name`
pub fn full_name(state: &DState, event: &ProbeEvent) -> String {
    [provider, module, function, name]
        .map(|part| part(state, event))
        .join(":")
}

/// The id of the running clause's probe.
pub fn probe_id(state: &mut DState, event: &ProbeEvent) -> u32 {
    if let Some(id) = naming(state).id {
        return id;
    }
    if let Some(call) = event.syscall {
        return ProbeNaming::syscall_id(call.number as u32, call.result.is_some());
    }
    let full_name = [
        module(state, event),
        function(state, event),
        name(state, event),
    ]
    .join(":");

    let next = ProbeNaming::FIRST_PROCESS_ID + state.process_probe_ids.len() as u32;
    *state.process_probe_ids.entry(full_name).or_insert(next)
}

/// Starts a record with the columns CPU, ID and FUNCTION:NAME, or with those of `flowindent`.
pub fn write_columns(state: &mut BuiltinState, event: &ProbeEvent) {
    let state = &mut state.d;
    if state.options.quiet && !state.options.flow_indent {
        return;
    }
    let (function, name) = (function(state, event), name(state, event));
    let mut columns = Vec::new();
    // Writing to a vector cannot fail.
    if !state.options.omits_ids {
        // Only the kernel's probes note the processor. The others would have to stop the thread.
        let is_own = event.tid == std::process::id() as i32;
        let _ = match event.kernel {
            Some(kernel) => write!(columns, "{:3} ", kernel.cpu),
            None if is_own => write!(columns, "{:3} ", nix::sched::sched_getcpu().unwrap_or(0)),
            None => write!(columns, "  - "),
        };
        if !state.options.flow_indent {
            let _ = write!(columns, "{:6} ", probe_id(state, event));
        }
    }
    let _ = match state.options.flow_indent {
        true => write!(columns, "{:41} ", flow(state, event, &function, &name)),
        false => write!(columns, "{:>32} ", format!("{function}:{name}")),
    };
    state.record.extend(columns);
}

/// An arrow for an entry or a return, indented by the depth of the thread's calls.
fn flow(state: &mut DState, event: &ProbeEvent, function: &str, name: &str) -> String {
    const STEP: usize = 2;
    /// Entries whose returns are not probed would indent without end.
    const MAX_INDENT: usize = 1024;
    let before = state.indents.remove(&event.tid).unwrap_or(0);
    let (arrow, indent, after) = match (name.rsplit('-').next(), event.syscall.is_some()) {
        (Some("entry"), is_syscall) => (
            if is_syscall { " => " } else { " -> " },
            before,
            before + STEP,
        ),
        (Some("return"), is_syscall) => {
            let outer = before.saturating_sub(STEP);
            (if is_syscall { " <= " } else { " <- " }, outer, outer)
        }
        _ => ("| ", before, before),
    };
    if after > 0 {
        state.indents.insert(event.tid, after.min(MAX_INDENT));
    }
    match arrow {
        "| " => format!("{:indent$}{arrow}{function}:{name}", ""),
        _ => format!("{:indent$}{arrow}{function}", ""),
    }
}
