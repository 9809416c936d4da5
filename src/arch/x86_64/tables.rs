//! How compilers for x86-64 build jump tables, and which addresses code computes.

use super::decode::Sweep;
use crate::arch::flow::instruction::{AddressTaken, Image, IndirectJump, TableUses};
use crate::base::LinkAddr;
use iced_x86::{FlowControl, Instruction, Mnemonic, OpKind, Register};
use std::ops::Range;

/// How many instructions before a jump are searched for the table that it reads. A `switch` needs
/// three, and the compiler may schedule others among them.
const LOOK_BACK: usize = 8;

/// The indirect jumps of the function that consists of `parts`, and the addresses that it takes.
pub fn table_uses(image: &dyn Image, parts: &[Range<LinkAddr>]) -> TableUses {
    let function: Vec<Instruction> = parts
        .iter()
        .flat_map(|part| Sweep::new(image, part))
        .collect();
    let mut uses = TableUses::default();
    for (index, instruction) in function.iter().enumerate() {
        if let Some(addr) = address_taken(instruction) {
            uses.addresses.push(AddressTaken { by: index, addr });
        }
        if instruction.flow_control() == FlowControl::IndirectBranch {
            let start = start_of_run(&function, index);
            uses.jumps.push(IndirectJump {
                index,
                run: start..index + 1,
                reads_table: reads_table(instruction, &function[start..index]),
            });
        }
    }
    uses
}

/// The entries of a table at `start`, in each of the forms that a table can have: addresses, and
/// 32-bit offsets from the table itself.
pub fn table_readings(
    start: LinkAddr,
    bytes: &[u8],
) -> [Box<dyn Iterator<Item = LinkAddr> + '_>; 2] {
    let absolute = |entry: &[u8; 8]| LinkAddr(u64::from_le_bytes(*entry));
    let relative = move |entry: &[u8; 4]| {
        LinkAddr(
            start
                .0
                .wrapping_add_signed(i32::from_le_bytes(*entry).into()),
        )
    };
    [
        Box::new(bytes.as_chunks().0.iter().map(absolute)),
        Box::new(bytes.as_chunks().0.iter().map(relative)),
    ]
}

/// Where the straight run of instructions that ends with `jump` begins.
fn start_of_run(function: &[Instruction], jump: usize) -> usize {
    let earliest = jump.saturating_sub(LOOK_BACK);
    let mut start = jump;
    while start > earliest {
        match function[start - 1].flow_control() {
            FlowControl::Next | FlowControl::ConditionalBranch => start -= 1,
            _ => break,
        }
    }
    start
}

/// Whether `jump` gets its target by indexing or adding, rather than from a plain pointer.
fn reads_table(jump: &Instruction, before: &[Instruction]) -> bool {
    let is_indexed = |instruction: &Instruction| instruction.memory_index() != Register::None;
    // The `ds` prefix means `notrack` here, which compilers put only on the jump of a `switch`.
    if jump.segment_prefix() == Register::DS || is_indexed(jump) {
        return true;
    }
    if jump.op0_kind() != OpKind::Register {
        return false;
    }
    let last_write = before
        .iter()
        .rfind(|earlier| earlier.op0_register() == jump.op0_register());
    last_write.is_some_and(|write| write.mnemonic() == Mnemonic::Add || is_indexed(write))
}

fn address_taken(instruction: &Instruction) -> Option<LinkAddr> {
    let is_absolute_table =
        instruction.memory_base() == Register::None && instruction.memory_index_scale() == 8;
    let addr = match (instruction.mnemonic(), instruction.op1_kind()) {
        (Mnemonic::Lea, _) if instruction.is_ip_rel_memory_operand() => {
            instruction.ip_rel_memory_address()
        }
        _ if is_absolute_table => instruction.memory_displacement64(),
        (Mnemonic::Mov, OpKind::Immediate32) => instruction.immediate32().into(),
        (Mnemonic::Add, OpKind::Immediate32to64) => instruction.immediate32to64() as u64,
        _ => return None,
    };
    Some(LinkAddr(addr))
}

/// The addresses that the code in `range` loads into registers, such as the candidates of an ifunc's
/// resolver.
pub fn addresses_taken(image: &dyn Image, range: &Range<LinkAddr>) -> Vec<LinkAddr> {
    Sweep::new(image, range)
        .filter_map(|instruction| address_taken(&instruction))
        .collect()
}
