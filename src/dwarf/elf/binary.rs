//! One program or library, as far as it can be known without DWARF.

use super::cfa::{CfaRule, CfaRules};
use super::cfi::{DebugFrameTable, EhFrameTable, UnwindRowVisitor};
use super::file::ElfFile;
use super::layout::LoadLayout;
use super::lsda;
use super::plt::{self, PltSection, PltStub};
use super::relocations::{GotEntry, got_entries};
use super::symbols::SymbolTable;
use crate::arch::{Graph, Handler};
use crate::base::LinkAddr;
use crate::dwarf::error::Error;
use crate::dwarf::warnings::Warnings;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

/// Finds the separate debug file of a stripped file, which has its symbols and can have its unwind
/// tables.
pub type DebugFileSearch = Box<dyn Fn(&ElfFile) -> Result<ElfFile, Error> + Send + Sync>;

/// An ELF file with its tables, each of which is read on first use.
pub struct ElfBinary {
    layout: LoadLayout,
    warnings: Arc<Warnings>,
    find_debug_file: DebugFileSearch,
    /// `Ok(None)` if the file has its DWARF itself.
    debug_file: OnceLock<Result<Option<ElfFile>, Error>>,
    symbols: OnceLock<SymbolTable>,
    eh_frame: OnceLock<Option<EhFrameTable>>,
    debug_frame: OnceLock<Option<DebugFrameTable>>,
    /// Those of the function asked about last, since its sites are asked about together.
    recent_rules: Mutex<CfaRules>,
    plt_sections: Vec<PltSection>,
    stubs: OnceLock<Vec<PltStub>>,
    got: OnceLock<Vec<GotEntry>>,
}

impl ElfBinary {
    pub fn new(
        elf: ElfFile,
        warnings: Arc<Warnings>,
        find_debug_file: DebugFileSearch,
    ) -> Result<ElfBinary, Error> {
        let layout = LoadLayout::new(elf, &warnings)?;
        Ok(ElfBinary {
            plt_sections: plt::read_sections(&layout),
            layout,
            warnings,
            find_debug_file,
            debug_file: OnceLock::new(),
            symbols: OnceLock::new(),
            eh_frame: OnceLock::new(),
            debug_frame: OnceLock::new(),
            recent_rules: Mutex::default(),
            stubs: OnceLock::new(),
            got: OnceLock::new(),
        })
    }

    pub fn path(&self) -> &Path {
        self.elf().path()
    }

    pub fn elf(&self) -> &ElfFile {
        self.layout.elf()
    }

    pub fn layout(&self) -> &LoadLayout {
        &self.layout
    }

    pub fn warnings(&self) -> &Warnings {
        &self.warnings
    }

    /// The file that has the DWARF, which may be the module's own.
    pub fn dwarf_file(&self) -> Result<&ElfFile, &Error> {
        Ok(self.debug_file()?.unwrap_or(self.elf()))
    }

    fn debug_file(&self) -> Result<Option<&ElfFile>, &Error> {
        let found = self.debug_file.get_or_init(|| {
            if self.elf().has_dwarf() {
                return Ok(None);
            }
            (self.find_debug_file)(self.elf()).map(Some)
        });
        found.as_ref().map(Option::as_ref)
    }

    /// The first call can cost a search for the debug file.
    pub fn symbols(&self) -> &SymbolTable {
        self.symbols.get_or_init(|| {
            SymbolTable::read(
                &self.layout,
                self.debug_file().unwrap_or(None),
                &self.warnings,
            )
        })
    }

    /// For callers that would rather do without symbols than search for the debug file.
    pub fn symbols_if_read(&self) -> Option<&SymbolTable> {
        self.symbols.get()
    }

    /// `None` if no table describes the address, or not in a form that an engine can compute.
    pub fn cfa_rule(&self, addr: LinkAddr) -> Option<CfaRule> {
        let mut recent = self
            .recent_rules
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        if recent.span_at(addr).is_none() {
            *recent = self.read_cfa_rules(addr).unwrap_or_default();
        }
        let rule = recent.span_at(addr).and_then(|span| span.rule);
        // Linkers describe the PLT with a long expression or not at all, but at the start of a stub
        // the answer is plain.
        if rule.is_none() && self.is_stub(addr) {
            return Some(CfaRule::NO_FRAME);
        }
        rule
    }

    fn read_cfa_rules(&self, addr: LinkAddr) -> Option<CfaRules> {
        self.eh_frame()
            .and_then(|table| table.cfa_rules(addr, &self.layout))
            .or_else(|| self.debug_frame()?.cfa_rules(addr, &self.layout))
    }

    /// Whether the function is known to have put something on the stack.
    pub fn has_frame_at(&self, addr: LinkAddr) -> bool {
        self.cfa_rule(addr)
            .is_some_and(|rule| rule != CfaRule::NO_FRAME)
    }

    /// Visits the rows of the function around `addr`, from `.eh_frame` or else `.debug_frame`.
    pub fn visit_unwind_rows(&self, addr: LinkAddr, visit: &mut UnwindRowVisitor) {
        if self
            .eh_frame()
            .is_some_and(|table| table.visit_rows(addr, visit))
        {
            return;
        }
        if let Some(table) = self.debug_frame() {
            table.visit_rows(addr, visit);
        }
    }

    /// The code that one entry of `.eh_frame` describes: a function, or its `.cold` part.
    pub fn unwind_range(&self, addr: LinkAddr) -> Option<Range<LinkAddr>> {
        let fde = self.eh_frame()?.fde(addr)?;
        let text = self.layout.text_at(addr)?;
        let start = text.start.max(LinkAddr(fde.initial_address()));
        Some(start..text.end.min(LinkAddr(fde.end_address())))
    }

    fn eh_frame(&self) -> Option<&EhFrameTable> {
        self.eh_frame
            .get_or_init(|| EhFrameTable::read(&self.layout))
            .as_ref()
    }

    fn debug_frame(&self) -> Option<&DebugFrameTable> {
        let read = || DebugFrameTable::read(self.dwarf_file().unwrap_or(self.elf()));
        self.debug_frame.get_or_init(read).as_ref()
    }

    /// The exception handlers of the function that consists of `parts`; `None` if one of its tables
    /// cannot be read.
    pub fn handlers(&self, parts: &[Range<LinkAddr>]) -> Option<Vec<Handler>> {
        match self.eh_frame() {
            Some(table) => lsda::handlers(&self.layout, table, parts),
            None => Some(Vec::new()),
        }
    }

    /// The control-flow graph of the function that consists of `parts`.
    pub fn graph(&self, parts: &[Range<LinkAddr>], entry: LinkAddr) -> Graph {
        Graph::new(
            &self.layout,
            parts,
            entry,
            &self.handlers(parts).unwrap_or_default(),
        )
    }

    pub fn got_entries(&self) -> &[GotEntry] {
        self.got.get_or_init(|| got_entries(self.elf()))
    }

    /// The stubs of the PLT, in rising order.
    pub fn stubs(&self) -> &[PltStub] {
        self.stubs
            .get_or_init(|| plt::read_stubs(&self.layout, &self.plt_sections))
    }

    pub fn is_in_plt(&self, addr: LinkAddr) -> bool {
        self.plt_sections
            .iter()
            .any(|section| section.code.contains(&addr))
    }

    /// The stub around an address.
    pub fn stub_at(&self, addr: LinkAddr) -> Option<&PltStub> {
        if !self.is_in_plt(addr) {
            return None;
        }
        let stubs = self.stubs();
        let index = stubs.partition_point(|stub| stub.code.end <= addr);
        stubs.get(index).filter(|stub| stub.code.contains(&addr))
    }

    /// Whether a stub starts at the address.
    pub fn is_stub(&self, addr: LinkAddr) -> bool {
        self.stub_at(addr)
            .is_some_and(|stub| stub.code.start == addr)
    }
}
