//! What one pass over the entries of a unit finds: its functions, its names, and enough of the tree
//! to find the parent of any entry.
//!
//! It is plain data, so the cache can keep it. `scan` makes it.

use gimli::UnitOffset;
use serde::{Deserialize, Serialize};
use std::ops::Range;

#[derive(Default, Serialize, Deserialize)]
pub struct EntryIndex {
    /// The functions that are defined, with code or without.
    pub functions: Vec<FunctionEntry>,
    /// The types, variables and enumerators outside functions, by hash. Among equal hashes, a scope
    /// comes before those within it.
    pub names: Vec<NamedEntry>,
    /// The `DW_TAG_imported_unit` entries.
    pub imports: Vec<u32>,
    /// In rising order.
    pub landmarks: Vec<Landmark>,
    /// Why the pass ended early. What it had found by then is still right.
    pub error: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct FunctionEntry {
    pub offset: u32,
    /// As they are stated, whether or not the linker kept the code.
    pub ranges: Vec<Range<u64>>,
    pub entry_pc: Option<u64>,
    /// Some variable of its own moves about, as only those of optimised code do.
    pub has_location_lists: bool,
    /// Some parameter's home is in the frame, where only the prologue puts it.
    pub has_stored_parameters: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct NamedEntry {
    #[serde(with = "postcard::fixint::le")]
    pub hash: u32,
    #[serde(with = "postcard::fixint::le")]
    pub offset: u32,
}

/// An entry whose parent is noted. One comes every few hundred bytes, and all its ancestors are
/// landmarks too. The parent of any other entry is found by a short walk from the landmark before.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Landmark {
    pub offset: u32,
    /// The index of its parent's landmark.
    pub parent: Option<u32>,
}

/// The hash of a name, as `NamedEntry` has it.
#[derive(Clone, Copy)]
pub struct NameHash(pub u32);

impl NameHash {
    pub fn of(name: &str) -> NameHash {
        NameHash(xxhash_rust::xxh3::xxh3_64(name.as_bytes()) as u32)
    }
}

impl EntryIndex {
    /// The entries that may have a name.
    pub fn with_hash(&self, NameHash(hash): NameHash) -> impl Iterator<Item = UnitOffset> {
        let first = self.names.partition_point(|name| name.hash < hash);
        self.names[first..]
            .iter()
            .take_while(move |name| name.hash == hash)
            .map(|name| UnitOffset(name.offset as usize))
    }
}
