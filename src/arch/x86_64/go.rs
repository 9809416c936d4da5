//! Go's conventions on x86-64.

use super::regs::Reg;

/// Since Go 1.17, `r14` points at the running goroutine's `runtime.g` in all compiled Go code.
pub const GOROUTINE_REGISTER: Reg = Reg(14);
