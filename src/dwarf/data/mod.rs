//! Types and variables, and where a variable is at one place.
//!
//! Each file uses only those above it:
//!
//! | File | Its job |
//! |---|---|
//! | `term`, `location` | a DWARF expression as a tree, and a variable's whereabouts in such trees |
//! | `language`, `types` | source types, as far as they are known without a running thread |
//! | `got`, `tls` | addresses that only the dynamic loader knows |
//! | `description` | reads a variable's location list or constant |
//! | `evaluate` | turns one DWARF expression into a location |
//! | `frame` | gives expressions their meaning at one place |
//! | `bounds` | the bounds of arrays that are sized at run time |
//! | `passing`, `callers`, `convention` | arguments and results, which DWARF does not locate |
//! | `mark_arguments` | the arguments of a static probe |
//! | `scopes`, `lookup` | the variables at a place, and types and globals by name |
//! | `globals` | the globals that a line's instructions use |

pub mod bounds;
pub mod callers;
pub mod convention;
mod description;
mod evaluate;
pub mod frame;
pub mod globals;
pub mod got;
pub mod language;
pub mod location;
pub mod lookup;
pub mod mark_arguments;
mod passing;
pub mod scopes;
pub mod term;
pub mod tls;
pub mod types;
