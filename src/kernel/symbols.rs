//! The kernel's symbols, from `/proc/kallsyms`.

use std::sync::LazyLock;

/// The list has no sizes. An address that is this far past a symbol is taken to be in none.
const MAX_SYMBOL_BYTES: u64 = 64 << 10;

pub struct KernelSymbol {
    pub addr: u64,
    pub name: String,
    /// `None` for one of the kernel itself.
    pub module: Option<String>,
}

/// By address. Without privilege the kernel gives each the address 0, and then there are none.
static SYMBOLS: LazyLock<Vec<KernelSymbol>> = LazyLock::new(|| {
    let text = std::fs::read_to_string("/proc/kallsyms").unwrap_or_default();
    let mut symbols: Vec<KernelSymbol> = text.lines().filter_map(parse_line).collect();
    symbols.sort_by_key(|symbol| symbol.addr);
    symbols
});

/// A line is an address, a letter for the kind, a name, and perhaps a module in brackets.
fn parse_line(line: &str) -> Option<KernelSymbol> {
    let mut words = line.split_whitespace();
    let addr = u64::from_str_radix(words.next()?, 16)
        .ok()
        .filter(|&addr| (addr as i64) < 0)?;
    Some(KernelSymbol {
        addr,
        name: words.nth(1)?.to_owned(),
        module: words
            .next()
            .map(|module| module.trim_matches(['[', ']']).to_owned()),
    })
}

/// The symbol in which an address lies.
pub fn at(addr: u64) -> Option<&'static KernelSymbol> {
    let after = SYMBOLS.partition_point(|symbol| symbol.addr <= addr);
    SYMBOLS[..after]
        .last()
        .filter(|symbol| addr - symbol.addr < MAX_SYMBOL_BYTES)
}
