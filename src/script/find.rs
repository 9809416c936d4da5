//! What a `process` probe point matches: in files before anything runs, and in processes as they appear.

use super::diagnostic::{Diagnostic, Result, Span};
use crate::dwarf::{Loader, Module, Place};
use crate::matcher::{CodePoint, ProbePoint, ProcessSpec, Suffix, Trigger};
use crate::probe::{Root, Target};
use std::path::Path;
use std::sync::Arc;

type Matches = Vec<(Arc<Module>, Vec<Place>)>;

pub struct Found {
    pub point: ProbePoint,
    /// The programs or libraries that its `process` names. It is empty for any process, and for one yet to be seen.
    pub programs: Vec<Arc<Module>>,
    /// The places in each module that is known ahead.
    pub matches: Matches,
}

/// How a process is known.
pub struct Identity<'a> {
    pub pid: i32,
    pub program: &'a Path,
    pub invoked_as: Option<&'a Path>,
}

impl Found {
    pub fn code(&self) -> Option<&CodePoint> {
        if let Trigger::Code(code) = &self.point.trigger {
            Some(code)
        } else {
            None
        }
    }

    /// For a `.return` point, the calls that it returns from.
    pub fn entry_point(&self) -> Option<CodePoint> {
        let mut entry = self.code()?.clone();
        let (CodePoint::Function { suffix, .. }
        | CodePoint::Callee { suffix, .. }
        | CodePoint::Plt { suffix, .. }) = &mut entry
        else {
            return None;
        };
        (std::mem::replace(suffix, Suffix::Call) == Suffix::Return).then_some(entry)
    }

    /// The library that it names in place of a program.
    pub fn libraries(&self) -> impl Iterator<Item = &Arc<Module>> {
        self.programs.iter().filter(|module| module.is_library())
    }

    pub fn covers_process(&self, process: &Identity) -> bool {
        let runs = |path: &Path| path == process.program;
        let is_program = self.programs.iter().any(|program| runs(program.path()));
        match &self.point.process {
            ProcessSpec::Pid(pid) => *pid == process.pid,
            ProcessSpec::Target => is_program || self.code().is_none(),
            ProcessSpec::Name(name) => {
                let goes_by = |path: &Path| {
                    path.file_name().is_some_and(|file| *file == **name) || path == Path::new(name)
                };
                is_program || goes_by(process.program) || process.invoked_as.is_some_and(goes_by)
            }
        }
    }

    pub fn covers_module(&self, process: &Identity, module: &Module) -> bool {
        let is_program = module.path() == process.program;
        let is_known = || {
            self.matches
                .iter()
                .any(|(known, _)| known.path() == module.path())
        };
        match &self.point.library {
            Some(pattern) => {
                !is_program
                    && self.covers_process(process)
                    && (is_known() || module.answers_to(pattern))
            }
            None if is_program => self.covers_process(process),
            None => self
                .libraries()
                .any(|library| library.path() == module.path()),
        }
    }
}

pub struct Finder {
    pub loader: Loader,
    /// As the command line gives it, before the probe points add to it.
    pub target: Target,
}

impl Finder {
    /// The program of `-c` or `-x`.
    pub fn target_program(&self) -> std::result::Result<Arc<Module>, String> {
        let found = match &self.target.root {
            Some(Root::Command(words)) => self
                .loader
                .find(super::command::program(words))
                .map(|mut found| found.remove(0)),
            Some(Root::Pids(pids)) => self.loader.open_process(pids[0]),
            None => return Err(NO_TARGET.into()),
        };
        found.map_err(|error| error.to_string())
    }

    /// The modules of `@cast` and `@var`: programs or libraries, with colons between.
    pub fn named_modules(&self, names: &str) -> std::result::Result<Vec<Arc<Module>>, String> {
        let of_target = |name| {
            self.loader
                .libraries(
                    &*self.target_program().ok()?,
                    &crate::matcher::Glob::new(name),
                )
                .ok()
        };
        let find = |name| {
            self.loader
                .find(name)
                .or_else(|error| of_target(name).ok_or(error))
        };
        let (found, missing): (Vec<_>, Vec<_>) =
            names.split(':').map(find).partition(|found| found.is_ok());
        match missing.into_iter().next().filter(|_| found.is_empty()) {
            Some(missing) => missing.map_err(|error| error.to_string()),
            None => Ok(found.into_iter().flatten().flatten().collect()),
        }
    }

    pub fn find(&mut self, point: ProbePoint, span: Span) -> Result<Found> {
        let programs = match (&point.process, &point.trigger) {
            (ProcessSpec::Target, trigger) if !matches!(trigger, Trigger::Code(_)) => Vec::new(),
            (process, _) => self
                .programs(process)
                .map_err(|why| Diagnostic::semantic(span, why))?,
        };
        let mut found = Found {
            point,
            programs,
            matches: Vec::new(),
        };
        if let Some(code) = found.code() {
            found.matches = self
                .places(&found, code)
                .map_err(|error| Diagnostic::semantic(span, error.to_string()))?;
        }
        Ok(found)
    }

    pub fn programs(&self, process: &ProcessSpec) -> std::result::Result<Vec<Arc<Module>>, String> {
        match process {
            ProcessSpec::Target => Ok(vec![self.target_program()?]),
            ProcessSpec::Pid(pid) => Ok(vec![
                self.loader
                    .open_process(*pid)
                    .map_err(|error| error.to_string())?,
            ]),
            ProcessSpec::Name(name) => {
                let is_namesake = |program: &Arc<Module>| {
                    program
                        .path()
                        .file_name()
                        .is_some_and(|file| *file == **name)
                };
                if let Some(target) = self.target_program().ok().filter(is_namesake) {
                    return Ok(vec![target]);
                }
                self.loader.find(name).or_else(|error| {
                    let mut watched = self.target.watch.iter().map(|folder| folder.join(name));
                    let found = watched.find_map(|path| self.loader.find(path).ok());
                    // Where we are told to watch for it, it may be installed later.
                    let may_appear = self.target.everywhere || !self.target.watch.is_empty();
                    found.or(may_appear.then(Vec::new)).ok_or(error.to_string())
                })
            }
        }
    }

    /// The libraries of `program` that the point names, or else the program itself.
    pub fn modules(
        &self,
        program: &Arc<Module>,
        point: &ProbePoint,
    ) -> std::result::Result<Vec<Arc<Module>>, crate::dwarf::Error> {
        let Some(pattern) = &point.library else {
            return Ok(vec![program.clone()]);
        };
        self.loader
            .libraries(program, pattern)
            .or_else(|error| self.mapped(point).ok_or(error))
    }

    fn places(
        &self,
        found: &Found,
        code: &CodePoint,
    ) -> std::result::Result<Matches, crate::dwarf::Error> {
        let (mut matches, mut failure) = (Vec::new(), None);
        for program in &found.programs {
            for module in self.modules(program, &found.point)? {
                match module.places(code) {
                    Ok(places) => matches.push((module, places)),
                    Err(error) => failure = failure.or(Some(error)),
                }
            }
        }
        if matches.iter().all(|(_, places)| places.is_empty()) {
            let explain = || {
                matches
                    .first()
                    .map(|(module, _)| module.explain_no_match(code))
            };
            failure.or_else(explain).map_or(Ok(()), Err)?;
        }
        Ok(matches)
    }

    /// The libraries of the point that a running target has loaded by itself.
    fn mapped(&self, point: &ProbePoint) -> Option<Vec<Arc<Module>>> {
        let pid = match (&point.process, &self.target.root) {
            (ProcessSpec::Pid(pid), _) => *pid,
            (_, Some(Root::Pids(pids))) => pids[0],
            _ => return None,
        };
        let modules = self.loader.open_code_of(pid).ok()?.into_iter().flatten();
        let pattern = point.library.as_ref()?;
        let modules: Vec<_> = modules
            .filter(|module| module.is_library() && module.answers_to(pattern))
            .collect();
        (!modules.is_empty()).then_some(modules)
    }
}

pub const NO_TARGET: &str =
    "a bare `process` means the target; give one with -c or -x, or write process(\"NAME\")";
