//! Where in a shadow each slot has its cell. This is the same for all threads.
//!
//! Cells come in a few sizes. Once the room for one size is used up, its cells are given out again in
//! turn, so the shadow is bounded however large the program is.

use crate::trace::raw::SiteId;
use crate::vars::plan::{MAX_CAPTURE_BYTES, Op, Plan, Slot};
use rustc_hash::{FxHashMap, FxHashSet};

#[derive(Clone, Copy)]
struct CellSize {
    /// How many words of chunks such a cell holds.
    capacity: usize,
    /// How many such cells there may be.
    count: usize,
}

const fn cells(capacity: usize, count: usize) -> CellSize {
    CellSize { capacity, count }
}

/// The first is only for slots that are one value. The counts allow for the variables of a large program's hot code.
/// They come to 2.5 MiB, since the shadow counts towards the target's limits on memory.
const SIZES: [CellSize; 8] = [
    cells(2, 4096),
    cells(4, 2048),
    cells(16, 2048),
    cells(64, 1024),
    cells(256, 256),
    cells(1024, 48),
    cells(4096, 12),
    cells(MAX_CAPTURE_BYTES / 8, 2),
];
pub const SHADOW_BYTES: usize = 8 * first_word_of(SIZES.len());

/// Where the cells of the size with this index begin.
const fn first_word_of(size: usize) -> usize {
    if size == 0 {
        return 0;
    }
    let CellSize { capacity, count } = SIZES[size - 1];
    first_word_of(size - 1) + count * (Cell::FIRST_CHUNK_WORD + capacity)
}

/// The words of a cell are one that only the mirror uses, the slot's length in bytes, and its chunks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Cell {
    /// The index of its first word in the shadow.
    pub start: u32,
    pub(super) capacity: u32,
}

impl Cell {
    pub const LENGTH_WORD: usize = 1;
    pub const FIRST_CHUNK_WORD: usize = 2;

    /// How many words of chunks it can hold.
    pub fn capacity(self) -> usize {
        self.capacity as usize
    }

    /// Its slots are one `Value` chunk of a word. Their length and header never change, so stubs leave those out.
    pub fn holds_one_value(self) -> bool {
        self.capacity as usize == SIZES[0].capacity
    }
}

#[derive(Default)]
struct CellPool {
    cells: Vec<Cell>,
    /// How many times a cell has been given out again.
    reuses: usize,
}

#[derive(Default)]
pub struct ShadowLayout {
    /// By the site's id, a cell for each slot of its plan.
    by_site: Vec<Box<[Cell]>>,
    /// By a slot's key and its index into `SIZES`.
    by_key: FxHashMap<(u64, usize), Cell>,
    pools: [CellPool; SIZES.len()],
}

impl ShadowLayout {
    /// A cell for each slot of the site's plan, all different. `None` if there are not that many.
    pub fn assign(&mut self, site: SiteId, plan: &Plan) -> Option<&[Cell]> {
        if self.cells(site).len() == plan.slots.len() {
            return Some(self.cells(site));
        }
        let mut cells = Vec::with_capacity(plan.slots.len());
        let mut taken = FxHashSet::default();
        for slot in &plan.slots {
            let size = size_for(slot)?;
            let cell = match self.by_key.get(&(slot.key, size)) {
                Some(known) if !taken.contains(known) => *known,
                _ => self.next_cell(size, &taken)?,
            };
            self.by_key.entry((slot.key, size)).or_insert(cell);
            taken.insert(cell);
            cells.push(cell);
        }
        let index = site.0 as usize;
        if self.by_site.len() <= index {
            self.by_site.resize_with(index + 1, Box::default);
        }
        self.by_site[index] = cells.into();
        Some(&self.by_site[index])
    }

    /// A cell that is not `taken`: of this size if there is one, or else a larger one.
    fn next_cell(&mut self, size: usize, taken: &FxHashSet<Cell>) -> Option<Cell> {
        let CellSize { capacity, count } = *SIZES.get(size)?;
        let pool = &mut self.pools[size];
        if pool.cells.len() < count {
            let start =
                first_word_of(size) + pool.cells.len() * (Cell::FIRST_CHUNK_WORD + capacity);
            let cell = Cell {
                start: start as u32,
                capacity: capacity as u32,
            };
            pool.cells.push(cell);
            return Some(cell);
        }
        for _ in 0..pool.cells.len() {
            let cell = pool.cells[pool.reuses % pool.cells.len()];
            pool.reuses += 1;
            if !taken.contains(&cell) {
                return Some(cell);
            }
        }
        // The stub of a single value has not saved the register that a larger cell needs.
        if size == 0 {
            return None;
        }
        self.next_cell(size + 1, taken)
    }

    /// Empty for a site that captures nothing, or that has no stub.
    #[inline]
    pub fn cells(&self, site: SiteId) -> &[Cell] {
        self.by_site.get(site.0 as usize).map_or(&[], |cells| cells)
    }

    pub(super) fn has_cells(&self) -> bool {
        !self.by_key.is_empty()
    }

    /// Whether a cell starts at `start`, and stubs keep this word of it.
    pub(super) fn is_put_by_stubs(&self, start: usize, word: usize) -> bool {
        for pool in &self.pools {
            let Ok(index) = pool
                .cells
                .binary_search_by_key(&start, |cell| cell.start as usize)
            else {
                continue;
            };
            let cell = pool.cells[index];
            if cell.holds_one_value() {
                return word == Cell::FIRST_CHUNK_WORD + 1;
            }
            let end = Cell::FIRST_CHUNK_WORD + cell.capacity as usize;
            return (Cell::LENGTH_WORD..end).contains(&word);
        }
        false
    }

    /// The cells that hold one value, in the order in which they were given out.
    pub(super) fn value_cells(&self) -> &[Cell] {
        &self.pools[0].cells
    }
}

/// An index into `SIZES`.
fn size_for(slot: &Slot) -> Option<usize> {
    let mut emitting = slot.ops.iter().filter(|op| op.emits());
    if let (Some(Op::EmitValue(_)), None) = (emitting.next(), emitting.next()) {
        return Some(0);
    }
    let words = slot.max_bytes() / 8;
    (1..SIZES.len()).find(|&size| words <= SIZES[size].capacity)
}

#[test]
fn cells_are_shared_once_the_shadow_is_full_but_never_within_a_site() {
    use crate::vars::plan::Address;
    let slot = |key| Slot {
        key,
        ops: vec![Op::EmitString {
            from: Address::at(0),
            max: 4096,
        }],
    };
    let mut layout = ShadowLayout::default();
    let mut first_cells = Vec::new();
    for site in 0..1000 {
        // The first variable is at every site, and has two slots.
        let keys = [0, 0, u64::from(site) + 1];
        let plan = Plan {
            slots: keys.map(slot).to_vec(),
        };
        let cells = layout.assign(SiteId(site), &plan).unwrap();
        assert_eq!(FxHashSet::from_iter(cells).len(), 3);
        first_cells.push(cells[0]);
    }
    assert!(first_cells.iter().all(|&cell| cell == first_cells[0]));

    let too_many = Plan {
        slots: (0..100).map(slot).collect(),
    };
    assert!(layout.assign(SiteId(1000), &too_many).is_none());
}
