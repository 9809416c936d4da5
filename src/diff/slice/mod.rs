//! Finds the chain of dependences from a cause to its symptom, in the steps of two runs.
//!
//! This is differential slicing. A *step* is one instruction that ran, with the registers that it
//! read. From those follow its addresses, and so the step that last wrote each of its inputs. That
//! holds through the heap, globals, `memcpy`, system calls and optimised code, and needs no source.
//!
//! | File | Its job |
//! |---|---|
//! | `code`, `task`, `writers` | index the steps: their instructions, their frames, and who wrote what |
//! | `joins`, `pairing` | pair the steps of two tasks that run the same code |
//! | `symptom` | says where to start |
//! | `search`, `origins` | follow what differs back to an input, and give a `path` |
//! | `statement`, `lift` | turn the path into findings at the program's own statements |
//! | `library` | finds where a library acts on the answer that the path starts from |
//! | `forcing` | says how a re-run can test one of those |
//! | `builds/` | takes the place of `search` where the runs have two builds of the code |
//! | `chain` | does that for one task after another, from a parent into its children |

mod builds;
mod chain;
mod code;
mod forcing;
mod joins;
mod library;
mod lift;
mod origins;
mod pairing;
mod path;
mod search;
mod statement;
mod symptom;
mod task;
mod writers;

pub use chain::{DependenceChain, find_chain};
pub use library::LibraryStep;
pub use lift::{ChainLink, LinkEffect};
