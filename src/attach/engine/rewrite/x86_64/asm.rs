//! An assembler that knows each address as it goes, which landmarks and recoveries need.
//!
//! iced encodes the instructions. Branches to labels always take 32 bits, so nothing moves once it is emitted.

use super::landmark::{Code, Landmark, Meaning};
use iced_x86::code_asm::{AsmMemoryOperand, AsmRegister64, CodeAssembler, qword_ptr};
use iced_x86::{ConditionCode, Encoder, IcedError, Instruction};

#[derive(Debug, thiserror::Error)]
pub enum Unmovable {
    #[error("an instruction cannot be moved")]
    Instruction,
    #[error("no memory is free within reach of the code")]
    OutOfReach,
}

impl From<IcedError> for Unmovable {
    fn from(_: IcedError) -> Unmovable {
        Unmovable::Instruction
    }
}

pub type Emitted<T = ()> = Result<T, Unmovable>;

#[derive(Clone, Copy, Debug)]
pub struct Label(usize);

pub struct Asm {
    /// Used through `emit!`.
    pub builder: CodeAssembler,
    encoder: Encoder,
    base: u64,
    bytes: Vec<u8>,
    labels: Vec<Option<u64>>,
    /// The ends of 32-bit displacements that await a label.
    fixups: Vec<(usize, Label)>,
    landmarks: Vec<Landmark>,
    recoveries: Vec<(u64, Label)>,
}

/// Emits instructions, each named as the method of iced's `CodeAssembler` that builds it.
macro_rules! emit {
    ($asm:expr; $($name:ident($($operand:expr),*));+ $(;)?) => {{
        $( $asm.builder.$name($($operand),*)?; )+
        $asm.encode_built()?;
    }};
}
pub(crate) use emit;

/// A word of the thread's area.
pub fn gs(offset: i32) -> AsmMemoryOperand {
    qword_ptr(offset as u64).gs()
}

impl Asm {
    pub fn at(base: u64) -> Emitted<Asm> {
        let (bytes, labels, fixups, landmarks, recoveries) = Default::default();
        let (builder, encoder) = (CodeAssembler::new(64)?, Encoder::try_new(64)?);
        Ok(Asm {
            builder,
            encoder,
            base,
            bytes,
            labels,
            fixups,
            landmarks,
            recoveries,
        })
    }

    pub fn here(&self) -> u64 {
        self.base + self.bytes.len() as u64
    }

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
        Ok(encoded.map(drop)?)
    }

    pub fn raw(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    pub fn label(&mut self) -> Label {
        self.labels.push(None);
        Label(self.labels.len() - 1)
    }

    /// A label for an address outside this code.
    pub fn label_at(&mut self, addr: u64) -> Label {
        self.labels.push(Some(addr));
        Label(self.labels.len() - 1)
    }

    pub fn bind(&mut self, label: Label) {
        self.labels[label.0] = Some(self.here());
    }

    pub fn label_here(&mut self) -> Label {
        self.label_at(self.here())
    }

    /// An instruction that ends in the distance to a label.
    pub fn relative(&mut self, opcode: &[u8], to: Label) {
        self.raw(opcode);
        self.raw(&[0; 4]);
        self.fixups.push((self.bytes.len(), to));
    }

    pub fn jump(&mut self, to: Label) {
        self.relative(&[0xe9], to);
    }

    pub fn jump_if(&mut self, condition: ConditionCode, to: Label) {
        // iced numbers the conditions from 1, in the processor's order.
        self.relative(&[0x0f, 0x80 + (condition as u8 - 1)], to);
    }

    /// `lea`, for `rax` to `rdi`.
    pub fn load_address(&mut self, into: AsmRegister64, of: Label) {
        self.relative(
            &[
                0x48,
                0x8d,
                (iced_x86::Register::from(into).number() as u8) << 3 | 5,
            ],
            of,
        );
    }

    /// From here on, the code means this.
    pub fn mark(&mut self, meaning: Meaning) {
        let addr = self.here();
        self.landmarks.pop_if(|last| last.addr == addr);
        self.landmarks.push(Landmark { addr, meaning });
    }

    /// If the next instruction faults, the thread goes on at the label.
    pub fn on_fault(&mut self, recovery: Label) {
        self.recoveries.push((self.here(), recovery));
    }

    pub fn finish(mut self) -> Emitted<(Vec<u8>, Code)> {
        let addr_of = |label: Label| self.labels[label.0].expect("every label is bound");
        for &(end, label) in &self.fixups {
            let distance = distance(self.base + end as u64, addr_of(label))?;
            self.bytes[end - 4..end].copy_from_slice(&distance.to_le_bytes());
        }
        let recoveries = self
            .recoveries
            .iter()
            .map(|&(at, label)| (at, addr_of(label)))
            .collect();
        self.landmarks.shrink_to_fit();
        let range = self.base..self.here();
        Ok((
            self.bytes,
            Code {
                range,
                landmarks: self.landmarks,
                recoveries,
            },
        ))
    }
}

pub fn distance(from: u64, to: u64) -> Emitted<i32> {
    i32::try_from(to.wrapping_sub(from) as i64).map_err(|_| Unmovable::OutOfReach)
}
