//! A variable at one place: what a trace stores to turn captures into values. Its JSON is part of the format.

use super::capture::Captured;
use super::decode::ValueDecoder;
use super::script::decode::script_value;
use super::script::syntax::{ScriptLanguage, ValueSyntax};
use super::snapshot::Snapshot;
use super::tree::{Absence, Data, Value};
use super::types::{TypeId, Types};
use crate::dwarf::{Term, TermLeaf, ValuePart};
use serde::{Deserialize, Serialize};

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

/// How to find a variable's bytes in a capture.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recipe {
    pub source: ValueSource,
    /// Constants and absent variables have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slot: Option<usize>,
    /// What the first chunks of the slot hold, for the terms of the source and of the type.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub leaves: Vec<TermLeaf>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ValueSource {
    OptimisedOut,
    /// The plan had no room for it.
    CutShort,
    /// The data of the slot's first chunk.
    Register,
    /// At the address of the first chunk after the leaves.
    Memory,
    /// At the address that this term gives.
    At(Term),
    /// Put together from registers, constants and pieces of memory.
    Parts(Vec<ValuePart>),
    /// A script's variable, whose slot describes itself.
    Script(ScriptLanguage),
}

impl From<ValueSource> for Recipe {
    fn from(source: ValueSource) -> Recipe {
        Recipe {
            source,
            slot: None,
            leaves: Vec::new(),
        }
    }
}

impl Variable {
    /// A script's variable, whose value is in the slot with this index.
    pub fn of_script(language: ScriptLanguage, name: String, role: Role, slot: usize) -> Variable {
        Variable {
            name,
            ty: ValueSyntax::usual(language).type_id(),
            role,
            line: 0,
            recipe: Recipe {
                slot: Some(slot),
                ..ValueSource::Script(language).into()
            },
        }
    }

    /// Its value at one hit.
    pub fn value(&self, types: &Types, captured: &dyn Captured) -> Value {
        let Recipe {
            source,
            slot,
            leaves,
        } = &self.recipe;
        let words = slot.map_or(&[][..], |slot| captured.slot(slot));
        let mut snapshot = Snapshot::new(words, leaves, captured);
        let addr = match source {
            ValueSource::Script(language) => return script_value(*language, words),
            ValueSource::OptimisedOut => Err(Absence::OptimisedOut),
            ValueSource::CutShort => Err(Absence::CutShort),
            ValueSource::Register => snapshot.assemble_register(),
            ValueSource::Memory => snapshot.first_address(),
            ValueSource::At(term) => snapshot.word(term, 0),
            ValueSource::Parts(parts) => snapshot.assemble(parts),
        };
        match addr {
            Ok(addr) => ValueDecoder::new(types, &snapshot).value(self.ty, addr),
            Err(absence) => Value {
                ty: self.ty,
                data: Data::Absent(absence),
            },
        }
    }

    /// A variable in memory can be read even before it has been set.
    pub fn is_in_memory(&self) -> bool {
        matches!(self.recipe.source, ValueSource::Memory | ValueSource::At(_))
    }

    pub fn is_optimised_out(&self) -> bool {
        self.recipe.source == ValueSource::OptimisedOut
    }

    /// The slot of the site's plan that holds its value. Constants and absent variables have none.
    pub fn slot(&self) -> Option<usize> {
        self.recipe.slot
    }
}
