//! Where a function's indirect jumps go.
//!
//! A jump table is found from the instruction that takes its address, and is read for as long as its
//! entries point at instructions of the function. That can find too many targets, which costs a
//! needless guard at worst. Code that nothing else leads to is taken for a target too, which covers
//! computed `goto`.

use super::instruction::{AddressTaken, Effect, Image, Instruction};
use crate::arch::native::tables::{table_readings, table_uses};
use crate::base::LinkAddr;
use rustc_hash::FxHashSet;
use std::ops::Range;
use std::rc::Rc;

/// A function whose direct jumps are known. Instructions are named by their index.
pub struct TableSearch<'f> {
    pub image: &'f dyn Image,
    pub parts: &'f [Range<LinkAddr>],
    pub instructions: &'f [Instruction],
    pub entry: Option<usize>,
}

/// An indirect jump, and the instructions of its function that it may lead to.
pub struct ResolvedJump {
    pub from: usize,
    /// All the jumps that have no table of their own share one list.
    pub targets: Rc<[usize]>,
    /// It picks a place in this function. Otherwise it is more likely to be a tail call.
    pub dispatch: bool,
}

struct JumpTable {
    taken_by: usize,
    targets: Vec<usize>,
}

impl TableSearch<'_> {
    /// `orphans` are the instructions that nothing is yet known to lead to.
    pub fn resolve(&self, orphans: impl Iterator<Item = usize>) -> Vec<ResolvedJump> {
        let uses = table_uses(self.image, self.parts);
        let mut tables = self.tables(&uses.addresses);
        let mut resolved = Vec::new();
        let mut without_table = Vec::new();
        for jump in uses.jumps {
            let is_in_run = |table: &JumpTable| jump.run.contains(&table.taken_by);
            match tables.iter().rposition(is_in_run) {
                Some(own) if jump.reads_table => resolved.push(ResolvedJump {
                    from: jump.index,
                    targets: tables.remove(own).targets.into(),
                    dispatch: true,
                }),
                _ => without_table.push(jump),
            }
        }

        // The other jumps may go to any orphan, and wherever a table that no jump has claimed leads.
        let claimed: FxHashSet<usize> = resolved
            .iter()
            .flat_map(|jump| jump.targets.iter().copied())
            .collect();
        let mut unclaimed: Vec<usize> = orphans
            .filter(|index| self.is_code(*index) && !claimed.contains(index))
            .collect();
        for table in tables {
            unclaimed.extend(table.targets);
        }
        if unclaimed.is_empty() {
            return resolved;
        }
        unclaimed.sort_unstable();
        unclaimed.dedup();
        let unclaimed: Rc<[usize]> = unclaimed.into();
        for jump in without_table {
            resolved.push(ResolvedJump {
                from: jump.index,
                targets: unclaimed.clone(),
                dispatch: jump.reads_table,
            });
        }
        resolved
    }

    /// False for padding.
    fn is_code(&self, index: usize) -> bool {
        !matches!(
            self.instructions[index].effect,
            Effect::Nothing | Effect::Stop
        )
    }

    fn index_of(&self, addr: LinkAddr) -> Option<usize> {
        self.instructions
            .binary_search_by_key(&addr, |instruction| instruction.addr)
            .ok()
    }

    /// Those of the addresses that lead to instructions of the function.
    fn tables(&self, addresses: &[AddressTaken]) -> Vec<JumpTable> {
        let mut starts: Vec<LinkAddr> = addresses.iter().map(|taken| taken.addr).collect();
        starts.sort_unstable();
        let mut tables = Vec::new();
        for taken in addresses {
            // A table ends where the next thing that the function refers to begins.
            let mut bytes = self.image.bytes_from(taken.addr);
            if let Some(next) = starts.get(starts.partition_point(|&start| start <= taken.addr)) {
                bytes = &bytes[..bytes.len().min((next.0 - taken.addr.0) as usize)];
            }
            let targets = self.targets(taken.addr, bytes);
            if !targets.is_empty() {
                tables.push(JumpTable {
                    taken_by: taken.by,
                    targets,
                });
            }
        }
        tables
    }

    /// `start` may be the address of a label, or of a table whose contents are `bytes`.
    fn targets(&self, start: LinkAddr, bytes: &[u8]) -> Vec<usize> {
        let mut targets = Vec::new();
        if let Some(label) = self.index_of(start) {
            targets.push(label);
        } else {
            for reading in table_readings(start, bytes) {
                for addr in reading {
                    match self.index_of(addr) {
                        Some(index) => targets.push(index),
                        // Cases that cannot happen point just past the function's end.
                        None if self.parts.iter().any(|part| part.end == addr) => {}
                        None => break,
                    }
                }
            }
        }
        targets.retain(|&index| Some(index) != self.entry);
        targets.sort_unstable();
        targets.dedup();
        targets
    }
}
