//! Landing pads, from the call-site tables in `.gcc_except_table`, which C++, Rust and C's cleanups
//! share. The ABI calls such a table the language-specific data area (LSDA).

use super::cfi::EhFrameTable;
use super::file::{Reader, reader};
use super::layout::LoadLayout;
use crate::arch::Handler;
use crate::base::LinkAddr;
use gimli::{DwEhPe, Reader as _};
use std::ops::Range;

/// The handlers of the code in `parts`; `None` if a table cannot be read.
pub fn handlers(
    layout: &LoadLayout,
    eh_frame: &EhFrameTable,
    parts: &[Range<LinkAddr>],
) -> Option<Vec<Handler>> {
    let mut handlers = Vec::new();
    for part in parts {
        let mut addr = part.start;
        while addr < part.end
            && let Some(fde) = eh_frame.fde(addr)
        {
            if let Some(pointer) = fde.lsda() {
                let table = pointer.direct().ok()?;
                if table != 0 {
                    let bytes = layout.loaded_from(LinkAddr(table));
                    read_table(bytes, table, fde.initial_address(), &mut handlers)?;
                }
            }
            addr = LinkAddr(fde.end_address());
        }
    }
    Some(handlers)
}

/// `bytes` lie at `addr`, and speak of the code at `function`.
fn read_table(
    bytes: &'static [u8],
    addr: u64,
    function: u64,
    handlers: &mut Vec<Handler>,
) -> Option<()> {
    let mut input = reader(bytes);
    let pads_from = match encoding(&mut input)? {
        gimli::DW_EH_PE_omit => function,
        stated if stated.is_indirect() => return None,
        stated => match stated.application() {
            gimli::DW_EH_PE_absptr => number(&mut input, stated)?,
            gimli::DW_EH_PE_pcrel => addr
                .wrapping_add(1)
                .wrapping_add(number(&mut input, stated)?),
            _ => return None,
        },
    };
    if encoding(&mut input)? != gimli::DW_EH_PE_omit {
        let _type_table = input.read_uleb128().ok()?;
    }
    let format = encoding(&mut input)?;
    let len = input.read_uleb128().ok()?;
    let mut sites = input.split(len as usize).ok()?;
    while !sites.is_empty() {
        let start = function.checked_add(number(&mut sites, format)?)?;
        let end = start.checked_add(number(&mut sites, format)?)?;
        let pad = number(&mut sites, format)?;
        let _action = sites.read_uleb128().ok()?;
        if pad != 0 {
            handlers.push(Handler {
                covers: LinkAddr(start)..LinkAddr(end),
                pad: LinkAddr(pads_from.wrapping_add(pad)),
            });
        }
    }
    Some(())
}

fn encoding(input: &mut Reader) -> Option<DwEhPe> {
    input.read_u8().ok().map(DwEhPe)
}

fn number(input: &mut Reader, encoding: DwEhPe) -> Option<u64> {
    match encoding.format() {
        gimli::DW_EH_PE_uleb128 => input.read_uleb128(),
        gimli::DW_EH_PE_sleb128 => input.read_sleb128().map(|number| number as u64),
        gimli::DW_EH_PE_udata2 => input.read_u16().map(u64::from),
        gimli::DW_EH_PE_sdata2 => input.read_i16().map(|number| number as u64),
        gimli::DW_EH_PE_udata4 => input.read_u32().map(u64::from),
        gimli::DW_EH_PE_sdata4 => input.read_i32().map(|number| number as u64),
        gimli::DW_EH_PE_absptr | gimli::DW_EH_PE_udata8 | gimli::DW_EH_PE_sdata8 => {
            input.read_u64()
        }
        _ => return None,
    }
    .ok()
}
