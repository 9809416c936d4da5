//! The addresses of thread-locals, `errno` among them.
//!
//! A program's own block is at a distance from the thread pointer that the linker fixed. A library's
//! is wherever the loader put it, and a plan cannot call `__tls_get_addr` to ask. So it does what that
//! function does, starting from an entry that the library has in its global offset table.
//!
//! A block that the thread has not touched yet may not exist. Its variables are then at address 0, and
//! so are unreadable.

use super::got;
use super::term::{Operator, Term, TermLeaf};
use crate::arch::tls::{self as layout, GotContents, ThreadDistance};
use crate::base::LinkAddr;
use crate::dwarf::Module;
use crate::dwarf::elf::relocations::{GotEntry, GotSymbol};
use object::read::elf::{ProgramHeader, Sym};
use object::{LittleEndian as LE, elf};

/// `__errno_location` is about 20 bytes long.
const MAX_ERRNO_FUNCTION_BYTES: usize = 64;

fn thread_pointer() -> Term {
    Term::Leaf(TermLeaf::ThreadPointer)
}

/// The address of the running thread's copy of what lies at `offset` in the module's TLS segment.
pub(super) fn address(module: &Module, offset: u64) -> Option<Term> {
    if !module.is_library() {
        return Some(thread_pointer().plus(program_distance(module, offset)?));
    }
    // The variable's own entry is right even if another module's definition has taken its place. For a
    // neighbour's entry that would be wrong, so one that cannot be interposed comes next.
    let preference = |entry: &&GotEntry| {
        let is_own = entry.symbol == GotSymbol::Exported && entry.value == offset;
        (
            !is_own,
            entry.symbol != GotSymbol::Local,
            entry.contents != GotContents::ThreadOffset,
        )
    };
    let entry = got::entries(module)
        .filter(|entry| {
            entry.contents != GotContents::Address
                && !matches!(entry.symbol, GotSymbol::Imported(_))
        })
        .min_by_key(preference)?;
    if entry.contents == GotContents::ModuleNumber && entry.symbol == GotSymbol::Local {
        // The linker has filled in the second word, and no relocation says with what.
        return Some(in_block(entry.word(0), Term::Const(offset)));
    }
    address_from(entry, offset.wrapping_sub(entry.value))
}

/// The address of a thread-local that the module's code uses and another module defines.
pub(super) fn imported_address(module: &Module, name: &str) -> Option<Term> {
    let entry = got::entries(module).find(|entry| entry.imports(name))?;
    address_from(entry, 0)
}

/// The address that lies `beyond` bytes further on than the thread-local for which the entry was made.
fn address_from(entry: &GotEntry, beyond: u64) -> Option<Term> {
    let at_distance = |distance| thread_pointer().word(Operator::Add, distance).plus(beyond);
    match entry.contents {
        GotContents::Address => None,
        GotContents::ThreadOffset => Some(at_distance(entry.word(0))),
        GotContents::ModuleNumber => Some(in_block(entry.word(0), entry.word(1).plus(beyond))),
        GotContents::TlsDescriptor => {
            let argument = entry.word(1);
            let is_address = argument.clone().word(
                Operator::Lt,
                Term::Const(layout::LOWEST_DESCRIPTOR_DISTANCE),
            );
            let number = argument.clone().load(8);
            let offset = argument.clone().plus(8).load(8).plus(beyond);
            Some(is_address.select(in_block(number, offset), at_distance(argument)))
        }
    }
}

/// The address at `offset` in the thread's block for the module with this number, found through the
/// thread's vector of blocks.
///
/// Under musl the vector is its length and then a word for each module. Under glibc its entries are
/// two words, and the length is in the one before the first. Nothing in a library's file says which
/// C library it will run under, so the plan looks at the thread.
fn in_block(module_number: Term, offset: Term) -> Term {
    let points_at_itself = |at| {
        thread_pointer()
            .plus(at)
            .load(8)
            .word(Operator::Eq, thread_pointer())
    };
    let is_glibc = points_at_itself(layout::GLIBC_NOT_SELF_OFFSET)
        .word(Operator::Lt, points_at_itself(layout::GLIBC_SELF_OFFSET));
    let vector = thread_pointer().plus(layout::DTV_POINTER_OFFSET).load(8);
    let header_bytes = is_glibc.clone().word(Operator::Mul, Term::Const(16));
    let len = vector.clone().word(Operator::Sub, header_bytes).load(8);
    let entry_offset = module_number.clone().word(Operator::Shl, is_glibc.plus(3));
    let block = vector.word(Operator::Add, entry_offset).load(8);
    // glibc marks a block that it has not allocated with 0 or -1.
    let is_allocated = Term::Const(1).word(Operator::Lt, block.clone().plus(1));
    let address = is_allocated.select(block.word(Operator::Add, offset), Term::Const(0));
    // The vector of a thread that is older than the module may be too short to have its entry.
    module_number
        .word(Operator::Le, len)
        .select(address, Term::Const(0))
}

/// The distance from the thread pointer to what lies at `offset` in a program's TLS segment.
fn program_distance(program: &Module, offset: u64) -> Option<u64> {
    let headers = program.elf().elf_program_headers();
    let segment = headers
        .iter()
        .find(|header| header.p_type(LE) == elf::PT_TLS)?;
    let block = layout::program_block_distance(
        segment.p_vaddr(LE),
        segment.p_memsz(LE),
        segment.p_align(LE),
    )?;
    Some(block.wrapping_add(offset))
}

/// The distance from the thread pointer to the thread-local of a program that has this symbol.
pub(super) fn symbol_distance(program: &Module, name: &str) -> Option<u64> {
    if program.is_library() {
        return None;
    }
    let table = program.elf().elf_symbol_table();
    let mut named = table.iter().filter(|symbol| {
        symbol.st_type() == elf::STT_TLS
            && !symbol.is_undefined(LE)
            && table.symbol_name(LE, symbol) == Ok(name.as_bytes())
    });
    match (named.next(), named.next()) {
        (Some(only), None) => program_distance(program, only.st_value(LE)),
        _ => None,
    }
}

/// The address of `errno`, for a plan in `module`, if `libc` holds the C library. In a static program
/// they are the same.
pub fn errno(module: &Module, libc: &Module) -> Option<Term> {
    // A static glibc uses its variable directly, and may not have the function.
    if let Some(distance) = symbol_distance(libc, "errno") {
        return Some(thread_pointer().plus(distance));
    }
    let function = libc.symbol_named("__errno_location")?.addr;
    let code = libc.layout().loaded_from(function);
    let code = &code[..code.len().min(MAX_ERRNO_FUNCTION_BYTES)];
    let stored_at = match layout::distance_returned_by(code, function)? {
        ThreadDistance::Constant(distance) => return Some(thread_pointer().plus(distance)),
        ThreadDistance::StoredAt(addr) => addr,
    };
    let bias = got::libc_bias(module, libc)?;
    let word_at = |addr: LinkAddr| bias.clone().plus(addr.0).load(8);
    // The process may have another libc than the one that we found. Then the variable is unreadable.
    let first_word = Term::Const(u64::from_le_bytes(*code.first_chunk()?));
    let is_same_libc = word_at(function).word(Operator::Eq, first_word);
    Some(is_same_libc.select(
        thread_pointer().word(Operator::Add, word_at(stored_at)),
        Term::Const(0),
    ))
}
