//! Whether an instruction in a process is still the one in its file.
//!
//! The kernel takes the instruction under a uprobe from the file, and runs that. If the process has
//! another there, most kernels run the wrong one, and some plant no trap and tell nobody. So an
//! instruction that the dynamic loader relocates, or that somebody has patched, gets no uprobe.

use crate::arch::{PAGE_BYTES, TRAP};
use crate::attach::target::memory::Memory;
use crate::base::{LinkAddr, LoadBias};
use crate::dwarf::Module;
use object::Object;
use rustc_hash::FxHashMap;
use std::ops::Range;

#[derive(Clone, Copy, PartialEq)]
pub enum InstructionState {
    AsInFile,
    /// The loader fills in an address. The instruction does the same otherwise.
    Relocated,
    /// Another tracer has a breakpoint on it.
    UnderBreakpoint,
    /// Nothing that the file says about it holds.
    Patched,
}

/// A process that has been running, and so may have changed its code.
pub struct RunningCode {
    pub memory: Memory,
    pub bias: LoadBias,
    /// A trap in it is a debugger's. Otherwise it is another uprobe, which is no obstacle.
    pub is_debugged: bool,
}

pub struct LiveCode<'m> {
    module: &'m Module,
    /// The addresses in the module's code that have dynamic relocations, in rising order.
    relocations: Vec<LinkAddr>,
    running: Option<RunningCode>,
    /// The pages that have been read, by number. An unreadable one is empty.
    pages: FxHashMap<u64, Vec<u8>>,
}

/// Whether the address lies in an executable segment.
pub fn is_code(module: &Module, addr: LinkAddr) -> bool {
    module.segments().iter().any(|segment| {
        segment.executable && addr.0.wrapping_sub(segment.addr.0) < segment.file_size
    })
}

impl LiveCode<'_> {
    /// `running` is `None` for a module that has only just been mapped.
    pub fn new(module: &Module, running: Option<RunningCode>) -> LiveCode<'_> {
        let mut relocations = Vec::new();
        for (addr, _) in module.elf().dynamic_relocations().into_iter().flatten() {
            if is_code(module, LinkAddr(addr)) {
                relocations.push(LinkAddr(addr));
            }
        }
        relocations.sort_unstable();
        LiveCode {
            module,
            relocations,
            running,
            pages: FxHashMap::default(),
        }
    }

    pub fn state_of(&mut self, instruction: Range<LinkAddr>) -> InstructionState {
        let first = self
            .relocations
            .partition_point(|&addr| addr < instruction.start);
        if self
            .relocations
            .get(first)
            .is_some_and(|&addr| addr < instruction.end)
        {
            return InstructionState::Relocated;
        }
        let in_file = self.module.bytes(instruction.clone());
        let (Some(in_file), Some(in_memory)) = (in_file, self.read(instruction)) else {
            return InstructionState::AsInFile;
        };
        if in_memory == in_file {
            return InstructionState::AsInFile;
        }
        if !in_memory.starts_with(&TRAP) || in_memory[TRAP.len()..] != in_file[TRAP.len()..] {
            return InstructionState::Patched;
        }
        match &self.running {
            Some(running) if running.is_debugged => InstructionState::UnderBreakpoint,
            _ => InstructionState::AsInFile,
        }
    }

    fn read(&mut self, range: Range<LinkAddr>) -> Option<Vec<u8>> {
        let running = self.running.as_ref()?;
        let mut bytes = Vec::new();
        for linked in range.start.0..range.end.0 {
            let addr = LinkAddr(linked).loaded_at(running.bias).0;
            let start = addr - addr % PAGE_BYTES;
            let page = self.pages.entry(addr / PAGE_BYTES).or_insert_with(|| {
                let page = running.memory.bytes(start..start + PAGE_BYTES);
                page.unwrap_or_default()
            });
            bytes.push(*page.get((addr - start) as usize)?);
        }
        Some(bytes)
    }
}
