//! Re-running a program, and shrinking a difference in its context to the cause.
