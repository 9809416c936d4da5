//! The code that `--file`, `--function` and `--exclude` leave in.

use super::glob::Glob;
use crate::base::base_name;

/// An empty list of files or of functions lets all of them pass.
#[derive(Clone, Debug, Default)]
pub struct CodeScope {
    pub files: Vec<Glob>,
    pub functions: Vec<Glob>,
    /// Each is a pattern for a function or for a file.
    pub excluded: Vec<Glob>,
}

impl CodeScope {
    pub fn new(files: &[String], functions: &[String], excluded: &[String]) -> CodeScope {
        let globs = |patterns: &[String]| patterns.iter().map(|text| Glob::new(text)).collect();
        CodeScope {
            files: globs(files),
            functions: globs(functions),
            excluded: globs(excluded),
        }
    }

    pub fn is_everything(&self) -> bool {
        self.files.is_empty() && self.functions.is_empty() && self.excluded.is_empty()
    }

    pub fn contains(&self, file: &str, function: &str) -> bool {
        self.has_file(file) && self.has_function(function) && !self.excludes(file, function)
    }

    pub fn has_file(&self, file: &str) -> bool {
        self.files.is_empty() || self.files.iter().any(|glob| glob.matches_path(file))
    }

    pub fn has_function(&self, function: &str) -> bool {
        self.functions.is_empty() || self.functions.iter().any(|it| names_function(it, function))
    }

    pub fn excludes(&self, file: &str, function: &str) -> bool {
        let names = |glob: &Glob| {
            // A pattern that is meant for functions must not match a folder by chance.
            let has_folder = glob.as_str().contains('/');
            let file = if has_folder { file } else { base_name(file) };
            glob.matches_path(file) || names_function(glob, function)
        };
        self.excluded.iter().any(names)
    }
}

/// A pattern may leave out the namespace, or a script's class or package, in front of a name.
pub fn names_function(glob: &Glob, function: &str) -> bool {
    let own_name = function.rsplit(['.', ':']).next().unwrap_or(function);
    glob.matches_function(function) || glob.matches(function) || glob.matches(own_name)
}
