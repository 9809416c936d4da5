//! What a `process` probe point matches: in files before anything runs, and in processes as they
//! appear.

use super::diagnostic::{Diagnostic, Span};
use super::header;
use super::process::ProcessIdentity;
use crate::dwarf::{self, Loader, Module, Place};
use crate::matcher::{CodePoint, Glob, ProbePoint, ProcessSpec, Suffix, Trigger};
use crate::probe::{Root, Target};
use std::ffi::OsStr;
use std::path::Path;
use std::sync::Arc;

pub const NO_TARGET: &str =
    "a bare `process` means the target; give one with -c or -x, or write process(\"NAME\")";

/// A `process` probe point, with what it matches as far as that is known before anything runs.
pub struct MatchedPoint {
    pub point: ProbePoint,
    /// The programs or libraries that its `process` names. There are none if it means any process,
    /// or a program that is not installed yet.
    pub programs: Vec<Arc<Module>>,
    pub known: Vec<KnownPlaces>,
}

/// The places of a point in one module that could be opened ahead.
pub struct KnownPlaces {
    pub module: Arc<Module>,
    pub places: Vec<Place>,
}

impl MatchedPoint {
    /// What it names in a module's code, unless it is an event such as `process.begin`.
    pub fn code(&self) -> Option<&CodePoint> {
        match &self.point.trigger {
            Trigger::Code(code) => Some(code),
            _ => None,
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
        if *suffix != Suffix::Return {
            return None;
        }
        *suffix = Suffix::Call;
        Some(entry)
    }

    /// The libraries that it names in place of a program.
    pub fn libraries(&self) -> impl Iterator<Item = &Arc<Module>> {
        self.programs.iter().filter(|module| module.is_library())
    }

    /// Whether its `process` names this one.
    pub fn covers_process(&self, process: &ProcessIdentity) -> bool {
        let runs_program = self
            .programs
            .iter()
            .any(|program| program.path() == process.program);
        match &self.point.process {
            ProcessSpec::Pid(pid) => *pid == process.pid,
            ProcessSpec::Target => runs_program || self.code().is_none(),
            ProcessSpec::Name(name) => {
                runs_program
                    || is_named(process.program, name)
                    || process.invoked_as.is_some_and(|path| is_named(path, name))
            }
        }
    }

    /// Whether its places are to be looked for in a module that this process has mapped.
    pub fn covers_module(&self, process: &ProcessIdentity, module: &Module) -> bool {
        let is_program = module.path() == process.program;
        match &self.point.library {
            Some(pattern) => {
                if is_program || !self.covers_process(process) {
                    return false;
                }
                let is_known = self
                    .known
                    .iter()
                    .any(|known| known.module.path() == module.path());
                is_known || module.answers_to(pattern)
            }
            None if is_program => self.covers_process(process),
            None => self
                .libraries()
                .any(|library| library.path() == module.path()),
        }
    }

    /// Its places in a module that it covers. `span` is where the point is written.
    ///
    /// To have none is an error, except in a library, since a pattern may name several of those.
    pub fn places_in(&self, module: &Arc<Module>, span: Span) -> Result<Vec<Place>, Diagnostic> {
        let Some(code) = self.code() else {
            return Ok(Vec::new());
        };
        if let Some(known) = self
            .known
            .iter()
            .find(|known| Arc::ptr_eq(&known.module, module))
        {
            return Ok(known.places.clone());
        }
        let error = match module.places(code) {
            Ok(places) if !places.is_empty() || self.point.library.is_some() => return Ok(places),
            Ok(_) => module.explain_no_match(code),
            Err(error) => error,
        };
        Err(Diagnostic::semantic(span, error.to_string()))
    }
}

/// Whether `name` is this path, or its last component.
fn is_named(path: &Path, name: &OsStr) -> bool {
    path.file_name() == Some(name) || path == Path::new(name)
}

/// Opens the programs and libraries that a script names.
pub struct Finder {
    pub loader: Loader,
    /// As the command line gives it, before the probe points add to it.
    pub target: Target,
}

impl Finder {
    /// The program of `-c` or `-x`.
    pub fn target_program(&self) -> Result<Arc<Module>, String> {
        let program = match &self.target.root {
            Some(Root::Command(words)) => {
                let found = self.loader.find(super::command::program(words));
                found.map(|mut programs| programs.remove(0))
            }
            Some(Root::Pids(pids)) => self.loader.open_process(pids[0]),
            None => return Err(NO_TARGET.into()),
        };
        program.map_err(|error| error.to_string())
    }

    /// The modules of `@cast` and `@var`: programs or libraries, with colons between. It is enough
    /// that one of them is found.
    pub fn named_modules(&self, names: &str) -> Result<Vec<Arc<Module>>, String> {
        let mut modules = Vec::new();
        let mut first_failure = None;
        for name in names.split(':') {
            if name.starts_with('<') {
                modules.push(header::types_of(name, &self.loader)?);
                continue;
            }
            match self.loader.find(name) {
                Ok(found) => modules.extend(found),
                Err(error) => match self.libraries_of_target(name) {
                    Some(found) => modules.extend(found),
                    None => {
                        first_failure.get_or_insert(error);
                    }
                },
            }
        }
        match first_failure {
            Some(error) if modules.is_empty() => Err(error.to_string()),
            _ => Ok(modules),
        }
    }

    fn libraries_of_target(&self, name: &str) -> Option<Vec<Arc<Module>>> {
        let program = self.target_program().ok()?;
        self.loader.libraries(&program, &Glob::new(name)).ok()
    }

    /// Finds the programs and the places of a point, which is written at `span`.
    pub fn find(&mut self, point: ProbePoint, span: Span) -> Result<MatchedPoint, Diagnostic> {
        let is_code = matches!(point.trigger, Trigger::Code(_));
        let mut matched = MatchedPoint {
            point,
            programs: Vec::new(),
            known: Vec::new(),
        };
        // `process.begin` and the like mean every traced process, whatever its program.
        if is_code || !matches!(matched.point.process, ProcessSpec::Target) {
            let programs = self.programs(&matched.point.process);
            matched.programs = programs.map_err(|why| Diagnostic::semantic(span, why))?;
        }
        if let Some(code) = matched.code() {
            let known = self.known_places(&matched, code);
            matched.known = known.map_err(|error| Diagnostic::semantic(span, error.to_string()))?;
        }
        Ok(matched)
    }

    /// The programs or libraries that a point's `process` names.
    pub fn programs(&self, process: &ProcessSpec) -> Result<Vec<Arc<Module>>, String> {
        match process {
            ProcessSpec::Target => Ok(vec![self.target_program()?]),
            ProcessSpec::Pid(pid) => match self.loader.open_process(*pid) {
                Ok(program) => Ok(vec![program]),
                Err(error) => Err(error.to_string()),
            },
            ProcessSpec::Name(name) => self.programs_named(name),
        }
    }

    /// Looks at the target's program, then where a shell would, and then in the watched folders.
    fn programs_named(&self, name: &OsStr) -> Result<Vec<Arc<Module>>, String> {
        if let Ok(program) = self.target_program()
            && program.path().file_name() == Some(name)
        {
            return Ok(vec![program]);
        }
        let error = match self.loader.find(name) {
            Ok(programs) => return Ok(programs),
            Err(error) => error,
        };
        for folder in &self.target.watch {
            if let Ok(programs) = self.loader.find(folder.join(name)) {
                return Ok(programs);
            }
        }
        // Where we are told to watch for it, it may be installed later.
        if self.target.everywhere || !self.target.watch.is_empty() {
            return Ok(Vec::new());
        }
        Err(error.to_string())
    }

    /// The libraries of `program` that the point names, or else the program itself.
    pub fn modules(
        &self,
        program: &Arc<Module>,
        point: &ProbePoint,
    ) -> Result<Vec<Arc<Module>>, dwarf::Error> {
        let Some(pattern) = &point.library else {
            return Ok(vec![program.clone()]);
        };
        match self.loader.libraries(program, pattern) {
            Ok(libraries) => Ok(libraries),
            Err(error) => self.libraries_loaded_at_run_time(point).ok_or(error),
        }
    }

    /// The places in each module of the point. It fails if there are modules, and none has a place.
    fn known_places(
        &self,
        matched: &MatchedPoint,
        code: &CodePoint,
    ) -> Result<Vec<KnownPlaces>, dwarf::Error> {
        let mut known = Vec::new();
        let mut first_failure = None;
        for program in &matched.programs {
            for module in self.modules(program, &matched.point)? {
                match module.places(code) {
                    Ok(places) => known.push(KnownPlaces { module, places }),
                    Err(error) => {
                        first_failure.get_or_insert(error);
                    }
                }
            }
        }
        if known.iter().all(|known| known.places.is_empty()) {
            if let Some(error) = first_failure {
                return Err(error);
            }
            if let Some(first) = known.first() {
                return Err(first.module.explain_no_match(code));
            }
        }
        Ok(known)
    }

    /// The libraries of the point that a running target has loaded by itself, if there are any.
    fn libraries_loaded_at_run_time(&self, point: &ProbePoint) -> Option<Vec<Arc<Module>>> {
        let pattern = point.library.as_ref()?;
        let pid = match (&point.process, &self.target.root) {
            (ProcessSpec::Pid(pid), _) => *pid,
            (_, Some(Root::Pids(pids))) => pids[0],
            _ => return None,
        };
        let mut libraries = Vec::new();
        for module in self.loader.open_code_of(pid).ok()?.into_iter().flatten() {
            if module.is_library() && module.answers_to(pattern) {
                libraries.push(module);
            }
        }
        if libraries.is_empty() {
            None
        } else {
            Some(libraries)
        }
    }
}
