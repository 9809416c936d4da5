//! The programs and libraries that the runs have loaded, and whether any has debug info.

use super::survey::TraceSurvey;
use crate::attach::context::capture;
use crate::base::base_name;
use crate::dwarf::{Loader, Module, is_runtime_name};
use crate::probe::build_id;
use crate::record::RecorderSettings;
use crate::trace::context::Confinement;
use indexmap::IndexMap;
use std::path::Path;
use std::sync::Arc;

pub struct LoadedModules {
    /// Only what is on this machine counts, so it downloads nothing.
    loader: Loader,
    our_confinement: Option<Confinement>,
    /// By path and build id, whether it may have lines. That is looked up when it is first asked for.
    modules: IndexMap<(String, Option<String>), Option<bool>>,
    /// Some process may have seen other files than we do.
    has_other_namespaces: bool,
}

impl LoadedModules {
    pub fn new(settings: &RecorderSettings) -> LoadedModules {
        let loader = settings.loader();
        loader.go_offline();
        LoadedModules {
            loader,
            our_confinement: capture(std::process::id() as i32).confinement,
            modules: IndexMap::new(),
            has_other_namespaces: false,
        }
    }

    pub fn add(&mut self, survey: &TraceSurvey) {
        for module in &survey.modules {
            self.modules.entry(module.clone()).or_default();
        }
        let ours = self.our_confinement.as_ref().map(|it| &it.namespaces);
        for program in &survey.programs {
            let theirs = program.context.confinement.as_ref();
            self.has_other_namespaces |= theirs.map(|it| &it.namespaces) != ours;
        }
    }

    /// False only if it is certain that none but the runtime libraries has debug info.
    pub fn may_have_own_lines(&mut self) -> bool {
        if self.has_other_namespaces {
            return true;
        }
        for ((path, id), may_have_lines) in &mut self.modules {
            if is_runtime_name(base_name(path)) {
                continue;
            }
            let look_up = || match self.loader.open(Path::new(path)) {
                Ok(module) if id.is_some() && build_id(&module) == *id => module.has_debug_file(),
                // The file that was loaded may be gone.
                _ => true,
            };
            if *may_have_lines.get_or_insert_with(look_up) {
                return true;
            }
        }
        false
    }

    /// The file that is at this path now.
    pub fn open(&self, path: &Path) -> Option<Arc<Module>> {
        self.loader.open(path).ok()
    }
}
