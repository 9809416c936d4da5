//! Symbol tables: the module's own, its debug file's, and the compressed one of MiniDebugInfo.

use super::file::Elf;
use crate::base::LinkAddr;
use crate::dwarf::read::naming;
use crate::dwarf::{Module, parallel};
use object::read::elf::Sym;
use object::{LittleEndian as LE, elf};
use std::{io::Read, sync::OnceLock};

/// Fedora's largest is a few megabytes.
const MAX_MINI_DEBUG_INFO: u64 = 256 << 20;

pub struct Symbol {
    pub name: String,
    pub addr: LinkAddr,
    pub size: u64,
    pub is_function: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Function,
    /// An ifunc: its address is that of the resolver, which picks the real function as the program starts.
    Indirect,
    Data,
}

/// A symbol as its table has it.
#[derive(Clone, Copy)]
pub struct RawSymbol {
    pub name: &'static str,
    pub addr: LinkAddr,
    pub size: u64,
    pub kind: Kind,
    pub is_global: bool,
}

#[derive(Default)]
pub struct Cache {
    mini: OnceLock<Option<Elf>>,
    raw: OnceLock<Vec<RawSymbol>>,
    demangled: OnceLock<Vec<Symbol>>,
}

impl RawSymbol {
    /// Code that the compiler moved out of a function because it seldom runs.
    pub fn is_cold(&self) -> bool {
        self.name.ends_with(".cold") || self.name.contains(".cold.")
    }

    pub fn demangled(&self) -> Symbol {
        Symbol {
            name: naming::demangle(self.name),
            addr: self.addr,
            size: self.size,
            is_function: self.kind != Kind::Data,
        }
    }
}

impl Module {
    /// Functions and data, demangled, in rising order.
    pub fn symbols(&self) -> &[Symbol] {
        self.symbols
            .demangled
            .get_or_init(|| parallel::map(self.raw_symbols(), 20_000, RawSymbol::demangled))
    }

    pub fn symbol_at(&self, addr: LinkAddr) -> Option<&Symbol> {
        self.symbols().get(around(self.raw_symbols(), addr)?)
    }

    /// Looks in the file's own tables only, and so never searches for debug info.
    pub fn symbol_named(&self, name: &str) -> Option<Symbol> {
        let tables = [
            self.elf().elf_dynamic_symbol_table(),
            self.elf().elf_symbol_table(),
        ];
        let named = tables.into_iter().flat_map(|table| {
            let is_named = move |symbol: &&elf::Sym64<LE>| {
                table.symbol_name(LE, symbol) == Ok(name.as_bytes())
            };
            table
                .iter()
                .filter(is_named)
                .filter_map(|symbol| raw(table, symbol))
        });
        // An ifunc's address is not the function's.
        named
            .filter(|symbol| symbol.kind != Kind::Indirect)
            .min_by_key(|symbol| !symbol.is_global)
            .map(|symbol| symbol.demangled())
    }

    /// In rising order; at one address the best name comes first.
    pub fn raw_symbols(&self) -> &[RawSymbol] {
        self.symbols.raw.get_or_init(|| {
            let debug_file = self
                .debug_elf()
                .ok()
                .filter(|elf| !std::ptr::eq(*elf, &self.elf));
            let mut symbols: Vec<RawSymbol> = self
                .own_symbols()
                .chain(debug_file.into_iter().flat_map(defined))
                .collect();
            symbols.sort_unstable_by_key(|symbol| (symbol.addr, symbol.name, !symbol.is_global));
            symbols.dedup_by_key(|symbol| (symbol.addr, symbol.name));
            symbols.sort_by_key(|symbol| {
                (
                    symbol.addr,
                    symbol.size == 0,
                    !symbol.is_global,
                    symbol.name.starts_with('_'),
                    symbol.name.len(),
                )
            });
            self.fill_in_sizes(&mut symbols);
            symbols
        })
    }

    /// Reading them can cost a search for the debug file, which some callers would rather do without.
    pub fn symbols_are_read(&self) -> bool {
        self.symbols.raw.get().is_some()
    }

    /// All the names of exactly this address.
    pub fn aliases(&self, addr: LinkAddr) -> &[RawSymbol] {
        let symbols = self.raw_symbols();
        let rest = &symbols[symbols.partition_point(|symbol| symbol.addr < addr)..];
        &rest[..rest.iter().take_while(|symbol| symbol.addr == addr).count()]
    }

    pub fn function_symbol_at(&self, addr: LinkAddr) -> Option<&RawSymbol> {
        Some(&self.raw_symbols()[around(self.raw_symbols(), addr)?])
            .filter(|symbol| symbol.kind != Kind::Data)
    }

    fn own_symbols(&self) -> impl Iterator<Item = RawSymbol> {
        let mini = self.symbols.mini.get_or_init(|| self.mini_debug_info());
        defined(&self.elf).chain(mini.iter().flat_map(defined))
    }

    fn mini_debug_info(&self) -> Option<Elf> {
        let (_, packed) = self.elf.plain_section(".gnu_debugdata")?;
        let mut unpacked = Vec::new();
        let parsed = match lzma_rust2::XzReader::new(packed, false)
            .take(MAX_MINI_DEBUG_INFO)
            .read_to_end(&mut unpacked)
        {
            Ok(len) if len as u64 == MAX_MINI_DEBUG_INFO => {
                Err(format!("it unpacks to {} MiB or more", len >> 20))
            }
            Ok(_) => Elf::parse(unpacked.leak(), self.path()).map_err(|error| error.to_string()),
            Err(error) => Err(error.to_string()),
        };
        parsed
            .inspect_err(|error| {
                self.warn(format_args!(
                    "cannot read the symbols in .gnu_debugdata: {error}"
                ))
            })
            .ok()
    }

    /// Start-up code and some assembly give no size. Such a function reaches to the next symbol.
    fn fill_in_sizes(&self, symbols: &mut [RawSymbol]) {
        for index in 0..symbols.len() {
            let RawSymbol {
                addr, size, kind, ..
            } = symbols[index];
            if let Some(text) = self.text_at(addr).filter(|_| kind != Kind::Data) {
                let next = || {
                    symbols
                        .get(symbols.partition_point(|other| other.addr <= addr))
                        .map_or(u64::MAX, |next| next.addr.0 - addr.0)
                };
                symbols[index].size =
                    (if size == 0 { next() } else { size }).min(text.end.0 - addr.0);
            }
        }
    }
}

/// The index of the best symbol that covers `addr`.
fn around(symbols: &[RawSymbol], addr: LinkAddr) -> Option<usize> {
    let start = symbols[..symbols.partition_point(|symbol| symbol.addr <= addr)]
        .last()?
        .addr;
    let index = symbols.partition_point(|symbol| symbol.addr < start);
    (addr.0 - start.0 < symbols[index].size.max(1)).then_some(index)
}

type Table = object::read::elf::SymbolTable<'static, elf::FileHeader64<LE>>;

fn defined(elf: &Elf) -> impl Iterator<Item = RawSymbol> {
    let tables = [
        elf.parsed.elf_symbol_table(),
        elf.parsed.elf_dynamic_symbol_table(),
    ];
    tables
        .into_iter()
        .flat_map(|table| table.iter().filter_map(|symbol| raw(table, symbol)))
}

fn raw(table: &Table, symbol: &elf::Sym64<LE>) -> Option<RawSymbol> {
    let kind = match symbol.st_type() {
        _ if symbol.is_undefined(LE) || symbol.is_absolute(LE) => return None,
        elf::STT_FUNC => Kind::Function,
        elf::STT_GNU_IFUNC => Kind::Indirect,
        elf::STT_OBJECT => Kind::Data,
        _ => return None,
    };
    // `.symtab` spells out versions, as in `memcpy@@GLIBC_2.14`.
    let name = str::from_utf8(table.symbol_name(LE, symbol).ok()?)
        .ok()?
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
