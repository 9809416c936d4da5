//! Naming addresses, and backtraces.

use super::{Builtin, Call, Needs, Outcome, builtin};
use crate::script::bind::NO_THREAD;
use crate::script::event::{Space, Waiting};
use crate::script::value::Value;

const fn unwinding(
    signature: &'static str,
    doc: &'static str,
    run: fn(&mut Call) -> Outcome,
) -> Builtin {
    builtin(signature, doc, run).needs(Needs::Stop("a backtrace needs the thread's stack"))
}

#[rustfmt::skip]
pub const TABLE: &[Builtin] = &[
    builtin("uaddr:long()", "The address at which the probe fired, or 0.", |call| Ok(call.event.pc().unwrap_or(0).into())),
    builtin("probefunc:string()", "The symbol around that address. In inlined code it differs from `ppfunc()`.",
        |call| Ok(call.event.pc().map(|pc| describe(call.event.space, pc, Style::Name)).unwrap_or_default().into())),
    builtin("usymname:string(address:long)", "The symbol around an address, or the address in hex.", |call| name(call, Style::Name)),
    builtin("usymdata:string(address:long)", "`symbol+offset/size [module]`, as far as those are known.", |call| name(call, Style::Data)),
    builtin("usymfileline:string(address:long)", "`file:line`, or the address in hex.", |call| source(call, |file, line| format!("{file}:{line}"))),
    builtin("usymfile:string(address:long)", "The file alone.", |call| source(call, |file, _| file.into())),
    builtin("usymline:string(address:long)", "The line alone.", |call| source(call, |_, line| line.to_string())),
    builtin("umodname:string(address:long)", "The path of the module around an address; an error if there is none.",
        |call| Ok(call.event.space.at(call.long(0) as u64).ok_or("no module holds that address")?.path.as_str().into())),

    unwinding("ubacktrace:string()", "The pc and the return addresses in hex, each followed by a space.",
        |call| Ok(addresses(&backtrace(call)?).into())),
    unwinding("ucallers:string(n:long)", "The first `n` of those; if `n` is negative, all but the last `-n`.", |call| {
        let (all, wanted) = (backtrace(call)?, call.long(0));
        let count = if wanted < 0 { all.len().saturating_add_signed(wanted as isize) } else { all.len().min(wanted as usize) };
        Ok(addresses(&all[..count]).into())
    }),
    unwinding("ustack:long(level:long)", "One of those: 0 is the pc, and 1 is in the caller.",
        |call| Ok((*backtrace(call)?.get(call.long(0) as usize).ok_or("the stack is not that deep")?).into())),
    unwinding("print_ubacktrace()", "Prints a line for each frame: the address and its `usymdata`.",
        |call| call.print(lines(call, &backtrace(call)?, Style::Full))),
    unwinding("print_ubacktrace_brief()", "The same with only `symbol+offset`.",
        |call| call.print(lines(call, &backtrace(call)?, Style::Brief))),
    unwinding("print_ubacktrace_fileline()", "The same as `print_ubacktrace`, with source lines.",
        |call| call.print(lines(call, &backtrace(call)?, Style::Source))),
    unwinding("sprint_ubacktrace:string()", "A line for each frame: `symbol+offset [file name]`.",
        |call| Ok(lines(call, &backtrace(call)?, Style::Simple).into())),
    builtin("print_ustack(stack:string)", "Prints what `ubacktrace` gave as `print_ubacktrace` would have.", |call| call.print(saved(call))),
    builtin("print_usyms(stack:string)", "The same.", |call| call.print(saved(call))),
    builtin("sprint_ustack:string(stack:string)", "Those lines as a string.", |call| Ok(saved(call).into())),
    builtin("sprint_usyms:string(stack:string)", "The same.", |call| Ok(saved(call).into())),
];

#[derive(Clone, Copy, PartialEq)]
enum Style {
    Name,
    Brief,
    Simple,
    Data,
    Full,
    Source,
}

fn backtrace(call: &Call) -> Outcome<Vec<u64>> {
    let thread = call.event.thread.ok_or(NO_THREAD)?;
    let stack = crate::dwarf::backtrace(
        &Waiting(thread, call.event.space),
        call.world.limits.backtrace,
    );
    Ok(stack.into_iter().map(|addr| addr.0).collect())
}

fn addresses(stack: &[u64]) -> String {
    stack.iter().map(|addr| format!("{addr:#x} ")).collect()
}

fn name(call: &Call, style: Style) -> Outcome {
    Ok(describe(call.event.space, call.long(0) as u64, style).into())
}

fn source(call: &Call, write: fn(&str, u32) -> String) -> Outcome {
    let addr = call.long(0) as u64;
    Ok(Value::from(line_at(call.event.space, addr).map_or_else(
        || format!("{addr:#x}"),
        |(file, line)| write(&file, line),
    )))
}

fn line_at(space: &Space, addr: u64) -> Option<(String, u32)> {
    let (module, addr) = space.locate(addr)?;
    let innermost = crate::dwarf::inline_chain(module, addr)
        .into_iter()
        .next()?;
    Some((innermost.file?, innermost.line))
}

fn saved(call: &Call) -> String {
    let text = String::from_utf8_lossy(call.text(0));
    let stack = text
        .split_whitespace()
        .filter_map(|word| u64::from_str_radix(word.trim_start_matches("0x"), 16).ok());
    lines(call, &stack.collect::<Vec<_>>(), Style::Full)
}

fn lines(call: &Call, stack: &[u64], style: Style) -> String {
    let line = |(level, &addr): (usize, &u64)| {
        // A return address can lie past the end of the line, and even of the function, that made the call.
        let text = describe_within(
            call.event.space,
            addr,
            addr.wrapping_sub(u64::from(level > 0)),
            style,
        );
        if matches!(style, Style::Full | Style::Source) {
            format!(" {addr:#x} : {text}\n")
        } else {
            text + "\n"
        }
    };
    stack.iter().enumerate().map(line).collect()
}

fn describe(space: &Space, addr: u64, style: Style) -> String {
    describe_within(space, addr, addr, style)
}

/// Names `addr` by the symbol and the line around `within`.
fn describe_within(space: &Space, addr: u64, within: u64, style: Style) -> String {
    let Some(mapped) = space.at(within) else {
        return format!("{addr:#x}");
    };
    let path = if style == Style::Simple {
        mapped.path.rsplit('/').next().unwrap_or_default()
    } else {
        &mapped.path
    };
    let Some(symbol) = space
        .locate(within)
        .and_then(|(module, within)| module.symbol_at(within))
    else {
        return match style {
            Style::Name | Style::Brief => format!("{addr:#x}"),
            _ => format!("{addr:#x} [{path}+{:#x}]", addr - mapped.range.start),
        };
    };
    let (name, offset) = (
        &symbol.name,
        addr.wrapping_sub(symbol.addr.loaded_at(mapped.bias).0),
    );
    let source = (style == Style::Source)
        .then(|| line_at(space, within))
        .flatten();
    let source = source
        .map(|(file, line)| format!(" at {file}:{line}"))
        .unwrap_or_default();
    match style {
        Style::Name => name.clone(),
        Style::Brief => format!("{name}+{offset:#x}"),
        Style::Simple => format!("{name}+{offset:#x} [{path}]"),
        Style::Data | Style::Full | Style::Source => {
            format!("{name}+{offset:#x}/{:#x}{source} [{path}]", symbol.size)
        }
    }
}
