//! The rate of the processor's counter, which rewritten code can read without a call.

use crate::arch::ticks_now;
use crate::trace::raw::Timebase;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

/// Long enough to learn the rate within about 50 parts in a million.
const CALIBRATION: Duration = Duration::from_millis(1);
/// An interrupt can spoil one reading, and hardly all of these.
const READINGS: usize = 8;

/// Both clocks at one moment.
struct Reading {
    ticks: u64,
    time: Instant,
}

/// Measures the counter's rate. Time 0 is `zero`, or else now.
pub fn calibrate(zero: Option<Instant>) -> Timebase {
    // A process that traces several runs measures from its first, and so waits only then.
    static FIRST: LazyLock<Reading> = LazyLock::new(read_both);
    let first = &*FIRST;
    let start = read_both();
    std::thread::sleep(CALIBRATION.saturating_sub(first.time.elapsed()));
    let end = read_both();
    let ticks = end.ticks.saturating_sub(first.ticks).max(1);
    // The rate is a fraction with 32 bits after the point.
    let nanos_per_tick = ((end.time - first.time).as_nanos() << 32) / u128::from(ticks);
    let nanos_past = zero.map_or(0, |zero| (start.time - zero).as_nanos());
    let ticks_past = (nanos_past << 32) / nanos_per_tick.max(1);
    Timebase {
        origin: start.ticks.saturating_sub(ticks_past as u64),
        nanos_per_tick: nanos_per_tick as u64,
    }
}

/// The reading that took the least time.
fn read_both() -> Reading {
    let mut best = Reading {
        ticks: ticks_now(),
        time: Instant::now(),
    };
    let mut shortest = u64::MAX;
    for _ in 0..READINGS {
        let before = ticks_now();
        let time = Instant::now();
        let after = ticks_now();
        if after.wrapping_sub(before) < shortest {
            shortest = after.wrapping_sub(before);
            let ticks = before.midpoint(after);
            best = Reading { ticks, time };
        }
    }
    best
}
