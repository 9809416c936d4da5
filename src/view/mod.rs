//! Browses one run, or two side by side, in the terminal.
//!
//! Nothing of a trace is loaded but the event at hand. Each move is a search from there, which the
//! checkpoints of the trace keep short, and a key that is pressed meanwhile cancels it.
//!
//! | File | Its job |
//! |---|---|
//! | `run` | where one run stands, and what is shown of that: frames, variables and source |
//! | `moves` | finds the event that a move leads to |
//! | `keys` | which key does what |
//! | `browser` | the state of the screen, and what each action does to it |
//! | `draw` | puts that state on the screen |
//! | `terminal` | takes the terminal, reads keys, and gives it back |

mod browser;
mod draw;
mod keys;
mod moves;
mod run;
mod terminal;

pub use browser::{Browser, ComparedRuns};
pub use run::NamedTrace;
pub use terminal::run;
