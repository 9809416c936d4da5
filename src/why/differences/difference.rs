//! One way in which what enters two runs differs, with both values.

use crate::attach::context::FailureSwap;
use crate::base::{Bytes, Pair, Side};
use crate::trace::context::{AnswerField, ClockKind, ContextDifference, ContextItem, FileState};
use crate::why::run::survey::TraceSurvey;

/// The surveys of each side's runs. Each side has at least one, and its last gives the values.
pub type RunsOfSides<'s> = Pair<Vec<&'s TraceSurvey>>;

pub fn last_runs<'s>(runs: &RunsOfSides<'s>) -> Pair<&'s TraceSurvey> {
    runs.each_ref().map(|surveys| surveys[surveys.len() - 1])
}

#[derive(Clone, Debug)]
pub enum Difference {
    Context(ContextDifference),
    File(Box<FileDifference>),
    /// What was read from a piped stdin.
    Stdin(Pair<Bytes>),
    Failure(Box<OneSidedFailure>),
    Answer {
        field: &'static AnswerField,
        /// The path that was asked about, if the call takes one.
        path: Option<Bytes>,
        values: Pair<Bytes>,
        process: String,
    },
    /// What a clock read at the start, in nanoseconds.
    Clock {
        clock: ClockKind,
        starts: Pair<i64>,
    },
}

#[derive(Clone, Debug)]
pub struct FileDifference {
    /// They differ where two files of one name have the same part in their runs.
    pub paths: Pair<Bytes>,
    pub aspect: FileAspect,
    pub role: FileRole,
    /// `None` on a side that never came to the file. It may then not differ at all.
    pub states: Pair<Option<FileState>>,
    /// The name of the program that came to it first.
    pub process: String,
    /// The argument, variable or descriptor that gives each run its path.
    pub named_by: Option<ContextDifference>,
}

/// Each is swapped by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileAspect {
    /// Whether it is there, and what it holds.
    Contents,
    Mode,
    Owner,
    /// Of a file that was not read.
    Size,
    Link,
    /// Of a folder's entries.
    Order,
    Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FileRole {
    /// The target's own.
    Program,
    Data,
    Library,
}

/// A call that fails in every run of one side, and in none of the other.
#[derive(Clone, Debug)]
pub struct OneSidedFailure {
    pub side: Side,
    /// How to make it fail on the other side.
    pub swap: FailureSwap,
    /// Its path, address or descriptor in the run in which it failed. May be empty.
    pub subject: Bytes,
    pub process: String,
    pub reason: Option<FailureReason>,
}

/// What lies behind a failed call, as the two runs' contexts and files show it.
#[derive(Clone, Debug)]
pub struct FailureReason {
    pub text: String,
    pub advice: String,
    /// The file whose mode or owner it is, which then counts as the cause.
    pub file: Option<Bytes>,
}

/// The order in which differences are tried. A later one is often the effect of an earlier one: a
/// variable names another file, and a file that is not there makes a call fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Layer {
    Context,
    Files,
    Calls,
    /// Nearly all of them differ, and nearly none matters.
    FileTimes,
}

impl Layer {
    pub const ALL: [Layer; 4] = [Layer::Context, Layer::Files, Layer::Calls, Layer::FileTimes];
}

impl Difference {
    pub fn layer(&self) -> Layer {
        match self {
            Difference::Context(_) => Layer::Context,
            Difference::File(file) if file.aspect == FileAspect::Time => Layer::FileTimes,
            Difference::File(_) | Difference::Stdin(_) => Layer::Files,
            Difference::Failure(_) | Difference::Answer { .. } | Difference::Clock { .. } => {
                Layer::Calls
            }
        }
    }

    /// The thing that differs, as a report names it.
    pub fn item(&self) -> ContextItem {
        match self {
            Difference::Context(difference) => difference.item(),
            Difference::File(file) => file.item(),
            Difference::Stdin(_) => ContextItem::Descriptor(libc::STDIN_FILENO),
            Difference::Failure(failure) => {
                match failure.reason.as_ref().and_then(|it| it.file.clone()) {
                    Some(path) => ContextItem::File(path),
                    None => ContextItem::Syscall(failure.swap.syscall.clone()),
                }
            }
            Difference::Answer { field, .. } => {
                ContextItem::Syscall(crate::arch::syscalls::name(field.number))
            }
            Difference::Clock { .. } => ContextItem::Syscall("clock_gettime".to_owned()),
        }
    }

    /// The difference in the context at the exec, if that is what a user would change.
    pub fn in_context(&self) -> Option<&ContextDifference> {
        match self {
            Difference::Context(difference) => Some(difference),
            Difference::File(file) => file.named_by.as_ref(),
            _ => None,
        }
    }

    /// Whether it is known to differ. A file that only one side came to may not.
    pub fn is_known(&self) -> bool {
        match self {
            Difference::File(file) => file.states.all(Option::is_some),
            _ => true,
        }
    }
}

impl FileDifference {
    fn item(&self) -> ContextItem {
        let path = self.paths.bad.clone();
        match (&self.named_by, self.role) {
            (Some(difference), _) => difference.item(),
            (None, FileRole::Program) if self.paths.good != self.paths.bad => ContextItem::Program,
            (None, FileRole::Program | FileRole::Data) => ContextItem::File(path),
            (None, FileRole::Library) => ContextItem::Library(path),
        }
    }
}
