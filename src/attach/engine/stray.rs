//! Patches that the program has copied to another address, along with its code.
//!
//! Hooking libraries, loaders and programs that move their code copy our traps and covers without
//! knowing. Reading cannot be noticed, but running such a copy can. A copied trap raises SIGTRAP at
//! an address where we planted none. A copied cover starts with a relative jump, which now misses
//! our arena by as much as the code was moved, and nearly always faults. In both cases the bytes
//! around tell where the copy came from, and the program gets its own instructions there.
//!
//! Not promised: a copy of less than `LEAST_EVIDENCE` bytes, and a jump that lands in other code.

use super::patcher::Patcher;
use super::rewrite::ProgramPoint;
use super::trap::ArmedModule;
use crate::arch::TRAP;
use crate::attach::target::memory::Memory;
use crate::base::LinkAddr;
use std::io;

/// How many bytes on each side of a trap are compared with the code around each site.
const CONTEXT_BYTES: u64 = 24;
/// Fewer matching bytes than this might be a coincidence, and the trap the program's own.
const LEAST_EVIDENCE: usize = 8;

/// If the trap at `addr` is a copy of one of ours, puts the program's own bytes there. Returns
/// whether it did.
pub fn repair_trap(patcher: &Patcher, addr: u64) -> io::Result<bool> {
    if let Some(index) = patcher.traps.module_at(addr) {
        let module = &patcher.traps.modules[index];
        if module.original_at(module.linked(addr)) == Some(&TRAP) {
            return Ok(false);
        }
    }
    let before = readable(
        &patcher.memory,
        (1..=CONTEXT_BYTES).map(|n| addr.wrapping_sub(n)),
    );
    let after = readable(
        &patcher.memory,
        (0..CONTEXT_BYTES).map(|n| addr.wrapping_add(n)),
    );

    let mut best_evidence = LEAST_EVIDENCE;
    let mut best: Vec<&[u8]> = Vec::new();
    for module in &patcher.traps.modules {
        for site in module.wanted.iter() {
            let start = site.addr.0;
            let evidence = matching(module, &after, (0..).map(|n| start.wrapping_add(n)))
                + matching(module, &before, (1..).map(|n| start.wrapping_sub(n)));
            if evidence > best_evidence {
                best_evidence = evidence;
                best.clear();
            }
            if evidence == best_evidence {
                best.extend(module.original_at(site.addr));
            }
        }
    }
    best.dedup();
    // Two sites with the same surroundings and different instructions leave us with a guess.
    let [original] = best[..] else {
        return Ok(false);
    };
    if *original == TRAP {
        return Ok(false);
    }
    patcher.memory.write(addr, original)?;
    Ok(true)
}

/// The bytes at these addresses, up to the first that cannot be read.
fn readable(memory: &Memory, addresses: impl Iterator<Item = u64>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for addr in addresses {
        let mut byte = [0];
        if memory.read(addr, &mut byte).is_err() {
            break;
        }
        bytes.extend(byte);
    }
    bytes
}

/// How many of `found` are the file's bytes at `addresses`, before the first that is not. A trap in
/// `found` may be another copied one, so it neither counts nor ends the match.
fn matching(module: &ArmedModule, found: &[u8], addresses: impl Iterator<Item = u64>) -> usize {
    let mut count = 0;
    for (byte, addr) in found.iter().zip(addresses) {
        if TRAP.contains(byte) {
            continue;
        }
        match module.original_at(LinkAddr(addr)) {
            Some(original) if original.first() == Some(byte) => count += 1,
            _ => break,
        }
    }
    count
}

/// For a thread that has jumped to `pc` and cannot run there: if it came from a copy of a cover,
/// puts the program's own code in its place, and returns the address at which the thread goes on.
pub fn repair_jump(patcher: &Patcher, pc: u64) -> io::Result<Option<u64>> {
    let copies = &patcher.copies;
    for cover in copies.covers().chain(copies.former_covers()) {
        let entry = ProgramPoint {
            pc: cover.start,
            fired: false,
        };
        let Some(meant) = cover.function.continuation(entry) else {
            continue;
        };
        let moved_to = cover.start.wrapping_add(pc.wrapping_sub(meant));
        let len = cover.overlay.len() as u64;
        let Ok(found) = patcher.memory.bytes(moved_to..moved_to.saturating_add(len)) else {
            continue;
        };
        let pairs = found.iter().zip(&cover.overlay);
        let copied = pairs.take_while(|(found, ours)| found == ours).count();
        if copied >= LEAST_EVIDENCE.min(cover.overlay.len()) {
            patcher.memory.write(moved_to, &cover.original[..copied])?;
            return Ok(Some(moved_to));
        }
    }
    Ok(None)
}
