//! Calls and marks as a timeline: Perfetto's protobuf, or the older JSON for a name that ends in
//! `.json`.
//!
//! Each frame is a slice, so a trace of statements alone gives calls too. A frame ends at its
//! return if that was seen, and otherwise at the first hit outside it.

mod json;
mod protobuf;
mod timeline;

use super::filter::{ProbeIndex, TraceFilter};
use super::progress::progress_bar;
use crate::base::{LinkAddr, create_output};
use crate::trace::context::is_named_as_secret;
use crate::trace::note::Note;
use crate::trace::raw::{SiteId, TaskId};
use crate::trace::{Hit, Probe, ProbeKind, RecordedTask, StreamItem, Trace};
use crate::vars::Role;
use json::JsonTimeline;
use protobuf::ProtobufTimeline;
use rustc_hash::FxHashMap;
use std::io::{self, BufWriter};
use std::path::Path;
use timeline::{Annotation, Timeline, TimelineEvent, TimelinePhase};

/// Moving the progress bar for every hit would cost more than exporting it.
const ITEMS_PER_PROGRESS_STEP: u64 = 1 << 20;

/// A function of the machine code: its module, and the address of its body.
type FunctionKey<'t> = (&'t str, LinkAddr);

struct Exporter<'t> {
    trace: &'t Trace,
    filter: &'t TraceFilter<'t>,
    timeline: Box<dyn Timeline>,
    /// The functions that pass the filter.
    names: FxHashMap<FunctionKey<'t>, &'t str>,
    /// For each frame of each task, whether it has an open slice.
    open_slices: FxHashMap<TaskId, Vec<bool>>,
}

pub fn export(trace: &Trace, filter: &TraceFilter, path: &Path) -> io::Result<()> {
    let out = BufWriter::new(create_output(path)?);
    let mut timeline: Box<dyn Timeline> = if path.extension() == Some("json".as_ref()) {
        Box::new(JsonTimeline::new(out))
    } else {
        Box::new(ProtobufTimeline(out))
    };
    for task in &filter.tasks {
        timeline.add_track(task)?;
    }
    let mut exporter = Exporter {
        trace,
        filter,
        timeline,
        names: function_names(trace, filter),
        open_slices: FxHashMap::default(),
    };

    let bar = progress_bar("exporting", Some(filter.known_hits()));
    let mut merged = filter.merged();
    let mut nanos = 0;
    let mut items = 0;
    while let Some((stream, item)) = merged.next() {
        if filter.is_after_period(stream) {
            break;
        }
        nanos = stream.nanos();
        if filter.is_in_period(stream) {
            match item {
                StreamItem::Hit(hit) => exporter.add_hit(&hit)?,
                StreamItem::Note(Note::End { .. }) => {
                    exporter.close_slices(stream.task(), 0, nanos)?
                }
                StreamItem::Note(_) => {
                    let depth = stream.frames().stack().len();
                    exporter.close_slices(stream.task(), depth, nanos)?;
                }
            }
        }
        items += 1;
        if items % ITEMS_PER_PROGRESS_STEP == 0 {
            bar.set_position(items);
        }
    }
    for task in &filter.tasks {
        exporter.close_slices(task, 0, nanos)?;
    }
    exporter.timeline.finish()
}

fn function_names<'t>(
    trace: &'t Trace,
    filter: &TraceFilter,
) -> FxHashMap<FunctionKey<'t>, &'t str> {
    let mut names = FxHashMap::default();
    for (id, site) in (0..).zip(trace.sites()) {
        for (index, probe) in site.probes.iter().enumerate() {
            let passes = filter.accepts(ProbeIndex {
                site: SiteId(id),
                probe: index,
            });
            if !passes || matches!(probe.kind, ProbeKind::Mark { .. }) {
                continue;
            }
            let outermost = match probe.inlined_into.last() {
                Some((name, _)) => name,
                None => &probe.function,
            };
            names.insert((&*site.module, site.body), &**outermost);
        }
    }
    names
}

impl Exporter<'_> {
    fn add_hit(&mut self, hit: &Hit) -> io::Result<()> {
        let trace = self.trace;
        let task = hit.stream().task();
        let nanos = hit.stream().nanos();
        let site = trace.site(hit.id);
        self.close_slices(task, hit.step.kept(), nanos)?;
        let open = self.open_slices.entry(task.id).or_default();
        open.resize(hit.step.depth, false);
        let fired = || self.filter.probes(hit).map(|(_, probe)| probe);
        let fired_uninlined = || fired().filter(|probe| probe.inlined_into.is_empty());

        // A slice waits for the first event of its frame, which has the parameters.
        let is_open = &mut open[hit.step.depth - 1];
        if !*is_open
            && fired().next().is_some()
            && let Some(name) = self.names.get(&(&*site.module, site.body))
        {
            *is_open = true;
            let mut begin = TimelineEvent::new(task, nanos, TimelinePhase::Begin, name);
            if let Some(probe) = fired_uninlined().next() {
                begin.annotations = annotations(trace, hit, probe, Some(Role::Parameter));
            }
            self.timeline.add_event(begin)?;
        }
        for probe in fired() {
            let name = match &probe.kind {
                ProbeKind::Mark { provider, name } => format!("{provider}:{name}"),
                ProbeKind::Call if !probe.inlined_into.is_empty() => {
                    format!("{} (inlined)", probe.function)
                }
                _ => continue,
            };
            let mut instant = TimelineEvent::new(task, nanos, TimelinePhase::Instant, &name);
            instant.annotations = annotations(trace, hit, probe, None);
            self.timeline.add_event(instant)?;
        }
        if site.shape().returns && open.pop() == Some(true) {
            let mut end = TimelineEvent::new(task, nanos, TimelinePhase::End, "");
            for probe in fired_uninlined() {
                end.annotations
                    .extend(annotations(trace, hit, probe, Some(Role::Return)));
            }
            self.timeline.add_event(end)?;
        }
        Ok(())
    }

    /// Ends the slices of all frames but the outermost `kept`.
    fn close_slices(&mut self, task: &RecordedTask, kept: usize, nanos: u64) -> io::Result<()> {
        let Some(open) = self.open_slices.get_mut(&task.id) else {
            return Ok(());
        };
        while open.len() > kept {
            if open.pop() == Some(true) {
                self.timeline
                    .add_event(TimelineEvent::new(task, nanos, TimelinePhase::End, ""))?;
            }
        }
        Ok(())
    }
}

/// The variables of an event: all of them, or those with one role. A timeline is for handing on, so
/// what looks like a secret stays out of it.
fn annotations<'p>(
    trace: &Trace,
    hit: &Hit,
    probe: &'p Probe,
    role: Option<Role>,
) -> Vec<Annotation<'p>> {
    let mut annotations = Vec::new();
    for variable in &probe.variables {
        if role.is_some_and(|role| role != variable.role) {
            continue;
        }
        let mut value = variable.value(trace.types(), hit).to_string();
        if is_named_as_secret(&variable.name, &value) {
            value = "<hidden>".into();
        }
        annotations.push(Annotation {
            name: &variable.name,
            value,
        });
    }
    annotations
}
