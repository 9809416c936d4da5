//! A unit's line table.
//!
//! A linker that discards a function leaves its rows behind with addresses that start from 0 or -1,
//! and these can run on into real code. So rows count only while the last address that was set lay
//! in an executable section.

use super::unit::Unit;
use crate::base::LinkAddr;
use crate::dwarf::elf::binary::ElfBinary;
use crate::dwarf::elf::file::Reader;
use crate::dwarf::find::source_file::SourceFile;
use gimli::{ColumnType, LineInstruction};
use std::{ops::Range, sync::Arc};

#[derive(Clone, Copy)]
pub struct LineRow {
    pub addr: LinkAddr,
    pub file: &'static Arc<SourceFile>,
    /// 0 for code that belongs to no line.
    pub line: u32,
    pub discriminator: u32,
    pub column: u16,
    /// How many rows come before it at this address.
    pub view: u16,
    pub is_statement: bool,
    pub ends_prologue: bool,
}

#[derive(Default)]
pub struct LineTable {
    rows: Vec<LineRow>,
    /// By rising start.
    sequences: Vec<LineSequence>,
}

/// The rows of one stretch of code. There is at least one.
pub struct LineSequence {
    pub code: Range<LinkAddr>,
    rows: Range<usize>,
}

impl LineTable {
    pub fn read(binary: &ElfBinary, unit: &'static Unit) -> LineTable {
        let mut table = LineTable::default();
        if let Some(program) = unit.raw.line_program.clone()
            && let Err(error) = table.run(binary, unit, program)
        {
            let name = unit
                .raw
                .name
                .map(|name| name.to_string_lossy())
                .unwrap_or_default();
            binary.warnings().add(format_args!(
                "cannot read all of the line table of {name:?}: {error}"
            ));
        }
        table.sequences.sort_by_key(|sequence| sequence.code.start);
        table.rows.shrink_to_fit();
        table
    }

    /// gimli's own iterator hides `DW_LNE_set_address`, which starts the count of views anew.
    fn run(
        &mut self,
        binary: &ElfBinary,
        unit: &'static Unit,
        mut program: gimli::IncompleteLineProgram<Reader>,
    ) -> gimli::Result<()> {
        let mut instructions = program.header().instructions();
        let mut state = gimli::LineRow::new(program.header());
        let mut first_row = 0;
        let mut is_live = false;
        // The address and the view of the row before.
        let mut previous: Option<(LinkAddr, u16)> = None;
        while let Some(instruction) = instructions.next_instruction(program.header())? {
            if let LineInstruction::SetAddress(addr) = instruction {
                is_live =
                    addr >= state.address() && binary.layout().text_at(LinkAddr(addr)).is_some();
                previous = None;
            }
            match state.execute(instruction, &mut program) {
                Ok(true) => {}
                Ok(false) => continue,
                // The address has overflowed, which spoils this sequence alone.
                Err(_) => is_live = false,
            }
            let addr = LinkAddr(state.address());
            if state.end_sequence() {
                self.end_sequence(first_row, addr);
                first_row = self.rows.len();
                is_live = false;
            } else if is_live {
                let view = match previous {
                    Some((last, view)) if last == addr => view.saturating_add(1),
                    _ => 0,
                };
                previous = Some((addr, view));
                if let Some(file) = unit.file(state.file_index()) {
                    self.rows.push(LineRow::new(&state, file, view));
                }
            }
            state.reset(program.header());
        }
        Ok(())
    }

    fn end_sequence(&mut self, first_row: usize, end: LinkAddr) {
        if let Some(row) = self.rows.get(first_row) {
            self.sequences.push(LineSequence {
                code: row.addr..end,
                rows: first_row..self.rows.len(),
            });
        }
    }

    /// By rising start. Functions that the linker folded into one each keep their own.
    pub fn sequences(&self) -> &[LineSequence] {
        &self.sequences
    }

    /// The row that the instruction at `addr` belongs to.
    pub fn row_at(&self, addr: LinkAddr) -> Option<&LineRow> {
        let after = self.sequences.partition_point(|it| it.code.start <= addr);
        let sequence = self.sequences[..after]
            .last()
            .filter(|it| it.code.contains(&addr))?;
        let rows = self.rows_of(sequence);
        rows[..rows.partition_point(|row| row.addr <= addr)].last()
    }

    pub fn rows_of(&self, sequence: &LineSequence) -> &[LineRow] {
        &self.rows[sequence.rows.clone()]
    }

    /// The rows of one part of a function, in table order. If several sequences cover it,
    /// `preference` picks among them by their first rows, least first.
    pub fn rows_in<K: Ord>(
        &self,
        part: &Range<LinkAddr>,
        preference: impl Fn(&LineRow) -> K,
    ) -> &[LineRow] {
        let end = self
            .sequences
            .partition_point(|sequence| sequence.code.start < part.end);
        let before = &self.sequences[..end];
        let last_apart = before
            .iter()
            .rposition(|sequence| sequence.code.end <= part.start);
        let overlapping = &before[last_apart.map_or(0, |index| index + 1)..];
        overlapping
            .iter()
            .map(|sequence| within(self.rows_of(sequence), part))
            .filter(|rows| !rows.is_empty())
            .min_by_key(|rows| preference(&rows[0]))
            .unwrap_or_default()
    }
}

fn within<'r>(rows: &'r [LineRow], part: &Range<LinkAddr>) -> &'r [LineRow] {
    let rows = &rows[rows.partition_point(|row| row.addr < part.start)..];
    let rows = &rows[..rows.partition_point(|row| row.addr < part.end)];
    // Rows with no code can trail from the function before; gcc starts the views anew after them.
    let at_start = rows.iter().take_while(|row| row.addr == part.start).count();
    let first_own = rows[..at_start].iter().rposition(|row| row.view == 0);
    &rows[first_own.unwrap_or(0)..]
}

impl LineRow {
    fn new(state: &gimli::LineRow, file: &'static Arc<SourceFile>, view: u16) -> LineRow {
        let line = state
            .line()
            .and_then(|line| u32::try_from(line.get()).ok())
            .unwrap_or(0);
        LineRow {
            addr: LinkAddr(state.address()),
            file,
            line,
            discriminator: state.discriminator() as u32,
            column: match state.column() {
                ColumnType::Column(column) => u16::try_from(column.get()).unwrap_or(u16::MAX),
                ColumnType::LeftEdge => 0,
            },
            view,
            is_statement: state.is_stmt() && line != 0,
            ends_prologue: state.prologue_end(),
        }
    }
}
