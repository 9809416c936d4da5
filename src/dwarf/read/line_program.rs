//! Runs a line program, one sequence at a time.
//!
//! gimli can only run a program from its start, and hides `DW_LNE_set_address`, which starts the
//! count of views anew. Here a sequence can be run alone, so that the rows of one function cost no
//! more than their own bytes.
//!
//! A linker that discards a function leaves its rows behind with addresses that start from 0 or -1,
//! and these can run on into real code. So rows count only while the last address that was set lay
//! in an executable section.

use super::walk::read_number;
use crate::base::LinkAddr;
use crate::dwarf::elf::file::Reader;
use crate::dwarf::elf::layout::LoadLayout;
use gimli::{DwLne, DwLns, LineProgramHeader, Reader as _};

/// The highest opcode, by which `DW_LNS_const_add_pc` advances.
const LAST_SPECIAL_OPCODE: u8 = 255;

/// The registers of the state machine, as far as they matter here.
#[derive(Default)]
pub struct LineRegisters {
    pub addr: LinkAddr,
    pub file: u64,
    pub line: u64,
    pub column: u64,
    pub discriminator: u64,
    /// How many rows came before at this address.
    pub view: u16,
    pub is_stmt: bool,
    pub prologue_end: bool,
    is_live: bool,
    /// The address was set to one that marks discarded code, and stays as it was.
    is_tombstone: bool,
}

impl LineRegisters {
    #[inline]
    fn advance(&mut self, bytes: u64) {
        if bytes == 0 || self.is_tombstone {
            return;
        }
        self.view = 0;
        match self.addr.0.checked_add(bytes) {
            Some(addr) => self.addr = LinkAddr(addr),
            None => self.is_live = false,
        }
    }

    fn set_address(&mut self, addr: LinkAddr, layout: &LoadLayout) {
        self.is_tombstone = addr < self.addr || addr.0 >= u64::MAX - 1;
        self.is_live = !self.is_tombstone && layout.text_at(addr).is_some();
        self.view = 0;
        if !self.is_tombstone {
            self.addr = addr;
        }
    }
}

/// Runs the sequence at the start of `input`, and gives `visit` each of its rows that counts. Returns
/// the address at which the sequence ends, or `None` if the program ends first.
pub fn run_sequence(
    header: &LineProgramHeader<Reader>,
    layout: &LoadLayout,
    input: &mut Reader,
    mut visit: impl FnMut(&LineRegisters),
) -> gimli::Result<Option<LinkAddr>> {
    let step = u64::from(header.minimum_instruction_length());
    // gimli has refused a header whose range is 0.
    let (opcode_base, line_range) = (header.opcode_base(), header.line_range());
    let mut row = LineRegisters {
        file: 1,
        line: 1,
        is_stmt: header.default_is_stmt(),
        ..LineRegisters::default()
    };
    let mut emit = |row: &mut LineRegisters| {
        if row.is_live {
            visit(row);
        }
        row.view = row.view.saturating_add(1);
        row.discriminator = 0;
        row.prologue_end = false;
    };
    while let Ok(opcode) = input.read_u8() {
        if opcode == 0 {
            let len = read_number(input)?;
            let mut operands = input.split(len as usize)?;
            match DwLne(operands.read_u8()?) {
                gimli::DW_LNE_end_sequence => return Ok(Some(row.addr)),
                gimli::DW_LNE_set_address => {
                    row.set_address(
                        LinkAddr(operands.read_address(header.address_size())?),
                        layout,
                    );
                }
                gimli::DW_LNE_set_discriminator => row.discriminator = read_number(&mut operands)?,
                _ => {}
            }
            continue;
        }
        if let Some(special) = opcode.checked_sub(opcode_base) {
            let lines = i64::from(header.line_base()) + i64::from(special % line_range);
            row.line = row.line.saturating_add_signed(lines);
            row.advance(u64::from(special / line_range) * step);
            emit(&mut row);
            continue;
        }
        match DwLns(opcode) {
            gimli::DW_LNS_copy => emit(&mut row),
            gimli::DW_LNS_advance_pc => row.advance(read_number(input)?.saturating_mul(step)),
            gimli::DW_LNS_advance_line => {
                row.line = row.line.saturating_add_signed(input.read_sleb128()?)
            }
            gimli::DW_LNS_set_file => row.file = read_number(input)?,
            gimli::DW_LNS_set_column => row.column = read_number(input)?,
            gimli::DW_LNS_negate_stmt => row.is_stmt = !row.is_stmt,
            gimli::DW_LNS_const_add_pc => {
                row.advance(u64::from((LAST_SPECIAL_OPCODE - opcode_base) / line_range) * step);
            }
            gimli::DW_LNS_fixed_advance_pc => row.advance(input.read_u16()?.into()),
            gimli::DW_LNS_set_prologue_end => row.prologue_end = true,
            _ => {
                let operands = header
                    .standard_opcode_lengths()
                    .get(usize::from(opcode) - 1);
                for _ in 0..operands.copied().unwrap_or(0) {
                    input.skip_leb128()?;
                }
            }
        }
    }
    Ok(None)
}
