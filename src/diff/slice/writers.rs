//! Finds the step or system call that last wrote a register or a byte of memory.

use super::task::{Step, TaskRun, bytes_of};
use crate::arch::{
    AccessLength, OperationKind, PAGE_BYTES, PRESERVED_STORAGES, RESULT_STORAGES, StorageId,
};
use rustc_hash::FxHashMap;
use std::ops::{Deref, Range};
use std::sync::OnceLock;

/// Stores are indexed by pieces of this size, which most of them fill exactly.
const CELL_BYTES: u64 = 8;
/// A longer store, as by a string instruction, is not cut into cells.
const MAX_INDEXED_BYTES: u64 = 64;
/// A write of more pages, as by mapping a large file, is rare and is not indexed by page.
const MAX_INDEXED_PAGES: u64 = 1024;
/// A search for a register's writer passes over this many steps at once if none of them writes it.
const BLOCK_STEPS: Step = 256;
/// How many copies are followed to learn a byte's value.
const MAX_COPIES: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Writer {
    /// With the offset of the byte within what the step wrote.
    Step(Step, u32),
    /// With the offset of the byte within all that the call received.
    SystemCall(usize, u32),
    /// It is as it was loaded, or code that records no steps wrote it.
    Nobody,
}

impl Writer {
    /// The same writer, whichever of its bytes was asked about.
    pub fn at_start(self) -> Writer {
        match self {
            Writer::Step(step, _) => Writer::Step(step, 0),
            Writer::SystemCall(index, _) => Writer::SystemCall(index, 0),
            Writer::Nobody => Writer::Nobody,
        }
    }
}

/// A step, after the call in whose frame it runs.
type FramedStep = (Option<Step>, Step);

/// A write that is not in the index of cells.
struct LongWrite {
    /// The first step that can see it.
    visible_from: Step,
    range: Range<u64>,
    /// That of its first byte.
    writer: Writer,
}

/// A task with an index of what it wrote. It derefs to the task.
pub struct IndexedTask<'a> {
    task: TaskRun<'a>,
    /// Each cell with each step that stored to it, in rising order.
    stores: Vec<(u64, Step)>,
    /// In order of time.
    long_writes: Vec<LongWrite>,
    /// By page, the indexes of the long writes to it.
    long_writes_by_page: FxHashMap<u64, Vec<u32>>,
    /// The indexes of those that have too many pages for that.
    vast_writes: Vec<u32>,
    /// For each block of steps, a bit for each storage that it writes.
    written_in_block: Vec<u64>,
    /// By storage that a callee preserves: each step that writes it, in rising order.
    preserved_writes: [OnceLock<Vec<FramedStep>>; u64::BITS as usize],
}

impl<'a> Deref for IndexedTask<'a> {
    type Target = TaskRun<'a>;

    fn deref(&self) -> &TaskRun<'a> {
        &self.task
    }
}

impl<'a> IndexedTask<'a> {
    pub fn new(task: TaskRun<'a>) -> IndexedTask<'a> {
        let mut indexed = IndexedTask {
            stores: Vec::new(),
            long_writes: Vec::new(),
            long_writes_by_page: FxHashMap::default(),
            vast_writes: Vec::new(),
            preserved_writes: std::array::from_fn(|_| OnceLock::new()),
            written_in_block: vec![0; task.len().div_ceil(BLOCK_STEPS) as usize],
            task,
        };
        for step in 0..indexed.len() {
            indexed.written_in_block[(step / BLOCK_STEPS) as usize] |= indexed.outputs(step);
            indexed.add_store(step);
        }
        for (index, call) in indexed.task.steps.calls.iter().enumerate() {
            if let Some(range) = &call.cleared {
                indexed.long_writes.push(LongWrite {
                    visible_from: call.position,
                    range: range.clone(),
                    writer: Writer::Nobody,
                });
            }
            let mut offset = 0u32;
            for region in &call.received {
                indexed.long_writes.push(LongWrite {
                    visible_from: call.position,
                    range: region.range.clone(),
                    writer: Writer::SystemCall(index, offset),
                });
                offset = offset.wrapping_add((region.range.end - region.range.start) as u32);
            }
        }
        indexed.stores.sort_unstable();
        indexed.long_writes.sort_by_key(|write| write.visible_from);
        for (index, write) in (0..).zip(&indexed.long_writes) {
            let pages = write.range.start / PAGE_BYTES..write.range.end.div_ceil(PAGE_BYTES);
            if pages.end.saturating_sub(pages.start) > MAX_INDEXED_PAGES {
                indexed.vast_writes.push(index);
                continue;
            }
            for page in pages {
                indexed
                    .long_writes_by_page
                    .entry(page)
                    .or_default()
                    .push(index);
            }
        }
        indexed
    }

    fn add_store(&mut self, step: Step) {
        let operation = self.task.operation(step);
        // Nothing that is followed reads a return address.
        let Some(store) = operation
            .store
            .filter(|_| operation.kind != OperationKind::Call)
        else {
            return;
        };
        let range = self.task.range(step, &store);
        if range.end - range.start > MAX_INDEXED_BYTES {
            self.long_writes.push(LongWrite {
                visible_from: step + 1,
                range,
                writer: Writer::Step(step, 0),
            });
            return;
        }
        for cell in range.start / CELL_BYTES..range.end.div_ceil(CELL_BYTES) {
            self.stores.push((cell, step));
        }
    }

    #[inline]
    fn outputs(&self, step: Step) -> u64 {
        let operation = self.task.operation(step);
        let may_leave = matches!(operation.kind, OperationKind::Call | OperationKind::Jump);
        if may_leave && self.is_unseen_call(step) {
            return operation.outputs | RESULT_STORAGES;
        }
        operation.outputs
    }

    /// The last step before `reader` that wrote a register.
    pub fn register_writer(&self, reader: Step, storage: StorageId) -> Option<Step> {
        let bit = 1 << storage;
        // A callee only saves and restores these, and may do that where no steps are recorded.
        if bit & PRESERVED_STORAGES != 0 {
            return self.writer_outside_calls(reader, storage);
        }
        let mut step = reader;
        while step > 0 {
            step -= 1;
            if self.written_in_block[(step / BLOCK_STEPS) as usize] & bit == 0 {
                step -= step % BLOCK_STEPS;
            } else if self.outputs(step) & bit != 0 {
                return Some(step);
            }
        }
        None
    }

    /// The last step before `reader` that wrote a register in its frame, or else in a caller's.
    fn writer_outside_calls(&self, mut reader: Step, storage: StorageId) -> Option<Step> {
        let writes = self.preserved_writes[usize::from(storage)].get_or_init(|| {
            let writers = (0..self.len()).filter(|&step| self.operation(step).writes(storage));
            let mut writes = Vec::from_iter(writers.map(|step| (self.caller(step), step)));
            writes.sort_unstable();
            writes
        });
        loop {
            let frame = self.caller(reader);
            let earlier = &writes[..writes.partition_point(|&it| it < (frame, reader))];
            if let Some(&(_, step)) = earlier.last().filter(|it| it.0 == frame) {
                return Some(step);
            }
            reader = frame?;
        }
    }

    /// What last wrote the byte at `addr` before `reader`.
    pub fn memory_writer(&self, reader: Step, addr: u64) -> Writer {
        let cell = addr / CELL_BYTES;
        let earlier = &self.stores[..self.stores.partition_point(|&it| it < (cell, reader))];
        let mut writer = Writer::Nobody;
        let mut visible_from = 0;
        for &(_, step) in earlier.iter().rev().take_while(|it| it.0 == cell) {
            let range = self.stored_range(step);
            if range.contains(&addr) {
                writer = Writer::Step(step, (addr - range.start) as u32);
                visible_from = step + 1;
                break;
            }
        }
        let in_page = self.long_writes_by_page.get(&(addr / PAGE_BYTES));
        let write_at = |index: &u32| &self.long_writes[*index as usize];
        for indexes in in_page.into_iter().chain([&self.vast_writes]) {
            let visible = indexes.partition_point(|index| write_at(index).visible_from <= reader);
            let latest = (indexes[..visible].iter().rev().map(write_at))
                .take_while(|write| write.visible_from >= visible_from)
                .find(|write| write.range.contains(&addr));
            if let Some(write) = latest {
                let offset = (addr - write.range.start) as u32;
                visible_from = write.visible_from;
                writer = match write.writer {
                    Writer::SystemCall(index, first) => {
                        Writer::SystemCall(index, first.wrapping_add(offset))
                    }
                    Writer::Step(step, _) => Writer::Step(step, offset),
                    Writer::Nobody => Writer::Nobody,
                };
            }
        }
        writer
    }

    /// What a step stored to. It is empty if the step is no store.
    pub fn stored_range(&self, step: Step) -> Range<u64> {
        match &self.operation(step).store {
            Some(store) => self.range(step, store),
            None => 0..0,
        }
    }

    /// The byte that a writer wrote, if the recorded words tell.
    pub fn byte_from(&self, mut writer: Writer) -> Option<u8> {
        for _ in 0..MAX_COPIES {
            let (step, mut offset) = match writer {
                Writer::Step(step, offset) => (step, offset),
                Writer::SystemCall(index, offset) => return self.received_byte(index, offset),
                Writer::Nobody => return None,
            };
            let operation = self.operation(step);
            if operation.kind != OperationKind::Copy {
                return None;
            }
            if let Some(load) = &operation.load {
                let addr = self.range(step, load).nth(offset as usize)?;
                writer = self.memory_writer(step, addr);
                continue;
            }
            if let Some(AccessLength::Repeated { element, .. }) = operation.store.map(|it| it.len) {
                offset %= u32::from(element.max(1));
            }
            let input = operation.inputs.first();
            let value = input.and_then(|input| self.value(step, input));
            if let Some(value) = operation.constant.or(value) {
                return Some(bytes_of(value, offset, 1) as u8);
            }
            writer = Writer::Step(self.register_writer(step, input?.storage)?, offset);
        }
        None
    }

    pub fn received_byte(&self, call: usize, offset: u32) -> Option<u8> {
        let mut offset = u64::from(offset);
        for region in &self.system_call(call).received {
            let len = region.range.end - region.range.start;
            if offset < len {
                return region.bytes.get(offset as usize).copied();
            }
            offset -= len;
        }
        None
    }

    /// The number that `reader` found in up to eight bytes of memory, if all of them are known.
    pub fn loaded_value(&self, reader: Step, range: Range<u64>) -> Option<u64> {
        let mut bytes = [0; size_of::<u64>()];
        if range.end - range.start > bytes.len() as u64 {
            return None;
        }
        for (byte, addr) in bytes.iter_mut().zip(range) {
            *byte = self.byte_from(self.memory_writer(reader, addr))?;
        }
        Some(u64::from_le_bytes(bytes))
    }
}
