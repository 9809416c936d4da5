//! Answers a probe point with places.
//!
//! `outline` joins the entries, the rows and the code of one function. `prologue`, `exits`,
//! `entries` and `statements` put places into an outline. `select` picks the functions that a
//! pattern means, `resolver` does all of that for a whole probe point, and `explain` says why the
//! answer was nothing. `survey` finds all statements at once, without making their places.

pub mod callees;
pub mod entries;
pub mod exits;
pub mod explain;
pub mod filter;
pub mod flow;
pub mod folding;
pub mod outline;
pub mod place;
pub mod prologue;
pub mod resolver;
pub mod row_scopes;
pub mod scope_tree;
pub mod select;
pub mod standard;
pub mod statement_rows;
pub mod statements;
pub mod stubs;
pub mod survey;
