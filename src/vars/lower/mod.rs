//! From a source type to the stored type that says what is shown of it.
//!
//! `cpp`, `rust` and `go` recognise the types of their languages' libraries, and describe each as a
//! `LibraryLayout`. `lowering` turns those layouts and all other types into stored types, down to the depth
//! that `reach` allows.

mod cpp;
mod go;
mod layout;
mod lowering;
mod reach;
mod rust;
mod scalar;
mod table;

pub use lowering::Lowering;
pub use reach::{Depth, Reach};
pub use table::TypeTable;
