//! The places of `.function()`: where functions, inlined instances and labels are entered.

use super::exits::{exits, return_places};
use super::outline::Outline;
use super::place::{Detail, Guard, Place, PlaceKind};
use super::prologue::body_start;
use super::row_scopes::rows_at;
use super::scope_tree::OUTERMOST;
use super::statement_rows::StatementRows;
use crate::base::LinkAddr;
use crate::dwarf::read::routine::SourceLabel;
use crate::matcher::{Glob, Suffix};
use std::sync::Arc;

/// What `.function()` with this suffix means in these scopes of a function.
pub fn function_places(outline: &Outline, scopes: &[usize], suffix: Suffix) -> Vec<Place> {
    let aliases = outline.binary.symbols().aliases(outline.routine.entry);
    // gcc's `f.part.0` is the second half of a call that has been counted already.
    let is_whole = !aliases.iter().any(|symbol| symbol.name.contains(".part."));
    let is_exported = aliases.iter().any(|symbol| symbol.is_global);
    let mut places = Vec::new();
    for &scope in scopes {
        if scope != OUTERMOST {
            if matches!(suffix, Suffix::None | Suffix::Inline) {
                places.extend(inlined_entry(outline, scope));
            }
        } else if is_whole {
            match suffix {
                Suffix::None | Suffix::Call => places.push(call_place(outline)),
                Suffix::Exported if is_exported => places.push(call_place(outline)),
                Suffix::Return => places.extend(return_places(outline)),
                Suffix::Exported | Suffix::Inline => {}
            }
        }
    }
    places
}

/// The place that fires once for each call of the machine function.
pub fn call_place(outline: &Outline) -> Place {
    let start = body_start(outline);
    let mut place = outline.declared_place(start, PlaceKind::Call, OUTERMOST);
    place.guard = once_a_call(outline, start, &StatementRows::of(outline, &|_| false));
    place
}

fn inlined_entry(outline: &Outline, scope: usize) -> Option<Place> {
    let entry = outline.scopes[scope].entry?;
    if is_reunited_part(outline, scope) || outline.graph().index_of(entry.addr).is_none() {
        return None;
    }
    let mut place = outline.declared_place(entry.addr, PlaceKind::Inline, scope);
    place.view = entry.view.into();
    Some(place)
}

/// gcc can split a function and then inline the second half back, as a call at the very line and
/// column of the declaration.
fn is_reunited_part(outline: &Outline, scope: usize) -> bool {
    let scope = &outline.scopes[scope];
    let declared = scope.origin.declaration();
    let call = |name| scope.die.and_then(|die| die.number(name)).unwrap_or(0) as u32;
    scope
        .parent
        .is_some_and(|parent| outline.scopes[parent].origin.name().full == scope.origin.name().full)
        && call(gimli::DW_AT_call_line) == declared.line
        && call(gimli::DW_AT_call_column) == declared.column
}

/// The guard that keeps a place at `start` quiet when a loop leads back there; `None` if none does.
pub fn once_a_call(outline: &Outline, start: LinkAddr, rows: &StatementRows) -> Option<Arc<Guard>> {
    let graph = outline.graph();
    let at = graph.index_of(start)?;
    let addr_of = |index: usize| graph.instructions[index].addr;
    let prologue = outline.routine.entry..start;
    let back_jumps: Vec<usize> = graph
        .jumps_to(at)
        .filter(|&from| !prologue.contains(&addr_of(from)))
        .collect();
    if back_jumps.is_empty() {
        return None;
    }
    // Watching an instruction that has no row would hide the last row from the guards of
    // statements, so the jumps themselves are watched only in a function without rows.
    let arrivals = graph.arrivals(at, |index| {
        rows.has_row(index) || rows.is_empty() && back_jumps.contains(&index)
    });
    let mut guard = Guard {
        quiet_after: Vec::new(),
        fires_after: Vec::new(),
    };
    for &index in arrivals.forwards.iter().chain(&arrivals.backwards) {
        if prologue.contains(&addr_of(index)) {
            guard.fires_after.push(addr_of(index));
        } else {
            guard.quiet_after.push(addr_of(index));
        }
    }
    if prologue.is_empty() {
        // Nothing comes before the entry, so the end of the call before must be seen instead.
        guard
            .fires_after
            .extend(exits(outline).iter().map(|exit| exit.addr));
    } else {
        guard.fires_after.push(outline.routine.entry);
    }
    Some(Arc::new(guard))
}

/// The labels of these scopes whose names match.
pub fn label_places(outline: &Outline, scopes: &[usize], name: &Glob) -> Vec<Place> {
    let mut places = Vec::new();
    for label in outline.routine.labels() {
        if scopes.contains(&label.instance)
            && let Some(place) = label_place(outline, label)
            && place.label().is_some_and(|label| name.matches(label))
        {
            places.push(place);
        }
    }
    places
}

fn label_place(outline: &Outline, label: &SourceLabel) -> Option<Place> {
    let addr = label.die.address(gimli::DW_AT_low_pc)?;
    outline.graph().index_of(addr)?;
    let mut place = outline.declared_place(addr, PlaceKind::Statement, label.instance);
    if let Some(line) = label
        .die
        .origins()
        .find_map(|die| die.number(gimli::DW_AT_decl_line))
    {
        place.line = line as u32;
    }
    if let Some(own) = rows_at(&outline.rows, addr)
        .iter()
        .find(|scoped| scoped.row.line >= place.line)
    {
        place.view = own.row.view.into();
    }
    place.detail = Some(Arc::new(Detail::Label(label.die.name()?.into_owned())));
    Some(place)
}
