//! The observer that writes a trace.
//!
//! A site's variables are planned twice: for the engine, which may ask about every site before the target runs, and
//! again at the first hit, for the trace. Keeping them in between would cost far more than planning the few that are hit.

use super::getenv::{self, Moment};
use super::selector::{Choice, Selector};
use super::{Options, spool::Spool};

use crate::base::LoadBias;
use crate::dwarf::{Module, Place, PlaceKind};
use crate::probe::{self, Armed, Catalog, Needs, Observer, Process};
use crate::trace::note::{Birth, Note};
use crate::trace::raw::{Batch, SiteId, TaskId};
use crate::trace::{RawHit, Recording, Writer};
use crate::vars::{Group, Planner, Variable, plan::Plan};
use nix::time::{ClockId, clock_gettime};
use rustc_hash::{FxHashMap, FxHashSet};
use std::time::{Duration, SystemTime};
use std::{collections::BTreeSet, sync::Arc};

/// What a killed tracer can lose.
const FLUSH_NANOS: u64 = 250_000_000;
/// About what a symbol takes in a file.
const SYMBOL_BYTES: u64 = 16;
const OVERWRITTEN: &str = "the target wrote over its buffer of events";

/// Why a place is probed.
#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Events,
    /// To see where a frame ends.
    Exit,
    Getenv(Moment),
}

struct Planned {
    plan: Plan,
    /// Those of each place that gives events.
    variables: Vec<Vec<Variable>>,
    entry_slot: Option<usize>,
    /// How many of the plan's slots go into the trace.
    stored: usize,
}

pub struct Recorder<'o> {
    options: &'o Options,
    selector: Selector,
    catalog: Catalog<Purpose>,
    armed: FxHashMap<Choice, Arc<[Armed]>>,
    planner: Planner,
    empty_plan: Arc<Plan>,
    writer: Writer<Spool>,
    getenv: getenv::Calls,
    symbols: Symbols,
    next_flush: u64,
    pids: FxHashSet<i32>,
}

/// Symbols name the pointers among values, so they are stored once there are values.
struct Symbols {
    wanted: bool,
    waiting: Vec<Arc<Module>>,
    seen: FxHashSet<usize>,
    /// The share of a size limit that they may still take.
    allowance: u64,
}

pub struct Parts {
    pub spool: Spool,
    pub selector: Selector,
    pub hits: u64,
    pub processes: usize,
}

impl<'o> Recorder<'o> {
    pub fn new(options: &'o Options, selector: Selector, spool: Spool) -> Recorder<'o> {
        let recording = Recording {
            stepdiff: env!("CARGO_PKG_VERSION").into(),
            unix_nanos: SystemTime::UNIX_EPOCH
                .elapsed()
                .map_or(0, |since| since.as_nanos() as u64),
            monotonic_nanos: clock_gettime(ClockId::CLOCK_MONOTONIC)
                .map_or(0, |now| Duration::from(now).as_nanos() as u64),
            vars: options.selection.vars.depth(),
            exact_time: options.selection.exact_time,
            selection: options.selection.words(),
        };
        let allowance = options.limit.bytes() / 8;
        Recorder {
            options,
            selector,
            catalog: Catalog::default(),
            armed: FxHashMap::default(),
            planner: Planner::default(),
            empty_plan: Arc::default(),
            writer: Writer::new(spool, recording, options.limit.bytes()),
            getenv: getenv::Calls::default(),
            symbols: Symbols {
                wanted: false,
                waiting: Vec::new(),
                seen: FxHashSet::default(),
                allowance,
            },
            next_flush: 0,
            pids: FxHashSet::default(),
        }
    }

    pub fn finish(mut self) -> Parts {
        self.flush();
        Parts {
            hits: self.writer.hits(),
            spool: self.writer.sink,
            selector: self.selector,
            processes: self.pids.len(),
        }
    }

    fn arm(&mut self, module: &Arc<Module>, choice: &Choice) -> Arc<[Armed]> {
        let selected = self.selector.places(choice);
        let exits = if self.options.selection.is_narrow() {
            exits(module, &selected)
        } else {
            Vec::new()
        };
        let mut places: Vec<(Place, Purpose)> = selected
            .into_iter()
            .map(|place| (place, Purpose::Events))
            .collect();
        places.extend(exits.into_iter().map(|place| (place, Purpose::Exit)));
        if self.options.inputs {
            places.extend(
                getenv::places(module)
                    .into_iter()
                    .map(|(place, moment)| (place, Purpose::Getenv(moment))),
            );
        }
        let needs_entry =
            |place: &Place, purpose: &Purpose| *purpose == Purpose::Events && needs_frame(place);
        let mut armed = self.catalog.add(module, places, needs_entry);
        armed
            .iter_mut()
            .for_each(|armed| armed.internal = !self.has_events(armed.site));
        armed.into()
    }

    fn has_events(&self, site: SiteId) -> bool {
        self.catalog
            .places(site)
            .iter()
            .any(|(_, purpose)| *purpose == Purpose::Events)
    }

    fn is_stored(&self, site: SiteId) -> bool {
        let is_getenv = |(_, purpose): &(Place, Purpose)| matches!(purpose, Purpose::Getenv(_));
        self.catalog.serves_others(site) || !self.catalog.places(site).iter().all(is_getenv)
    }

    fn moment(&self, site: SiteId) -> Option<Moment> {
        self.catalog
            .places(site)
            .iter()
            .find_map(|&(_, purpose)| match purpose {
                Purpose::Getenv(moment) => Some(moment),
                _ => None,
            })
    }

    fn planned(&mut self, site: SiteId) -> Planned {
        let (mut plan, mut variables, mut entry_slot) = (Plan::default(), Vec::new(), None);
        if let Some(depth) = self
            .options
            .selection
            .vars
            .depth()
            .filter(|_| self.is_stored(site))
        {
            let is_entry = self.catalog.shape(site).entry;
            let module = self.catalog.module(site);
            if is_entry {
                entry_slot = self
                    .planner
                    .entry_slot(module, self.catalog.addr(site), &mut plan);
            }
            for (place, _) in self
                .catalog
                .places(site)
                .iter()
                .filter(|(_, purpose)| *purpose == Purpose::Events)
            {
                variables.push(self.planner.variables(
                    module,
                    place,
                    group_at(place),
                    depth,
                    &mut plan,
                ));
            }
        }
        let stored = plan.slots.len();
        plan.slots.extend(self.moment(site).map(Moment::slot));
        Planned {
            plan,
            variables,
            entry_slot,
            stored,
        }
    }

    fn define(&mut self, id: SiteId) {
        let Planned {
            plan,
            variables,
            entry_slot,
            stored,
        } = self.planned(id);
        let mut site = self.catalog.describe(id);
        let mut purposes = self.catalog.places(id).iter().map(|(_, purpose)| purpose);
        site.probes
            .retain(|_| purposes.next() == Some(&Purpose::Events));
        site.probes
            .iter_mut()
            .zip(variables)
            .for_each(|(probe, variables)| probe.variables = variables);
        site.slots = plan.slots[..stored].iter().map(|slot| slot.key).collect();
        site.entry_slot = entry_slot;
        self.symbols.wanted |= stored > 0;
        self.store_symbols();
        self.writer
            .define_site(id, &site, self.planner.types(), self.moment(id).is_some());
    }

    /// A site's first hit, or any hit in `getenv`.
    #[cold]
    fn unusual_hit(&mut self, task: TaskId, hit: RawHit) {
        if self.is_stored(hit.site) {
            if !self.writer.is_defined(hit.site) {
                self.define(hit.site);
            }
            self.writer.hit(task, hit);
        }
        if let Some(input) = self
            .moment(hit.site)
            .and_then(|moment| self.getenv.hit(task, moment, hit.capture))
        {
            self.writer.note(task, 0, Note::Input(input));
        }
    }

    fn store_symbols(&mut self) {
        if !self.symbols.wanted {
            return;
        }
        for module in self.symbols.waiting.drain(..) {
            let symbols = module.symbols();
            if let Some(left) = self
                .symbols
                .allowance
                .checked_sub(symbols.len() as u64 * SYMBOL_BYTES)
            {
                self.symbols.allowance = left;
                let (path, build_id) = (module.path().to_string_lossy(), probe::build_id(&module));
                self.writer
                    .define_symbols(&path, build_id.as_deref(), symbols);
            }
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
fn exits(module: &Module, places: &[Place]) -> Vec<Place> {
    let bodies: BTreeSet<_> = places
        .iter()
        .filter(|place| needs_frame(place))
        .map(|place| probe::body(module, place))
        .collect();
    let symbols = bodies.into_iter().filter_map(|body| module.symbol_at(body));
    let places = symbols.flat_map(|symbol| module.symbol_places(symbol));
    places
        .filter(|place| matches!(place.kind, PlaceKind::Return { .. }))
        .collect()
}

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
            ..Needs::default()
        }
    }

    fn sites(&mut self, process: &Process, module: &Arc<Module>, _bias: LoadBias) -> Arc<[Armed]> {
        if self.symbols.seen.insert(Arc::as_ptr(module) as usize) {
            self.symbols.waiting.push(module.clone());
        }
        let choice = self.selector.choose(process, module);
        if let Some(armed) = self.armed.get(&choice) {
            return armed.clone();
        }
        let armed = self.arm(module, &choice);
        self.armed.insert(choice, armed.clone());
        armed
    }

    fn plan(&mut self, site: SiteId) -> Arc<Plan> {
        let plan = self.planned(site).plan;
        if plan.slots.is_empty() {
            self.empty_plan.clone()
        } else {
            Arc::new(plan)
        }
    }

    fn hits(&mut self, task: TaskId, mut batch: Batch<'_>) {
        while let Some(hit) = self.writer.append(task, &mut batch) {
            if !self.catalog.contains(hit.site) {
                return self.writer.note(
                    task,
                    0,
                    Note::Gap {
                        lost: 0,
                        reason: OVERWRITTEN.into(),
                    },
                );
            }
            self.unusual_hit(task, hit);
        }
        if !batch.words.is_empty() {
            self.writer.note(
                task,
                0,
                Note::Gap {
                    lost: 0,
                    reason: OVERWRITTEN.into(),
                },
            );
        }
    }

    fn note(&mut self, task: TaskId, nanos: u64, note: Note) {
        match note {
            Note::Begin { pid, birth, .. } if birth != Birth::Thread => drop(self.pids.insert(pid)),
            _ => {}
        }
        self.writer.note(task, nanos, note);
    }

    fn tick(&mut self, nanos: u64) -> Option<u64> {
        if nanos >= self.next_flush {
            self.flush();
            self.next_flush = nanos + FLUSH_NANOS;
        }
        Some(self.next_flush)
    }

    fn is_done(&self) -> bool {
        self.writer.sink.is_closed() || self.writer.hits() > self.options.max_hits
    }
}
