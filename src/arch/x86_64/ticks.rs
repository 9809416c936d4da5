//! The processor's time-stamp counter.
#![allow(unsafe_code)]

use std::arch::x86_64::{_mm_lfence, _rdtsc};

/// The counter, read after all earlier instructions have finished.
pub fn ticks_now() -> u64 {
    // SAFETY: every x86-64 processor has both instructions, and they touch no memory.
    unsafe {
        _mm_lfence();
        _rdtsc()
    }
}
