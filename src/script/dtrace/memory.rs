//! The memory that a D program may point to and write: its own.
//!
//! It has addresses that no process and no kernel has, so a pointer says by its value whose it is.

/// The top four bits of an address choose the region.
const REGION_SHIFT: u32 = 60;
const STATICS: u64 = 1;
const SCRATCH: u64 = 2;
const TEMPORARIES: u64 = 3;

/// Every allocation starts at a multiple of this, which suits any type.
const ALIGNMENT: usize = 8;

#[derive(Clone, Default)]
pub struct OwnMemory {
    /// Structures and arrays that are global or clause-local variables.
    statics: Vec<u8>,
    /// What `alloca` and `copyin` have given to the running clause.
    scratch: Vec<u8>,
    /// Copies of values whose address the running clause has needed, such as strings.
    temporaries: Vec<u8>,
}

/// Adds zeros to a region, and gives their offset.
fn grow(region: &mut Vec<u8>, size: usize) -> u64 {
    let offset = region.len();
    region.resize(offset + size.next_multiple_of(ALIGNMENT), 0);
    offset as u64
}

impl OwnMemory {
    pub fn is_own(addr: u64) -> bool {
        (STATICS..=TEMPORARIES).contains(&(addr >> REGION_SHIFT))
    }

    pub fn static_bytes(&self) -> usize {
        self.statics.len()
    }

    pub fn add_static(&mut self, size: usize) -> u64 {
        STATICS << REGION_SHIFT | grow(&mut self.statics, size)
    }

    /// `None` if the clause would then have more than `limit` bytes.
    pub fn allocate(&mut self, size: usize, limit: usize) -> Option<u64> {
        if size > limit.saturating_sub(self.scratch.len()) {
            return None;
        }
        Some(SCRATCH << REGION_SHIFT | grow(&mut self.scratch, size))
    }

    /// The address of a copy of the bytes, with zeros after them up to `size`.
    pub fn add_temporary(&mut self, bytes: &[u8], size: usize) -> u64 {
        let offset = grow(&mut self.temporaries, size.max(bytes.len()));
        self.temporaries[offset as usize..][..bytes.len()].copy_from_slice(bytes);
        TEMPORARIES << REGION_SHIFT | offset
    }

    #[inline]
    pub fn start_clause(&mut self) {
        self.scratch.clear();
        self.temporaries.clear();
    }

    /// The bytes from an address to the end of its region.
    pub fn from(&mut self, addr: u64) -> Option<&mut [u8]> {
        let region = match addr >> REGION_SHIFT {
            STATICS => &mut self.statics,
            SCRATCH => &mut self.scratch,
            TEMPORARIES => &mut self.temporaries,
            _ => return None,
        };
        region.get_mut((addr & ((1 << REGION_SHIFT) - 1)) as usize..)
    }

    pub fn bytes(&mut self, addr: u64, len: usize) -> Option<&mut [u8]> {
        self.from(addr)?.get_mut(..len)
    }
}
