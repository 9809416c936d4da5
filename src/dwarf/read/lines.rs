//! A unit's line table. One pass finds its sequences, and the rows of each are read on first use.

use super::line_program::{LineRegisters, run_sequence};
use super::unit::Unit;
use crate::base::LinkAddr;
use crate::dwarf::elf::binary::ElfBinary;
use crate::dwarf::elf::file::reader;
use crate::dwarf::elf::layout::LoadLayout;
use crate::dwarf::find::source_file::SourceFile;
use serde::{Deserialize, Serialize};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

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

/// Where the sequences of a line program are. It is plain data, so the cache can keep it.
#[derive(Default, Serialize, Deserialize)]
pub struct SequenceIndex {
    /// By rising start.
    sequences: Vec<LineSequence>,
    /// Why the program could not be run to its end.
    error: Option<String>,
}

/// The rows of one stretch of code. There is at least one.
#[derive(Serialize, Deserialize)]
pub struct LineSequence {
    pub code: Range<LinkAddr>,
    /// The file and the line of its first row. The file is known by `SourceFile::name_key`.
    pub first_file: u64,
    pub first_line: u32,
    /// Where it starts in the program.
    offset: usize,
    #[serde(skip)]
    rows: OnceLock<Vec<LineRow>>,
}

impl SequenceIndex {
    pub fn read(layout: &LoadLayout, unit: &'static Unit) -> SequenceIndex {
        let mut index = SequenceIndex::default();
        index.error = index
            .add_all(layout, unit)
            .err()
            .map(|error| error.to_string());
        index.sequences.sort_by_key(|sequence| sequence.code.start);
        index
    }

    fn add_all(&mut self, layout: &LoadLayout, unit: &'static Unit) -> gimli::Result<()> {
        let Some(program) = &unit.raw.line_program else {
            return Ok(());
        };
        let whole = program.header().raw_program_buf();
        let mut rest = whole;
        loop {
            let offset = whole.len() - rest.len();
            let mut first = None;
            let end = run_sequence(program.header(), layout, &mut rest, |registers| {
                if first.is_none() {
                    first = LineRow::new(registers, unit);
                }
            })?;
            let Some(end) = end else {
                return Ok(());
            };
            self.sequences.extend(first.map(|first| LineSequence {
                code: first.addr..end,
                first_file: first.file.name_key,
                first_line: first.line,
                offset,
                rows: OnceLock::new(),
            }));
        }
    }
}

pub struct LineTable {
    binary: Arc<ElfBinary>,
    unit: &'static Unit,
    sequences: Vec<LineSequence>,
}

impl LineTable {
    pub fn new(binary: Arc<ElfBinary>, unit: &'static Unit, index: SequenceIndex) -> LineTable {
        if let Some(error) = index.error {
            let name = unit.root().name().unwrap_or_default();
            binary.warnings().add(format_args!(
                "cannot read all of the line table of {name:?}: {error}"
            ));
        }
        LineTable {
            binary,
            unit,
            sequences: index.sequences,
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

    fn rows_of<'t>(&self, sequence: &'t LineSequence) -> &'t [LineRow] {
        sequence
            .rows
            .get_or_init(|| self.read_rows(sequence.offset).unwrap_or_default())
    }

    fn read_rows(&self, offset: usize) -> Option<Vec<LineRow>> {
        let header = self.unit.raw.line_program.as_ref()?.header();
        let mut input = reader(header.raw_program_buf().slice().get(offset..)?);
        let mut rows = Vec::new();
        let add = |registers: &LineRegisters| rows.extend(LineRow::new(registers, self.unit));
        run_sequence(header, self.binary.layout(), &mut input, add).ok()?;
        Some(rows)
    }

    /// The rows of one part of a function, in table order, from each sequence that has some. There
    /// are several where functions were folded.
    pub fn rows_in(&self, part: &Range<LinkAddr>) -> impl Iterator<Item = &[LineRow]> {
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
    /// `None` if the unit has no such file.
    #[inline]
    fn new(registers: &LineRegisters, unit: &'static Unit) -> Option<LineRow> {
        let line = u32::try_from(registers.line).unwrap_or(0);
        Some(LineRow {
            addr: registers.addr,
            file: unit.file(registers.file)?,
            line,
            discriminator: registers.discriminator as u32,
            column: u16::try_from(registers.column).unwrap_or(u16::MAX),
            view: registers.view,
            is_statement: registers.is_stmt && line != 0,
            ends_prologue: registers.prologue_end,
        })
    }
}
