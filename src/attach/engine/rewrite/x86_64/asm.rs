//! An assembler that knows each address as it goes, which landmarks and recoveries need.
//!
//! iced encodes the instructions. Branches to labels always take 32 bits, so nothing moves once it
//! is emitted.

use super::landmark::{CodeMap, Landmark, Meaning, Recovery};
use crate::attach::engine::rewrite::layout::{RETURN_ADDRESS, SUBROUTINE_SAVED, element};
use crate::attach::engine::rewrite::refusal::Unmovable;
use iced_x86::code_asm::{
    AsmMemoryOperand, AsmRegister64, CodeAssembler, qword_ptr, rax, rcx, rdx,
};
use iced_x86::{ConditionCode, Encoder, IcedError, Instruction, Register};

/// The opcode of `jmp` with a 32-bit displacement.
pub const JMP_NEAR: u8 = 0xe9;
const DISPLACEMENT_BYTES: usize = 4;

impl From<IcedError> for Unmovable {
    fn from(_: IcedError) -> Unmovable {
        Unmovable::Instruction
    }
}

pub type Emitted<T = ()> = Result<T, Unmovable>;

/// An address that may not be known yet.
#[derive(Clone, Copy, Debug)]
pub struct CodeLabel(usize);

/// A 32-bit displacement that awaits its label.
struct Fixup {
    /// The offset just past the displacement, which is also the end of its instruction.
    end: usize,
    to: CodeLabel,
}

/// Code that seldom runs, and is emitted behind all the rest to keep it out of the caches.
struct ColdCode {
    label: CodeLabel,
    meaning: Meaning,
    emit: Box<dyn FnOnce(&mut Assembler) -> Emitted>,
}

pub struct Assembler {
    /// Used through `emit!`.
    pub builder: CodeAssembler,
    encoder: Encoder,
    /// The address of the first byte.
    base: u64,
    bytes: Vec<u8>,
    /// The address of each label, once it is bound.
    labels: Vec<Option<u64>>,
    fixups: Vec<Fixup>,
    cold: Vec<ColdCode>,
    landmarks: Vec<Landmark>,
    /// The address of each instruction that may fault, and where to go on if it does.
    recoveries: Vec<(u64, CodeLabel)>,
    guard_stop: Option<u64>,
}

/// Emits instructions, each named as the method of iced's `CodeAssembler` that builds it.
macro_rules! emit {
    ($asm:expr; $($name:ident($($operand:expr),*));+ $(;)?) => {{
        $( $asm.builder.$name($($operand),*)?; )+
        $asm.encode_built()?;
    }};
}
pub(super) use emit;

/// The word of the thread's area at an offset from `layout`.
pub fn gs(offset: i32) -> AsmMemoryOperand {
    qword_ptr(offset as u64).gs()
}

impl Assembler {
    /// Starts code that will be put at the address `base`.
    pub fn at(base: u64) -> Emitted<Assembler> {
        Ok(Assembler {
            builder: CodeAssembler::new(64)?,
            encoder: Encoder::try_new(64)?,
            base,
            bytes: Vec::new(),
            labels: Vec::new(),
            fixups: Vec::new(),
            cold: Vec::new(),
            landmarks: Vec::new(),
            recoveries: Vec::new(),
            guard_stop: None,
        })
    }

    /// The address of the next instruction.
    pub fn here(&self) -> u64 {
        self.base + self.bytes.len() as u64
    }

    /// Emits the instructions that have collected in `builder`.
    pub fn encode_built(&mut self) -> Emitted {
        for index in 0..self.builder.instructions().len() {
            let instruction = self.builder.instructions()[index];
            self.instruction(&instruction)?;
        }
        self.builder.reset();
        Ok(())
    }

    pub fn instruction(&mut self, instruction: &Instruction) -> Emitted {
        let here = self.here();
        self.encoder.set_buffer(std::mem::take(&mut self.bytes));
        let encoded = self.encoder.encode(instruction, here);
        self.bytes = self.encoder.take_buffer();
        encoded?;
        Ok(())
    }

    pub fn raw(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    /// A label that is to be bound later.
    pub fn label(&mut self) -> CodeLabel {
        self.labels.push(None);
        CodeLabel(self.labels.len() - 1)
    }

    /// A label for a known address, which may lie outside this code.
    pub fn label_at(&mut self, addr: u64) -> CodeLabel {
        self.labels.push(Some(addr));
        CodeLabel(self.labels.len() - 1)
    }

    pub fn label_here(&mut self) -> CodeLabel {
        self.label_at(self.here())
    }

    /// Makes the label stand for the next instruction.
    pub fn bind(&mut self, label: CodeLabel) {
        debug_assert!(self.labels[label.0].is_none(), "a label is bound twice");
        self.labels[label.0] = Some(self.here());
    }

    /// Emits an instruction that consists of `opcode` and the distance to a label.
    pub fn relative(&mut self, opcode: &[u8], to: CodeLabel) {
        self.raw(opcode);
        self.raw(&[0; DISPLACEMENT_BYTES]);
        let end = self.bytes.len();
        self.fixups.push(Fixup { end, to });
    }

    pub fn jump(&mut self, to: CodeLabel) {
        self.relative(&[JMP_NEAR], to);
    }

    pub fn jump_if(&mut self, condition: ConditionCode, to: CodeLabel) {
        // iced numbers the conditions from 1, in the processor's order.
        self.relative(&[0x0f, 0x80 + (condition as u8 - 1)], to);
    }

    /// Emits `lea into, [rip + distance]`.
    pub fn load_address(&mut self, into: AsmRegister64, of: CodeLabel) {
        const REX_W: u8 = 0x48;
        const LEA: u8 = 0x8d;
        const RELATIVE_TO_RIP: u8 = 0b101;
        let number = Register::from(into).number() as u8;
        debug_assert!(number < 8, "r8 to r15 need another prefix");
        self.relative(&[REX_W, LEA, (number << 3) | RELATIVE_TO_RIP], of);
    }

    /// Sets a landmark: from here on, the code means this.
    pub fn mark(&mut self, meaning: Meaning) {
        let addr = self.here();
        self.landmarks.pop_if(|last| last.addr == addr);
        self.landmarks.push(Landmark { addr, meaning });
    }

    /// If the next instruction faults, the supervisor has the thread go on at the label.
    pub fn on_fault(&mut self, recovery: CodeLabel) {
        self.recoveries.push((self.here(), recovery));
    }

    /// The next instruction is the one by which stubs give up at guarded memory.
    pub fn mark_guard_stop(&mut self) {
        debug_assert!(self.guard_stop.is_none());
        self.guard_stop = Some(self.here());
    }

    /// Calls a subroutine of the stubs, which returns to `back`. It uses `rax`.
    pub fn call_subroutine(&mut self, entry: CodeLabel, back: CodeLabel) -> Emitted {
        self.load_address(rax, back);
        emit!(self; mov(gs(RETURN_ADDRESS), rax));
        self.jump(entry);
        Ok(())
    }

    /// Starts a subroutine, which may then use `rdx` and `rcx` as well as `rax` and the flags.
    pub fn enter_subroutine(&mut self, entry: CodeLabel) -> Emitted {
        self.bind(entry);
        self.mark(Meaning::Subroutine { has_saved: false });
        emit!(self;
            mov(gs(element(SUBROUTINE_SAVED, 0)), rdx);
            mov(gs(element(SUBROUTINE_SAVED, 1)), rcx);
        );
        self.mark(Meaning::Subroutine { has_saved: true });
        Ok(())
    }

    pub fn return_from_subroutine(&mut self) -> Emitted {
        emit!(self;
            mov(rdx, gs(element(SUBROUTINE_SAVED, 0)));
            mov(rcx, gs(element(SUBROUTINE_SAVED, 1)));
            jmp(gs(RETURN_ADDRESS));
        );
        Ok(())
    }

    /// Returns the label of code that `emit_cold` will emit. It means what the code here means, and
    /// must end in a jump.
    pub fn cold(&mut self, emit: impl FnOnce(&mut Assembler) -> Emitted + 'static) -> CodeLabel {
        let label = self.label();
        let current = self.landmarks.last().expect("code starts with a landmark");
        self.cold.push(ColdCode {
            label,
            meaning: current.meaning,
            emit: Box::new(emit),
        });
        label
    }

    /// Emits all that was put off with `cold`, and what that puts off in turn.
    pub fn emit_cold(&mut self) -> Emitted {
        while !self.cold.is_empty() {
            for code in std::mem::take(&mut self.cold) {
                self.bind(code.label);
                self.mark(code.meaning);
                (code.emit)(self)?;
            }
        }
        Ok(())
    }

    /// Resolves the labels, and returns the code's bytes and its map.
    pub fn finish(mut self) -> Emitted<(Vec<u8>, CodeMap)> {
        debug_assert!(self.cold.is_empty(), "cold code was never emitted");
        let addr_of = |label: CodeLabel| self.labels[label.0].expect("every label is bound");
        for &Fixup { end, to } in &self.fixups {
            let displacement = distance(self.base + end as u64, addr_of(to))?;
            self.bytes[end - DISPLACEMENT_BYTES..end].copy_from_slice(&displacement.to_le_bytes());
        }
        let mut recoveries = Vec::with_capacity(self.recoveries.len());
        for &(fault_at, label) in &self.recoveries {
            recoveries.push(Recovery {
                fault_at,
                resume_at: addr_of(label),
            });
        }
        self.landmarks.shrink_to_fit();
        let map = CodeMap::new(
            self.base..self.here(),
            self.landmarks,
            recoveries,
            self.guard_stop,
        );
        Ok((self.bytes, map))
    }
}

/// The displacement that leads from one address to another, if 32 bits can hold it.
pub fn distance(from: u64, to: u64) -> Emitted<i32> {
    i32::try_from(to.wrapping_sub(from) as i64).map_err(|_| Unmovable::OutOfReach)
}
