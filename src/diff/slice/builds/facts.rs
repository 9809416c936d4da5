//! What a run did to its data, in terms that hold across builds.
//!
//! Memory is named by the global variable that it lies in, or by the function that allocated it.
//! Pointers and the stack are left out, since they change with any build.

use crate::arch::{ARGUMENT_STORAGES, OperationKind, RESULT_STORAGES};
use crate::diff::slice::code::CodeLine;
use crate::diff::slice::task::{Step, is_pointer};
use crate::diff::slice::writers::{IndexedTask, Writer};
use indexmap::IndexSet;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::ops::Range;

/// How far into an allocator its arguments are looked for, and how far after it its result.
const MAX_STEPS_TO_USE: Step = 200;
/// A longer store only fills or moves a block.
const MAX_STORE_BYTES: u64 = 64;
/// Bounds the memory for each run's facts, to about 200 MB.
const MAX_FACTS: usize = 2_000_000;
/// A harmless edit may give a byte this many values more or fewer on the way to the same one.
const SKIPPED_VALUES: usize = 3;
/// Enough to reach past two wrappers.
const OWNING_FUNCTIONS: usize = 3;
const WORD_BYTES: usize = size_of::<u64>();

/// Numbers the functions and the global variables that both builds have.
#[derive(Default)]
pub struct SharedNames<'a>(pub IndexSet<&'a str>);

impl SharedNames<'_> {
    pub fn id_of(&self, name: &str) -> Option<NameId> {
        Some(self.0.get_index_of(name)? as NameId)
    }
}

/// An index into `SharedNames`.
pub type NameId = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MemoryOwner {
    Global(NameId),
    /// The innermost functions that were running when the block was allocated. One alone would often
    /// be the program's wrapper of `malloc`.
    Allocation([NameId; OWNING_FUNCTIONS]),
}

/// One byte of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NamedByte {
    pub owner: MemoryOwner,
    pub offset: u32,
}

/// A store to memory that has a name.
pub struct NamedStore {
    pub step: Step,
    pub start: NamedByte,
    pub len: u8,
    /// The call of the allocator that gave its block.
    pub allocation: Option<Step>,
}

/// A block of the heap that is in use.
struct HeapBlock {
    end: u64,
    owner: Option<MemoryOwner>,
    allocation: Step,
}

#[derive(Default)]
pub struct DataFacts {
    /// In order of time.
    pub stores: Vec<NamedStore>,
    /// The values that each byte was given, without repeats in a row. `None` is one that is not known.
    histories: FxHashMap<NamedByte, Vec<Option<u8>>>,
    /// By step, the `updated_value` of each store that has one.
    updated: FxHashMap<Step, u64>,
    owners: FxHashSet<MemoryOwner>,
    /// Each number that a function read.
    seen: FxHashSet<(NameId, u64)>,
    /// Where the heap lies.
    heap: Option<Range<u64>>,
    /// A bound was reached, so what is missing here may still have happened.
    pub is_full: bool,
}

impl DataFacts {
    /// The indexes of the stores to a byte.
    pub fn stores_to(&self, byte: NamedByte) -> impl Iterator<Item = usize> {
        (0..self.stores.len()).filter(move |&index| {
            let store = &self.stores[index];
            let offsets = store.start.offset..store.start.offset.saturating_add(store.len.into());
            store.start.owner == byte.owner && offsets.contains(&byte.offset)
        })
    }

    /// `functions` has, by instruction, its innermost own function that both builds have.
    pub fn of(task: &IndexedTask, names: &SharedNames, functions: &[Option<NameId>]) -> DataFacts {
        let mut facts = DataFacts::default();
        let mut blocks: BTreeMap<u64, HeapBlock> = BTreeMap::new();
        // The allocator's own stores are no data of the program.
        let mut allocator_ends = 0;
        for step in 0..task.len() {
            if facts
                .stores
                .len()
                .max(facts.seen.len())
                .max(facts.histories.len())
                > MAX_FACTS
            {
                facts.is_full = true;
                break;
            }
            let operation = task.operation(step);
            if let Some(function) = functions[task.id(step) as usize] {
                for input in operation.inputs.iter() {
                    let number = task.value(step, input).filter(|&it| !is_pointer(it));
                    facts
                        .seen
                        .extend(number.map(|it| (function, comparable(it))));
                }
            }
            if step < allocator_ends {
                continue;
            }
            if matches!(operation.kind, OperationKind::Call | OperationKind::Jump)
                && let Some(call) = AllocatorCall::at(task, step)
            {
                allocator_ends = call.end;
                let freed = call.freed.and_then(|start| blocks.remove(&start));
                if let Some(block) = call.block {
                    let owner = match freed {
                        Some(old) => old.owner,
                        None => allocating_functions(task, names, step),
                    };
                    while let Some((&start, _)) = blocks.range(block.clone()).next() {
                        blocks.remove(&start);
                    }
                    blocks.insert(
                        block.start,
                        HeapBlock {
                            end: block.end,
                            owner,
                            allocation: step,
                        },
                    );
                    let heap = facts.heap.get_or_insert(block.clone());
                    *heap = heap.start.min(block.start)..heap.end.max(block.end);
                }
            } else if operation.store.is_some() {
                let range = task.stored_range(step);
                if task.is_on_stack(range.start) || range.end - range.start > MAX_STORE_BYTES {
                    continue;
                }
                let block = blocks.range(..=range.start).next_back();
                let block = block.filter(|(_, block)| range.end <= block.end);
                let place = match block {
                    Some((start, block)) => block.owner.map(|it| (it, range.start - start)),
                    None => task.global_at(range.start).and_then(|(name, offset)| {
                        Some((MemoryOwner::Global(names.id_of(name)?), offset))
                    }),
                };
                // Offsets have 32 bits, so the far end of a larger block has no name.
                if let Some((owner, offset)) = place
                    && offset < u64::from(u32::MAX) - MAX_STORE_BYTES
                {
                    let offset = offset as u32;
                    let allocation = block.map(|(_, block)| block.allocation);
                    facts.add_store(task, step, NamedByte { owner, offset }, allocation);
                }
            }
        }
        facts
    }

    fn add_store(
        &mut self,
        task: &IndexedTask,
        step: Step,
        start: NamedByte,
        allocation: Option<Step>,
    ) {
        if let Some(value) = self.updated_value(task, step) {
            self.updated.insert(step, value);
        }
        let bytes = self.stored_bytes(task, step);
        self.owners.insert(start.owner);
        for (offset, &byte) in (start.offset..).zip(&bytes) {
            let history = self
                .histories
                .entry(NamedByte { offset, ..start })
                .or_default();
            if history.last() != Some(&byte) {
                history.push(byte);
            }
        }
        let len = bytes.len() as u8;
        self.stores.push(NamedStore {
            step,
            start,
            len,
            allocation,
        });
    }

    /// What an addition to memory leaves there. That is in no register, and so was not recorded.
    fn updated_value(&self, task: &IndexedTask, step: Step) -> Option<u64> {
        let operation = task.operation(step);
        let sign = operation.update_sign?;
        let amount = operation
            .constant
            .or_else(|| task.value(step, operation.inputs.first()?))?;
        let range = task.stored_range(step);
        let old = match task.memory_writer(step, range.start) {
            Writer::Step(writer, 0) if self.updated.contains_key(&writer) => self.updated[&writer],
            // Fresh blocks hold zeros. A global may start with any value.
            Writer::Nobody if task.global_at(range.start).is_none() => 0,
            _ => task.loaded_value(step, range)?,
        };
        Some(old.wrapping_add(amount.wrapping_mul(i64::from(sign) as u64)))
    }

    /// What a step stored. Pointers count as unknown, and so does a structure that is copied from the
    /// stack, since its padding holds whatever lay there.
    pub fn stored_bytes(&self, task: &IndexedTask, step: Step) -> Vec<Option<u8>> {
        let range = task.stored_range(step);
        let len = (range.end - range.start) as usize;
        if len > WORD_BYTES && is_copied_from_stack(task, step) {
            return vec![None; len];
        }
        let updated = self.updated.get(&step);
        let byte_at = |offset: usize| match updated {
            Some(value) => value.to_le_bytes().get(offset).copied(),
            None => task.byte_from(Writer::Step(step, offset as u32)),
        };
        let mut bytes: Vec<Option<u8>> = (0..len).map(byte_at).collect();
        for word in bytes.as_chunks_mut::<WORD_BYTES>().0 {
            let value = u64::from_le_bytes(word.map(Option::unwrap_or_default));
            let is_on_heap = self
                .heap
                .as_ref()
                .is_some_and(|it| (it.start..=it.end).contains(&value));
            if is_pointer(value) || is_on_heap || task.global_at(value).is_some() {
                word.fill(None);
            }
        }
        bytes
    }

    pub fn has_seen(&self, function: NameId, number: u64) -> bool {
        self.is_full || self.seen.contains(&(function, comparable(number)))
    }
}

/// Holds one run's stores, in order, against what the other run stored.
pub struct HistoryReader<'f> {
    other: &'f DataFacts,
    /// By byte, the first value of its history that may still be the present one.
    positions: FxHashMap<NamedByte, usize>,
}

impl<'f> HistoryReader<'f> {
    pub fn new(other: &'f DataFacts) -> HistoryReader<'f> {
        HistoryReader {
            other,
            positions: FxHashMap::default(),
        }
    }

    /// Whether the other run surely did not give the byte this value at about this point.
    pub fn is_new(&mut self, byte: NamedByte, value: Option<u8>) -> bool {
        if self.other.is_full || !self.other.owners.contains(&byte.owner) {
            return false;
        }
        let history = self
            .other
            .histories
            .get(&byte)
            .map_or(&[][..], Vec::as_slice);
        let position = self.positions.entry(byte).or_default();
        let near = &history[*position..history.len().min(*position + SKIPPED_VALUES + 2)];
        let Some(value) = value else {
            return false;
        };
        // One build may clear what the other finds cleared.
        if value == 0 && *position == 0 {
            return false;
        }
        let found = near.iter().position(|it| *it == Some(value));
        let found = found.or_else(|| near.iter().position(Option::is_none));
        *position += found.unwrap_or(0);
        found.is_none()
    }
}

/// Compilers hold one number now in half a register and now in all of it.
fn comparable(number: u64) -> u64 {
    u32::try_from(number).map_or(number, |half| i64::from(half as i32) as u64)
}

fn allocating_functions(
    task: &IndexedTask,
    names: &SharedNames,
    step: Step,
) -> Option<MemoryOwner> {
    let frames = std::iter::successors(Some(step), |&it| task.caller(it));
    let lines = frames.flat_map(|it| task.code.lines_of(task.instruction(it)));
    let mut shared = lines
        .filter(CodeLine::is_own)
        .filter_map(|it| names.id_of(it.function));
    let mut functions = [shared.next()?; OWNING_FUNCTIONS];
    for (slot, function) in functions[1..].iter_mut().zip(shared) {
        *slot = function;
    }
    Some(MemoryOwner::Allocation(functions))
}

fn is_copied_from_stack(task: &IndexedTask, store: Step) -> bool {
    let input = task.operation(store).inputs.first();
    let source = input.and_then(|it| task.register_writer(store, it.storage));
    let loaded = source.and_then(|it| Some(task.range(it, &task.operation(it).load?)));
    loaded.is_some_and(|range| task.is_on_stack(range.start))
}

/// A call of the C library's allocator.
struct AllocatorCall {
    /// The first step after it.
    end: Step,
    freed: Option<u64>,
    block: Option<Range<u64>>,
}

impl AllocatorCall {
    /// `None` unless the step enters the allocator from another module.
    fn at(task: &IndexedTask, step: Step) -> Option<AllocatorCall> {
        let entry = Some(step + 1).filter(|&it| it < task.len())?;
        let (from, to) = (task.instruction(step), task.instruction(entry));
        if from.module == to.module {
            return None;
        }
        let argument = |index: usize| first_value_read(task, entry, 1 << ARGUMENT_STORAGES[index]);
        let (freed, len) = match task.code.function_of(to).trim_start_matches("__libc_") {
            "malloc" => (None, argument(0)),
            "calloc" => (
                None,
                argument(0)
                    .zip(argument(1))
                    .map(|(a, b)| a.saturating_mul(b)),
            ),
            "aligned_alloc" | "memalign" => (None, argument(1)),
            "realloc" => (argument(0), argument(1)),
            "free" | "cfree" => (argument(0), None),
            _ => return None,
        };
        let end = task.end_of_call(task.caller(entry)?)?;
        let result = 1 << RESULT_STORAGES.trailing_zeros();
        let start = first_value_read(task, end, result).filter(|&start| start != 0);
        let block = start
            .zip(len)
            .map(|(start, len)| start..start.saturating_add(len));
        Some(AllocatorCall { end, freed, block })
    }
}

/// What a register holds at a step, as the first that reads it shows.
fn first_value_read(task: &IndexedTask, from: Step, storage_bit: u64) -> Option<u64> {
    for step in from..task.len().min(from + MAX_STEPS_TO_USE) {
        let operation = task.operation(step);
        let mut inputs = operation.inputs.iter().chain(operation.address_inputs());
        if let Some(input) = inputs.find(|it| 1 << it.storage == storage_bit) {
            return Some(task.word(step, input.word?));
        }
        if operation.outputs & storage_bit != 0 {
            return None;
        }
    }
    None
}
