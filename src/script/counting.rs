//! Finds the scripts for which the kernel need only count events.
//!
//! A handler that adds constants to globals, under keys that depend only on the probe, does the same
//! at every event, and the order of such handlers does not matter. If a script has no others but for
//! `begin`, `end` and timers, its probes write no records. Each handler then runs once for a whole
//! count, with `ProbeEvent::repeats` set to it. That costs the target less, and no buffer fills however
//! fast the events come.

use super::builtins::{Builtin, d::support};
use super::event::SyscallField;
use super::operator::BinaryOperator;
use super::program::{CheckedScript, FiresAt, GlobalVariable, Node, Operation, Storage};

/// The built-ins of both languages whose value is the same at every event of one probe.
const OF_THE_PROBE: [&str; 8] = [
    "pp",
    "pn",
    "ppfunc",
    "syscall_name",
    "probeprov",
    "probemod",
    "probefunc",
    "probename",
];

pub fn only_counts(script: &CheckedScript) -> bool {
    script.handlers.iter().all(|handler| match handler.when {
        FiresAt::Syscalls(_) | FiresAt::Tracepoint(_) => {
            let root = &handler.body.functions[handler.body.roots[0]];
            handler.entry.roots.is_empty() && only_adds(&root.body, &script.globals)
        }
        // It would run once for a whole count.
        FiresAt::Fault => false,
        _ => !handler.needs_traced_process(),
    })
}

/// Whether running the statement `n` times is the same as running it once with `repeats` of `n`.
fn only_adds(statement: &Node, globals: &[GlobalVariable]) -> bool {
    let operands = &statement.operands;
    let is = |builtin: &Builtin, wanted: &Builtin| std::ptr::eq(builtin, wanted);
    let is_addition = match statement.op {
        Operation::Block => return operands.iter().all(|inner| only_adds(inner, globals)),
        Operation::Store(Storage::Local(_), None) => true,
        // Which entries a wrapping array keeps depends on the order.
        Operation::Increment {
            slot: Storage::Global(global) | Storage::Element(global),
            ..
        }
        | Operation::Store(
            Storage::Global(global) | Storage::Element(global),
            Some(BinaryOperator::Add),
        )
        | Operation::Accumulate(global) => !globals[global].wraps,
        Operation::Builtin { builtin, .. } => {
            is(builtin, &support::START_CLAUSE) || is(builtin, &support::COUNT)
        }
        _ => false,
    };
    is_addition && operands.iter().all(is_same_at_every_event)
}

fn is_same_at_every_event(value: &Node) -> bool {
    match value.op {
        Operation::Const(_)
        | Operation::Load(Storage::Local(_))
        | Operation::Syscall(SyscallField::Number) => true,
        Operation::Builtin { builtin, .. } => {
            OF_THE_PROBE.contains(&builtin.name())
                && value.operands.iter().all(is_same_at_every_event)
        }
        _ => false,
    }
}
