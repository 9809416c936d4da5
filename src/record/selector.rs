//! Which places of which modules a `Selection` means.
//!
//! The selector also remembers what has matched where, so that `unmatched` can explain the rest.

use super::error::Error;
use super::rule::SelectionRule;
use super::selection::Selection;
use crate::dwarf::{self, Loader, Module, Place, StatementSurvey};
use crate::matcher::{CodePoint, CodeScope, Glob};
use crate::probe::Process;
use indexmap::IndexMap;
use std::path::PathBuf;
use std::sync::Arc;

/// Tells modules apart. The loader keeps each at one address for as long as we hold it.
type ModuleAddress = usize;

fn address_of(module: &Arc<Module>) -> ModuleAddress {
    Arc::as_ptr(module) as usize
}

/// A module, and the rules that apply to it in some process. Equal choices have the same places.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct RuleChoice {
    module: ModuleAddress,
    rules: Vec<usize>,
}

impl RuleChoice {
    /// The choice of nothing in the same module.
    pub fn without_rules(mut self) -> RuleChoice {
        self.rules.clear();
        self
    }
}

struct SeenModule {
    module: Arc<Module>,
    is_program: bool,
}

/// The places of one rule in one module, looked up before the target started.
struct PreparedPlaces {
    module: Arc<Module>,
    rule: usize,
    places: Vec<Place>,
}

/// The value of one `--file` or `--function`.
pub struct FilterPattern {
    pub glob: Glob,
    /// A selected place has matched it. To learn whether any other matches at all takes a search of
    /// its own.
    pub is_used: bool,
}

pub struct Selector {
    pub rules: Vec<SelectionRule>,
    pub files: Vec<FilterPattern>,
    pub functions: Vec<FilterPattern>,
    pub excluded: Vec<FilterPattern>,
    /// All that have been chosen from.
    modules: IndexMap<ModuleAddress, SeenModule>,
    prepared: Vec<PreparedPlaces>,
    /// If not, each rule means all statements of its modules.
    is_narrow: bool,
    warnings: Vec<String>,
}

impl Selector {
    pub fn new(selection: &Selection, loader: &Loader) -> Result<Selector, Error> {
        let pattern = |text: &String| FilterPattern {
            glob: Glob::new(text),
            is_used: false,
        };
        Ok(Selector {
            rules: SelectionRule::all_of(selection, loader)?,
            files: selection.files.iter().map(pattern).collect(),
            functions: selection.functions.iter().map(pattern).collect(),
            excluded: selection.excluded.iter().map(pattern).collect(),
            modules: IndexMap::new(),
            prepared: Vec::new(),
            is_narrow: selection.is_narrow(),
            warnings: Vec::new(),
        })
    }

    /// Finds the rules that apply to a module which `process` maps.
    pub fn choose(&mut self, process: &Process, module: &Arc<Module>) -> RuleChoice {
        let is_program = module.path() == process.program || !module.is_library();
        self.modules
            .entry(address_of(module))
            .or_insert_with(|| SeenModule {
                module: module.clone(),
                is_program,
            });
        let mut rules = Vec::from_iter(0..self.rules.len());
        rules.retain(|&index| self.rules[index].applies(process, module, is_program));
        RuleChoice {
            module: address_of(module),
            rules,
        }
    }

    /// Looks a module's places up now, to judge them, and keeps them for `places`. If the target is
    /// not expected to map the module, only the rules that name it apply.
    pub fn prepare(&mut self, process: &Process, module: &Arc<Module>, is_expected: bool) {
        for rule in self.choose(process, module).rules {
            if !is_expected && self.rules[rule].file().is_none() {
                continue;
            }
            if self.is_narrow {
                let places = self.apply(rule, module);
                module.fetch_sources(&places);
                let module = module.clone();
                self.prepared.push(PreparedPlaces {
                    module,
                    rule,
                    places,
                });
            } else {
                module.fetch_surveyed_sources(&self.apply_to_all(rule, module));
            }
        }
    }

    /// Where the statements of a choice are, if the selection is not narrow.
    pub fn survey(&mut self, choice: &RuleChoice) -> Arc<StatementSurvey> {
        let module = self.modules[&choice.module].module.clone();
        let mut survey = Arc::<StatementSurvey>::default();
        for &rule in &choice.rules {
            survey = self.apply_to_all(rule, &module);
        }
        let functions = survey.functions.len();
        tracing::debug!(module = ?module.path(), functions, "selected");
        survey
    }

    /// Applies a rule that means every statement.
    fn apply_to_all(&mut self, rule: usize, module: &Arc<Module>) -> Arc<StatementSurvey> {
        let survey = self.warn_of_failure(module, module.survey());
        self.rules[rule].has_matched |= !survey.functions.is_empty();
        self.rules[rule].modules.push(module.clone());
        survey
    }

    fn warn_of_failure<T: Default>(
        &mut self,
        module: &Module,
        found: Result<T, dwarf::Error>,
    ) -> T {
        // A module without debug info is the usual case, and is spoken of only if nothing matches.
        if let Err(error) = &found
            && module.require_lines().is_ok()
        {
            self.warnings.push(error.to_string());
        }
        found.unwrap_or_default()
    }

    /// The places of a choice, in firing order, if the selection is narrow.
    pub fn places(&mut self, choice: &RuleChoice) -> Vec<Place> {
        let module = self.modules[&choice.module].module.clone();
        let Some((&first, others)) = choice.rules.split_first() else {
            return Vec::new();
        };
        let mut places = self.apply(first, &module);
        for &rule in others {
            places.extend(self.apply(rule, &module));
        }
        if !others.is_empty() {
            // Two rules may find the same place.
            places.sort_by(|a, b| full_order(a).cmp(&full_order(b)));
            places.dedup_by(|a, b| full_order(a) == full_order(b));
        }
        tracing::debug!(module = ?module.path(), places = places.len(), "selected");
        places
    }

    fn apply(&mut self, rule: usize, module: &Arc<Module>) -> Vec<Place> {
        let is_this = |it: &PreparedPlaces| it.rule == rule && Arc::ptr_eq(&it.module, module);
        let found = match self.prepared.iter().position(is_this) {
            Some(index) => Ok(self.prepared.swap_remove(index).places),
            None => self.look_up(module, self.rules[rule].point.as_ref()),
        };
        let mut places = self.warn_of_failure(module, found);
        for pattern in &mut self.functions {
            pattern.is_used |= places
                .iter()
                .any(|place| is_in_function(place, &pattern.glob));
        }
        for pattern in &mut self.files {
            pattern.is_used |= places.iter().any(|place| is_in_file(place, &pattern.glob));
        }
        self.rules[rule].has_matched |= !places.is_empty();
        self.rules[rule].modules.push(module.clone());
        // `prepare` hands on what is left, so its patterns stay used after a `restart`.
        for pattern in &mut self.excluded {
            let scope = CodeScope {
                excluded: vec![pattern.glob.clone()],
                ..CodeScope::default()
            };
            let before = places.len();
            places.retain(|place| {
                let file = place.file.as_ref().map_or("", |file| &file.path);
                !scope.excludes(file, place.function.as_ref().map_or("", |it| &it.name))
            });
            pattern.is_used |= places.len() < before;
        }
        places
    }

    fn look_up(
        &self,
        module: &Module,
        point: Option<&CodePoint>,
    ) -> Result<Vec<Place>, dwarf::Error> {
        let files: Vec<Glob> = self.files.iter().map(|it| it.glob.clone()).collect();
        let functions: Vec<Glob> = self.functions.iter().map(|it| it.glob.clone()).collect();
        let Some(point) = point else {
            return module.statements(&files, &functions);
        };
        let mut places = module.places(point)?;
        if !files.is_empty() {
            places.retain(|place| files.iter().any(|glob| is_in_file(place, glob)));
        }
        if !functions.is_empty() {
            places.retain(|place| functions.iter().any(|glob| is_in_function(place, glob)));
        }
        Ok(places)
    }

    /// All the modules that have been chosen from.
    pub fn modules(&self) -> impl Iterator<Item = &Arc<Module>> {
        self.modules.values().map(|seen| &seen.module)
    }

    /// Whether the module was the program of a process when it was first seen.
    pub fn is_program(&self, module: &Arc<Module>) -> bool {
        self.modules
            .get(&address_of(module))
            .is_some_and(|seen| seen.is_program)
    }

    /// Whether the engine has offered the program of any process.
    pub fn has_met_program(&self) -> bool {
        self.modules.values().any(|seen| seen.is_program)
    }

    /// The files that flags name outright, whether or not the program is linked with them.
    pub fn named_files(&self) -> Vec<PathBuf> {
        let names = self.rules.iter().filter_map(SelectionRule::file);
        names.flat_map(|name| name.files.iter().cloned()).collect()
    }

    /// What went wrong in reading debug info. A module gives each of its warnings only once.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = self.warnings.clone();
        for module in self.modules() {
            warnings.extend(module.take_warnings());
        }
        warnings
    }

    /// Forgets what has matched, as the target may map other files than those that were prepared.
    pub fn restart(&mut self) {
        self.warnings = self.warnings();
        self.modules.clear();
        for pattern in self.files.iter_mut().chain(&mut self.functions) {
            pattern.is_used = false;
        }
        for rule in &mut self.rules {
            rule.has_matched = false;
            rule.modules.clear();
        }
    }
}

fn is_in_file(place: &Place, glob: &Glob) -> bool {
    place
        .file
        .as_ref()
        .is_some_and(|file| glob.matches_path(&file.path))
}

fn is_in_function(place: &Place, glob: &Glob) -> bool {
    place
        .function
        .as_ref()
        .is_some_and(|function| glob.matches_function(&function.name))
}

/// The firing order, with its ties broken so that only equal places are equal in it. An outer
/// function comes before one that is inlined into it.
fn full_order(place: &Place) -> impl Ord + '_ {
    let function = place.function.as_deref();
    let inline_depth =
        std::iter::successors(function, |inner| Some(&*inner.inlined_into.as_ref()?.0)).count();
    let name = function.map(|function| &function.name);
    (place.firing_order(), inline_depth, place.line, name)
}
