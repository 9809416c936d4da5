//! Numbers the instructions that ran, and says at the end which lines they belong to.

use crate::arch::Image;
use crate::base::LinkAddr;
use crate::dwarf::{Module, SourceFile, is_standard_source};
use crate::trace::steps::{StepLog, SteppedFile, SteppedInstruction, SteppedLine, SteppedModule};
use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;
use std::sync::Arc;
use xxhash_rust::xxh3::Xxh3;

/// The source that is kept of one run, in all. SQLite's amalgamation is 9 MB.
const MAX_SOURCE_BYTES: usize = 64 << 20;

#[derive(Default)]
pub struct SteppedCode {
    modules: Vec<Arc<Module>>,
    instructions: IndexSet<(u32, LinkAddr), FxBuildHasher>,
}

impl SteppedCode {
    /// The number of a module.
    pub fn module(&mut self, module: &Arc<Module>) -> u32 {
        let known = self.modules.iter().position(|it| Arc::ptr_eq(it, module));
        let index = known.unwrap_or_else(|| {
            self.modules.push(module.clone());
            self.modules.len() - 1
        });
        index as u32
    }

    /// The number of an instruction.
    pub fn instruction(&mut self, module: u32, addr: LinkAddr) -> u32 {
        self.instructions.insert_full((module, addr)).0 as u32
    }

    /// Fills in all of the log that is not about tasks.
    pub fn describe(self, log: &mut StepLog) {
        let mut has_run = vec![false; self.modules.len()];
        for &(module, _) in &self.instructions {
            has_run[module as usize] = true;
        }
        for (module, has_run) in self.modules.iter().zip(has_run) {
            log.modules.push(describe_module(module, has_run));
        }
        let mut lines = LineTable::default();
        for (index, addr) in self.instructions {
            let module = &self.modules[index as usize];
            let mut bytes = [0; size_of::<u128>()];
            for (copy, byte) in bytes.iter_mut().zip(module.bytes_from(addr)) {
                *copy = *byte;
            }
            log.instructions.push(SteppedInstruction {
                module: index,
                addr,
                bytes: u128::from_le_bytes(bytes),
                line: lines.line_at(module, log.modules[index as usize].has_own_lines, addr),
            });
        }
        log.lines = lines.lines.into_iter().collect();
        log.files = lines.files;
    }
}

/// A hash of all that the module loads.
pub fn identity_of(module: &Module) -> u64 {
    let mut hasher = Xxh3::new();
    for segment in module.segments() {
        hasher.update(module.bytes_from(segment.addr));
    }
    hasher.digest()
}

fn describe_module(module: &Module, has_run: bool) -> SteppedModule {
    let has_own_lines = has_run && !module.is_runtime() && module.require_lines().is_ok();
    let mut globals = Vec::new();
    if has_own_lines {
        for symbol in module.symbols().iter().filter(|it| !it.is_function) {
            let end = symbol.addr.0.saturating_add(symbol.size);
            globals.push((symbol.name.clone(), symbol.addr.0..end));
        }
    }
    SteppedModule {
        path: module.path().to_string_lossy().into_owned(),
        identity: identity_of(module),
        has_own_lines,
        globals,
    }
}

#[derive(Default)]
struct LineTable {
    lines: IndexSet<SteppedLine, FxBuildHasher>,
    /// In the order of `files`.
    paths: IndexSet<String, FxBuildHasher>,
    files: Vec<SteppedFile>,
    source_bytes: usize,
}

impl LineTable {
    fn line_at(&mut self, module: &Module, has_own_lines: bool, addr: LinkAddr) -> u32 {
        let symbol = || module.symbol_at(addr).map(|symbol| symbol.name.clone());
        let mut frames = Vec::new();
        if has_own_lines {
            frames = module.inline_chain(addr);
        }
        let mut caller = None;
        for frame in frames.into_iter().rev() {
            let line = SteppedLine {
                function: frame.function.or_else(symbol).unwrap_or_default(),
                file: frame.file.map(|path| self.file(module, path)),
                number: frame.line,
                caller,
            };
            caller = Some(self.lines.insert_full(line).0 as u32);
        }
        caller.unwrap_or_else(|| {
            let line = SteppedLine {
                function: symbol().unwrap_or_default(),
                file: None,
                number: 0,
                caller: None,
            };
            self.lines.insert_full(line).0 as u32
        })
    }

    fn file(&mut self, module: &Module, path: String) -> u32 {
        let (index, is_new) = self.paths.insert_full(path);
        if is_new {
            let file = SourceFile::at(&self.paths[index]);
            let is_standard = is_standard_source(&file);
            let mut text = None;
            if !is_standard && self.source_bytes < MAX_SOURCE_BYTES {
                let decode = |bytes: Arc<[u8]>| encoding_rs::UTF_8.decode(&bytes).0.into_owned();
                text = module.source(&file).map(decode);
                self.source_bytes += text.as_ref().map_or(0, String::len);
            }
            let is_newer = text.is_some() && module.is_older_than(&file);
            self.files.push(SteppedFile {
                path: file.full_path,
                is_standard,
                is_newer,
                text,
            });
        }
        index as u32
    }
}
