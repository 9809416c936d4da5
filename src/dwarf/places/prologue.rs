//! Where a function's prologue ends.
//!
//! Unoptimised code describes its parameters by their homes in the frame, which are right only once
//! the prologue has stored them. So its calls are reported after the prologue. Optimised code
//! describes them from the first instruction, and may leave before its prologue has run.

use super::outline::Outline;
use crate::arch::{Effect, Instruction};
use crate::base::LinkAddr;
use std::ops::Range;

/// The first address at which the parameters can be read, and which every call passes.
pub fn body_start(outline: &Outline) -> LinkAddr {
    if needs_prologue(outline)
        && let Some(start) = prologue_end(outline)
        && is_always_passed(outline, start)
    {
        return start;
    }
    outline.routine.entry
}

fn needs_prologue(outline: &Outline) -> bool {
    let routine = outline.routine;
    // A Go function starts over after it has grown its stack, so a call can pass its entry twice.
    if is_go(outline) {
        return true;
    }
    if routine.die().is_none() {
        return false;
    }
    let is_optimised = outline.code.is_none_or(|code| code.routines().is_optimised);
    !is_optimised || routine.has_stored_parameters && !routine.has_location_lists
}

fn prologue_end(outline: &Outline) -> Option<LinkAddr> {
    let entry = outline.routine.entry;
    let part = outline
        .routine
        .parts
        .iter()
        .find(|part| part.contains(&entry))?;
    let all = outline.rows.iter().map(|scoped| &scoped.row);
    let mut rows = all.filter(|row| (entry..part.end).contains(&row.addr));
    if let Some(marked) = rows.clone().find(|row| row.ends_prologue) {
        return Some(marked.addr);
    }
    // gcc marks no row, and by convention the second is the first of the body.
    let is_assembly = outline.language() == Some(gimli::DW_LANG_Mips_Assembler);
    if outline.code?.routines().is_from_gcc && !is_assembly {
        return Some(rows.nth(1)?.addr);
    }
    None
}

fn is_always_passed(outline: &Outline, start: LinkAddr) -> bool {
    let graph = outline.graph();
    let entry = outline.routine.entry;
    let (Some(first), Some(last)) = (graph.index_of(entry), graph.index_of(start)) else {
        return false;
    };
    let growth = stack_growth(outline).unwrap_or_default();
    graph.instructions[first..last]
        .iter()
        .all(|instruction| match instruction.effect {
            Effect::Jump(target) | Effect::Branch(target) => {
                (entry..=start).contains(&target) || growth.contains(&target)
            }
            Effect::Computed { .. } | Effect::Return | Effect::Stop => false,
            Effect::Next | Effect::Nothing | Effect::Call(_) => true,
        })
}

/// In Go, the block that grows the stack and then starts the function over. When it runs is up to
/// the runtime.
pub fn stack_growth(outline: &Outline) -> Option<Range<LinkAddr>> {
    if !is_go(outline) {
        return None;
    }
    let graph = outline.graph();
    let entry = graph.index_of(outline.routine.entry)?;
    let restart = graph.jumps_to(entry).last()?;
    let first = (entry + 1..=restart)
        .rev()
        .find(|&index| graph.jumps_to(index).next().is_some())?;
    let grows = |instruction: &Instruction| {
        let Effect::Call(Some(callee)) = instruction.effect else {
            return false;
        };
        let names = outline.binary.symbols().aliases(callee);
        names
            .iter()
            .any(|symbol| symbol.name.starts_with("runtime.morestack"))
    };
    if !graph.instructions[first..=restart].iter().any(grows) {
        return None;
    }
    Some(graph.instructions[first].addr..graph.instructions[restart].end())
}

fn is_go(outline: &Outline) -> bool {
    outline.language() == Some(gimli::DW_LANG_Go)
}
