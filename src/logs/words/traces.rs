//! Two traces as two texts, one line for each event.
//!
//! The traces are aligned first, and a value that is noise is written the same in both texts. So
//! types decide what is masked, and a local that has not been set yet is no difference.

use super::flags::WordFlags;
use super::log::{Log, LogError, MAX_BYTES, MAX_WORDS, count_words};
use crate::base::{Pair, Side, remark};
use crate::diff::{self, AlignedRow, Options, ValueVerdict};
use crate::matcher::CodeScope;
use crate::trace::{Probe, ProbeKind, StreamItem, Trace};
use std::ops::ControlFlow;

/// Without the common words, a text is cut off here. That is far more than anybody reads, and an eighth
/// of the work of the longest log.
const MAX_DIFFERING_BYTES: usize = (MAX_BYTES / 8) as usize;

/// The texts of two traces, which messages are to call by these names.
pub fn logs_of(
    names: Pair<&str>,
    traces: Pair<&Trace>,
    options: &Options,
    flags: &WordFlags,
) -> Result<Pair<Log>, LogError> {
    let too_many = |side| LogError::TooManyEvents {
        name: names[side].to_owned(),
    };
    // Where common words are neither shown nor counted, one common line does as well as a million.
    let drops_common = flags.no_common && !flags.statistics;
    for side in Side::BOTH {
        if !drops_common
            && options.calls.is_none()
            && is_surely_too_long(traces[side], &options.scope)
        {
            return Err(too_many(side));
        }
    }
    let limit = if drops_common {
        MAX_DIFFERING_BYTES
    } else {
        MAX_BYTES as usize
    };
    let mut texts = Pair::<String>::default();
    let mut last_was_common = false;
    diff::walk(traces, options, &mut |row| {
        if texts.any(|text| text.len() > limit) {
            return ControlFlow::Break(());
        }
        let lines = lines_of(row);
        let is_common = lines.good == lines.bad;
        if !(drops_common && is_common && last_was_common) {
            texts.good += &lines.good;
            texts.bad += &lines.bad;
        }
        last_was_common = is_common;
        ControlFlow::Continue(())
    });
    if drops_common && texts.any(|text| text.len() > limit) {
        remark(format_args!(
            "only the first {} MiB of differing events are compared; choose less with --function or \
             --file, or leave out -3 for a report of where they begin",
            limit >> 20
        ));
    }
    Pair::try_of(|side| {
        let text = std::mem::take(&mut texts[side]);
        if text.len() as u64 > MAX_BYTES || count_words(text.as_bytes()) > MAX_WORDS {
            return Err(too_many(side));
        }
        let name = names[side].to_owned();
        Ok(Log { name, text })
    })
}

/// Goes by the least that each event takes, and so decodes no value.
fn is_surely_too_long(trace: &Trace, scope: &CodeScope) -> bool {
    let least_size = |probe: &Probe| {
        if !scope.contains(&probe.file, &probe.function) {
            return (0, 0);
        }
        let names = probe.variables.iter().map(|it| it.name.len() + " =?".len());
        (
            1 + probe.variables.len(),
            heading(probe).len() + names.sum::<usize>(),
        )
    };
    let sites = trace.sites().iter();
    let sizes: Vec<Vec<_>> = sites
        .map(|it| it.probes.iter().map(least_size).collect())
        .collect();
    let (mut words, mut bytes) = (0, 0);
    for task in trace.tasks() {
        let mut stream = trace.stream(task);
        while let Some(item) = stream.next() {
            let StreamItem::Hit(hit) = item else {
                continue;
            };
            for (index, _) in hit.probes() {
                let (more_words, more_bytes) = sizes[hit.id.0 as usize][index];
                words += more_words;
                bytes += more_bytes;
            }
            if words > MAX_WORDS || bytes as u64 > MAX_BYTES {
                return true;
            }
        }
    }
    false
}

/// The line of each text for one row. It is empty on a side that has no event there.
fn lines_of(row: &AlignedRow) -> Pair<String> {
    let mut lines = Pair::new(String::new(), String::new());
    // Where one trace has a gap, the events are unknown and not different.
    if row.unknown {
        return lines;
    }
    // Both get the same heading, since between two builds paired lines may have moved.
    let Some(event) = row.bad.or(row.good) else {
        return lines;
    };
    let mut good = heading(event.probe);
    let mut bad = good.clone();
    let is_paired = row.good.is_some() && row.bad.is_some();
    for variable in row.variables() {
        let mut good_value = variable.good.as_ref();
        let mut bad_value = variable.bad.as_ref();
        if is_paired && variable.verdict != ValueVerdict::Differs {
            bad_value = bad_value.or(good_value);
            good_value = bad_value;
        }
        for (line, value) in [(&mut good, good_value), (&mut bad, bad_value)] {
            if let Some(value) = value {
                line.extend([" ", &variable.name, "=", value]);
            }
        }
    }
    if row.good.is_some() {
        lines.good = good + "\n";
    }
    if row.bad.is_some() {
        lines.bad = bad + "\n";
    }
    lines
}

fn heading(probe: &Probe) -> String {
    let suffix = match &probe.kind {
        ProbeKind::Statement => String::new(),
        ProbeKind::Call => ".call".to_owned(),
        ProbeKind::Return { .. } => ".return".to_owned(),
        ProbeKind::Mark { name, .. } => format!(".mark({name})"),
    };
    format!("{}@{}:{}{suffix}", probe.function, probe.file, probe.line)
}
