//! ELF files and their debug info: answers a probe point with places in a module.
//!
//! Each layer imports only from those above it in this table.
//!
//! | Layer | Its job | Its main type |
//! |---|---|---|
//! | `error`, `warnings` | what goes wrong; `packages` says what to install | `Error` |
//! | `elf/` | what a file says without DWARF: segments, symbols, unwind tables | `ElfBinary` |
//! | `cache/` | keeping unpacked sections and indexes for later runs | `DebugCache` |
//! | `find/` | finding a module's debug files and source, also through debuginfod | `Locator` |
//! | `read/` | reading DWARF: units, entries, line tables and functions | `DebugInfo` |
//! | `places/` | answering a probe point with places | `Resolver` |
//! | `module` | the handle that the rest of the program holds; it only delegates | `Module` |
//! | `loader`, `libraries` | opening modules by name, by process and as dependencies | `Loader` |
//! | `data/`, `unwind` | types, variables and their locations; walking a stack | |
//!
//! `runtimes` lists the libraries that are traced only on request, and `place_names` gives places
//! SystemTap's names.

mod cache;
mod data;
mod elf;
mod error;
mod find;
#[cfg(any(test, fuzzing))]
mod fuzz;
mod libraries;
mod loader;
mod module;
mod packages;
mod place_names;
mod places;
mod read;
mod runtimes;
mod unwind;
mod warnings;

pub use data::bounds::array_extent;
pub use data::callers::CallIndex;
pub use data::convention::{function_result, result_type};
pub use data::frame::PlaceFrame;
pub use data::globals::GlobalUses;
pub use data::got::seen_from;
pub use data::language::Language;
pub use data::location::Location;
pub use data::lookup::NameIndex;
pub use data::mark_arguments::mark_arguments;
pub use data::scopes::{DeclaredVariable, Scopes, entry_values, host_variable};
pub use data::term::{
    ArrayExtent, BitField, Dimension, NumberClass, Operator, Term, TermLeaf, ValuePart,
};
pub use data::tls::errno;
pub use data::types::{DataMember, ScalarEncoding, TypeDie, TypeShape, VariantPart};
pub use elf::cfa::CfaRule;
pub use elf::demangle::without_clone_suffix;
pub use elf::file::Reader;
pub use elf::marks::Mark;
pub use elf::symbols::Symbol;
pub use error::Error;
pub use find::locator::Search;
pub use find::source_file::SourceFile;
#[cfg(fuzzing)]
pub use fuzz::{fuzz, fuzz_cache, fuzz_mark};
pub use loader::Loader;
pub use module::Module;
pub use places::flow::Body;
pub use places::place::{Detail, Function, Place, PlaceKind};
pub use places::standard::is_standard_source;
pub use places::survey::StatementSurvey;
pub use read::die::Die;
pub use runtimes::{is_loader_name, is_runtime_name};
pub use unwind::{ThreadStack, backtrace};
