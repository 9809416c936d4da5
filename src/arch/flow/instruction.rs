//! What the analysis of control flow needs to know about machine code, whatever the processor.

use crate::base::LinkAddr;
use std::ops::Range;

/// The bytes of a module, by address.
pub trait Image {
    /// All that the file holds from `addr` to the end of its segment; empty if nothing.
    fn bytes_from(&self, addr: LinkAddr) -> &[u8];
}

/// As much of `range` as the image has, from its start.
pub fn bytes_in<'i>(image: &'i dyn Image, range: &Range<LinkAddr>) -> &'i [u8] {
    let bytes = image.bytes_from(range.start);
    let wanted = range.end.0.saturating_sub(range.start.0) as usize;
    &bytes[..bytes.len().min(wanted)]
}

/// What an instruction does to the flow of control.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Control goes on to the next instruction.
    Next,
    /// A no-op, which may be padding that never runs.
    Nothing,
    /// A call, with its callee unless it is indirect.
    Call(Option<LinkAddr>),
    Jump(LinkAddr),
    /// A conditional jump.
    Branch(LinkAddr),
    /// An indirect jump. `dispatch` is set if it picks a place in this function, as a `switch` does.
    Computed {
        dispatch: bool,
    },
    Return,
    /// It traps, or is no instruction.
    Stop,
}

#[derive(Clone, Copy, Debug)]
pub struct Instruction {
    pub addr: LinkAddr,
    pub effect: Effect,
    len: u8,
    /// The instruction before it falls through to it. Only a `Graph` sets this.
    pub follows: bool,
    /// A jump or an exception leads to it. Only a `Graph` sets this.
    pub is_target: bool,
}

impl Instruction {
    pub fn new(addr: LinkAddr, len: u8, effect: Effect) -> Instruction {
        Instruction {
            addr,
            effect,
            len,
            follows: false,
            is_target: false,
        }
    }

    /// The address of the next instruction.
    pub fn end(&self) -> LinkAddr {
        LinkAddr(self.addr.0.wrapping_add(self.len.into()))
    }
}

/// A direct jump or call. These sort by their targets.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub struct DirectBranch {
    pub to: LinkAddr,
    pub from: LinkAddr,
}

/// What a function's instructions say about its jump tables. Instructions are named by their index.
#[derive(Default)]
pub struct TableUses {
    /// In rising order of their instructions.
    pub addresses: Vec<AddressTaken>,
    pub jumps: Vec<IndirectJump>,
}

/// An address that an instruction loads, which may be that of a jump table or of a label.
pub struct AddressTaken {
    pub by: usize,
    pub addr: LinkAddr,
}

pub struct IndirectJump {
    pub index: usize,
    /// The straight run of instructions that ends with the jump, in which its table is looked for.
    pub run: Range<usize>,
    /// It gets its target by indexing or adding, rather than from a plain pointer.
    pub reads_table: bool,
}

/// An instruction's use of data at an address that is fixed when its module is linked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DataUse {
    pub by: LinkAddr,
    /// The data, or with `is_indirect` a pointer to it.
    pub addr: LinkAddr,
    pub is_indirect: bool,
    /// How far after that the instruction reads or writes, apart from any index.
    pub offset: u64,
    /// It only takes the address, as for a call.
    pub is_address_only: bool,
}
