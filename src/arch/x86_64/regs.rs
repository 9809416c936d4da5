//! Registers, by their DWARF numbers.

/// 0 to 15 are the general registers, 16 is the pc, and 17 to 32 are `xmm0` to `xmm15`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Reg(pub u16);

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
    pub const PC: Reg = Reg(16);

    /// The registers that carry a call's integer arguments, in order.
    pub const ARGUMENTS: [Reg; 6] = [Reg::RDI, Reg::RSI, Reg::RDX, Reg::RCX, Reg::R8, Reg::R9];

    pub fn is_general(self) -> bool {
        self.0 < 16
    }

    /// `n` for `xmm<n>`.
    pub fn vector_index(self) -> Option<u8> {
        self.0.checked_sub(17).filter(|&n| n < 16).map(|n| n as u8)
    }
}
