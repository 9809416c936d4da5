//! The text of source lines.

use crate::dwarf::{Module, SourceFile};
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// Generated code can have a whole table on one line.
const MAX_LINE_BYTES: usize = 1024;

struct SourceText {
    bytes: Arc<[u8]>,
    /// The offset of each newline.
    ends: Vec<usize>,
}

impl SourceText {
    fn read(module: &Module, file: &SourceFile) -> Option<SourceText> {
        let bytes = module.source(file)?;
        let ends = memchr::memchr_iter(b'\n', &bytes).collect();
        Some(SourceText { bytes, ends })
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
    /// The text of a line, counted from 1, without the white space at its end.
    pub fn line(&mut self, module: &Module, file: &SourceFile, line: u32) -> Option<Arc<str>> {
        let key = (file.path.clone(), file.compile_dir.clone());
        let known = self.0.entry(key);
        let text = known
            .or_insert_with(|| SourceText::read(module, file))
            .as_ref()?;
        let bytes = text.line(line)?;
        let bytes = &bytes[..bytes.len().min(MAX_LINE_BYTES)];
        let (line, _) = encoding_rs::UTF_8.decode_with_bom_removal(bytes);
        Some(line.trim_end().into())
    }
}
