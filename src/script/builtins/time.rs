//! Clocks. Each gives the time of the event, which can be well before its handler runs.

use super::entry::{Builtin, BuiltinCall, BuiltinFunction, BuiltinNeeds, BuiltinResult, builtin};
use super::state::Stopwatch;
use crate::script::dtrace::local_date;
use crate::script::value::ScriptValue;
use jiff::{Timestamp, tz::Offset};

/// The tick of `timer.jiffies`, `timer.profile` and `jiffies()`: that of a kernel with `HZ=250`.
pub const JIFFY_NANOS: u64 = 4_000_000;

/// Units, in nanoseconds.
const MICRO: u64 = 1000;
const MILLI: u64 = 1_000_000;
const SECOND: u64 = 1_000_000_000;

/// Dates and their weekdays repeat every 400 years, which have 146,097 days.
const CALENDAR_CYCLE_YEARS: i64 = 400;
const CALENDAR_CYCLE_SECONDS: i64 = 146_097 * 24 * 60 * 60;

/// An entry that reads the time of the event.
const fn clock(signature: &'static str, doc: &'static str, run: BuiltinFunction) -> Builtin {
    builtin(signature, doc, run).needs(BuiltinNeeds::Clock)
}

#[rustfmt::skip]
pub const TABLE: &[Builtin] = &[
    clock("gettimeofday_ns:long()", "The time of the event since 1970, in nanoseconds.", wall::<1>),
    clock("gettimeofday_us:long()", "In microseconds.", wall::<MICRO>),
    clock("gettimeofday_ms:long()", "In milliseconds.", wall::<MILLI>),
    clock("gettimeofday_s:long()", "In seconds.", wall::<SECOND>),
    clock("local_clock_ns:long()", "The time of the event by `CLOCK_MONOTONIC`, in nanoseconds.", monotonic::<1>),
    clock("local_clock_us:long()", "In microseconds.", monotonic::<MICRO>),
    clock("local_clock_ms:long()", "In milliseconds.", monotonic::<MILLI>),
    clock("local_clock_s:long()", "In seconds.", monotonic::<SECOND>),
    clock("cpu_clock_ns:long(cpu:long)", "The same as `local_clock_ns`, on any processor.", monotonic::<1>),
    clock("cpu_clock_us:long(cpu:long)", "In microseconds.", monotonic::<MICRO>),
    clock("cpu_clock_ms:long(cpu:long)", "In milliseconds.", monotonic::<MILLI>),
    clock("cpu_clock_s:long(cpu:long)", "In seconds.", monotonic::<SECOND>),
    clock("ktime_get_ns:long()", "The same as `local_clock_ns`.", monotonic::<1>),
    clock("get_cycles:long()", "The same, as the cycles of a processor that runs at 1 GHz.", monotonic::<1>),
    clock("jiffies:long()", "The same clock in ticks of `1 / HZ()` seconds.", monotonic::<JIFFY_NANOS>),
    builtin("HZ:long()", "Those ticks in a second.", |_| Ok((SECOND / JIFFY_NANOS).into())),
    clock("ctime:string()", "The date of the event in UTC: `Thu Jan  1 00:00:00 1970`.",
        |call| Ok(date(wall::<SECOND>(call)?.long()).into())),
    builtin("ctime:string(seconds:long)", "The date that many seconds after 1970.", |call| Ok(date(call.long(0)).into())),

    builtin("tz_ctime:string(seconds:long)", "The same in the local time zone, with its name.", |call| {
        let nanos = call.long(0).checked_mul(SECOND as i64).ok_or("this is no time between the years 1678 and 2262")?;
        Ok(local_date(nanos, "%a %b %e %H:%M:%S %Y %Z").into())
    }),
    clock("start_stopwatch(name:string)", "Starts a stopwatch, or lets it run on.", |call| stopwatch(call, true)),
    clock("stop_stopwatch(name:string)", "Stops it, keeping its time.", |call| stopwatch(call, false)),
    clock("delete_stopwatch(name:string)", "Forgets it.", |call| {
        call.state.stopwatches.remove(call.text(0));
        Ok(ScriptValue::NOTHING)
    }),
    clock("read_stopwatch_ns:long(name:string)", "How long it has run, in nanoseconds.", elapsed::<1>),
    clock("read_stopwatch_us:long(name:string)", "In microseconds.", elapsed::<MICRO>),
    clock("read_stopwatch_ms:long(name:string)", "In milliseconds.", elapsed::<MILLI>),
    clock("read_stopwatch_s:long(name:string)", "In seconds.", elapsed::<SECOND>),
];

pub(super) fn wall<const UNIT: u64>(call: &mut BuiltinCall) -> BuiltinResult {
    Ok((call.state.wall_origin.wrapping_add(call.event.nanos) / UNIT).into())
}

pub(super) fn monotonic<const UNIT: u64>(call: &mut BuiltinCall) -> BuiltinResult {
    Ok((call.state.monotonic_origin.wrapping_add(call.event.nanos) / UNIT).into())
}

/// How long the stopwatch that the call names has run.
fn elapsed<const UNIT: u64>(call: &mut BuiltinCall) -> BuiltinResult {
    let stopwatch = call
        .state
        .stopwatches
        .get(call.text(0))
        .copied()
        .unwrap_or_default();
    let mut nanos = stopwatch.nanos;
    if let Some(since) = stopwatch.running_since {
        nanos = nanos.wrapping_add(call.event.nanos.saturating_sub(since));
    }
    Ok((nanos / UNIT).into())
}

/// Starts or stops the stopwatch that the call names.
fn stopwatch(call: &mut BuiltinCall, runs: bool) -> BuiltinResult {
    let name = call.text(0);
    let nanos = elapsed::<1>(call)?.long() as u64;
    let stopwatches = &mut call.state.stopwatches;
    if stopwatches.len() >= call.state.limits.map_entries && !stopwatches.contains_key(name) {
        return Err("there are more stopwatches than MAXMAPENTRIES allows".into());
    }
    let running_since = if runs { Some(call.event.nanos) } else { None };
    stopwatches.insert(
        name.into(),
        Stopwatch {
            nanos,
            running_since,
        },
    );
    Ok(ScriptValue::NOTHING)
}

/// A time in UTC, as C's `ctime` writes it. A script can give any number, and `jiff` ends at the
/// year 9999, so whole cycles of the calendar are taken off first and added back to the year.
fn date(seconds: i64) -> String {
    let cycles = seconds.div_euclid(CALENDAR_CYCLE_SECONDS);
    let within_cycle = Timestamp::from_second(seconds.rem_euclid(CALENDAR_CYCLE_SECONDS));
    let time = Offset::UTC.to_datetime(within_cycle.expect("it is before the year 2370"));
    let year = i64::from(time.year()) + cycles * CALENDAR_CYCLE_YEARS;
    format!("{} {year}", time.strftime("%a %b %e %H:%M:%S"))
}
