//! Decides whether a function can be copied, and has its copy generated.
//!
//! Nothing here changes the target's code. All reading and planning is done first, so that a failure
//! leaves the function with its traps.

use super::copies::Copies;
use crate::arch::{self, FUNCTION_ALIGNMENT, Image, TRAP};
use crate::attach::engine::rewrite::{
    BranchIndex, CopyOptions, CopyPatch, CopySite, FunctionCopy, MovableFunction,
};
use crate::attach::engine::trap::{Arena, ArmedModule};
use crate::attach::target::inject::Injectable;
use crate::attach::target::memory::Memory;
use crate::base::LinkAddr;
use crate::dwarf::{Body, Module};
use crate::probe::Armed;
use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::{Arc, Weak};

/// Why a function keeps its traps.
type Reason = Box<dyn std::error::Error>;

/// A function that has been decoded, and found fit to be copied.
pub struct Promotion(MovableFunction);

thread_local! {
    /// Worked out once for each module, however many processes and runs map it.
    static BRANCHES: RefCell<Vec<(Weak<Module>, Rc<BranchIndex>)>> = const { RefCell::new(Vec::new()) };
}

fn branches_of(module: &Arc<Module>) -> Rc<BranchIndex> {
    let wanted = Arc::downgrade(module);
    BRANCHES.with_borrow_mut(|all| {
        all.retain(|(known, _)| known.strong_count() > 0);
        if let Some((_, branches)) = all.iter().find(|(known, _)| known.ptr_eq(&wanted)) {
            return branches.clone();
        }
        let branches = Rc::new(BranchIndex::of(module));
        all.push((wanted, branches.clone()));
        branches
    })
}

impl Promotion {
    /// Decodes the function `body`, whose sites are `sites`, or says why it keeps its traps.
    pub fn examine(
        memory: &Memory,
        copies: &Copies,
        armed: &ArmedModule,
        mut body: Body,
        sites: &[Armed],
    ) -> Result<Promotion, Reason> {
        if let Some(reason) = &copies.traps_only {
            return Err(reason.as_str().into());
        }
        if sites.iter().any(|site| site.stopping) {
            return Err("a handler in the function must stop the thread".into());
        }
        if body
            .ranges
            .iter()
            .any(|range| armed.sequences.overlap(range))
        {
            return Err("the function holds a restartable sequence".into());
        }
        let Some(mut entries) = body.landing_pads.take() else {
            return Err("the function's exception table cannot be read".into());
        };
        let module = &armed.mapped.module;
        let branches = &branches_of(module);
        for range in &mut body.ranges {
            add_padding(range, armed, branches);
        }
        entries.extend(branches.ways_into(&body.ranges));
        entries.push(body.entry);

        let mut texts = Vec::new();
        let mut previous_end = 0;
        for range in &body.ranges {
            let loaded = armed.pc_of(range.start)..armed.pc_of(range.end);
            if loaded.start < previous_end || copies.covers_any_of(&loaded) {
                return Err("the function overlaps another".into());
            }
            previous_end = loaded.end;
            texts.push((loaded.start, original_code(memory, armed, range)?));
            entries.extend(symbols_in(module, range));
        }
        let entries = entries.into_iter().map(|addr| armed.pc_of(addr)).collect();
        let code_at = |pc| module.bytes_from(armed.linked(pc));
        Ok(Promotion(MovableFunction::new(
            texts,
            entries,
            body.compiled,
            code_at,
        )?))
    }

    /// Generates the copy for a place in `arena`, which `thread` maps more of if need be. `module`
    /// is the range of addresses that the copy must be near.
    pub fn generate(
        &self,
        sites: &[CopySite],
        options: CopyOptions,
        arena: &mut Arena,
        module: &Range<u64>,
        thread: &mut Injectable,
    ) -> Result<(FunctionCopy, CopyPatch), Reason> {
        if arena.room_for_copies().is_empty() {
            thread.inject(|injector| arena.grow(injector, module, FUNCTION_ALIGNMENT))?;
        }
        // The size is known only afterwards, and a copy is good only for the address that it was generated for.
        loop {
            let start = arena.room_for_copies().start;
            let (function, patch) = self.0.copy(start, sites, options)?;
            let end = function.code.range.end;
            if end > arena.room_for_copies().end {
                let bytes = end - start + FUNCTION_ALIGNMENT;
                thread.inject(|injector| arena.grow(injector, module, bytes))?;
            }
            if arena.room_for_copies().start == start {
                arena.use_up_to(end);
                return Ok((function, patch));
            }
        }
    }
}

/// Extends a range of a function over the unused padding after it, which gives room for jumps.
fn add_padding(range: &mut Range<LinkAddr>, armed: &ArmedModule, branches: &BranchIndex) {
    let module = &armed.mapped.module;
    let padding = range.end..LinkAddr(range.end.0.next_multiple_of(FUNCTION_ALIGNMENT));
    let is_entered = branches
        .ways_into(std::slice::from_ref(&padding))
        .next()
        .is_some();
    let is_unused = !is_entered
        && armed.sites_in(&padding).is_empty()
        && module.symbol_at(padding.start).is_none();
    if is_unused && module.bytes(padding.clone()).is_some_and(arch::is_padding) {
        range.end = padding.end;
    }
}

/// The file's bytes for a range, if memory holds just those and our traps. What we know of the ways
/// into a function comes from the file, so code that differs from it is not copied.
fn original_code(
    memory: &Memory,
    armed: &ArmedModule,
    range: &Range<LinkAddr>,
) -> Result<Vec<u8>, Reason> {
    let Some(original) = armed.mapped.module.bytes(range.clone()) else {
        return Err("the function lies outside its file".into());
    };
    if !armed.has_all_traps_in(range) {
        return Err("the function's code is writable, or differs from its file".into());
    }
    let mut expected = original.to_vec();
    for site in armed.sites_in(range) {
        let offset = (site.addr.0 - range.start.0) as usize;
        if let Some(head) = expected.get_mut(offset..offset + TRAP.len()) {
            head.copy_from_slice(&TRAP);
        }
    }
    if memory.bytes(armed.pc_of(range.start)..armed.pc_of(range.end))? != expected {
        return Err("the function's code differs from its file".into());
    }
    Ok(original.to_vec())
}

/// The addresses of the symbols in a range. Other modules may enter a function at any of them.
fn symbols_in(module: &Module, range: &Range<LinkAddr>) -> Vec<LinkAddr> {
    let symbols = module.symbols();
    let first = symbols.partition_point(|symbol| symbol.addr < range.start);
    let end = symbols.partition_point(|symbol| symbol.addr < range.end);
    let inside = &symbols[first..end.max(first)];
    inside.iter().map(|symbol| symbol.addr).collect()
}
