//! Which rows of a function fire.
//!
//! A line fires once each time control enters it, from another line or by a backward branch,
//! however many rows the compiler gave it. So for each statement row we ask which rows can be the
//! last one passed in the same frame:
//!
//! - only rows of the same line and instance, by ways that lead forwards: the row never fires, and
//!   gets no place;
//! - none of those: it always fires;
//! - some of each, or we cannot tell: its place gets a `Guard`, and the choice is made as the
//!   program runs.
//!
//! Of several rows at one address only the first depends on the path, since the others follow it.
//! Most lines have rows at just one address, and need no search at all.

use super::entries::once_a_call;
use super::outline::Outline;
use super::place::{Guard, Place, PlaceKind};
use super::prologue::body_start;
use super::row_scopes::ScopedRow;
use super::statement_rows::{InstanceLine, StatementRows, visible_statements};
use crate::base::LinkAddr;
use crate::dwarf::find::source_file::SourceFile;
use crate::dwarf::read::lines::LineRow;
use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::Arc;

/// Which statements are asked for.
pub struct StatementChoice<'c> {
    /// Rows of these files are treated as though they were not there.
    pub is_hidden: &'c dyn Fn(&SourceFile) -> bool,
    pub is_wanted: &'c dyn Fn(&ScopedRow) -> bool,
}

/// A row that can fire. Its address is where it does, which is not always where the table has it.
pub struct FiringRow {
    pub row: LineRow,
    scope: usize,
    pub guard: Option<Arc<Guard>>,
}

impl FiringRow {
    fn always(&ScopedRow { row, scope }: &ScopedRow) -> FiringRow {
        FiringRow {
            row,
            scope,
            guard: None,
        }
    }

    fn into_place(self, outline: &Outline) -> Place {
        let function = outline.scopes.function(self.scope).clone();
        Place {
            file: Some(self.row.file.clone()),
            line: self.row.line,
            column: self.row.column.into(),
            discriminator: self.row.discriminator,
            view: self.row.view.into(),
            guard: self.guard,
            ..Place::bare(self.row.addr, PlaceKind::Statement, Some(function))
        }
    }
}

/// The addresses at which a line is that of the last row.
#[derive(PartialEq)]
enum LineEnds {
    OnlyAt(LinkAddr),
    AtSeveral,
}

/// One place for each line, at its first row, with no look at the code.
pub fn line_places(outline: &Outline, choice: &StatementChoice) -> Vec<Place> {
    let mut seen = FxHashSet::default();
    let mut places = Vec::new();
    for scoped in visible_statements(outline, choice.is_hidden) {
        if (choice.is_wanted)(scoped) && seen.insert(InstanceLine::of(scoped)) {
            places.push(FiringRow::always(scoped).into_place(outline));
        }
    }
    places
}

/// A place for each row that can fire.
pub fn statement_places(outline: &Outline, choice: &StatementChoice) -> Vec<Place> {
    let firing = firing_rows(outline, choice).into_iter();
    firing.map(|row| row.into_place(outline)).collect()
}

/// The rows that can fire. Unlike places, they need no function's name.
pub fn firing_rows(outline: &Outline, choice: &StatementChoice) -> Vec<FiringRow> {
    // This spares most functions being decoded when few lines are asked for.
    if !visible_statements(outline, choice.is_hidden).any(choice.is_wanted) {
        return Vec::new();
    }
    let rows = StatementRows::of(outline, choice.is_hidden);
    let mut ends: FxHashMap<InstanceLine, LineEnds> = FxHashMap::default();
    for last in rows.groups().filter_map(<[_]>::last) {
        ends.entry(InstanceLine::of(last))
            .and_modify(|ends| *ends = LineEnds::AtSeveral)
            .or_insert(LineEnds::OnlyAt(last.row.addr));
    }
    let mut firing = Vec::new();
    for group in rows.groups() {
        for (index, scoped) in group.iter().enumerate() {
            if !(choice.is_wanted)(scoped) {
                continue;
            }
            let line = InstanceLine::of(scoped);
            if index > 0 {
                if InstanceLine::of(&group[index - 1]) != line {
                    firing.push(FiringRow::always(scoped));
                }
            } else if ends
                .get(&line)
                .is_some_and(|ends| *ends != LineEnds::OnlyAt(scoped.row.addr))
            {
                firing.extend(firing_by_path(outline, scoped, &rows));
            } else {
                firing.push(FiringRow::always(scoped));
            }
        }
    }
    move_out_of_prologue(outline, &mut firing, &rows);
    firing
}

/// For a row whose line may be under way already; `None` if it always is.
fn firing_by_path(
    outline: &Outline,
    scoped: &ScopedRow,
    rows: &StatementRows,
) -> Option<FiringRow> {
    let graph = outline.graph();
    let arrivals = graph.arrivals(graph.index_of(scoped.row.addr)?, |index| {
        rows.has_row(index)
    });
    let addr_of = |index: usize| graph.instructions[index].addr;
    let mut guard = Guard {
        quiet_after: Vec::new(),
        fires_after: Vec::new(),
    };
    for &from in &arrivals.forwards {
        if rows.last_line(from) == Some(InstanceLine::of(scoped)) {
            guard.quiet_after.push(addr_of(from));
        } else {
            guard.fires_after.push(addr_of(from));
        }
    }
    if guard.quiet_after.is_empty() {
        return Some(FiringRow::always(scoped));
    }
    guard
        .fires_after
        .extend(arrivals.backwards.iter().map(|&from| addr_of(from)));
    if arrivals.from_entry {
        guard.fires_after.push(outline.routine.entry);
    }
    if guard.fires_after.is_empty() && !arrivals.from_unknown {
        return None;
    }
    Some(FiringRow {
        guard: Some(Arc::new(guard)),
        ..FiringRow::always(scoped)
    })
}

/// A function's opening line is reported where its call is, so that it shows parameters rather than
/// what was in their slots before.
fn move_out_of_prologue(outline: &Outline, firing: &mut Vec<FiringRow>, rows: &StatementRows) {
    let start = body_start(outline);
    let prologue = outline.routine.entry..start;
    if !firing.iter().any(|one| prologue.contains(&one.row.addr)) {
        return;
    }
    let guard = once_a_call(outline, start, rows);
    let mut previous_line = None;
    firing.retain_mut(|one| {
        if !prologue.contains(&one.row.addr) {
            return true;
        }
        one.row.addr = start;
        one.row.view = 0;
        one.guard = guard.clone();
        let is_repeat = previous_line == Some(one.row.line);
        previous_line = Some(one.row.line);
        !is_repeat
    });
}
