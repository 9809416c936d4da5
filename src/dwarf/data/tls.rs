//! Addresses that only the dynamic loader knows: thread-locals, and the variables of other modules.
//!
//! A plan cannot call `__tls_get_addr`, and does not know where other modules are. But the loader has written what
//! the module's own code needs into its global offset table, and the relocations say where.

use super::term::{Leaf, Operator, Term};
use crate::base::LinkAddr;
use crate::dwarf::{Location, Module};
use object::read::elf::{FileHeader, ProgramHeader, Rela, SectionHeader, Sym};
use object::{LittleEndian, elf};

/// A word of the global offset table.
struct Slot {
    kind: elf::RelocationType,
    contents: Term,
    /// The name of its symbol, if that is defined in another module.
    import: Option<&'static [u8]>,
    /// Its symbol's value in this module, plus the addend.
    value: u64,
}

fn slots(module: &Module) -> impl Iterator<Item = Slot> {
    let (file, endian) = (module.elf(), LittleEndian);
    let symbols = file.elf_dynamic_symbol_table();
    let tables = file
        .elf_section_table()
        .iter()
        .filter_map(move |section| section.rela(endian, file.data()).ok()?);
    let relocations = tables
        .filter(|(_, link)| *link == symbols.section())
        .flat_map(|(relocations, _)| relocations);
    relocations
        .filter(move |rela| rela.r_type(endian, false) != elf::R_X86_64_RELATIVE)
        .map(move |rela| {
            let symbol = rela
                .symbol(endian, false)
                .and_then(|index| symbols.symbol(index).ok());
            let import = symbol.filter(|symbol| symbol.is_undefined(endian));
            Slot {
                kind: rela.r_type(endian, false),
                contents: Term::module(LinkAddr(rela.r_offset(endian))).load(8),
                import: import
                    .map(|symbol| symbols.symbol_name(endian, symbol).unwrap_or_default()),
                value: symbol
                    .map_or(0, |symbol| symbol.st_value(endian))
                    .wrapping_add_signed(rela.r_addend(endian)),
            }
        })
}

/// The address of the running thread's copy of what lies at `offset` in the module's thread-local segment.
pub fn address(module: &Module, offset: u64) -> Option<Term> {
    let thread = Term::Leaf(Leaf::ThreadPointer);
    if !module.is_library() {
        // The program's block ends at the thread pointer.
        let endian = LittleEndian;
        let segment = module
            .elf()
            .elf_program_headers()
            .iter()
            .find(|header| header.p_type(endian) == elf::PT_TLS)?;
        let (start, align) = (segment.p_vaddr(endian), segment.p_align(endian).max(1));
        let end = start
            .checked_add(segment.p_memsz(endian))?
            .checked_next_multiple_of(align)?;
        return Some(thread.plus(offset.wrapping_sub(end - start)));
    }
    let own = |kind| slots(module).find(|slot| slot.kind == kind && slot.import.is_none());
    if let Some(slot) = own(elf::R_X86_64_TPOFF64) {
        return Some(
            thread
                .word(Operator::Add, slot.contents)
                .plus(offset.wrapping_sub(slot.value)),
        );
    }
    // The thread's vector of blocks, by module number. A block that it has not touched yet is null or -1.
    // Its entries are half the size under musl, which shows in that it has no symbol versions.
    let is_musl = module
        .elf()
        .elf_section_table()
        .versions(LittleEndian, module.elf().data())
        .ok()?
        .is_none();
    let index = own(elf::R_X86_64_DTPMOD64)?
        .contents
        .word(Operator::Mul, Term::Const(if is_musl { 8 } else { 16 }));
    Some(
        thread
            .plus(8)
            .load(8)
            .word(Operator::Add, index)
            .load(8)
            .plus(offset),
    )
}

/// How far `library` was loaded from where it was linked, as a plan for `module` can find out.
fn bias(module: &Module, library: &Module) -> Option<Term> {
    // Unlike calls through the PLT, these slots are filled at load time. The two functions are among them in all that
    // starts up through libc, and are neither indirect nor, in practice, interposed.
    const ANCHORS: [&str; 2] = ["__libc_start_main", "__cxa_finalize"];
    ANCHORS.iter().find_map(|name| {
        let slot = slots(module).find(|slot| {
            slot.kind == elf::R_X86_64_GLOB_DAT && slot.import == Some(name.as_bytes())
        })?;
        Some(
            slot.contents
                .plus(library.symbol_named(name)?.addr.0.wrapping_neg()),
        )
    })
}

/// The location of a variable of `owner`, for a plan in `module`. That takes a fixed address, or the C library.
pub fn seen_from(module: &Module, owner: &Module, location: &Location) -> Option<Location> {
    let &Location::Memory(Term::Leaf(Leaf::Module(addr))) = location else {
        return None;
    };
    let is_fixed = owner.elf().elf_header().e_type(LittleEndian) == elf::ET_EXEC;
    Some(Location::Memory(if is_fixed {
        Term::Const(addr.0)
    } else {
        bias(module, owner)?.plus(addr.0)
    }))
}

/// The address of `errno`, for a plan in `module`, which uses the C library `libc`.
pub fn errno(module: &Module, libc: &Module) -> Option<Term> {
    const ENDBR64: &[u8] = &[0xf3, 0x0f, 0x1e, 0xfa];
    const LOAD_RAX: &[u8] = &[0x48, 0x8b, 0x05];
    // glibc's `__errno_location` loads the variable's offset from a GOT slot and adds the thread pointer.
    let entry = libc.symbol_named("__errno_location")?.addr.0;
    let code = libc.bytes(LinkAddr(entry)..LinkAddr(entry.checked_add(11)?))?;
    let skipped = if code.starts_with(ENDBR64) {
        ENDBR64.len()
    } else {
        0
    };
    let distance = i32::from_le_bytes(*code[skipped..].strip_prefix(LOAD_RAX)?.first_chunk()?);
    let slot = (entry + skipped as u64 + 7).wrapping_add_signed(distance.into());
    let bias = if std::ptr::eq(module, libc) {
        Term::module(LinkAddr(0))
    } else {
        bias(module, libc)?
    };
    let address =
        Term::Leaf(Leaf::ThreadPointer).word(Operator::Add, bias.clone().plus(slot).load(8));
    // The process may have another libc than the one that we found; then the variable is unreadable.
    let expected = Term::Const(u64::from_le_bytes(*code.first_chunk()?));
    Some(
        bias.plus(entry)
            .load(8)
            .word(Operator::Eq, expected)
            .select(address, Term::Const(0)),
    )
}
