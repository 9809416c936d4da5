//! Naming addresses, and backtraces.

use super::entry::{Builtin, BuiltinCall, BuiltinFunction, BuiltinNeeds, BuiltinResult, builtin};
use crate::arch::Reg;
use crate::base::{LoadBias, RuntimeAddr};
use crate::dwarf::{self, Module, ThreadStack};
use crate::script::bound::NO_THREAD;
use crate::script::process::ModuleMap;
use crate::vars::Machine;
use std::sync::Arc;

/// An entry that walks the thread's stack.
const fn unwinding(signature: &'static str, doc: &'static str, run: BuiltinFunction) -> Builtin {
    builtin(signature, doc, run).needs(BuiltinNeeds::Stop("a backtrace needs the thread's stack"))
}

#[rustfmt::skip]
pub const TABLE: &[Builtin] = &[
    builtin("uaddr:long()", "The address at which the probe fired, or 0.", |call| Ok(call.event.pc().unwrap_or(0).into())),
    builtin("probefunc:string()", "The symbol around that address. In inlined code it differs from `ppfunc()`.",
        probed_function),
    builtin("usymname:string(address:long)", "The symbol around an address, or the address in hex.", |call| name(call, AddressStyle::Name)),
    builtin("usymdata:string(address:long)", "`symbol+offset/size [module]`, as far as those are known.", |call| name(call, AddressStyle::Data)),
    builtin("usymfileline:string(address:long)", "`file:line`, or the address in hex.", |call| source(call, |file, line| format!("{file}:{line}"))),
    builtin("usymfile:string(address:long)", "The file alone.", |call| source(call, |file, _| file.into())),
    builtin("usymline:string(address:long)", "The line alone.", |call| source(call, |_, line| line.to_string())),
    builtin("umodname:string(address:long)", "The path of the module around an address; an error if there is none.",
        |call| Ok(call.event.modules.at(call.long(0) as u64).ok_or("no module holds that address")?.path.as_str().into())),

    unwinding("ubacktrace:string()", "The pc and the return addresses in hex, each followed by a space.",
        |call| Ok(addresses(&backtrace(call)?).into())),
    unwinding("ucallers:string(n:long)", "The first `n` of those; if `n` is negative, all but the last `-n`.", |call| {
        let all = backtrace(call)?;
        let wanted = call.long(0);
        let count = if wanted < 0 { all.len().saturating_add_signed(wanted as isize) } else { all.len().min(wanted as usize) };
        Ok(addresses(&all[..count]).into())
    }),
    unwinding("ustack:long(level:long)", "One of those: 0 is the pc, and 1 is in the caller.",
        |call| Ok((*backtrace(call)?.get(call.long(0) as usize).ok_or("the stack is not that deep")?).into())),
    unwinding("print_ubacktrace()", "Prints a line for each frame: the address and its `usymdata`.",
        |call| call.print(lines(call, &backtrace(call)?, AddressStyle::Full))),
    unwinding("print_ubacktrace_brief()", "The same with only `symbol+offset`.",
        |call| call.print(lines(call, &backtrace(call)?, AddressStyle::Brief))),
    unwinding("print_ubacktrace_fileline()", "The same as `print_ubacktrace`, with source lines.",
        |call| call.print(lines(call, &backtrace(call)?, AddressStyle::Source))),
    unwinding("sprint_ubacktrace:string()", "A line for each frame: `symbol+offset [file name]`.",
        |call| Ok(lines(call, &backtrace(call)?, AddressStyle::Simple).into())),
    builtin("print_ustack(stack:string)", "Prints what `ubacktrace` gave as `print_ubacktrace` would have.", |call| call.print(saved(call))),
    builtin("print_usyms(stack:string)", "The same.", |call| call.print(saved(call))),
    builtin("sprint_ustack:string(stack:string)", "Those lines as a string.", |call| Ok(saved(call).into())),
    builtin("sprint_usyms:string(stack:string)", "The same.", |call| Ok(saved(call).into())),
];

/// How much is said of an address.
#[derive(Clone, Copy, PartialEq)]
enum AddressStyle {
    /// `symbol`
    Name,
    /// `symbol+offset`
    Brief,
    /// `symbol+offset [file name]`
    Simple,
    /// `symbol+offset/size [path]`
    Data,
    /// The same as `Data`. In a backtrace the address stands before it.
    Full,
    /// The same as `Full`, with the source line.
    Source,
}

/// A stopped thread, as the unwinder sees it.
struct StoppedThread<'a> {
    thread: &'a dyn Machine,
    modules: &'a ModuleMap,
}

impl ThreadStack for StoppedThread<'_> {
    fn register(&self, reg: Reg) -> Option<u64> {
        Some(self.thread.register(reg))
    }

    fn word(&self, addr: u64) -> Option<u64> {
        self.thread.read_word(addr)
    }

    fn module(&self, addr: RuntimeAddr) -> Option<(Arc<Module>, LoadBias)> {
        let loaded = self.modules.at(addr.0)?;
        Some((loaded.module.clone()?, loaded.bias))
    }
}

/// At a named system call it is the kernel's function, such as `sys_read`.
fn probed_function(call: &mut BuiltinCall) -> BuiltinResult {
    let event = call.event;
    if event.syscall.is_some() && !event.probe.function.is_empty() {
        return Ok(event.probe.function[..].into());
    }
    Ok(event
        .pc()
        .map(|pc| describe(event.modules, pc, AddressStyle::Name))
        .unwrap_or_default()
        .into())
}

/// The pc, and then the return addresses.
pub(super) fn backtrace(call: &BuiltinCall) -> BuiltinResult<Vec<u64>> {
    let thread = call.event.thread.ok_or(NO_THREAD)?;
    let stopped = StoppedThread {
        thread,
        modules: call.event.modules,
    };
    let stack = dwarf::backtrace(&stopped, call.state.limits.backtrace);
    Ok(stack.into_iter().map(|addr| addr.0).collect())
}

pub(super) fn addresses(stack: &[u64]) -> String {
    stack.iter().map(|addr| format!("{addr:#x} ")).collect()
}

/// Names the address that is the call's argument.
fn name(call: &BuiltinCall, style: AddressStyle) -> BuiltinResult {
    Ok(describe(call.event.modules, call.long(0) as u64, style).into())
}

/// Writes the file and the line of the address that is the call's argument.
fn source(call: &BuiltinCall, write: fn(&str, u32) -> String) -> BuiltinResult {
    let addr = call.long(0) as u64;
    match line_at(call.event.modules, addr) {
        Some((file, line)) => Ok(write(&file, line).into()),
        None => Ok(format!("{addr:#x}").into()),
    }
}

fn line_at(modules: &ModuleMap, addr: u64) -> Option<(String, u32)> {
    let (module, addr) = modules.locate(addr)?;
    let innermost = module.inline_chain(addr).into_iter().next()?;
    Some((innermost.file?, innermost.line))
}

/// The lines of a backtrace that `ubacktrace` gave earlier, and which is the call's argument.
fn saved(call: &BuiltinCall) -> String {
    lines(call, &parse_addresses(call.text(0)), AddressStyle::Full)
}

/// The inverse of `addresses`.
pub(super) fn parse_addresses(text: &[u8]) -> Vec<u64> {
    let mut stack = Vec::new();
    for word in String::from_utf8_lossy(text).split_whitespace() {
        if let Ok(addr) = u64::from_str_radix(word.trim_start_matches("0x"), 16) {
            stack.push(addr);
        }
    }
    stack
}

/// A line for each frame.
fn lines(call: &BuiltinCall, stack: &[u64], style: AddressStyle) -> String {
    let mut lines = String::new();
    for (level, &addr) in stack.iter().enumerate() {
        // A return address can lie past the end of the line that made the call, and even past the
        // end of its function. The byte before it is part of the call.
        let within = if level == 0 {
            addr
        } else {
            addr.wrapping_sub(1)
        };
        if matches!(style, AddressStyle::Full | AddressStyle::Source) {
            lines += &format!(" {addr:#x} : ");
        }
        lines += &describe_within(call.event.modules, addr, within, style);
        lines.push('\n');
    }
    lines
}

fn describe(modules: &ModuleMap, addr: u64, style: AddressStyle) -> String {
    describe_within(modules, addr, addr, style)
}

/// Names `addr` by the symbol and the line around `within`.
fn describe_within(modules: &ModuleMap, addr: u64, within: u64, style: AddressStyle) -> String {
    let Some(loaded) = modules.at(within) else {
        return format!("{addr:#x}");
    };
    let path = match style {
        AddressStyle::Simple => loaded.path.rsplit('/').next().unwrap_or_default(),
        _ => &loaded.path,
    };
    let symbol = modules
        .locate(within)
        .and_then(|(module, within)| module.symbol_at(within));
    let Some(symbol) = symbol else {
        return match style {
            AddressStyle::Name | AddressStyle::Brief => format!("{addr:#x}"),
            _ => format!("{addr:#x} [{path}+{:#x}]", addr - loaded.range.start),
        };
    };
    let name = &symbol.name;
    let offset = addr.wrapping_sub(symbol.addr.loaded_at(loaded.bias).0);
    let mut source = String::new();
    if style == AddressStyle::Source
        && let Some((file, line)) = line_at(modules, within)
    {
        source = format!(" at {file}:{line}");
    }
    match style {
        AddressStyle::Name => name.clone(),
        AddressStyle::Brief => format!("{name}+{offset:#x}"),
        AddressStyle::Simple => format!("{name}+{offset:#x} [{path}]"),
        AddressStyle::Data | AddressStyle::Full | AddressStyle::Source => {
            format!("{name}+{offset:#x}/{:#x}{source} [{path}]", symbol.size)
        }
    }
}
