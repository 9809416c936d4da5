//! Restartable sequences: code that only works untouched, and at its own address.
//!
//! Allocators and tracers update per-processor data in a few instructions, which the kernel aborts if the thread is
//! interrupted among them. It goes by the pc. So a trap there would abort the sequence every time, and a slot or a
//! copy would run it unprotected. The instruction before a sequence announces it, and is as delicate; so are the four
//! bytes before its abort handler, for a change to which the kernel kills the process.
//!
//! By convention a module lists its sequences in a section. One that is not listed there is not found.

use crate::arch::{LONGEST_INSTRUCTION, sweep};
use crate::base::LinkAddr;
use crate::dwarf::Module;
use object::{Object, ObjectSection, RelocationTarget};
use std::ops::Range;

/// Why a site is skipped.
pub const IN_SEQUENCE: &str = "a trap would abort a restartable sequence";
/// The kernel checks this many bytes before an abort handler.
const SIGNATURE_BYTES: u64 = 4;
const WORD_BYTES: u64 = 8;

/// The bytes of a module that must be left alone.
#[derive(Default)]
pub struct Sequences(Vec<Range<u64>>);

impl Sequences {
    /// Reads the module's list, which has four words for each sequence.
    pub fn of(module: &Module) -> Sequences {
        let Some(section) = module.elf().section_by_name("__rseq_cs") else {
            return Sequences::default();
        };
        let bytes = section.data().unwrap_or_default();
        let mut words: Vec<u64> = bytes
            .as_chunks()
            .0
            .iter()
            .map(|word| u64::from_le_bytes(*word))
            .collect();
        // Some linkers leave an address to the loader, and write only its relocation.
        for (addr, relocation) in module.elf().dynamic_relocations().into_iter().flatten() {
            if let Some(word) =
                words.get_mut((addr.wrapping_sub(section.address()) / WORD_BYTES) as usize)
                && relocation.target() == RelocationTarget::Absolute
                && !relocation.has_implicit_addend()
            {
                *word = relocation.addend() as u64;
            }
        }
        let mut spans = Vec::new();
        for &[_flags, start, len, abort] in words.as_chunks().0 {
            // The byte before the start stands for the instruction that announces the sequence.
            spans.push(start.saturating_sub(1)..start.saturating_add(len));
            spans.push(abort.saturating_sub(SIGNATURE_BYTES)..abort);
        }
        Sequences(spans)
    }

    /// Whether any byte of `code` must be left alone.
    pub fn overlap(&self, code: &Range<LinkAddr>) -> bool {
        self.0
            .iter()
            .any(|span| span.start < code.end.0 && code.start.0 < span.end)
    }

    /// Whether the instruction at `addr` has a byte that must be left alone.
    pub fn forbid_trap_at(&self, module: &Module, addr: LinkAddr) -> bool {
        let longest = addr..LinkAddr(addr.0.saturating_add(LONGEST_INSTRUCTION));
        // Decoding is needed only near a sequence.
        if !self.overlap(&longest) {
            return false;
        }
        match sweep(module, &longest).next() {
            Some(instruction) => self.overlap(&(addr..instruction.end())),
            None => true,
        }
    }
}
