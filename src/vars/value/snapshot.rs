//! One slot of a capture, seen as sparse memory.
//!
//! A value that lies in registers is put together at `LOCAL`, an address that no process has, so that the decoder
//! deals in addresses alone. Slots come from traces and from buffers that the target can overwrite: nothing in them
//! is trusted.

use super::capture::{Chunk, ChunkKind, DIGEST_INCOMPLETE, chunks};
use super::tree::{Absence, Rest};
use super::variable::Captured;
use crate::dwarf::{Leaf, Part, Term};
use std::{cell::Cell, ops::Range};

pub const LOCAL: u64 = 0xa5a5 << 48;
/// Plans follow no pointer below this, which spares the engines a fault for each null pointer.
pub const FIRST_PAGE_END: u64 = 4096;
/// The chunks of an entry slot, by DWARF number: the integer arguments, and then `xmm0` to `xmm7`. A slot ends after
/// the last one that its function needs.
pub const ENTRY_REGISTERS: [u16; 14] = [5, 4, 1, 2, 8, 9, 17, 18, 19, 20, 21, 22, 23, 24];
/// Compilers split only small objects into parts; the bound is for damaged recipes.
const MAX_LOCAL_BITS: u64 = 8 << 12;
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
        (self.header.kind() == ChunkKind::Memory && start < end).then_some(start..end)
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
    leaves: &'a [Leaf],
    pub captured: &'a dyn Captured,
    /// The parts at `LOCAL`, each with the bits that it covers.
    local: Vec<(Range<u64>, Result<u128, Absence>)>,
}

impl<'a> Snapshot<'a> {
    pub fn new(words: &'a [u64], leaves: &'a [Leaf], captured: &'a dyn Captured) -> Snapshot<'a> {
        Snapshot {
            words,
            recent: Cell::new(words),
            leaves,
            captured,
            local: Vec::new(),
        }
    }

    pub fn take_register(&mut self) -> Result<u64, Absence> {
        let chunk = chunks(self.words).next().ok_or(Absence::NotCaptured)?;
        self.local
            .push((0..chunk.data.len() as u64 * 64, Ok(chunk.number()?)));
        Ok(LOCAL)
    }

    pub fn first_address(&self) -> Result<u64, Absence> {
        Ok(chunks(self.words)
            .nth(self.leaves.len())
            .ok_or(Absence::NotCaptured)?
            .header
            .addr())
    }

    pub fn assemble(&mut self, parts: &[Part]) -> Result<u64, Absence> {
        let mut start = 0;
        for Part(bits, term) in parts {
            let end = (start + u64::from(*bits)).min(MAX_LOCAL_BITS);
            let value = term
                .as_ref()
                .filter(|_| *bits <= 128)
                .ok_or(Absence::OptimisedOut);
            self.local
                .push((start..end, value.and_then(|term| self.evaluate(term, 0))));
            start = end;
        }
        match self
            .local
            .iter()
            .find(|(_, value)| value.is_ok())
            .or(self.local.first())
        {
            Some((_, value)) => value.map(|_| LOCAL),
            None => Err(Absence::OptimisedOut),
        }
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
                let (left, right) = (
                    self.evaluate(&terms[0], object)?,
                    self.evaluate(&terms[1], object)?,
                );
                operator
                    .apply(*class, left, right)
                    .ok_or(Absence::OptimisedOut)
            }
            Term::Convert(from, to, term) => from
                .convert(self.evaluate(term, object)?, *to)
                .ok_or(Absence::OptimisedOut),
            Term::Select(terms) => self.evaluate(
                &terms[if self.word(&terms[0], object)? != 0 {
                    1
                } else {
                    2
                }],
                object,
            ),
        }
    }

    pub fn word(&self, term: &Term, object: u64) -> Result<u64, Absence> {
        Ok(self.evaluate(term, object)? as u64)
    }

    fn leaf(&self, leaf: Leaf) -> Result<u128, Absence> {
        if let Leaf::Entry(reg) = leaf {
            let index = ENTRY_REGISTERS.iter().position(|&known| known == reg);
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
        let (skip, count) = (u32::from(skip), count.min(128));
        if count == 0 {
            return Ok(0);
        }
        let mask = u128::MAX >> (128 - count);
        if let Some(offset) = local_offset(addr) {
            let start = offset * 8 + u64::from(skip);
            return Ok(self.local_bits(start..start + u64::from(count))? & mask);
        }
        let (addr, skip) = (addr.wrapping_add(u64::from(skip / 8)), skip % 8);
        let size = ((skip + count).div_ceil(8) as usize).min(16);
        let (chunk, span) = self
            .find(addr, |_, span| span.len() >= size)
            .ok_or_else(|| self.why_missing(addr))?;
        let bytes = (span.start..span.start + size)
            .rev()
            .fold(0, |sum, index| sum << 8 | u128::from(chunk.byte(index)));
        Ok(bytes >> skip & mask)
    }

    fn local_bits(&self, wanted: Range<u64>) -> Result<u128, Absence> {
        let (mut bits, mut reached) = (0, wanted.start);
        for (range, value) in &self.local {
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

    fn find(
        &self,
        addr: u64,
        fits: impl Fn(Chunk, &Range<usize>) -> bool,
    ) -> Option<(Chunk<'a>, Range<usize>)> {
        [self.recent.get(), self.words]
            .into_iter()
            .find_map(|mut words| {
                for chunk in chunks(words) {
                    if let Some(span) = chunk.span(addr).filter(|span| fits(chunk, span)) {
                        self.recent.set(words);
                        return Some((chunk, span));
                    }
                    words = &words[1 + chunk.data.len()..];
                }
                None
            })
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
    pub fn reach(&self, addr: u64) -> Result<(), Absence> {
        if local_offset(addr).is_some() {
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
            if let Some((chunk, span)) = self.find(at, |_, _| true) {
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
            .map(rest);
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
            let bytes = (0..chunk.header.data_bytes()).map(|index| chunk.byte(index));
            let text: Vec<u8> = bytes.take_while(|&byte| byte != 0).collect();
            if text.len() < chunk.header.data_bytes() {
                return Ok((text, None));
            }
            match all
                .peek()
                .filter(|next| next.is(ChunkKind::Digest, addr))
                .map(|&next| rest(next))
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

fn local_offset(addr: u64) -> Option<u64> {
    addr.checked_sub(LOCAL)
        .filter(|&offset| offset < MAX_LOCAL_BITS / 8)
}

fn rest(digest: Chunk) -> Rest {
    match *digest.data {
        [len, hash] if len & DIGEST_INCOMPLETE == 0 => Rest::Digest { len, hash },
        _ => Rest::Unknown,
    }
}
