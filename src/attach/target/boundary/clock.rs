//! Shifts the clocks that the tree reads, so that they start where they did in another run.
//!
//! Programs read the clocks through the vDSO, with no system call. So its functions are hidden, and
//! the calls that are made instead get their answers shifted. A deadline that the program computes
//! from such an answer is shifted back, or it would wait far too long or not at all.

use super::thread::{CallInProgress, CallingThread};
use crate::arch::syscalls::SECONDS_CALL;
use crate::attach::target::context::{ClockSwap, hide_in_vdso};
use crate::trace::context::{ClockKind, Context};
use std::io;

const NANOS_PER_SECOND: i64 = 1_000_000_000;
const NANOS_PER_MICRO: i64 = 1000;
/// How the names of the vDSO's functions end. The first also covers `clock_gettime`.
const VDSO_NAMES: [&str; 2] = ["time", "gettimeofday"];

/// What is added to each swapped clock, in nanoseconds.
#[derive(Default)]
pub struct ClockShifts(Vec<(ClockKind, i64)>);

impl ClockShifts {
    /// At each exec. The first settles the shifts.
    pub fn exec(&mut self, pid: i32, context: &Context, swaps: &[ClockSwap]) -> io::Result<()> {
        if swaps.is_empty() {
            return Ok(());
        }
        if self.0.is_empty() {
            for swap in swaps {
                let now = context.clock(swap.clock).unwrap_or(swap.start);
                self.0.push((swap.clock, swap.start.saturating_sub(now)));
            }
        }
        hide_in_vdso(pid, &VDSO_NAMES)
    }

    fn of(&self, clock: Option<ClockKind>) -> Option<i64> {
        let found = self.0.iter().find(|(kind, _)| Some(*kind) == clock);
        found.map(|&(_, shift)| shift)
    }

    /// At the entry of a call.
    pub fn shift_deadline(
        &self,
        thread: &CallingThread,
        call: &mut CallInProgress,
    ) -> io::Result<()> {
        let Some((index, clock)) = deadline_of(call) else {
            return Ok(());
        };
        if let Some(shift) = self.of(clock)
            && let Some(time) = thread.bytes(call.arguments[index], size_of::<libc::timespec>())
        {
            call.replace_argument(thread, index, &shifted(&time, shift.saturating_neg(), 1))?;
        }
        Ok(())
    }

    /// At the exit of a successful call.
    pub fn shift_answer(
        &self,
        thread: &mut CallingThread,
        call: &CallInProgress,
        result: i64,
    ) -> io::Result<()> {
        let [first, second, ..] = call.arguments;
        let wall = self.of(Some(ClockKind::Wall));
        let (addr, shift, unit) = match call.number {
            libc::SYS_clock_gettime => (second, self.of(ClockKind::with_id(first as i32)), 1),
            libc::SYS_gettimeofday => (first, wall, NANOS_PER_MICRO),
            number if Some(number) == SECONDS_CALL && wall.is_some() => {
                let seconds = result + wall.unwrap_or(0) / NANOS_PER_SECOND;
                if first != 0 {
                    thread.memory.write(first, &seconds.to_ne_bytes())?;
                }
                return thread.set_result(seconds);
            }
            _ => return Ok(()),
        };
        if let Some(shift) = shift
            && let Some(time) = thread.bytes(addr, size_of::<libc::timespec>())
        {
            thread.memory.write(addr, &shifted(&time, shift, unit))?;
        }
        Ok(())
    }
}

/// The index of the argument that points at an absolute deadline, and the clock of that.
fn deadline_of(call: &CallInProgress) -> Option<(usize, Option<ClockKind>)> {
    let [first, second, ..] = call.arguments.map(|argument| argument as i32);
    match call.number {
        libc::SYS_clock_nanosleep if second & libc::TIMER_ABSTIME != 0 => {
            Some((2, ClockKind::with_id(first)))
        }
        libc::SYS_futex if second & libc::FUTEX_CMD_MASK == libc::FUTEX_WAIT_BITSET => {
            match second & libc::FUTEX_CLOCK_REALTIME {
                0 => Some((3, Some(ClockKind::Monotonic))),
                _ => Some((3, Some(ClockKind::Wall))),
            }
        }
        _ => None,
    }
}

/// `time` is two words: seconds, and a fraction whose `unit` is so many nanoseconds.
fn shifted(time: &[u8], shift: i64, unit: i64) -> Vec<u8> {
    let (words, _) = time.as_chunks();
    let [seconds, fraction] = [0, 1].map(|index| i128::from(i64::from_ne_bytes(words[index])));
    let (second, unit) = (i128::from(NANOS_PER_SECOND), i128::from(unit));
    let nanos = (seconds * second + fraction * unit + i128::from(shift)).max(0);
    let words = [nanos / second, nanos % second / unit];
    let words = words.map(|word| i64::try_from(word).unwrap_or(i64::MAX).to_ne_bytes());
    words.concat()
}
