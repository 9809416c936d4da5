//! What one pass over the entries of a unit finds: its functions, its names, and enough of the tree
//! to find the parent of any entry.
//!
//! `scan` makes an index as bytes, which the cache can keep. Its two large tables are searched where
//! they lie, since a name is looked up in every unit and is in few.

use crate::dwarf::cache::{decoded, encoded};
use gimli::UnitOffset;
use serde::{Deserialize, Serialize};
use std::ops::Range;

/// Two numbers, as a table stores them.
type TableRow = [u8; 8];

/// In a checkpoint's row, stands for the parent of the unit's root.
const NO_PARENT: u32 = u32::MAX;

/// An index while it is being made.
#[derive(Default)]
pub struct ScannedEntries {
    /// The functions that are defined, with code or without.
    pub functions: Vec<FunctionEntry>,
    /// The types, variables and enumerators outside functions, by hash. Among equal hashes, a scope
    /// comes before those within it.
    pub names: Vec<NamedEntry>,
    /// The `DW_TAG_imported_unit` entries.
    pub imports: Vec<u32>,
    /// In rising order.
    pub checkpoints: Vec<EntryCheckpoint>,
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

#[derive(Clone, Copy)]
pub struct NamedEntry {
    pub hash: NameHash,
    pub offset: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct NameHash(u32);

impl NameHash {
    pub fn of(name: &str) -> NameHash {
        NameHash(xxhash_rust::xxh3::xxh3_64(name.as_bytes()) as u32)
    }
}

/// An entry whose parent is noted. One comes every few hundred bytes, and all its ancestors are
/// checkpoints too. The parent of any other entry is found by a short walk from the one before.
#[derive(Clone, Copy)]
pub struct EntryCheckpoint {
    pub offset: u32,
    /// The index of its parent's checkpoint.
    pub parent: Option<u32>,
}

/// The start of an index. The names, the checkpoints and the functions follow.
#[derive(Serialize, Deserialize)]
struct IndexHeader {
    imports: Vec<u32>,
    error: Option<String>,
    names: usize,
    checkpoints: usize,
}

impl ScannedEntries {
    pub fn into_bytes(self) -> Vec<u8> {
        let mut bytes = encoded(&IndexHeader {
            imports: self.imports,
            error: self.error,
            names: self.names.len(),
            checkpoints: self.checkpoints.len(),
        });
        let functions = encoded(&self.functions);
        let rows = self.names.len() + self.checkpoints.len();
        bytes.reserve_exact(rows * size_of::<TableRow>() + functions.len());
        for name in self.names {
            bytes.extend_from_slice(&to_row(name.hash.0, name.offset));
        }
        for checkpoint in self.checkpoints {
            let parent = checkpoint.parent.unwrap_or(NO_PARENT);
            bytes.extend_from_slice(&to_row(checkpoint.offset, parent));
        }
        bytes.extend_from_slice(&functions);
        bytes
    }
}

/// `ScannedEntries` says what its parts are.
#[derive(Default)]
pub struct EntryIndex<'b> {
    pub imports: Vec<u32>,
    pub error: Option<String>,
    names: &'b [TableRow],
    checkpoints: &'b [TableRow],
    functions: &'b [u8],
}

impl<'b> EntryIndex<'b> {
    pub fn from_bytes(bytes: &'b [u8]) -> Option<EntryIndex<'b>> {
        let (header, rest): (IndexHeader, _) = postcard::take_from_bytes(bytes).ok()?;
        let (names, rows) = rest.as_chunks().0.split_at_checked(header.names)?;
        let checkpoints = rows.get(..header.checkpoints)?;
        Some(EntryIndex {
            imports: header.imports,
            error: header.error,
            names,
            checkpoints,
            functions: &rest[size_of_val(names) + size_of_val(checkpoints)..],
        })
    }

    pub fn functions(&self) -> Vec<FunctionEntry> {
        decoded(self.functions).unwrap_or_default()
    }

    /// The entries that may have a name.
    pub fn with_hash(&self, NameHash(hash): NameHash) -> impl Iterator<Item = UnitOffset> {
        let first = self.names.partition_point(|row| from_row(row).0 < hash);
        let rows = self.names[first..].iter().map(from_row);
        rows.take_while(move |&(own, _)| own == hash)
            .map(|(_, offset)| UnitOffset(offset as usize))
    }

    pub fn checkpoint(&self, index: u32) -> Option<EntryCheckpoint> {
        let (offset, parent) = from_row(self.checkpoints.get(index as usize)?);
        Some(EntryCheckpoint {
            offset,
            parent: Some(parent).filter(|&parent| parent != NO_PARENT),
        })
    }

    /// The last checkpoint that is not after an offset.
    pub fn checkpoint_before(&self, offset: UnitOffset) -> Option<EntryCheckpoint> {
        let is_before = |row: &TableRow| from_row(row).0 as usize <= offset.0;
        self.checkpoint(self.checkpoints.partition_point(is_before).checked_sub(1)? as u32)
    }
}

fn to_row(first: u32, second: u32) -> TableRow {
    (u64::from(second) << 32 | u64::from(first)).to_le_bytes()
}

fn from_row(row: &TableRow) -> (u32, u32) {
    let both = u64::from_le_bytes(*row);
    (both as u32, (both >> 32) as u32)
}
