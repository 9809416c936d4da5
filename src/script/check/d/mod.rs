//! From D's syntax trees to a `CheckedScript`, the same that SystemTap's language gives.
//!
//! D has C's static types, and the interpreter has only numbers of 64 bits and strings of bytes. So
//! all that types mean is spelt out here: a cast becomes masks and shifts, a member becomes an offset
//! and a load, and `self->x` becomes an element of an array whose key is the thread.
//!
//! | In D | In the interpreter |
//! |---|---|
//! | an integer, an enum, a pointer | a number |
//! | a string | its bytes, or the number 0 if it is `NULL` |
//! | a structure or a union | its bytes |
//! | an array | its address |
//! | a clause | one handler for each description, or for each tracepoint that one matches |
//!
//! As in DTrace, arithmetic is done in 64 bits. A result is cut to its type when it is cast, stored
//! or printed.
//!
//! `checker` holds what is known so far, and the other files add its methods.

mod aggregation;
mod call;
mod checker;
mod clause;
mod constants;
mod convert;
mod declare;
mod descriptions;
mod expression;
mod names;
mod nodes;
mod operators;
mod place;
mod pragma;
mod printing;
mod probe;
mod process_probes;
mod program;
mod types;

pub use probe::{DescriptionEnd, ListedProbe};
pub use program::{CheckedD, DRequest, DSource, check, read_providers};
