//! What the two formats of a timeline have in common.

use crate::trace::RecordedTask;
use std::io;

pub trait Timeline {
    /// Declares a task, before any of its events.
    fn add_track(&mut self, task: &RecordedTask) -> io::Result<()>;
    fn add_event(&mut self, event: TimelineEvent) -> io::Result<()>;
    fn finish(&mut self) -> io::Result<()>;
}

#[derive(Clone, Copy)]
pub enum TimelinePhase {
    /// A slice begins.
    Begin,
    /// The task's innermost slice ends. The event has no name.
    End,
    Instant,
}

pub struct TimelineEvent<'a> {
    pub task: &'a RecordedTask,
    pub nanos: u64,
    pub phase: TimelinePhase,
    pub name: &'a str,
    pub annotations: Vec<Annotation<'a>>,
}

/// A variable, as the viewer lists it beside an event.
pub struct Annotation<'a> {
    pub name: &'a str,
    pub value: String,
}

impl<'a> TimelineEvent<'a> {
    pub fn new(task: &'a RecordedTask, nanos: u64, phase: TimelinePhase, name: &'a str) -> Self {
        TimelineEvent {
            task,
            nanos,
            phase,
            name,
            annotations: Vec::new(),
        }
    }
}
