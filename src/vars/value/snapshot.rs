//! One slot of a capture, seen as sparse memory.
//!
//! A value that lies in registers is put together at `ASSEMBLED_ADDRESS`, so that the decoder deals in
//! addresses alone. Slots come from traces and from buffers that the target can overwrite, so nothing
//! in them is trusted.

use super::capture::{Captured, Chunk, ChunkKind, DIGEST_INCOMPLETE, chunks};
use super::tree::{Absence, Rest};
use crate::arch::{PAGE_BYTES, abi::ENTRY_REGISTERS};
use crate::dwarf::{Term, TermLeaf, ValuePart};
use std::{cell::Cell, ops::Range};

/// An address that no process has, and that no chunk's header can hold.
pub const ASSEMBLED_ADDRESS: u64 = 0xa5a5 << 48;
/// Plans follow no pointer below this, which spares the engines a fault for each null pointer.
pub const FIRST_PAGE_END: u64 = PAGE_BYTES;
/// Compilers split only small objects into parts; the bound is for damaged recipes.
const MAX_ASSEMBLED_BITS: u64 = 8 << 12;
/// The end of what a chunk's header can address.
const ADDRESS_END: u64 = 1 << 48;

impl Chunk<'_> {
    fn is(self, kind: ChunkKind, addr: u64) -> bool {
        self.header.kind() == kind && self.header.addr() == addr
    }

    /// The part of its data from `addr` on, if it is memory that includes that address.
    fn span(self, addr: u64) -> Option<Range<usize>> {
        let start = addr.checked_sub(self.header.addr())? as usize;
        let end = self.header.data_bytes();
        if self.header.kind() != ChunkKind::Memory || start >= end {
            return None;
        }
        Some(start..end)
    }

    fn byte(self, index: usize) -> u8 {
        (self.data[index / 8] >> (index % 8 * 8)) as u8
    }

    fn number(self) -> Result<u128, Absence> {
        match (self.header.kind(), self.data) {
            (ChunkKind::Value, &[low]) => Ok(low.into()),
            (ChunkKind::Value, &[low, high]) => Ok(u128::from(high) << 64 | u128::from(low)),
            _ => Err(Absence::NotCaptured),
        }
    }
}

pub struct Snapshot<'a> {
    words: &'a [u64],
    /// The chunks from the one that was last read, since reads mostly come in the order of the fetches.
    recent: Cell<&'a [u64]>,
    leaves: &'a [TermLeaf],
    pub captured: &'a dyn Captured,
    assembled: Vec<AssembledPart>,
}

/// Some bits of the value at `ASSEMBLED_ADDRESS`.
struct AssembledPart {
    bits: Range<u64>,
    value: Result<u128, Absence>,
}

impl<'a> Snapshot<'a> {
    pub fn new(
        words: &'a [u64],
        leaves: &'a [TermLeaf],
        captured: &'a dyn Captured,
    ) -> Snapshot<'a> {
        Snapshot {
            words,
            recent: Cell::new(words),
            leaves,
            captured,
            assembled: Vec::new(),
        }
    }

    /// Takes the slot's first chunk as the value, and returns its address.
    pub fn assemble_register(&mut self) -> Result<u64, Absence> {
        let chunk = chunks(self.words).next().ok_or(Absence::NotCaptured)?;
        self.assembled.push(AssembledPart {
            bits: 0..chunk.data.len() as u64 * 64,
            value: Ok(chunk.number()?),
        });
        Ok(ASSEMBLED_ADDRESS)
    }

    /// The address of the first chunk after the leaves. An engine that cannot read the memory puts a
    /// value there.
    pub fn first_address(&self) -> Result<u64, Absence> {
        let chunk = chunks(self.words)
            .nth(self.leaves.len())
            .filter(|chunk| chunk.header.kind() != ChunkKind::Value)
            .ok_or(Absence::NotCaptured)?;
        Ok(chunk.header.addr())
    }

    /// Puts a value together, and returns its address. If no part of it is known, the first one says why.
    pub fn assemble(&mut self, parts: &[ValuePart]) -> Result<u64, Absence> {
        let mut start = 0;
        for part in parts {
            let end = (start + u64::from(part.bits)).min(MAX_ASSEMBLED_BITS);
            let value = match &part.term {
                Some(term) if part.bits <= 128 => self.evaluate(term, 0),
                _ => Err(Absence::OptimisedOut),
            };
            self.assembled.push(AssembledPart {
                bits: start..end,
                value,
            });
            start = end;
        }
        if self.assembled.iter().any(|part| part.value.is_ok()) {
            return Ok(ASSEMBLED_ADDRESS);
        }
        let reason = self.assembled.first().and_then(|part| part.value.err());
        Err(reason.unwrap_or(Absence::OptimisedOut))
    }

    /// `object` is the address of the object whose type holds the term.
    pub fn evaluate(&self, term: &Term, object: u64) -> Result<u128, Absence> {
        match term {
            Term::Const(value) => Ok((*value).into()),
            Term::Leaf(leaf) => self.leaf(*leaf),
            Term::Object => Ok(object.into()),
            Term::Field(offset, size) => self.number(object.wrapping_add(*offset), (*size).into()),
            Term::Load(addr, size) => self.number(self.word(addr, object)?, (*size).into()),
            Term::Binary(operator, class, terms) => {
                let left = self.evaluate(&terms[0], object)?;
                let right = self.evaluate(&terms[1], object)?;
                operator
                    .apply(*class, left, right)
                    .ok_or(Absence::OptimisedOut)
            }
            Term::Convert(from, to, term) => from
                .convert(self.evaluate(term, object)?, *to)
                .ok_or(Absence::OptimisedOut),
            Term::Select(terms) => {
                let [condition, then, otherwise] = &**terms;
                let chosen = if self.word(condition, object)? != 0 {
                    then
                } else {
                    otherwise
                };
                self.evaluate(chosen, object)
            }
        }
    }

    /// The low 64 bits of `evaluate`.
    pub fn word(&self, term: &Term, object: u64) -> Result<u64, Absence> {
        Ok(self.evaluate(term, object)? as u64)
    }

    fn leaf(&self, leaf: TermLeaf) -> Result<u128, Absence> {
        if let TermLeaf::Entry(reg) = leaf {
            let index = ENTRY_REGISTERS.iter().position(|known| known.0 == reg);
            let chunk = index.and_then(|index| chunks(self.captured.entry_slot()?).nth(index));
            return chunk.ok_or(Absence::OptimisedOut)?.number();
        }
        let index = self.leaves.iter().position(|&known| known == leaf);
        index
            .and_then(|index| chunks(self.words).nth(index))
            .ok_or(Absence::NotCaptured)?
            .number()
    }

    /// An unsigned number of up to 16 bytes.
    pub fn number(&self, addr: u64, size: u64) -> Result<u128, Absence> {
        self.bits(addr, 0, size.min(16) as u32 * 8)
    }

    /// `count` bits, at most 128, that start `skip` bits beyond `addr`.
    pub fn bits(&self, addr: u64, skip: u8, count: u32) -> Result<u128, Absence> {
        let skip = u32::from(skip);
        let count = count.min(128);
        if count == 0 {
            return Ok(0);
        }
        let mask = u128::MAX >> (128 - count);
        if let Some(offset) = assembled_offset(addr) {
            let start = offset * 8 + u64::from(skip);
            return Ok(self.assembled_bits(start..start + u64::from(count))? & mask);
        }
        let addr = addr.wrapping_add(u64::from(skip / 8));
        let skip = skip % 8;
        let size = ((skip + count).div_ceil(8) as usize).min(16);
        let (chunk, span) = self
            .find(addr, size)
            .ok_or_else(|| self.why_missing(addr))?;
        // An aligned number lies within one word.
        let start = span.start as u32 % 8 * 8 + skip;
        if start + count <= u64::BITS {
            return Ok(u128::from(chunk.data[span.start / 8] >> start) & mask);
        }
        let bytes = (span.start..span.start + size)
            .rev()
            .fold(0, |sum, index| sum << 8 | u128::from(chunk.byte(index)));
        Ok(bytes >> skip & mask)
    }

    fn assembled_bits(&self, wanted: Range<u64>) -> Result<u128, Absence> {
        let mut bits = 0;
        let mut reached = wanted.start;
        for AssembledPart { bits: range, value } in &self.assembled {
            if range.contains(&reached) && reached < wanted.end {
                let end = range.end.min(wanted.end);
                let part =
                    (*value)? >> (reached - range.start) & u128::MAX >> (128 - (end - reached));
                bits |= part << (reached - wanted.start);
                reached = end;
            }
        }
        if reached == wanted.end {
            Ok(bits)
        } else {
            Err(Absence::OptimisedOut)
        }
    }

    /// A chunk that has at least `len` bytes from `addr` on, and where in its data those start and end.
    fn find(&self, addr: u64, len: usize) -> Option<(Chunk<'a>, Range<usize>)> {
        for words in [self.recent.get(), self.words] {
            for chunk in chunks(words) {
                if let Some(span) = chunk.span(addr)
                    && span.len() >= len
                {
                    self.recent.set(&words[chunk.index..]);
                    return Some((chunk, span));
                }
            }
        }
        None
    }

    fn why_missing(&self, addr: u64) -> Absence {
        let impossible = !(FIRST_PAGE_END..ADDRESS_END).contains(&addr);
        if impossible || chunks(self.words).any(|chunk| chunk.is(ChunkKind::Unreadable, addr)) {
            Absence::Unreadable { addr }
        } else {
            Absence::CutShort
        }
    }

    /// Whether the object at this address can be read, as far as its first byte tells.
    pub fn check_readable(&self, addr: u64) -> Result<(), Absence> {
        if assembled_offset(addr).is_some() {
            Ok(())
        } else {
            self.number(addr, 1).map(drop)
        }
    }

    /// As many of `len` bytes as were fetched, and at least one if `len` is not 0.
    pub fn bytes(&self, addr: u64, len: u64) -> Result<Vec<u8>, Absence> {
        let mut bytes = Vec::new();
        while (bytes.len() as u64) < len {
            let at = addr.wrapping_add(bytes.len() as u64);
            if let Some((chunk, span)) = self.find(at, 1) {
                bytes.extend(
                    span.take((len - bytes.len() as u64) as usize)
                        .map(|index| chunk.byte(index)),
                );
                continue;
            }
            match self.number(at, 1) {
                Ok(byte) => bytes.push(byte as u8),
                Err(absence) if bytes.is_empty() => return Err(absence),
                Err(_) => break,
            }
        }
        Ok(bytes)
    }

    /// What is known of the rest of the `len` bytes at `addr`.
    pub fn digest(&self, addr: u64, len: u64) -> Rest {
        let mut digests = chunks(self.words)
            .filter(|chunk| chunk.is(ChunkKind::Digest, addr))
            .map(digest_of);
        digests
            .find(|rest| matches!(rest, Rest::Digest { len: known, .. } if *known == len))
            .unwrap_or(Rest::Unknown)
    }

    /// The string that `EmitString` fetched from this address.
    pub fn c_string(&self, addr: u64) -> Result<(Vec<u8>, Option<Rest>), Absence> {
        let mut all = chunks(self.words).peekable();
        while let Some(chunk) = all.next() {
            if !chunk.is(ChunkKind::Memory, addr) {
                continue;
            }
            let words: Vec<[u8; 8]> = chunk.data.iter().map(|word| word.to_le_bytes()).collect();
            let mut text = words.into_flattened();
            text.truncate(chunk.header.data_bytes());
            if let Some(end) = memchr::memchr(0, &text) {
                text.truncate(end);
                return Ok((text, None));
            }
            match all
                .peek()
                .filter(|next| next.is(ChunkKind::Digest, addr))
                .map(|&next| digest_of(next))
            {
                Some(Rest::Digest { len, .. }) if len == text.len() as u64 => {
                    return Ok((text, None));
                }
                Some(rest) => return Ok((text, Some(rest))),
                None => {}
            }
        }
        Err(self.why_missing(addr))
    }

    /// The addresses of what the plan found in the collection at `owner`. A collection that was reached along two
    /// paths gives them twice.
    pub fn items(&self, owner: u64) -> impl Iterator<Item = u64> {
        let all = chunks(self.words).skip(self.leaves.len());
        let marked = all
            .clone()
            .zip(all.skip(1))
            .filter(move |(mark, _)| mark.number() == Ok(owner.into()));
        marked.map(|(_, item)| item.header.addr())
    }
}

fn assembled_offset(addr: u64) -> Option<u64> {
    addr.checked_sub(ASSEMBLED_ADDRESS)
        .filter(|&offset| offset < MAX_ASSEMBLED_BITS / 8)
}

fn digest_of(digest: Chunk) -> Rest {
    match *digest.data {
        [len, hash] if len & DIGEST_INCOMPLETE == 0 => Rest::Digest { len, hash },
        _ => Rest::Unknown,
    }
}
