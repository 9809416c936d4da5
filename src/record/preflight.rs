//! Judges a selection before the target is touched.
//!
//! This is also when debug info may be downloaded. A selection that matches nothing in a program and its libraries is
//! hopeless only if no other code can come: a shell will run other programs, and `dlopen` will load other libraries.

use super::{Error, selector::Selector};
use crate::dwarf::{Loader, Module};
use crate::probe::{Process, Root, Target};
use object::{Object, ObjectSymbol};
use std::os::unix::ffi::OsStrExt;
use std::{ffi::OsStr, path::Path, path::PathBuf, sync::Arc};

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

pub enum Verdict {
    Fine,
    /// Worth saying now, since the user waits for the end.
    Doubtful(Error),
    Hopeless(Error),
}

/// A process as it is expected to be, with its program first.
struct Expected {
    process: Process,
    modules: Vec<Arc<Module>>,
}

pub fn check(target: &Target, selector: &mut Selector, loader: &Loader) -> Verdict {
    let expected = expect(target, loader);
    for Expected { process, modules } in &expected {
        modules
            .iter()
            .for_each(|module| selector.prepare(process, module, true));
    }
    for module in selector
        .named_files()
        .iter()
        .filter_map(|path| loader.open(path).ok())
    {
        if !expected
            .iter()
            .flat_map(|it| &it.modules)
            .any(|known| Arc::ptr_eq(known, &module))
        {
            let program = if module.is_library() {
                PathBuf::new()
            } else {
                module.path().into()
            };
            selector.prepare(
                &Process {
                    pid: 0,
                    program,
                    invoked_as: None,
                    names: Vec::new(),
                },
                &module,
                false,
            );
        }
    }
    let verdict = judge(target, &expected, selector);
    selector.restart();
    verdict
}

fn judge(target: &Target, expected: &[Expected], selector: &Selector) -> Verdict {
    let Some(error) = selector.failed_point().or_else(|| selector.verdict()) else {
        return Verdict::Fine;
    };
    let by_name = !target.names.is_empty();
    let more_to_come = expected.iter().any(|it| may_grow(&it.modules, !by_name))
        || expected.len() < target.names.len().max(1);
    let is_settled = match error {
        // The name may come to mean another file, and `why` can use a trace without lines.
        Error::NoDebugInfo(_) | Error::NotMapped { .. } if by_name => false,
        // The C library loads modules of its own, for names and character sets.
        _ if selector.awaits_module() => false,
        _ => !more_to_come || selector.names_failed_file(),
    };
    match error {
        _ if is_settled => Verdict::Hopeless(error),
        _ if matches!(target.root, Some(Root::Command(_))) => Verdict::Fine,
        Error::NoDebugInfo(error) => Verdict::Doubtful(Error::NoMatch(error)),
        _ => Verdict::Doubtful(error),
    }
}

fn expect(target: &Target, loader: &Loader) -> Vec<Expected> {
    match &target.root {
        _ if !target.names.is_empty() => target
            .names
            .iter()
            .filter_map(|name| by_name(name, loader))
            .collect(),
        Some(Root::Command(words)) => {
            Vec::from_iter(words.first().and_then(|name| by_name(name, loader)))
        }
        Some(Root::Pids(pids)) => pids
            .iter()
            .filter_map(|&pid| running(pid, loader))
            .collect(),
        None => Vec::new(),
    }
}

/// A name that leads nowhere, or to no executable, is left for the engine to report.
fn by_name(name: &OsStr, loader: &Loader) -> Option<Expected> {
    let program = loader.find(name).ok()?.into_iter().next()?;
    let named = if name.as_bytes().contains(&b'/') {
        Path::new(name)
    } else {
        program.path()
    };
    nix::unistd::access(named, nix::unistd::AccessFlags::X_OK).ok()?;
    let process = Process {
        pid: 0,
        program: program.path().into(),
        invoked_as: Some(name.into()),
        names: Vec::new(),
    };
    let libraries = loader.dependencies(&program);
    Some(Expected {
        process,
        modules: [program].into_iter().chain(libraries).collect(),
    })
}

fn running(pid: i32, loader: &Loader) -> Option<Expected> {
    let own = loader.open_process(pid).ok()?;
    // With a library that cannot be read from here, nothing can be said of the process.
    let mut modules = loader
        .open_code_of(pid)
        .ok()?
        .into_iter()
        .collect::<Result<Vec<_>, _>>()
        .ok()?;
    modules.retain(|module| !Arc::ptr_eq(module, &own));
    let program = own.path().to_owned();
    modules.insert(0, own);
    Some(Expected {
        process: Process {
            pid,
            program,
            invoked_as: None,
            names: Vec::new(),
        },
        modules,
    })
}

fn may_grow(modules: &[Arc<Module>], follows_exec: bool) -> bool {
    let wanted =
        |name: &str| LOADS_CODE.contains(&name) || follows_exec && RUNS_PROGRAMS.contains(&name);
    // Many system libraries can load plug-ins and never do, so only those that are being debugged count.
    let mut own = modules
        .iter()
        .skip(1)
        .filter(|module| !module.is_runtime() && module.require_lines().is_ok());
    std::env::var_os("LD_PRELOAD").is_some()
        || refers_to(&modules[0], wanted)
        || own.any(|it| refers_to(it, wanted))
}

fn refers_to(module: &Module, wanted: impl Fn(&str) -> bool) -> bool {
    let elf = module.elf();
    let mut symbols = if elf.dynamic_symbols().next().is_some() {
        elf.dynamic_symbols()
    } else {
        elf.symbols()
    };
    symbols.any(|symbol| symbol.name().is_ok_and(&wanted))
}
