//! What a plan emits: chunks of 8-byte words. Traces store these, so the layout is part of their format.
//!
//! A chunk is a header and then its data, padded with zeros to whole words. In the header, bits 0 to 47 are the
//! address, 48 to 60 the length of the data in bytes, 61 and 62 the kind, and 63 is set in a slot's first chunk.

/// The most data in one chunk: the whole words that the 13 bits of a header's length can count.
pub const MAX_CHUNK_BYTES: u16 = 8184;
/// Set in a digest's length if the end was not reached: the bound came first, or unreadable memory.
pub const DIGEST_INCOMPLETE: u64 = 1 << 63;
/// These two define the hash of a digest, so they are part of the format.
pub const DIGEST_MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;
pub const DIGEST_ROTATION: u32 = 29;

/// The address of a `Value` chunk that holds a script's value, in which no word is an address.
pub const SCRIPT_VALUE_ADDRESS: u64 = 1;

const ADDRESS_MASK: u64 = (1 << 48) - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChunkKind {
    /// A register or a computed number. Its address is 0.
    Value = 0,
    Memory = 1,
    /// A read that faulted. It has no data.
    Unreadable = 2,
    /// Two words: a length, without any NUL, and a hash. With `DIGEST_INCOMPLETE` both other parts are 0.
    Digest = 3,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header(pub u64);

impl Header {
    pub fn new(kind: ChunkKind, addr: u64, len: u16, opens_slot: bool) -> Header {
        Header(
            addr & ADDRESS_MASK
                | u64::from(len) << 48
                | (kind as u64) << 61
                | u64::from(opens_slot) << 63,
        )
    }

    pub fn addr(self) -> u64 {
        self.0 & ADDRESS_MASK
    }

    pub fn data_bytes(self) -> usize {
        (self.0 >> 48 & 0x1fff) as usize
    }

    pub fn data_words(self) -> usize {
        self.data_bytes().div_ceil(8)
    }

    pub fn kind(self) -> ChunkKind {
        match self.0 >> 61 & 3 {
            0 => ChunkKind::Value,
            1 => ChunkKind::Memory,
            2 => ChunkKind::Unreadable,
            _ => ChunkKind::Digest,
        }
    }

    pub fn is_script_value(self) -> bool {
        self.addr() == SCRIPT_VALUE_ADDRESS && self.kind() == ChunkKind::Value
    }

    /// Whether it is the first chunk of its slot.
    pub fn opens_slot(self) -> bool {
        self.0 >> 63 == 1
    }
}

/// One chunk of a capture.
#[derive(Clone, Copy, Debug)]
pub struct Chunk<'a> {
    /// The index of its header among the words that were walked. Its data starts one further on.
    pub index: usize,
    pub header: Header,
    pub data: &'a [u64],
}

/// The chunks in `words`, which may be a slot or a whole capture.
///
/// The words come from a trace or from a buffer that the target can overwrite, so a header may
/// claim more data than there is. The walk ends before such a chunk.
#[inline]
pub fn chunks(words: &[u64]) -> impl Iterator<Item = Chunk<'_>> + Clone {
    let mut next = 0;
    std::iter::from_fn(move || {
        let index = next;
        let header = Header(*words.get(index)?);
        let end = index + 1 + header.data_words();
        let data = words.get(index + 1..end)?;
        next = end;
        Some(Chunk {
            index,
            header,
            data,
        })
    })
}

/// The hash of a digest: from 0, one step for each word of the data, the last padded with zeros.
pub fn digest(bytes: &[u8]) -> u64 {
    words_of(bytes).fold(0, |hash, word| {
        (hash ^ word)
            .wrapping_mul(DIGEST_MULTIPLIER)
            .rotate_left(DIGEST_ROTATION)
    })
}

/// Bytes as words, of which the last is padded with zeros.
pub fn words_of(bytes: &[u8]) -> impl Iterator<Item = u64> {
    bytes.chunks(8).map(|part| {
        let mut word = [0; 8];
        word[..part.len()].copy_from_slice(part);
        u64::from_le_bytes(word)
    })
}

/// Splits what a plan emitted into its slots.
#[inline]
pub fn slots(mut words: &[u64]) -> impl Iterator<Item = &[u64]> {
    std::iter::from_fn(move || {
        let mut end = 1 + Header(*words.first()?).data_words();
        while let Some(&next) = words.get(end).filter(|&&word| !Header(word).opens_slot()) {
            end += 1 + Header(next).data_words();
        }
        let (slot, rest) = words.split_at(end.min(words.len()));
        words = rest;
        Some(slot)
    })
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
