//! Calls and marks as a timeline: Perfetto's protobuf, or the older JSON for a name that ends in `.json`.
//!
//! Each frame is a slice, so a trace of statements alone gives calls too. A frame ends at its return if that was seen,
//! and otherwise at the first hit outside it.

use super::{filter::Sieve, progress};
use crate::base::LinkAddr;
use crate::base::create_output;
use crate::trace::context::looks_secret;
use crate::trace::note::Note;
use crate::trace::raw::{SiteId, TaskId};
use crate::trace::{Hit, Item, Probe, ProbeKind, Task, Trace};
use crate::vars::Role;
use rustc_hash::FxHashMap;
use serde_json::json;
use std::io::{self, BufWriter, Write};
use std::path::Path;

/// The numbers are those of `TrackEvent.Type`.
#[derive(Clone, Copy)]
enum Phase {
    Begin = 1,
    End = 2,
    Instant = 3,
}

struct Event<'a> {
    task: &'a Task,
    nanos: u64,
    phase: Phase,
    name: &'a str,
    arguments: Vec<(&'a str, String)>,
}

trait Timeline {
    fn track(&mut self, task: &Task) -> io::Result<()>;
    fn event(&mut self, event: Event) -> io::Result<()>;
    fn finish(&mut self) -> io::Result<()>;
}

struct Exporter<'t> {
    trace: &'t Trace,
    sieve: &'t Sieve<'t>,
    timeline: Box<dyn Timeline>,
    /// The machine functions that pass the filter.
    names: FxHashMap<(&'t str, LinkAddr), &'t str>,
    /// For each frame of each task, whether it has an open slice.
    open: FxHashMap<TaskId, Vec<bool>>,
}

pub fn export(trace: &Trace, sieve: &Sieve, path: &Path) -> io::Result<()> {
    let out = BufWriter::new(create_output(path)?);
    let is_json = path
        .extension()
        .is_some_and(|extension| extension == "json");
    let timeline: Box<dyn Timeline> = if is_json {
        Box::new(Json {
            out,
            started: false,
        })
    } else {
        Box::new(Protobuf(out))
    };
    let mut exporter = Exporter {
        trace,
        sieve,
        timeline,
        names: function_names(trace, sieve),
        open: FxHashMap::default(),
    };
    sieve
        .tasks
        .iter()
        .try_for_each(|task| exporter.timeline.track(task))?;

    let bar = progress(
        "exporting",
        Some(
            sieve
                .tasks
                .iter()
                .map(|task| task.known_hits())
                .fold(0, u64::saturating_add),
        ),
    );
    let (mut merged, mut nanos, mut items) = (sieve.merged(), 0, 0u64);
    while let Some((stream, item)) = merged.next().filter(|(stream, _)| !sieve.is_past(stream)) {
        nanos = stream.nanos();
        match item {
            _ if !sieve.is_in_time(stream) => {}
            Item::Hit(hit) => exporter.hit(&hit)?,
            Item::Note(Note::End { .. }) => exporter.close(stream.task(), 0, nanos)?,
            Item::Note(_) => exporter.close(stream.task(), stream.frames().stack().len(), nanos)?,
        }
        items += 1;
        if items % (1 << 20) == 0 {
            bar.set_position(items);
        }
    }
    sieve
        .tasks
        .iter()
        .try_for_each(|task| exporter.close(task, 0, nanos))?;
    exporter.timeline.finish()
}

fn function_names<'t>(trace: &'t Trace, sieve: &Sieve) -> FxHashMap<(&'t str, LinkAddr), &'t str> {
    let mut names = FxHashMap::default();
    for (site, id) in trace.sites().iter().zip(0..) {
        for (index, probe) in site.probes.iter().enumerate() {
            if sieve.takes(SiteId(id), index) && !matches!(probe.kind, ProbeKind::Mark { .. }) {
                let outermost = probe
                    .inlined_into
                    .last()
                    .map_or(&probe.function, |(name, _)| name);
                names.insert((&*site.module, site.body), &**outermost);
            }
        }
    }
    names
}

impl<'t> Exporter<'t> {
    fn hit(&mut self, hit: &Hit) -> io::Result<()> {
        let (task, nanos, site) = (
            hit.stream().task(),
            hit.stream().nanos(),
            self.trace.site(hit.id),
        );
        self.close(task, hit.step.kept(), nanos)?;
        let name = self.names.get(&(&*site.module, site.body)).copied();
        let open = self.open.entry(task.id).or_default();
        open.resize(hit.step.depth, false);
        let fired = || self.sieve.probes(hit).map(|(index, _)| &site.probes[index]);
        let own = || fired().filter(|probe| probe.inlined_into.is_empty());
        // A slice waits for the first event of its frame, which has the parameters.
        if let Some(name) = name.filter(|_| fired().next().is_some() && !open[hit.step.depth - 1]) {
            open[hit.step.depth - 1] = true;
            let arguments = own()
                .take(1)
                .flat_map(|probe| values(self.trace, hit, probe, Some(Role::Parameter)))
                .collect();
            self.timeline.event(Event {
                task,
                nanos,
                phase: Phase::Begin,
                name,
                arguments,
            })?;
        }
        for probe in fired() {
            let name = match &probe.kind {
                ProbeKind::Mark { provider, name } => &format!("{provider}:{name}"),
                ProbeKind::Call if !probe.inlined_into.is_empty() => {
                    &format!("{} (inlined)", probe.function)
                }
                _ => continue,
            };
            let arguments = values(self.trace, hit, probe, None);
            self.timeline.event(Event {
                task,
                nanos,
                phase: Phase::Instant,
                name,
                arguments,
            })?;
        }
        if site.shape().returns && open.pop() == Some(true) {
            let arguments = own()
                .flat_map(|probe| values(self.trace, hit, probe, Some(Role::Return)))
                .collect();
            self.timeline.event(Event {
                task,
                nanos,
                phase: Phase::End,
                name: "",
                arguments,
            })?;
        }
        Ok(())
    }

    /// Ends the slices of all frames but the outermost `kept`.
    fn close(&mut self, task: &Task, kept: usize, nanos: u64) -> io::Result<()> {
        let Some(open) = self.open.get_mut(&task.id) else {
            return Ok(());
        };
        let mut slices = open
            .drain(kept.min(open.len())..)
            .filter(|&is_open| is_open);
        slices.try_for_each(|_| {
            self.timeline.event(Event {
                task,
                nanos,
                phase: Phase::End,
                name: "",
                arguments: Vec::new(),
            })
        })
    }
}

/// A timeline is for handing on, so what looks like a secret stays out of it.
fn values<'t>(
    trace: &Trace,
    hit: &Hit,
    probe: &'t Probe,
    role: Option<Role>,
) -> Vec<(&'t str, String)> {
    let variables = probe
        .variables
        .iter()
        .filter(|variable| role.is_none_or(|role| role == variable.role));
    let text = |variable: &crate::vars::Variable| {
        let text = variable.value(trace.types(), hit).to_string();
        let mut fields = text
            .split('=')
            .rev()
            .skip(1)
            .filter_map(|before| before.rsplit_once('.'))
            .map(|(_, name)| name);
        if looks_secret(&variable.name) || fields.any(looks_secret) {
            "<hidden>".into()
        } else {
            text
        }
    };
    variables
        .map(|variable| (variable.name.as_str(), text(variable)))
        .collect()
}

struct Protobuf<W>(W);

/// A protobuf message, built field by field. The numbers are from Perfetto's `trace_packet.proto` and what it imports.
#[derive(Default)]
struct Message(Vec<u8>);

impl Message {
    fn varint(mut self, mut number: u64) -> Message {
        while number >= 0x80 {
            self.0.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.0.push(number as u8);
        self
    }

    fn number(self, field: u64, number: u64) -> Message {
        self.varint(field << 3).varint(number)
    }

    fn bytes(mut self, field: u64, bytes: impl AsRef<[u8]>) -> Message {
        self = self
            .varint(field << 3 | 2)
            .varint(bytes.as_ref().len() as u64);
        self.0.extend(bytes.as_ref());
        self
    }
}

impl<W: Write> Protobuf<W> {
    fn packet(&mut self, packet: Message) -> io::Result<()> {
        let (packet_field, sequence_id) = (1, 10);
        self.0.write_all(
            &Message::default()
                .bytes(packet_field, packet.number(sequence_id, 1).0)
                .0,
        )
    }
}

fn track_id(task: &Task) -> u64 {
    2 * u64::from(task.id.0) + 2
}

impl<W: Write> Timeline for Protobuf<W> {
    fn track(&mut self, task: &Task) -> io::Result<()> {
        let (track_descriptor, uuid, process, thread) = (60, 1, 3, 4);
        let (pid, tid, thread_name, process_name) = (1, 2, 5, 6);
        let new = Message::default;
        if task.process == task.id {
            let about = new()
                .number(pid, task.pid as u64)
                .bytes(process_name, task.last_name());
            self.packet(
                new().bytes(
                    track_descriptor,
                    new()
                        .number(uuid, track_id(task) + 1)
                        .bytes(process, about.0)
                        .0,
                ),
            )?;
        }
        let about = new()
            .number(pid, task.pid as u64)
            .number(tid, task.tid as u64)
            .bytes(thread_name, task.last_name());
        self.packet(new().bytes(
            track_descriptor,
            new().number(uuid, track_id(task)).bytes(thread, about.0).0,
        ))
    }

    fn event(&mut self, event: Event) -> io::Result<()> {
        let (timestamp, track_event) = (8, 11);
        let (annotations, kind, track_uuid, name) = (4, 9, 11, 23);
        let (string_value, annotation_name) = (6, 10);
        let mut message = Message::default()
            .number(kind, event.phase as u64)
            .number(track_uuid, track_id(event.task));
        if !event.name.is_empty() {
            message = message.bytes(name, event.name);
        }
        for (name, value) in event.arguments {
            message = message.bytes(
                annotations,
                Message::default()
                    .bytes(annotation_name, name)
                    .bytes(string_value, value)
                    .0,
            );
        }
        self.packet(
            Message::default()
                .number(timestamp, event.nanos)
                .bytes(track_event, message.0),
        )
    }

    fn finish(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

struct Json<W> {
    out: W,
    started: bool,
}

impl<W: Write> Json<W> {
    fn entry(&mut self, entry: serde_json::Value) -> io::Result<()> {
        let before = if std::mem::replace(&mut self.started, true) {
            ","
        } else {
            "{\"traceEvents\":["
        };
        write!(self.out, "{before}\n{entry}")
    }
}

impl<W: Write> Timeline for Json<W> {
    fn track(&mut self, task: &Task) -> io::Result<()> {
        let name = if task.process == task.id {
            "process_name"
        } else {
            "thread_name"
        };
        self.entry(
            json!({"ph": "M", "name": name, "pid": task.pid, "tid": task.tid, "args": {"name": task.last_name()}}),
        )
    }

    fn event(
        &mut self,
        Event {
            task,
            nanos,
            phase,
            name,
            arguments,
        }: Event,
    ) -> io::Result<()> {
        let phase = match phase {
            Phase::Begin => "B",
            Phase::End => "E",
            Phase::Instant => "i",
        };
        let args: serde_json::Map<_, _> = arguments
            .into_iter()
            .map(|(name, value)| (name.into(), value.into()))
            .collect();
        self.entry(json!({"ph": phase, "name": name, "pid": task.pid, "tid": task.tid, "ts": nanos as f64 / 1e3, "args": args}))
    }

    fn finish(&mut self) -> io::Result<()> {
        writeln!(
            self.out,
            "{}",
            if self.started {
                "\n]}"
            } else {
                "{\"traceEvents\":[]}"
            }
        )?;
        self.out.flush()
    }
}
