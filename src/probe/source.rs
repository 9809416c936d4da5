//! The text of source lines.

use crate::dwarf::{Function, Module, Place, SourceFile};
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// Generated code can have a whole table on one line.
const MAX_LINE_BYTES: usize = 1024;

struct SourceText {
    bytes: Arc<[u8]>,
    /// The offset of each newline.
    ends: Vec<usize>,
    /// It was changed after the module was built.
    is_newer: bool,
    /// And it has been seen not to be the text that was compiled.
    is_stale: bool,
}

impl SourceText {
    fn read(module: &Module, file: &SourceFile) -> Option<SourceText> {
        let bytes = module.source(file)?;
        let ends = memchr::memchr_iter(b'\n', &bytes).collect();
        Some(SourceText {
            bytes,
            ends,
            is_newer: module.is_older_than(file),
            is_stale: false,
        })
    }

    /// Whether the function's name stands where the debug info says. Those that the compiler or a
    /// macro has named cannot be checked.
    fn declares(&self, function: &Function) -> bool {
        let name = function.name.rsplit("::").next().unwrap_or_default();
        let is_plain = name
            .chars()
            .all(|it| it.is_ascii_alphanumeric() || it == '_');
        let is_written = || memchr::memmem::find(&self.bytes, name.as_bytes()).is_some();
        let line = self.line(function.line).unwrap_or_default();
        !is_plain || memchr::memmem::find(line, name.as_bytes()).is_some() || !is_written()
    }

    fn line(&self, line: u32) -> Option<&[u8]> {
        let index = (line as usize).checked_sub(1)?;
        let start = match index {
            0 => 0,
            _ => self.ends.get(index - 1)? + 1,
        };
        let end = self.ends.get(index).copied().unwrap_or(self.bytes.len());
        Some(&self.bytes[start..end])
    }
}

/// A file's path, and the folder that it is relative to.
type SourceKey = (String, Option<String>);

/// Each file is looked for once.
#[derive(Default)]
pub struct Sources(FxHashMap<SourceKey, Option<SourceText>>);

impl Sources {
    /// The text of a place's line, without the white space at its end. There is none if the file has
    /// been edited since it was compiled, and its lines have moved.
    pub fn line(&mut self, module: &Module, place: &Place) -> Option<Arc<str>> {
        let file = place.file.as_ref()?;
        let key = (file.path.clone(), file.compile_dir.clone());
        let known = self.0.entry(key);
        let text = known
            .or_insert_with(|| SourceText::read(module, file))
            .as_mut()?;
        if let Some(function) = place
            .function
            .as_ref()
            .filter(|_| text.is_newer && !text.is_stale)
            && function.file.as_ref().is_some_and(|it| it.key == file.key)
            && function.line != 0
            && !text.declares(function)
        {
            text.is_stale = true;
            let message = "source that was edited after the build is left out; \
                           record with the source that was compiled, or name it with --source-dir";
            module.warn_about(message, [file.path.clone()]);
        }
        let bytes = text.line(place.line).filter(|_| !text.is_stale)?;
        let bytes = &bytes[..bytes.len().min(MAX_LINE_BYTES)];
        let (line, _) = encoding_rs::UTF_8.decode_with_bom_removal(bytes);
        Some(line.trim_end().into())
    }
}
