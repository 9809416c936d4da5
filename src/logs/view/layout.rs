//! Which lines of a log are headers, and where their timestamps are.
//!
//! A script prints what its author likes, so the layout is learnt from the first lines and then holds for the whole
//! log. Judging each line alone would take a pid in one line for the time in the next.
//!
//! Under DTrace's default columns a header is a line that has them. Otherwise it is a line with a timestamp that is
//! not indented, or is indented only to align its timestamp to the right. With no timestamps, it is any line that is
//! not indented. A row of a hex dump is never one.

use super::stamp::{self, DAY, FORMS, Form};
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

#[derive(Clone, Default)]
pub struct Layout {
    has_columns: bool,
    /// The user has given the pattern, and every line that it matches is a header.
    is_given: bool,
    stamp: Option<Regex>,
    /// The indentation that counts as none.
    margin: usize,
    /// The column at which right-aligned timestamps end.
    aligned_at: Option<usize>,
    /// The latest time, and what has been added to times of day since midnight passed.
    latest: u128,
    days: u128,
}

impl Layout {
    pub fn learn(sample: &[Cow<[u8]>], given: Option<&Regex>) -> Layout {
        if given.is_some() {
            let layout = Layout {
                is_given: true,
                stamp: given.cloned(),
                ..Layout::default()
            };
            let is_used = sample.iter().any(|line| layout.find(line).is_some());
            return if is_used {
                layout
            } else {
                Layout {
                    stamp: None,
                    ..layout
                }
            };
        }
        let lines: Vec<&[u8]> = sample
            .iter()
            .map(|line| &**line)
            .filter(|line| !is_data(line))
            .collect();
        let margin = lines.iter().map(|line| indent(line)).min().unwrap_or(0);
        let flush = lines.iter().filter(|line| indent(line) == margin).count();
        let with_columns = lines
            .iter()
            .filter(|line| DTRACE_COLUMNS.is_match(line))
            .count();
        let plain = Layout {
            has_columns: with_columns > 0 && with_columns + 2 >= flush / 2,
            margin,
            ..Layout::default()
        };
        let tried: Vec<(usize, Layout)> = FORMS
            .iter()
            .map(|form| plain.with(form, &lines, flush))
            .collect();
        let most = tried.iter().map(|&(votes, _)| votes).max().unwrap_or(0);
        tried
            .into_iter()
            .find(|&(votes, _)| votes > 0 && 2 * votes > most)
            .map_or(plain, |(_, layout)| layout)
    }

    /// The layout with timestamps of this form, and how many of `lines` speak for it.
    fn with(&self, form: &Form, lines: &[&[u8]], flush: usize) -> (usize, Layout) {
        let mut layout = Layout {
            stamp: Some(form.finds.clone()),
            ..self.clone()
        };
        let mut ends: BTreeMap<usize, usize> = BTreeMap::new();
        for end in lines.iter().filter_map(|line| layout.leading_end(line)) {
            *ends.entry(end).or_default() += 1;
        }
        // Where most lines are flush left, indented numbers are data.
        layout.aligned_at = ends
            .into_iter()
            .max_by_key(|&(_, count)| count)
            .filter(|&(_, count)| count >= flush)
            .map(|(end, _)| end);
        let is_evidence = |line: &[u8]| {
            let text = &line[layout.text_start(line)..];
            form.evidence
                .as_ref()
                .is_none_or(|evidence| evidence.is_match(text))
        };
        let votes = lines
            .iter()
            .filter(|line| layout.stamp_of_header(line).flatten().is_some() && is_evidence(line));
        (votes.count(), layout)
    }

    pub fn has_stamps(&self) -> bool {
        self.stamp.is_some()
    }

    /// `Some` for a header, with its time if it has one. Lines must come in order.
    pub fn header(&mut self, line: &[u8]) -> Option<Option<u128>> {
        let Some(range) = self.stamp_of_header(line)? else {
            return Some(None);
        };
        let Some(mut time) = str::from_utf8(&line[range.clone()])
            .ok()
            .and_then(stamp::parse)
        else {
            return Some(None);
        };
        if time < DAY && line[range].contains(&b':') {
            time += self.days;
            if time + DAY / 2 < self.latest {
                (time, self.days) = (time + DAY, self.days + DAY);
            } else if time > self.latest + DAY / 2 && self.days > 0 {
                time -= DAY;
            }
            self.latest = self.latest.max(time);
        }
        Some(Some(time))
    }

    fn stamp_of_header(&self, line: &[u8]) -> Option<Option<Range<usize>>> {
        if self.is_given {
            return self.find(line).map(Some);
        }
        if self.has_columns {
            return DTRACE_COLUMNS.is_match(line).then(|| self.find(line));
        }
        let may_be_header = indent(line) <= self.margin
            || self.aligned_at.is_some() && self.leading_end(line) == self.aligned_at;
        match self.stamp {
            _ if !may_be_header || is_data(line) => None,
            Some(_) => self.find(line).map(Some),
            None => Some(None),
        }
    }

    /// Where the timestamp ends, if only spaces come before it.
    fn leading_end(&self, line: &[u8]) -> Option<usize> {
        self.find(line)
            .filter(|range| range.start == indent(line))
            .map(|range| range.end)
    }

    fn find(&self, line: &[u8]) -> Option<Range<usize>> {
        let start = self.text_start(line);
        let groups = self.stamp.as_ref()?.captures(&line[start..])?;
        let found = groups.get(1).or(groups.get(0))?;
        Some(start + found.start()..start + found.end())
    }

    /// Where the script's own text starts.
    fn text_start(&self, line: &[u8]) -> usize {
        self.has_columns
            .then(|| DTRACE_COLUMNS.find(line))
            .flatten()
            .map_or(0, |columns| columns.end())
    }
}

fn indent(line: &[u8]) -> usize {
    line.len() - line.trim_ascii_start().len()
}

fn is_data(line: &[u8]) -> bool {
    line.trim_ascii().is_empty() || DUMP_ROW.is_match(line)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In `log`, each header ends with `@` and its rank in time.
    #[track_caller]
    fn check(log: &str) {
        let lines: Vec<Cow<[u8]>> = log.lines().map(|line| line.as_bytes().into()).collect();
        let mut layout = Layout::learn(&lines, None);
        let mut headers: Vec<_> = log
            .lines()
            .filter_map(|line| Some((layout.header(line.as_bytes())?, line)))
            .collect();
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
