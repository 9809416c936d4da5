//! Numbers the traced functions of scripts, and holds their source.

use super::scope::AskedFunction;
use crate::language::{Interpreter, loops_of};
use crate::probe::ScriptFiles;
use rustc_hash::FxHashMap;
use std::ops::RangeInclusive;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use xxhash_rust::xxh3::xxh3_64;

/// Generated code can have a whole table on one line.
const MAX_LINE_BYTES: usize = 1024;

/// One version of one file.
pub struct ScriptSource {
    pub path: Arc<str>,
    /// The hash of its contents. Without those, lines pair by their numbers, and it is that of nothing.
    pub build_id: Arc<str>,
    lines: Vec<Arc<str>>,
    /// An outer loop comes before those within it.
    loops: Vec<RangeInclusive<u32>>,
}

impl ScriptSource {
    fn new(interpreter: &dyn Interpreter, path: &str, build_id: Arc<str>, bytes: &[u8]) -> Self {
        let (text, _) = encoding_rs::UTF_8.decode_with_bom_removal(bytes);
        let lines: Vec<&str> = text.lines().collect();
        let kept = |line: &&str| {
            line[..line.floor_char_boundary(MAX_LINE_BYTES)]
                .trim_end()
                .into()
        };
        ScriptSource {
            path: path.into(),
            build_id,
            loops: loops_of(interpreter, &lines),
            lines: lines.iter().map(kept).collect(),
        }
    }

    /// Lines count from 1.
    pub fn line(&self, number: u32) -> Option<&Arc<str>> {
        self.lines.get((number as usize).checked_sub(1)?)
    }

    /// `None` if the file could not be read.
    pub fn text(&self) -> Option<String> {
        (!self.lines.is_empty()).then(|| self.lines.join("\n"))
    }

    pub fn is_loop_head(&self, line: u32) -> bool {
        let found = self.loops.binary_search_by_key(&line, |it| *it.start());
        found.is_ok()
    }
}

pub struct ScriptFunction {
    pub interpreter: &'static dyn Interpreter,
    pub source: Rc<ScriptSource>,
    pub name: Arc<str>,
    pub line: u32,
}

impl ScriptFunction {
    /// The first lines of this function's loops around a line, outermost first.
    pub fn loops_around(&self, line: u32) -> Vec<u32> {
        let mut heads = Vec::new();
        for lines in &self.source.loops {
            // A file's own code starts on its first line, where a loop may start too.
            let is_own = *lines.start() > self.line || self.line <= 1;
            if is_own && lines.contains(&line) {
                heads.push(*lines.start());
            }
        }
        heads
    }
}

/// The files that one process runs, by path. Each is read once, at the first call into it.
pub type ProcessSources = FxHashMap<String, Rc<ScriptSource>>;

/// Shared by all processes, so that the same line is the same site in each.
#[derive(Default)]
pub struct ScriptFunctions {
    all: Vec<ScriptFunction>,
    /// By the address of the source, the name and the line.
    ids: FxHashMap<(usize, String, u32), u32>,
    /// By path and build id.
    sources: FxHashMap<(String, Arc<str>), Rc<ScriptSource>>,
}

impl ScriptFunctions {
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// Ids count from 1.
    pub fn get(&self, id: u32) -> Option<&ScriptFunction> {
        self.all.get((id as usize).checked_sub(1)?)
    }

    /// The file of a function, as the process has it.
    pub fn source_of(
        &mut self,
        interpreter: &dyn Interpreter,
        asked: &AskedFunction,
        known: &mut ProcessSources,
        files: &mut dyn ScriptFiles,
    ) -> Rc<ScriptSource> {
        if let Some(source) = known.get(&asked.file) {
            return source.clone();
        }
        let mut bytes = Vec::new();
        if !asked.is_made_up {
            bytes = files.read(Path::new(&asked.file)).unwrap_or_default();
        }
        let build_id: Arc<str> = format!("{:016x}", xxh3_64(&bytes)).into();
        let entry = self.sources.entry((asked.file.clone(), build_id.clone()));
        let parse = || {
            Rc::new(ScriptSource::new(
                interpreter,
                &asked.file,
                build_id,
                &bytes,
            ))
        };
        let source = entry.or_insert_with(parse).clone();
        known.insert(asked.file.clone(), source.clone());
        source
    }

    /// Returns its id.
    pub fn add(&mut self, function: ScriptFunction) -> u32 {
        let source = Rc::as_ptr(&function.source) as usize;
        let key = (source, function.name.to_string(), function.line);
        *self.ids.entry(key).or_insert_with(|| {
            self.all.push(function);
            self.all.len() as u32
        })
    }
}
