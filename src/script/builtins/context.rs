//! Which probe fired, and in whom.

use super::{Builtin, Call, Outcome, builtin};
use crate::script::value::Value;
use crate::trace::context::Ids;

#[rustfmt::skip]
pub const TABLE: &[Builtin] = &[
    builtin("pp:string()", "The probe point, with wildcards and aliases expanded.",
        |call| Ok(Value::Text(call.event.probe.pp.clone()))),
    builtin("pn:string()", "The probe point as `-l` lists it, or the name of its alias.",
        |call| Ok(Value::Text(call.event.probe.pn.clone()))),
    builtin("ppfunc:string()", "The function in `pp()`, or \"\".",
        |call| Ok(Value::Text(call.event.probe.function.clone()))),
    builtin("is_return:long()", "Whether this is a `.return` probe.", |call| Ok(call.event.probe.is_return.into())),
    builtin("user_mode:long()", "Whether the probe fired in a traced thread.",
        |call| Ok(call.event.pc().is_some().into())),
    builtin("execname:string()", "The thread's name, of at most 15 bytes.",
        |call| Ok(Value::Text(call.event.execname.clone()))),
    builtin("pid:long()", "The id of the process. In `begin`, `end` and timers it is stepdiff's own.",
        |call| Ok(call.event.process.pid.into())),
    builtin("tid:long()", "The id of the thread.", |call| Ok(call.event.tid.into())),
    builtin("ppid:long()", "The id of the process's parent when it was first seen.",
        |call| Ok(call.event.process.parent.ok_or("the parent of this process is not known")?.into())),
    builtin("uid:long()", "The real user id, as at the exec or when stepdiff attached.", |call| id(call, |ids| ids.uid)),
    builtin("euid:long()", "The effective user id, likewise.", |call| id(call, |ids| ids.euid)),
    builtin("gid:long()", "The real group id, likewise.", |call| id(call, |ids| ids.gid)),
    builtin("egid:long()", "The effective group id, likewise.", |call| id(call, |ids| ids.egid)),
    builtin("cmdline_str:string()", "The process's arguments, joined by spaces.", |call| arguments(call, 0, -1, b" ")),
    builtin("cmdline_arg:string(n:long)", "One argument, of which 0 is the program, or \"\".",
        |call| arguments(call, call.long(0), call.long(0), b"")),
    builtin("cmdline_args:string(first:long, last:long, between:string)", "A range of arguments; a negative `last` is the end.",
        |call| arguments(call, call.long(0), call.long(1), call.text(2))),
    builtin("env_var:string(name:string)", "A variable of the environment that the process was started with, or \"\".",
        |call| call.string(call.event.process.context.variables().get(call.text(0)).copied().unwrap_or_default())),
    builtin("target:long()", "The process of `-c` or `-x`, or 0.", |call| Ok(call.world.target.into())),
    builtin("target_set_pid:long(pid:long)", "Whether that is the target or one of its descendants.",
        |call| Ok(i32::try_from(call.long(0)).is_ok_and(|pid| call.world.target_set.contains(&pid)).into())),
    builtin("stp_pid:long()", "The id of the process that runs the script.", |_| Ok(std::process::id().into())),
];

fn id(call: &Call, pick: fn(&Ids) -> u32) -> Outcome {
    Ok(pick(
        call.event
            .process
            .context
            .ids
            .as_ref()
            .ok_or("the ids of this process are not known")?,
    )
    .into())
}

fn arguments(call: &mut Call, first: i64, last: i64, between: &[u8]) -> Outcome {
    let all = call.event.process.context.arguments.iter();
    let chosen: Vec<&[u8]> = all
        .take((last as usize).saturating_add(1))
        .skip(first as usize)
        .map(|it| &it[..])
        .collect();
    call.string(chosen.join(between))
}
