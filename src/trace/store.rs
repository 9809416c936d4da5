//! Packs blocks into a file, within a size.

use super::block::{self, Block, Trailer};
use std::collections::VecDeque;
use std::io::{self, Write};

/// Higher levels gain little on traces, and take the target's processor.
const ZSTD_LEVEL: i32 = 1;
/// On a program's values this takes a half to two thirds of the time, for a file half as large
/// again. That is the better bargain once a recording has packed `BULK_BYTES`.
const BULK_ZSTD_LEVEL: i32 = -7;
const BULK_BYTES: u64 = 16 << 20;
/// Kept free for the trailer.
const TRAILER_BYTES: u64 = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SizeLimit {
    /// Keep the start of the run, in a file of this many bytes at most.
    First(u64),
    /// Keep its end. Events wait in memory until the recording is over.
    Last(u64),
}

impl SizeLimit {
    pub fn bytes(self) -> u64 {
        let (SizeLimit::First(bytes) | SizeLimit::Last(bytes)) = self;
        bytes
    }
}

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("the trace reached its --max-size")]
    Full,
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub struct BlockStore<W> {
    out: W,
    limit: SizeLimit,
    compressor: zstd::bulk::Compressor<'static>,
    written: u64,
    /// Under `SizeLimit::Last`, the newest blocks of events.
    held: VecDeque<Vec<u8>>,
    held_bytes: u64,
    /// All that has been packed, kept or not.
    packed_bytes: u64,
}

impl<W: Write> BlockStore<W> {
    pub fn new(mut out: W, limit: SizeLimit) -> io::Result<BlockStore<W>> {
        out.write_all(&[&block::MAGIC[..], &block::VERSION.to_le_bytes()].concat())?;
        let compressor = zstd::bulk::Compressor::new(ZSTD_LEVEL)?;
        Ok(BlockStore {
            out,
            limit,
            compressor,
            written: block::SIGNATURE_BYTES as u64,
            held: VecDeque::new(),
            held_bytes: 0,
            packed_bytes: 0,
        })
    }

    /// After a failure no more blocks may be put, as they could depend on this one.
    pub fn put(&mut self, block: &Block) -> Result<(), StoreError> {
        let is_bulk = block.kind == block::EVENTS && self.packed_bytes >= BULK_BYTES;
        self.compressor.set_compression_level(if is_bulk {
            BULK_ZSTD_LEVEL
        } else {
            ZSTD_LEVEL
        })?;
        let packed = block.pack(&mut self.compressor)?;
        self.packed_bytes += packed.len() as u64;
        let room = self.limit.bytes().saturating_sub(TRAILER_BYTES);
        match self.limit {
            SizeLimit::First(_) if self.written + packed.len() as u64 > room => {
                return Err(StoreError::Full);
            }
            SizeLimit::Last(_) if block.kind == block::EVENTS => {
                self.held_bytes += packed.len() as u64;
                self.held.push_back(packed);
            }
            _ => self.write(&packed)?,
        }
        // Definitions are never dropped. However large they grow, events keep half of the room.
        let room_for_events = room.saturating_sub(self.written).max(room / 2);
        while self.held_bytes > room_for_events
            && self.held.len() > 1
            && let Some(oldest) = self.held.pop_front()
        {
            self.held_bytes -= oldest.len() as u64;
        }
        Ok(())
    }

    /// The size that the file would have if it were finished now, less the trailer.
    pub fn bytes(&self) -> u64 {
        self.written + self.held_bytes
    }

    pub fn finish(&mut self, trailer: &Trailer) -> io::Result<()> {
        self.held_bytes = 0;
        for packed in std::mem::take(&mut self.held) {
            self.write(&packed)?;
        }
        let mut packed = Block::from(trailer).pack(&mut self.compressor)?;
        let room = self.limit.bytes().saturating_sub(self.written);
        if packed.len() as u64 > room.max(TRAILER_BYTES) {
            let mut brief = trailer.clone();
            brief.service.warnings = vec!["there was no room for the warnings".into()];
            packed = Block::from(&brief).pack(&mut self.compressor)?;
        }
        self.write(&packed)?;
        self.out.flush()
    }

    fn write(&mut self, packed: &[u8]) -> io::Result<()> {
        self.out.write_all(packed)?;
        self.written += packed.len() as u64;
        Ok(())
    }
}
