//! Where Linux puts things in the address space of an x86-64 process. By this `diff` tells addresses
//! from other numbers, in words that have no type to go by.

use std::ops::Range;

/// Where position-independent programs, their heaps, mappings and stacks lie.
pub const RANDOMISED_ADDRESSES: Range<u64> = 0x5500_0000_0000..0x8000_0000_0000;

/// Where mappings lie in the two other layouts: under an unlimited stack, and in the one that old
/// kernels used and `setarch -L` still asks for.
pub const OTHER_MAPPINGS: [Range<u64>; 2] = [
    0x0500_0000_0000..0x1560_0000_0000,
    0x2aaa_0000_0000..0x3ab0_0000_0000,
];

/// Where the heap of a program that is linked at a fixed address lies: after the program, which
/// starts at 4 MiB, and up to 1 GiB further on.
pub const FIXED_PROGRAM_HEAP: Range<u64> = 0x40_0000..0x4200_0000;

/// Where the kernel's own objects lie, whose addresses show in the logs of kernel tracers.
pub const KERNEL_HEAP: Range<u64> = 0xffff_8000_0000_0000..0xffff_f000_0000_0000;

/// How many bytes of a randomised address are not zero.
pub const ADDRESS_BYTES: usize = 6;

/// Whether a process can have mapped this address without asking for five-level paging.
pub fn is_user_address(word: u64) -> bool {
    word < RANDOMISED_ADDRESSES.end
}

/// Whether this can be the highest byte that is not zero in a randomised address. Programs and their
/// heaps lie in the first range, and mappings and stacks in the second.
pub fn is_top_byte_of_address(byte: u8) -> bool {
    matches!(byte, 0x55..=0x65 | 0x70..=0x7f)
}
