//! Which places of which modules a `Selection` means, and why it means none.

use super::{Error, Selection};
use crate::dwarf::{Loader, Module, Place, PlaceKind};
use crate::matcher::{CodePoint, Glob, ProbePoint, ProcessSpec, Trigger};
use crate::probe::Process;
use indexmap::IndexMap;
use rustc_hash::FxHashSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// A program or library, as a user names it.
struct FileName {
    /// As written, and with a version after it: `libz` and `libz.so` both mean `libz.so.1.2`.
    globs: [Glob; 2],
    /// What it leads to now, links followed.
    files: Vec<PathBuf>,
}

impl FileName {
    fn new(exact: impl AsRef<OsStr>, loader: &Loader) -> FileName {
        let (found, name) = (
            loader.find(&exact).unwrap_or_default(),
            &*exact.as_ref().to_string_lossy(),
        );
        let found = found
            .iter()
            .filter_map(|module| module.path().canonicalize().ok());
        let files = found
            .chain(
                std::path::absolute(exact.as_ref())
                    .ok()
                    .filter(|_| name.contains('/')),
            )
            .collect();
        FileName {
            globs: [Glob::new(name), Glob::new(&format!("{name}.*"))],
            files,
        }
    }

    /// False for a full path that leads nowhere.
    fn may_exist(&self) -> bool {
        let [name, _] = &self.globs;
        !(name.is_literal() && name.as_str().starts_with('/'))
            || self.files.iter().any(|file| file.exists())
    }

    fn is_library(&self, module: &Module) -> bool {
        self.globs.iter().any(|glob| module.answers_to(glob)) || self.is_program(module.path())
    }

    fn is_program(&self, path: &Path) -> bool {
        let real = || path.canonicalize().unwrap_or_else(|_| path.into());
        self.globs[0].matches_path(&path.to_string_lossy())
            || !self.files.is_empty() && self.files.contains(&real())
    }
}

enum Owner {
    Any,
    Named(FileName),
    Pid(i32),
}

enum Scope {
    /// The program, and its libraries but for the runtimes.
    Usual,
    Library(FileName),
    /// `process(owner)`, which may also name a library, or `process(owner).library(glob)`.
    Point {
        owner: Owner,
        library: Option<FileName>,
    },
}

/// One `--lib` or one point of a `--probe`, or the lack of any `--probe`.
struct Rule {
    scope: Scope,
    /// `None` for every statement.
    point: Option<CodePoint>,
    /// The flag's value.
    text: String,
    /// The modules that it has applied to, and whether it has matched in any.
    modules: Vec<Arc<Module>>,
    matched: bool,
}

impl Rule {
    /// The name of its module, if it has one of its own.
    fn file(&self) -> Option<&FileName> {
        match &self.scope {
            Scope::Library(name)
            | Scope::Point {
                owner: Owner::Named(name),
                library: None,
            } => Some(name),
            Scope::Point { library, .. } => library.as_ref(),
            Scope::Usual => None,
        }
    }

    fn applies(&self, process: &Process, module: &Module, is_program: bool) -> bool {
        let owns = |owner: &Owner| match owner {
            Owner::Any => true,
            Owner::Named(name) => [&process.program]
                .into_iter()
                .chain(&process.invoked_as)
                .any(|it| name.is_program(it)),
            Owner::Pid(pid) => process.pid == *pid,
        };
        match &self.scope {
            Scope::Usual => is_program || !module.is_runtime(),
            Scope::Library(name) => name.is_library(module),
            Scope::Point {
                owner,
                library: Some(name),
            } => !is_program && owns(owner) && name.is_library(module),
            Scope::Point {
                owner: Owner::Named(name),
                ..
            } if !is_program => name.is_library(module),
            Scope::Point { owner, .. } => is_program && owns(owner),
        }
    }
}

/// A module, and the rules that apply to it in some process. Equal choices have the same places.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Choice {
    module: usize,
    rules: Vec<usize>,
}

struct Prepared {
    module: Arc<Module>,
    rule: usize,
    places: Vec<Place>,
}

pub struct Selector {
    rules: Vec<Rule>,
    files: Vec<Glob>,
    functions: Vec<Glob>,
    /// All that have been chosen from, by address, each with whether it was a program.
    modules: IndexMap<usize, (Arc<Module>, bool)>,
    /// Places that were looked up before the target started.
    ready: Vec<Prepared>,
    /// The patterns of `--function` and `--file` that a selected place has matched. Asking of any other whether it
    /// matches at all takes a search of its own.
    used_functions: FxHashSet<String>,
    used_files: FxHashSet<String>,
    warnings: Vec<String>,
}

impl Selector {
    pub fn new(selection: &Selection, loader: &Loader) -> Result<Selector, Error> {
        let rule = |scope, point, text: &str| Rule {
            scope,
            point,
            text: text.into(),
            modules: Vec::new(),
            matched: false,
        };
        let takes_usual = selection.probes.is_empty() && !selection.nothing;
        let mut rules = Vec::from_iter(takes_usual.then(|| rule(Scope::Usual, None, "")));
        for text in &selection.probes {
            for point in ProbePoint::parse(text).map_err(|source| Error::Point {
                text: text.clone(),
                source,
            })? {
                let Trigger::Code(code) = point.trigger else {
                    return Err(Error::NotCode(text.clone()));
                };
                let owner = match point.process {
                    ProcessSpec::Target => Owner::Any,
                    ProcessSpec::Name(name) => Owner::Named(FileName::new(name, loader)),
                    ProcessSpec::Pid(pid) => Owner::Pid(pid),
                };
                let library = point
                    .library
                    .map(|glob| FileName::new(glob.as_str(), loader));
                rules.push(rule(Scope::Point { owner, library }, Some(code), text));
            }
        }
        rules.extend(
            selection
                .libraries
                .iter()
                .map(|name| rule(Scope::Library(FileName::new(name, loader)), None, name)),
        );
        let globs = |patterns: &[String]| patterns.iter().map(|text| Glob::new(text)).collect();
        let (files, functions) = (globs(&selection.files), globs(&selection.functions));
        let (modules, ready, used_functions, used_files, warnings) = Default::default();
        Ok(Selector {
            rules,
            files,
            functions,
            modules,
            ready,
            used_functions,
            used_files,
            warnings,
        })
    }

    pub fn choose(&mut self, process: &Process, module: &Arc<Module>) -> Choice {
        let is_program = module.path() == process.program || !module.is_library();
        let address = Arc::as_ptr(module) as usize;
        self.modules
            .entry(address)
            .or_insert_with(|| (module.clone(), is_program));
        let rules = (0..self.rules.len())
            .filter(|&index| self.rules[index].applies(process, module, is_program));
        Choice {
            module: address,
            rules: rules.collect(),
        }
    }

    /// Looks a module's places up now, to judge them, and keeps them for `places`. If the target may never map the
    /// module, only the rules that name it apply.
    pub fn prepare(&mut self, process: &Process, module: &Arc<Module>, is_expected: bool) {
        for rule in self.choose(process, module).rules {
            if is_expected || self.rules[rule].file().is_some() {
                let places = self.apply(rule, module);
                module.fetch_sources(&places);
                self.ready.push(Prepared {
                    module: module.clone(),
                    rule,
                    places,
                });
            }
        }
    }

    /// Sorted by address and then in firing order.
    pub fn places(&mut self, choice: &Choice) -> Vec<Place> {
        let module = self.modules[&choice.module].0.clone();
        let found = choice.rules.iter().map(|&rule| self.apply(rule, &module));
        let join = |mut all: Vec<Place>, more| {
            all.extend(more);
            all
        };
        let mut places = found.reduce(join).unwrap_or_default();
        if choice.rules.len() > 1 {
            places.sort_by(|a, b| firing_order(a).cmp(&firing_order(b)));
            places.dedup_by(|a, b| firing_order(a) == firing_order(b));
        }
        places
    }

    fn apply(&mut self, rule: usize, module: &Arc<Module>) -> Vec<Place> {
        let ready = self
            .ready
            .iter()
            .position(|ready| ready.rule == rule && Arc::ptr_eq(&ready.module, module));
        let found = match ready {
            Some(index) => Ok(self.ready.swap_remove(index).places),
            None => self.look_up(module, self.rules[rule].point.as_ref()),
        };
        // A module without debug info is the usual case, and the verdict speaks of that.
        let trouble = found
            .as_ref()
            .err()
            .filter(|_| module.require_lines().is_ok());
        self.warnings.extend(trouble.map(ToString::to_string));
        let places = found.unwrap_or_default();
        self.note_used(&places);
        self.rules[rule].matched |= !places.is_empty();
        self.rules[rule].modules.push(module.clone());
        places
    }

    fn note_used(&mut self, places: &[Place]) {
        for glob in &self.functions {
            let mut functions = places.iter().filter_map(|place| place.function.as_ref());
            self.used_functions.extend(
                functions
                    .any(|it| glob.matches_function(&it.name))
                    .then(|| glob.to_string()),
            );
        }
        for glob in &self.files {
            let mut files = places.iter().filter_map(|place| place.file.as_ref());
            self.used_files.extend(
                files
                    .any(|it| glob.matches_path(&it.path))
                    .then(|| glob.to_string()),
            );
        }
    }

    fn look_up(
        &self,
        module: &Module,
        point: Option<&CodePoint>,
    ) -> Result<Vec<Place>, crate::dwarf::Error> {
        let (files, functions) = (&self.files, &self.functions);
        let Some(point) = point else {
            return module.statements(files, functions);
        };
        let mut places = module.places(point)?;
        places.retain(|place| {
            let in_file = |glob: &Glob| {
                place
                    .file
                    .as_ref()
                    .is_some_and(|file| glob.matches_path(&file.path))
            };
            let in_function = |glob: &Glob| {
                place
                    .function
                    .as_ref()
                    .is_some_and(|it| glob.matches_function(&it.name))
            };
            (files.is_empty() || files.iter().any(in_file))
                && (functions.is_empty() || functions.iter().any(in_function))
        });
        Ok(places)
    }

    /// Why nothing at all was selected, if modules have been seen and that is so.
    pub fn verdict(&self) -> Option<Error> {
        if self.modules.is_empty() || self.rules.iter().any(|rule| rule.matched) {
            return None;
        }
        // What the user has named says more than the usual scope, which comes first.
        let error = self
            .rules
            .iter()
            .rev()
            .find_map(|rule| self.explain(rule))?;
        let leaves_out_runtimes = self
            .rules
            .iter()
            .all(|rule| matches!(rule.scope, Scope::Usual));
        Some(
            if leaves_out_runtimes && matches!(error, Error::NoMatch(_)) {
                Error::NotInUsual(error.into())
            } else {
                error
            },
        )
    }

    /// The error of a `--probe` that matches nothing in the modules that it applies to.
    pub fn failed_point(&self) -> Option<Error> {
        let mut failed = self
            .unmatched()
            .filter(|rule| rule.point.is_some() && !rule.modules.is_empty());
        failed.find_map(|rule| self.explain(rule))
    }

    /// Whether such a `--probe` names its file, so that no other module can make up for it.
    pub fn names_failed_file(&self) -> bool {
        let names_file = |rule: &Rule| {
            rule.point.is_some() && rule.file().is_some_and(|name| !name.files.is_empty())
        };
        self.unmatched()
            .any(|rule| names_file(rule) && !rule.modules.is_empty())
    }

    /// The files that flags name outright, whether or not the program is linked with them.
    pub fn named_files(&self) -> Vec<PathBuf> {
        self.rules
            .iter()
            .filter_map(Rule::file)
            .flat_map(|name| name.files.iter().cloned())
            .collect()
    }

    /// Whether a `--lib` or `--probe` has yet to meet its module, and could.
    pub fn awaits_module(&self) -> bool {
        self.unmatched()
            .any(|rule| rule.modules.is_empty() && rule.file().is_none_or(FileName::may_exist))
    }

    /// What is wrong with each flag that has selected nothing.
    pub fn unused(&self) -> Vec<Error> {
        if !self.rules.iter().any(|rule| rule.matched) {
            return Vec::new();
        }
        let flags = self
            .unmatched()
            .filter(|rule| !matches!(rule.scope, Scope::Usual));
        let mut errors: Vec<Error> = flags.filter_map(|rule| self.explain(rule)).collect();
        errors.dedup_by_key(|error| error.to_string());
        let modules = || {
            self.rules
                .iter()
                .filter(|rule| rule.point.is_none())
                .flat_map(|rule| &rule.modules)
        };
        let mut check = |function: Option<&Glob>, file: Option<&Glob>| {
            let [functions, files] = [function, file].map(|it| Vec::from_iter(it.cloned()));
            if !modules().any(|module| {
                module
                    .statements(&files, &functions)
                    .is_ok_and(|found| !found.is_empty())
            }) {
                let module = modules().find(|module| module.require_lines().is_ok());
                errors.extend(module.and_then(|module| explain_filter(module, function, file)));
            }
        };
        doubted(&self.functions, &self.used_functions)
            .for_each(|function| check(Some(function), None));
        doubted(&self.files, &self.used_files).for_each(|file| check(None, Some(file)));
        errors
    }

    pub fn warnings(&self) -> Vec<String> {
        let of_modules = self
            .modules
            .values()
            .flat_map(|(module, _)| module.take_warnings());
        self.warnings.iter().cloned().chain(of_modules).collect()
    }

    /// Starts the count of matches afresh, as the target may map other files than those that were prepared.
    pub fn restart(&mut self) {
        self.warnings = self.warnings();
        self.modules.clear();
        self.used_functions.clear();
        self.used_files.clear();
        for rule in &mut self.rules {
            (rule.matched, rule.modules) = (false, Vec::new());
        }
    }

    /// A flag that stands for several points has matched if one of them has.
    fn unmatched(&self) -> impl Iterator<Item = &Rule> {
        self.rules.iter().filter(|rule| {
            !self
                .rules
                .iter()
                .any(|other| other.matched && other.text == rule.text)
        })
    }

    fn explain(&self, rule: &Rule) -> Option<Error> {
        // Of several programs the last is the likeliest to be meant, as those before it are wrappers.
        let is_program = |module: &Arc<Module>| {
            self.modules
                .get(&(Arc::as_ptr(module) as usize))
                .is_some_and(|it| it.1)
        };
        let best = rule
            .modules
            .iter()
            .max_by_key(|module| (module.require_lines().is_ok(), is_program(module)));
        let Some(module) = best else {
            let flag = if rule.point.is_some() {
                "--probe"
            } else {
                "--lib"
            };
            let seen = self
                .modules
                .values()
                .filter_map(|(module, _)| module.path().file_name());
            let seen = seen
                .map(|name| name.to_string_lossy().into_owned())
                .collect();
            return Some(Error::NotMapped {
                flag,
                pattern: rule.text.clone(),
                seen,
            });
        };
        let narrowed = !self.files.is_empty() || !self.functions.is_empty();
        match (&rule.point, module.require_lines()) {
            (Some(point), _)
                if !narrowed || module.places(point).is_ok_and(|places| places.is_empty()) =>
            {
                Some(Error::NoMatch(module.explain_no_match(point)))
            }
            (_, Err(error)) if matches!(rule.scope, Scope::Usual) && !narrowed => {
                Some(Error::NoDebugInfo(error))
            }
            (_, Err(error)) => Some(Error::NoMatch(error)),
            (_, Ok(())) => explain_filter(module, self.functions.first(), self.files.first()),
        }
    }
}

/// The patterns that may match nothing. A lone one has matched, since something has.
fn doubted<'g>(patterns: &'g [Glob], used: &FxHashSet<String>) -> impl Iterator<Item = &'g Glob> {
    patterns
        .iter()
        .filter(|pattern| patterns.len() > 1 && !used.contains(pattern.as_str()))
}

/// Has the module explain the probe point that says the same as `--function` and `--file`.
fn explain_filter(module: &Module, function: Option<&Glob>, file: Option<&Glob>) -> Option<Error> {
    let [function, file] = [function, file].map(|pattern| pattern.map_or("*", Glob::as_str));
    let text = format!("process.statement({:?})", format!("{function}@{file}:*"));
    Some(
        match ProbePoint::parse(&text).map(|mut points| points.pop().map(|point| point.trigger)) {
            Ok(Some(Trigger::Code(point))) => Error::NoMatch(module.explain_no_match(&point)),
            Ok(_) => return None,
            Err(source) => Error::Point { text, source },
        },
    )
}

/// At one address a call comes first and a return last, with the rows of the line table between them.
fn firing_order(place: &Place) -> impl Ord + '_ {
    let (phase, rank) = match place.kind {
        PlaceKind::Call => (0, 0),
        PlaceKind::Inline => (1, 0),
        PlaceKind::Statement => (1, 1),
        PlaceKind::Mark(_) => (2, 0),
        PlaceKind::Return { .. } => (3, 0),
    };
    let function = place.function.as_deref();
    let nesting = std::iter::successors(function, |function| {
        Some(&*function.inlined_into.as_ref()?.0)
    })
    .count();
    (
        place.addr,
        phase,
        place.view,
        rank,
        nesting,
        place.line,
        function.map(|function| &function.name),
    )
}
