//! ELF files and their debug info: answers a probe point with places in a module.
//!
//! From the bottom up: `elf`, `search` and `debuginfod` get the files; `unit` and `die` read entries in any of them;
//! `routine` and `lines` index one unit; `outline` joins the two for one function; `statements` and `calls` put places
//! in it; `select` and `resolve` do so for all that a pattern means, and `explain` says why that was nothing.

mod abi;
mod callees;
mod calls;
mod cfi;
mod debuginfod;
mod die;
mod elf;
mod error;
mod evaluate;
mod explain;
mod flow;
#[cfg(any(test, fuzzing))]
mod fuzz;
mod info;
mod libraries;
mod lines;
mod loader;
mod locations;
mod lsda;
mod marks;
mod module;
mod names;
mod naming;
mod operands;
mod outline;
mod packages;
mod parallel;
mod place;
mod plt;
mod resolve;
mod routine;
mod scopes;
mod search;
mod select;
mod source;
mod split;
mod standard;
mod statements;
mod symbols;
mod term;
mod tls;
mod types;
mod unit;
mod unwind;

pub use cfi::CfaRule;
pub use die::Die;
pub use error::Error;
pub use flow::Body;
#[cfg(fuzzing)]
pub use fuzz::fuzz;
pub use loader::Loader;
pub use locations::{Frame, Location};
#[cfg(fuzzing)]
pub use marks::fuzz as fuzz_mark;
pub use module::Module;
pub use names::Names;
pub use operands::{MarkArgument, mark_arguments};
pub use place::{Detail, Function, Guard, Mark, Place, PlaceKind};
pub use scopes::{Declared, Scopes, result};
pub use search::Search;
pub use source::SourceFile;
pub use symbols::Symbol;
pub use term::{Class, Dimension, Extent, Leaf, Operator, Part, Term};
pub use tls::{errno, seen_from};
pub use types::{Field, Language, Scalar, Shape, TypeDie, Variants};
pub use unit::{Reader, Unit};
pub use unwind::{Stack, backtrace};
