//! The handle by which the rest of the program holds one program or library.

use super::elf::binary::ElfBinary;
use super::elf::cfa::CfaRule;
use super::elf::cfi::UnwindRowVisitor;
use super::elf::extents;
use super::elf::file::ElfFile;
use super::elf::layout::{LoadLayout, Segment};
use super::elf::symbols::{Symbol, find_by_name};
use super::error::Error;
use super::find::debug_files::find_debug_file;
use super::find::locator::{Locator, SearchContext};
use super::find::root::ProcessRoot;
use super::find::source::SourceTexts;
use super::find::source_file::SourceFile;
use super::places::exits::TailCallRoute;
use super::places::explain::explain_no_match;
use super::places::filter::SourceFilter;
use super::places::flow::{Body, FlowCache, FlowPosition, body_at};
use super::places::place::Place;
use super::places::resolver::Resolver;
use super::places::survey::{StatementSurvey, SurveyedFunction};
use super::read::info::{CodeUnit, DebugInfo, LazyDebugInfo};
use super::read::inline_chain::SourceFrame;
use super::read::routine::Routine;
use super::read::stored::ModuleCache;
use super::read::unit::DwarfFile;
use super::runtimes::is_runtime_name;
use super::warnings::Warnings;
use crate::arch::Image;
use crate::base::{FileOffset, LinkAddr};
use crate::matcher::{CodePoint, Glob};
use object::LittleEndian;
use object::read::elf::ElfFile64;
use serde::{Serialize, de::DeserializeOwned};
use std::fmt::Display;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, OnceLock};

/// One ELF file, as it was when it was opened. Debug info is found and read on first use.
///
/// It holds no descriptor and no mapping of its files, so keeping it keeps nothing busy.
pub struct Module {
    binary: Arc<ElfBinary>,
    locator: Arc<Locator>,
    debug: LazyDebugInfo,
    sources: SourceTexts,
    flows: FlowCache,
    survey: OnceLock<Result<Arc<StatementSurvey>, Error>>,
}

/// The file and its layout.
impl Module {
    pub(super) fn new(
        elf: ElfFile,
        context: Arc<SearchContext>,
        root: ProcessRoot,
    ) -> Result<Module, Error> {
        let warnings = Arc::new(Warnings::new(elf.path()));
        let locator = Arc::new(Locator::new(context, elf.path(), root, warnings.clone()));
        let sources = SourceTexts::new(locator.clone(), elf.build_id());
        let for_search = locator.clone();
        let search = Box::new(move |elf: &ElfFile| find_debug_file(&for_search, elf));
        let binary = Arc::new(ElfBinary::new(elf, warnings, search)?);
        Ok(Module {
            debug: LazyDebugInfo::new(binary.clone(), locator.clone()),
            binary,
            locator,
            sources,
            flows: FlowCache::default(),
            survey: OnceLock::new(),
        })
    }

    /// Makes the module look for its files as this process sees them.
    pub(super) fn set_root(&self, root: ProcessRoot) {
        self.locator.set_root(root);
    }

    /// Whether it was read from this very file, and the file has not been written over since.
    pub fn is_of(&self, file: &File) -> bool {
        self.binary.elf().copy().is_of(file)
    }

    /// Opens the very file that was read, by its path or through the process `pid`, which maps it.
    /// The caller should close it soon, or it keeps its mount busy.
    pub fn reopen(&self, pid: Option<i32>) -> io::Result<File> {
        self.locator.reopen(self.binary.elf(), pid)
    }

    pub fn path(&self) -> &Path {
        self.binary.path()
    }

    /// The headers and tables, for what only ELF tells, such as the layout of thread-local storage.
    pub fn elf(&self) -> &ElfFile64<'static, LittleEndian> {
        self.binary.elf().parsed()
    }

    pub(super) fn binary(&self) -> &ElfBinary {
        &self.binary
    }

    pub(super) fn layout(&self) -> &LoadLayout {
        self.binary.layout()
    }

    pub fn build_id(&self) -> Option<&[u8]> {
        self.binary.elf().build_id()
    }

    pub fn is_library(&self) -> bool {
        self.layout().is_library()
    }

    /// Whether it is the dynamic loader or a language's runtime, which are traced only on request.
    pub fn is_runtime(&self) -> bool {
        let file_name = self
            .path()
            .file_name()
            .unwrap_or_default()
            .to_string_lossy();
        self.is_library()
            && (is_runtime_name(&file_name) || self.layout().soname().is_some_and(is_runtime_name))
    }

    pub fn is_go(&self) -> bool {
        self.layout().is_go()
    }

    /// Whether `.library(pattern)` means this file: by its path, by the name that programs ask for,
    /// or through a link.
    pub fn answers_to(&self, pattern: &Glob) -> bool {
        if pattern.matches_path(&self.path().to_string_lossy())
            || self
                .layout()
                .soname()
                .is_some_and(|name| pattern.matches(name))
        {
            return true;
        }
        pattern.is_literal()
            && std::fs::canonicalize(pattern.as_str()).is_ok_and(|real| real == self.path())
    }

    pub fn segments(&self) -> &[Segment] {
        self.layout().segments()
    }

    /// What the file has at these addresses; `None` unless it has them all, in one segment.
    pub fn bytes(&self, range: Range<LinkAddr>) -> Option<&[u8]> {
        let len = range.end.0.checked_sub(range.start.0)?;
        self.layout().loaded_from(range.start).get(..len as usize)
    }

    pub fn file_offset(&self, addr: LinkAddr) -> Option<FileOffset> {
        self.layout().file_offset(addr)
    }

    /// What `compute` gives, or gave in an earlier run. It may depend only on the module's own file.
    /// `kind` is a word that names it in the cache.
    pub fn cached<T: Serialize + DeserializeOwned>(
        &self,
        kind: &str,
        compute: impl Fn() -> T,
    ) -> T {
        self.cached_from(&[self.binary.elf()], kind, compute)
    }

    fn cached_from<T: Serialize + DeserializeOwned>(
        &self,
        files: &[&ElfFile],
        kind: &str,
        compute: impl Fn() -> T,
    ) -> T {
        let Some(stamps) = files.iter().map(|file| file.copy().stamp()).collect() else {
            return compute();
        };
        let cache = ModuleCache {
            binary: self.binary.clone(),
            locator: self.locator.clone(),
            stamps,
        };
        cache.value(kind, compute, |_| true)
    }

    /// Units that could not be read, sites that were passed over and the like, since the last call.
    pub fn take_warnings(&self) -> Vec<String> {
        self.binary.warnings().take()
    }

    /// Warnings with the same message are shown as one, with the first few of their subjects.
    pub fn warn_about(&self, message: impl Display, subjects: impl IntoIterator<Item = String>) {
        self.binary.warnings().add_about(message, subjects);
    }
}

/// Symbols, code and frames.
impl Module {
    /// Functions and data, demangled, in rising order.
    pub fn symbols(&self) -> &[Symbol] {
        let table = self.binary.symbols();
        table.demangled_by(|| {
            if !table.is_slow_to_demangle() {
                return table.demangle_all();
            }
            let mut files = vec![self.binary.elf()];
            files.extend(self.binary.dwarf_file().ok());
            self.cached_from(&files, "symbols", || table.demangle_all())
        })
    }

    /// The best symbol that covers an address.
    pub fn symbol_at(&self, addr: LinkAddr) -> Option<&Symbol> {
        self.symbols().get(self.binary.symbols().index_at(addr)?)
    }

    /// Looks in the file's own tables only, and so never searches for debug info.
    pub fn symbol_named(&self, name: &str) -> Option<Symbol> {
        find_by_name(self.binary.elf(), name)
    }

    /// Whether a stub of the PLT starts at the address.
    pub fn is_stub(&self, addr: LinkAddr) -> bool {
        self.binary.is_stub(addr)
    }

    /// How to compute the canonical frame address, if an unwind table says.
    pub fn cfa_rule(&self, addr: LinkAddr) -> Option<CfaRule> {
        self.binary.cfa_rule(addr)
    }

    /// Visits the rows of the unwind table of the function around an address.
    pub fn visit_unwind_rows(&self, addr: LinkAddr, visit: &mut UnwindRowVisitor) {
        self.binary.visit_unwind_rows(addr, visit);
    }

    /// The function around an address: from DWARF if that has been read, or else from `.eh_frame`
    /// and the symbols.
    pub fn body_at(&self, addr: LinkAddr) -> Option<Body> {
        body_at(&self.binary, &self.debug, addr)
    }

    /// Every address at which a function can be entered, without reading debug info.
    pub fn entries(&self) -> Vec<LinkAddr> {
        extents::entries(&self.binary)
    }

    /// Where an address stands among the branches and loops of its function.
    pub fn flow_at(&self, addr: LinkAddr) -> FlowPosition {
        self.flows.position(&self.binary, &self.debug, addr)
    }
}

/// Debug info and source.
impl Module {
    /// `Ok` if the module has a line table; the error says what was tried and what to install.
    pub fn require_lines(&self) -> Result<(), Error> {
        match self.debug.get() {
            Ok(_) => Ok(()),
            Err(error) => Err(error.clone()),
        }
    }

    /// Whether a file with its DWARF can be found. None of that is read.
    pub fn has_debug_file(&self) -> bool {
        self.binary.dwarf_file().is_ok()
    }

    /// The files of DWARF: the module's own, dwz's alternate file, and the split ones.
    pub(super) fn dwarf_files(&self) -> Vec<&'static DwarfFile> {
        self.debug
            .get()
            .map(DebugInfo::all_files)
            .unwrap_or_default()
    }

    /// The machine function around an address, and its unit.
    pub(super) fn routine_at(&self, addr: LinkAddr) -> Option<(CodeUnit<'_>, &Routine)> {
        self.debug.get().ok()?.routine_at(addr)
    }

    /// The functions at an address, innermost first: those inlined there, and last the real one.
    /// For a return address, ask about the byte before it.
    pub fn inline_chain(&self, addr: LinkAddr) -> Vec<SourceFrame> {
        self.debug
            .get()
            .map(|debug| debug.inline_chain(addr))
            .unwrap_or_default()
    }

    /// The text of a source file, if it can be found.
    pub fn source(&self, file: &SourceFile) -> Option<Arc<[u8]>> {
        self.sources.text(file)
    }

    /// Whether a source file was changed after the module's file was. A checkout or a copy does that
    /// too, so it is only a sign that the text is not the one that was compiled.
    pub fn is_older_than(&self, file: &SourceFile) -> bool {
        let times = self
            .binary
            .elf()
            .copy()
            .modified
            .zip(self.sources.modified(file));
        times.is_some_and(|(built, changed)| built < changed)
    }

    /// Downloads what debuginfod has of these places' sources, so that `source` has them after
    /// `Loader::go_offline`.
    pub fn fetch_sources(&self, places: &[Place]) {
        self.sources.download_ahead(files_of(places));
    }

    /// The same for all the statements of its survey.
    pub fn fetch_surveyed_sources(&self, survey: &StatementSurvey) {
        self.sources.download_ahead(survey.files.iter());
    }
}

/// Places. `Resolver` says more of each method.
impl Module {
    /// The places of a point, in firing order. No match is an empty list; see `explain_no_match`.
    pub fn places(&self, point: &CodePoint) -> Result<Vec<Place>, Error> {
        let places = self.resolver().places(point)?;
        self.sources.read_ahead(files_of(&places));
        Ok(places)
    }

    /// Like `places`, for when only their names matter. Their addresses are not to be probed.
    pub fn named_places(&self, point: &CodePoint) -> Result<Vec<Place>, Error> {
        self.resolver().named_places(point)
    }

    /// Every statement in these files and functions, where an empty list allows all. Those of the
    /// standard library are left out unless they are named.
    pub fn statements(&self, files: &[Glob], functions: &[Glob]) -> Result<Vec<Place>, Error> {
        let places = self
            .resolver()
            .statements(SourceFilter { functions, files })?;
        self.sources.read_ahead(files_of(&places));
        Ok(places)
    }

    /// Where all of `statements` are, at a fraction of the cost.
    pub fn survey(&self) -> Result<Arc<StatementSurvey>, Error> {
        let make = || match self.debug.get() {
            Ok(debug) => StatementSurvey::of(&self.binary, debug).map(Arc::new),
            Err(Error::NoDebugInfo { .. }) => Ok(Arc::default()),
            Err(error) => Err(error.clone()),
        };
        let survey = self.survey.get_or_init(make).clone()?;
        self.sources.read_ahead(survey.files.iter());
        Ok(survey)
    }

    /// The statements of a function in its survey, by address.
    pub fn surveyed_places(
        &self,
        survey: &StatementSurvey,
        function: &SurveyedFunction,
    ) -> Vec<Place> {
        match self.debug.get() {
            Ok(debug) => survey.places(&self.binary, debug, function),
            Err(_) => Vec::new(),
        }
    }

    /// The entry and the returns of a function, without reading debug info.
    pub fn symbol_places(&self, symbol: &Symbol) -> Vec<Place> {
        self.resolver().symbol_places(symbol)
    }

    /// The way on from a tail call, unless that is indirect or into another module.
    pub fn tail_call_route(&self, tail_call: &Place) -> Option<TailCallRoute> {
        self.resolver().tail_call_route(tail_call)
    }

    pub fn is_in_plt(&self, addr: LinkAddr) -> bool {
        self.binary.is_in_plt(addr)
    }

    /// Why `point` matches nothing, with the nearest names or lines, or the package to install.
    pub fn explain_no_match(&self, point: &CodePoint) -> Error {
        explain_no_match(&self.binary, &self.debug, point)
    }

    fn resolver(&self) -> Resolver<'_> {
        Resolver::new(&self.binary, &self.debug)
    }
}

impl Image for Module {
    fn bytes_from(&self, addr: LinkAddr) -> &[u8] {
        self.layout().loaded_from(addr)
    }
}

fn files_of(places: &[Place]) -> impl Iterator<Item = &SourceFile> {
    places.iter().filter_map(|place| place.file.as_deref())
}
