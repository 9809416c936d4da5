//! The rules of a selection, each of which says in which modules to look for which places.

use super::error::Error;
use super::selection::Selection;
use super::tracepoints;
use crate::dwarf::{Loader, Module};
use crate::matcher::{CodePoint, Glob, ProbePoint, ProcessSpec, Trigger};
use crate::probe::Process;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// A program or library, as a user names it.
pub struct NamedFile {
    as_written: Glob,
    /// With a version after it: `libz` and `libz.so` both mean `libz.so.1.2`.
    with_version: Glob,
    /// What it leads to now, links followed.
    pub files: Vec<PathBuf>,
}

impl NamedFile {
    fn new(name: impl AsRef<OsStr>, loader: &Loader) -> NamedFile {
        let name = name.as_ref();
        let text = name.to_string_lossy();
        let mut files = Vec::new();
        for module in loader.find(name).unwrap_or_default() {
            files.extend(module.path().canonicalize().ok());
        }
        if text.contains('/') {
            files.extend(std::path::absolute(name).ok());
        }
        NamedFile {
            as_written: Glob::new(&text),
            with_version: Glob::new(&format!("{text}.*")),
            files,
        }
    }

    /// False for a full path that leads nowhere.
    pub fn may_exist(&self) -> bool {
        let is_full_path =
            self.as_written.is_literal() && self.as_written.as_str().starts_with('/');
        !is_full_path || self.files.iter().any(|file| file.exists())
    }

    fn means_library(&self, module: &Module) -> bool {
        module.answers_to(&self.as_written)
            || module.answers_to(&self.with_version)
            || self.means_path(module.path())
    }

    fn means_path(&self, path: &Path) -> bool {
        if self.as_written.matches_path(&path.to_string_lossy()) {
            return true;
        }
        if self.files.is_empty() {
            return false;
        }
        let real = path.canonicalize().unwrap_or_else(|_| path.into());
        self.files.contains(&real)
    }
}

/// The `process(…)` of a probe point.
enum ProcessFilter {
    Any,
    Named(NamedFile),
    Pid(i32),
}

impl ProcessFilter {
    fn takes(&self, process: &Process) -> bool {
        match self {
            ProcessFilter::Any => true,
            ProcessFilter::Named(name) => {
                name.means_path(&process.program)
                    || process
                        .invoked_as
                        .as_ref()
                        .is_some_and(|path| name.means_path(path))
            }
            ProcessFilter::Pid(pid) => process.pid == *pid,
        }
    }
}

/// The modules to which a rule applies.
enum RuleScope {
    /// The program, and its libraries but for the runtimes.
    Usual,
    Library(NamedFile),
    /// `process(…)`, which may also name a library.
    Process(ProcessFilter),
    /// `process(…).library(…)`
    LibraryOf(ProcessFilter, NamedFile),
}

/// One `--lib`, or one point of a `--probe`, or the lack of any `--probe`.
pub struct SelectionRule {
    scope: RuleScope,
    /// `None` for every statement.
    pub point: Option<CodePoint>,
    /// The flag's value.
    pub text: String,
    /// The modules to which it has been applied.
    pub modules: Vec<Arc<Module>>,
    /// Whether it has found a place in any of them.
    pub has_matched: bool,
}

impl SelectionRule {
    /// The rules of a selection. The usual one, if there is one, comes first.
    pub fn all_of(selection: &Selection, loader: &Loader) -> Result<Vec<SelectionRule>, Error> {
        let mut rules = Vec::new();
        if selection.probes.is_empty() && !selection.without_usual {
            rules.push(SelectionRule::new(RuleScope::Usual, None, ""));
        }
        for text in selection
            .probes
            .iter()
            .filter(|text| tracepoints::pattern_of(text).is_none())
        {
            let points = ProbePoint::parse(text).map_err(|source| Error::Point {
                text: text.clone(),
                source,
            })?;
            for point in points {
                rules.push(SelectionRule::of_point(point, text, loader)?);
            }
        }
        for name in &selection.libraries {
            let scope = RuleScope::Library(NamedFile::new(name, loader));
            rules.push(SelectionRule::new(scope, None, name));
        }
        Ok(rules)
    }

    fn of_point(point: ProbePoint, text: &str, loader: &Loader) -> Result<SelectionRule, Error> {
        let Trigger::Code(code) = point.trigger else {
            return Err(Error::NotCode(text.to_owned()));
        };
        let process = match point.process {
            ProcessSpec::Target => ProcessFilter::Any,
            ProcessSpec::Name(name) => ProcessFilter::Named(NamedFile::new(name, loader)),
            ProcessSpec::Pid(pid) => ProcessFilter::Pid(pid),
        };
        let scope = match point.library {
            Some(glob) => RuleScope::LibraryOf(process, NamedFile::new(glob.as_str(), loader)),
            None => RuleScope::Process(process),
        };
        Ok(SelectionRule::new(scope, Some(code), text))
    }

    fn new(scope: RuleScope, point: Option<CodePoint>, text: &str) -> SelectionRule {
        SelectionRule {
            scope,
            point,
            text: text.into(),
            modules: Vec::new(),
            has_matched: false,
        }
    }

    /// Whether it is the rule that holds when there is no `--probe`.
    pub fn is_usual(&self) -> bool {
        matches!(self.scope, RuleScope::Usual)
    }

    /// The name of its module, if it has one of its own.
    pub fn file(&self) -> Option<&NamedFile> {
        match &self.scope {
            RuleScope::Library(name)
            | RuleScope::LibraryOf(_, name)
            | RuleScope::Process(ProcessFilter::Named(name)) => Some(name),
            RuleScope::Usual | RuleScope::Process(_) => None,
        }
    }

    /// `is_program` tells whether `module` is the program of `process`.
    pub fn applies(&self, process: &Process, module: &Module, is_program: bool) -> bool {
        match &self.scope {
            RuleScope::Usual => is_program || !module.is_runtime(),
            RuleScope::Library(name) => name.means_library(module),
            RuleScope::Process(filter) if is_program => filter.takes(process),
            RuleScope::Process(ProcessFilter::Named(name)) => name.means_library(module),
            RuleScope::Process(_) => false,
            RuleScope::LibraryOf(filter, name) => {
                !is_program && filter.takes(process) && name.means_library(module)
            }
        }
    }
}
