//! Finding the line at which a proved cause takes effect.

pub mod examine;
pub mod focus;
