//! The forms that a timestamp takes in a log.

use jiff::civil::Date;
use regex::bytes::{Regex, RegexBuilder};
use std::sync::LazyLock;

/// Syslog writes no year. It is taken to be a leap year, so that every day exists.
const DEFAULT_YEAR: i16 = 2000;

/// Times are in nanoseconds.
const SECOND: u128 = 1_000_000_000;
pub const DAY: u128 = 86_400 * SECOND;
const MONTHS: [&str; 12] = [
    "Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec",
];

const CLOCK: &str = r"\d\d?:\d\d:\d\d(?:[.,]\d+)?";
const NUMBER: &str = r"\d+(?:\.\d+)?";
/// Longer than any pid, or finer than a hundredth.
const LONG_NUMBER: &str = r"(?:\d+\.\d{3,}|\d{8,})";

/// Where a timestamp is in a line: the first group of `finds`.
#[derive(Clone)]
pub struct StampForm {
    pub finds: Regex,
    /// What a line must look like to count in this form's favour, if `finds` is too easily met.
    pub evidence: Option<Regex>,
}

/// From the least mistakable to the most.
pub static FORMS: LazyLock<Vec<StampForm>> = LazyLock::new(|| {
    let months = MONTHS.join("|");
    let leading = |number| format!(r"^\s*[\[<(]?\s*({number})(?:[^\w.]|[nmu]?s\b|$)");
    let anywhere = |number| format!(r"(?:^|[^\w.])({number})(?:[^\w.]|[nmu]?s\b|$)");
    let plain = |finds: String| StampForm {
        finds: pattern(&finds),
        evidence: None,
    };
    vec![
        StampForm {
            finds: pattern(&leading(NUMBER)),
            evidence: Some(pattern(&leading(LONG_NUMBER))),
        },
        plain(format!(
            r"\b(\d{{4}}[-/]\d\d[-/]\d\d[ T]{CLOCK}(?:Z|[-+]\d\d:?\d\d)?)"
        )),
        plain(format!(
            r"\b((?:\d{{4}} )?(?:{months}) +\d\d? {CLOCK}(?: \d{{4}}\b)?)"
        )),
        plain(format!(r"(?:^|[^\w:])({CLOCK})(?:[^\w:]|: |:?$)")),
        plain(format!(
            r"(?i)\b(?:t|ts|time|(?:wall)?timestamp|time_[nmu]?s|[nu]secs)\s*[=:]\s*({NUMBER})"
        )),
        plain(anywhere(LONG_NUMBER)),
        plain(leading(NUMBER)),
    ]
});

/// One of our own patterns, over bytes.
pub fn pattern(text: &str) -> Regex {
    RegexBuilder::new(text)
        .unicode(false)
        .build()
        .expect("our own patterns are valid")
}

/// A timestamp alone, as a number that orders it. A plain number counts as seconds, whatever its
/// real unit.
pub fn parse(text: &str) -> Option<u128> {
    let text = text.trim();
    let Some(first_colon) = text.find(':') else {
        return match text.strip_prefix("0x") {
            Some(hex) => u128::from_str_radix(hex, 16).ok()?.checked_mul(SECOND),
            None => seconds(text),
        };
    };
    let date = text[..first_colon].trim_end_matches(|c: char| c.is_ascii_digit());
    let rest = &text[date.len()..];
    let after_clock = rest.trim_start_matches(|c: char| c.is_ascii_digit() || ":.,".contains(c));
    let time = time_of_day(&rest[..rest.len() - after_clock.len()])?;
    if date.is_empty() {
        return Some(time);
    }
    let local = time.checked_add(midnight(date, after_clock)?)?;
    local.checked_add_signed(-zone_offset(after_clock))
}

/// `HH:MM:SS`, with any fraction.
fn time_of_day(clock: &str) -> Option<u128> {
    let mut time: u128 = 0;
    for (count, seconds_each) in clock.split(':').zip([3600, 60, 1]) {
        time = time.checked_add(seconds(count)?.checked_mul(seconds_each)?)?;
    }
    Some(time)
}

/// A decimal number of seconds. Digits beyond the ninth after the point are dropped.
fn seconds(text: &str) -> Option<u128> {
    let (whole, fraction) = text.split_once(['.', ',']).unwrap_or((text, ""));
    let mut nanos = whole.parse::<u128>().ok()?.checked_mul(SECOND)?;
    let mut unit = SECOND;
    for digit in fraction.chars().take(9) {
        unit /= 10;
        nanos = nanos.checked_add(u128::from(digit.to_digit(10)?) * unit)?;
    }
    Some(nanos)
}

/// How far ahead of UTC a zone such as `+01:00` or `-0530` is. Any other text counts as UTC.
fn zone_offset(text: &str) -> i128 {
    let Some(digits) = text.strip_prefix(['+', '-']) else {
        return 0;
    };
    let hours_and_minutes = digits.replace(':', "").parse::<u16>().unwrap_or(0);
    let minutes = hours_and_minutes / 100 * 60 + hours_and_minutes % 100;
    let offset = i128::from(minutes) * 60 * SECOND as i128;
    if text.starts_with('-') {
        -offset
    } else {
        offset
    }
}

/// When a day began, counted from the earliest date there is. `ctime` has the year after the clock.
fn midnight(date: &str, after_clock: &str) -> Option<u128> {
    let runs_of_digits = date.split(|c: char| !c.is_ascii_digit());
    let numbers: Vec<i16> = runs_of_digits.filter_map(|run| run.parse().ok()).collect();
    let named_month = (1..).zip(MONTHS).find(|(_, name)| date.contains(name));
    let (year, month, day) = match (&numbers[..], named_month) {
        (&[year, month, day], None) => (year, month, day),
        (&[year, day], Some((month, _))) => (year, month, day),
        (&[day], Some((month, _))) => (
            after_clock.trim().parse().unwrap_or(DEFAULT_YEAR),
            month,
            day,
        ),
        _ => return None,
    };
    let date = Date::new(year, month.try_into().ok()?, day.try_into().ok()?).ok()?;
    date.duration_since(Date::MIN).as_nanos().try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_moment_is_equal_in_every_form() {
        let moment = parse("2024-03-01 00:30:00.5").unwrap();
        for text in [
            "2024/03/01 00:30:00,500",
            "2024-02-29T23:30:00.5-01:00",
            "Mar  1 00:30:00.5 2024",
            "2024 Mar  1 00:30:00.5",
        ] {
            assert_eq!(parse(text), Some(moment), "{text}");
        }
    }

    #[test]
    fn numbers_are_ordered_by_value_and_to_the_last_digit() {
        let rising = [
            "9",
            "9.09",
            "9.1",
            "10",
            "1700000000000000001",
            "1700000000000000002",
        ]
        .map(|text| parse(text).unwrap());
        assert!(rising.is_sorted_by(|a, b| a < b));
    }
}
