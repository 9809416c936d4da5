//! Clocks. Each gives the time of the event, which can be well before its handler runs.

use super::{Builtin, Call, Needs, Outcome, builtin};
use crate::script::program::JIFFY_NANOS;
use crate::script::value::Value;

const MICRO: u64 = 1000;
const MILLI: u64 = 1_000_000;
const SECOND: u64 = 1_000_000_000;

const fn clock(
    signature: &'static str,
    doc: &'static str,
    run: fn(&mut Call) -> Outcome,
) -> Builtin {
    builtin(signature, doc, run).needs(Needs::Clock)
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
    clock("ktime_get_ns:long()", "The same as `local_clock_ns`.", monotonic::<1>),
    clock("jiffies:long()", "The same clock in ticks of `1 / HZ()` seconds.", monotonic::<JIFFY_NANOS>),
    builtin("HZ:long()", "Those ticks in a second.", |_| Ok((SECOND / JIFFY_NANOS).into())),
    clock("ctime:string()", "The date of the event in UTC: `Thu Jan  1 00:00:00 1970`.",
        |call| Ok(date(wall::<SECOND>(call)?.long()).into())),
    builtin("ctime:string(seconds:long)", "The date that many seconds after 1970.", |call| Ok(date(call.long(0)).into())),

    clock("start_stopwatch(name:string)", "Starts a stopwatch, or lets it run on.", |call| stopwatch(call, true)),
    clock("stop_stopwatch(name:string)", "Stops it, keeping its time.", |call| stopwatch(call, false)),
    clock("delete_stopwatch(name:string)", "Forgets it.", |call| {
        call.world.stopwatches.remove(call.text(0));
        Ok(Value::NOTHING)
    }),
    clock("read_stopwatch_ns:long(name:string)", "How long it has run, in nanoseconds.", elapsed::<1>),
    clock("read_stopwatch_us:long(name:string)", "In microseconds.", elapsed::<MICRO>),
    clock("read_stopwatch_ms:long(name:string)", "In milliseconds.", elapsed::<MILLI>),
    clock("read_stopwatch_s:long(name:string)", "In seconds.", elapsed::<SECOND>),
];

fn wall<const UNIT: u64>(call: &mut Call) -> Outcome {
    Ok((call.world.wall_origin.wrapping_add(call.event.nanos) / UNIT).into())
}

fn monotonic<const UNIT: u64>(call: &mut Call) -> Outcome {
    Ok((call.world.monotonic_origin.wrapping_add(call.event.nanos) / UNIT).into())
}

fn elapsed<const UNIT: u64>(call: &mut Call) -> Outcome {
    let (total, since) = call
        .world
        .stopwatches
        .get(call.text(0))
        .copied()
        .unwrap_or_default();
    Ok(
        (total.wrapping_add(since.map_or(0, |since| call.event.nanos.saturating_sub(since)))
            / UNIT)
            .into(),
    )
}

fn stopwatch(call: &mut Call, runs: bool) -> Outcome {
    let (name, total) = (call.text(0), elapsed::<1>(call)?.long() as u64);
    let stopwatches = &mut call.world.stopwatches;
    if stopwatches.len() >= call.world.limits.map_entries && !stopwatches.contains_key(name) {
        return Err("there are more stopwatches than MAXMAPENTRIES allows".into());
    }
    stopwatches.insert(name.into(), (total, runs.then_some(call.event.nanos)));
    Ok(Value::NOTHING)
}

fn date(seconds: i64) -> String {
    const DAYS_IN_400_YEARS: i64 = 146_097;
    let (days, time) = (seconds.div_euclid(86_400), seconds.rem_euclid(86_400));
    let weekday = ["Thu", "Fri", "Sat", "Sun", "Mon", "Tue", "Wed"][days.rem_euclid(7) as usize];
    let (mut year, mut day) = (
        1970 + days.div_euclid(DAYS_IN_400_YEARS) * 400,
        days.rem_euclid(DAYS_IN_400_YEARS),
    );
    let leap_days = |year: i64| i64::from(year % 4 == 0 && (year % 100 != 0 || year % 400 == 0));
    while day >= 365 + leap_days(year) {
        day -= 365 + leap_days(year);
        year += 1;
    }
    let lengths = [
        31,
        28 + leap_days(year),
        31,
        30,
        31,
        30,
        31,
        31,
        30,
        31,
        30,
        31,
    ];
    let mut month = 0;
    while day >= lengths[month] {
        day -= lengths[month];
        month += 1;
    }
    let month = &"JanFebMarAprMayJunJulAugSepOctNovDec"[month * 3..][..3];
    format!(
        "{weekday} {month} {:2} {:02}:{:02}:{:02} {year}",
        day + 1,
        time / 3600,
        time / 60 % 60,
        time % 60
    )
}
