//! Where indirect jumps go, and which addresses code computes.
//!
//! A jump table is found from the instruction that takes its address, and read for as long as its entries point at
//! instructions of the function. That can find too many targets, which costs a needless guard at worst. Code that
//! nothing else leads to is taken for a target too, which covers computed `goto`.

use crate::arch::flow::graph::{Effect, Graph, Image, decode};
use crate::base::LinkAddr;
use iced_x86::{Instruction, Mnemonic, OpKind, Register};
use std::ops::Range;

/// How many instructions before a jump are searched for the table that it reads.
const LOOK_BACK: usize = 8;

/// CPython's interpreter loop needs about 100,000. Past this, the targets count as reached from unknown places.
const MAX_COMPUTED_EDGES: usize = 1 << 21;

impl Graph {
    /// Returns whether the function has any indirect jump.
    pub fn link_computed_jumps(&mut self, image: &dyn Image) -> bool {
        let is_computed =
            |&index: &usize| matches!(self.instructions[index].effect, Effect::Computed { .. });
        let jumps: Vec<usize> = (0..self.instructions.len()).filter(is_computed).collect();
        if jumps.is_empty() {
            return false;
        }
        let decoded: Vec<Instruction> = self
            .parts
            .iter()
            .flat_map(|part| decode(image, part))
            .collect();
        let mut tables = self.tables(image, &decoded);
        let mut others = Vec::new();
        for jump in jumps {
            let run = run_before(&decoded, jump);
            let own = tables
                .iter()
                .rposition(|table| run.contains(&table.taken_at));
            match own.filter(|_| reads_table(&decoded[run.clone()])) {
                Some(own) => self.dispatch(jump, &tables.remove(own).targets),
                None => others.push((jump, reads_table(&decoded[run]))),
            }
        }
        let is_code = |&index: &usize| {
            !matches!(
                self.instructions[index].effect,
                Effect::Nothing | Effect::Stop
            )
        };
        let mut shared: Vec<usize> = (0..self.instructions.len())
            .filter(|&index| self.is_orphan(index))
            .filter(is_code)
            .collect();
        shared.extend(tables.into_iter().flat_map(|table| table.targets));
        shared.sort_unstable();
        shared.dedup();
        for (jump, reads_table) in others.into_iter().filter(|_| !shared.is_empty()) {
            self.dispatch(jump, &shared);
            self.instructions[jump].effect = Effect::Computed {
                dispatch: reads_table,
            };
        }
        true
    }

    fn dispatch(&mut self, jump: usize, targets: &[usize]) {
        self.instructions[jump].effect = Effect::Computed { dispatch: true };
        if self.edges.len() < MAX_COMPUTED_EDGES {
            targets.iter().for_each(|&to| self.link(jump, to));
        }
    }

    fn tables(&self, image: &dyn Image, decoded: &[Instruction]) -> Vec<Table> {
        let taken: Vec<(usize, u64)> = decoded
            .iter()
            .enumerate()
            .filter_map(|(index, decoded)| Some((index, address_taken(decoded)?)))
            .collect();
        let mut starts: Vec<u64> = taken.iter().map(|&(_, start)| start).collect();
        starts.sort_unstable();
        let table = |(taken_at, start): (usize, u64)| {
            let bytes = image.bytes_from(LinkAddr(start));
            let next = starts.get(starts.partition_point(|&other| other <= start));
            let bytes = next
                .and_then(|next| bytes.get(..(next - start) as usize))
                .unwrap_or(bytes);
            let targets = self.targets(start, bytes);
            (!targets.is_empty()).then_some(Table { taken_at, targets })
        };
        taken.into_iter().filter_map(table).collect()
    }

    /// `start` may be a label, a table of addresses, or a table of offsets from itself.
    fn targets(&self, start: u64, bytes: &[u8]) -> Vec<usize> {
        let inner = |addr: u64| self.index_of(LinkAddr(addr));
        if let Some(label) = inner(start) {
            return Vec::from_iter((Some(label) != self.entry).then_some(label));
        }
        // Cases that cannot happen point just past the function's end.
        let is_plausible = |addr: &u64| {
            inner(*addr).is_some() || self.parts.iter().any(|part| part.end == LinkAddr(*addr))
        };
        let absolute = bytes
            .as_chunks()
            .0
            .iter()
            .map(|entry| u64::from_le_bytes(*entry));
        let relative = bytes
            .as_chunks()
            .0
            .iter()
            .map(|entry| start.wrapping_add(i32::from_le_bytes(*entry) as u64));
        let entries = absolute
            .take_while(is_plausible)
            .chain(relative.take_while(is_plausible));
        let mut targets: Vec<usize> = entries
            .filter_map(inner)
            .filter(|&index| Some(index) != self.entry)
            .collect();
        targets.sort_unstable();
        targets.dedup();
        targets
    }
}

struct Table {
    taken_at: usize,
    targets: Vec<usize>,
}

/// The straight run of instructions that ends with `jump`.
fn run_before(decoded: &[Instruction], jump: usize) -> Range<usize> {
    let goes_on = |&index: &usize| {
        use iced_x86::FlowControl::{ConditionalBranch, Next};
        matches!(decoded[index].flow_control(), Next | ConditionalBranch)
    };
    (jump.saturating_sub(LOOK_BACK)..jump)
        .rev()
        .take_while(goes_on)
        .last()
        .unwrap_or(jump)..jump + 1
}

/// Whether the jump that ends `run` gets its target by indexing or adding, rather than from a plain pointer.
fn reads_table(run: &[Instruction]) -> bool {
    let Some((jump, before)) = run.split_last() else {
        return false;
    };
    let is_indexed = |instruction: &Instruction| instruction.memory_index() != Register::None;
    let writes_target = |earlier: &&Instruction| earlier.op0_register() == jump.op0_register();
    jump.segment_prefix() == Register::DS
        || is_indexed(jump)
        || jump.op0_kind() == OpKind::Register
            && before
                .iter()
                .rfind(writes_target)
                .is_some_and(|last| last.mnemonic() == Mnemonic::Add || is_indexed(last))
}

fn address_taken(decoded: &Instruction) -> Option<u64> {
    if decoded.mnemonic() == Mnemonic::Lea && decoded.is_ip_rel_memory_operand() {
        return Some(decoded.ip_rel_memory_address());
    }
    let is_absolute_table =
        decoded.memory_base() == Register::None && decoded.memory_index_scale() == 8;
    let is_constant =
        decoded.mnemonic() == Mnemonic::Mov && decoded.op1_kind() == OpKind::Immediate32;
    (is_absolute_table.then(|| decoded.memory_displacement64()))
        .or_else(|| is_constant.then(|| decoded.immediate32().into()))
        .or_else(|| {
            (decoded.mnemonic() == Mnemonic::Add && decoded.op1_kind() == OpKind::Immediate32to64)
                .then(|| decoded.immediate32to64() as u64)
        })
}

/// The addresses that the code in `range` loads into registers, such as the candidates of an ifunc's resolver.
pub fn addresses_taken(image: &dyn Image, range: &Range<LinkAddr>) -> Vec<LinkAddr> {
    decode(image, range)
        .into_iter()
        .filter_map(|decoded| address_taken(&decoded))
        .map(LinkAddr)
        .collect()
}

/// Each call or jump in `range` through a pointer at a fixed address, with that address: `jmp *slot(%rip)`.
pub fn transfers_through_slots(
    image: &dyn Image,
    range: &Range<LinkAddr>,
) -> Vec<(LinkAddr, LinkAddr)> {
    let transfers = decode(image, range).into_iter().filter(|decoded| {
        (decoded.is_jmp_near_indirect() || decoded.is_call_near_indirect())
            && decoded.is_ip_rel_memory_operand()
    });
    transfers
        .map(|decoded| {
            (
                LinkAddr(decoded.ip()),
                LinkAddr(decoded.ip_rel_memory_address()),
            )
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use crate::arch::flow::graph::{Effect, tests::graph};

    #[test]
    fn a_switch_is_told_from_a_tail_call_through_a_pointer() {
        let code = [
            &[0x48, 0x8d, 0x15, 13, 0, 0, 0][..], // lea rdx,[table]
            &[0x48, 0x63, 0x04, 0xba],            // movsxd rax,[rdx+rdi*4]
            &[0x48, 0x01, 0xd0],                  // add rax,rdx
            &[0xff, 0xe0],                        // jmp rax
            &[0xff, 0xc7],                        // first: inc edi
            &[0xff, 0xe6],                        // second: jmp rsi
            &(-4i32).to_le_bytes(),
            &(-2i32).to_le_bytes(),
        ];
        let graph = graph(&code.concat(), 20);
        assert_eq!(
            graph.instructions[3].effect,
            Effect::Computed { dispatch: true }
        );
        assert_eq!(
            graph.instructions[5].effect,
            Effect::Computed { dispatch: false }
        );
        assert_eq!(graph.jumps_to(5).collect::<Vec<_>>(), [3]);
    }
}
