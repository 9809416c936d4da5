//! A static probe in stepdiff's own code, so that `doctor` has something to trace even when the
//! program is stripped.

/// Passes `process.provider("stepdiff").mark("trial")`.
#[inline(never)]
pub fn pass_trial_mark() {
    // SAFETY: the only instruction does nothing, and the rest is a note that is not loaded. It has
    // the layout that `<sys/sdt.h>` gives: the address, no base, no semaphore, and three strings.
    unsafe {
        std::arch::asm!(
            "2: nop",
            ".pushsection .note.stapsdt, \"\", \"note\"",
            ".balign 4",
            ".4byte 8, 4f - 3f, 3",
            ".asciz \"stapsdt\"",
            "3: .8byte 2b, 0, 0",
            ".asciz \"stepdiff\", \"trial\", \"\"",
            "4: .balign 4",
            ".popsection",
            options(nomem, nostack, preserves_flags),
        );
    }
}
