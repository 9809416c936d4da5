//! Time in ticks of the processor's counter, which rewritten code can read without a call.

use crate::trace::raw::Timebase;
use std::time::{Duration, Instant};

pub use crate::arch::ticks_now as now;

/// Long enough to learn the rate within about 50 parts in a million.
const CALIBRATION: Duration = Duration::from_millis(1);

/// Measures the counter's rate. Time 0 is now.
pub fn calibrate() -> Timebase {
    let (origin, start) = paired_reading();
    std::thread::sleep(CALIBRATION);
    let (ticks, end) = paired_reading();
    let nanos_per_tick =
        ((end - start).as_nanos() << 32) / u128::from(ticks.saturating_sub(origin).max(1));
    Timebase {
        origin,
        nanos_per_tick: nanos_per_tick as u64,
    }
}

/// Both clocks at one moment: the least disturbed of a few tries.
fn paired_reading() -> (u64, Instant) {
    let readings = [(); 8].map(|()| (now(), Instant::now(), now()));
    let (before, instant, after) = readings.into_iter().fold(readings[0], |best, next| {
        std::cmp::min_by_key(best, next, |(before, _, after)| after.wrapping_sub(*before))
    });
    (before.midpoint(after), instant)
}
