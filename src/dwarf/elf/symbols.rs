//! Symbol tables: the module's own, its debug file's, and the compressed one of MiniDebugInfo.

use super::copy::FileCopy;
use super::demangle::{demangle, is_mangled};
use super::file::ElfFile;
use super::layout::LoadLayout;
use crate::base::{LinkAddr, parallel};
use crate::dwarf::warnings::Warnings;
use object::read::elf::{SectionHeader, Sym};
use object::{LittleEndian as LE, elf};
use serde::{Deserialize, Serialize};
use std::io::Read;
use std::ops::Range;
use std::sync::OnceLock;

/// Fedora's largest is a few megabytes.
const MAX_MINI_DEBUG_INFO: u64 = 256 << 20;

/// Fewer symbols than this are demangled too soon for threads to be worth starting.
const SYMBOLS_WORTH_THREADS: usize = 20_000;

/// To demangle this many takes about 20 ms.
const MANY_MANGLED_SYMBOLS: usize = 4000;

/// A function or a variable, by its demangled name.
#[derive(Serialize, Deserialize)]
pub struct Symbol {
    pub name: String,
    pub addr: LinkAddr,
    pub size: u64,
    pub is_function: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SymbolKind {
    Function,
    /// An ifunc. Its address is that of the resolver, which picks the real function as the program
    /// starts.
    Indirect,
    Data,
}

/// A symbol as its table has it.
#[derive(Clone, Copy)]
pub struct RawSymbol {
    pub name: &'static str,
    pub addr: LinkAddr,
    pub size: u64,
    pub kind: SymbolKind,
    pub is_global: bool,
}

impl RawSymbol {
    /// Stands for a function whose symbol is not known.
    pub fn unnamed(code: Range<LinkAddr>) -> RawSymbol {
        RawSymbol {
            name: "",
            addr: code.start,
            size: code.end.0 - code.start.0,
            kind: SymbolKind::Function,
            is_global: false,
        }
    }

    pub fn range(&self) -> Range<LinkAddr> {
        self.addr..LinkAddr(self.addr.0.saturating_add(self.size))
    }

    /// Whether it is code that the compiler moved out of a function because it seldom runs.
    pub fn is_cold(&self) -> bool {
        self.name.ends_with(".cold") || self.name.contains(".cold.")
    }

    fn demangled(&self) -> Symbol {
        Symbol {
            name: demangle(self.name),
            addr: self.addr,
            size: self.size,
            is_function: self.kind != SymbolKind::Data,
        }
    }
}

/// All the symbols of a module, in rising order. At one address the best name comes first.
pub struct SymbolTable {
    raw: Vec<RawSymbol>,
    demangled: OnceLock<Vec<Symbol>>,
}

impl SymbolTable {
    /// `debug_file` is the module's separate debug file, if it has one.
    pub fn read(
        layout: &LoadLayout,
        debug_file: Option<&ElfFile>,
        warnings: &Warnings,
    ) -> SymbolTable {
        let mini = mini_debug_info(layout.elf()).unwrap_or_else(|error| {
            warnings.add(format_args!(
                "cannot read the symbols in .gnu_debugdata: {error}"
            ));
            None
        });
        let mut raw = Vec::new();
        for file in [Some(layout.elf()), mini.as_ref(), debug_file]
            .into_iter()
            .flatten()
        {
            for table in [
                file.parsed().elf_symbol_table(),
                file.parsed().elf_dynamic_symbol_table(),
            ] {
                raw.extend(table.iter().filter_map(|symbol| read_symbol(table, symbol)));
            }
        }
        raw.sort_unstable_by_key(|symbol| (symbol.addr, symbol.name, !symbol.is_global));
        raw.dedup_by_key(|symbol| (symbol.addr, symbol.name));
        // The best name has a size, is global, does not look internal, and is short.
        raw.sort_by_key(|symbol| {
            let looks_internal = symbol.name.starts_with('_');
            (
                symbol.addr,
                symbol.size == 0,
                !symbol.is_global,
                looks_internal,
                symbol.name.len(),
            )
        });
        fill_in_sizes(&mut raw, layout);
        SymbolTable {
            raw,
            demangled: OnceLock::new(),
        }
    }

    pub fn raw(&self) -> &[RawSymbol] {
        &self.raw
    }

    /// In the order of `raw`. On the first call, `make` gives what `demangle_all` would.
    pub fn demangled_by(&self, make: impl FnOnce() -> Vec<Symbol>) -> &[Symbol] {
        self.demangled.get_or_init(make)
    }

    pub fn demangle_all(&self) -> Vec<Symbol> {
        parallel::map(&self.raw, SYMBOLS_WORTH_THREADS, RawSymbol::demangled)
    }

    pub fn is_slow_to_demangle(&self) -> bool {
        self.raw
            .iter()
            .filter(|symbol| is_mangled(symbol.name))
            .count()
            > MANY_MANGLED_SYMBOLS
    }

    /// The best symbol that covers an address, unless that is one of data.
    pub fn function_at(&self, addr: LinkAddr) -> Option<&RawSymbol> {
        self.raw
            .get(self.index_at(addr)?)
            .filter(|symbol| symbol.kind != SymbolKind::Data)
    }

    /// All the names of exactly this address.
    pub fn aliases(&self, addr: LinkAddr) -> &[RawSymbol] {
        let rest = &self.raw[self.raw.partition_point(|symbol| symbol.addr < addr)..];
        &rest[..rest.iter().take_while(|symbol| symbol.addr == addr).count()]
    }

    pub fn starting_in(&self, range: &Range<LinkAddr>) -> &[RawSymbol] {
        let rest = &self.raw[self.raw.partition_point(|symbol| symbol.addr < range.start)..];
        &rest[..rest.partition_point(|symbol| symbol.addr < range.end)]
    }

    /// The index of the best symbol that covers an address.
    pub fn index_at(&self, addr: LinkAddr) -> Option<usize> {
        let before = &self.raw[..self.raw.partition_point(|symbol| symbol.addr <= addr)];
        let start = before.last()?.addr;
        let best = before.partition_point(|symbol| symbol.addr < start);
        if addr.0 - start.0 < before[best].size.max(1) {
            Some(best)
        } else {
            None
        }
    }
}

/// Looks a name up in the file's own tables, and prefers a global symbol to a local one.
pub fn find_by_name(elf: &ElfFile, name: &str) -> Option<Symbol> {
    let mut named = Vec::new();
    for table in [
        elf.parsed().elf_dynamic_symbol_table(),
        elf.parsed().elf_symbol_table(),
    ] {
        let strings = elf
            .parsed()
            .elf_section_table()
            .section(table.string_section());
        let strings = strings
            .and_then(|it| it.data(LE, elf.parsed().data()))
            .unwrap_or_default();
        for symbol in table.iter() {
            // This spares finding where each name ends.
            let own = strings
                .get(symbol.st_name(LE) as usize..)
                .unwrap_or_default();
            if own.get(name.len()) == Some(&0) && own.starts_with(name.as_bytes()) {
                named.extend(read_symbol(table, symbol));
            }
        }
    }
    // An ifunc's address is not the function's.
    named.retain(|symbol| symbol.kind != SymbolKind::Indirect);
    named
        .iter()
        .min_by_key(|symbol| !symbol.is_global)
        .map(RawSymbol::demangled)
}

/// The ELF file that is packed into `.gnu_debugdata`, if there is that section.
fn mini_debug_info(elf: &ElfFile) -> Result<Option<ElfFile>, String> {
    let Some((_, packed)) = elf.plain_section(".gnu_debugdata") else {
        return Ok(None);
    };
    let mut unpacked = Vec::new();
    let len = lzma_rust2::XzReader::new(packed, false)
        .take(MAX_MINI_DEBUG_INFO)
        .read_to_end(&mut unpacked)
        .map_err(|error| error.to_string())?;
    if len as u64 == MAX_MINI_DEBUG_INFO {
        return Err(format!("it unpacks to {} MiB or more", len >> 20));
    }
    let parsed = ElfFile::parse(FileCopy::of_bytes(unpacked), elf.path());
    parsed.map(Some).map_err(|error| error.to_string())
}

/// Start-up code and some assembly give no size. Such a function reaches to the next symbol, and no
/// function reaches past its section.
fn fill_in_sizes(symbols: &mut [RawSymbol], layout: &LoadLayout) {
    for index in 0..symbols.len() {
        let symbol = symbols[index];
        if symbol.kind == SymbolKind::Data {
            continue;
        }
        let Some(text) = layout.text_at(symbol.addr) else {
            continue;
        };
        let mut size = symbol.size;
        if size == 0 {
            let next = symbols.get(symbols.partition_point(|other| other.addr <= symbol.addr));
            size = next.map_or(u64::MAX, |next| next.addr.0 - symbol.addr.0);
        }
        symbols[index].size = size.min(text.end.0 - symbol.addr.0);
    }
}

type ElfSymbols = object::read::elf::SymbolTable<'static, elf::FileHeader64<LE>>;

/// `None` unless it is a function or a variable that is defined here.
fn read_symbol(table: &ElfSymbols, symbol: &elf::Sym64<LE>) -> Option<RawSymbol> {
    if symbol.is_undefined(LE) || symbol.is_absolute(LE) {
        return None;
    }
    let kind = match symbol.st_type() {
        elf::STT_FUNC => SymbolKind::Function,
        elf::STT_GNU_IFUNC => SymbolKind::Indirect,
        elf::STT_OBJECT => SymbolKind::Data,
        _ => return None,
    };
    // `.symtab` spells out versions, as in `memcpy@@GLIBC_2.14`.
    let versioned = str::from_utf8(table.symbol_name(LE, symbol).ok()?).ok()?;
    let name = versioned
        .split('@')
        .next()
        .filter(|name| !name.is_empty())?;
    Some(RawSymbol {
        name,
        addr: LinkAddr(symbol.st_value(LE)),
        size: symbol.st_size(LE),
        kind,
        is_global: !symbol.is_local(),
    })
}
