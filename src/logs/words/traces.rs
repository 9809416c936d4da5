//! Two traces as two texts, one line for each event.
//!
//! The traces are aligned first, and a value that is noise is written the same in both texts. So
//! types decide what is masked, and a local that has not been set yet is no difference.

use super::flags::WordFlags;
use super::log::{Log, LogError, MAX_BYTES};
use crate::base::Pair;
use crate::diff::{self, AlignedRow, Options, RowEvent, ValueVerdict};
use crate::trace::{ProbeKind, Trace};
use std::ops::ControlFlow;

/// The texts of the good trace and of the bad one, each given with its name.
pub fn logs_of(
    traces: [(&str, &Trace); 2],
    options: &Options,
    flags: &WordFlags,
) -> Result<[Log; 2], LogError> {
    let [(good_name, good_trace), (bad_name, bad_trace)] = traces;
    let mut good = String::new();
    let mut bad = String::new();
    // Where common words are neither shown nor counted, one common line does as well as a million.
    let drops_common = flags.no_common && !flags.statistics;
    let mut last_was_common = false;
    diff::walk(good_trace, bad_trace, options, &mut |row| {
        let lines = lines_of(row);
        let is_common = lines.good == lines.bad;
        if !(drops_common && is_common && last_was_common) {
            good += &lines.good;
            bad += &lines.bad;
        }
        last_was_common = is_common;
        if good.len().max(bad.len()) as u64 > MAX_BYTES {
            return ControlFlow::Break(());
        }
        ControlFlow::Continue(())
    });
    let log = |name: &str, text| {
        Log::new(name, text).ok_or_else(|| LogError::TooManyEvents {
            name: name.to_owned(),
        })
    };
    Ok([log(good_name, good)?, log(bad_name, bad)?])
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
    let mut good = heading(&event);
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

fn heading(event: &RowEvent) -> String {
    let probe = event.probe;
    let suffix = match &probe.kind {
        ProbeKind::Statement => String::new(),
        ProbeKind::Call => ".call".to_owned(),
        ProbeKind::Return { .. } => ".return".to_owned(),
        ProbeKind::Mark { name, .. } => format!(".mark({name})"),
    };
    format!("{}@{}:{}{suffix}", probe.function, probe.file, probe.line)
}
