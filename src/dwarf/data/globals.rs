//! The globals that a line uses, found in its instructions.
//!
//! That needs no source text and sees through macros. It also leaves out a global that the optimiser
//! keeps in a register for the line, whose value in memory would be stale.

use super::frame::PlaceFrame;
use super::got;
use super::location::Location;
use super::lookup::NameIndex;
use super::term::{Term, TermLeaf};
use super::types::{TypeDie, TypeShape};
use crate::arch::tls::GotContents;
use crate::arch::{self, DataUse};
use crate::base::LinkAddr;
use crate::dwarf::elf::demangle::demangle;
use crate::dwarf::elf::relocations::GotSymbol;
use crate::dwarf::{Die, Module, Place};
use object::read::elf::FileHeader;
use object::{LittleEndian, elf};
use rustc_hash::FxHashMap;

/// Of a larger struct, only the member that the line uses is recorded. Servers keep all their state in
/// one of several kilobytes.
const MAX_WHOLE_BYTES: u64 = 128;
/// A damaged type can contain itself.
const MAX_MEMBER_DEPTH: usize = 16;
/// A macro can name a whole table of globals on one line.
const MAX_GLOBALS_OF_LINE: usize = 16;
/// A pointer to glibc's `FILE` leads to buffers, and says nothing that the program has set.
const STREAM_TYPE: &str = "_IO_FILE";

/// A global, or a member of one.
#[derive(Clone)]
pub struct UsedGlobal {
    /// Such as `verbose` or `server.port`.
    pub name: String,
    pub ty: TypeDie,
    pub location: Location,
}

/// A file's `name_key`, and a line of it.
type LineKey = (u64, u32);

/// Where a module's code finds a global.
#[derive(Clone)]
enum Linked {
    Here(LinkAddr),
    /// In another module, under this name.
    Imported(String),
}

#[derive(Default)]
struct ModuleUses {
    /// By the entry of a machine function.
    functions: FxHashMap<LinkAddr, FxHashMap<LineKey, Vec<UsedGlobal>>>,
    /// By the address of each entry of the global offset table.
    table: Option<FxHashMap<LinkAddr, Linked>>,
    /// By symbol. `None` for one that the debug info does not describe.
    globals: FxHashMap<(LinkAddr, String), Option<UsedGlobal>>,
}

/// Each function's instructions are read once.
#[derive(Default)]
pub struct GlobalUses {
    /// By the module's address. The loader keeps each where it is for as long as it has places.
    modules: FxHashMap<usize, ModuleUses>,
}

impl GlobalUses {
    /// Those that can change, in the order of their first use.
    pub fn at(&mut self, module: &Module, place: &Place, names: &mut NameIndex) -> &[UsedGlobal] {
        let (Some(function), Some(file)) = (&place.function, &place.file) else {
            return &[];
        };
        let outermost = function.outermost();
        let known = self
            .modules
            .entry(std::ptr::from_ref(module) as usize)
            .or_default();
        if !known.functions.contains_key(&outermost.entry) {
            let lines = known.read_function(module, outermost.entry, outermost.die, names);
            known.functions.insert(outermost.entry, lines);
        }
        let lines = &known.functions[&outermost.entry];
        lines
            .get(&(file.name_key, place.line))
            .map_or(&[], Vec::as_slice)
    }
}

impl ModuleUses {
    fn read_function(
        &mut self,
        module: &Module,
        entry: LinkAddr,
        function: Option<Die>,
        names: &mut NameIndex,
    ) -> FxHashMap<LineKey, Vec<UsedGlobal>> {
        let mut lines = FxHashMap::<LineKey, Vec<UsedGlobal>>::default();
        let (Some((unit, _)), Some(body)) = (module.routine_at(entry), module.body_at(entry))
        else {
            return lines;
        };
        let is_fixed = module.elf().elf_header().e_type(LittleEndian) == elf::ET_EXEC;
        for data in arch::data_uses(module, &body.ranges, is_fixed) {
            if let Some((global, offset)) = self.global_of(module, data, function, names)
                && let Some(part) = part_at(global, offset, data.is_address_only, module, names)
                && let Some(row) = unit.lines().row_at(data.by)
            {
                let used = lines.entry((row.file.name_key, row.line)).or_default();
                if used.len() < MAX_GLOBALS_OF_LINE && used.iter().all(|it| it.name != part.name) {
                    used.push(part);
                }
            }
        }
        lines
    }

    /// The global that an instruction uses, and the offset into it.
    fn global_of(
        &mut self,
        module: &Module,
        data: DataUse,
        function: Option<Die>,
        names: &mut NameIndex,
    ) -> Option<(UsedGlobal, u64)> {
        let mut linked = Linked::Here(data.addr);
        if data.is_indirect {
            let table = self.table.get_or_insert_with(|| read_table(module));
            linked = table.get(&data.addr)?.clone();
        }
        let (start, name, offset) = match linked {
            Linked::Imported(name) => (LinkAddr(0), name, data.offset),
            Linked::Here(base) => {
                let addr = LinkAddr(base.0.wrapping_add(data.offset));
                let is_writable = module.segments().iter().any(|segment| {
                    segment.writable && addr.0.wrapping_sub(segment.addr.0) < segment.memory_size
                });
                let symbol = is_writable.then(|| module.symbol_at(addr))??;
                (symbol.addr, symbol.name.clone(), addr.0 - symbol.addr.0)
            }
        };
        let known = self.globals.entry((start, name));
        let described =
            known.or_insert_with_key(|(_, name)| describe(module, start, name, function, names));
        Some((described.clone()?, offset))
    }
}

fn read_table(module: &Module) -> FxHashMap<LinkAddr, Linked> {
    let mut table = FxHashMap::default();
    for entry in got::entries(module).filter(|it| it.contents == GotContents::Address) {
        let linked = match entry.symbol {
            GotSymbol::Imported(name) => Linked::Imported(demangle(&String::from_utf8_lossy(name))),
            GotSymbol::Local | GotSymbol::Exported => Linked::Here(LinkAddr(entry.value)),
        };
        table.insert(entry.addr, linked);
    }
    table
}

/// The variable that the debug info has for a symbol. `start` is 0 for one of another module.
fn describe(
    module: &Module,
    start: LinkAddr,
    symbol: &str,
    function: Option<Die>,
    names: &mut NameIndex,
) -> Option<UsedGlobal> {
    let name = match module.is_go() {
        // The compiler's own code reads the runtime's flags at nearly every line.
        true if symbol.starts_with("runtime.") => return None,
        true => symbol,
        // Linkers add a version, and compilers a suffix to keep names apart.
        false => symbol.split(['@', '.']).next()?,
    };
    let (ty, location) = names.variable(&PlaceFrame::global(module), function, name, None)?;
    // A function's own static variable may have the name of another function's global.
    let is_that_symbol = match location {
        Location::Memory(Term::Leaf(TermLeaf::Module(addr))) => addr == start,
        Location::Memory(_) => !symbol.contains('.'),
        _ => false,
    };
    let is_stream = matches!(ty.shape(), TypeShape::Pointer { to: Some(to), .. }
        if to.peeled().is_some_and(|it| it.name() == STREAM_TYPE));
    (is_that_symbol && !is_stream).then(|| UsedGlobal {
        name: name.to_owned(),
        ty,
        location,
    })
}

/// The global itself, or of a large struct the member at `offset`. Taking the address of such a struct
/// uses no member in particular, and gives `None`.
fn part_at(
    mut part: UsedGlobal,
    mut offset: u64,
    is_address_only: bool,
    module: &Module,
    names: &mut NameIndex,
) -> Option<UsedGlobal> {
    for _ in 0..MAX_MEMBER_DEPTH {
        if !matches!(part.ty.shape(), TypeShape::Record { .. }) {
            return Some(part);
        }
        let record = names.complete(module, part.ty)?;
        if record.size()? <= MAX_WHOLE_BYTES {
            return Some(part);
        }
        if is_address_only && offset == 0 {
            return None;
        }
        let member = record.fields().into_iter().find(|it| {
            it.bits.is_none() && offset.wrapping_sub(it.offset) < it.ty.size().unwrap_or(0)
        })?;
        if !member.name.is_empty() && !member.is_base {
            part.name = format!("{}.{}", part.name, member.name);
        }
        part.ty = member.ty;
        part.location = part.location.plus(member.offset);
        offset -= member.offset;
    }
    None
}
