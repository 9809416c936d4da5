//! A trace seen from outside: which programs ran, what they were given and asked for, and how they
//! ended.

use super::files::FileTable;
use crate::base::Bytes;
use crate::matcher::Glob;
use crate::trace::context::{Context, FileKind, Input};
use crate::trace::note::{Birth, Ending, Note};
use crate::trace::{StreamItem, Trace};
use indexmap::IndexSet;
use rustc_hash::FxHashMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

/// Each run's survey stays in memory. What a program needs from outside it mostly asks for early.
const MAX_INPUTS: usize = 100_000;
/// Each of these files is read after every run.
const MAX_WRITTEN: usize = 256;

/// One exec, with the threads and forked children that go on running its program.
#[derive(Clone, Default)]
pub struct StartedProgram {
    pub context: Context,
    /// The index of the program that started it, if that was traced.
    pub parent: Option<usize>,
    /// It was found running, so its context has what it did to itself.
    pub attached: bool,
    /// That of its process, whatever that went on to run.
    pub ending: Option<Ending>,
    /// Its process went on to another program, as `env` and `nice` do.
    pub is_wrapper: bool,
    pub has_children: bool,
}

impl StartedProgram {
    /// What `--name` would catch it by.
    pub fn name(&self) -> &OsStr {
        let context = &self.context;
        let path = context.invoked_as.as_ref().unwrap_or(&context.program);
        path.as_path().file_name().unwrap_or_default()
    }

    /// The file name of the ELF file that runs; for a script, that of its interpreter.
    pub fn file_name(&self) -> Bytes {
        let name = self.context.program.as_path().file_name();
        name.unwrap_or_default().to_owned().into()
    }

    /// Whether it does nothing but start another program, so that what that is given is not its work.
    pub fn only_passes_on(&self) -> bool {
        let context = &self.context;
        let mut later_arguments = context.arguments.iter().skip(1);
        let is_script = self.name() != self.file_name().as_os_str()
            && later_arguments.any(|word| Some(word) == context.invoked_as.as_ref());
        self.is_wrapper && !self.has_children && !is_script
    }

    /// Whether it ran the command line in its arguments, as `sh -c` does, and ended with an exec.
    pub fn is_shell_line(&self) -> bool {
        let flags = self.context.arguments.get(1);
        self.is_wrapper && flags.is_some_and(|it| it.starts_with(b"-") && it.contains(&b'c'))
    }

    /// Whether `--name` would catch it by this name, which may be a path.
    pub fn goes_by(&self, name: &OsStr) -> bool {
        let name = Path::new(name).file_name().unwrap_or_default();
        let pattern = Glob::new(&name.to_string_lossy());
        let own_names = [
            Some(self.name()),
            self.context.program.as_path().file_name(),
        ];
        own_names
            .into_iter()
            .flatten()
            .any(|own| pattern.matches(&own.to_string_lossy()))
    }
}

pub struct SurveyedInput {
    /// The index of the program that asked.
    pub program: usize,
    pub input: Input,
}

/// What a run read from a piped stdin, or wrote to stdout or stderr.
#[derive(Default)]
pub struct NotedStream {
    pub bytes: Vec<u8>,
    pub is_cut: bool,
}

#[derive(Default)]
pub struct TraceSurvey {
    /// In the order of their starts.
    pub programs: Vec<StartedProgram>,
    /// In time order.
    pub inputs: Vec<SurveyedInput>,
    pub files: FileTable,
    /// The path and the build id of each program and library.
    pub modules: IndexSet<(String, Option<String>)>,
    /// By their numbers.
    pub streams: [NotedStream; 3],
    /// What a guard has kept the run from changing.
    pub refused: Vec<Bytes>,
}

/// The program that a task runs.
#[derive(Clone, Copy)]
struct Running {
    program: usize,
    /// The program was started in the task's own process, and not in one that forked it.
    is_own: bool,
}

impl TraceSurvey {
    pub fn of(trace: &Trace) -> TraceSurvey {
        TraceSurvey::read(trace, None)
    }

    /// Of one program and its descendants. `root` is its index in the survey of the whole trace.
    pub fn of_tree(trace: &Trace, root: usize) -> TraceSurvey {
        TraceSurvey::read(trace, Some(root))
    }

    fn read(trace: &Trace, root: Option<usize>) -> TraceSurvey {
        let mut survey = TraceSurvey::default();
        let mut execs = 0;
        let mut mounts = Vec::new();
        let mut by_task = FxHashMap::<_, Running>::default();
        let mut items = trace.merged(trace.tasks());
        while let Some((stream, item)) = items.next() {
            let StreamItem::Note(note) = item else {
                continue;
            };
            let task = stream.task();
            let running = by_task.get(&task.id).copied();
            match note {
                Note::Begin {
                    parent: Some(parent),
                    birth,
                    ..
                } => {
                    if let Some(mut inherited) = by_task.get(parent).copied() {
                        survey.programs[inherited.program].has_children |= *birth == Birth::Fork;
                        inherited.is_own &= *birth == Birth::Thread;
                        by_task.insert(task.id, inherited);
                    }
                }
                Note::Exec { context, .. } => {
                    execs += 1;
                    if !context.mounts.is_empty() {
                        mounts.clone_from(&context.mounts);
                    }
                    if running.is_none() && root.is_some_and(|root| root + 1 != execs) {
                        continue;
                    }
                    if let Some(previous) = running
                        && previous.is_own
                    {
                        survey.programs[previous.program].is_wrapper = true;
                    }
                    let program = survey.programs.len();
                    by_task.insert(
                        task.id,
                        Running {
                            program,
                            is_own: true,
                        },
                    );
                    survey.programs.push(StartedProgram {
                        context: Context {
                            mounts: mounts.clone(),
                            ..Context::clone(context)
                        },
                        parent: running.map(|previous| previous.program),
                        attached: task.birth == Birth::Attached && running.is_none(),
                        ending: task.ending(),
                        is_wrapper: false,
                        has_children: false,
                    });
                }
                _ => {
                    if let Some(Running { program, .. }) = running {
                        survey.add(note, program);
                    }
                }
            }
        }
        survey
    }

    /// Adds a note of the program with this index.
    fn add(&mut self, note: &Note, program: usize) {
        let context = &self.programs[program].context;
        match note {
            Note::Input(input) => {
                // A failure may be what ends a long run.
                let is_unusual = input.errno.is_some_and(|errno| errno != libc::ENOENT);
                let room = if is_unusual {
                    2 * MAX_INPUTS
                } else {
                    MAX_INPUTS
                };
                if self.inputs.len() < room && !input.is_retry() {
                    self.files.add_input(input, program, context);
                    let input = input.clone();
                    self.inputs.push(SurveyedInput { program, input });
                }
            }
            Note::Load { path, build_id, .. } => {
                self.modules.insert((path.clone(), build_id.clone()));
                if let Some(build_id) = build_id
                    && path.as_bytes() == &context.program[..]
                {
                    let path = context.program_inside_root();
                    self.files.add_program(path, build_id, program);
                }
            }
            Note::File(file) => self.files.add_kept(file, program),
            Note::Changed {
                subject,
                was_refused: true,
            } => self.refused.push(subject.clone()),
            Note::Changed { subject, .. } => _ = self.files.changed.insert(subject.clone()),
            Note::Stream {
                number,
                bytes,
                is_last,
            } => {
                if let Some(stream) = self.streams.get_mut(*number as usize) {
                    stream.bytes.extend(&bytes[..]);
                    stream.is_cut |= is_last;
                }
            }
            _ => {}
        }
    }

    /// The name of the program with this index, as a report shows it.
    pub fn name_of(&self, program: usize) -> String {
        Bytes::from(self.programs[program].name().to_owned()).to_string()
    }

    /// The inputs of all programs.
    pub fn inputs(&self) -> impl Iterator<Item = &Input> {
        self.inputs.iter().map(|surveyed| &surveyed.input)
    }

    /// For each program, whether it or one of its ancestors satisfies `is_root`.
    pub fn membership(&self, is_root: impl Fn(&StartedProgram) -> bool) -> Vec<bool> {
        let mut is_member = Vec::new();
        for program in &self.programs {
            // A parent starts before its children.
            let is_descendant = program.parent.is_some_and(|parent| is_member[parent]);
            is_member.push(is_descendant || is_root(program));
        }
        is_member
    }

    /// The contexts of the programs that satisfy `is_root`, and of their descendants.
    pub fn tree(&self, is_root: impl Fn(&StartedProgram) -> bool) -> Vec<&Context> {
        let mut contexts = Vec::new();
        for (program, is_member) in self.programs.iter().zip(self.membership(is_root)) {
            if is_member {
                contexts.push(&program.context);
            }
        }
        contexts
    }

    /// The files that the run was given for its output or created, in the order in which it came to
    /// them.
    pub fn written_files(&self) -> Vec<PathBuf> {
        let mut paths = IndexSet::new();
        for given in self.programs.iter().flat_map(|it| &it.context.descriptors) {
            if given.kind == FileKind::File && !given.is_read_only() {
                paths.insert(given.path.as_path().to_owned());
            }
        }
        for SurveyedInput { program, input } in &self.inputs {
            if input.creates_file() {
                let directory = self.programs[*program].context.directory.clone();
                paths.insert(
                    directory
                        .unwrap_or_default()
                        .as_path()
                        .join(input.name.as_path()),
                );
            }
        }
        paths.into_iter().take(MAX_WRITTEN).collect()
    }
}
