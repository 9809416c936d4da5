//! Tests of the real binary on real processes. One test program, so that it is linked once.

mod attach;
mod bad_input;
mod debug_info;
mod diff;
mod doctor;
mod engines;
mod failures;
mod frames;
mod invisible;
mod listing;
mod logs;
mod machines;
mod manual;
mod patches;
mod project;
mod record;
mod safety;
mod scripts;
mod show;
mod soak;
mod support;
mod trace_format;
mod uprobe;
mod values;
mod waiting;
mod why;
