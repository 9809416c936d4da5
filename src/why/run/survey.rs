//! A trace seen from outside: which programs ran, what they were given and asked for, and how they ended.

use crate::trace::context::{Context, FileKind, Input};
use crate::trace::note::{Birth, Ending, Note};
use crate::trace::{Item, Trace};
use indexmap::IndexSet;
use rustc_hash::FxHashMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

/// What a program needs from its surroundings it mostly asks for early.
const MAX_INPUTS: usize = 100_000;
const MAX_WRITTEN: usize = 256;

/// One exec, with the threads and forked children that go on running its program.
#[derive(Clone)]
pub struct Program {
    pub context: Context,
    /// It was found running, so its context has what it did to itself.
    pub attached: bool,
    /// That of its process, whatever that went on to run.
    pub ending: Option<Ending>,
    /// Its process went on to another program, as `env` and `nice` do.
    pub is_wrapper: bool,
}

impl Program {
    /// What `--name` would catch it by.
    pub fn name(&self) -> &OsStr {
        let path = self
            .context
            .invoked_as
            .as_ref()
            .unwrap_or(&self.context.program);
        path.as_path().file_name().unwrap_or_default()
    }

    /// `name` may be a path.
    pub fn goes_by(&self, name: &OsStr) -> bool {
        let name = Path::new(name).file_name();
        name == Some(self.name()) || name == self.context.program.as_path().file_name()
    }
}

#[derive(Default)]
pub struct Survey {
    /// In the order of their starts.
    pub programs: Vec<Program>,
    /// In time order, each with the index of the program that asked.
    pub inputs: Vec<(usize, Input)>,
    /// The path and build-id of each module.
    pub modules: IndexSet<(String, Option<String>)>,
}

impl Survey {
    pub fn of(trace: &Trace) -> Survey {
        let mut survey = Survey::default();
        // For each task its program, and whether that was started in the task's own process.
        let mut running = FxHashMap::default();
        let mut items = trace.merged(trace.tasks());
        while let Some((stream, item)) = items.next() {
            let (task, Item::Note(note)) = (stream.task(), item) else {
                continue;
            };
            match (note, running.get(&task.id).copied()) {
                (
                    Note::Begin {
                        parent: Some(parent),
                        birth,
                        ..
                    },
                    _,
                ) => {
                    if let Some(&(program, is_own)) = running.get(parent) {
                        running.insert(task.id, (program, is_own && *birth == Birth::Thread));
                    }
                }
                (Note::Exec { context, .. }, before) => {
                    if let Some((program, true)) = before {
                        let wrapper: &mut Program = &mut survey.programs[program];
                        wrapper.is_wrapper = true;
                    }
                    running.insert(task.id, (survey.programs.len(), true));
                    survey.programs.push(Program {
                        context: Context::clone(context),
                        attached: task.birth == Birth::Attached && before.is_none(),
                        ending: task.ending(),
                        is_wrapper: false,
                    });
                }
                (Note::Input(input), Some((program, _))) if survey.inputs.len() < MAX_INPUTS => {
                    survey.inputs.push((program, input.clone()));
                }
                (Note::Load { path, build_id, .. }, _) => {
                    survey.modules.insert((path.clone(), build_id.clone()));
                }
                _ => {}
            }
        }
        survey
    }

    pub fn inputs(&self) -> impl Iterator<Item = &Input> {
        self.inputs.iter().map(|(_, input)| input)
    }

    /// The files that it created or was given for its output, in the order in which it came to them.
    pub fn written_files(&self) -> Vec<PathBuf> {
        let descriptors = self
            .programs
            .iter()
            .flat_map(|program| &program.context.descriptors);
        let given = descriptors
            .filter(|given| given.kind == FileKind::File && given.flags & libc::O_ACCMODE != 0);
        let mut paths: IndexSet<PathBuf> =
            given.map(|given| given.path.as_path().to_owned()).collect();
        for (program, input) in &self.inputs {
            if input.creates_file() {
                let directory = self.programs[*program].context.directory.as_ref();
                paths.insert(
                    directory
                        .map_or(Path::new(""), |path| path.as_path())
                        .join(input.name.as_path()),
                );
            }
        }
        paths.into_iter().take(MAX_WRITTEN).collect()
    }
}
