//! Two traces as two texts, one line for each event.
//!
//! The traces are aligned first, and a value that is noise is written the same in both texts. So types decide what is
//! masked, and a local that has not been set yet is no difference.

use super::{Flags, Log, LogError, log::MAX_BYTES};
use crate::diff::{self, Compared, Options, Row, Step, Verdict};
use crate::trace::{ProbeKind, Trace};
use std::ops::ControlFlow;

pub fn logs_of(
    traces: [(&str, &Trace); 2],
    options: &Options,
    flags: &Flags,
) -> Result<[Log; 2], LogError> {
    let [(good_name, good_trace), (bad_name, bad_trace)] = traces;
    let (mut good, mut bad) = (String::new(), String::new());
    // Where common words are neither shown nor counted, one common line does as well as a million.
    let (drops_common, mut last_was_common) = (flags.no_common && !flags.statistics, false);
    diff::walk(good_trace, bad_trace, options, &mut |row| {
        let lines = lines(row);
        let is_common = lines[0] == lines[1];
        if !(drops_common && is_common && last_was_common) {
            good.push_str(&lines[0]);
            bad.push_str(&lines[1]);
        }
        last_was_common = is_common;
        if good.len().max(bad.len()) as u64 > MAX_BYTES {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    });
    let log = |name: &str, text| {
        Log::new(name, text).ok_or_else(|| LogError::TooManyEvents {
            name: name.to_owned(),
        })
    };
    Ok([log(good_name, good)?, log(bad_name, bad)?])
}

fn lines(row: &Row) -> [String; 2] {
    // Where one trace has a gap the events are unknown, not different. Between two builds, paired lines may have moved.
    let Some(step) = row.bad.or(row.good).filter(|_| !row.unknown) else {
        return Default::default();
    };
    let (mut good, mut bad) = (heading(&step), heading(&step));
    for Compared {
        name,
        good: good_value,
        bad: bad_value,
        verdict,
    } in row.variables()
    {
        let is_alike = verdict != Verdict::Differs && row.good.is_some() && row.bad.is_some();
        let shared = bad_value.as_ref().or(good_value.as_ref());
        let values = if is_alike {
            [shared, shared]
        } else {
            [good_value.as_ref(), bad_value.as_ref()]
        };
        for (line, value) in [&mut good, &mut bad].into_iter().zip(values) {
            line.extend(value.into_iter().flat_map(|value| [" ", &name, "=", value]));
        }
    }
    [(row.good, good), (row.bad, bad)]
        .map(|(step, line)| step.map_or_else(String::new, |_| line + "\n"))
}

fn heading(step: &Step) -> String {
    let probe = step.probe;
    let suffix = match &probe.kind {
        ProbeKind::Statement => String::new(),
        ProbeKind::Call => ".call".to_owned(),
        ProbeKind::Return { .. } => ".return".to_owned(),
        ProbeKind::Mark { name, .. } => format!(".mark({name})"),
    };
    format!("{}@{}:{}{suffix}", probe.function, probe.file, probe.line)
}
