//! ELF files and their debug info: answers a probe point with places in a module.
//!
//! From the bottom up: `elf`, `search` and `debuginfod` get the files; `unit` and `die` read entries in any of them;
//! `routine` and `lines` index one unit; `outline` joins the two for one function; `statements` and `calls` put places
//! in it; `select` and `resolve` do so for all that a pattern means, and `explain` says why that was nothing.

mod data;
mod elf;
mod error;
mod find;
#[cfg(any(test, fuzzing))]
mod fuzz;
mod places;
mod read;
mod unwind;

use crate::base::parallel;
pub use data::locations::{Frame, Location};
pub use data::lookup::Names;
pub use data::operands::{MarkArgument, mark_arguments};
pub use data::scopes::{Declared, Scopes, entry_values, result};
pub use data::term::{Class, Dimension, Extent, Leaf, Operator, Part, Term};
pub use data::tls::{errno, seen_from};
pub use data::types::{Field, Language, Scalar, Shape, TypeDie, Variants};
pub use elf::cfi::CfaRule;
#[cfg(fuzzing)]
pub use elf::marks::fuzz as fuzz_mark;
pub use elf::module::{Module, is_runtime_name};
pub use elf::symbols::Symbol;
pub use error::Error;
pub use find::loader::Loader;
pub use find::search::Search;
pub use find::source::SourceFile;
#[cfg(fuzzing)]
pub use fuzz::fuzz;
pub use places::flow::Body;
pub use places::place::{Detail, Function, Guard, Mark, Place, PlaceKind};
pub use read::die::Die;
pub use read::unit::{Reader, Unit};
pub use unwind::{Stack, backtrace, inline_chain};
