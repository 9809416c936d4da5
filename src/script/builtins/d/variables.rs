//! D's built-in variables, apart from the probe's arguments.

use super::common::cut;
use super::probe;
use crate::arch;
use crate::base::procfs;
use crate::script::builtins::entry::{
    Builtin, BuiltinCall, BuiltinNeeds, BuiltinResult, KernelUse, builtin,
};
use crate::script::builtins::{context, kernel, kernel_symbols, symbols, time};
use crate::script::value::ScriptValue;

const WALKS_THE_STACK: BuiltinNeeds = BuiltinNeeds::Stop("a backtrace needs the thread's stack");

#[rustfmt::skip]
pub const TABLE: &[Builtin] = &[
    builtin("probeprov:string", "The provider of the probe that fired.",
        |call| cut(call, probe::provider(&call.state.d, call.event))),
    builtin("probemod:string", "Its module.", |call| cut(call, probe::module(&call.state.d, call.event))),
    builtin("probefunc:string", "Its function.", |call| cut(call, probe::function(&call.state.d, call.event))),
    builtin("probename:string", "Its name.", |call| cut(call, probe::name(&call.state.d, call.event))),
    builtin("id:uint_t", "Its id.", |call| Ok(probe::probe_id(&mut call.state.d, call.event).into())),
    builtin("epid:uint_t", "A number for this pair of a clause and a description, counted from 1.",
        |call| Ok((call.state.d.clause + 1).into())),
    builtin("execname:string", "The thread's name, of at most 15 bytes.",
        |call| Ok(ScriptValue::Text(call.event.execname.clone()))).has_no_effect(),
    builtin("execargs:string", "The process's arguments, joined by spaces.",
        |call| cut(call, call.event.process.context.arguments.iter().map(|it| &it[..]).collect::<Vec<_>>().join(&b' ')))
        .needs(BuiltinNeeds::CommandLine),
    builtin("pid:pid_t", "The id of the process. In `BEGIN`, `END` and `tick` it is stepdiff's own.",
        |call| Ok(call.event.process.pid.into())).has_no_effect(),
    builtin("tid:id_t", "The id of the thread.", |call| Ok(call.event.tid.into())).has_no_effect(),
    builtin("ppid:pid_t", "The id of the process's parent.", context::parent).needs(BuiltinNeeds::Credentials),
    builtin("uid:uid_t", "The real user id.", |call| context::id(call, |ids| ids.uid)).needs(BuiltinNeeds::Credentials),
    builtin("gid:gid_t", "The real group id.", |call| context::id(call, |ids| ids.gid)).needs(BuiltinNeeds::Credentials),
    builtin("cpu:int", "The processor on which the probe fired.", kernel::processor).needs(BuiltinNeeds::Processor),
    builtin("curthread:struct task_struct *", "In a probe of the kernel, the thread.", kernel::current_task)
        .uses(KernelUse::Task),
    builtin("errno:int", "At the return of a system call that has failed, its error number. Otherwise 0.",
        |call| {
            let result = call.event.syscall.and_then(|syscall| syscall.result);
            Ok(result.and_then(arch::syscalls::error_number).unwrap_or(0).into())
        }),
    builtin("timestamp:uint64_t", "The time of the event by `CLOCK_MONOTONIC`, in nanoseconds.", time::monotonic::<1>)
        .needs(BuiltinNeeds::Clock),
    builtin("walltimestamp:int64_t", "The time of the event since 1970, in nanoseconds.", time::wall::<1>)
        .needs(BuiltinNeeds::Clock),
    builtin("vtimestamp:uint64_t", "The nanoseconds for which the thread has run on a processor.", running_time)
        .needs(BuiltinNeeds::Stop("the thread's running time is read from the kernel")),
    builtin("ucaller:uint64_t", "The return address of the innermost frame, or 0.",
        |call| Ok(symbols::backtrace(call).unwrap_or_default().get(1).copied().unwrap_or(0).into())).needs(WALKS_THE_STACK),
    builtin("ustackdepth:uint32_t", "The number of frames.",
        |call| Ok(symbols::backtrace(call).unwrap_or_default().len().into())).needs(WALKS_THE_STACK),
    builtin("caller:uint64_t", "In a probe of the kernel, the return address of the function that has the tracepoint. Otherwise 0.",
        |call| Ok(kernel_symbols::backtrace(call).get(1).copied().unwrap_or(0).into())).uses(KernelUse::Stack),
    builtin("stackdepth:uint32_t", "The number of frames of `stack()`.",
        |call| Ok(kernel_symbols::backtrace(call).len().into())).uses(KernelUse::Stack),
    builtin("cwd:string", "The thread's working directory.", |call| super::files::link(call, "cwd")).needs(super::files::READS_PROC),
];

fn running_time(call: &mut BuiltinCall) -> BuiltinResult {
    let statistics =
        std::fs::read_to_string(procfs::path(call.event.tid, "schedstat")).unwrap_or_default();
    match statistics
        .split(' ')
        .next()
        .and_then(|nanos| nanos.parse::<u64>().ok())
    {
        Some(nanos) => Ok(nanos.into()),
        None => Err("this kernel does not tell a thread's running time; use `timestamp`".into()),
    }
}
