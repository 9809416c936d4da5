//! D's subroutines for memory, numbers, addresses and stacks.

use super::common::{cut, optional, write};
use crate::base::base_name;
use crate::kernel::symbols;
use crate::script::builtins::entry::{
    Builtin, BuiltinCall, BuiltinNeeds, BuiltinResult, KernelUse, builtin,
};
use crate::script::builtins::kernel::{is_kernel_address, read_bytes};
use crate::script::builtins::kernel_symbols;
use crate::script::builtins::numbers::swapped;
use crate::script::builtins::symbols::backtrace;
use crate::script::capture::BuiltinCapture;
use crate::script::dtrace::DFault;
use crate::script::process::ModuleMap;
use std::net::{Ipv4Addr, Ipv6Addr};

#[rustfmt::skip]
pub const TABLE: &[Builtin] = &[
    builtin("copyin:void *(address:uintptr_t, size:size_t)", "A copy of that much of the process's memory. It lasts for the clause.",
        |call| {
            let copy = allocate(call, call.long(1))?;
            copy_into(call, copy).and(Ok(copy.into()))
        }).captures(BuiltinCapture::Bytes),
    builtin("copyinto:void(address:uintptr_t, size:size_t, to:void *)", "Copies it to memory that the program has.",
        |call| copy_into(call, call.long(2) as u64)).captures(BuiltinCapture::Bytes),
    builtin("copyinstr:string(address:uintptr_t)", "The C string there in the process.", copyinstr)
        .captures(BuiltinCapture::Text { bounded: false }),
    builtin("copyinstr:string(address:uintptr_t, most:size_t)", "The same, or its first `most` bytes.", copyinstr)
        .captures(BuiltinCapture::Text { bounded: true }),
    builtin("alloca:void *(size:size_t)", "Memory that is filled with zeros, and lasts for the clause.",
        |call| Ok(allocate(call, call.long(0))?.into())),
    builtin("bcopy:void(from:void *, to:void *, size:size_t)", "Copies the kernel's memory or the program's to the program's.",
        |call| {
            let bytes = read_bytes(call, call.long(0) as u64, call.long(2) as usize)?;
            write(call, call.long(1) as u64, &bytes)
        }).uses(KernelUse::Bytes { len_argument: 2 }),
    builtin("speculation:int()", "The id of a free speculation, or 0 if all `nspec` are taken.", speculation)
        .needs(BuiltinNeeds::Order),
    builtin("progenyof:int(pid:pid_t)", "Whether the process is that one, or descends from it.", progenyof)
        .needs(BuiltinNeeds::Credentials),
    builtin("rand:int()", "A random number that is not negative.", |call| Ok(call.state.random(1 << 31).into())),
    builtin("htons:uint16_t(n:uint16_t)", "The number in the network's order of bytes.", swapped::<2>),
    builtin("htonl:uint32_t(n:uint32_t)", "The same for 4 bytes.", swapped::<4>),
    builtin("htonll:uint64_t(n:uint64_t)", "The same for 8.", swapped::<8>),
    builtin("ntohs:uint16_t(n:uint16_t)", "The inverse of `htons`.", swapped::<2>),
    builtin("ntohl:uint32_t(n:uint32_t)", "The inverse of `htonl`.", swapped::<4>),
    builtin("ntohll:uint64_t(n:uint64_t)", "The inverse of `htonll`.", swapped::<8>),
    builtin("inet_ntoa:string(address:void *)", "The IPv4 address there, with dots.", |call| {
        let text = Ipv4Addr::from(octets::<4>(call)?).to_string();
        cut(call, text)
    }).uses(KernelUse::Object { size: 4 }),
    builtin("inet_ntoa6:string(address:struct in6_addr *, strict:int?)",
        "The IPv6 address there. One that holds an IPv4 address is written as that, unless `strict` is set.", inet_ntoa6)
        .uses(KernelUse::Object { size: 16 }),
    builtin("ustack:stack(frames:int?, unused:int?)", "The thread's stack. As a statement it prints it.", ustack)
        .needs(BuiltinNeeds::Stop("a backtrace needs the thread's stack")),
    builtin("uaddr:symbol(address:uintptr_t)", "The address as ``module`function+offset``. As a statement it prints it.",
        |call| Ok(describe(call.event.modules, call.long(0) as u64, 0, Detail::Offset).into())),
    builtin("usym:symbol(address:uintptr_t)", "The same without the offset.", function),
    builtin("ufunc:symbol(address:uintptr_t)", "The same as `usym`.", function),
    builtin("umod:symbol(address:uintptr_t)", "The module alone.", module),
    builtin("stack:stack(frames:int?)", "The kernel's stack. It has no frames outside a probe of the kernel.",
        |call| Ok(frames(call, kernel_symbols::backtrace(call), 0).into())).uses(KernelUse::Stack),
    builtin("sym:symbol(address:uintptr_t)", "An address of the kernel as ``module`function``.", function),
    builtin("func:symbol(address:uintptr_t)", "The same as `sym`.", function),
    builtin("mod:symbol(address:uintptr_t)", "The module alone.", module),
];

fn allocate(call: &mut BuiltinCall, size: i64) -> BuiltinResult<u64> {
    let state = &mut call.state.d;
    let limit = state.options.scratch_size;
    match state.memory.allocate(size as usize, limit) {
        Some(addr) => Ok(addr),
        None => state.fail(
            DFault::NoScratch,
            0,
            format!("a clause can allocate {limit} bytes; raise that with -x scratchsize=N"),
        ),
    }
}

/// What the call has captured of the process.
fn copied(call: &mut BuiltinCall) -> BuiltinResult {
    call.captured().or_else(|why| {
        call.state
            .d
            .fail(DFault::BadAddress, call.arguments[0].long() as u64, why)
    })
}

fn copy_into(call: &mut BuiltinCall, to: u64) -> BuiltinResult {
    let bytes = copied(call)?;
    let wanted = call.long(1) as u64;
    if (bytes.text().len() as u64) < wanted {
        let message =
            format!("{wanted} bytes are more than one call copies; raise that with -x copysize=N");
        return call.state.d.fail(DFault::NoScratch, 0, message);
    }
    write(call, to, bytes.text())
}

fn copyinstr(call: &mut BuiltinCall) -> BuiltinResult {
    let text = copied(call)?;
    cut(call, text.text())
}

fn speculation(call: &mut BuiltinCall) -> BuiltinResult {
    let state = &mut call.state.d;
    let free = state.speculations.iter().position(Option::is_none);
    let index = free.unwrap_or(state.speculations.len());
    if index >= state.options.speculations {
        state.failed_speculations += 1;
        return Ok(0.into());
    }
    if free.is_none() {
        state.speculations.push(None);
    }
    state.speculations[index] = Some(Vec::new());
    Ok((index + 1).into())
}

fn progenyof(call: &mut BuiltinCall) -> BuiltinResult {
    /// No real tree of processes is as deep, and pids that are used again could make a circle.
    const MAX_GENERATIONS: usize = 1024;
    let ancestor = call.long(0) as i32;
    let process = call.event.process;
    if process.pid == ancestor
        || ancestor == call.state.target && call.state.target_set.contains(&process.pid)
    {
        return Ok(true.into());
    }
    let parent_of = |&pid: &i32| crate::base::procfs::status(pid).map(|status| status.ppid);
    let mut ancestors = std::iter::successors(process.parent, parent_of).take(MAX_GENERATIONS);
    Ok(ancestors.any(|pid| pid == ancestor).into())
}

fn octets<const COUNT: usize>(call: &mut BuiltinCall) -> BuiltinResult<[u8; COUNT]> {
    let bytes = read_bytes(call, call.long(0) as u64, COUNT)?;
    Ok(bytes.try_into().expect("so many were read"))
}

fn inet_ntoa6(call: &mut BuiltinCall) -> BuiltinResult {
    let address = Ipv6Addr::from(octets::<16>(call)?);
    let is_strict = optional(call, 1).is_some_and(|strict| strict != 0);
    // `::` and `::1` have the form of IPv4 addresses too.
    let text = match address.to_ipv4().filter(|_| address.to_bits() > 1) {
        Some(old) if !is_strict => old.to_string(),
        Some(old) if address.to_ipv4_mapped().is_none() => format!("::{old}"),
        _ => address.to_string(),
    };
    cut(call, text)
}

/// How much is said of an address.
#[derive(PartialEq)]
enum Detail {
    Module,
    Function,
    Offset,
}

/// Names `addr` by what lies `before` bytes before it.
fn describe(modules: &ModuleMap, addr: u64, before: u64, detail: Detail) -> String {
    let within = addr.wrapping_sub(before);
    // The symbol is its name and its address.
    let (module, symbol) = if is_kernel_address(within)
        && let Some(symbol) = symbols::at(within)
    {
        (
            symbol.module.as_deref().unwrap_or("vmlinux"),
            Some((&symbol.name, symbol.addr)),
        )
    } else if let Some(loaded) = modules.at(within) {
        let symbol = modules
            .locate(within)
            .and_then(|(module, within)| module.symbol_at(within));
        (
            base_name(&loaded.path),
            symbol.map(|symbol| (&symbol.name, symbol.addr.loaded_at(loaded.bias).0)),
        )
    } else {
        return format!("{addr:#x}");
    };
    match symbol {
        _ if detail == Detail::Module => module.to_owned(),
        None => format!("{module}`{addr:#x}"),
        Some((name, start)) => match addr.wrapping_sub(start) {
            offset if offset != 0 && detail == Detail::Offset => {
                format!("{module}`{name}+{offset:#x}")
            }
            _ => format!("{module}`{name}"),
        },
    }
}

fn function(call: &mut BuiltinCall) -> BuiltinResult {
    Ok(describe(call.event.modules, call.long(0) as u64, 0, Detail::Function).into())
}

fn module(call: &mut BuiltinCall) -> BuiltinResult {
    Ok(describe(call.event.modules, call.long(0) as u64, 0, Detail::Module).into())
}

/// `BEGIN`, `END` and `tick` fire in no thread of the target, and so have no frames.
fn ustack(call: &mut BuiltinCall) -> BuiltinResult {
    Ok(frames(call, &backtrace(call).unwrap_or_default(), 1).into())
}

/// A line for as many frames as the call asks for. Those from `first_return` on are return addresses.
fn frames(call: &BuiltinCall, stack: &[u64], first_return: usize) -> String {
    let most = optional(call, 0).map_or(usize::MAX, |most| most as usize);
    let mut lines = String::new();
    for (level, &addr) in stack.iter().take(most).enumerate() {
        // A return address can lie past the end of its function. The byte before it is in the call.
        let before = u64::from(level >= first_return);
        lines += &describe(call.event.modules, addr, before, Detail::Offset);
        lines.push('\n');
    }
    lines
}
