//! The observer that writes a trace.
//!
//! A site's variables are planned twice: for the engine, which may ask about every site before the
//! target runs, and again at the first hit, for the trace. Keeping them in between would cost far
//! more than planning the few that are hit.
//!
//! Most hits go straight from the engine's batch into the writer. The writer hands back those that
//! need us: a site's first hit, since the site must be defined before it, any hit in `getenv`, which
//! becomes an input, and any hit in Go, whose frame is known by its goroutine.

use super::getenv::{self, GetenvCalls, GetenvSite};
use super::goroutines::GoroutineSwitches;
use super::mapped::NotedMappings;
use super::options::{KeptFiles, RecordOptions};
use super::scripts::{ScriptEventSink, ScriptRecorder, ScriptReport};
use super::selector::{RuleChoice, Selector};
use super::spool::Spool;
use super::tracepoints::TracepointRecorder;
use crate::base::{Bytes, LoadBias};
use crate::dwarf::{Module, Place, PlaceKind};
use crate::language::Interpreter;
use crate::probe::{self, Armed, Catalog, GoroutineHit, Needs, Observer, Process};
use crate::probe::{KernelEvent, KernelProbe, ScriptBatch, ScriptFiles, ScriptRequest};
use crate::trace::context::ContentId;
use crate::trace::note::{Birth, Note};
use crate::trace::raw::{Batch, SiteId, TaskId};
use crate::trace::shadow::{ChangeBatch, ChangeRecord};
use crate::trace::{RawHit, Recording, SizeLimit, TraceWriter};
use crate::vars::plan::Plan;
use crate::vars::{Group, Planner, Variable};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::SystemTime;

/// How often the trace is written out, and so how much a killed tracer can lose.
const FLUSH_NANOS: u64 = 250_000_000;
/// About what a symbol takes in a file.
const SYMBOL_BYTES: u64 = 16;
/// Symbols may take one part in this many of a size limit, so that a small trace still has events.
const SYMBOL_SHARE: u64 = 8;

/// Why a place is probed.
#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Events,
    /// To see where a frame ends.
    Exit,
    Getenv(GetenvSite),
}

#[derive(Default)]
struct PlannedSite {
    plan: Plan,
    /// Those of each place that gives events.
    variables: Vec<Vec<Variable>>,
    globals: Vec<Vec<Variable>>,
    entry_slot: Option<usize>,
    /// How many of the plan's slots go into the trace.
    stored_slots: usize,
}

/// Symbols name the pointers among values, so they are stored only once there are values.
#[derive(Default)]
struct PendingSymbols {
    are_wanted: bool,
    waiting: Vec<Arc<Module>>,
    /// The addresses of the modules that are waiting or stored.
    seen: FxHashSet<usize>,
    /// How many bytes they may still take.
    allowance: u64,
}

/// What tells whether anything could be traced.
#[derive(Debug, Default)]
pub struct RecorderCounts {
    pub hits: u64,
    pub processes: usize,
    /// The sites that give events, whether or not the engine could arm them.
    pub selected_sites: usize,
    /// The reason of the first gap.
    pub first_gap: Option<String>,
}

pub struct FinishedRecorder {
    pub spool: Spool,
    pub selector: Selector,
    pub counts: RecorderCounts,
    pub scripts: ScriptReport,
    pub tracepoints: TracepointRecorder,
    pub kept_files: Vec<Bytes>,
}

pub struct Recorder<'o> {
    options: &'o RecordOptions,
    selector: Selector,
    catalog: Catalog<Purpose>,
    armed: FxHashMap<RuleChoice, Arc<[Armed]>>,
    planner: Planner,
    /// Shared by all sites that capture nothing.
    empty_plan: Arc<Plan>,
    writer: TraceWriter<Spool>,
    getenv: GetenvCalls,
    goroutines: GoroutineSwitches,
    /// `None` unless only the end of the run is kept.
    mappings: Option<NotedMappings>,
    scripts: ScriptRecorder<'o>,
    tracepoints: TracepointRecorder,
    symbols: PendingSymbols,
    next_flush: u64,
    pids: FxHashSet<i32>,
    first_gap: Option<String>,
    kept_files: Vec<Bytes>,
}

impl<'o> Recorder<'o> {
    pub fn new(
        options: &'o RecordOptions,
        selector: Selector,
        tracepoints: TracepointRecorder,
        spool: Spool,
    ) -> Recorder<'o> {
        let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let recording = Recording {
            stepdiff: env!("CARGO_PKG_VERSION").into(),
            unix_nanos: since_1970.as_nanos() as u64,
            monotonic_nanos: crate::base::monotonic_nanos(),
            vars: options.selection.vars.depth(),
            exact_time: options.selection.exact_time,
            selection: options.selection.as_flags(),
        };
        let has_values = recording.vars.is_some();
        let mut writer = TraceWriter::new(spool, recording, options.limit);
        // Without values a hit costs a quarter of what following its stack would.
        if !has_values {
            writer.leave_index_to_readers();
        }
        Recorder {
            options,
            selector,
            catalog: Catalog::default(),
            armed: FxHashMap::default(),
            planner: Planner::default(),
            empty_plan: Arc::default(),
            writer,
            getenv: GetenvCalls::default(),
            goroutines: GoroutineSwitches::default(),
            mappings: matches!(options.limit, SizeLimit::Last(_)).then(NotedMappings::default),
            scripts: ScriptRecorder::new(&options.selection),
            tracepoints,
            symbols: PendingSymbols {
                allowance: options.limit.bytes() / SYMBOL_SHARE,
                ..PendingSymbols::default()
            },
            next_flush: 0,
            pids: FxHashSet::default(),
            first_gap: None,
            kept_files: Vec::new(),
        }
    }

    /// Hands the last events to the spool.
    pub fn finish(mut self) -> FinishedRecorder {
        self.write_held_ends(u64::MAX);
        self.flush();
        let all_sites = self.armed.values().flat_map(|sites| sites.iter());
        let counts = RecorderCounts {
            hits: self.writer.hits() + self.tracepoints.recorded,
            processes: self.pids.len(),
            selected_sites: all_sites.filter(|armed| !armed.internal).count(),
            first_gap: self.first_gap,
        };
        FinishedRecorder {
            spool: self.writer.sink,
            selector: self.selector,
            tracepoints: self.tracepoints,
            scripts: self.scripts.finish(counts.selected_sites > 0),
            counts,
            kept_files: self.kept_files,
        }
    }

    fn sites_of(&mut self, module: &Arc<Module>, choice: RuleChoice) -> Arc<[Armed]> {
        if let Some(sites) = self.armed.get(&choice) {
            return sites.clone();
        }
        let sites = self.make_sites(module, &choice);
        self.armed.insert(choice, sites.clone());
        sites
    }

    fn make_sites(&mut self, module: &Arc<Module>, choice: &RuleChoice) -> Arc<[Armed]> {
        let mut places = Vec::new();
        let mut survey = Arc::default();
        if self.options.selection.is_narrow() {
            let selected = self.selector.places(choice);
            let exits = exits_of(module, &selected);
            places.extend(selected.into_iter().map(|place| (place, Purpose::Events)));
            places.extend(exits.into_iter().map(|place| (place, Purpose::Exit)));
        } else {
            // With all statements traced, the caller's next one shows that a frame has ended.
            survey = self.selector.survey(choice);
        }
        if self.options.inputs {
            for (place, site) in getenv::places(module) {
                places.push((place, Purpose::Getenv(site)));
            }
        }
        let needs_entry =
            |place: &Place, purpose: &Purpose| *purpose == Purpose::Events && needs_frame(place);
        let mut sites =
            self.catalog
                .add_surveyed(module, survey, Purpose::Events, places, needs_entry);
        for armed in &mut sites {
            armed.internal = !self.purposes(armed.site).any(|it| it == Purpose::Events);
        }
        sites.into()
    }

    fn purposes(&self, site: SiteId) -> impl Iterator<Item = Purpose> {
        self.catalog.tags(site).copied()
    }

    /// Whether the site's hits go into the trace. Those that only serve `getenv` do not.
    fn is_stored(&self, site: SiteId) -> bool {
        self.catalog.serves_others(site)
            || self
                .purposes(site)
                .any(|it| !matches!(it, Purpose::Getenv(_)))
    }

    fn getenv_site(&self, site: SiteId) -> Option<GetenvSite> {
        self.purposes(site).find_map(|purpose| match purpose {
            Purpose::Getenv(site) => Some(site),
            _ => None,
        })
    }

    fn is_go(&self, site: SiteId) -> bool {
        self.catalog.module(site).is_go() && self.getenv_site(site).is_none()
    }

    fn plan_site(&mut self, site: SiteId) -> PlannedSite {
        let mut planned = PlannedSite::default();
        if let Some(depth) = self.options.selection.vars.depth()
            && self.is_stored(site)
        {
            let is_entry = self.catalog.shape(site).entry;
            let module = self.catalog.module(site);
            let plan = &mut planned.plan;
            if is_entry {
                planned.entry_slot = self
                    .planner
                    .entry_slot(module, self.catalog.addr(site), plan);
            }
            for (place, purpose) in self.catalog.places(site) {
                if *purpose == Purpose::Events {
                    let variables =
                        self.planner
                            .variables(module, place, group_at(place), depth, plan);
                    planned.variables.push(variables);
                }
            }
            for (place, purpose) in self.catalog.places(site) {
                if *purpose == Purpose::Events {
                    planned.globals.push(match place.kind {
                        PlaceKind::Statement => self.planner.globals(module, place, depth, plan),
                        _ => Vec::new(),
                    });
                }
            }
        }
        planned.stored_slots = planned.plan.slots.len();
        planned
            .plan
            .slots
            .extend(self.getenv_site(site).map(GetenvSite::slot));
        if self.is_go(site) {
            planned.plan.slots.push(GoroutineHit::slot());
        }
        planned
    }

    /// Writes the definition of a site, with the probes that give events.
    fn define(&mut self, id: SiteId) {
        let planned = self.plan_site(id);
        let mut site = self.catalog.describe(id);
        let mut variables = planned.variables.into_iter();
        let mut globals = planned.globals.into_iter();
        let all_probes = std::mem::take(&mut site.probes);
        let module = self.catalog.module(id);
        for (mut probe, (place, purpose)) in all_probes.into_iter().zip(self.catalog.places(id)) {
            if *purpose == Purpose::Events {
                probe.variables = variables.next().unwrap_or_default();
                probe.globals = globals.next().unwrap_or_default();
                if probe.text.is_some() {
                    let text = || module.source(place.file.as_ref()?);
                    self.writer.keep_source(&site.module, &probe.file, text);
                }
                site.probes.push(probe);
            }
        }
        let stored = &planned.plan.slots[..planned.stored_slots];
        site.slots = stored.iter().map(|slot| slot.key).collect();
        site.entry_slot = planned.entry_slot;
        self.symbols.are_wanted |= !stored.is_empty();
        self.store_symbols();
        if self.is_go(id) {
            self.goroutines.add_site(id, site.shape());
        }
        let is_diverted = self.getenv_site(id).is_some() || self.is_go(id);
        self.writer
            .define_site(id, &site, self.planner.types(), is_diverted);
    }

    /// A site's first hit, or any hit in `getenv` or in Go.
    #[cold]
    fn unusual_hit(&mut self, task: TaskId, hit: RawHit) {
        if self.is_stored(hit.site) {
            if !self.writer.is_defined(hit.site) {
                self.define(hit.site);
            }
            self.goroutines.write_hit(task, hit, &mut self.writer);
        }
        if let Some(site) = self.getenv_site(hit.site)
            && let Some(input) = self.getenv.hit(task, site, hit.capture)
        {
            self.writer.note(task, 0, Note::Input(input));
        }
    }

    /// The rest of a batch makes no sense.
    #[cold]
    fn note_overwritten_buffer(&mut self, task: TaskId) {
        let reason = "the target wrote over its buffer of events".into();
        self.note(task, 0, Note::Gap { lost: 0, reason });
    }

    fn store_symbols(&mut self) {
        if !self.symbols.are_wanted {
            return;
        }
        for module in self.symbols.waiting.drain(..) {
            let symbols = module.symbols();
            let bytes = symbols.len() as u64 * SYMBOL_BYTES;
            if bytes > self.symbols.allowance {
                tracing::debug!(module = ?module.path(), "no room in the trace for its symbols");
                continue;
            }
            self.symbols.allowance -= bytes;
            let path = module.path().to_string_lossy();
            self.writer
                .define_symbols(&path, probe::build_id(&module).as_deref(), symbols);
        }
    }

    fn write_held_ends(&mut self, now: u64) {
        while let Some(end) = self.tracepoints.take_end(now) {
            self.writer.note(end.task, end.nanos, end.note);
        }
    }

    fn flush(&mut self) {
        self.store_symbols();
        self.writer.flush();
    }
}

/// A mark stands alone: in a daemon, traps around its function would cost more than the mark does.
fn needs_frame(place: &Place) -> bool {
    !matches!(place.kind, PlaceKind::Mark(_))
}

/// The returns of the functions that hold `places`.
fn exits_of(module: &Module, places: &[Place]) -> Vec<Place> {
    let mut bodies = BTreeSet::new();
    for place in places {
        if needs_frame(place) {
            bodies.insert(probe::body(module, place));
        }
    }
    let mut exits = Vec::new();
    for symbol in bodies.into_iter().filter_map(|body| module.symbol_at(body)) {
        exits.extend(module.symbol_places(symbol));
    }
    exits.retain(|place| matches!(place.kind, PlaceKind::Return { .. }));
    exits
}

/// The variables that are captured at a place.
fn group_at(place: &Place) -> Group {
    match place.kind {
        PlaceKind::Statement | PlaceKind::Mark(_) => Group::Vars,
        PlaceKind::Call | PlaceKind::Inline => Group::Parms,
        PlaceKind::Return { .. } => Group::Return,
    }
}

impl Observer for Recorder<'_> {
    fn needs(&self) -> Needs {
        Needs {
            exact_time: self.options.selection.exact_time,
            inputs: self.options.inputs,
            files: self.options.files.is_some(),
            packages: matches!(self.options.files, Some(KeptFiles::InTrace)),
            kernel: self.tracepoints.has_probes(),
            kernel_only_in_target: true,
            ..Needs::default()
        }
    }

    fn sites(&mut self, process: &Process, module: &Arc<Module>, _bias: LoadBias) -> Arc<[Armed]> {
        if self.symbols.seen.insert(Arc::as_ptr(module) as usize) {
            self.symbols.waiting.push(module.clone());
        }
        let choice = self.selector.choose(process, module);
        self.sites_of(module, choice)
    }

    fn script_request(
        &mut self,
        task: TaskId,
        interpreter: &'static dyn Interpreter,
        program: &Module,
    ) -> Option<ScriptRequest> {
        self.scripts.request(task, interpreter, program)
    }

    fn sites_beside_script(&mut self, process: &Process, module: &Arc<Module>) -> Arc<[Armed]> {
        let choice = self.selector.choose(process, module).without_rules();
        self.sites_of(module, choice)
    }

    fn script_messages(
        &mut self,
        task: TaskId,
        batch: ScriptBatch<'_>,
        files: &mut dyn ScriptFiles,
    ) -> u32 {
        let output = ScriptEventSink {
            writer: &mut self.writer,
            types: self.planner.types(),
            new_site_id: &mut || self.catalog.reserve(),
        };
        self.scripts.messages(task, batch, files, output)
    }

    fn plan(&mut self, site: SiteId) -> Arc<Plan> {
        let plan = self.plan_site(site).plan;
        if plan.slots.is_empty() {
            self.empty_plan.clone()
        } else {
            Arc::new(plan)
        }
    }

    fn hits(&mut self, task: TaskId, mut batch: Batch<'_>) {
        while let Some(hit) = self.writer.append(task, &mut batch) {
            if !self.catalog.contains(hit.site) {
                self.note_overwritten_buffer(task);
                return;
            }
            self.unusual_hit(task, hit);
        }
        if !batch.words.is_empty() {
            self.note_overwritten_buffer(task);
        }
    }

    fn changes(&mut self, task: TaskId, batch: &mut ChangeBatch<'_>) {
        let mut capture = Vec::new();
        loop {
            self.writer.append_changes(task, batch);
            let Some(site) = batch
                .next_site()
                .filter(|&site| self.catalog.contains(site))
            else {
                return;
            };
            if !self.writer.is_defined(site) && self.is_stored(site) {
                self.define(site);
                continue;
            }
            let Some(ChangeRecord::Hit { frame, .. }) = batch.next_record() else {
                return;
            };
            capture.clear();
            batch.append_capture(site, &mut capture);
            let capture = &capture;
            self.unusual_hit(
                task,
                RawHit {
                    site,
                    frame,
                    capture,
                },
            );
        }
    }

    fn note(&mut self, task: TaskId, nanos: u64, note: Note) {
        match &note {
            Note::Begin { pid, birth, .. } if *birth != Birth::Thread => {
                self.pids.insert(*pid);
            }
            Note::File(file) if file.state.contents.is_some() => {
                self.kept_files.push(file.path.clone());
            }
            Note::Gap { reason, .. } if self.first_gap.is_none() => {
                self.first_gap = Some(reason.clone());
            }
            _ => {}
        }
        self.goroutines.note(task, &note);
        self.scripts.note(task, &note);
        let Some(note) = self.tracepoints.note(task, nanos, note) else {
            return;
        };
        let kept = match &mut self.mappings {
            Some(mappings) => mappings.filter(task, note),
            None => Some(note),
        };
        if let Some(note) = kept {
            self.writer.note(task, nanos, note);
        }
    }

    fn kernel_probes(&mut self) -> Vec<KernelProbe> {
        self.tracepoints.probes()
    }

    fn kernel_event(&mut self, event: &KernelEvent<'_>) {
        if let Some((task, note)) = self.tracepoints.note_of(event) {
            self.writer.note(task, event.nanos, note);
        }
    }

    fn kernel_events_lost(&mut self, count: u64, reason: &str) {
        self.tracepoints.count_lost(count, reason);
    }

    fn keep(&mut self, id: ContentId, contents: &[u8]) {
        match &self.options.files {
            Some(KeptFiles::InTrace) => self.writer.keep_contents(id, contents),
            Some(KeptFiles::InFolder(folder)) => {
                let path = folder.join(id.file_name());
                // `why` goes by the length, and says so if a file that it needs is not whole.
                if !path.exists() {
                    let _ = std::fs::write(path, contents);
                }
            }
            None => {}
        }
    }

    fn tick(&mut self, nanos: u64) -> Option<u64> {
        if nanos >= self.next_flush {
            self.write_held_ends(nanos);
            self.flush();
            self.next_flush = nanos + FLUSH_NANOS;
        }
        Some(self.next_flush)
    }

    fn is_done(&self) -> bool {
        self.writer.sink.is_closed() || self.writer.hits() > self.options.max_hits
    }
}
