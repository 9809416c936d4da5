//! Which probe fired, and in whom.

use super::entry::{Builtin, BuiltinCall, BuiltinNeeds, BuiltinResult, builtin};
use crate::script::value::ScriptValue;
use crate::trace::context::Ids;

#[rustfmt::skip]
pub const TABLE: &[Builtin] = &[
    builtin("pp:string()", "The probe point, with wildcards and aliases expanded.",
        |call| Ok(ScriptValue::Text(call.event.probe.pp.clone()))),
    builtin("pn:string()", "The probe point as `-l` lists it, or the name of its alias.",
        |call| Ok(ScriptValue::Text(call.event.probe.pn.clone()))),
    builtin("ppfunc:string()", "The function in `pp()`, or \"\".",
        |call| Ok(ScriptValue::Text(call.event.probe.function.clone()))),
    builtin("pnlabel:string()", "The label in `pn()`, or \"\".", label),
    builtin("is_return:long()", "Whether this is a `.return` probe.", |call| Ok(call.event.probe.is_return.into())),
    builtin("user_mode:long()", "Whether the probe fired in a traced thread.",
        |call| Ok(call.event.pc().is_some().into())),
    builtin("execname:string()", "The thread's name, of at most 15 bytes.",
        |call| Ok(ScriptValue::Text(call.event.execname.clone()))).has_no_effect(),
    builtin("pid:long()", "The id of the process. In `begin`, `end` and timers it is stepdiff's own.",
        |call| Ok(call.event.process.pid.into())).has_no_effect(),
    builtin("tid:long()", "The id of the thread.", |call| Ok(call.event.tid.into())).has_no_effect(),
    builtin("ppid:long()", "The id of the process's parent when it was first seen.",
        parent).needs(BuiltinNeeds::Credentials),
    builtin("uid:long()", "The real user id, as at the exec or when stepdiff attached.", |call| id(call, |ids| ids.uid)).needs(BuiltinNeeds::Credentials),
    builtin("euid:long()", "The effective user id, likewise.", |call| id(call, |ids| ids.euid)).needs(BuiltinNeeds::Credentials),
    builtin("gid:long()", "The real group id, likewise.", |call| id(call, |ids| ids.gid)).needs(BuiltinNeeds::Credentials),
    builtin("egid:long()", "The effective group id, likewise.", |call| id(call, |ids| ids.egid)).needs(BuiltinNeeds::Credentials),
    builtin("cmdline_str:string()", "The process's arguments, joined by spaces.", |call| arguments(call, 0, -1, b" ")).needs(BuiltinNeeds::CommandLine),
    builtin("cmdline_arg:string(n:long)", "One argument, of which 0 is the program, or \"\".",
        |call| arguments(call, call.long(0), call.long(0), b"")).needs(BuiltinNeeds::CommandLine),
    builtin("cmdline_args:string(first:long, last:long, between:string)", "A range of arguments; a negative `last` is the end.",
        |call| arguments(call, call.long(0), call.long(1), call.text(2))).needs(BuiltinNeeds::CommandLine),
    builtin("env_var:string(name:string)", "A variable of the environment that the process was started with, or \"\".",
        environment_variable),
    builtin("target:long()", "The process of `-c` or `-x`, or 0.", |call| Ok(call.state.target.into())).has_no_effect(),
    builtin("target_set_pid:long(pid:long)", "Whether that is the target or one of its descendants.",
        |call| Ok(i32::try_from(call.long(0)).is_ok_and(|pid| call.state.target_set.contains(&pid)).into())),
    builtin("stp_pid:long()", "The id of the process that runs the script.", |_| Ok(std::process::id().into())),
];

fn label(call: &mut BuiltinCall) -> BuiltinResult {
    let point = String::from_utf8_lossy(&call.event.probe.pn);
    let after_opening = point.rsplit_once(".label(\"").map_or("", |(_, rest)| rest);
    Ok(after_opening.split('"').next().unwrap_or_default().into())
}

pub(super) fn parent(call: &mut BuiltinCall) -> BuiltinResult {
    Ok(call
        .event
        .process
        .parent
        .ok_or("the parent of this process is not known")?
        .into())
}

fn environment_variable(call: &mut BuiltinCall) -> BuiltinResult {
    let context = &call.event.process.context;
    if call.event.kernel.is_some() && context.program.is_empty() {
        return Err("a probe in the kernel does not know the environment; give a target and `--engine ptrace`".into());
    }
    call.string(
        context
            .variables()
            .get(call.text(0))
            .copied()
            .unwrap_or_default(),
    )
}

/// One of the user and group ids of the process.
pub(super) fn id(call: &BuiltinCall, pick: fn(&Ids) -> u32) -> BuiltinResult {
    match &call.event.process.context.ids {
        Some(ids) => Ok(pick(ids).into()),
        None => Err("the ids of this process are not known".into()),
    }
}

/// The arguments from `first` to `last`, joined. A negative index counts as beyond the end.
fn arguments(call: &mut BuiltinCall, first: i64, last: i64, between: &[u8]) -> BuiltinResult {
    let wanted = first as usize..=last as usize;
    let mut chosen: Vec<&[u8]> = Vec::new();
    for (index, argument) in call.event.process.context.arguments.iter().enumerate() {
        if wanted.contains(&index) {
            chosen.push(argument);
        }
    }
    call.string(chosen.join(between))
}
