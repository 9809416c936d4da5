//! Maps an agent into a process that has not reached its `main`, and links it to the interpreter.
//!
//! An agent gets control by wrapping functions. For each of its functions `wrap_NAME`, calls of the
//! process's function `NAME` are diverted to that, and its variable `original_NAME` is pointed at the
//! real one. All of these must be in one module, near which the agent is mapped.

use crate::arch::{self, MOVED_CODE_BYTES, PAGE_BYTES};
use crate::attach::engine::trap::map_near;
use crate::attach::target::inject::Injector;
use crate::attach::target::modules::Mapped;
use crate::base::LinkAddr;
use object::elf::{PF_W, PT_LOAD};
use object::read::elf::{ElfFile64, ProgramHeader};
use object::{LittleEndian as LE, Object, ObjectSymbol, ObjectSymbolTable, RelocationTarget};
use rustc_hash::FxHashMap;
use std::io;
use std::ops::Range;

const BUILT_BY_US: &str = "an agent is an ELF file that build.rs has made";
/// The largest function that is wrapped has about 20 KiB. The bound is for a damaged symbol.
const MAX_FUNCTION_BYTES: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error("the interpreter does not export {0}")]
    Missing(&'static str),
    #[error("calls of the interpreter's {0} cannot be diverted")]
    Unmovable(&'static str),
    #[error(transparent)]
    Process(#[from] io::Error),
}

pub struct AgentFile {
    elf: ElfFile64<'static, LE>,
    bytes: &'static [u8],
}

/// Where a process has a symbol that the agent names.
struct FoundSymbol {
    addresses: Range<u64>,
    /// Those of its module.
    module: Range<u64>,
}

/// What a process has of the symbols that an agent imports or wraps.
pub struct FoundSymbols(FxHashMap<&'static str, Option<FoundSymbol>>);

impl FoundSymbols {
    fn get(&self, name: &'static str) -> Result<&FoundSymbol, LinkError> {
        let found = self.0.get(name).and_then(Option::as_ref);
        found.ok_or(LinkError::Missing(name))
    }
}

impl AgentFile {
    pub fn new(bytes: &'static [u8]) -> AgentFile {
        let elf = ElfFile64::parse(bytes).expect(BUILT_BY_US);
        AgentFile { elf, bytes }
    }

    /// The names of the functions that it wraps.
    fn wrapped(&self) -> impl Iterator<Item = &'static str> {
        let symbols = self.elf.dynamic_symbols();
        symbols.filter_map(|symbol| symbol.name().ok()?.strip_prefix("wrap_"))
    }

    /// The offset of one of its own symbols.
    fn offset_of(&self, name: &str) -> u64 {
        let mut symbols = self.elf.dynamic_symbols();
        let symbol = symbols.find(|symbol| symbol.name() == Ok(name));
        symbol.expect(BUILT_BY_US).address()
    }

    /// Looks its symbols up in `modules`, of which the program is the first. `None` if a function that
    /// it wraps has not been mapped yet.
    pub fn find_symbols(&self, modules: &[&Mapped]) -> Option<FoundSymbols> {
        let mut found = FxHashMap::default();
        for symbol in self.elf.dynamic_symbols().filter(|it| it.is_undefined()) {
            found.insert(symbol.name().expect(BUILT_BY_US), None);
        }
        found.extend(self.wrapped().map(|name| (name, None)));
        for mapped in modules {
            for symbol in mapped.module.elf().dynamic_symbols() {
                // The first definition wins, as the program may hold a copy of a library's variable.
                if !symbol.is_undefined()
                    && let Ok(name) = symbol.name()
                    && let Some(entry @ None) = found.get_mut(name)
                {
                    let start = LinkAddr(symbol.address()).loaded_at(mapped.bias).0;
                    *entry = Some(FoundSymbol {
                        addresses: start..start.saturating_add(symbol.size()),
                        module: mapped.range.clone(),
                    });
                }
            }
        }
        let found = FoundSymbols(found);
        let has_all = self.wrapped().all(|name| found.get(name).is_ok());
        has_all.then_some(found)
    }

    /// Loads it, and returns the address of its mailbox. `prepare` is given that address before the
    /// agent can be called.
    pub fn load(
        &self,
        injector: &mut Injector,
        found: &FoundSymbols,
        prepare: impl FnOnce(u64) -> io::Result<()>,
    ) -> Result<u64, LinkError> {
        let (mut image, data) = self.image();
        let host = found.get(self.wrapped().next().expect(BUILT_BY_US))?;
        // The displaced instructions of the wrapped functions get a page in front of the agent.
        let mapping = map_near(injector, &host.module, PAGE_BYTES + data.end)?;
        let base = mapping.start + PAGE_BYTES;
        self.relocate(&mut image, base, found)?;

        let memory = injector.memory;
        memory.write(base, &image)?;
        let mut jumps = Vec::new();
        for (index, name) in (0..).zip(self.wrapped()) {
            let Range { start, end } = found.get(name)?.addresses;
            let code = memory.bytes(start..end.min(start.saturating_add(MAX_FUNCTION_BYTES)))?;
            let wrapper = base + self.offset_of(&format!("wrap_{name}"));
            let moved_to = mapping.start + index * MOVED_CODE_BYTES;
            let detour = arch::detour(&code, start, wrapper, moved_to);
            let detour = detour.ok_or(LinkError::Unmovable(name))?;
            memory.write(moved_to, &detour.moved)?;
            let original = base + self.offset_of(&format!("original_{name}"));
            memory.write(original, &moved_to.to_ne_bytes())?;
            jumps.push((start, detour.jump));
        }
        let writable = (libc::PROT_READ | libc::PROT_WRITE) as u64;
        let arguments = [base + data.start, data.end - data.start, writable];
        injector.call(libc::SYS_mprotect, &arguments)?;
        let mailbox = base + self.offset_of("stepdiff_mailbox");
        prepare(mailbox)?;
        // Only now can the process reach the agent, so a failure above has changed nothing for it.
        for (entry, jump) in jumps {
            memory.write(entry, &jump)?;
        }
        Ok(mailbox)
    }

    /// Its segments at their offsets, without the zeros at the end. Also the offsets of the pages that
    /// it writes to, which come last.
    fn image(&self) -> (Vec<u8>, Range<u64>) {
        let mut image = Vec::new();
        let mut data = 0..0;
        for segment in self.elf.elf_program_headers() {
            if segment.p_type(LE) != PT_LOAD {
                continue;
            }
            let offset = segment.p_vaddr(LE);
            image.resize(offset as usize, 0);
            image.extend_from_slice(segment.data(LE, self.bytes).expect(BUILT_BY_US));
            if segment.p_flags(LE).contains(PF_W) {
                let end = offset + segment.p_memsz(LE);
                data = offset - offset % PAGE_BYTES..end.next_multiple_of(PAGE_BYTES);
            }
        }
        (image, data)
    }

    /// Each relocation of an agent is a word that holds an address: one of its own, or an import's.
    fn relocate(&self, image: &mut [u8], base: u64, found: &FoundSymbols) -> Result<(), LinkError> {
        let table = self.elf.dynamic_symbol_table().expect(BUILT_BY_US);
        for (offset, relocation) in self.elf.dynamic_relocations().expect(BUILT_BY_US) {
            let mut target = base;
            if let RelocationTarget::Symbol(index) = relocation.target() {
                let symbol = table.symbol_by_index(index).expect(BUILT_BY_US);
                target = match found.get(symbol.name().expect(BUILT_BY_US)) {
                    _ if !symbol.is_undefined() => base + symbol.address(),
                    Ok(import) => import.addresses.start,
                    Err(_) if symbol.is_weak() => 0,
                    Err(missing) => return Err(missing),
                };
            }
            let word = target
                .wrapping_add_signed(relocation.addend())
                .to_ne_bytes();
            image[offset as usize..][..word.len()].copy_from_slice(&word);
        }
        Ok(())
    }
}
