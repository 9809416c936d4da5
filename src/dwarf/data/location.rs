//! Where a value is at one place, in terms of what the running thread holds.

use super::term::{NumberClass, Operator, Term, TermLeaf, ValuePart};
use crate::arch::Reg;
use std::ops::Range;

/// A longer constant, or a longer piece of memory within a value, is cut. Compilers split only small
/// objects, and every eight bytes cost a term.
const MAX_PART_BYTES: usize = 512;

#[derive(Clone, Debug, PartialEq)]
pub enum Location {
    Absent,
    Memory(Term),
    /// In registers, constants and computed pieces, from the lowest bit up.
    Parts(Vec<ValuePart>),
    /// A pointer that was optimised away, though what it pointed at is here.
    Pointee(Box<Location>),
}

impl Location {
    /// The low bytes of a term's value.
    pub fn value(term: Term, bytes: u8) -> Location {
        Location::Parts(vec![ValuePart::new(u32::from(bytes) * 8, term)])
    }

    /// A value of 64 bits, which is absent if there is no term.
    pub fn word(term: Option<Term>) -> Location {
        term.map_or(Location::Absent, |term| Location::value(term, 8))
    }

    pub fn register(reg: Reg) -> Location {
        Location::value(Term::reg(reg), if reg.is_general() { 8 } else { 16 })
    }

    pub fn constant(bytes: &[u8]) -> Location {
        let mut parts = Vec::new();
        for bytes in bytes[..bytes.len().min(MAX_PART_BYTES)].chunks(8) {
            let mut word = [0; 8];
            word[..bytes.len()].copy_from_slice(bytes);
            parts.push(ValuePart::new(
                bytes.len() as u32 * 8,
                Term::Const(u64::from_le_bytes(word)),
            ));
        }
        Location::Parts(parts)
    }

    /// Whether it is in a module's data or in thread-local storage.
    pub fn is_static(&self) -> bool {
        let varies =
            |term: &Term| matches!(term, Term::Leaf(TermLeaf::Reg(_) | TermLeaf::Entry(_)));
        matches!(self, Location::Memory(addr) if !addr.any(&varies))
    }

    pub fn is_constant(&self) -> bool {
        let is_constant = |part: &ValuePart| matches!(part.term, Some(Term::Const(_)));
        matches!(self, Location::Parts(parts) if parts.iter().all(is_constant))
    }

    /// The location of what lies so many bytes further on.
    pub fn plus(&self, bytes: u64) -> Location {
        match self {
            Location::Memory(addr) => Location::Memory(addr.clone().plus(bytes)),
            _ if bytes == 0 => self.clone(),
            Location::Parts(parts) => {
                Location::Parts(slice(parts, bytes.saturating_mul(8)..u64::MAX))
            }
            _ => Location::Absent,
        }
    }

    /// The location of what the pointer that lies here points at.
    pub fn target(&self) -> Location {
        match self {
            Location::Pointee(target) => (**target).clone(),
            _ => self.read(0, 64).map_or(Location::Absent, Location::Memory),
        }
    }

    /// These bits of the value, as parts. Those that it does not have are one part with no term.
    pub fn parts(&self, bits: Range<u64>) -> Vec<ValuePart> {
        let mut parts = match self {
            Location::Parts(parts) => slice(parts, bits.clone()),
            Location::Memory(addr) => slice(&loads(addr, bits.end.div_ceil(8)), bits.clone()),
            Location::Absent | Location::Pointee(_) => Vec::new(),
        };
        let found: u64 = parts.iter().map(|part| u64::from(part.bits)).sum();
        let missing = (bits.end - bits.start).saturating_sub(found);
        if missing > 0 {
            parts.push(ValuePart {
                bits: u32::try_from(missing).unwrap_or(u32::MAX),
                term: None,
            });
        }
        parts
    }

    /// The unsigned number in `width` bits, at most 64, that start `skip` bits in.
    pub fn read(&self, skip: u8, width: u8) -> Option<Term> {
        if let (Location::Memory(addr), 0, 8 | 16 | 32 | 64) = (self, skip, width) {
            return Some(addr.clone().load(width / 8));
        }
        let start = u64::from(skip);
        let mut sum: Option<Term> = None;
        let mut filled = 0;
        for ValuePart { bits, term } in self.parts(start..start + u64::from(width.min(64))) {
            let shifted = low_bits(term?, bits).word(Operator::Shl, Term::Const(filled));
            sum = Some(match sum {
                Some(lower) => lower.word(Operator::Or, shifted),
                None => shifted,
            });
            filled += u64::from(bits);
        }
        sum
    }
}

fn low_bits(term: Term, bits: u32) -> Term {
    let is_general = matches!(term, Term::Leaf(TermLeaf::Reg(reg) | TermLeaf::Entry(reg)) if Reg(reg).is_general());
    if is_general && bits == 64 {
        return term;
    }
    term.word(
        Operator::And,
        Term::Const(u64::MAX >> (64 - bits.clamp(1, 64))),
    )
}

/// The first bytes at an address, as parts that each load at most a word.
fn loads(addr: &Term, bytes: u64) -> Vec<ValuePart> {
    let bytes = bytes.min(MAX_PART_BYTES as u64);
    let mut parts = Vec::new();
    for offset in (0..bytes).step_by(8) {
        let size = (bytes - offset).min(8) as u8;
        parts.push(ValuePart::new(
            u32::from(size) * 8,
            addr.clone().plus(offset).load(size),
        ));
    }
    parts
}

/// What the parts hold of the bits `wanted`.
fn slice(parts: &[ValuePart], wanted: Range<u64>) -> Vec<ValuePart> {
    let mut sliced = Vec::new();
    let mut start = 0;
    for part in parts {
        let end = start + u64::from(part.bits);
        let overlap = start.max(wanted.start)..end.min(wanted.end);
        if !overlap.is_empty() {
            let class = if part.bits > 64 {
                NumberClass::Unsigned(16)
            } else {
                NumberClass::WORD
            };
            let term = match overlap.start - start {
                0 => part.term.clone(),
                skipped => part
                    .term
                    .clone()
                    .map(|term| term.binary(Operator::Shr, class, Term::Const(skipped))),
            };
            sliced.push(ValuePart {
                bits: (overlap.end - overlap.start) as u32,
                term,
            });
        }
        start = end;
    }
    sliced
}
