//! The clocks that a re-run can be given another reading of.

use super::process::Context;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ClockKind {
    Wall,
    Monotonic,
    Boot,
}

impl ClockKind {
    pub const ALL: [ClockKind; 3] = [ClockKind::Wall, ClockKind::Monotonic, ClockKind::Boot];

    /// For a `clockid_t`. The coarse and the raw form of a clock count as that clock.
    pub fn with_id(id: i32) -> Option<ClockKind> {
        match id {
            libc::CLOCK_REALTIME | libc::CLOCK_REALTIME_COARSE | libc::CLOCK_TAI => {
                Some(ClockKind::Wall)
            }
            libc::CLOCK_MONOTONIC | libc::CLOCK_MONOTONIC_COARSE | libc::CLOCK_MONOTONIC_RAW => {
                Some(ClockKind::Monotonic)
            }
            libc::CLOCK_BOOTTIME => Some(ClockKind::Boot),
            _ => None,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            ClockKind::Wall => "CLOCK_REALTIME",
            ClockKind::Monotonic => "CLOCK_MONOTONIC",
            ClockKind::Boot => "CLOCK_BOOTTIME",
        }
    }
}

impl Context {
    /// What a clock read at the exec, in nanoseconds.
    pub fn clock(&self, clock: ClockKind) -> Option<i64> {
        match clock {
            ClockKind::Wall => i64::try_from(self.wall_clock).ok().filter(|&it| it != 0),
            ClockKind::Monotonic => self.monotonic_clock,
            ClockKind::Boot => self.boot_clock,
        }
    }
}
