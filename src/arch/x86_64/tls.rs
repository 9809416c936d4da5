//! The layout of thread-local storage, and the relocations that lead to it.

use crate::base::LinkAddr;
use iced_x86::{Decoder, DecoderOptions, Mnemonic, OpKind, Register};
use object::elf;

/// What the dynamic loader writes into an entry of the global offset table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GotContents {
    /// The address of a symbol.
    Address,
    /// The distance from the thread pointer to a thread-local.
    ThreadOffset,
    /// The number of a module. The next word holds an offset into that module's block.
    ModuleNumber,
    /// A function that finds a thread-local. The next word is its argument.
    TlsDescriptor,
}

impl GotContents {
    pub fn of(relocation: elf::RelocationType) -> Option<GotContents> {
        match relocation {
            elf::R_X86_64_GLOB_DAT => Some(GotContents::Address),
            elf::R_X86_64_TPOFF64 => Some(GotContents::ThreadOffset),
            elf::R_X86_64_DTPMOD64 => Some(GotContents::ModuleNumber),
            elf::R_X86_64_TLSDESC => Some(GotContents::TlsDescriptor),
            _ => None,
        }
    }
}

/// From the thread pointer, the word that points at the thread's vector of blocks, its DTV.
pub const DTV_POINTER_OFFSET: u64 = 8;

/// Two words that tell the C libraries apart at run time, as offsets from the thread pointer.
///
/// Under glibc the first equals the thread pointer, and the second holds flags. Under musl they link
/// the threads in a ring, so either both equal the thread pointer or neither does.
pub const GLIBC_SELF_OFFSET: u64 = 16;
pub const GLIBC_NOT_SELF_OFFSET: u64 = 24;

/// A descriptor's argument is either a distance from the thread pointer, or the address of a module
/// number and an offset. Blocks lie below the thread pointer, so a distance is at least this.
pub const LOWEST_DESCRIPTOR_DISTANCE: u64 = 1 << 63;

/// The distance from the thread pointer to the program's own block, given its `PT_TLS` segment.
pub fn program_block_distance(start: u64, size: u64, alignment: u64) -> Option<u64> {
    // The block ends at the thread pointer, which is aligned.
    let end = start
        .checked_add(size)?
        .checked_next_multiple_of(alignment.max(1))?;
    Some((end - start).wrapping_neg())
}

/// How far a thread-local is from the thread pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ThreadDistance {
    Constant(u64),
    /// The loader has stored it at this address.
    StoredAt(LinkAddr),
}

/// Reads a function such as `__errno_location`, which only adds a distance to the thread pointer.
/// `None` if the code at `addr` does anything else.
pub fn distance_returned_by(code: &[u8], addr: LinkAddr) -> Option<ThreadDistance> {
    let mut distance = None;
    let mut has_thread_pointer = false;
    for instruction in Decoder::with_ip(64, code, addr.0, DecoderOptions::NONE) {
        let is_about_the_result = instruction.op0_register() == Register::RAX;
        match instruction.mnemonic() {
            Mnemonic::Ret if has_thread_pointer => return distance,
            Mnemonic::Endbr64 | Mnemonic::Nop | Mnemonic::Push | Mnemonic::Pop
                if !is_about_the_result =>
            {
                continue;
            }
            Mnemonic::Mov if instruction.op0_register() == Register::RBP => continue,
            Mnemonic::Mov | Mnemonic::Add if is_about_the_result => {}
            _ => return None,
        }
        let is_memory = instruction.op1_kind() == OpKind::Memory;
        if is_memory
            && instruction.memory_segment() == Register::FS
            && instruction.memory_displacement64() == 0
        {
            has_thread_pointer = true;
        } else if distance.is_some() {
            return None;
        } else if is_memory && instruction.is_ip_rel_memory_operand() {
            distance = Some(ThreadDistance::StoredAt(LinkAddr(
                instruction.ip_rel_memory_address(),
            )));
        } else {
            distance = Some(ThreadDistance::Constant(instruction.try_immediate(1).ok()?));
        }
    }
    None
}
