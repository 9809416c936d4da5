//! Calls of `getenv`, as inputs.
//!
//! They are sites like any other, found by symbol, with a plan written by hand: the name at the
//! entry and the result at a return. So every engine serves them, and no debug info is needed.

use crate::arch::Reg;
use crate::dwarf::{Module, Place, PlaceKind};
use crate::trace::context::Input;
use crate::trace::raw::TaskId;
use crate::vars::capture;
use crate::vars::capture::{ChunkKind, Header};
use crate::vars::plan::{Address, Op, Operand, Slot};
use rustc_hash::FxHashMap;

const FUNCTIONS: [&str; 2] = ["getenv", "secure_getenv"];
/// Far more than the name of any variable in use.
const MAX_NAME_BYTES: u16 = 256;
/// Enough for most values of `PATH`. A longer value is told from another by its hash.
const MAX_VALUE_BYTES: u16 = 4096;

/// Where in a call of `getenv` a site lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GetenvSite {
    Entry,
    Return,
}

/// The entries and returns of the module's `getenv` functions, if it has any.
pub fn places(module: &Module) -> Vec<(Place, GetenvSite)> {
    let mut places = Vec::new();
    for name in FUNCTIONS {
        let Some(symbol) = module.symbol_named(name).filter(|it| it.is_function) else {
            continue;
        };
        for place in module.symbol_places(&symbol) {
            match place.kind {
                PlaceKind::Call => places.push((place, GetenvSite::Entry)),
                PlaceKind::Return { tail_call: false } => places.push((place, GetenvSite::Return)),
                // After a tail call the result is yet to come: one of the functions ends by calling
                // the other.
                _ => {}
            }
        }
    }
    places
}

impl GetenvSite {
    /// Captures the name or the result. It must be the last slot of its plan.
    pub fn slot(self) -> Slot {
        let (register, max) = match self {
            GetenvSite::Entry => (Reg::ARGUMENTS[0], MAX_NAME_BYTES),
            GetenvSite::Return => (Reg::RESULT, MAX_VALUE_BYTES),
        };
        let from = Address {
            base: Operand::Reg(register),
            offset: 0,
        };
        Slot {
            key: 0,
            ops: vec![Op::EmitString { from, max }],
        }
    }
}

/// The name that each task is asking for.
#[derive(Default)]
pub struct GetenvCalls(FxHashMap<TaskId, Vec<u8>>);

impl GetenvCalls {
    /// Returns the input that a return completes. Where one of the functions calls the other, the
    /// inner return takes the name, and the outer finds none.
    pub fn hit(&mut self, task: TaskId, site: GetenvSite, capture: &[u64]) -> Option<Input> {
        let (&header, data) = capture::slots(capture).last()?.split_first()?;
        let header = Header(header);
        // A null result leaves no memory in the capture.
        let mut text = None;
        if header.kind() == ChunkKind::Memory {
            let bytes = data.iter().flat_map(|word| word.to_le_bytes());
            let string = bytes
                .take(header.data_bytes())
                .take_while(|&byte| byte != 0);
            text = Some(string.collect::<Vec<u8>>());
        }
        if site == GetenvSite::Entry {
            self.0.insert(task, text?);
            return None;
        }
        let name = self.0.remove(&task)?;
        Some(Input {
            // A value too long for its chunk is followed by a digest: a header, the length and the
            // hash.
            hash: data.get(header.data_words() + 2).copied(),
            ..Input::getenv(&name, text.as_deref())
        })
    }
}
