//! Follows the traced frames of one thread of a script.
//!
//! An interpreter does not tell of every frame that ends: an error or a `longjmp` may leave several at
//! once. So each event names its frame, and an event in a frame ends all those above it.

use super::functions::ScriptFunction;
use super::sites::LinePosition;
use crate::language::message::{AgentMessage, MessageKind};

/// The address of the outermost frame. Any would do, as native frames are not traced beside these.
const FIRST_FRAME_ADDRESS: u32 = 1 << 30;
/// Small enough that `trace::Frames` takes all frames to be of one stack.
const FRAME_BYTES: u32 = 16;
/// A new frame is looked for among this many, so that deep recursion does not take quadratic time.
const SEARCHED_AT_A_CALL: usize = 64;
/// No interpreter recurses this deep. Beyond it the frames are garbage, and are forgotten.
const MAX_DEPTH: usize = 1 << 20;

#[derive(Clone, Copy)]
pub struct ScriptFrame {
    /// What the agent calls it.
    name: u64,
    pub function: u32,
    /// Of its latest statement.
    pub line: u32,
    /// The highest line that it has reached in this iteration of its loop.
    furthest_line: u32,
}

impl ScriptFrame {
    /// Notes that the frame has reached a statement, and corrects its position.
    ///
    /// An interpreter may go back to an earlier line with no loop: to the first line of a long call
    /// once its arguments are ready, or to a `with` at the end of its block. That must not look like a
    /// new iteration, so it is placed after the furthest line so far.
    pub fn place_statement(&mut self, function: &ScriptFunction, at: &mut LinePosition) {
        self.line = at.line;
        if at.line >= self.furthest_line
            || !function.interpreter.goes_back_without_loop()
            || function.source.is_loop_head(at.line)
        {
            self.furthest_line = at.line;
        } else {
            at.order = self.furthest_line;
            at.part = self.furthest_line - at.line;
        }
    }
}

#[derive(Clone, Default)]
pub struct ScriptStack {
    frames: Vec<ScriptFrame>,
}

impl ScriptStack {
    pub fn innermost(&self) -> Option<ScriptFrame> {
        self.frames.last().copied()
    }

    pub fn innermost_mut(&mut self) -> Option<&mut ScriptFrame> {
        self.frames.last_mut()
    }

    /// The address that the innermost frame has in the trace.
    pub fn address(&self) -> u32 {
        FIRST_FRAME_ADDRESS - self.frames.len() as u32 * FRAME_BYTES
    }

    /// Brings the frame of an event to the top, and returns it.
    pub fn enter(&mut self, event: &AgentMessage) -> &mut ScriptFrame {
        let is_call = event.kind == MessageKind::Call;
        let mut lowest = 0;
        if is_call {
            lowest = self.frames.len().saturating_sub(SEARCHED_AT_A_CALL);
        }
        let found = self.frames[lowest..]
            .iter()
            .rposition(|it| it.name == event.frame);
        if let Some(index) = found.map(|offset| lowest + offset) {
            if !is_call && self.frames[index].function == event.function {
                self.frames.truncate(index + 1);
                return &mut self.frames[index];
            }
            // Its name has been given to another frame, so it has ended.
            self.frames.truncate(index);
        }
        if self.frames.len() == MAX_DEPTH {
            self.frames.clear();
        }
        self.frames.push_mut(ScriptFrame {
            name: event.frame,
            function: event.function,
            line: event.line,
            furthest_line: 0,
        })
    }

    /// The innermost frame has returned.
    pub fn leave(&mut self) {
        self.frames.pop();
    }
}
