//! What one instruction reads and writes, in terms that hold for any processor.
//!
//! Each time that an instruction runs, its stub records a few words: the registers that it is about
//! to read. A `MachineOperation` says what those words are, so that its addresses can be worked out and
//! its inputs followed back.

use crate::base::LinkAddr;

/// A register or a group of flags. The processor's folder numbers them, all below 64.
pub type StorageId = u8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OperationKind {
    #[default]
    Compute,
    /// Its output is its one input, byte for byte.
    Copy,
    /// A move that is made only if a condition holds. Its first input is the old value.
    Select,
    Branch,
    Jump,
    Call,
    Return,
    SystemCall,
    /// Its output comes from the processor, as a count of cycles does.
    Volatile,
}

#[derive(Clone, Copy, Debug)]
pub struct RegisterInput {
    pub storage: StorageId,
    /// Which of the recorded words holds it. Flags and wide vectors are not recorded.
    pub word: Option<u8>,
    /// The bytes of the register that are read.
    pub offset: u8,
    pub len: u8,
    pub is_float: bool,
    pub is_flags: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum AccessLength {
    Fixed(u16),
    /// As many elements as a recorded word says.
    Repeated {
        element: u16,
        count_word: u8,
    },
    /// Up to the highest element whose bit is set in a recorded word.
    Masked {
        element: u16,
        mask_word: u8,
    },
}

/// What an address is counted from, besides its registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressOrigin {
    Zero,
    /// The load bias of the instruction's module.
    Module,
    ThreadPointer,
}

#[derive(Clone, Copy, Debug)]
pub struct OperandAccess {
    pub origin: AddressOrigin,
    pub base: Option<RegisterInput>,
    pub index: Option<RegisterInput>,
    pub scale: u8,
    pub displacement: u64,
    pub len: AccessLength,
}

#[derive(Clone, Debug, Default)]
pub struct MachineOperation {
    pub kind: OperationKind,
    /// The length of the instruction.
    pub len: u8,
    /// The registers that it reads, apart from those of its addresses.
    pub inputs: Vec<RegisterInput>,
    pub load: Option<OperandAccess>,
    pub store: Option<OperandAccess>,
    /// A bit for each `StorageId` that it writes.
    pub outputs: u64,
    /// Set if it adds its input or `constant` to what is in memory, multiplied by this.
    pub update_sign: Option<i8>,
    /// What a copy of a constant writes.
    pub constant: Option<u64>,
    /// Where a direct jump, branch or call goes.
    pub target: Option<LinkAddr>,
    /// How many words are recorded.
    pub words: u8,
    /// The recorded word that is 1 if its condition holds.
    pub condition_word: Option<u8>,
    /// The recorded word that holds the stack pointer.
    pub stack_pointer_word: Option<u8>,
}

impl MachineOperation {
    /// The registers that make up the addresses of its load and its store.
    pub fn address_inputs(&self) -> impl Iterator<Item = &RegisterInput> {
        let accesses = self.load.iter().chain(&self.store);
        accesses.flat_map(|it| it.base.iter().chain(&it.index))
    }

    pub fn writes(&self, storage: StorageId) -> bool {
        self.outputs & (1 << storage) != 0
    }
}
