//! Turns the messages of agents into events and notes of the trace.
//!
//! A script's line becomes a site like any other, so that nothing that reads a trace needs to know of
//! interpreters. Its module is the script's file and its build id the hash of that file. Its address
//! and its frame's address are made up, such that they sort and nest as those of native code do.
//!
//! | File | Its job |
//! |---|---|
//! | `scope` | which interpreters and which of their functions are traced |
//! | `functions` | numbers the traced functions, and holds their source |
//! | `stack` | follows one thread's frames |
//! | `sites` | makes the site of each event |
//! | `recorder` | takes the messages, and writes what they amount to |

mod functions;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod recorder;
mod scope;
mod sites;
mod stack;
#[cfg(test)]
mod tests;

pub use recorder::{ScriptEventSink, ScriptRecorder, ScriptReport};
pub use scope::{LinesChoice, choose_lines};
