//! A timeline in Chrome's Trace Event Format.

use super::timeline::{Timeline, TimelineEvent, TimelinePhase};
use crate::trace::RecordedTask;
use serde_json::json;
use std::io::{self, Write};

pub struct JsonTimeline<W> {
    out: W,
    has_entries: bool,
}

impl<W: Write> JsonTimeline<W> {
    pub fn new(out: W) -> JsonTimeline<W> {
        JsonTimeline {
            out,
            has_entries: false,
        }
    }

    fn add_entry(&mut self, entry: serde_json::Value) -> io::Result<()> {
        let before = if self.has_entries {
            ","
        } else {
            "{\"traceEvents\":["
        };
        self.has_entries = true;
        write!(self.out, "{before}\n{entry}")
    }
}

impl<W: Write> Timeline for JsonTimeline<W> {
    fn add_track(&mut self, task: &RecordedTask) -> io::Result<()> {
        let is_main_thread = task.process == task.id;
        self.add_entry(json!({
            "ph": "M",
            "name": if is_main_thread { "process_name" } else { "thread_name" },
            "pid": task.pid,
            "tid": task.tid,
            "args": {"name": task.last_name()},
        }))
    }

    fn add_event(&mut self, event: TimelineEvent) -> io::Result<()> {
        let phase = match event.phase {
            TimelinePhase::Begin => "B",
            TimelinePhase::End => "E",
            TimelinePhase::Instant => "i",
        };
        let mut args = serde_json::Map::new();
        for annotation in event.annotations {
            args.insert(annotation.name.into(), annotation.value.into());
        }
        let micros = event.nanos as f64 / 1e3;
        self.add_entry(json!({
            "ph": phase,
            "name": event.name,
            "pid": event.task.pid,
            "tid": event.task.tid,
            "ts": micros,
            "args": args,
        }))
    }

    fn finish(&mut self) -> io::Result<()> {
        let ending = if self.has_entries {
            "\n]}"
        } else {
            "{\"traceEvents\":[]}"
        };
        writeln!(self.out, "{ending}")?;
        self.out.flush()
    }
}
