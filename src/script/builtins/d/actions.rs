//! D's actions.
//!
//! Those whose signatures end in `...` take values of any type. The checker gives them indices into
//! the tables of `DProgram` before their other arguments.

use super::common::{optional, string};
use crate::script::builtins::entry::{
    Builtin, BuiltinCall, BuiltinNeeds, BuiltinResult, KernelUse, builtin,
};
use crate::script::builtins::kernel::read_bytes;
use crate::script::dtrace::{DFault, DPiece, DState, DatumKind, print_aggregations, write_dump};
use crate::script::value::ScriptValue;

const DONE: BuiltinResult = Ok(ScriptValue::NOTHING);

const fn ordered(
    signature: &'static str,
    doc: &'static str,
    run: fn(&mut BuiltinCall) -> BuiltinResult,
) -> Builtin {
    builtin(signature, doc, run).needs(BuiltinNeeds::Order)
}

#[rustfmt::skip]
pub const TABLE: &[Builtin] = &[
    builtin("trace(...)", "Prints one value, in a form that depends on its type.", trace),
    builtin("printf(...)", "Prints values by a format, as in C.", printf),
    builtin("print(...)", "Prints what a pointer points to, with its type and the members that are not 0.", print)
        .uses(KernelUse::Bytes { len_argument: 1 }),
    builtin("tracemem(address:uintptr_t, size:size_t, shown:size_t?)",
        "Dumps `size` bytes of the kernel or of a `copyin`, or only the first `shown` of them.", tracemem)
        .uses(KernelUse::Bytes { len_argument: 1 }),
    ordered("printa(...)", "Prints aggregations, by a format if one comes first. There, `%@d` is a value.", printa),
    ordered("clear(which:aggregation)", "Sets an aggregation's values to 0.", |call| {
        call.state.d.aggregations[call.arguments[0].long() as usize].clear();
        DONE
    }),
    ordered("trunc(which:aggregation, count:int64_t?)",
        "Keeps the `count` greatest entries, or the least if it is negative, or none.", |call| {
            let count = optional(call, 1).unwrap_or(0);
            call.state.d.aggregations[call.arguments[0].long() as usize].truncate(count);
            DONE
        }),
    ordered("normalize(which:aggregation, divisor:int64_t)", "Has the values divided when they are printed.",
        |call| normalize(call, call.long(1))),
    ordered("denormalize(which:aggregation)", "Undoes that.", |call| normalize(call, 1)),
    ordered("setopt(name:string, value:string?)", "Changes an option that concerns printing.", setopt),
    ordered("exit(status:int)", "Ends the program once this clause is through. Then `END` fires.", |call| {
        call.state.exiting = true;
        call.state.d.exit_status = Some(call.long(0) as u8);
        DONE
    }),
];

#[rustfmt::skip]
pub const SPECULATIONS: &[Builtin] = &[
    ordered("speculate(id:int)", "Holds back the clause's output in that speculation. If it has none, leaves the clause.",
        |call| {
            let state = &mut call.state.d;
            let index = (call.arguments[0].long() as usize).wrapping_sub(1);
            state.speculating = state.speculations.get(index).and_then(|it| it.as_ref().map(|_| index));
            Ok(state.speculating.is_some().into())
        }),
    ordered("commit(id:int)", "Prints what the speculation holds, and frees it.", |call| {
        let held = take_speculation(call)?;
        if !held.is_empty() {
            call.state.d.write_heading(&mut call.state.out);
        }
        call.print(held)
    }),
    ordered("discard(id:int)", "Frees it.", |call| take_speculation(call).and(DONE)),
];

fn take_speculation(call: &mut BuiltinCall) -> BuiltinResult<Vec<u8>> {
    let id = call.long(0) as usize;
    let state = &mut call.state.d;
    if id > state.options.speculations {
        return state.fail(
            DFault::IllegalOperation,
            0,
            format!("{} is not an id that `speculation()` gives", id as i64),
        );
    }
    Ok(state
        .speculations
        .get_mut(id.wrapping_sub(1))
        .and_then(Option::take)
        .unwrap_or_default())
}

/// The arguments are the index of the value's kind, and the value.
fn trace(call: &mut BuiltinCall) -> BuiltinResult {
    let kind = call.state.d.program.datums[call.long(0) as usize];
    if kind == DatumKind::String {
        string(call, 1)?;
    }
    let state = &mut call.state.d;
    kind.write_traced(&call.arguments[1], &state.options, &mut state.record);
    DONE
}

/// The arguments are the index of the format, and its values.
fn printf(call: &mut BuiltinCall) -> BuiltinResult {
    let program = call.state.d.program.clone();
    let format = &program.formats[call.long(0) as usize];
    let mut index = 0;
    for piece in &format.0 {
        if let DPiece::Conversion(conversion) = piece {
            index += conversion.directive.value_types().len();
            if conversion.datum == DatumKind::String {
                string(call, index)?;
            }
        }
    }
    let state = &mut call.state.d;
    format.write(
        &call.arguments[1..],
        &state.options,
        &mut state.record,
        |_, _| {},
    );
    DONE
}

/// The arguments are the address, how many bytes are shown, and the index of their layout.
fn print(call: &mut BuiltinCall) -> BuiltinResult {
    let addr = call.long(0) as u64;
    let bytes = read_bytes(call, addr, call.long(1) as usize)?;
    let state = &mut call.state.d;
    state.program.layouts[call.arguments[2].long() as usize].print(addr, &bytes, &mut state.record);
    DONE
}

fn tracemem(call: &mut BuiltinCall) -> BuiltinResult {
    let size = call.long(1) as usize;
    let shown = optional(call, 2).map_or(size, |shown| size.min(shown as usize));
    let bytes = read_bytes(call, call.long(0) as u64, shown)?;
    if !bytes.is_empty() {
        write_dump(&bytes, &mut call.state.d.record);
    }
    DONE
}

/// The arguments are the index of the format or -1, and the indices of the aggregations.
fn printa(call: &mut BuiltinCall) -> BuiltinResult {
    let DState {
        program,
        aggregations,
        options,
        record,
        ..
    } = &mut call.state.d;
    let format = program.formats.get(call.arguments[0].long() as usize);
    let indices = call.arguments[1..]
        .iter()
        .map(|index| index.long() as usize);
    if format.is_none() {
        record.push(b'\n');
    }
    let chosen: Vec<_> = indices.clone().map(|index| &aggregations[index]).collect();
    print_aggregations(&chosen, format, options, record);
    for index in indices {
        aggregations[index].was_printed |= !aggregations[index].is_empty();
    }
    DONE
}

fn normalize(call: &mut BuiltinCall, divisor: i64) -> BuiltinResult {
    let state = &mut call.state.d;
    if divisor == 0 {
        return state.fail(DFault::DivisionByZero, 0, "division by 0");
    }
    state.aggregations[call.arguments[0].long() as usize].divisor = divisor;
    DONE
}

/// As in DTrace, an option that cannot be set is reported, and the clause goes on.
fn setopt(call: &mut BuiltinCall) -> BuiltinResult {
    let name = String::from_utf8_lossy(string(call, 0)?);
    let mut value = None;
    if call.arguments.len() > 1 {
        value = Some(String::from_utf8_lossy(string(call, 1)?));
    }
    if let Err(why) = call.state.d.options.change(&name, value.as_deref()) {
        call.warn(why);
    }
    DONE
}
