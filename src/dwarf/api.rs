//! The questions that the rest of the program asks of a module.

use crate::code::{FileOffset, LinkAddr, LoadBias, Reg};
use crate::matcher::{CodePoint, Glob};
use std::{fs::File, ops::Range, path::Path, path::PathBuf, sync::Arc};

#[derive(Debug, thiserror::Error)]
pub enum Error {}

/// Where debug info and source are looked for.
#[derive(Clone, Debug, Default)]
pub struct Search {
    pub debug_dirs: Vec<PathBuf>,
    pub source_dirs: Vec<PathBuf>,
    /// Old prefix and new prefix of source paths.
    pub prefix_maps: Vec<(PathBuf, PathBuf)>,
}

/// Opens modules, each file once. Clones share the cache.
#[derive(Clone)]
pub struct Loader {}

impl Loader {
    pub fn new(_search: Search) -> Loader {
        todo!()
    }
    pub fn open(&self, _path: &Path) -> Result<Arc<Module>, Error> {
        todo!()
    }
    /// A file that a process has mapped and calls `path`; `root` is that process's root folder.
    pub fn open_mapped(&self, _file: File, _path: &Path, _root: &Path) -> Result<Arc<Module>, Error> {
        todo!()
    }
    /// The files that `process("name")` means: globs, `PATH`, symlinks and `#!` lines resolved.
    pub fn find(&self, _name: &str) -> Result<Vec<Arc<Module>>, Error> {
        todo!()
    }
    /// The libraries that the dynamic loader would load with the program.
    pub fn dependencies(&self, _program: &Module) -> Vec<Arc<Module>> {
        todo!()
    }
    /// Forbids downloads from now on, as a target may be stopped while we read.
    pub fn go_offline(&self) {
        todo!()
    }
}

/// One ELF file. Opening it is cheap: debug info is found and read on first use.
pub struct Module {}

pub struct Segment {
    pub addr: LinkAddr,
    pub memory_size: u64,
    pub offset: FileOffset,
    pub file_size: u64,
    pub executable: bool,
    pub writable: bool,
}

pub struct Symbol {
    pub name: String,
    pub addr: LinkAddr,
    pub size: u64,
    pub is_function: bool,
}

/// The canonical frame address at one instruction: a general register plus a constant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CfaRule {
    pub reg: Reg,
    pub offset: i64,
}

/// The machine code of one function.
#[derive(Clone, Debug)]
pub struct Body {
    pub entry: LinkAddr,
    /// In rising order, `.cold` parts included.
    pub ranges: Vec<Range<LinkAddr>>,
    /// Where exceptions enter it; `None` if its exception table could not be read.
    pub landing_pads: Option<Vec<LinkAddr>>,
    /// False for assembly, and where no debug info tells.
    pub compiled: bool,
}

impl Module {
    pub fn path(&self) -> &Path {
        todo!()
    }
    /// The open file, whatever has become of its path.
    pub fn file(&self) -> &File {
        todo!()
    }
    pub fn build_id(&self) -> Option<&[u8]> {
        todo!()
    }
    pub fn is_library(&self) -> bool {
        todo!()
    }
    /// The dynamic loader and the C, C++ and Fortran runtimes, which are traced only on request.
    pub fn is_runtime(&self) -> bool {
        todo!()
    }
    pub fn is_go(&self) -> bool {
        todo!()
    }
    pub fn segments(&self) -> &[Segment] {
        todo!()
    }
    pub fn bytes(&self, _range: Range<LinkAddr>) -> Option<&[u8]> {
        todo!()
    }
    pub fn file_offset(&self, _addr: LinkAddr) -> Option<FileOffset> {
        todo!()
    }
    /// The bias that follows from the executable mapping of `offset` at `start`.
    pub fn bias(&self, _start: u64, _offset: FileOffset) -> Option<LoadBias> {
        todo!()
    }
    /// Functions and data, demangled, in rising order.
    pub fn symbols(&self) -> &[Symbol] {
        todo!()
    }
    pub fn symbol_at(&self, _addr: LinkAddr) -> Option<&Symbol> {
        todo!()
    }
    /// Looks in the file's own tables only, and so never searches for debug info.
    pub fn symbol_named(&self, _name: &str) -> Option<Symbol> {
        todo!()
    }
    /// `Ok` if the module has a line table; the error says what was tried and what to install.
    pub fn require_lines(&self) -> Result<(), Error> {
        todo!()
    }
    pub fn cfa_rule(&self, _addr: LinkAddr) -> Option<CfaRule> {
        todo!()
    }
    /// The function around an address, from DWARF, or else from the symbols and `.eh_frame`.
    pub fn body_at(&self, _addr: LinkAddr) -> Option<Body> {
        todo!()
    }
    /// Sorted by address and then in firing order. No match is an empty list; see `explain_no_match`.
    pub fn places(&self, _point: &CodePoint) -> Result<Vec<Place>, Error> {
        todo!()
    }
    /// Why `point` matches nothing here, with the nearest names or lines, or the package to install.
    pub fn explain_no_match(&self, _point: &CodePoint) -> Error {
        todo!()
    }
    /// Every statement in these files and functions (all, if empty), the standard library's aside unless named.
    pub fn statements(&self, _files: &[Glob], _functions: &[Glob]) -> Result<Vec<Place>, Error> {
        todo!()
    }
    /// The entry and the returns of a function found by `symbol_named`, without debug info.
    pub fn symbol_places(&self, _symbol: &Symbol) -> Vec<Place> {
        todo!()
    }
    /// What must be known of an address to follow control through it.
    pub fn flow_at(&self, _addr: LinkAddr) -> Flow {
        todo!()
    }
    /// Every unit that can be read: the module's own, their split units, and those of dwz's alternate file.
    pub fn units(&self) -> Vec<&'static super::Unit> {
        todo!()
    }
    /// The module's own file, for what only ELF tells, such as the layout of thread-local storage.
    pub fn elf(&self) -> &object::read::elf::ElfFile64<'static, object::LittleEndian> {
        todo!()
    }
    pub fn source(&self, _file: &SourceFile) -> Option<Arc<[u8]>> {
        todo!()
    }
    /// Units that could not be read, sites that were passed over and the like, since the last call.
    pub fn take_warnings(&self) -> Vec<String> {
        todo!()
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Flow {
    /// The function's first instruction, and no branch within the function leads back to it.
    pub entry: bool,
    /// Position in reverse postorder within the function.
    pub order: u32,
    /// The head of the innermost loop around the address.
    pub loop_head: Option<LinkAddr>,
}

#[derive(Debug)]
pub struct SourceFile {
    /// The line table's folder joined to its name, not normalised.
    pub path: String,
    pub compile_dir: Option<String>,
}

/// A function, or one inlined instance of it.
#[derive(Debug)]
pub struct Function {
    /// Demangled, with its scope: `gold::Input_file::find_file`.
    pub name: String,
    pub linkage_name: Option<String>,
    pub file: Option<Arc<SourceFile>>,
    pub line: u32,
    pub entry: LinkAddr,
    /// For an inlined instance: the function that it is inlined into, and the line of the call.
    pub inlined_into: Option<(Arc<Function>, u32)>,
    /// Its `DW_TAG_subprogram` or `DW_TAG_inlined_subroutine`; `None` if only a symbol tells of it.
    pub die: Option<super::Die>,
}

impl Function {
    /// The real function that this is inlined into, or else itself.
    pub fn outermost(&self) -> &Function {
        let mut function = self;
        while let Some((caller, _)) = &function.inlined_into {
            function = caller;
        }
        function
    }
}

/// One thing that can happen at an address.
#[derive(Clone, Debug)]
pub struct Place {
    pub addr: LinkAddr,
    pub kind: PlaceKind,
    /// The innermost function.
    pub function: Option<Arc<Function>>,
    pub file: Option<Arc<SourceFile>>,
    pub line: u32,
    pub column: u32,
    pub discriminator: u32,
    /// Which of the line-table rows at this address it is, as location views count them.
    pub view: u32,
    /// Whether it fires depends on how control came here.
    pub guard: Option<Arc<Guard>>,
}

#[derive(Clone, Debug)]
pub enum PlaceKind {
    Statement,
    Call,
    /// The entry of an inlined instance.
    Inline,
    /// At a `ret`, or at the jump of a tail call.
    Return {
        tail_call: bool,
    },
    Mark(Arc<Mark>),
}

/// A line can have several rows, and fires only when control enters it. Where that depends on the path taken, the
/// place names the rows that can come just before it in the same frame, and all of those must be watched.
#[derive(Clone, Debug)]
pub struct Guard {
    /// Coming from one of these, control is still in the same line, and the place stays quiet.
    pub quiet_after: Vec<LinkAddr>,
    /// The other rows, and the function's entry, from which control can come.
    pub fires_after: Vec<LinkAddr>,
}

/// A static probe, from an SDT note.
#[derive(Debug)]
pub struct Mark {
    pub provider: String,
    pub name: String,
    pub semaphore: Option<LinkAddr>,
    /// As the note has them, in the assembler's syntax: `-4@%edi 8@16(%rsp)`.
    pub arguments: String,
}

impl Place {
    /// SystemTap's `pp()` for this place, found in `module` by `point`.
    pub fn pp(&self, _module: &Module, _point: &crate::matcher::ProbePoint) -> String {
        todo!()
    }
    /// SystemTap's `pn()`, which `-l` prints. `program` differs from `module` under `.library()`.
    pub fn pn(&self, _program: &Module, _module: &Module, _point: &crate::matcher::ProbePoint) -> String {
        todo!()
    }
}
