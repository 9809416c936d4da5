//! The forms that a timestamp takes in a log.

use regex::bytes::{Regex, RegexBuilder};
use std::sync::LazyLock;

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
pub struct Form {
    pub finds: Regex,
    /// What a line must look like to count in this form's favour, if `finds` is too easily met.
    pub evidence: Option<Regex>,
}

/// From the least mistakable to the most.
pub static FORMS: LazyLock<Vec<Form>> = LazyLock::new(|| {
    let months = MONTHS.join("|");
    let leading = |number| format!(r"^\s*[\[<(]?\s*({number})(?:[^\w.]|[nmu]?s\b|$)");
    let anywhere = |number| format!(r"(?:^|[^\w.])({number})(?:[^\w.]|[nmu]?s\b|$)");
    let plain = |finds: String| Form {
        finds: pattern(&finds),
        evidence: None,
    };
    vec![
        Form {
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

/// A timestamp alone, as a number that orders it. A plain number counts as seconds, whatever its real unit.
pub fn parse(text: &str) -> Option<u128> {
    let text = text.trim();
    let Some(colon) = text.find(':') else {
        return match text.strip_prefix("0x") {
            Some(hex) => u128::from_str_radix(hex, 16).ok()?.checked_mul(SECOND),
            None => decimal(text),
        };
    };
    let (date, rest) = text.split_at(
        text[..colon]
            .trim_end_matches(|c: char| c.is_ascii_digit())
            .len(),
    );
    let (clock, after) = rest.split_at(
        rest.find(|c: char| !c.is_ascii_digit() && !":.,".contains(c))
            .unwrap_or(rest.len()),
    );
    let mut units = clock.split(':').zip([3600, 60, 1]);
    let time = units.try_fold(0u128, |time, (count, unit)| {
        time.checked_add(decimal(count)?.checked_mul(unit)?)
    })?;
    if date.is_empty() {
        return Some(time);
    }
    let zone = after
        .strip_prefix(['+', '-'])
        .and_then(|zone| zone.replace(':', "").parse::<u16>().ok());
    let zone = zone.map_or(0, |zone| {
        u128::from(zone / 100 * 60 + zone % 100) * 60 * SECOND
    });
    let local = time.checked_add(days(date, after)? * DAY)?;
    if after.starts_with('-') {
        local.checked_add(zone)
    } else {
        local.checked_sub(zone)
    }
}

fn decimal(text: &str) -> Option<u128> {
    let (whole, fraction) = text.split_once(['.', ',']).unwrap_or((text, ""));
    let digits = fraction.chars().chain(std::iter::repeat('0')).take(9);
    let nanos = digits
        .map(|digit| digit.to_digit(10))
        .try_fold(0, |nanos, digit| Some(nanos * 10 + u128::from(digit?)))?;
    whole
        .parse::<u128>()
        .ok()?
        .checked_mul(SECOND)?
        .checked_add(nanos)
}

/// Days since an early date. `ctime` has the year `after` the clock, and syslog has none.
fn days(date: &str, after: &str) -> Option<u128> {
    let numbers: Vec<u16> = date
        .split(|c: char| !c.is_ascii_digit())
        .filter_map(|word| word.parse().ok())
        .collect();
    let named = MONTHS
        .iter()
        .position(|month| date.contains(month))
        .map(|index| index as u16 + 1);
    let (year, month, day) = match (&numbers[..], named) {
        (&[year, month, day], None) => (year, month, day),
        (&[year, day], Some(month)) => (year, month, day),
        (&[day], Some(month)) => (after.trim().parse().unwrap_or(2000), month, day),
        _ => return None,
    };
    // Years start in March here, so that a leap day comes last.
    let (year, month) = (
        u128::from(year) + 400 - u128::from(month < 3),
        (u128::from(month) + 9) % 12,
    );
    Some(365 * year + year / 4 - year / 100 + year / 400 + (153 * month + 2) / 5 + u128::from(day))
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
