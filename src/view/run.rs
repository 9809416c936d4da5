//! Where one run stands, and what is shown of that.

use crate::show::{StackFrame, describe_note, frames_at, shown_variables};
use crate::trace::raw::TaskId;
use crate::trace::{
    EventKind, EventPosition, FrameStart, LastSeen, Probe, RecordedTask, SourceText, Trace,
};
use crate::vars::{Role, Value};

pub struct NamedTrace<'t> {
    pub name: String,
    pub trace: &'t Trace,
}

pub struct VariableRow {
    /// It is not escaped.
    pub name: String,
    pub value: Value,
    pub last_seen: Option<Value>,
    /// It outlives its frame.
    pub is_static: bool,
    pub is_global: bool,
    /// Its value is whatever was in its memory before.
    pub is_unset: bool,
}

/// The last event of the frame that is looked at.
pub struct FrameEvent<'t> {
    pub start: Option<FrameStart>,
    pub probe: &'t Probe,
    pub depth: usize,
}

pub struct Run<'t> {
    pub name: String,
    pub trace: &'t Trace,
    pub events: u64,
    pub task: &'t RecordedTask,
    pub position: EventPosition,
    pub number: u64,
    /// What the event is, if it is an input, a tracepoint or a gap.
    pub note: Option<String>,
    /// Innermost first.
    pub frames: Vec<StackFrame<'t>>,
    /// The index of the frame whose source and variables are shown.
    pub chosen_frame: usize,
    pub frame_event: Option<FrameEvent<'t>>,
    pub variables: Vec<VariableRow>,
    /// The text of that frame's file, with its module and path.
    source: Option<((&'t str, &'t str), SourceText)>,
}

impl<'t> Run<'t> {
    /// `None` if the trace has no event at that position.
    pub fn new(
        NamedTrace { name, trace }: NamedTrace<'t>,
        position: EventPosition,
    ) -> Option<Run<'t>> {
        let mut run = Run {
            name,
            trace,
            events: trace.event_count(),
            task: trace.task(position.task)?,
            position,
            number: 0,
            note: None,
            frames: Vec::new(),
            chosen_frame: 0,
            frame_event: None,
            variables: Vec::new(),
            source: None,
        };
        run.go(position.task, position.index)?;
        Some(run)
    }

    /// Gives `None`, and stays where it is, if there is no such event.
    pub fn go(&mut self, task: TaskId, index: u64) -> Option<()> {
        let task = self.trace.task(task)?;
        let mut cursor = self.trace.cursor(task);
        let event = cursor.seek(index)?;
        self.task = task;
        self.position = event.position;
        self.number = self.trace.numbers(&[event.position])[0];
        self.note = match event.kind {
            EventKind::Note(note) => describe_note(event.stream, note),
            EventKind::Probe(_) => None,
        };
        self.frames = frames_at(self.trace, &event);
        self.choose_frame(0);
        Some(())
    }

    pub fn choose_frame(&mut self, index: usize) {
        self.chosen_frame = index.min(self.frames.len().saturating_sub(1));
        self.frame_event = None;
        self.variables.clear();
        let Some(frame) = self.frames.get_mut(self.chosen_frame) else {
            return;
        };
        *frame = frame.with_file(self.trace);
        let (frame, file) = (*frame, (&*frame.site.module, frame.file));
        if self.source.as_ref().is_none_or(|(known, _)| *known != file) {
            self.source = Some((file, self.trace.source_text(file.0, file.1)));
        }
        self.read_variables(&frame);
    }

    fn read_variables(&mut self, frame: &StackFrame) -> Option<()> {
        let trace = self.trace;
        let (task, index) = frame.event(trace)?;
        let mut cursor = trace.cursor(trace.task(task)?);
        let event = cursor.seek(index)?;
        let fired = event.fired()?;
        for shown in shown_variables(&fired, &mut LastSeen::by_searching(trace)) {
            self.variables.push(VariableRow {
                name: shown.unique_name,
                value: shown.value,
                last_seen: shown.last_seen,
                is_static: shown.variable.role == Role::Static,
                is_global: shown.is_global,
                is_unset: fired.is_unset(shown.variable),
            });
        }
        self.frame_event = Some(FrameEvent {
            start: fired.hit.frame_start(),
            probe: &trace.site(fired.hit.id).probes[fired.index],
            depth: fired.depth(),
        });
        Some(())
    }

    pub fn frame(&self) -> Option<&StackFrame<'t>> {
        self.frames.get(self.chosen_frame)
    }

    pub fn source(&self) -> Option<&SourceText> {
        self.frame().and(self.source.as_ref()).map(|(_, text)| text)
    }

    /// How the task ends, if this is its last event.
    pub fn ending(&self) -> Option<String> {
        let is_last = self.position.index + 1 == self.trace.events_of(self.task);
        self.task
            .ending()
            .filter(|_| is_last)
            .map(|ending| ending.to_string())
    }
}
