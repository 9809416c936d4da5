//! Records the kernel's tracepoints, for `--probe 'kernel.trace("NAME")'`.
//!
//! A tracepoint fires in no function of the program, so it opens no frame and is no hit. It becomes
//! a note of the thread in which it fired, between that thread's hits.

use super::error::Error;
use super::selection::{Selection, Vars};
use crate::kernel::{self, Btf, BtfType, Tracepoint};
use crate::probe::{
    AddressSpace, KernelCapture, KernelEvent, KernelHook, KernelProbe, KernelRead, KernelValue,
};
use crate::trace::note::Note;
use crate::trace::raw::TaskId;
use crate::vars::Machine;
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::rc::Rc;

/// Enough for the names and most of the paths that tracepoints pass.
const MAX_STRING_BYTES: usize = 256;

/// A thread runs on in the kernel after an engine has seen it end. Freeing a large process can take
/// this long.
const EXIT_NANOS: u64 = 1_000_000_000;

/// The pattern of a probe point that is `kernel.trace("PATTERN")`.
pub fn pattern_of(point: &str) -> Option<&str> {
    point
        .trim()
        .strip_prefix("kernel.trace(\"")?
        .strip_suffix("\")")
}

/// How an argument is written.
#[derive(Clone, Copy, PartialEq)]
enum ArgumentForm {
    Integer { bytes: u32, signed: bool },
    Text,
    Hex,
}

impl ArgumentForm {
    fn of(ty: BtfType, types: &Btf) -> ArgumentForm {
        match ty {
            BtfType::Integer {
                size: bytes @ 1..=8,
                signed,
                ..
            }
            | BtfType::Enum {
                size: bytes @ 1..=8,
                signed,
                ..
            } => ArgumentForm::Integer { bytes, signed },
            BtfType::Pointer(inner)
                if matches!(types.resolve(inner), BtfType::Integer { name: "char", .. }) =>
            {
                ArgumentForm::Text
            }
            _ => ArgumentForm::Hex,
        }
    }

    fn write(self, value: u64, event: &KernelEvent) -> String {
        match self {
            ArgumentForm::Integer { bytes, signed } => {
                let unused = 64 - 8 * bytes;
                if signed {
                    ((value << unused) as i64 >> unused).to_string()
                } else {
                    (value << unused >> unused).to_string()
                }
            }
            ArgumentForm::Text if let Some(text) = event.read_string(value, MAX_STRING_BYTES) => {
                let rest = if text.len() == MAX_STRING_BYTES {
                    "..."
                } else {
                    ""
                };
                format!("\"{}\"{rest}", text.escape_ascii())
            }
            _ => format!("{value:#x}"),
        }
    }
}

struct RecordedTracepoint {
    tracepoint: &'static Tracepoint,
    /// One for each argument, or none if values are not wanted.
    forms: Vec<ArgumentForm>,
}

/// A task's last note, which is held back.
pub struct HeldEnd {
    pub task: TaskId,
    pub nanos: u64,
    pub note: Note,
}

#[derive(Default)]
pub struct TracepointRecorder {
    selected: Vec<RecordedTracepoint>,
    /// The threads that have begun and not ended, by their ids.
    tasks: FxHashMap<i32, TaskId>,
    /// In the order of time.
    ends: VecDeque<HeldEnd>,
    pub recorded: u64,
    /// Events in a thread before its first note or after its last.
    outside_tasks: u64,
    warnings: Vec<String>,
}

impl TracepointRecorder {
    pub fn new(selection: &Selection) -> Result<TracepointRecorder, Error> {
        let mut recorder = TracepointRecorder::default();
        for pattern in selection
            .probes
            .iter()
            .filter_map(|point| pattern_of(point))
        {
            let types = Btf::of_this_kernel().map_err(|why| Error::Tracepoint(why.to_string()))?;
            for tracepoint in kernel::tracepoints_matching(pattern).map_err(Error::Tracepoint)? {
                if recorder
                    .selected
                    .iter()
                    .any(|known| known.tracepoint.name == tracepoint.name)
                {
                    continue;
                }
                let mut forms = Vec::new();
                if selection.vars != Vars::None {
                    forms.extend(
                        tracepoint
                            .arguments
                            .iter()
                            .map(|(_, ty)| ArgumentForm::of(types.resolve(*ty), types)),
                    );
                }
                recorder
                    .selected
                    .push(RecordedTracepoint { tracepoint, forms });
            }
        }
        Ok(recorder)
    }

    pub fn has_probes(&self) -> bool {
        !self.selected.is_empty()
    }

    pub fn probes(&self) -> Vec<KernelProbe> {
        let mut probes = Vec::new();
        for RecordedTracepoint { tracepoint, forms } in &self.selected {
            let mut capture = KernelCapture::default();
            for (index, form) in forms.iter().enumerate() {
                if *form == ArgumentForm::Text {
                    let address = Rc::new(KernelValue::Argument(index));
                    capture.reads.push(KernelRead {
                        space: AddressSpace::Kernel,
                        address,
                        len: None,
                        max: MAX_STRING_BYTES + 1,
                    });
                }
            }
            let hook = KernelHook::Tracepoint {
                name: tracepoint.name,
                arguments: forms.len(),
            };
            probes.push(KernelProbe { hook, capture });
        }
        probes
    }

    /// Follows which task each thread is. Gives the note back, unless it is held for `take_end`.
    pub fn note(&mut self, task: TaskId, nanos: u64, note: Note) -> Option<Note> {
        match note {
            _ if !self.has_probes() => {}
            Note::Begin { tid, .. } => _ = self.tasks.insert(tid, task),
            Note::End { .. } => {
                self.ends.push_back(HeldEnd { task, nanos, note });
                return None;
            }
            _ => {}
        }
        Some(note)
    }

    /// The last note of a task that can have no more events at the time `now`.
    pub fn take_end(&mut self, now: u64) -> Option<HeldEnd> {
        if self.ends.front()?.nanos + EXIT_NANOS > now {
            return None;
        }
        let end = self.ends.pop_front()?;
        self.tasks.retain(|_, task| *task != end.task);
        Some(end)
    }

    /// The note for an event, with its task.
    pub fn note_of(&mut self, event: &KernelEvent) -> Option<(TaskId, Note)> {
        let Some(&task) = self.tasks.get(&event.tid) else {
            self.outside_tasks += 1;
            return None;
        };
        let RecordedTracepoint { tracepoint, forms } = &self.selected[event.probe];
        let mut arguments = Vec::new();
        for (((name, _), form), &value) in
            tracepoint.arguments.iter().zip(forms).zip(event.arguments)
        {
            arguments.push((name.clone(), form.write(value, event)));
        }
        self.recorded += 1;
        Some((
            task,
            Note::Tracepoint {
                name: tracepoint.full_name(),
                arguments,
            },
        ))
    }

    pub fn count_lost(&mut self, count: u64, reason: &str) {
        self.warnings
            .push(format!("{count} events of tracepoints were lost: {reason}"));
    }

    pub fn into_warnings(mut self) -> Vec<String> {
        if self.outside_tasks > 0 {
            self.count_lost(
                self.outside_tasks,
                "their threads were not traced yet, or no longer",
            );
        }
        self.warnings
    }
}
