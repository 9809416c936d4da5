//! Compares the variables at events that pair.
//!
//! Only the moment at which a value *comes* to differ is a finding. A probe fires before its
//! statement, so that moment is blamed on the statement before it in the same frame. What differs
//! already when a local comes into scope is whatever the stack held, and is set aside until one run
//! or the other changes it.
//!
//! | File | Its job |
//! |---|---|
//! | `pairing` | says which variables of two statements are the same |
//! | `frames` | remembers, for each live frame, which variables differ and how |
//! | `tracker` | looks at the raw words at each event, and decides what must be decoded |
//! | `judge` | decides whether a decoded difference is noise or a finding, and whom to blame |
//! | `provenance` | remembers what happened elsewhere that may explain a value |
//! | `describe` | puts a difference into words |

mod describe;
mod frames;
mod judge;
mod pairing;
mod provenance;
mod tracker;

pub use pairing::PairedEvents;
pub use provenance::{Classification, LastWriter, Provenance};
pub use tracker::ValueTracker;
