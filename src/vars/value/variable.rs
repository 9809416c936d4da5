//! A variable at one place: what a trace stores to turn captures into values. Its JSON is part of the format.

use super::decode::Decoder;
use super::snapshot::Snapshot;
use super::tree::{Absence, Data, Value};
use super::types::{TypeId, Types};
use crate::dwarf::{Leaf, Part, Term};
use serde::{Deserialize, Serialize};
use std::fmt::Write;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Parameter,
    Local,
    Static,
    Return,
}

/// A variable at one place, with all that is needed to turn a capture into its value.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Variable {
    pub name: String,
    pub ty: TypeId,
    pub role: Role,
    /// The line that declares it; 0 if unknown.
    pub line: u32,
    #[serde(flatten)]
    pub recipe: Recipe,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recipe {
    pub source: Source,
    /// Constants and absent variables have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slot: Option<usize>,
    /// What the first chunks of the slot hold, for the terms of the source and of the type.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub leaves: Vec<Leaf>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    OptimisedOut,
    /// The plan had no room for it.
    CutShort,
    /// The data of the slot's first chunk.
    Register,
    /// At the address of the first chunk after the leaves.
    Memory,
    At(Term),
    Parts(Vec<Part>),
}

impl From<Source> for Recipe {
    fn from(source: Source) -> Recipe {
        Recipe {
            source,
            slot: None,
            leaves: Vec::new(),
        }
    }
}

/// The capture of one hit, and what else is known when it is read.
pub trait Captured {
    /// The chunks of the slot with this index in the site's plan.
    fn slot(&self, index: usize) -> &[u64];
    /// The slot that `Planner::entry_slot` added at the entry of this frame, if that was seen.
    fn entry_slot(&self) -> Option<&[u64]>;
    /// The symbol around an address of the process, and the offset into it.
    fn symbol(&self, addr: u64) -> Option<(&str, u64)>;
}

impl Variable {
    pub fn value(&self, types: &Types, captured: &dyn Captured) -> Value {
        let Recipe {
            source,
            slot,
            leaves,
        } = &self.recipe;
        let mut snapshot = Snapshot::new(
            slot.map_or(&[], |slot| captured.slot(slot)),
            leaves,
            captured,
        );
        let addr = match source {
            Source::OptimisedOut => Err(Absence::OptimisedOut),
            Source::CutShort => Err(Absence::CutShort),
            Source::Register => snapshot.take_register(),
            Source::Memory => snapshot.first_address(),
            Source::At(term) => snapshot.word(term, 0),
            Source::Parts(parts) => snapshot.assemble(parts),
        };
        match addr {
            Ok(addr) => Decoder::new(types, &snapshot).value(self.ty, addr),
            Err(absence) => Value {
                ty: self.ty,
                data: Data::Absent(absence),
            },
        }
    }

    /// If so, it has a place there even before it has a value.
    pub fn is_in_memory(&self) -> bool {
        matches!(self.recipe.source, Source::Memory | Source::At(_))
    }

    pub fn is_optimised_out(&self) -> bool {
        self.recipe.source == Source::OptimisedOut
    }

    /// The slot of the site's plan that holds its value. Constants and absent variables have none.
    pub fn slot(&self) -> Option<usize> {
        self.recipe.slot
    }
}

/// `$$vars` and its kin: `name=value`, joined by spaces.
pub fn join(variables: &[Variable], types: &Types, captured: &dyn Captured) -> String {
    let mut text = String::new();
    for variable in variables {
        let separator = if text.is_empty() { "" } else { " " };
        // Writing to a string cannot fail.
        let _ = write!(
            text,
            "{separator}{}={}",
            variable.name,
            variable.value(types, captured)
        );
    }
    text
}
