//! What the script and its library files declare, by name.

use crate::matcher::Component;
use crate::script::diagnostic::{Diagnostic, Result};
use crate::script::front::ast::{
    Alias, FunctionDeclaration, GlobalDeclaration, Identifier, ScriptFile,
};
use rustc_hash::FxHashMap;

/// The index of the script itself among the files. The others are libraries.
pub const SCRIPT_FILE: usize = 0;

/// A part of a syntax tree with the index of its file, which decides the private names that it
/// sees.
#[derive(Clone, Copy)]
pub struct InFile<T> {
    pub file: usize,
    pub item: T,
}

/// One of the names of an alias.
#[derive(Clone, Copy)]
pub struct AliasName<'a> {
    pub file: usize,
    pub alias: &'a Alias,
    pub name: &'a [Component],
}

/// Each list is in the order of the files.
#[derive(Default)]
pub struct Declarations<'a> {
    pub globals: FxHashMap<&'a str, Vec<InFile<&'a GlobalDeclaration>>>,
    functions: FxHashMap<&'a str, Vec<InFile<&'a FunctionDeclaration>>>,
    pub aliases: Vec<AliasName<'a>>,
}

impl<'a> Declarations<'a> {
    /// Fails if one file declares a global twice.
    pub fn of(files: &'a [ScriptFile]) -> Result<Declarations<'a>> {
        let mut all = Declarations::default();
        for (file, tree) in files.iter().enumerate() {
            for global in &tree.globals {
                let same_name = all.globals.entry(&global.name.text).or_default();
                if let Some(first) = same_name.iter().find(|other| other.file == file) {
                    let error = declared_twice(&global.name);
                    return Err(error.related(first.item.name.span, "first declared here"));
                }
                same_name.push(InFile { file, item: global });
            }
            for function in &tree.functions {
                let same_name = all.functions.entry(&function.name.text).or_default();
                same_name.push(InFile {
                    file,
                    item: function,
                });
            }
            for alias in &tree.aliases {
                for name in &alias.names {
                    all.aliases.push(AliasName {
                        file,
                        alias,
                        name: &name.components,
                    });
                }
            }
        }
        Ok(all)
    }

    /// The global that `name` means in `file`: its own, or else a library's public one.
    ///
    /// A library never sees the script's globals. Its locals would otherwise turn into globals
    /// because a script happens to use their names.
    pub fn global(&self, file: usize, name: &str) -> Option<InFile<&'a GlobalDeclaration>> {
        let same_name = self.globals.get(name)?;
        if let Some(own) = same_name.iter().find(|global| global.file == file) {
            return Some(*own);
        }
        let mut others = same_name.iter().copied();
        others.find(|global| !global.item.private && global.file != SCRIPT_FILE)
    }

    /// All functions of this name, in any file and with any number of parameters.
    pub fn functions_named(&self, name: &str) -> &[InFile<&'a FunctionDeclaration>] {
        match self.functions.get(name) {
            Some(functions) => functions,
            None => &[],
        }
    }

    pub fn function_names(&self) -> impl Iterator<Item = &'a str> {
        self.functions.keys().copied()
    }
}

impl InFile<&FunctionDeclaration> {
    pub fn is_visible_from(&self, file: usize) -> bool {
        !self.item.private || self.file == file
    }
}

pub fn declared_twice(name: &Identifier) -> Diagnostic {
    Diagnostic::semantic(name.span, format!("`{}` is declared twice", name.text))
        .help("rename or remove one")
}
