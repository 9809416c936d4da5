//! Tells the differences that any two runs would have from those that need explaining.
//!
//! | File | When it applies |
//! |---|---|
//! | `rules` | to one pair of values, by the `facts` of the two runs |
//! | `calibration` | to whatever also differs between two runs of one side |
//! | `review` | to findings, once both runs have been read to the end |
//!
//! Memory that is not set yet, and values that are computed from noise, are recognised in
//! `observe/values/`, which knows each variable's past. Branches that noise decides are recognised
//! in `observe/flow`.

pub mod calibration;
pub mod facts;
pub mod review;
pub mod rules;
