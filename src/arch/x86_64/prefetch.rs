//! Asking the processor for memory before it is needed.
#![allow(unsafe_code)]

use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};

/// A reader of events takes longer over this many bytes than memory takes to answer.
const DISTANCE_BYTES: usize = 512;

/// For a slice that is read in order, and has been read up to `index`. What another core has just written comes
/// slowly, and the processor's own prefetching stops at the end of each page.
#[inline(always)]
pub fn prefetch_after<T>(items: &[T], index: usize) {
    let ahead = items.as_ptr().wrapping_add(index).cast::<i8>();
    // SAFETY: every x86-64 processor has the instruction, which changes nothing and never faults.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(ahead.wrapping_add(DISTANCE_BYTES)) }
}
