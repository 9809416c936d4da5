//! Calls of `getenv`, as inputs.
//!
//! They are sites like any other, found by symbol, with a plan written by hand: the name at the entry and the result
//! at a return. So every engine serves them, and no debug info is needed.

use crate::arch::Reg;
use crate::dwarf::{Module, Place, PlaceKind};
use crate::trace::context::Input;
use crate::trace::raw::TaskId;
use crate::vars::capture;
use crate::vars::capture::{ChunkKind, Header};
use crate::vars::plan::{Address, Op, Operand, Slot};
use rustc_hash::FxHashMap;

const FUNCTIONS: [&str; 2] = ["getenv", "secure_getenv"];
const MAX_NAME_BYTES: u16 = 256;
const MAX_VALUE_BYTES: u16 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moment {
    Entry,
    Return,
}

pub fn places(module: &Module) -> Vec<(Place, Moment)> {
    let symbols = FUNCTIONS
        .iter()
        .filter_map(|name| module.symbol_named(name))
        .filter(|symbol| symbol.is_function);
    let moment = |place: Place| match place.kind {
        PlaceKind::Call => Some((place, Moment::Entry)),
        // After a tail call the result is yet to come: one of the functions ends by calling the other.
        PlaceKind::Return { tail_call: false } => Some((place, Moment::Return)),
        _ => None,
    };
    symbols
        .flat_map(|symbol| module.symbol_places(&symbol))
        .filter_map(moment)
        .collect()
}

impl Moment {
    /// It must be the last of its plan.
    pub fn slot(self) -> Slot {
        let (register, max) = match self {
            Moment::Entry => (Reg::RDI, MAX_NAME_BYTES),
            Moment::Return => (Reg::RAX, MAX_VALUE_BYTES),
        };
        Slot {
            key: 0,
            ops: vec![Op::EmitString {
                from: Address {
                    base: Operand::Reg(register),
                    offset: 0,
                },
                max,
            }],
        }
    }
}

/// The name that each task is asking for.
#[derive(Default)]
pub struct Calls(FxHashMap<TaskId, Vec<u8>>);

impl Calls {
    /// Where one of the functions calls the other, the inner return takes the name, and the outer finds none.
    pub fn hit(&mut self, task: TaskId, moment: Moment, capture: &[u64]) -> Option<Input> {
        let slot = capture::slots(capture).last()?;
        let (header, data) = (Header(slot[0]), &slot[1..]);
        let bytes = data
            .iter()
            .flat_map(|word| word.to_le_bytes())
            .take(header.data_bytes());
        let text = (header.kind() == ChunkKind::Memory)
            .then(|| bytes.take_while(|&byte| byte != 0).collect::<Vec<u8>>());
        if moment == Moment::Entry {
            self.0.insert(task, text?);
            return None;
        }
        // A value too long for its chunk is followed by a digest: a header, the length and the hash.
        let hash = data.get(header.data_words() + 2).copied();
        Some(Input {
            hash,
            ..Input::getenv(&self.0.remove(&task)?, text.as_deref())
        })
    }
}
