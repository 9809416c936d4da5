//! Finding the line at which the cause acts.

pub mod examine;
mod focus;
pub mod follow;
mod profile;
pub mod scripts;
