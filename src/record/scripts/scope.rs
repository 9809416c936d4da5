//! Which interpreters and which of their functions are traced.

use crate::dwarf::Module;
use crate::language::{CodeOrigin, Interpreter, is_shell_command};
use crate::matcher::CodeScope;
use crate::probe::ScriptFiles;
use crate::record::selection::{ScriptReach, Selection, WhoseLines};
use std::path::{Path, PathBuf};

/// A script that lies under one of these was installed, and mostly just calls its packages.
const SYSTEM_FOLDERS: [&str; 7] = [
    "/bin",
    "/sbin",
    "/usr/bin",
    "/usr/sbin",
    "/usr/lib",
    "/usr/libexec",
    "/usr/share",
];
/// A `--file` that ends in one of these asks for the interpreter's own code.
const NATIVE_SUFFIXES: [&str; 2] = [".c", ".h"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinesChoice {
    Script,
    Native,
    /// Only because the interpreter has debug info, which the user may not have thought of.
    NativeForDebugInfo,
}

/// Whose lines are traced in a process that runs an interpreter with these arguments.
pub fn choose_lines(
    selection: &Selection,
    interpreter: &dyn Interpreter,
    program: &Module,
    arguments: &[impl AsRef<[u8]>],
) -> LinesChoice {
    // Such a shell mostly just starts the program that is of interest.
    let is_wrapper = is_shell_command(interpreter.language(), arguments);
    match selection.lines {
        WhoseLines::Native => LinesChoice::Native,
        _ if selection.scripts.is_some() && is_wrapper => LinesChoice::Native,
        _ if selection.scripts.is_some() => LinesChoice::Script,
        WhoseLines::Script => LinesChoice::Script,
        WhoseLines::Auto if is_wrapper || selection.without_usual => LinesChoice::Native,
        WhoseLines::Auto if asks_for_native_code(selection) => LinesChoice::Native,
        WhoseLines::Auto if selection.prefers_scripts => LinesChoice::Script,
        WhoseLines::Auto if program.require_lines().is_ok() => LinesChoice::NativeForDebugInfo,
        WhoseLines::Auto => LinesChoice::Script,
    }
}

fn asks_for_native_code(selection: &Selection) -> bool {
    let is_native = |file: &String| NATIVE_SUFFIXES.iter().any(|end| file.ends_with(end));
    !selection.libraries.is_empty()
        || !selection.probes.is_empty()
        || selection.files.iter().any(is_native)
}

/// A function, as an agent asks about it.
pub struct AskedFunction {
    /// An absolute path, unless the interpreter has made the name up.
    pub file: String,
    pub is_made_up: bool,
    pub name: String,
    pub line: u32,
}

/// What counts as the program in one process, besides the user's own files.
#[derive(Clone)]
pub struct MainScript {
    file: String,
    /// The package that it lies in, if it was run as `python -m package`.
    package: Option<PathBuf>,
    is_installed: bool,
}

impl MainScript {
    pub fn new(
        interpreter: &dyn Interpreter,
        first: &AskedFunction,
        files: &mut dyn ScriptFiles,
    ) -> MainScript {
        let mut main = MainScript {
            file: first.file.clone(),
            package: None,
            is_installed: false,
        };
        let path = Path::new(&first.file);
        let Some(folder) = path.parent().filter(|_| !first.is_made_up) else {
            return main;
        };
        let origin = interpreter.origin(&first.file);
        if origin != CodeOrigin::User && files.read(&folder.join("__init__.py")).is_some() {
            main.package = Some(folder.to_owned());
        } else if origin != CodeOrigin::Standard {
            let is_in_venv = folder.ends_with("bin")
                && files.read(&folder.with_file_name("pyvenv.cfg")).is_some();
            main.is_installed = is_in_venv || SYSTEM_FOLDERS.iter().any(|it| path.starts_with(it));
        }
        main
    }

    fn includes(&self, file: &str) -> bool {
        let is_in = |package: &PathBuf| Path::new(file).starts_with(package);
        self.file == file || self.package.as_ref().is_some_and(is_in)
    }
}

/// Which functions of scripts a selection means.
pub struct ScriptScope {
    patterns: CodeScope,
    reach: ScriptReach,
}

impl ScriptScope {
    pub fn new(selection: &Selection) -> ScriptScope {
        // With `scripts`, the patterns are meant for native code alone.
        let (files, functions): (&[String], &[String]) = match selection.scripts {
            Some(_) => (&[], &[]),
            None => (&selection.files, &selection.functions),
        };
        ScriptScope {
            patterns: CodeScope::new(files, functions, &selection.excluded),
            reach: selection.scripts.unwrap_or(ScriptReach::Program),
        }
    }

    pub fn has_patterns(&self) -> bool {
        !self.patterns.files.is_empty() || !self.patterns.functions.is_empty()
    }

    pub fn takes_file(
        &self,
        interpreter: &dyn Interpreter,
        main: Option<&MainScript>,
        function: &AskedFunction,
    ) -> bool {
        if !self.patterns.files.is_empty() {
            return self.patterns.has_file(&function.file);
        }
        if main.is_some_and(|main| main.includes(&function.file)) {
            return true;
        }
        if function.is_made_up {
            return false;
        }
        match interpreter.origin(&function.file) {
            CodeOrigin::User => true,
            _ if self.reach == ScriptReach::Libraries => true,
            CodeOrigin::Package => main.is_some_and(|main| main.is_installed),
            CodeOrigin::Standard => false,
        }
    }

    pub fn takes_function(&self, function: &AskedFunction) -> bool {
        self.patterns.has_function(&function.name)
            && !self.patterns.excludes(&function.file, &function.name)
    }
}
