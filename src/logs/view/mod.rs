//! Text logs, from DTrace, SystemTap, bpftrace or anything else.
//!
//! A record is a header line and the data under it. Every line takes the time and the fate of its header, so no
//! record is ever held whole, and a stable sort of lines keeps each record together.

mod layout;
mod sort;
mod stamp;

use crate::base::{Bytes, is_utf16, unmarked};
use crate::show::{Error, Filter, Options, Source, progress};
use layout::Layout;
use regex::bytes::Regex;
use sort::Sorter;
use std::borrow::Cow;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::{path::Path, sync::LazyLock};

/// How much of a log is read to learn its layout.
const SAMPLE_BYTES: u64 = 256 << 10;
const MAX_LINE_BYTES: u64 = 64 << 20;
/// Logs that were joined with `cat` have theirs in the middle.
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// Whether a file that starts so is text. A log may hold a few raw bytes.
fn is_text(start: &[u8]) -> bool {
    let odd = start
        .iter()
        .filter(|byte| byte.is_ascii_control() && !b"\t\n\r\x0c\x1b".contains(byte))
        .count();
    odd <= 4 + start.len() / 20
}

/// Whether the file is to be shown as a text log, and not as a trace.
pub fn is_log(source: &Source<'_>) -> bool {
    let start = source.reader.buffer();
    !source.claims_to_be_trace() && (is_text(start) || is_utf16(start))
}

/// Prints the log, coloured, filtered and sorted as the options say.
pub fn show_log(source: Source<'_>, options: &Options, out: &mut dyn Write) -> Result<(), Error> {
    let capacity = source.reader.capacity();
    let text = unmarked(source.reader).map_err(|error| Error::Read {
        path: source.path.into(),
        source: error,
    })?;
    show(
        BufReader::with_capacity(capacity, text),
        source.path,
        source.size,
        options,
        out,
    )
}

fn show(
    mut input: BufReader<impl Read>,
    path: &Path,
    size: Option<u64>,
    options: &Options,
    out: &mut dyn Write,
) -> Result<(), Error> {
    let unreadable = |source| Error::Read {
        path: path.into(),
        source,
    };
    let filter = &options.filter;
    let needs_time = options.sort || filter.since.is_some() || filter.until.is_some();
    let needs_records = needs_time || options.headers_only || filter.has_words();
    // Colour alone needs no look ahead, so it can follow a log that is still being written.
    let mut sample = Vec::new();
    input
        .by_ref()
        .take(if needs_records { SAMPLE_BYTES } else { 0 })
        .read_to_end(&mut sample)
        .map_err(unreadable)?;
    let lines: Vec<_> = sample
        .split_inclusive(|&byte| byte == b'\n')
        .map(clean)
        .collect();
    let mut layout = Layout::learn(&lines, options.stamp.as_ref());
    if needs_time && !layout.has_stamps() && !sample.trim_ascii().is_empty() {
        return Err(Error::NoStamps { path: path.into() });
    }
    let period = filter.period(stamp::parse, u128::MAX)?;

    let mut input = sample.chain(input);
    let mut sorter = options
        .sort
        .then(|| (Sorter::new(sort::RUN_BYTES), progress("sorting", size)));
    let (mut raw, mut read) = (Vec::new(), 0);
    // What comes before the first header stays on top.
    let (mut time, mut wanted, mut in_record) = (0, true, false);
    while read_line(&mut input, &mut raw).map_err(unreadable)? {
        let line = clean(&raw);
        let header = needs_records.then(|| layout.header(&line)).flatten();
        if let Some(stamp) = header {
            time = stamp.unwrap_or(time);
            (wanted, in_record) = (period.contains(&time) && filter.takes_header(&line), true);
        }
        read += raw.len() as u64;
        match &mut sorter {
            _ if !wanted || options.headers_only && in_record && header.is_none() => {}
            Some((sorter, bar)) => {
                if sorter.add(time, &line).map_err(Error::Scratch)? {
                    bar.set_position(read);
                }
            }
            None => write_line(&line, options, out)?,
        }
        if input.get_ref().1.buffer().is_empty() && input.get_ref().0.is_empty() {
            out.flush()?;
        }
    }
    let Some((sorter, bar)) = sorter else {
        return Ok(());
    };
    drop(bar);
    sorter.finish(|line| write_line(line, options, out))
}

fn read_line(input: &mut impl BufRead, line: &mut Vec<u8>) -> io::Result<bool> {
    line.clear();
    match input.take(MAX_LINE_BYTES).read_until(b'\n', line)? as u64 {
        MAX_LINE_BYTES => Err(io::Error::other(
            "it has a line of 64 MiB or more, so it is hardly a log",
        )),
        len => Ok(len > 0),
    }
}

/// Without its ending, a byte-order mark or colour codes.
fn clean(line: &[u8]) -> Cow<'_, [u8]> {
    static COLOUR: LazyLock<Regex> = LazyLock::new(|| stamp::pattern(r"\x1b\[[0-9;]*[mK]"));
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    let line = line.strip_suffix(b"\r").unwrap_or(line);
    let line = line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line);
    if memchr::memchr(0x1b, line).is_some() {
        COLOUR.replace_all(line, b"")
    } else {
        line.into()
    }
}

fn write_line(line: &[u8], options: &Options, out: &mut dyn Write) -> io::Result<()> {
    if line.iter().fold(true, |plain, byte| {
        plain & matches!(byte, b' '..=b'~' | b'\t')
    }) {
        return options.painter.line(out, line, &[]);
    }
    let mut shown = Vec::new();
    line.split(|&byte| byte == b'\t')
        .try_for_each(|column| write!(shown, "{}\t", Bytes::from(column)))?;
    options.painter.line(out, &shown[..shown.len() - 1], &[])
}

impl Filter {
    fn has_words(&self) -> bool {
        !(self.pids.is_empty()
            && self.threads.is_empty()
            && self.functions.is_empty()
            && self.files.is_empty())
    }

    /// A log has no fields, so each filter is met by any word of the header.
    fn takes_header(&self, header: &[u8]) -> bool {
        if !self.has_words() {
            return true;
        }
        let header = String::from_utf8_lossy(header);
        let words = |within: &'static str| {
            header.split(move |c: char| !c.is_alphanumeric() && !within.contains(c))
        };
        let has_id = |ids: &[i32]| {
            ids.is_empty() || words("_.").any(|word| word.parse().is_ok_and(|id| ids.contains(&id)))
        };
        let mut names = words("_").chain(words("_:~").map(|word| word.trim_matches(':')));
        has_id(&self.pids)
            && has_id(&self.threads)
            && (self.functions.is_empty()
                || names.any(|word| self.functions.iter().any(|glob| glob.matches(word))))
            && (self.files.is_empty()
                || words("_./-+").any(|word| self.files.iter().any(|glob| glob.matches_path(word))))
    }
}

/// Sorts any bytes as a log.
#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    let rules = vec![r"\d+=red".parse().unwrap()];
    for (sort, headers_only) in [(true, false), (false, true)] {
        let (form, painter) = (
            crate::show::Form::Text,
            crate::show::Painter {
                rules: rules.clone(),
                colour: true,
            },
        );
        let options = Options {
            form,
            filter: Filter::default(),
            painter,
            headers_only,
            changes: false,
            sort,
            stamp: None,
        };
        let shown = show(
            BufReader::new(data),
            Path::new("log"),
            None,
            &options,
            &mut io::sink(),
        );
        assert!(matches!(shown, Ok(()) | Err(Error::NoStamps { .. })));
    }
    let _ = String::from_utf8_lossy(data).parse::<crate::show::Rule>();
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    const LOG: &str = "CPU ID FUNCTION:NAME\n  1  72  f:entry 99999999999 x\n   0: 47 45 54 20\n\
        [2024/02/29 23:59:59.5, 3] a\n  data\nMon Jan  2 15:04:05 2006 b\n12:00:01 ts=4\n\x1b[1m17.25 c\r\n";

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..ProptestConfig::default() })]
        #[test]
        fn a_mutated_log_never_panics(start in 0..LOG.len(), edits in prop::collection::vec(any::<(usize, u8)>(), 0..12)) {
            let mut log = LOG.as_bytes()[start..].to_vec();
            for (at, byte) in edits {
                log.insert(at % log.len(), if byte % 2 == 0 { b'0' + byte % 10 } else { byte });
            }
            super::fuzz(&log);
        }
    }
}
