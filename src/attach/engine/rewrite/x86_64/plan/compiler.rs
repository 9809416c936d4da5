//! What is known at each point of a plan's code, and how operands get into registers.

use super::chunk::ChunkStart;
use crate::arch::Reg;
use crate::attach::engine::rewrite::function::CopySite;
use crate::attach::engine::rewrite::layout::{TEMPORARIES, element};
use crate::attach::engine::rewrite::refusal::Unmovable;
use crate::attach::engine::rewrite::x86_64::asm::{Assembler, Emitted, emit, gs};
use crate::attach::engine::rewrite::x86_64::borrow::{register, saved};
use crate::attach::engine::rewrite::x86_64::guard::GuardRoutine;
use crate::base::LoadBias;
use crate::vars::plan::{Operand, TEMPS, Temp};
use iced_x86::code_asm::*;

/// The registers that a plan's code changes.
pub const BORROWED: [Reg; 6] = [Reg::RAX, Reg::RDX, Reg::RCX, Reg::RSI, Reg::RDI, Reg::R8];

pub struct PlanCompiler<'a> {
    pub asm: &'a mut Assembler,
    pub site: &'a CopySite,
    bias: LoadBias,
    pub guard: GuardRoutine,
    /// The next chunk goes this far beyond `rdi`.
    lag: i32,
    /// The next chunk is its slot's first.
    pub opens_slot: bool,
}

/// Where a temporary lives.
pub fn temporary(temp: Temp) -> AsmMemoryOperand {
    debug_assert!(temp.0 < TEMPS);
    gs(element(TEMPORARIES, temp.0.into()))
}

impl<'a> PlanCompiler<'a> {
    pub fn new(
        asm: &'a mut Assembler,
        site: &'a CopySite,
        bias: LoadBias,
        guard: GuardRoutine,
        lag: i32,
    ) -> Self {
        PlanCompiler {
            asm,
            site,
            bias,
            guard,
            lag,
            opens_slot: false,
        }
    }

    /// Sets aside the next `fixed_bytes` of the buffer for a chunk, and says where that starts. If
    /// the chunk turns out to have another size, its code adds the difference to `rdi`.
    pub fn next_chunk(&mut self, fixed_bytes: i32) -> ChunkStart {
        let start = ChunkStart {
            offset: self.lag,
            opens_slot: self.opens_slot,
        };
        self.lag += fixed_bytes;
        self.opens_slot = false;
        start
    }

    /// Moves `rdi` to where the next chunk goes. Paths that meet must agree on the lag, so this is
    /// done at every jump and label of the plan.
    pub fn catch_up(&mut self) -> Emitted {
        if self.lag != 0 {
            emit!(self.asm; add(rdi, self.lag));
            self.lag = 0;
        }
        Ok(())
    }

    /// Returns a register with the operand's value: the program's own if that is intact, or else
    /// `scratch`.
    pub fn operand(&mut self, operand: Operand, scratch: AsmRegister64) -> Emitted<AsmRegister64> {
        let asm = &mut *self.asm;
        match operand {
            Operand::Reg(Reg::PC) => emit!(asm; mov(scratch, self.site.pc)),
            Operand::Reg(reg) if BORROWED.contains(&reg) => emit!(asm; mov(scratch, saved(reg))),
            Operand::Reg(reg) if reg.is_general() => return Ok(register(reg)),
            Operand::Const(value) => emit!(asm; mov(scratch, value)),
            Operand::Temp(temp) => emit!(asm; mov(scratch, temporary(temp))),
            Operand::Module(addr) => emit!(asm; mov(scratch, addr.loaded_at(self.bias).0)),
            Operand::Reg(_) | Operand::Input(_) => return Err(Unmovable::Plan),
        }
        Ok(scratch)
    }

    /// Puts the operand's value into a borrowed register, where it can be changed.
    pub fn operand_into(&mut self, operand: Operand, into: AsmRegister64) -> Emitted {
        let value = self.operand(operand, into)?;
        if value != into {
            emit!(self.asm; mov(into, value));
        }
        Ok(())
    }
}
