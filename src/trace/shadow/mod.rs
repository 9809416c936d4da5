//! Captures that are handed over as changes.
//!
//! From one line to the next, a program changes a word or two of its variables. Copying all of them
//! at each hit, and comparing them on another processor, costs several times what the program's own
//! work does. So under the rewrite engine each thread has a *shadow*: memory that holds the latest
//! capture of each slot, in a *cell* of its own. A stub compares each word that its plan yields with
//! the shadow, and records only those that differ. We apply those changes to a *mirror*, which thus has
//! the whole capture of each hit.
//!
//! A change says only what one word of the shadow is from now on. So two variables can take turns in
//! one cell, which makes more changes and does no other harm. Every word is still read at every hit, so what other threads and the kernel write is seen.
//! Working out from the instructions what cannot have changed would save those reads, but would miss
//! such writes, and the engines would no longer give one trace.
//!
//! | File | Its job |
//! |---|---|
//! | `layout` | which cell each slot of a site has |
//! | `mirror` | our copy of one thread's shadow |
//! | `batch` | the records, and turning them into whole captures |

mod batch;
mod layout;
mod mirror;

pub use batch::{
    CHANGE_BYTES, ChangeBatch, ChangeRecord, abandoned_changes, change_tag, next_change,
    next_changed_cell, skip_record,
};
pub use layout::{Cell, SHADOW_BYTES, ShadowLayout};
pub use mirror::{CellChange, Mirror, MirrorCells};
