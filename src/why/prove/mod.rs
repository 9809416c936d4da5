//! The experiments that prove a cause.

pub mod hybrid;
pub mod judge;
pub mod search;
pub mod shrink;
pub mod suspect;
pub mod target;
