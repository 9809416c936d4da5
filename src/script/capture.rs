//! What a built-in function reads from the target, in terms of the arguments of its call.
//!
//! Where those arguments are known ahead, the checker turns the read into part of the site's plan.
//! Otherwise it is taken straight from the stopped thread, which this file does.

use super::limits::ScriptLimits;
use super::value::ScriptValue;
use crate::arch::Reg;
use crate::vars::{Machine, capture};

#[derive(Clone, Copy)]
pub enum BuiltinCapture {
    /// The number at the first argument.
    Number {
        size: u8,
        signed: bool,
    },
    /// The C string at the first argument. If `bounded`, it is at most as long as the second.
    Text {
        bounded: bool,
    },
    /// The bytes at the first argument: as many as the second, up to `MAXDUMP`.
    Bytes,
    Register(ChooseRegister),
}

/// Picks a register by a call's arguments.
pub type ChooseRegister = fn(&[ScriptValue]) -> Result<RegisterPart, String>;

/// The low `size` bytes of a register.
#[derive(Clone, Copy)]
pub struct RegisterPart {
    pub reg: Reg,
    pub size: u8,
}

impl RegisterPart {
    /// Registers are as wide as a script's numbers.
    const WHOLE: u8 = size_of::<i64>() as u8;

    pub const fn whole(reg: Reg) -> RegisterPart {
        RegisterPart {
            reg,
            size: RegisterPart::WHOLE,
        }
    }

    pub fn is_whole(self) -> bool {
        self.size == RegisterPart::WHOLE
    }
}

impl BuiltinCapture {
    /// Reads it from a stopped thread. A register is read whole, and the built-in narrows it.
    pub fn read_from(
        self,
        thread: &dyn Machine,
        arguments: &[ScriptValue],
        limits: &ScriptLimits,
    ) -> Result<ScriptValue, String> {
        match self {
            BuiltinCapture::Number { size, signed } => {
                let bytes = read_bytes(thread, arguments[0].long() as u64, size.into())?;
                let word = capture::words_of(&bytes).next().unwrap_or(0);
                Ok(narrow(word as i64, size, signed).into())
            }
            BuiltinCapture::Text { bounded } => {
                let addr = arguments[0].long() as u64;
                let most = length_limit(bounded, arguments).min(limits.string_len);
                match thread.read_string(addr, most) {
                    Some(text) => Ok(text.into()),
                    None => Err(read_fault(addr)),
                }
            }
            BuiltinCapture::Bytes => {
                let len = length_limit(true, arguments).min(limits.dump);
                Ok(read_bytes(thread, arguments[0].long() as u64, len)?.into())
            }
            BuiltinCapture::Register(choose) => Ok(thread.register(choose(arguments)?.reg).into()),
        }
    }
}

fn read_bytes(thread: &dyn Machine, addr: u64, len: usize) -> Result<Vec<u8>, String> {
    let mut bytes = vec![0; len];
    if len > 0 && thread.read(addr, &mut bytes).is_none() {
        return Err(read_fault(addr));
    }
    Ok(bytes)
}

/// How many bytes a call asks for. A `bounded` one says so in its second argument.
pub fn length_limit(bounded: bool, arguments: &[ScriptValue]) -> usize {
    if bounded {
        arguments[1].long().max(0) as usize
    } else {
        usize::MAX
    }
}

/// The error for memory that cannot be read.
pub fn read_fault(addr: u64) -> String {
    format!("read fault at {addr:#x}")
}

/// The low `size` bytes of a number, extended to 64 bits.
pub fn narrow(number: i64, size: u8, signed: bool) -> i64 {
    let unused = 64 - 8 * u32::from(size);
    if signed {
        number << unused >> unused
    } else {
        ((number as u64) << unused >> unused) as i64
    }
}
