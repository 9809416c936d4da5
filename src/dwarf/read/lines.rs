//! A unit's line table.
//!
//! A linker that discards a function leaves its rows behind with addresses that start from 0 or -1, and these can run
//! on into real code. So rows count only while the last address that was set lay in an executable section.

use super::unit::{Reader, Unit};
use crate::base::LinkAddr;
use crate::dwarf::{Module, SourceFile};
use gimli::{ColumnType, LineInstruction};
use std::{ops::Range, sync::Arc};

#[derive(Clone, Copy)]
pub struct Row {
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
    rows: Vec<Row>,
    /// By rising start.
    sequences: Vec<Sequence>,
}

struct Sequence {
    code: Range<LinkAddr>,
    rows: Range<usize>,
}

impl LineTable {
    pub fn read(module: &Module, unit: &'static Unit) -> LineTable {
        let mut table = LineTable::default();
        if let Some(program) = unit.raw.line_program.clone()
            && let Err(error) = table.run(module, unit, program)
        {
            let name = unit
                .raw
                .name
                .map(|name| name.to_string_lossy())
                .unwrap_or_default();
            module.warn(format_args!(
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
        module: &Module,
        unit: &'static Unit,
        mut program: gimli::IncompleteLineProgram<Reader>,
    ) -> gimli::Result<()> {
        let mut instructions = program.header().instructions();
        let mut state = gimli::LineRow::new(program.header());
        let (mut first, mut is_live, mut previous) = (0, false, None);
        while let Some(instruction) = instructions.next_instruction(program.header())? {
            if let LineInstruction::SetAddress(addr) = instruction {
                is_live = addr >= state.address() && module.text_at(LinkAddr(addr)).is_some();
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
                self.end_sequence(first, addr);
                (first, is_live) = (self.rows.len(), false);
            } else if is_live {
                let view = previous
                    .filter(|&(last, _)| last == addr)
                    .map_or(0, |(_, view): (_, u16)| view.saturating_add(1));
                previous = Some((addr, view));
                self.rows.extend(
                    unit.file(state.file_index())
                        .map(|file| Row::new(&state, file, view)),
                );
            }
            state.reset(program.header());
        }
        Ok(())
    }

    fn end_sequence(&mut self, first: usize, end: LinkAddr) {
        if let Some(row) = self.rows.get(first) {
            self.sequences.push(Sequence {
                code: row.addr..end,
                rows: first..self.rows.len(),
            });
        }
    }

    /// The rows of one part of a function, in table order. Functions that the linker folded into one each keep a
    /// sequence; `preference` picks among those by their first rows, least first.
    pub fn rows_in<K: Ord>(
        &self,
        part: &Range<LinkAddr>,
        preference: impl Fn(&Row) -> K,
    ) -> &[Row] {
        let before = &self.sequences[..self
            .sequences
            .partition_point(|sequence| sequence.code.start < part.end)];
        let first = before
            .iter()
            .rposition(|sequence| sequence.code.end <= part.start)
            .map_or(0, |at| at + 1);
        let candidates = before[first..]
            .iter()
            .map(|sequence| within(&self.rows[sequence.rows.clone()], part));
        candidates
            .filter(|rows| !rows.is_empty())
            .min_by_key(|rows| preference(&rows[0]))
            .unwrap_or_default()
    }
}

fn within<'r>(rows: &'r [Row], part: &Range<LinkAddr>) -> &'r [Row] {
    let rows = &rows[rows.partition_point(|row| row.addr < part.start)..];
    let rows = &rows[..rows.partition_point(|row| row.addr < part.end)];
    // Rows with no code can trail from the function before; gcc starts the views anew after them.
    let own = rows
        .iter()
        .take_while(|row| row.addr == part.start)
        .enumerate()
        .filter(|(_, row)| row.view == 0)
        .last();
    &rows[own.map_or(0, |(at, _)| at)..]
}

impl Row {
    fn new(state: &gimli::LineRow, file: &'static Arc<SourceFile>, view: u16) -> Row {
        let line = state
            .line()
            .and_then(|line| u32::try_from(line.get()).ok())
            .unwrap_or(0);
        Row {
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
