//! The canonical frame address (CFA) at each instruction of a function.
//!
//! The CFA tells frames apart, and most local variables lie at a distance from it. It is worked out
//! here from the instructions of the unwind table, not from gimli's rows, because one instruction
//! has to be left out. In an inline retpoline, gcc 12 sets the CFA's offset as though the thunk were
//! a function of its own, and never sets it back. Each row from there on would be wrong.

use super::file::Reader;
use crate::arch::{FRAMELESS_CFA_OFFSET, Image, Reg, thunk_landing_at};
use crate::base::LinkAddr;
use gimli::{BaseAddresses, CallFrameInstruction, Operation, UnwindSection};
use std::ops::Range;

/// How to compute the CFA at one instruction: a general register plus a constant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CfaRule {
    pub reg: Reg,
    pub offset: i64,
    /// With `Some(addend)`, the CFA is the word stored at `reg + offset`, plus `addend`.
    /// A function that realigns its stack keeps its CFA in its frame in this way.
    pub after_load: Option<i64>,
}

impl CfaRule {
    /// The function has put nothing on the stack, as at its entry, a return or a tail call.
    pub const NO_FRAME: CfaRule = CfaRule::direct(Reg::STACK_POINTER, FRAMELESS_CFA_OFFSET);

    /// The rule `reg + offset`.
    pub const fn direct(reg: Reg, offset: i64) -> CfaRule {
        CfaRule {
            reg,
            offset,
            after_load: None,
        }
    }
}

/// The rules of one function, in rising order.
#[derive(Default)]
pub struct CfaRules(Vec<CfaSpan>);

pub struct CfaSpan {
    code: Range<u64>,
    /// `None` if the table's rule cannot be put as a `CfaRule`.
    pub rule: Option<CfaRule>,
}

/// What the instructions so far have said of the CFA.
#[derive(Clone, Copy)]
struct CfaState {
    reg: gimli::Register,
    offset: i64,
    /// While there is one, it holds in place of the register and the offset.
    expression: Option<gimli::UnwindExpression<usize>>,
}

impl CfaRules {
    /// As far as the entry can be read.
    pub fn read(
        fde: &gimli::FrameDescriptionEntry<Reader>,
        section: &impl UnwindSection<Reader>,
        bases: &BaseAddresses,
        image: &dyn Image,
    ) -> CfaRules {
        let cie = fde.cie();
        let rule_of = |state: CfaState| {
            let rule = match state.expression {
                None => CfaRule::direct(Reg(state.reg.0), state.offset),
                Some(expression) => stored_rule(expression.get(section).ok()?, cie.encoding())?,
            };
            if rule.reg.is_general() {
                Some(rule)
            } else {
                None
            }
        };
        let mut spans = Vec::new();
        let mut addr = fde.initial_address();
        let mut state = CfaState {
            reg: gimli::Register(Reg::PC.0),
            offset: 0,
            expression: None,
        };
        let mut remembered = Vec::new();
        for mut instructions in [
            cie.instructions(section, bases),
            fde.instructions(section, bases),
        ] {
            loop {
                let next = match instructions.next() {
                    Err(_) => return CfaRules(spans),
                    Ok(None) => break,
                    Ok(Some(CallFrameInstruction::SetLoc { address })) => address,
                    Ok(Some(CallFrameInstruction::AdvanceLoc { delta })) => addr.saturating_add(
                        u64::from(delta).saturating_mul(cie.code_alignment_factor()),
                    ),
                    Ok(Some(CallFrameInstruction::DefCfaOffset { .. }))
                        if thunk_landing_at(image, LinkAddr(addr))
                            .is_some_and(|thunk| thunk.code.start.0 >= fde.initial_address()) =>
                    {
                        continue;
                    }
                    Ok(Some(other)) => {
                        state.apply(other, cie.data_alignment_factor(), &mut remembered);
                        continue;
                    }
                };
                if addr < next {
                    spans.push(CfaSpan {
                        code: addr..next,
                        rule: rule_of(state),
                    });
                    addr = next;
                }
            }
        }
        if addr < fde.end_address() {
            spans.push(CfaSpan {
                code: addr..fde.end_address(),
                rule: rule_of(state),
            });
        }
        CfaRules(spans)
    }

    /// `None` if the address is not in this function.
    pub fn span_at(&self, addr: LinkAddr) -> Option<&CfaSpan> {
        let index = self.0.partition_point(|span| span.code.end <= addr.0);
        self.0.get(index).filter(|span| span.code.contains(&addr.0))
    }
}

impl CfaState {
    fn apply(
        &mut self,
        instruction: CallFrameInstruction<usize>,
        alignment: i64,
        remembered: &mut Vec<CfaState>,
    ) {
        match instruction {
            CallFrameInstruction::DefCfa { register, offset } => {
                *self = CfaState {
                    reg: register,
                    offset: offset as i64,
                    expression: None,
                };
            }
            CallFrameInstruction::DefCfaSf {
                register,
                factored_offset,
            } => {
                let offset = factored_offset.wrapping_mul(alignment);
                *self = CfaState {
                    reg: register,
                    offset,
                    expression: None,
                };
            }
            CallFrameInstruction::DefCfaRegister { register } => {
                self.reg = register;
                self.expression = None;
            }
            CallFrameInstruction::DefCfaOffset { offset } => self.offset = offset as i64,
            CallFrameInstruction::DefCfaOffsetSf { factored_offset } => {
                self.offset = factored_offset.wrapping_mul(alignment);
            }
            CallFrameInstruction::DefCfaExpression { expression } => {
                self.expression = Some(expression);
            }
            CallFrameInstruction::RememberState => remembered.push(*self),
            CallFrameInstruction::RestoreState => *self = remembered.pop().unwrap_or(*self),
            // The rest say where registers are saved.
            _ => {}
        }
    }
}

/// Reads `DW_OP_bregN offset; DW_OP_deref`, which gcc writes for a frame that it realigns. Assembly
/// that realigns its stack adds a `DW_OP_plus_uconst`.
fn stored_rule(
    expression: gimli::Expression<Reader>,
    encoding: gimli::Encoding,
) -> Option<CfaRule> {
    let mut operations = expression.operations(encoding);
    let Operation::RegisterOffset {
        register, offset, ..
    } = operations.next().ok()??
    else {
        return None;
    };
    let Operation::Deref {
        size, space: false, ..
    } = operations.next().ok()??
    else {
        return None;
    };
    let addend = match operations.next().ok()? {
        None => 0,
        Some(Operation::PlusConstant { value }) => value as i64,
        Some(_) => return None,
    };
    if size != encoding.address_size || operations.next().ok()?.is_some() {
        return None;
    }
    Some(CfaRule {
        reg: Reg(register.0),
        offset,
        after_load: Some(addend),
    })
}
