//! A machine function and the instances that are inlined into it, each of which is a scope.

use super::place::Function;
use crate::base::LinkAddr;
use crate::dwarf::elf::layout::LoadLayout;
use crate::dwarf::read::declaration::Declaration;
use crate::dwarf::read::routine::{FunctionInstance, Routine};
use std::ops::{Index, IndexMut, Range};
use std::sync::Arc;

/// The index of the scope that is the machine function itself.
pub const OUTERMOST: usize = 0;

pub struct InlineScope<'m> {
    pub function: Arc<Function>,
    pub declaration: &'m Declaration,
    pub parent: Option<usize>,
    pub ranges: Vec<Range<LinkAddr>>,
    /// `None` if nothing is left of it.
    pub entry: Option<ViewAddr>,
}

/// An address, and one of the rows at it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ViewAddr {
    pub addr: LinkAddr,
    pub view: u16,
}

/// Scopes are numbered as the routine's instances are, so parents come before their children.
pub struct ScopeTree<'m> {
    scopes: Vec<InlineScope<'m>>,
    /// From each address on, the innermost scope whose ranges cover it.
    innermost: Vec<(LinkAddr, usize)>,
}

impl<'m> ScopeTree<'m> {
    pub fn new(layout: &LoadLayout, routine: &'m Routine) -> ScopeTree<'m> {
        let mut scopes = Vec::new();
        for instance in &routine.instances {
            scopes.push(read_scope(layout, routine, instance, &scopes));
        }
        ScopeTree {
            innermost: innermost_by_address(&scopes),
            scopes,
        }
    }

    pub fn all(&self) -> &[InlineScope<'m>] {
        &self.scopes
    }

    /// The innermost scope whose ranges cover an address.
    pub fn at(&self, addr: LinkAddr) -> usize {
        let before = &self.innermost[..self.innermost.partition_point(|&(start, _)| start <= addr)];
        before.last().map_or(OUTERMOST, |&(_, scope)| scope)
    }

    /// The scope, and then those that it is inlined into.
    pub fn chain(&self, scope: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(scope), |&scope| self.scopes[scope].parent)
    }
}

impl<'m> Index<usize> for ScopeTree<'m> {
    type Output = InlineScope<'m>;

    fn index(&self, scope: usize) -> &InlineScope<'m> {
        &self.scopes[scope]
    }
}

impl IndexMut<usize> for ScopeTree<'_> {
    fn index_mut(&mut self, scope: usize) -> &mut Self::Output {
        &mut self.scopes[scope]
    }
}

/// `earlier` has the scopes of the instances before this one.
fn read_scope<'m>(
    layout: &LoadLayout,
    routine: &Routine,
    instance: &'m FunctionInstance,
    earlier: &[InlineScope],
) -> InlineScope<'m> {
    let ranges;
    let mut entry = None;
    let mut inlined_into = None;
    if let (Some(die), Some(parent)) = (instance.die, instance.parent) {
        ranges = die.live_ranges(layout);
        let stated = die
            .address(gimli::DW_AT_entry_pc)
            .or_else(|| die.address(gimli::DW_AT_low_pc));
        if let Some(addr) = stated.or(ranges.first().map(|range| range.start))
            && routine.contains(addr)
        {
            let view = die.number(gimli::DW_AT_GNU_entry_view).unwrap_or(0) as u16;
            entry = Some(ViewAddr { addr, view });
        }
        let call_line = die.number(gimli::DW_AT_call_line).unwrap_or(0) as u32;
        inlined_into = Some((earlier[parent].function.clone(), call_line));
    } else {
        ranges = routine.parts.clone();
        entry = Some(ViewAddr {
            addr: routine.entry,
            view: 0,
        });
    }
    let declaration = instance.origin.declaration();
    let function = Arc::new(Function {
        name: declaration.name.clone(),
        linkage_name: declaration.linkage_name.as_deref().map(str::to_owned),
        file: declaration.file.cloned(),
        line: declaration.line,
        entry: entry.map_or(routine.entry, |entry| entry.addr),
        inlined_into,
        die: instance.die,
    });
    InlineScope {
        function,
        declaration,
        parent: instance.parent,
        ranges,
        entry,
    }
}

/// One end of a range. At one address, ranges close before others open.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct RangeEdge {
    addr: LinkAddr,
    opens: bool,
    scope: usize,
}

/// Children follow their parents, so of the scopes that cover an address the last is the innermost.
fn innermost_by_address(scopes: &[InlineScope]) -> Vec<(LinkAddr, usize)> {
    let mut edges = Vec::new();
    for (scope, inlined) in scopes.iter().enumerate().skip(1) {
        for range in &inlined.ranges {
            edges.push(RangeEdge {
                addr: range.start,
                opens: true,
                scope,
            });
            edges.push(RangeEdge {
                addr: range.end,
                opens: false,
                scope,
            });
        }
    }
    edges.sort_unstable();
    let mut open: Vec<usize> = Vec::new();
    let mut innermost = Vec::new();
    for edge in edges {
        let position = open.partition_point(|&scope| scope < edge.scope);
        if edge.opens {
            open.insert(position, edge.scope);
        } else if open.get(position) == Some(&edge.scope) {
            open.remove(position);
        }
        innermost.push((edge.addr, open.last().copied().unwrap_or(OUTERMOST)));
    }
    innermost
}
