//! Decodes a function, finds the ways into it, and refuses one that cannot be moved safely.

use super::asm::Unmovable;
use super::relocate::decode;
use iced_x86::{
    Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register, RflagsBits,
};
use std::ops::Range;

const LOCK: u8 = 0xf0;
const NOP: u8 = 0x90;

/// Why a function keeps its traps.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("the function holds data, or instructions that we do not know")]
    Undecodable,
    #[error("the function reads or writes its own code")]
    SelfInspecting,
    #[error("the function uses %gs")]
    UsesGs,
    #[error(transparent)]
    Unmovable(#[from] Unmovable),
}

/// One range of a function's text.
#[derive(Clone, Debug)]
pub struct Text {
    pub start: u64,
    pub original: Vec<u8>,
}

impl Text {
    pub fn range(&self) -> Range<u64> {
        self.start..self.start + self.original.len() as u64
    }

    /// glibc jumps over a `lock` prefix while there is only one thread. Such a prefix is listed as an instruction
    /// of its own, which nothing separates from the rest in the copy either.
    fn instructions(&self) -> Vec<Instruction> {
        let mut all: Vec<Instruction> = Vec::new();
        for next in Decoder::with_ip(64, &self.original, self.start, DecoderOptions::NONE) {
            let rest = next.ip() + 1;
            if self.from(next.ip())[0] == LOCK
                && all
                    .last()
                    .is_some_and(|jump| jump.near_branch_target() == rest)
            {
                all.extend([decode(&[NOP], next.ip()), decode(self.from(rest), rest)]);
            } else {
                all.push(next);
            }
        }
        all
    }

    pub fn from(&self, pc: u64) -> &[u8] {
        &self.original[(pc - self.start) as usize..]
    }
}

/// A function that can be moved.
pub struct Decoded {
    pub texts: Vec<Text>,
    pub instructions: Vec<Instruction>,
    /// Where control can arrive in the original text, in rising order.
    pub entries: Vec<u64>,
    /// For each instruction: whether control can come to it other than from the one before.
    pub starts_run: Vec<bool>,
}

pub fn is_call(instruction: &Instruction) -> bool {
    instruction.is_call_near() || instruction.is_call_near_indirect()
}

pub fn span(instruction: &Instruction) -> Range<u64> {
    instruction.ip()..instruction.next_ip()
}

/// A jump through a global pointer is a tail call, and leaves the function.
pub fn needs_lookup(instruction: &Instruction) -> bool {
    instruction.is_jmp_near_indirect() && !instruction.is_ip_rel_memory_operand()
}

impl Decoded {
    /// `texts` are the function's ranges in rising order, and `entries` the ways in that only others know about.
    pub fn new(
        texts: Vec<(u64, Vec<u8>)>,
        mut entries: Vec<u64>,
        compiled: bool,
    ) -> Result<Decoded, Refusal> {
        let texts: Vec<Text> = texts
            .into_iter()
            .map(|(start, original)| Text { start, original })
            .collect();
        let instructions: Vec<Instruction> = texts.iter().flat_map(Text::instructions).collect();
        let starts_run = vec![false; instructions.len()];
        let mut function = Decoded {
            texts,
            instructions,
            entries: Vec::new(),
            starts_run,
        };
        for index in 0..function.instructions.len() {
            function.examine(index, compiled, &mut entries)?;
        }
        entries.retain(|&pc| function.index_of(pc).is_some());
        entries.sort_unstable();
        entries.dedup();
        for &entry in &entries {
            function.start_run(entry)?;
        }
        // A jump table can lead anywhere.
        if function.instructions.iter().any(needs_lookup) {
            for index in 1..function.instructions.len() {
                function.starts_run[index] |=
                    function.instructions[index - 1].flow_control() != FlowControl::Next;
            }
        }
        Ok(Decoded {
            entries,
            ..function
        })
    }

    fn examine(
        &mut self,
        index: usize,
        compiled: bool,
        entries: &mut Vec<u64>,
    ) -> Result<(), Refusal> {
        let instruction = self.instructions[index];
        if instruction.is_invalid() {
            return Err(Refusal::Undecodable);
        }
        if instruction.segment_prefix() == Register::GS
            || instruction.mnemonic() == Mnemonic::Wrgsbase
        {
            return Err(Refusal::UsesGs);
        }
        let branch =
            (instruction.op0_kind() == OpKind::NearBranch64).then(|| instruction.near_branch64());
        if let Some(target) = branch.filter(|&target| self.contains(target)) {
            self.start_run(target)?;
            entries.extend(is_call(&instruction).then_some(target));
        }
        if is_call(&instruction) {
            entries.push(instruction.next_ip());
        }
        if instruction.flow_control() != FlowControl::Next && index + 1 < self.starts_run.len() {
            self.starts_run[index + 1] = true;
        }
        let operand = instruction
            .is_ip_rel_memory_operand()
            .then(|| instruction.ip_rel_memory_address());
        match operand.filter(|&addr| self.contains(addr)) {
            // A compiler takes the address of a label. Assembly may just as well be reaching for a table.
            Some(addr) if instruction.mnemonic() == Mnemonic::Lea && compiled => entries.push(addr),
            Some(_) => return Err(Refusal::SelfInspecting),
            None if matches!(
                instruction.op1_kind(),
                OpKind::Immediate32 | OpKind::Immediate32to64
            ) =>
            {
                entries.extend(Some(instruction.immediate(1)).filter(|&addr| self.contains(addr)));
            }
            None => {}
        }
        Ok(())
    }

    fn contains(&self, pc: u64) -> bool {
        self.texts.iter().any(|text| text.range().contains(&pc))
    }

    pub fn index_of(&self, pc: u64) -> Option<usize> {
        self.instructions
            .binary_search_by_key(&pc, Instruction::ip)
            .ok()
    }

    fn start_run(&mut self, pc: u64) -> Result<(), Refusal> {
        let index = self.index_of(pc).ok_or(Refusal::Undecodable)?;
        self.starts_run[index] = true;
        Ok(())
    }

    pub fn calls_in(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        self.instructions
            .iter()
            .filter(move |next| is_call(next) && range.contains(&next.ip()))
            .map(span)
    }

    /// Whether the flags may be read before they are all written, from this instruction on. Compiled code expects
    /// nothing of them across a call.
    pub fn flags_live(&self, mut index: usize) -> bool {
        let mut unwritten = RflagsBits::OF
            | RflagsBits::SF
            | RflagsBits::ZF
            | RflagsBits::AF
            | RflagsBits::CF
            | RflagsBits::PF;
        for _ in 0..24 {
            let Some(next) = self.instructions.get(index) else {
                break;
            };
            if next.rflags_read() & unwritten != 0 {
                break;
            }
            // A shift or a repeat by a count of zero leaves them as they were.
            let counted =
                next.op_count() > 1 && next.op_register(next.op_count() - 1) == Register::CL;
            if !counted && !next.is_string_instruction() {
                unwritten &= !next.rflags_modified();
            }
            let following = match next.flow_control() {
                _ if unwritten == 0 => return false,
                FlowControl::Next => self.index_of(next.next_ip()),
                FlowControl::UnconditionalBranch => self.index_of(next.near_branch_target()),
                _ => None,
            };
            let Some(following) = following else { break };
            index = following;
        }
        true
    }
}
