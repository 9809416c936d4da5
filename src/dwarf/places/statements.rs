//! Which rows of a function fire.
//!
//! A line fires once each time control enters it, from another line or by a backward branch, however many rows the
//! compiler gave it. So for each statement row we ask which rows can be the last one passed in the same frame:
//!
//! - only rows of the same line and instance, by ways that lead forwards: the row never fires, and gets no place;
//! - none of those: it always fires;
//! - some of each, or we cannot tell: its place gets a `Guard`, and the choice is made as the program runs.
//!
//! Of several rows at one address only the first depends on the path, since the others follow it. Most lines have rows
//! at just one address, and need no search at all.

use super::outline::Outline;
use crate::base::LinkAddr;
use crate::dwarf::read::lines::Row;
use crate::dwarf::{Guard, Place, PlaceKind, SourceFile};
use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::Arc;

/// A file's key, a line, and a scope.
type Line = (u64, u32, usize);

fn line_of((row, scope): &(Row, usize)) -> Line {
    (row.file.key, row.line, *scope)
}

/// The statement rows that count, in groups that share an instruction.
pub struct Steps {
    rows: Vec<(Row, usize)>,
    /// For each instruction, the index of the last of its rows.
    last_row: Vec<Option<u32>>,
}

impl Steps {
    pub fn is_step(&self, instruction: usize) -> bool {
        self.last_row[instruction].is_some()
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    fn last_line(&self, instruction: usize) -> Option<Line> {
        Some(line_of(&self.rows[self.last_row[instruction]? as usize]))
    }
}

/// Which statements are asked for.
pub struct Choice<'c> {
    /// Rows of these files are treated as though they were not there.
    pub is_hidden: &'c dyn Fn(&SourceFile) -> bool,
    /// By row and scope.
    pub is_wanted: &'c dyn Fn(&Row, usize) -> bool,
}

impl Outline<'_> {
    /// One place for each line, at its first row, with no look at the code.
    pub fn lines(&self, choice: &Choice) -> Vec<Place> {
        let mut seen = FxHashSet::default();
        let rows = self
            .statement_rows(choice.is_hidden)
            .filter(|(row, scope)| (choice.is_wanted)(row, *scope));
        rows.filter(|row| seen.insert(line_of(row)))
            .map(|row| self.statement(row, None))
            .collect()
    }

    pub fn statements(&self, choice: &Choice) -> Vec<Place> {
        if !self
            .statement_rows(choice.is_hidden)
            .any(|(row, scope)| (choice.is_wanted)(row, *scope))
        {
            return Vec::new();
        }
        let steps = self.steps(choice.is_hidden);
        let groups = || steps.rows.chunk_by(|a, b| a.0.addr == b.0.addr);
        let mut first_ending: FxHashMap<Line, (LinkAddr, bool)> = FxHashMap::default();
        for last in groups().filter_map(<[_]>::last) {
            first_ending
                .entry(line_of(last))
                .and_modify(|(_, is_only)| *is_only = false)
                .or_insert((last.0.addr, true));
        }
        let mut places = Vec::new();
        for group in groups() {
            for (index, row) in group
                .iter()
                .enumerate()
                .filter(|(_, (row, scope))| (choice.is_wanted)(row, *scope))
            {
                let ends_elsewhere = || {
                    first_ending
                        .get(&line_of(row))
                        .is_some_and(|&ending| ending != (row.0.addr, true))
                };
                match index.checked_sub(1) {
                    Some(before) if line_of(&group[before]) == line_of(row) => {}
                    None if ends_elsewhere() => places.extend(self.first_in_group(row, &steps)),
                    _ => places.push(self.statement(row, None)),
                }
            }
        }
        self.move_out_of_prologue(&mut places, &steps);
        places
    }

    pub fn steps(&self, is_hidden: &dyn Fn(&SourceFile) -> bool) -> Steps {
        let instructions = &self.graph().instructions;
        let mut steps = Steps {
            rows: Vec::new(),
            last_row: vec![None; instructions.len()],
        };
        let skipped = self.stack_growth();
        let mut next = 0;
        for row in self
            .statement_rows(is_hidden)
            .filter(|(row, _)| !skipped.contains(&row.addr))
        {
            next += instructions[next..]
                .iter()
                .take_while(|instruction| instruction.addr < row.0.addr)
                .count();
            if instructions
                .get(next)
                .is_some_and(|instruction| instruction.addr == row.0.addr)
            {
                steps.last_row[next] = Some(steps.rows.len() as u32);
                steps.rows.push(*row);
            } else {
                self.module.warn_about(
                    "passed over lines that start inside an instruction, in",
                    [self.scopes[0].function.name.clone()],
                );
            }
        }
        steps
    }

    fn statement_rows(
        &self,
        is_hidden: &dyn Fn(&SourceFile) -> bool,
    ) -> impl Iterator<Item = &(Row, usize)> {
        self.rows
            .iter()
            .filter(move |(row, _)| row.is_statement && !is_hidden(row.file))
    }

    fn first_in_group(&self, row: &(Row, usize), steps: &Steps) -> Option<Place> {
        let graph = self.graph();
        let arrivals = graph.arrivals(graph.index_of(row.0.addr)?, |index| steps.is_step(index));
        let (quiet, mut firing): (Vec<_>, Vec<_>) = arrivals
            .forwards
            .iter()
            .partition(|&&from| steps.last_line(from) == Some(line_of(row)));
        firing.extend(&arrivals.backwards);
        if quiet.is_empty() {
            return Some(self.statement(row, None));
        }
        if firing.is_empty() && !arrivals.from_entry && !arrivals.from_unknown {
            return None;
        }
        let addresses = |indexes: Vec<usize>| {
            indexes
                .into_iter()
                .map(|index| graph.instructions[index].addr)
        };
        let fires_after = addresses(firing)
            .chain(arrivals.from_entry.then_some(self.routine.entry))
            .collect();
        Some(self.statement(
            row,
            Some(Arc::new(Guard {
                quiet_after: addresses(quiet).collect(),
                fires_after,
            })),
        ))
    }

    /// A function's opening line is reported where its call is, so that it shows parameters rather than what was in
    /// their slots before.
    fn move_out_of_prologue(&self, places: &mut Vec<Place>, steps: &Steps) {
        let start = self.body_start();
        let prologue = self.routine.entry..start;
        if !places.iter().any(|place| prologue.contains(&place.addr)) {
            return;
        }
        let guard = self.once_a_call(start, steps);
        let mut previous = None;
        places.retain_mut(|place| {
            if !prologue.contains(&place.addr) {
                return true;
            }
            (place.addr, place.view, place.guard) = (start, 0, guard.clone());
            previous.replace(place.line) != Some(place.line)
        });
    }

    fn statement(&self, (row, scope): &(Row, usize), guard: Option<Arc<Guard>>) -> Place {
        Place {
            file: Some(row.file.clone()),
            line: row.line,
            column: row.column.into(),
            discriminator: row.discriminator,
            view: row.view.into(),
            guard,
            ..Place::bare(
                row.addr,
                PlaceKind::Statement,
                Some(self.scopes[*scope].function.clone()),
            )
        }
    }
}
