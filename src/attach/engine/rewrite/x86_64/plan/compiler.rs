//! What is known at each point of a plan's code, and how operands get into registers.

use super::cell::CellWord;
use super::chunk::ChunkStart;
use crate::arch::Reg;
use crate::attach::engine::rewrite::function::CopySite;
use crate::attach::engine::rewrite::layout::{TEMPORARIES, element};
use crate::attach::engine::rewrite::refusal::Unmovable;
use crate::attach::engine::rewrite::x86_64::asm::{Assembler, Emitted, emit, gs};
use crate::attach::engine::rewrite::x86_64::borrow::{register, saved};
use crate::attach::engine::rewrite::x86_64::guard::GuardRoutine;
use crate::base::LoadBias;
use crate::trace::shadow::Cell;
use crate::vars::plan::{Op, Operand, Plan, TEMPS, Temp};
use iced_x86::code_asm::*;

/// The registers that the plan's stub changes.
pub fn registers_used(plan: &Plan) -> &'static [Reg] {
    const ALL: [Reg; 7] = [
        Reg::RAX,
        Reg::RDI,
        Reg::RCX,
        Reg::RDX,
        Reg::RSI,
        Reg::R9,
        Reg::R8,
    ];
    // Any stub uses the first two.
    let mut count = 2;
    for slot in &plan.slots {
        if matches!(slot.ops[..], [Op::EmitValue(_)]) {
            continue;
        }
        let needs_r8 = |op: &Op| matches!(op, Op::EmitString { .. } | Op::EmitDigest { .. });
        count = count.max(if slot.ops.iter().any(needs_r8) { 7 } else { 6 });
    }
    &ALL[..count]
}

pub struct PlanCompiler<'a> {
    pub asm: &'a mut Assembler,
    pub site: &'a CopySite,
    bias: LoadBias,
    pub guard: GuardRoutine,
    borrowed: &'static [Reg],
    /// That of the slot which is being compiled.
    pub cell: Cell,
    /// The next chunk goes this far beyond `r9`.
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
    /// Starts the slot that has this cell.
    pub fn new(
        asm: &'a mut Assembler,
        site: &'a CopySite,
        bias: LoadBias,
        guard: GuardRoutine,
        cell: Cell,
    ) -> Self {
        PlanCompiler {
            asm,
            site,
            bias,
            guard,
            borrowed: registers_used(&site.plan),
            cell,
            lag: 0,
            opens_slot: true,
        }
    }

    /// Sets aside the next `fixed_bytes` of the cell for a chunk, and says where that starts. If
    /// the chunk turns out to have another size, its code adds the difference to `r9`.
    pub fn next_chunk(&mut self, fixed_bytes: i32) -> ChunkStart {
        let start = ChunkStart {
            header: CellWord::in_chunks(self.cell, self.lag),
            opens_slot: self.opens_slot,
        };
        self.lag += fixed_bytes;
        self.opens_slot = false;
        start
    }

    /// Moves `r9` to where the next chunk goes. Paths that meet must agree on the lag, so this is
    /// done at every jump and label of the plan.
    pub fn catch_up(&mut self) -> Emitted {
        if self.lag != 0 && !self.cell.holds_one_value() {
            emit!(self.asm; add(r9, self.lag));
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
            Operand::Reg(reg) if self.borrowed.contains(&reg) => {
                emit!(asm; mov(scratch, saved(reg)))
            }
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
