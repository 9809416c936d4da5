//! What a process was given at its exec, and what it asked for as it ran.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Context {}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Input {}
