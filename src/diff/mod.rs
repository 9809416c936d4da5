//! Comparing two runs: alignment, noise, ranking and reports.
