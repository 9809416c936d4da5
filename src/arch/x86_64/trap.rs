//! The instruction that stops a thread at a site.

/// `int3`. It replaces the first bytes of a site's instruction.
pub const TRAP: [u8; 1] = [0xcc];

/// `si_code` of the SIGTRAP that it raises.
pub const TRAP_SIGNAL_CODE: i32 = libc::SI_KERNEL;

/// The address of the trap, given the pc of a thread that has just run it.
pub fn trap_before(pc: u64) -> u64 {
    pc.wrapping_sub(TRAP.len() as u64)
}

/// The end of the addresses that a process can map without asking for more.
pub const USER_ADDRESS_END: u64 = 0x7fff_ffff_f000;

/// How far from any byte of a module our code may lie. Displacements reach 2 GiB, and the rest is a
/// margin for the size of our own mappings.
pub const CODE_REACH: u64 = 0x7000_0000;
