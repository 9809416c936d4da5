//! Judges a selection before the target is touched.
//!
//! This is also when debug info may be downloaded. A selection that matches nothing in a program
//! and its libraries is hopeless only if no other code can come: a shell will run other programs,
//! and `dlopen` will load other libraries.

use super::error::Error;
use super::options::RecordOptions;
use super::scripts::{LinesChoice, choose_lines};
use super::selector::Selector;
use super::unmatched;
use crate::dwarf::{Loader, Module};
use crate::language;
use crate::probe::Engine;
use crate::probe::{Process, Root, Target};
use nix::unistd::{AccessFlags, access};
use object::{Object, ObjectSymbol};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

const LOADS_CODE: [&str; 2] = ["dlopen", "dlmopen"];
const RUNS_PROGRAMS: [&str; 13] = [
    "execl",
    "execle",
    "execlp",
    "execv",
    "execve",
    "execveat",
    "execvp",
    "execvpe",
    "fexecve",
    "popen",
    "posix_spawn",
    "posix_spawnp",
    "system",
];

/// Whether the selection can be expected to match anything.
#[derive(Debug)]
pub enum Prospect {
    Fine,
    /// Worth saying now, since the user waits for the end.
    Doubtful(Error),
    Hopeless(Error),
}

/// A process as it is expected to be.
struct ExpectedProcess {
    process: Process,
    program: Arc<Module>,
    libraries: Vec<Arc<Module>>,
}

impl ExpectedProcess {
    fn modules(&self) -> impl Iterator<Item = &Arc<Module>> {
        [&self.program].into_iter().chain(&self.libraries)
    }

    fn runs_traced_script(&self, options: &RecordOptions) -> bool {
        let Some(interpreter) = language::interpreter_named(self.program.path()) else {
            return false;
        };
        let target = &options.attach.target;
        let arguments: Vec<&[u8]> = match &target.root {
            Some(Root::Command(words)) if target.names.is_empty() => {
                words.iter().map(|word| word.as_bytes()).collect()
            }
            _ => Vec::new(),
        };
        let choice = choose_lines(&options.selection, interpreter, &self.program, &arguments);
        choice == LinesChoice::Script
            && self.process.pid == 0
            && options.attach.engine != Engine::Uprobe
            && language::is_program_of(interpreter, &self.program)
    }

    /// Whether more code may come than we can see now.
    fn may_grow(&self, follows_exec: bool) -> bool {
        let brings_code = |name: &str| {
            LOADS_CODE.contains(&name) || (follows_exec && RUNS_PROGRAMS.contains(&name))
        };
        if std::env::var_os("LD_PRELOAD").is_some() || refers_to(&self.program, brings_code) {
            return true;
        }
        // Many system libraries can load plug-ins and never do, so only those that are being
        // debugged count.
        self.libraries.iter().any(|library| {
            !library.is_runtime()
                && library.require_lines().is_ok()
                && refers_to(library, brings_code)
        })
    }
}

/// Looks up the places of the modules that the target is expected to map. `selector` keeps them.
pub fn check(options: &RecordOptions, selector: &mut Selector, loader: &Loader) -> Prospect {
    let target = &options.attach.target;
    let mut expected = expected_processes(target, loader);
    let count = expected.len();
    // What a script has cannot be known before it runs, and its interpreter's debug info is not needed.
    expected.retain(|process| !process.runs_traced_script(options));
    let has_script = expected.len() < count;
    for process in &expected {
        for module in process.modules() {
            selector.prepare(&process.process, module, true);
        }
    }
    for path in selector.named_files() {
        let Ok(module) = loader.open(&path) else {
            continue;
        };
        let mut known = expected.iter().flat_map(ExpectedProcess::modules);
        if !known.any(|other| Arc::ptr_eq(other, &module)) {
            let mut program = PathBuf::new();
            if !module.is_library() {
                program = module.path().into();
            }
            selector.prepare(&process_of(0, program), &module, false);
        }
    }
    let prospect = if has_script {
        Prospect::Fine
    } else {
        judge(target, &expected, selector)
    };
    selector.restart();
    prospect
}

fn judge(target: &Target, expected: &[ExpectedProcess], selector: &Selector) -> Prospect {
    let error = unmatched::failed_point(selector).or_else(|| unmatched::nothing_selected(selector));
    let Some(error) = error else {
        return Prospect::Fine;
    };
    if is_hopeless(&error, target, expected, selector) {
        return Prospect::Hopeless(error);
    }
    // A command soon tells by itself, so there is no need to warn.
    if matches!(target.root, Some(Root::Command(_))) {
        return Prospect::Fine;
    }
    match error {
        // The advice to add `--allow-empty` would be wrong, since the recording goes ahead.
        Error::NoDebugInfo(error) => Prospect::Doubtful(Error::NoMatch(error)),
        _ => Prospect::Doubtful(error),
    }
}

fn is_hopeless(
    error: &Error,
    target: &Target,
    expected: &[ExpectedProcess],
    selector: &Selector,
) -> bool {
    let is_by_name = !target.names.is_empty();
    // The name may come to mean another file, and `why` can use a trace without lines.
    if is_by_name && matches!(error, Error::NoDebugInfo(_) | Error::NotMapped { .. }) {
        return false;
    }
    // The C library loads modules of its own, for names and character sets.
    if unmatched::awaits_module(selector) {
        return false;
    }
    if unmatched::failed_point_names_its_file(selector) {
        return true;
    }
    let has_unknown_process = expected.len() < target.names.len().max(1);
    !has_unknown_process && !expected.iter().any(|process| process.may_grow(!is_by_name))
}

fn expected_processes(target: &Target, loader: &Loader) -> Vec<ExpectedProcess> {
    if !target.names.is_empty() {
        return target
            .names
            .iter()
            .filter_map(|name| by_name(name, loader))
            .collect();
    }
    match &target.root {
        Some(Root::Command(words)) => {
            Vec::from_iter(words.first().and_then(|it| by_name(it, loader)))
        }
        Some(Root::Pids(pids)) => pids
            .iter()
            .filter_map(|&pid| running(pid, loader))
            .collect(),
        None => Vec::new(),
    }
}

/// A process that has not started has the pid 0.
fn process_of(pid: i32, program: PathBuf) -> Process {
    Process {
        pid,
        program,
        invoked_as: None,
        names: Vec::new(),
    }
}

/// A name that leads nowhere, or to no executable, is left for the engine to report.
fn by_name(name: &OsStr, loader: &Loader) -> Option<ExpectedProcess> {
    let program = loader.find(name).ok()?.into_iter().next()?;
    let path = if name.as_bytes().contains(&b'/') {
        Path::new(name)
    } else {
        program.path()
    };
    access(path, AccessFlags::X_OK).ok()?;
    Some(ExpectedProcess {
        process: Process {
            invoked_as: Some(name.into()),
            ..process_of(0, program.path().into())
        },
        libraries: loader.dependencies(&program),
        program,
    })
}

fn running(pid: i32, loader: &Loader) -> Option<ExpectedProcess> {
    let program = loader.open_process(pid).ok()?;
    let mut libraries = Vec::new();
    for module in loader.open_code_of(pid).ok()? {
        // With a library that cannot be read from here, nothing can be said of the process.
        let module = module.ok()?;
        if !Arc::ptr_eq(&module, &program) {
            libraries.push(module);
        }
    }
    Some(ExpectedProcess {
        process: process_of(pid, program.path().into()),
        program,
        libraries,
    })
}

fn refers_to(module: &Module, is_wanted: impl Fn(&str) -> bool) -> bool {
    let elf = module.elf();
    let mut symbols = if elf.dynamic_symbols().next().is_some() {
        elf.dynamic_symbols()
    } else {
        elf.symbols()
    };
    symbols.any(|symbol| symbol.name().is_ok_and(&is_wanted))
}
