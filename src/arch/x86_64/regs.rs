//! Registers, by their DWARF numbers.

/// 0 to 15 are the general registers, 16 is the pc, and 17 to 32 are `xmm0` to `xmm15`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Reg(pub u16);

/// The number of `xmm0`.
const FIRST_VECTOR: u16 = 17;

/// The names of the general registers and the pc, for their low 8, 4 and 2 bytes.
const NAMES: [[&str; 3]; Reg::GENERAL_COUNT + 1] = [
    ["rax", "eax", "ax"],
    ["rdx", "edx", "dx"],
    ["rcx", "ecx", "cx"],
    ["rbx", "ebx", "bx"],
    ["rsi", "esi", "si"],
    ["rdi", "edi", "di"],
    ["rbp", "ebp", "bp"],
    ["rsp", "esp", "sp"],
    ["r8", "r8d", "r8w"],
    ["r9", "r9d", "r9w"],
    ["r10", "r10d", "r10w"],
    ["r11", "r11d", "r11w"],
    ["r12", "r12d", "r12w"],
    ["r13", "r13d", "r13w"],
    ["r14", "r14d", "r14w"],
    ["r15", "r15d", "r15w"],
    ["rip", "eip", "ip"],
];

/// What every processor provides.
impl Reg {
    pub const PC: Reg = Reg(16);
    pub const STACK_POINTER: Reg = Reg::RSP;
    pub const FRAME_POINTER: Reg = Reg::RBP;
    /// Holds a function's integer result.
    pub const RESULT: Reg = Reg::RAX;
    /// The registers that carry a call's integer arguments, in order.
    pub const ARGUMENTS: [Reg; 6] = [Reg::RDI, Reg::RSI, Reg::RDX, Reg::RCX, Reg::R8, Reg::R9];
    /// Where a system call has its arguments.
    pub const SYSCALL_ARGUMENTS: [Reg; 6] =
        [Reg::RDI, Reg::RSI, Reg::RDX, Reg(10), Reg::R8, Reg::R9];

    /// The general registers are numbered from 0 up to this, which is the number of the pc.
    pub const GENERAL_COUNT: usize = 16;
    pub const VECTOR_COUNT: u8 = 16;

    pub fn is_general(self) -> bool {
        usize::from(self.0) < Reg::GENERAL_COUNT
    }

    /// The vector register with this index: `xmm<index>`.
    pub const fn vector(index: u8) -> Reg {
        Reg(FIRST_VECTOR + index as u16)
    }

    /// The inverse of `vector`, or `None` if this is another kind of register.
    pub fn vector_index(self) -> Option<u8> {
        let index = u8::try_from(self.0.checked_sub(FIRST_VECTOR)?).ok()?;
        if index < Reg::VECTOR_COUNT {
            Some(index)
        } else {
            None
        }
    }

    /// The name of a general register, of a vector register or of the pc, as in `rax` and `xmm3`.
    pub fn name(self) -> Option<String> {
        if let Some(index) = self.vector_index() {
            return Some(format!("xmm{index}"));
        }
        let [whole, ..] = NAMES.get(usize::from(self.0))?;
        Some((*whole).to_owned())
    }

    /// The general register or pc that a name such as `rax`, `esi` or `r8d` stands for, and how many
    /// of its low bytes the name means.
    pub fn from_name(name: &str) -> Option<(Reg, u8)> {
        for (number, names) in (0..).zip(NAMES) {
            for (known, bytes) in names.into_iter().zip([8, 4, 2]) {
                if known == name {
                    return Some((Reg(number), bytes));
                }
            }
        }
        None
    }
}

/// The registers by their own names, for code that is specific to x86-64.
impl Reg {
    pub const RAX: Reg = Reg(0);
    pub const RDX: Reg = Reg(1);
    pub const RCX: Reg = Reg(2);
    pub const RBX: Reg = Reg(3);
    pub const RSI: Reg = Reg(4);
    pub const RDI: Reg = Reg(5);
    pub const RBP: Reg = Reg(6);
    pub const RSP: Reg = Reg(7);
    pub const R8: Reg = Reg(8);
    pub const R9: Reg = Reg(9);
}
