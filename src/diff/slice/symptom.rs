//! Where a task's failure shows: in a crash, in its exit status, or in what it wrote.

use super::task::{Step, TaskRun};
use crate::base::{Bytes, Pair, Side};
use crate::trace::note::Ending;
use indexmap::IndexMap;

/// The first differing line of an output may only hold a time or a pid, so a few are tried.
const LINES_TRIED: usize = 4;
/// How much of a differing line of output a report shows.
const MAX_SHOWN_BYTES: usize = 80;
/// How far to each side of a difference a line is searched for secrets. Few keys are longer.
pub const SECRET_REACH: usize = 4096;

#[derive(Clone, Debug)]
pub enum Symptom {
    /// The bad task's last step raised this signal.
    Crash { step: Step, signal: i32 },
    /// The steps that ended the tasks.
    Status {
        steps: Pair<Step>,
        statuses: Pair<i32>,
    },
    Output {
        descriptor: u64,
        /// The first byte that differs. A run whose output has ended by then has none.
        bytes: Pair<Option<SentByte>>,
        lines: Pair<Option<Bytes>>,
        /// The lines before they were cut to be shown.
        uncut: Pair<Bytes>,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct SentByte {
    pub step: Step,
    pub addr: u64,
}

/// The surest first.
pub fn symptoms(tasks: Pair<&TaskRun>) -> Vec<Symptom> {
    let mut found = Vec::new();
    let last = tasks.map(|task| task.len() - 1);
    let endings = tasks.map(|task| task.steps.ending.filter(|_| !task.steps.lacks_end));
    match (tasks.good.steps.ending, endings.bad) {
        (good, Some(Ending::Killed(signal)))
            if good != endings.bad && tasks.bad.steps.signal == Some(signal) =>
        {
            let step = last.bad;
            found.push(Symptom::Crash { step, signal });
        }
        (Some(Ending::Exited(good)), Some(Ending::Exited(bad))) if good != bad => {
            let statuses = Pair::new(good, bad);
            found.push(Symptom::Status {
                steps: last,
                statuses,
            });
        }
        _ => {}
    }
    let mut outputs = tasks.map(outputs);
    let mut descriptors: Vec<u64> = outputs.iter().flat_map(IndexMap::keys).copied().collect();
    descriptors.sort_unstable();
    descriptors.dedup();
    for descriptor in descriptors {
        let mut both = Pair::of(|side| outputs[side].swap_remove(&descriptor).unwrap_or_default());
        for side in Side::BOTH {
            if both[side].is_cut {
                let known = both[side].bytes.len();
                both[side.other()].bytes.truncate(known);
            }
        }
        found.extend(differing_lines(descriptor, &both));
    }
    found
}

/// All that a task wrote to one descriptor.
#[derive(Default)]
struct SentBytes {
    bytes: Vec<u8>,
    /// For each region: its offset in `bytes`, and its first byte.
    regions: Vec<(usize, SentByte)>,
    /// The task wrote more than was kept.
    is_cut: bool,
}

impl SentBytes {
    fn byte_at(&self, offset: usize) -> Option<SentByte> {
        self.bytes.get(offset)?;
        let before = self.regions.partition_point(|(start, _)| *start <= offset);
        let (start, first) = self.regions[before - 1];
        Some(SentByte {
            addr: first.addr + (offset - start) as u64,
            ..first
        })
    }
}

fn outputs(task: &TaskRun) -> IndexMap<u64, SentBytes> {
    let mut outputs: IndexMap<u64, SentBytes> = IndexMap::new();
    for call in &task.steps.calls {
        let Some(step) = call.position.checked_sub(1) else {
            continue;
        };
        for region in &call.sent {
            let output = outputs.entry(call.arguments[0]).or_default();
            if output.is_cut {
                continue;
            }
            output.is_cut = (region.bytes.len() as u64) < region.range.end - region.range.start;
            let addr = region.range.start;
            let first = SentByte { step, addr };
            output.regions.push((output.bytes.len(), first));
            output.bytes.extend_from_slice(&region.bytes);
        }
    }
    outputs
}

fn differing_lines(descriptor: u64, outputs: &Pair<SentBytes>) -> Vec<Symptom> {
    let mut found = Vec::new();
    let mut rest = outputs
        .each_ref()
        .map(|it| it.bytes.split_inclusive(|&byte| byte == b'\n'));
    let mut starts = Pair::new(0, 0);
    while found.len() < LINES_TRIED {
        let lines = Pair::of(|side| rest[side].next());
        if lines.all(Option::is_none) {
            break;
        }
        let texts = lines.map(Option::unwrap_or_default);
        if texts.good != texts.bad {
            let same = texts.good.iter().zip(texts.bad).take_while(|(a, b)| a == b);
            let column = same.count();
            let from = column.saturating_sub(MAX_SHOWN_BYTES / 2);
            let shown = |line: &[u8]| {
                let rest = line.trim_ascii_end().get(from..).unwrap_or_default();
                Bytes::from(&rest[..rest.len().min(MAX_SHOWN_BYTES)])
            };
            found.push(Symptom::Output {
                descriptor,
                bytes: Pair::of(|side| outputs[side].byte_at(starts[side] + column)),
                lines: lines.map(|line| line.map(shown)),
                uncut: texts.map(|line| {
                    let end = line.len().min(column + SECRET_REACH);
                    Bytes::from(&line[column.saturating_sub(SECRET_REACH)..end])
                }),
            });
        }
        for side in Side::BOTH {
            starts[side] += texts[side].len();
        }
    }
    found
}
