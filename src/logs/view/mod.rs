//! Text logs, from DTrace, SystemTap, bpftrace or anything else.
//!
//! A record is a header line and the data under it. Every line takes the time of its header, and is
//! shown if its header is. So no record is ever held whole, and a stable sort of lines keeps each
//! record together.

mod filter;
mod layout;
mod sort;
mod stamp;

use crate::base::{Bytes, decoded};
use crate::show::{Error, ShowInput, ShowOptions, progress_bar};
use layout::{LogLayout, LogLine};
use regex::bytes::Regex;
use sort::Sorter;
use std::borrow::Cow;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::ops::RangeInclusive;
use std::{path::Path, sync::LazyLock};

/// How much of a log is read to learn its layout. That is some thousands of lines.
const SAMPLE_BYTES: u64 = 256 << 10;
/// A line is held whole, and a file that is no log may have no newline at all.
const MAX_LINE_BYTES: u64 = 64 << 20;
/// Logs that were joined with `cat` have this at the start of a line in the middle.
const BYTE_ORDER_MARK: &str = "\u{feff}";

/// A log may hold some raw bytes: so many, and one more in each `BYTES_PER_STRAY_CONTROL`. In
/// compressed or random data, about one byte in nine is such a control character.
const STRAY_CONTROLS: usize = 4;
const BYTES_PER_STRAY_CONTROL: usize = 20;

/// Whether the file is to be shown as a text log, and not as a trace.
pub fn is_log(input: &ShowInput<'_>) -> bool {
    if input.claims_to_be_trace() {
        return false;
    }
    let mut start = Vec::new();
    // Reading from memory cannot fail.
    let _ = decoded(input.reader.buffer()).read_to_end(&mut start);
    // A device may give NULs without end.
    if input.size.is_none() && !start.is_empty() && start.iter().all(|&byte| byte == 0) {
        return false;
    }
    // A log that was truncated while it was written to, or that a crash cut, has long runs of NULs.
    start.dedup_by(|byte, before| *byte == 0 && *before == 0);
    let is_stray = |byte: &&u8| byte.is_ascii_control() && !b"\t\n\x0c\x1b".contains(byte);
    start.iter().filter(is_stray).count() <= STRAY_CONTROLS + start.len() / BYTES_PER_STRAY_CONTROL
}

/// Prints the log, coloured, filtered and sorted as the options say. Returns remarks for the user.
pub fn show_log(
    input: ShowInput<'_>,
    options: &ShowOptions,
    out: &mut dyn Write,
) -> Result<Vec<String>, Error> {
    let text = BufReader::with_capacity(input.reader.capacity(), decoded(input.reader));
    let mut remarks = Vec::new();
    if !show(text, input.path, input.size, options, out)? && !options.filter.is_empty() {
        remarks.push(format!(
            "no record of {} matches all of the filters",
            input.path.display()
        ));
    }
    Ok(remarks)
}

/// Returns whether any header has passed the filters.
fn show(
    mut input: BufReader<impl Read>,
    path: &Path,
    size: Option<u64>,
    options: &ShowOptions,
    out: &mut dyn Write,
) -> Result<bool, Error> {
    let unreadable = |source| Error::Read {
        path: path.into(),
        source,
    };
    let needs_times =
        options.sort || options.filter.since.is_some() || options.filter.until.is_some();
    let needs_records =
        needs_times || options.headers_only || filter::looks_at_words(&options.filter);

    // Colour alone needs no look ahead, so it can follow a log that is still being written.
    let mut sample = Vec::new();
    let mut layout = None;
    if needs_records {
        let mut start = input.by_ref().take(SAMPLE_BYTES);
        start.read_to_end(&mut sample).map_err(unreadable)?;
        let lines: Vec<_> = sample
            .split_inclusive(|&byte| byte == b'\n')
            .map(clean)
            .collect();
        let learnt = LogLayout::learn(&lines, options.stamp.as_ref());
        if needs_times && !learnt.has_stamps() && !sample.trim_ascii().is_empty() {
            return Err(Error::NoStamps { path: path.into() });
        }
        layout = Some(learnt);
    }
    let mut records = RecordTracker {
        options,
        layout,
        period: options.filter.period(stamp::parse, u128::MAX)?,
        time: 0,
        shows_data: true,
        has_passed: false,
    };

    let mut input = sample.chain(input);
    let mut raw_line = Vec::new();
    if !options.sort {
        while read_line(&mut input, &mut raw_line).map_err(unreadable)? {
            let line = clean(&raw_line);
            if records.is_shown(&line) {
                write_line(&line, options, out)?;
            }
            // The next read may wait for whoever writes the log.
            let (rest_of_sample, reader) = input.get_ref();
            if rest_of_sample.is_empty() && reader.buffer().is_empty() {
                out.flush()?;
            }
        }
        return Ok(records.has_passed);
    }

    let mut sorter = Sorter::new(sort::RUN_BYTES);
    let bar = progress_bar("sorting", size);
    let mut bytes_read = 0;
    while read_line(&mut input, &mut raw_line).map_err(unreadable)? {
        bytes_read += raw_line.len() as u64;
        let line = clean(&raw_line);
        if records.is_shown(&line) {
            let wrote_run = sorter.add(records.time, &line).map_err(Error::Scratch)?;
            if wrote_run {
                bar.set_position(bytes_read);
            }
        }
    }
    drop(bar);
    sorter.finish(|line| write_line(line, options, out))?;
    Ok(records.has_passed)
}

/// Follows the lines of a log in order, and knows which record each belongs to.
struct RecordTracker<'o> {
    options: &'o ShowOptions,
    /// `None` if no option needs to know.
    layout: Option<LogLayout>,
    period: RangeInclusive<u128>,
    /// That of the latest header which had one. What comes before the first has 0, and stays on
    /// top.
    time: u128,
    /// Whether the data under the latest header is shown.
    shows_data: bool,
    has_passed: bool,
}

impl RecordTracker<'_> {
    /// Takes the next line, and says whether it passes the filters.
    fn is_shown(&mut self, line: &[u8]) -> bool {
        let Some(layout) = &mut self.layout else {
            return true;
        };
        let LogLine::Header { time } = layout.classify(line) else {
            return self.shows_data;
        };
        self.time = time.unwrap_or(self.time);
        let passes =
            self.period.contains(&self.time) && filter::accepts_header(&self.options.filter, line);
        self.shows_data = passes && !self.options.headers_only;
        self.has_passed |= passes;
        passes
    }
}

/// Reads the next line with its ending, and says whether there was one. The NULs before it are a hole
/// in the file, which may be far longer than any line.
fn read_line(input: &mut impl BufRead, line: &mut Vec<u8>) -> io::Result<bool> {
    line.clear();
    while let hole @ 1.. = input
        .fill_buf()?
        .iter()
        .take_while(|&&byte| byte == 0)
        .count()
    {
        input.consume(hole);
    }
    let len = input.take(MAX_LINE_BYTES).read_until(b'\n', line)?;
    if len as u64 == MAX_LINE_BYTES {
        let mebibytes = MAX_LINE_BYTES >> 20;
        let message = format!("it has a line of {mebibytes} MiB or more, so it is hardly a log");
        return Err(io::Error::other(message));
    }
    Ok(len > 0)
}

/// The line without its ending, a hole before it, a byte-order mark or colour codes.
fn clean(line: &[u8]) -> Cow<'_, [u8]> {
    static COLOUR: LazyLock<Regex> = LazyLock::new(|| stamp::pattern(r"\x1b\[[0-9;]*[mK]"));
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    let line = &line[line.iter().take_while(|&&byte| byte == 0).count()..];
    let line = line
        .strip_prefix(BYTE_ORDER_MARK.as_bytes())
        .unwrap_or(line);
    if memchr::memchr(0x1b, line).is_some() {
        COLOUR.replace_all(line, b"")
    } else {
        line.into()
    }
}

/// Writes a line with its control characters escaped, other than tabs.
fn write_line(line: &[u8], options: &ShowOptions, out: &mut dyn Write) -> io::Result<()> {
    // Without an early exit, the compiler can test many bytes at once.
    let mut is_plain = true;
    for byte in line {
        is_plain &= matches!(byte, b' '..=b'~' | b'\t');
    }
    if is_plain {
        return options.highlighter.write_line(out, line, &[]);
    }
    let mut shown = Vec::new();
    for (index, column) in line.split(|&byte| byte == b'\t').enumerate() {
        if index > 0 {
            shown.push(b'\t');
        }
        write!(shown, "{}", Bytes::from(column))?;
    }
    options.highlighter.write_line(out, &shown, &[])
}

/// Shows any bytes as a log, and reads them as a rule.
#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    for (sort, headers_only) in [(true, false), (false, true)] {
        let highlighter = crate::show::Highlighter {
            rules: vec![r"\d+=red".parse().unwrap()],
            colour: true,
        };
        let options = ShowOptions {
            highlighter,
            headers_only,
            sort,
            ..ShowOptions::default()
        };
        let shown = show(
            BufReader::new(data),
            Path::new("log"),
            None,
            &options,
            &mut io::sink(),
        );
        assert!(matches!(shown, Ok(_) | Err(Error::NoStamps { .. })));
    }
    let _ = String::from_utf8_lossy(data).parse::<crate::show::HighlightRule>();
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    const LOG: &str = "CPU ID FUNCTION:NAME\n  1  72  f:entry 99999999999 x\n   0: 47 45 54 20\n\
        [2024/02/29 23:59:59.5, 3] a\n  data\nMon Jan  2 15:04:05 2006 b\n12:00:01 ts=4\n\x1b[1m17.25 c\r\n";

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(5),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_mutated_log_never_panics(
            start in 0..LOG.len(),
            edits in prop::collection::vec(any::<(usize, u8)>(), 0..12),
        ) {
            let mut log = LOG.as_bytes()[start..].to_vec();
            for (at, byte) in edits {
                log.insert(at % log.len(), if byte % 2 == 0 { b'0' + byte % 10 } else { byte });
            }
            super::fuzz(&log);
        }
    }
}
