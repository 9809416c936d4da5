//! Plain facts about x86-64 under Linux.

/// As `uname -m` prints it. Traces and scripts name the architecture by this.
pub const NAME: &str = "x86_64";

/// As messages spell it.
pub const DISPLAY_NAME: &str = "x86-64";

/// `e_machine` in the header of an ELF file for this processor.
pub const ELF_MACHINE: object::elf::Machine = object::elf::EM_X86_64;

/// The size of the smallest page, which is the unit of mapping and of protection.
pub const PAGE_BYTES: u64 = 4096;

/// Compilers start functions at multiples of this, and fill the space between them with padding.
pub const FUNCTION_ALIGNMENT: u64 = 16;

/// Where a function's return address lies, in bytes from its canonical frame address.
pub const RETURN_ADDRESS_OFFSET: i32 = -8;

/// Part of the path of each of glibc's sources that is written for this processor.
pub const LIBC_SOURCES: &str = "sysdeps/x86";

/// Where an argument that has found no register lies at a function's entry, from the stack pointer.
/// `index` counts those arguments from 0.
pub fn stack_argument_offset(index: usize) -> usize {
    size_of::<u64>() * (index + 1)
}
