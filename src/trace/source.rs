//! The text of a source file, to show the lines around those that ran.

use super::reader::Trace;
use crate::base::{base_name, read_text};
use std::collections::BTreeMap;
use std::fs::File;

/// As much as a recording reads of a source file.
const MAX_SOURCE_BYTES: u64 = 64 << 20;

pub struct SourceText {
    /// Empty if the whole file is not at hand.
    whole: Vec<String>,
    /// The lines that ran, with the text that the trace has of each.
    ran: BTreeMap<u32, Option<String>>,
}

impl SourceText {
    /// Lines count from 1. The text is as the file has it, and must be escaped.
    pub fn line(&self, number: u32) -> Option<&str> {
        let index = (number as usize).checked_sub(1)?;
        match self.whole.get(index) {
            Some(line) => Some(line),
            None => self.ran.get(&number)?.as_deref(),
        }
    }

    pub fn has_run(&self, number: u32) -> bool {
        self.ran.contains_key(&number)
    }

    /// False if only the lines that ran are known, or none.
    pub fn is_whole(&self) -> bool {
        !self.whole.is_empty()
    }

    pub fn last_line(&self) -> u32 {
        let last_run = self.ran.keys().next_back().copied().unwrap_or(0);
        last_run.max(self.whole.len() as u32)
    }
}

impl Trace {
    /// The module and the path of a source file that has an event. It is the one with this path, or else
    /// the only one of its name.
    pub fn source_named(&self, path: &str) -> Option<(&str, &str)> {
        let mut namesakes = BTreeMap::new();
        for site in self.sites() {
            for probe in site
                .probes
                .iter()
                .filter(|it| base_name(&it.file) == base_name(path))
            {
                namesakes.insert(&*probe.file, &*site.module);
            }
        }
        let only = namesakes.first_key_value().filter(|_| namesakes.len() == 1);
        let (file, module) = namesakes.get_key_value(path).or(only)?;
        Some((module, file))
    }

    /// The whole file comes from the trace, or from this machine for a trace that has none. Either is
    /// used only if it agrees with every line that ran.
    pub fn source_text(&self, module: &str, file: &str) -> SourceText {
        let mut ran = BTreeMap::new();
        for site in self.sites().iter().filter(|site| &*site.module == module) {
            for probe in site.probes.iter().filter(|probe| &*probe.file == file) {
                ran.insert(probe.line, probe.text.as_deref().map(str::to_owned));
            }
        }
        ran.remove(&0);
        let on_disk = || {
            std::fs::metadata(file).ok().filter(|it| it.is_file())?;
            read_text(File::open(file).ok()?, MAX_SOURCE_BYTES).ok()?
        };
        let bytes = self
            .kept_source(module, file)
            .or_else(on_disk)
            .unwrap_or_default();
        let (text, _) = encoding_rs::UTF_8.decode_with_bom_removal(&bytes);
        let mut whole: Vec<String> = text.lines().map(|it| it.trim_end().to_owned()).collect();
        // A trace has only the start of a very long line.
        let agrees = |(&number, text): (&u32, &Option<String>)| {
            let line = whole.get(number as usize - 1);
            line.zip(text.as_ref()).is_some_and(|(line, text)| {
                line == text
                    || !text.is_empty() && line.starts_with(text.trim_end_matches('\u{fffd}'))
            })
        };
        let has_text = ran.values().flatten().any(|text| !text.is_empty());
        if !has_text || !ran.iter().all(agrees) {
            whole.clear();
        }
        SourceText { whole, ran }
    }
}
