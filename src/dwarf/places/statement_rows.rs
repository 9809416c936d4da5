//! The rows of a function that are statements, matched to its instructions.

use super::outline::Outline;
use super::prologue::stack_growth;
use super::row_scopes::ScopedRow;
use crate::dwarf::find::source_file::SourceFile;

/// A line of one inlined instance.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct InstanceLine {
    file_key: u64,
    line: u32,
    scope: usize,
}

impl InstanceLine {
    pub fn of(scoped: &ScopedRow) -> InstanceLine {
        InstanceLine {
            file_key: scoped.row.file.key,
            line: scoped.row.line,
            scope: scoped.scope,
        }
    }
}

/// The rows that are marked as statements, less those of hidden files.
pub fn visible_statements<'o>(
    outline: &'o Outline,
    is_hidden: &'o dyn Fn(&SourceFile) -> bool,
) -> impl Iterator<Item = &'o ScopedRow> {
    outline
        .rows
        .iter()
        .filter(move |scoped| scoped.row.is_statement && !is_hidden(scoped.row.file))
}

/// The statement rows that can be probed.
pub struct StatementRows {
    rows: Vec<ScopedRow>,
    /// For each instruction, the index of the last of its rows.
    last_row: Vec<Option<u32>>,
}

impl StatementRows {
    pub fn of(outline: &Outline, is_hidden: &dyn Fn(&SourceFile) -> bool) -> StatementRows {
        let instructions = &outline.graph().instructions;
        let skipped = stack_growth(outline).unwrap_or_default();
        let mut rows = Vec::new();
        let mut last_row = vec![None; instructions.len()];
        let mut next = 0;
        for scoped in visible_statements(outline, is_hidden) {
            let addr = scoped.row.addr;
            if skipped.contains(&addr) {
                continue;
            }
            while instructions
                .get(next)
                .is_some_and(|instruction| instruction.addr < addr)
            {
                next += 1;
            }
            if instructions
                .get(next)
                .is_some_and(|instruction| instruction.addr == addr)
            {
                last_row[next] = Some(rows.len() as u32);
                rows.push(*scoped);
            } else {
                outline.warn("passed over lines that start inside an instruction, in");
            }
        }
        StatementRows { rows, last_row }
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    /// The rows in groups that share an instruction.
    pub fn groups(&self) -> impl Iterator<Item = &[ScopedRow]> {
        self.rows.chunk_by(|a, b| a.row.addr == b.row.addr)
    }

    /// Whether the instruction with this index has a row.
    pub fn has_row(&self, instruction: usize) -> bool {
        self.last_row[instruction].is_some()
    }

    /// The line of the last row at the instruction with this index.
    pub fn last_line(&self, instruction: usize) -> Option<InstanceLine> {
        Some(InstanceLine::of(
            &self.rows[self.last_row[instruction]? as usize],
        ))
    }
}
