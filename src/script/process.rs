//! What a script knows of a process: who it is, what it was given, and which modules it has mapped.

use crate::base::{LinkAddr, LoadBias, RuntimeAddr, procfs};
use crate::dwarf::Module;
use crate::trace::context::{Context, Ids};
use nix::unistd::{getegid, geteuid, getgid, getuid};
use std::{ops::Range, path::Path, rc::Rc, sync::Arc};

/// What probe points know a process by.
pub struct ProcessIdentity<'a> {
    pub pid: i32,
    pub program: &'a Path,
    /// The path that was passed to exec, which may be a symbolic link or a `#!` script.
    pub invoked_as: Option<&'a Path>,
}

#[derive(Clone, Default)]
pub struct ScriptProcess {
    pub pid: i32,
    pub parent: Option<i32>,
    /// As it was at the exec, or when we attached.
    pub context: Rc<Context>,
    pub modules: ModuleMap,
}

impl ScriptProcess {
    /// A process of which nothing has been noted yet.
    pub fn running(pid: i32) -> ScriptProcess {
        let parent = procfs::status(pid).map(|status| status.ppid);
        ScriptProcess {
            pid,
            parent,
            ..ScriptProcess::default()
        }
    }

    /// The process that runs the script.
    pub fn own() -> ScriptProcess {
        let ids = Ids {
            uid: getuid().as_raw(),
            euid: geteuid().as_raw(),
            gid: getgid().as_raw(),
            egid: getegid().as_raw(),
            groups: Vec::new(),
        };
        let mut context = Context {
            arguments: std::env::args_os().map(Into::into).collect(),
            ids: Some(ids),
            ..Context::default()
        };
        for (name, value) in std::env::vars_os() {
            context
                .environment
                .push([name, value].join("=".as_ref()).into());
        }
        ScriptProcess {
            context: Rc::new(context),
            ..ScriptProcess::running(std::process::id() as i32)
        }
    }

    pub fn identity(&self) -> ProcessIdentity<'_> {
        ProcessIdentity {
            pid: self.pid,
            program: self.context.program.as_path(),
            invoked_as: self.context.invoked_as.as_ref().map(|path| path.as_path()),
        }
    }

    /// A second identity for a process that was started as `ld.so ./program`: that of the program,
    /// once the loader has mapped it.
    pub fn identity_through_loader(&self) -> Option<ProcessIdentity<'_>> {
        let executed = self.context.program.as_path();
        let mut is_loader = false;
        let mut program = None;
        for loaded in &self.modules.0 {
            // The program is the first thing that the loader maps. That is noted before the engine
            // has shown us the module, so one that is not known yet counts as a program.
            let is_library = loaded
                .module
                .as_ref()
                .is_some_and(|module| module.is_library());
            let path = Path::new(&loaded.path);
            if path == executed {
                is_loader = is_library;
            } else if !is_library {
                program.get_or_insert(path);
            }
        }
        if !is_loader {
            return None;
        }
        Some(ProcessIdentity {
            pid: self.pid,
            program: program?,
            invoked_as: None,
        })
    }
}

/// The modules that a process has mapped.
#[derive(Clone, Default)]
pub struct ModuleMap(pub Vec<ModuleMapping>);

#[derive(Clone)]
pub struct ModuleMapping {
    pub path: String,
    pub range: Range<u64>,
    pub bias: LoadBias,
    /// `None` if the file could not be read.
    pub module: Option<Arc<Module>>,
}

impl ModuleMap {
    /// The module that is mapped at an address of the process.
    pub fn at(&self, addr: u64) -> Option<&ModuleMapping> {
        self.0.iter().find(|loaded| loaded.range.contains(&addr))
    }

    /// The module at an address of the process, and that address as the module's file has it.
    pub fn locate(&self, addr: u64) -> Option<(&Module, LinkAddr)> {
        let loaded = self.at(addr)?;
        let module = loaded.module.as_deref()?;
        Some((module, RuntimeAddr(addr).linked(loaded.bias)))
    }

    /// `None` if the process has not mapped the module.
    pub fn bias(&self, module: &Module) -> Option<LoadBias> {
        let path = module.path().to_string_lossy();
        let loaded = self.0.iter().find(|loaded| loaded.path == path)?;
        Some(loaded.bias)
    }
}
