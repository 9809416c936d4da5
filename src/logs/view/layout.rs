//! Which lines of a log are headers, and where their timestamps are.
//!
//! A script prints what its author likes, so the layout is learnt from the first lines and then
//! holds for the whole log. Judging each line alone would take a pid in one line for the time in
//! the next.
//!
//! Under DTrace's default columns a header is a line that has them. Otherwise it is a line with a
//! timestamp that is not indented, or is indented only to align its timestamp to the right. With no
//! timestamps, it is any line that is not indented. A row of a hex dump is never one.

use super::stamp::{self, DAY, FORMS, StampForm};
use regex::bytes::Regex;
use std::collections::BTreeMap;
use std::{borrow::Cow, ops::Range, sync::LazyLock};

/// `CPU ID FUNCTION:NAME`, or with `flowindent` the CPU, an arrow and the function.
static DTRACE_COLUMNS: LazyLock<Regex> = LazyLock::new(|| {
    stamp::pattern(
        r"^ {0,2}\d{1,3} +(?:\d+ +[\w.$`@-]*:[A-Za-z_][\w-]*|(?:->|<-|=>|<=|\|) \S+)(?: |$)",
    )
});
/// An offset and bytes, bytes alone, or the ruler over them.
static DUMP_ROW: LazyLock<Regex> = LazyLock::new(|| {
    let row = r"(?:0x)?[[:xdigit:]]{1,16}:?(?:\s+[[:xdigit:]]{2}){4}(?:\s|$)";
    let short_row = r"(?:0x)?[[:xdigit:]]{0,15}0:?(?: +[[:xdigit:]]{2}){1,3}(?:\s\s|\s*$)";
    stamp::pattern(&format!(r"^\s*(?:{row}|{short_row}|0  1  2  3 )"))
});

/// DTrace prints so many lines of its own, flush left, before the first with its columns.
const DTRACE_PREAMBLE_LINES: usize = 2;

pub enum LogLine {
    /// It starts a record. Its time is in nanoseconds, from an origin that only the log knows.
    Header {
        time: Option<u128>,
    },
    Data,
}

#[derive(Clone, Default)]
pub struct LogLayout {
    has_dtrace_columns: bool,
    /// The user has given the pattern, and every line that it matches is a header.
    is_given: bool,
    stamp: Option<Regex>,
    /// The indentation that counts as none.
    margin: usize,
    /// The column at which right-aligned timestamps end.
    aligned_at: Option<usize>,
    clock: TimeOfDay,
}

/// Makes times of day run on past midnight.
#[derive(Clone, Default)]
struct TimeOfDay {
    latest: u128,
    /// When the day of the latest time began.
    midnight: u128,
}

impl TimeOfDay {
    /// Puts a time of day on the day that brings it within twelve hours of the latest time.
    fn with_day(&mut self, time_of_day: u128) -> u128 {
        let mut time = self.midnight + time_of_day;
        if time + DAY / 2 < self.latest {
            self.midnight += DAY;
            time += DAY;
        } else if time > self.latest + DAY / 2 && self.midnight > 0 {
            // A line from before midnight that was written after it.
            time -= DAY;
        }
        self.latest = self.latest.max(time);
        time
    }
}

impl LogLayout {
    /// Learns from the first lines of a log. `given` is the pattern of `--stamp`.
    pub fn learn(sample: &[Cow<[u8]>], given: Option<&Regex>) -> LogLayout {
        if let Some(given) = given {
            let mut layout = LogLayout {
                is_given: true,
                ..LogLayout::default()
            };
            if sample.iter().any(|line| given.is_match(line)) {
                layout.stamp = Some(given.clone());
            }
            return layout;
        }
        let mut lines: Vec<&[u8]> = sample.iter().map(|line| &**line).collect();
        lines.retain(|line| !is_blank_or_dump(line));
        let margin = lines.iter().map(|line| indent(line)).min().unwrap_or(0);
        let flush_left = lines.iter().filter(|line| indent(line) == margin).count();
        let with_columns = lines
            .iter()
            .filter(|line| DTRACE_COLUMNS.is_match(line))
            .count();
        let has_dtrace_columns =
            with_columns > 0 && with_columns + DTRACE_PREAMBLE_LINES >= flush_left / 2;
        let without_stamps = LogLayout {
            has_dtrace_columns,
            margin,
            ..LogLayout::default()
        };

        let mut candidates = Vec::new();
        for form in FORMS.iter() {
            let layout = without_stamps.with_stamps(form, &lines, flush_left);
            let votes = lines
                .iter()
                .filter(|line| layout.is_evidence_for(form, line))
                .count();
            candidates.push((layout, votes));
        }
        // The least mistakable form wins, if it has over half as many votes as the most popular.
        let most_votes = candidates
            .iter()
            .map(|&(_, votes)| votes)
            .max()
            .unwrap_or(0);
        for (layout, votes) in candidates {
            if 2 * votes > most_votes {
                return layout;
            }
        }
        without_stamps
    }

    /// This layout with timestamps of one form. `flush_left` of the `lines` are not indented.
    fn with_stamps(&self, form: &StampForm, lines: &[&[u8]], flush_left: usize) -> LogLayout {
        let mut layout = LogLayout {
            stamp: Some(form.finds.clone()),
            ..self.clone()
        };
        let mut lines_by_column: BTreeMap<usize, usize> = BTreeMap::new();
        for line in lines {
            if let Some(column) = layout.end_of_leading_stamp(line) {
                *lines_by_column.entry(column).or_default() += 1;
            }
        }
        // Where most lines are flush left, indented numbers are data.
        let commonest = lines_by_column.into_iter().max_by_key(|&(_, count)| count);
        if let Some((column, count)) = commonest
            && count >= flush_left
        {
            layout.aligned_at = Some(column);
        }
        layout
    }

    /// Whether the line is a header with a timestamp, and one that is unlikely to be anything else.
    fn is_evidence_for(&self, form: &StampForm, line: &[u8]) -> bool {
        if !self.may_be_header(line) || self.find_stamp(line).is_none() {
            return false;
        }
        match &form.evidence {
            Some(evidence) => evidence.is_match(&line[self.text_start(line)..]),
            None => true,
        }
    }

    pub fn has_stamps(&self) -> bool {
        self.stamp.is_some()
    }

    /// Says what a line is. The lines of the log must come in order.
    pub fn classify(&mut self, line: &[u8]) -> LogLine {
        if !self.may_be_header(line) {
            return LogLine::Data;
        }
        if let Some(range) = self.find_stamp(line) {
            return LogLine::Header {
                time: self.time_of(&line[range]),
            };
        }
        let headers_need_stamps = self.is_given || (self.has_stamps() && !self.has_dtrace_columns);
        if headers_need_stamps {
            LogLine::Data
        } else {
            LogLine::Header { time: None }
        }
    }

    fn time_of(&mut self, stamp: &[u8]) -> Option<u128> {
        let time = stamp::parse(str::from_utf8(stamp).ok()?)?;
        let is_time_of_day = time < DAY && stamp.contains(&b':');
        Some(if is_time_of_day {
            self.clock.with_day(time)
        } else {
            time
        })
    }

    /// Whether the line starts as a header does, with or without a timestamp.
    fn may_be_header(&self, line: &[u8]) -> bool {
        if self.is_given {
            return true;
        }
        if self.has_dtrace_columns {
            return DTRACE_COLUMNS.is_match(line);
        }
        let is_aligned =
            || self.aligned_at.is_some() && self.end_of_leading_stamp(line) == self.aligned_at;
        (indent(line) <= self.margin || is_aligned()) && !is_blank_or_dump(line)
    }

    /// Where the timestamp ends, if only spaces come before it.
    fn end_of_leading_stamp(&self, line: &[u8]) -> Option<usize> {
        let range = self.find_stamp(line)?;
        if range.start == indent(line) {
            Some(range.end)
        } else {
            None
        }
    }

    fn find_stamp(&self, line: &[u8]) -> Option<Range<usize>> {
        let start = self.text_start(line);
        let groups = self.stamp.as_ref()?.captures(&line[start..])?;
        let found = groups.get(1).or(groups.get(0))?;
        Some(start + found.start()..start + found.end())
    }

    /// Where the script's own text starts, after any columns of DTrace's.
    fn text_start(&self, line: &[u8]) -> usize {
        if self.has_dtrace_columns
            && let Some(columns) = DTRACE_COLUMNS.find(line)
        {
            return columns.end();
        }
        0
    }
}

fn indent(line: &[u8]) -> usize {
    line.len() - line.trim_ascii_start().len()
}

fn is_blank_or_dump(line: &[u8]) -> bool {
    line.trim_ascii().is_empty() || DUMP_ROW.is_match(line)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In `log`, each header ends with `@` and its rank in time.
    #[track_caller]
    fn check(log: &str) {
        let lines: Vec<Cow<[u8]>> = log.lines().map(|line| line.as_bytes().into()).collect();
        let mut layout = LogLayout::learn(&lines, None);
        let mut headers = Vec::new();
        for line in log.lines() {
            if let LogLine::Header { time } = layout.classify(line.as_bytes()) {
                headers.push((time, line));
            }
        }
        headers.sort_by_key(|&(time, _)| time);
        let ranks: Vec<_> = headers
            .iter()
            .map(|(_, line)| line.rsplit_once('@').map_or("data", |(_, rank)| rank))
            .collect();
        let expected: Vec<_> = (0..log.matches('@').count())
            .map(|rank| rank.to_string())
            .collect();
        assert_eq!(ranks, expected);
    }

    #[test]
    fn dtrace_columns_come_before_the_time() {
        check(
            "dtrace: script 'x.d' matched 2 probes\nCPU     ID                    FUNCTION:NAME\n  \
             0  71234                   send:pkt-out 4711 8812345678902 @1\n             \
             0  1  2  3  4  5  6  7  8  9  a  b  c  d  e  f  0123456789abcdef\n         \
             0: 31 32 33 34 35 36 37 38 39 30 00 00 00 00 00 00  1234567890......\n\n  \
             1  71233                    recv:pkt-in 4712 8812345678901 @0\n",
        );
    }

    #[test]
    fn a_dump_that_is_flush_left_is_still_data() {
        check(
            "1700000002 b @1\n00000000  47 45 54 20 2f  GET /\n00000010  0a\n1700000001 a @0\n0000: 12 34 56 78\n",
        );
    }

    #[test]
    fn an_indented_time_is_data() {
        check(
            "[20] b @1\n  expires 2020-01-01 00:00:00\n[3] a @0\n  expires 2021-01-01 00:00:00\n",
        );
    }

    #[test]
    fn times_may_be_aligned_to_the_right() {
        check(
            "Attaching 2 probes...\n   900 a(1): -> f @1\n     7 b(2): -> g @0\n100000 a(1): <- f @2\n          x=5\n",
        );
    }

    #[test]
    fn a_pid_is_not_taken_for_the_time() {
        check("4711 smbd 88123456789 open @1\n4712 smbd 88123456788 close @0\n");
        check("4711 smbd 10:00:02 open @1\n4712 smbd 10:00:01 close @0\n");
        check("cpu=0 ts=20 @1\ncpu=1 ts=3 @0\n");
    }

    #[test]
    fn a_count_from_the_start_may_grow_longer() {
        check("100000002 @2\n100000001 @1\n999 @0\n");
    }

    #[test]
    fn a_time_of_day_runs_on_past_midnight() {
        check("23:59:58 @0\n00:00:01 @2\n23:59:59 @1\n00:00:02 @3\n");
    }

    #[test]
    fn without_times_the_indentation_tells() {
        check("open @0\n  7 bytes\nclose @1\n\tdone\n");
    }
}
