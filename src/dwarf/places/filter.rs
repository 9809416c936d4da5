//! Patterns for functions and for source files, taken together.

use crate::dwarf::elf::demangle::symbol_matches;
use crate::dwarf::find::source_file::SourceFile;
use crate::dwarf::read::routine::FunctionOrigin;
use crate::matcher::{Glob, SourceSpec};
use rustc_hash::FxHashMap;
use std::cell::RefCell;

/// An empty list of patterns allows everything.
#[derive(Clone, Copy)]
pub struct SourceFilter<'f> {
    pub functions: &'f [Glob],
    pub files: &'f [Glob],
}

impl<'f> SourceFilter<'f> {
    pub fn of(spec: &'f SourceSpec) -> SourceFilter<'f> {
        SourceFilter {
            functions: std::slice::from_ref(&spec.function),
            files: spec.file.as_slice(),
        }
    }

    pub fn allows_file(&self, file: &SourceFile) -> bool {
        self.files.is_empty() || self.files.iter().any(|pattern| file.matches(pattern))
    }

    pub fn allows_all_files(&self) -> bool {
        allow_all(self.files)
    }

    pub fn allows_all_functions(&self) -> bool {
        allow_all(self.functions)
    }

    pub fn allows_function(&self, origin: &FunctionOrigin) -> bool {
        self.functions.is_empty() || origin.matches(self.functions)
    }

    pub fn allows_symbol(&self, name: &str) -> bool {
        self.allows_all_functions()
            || self
                .functions
                .iter()
                .any(|pattern| symbol_matches(name, pattern))
    }
}

fn allow_all(patterns: &[Glob]) -> bool {
    patterns.is_empty() || patterns.iter().any(Glob::matches_all)
}

/// Makes a test of files remember its answers, since it is asked about each row.
pub fn remembered(test: impl Fn(&SourceFile) -> bool) -> impl Fn(&SourceFile) -> bool {
    let answers = RefCell::new(FxHashMap::default());
    move |file| {
        *answers
            .borrow_mut()
            .entry(file.key)
            .or_insert_with(|| test(file))
    }
}
