//! Naming the kernel's addresses, and its backtraces.

use super::entry::{Builtin, BuiltinCall, BuiltinFunction, KernelUse, builtin};
use super::symbols::{addresses, parse_addresses};
use crate::kernel::symbols;

/// What the functions are called that lie between a tracepoint and our own program.
const OWN_FRAMES: [&str; 4] = ["bpf_prog_", "bpf_trace_run", "__bpf_trace_", "__traceiter_"];

/// An entry that needs the kernel's stack.
const fn unwinding(signature: &'static str, doc: &'static str, run: BuiltinFunction) -> Builtin {
    builtin(signature, doc, run).uses(KernelUse::Stack)
}

#[rustfmt::skip]
pub const TABLE: &[Builtin] = &[
    builtin("symname:string(address:long)", "The kernel's function or variable there; the address in hex if there is none.",
        |call| Ok(name(call.long(0) as u64).into())).has_no_effect(),
    builtin("symdata:string(address:long)", "The same with the distance from its start: `schedule+0x1a`.",
        |call| Ok(name_and_offset(call.long(0) as u64).into())).has_no_effect(),
    builtin("modname:string(address:long)", "The module of that symbol, or `kernel`; an error if there is no symbol.", |call| {
        let symbol = symbols::at(call.long(0) as u64).ok_or("no symbol of the kernel holds that address")?;
        Ok(symbol.module.as_deref().unwrap_or("kernel").into())
    }),
    unwinding("backtrace:string()",
        "The addresses on the kernel's stack in hex, each followed by a space. There are none outside a probe of the kernel.",
        |call| Ok(addresses(backtrace(call)).into())),
    unwinding("stack:long(level:long)", "One of those: 0 is in the function that has the tracepoint.",
        |call| Ok((*backtrace(call).get(call.long(0) as usize).ok_or("the stack is not that deep")?).into())),
    unwinding("print_backtrace()", "Prints a line for each frame: the address and its `symdata`.",
        |call| call.print(lines(backtrace(call)))),
    unwinding("sprint_backtrace:string()", "Those lines as a string.", |call| Ok(lines(backtrace(call)).into())),
    builtin("print_stack(stack:string)", "Prints what `backtrace` gave as `print_backtrace` would have.", |call| call.print(saved(call))),
    builtin("print_syms(stack:string)", "The same.", |call| call.print(saved(call))),
    builtin("sprint_stack:string(stack:string)", "Those lines as a string.", |call| Ok(saved(call).into())),
    builtin("sprint_syms:string(stack:string)", "The same.", |call| Ok(saved(call).into())),
];

fn name(addr: u64) -> String {
    match symbols::at(addr) {
        Some(symbol) => symbol.name.clone(),
        None => format!("{addr:#x}"),
    }
}

fn name_and_offset(addr: u64) -> String {
    match symbols::at(addr) {
        Some(symbol) => format!("{}+{:#x}", symbol.name, addr - symbol.addr),
        None => format!("{addr:#x}"),
    }
}

/// The kernel's stack, from the function that has the tracepoint outwards.
pub(super) fn backtrace<'a>(call: &BuiltinCall<'a>) -> &'a [u64] {
    let stack = call.event.kernel.map_or(&[][..], |event| event.stack);
    let is_own = |addr: &u64| {
        symbols::at(*addr).is_some_and(|symbol| {
            OWN_FRAMES
                .iter()
                .any(|start| symbol.name.starts_with(start))
        })
    };
    // Our program itself may have no symbol, but the kernel's function that runs it has.
    let Some(first) = stack.iter().position(is_own) else {
        return stack;
    };
    let count = stack[first..]
        .iter()
        .take_while(|addr| is_own(addr))
        .count();
    &stack[first + count..]
}

fn lines(stack: &[u64]) -> String {
    stack
        .iter()
        .map(|&addr| format!(" {addr:#x} : {}\n", name_and_offset(addr)))
        .collect()
}

/// The lines of a backtrace that `backtrace` gave earlier, and which is the call's argument.
fn saved(call: &BuiltinCall) -> String {
    lines(&parse_addresses(call.text(0)))
}
