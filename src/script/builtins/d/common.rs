//! What several of D's built-ins need: strings that may be null, and writing to memory.

use crate::script::builtins::entry::{BuiltinCall, BuiltinResult};
use crate::script::dtrace::DFault;
use crate::script::value::ScriptValue;

pub const NULL: ScriptValue = ScriptValue::Long(0);

/// An argument that is a string. A null one is a fault.
pub fn string<'a>(call: &mut BuiltinCall<'a>, index: usize) -> BuiltinResult<&'a [u8]> {
    match &call.arguments[index] {
        ScriptValue::Text(text) => Ok(text),
        ScriptValue::Long(_) => {
            let message = "this string is NULL; test it first, as in `/self->name != NULL/`";
            call.state.d.fail(DFault::BadAddress, 0, message)
        }
    }
}

/// A number that may have been left out.
pub fn optional(call: &BuiltinCall, index: usize) -> Option<i64> {
    call.arguments.get(index).map(ScriptValue::long)
}

/// Makes a result of a string, of which `strsize` keeps only the start.
pub fn cut(call: &BuiltinCall, text: impl AsRef<[u8]>) -> BuiltinResult {
    let text = text.as_ref();
    Ok(text[..text.len().min(call.state.d.options.string_size)].into())
}

/// Only the program's own memory can be written.
pub fn write(call: &mut BuiltinCall, addr: u64, bytes: &[u8]) -> BuiltinResult {
    let Some(room) = call.state.d.memory.bytes(addr, bytes.len()) else {
        let message = format!(
            "write fault at {addr:#x}: only variables, and what this clause has allocated, can be written"
        );
        return call.state.d.fail(DFault::BadAddress, addr, message);
    };
    room.copy_from_slice(bytes);
    Ok(ScriptValue::NOTHING)
}
