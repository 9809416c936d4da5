//! Walks a thread's stack by its call frame information, so frame pointers are not needed.

use super::Module;
use super::elf::cfi::{Expressions, UnwindRow};
use crate::arch::{Reg, abi};
use crate::base::{LoadBias, RuntimeAddr};
use gimli::{EvaluationResult, RegisterRule};
use std::sync::Arc;

/// The expressions of signal frames, stubs and realigned stacks have about ten operations.
const MAX_OPERATIONS: u32 = 1000;

/// The thread whose stack is walked.
pub trait ThreadStack {
    /// A general register, or `Reg::PC`.
    fn register(&self, reg: Reg) -> Option<u64>;
    fn word(&self, addr: u64) -> Option<u64>;
    fn module(&self, addr: RuntimeAddr) -> Option<(Arc<Module>, LoadBias)>;
}

/// The general registers and the pc, by their DWARF numbers.
type FrameRegisters = [Option<u64>; Reg::GENERAL_COUNT + 1];

/// The pc, and then each return address, as far as they can be found and up to `limit` in all.
pub fn backtrace(stack: &dyn ThreadStack, limit: usize) -> Vec<RuntimeAddr> {
    let innermost = MachineFrame {
        registers: std::array::from_fn(|index| stack.register(Reg(index as u16))),
        was_calling: false,
    };
    let frames = std::iter::successors(Some(innermost), |frame| frame.caller(stack));
    frames
        .map_while(|frame| frame.get(Reg::PC).filter(|&pc| pc != 0))
        .take(limit)
        .map(RuntimeAddr)
        .collect()
}

struct MachineFrame {
    registers: FrameRegisters,
    /// The pc is a return address, which may lie past the end of its function.
    was_calling: bool,
}

impl MachineFrame {
    fn get(&self, reg: Reg) -> Option<u64> {
        *self.registers.get(usize::from(reg.0))?
    }

    fn caller(&self, stack: &dyn ThreadStack) -> Option<MachineFrame> {
        let pc = RuntimeAddr(self.get(Reg::PC)?.checked_sub(self.was_calling.into())?);
        let (module, bias) = stack.module(pc)?;
        let addr = pc.linked(bias);
        let mut caller = None;
        module.visit_unwind_rows(addr, &mut |fde, row, expressions| {
            if row.contains(addr.0) {
                let unwinder = RowUnwinder {
                    frame: self,
                    stack,
                    expressions,
                    encoding: fde.cie().encoding(),
                };
                caller = unwinder.apply(row).map(|registers| MachineFrame {
                    registers,
                    was_calling: !fde.is_signal_trampoline(),
                });
            }
        });
        if caller.is_none() && module.is_stub(addr) {
            caller = self.leave_frameless(stack);
        }
        // Damaged rules can lead from a frame to itself.
        caller.filter(|caller| caller.registers != self.registers)
    }

    /// The caller of code that has put nothing on the stack, as a PLT stub has not.
    fn leave_frameless(&self, stack: &dyn ThreadStack) -> Option<MachineFrame> {
        let top = self.get(Reg::STACK_POINTER)?;
        let mut registers = self.registers;
        registers[usize::from(Reg::PC.0)] =
            abi::entry_return_address(|reg| self.get(reg), |addr| stack.word(addr));
        registers[usize::from(Reg::STACK_POINTER.0)] =
            top.checked_add(abi::CFA_ABOVE_ENTRY_STACK_POINTER);
        Some(MachineFrame {
            registers,
            was_calling: true,
        })
    }
}

/// Applies one row of call frame information to a frame, to get the registers of its caller.
struct RowUnwinder<'s> {
    frame: &'s MachineFrame,
    stack: &'s dyn ThreadStack,
    expressions: &'s Expressions<'s>,
    encoding: gimli::Encoding,
}

impl RowUnwinder<'_> {
    fn apply(&self, row: &UnwindRow) -> Option<FrameRegisters> {
        let cfa = match *row.cfa() {
            gimli::CfaRule::RegisterAndOffset { register, offset } => {
                self.frame.get(Reg(register.0))?.wrapping_add_signed(offset)
            }
            gimli::CfaRule::Expression(expression) => self.evaluate(expression, None)?,
        };
        Some(std::array::from_fn(|index| {
            let reg = Reg(index as u16);
            match row.register(gimli::Register(reg.0)) {
                None if reg == Reg::STACK_POINTER => Some(cfa),
                None if reg == Reg::PC => None,
                None | Some(RegisterRule::SameValue) => self.frame.get(reg),
                Some(RegisterRule::Offset(offset)) => {
                    self.stack.word(cfa.wrapping_add_signed(offset))
                }
                Some(RegisterRule::ValOffset(offset)) => Some(cfa.wrapping_add_signed(offset)),
                Some(RegisterRule::Register(other)) => self.frame.get(Reg(other.0)),
                Some(RegisterRule::Expression(expression)) => {
                    self.stack.word(self.evaluate(expression, Some(cfa))?)
                }
                Some(RegisterRule::ValExpression(expression)) => {
                    self.evaluate(expression, Some(cfa))
                }
                Some(_) => None,
            }
        }))
    }

    fn evaluate(
        &self,
        expression: gimli::UnwindExpression<usize>,
        cfa: Option<u64>,
    ) -> Option<u64> {
        let mut evaluation = (self.expressions)(expression)?.evaluation(self.encoding);
        evaluation.set_max_iterations(MAX_OPERATIONS);
        if let Some(cfa) = cfa {
            evaluation.set_initial_value(cfa);
        }
        let mut state = evaluation.evaluate();
        loop {
            state = match state.ok()? {
                EvaluationResult::Complete => {
                    return evaluation.value_result()?.to_u64(u64::MAX).ok();
                }
                EvaluationResult::RequiresRegister { register, .. } => evaluation
                    .resume_with_register(gimli::Value::Generic(self.frame.get(Reg(register.0))?)),
                EvaluationResult::RequiresMemory {
                    address, size: 8, ..
                } => {
                    evaluation.resume_with_memory(gimli::Value::Generic(self.stack.word(address)?))
                }
                _ => return None,
            }
        }
    }
}
