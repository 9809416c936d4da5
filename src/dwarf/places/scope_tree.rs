//! A machine function and the instances that are inlined into it, each of which is a scope.

use super::place::Function;
use crate::base::LinkAddr;
use crate::dwarf::elf::layout::LoadLayout;
use crate::dwarf::read::die::Die;
use crate::dwarf::read::routine::{FunctionInstance, FunctionOrigin, Routine};
use std::cell::OnceCell;
use std::ops::{Index, IndexMut, Range};
use std::sync::Arc;

/// The index of the scope that is the machine function itself.
pub const OUTERMOST: usize = 0;

pub struct InlineScope<'m> {
    pub die: Option<Die>,
    pub origin: &'m FunctionOrigin,
    pub parent: Option<usize>,
    pub ranges: Vec<Range<LinkAddr>>,
    /// `None` if nothing is left of it.
    pub entry: Option<ViewAddr>,
    /// For an inlined instance, the line of the call.
    pub call_line: Option<u32>,
    /// Most scopes get no place, and their names are never read.
    pub function: OnceCell<Arc<Function>>,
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
        let read = |instance| read_scope(layout, routine, instance);
        let scopes: Vec<InlineScope> = routine.instances().iter().map(read).collect();
        ScopeTree {
            innermost: innermost_by_address(&scopes),
            scopes,
        }
    }

    pub fn all(&self) -> &[InlineScope<'m>] {
        &self.scopes
    }

    /// The function, or the inlined instance, that a scope is.
    pub fn function(&self, scope: usize) -> &Arc<Function> {
        let own = &self.scopes[scope];
        own.function.get_or_init(|| {
            let (name, declaration) = (own.origin.name(), own.origin.declaration());
            let entry = own.entry.or(self.scopes[OUTERMOST].entry);
            let caller = own.parent.map(|parent| self.function(parent).clone());
            Arc::new(Function {
                name: name.full.clone(),
                linkage_name: name.linkage.as_deref().map(str::to_owned),
                file: declaration.file.cloned(),
                line: declaration.line,
                entry: entry.map(|entry| entry.addr).unwrap_or_default(),
                inlined_into: caller.zip(own.call_line),
                die: own.die,
            })
        })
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

fn read_scope<'m>(
    layout: &LoadLayout,
    routine: &Routine,
    instance: &'m FunctionInstance,
) -> InlineScope<'m> {
    let mut scope = InlineScope {
        die: instance.die,
        origin: &instance.origin,
        parent: instance.parent,
        ranges: Vec::new(),
        entry: None,
        call_line: None,
        function: OnceCell::new(),
    };
    let (Some(die), Some(_)) = (instance.die, instance.parent) else {
        scope.ranges = routine.parts.clone();
        scope.entry = Some(ViewAddr {
            addr: routine.entry,
            view: 0,
        });
        return scope;
    };
    let [entry_pc, low_pc, view, call_line] = die.attrs([
        gimli::DW_AT_entry_pc,
        gimli::DW_AT_low_pc,
        gimli::DW_AT_GNU_entry_view,
        gimli::DW_AT_call_line,
    ]);
    scope.ranges = die.live_ranges(layout);
    scope.call_line = Some(call_line.and_then(|it| it.udata_value()).unwrap_or(0) as u32);
    let stated = entry_pc.or(low_pc).and_then(|it| die.address_in(it));
    if let Some(addr) = stated.or(scope.ranges.first().map(|range| range.start))
        && routine.contains(addr)
    {
        let view = view.and_then(|it| it.udata_value()).unwrap_or(0) as u16;
        scope.entry = Some(ViewAddr { addr, view });
    }
    scope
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
    let mut edges = Vec::with_capacity(scopes.iter().map(|it| 2 * it.ranges.len()).sum());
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
    let mut innermost = Vec::with_capacity(edges.len());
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
