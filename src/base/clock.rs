//! The clock that BPF reads, and that all processes of a machine share.

use nix::time::ClockId;
use std::time::Duration;

pub fn monotonic_nanos() -> u64 {
    let time = ClockId::CLOCK_MONOTONIC.now();
    time.map_or(0, |time| Duration::from(time).as_nanos() as u64)
}
