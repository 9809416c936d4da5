//! Says at which statement of the program's own source a step stands.

use super::code::CodeLine;
use super::task::{Step, TaskRun};
use crate::base::escaped;
use crate::diff::report::model::SourceLocation;

/// Optimised code has instructions without a line. They count as part of one of this many before.
const MAX_STEPS_WITHOUT_LINE: Step = 16;
/// A finding lists no more callers.
const MAX_STACK: usize = 64;

#[derive(Clone, Copy)]
pub struct OwnStatement<'a> {
    pub line: CodeLine<'a>,
    /// The step itself, or the call under which it ran.
    pub step: Step,
    /// The function of a library that the statement called, if the step is within that.
    pub callee: Option<&'a str>,
}

impl<'a> OwnStatement<'a> {
    /// `None` if no frame of the step has own lines.
    pub fn of(task: &TaskRun<'a>, mut step: Step) -> Option<OwnStatement<'a>> {
        let mut callee = None;
        loop {
            if let Some(line) = own_line(task, step) {
                return Some(OwnStatement { line, step, callee });
            }
            step = task.caller(step)?;
            callee = Some(task.code.function_of(task.instruction(step + 1)));
        }
    }

    pub fn is_same_line(&self, other: &OwnStatement) -> bool {
        let (own, other) = (self.line, other.line);
        own.number == other.number && own.function == other.function
    }

    pub fn location(&self, task: &TaskRun) -> SourceLocation {
        let module = &task.code.module_of(task.instruction(self.step)).module;
        location_of(self.line, &module.path)
    }

    /// The program's own functions, innermost first.
    pub fn stack(&self, task: &TaskRun) -> Vec<String> {
        let mut names = Vec::new();
        for step in std::iter::successors(Some(self.step), |&step| task.caller(step)) {
            let lines = task.code.lines_of(task.instruction(step));
            names.extend(
                lines
                    .filter(CodeLine::is_own)
                    .map(|it| escaped(it.function)),
            );
            if names.len() >= MAX_STACK {
                break;
            }
        }
        names
    }
}

pub fn location_of(line: CodeLine, module: &str) -> SourceLocation {
    SourceLocation {
        language: None,
        module: escaped(module),
        function: escaped(line.function),
        file: line
            .file
            .map(|file| escaped(&file.path))
            .unwrap_or_default(),
        line: line.number,
        source: line.text().map(shown_source),
    }
}

pub fn shown_source(text: &str) -> String {
    escaped(&text.trim().replace('\t', " "))
}

/// The innermost own line of a step, within its frame.
fn own_line<'a>(task: &TaskRun<'a>, step: Step) -> Option<CodeLine<'a>> {
    let code = task.code;
    for earlier in (step.saturating_sub(MAX_STEPS_WITHOUT_LINE)..=step).rev() {
        if task.caller(earlier) != task.caller(step) {
            return None;
        }
        let instruction = task.instruction(earlier);
        let is_own_file = |it: &CodeLine| it.file.is_some_and(|file| !file.is_standard);
        let line = code.lines_of(instruction).find(is_own_file)?;
        if line.is_own() {
            return Some(line);
        }
    }
    None
}
