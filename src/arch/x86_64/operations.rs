//! Turns an instruction into a `MachineOperation`, and lists the words that its stub must record.

use super::regs::Reg;
use crate::arch::flow::operation::{
    AccessLength, AddressOrigin, MachineOperation, OperandAccess, OperationKind, RegisterInput,
    StorageId,
};
use crate::base::LinkAddr;
use iced_x86::{
    ConditionCode, Decoder, DecoderOptions, EncodingKind, FlowControl, Instruction,
    InstructionInfoFactory, MemorySize, Mnemonic, OpAccess, OpKind, Register, RflagsBits,
    UsedMemory,
};

/// The general registers come first, in the order of their encoding.
const FIRST_VECTOR: StorageId = 16;
const FIRST_MASK: StorageId = 48;
/// `inc` and `dec` leave the carry as it is, so it is kept apart from the other flags.
const CARRY: StorageId = 56;
const OTHER_FLAGS: StorageId = 57;
/// All the registers of the x87 unit count as one.
const X87: StorageId = 58;

const OTHER_FLAG_BITS: u32 = RflagsBits::OF | RflagsBits::SF | RflagsBits::ZF | RflagsBits::PF;
const SYSTEM_CALL_ARGUMENTS: [Register; 4] =
    [Register::RDI, Register::RSI, Register::RDX, Register::R10];

/// `rsp`.
pub const STACK_POINTER_STORAGE: StorageId = 4;
/// `rax`, `rdx` and `xmm0`, in which a function leaves its result.
pub const RESULT_STORAGES: u64 = 1 | 1 << 2 | 1 << FIRST_VECTOR;

/// `rbx`, `rbp` and `r12` to `r15`, which a function leaves as it found them.
pub const PRESERVED_STORAGES: u64 = 1 << 3 | 1 << 5 | 0xf << 12;
/// `rdi`, which holds a function's first argument, and `rsi`.
pub const ARGUMENT_STORAGES: [StorageId; 2] = [7, 6];

/// One word that a stub records in front of an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecordedWord {
    General(Register),
    /// The low half of one of `xmm0` to `xmm15`.
    Scalar(Register),
    Mask(Register),
    Condition(ConditionCode),
}

/// The operation of the instruction that starts `bytes`.
pub fn operation_of(bytes: &[u8], addr: LinkAddr) -> MachineOperation {
    let instruction = Decoder::with_ip(64, bytes, addr.0, DecoderOptions::NONE).decode();
    OperationBuilder::run(&instruction).operation
}

/// What is recorded in front of the instruction, in order.
pub fn recorded_words(instruction: &Instruction) -> Vec<RecordedWord> {
    OperationBuilder::run(instruction).words
}

/// The register that holds a storage, as a thread's state names it. Only general ones have one.
pub fn register_of(storage: StorageId) -> Option<Reg> {
    const BY_ENCODING: [u16; 8] = [0, 2, 1, 3, 7, 6, 4, 5];
    match BY_ENCODING.get(usize::from(storage)) {
        Some(&number) => Some(Reg(number)),
        None if storage < FIRST_VECTOR => Some(Reg(storage.into())),
        None => None,
    }
}

struct OperationBuilder<'i> {
    instruction: &'i Instruction,
    operation: MachineOperation,
    words: Vec<RecordedWord>,
}

impl<'i> OperationBuilder<'i> {
    fn run(instruction: &'i Instruction) -> OperationBuilder<'i> {
        let mut builder = OperationBuilder {
            instruction,
            operation: MachineOperation {
                kind: kind_of(instruction),
                len: instruction.len() as u8,
                ..MachineOperation::default()
            },
            words: Vec::new(),
        };
        builder.describe();
        builder.operation.words = builder.words.len() as u8;
        let mut words = builder.words.iter();
        let position = words.position(|word| *word == RecordedWord::General(Register::RSP));
        builder.operation.stack_pointer_word = position.map(|index| index as u8);
        builder
    }

    fn describe(&mut self) {
        let instruction = self.instruction;
        let mut factory = InstructionInfoFactory::new();
        let info = factory.info(instruction);
        for memory in info.used_memory() {
            // A gather has an address for each element, and those are not followed.
            if memory.vsib_size() != 0 {
                continue;
            }
            if is_read(memory.access()) && self.operation.load.is_none() {
                self.operation.load = Some(self.access(memory));
            }
            if is_written(memory.access()) {
                self.operation.store = Some(self.access(memory));
            }
        }
        for used in info.used_registers() {
            if is_written(used.access())
                && let Some(storage) = storage_of(used.register())
            {
                self.operation.outputs |= 1 << storage;
            }
        }
        // It clears only the upper halves, which are dead by then.
        if instruction.mnemonic() == Mnemonic::Vzeroupper {
            self.operation.outputs = 0;
            return;
        }
        if instruction.op0_kind() == OpKind::NearBranch64 {
            self.operation.target = Some(LinkAddr(instruction.near_branch64()));
        }

        match self.operation.kind {
            OperationKind::Copy => self.describe_copy(),
            OperationKind::Select => {
                self.read_operand(0);
                self.read_operand(1);
            }
            OperationKind::SystemCall => {
                for register in SYSTEM_CALL_ARGUMENTS {
                    self.read(register);
                }
                self.operation.outputs |= 1;
            }
            _ => {
                for used in info.used_registers() {
                    if is_read(used.access()) && self.is_data(used.register()) {
                        self.read(used.register());
                    }
                }
            }
        }
        self.describe_update();
        self.describe_flags();
    }

    fn describe_update(&mut self) {
        let instruction = self.instruction;
        let (sign, constant) = match instruction.mnemonic() {
            _ if self.operation.store.is_none() => return,
            Mnemonic::Add => (1, instruction.try_immediate(1).ok()),
            Mnemonic::Sub => (-1, instruction.try_immediate(1).ok()),
            Mnemonic::Inc => (1, Some(1)),
            Mnemonic::Dec => (-1, Some(1)),
            _ => return,
        };
        self.operation.update_sign = Some(sign);
        self.operation.constant = constant;
    }

    fn describe_copy(&mut self) {
        let instruction = self.instruction;
        if self.operation.load.is_some() {
            return;
        }
        let source = instruction.op_count() - 1;
        self.operation.constant = instruction.try_immediate(source).ok();
        self.read_operand(source);
    }

    fn describe_flags(&mut self) {
        let instruction = self.instruction;
        for (bits, storage) in [(RflagsBits::CF, CARRY), (OTHER_FLAG_BITS, OTHER_FLAGS)] {
            if instruction.rflags_modified() & bits != 0 {
                self.operation.outputs |= 1 << storage;
            }
            if instruction.rflags_read() & bits != 0 {
                self.operation.inputs.push(RegisterInput {
                    storage,
                    word: None,
                    offset: 0,
                    len: 1,
                    is_float: false,
                    is_flags: true,
                });
            }
        }
        // Where a branch went shows in the next step.
        let condition = instruction.condition_code();
        if condition != ConditionCode::None && self.operation.kind != OperationKind::Branch {
            self.operation.condition_word = Some(self.word(RecordedWord::Condition(condition)));
        }
    }

    /// Whether a register that is read is more than a part of an address.
    fn is_data(&self, register: Register) -> bool {
        let instruction = self.instruction;
        let is_operand = (0..instruction.op_count()).any(|operand| {
            instruction.op_kind(operand) == OpKind::Register
                && instruction.op_register(operand).full_register() == register.full_register()
        });
        let is_of_address = [self.operation.load, self.operation.store]
            .iter()
            .flatten()
            .flat_map(|access| [access.base, access.index])
            .flatten()
            .any(|input| Some(input.storage) == storage_of(register));
        register != Register::RSP && (is_operand || !is_of_address)
    }

    fn read_operand(&mut self, operand: u32) {
        if self.instruction.op_kind(operand) == OpKind::Register {
            self.read(self.instruction.op_register(operand));
        }
    }

    fn read(&mut self, register: Register) {
        if let Some(input) = self.input(register) {
            self.operation.inputs.push(input);
        }
    }

    fn input(&mut self, register: Register) -> Option<RegisterInput> {
        let size = self.instruction.memory_size();
        let is_high_byte = matches!(
            register,
            Register::AH | Register::BH | Register::CH | Register::DH
        );
        let mut input = RegisterInput {
            storage: storage_of(register)?,
            word: None,
            offset: is_high_byte.into(),
            len: register.size() as u8,
            is_float: false,
            is_flags: false,
        };
        // The stub reads it with an instruction that every processor with such a register has.
        let is_scalar = register.is_xmm()
            && matches!(size.size(), 4 | 8)
            && self.instruction.encoding() != EncodingKind::EVEX;
        if register.is_gpr() {
            input.word = Some(self.word(RecordedWord::General(register.full_register())));
        } else if is_scalar {
            input.word = Some(self.word(RecordedWord::Scalar(register)));
            input.len = size.size() as u8;
            input.is_float = matches!(size, MemorySize::Float32 | MemorySize::Float64);
        }
        Some(input)
    }

    fn access(&mut self, memory: &UsedMemory) -> OperandAccess {
        let instruction = self.instruction;
        let has_no_register = memory.base() == Register::None && memory.index() == Register::None;
        let origin = if memory.segment() == Register::FS {
            AddressOrigin::ThreadPointer
        } else if has_no_register && instruction.is_ip_rel_memory_operand() {
            AddressOrigin::Module
        } else {
            AddressOrigin::Zero
        };
        let element = instruction.memory_size().element_size() as u16;
        let is_repeated = instruction.is_string_instruction()
            && (instruction.has_rep_prefix() || instruction.has_repne_prefix());
        let len = if is_repeated {
            let count_word = self.word(RecordedWord::General(Register::RCX));
            AccessLength::Repeated {
                element,
                count_word,
            }
        } else if instruction.op_mask() != Register::None && is_written(memory.access()) {
            let mask_word = self.word(RecordedWord::Mask(instruction.op_mask()));
            AccessLength::Masked { element, mask_word }
        } else {
            AccessLength::Fixed(memory.memory_size().size() as u16)
        };
        OperandAccess {
            origin,
            base: self.input(memory.base()),
            index: self.input(memory.index()),
            scale: memory.scale() as u8,
            displacement: memory.displacement(),
            len,
        }
    }

    /// The index of a recorded word, which is added if it is new.
    fn word(&mut self, word: RecordedWord) -> u8 {
        if let Some(index) = self.words.iter().position(|known| *known == word) {
            return index as u8;
        }
        self.words.push(word);
        self.words.len() as u8 - 1
    }
}

fn is_read(access: OpAccess) -> bool {
    use OpAccess::{CondRead, Read, ReadCondWrite, ReadWrite};
    matches!(access, Read | CondRead | ReadWrite | ReadCondWrite)
}

fn is_written(access: OpAccess) -> bool {
    use OpAccess::{CondWrite, ReadCondWrite, ReadWrite, Write};
    matches!(access, Write | CondWrite | ReadWrite | ReadCondWrite)
}

fn storage_of(register: Register) -> Option<StorageId> {
    let number = register.full_register().number() as StorageId;
    if register.is_gpr() {
        Some(number)
    } else if register.is_vector_register() {
        Some(FIRST_VECTOR + number)
    } else if register.is_k() {
        Some(FIRST_MASK + number)
    } else if register.is_st() {
        Some(X87)
    } else {
        None
    }
}

fn kind_of(instruction: &Instruction) -> OperationKind {
    use Mnemonic::*;
    match instruction.mnemonic() {
        Syscall => return OperationKind::SystemCall,
        Rdtsc | Rdtscp | Rdrand | Rdseed | Rdpid | Cpuid => return OperationKind::Volatile,
        Mov | Movzx | Movsx | Movsxd | Push | Pop | Leave | Movnti => return OperationKind::Copy,
        Movsb | Movsw | Movsd | Movsq | Stosb | Stosw | Stosd | Stosq => {
            return OperationKind::Copy;
        }
        Movd | Movq | Movss | Movaps | Movapd | Movups | Movupd | Movdqa | Movdqu | Movntdq
        | Movntps | Lddqu => return OperationKind::Copy,
        Vmovd | Vmovq | Vmovss | Vmovsd | Vmovaps | Vmovapd | Vmovups | Vmovupd | Vmovdqa
        | Vmovdqu | Vmovntdq | Vmovdqa32 | Vmovdqa64 | Vmovdqu8 | Vmovdqu16 | Vmovdqu32
        | Vmovdqu64 => return OperationKind::Copy,
        _ => {}
    }
    match instruction.flow_control() {
        FlowControl::ConditionalBranch => OperationKind::Branch,
        FlowControl::UnconditionalBranch | FlowControl::IndirectBranch => OperationKind::Jump,
        FlowControl::Call | FlowControl::IndirectCall => OperationKind::Call,
        FlowControl::Return => OperationKind::Return,
        _ if instruction.condition_code() != ConditionCode::None && instruction.op_count() == 2 => {
            OperationKind::Select
        }
        _ => OperationKind::Compute,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn storages(operation: &MachineOperation) -> Vec<StorageId> {
        operation.inputs.iter().map(|input| input.storage).collect()
    }

    #[test]
    fn the_registers_of_an_address_are_no_inputs() {
        // add [rbx + rcx * 8 + 16], rax
        let add = operation_of(&[0x48, 0x01, 0x44, 0xcb, 0x10], LinkAddr(0));
        assert_eq!(storages(&add), [0]);
        let store = add.store.unwrap();
        assert_eq!((store.scale, store.displacement, add.words), (8, 16, 3));
        assert!(add.load.is_some() && add.writes(CARRY) && !add.writes(0));
    }

    #[test]
    fn clearing_a_register_reads_nothing() {
        // xor eax, eax
        let clear = operation_of(&[0x31, 0xc0], LinkAddr(0));
        assert!(clear.inputs.is_empty() && clear.writes(0));
    }

    #[test]
    fn a_conditional_move_records_its_condition() {
        // cmovs rax, rdx
        let select = operation_of(&[0x48, 0x0f, 0x48, 0xc2], LinkAddr(0));
        assert_eq!(select.kind, OperationKind::Select);
        assert_eq!(storages(&select), [0, 2, OTHER_FLAGS]);
        assert_eq!(select.condition_word, Some(2));
    }

    #[test]
    fn a_global_is_counted_from_its_module() {
        // mov dword [rip + 0x10], 7
        let store = operation_of(&[0xc7, 0x05, 0x10, 0, 0, 0, 7, 0, 0, 0], LinkAddr(0x1000));
        let access = store.store.unwrap();
        assert_eq!(access.origin, AddressOrigin::Module);
        assert_eq!((access.displacement, store.constant), (0x101a, Some(7)));
    }
}
