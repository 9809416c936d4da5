//! The container: a signature, then blocks that each have a header, a checksum and a zstd frame.
//!
//! docs/trace-format.md describes the bytes.

use super::checkpoint::Checkpoint;
use super::context::ContentId;
use super::damage::Damage;
use super::note::Note;
use super::raw::{SiteId, TaskId};
use super::site::{Recording, Service, Site};
use crate::vars::Type;
use serde::{Deserialize, Serialize};
use std::borrow::Cow;

pub const MAGIC: &[u8; 12] = b"\x89stepdiff\r\n\0";
pub const VERSION: u32 = 1;
pub const SIGNATURE_BYTES: usize = MAGIC.len() + 4;
pub const HEADER_BYTES: usize = 40;
/// The most that a block may hold, packed or not.
pub const MAX_BLOCK_BYTES: usize = 64 << 20;

/// Kinds of block. A reader passes over any other.
pub const DEFINITIONS: u32 = 1;
pub const EVENTS: u32 = 2;
pub const TRAILER: u32 = 3;
pub const CONTENTS: u32 = 4;

/// Where a block of events belongs. A block of contents has the number of its part in `serial`, and
/// the hash of the whole in `hits`. All is zero in other blocks.
#[derive(Clone, Copy, Debug, Default)]
pub struct BlockOrigin {
    pub task: u32,
    /// Counts the task's blocks from 0, so that a missing one shows.
    pub serial: u32,
    /// How many hits the task had before it.
    pub hits: u64,
    /// The task's time at its start.
    pub nanos: u64,
}

/// A block before it is packed.
pub struct Block {
    pub(super) kind: u32,
    pub(super) origin: BlockOrigin,
    pub(super) bytes: Vec<u8>,
}

#[derive(Clone, Copy, Debug)]
pub struct BlockHeader {
    pub checksum: u32,
    pub kind: u32,
    pub packed_len: u32,
    pub len: u32,
    pub origin: BlockOrigin,
}

impl BlockHeader {
    pub fn parse(bytes: &[u8; HEADER_BYTES]) -> BlockHeader {
        let u32_at = |at: usize| {
            u32::from_le_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]])
        };
        let u64_at = |at: usize| u64::from(u32_at(at)) | u64::from(u32_at(at + 4)) << 32;
        let origin = BlockOrigin {
            task: u32_at(16),
            serial: u32_at(20),
            hits: u64_at(24),
            nanos: u64_at(32),
        };
        BlockHeader {
            checksum: u32_at(0),
            kind: u32_at(4),
            packed_len: u32_at(8),
            len: u32_at(12),
            origin,
        }
    }
}

/// The CRC-32 of a block: of its header after the checksum itself, and of its packed bytes.
pub fn checksum(header: &[u8], packed: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&header[4..]);
    hasher.update(packed);
    hasher.finalize()
}

impl Block {
    /// The block as it is in a file.
    pub(super) fn pack(&self, compressor: &mut zstd::bulk::Compressor) -> std::io::Result<Vec<u8>> {
        let packed = compressor.compress(&self.bytes)?;
        let mut bytes = Vec::with_capacity(HEADER_BYTES + packed.len());
        // The checksum comes first, and is filled in last.
        bytes.extend(0u32.to_le_bytes());
        bytes.extend(self.kind.to_le_bytes());
        bytes.extend((packed.len() as u32).to_le_bytes());
        bytes.extend((self.bytes.len() as u32).to_le_bytes());
        bytes.extend(self.origin.task.to_le_bytes());
        bytes.extend(self.origin.serial.to_le_bytes());
        bytes.extend(self.origin.hits.to_le_bytes());
        bytes.extend(self.origin.nanos.to_le_bytes());
        let sum = checksum(&bytes, &packed);
        bytes[..4].copy_from_slice(&sum.to_le_bytes());
        bytes.extend(packed);
        Ok(bytes)
    }
}

pub fn unpack(header: &BlockHeader, packed: &[u8]) -> Result<Vec<u8>, Damage> {
    match zstd::bulk::decompress(packed, header.len as usize) {
        Ok(bytes) if bytes.len() == header.len as usize => Ok(bytes),
        _ => Err(Damage::Packing),
    }
}

/// One line of JSON in a block of definitions.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Definition<'a> {
    Recording {
        /// The processor that the target ran on, by its `arch::NAME`.
        #[serde(default = "first_architecture")]
        architecture: String,
        #[serde(flatten)]
        recording: Recording,
    },
    /// Events know a site by its place among these; `id` is how `quiet_after` knows it.
    Site {
        id: SiteId,
        site: Cow<'a, Site>,
    },
    Type(Cow<'a, Type>),
    /// Some more of a module's symbols: address, size and name, in rising order.
    Symbols {
        path: Cow<'a, str>,
        build_id: Option<Cow<'a, str>>,
        symbols: Vec<(u64, u64, Cow<'a, str>)>,
    },
    Fact(Fact),
    Checkpoint(Box<Checkpoint>),
    /// The whole text of a source file is among the blocks of contents.
    Source {
        module: Cow<'a, str>,
        file: Cow<'a, str>,
        contents: ContentId,
    },
}

/// The first releases ran on one processor only, and did not name it.
fn first_architecture() -> String {
    "x86_64".to_owned()
}

/// A note that gives a trace its structure. It is known without reading any events, and is kept
/// when the events around it are dropped.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fact {
    pub task: TaskId,
    pub nanos: u64,
    /// How many hits the task had before it.
    pub hits: u64,
    /// The serial of the block that marks its place.
    pub(super) block: u32,
    pub note: Note,
}

/// The last block of a recording that came to an orderly end.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Trailer {
    pub service: Service,
    /// Why recording stopped before the target did, unless the user stopped it.
    pub cut: Option<String>,
}
