//! Answers a probe point with places.

pub mod callees;
pub mod calls;
pub mod explain;
pub mod flow;
pub mod outline;
pub mod place;
pub mod resolve;
pub mod select;
pub mod standard;
pub mod statements;
