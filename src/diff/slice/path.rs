//! The result of a search: the steps from an origin to a symptom.

use super::symptom::Symptom;
use super::task::Step;
use crate::base::{Pair, Side};

/// A step of one run, or one of each.
pub type Steps = Pair<Option<Step>>;

/// The bad run's step if there is one, and else the good run's.
pub fn leading(steps: Steps) -> (Side, Step) {
    match (steps.bad, steps.good) {
        (Some(step), _) => (Side::Bad, step),
        (None, step) => (Side::Good, step.expect("there is a step on one side")),
    }
}

/// What the next step on the path read of this one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PassedValue {
    pub words: Pair<Option<u64>>,
    pub len: u8,
    pub is_float: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct PathStep {
    pub steps: Steps,
    /// `None` for flags, wide vectors and the like.
    pub value: Option<PassedValue>,
    /// It sent the runs different ways.
    pub decides: bool,
}

/// What a path starts from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PathOrigin {
    /// By index, the system calls whose answers differ. For data, also the offsets of the bytes.
    SystemCall {
        calls: Pair<Option<usize>>,
        offsets: Pair<u32>,
    },
    /// The first step calls code of which the runs have different builds.
    OtherBuild,
    /// The first step read something that no recorded step wrote.
    Unseen,
}

#[derive(Debug)]
pub struct DependencePath {
    pub origin: PathOrigin,
    /// The earliest first. There is at least one.
    pub steps: Vec<PathStep>,
    pub symptom: Symptom,
}
