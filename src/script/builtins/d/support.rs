//! What the checker calls for D's operators and statements. A program cannot name these.
//!
//! A structure that is a value, and not a place in memory, is a string of its bytes. One that was
//! never assigned is the number 0, and reads as zeros.

use super::common::{cut, string, write};
use super::probe;
use crate::script::builtins::entry::{
    Builtin, BuiltinCall, BuiltinNeeds, BuiltinResult, KernelUse, builtin,
};
use crate::script::builtins::kernel::{read_bytes, read_string};
use crate::script::dtrace::DFault;
use crate::script::limits::MAX_SPECULATION_BYTES;
use crate::script::value::ScriptValue;
use crate::vars::capture::words_of;

pub static START_CLAUSE: Builtin = builtin("start_clause(index)", "", |call| {
    call.state.d.start_clause(call.arguments[0].long() as usize);
    Ok(ScriptValue::NOTHING)
})
.needs(BuiltinNeeds::NoEffect);

pub static START_RECORD: Builtin = builtin("start_record()", "", |call| {
    probe::write_columns(call.state, call.event);
    Ok(ScriptValue::NOTHING)
});

pub static END_RECORD: Builtin = builtin("end_record()", "", end_record);

pub static AGGREGATE: Builtin = builtin("aggregate(index, value, weight, keys...)", "", |call| {
    let aggregation = &mut call.state.d.aggregations[call.arguments[0].long() as usize];
    aggregation.add(
        &call.arguments[3..],
        call.arguments[1].long(),
        call.arguments[2].long(),
    )?;
    Ok(ScriptValue::NOTHING)
});

pub static COUNT: Builtin = builtin("count(index, keys...)", "", |call| {
    let aggregation = &mut call.state.d.aggregations[call.arguments[0].long() as usize];
    aggregation.add(&call.arguments[1..], 0, call.event.repeats)?;
    Ok(ScriptValue::NOTHING)
});

pub static DIVIDE: Builtin = builtin(
    "divide(left, right, is_signed, gives_remainder)",
    "",
    |call| {
        let (left, right) = (call.long(0), call.long(1));
        Ok(ScriptValue::Long(
            match (call.long(2) != 0, call.long(3) != 0) {
                _ if right == 0 => {
                    return call
                        .state
                        .d
                        .fail(DFault::DivisionByZero, 0, "division by 0");
                }
                (true, false) => left.wrapping_div(right),
                (true, true) => left.wrapping_rem(right),
                (false, false) => (left as u64 / right as u64) as i64,
                (false, true) => (left as u64 % right as u64) as i64,
            },
        ))
    },
);

/// Gives the index, if it is below the length.
pub static CHECK_INDEX: Builtin = builtin("check_index(index, len)", "", |call| {
    let (index, len) = (call.long(0), call.long(1));
    if (0..len).contains(&index) {
        return Ok(index.into());
    }
    call.state.d.fail(
        DFault::BadIndex,
        index as u64,
        format!("the index {index} is outside the array, which has {len} elements"),
    )
})
.needs(BuiltinNeeds::SameAsFirstArgument);

pub static LOAD_BYTES: Builtin = builtin("load_bytes(address, len)", "", |call| {
    Ok(read_bytes(call, call.long(0) as u64, call.long(1) as usize)?.into())
})
.uses(KernelUse::Bytes { len_argument: 1 });

pub static LOAD_STRING: Builtin = builtin("load_string(address, most)", "", |call| {
    Ok(read_string(call, call.long(0) as u64, call.long(1) as usize)?.into())
})
.uses(KernelUse::Text { bounded: true });

pub static STORE: Builtin = builtin("store(address, value, size)", "", |call| {
    write(
        call,
        call.long(0) as u64,
        &encoded(&call.arguments[1], call.long(2) as usize),
    )
});

/// The address of a copy of a string or of a structure. A null string has the address 0.
pub static ADDRESS_OF_COPY: Builtin =
    builtin("address_of_copy(value, size)", "", |call| {
        match &call.arguments[0] {
            ScriptValue::Text(bytes) => Ok(call
                .state
                .d
                .memory
                .add_temporary(bytes, call.arguments[1].long() as usize)
                .into()),
            ScriptValue::Long(_) => Ok(0.into()),
        }
    });

/// The bytes of a part of a structure.
pub static PART: Builtin = builtin("part(whole, offset, size)", "", |call| {
    let (offset, size) = (call.long(1) as usize, call.long(2) as usize);
    Ok(encoded(&call.arguments[0], offset + size)[offset..].into())
});

/// A copy of a structure in which a part has been replaced.
pub static WITH_PART: Builtin = builtin(
    "with_part(whole, whole_size, offset, value, size)",
    "",
    |call| {
        let mut whole = encoded(&call.arguments[0], call.long(1) as usize);
        let part = encoded(&call.arguments[3], call.long(4) as usize);
        whole[call.long(2) as usize..][..part.len()].copy_from_slice(&part);
        Ok(whole.into())
    },
);

pub static NUMBER_OF_BYTES: Builtin = builtin("number_of_bytes(bytes)", "", |call| {
    Ok(words_of(call.text(0)).next().unwrap_or(0).into())
});

pub static STRING_OF_BYTES: Builtin = builtin("string_of_bytes(bytes)", "", |call| {
    let bytes = string(call, 0)?;
    cut(
        call,
        &bytes[..memchr::memchr(0, bytes).unwrap_or(bytes.len())],
    )
});

/// `arg0` of a function's return: how far into the function the instruction is that returns.
pub static RETURN_OFFSET: Builtin = builtin("return_offset()", "", |call| {
    let site = call
        .event
        .site
        .and_then(|(module, addr)| Some(addr.0 - module.symbol_at(addr)?.addr.0));
    Ok(site
        .ok_or("no symbol says where this function starts")?
        .into())
});

/// A number or some bytes, as exactly `size` bytes.
fn encoded(value: &ScriptValue, size: usize) -> Vec<u8> {
    let mut bytes = match value {
        ScriptValue::Long(number) => number.to_le_bytes().to_vec(),
        ScriptValue::Text(bytes) => bytes.to_vec(),
    };
    bytes.resize(size, 0);
    bytes
}

fn end_record(call: &mut BuiltinCall) -> BuiltinResult {
    let state = &mut call.state.d;
    if !state.options.quiet {
        state.record.push(b'\n');
    }
    let Some(index) = state.speculating else {
        state.write_heading(&mut call.state.out);
        call.state.out.extend_from_slice(&state.record);
        return Ok(ScriptValue::NOTHING);
    };
    // The clause itself may have discarded it.
    if let Some(held) = &mut state.speculations[index] {
        if held.len() + state.record.len() > MAX_SPECULATION_BYTES {
            let size = MAX_SPECULATION_BYTES >> 20;
            return Err(format!(
                "speculation {} is full at {size} MiB; commit or discard it sooner",
                index + 1
            ));
        }
        held.extend_from_slice(&state.record);
    }
    Ok(ScriptValue::NOTHING)
}
