//! Decodes a function, finds the ways into it, and refuses one that cannot be moved safely.

use super::callee::{is_split_stack_call, uses_return_address};
use super::relocate::{decode, is_call};
use crate::attach::engine::rewrite::function::FunctionText;
use crate::attach::engine::rewrite::refusal::CopyRefusal;
use iced_x86::{
    Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register, RflagsBits,
};
use std::ops::Range;

const LOCK_PREFIX: u8 = 0xf0;
const NOP: u8 = 0x90;

/// The flags that a stub can change.
const ARITHMETIC_FLAGS: u32 = RflagsBits::OF
    | RflagsBits::SF
    | RflagsBits::ZF
    | RflagsBits::AF
    | RflagsBits::CF
    | RflagsBits::PF;
/// How many instructions are searched for one that overwrites the flags. The limit also ends the
/// search in an endless loop.
const FLAGS_LOOK_AHEAD: usize = 24;

/// A function that can be moved.
pub struct MovableFunction {
    /// In rising order.
    pub(super) texts: Vec<FunctionText>,
    /// Those of all the texts, in rising order.
    pub(super) instructions: Vec<Instruction>,
    /// Where control can arrive in the original text, in rising order.
    pub(super) entries: Vec<u64>,
    /// For each instruction, whether control can come to it other than from the one before.
    pub(super) starts_run: Vec<bool>,
}

/// The addresses of an instruction's bytes.
pub fn span(instruction: &Instruction) -> Range<u64> {
    instruction.ip()..instruction.next_ip()
}

/// Whether this is an indirect jump that may stay within the function. One through a global pointer
/// is a tail call.
pub fn needs_lookup(instruction: &Instruction) -> bool {
    instruction.is_jmp_near_indirect() && !instruction.is_ip_rel_memory_operand()
}

impl MovableFunction {
    /// `texts` are the address and original bytes of each part of the function, in rising order.
    /// `entries` are the ways in that its own code does not show. `compiled` is false if it may be
    /// hand-written assembly. `code_at` gives the module's original bytes from an address on.
    pub fn new<'m>(
        texts: Vec<(u64, Vec<u8>)>,
        entries: Vec<u64>,
        compiled: bool,
        code_at: impl Fn(u64) -> &'m [u8],
    ) -> Result<MovableFunction, CopyRefusal> {
        let texts: Vec<FunctionText> = texts
            .into_iter()
            .map(|(start, original)| FunctionText { start, original })
            .collect();
        debug_assert!(texts.is_sorted_by(|a, b| a.range().end <= b.start));
        let instructions: Vec<Instruction> = texts.iter().flat_map(instructions_of).collect();
        let mut function = MovableFunction {
            starts_run: vec![false; instructions.len()],
            texts,
            instructions,
            entries,
        };
        // This comes first, as it concerns the whole process.
        if function.instructions.iter().any(uses_gs) {
            return Err(CopyRefusal::UsesAreaRegister);
        }
        for index in 0..function.instructions.len() {
            function.examine(index, compiled)?;
        }
        function.examine_callees(code_at)?;
        function.settle_entries();
        Ok(function)
    }

    /// Notes the entries and runs that one instruction implies, or refuses the function for it.
    fn examine(&mut self, index: usize, compiled: bool) -> Result<(), CopyRefusal> {
        let instruction = self.instructions[index];
        if instruction.is_invalid() {
            return Err(CopyRefusal::Undecodable);
        }

        let target = instruction.near_branch64();
        if instruction.op0_kind() == OpKind::NearBranch64 && self.contains(target) {
            // A branch into the middle of an instruction shows that we have decoded wrongly.
            let target_index = self.index_of(target).ok_or(CopyRefusal::Undecodable)?;
            self.starts_run[target_index] = true;
            if is_call(&instruction) {
                self.entries.push(target);
            }
        }
        if is_call(&instruction) {
            self.entries.push(instruction.next_ip());
        }
        if instruction.flow_control() != FlowControl::Next
            && let Some(next_starts_run) = self.starts_run.get_mut(index + 1)
        {
            *next_starts_run = true;
        }

        let operand = instruction.ip_rel_memory_address();
        if instruction.is_ip_rel_memory_operand() && self.contains(operand) {
            // A compiler takes the address of a label. Assembly may be reaching for a table.
            if instruction.mnemonic() != Mnemonic::Lea || !compiled {
                return Err(CopyRefusal::SelfInspecting);
            }
            self.entries.push(operand);
        }
        // Code that is not position-independent has a label's address as a constant.
        if let OpKind::Immediate32 | OpKind::Immediate32to64 = instruction.op1_kind()
            && self.contains(instruction.immediate(1))
        {
            self.entries.push(instruction.immediate(1));
        }
        Ok(())
    }

    /// The overlay replaces what follows each call, so no callee may read that or return into it.
    fn examine_callees<'m>(&self, code_at: impl Fn(u64) -> &'m [u8]) -> Result<(), CopyRefusal> {
        let mut callees = Vec::new();
        for (index, instruction) in self.instructions.iter().enumerate() {
            if is_split_stack_call(&self.instructions, index) {
                return Err(CopyRefusal::CalleeUsesReturnAddress);
            }
            if instruction.is_call_near() {
                callees.push(instruction.near_branch_target());
            }
        }
        callees.sort_unstable();
        callees.dedup();
        for callee in callees {
            if uses_return_address(code_at(callee), callee) {
                return Err(CopyRefusal::CalleeUsesReturnAddress);
            }
        }
        Ok(())
    }

    /// Keeps those entries at which an instruction starts. The others are constants that only look
    /// like addresses, or follow a call that ends the function.
    fn settle_entries(&mut self) {
        let mut candidates = std::mem::take(&mut self.entries);
        candidates.sort_unstable();
        candidates.dedup();
        for entry in candidates {
            if let Some(index) = self.index_of(entry) {
                self.entries.push(entry);
                self.starts_run[index] = true;
            }
        }
    }

    fn contains(&self, pc: u64) -> bool {
        self.texts.iter().any(|text| text.range().contains(&pc))
    }

    /// `None` unless an instruction starts exactly there.
    pub(super) fn index_of(&self, pc: u64) -> Option<usize> {
        self.instructions
            .binary_search_by_key(&pc, Instruction::ip)
            .ok()
    }

    /// Whether a `lock` prefix is listed as the instruction before this one. Nothing may come between.
    pub(super) fn follows_prefix(&self, index: usize) -> bool {
        let Some(before) = index.checked_sub(1).map(|it| &self.instructions[it]) else {
            return false;
        };
        let mut texts = self.texts.iter();
        before.len() == 1
            && texts.any(|text| {
                text.range().contains(&before.ip())
                    && text.bytes_from(before.ip())[0] == LOCK_PREFIX
            })
    }

    /// The bytes of each call that starts in `range`.
    pub(super) fn calls_in(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        self.instructions
            .iter()
            .filter(move |instruction| is_call(instruction) && range.contains(&instruction.ip()))
            .map(span)
    }

    /// Whether the flags may be read before they are all written, from this instruction on. Where we
    /// cannot follow the code, as at a call, a return or a conditional jump, the answer is yes.
    pub(super) fn flags_live(&self, mut index: usize) -> bool {
        let mut unwritten = ARITHMETIC_FLAGS;
        for _ in 0..FLAGS_LOOK_AHEAD {
            let instruction = &self.instructions[index];
            if instruction.rflags_read() & unwritten != 0 {
                return true;
            }
            if !has_variable_count(instruction) {
                unwritten &= !instruction.rflags_modified();
            }
            if unwritten == 0 {
                return false;
            }
            let next = match instruction.flow_control() {
                FlowControl::Next => instruction.next_ip(),
                FlowControl::UnconditionalBranch => instruction.near_branch_target(),
                _ => return true,
            };
            match self.index_of(next) {
                Some(next_index) => index = next_index,
                None => return true,
            }
        }
        true
    }
}

/// glibc jumps over a `lock` prefix while there is only one thread. Such a prefix is listed as an
/// instruction of its own, which nothing separates from the rest in the copy either.
fn instructions_of(text: &FunctionText) -> Vec<Instruction> {
    let mut instructions: Vec<Instruction> = Vec::new();
    for instruction in Decoder::with_ip(64, &text.original, text.start, DecoderOptions::NONE) {
        let pc = instruction.ip();
        let first_byte_is_skipped = instructions
            .last()
            .is_some_and(|previous| previous.near_branch_target() == pc + 1);
        if first_byte_is_skipped && text.bytes_from(pc)[0] == LOCK_PREFIX {
            instructions.push(decode(&[NOP], pc));
            instructions.push(decode(text.bytes_from(pc + 1), pc + 1));
        } else {
            instructions.push(instruction);
        }
    }
    instructions
}

fn uses_gs(instruction: &Instruction) -> bool {
    instruction.segment_prefix() == Register::GS
        || matches!(
            instruction.mnemonic(),
            Mnemonic::Rdgsbase | Mnemonic::Wrgsbase
        )
}

/// Whether this is a shift by `cl` or a repeated string instruction. With a count of zero, those
/// leave the flags as they were.
fn has_variable_count(instruction: &Instruction) -> bool {
    let operands = instruction.op_count();
    let shifts_by_cl = operands > 1 && instruction.op_register(operands - 1) == Register::CL;
    shifts_by_cl || instruction.is_string_instruction()
}
