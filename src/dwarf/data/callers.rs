//! Whether a function that the optimiser was free to change still returns its result.
//!
//! If a compiler sees all the callers of a function and none of them needs the result, it stops
//! computing it. gcc then makes a clone named `.isra` or `.part`. LLVM changes the function in place,
//! and may also drop half of a pair, or stop returning the address of a result in memory. The debug
//! info still declares the type of the source, and the register holds whatever it last held.
//!
//! So the machine code has to show that the result is there: the function sets the register, and some
//! caller reads it after the call. A result that is computed but shows no such sign is not shown.

use super::language::Producer;
use super::passing::abi_type;
use super::types::TypeDie;
use crate::arch::abi::{Convention, Passed};
use crate::arch::results::{ResultUse, returns_result_address, use_after_call, writes_register};
use crate::arch::{Effect, Reg, sweep};
use crate::base::LinkAddr;
use crate::dwarf::{Die, Module};
use rustc_hash::FxHashMap;
use std::ops::Range;

/// How many callers in a row may only pass the result on, and how many callees in a row are searched
/// for the instruction that sets it. Each step multiplies the work.
const MAX_CHAIN: u32 = 3;
/// The most calls of one function that are looked at.
const MAX_CALLS: usize = 32;

/// A function with debug info, as the compiler emitted it.
pub struct CompiledFunction {
    pub die: Die,
    pub entry: LinkAddr,
    parts: Vec<Range<LinkAddr>>,
    is_optimised: bool,
}

impl CompiledFunction {
    pub fn around(module: &Module, addr: LinkAddr) -> Option<CompiledFunction> {
        let (code, routine) = module.routine_at(addr)?;
        let die = routine.die()?;
        // clang describes the calls of a function only when it optimises.
        let describes_calls =
            die.flag(gimli::DW_AT_call_all_calls) || die.flag(gimli::DW_AT_GNU_all_call_sites);
        let only_uses_its_frame = routine.has_stored_parameters && !routine.has_location_lists;
        Some(CompiledFunction {
            die,
            entry: routine.entry,
            parts: routine.parts.clone(),
            is_optimised: describes_calls || (code.routines().is_optimised && !only_uses_its_frame),
        })
    }

    /// Whether it is certain to take its arguments and give its result as its declaration says.
    pub fn keeps_its_signature(&self, module: &Module) -> bool {
        if Producer::of(self.die).is_gcc() {
            // gcc changes only clones, which have an origin, and whose names have a suffix.
            let is_original = |name: &str| {
                !name
                    .split('.')
                    .skip(1)
                    .any(|word| ["isra", "part", "constprop"].contains(&word))
            };
            return self.die.attr(gimli::DW_AT_abstract_origin).is_none()
                || module
                    .binary()
                    .symbols()
                    .aliases(self.entry)
                    .iter()
                    .any(|symbol| is_original(symbol.name));
        }
        // ThinLTO exports a local function under such a name, after it may have changed it.
        !self.is_optimised
            || module
                .binary()
                .symbols()
                .aliases(self.entry)
                .iter()
                .any(|symbol| symbol.is_global && !symbol.name.contains(".llvm."))
    }

    /// Whether it returns the address of its result in memory at the return `ret`.
    pub fn returns_address_at(&self, module: &Module, ret: LinkAddr) -> bool {
        let is_in_main_part = self
            .parts
            .iter()
            .any(|part| part.contains(&self.entry) && part.contains(&ret));
        is_in_main_part && returns_result_address(module, &(self.entry..ret))
    }
}

/// A direct call, or the jump of a tail call.
#[derive(Clone, Copy)]
struct DirectCall {
    callee: LinkAddr,
    addr: LinkAddr,
    /// `None` for a jump.
    return_address: Option<LinkAddr>,
}

/// The direct calls in each module, which are found when they are first needed.
#[derive(Default)]
pub struct CallIndex {
    /// By the address of the module's bytes, which stay in place for as long as we run. The calls are
    /// sorted by their callees.
    modules: FxHashMap<usize, Vec<DirectCall>>,
}

impl CallIndex {
    /// Whether `reg` holds a result when the function returns.
    pub(super) fn has_result_in(
        &mut self,
        module: &Module,
        function: &CompiledFunction,
        reg: Reg,
    ) -> bool {
        let calls = self
            .modules
            .entry(module.elf().data().as_ptr().addr())
            .or_insert_with(|| direct_calls(module));
        ResultSearch { module, calls, reg }.has_result(function, MAX_CHAIN)
    }
}

fn direct_calls(module: &Module) -> Vec<DirectCall> {
    let mut calls = Vec::new();
    for instruction in module
        .layout()
        .text()
        .iter()
        .flat_map(|range| sweep(module, range))
    {
        let addr = instruction.addr;
        match instruction.effect {
            Effect::Call(Some(callee)) => calls.push(DirectCall {
                callee,
                addr,
                return_address: Some(instruction.end()),
            }),
            // Most jumps stay within a function, and are never asked about.
            Effect::Jump(callee) | Effect::Branch(callee)
                if !module.binary().symbols().aliases(callee).is_empty() =>
            {
                calls.push(DirectCall {
                    callee,
                    addr,
                    return_address: None,
                });
            }
            _ => {}
        }
    }
    calls.sort_by_key(|call| call.callee);
    calls
}

struct ResultSearch<'a> {
    module: &'a Module,
    calls: &'a [DirectCall],
    reg: Reg,
}

impl ResultSearch<'_> {
    fn has_result(&self, function: &CompiledFunction, chain: u32) -> bool {
        let first = self
            .calls
            .partition_point(|call| call.callee < function.entry);
        let calls: Vec<&DirectCall> = self.calls[first..]
            .iter()
            .take_while(|call| call.callee == function.entry)
            .filter(|call| {
                !function.parts.iter().any(|part| part.contains(&call.addr))
                    || call.return_address.is_some()
            })
            .take(MAX_CALLS)
            .collect();
        if calls.is_empty() {
            // It is only called through pointers, so no compiler could change it. A clone has no address.
            return !Producer::of(function.die).is_gcc()
                && !self
                    .module
                    .binary()
                    .symbols()
                    .aliases(function.entry)
                    .is_empty();
        }
        // gcc keeps its own values in the registers that it knows a callee to leave alone.
        let may_be_callers_own =
            Producer::of(function.die).is_gcc() && !self.is_set_by(&function.parts, MAX_CHAIN);
        !may_be_callers_own && calls.into_iter().any(|call| self.is_used_by(call, chain))
    }

    fn is_used_by(&self, call: &DirectCall, chain: u32) -> bool {
        let found = match call.return_address {
            Some(addr) => use_after_call(self.module, addr, self.reg),
            None => ResultUse::PassedOn,
        };
        match found {
            ResultUse::Read => true,
            ResultUse::PassedOn if chain > 0 => self.is_returned_by_caller(call, chain - 1),
            _ => false,
        }
    }

    /// Whether the caller, which leaves the register alone, has a result of its own in it.
    fn is_returned_by_caller(&self, call: &DirectCall, chain: u32) -> bool {
        let Some(caller) = CompiledFunction::around(self.module, call.addr) else {
            return false;
        };
        if !caller.keeps_its_signature(self.module) {
            return self.has_result(&caller, chain);
        }
        let declared = TypeDie::of(caller.die).and_then(|ty| abi_type(ty, ty.language()));
        match declared.and_then(|ty| Convention::C.result(&ty)) {
            Some(Passed::Registers(pieces)) => {
                pieces.iter().any(|piece| piece.reg == Some(self.reg))
            }
            _ => false,
        }
    }

    /// Whether this code, or a function that it calls, may change the register.
    fn is_set_by(&self, parts: &[Range<LinkAddr>], chain: u32) -> bool {
        if parts
            .iter()
            .any(|part| writes_register(self.module, part, self.reg))
        {
            return true;
        }
        let leads_to_a_write = |effect| match effect {
            Effect::Call(None) => true,
            Effect::Call(Some(callee)) if self.module.binary().is_in_plt(callee) => true,
            Effect::Call(Some(callee)) if chain > 0 => {
                CompiledFunction::around(self.module, callee)
                    .is_some_and(|callee| self.is_set_by(&callee.parts, chain - 1))
            }
            _ => false,
        };
        let instructions = parts.iter().flat_map(|part| sweep(self.module, part));
        let calls =
            instructions.filter(|instruction| matches!(instruction.effect, Effect::Call(_)));
        calls
            .take(MAX_CALLS)
            .any(|call| leads_to_a_write(call.effect))
    }
}
