//! What a running D program has beside its variables, and the forms in which DTrace prints.
//!
//! D's checker fills in a `DProgram`, and the built-ins of D work on a `DState`. The interpreter
//! knows neither: to it a clause is a handler like any other.

mod aggregation;
mod buckets;
mod datum;
mod format;
mod layout;
mod memory;
mod options;
mod state;

pub use aggregation::{AggregatingFunction, AggregationShape, print_aggregations};
pub use buckets::BucketScale;
pub use datum::{DatumKind, write_dump};
pub use format::{DFormat, DPiece, local_date};
pub use layout::{LayoutKind, LayoutMember, ValueLayout};
pub use memory::OwnMemory;
pub use options::{DOptions, period_nanos};
pub use state::{ClauseInfo, DFault, DProgram, DState, ProbeNaming};
