//! Takes the messages of agents, and writes the events and notes that they amount to.

use super::functions::{ProcessSources, ScriptFunction, ScriptFunctions};
use super::scope::{AskedFunction, LinesChoice, MainScript, ScriptScope, choose_lines};
use super::sites::{LinePosition, site_of};
use super::stack::ScriptStack;
use crate::base::Bytes;
use crate::dwarf::Module;
use crate::language::message::{AgentMessage, MessageKind, NOT_TRACED};
use crate::language::{Interpreter, is_shell_command};
use crate::probe::{ScriptBatch, ScriptFiles, ScriptRequest};
use crate::record::selection::{Selection, WhoseLines};
use crate::trace::context::{Context, Input};
use crate::trace::note::{Birth, Note, UncaughtError};
use crate::trace::raw::{Batch, STAMP, SiteId, TaskId};
use crate::trace::{BlockSink, RawHit, TraceWriter};
use crate::vars::{ScriptLanguage, Types, script_value};
use indexmap::IndexSet;
use rustc_hash::{FxHashMap, FxHashSet};
use std::cell::RefCell;
use std::path::Path;
use std::rc::Rc;

const OVERWRITTEN: &str = "the script's process wrote over its buffer of events";

/// A script can set a trace function in each of its threads, and be warned of each.
const MAX_WARNINGS: usize = 32;

/// What the threads of one interpreter share.
#[derive(Clone)]
struct ScriptProcess {
    interpreter: &'static dyn Interpreter,
    main: Option<MainScript>,
    /// The absolute path of each file, by the name that the interpreter has for it.
    paths: FxHashMap<String, String>,
    sources: ProcessSources,
}

struct ScriptTask {
    process: Rc<RefCell<ScriptProcess>>,
    stack: ScriptStack,
    /// The shell's lines that have read the environment, each with what it got.
    noted_variables: FxHashSet<Vec<u64>>,
}

/// What became of the scripts of a run.
#[derive(Default)]
pub struct ScriptReport {
    /// Some interpreter was to have its script traced.
    pub has_met_script: bool,
    pub has_traced_function: bool,
    pub warnings: Vec<String>,
}

pub struct ScriptRecorder<'o> {
    selection: &'o Selection,
    scope: ScriptScope,
    tasks: FxHashMap<TaskId, ScriptTask>,
    /// Those of the latest exec, about which the engine asks next.
    arguments: Vec<Bytes>,
    functions: ScriptFunctions,
    /// By all that makes up a site, as words.
    sites: FxHashMap<Vec<u64>, SiteId>,
    /// Reused for each look into `sites`.
    key: Vec<u64>,
    has_met_script: bool,
    warnings: IndexSet<String>,
}

/// Where events go.
pub struct ScriptEventSink<'w, S> {
    pub writer: &'w mut TraceWriter<S>,
    pub types: &'w Types,
    pub new_site_id: &'w mut dyn FnMut() -> SiteId,
}

impl<'o> ScriptRecorder<'o> {
    pub fn new(selection: &'o Selection) -> ScriptRecorder<'o> {
        ScriptRecorder {
            selection,
            scope: ScriptScope::new(selection),
            tasks: FxHashMap::default(),
            arguments: Vec::new(),
            functions: ScriptFunctions::default(),
            sites: FxHashMap::default(),
            key: Vec::new(),
            has_met_script: false,
            warnings: IndexSet::new(),
        }
    }

    /// `has_native_sites` says whether the selection has matched any native code.
    pub fn finish(mut self, has_native_sites: bool) -> ScriptReport {
        let has_matched = has_native_sites || !self.functions.is_empty();
        if self.has_met_script && !has_matched && self.scope.has_patterns() {
            let flags = self.selection.as_flags().join(" ");
            self.warn(format!(
                "no function of a script that ran matches {flags}; a library's code needs --file, \
                 and the interpreter's own --lines native"
            ));
        }
        ScriptReport {
            has_met_script: self.has_met_script,
            has_traced_function: !self.functions.is_empty(),
            warnings: self.warnings.into_iter().collect(),
        }
    }

    fn warn(&mut self, warning: String) {
        if self.warnings.len() < MAX_WARNINGS {
            self.warnings.insert(warning);
        }
    }

    /// Follows the lives of tasks. All notes may be passed.
    pub fn note(&mut self, task: TaskId, note: &Note) {
        match note {
            Note::Begin {
                parent: Some(parent),
                birth,
                ..
            } => self.inherit(task, *parent, *birth),
            Note::Begin {
                birth: Birth::Attached,
                ..
            } if self.selection.lines == WhoseLines::Script => self.warn(
                "a script's lines are traced only from its start, so a process that was running \
                 has its native lines; wait for the next run with --name"
                    .to_owned(),
            ),
            Note::Exec { context, .. } => {
                self.tasks.remove(&task);
                self.arguments.clone_from(&context.arguments);
                self.warn_if_dash(context);
            }
            Note::End { .. } => _ = self.tasks.remove(&task),
            _ => {}
        }
    }

    fn inherit(&mut self, task: TaskId, parent: TaskId, birth: Birth) {
        let Some(parent) = self.tasks.get(&parent) else {
            return;
        };
        let mut child = ScriptTask {
            process: parent.process.clone(),
            stack: ScriptStack::default(),
            noted_variables: FxHashSet::default(),
        };
        if birth == Birth::Fork {
            child.process = Rc::new(RefCell::new(parent.process.borrow().clone()));
            child.stack = parent.stack.clone();
        }
        self.tasks.insert(task, child);
    }

    /// dash has no hook, and exports no symbols through which an agent could follow it.
    fn warn_if_dash(&mut self, context: &Context) {
        if context.program.as_path().ends_with("dash")
            && !is_shell_command(ScriptLanguage::Shell, &context.arguments)
            && self.selection.lines != WhoseLines::Native
            && (!self.selection.without_usual || self.selection.scripts.is_some())
        {
            self.warn(format!(
                "the lines of a script that {} runs cannot be traced, so the trace has only the \
                 programs that it starts and its inputs; run the script with bash to get its lines",
                context.program
            ));
        }
    }

    /// Answers `Observer::script_request`.
    pub fn request(
        &mut self,
        task: TaskId,
        interpreter: &'static dyn Interpreter,
        program: &Module,
    ) -> Option<ScriptRequest> {
        match choose_lines(self.selection, interpreter, program, &self.arguments) {
            LinesChoice::Script => {}
            LinesChoice::Native => return None,
            LinesChoice::NativeForDebugInfo => {
                self.warn(format!(
                    "{} has debug info, so its own C code is traced; --lines script traces the \
                     script's lines",
                    program.path().display()
                ));
                return None;
            }
        }
        self.begin_script(task, interpreter);
        let values = self.selection.vars.depth();
        Some(ScriptRequest { values })
    }

    pub(super) fn begin_script(&mut self, task: TaskId, interpreter: &'static dyn Interpreter) {
        self.has_met_script = true;
        let process = ScriptProcess {
            interpreter,
            main: None,
            paths: FxHashMap::default(),
            sources: ProcessSources::default(),
        };
        let state = ScriptTask {
            process: Rc::new(RefCell::new(process)),
            stack: ScriptStack::default(),
            noted_variables: FxHashSet::default(),
        };
        self.tasks.insert(task, state);
    }

    /// Answers `Observer::script_messages`.
    pub fn messages(
        &mut self,
        task: TaskId,
        batch: ScriptBatch,
        files: &mut dyn ScriptFiles,
        mut output: ScriptEventSink<impl BlockSink>,
    ) -> u32 {
        let Some(mut state) = self.tasks.remove(&task) else {
            return NOT_TRACED;
        };
        let ScriptBatch {
            mut words,
            timebase,
        } = batch;
        let mut reply = NOT_TRACED;
        let mut needs_stamp = true;
        while let Some(message) = AgentMessage::take(&mut words) {
            if needs_stamp && message.kind != MessageKind::Function {
                let words = &[u64::from(STAMP), message.ticks];
                output.writer.append(task, &mut Batch { words, timebase });
                needs_stamp = self.selection.exact_time;
            }
            let note = match message.kind {
                MessageKind::Function => {
                    reply = self.judge_function(&state, &message, files);
                    None
                }
                MessageKind::Getenv => state.input_of(&message).map(Note::Input),
                MessageKind::Uncaught => self.error_of(&state, &message).map(Note::Uncaught),
                MessageKind::Gap => Some(self.gap(&text_of(message.strings().first()))),
                _ if message.function != NOT_TRACED
                    && self.functions.get(message.function).is_none() =>
                {
                    Some(self.gap(OVERWRITTEN))
                }
                _ => {
                    self.write_event(task, &mut state.stack, message, &mut output);
                    None
                }
            };
            if let Some(note) = note {
                output.writer.note(task, 0, note);
            }
        }
        if !words.is_empty() {
            let gap = self.gap(OVERWRITTEN);
            output.writer.note(task, 0, gap);
        }
        self.tasks.insert(task, state);
        reply
    }

    fn gap(&mut self, reason: &str) -> Note {
        self.warn(reason.to_owned());
        let reason = reason.to_owned();
        Note::Gap { lost: 0, reason }
    }

    /// Returns the function's id, or `NOT_TRACED`.
    fn judge_function(
        &mut self,
        state: &ScriptTask,
        message: &AgentMessage,
        files: &mut dyn ScriptFiles,
    ) -> u32 {
        let process = &mut *state.process.borrow_mut();
        let interpreter = process.interpreter;
        let strings = message.strings();
        let file = text_of(strings.first());
        let mut asked = AskedFunction {
            is_made_up: interpreter.is_made_up(&file),
            file,
            name: text_of(strings.get(1)),
            line: message.line,
        };
        if !asked.is_made_up {
            asked.file = process.absolute_path(asked.file, files);
        }
        if process.main.is_none() && message.part != 0 {
            process.main = Some(MainScript::new(interpreter, &asked, files));
        }
        if !self
            .scope
            .takes_file(interpreter, process.main.as_ref(), &asked)
        {
            return NOT_TRACED;
        }
        let source = self
            .functions
            .source_of(interpreter, &asked, &mut process.sources, files);
        if asked.name.is_empty() {
            let definition = source.line(asked.line);
            let name = definition.and_then(|line| interpreter.function_name(line));
            asked.name = name.unwrap_or_else(|| "<anonymous>".to_owned());
        }
        if !self.scope.takes_function(&asked) {
            return NOT_TRACED;
        }
        self.functions.add(ScriptFunction {
            interpreter,
            source,
            name: asked.name.into(),
            line: asked.line,
        })
    }

    fn write_event(
        &mut self,
        task: TaskId,
        stack: &mut ScriptStack,
        mut event: AgentMessage,
        output: &mut ScriptEventSink<impl BlockSink>,
    ) {
        let frame = if event.function != NOT_TRACED {
            stack.enter(&event)
        } else if let Some(innermost) = stack.innermost_mut() {
            (event.function, event.line) = (innermost.function, innermost.line);
            innermost
        } else {
            // An error that has come through no traced code has no place in the trace.
            return;
        };
        let Some(function) = self.functions.get(event.function) else {
            return;
        };
        let mut at = LinePosition {
            line: event.line,
            order: event.line,
            part: event.part,
        };
        if event.kind == MessageKind::Statement {
            frame.place_statement(function, &mut at);
        }

        self.key.clear();
        self.key.extend([
            u64::from(event.function) << 32 | u64::from(at.line),
            (event.kind as u64) << 32 | u64::from(at.part),
        ]);
        self.key.extend_from_slice(event.string_words());
        let site = match self.sites.get(&self.key) {
            Some(&site) => site,
            None => {
                let id = (output.new_site_id)();
                let site = site_of(event.function, function, at, &event);
                let source = &function.source;
                output
                    .writer
                    .keep_source(&source.path, &source.path, || source.text());
                output.writer.define_site(id, &site, output.types, false);
                self.sites.insert(self.key.clone(), id);
                id
            }
        };
        let hit = RawHit {
            site,
            frame: stack.address(),
            capture: event.capture,
        };
        output.writer.hit(task, hit);
        if event.kind == MessageKind::Return {
            stack.leave();
        }
    }

    fn error_of(&self, state: &ScriptTask, message: &AgentMessage) -> Option<Box<UncaughtError>> {
        let (id, line) = match message.function {
            NOT_TRACED => state.stack.innermost().map(|it| (it.function, it.line))?,
            id => (id, message.line),
        };
        let function = self.functions.get(id)?;
        let language = function.interpreter.language();
        let error = script_value(language, message.capture);
        Some(Box::new(UncaughtError {
            language,
            function: function.name.to_string(),
            file: function.source.path.to_string(),
            line,
            error: function.interpreter.describe_error(&error),
        }))
    }
}

impl ScriptProcess {
    /// A script that has changed its directory still knows its files by their old relative paths.
    fn absolute_path(&mut self, file: String, files: &dyn ScriptFiles) -> String {
        let resolve = |file: &String| files.absolute(Path::new(file)).to_string_lossy().into();
        self.paths.entry(file).or_insert_with_key(resolve).clone()
    }
}

impl ScriptTask {
    /// A shell's line that names a variable of the environment is an input only the first time, since
    /// the variable is among its values each time.
    fn input_of(&mut self, message: &AgentMessage) -> Option<Input> {
        if self.process.borrow().interpreter.language() == ScriptLanguage::Shell {
            let frame = self.stack.innermost()?;
            let mut key = vec![u64::from(frame.function), u64::from(frame.line)];
            key.extend_from_slice(message.string_words());
            if !self.noted_variables.insert(key) {
                return None;
            }
        }
        let strings = message.strings();
        Some(Input {
            hash: message.capture.first().copied(),
            ..Input::getenv(strings.first()?, strings.get(1).map(Vec::as_slice))
        })
    }
}

fn text_of(bytes: Option<&Vec<u8>>) -> String {
    String::from_utf8_lossy(bytes.map_or(&[], Vec::as_slice)).into_owned()
}
