//! The text of source lines.

use crate::dwarf::{Module, SourceFile};
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// Generated code can have a whole table on one line.
const MAX_LINE_BYTES: usize = 1024;

struct Text {
    bytes: Arc<[u8]>,
    /// The offset of each newline.
    ends: Vec<usize>,
}

/// Each file is looked for once.
#[derive(Default)]
pub struct Sources(FxHashMap<(String, Option<String>), Option<Text>>);

impl Sources {
    pub fn line(&mut self, module: &Module, file: &SourceFile, line: u32) -> Option<Arc<str>> {
        let read = || {
            module.source(file).map(|bytes| Text {
                ends: memchr::memchr_iter(b'\n', &bytes).collect(),
                bytes,
            })
        };
        let text = self
            .0
            .entry((file.path.clone(), file.compile_dir.clone()))
            .or_insert_with(read)
            .as_ref()?;
        let index = (line as usize).checked_sub(1)?;
        let start = if index == 0 {
            0
        } else {
            text.ends.get(index - 1)? + 1
        };
        let end = text.ends.get(index).copied().unwrap_or(text.bytes.len());
        let line = String::from_utf8_lossy(&text.bytes[start..end.min(start + MAX_LINE_BYTES)]);
        Some(line.trim_start_matches('\u{feff}').trim_end().into())
    }
}
