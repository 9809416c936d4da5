//! Walks a thread's stack by its call frame information, so frame pointers are not needed.

use super::Module;
use super::elf::cfi::{Expressions, UnwindRow};
use crate::arch::Reg;
use crate::base::{LoadBias, RuntimeAddr};
use gimli::{EvaluationResult, RegisterRule};
use std::sync::Arc;

/// The expressions of signal frames, stubs and realigned stacks have about ten operations.
const MAX_OPERATIONS: u32 = 1000;

/// The thread whose stack is walked.
pub trait Stack {
    /// A general register, or `Reg::PC`.
    fn register(&self, reg: Reg) -> Option<u64>;
    fn word(&self, addr: u64) -> Option<u64>;
    fn module(&self, addr: RuntimeAddr) -> Option<(Arc<Module>, LoadBias)>;
}

/// The general registers and the pc, by their DWARF numbers.
type Registers = [Option<u64>; 17];

/// The pc, and then each return address, as far as they can be found and up to `limit` in all.
pub fn backtrace(stack: &dyn Stack, limit: usize) -> Vec<RuntimeAddr> {
    let innermost = Frame {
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

struct Frame {
    registers: Registers,
    /// The pc is a return address, which may lie past the end of its function.
    was_calling: bool,
}

impl Frame {
    fn get(&self, reg: Reg) -> Option<u64> {
        *self.registers.get(usize::from(reg.0))?
    }

    fn caller(&self, stack: &dyn Stack) -> Option<Frame> {
        let pc = RuntimeAddr(self.get(Reg::PC)?.checked_sub(self.was_calling.into())?);
        let (module, bias) = stack.module(pc)?;
        let addr = pc.linked(bias);
        let mut caller = None;
        module.visit_unwind_rows(addr, &mut |fde, row, expressions| {
            if row.contains(addr.0) {
                let step = Step {
                    frame: self,
                    stack,
                    expressions,
                    encoding: fde.cie().encoding(),
                };
                caller = step.apply(row).map(|registers| Frame {
                    registers,
                    was_calling: !fde.is_signal_trampoline(),
                });
            }
        });
        let caller =
            caller.or_else(|| module.is_stub(addr).then(|| self.leave_frameless(stack))?)?;
        (caller.registers != self.registers).then_some(caller)
    }

    fn leave_frameless(&self, stack: &dyn Stack) -> Option<Frame> {
        let (mut registers, top) = (self.registers, self.get(Reg::RSP)?);
        registers[usize::from(Reg::PC.0)] = stack.word(top);
        registers[usize::from(Reg::RSP.0)] = top.checked_add(8);
        Some(Frame {
            registers,
            was_calling: true,
        })
    }
}

struct Step<'s> {
    frame: &'s Frame,
    stack: &'s dyn Stack,
    expressions: &'s Expressions<'s>,
    encoding: gimli::Encoding,
}

impl Step<'_> {
    fn apply(&self, row: &UnwindRow) -> Option<Registers> {
        let cfa = match *row.cfa() {
            gimli::CfaRule::RegisterAndOffset { register, offset } => {
                self.frame.get(Reg(register.0))?.wrapping_add_signed(offset)
            }
            gimli::CfaRule::Expression(expression) => self.evaluate(expression, None)?,
        };
        Some(std::array::from_fn(|index| {
            let reg = Reg(index as u16);
            match row.register(gimli::Register(reg.0)) {
                None if reg == Reg::RSP => Some(cfa),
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
        cfa.into_iter()
            .for_each(|cfa| evaluation.set_initial_value(cfa));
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
