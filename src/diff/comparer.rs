//! One pass over two traces: each pair of tasks is aligned, and what differs goes into the ledger.

use super::Options;
use super::align::{
    Aligner, Asked, At, BAD, GOOD, Keyed, Lane, Outcome, Pair, Parting, Visitor, Walker, is_thread,
};
use super::context::Circumstances;
use super::ledger::{Filed, Ledger, Sighting};
use super::noise::Runs;
use super::noise::calibration::{Kinds, Unstable};
use super::observe::flow::Apart;
use super::observe::inputs::Inputs;
use super::observe::values::{Clues, Here, Spaces, Tracker};
use super::report::model::{FindingKind, Noise, RowPosition};
use super::source;
use super::walk::{AlignedRow, Watcher};
use crate::trace::Task;
use crate::trace::context::Kind;
use crate::trace::note::Ending;
use std::time::Instant;

/// Reading the clock at every row would double the cost of most.
const ROWS_BETWEEN_LOOKS: u64 = 1024;

pub struct Comparer<'a, 't> {
    keyed: &'t Keyed<'t>,
    runs: Runs<'t>,
    /// By run and key, whether the run has that statement.
    reached: [Vec<bool>; 2],
    pub ledger: Ledger<'a>,
    tracker: Tracker<'t>,
    clues: Clues<'t>,
    pub inputs: Inputs<'t>,
    spaces: Spaces<'t>,
    apart: Option<Apart>,
    lane: Lane,
    /// Both runs ran signal handlers in the current pair of tasks.
    both_handle: bool,
    pub events: [u64; 2],
    /// Events that a gap in the other run left without a counterpart.
    pub unknown: u64,
    watcher: Option<Watcher<'a>>,
    /// The watcher has seen enough of the current pair.
    is_dismissed: bool,
    started: Instant,
    /// The bound in the options was reached.
    pub is_stopped: bool,
}

impl<'a, 't> Comparer<'a, 't> {
    pub fn run(
        keyed: &'t Keyed<'t>,
        pairs: &[Pair<'t>],
        options: &'a Options,
        unstable: Option<&'a Unstable>,
        watcher: Option<Watcher<'a>>,
    ) -> Comparer<'a, 't> {
        let reached = keyed.sides.each_ref().map(|spots| {
            let mut reached = vec![false; keyed.keys];
            spots
                .all()
                .iter()
                .for_each(|spot| reached[spot.key as usize] = true);
            reached
        });
        let mut comparer = Comparer {
            keyed,
            runs: Runs::new(keyed.sides.each_ref().map(|spots| spots.trace), pairs),
            reached,
            ledger: Ledger::new(options, unstable, Circumstances::new(pairs)),
            tracker: Tracker::default(),
            clues: Clues::default(),
            inputs: Inputs::default(),
            spaces: Spaces::default(),
            apart: None,
            lane: Lane::Main,
            both_handle: false,
            events: [0; 2],
            unknown: 0,
            watcher,
            is_dismissed: false,
            started: Instant::now(),
            is_stopped: false,
        };
        for (index, pair) in pairs.iter().enumerate() {
            (comparer.ledger.position, comparer.is_dismissed) = (
                RowPosition {
                    pair: index,
                    row: 0,
                },
                false,
            );
            (comparer.ledger.latest, comparer.clues.random) = ((0, 0), None);
            comparer.ledger.task.clone_from(&pair.label);
            match pair.tasks {
                [Some(good), Some(bad)] => comparer.compare_tasks([good, bad]),
                _ => comparer.unpaired(pair, pair.parent.map(|parent| &pairs[parent])),
            }
            if comparer.is_stopped {
                break;
            }
        }
        if !options.no_mask {
            comparer
                .ledger
                .count(Noise::Pointer, comparer.tracker.addresses);
            if unstable.is_some() {
                comparer.ledger.review(comparer.are_twins(pairs));
            }
        }
        comparer
    }

    /// Whether nothing that the runs were given or told differs, and they end alike.
    fn are_twins(&self, pairs: &[Pair]) -> bool {
        let Ledger {
            circumstances,
            entries,
            ..
        } = &self.ledger;
        self.keyed
            .sides
            .iter()
            .all(|spots| spots.trace.service().inputs)
            && self.keyed.builds.are_same()
            && circumstances
                .entries
                .iter()
                .all(|entry| entry.difference.kind == Kind::Fd && !entry.read)
            && entries
                .iter()
                .all(|entry| entry.finding.kind != FindingKind::Input)
            && pairs
                .iter()
                .all(|pair| pair.tasks[GOOD].map(Task::ending) == pair.tasks[BAD].map(Task::ending))
    }

    fn compare_tasks(&mut self, tasks: [&'t Task; 2]) {
        self.spaces
            .enter(self.keyed.sides.each_ref().map(|spots| spots.trace), tasks);
        let mut threads = self.keyed.sides[GOOD].trace.process_of(tasks[GOOD]);
        self.ledger.has_threads = threads.nth(1).is_some();
        let handlers = self.align(tasks, Lane::Main);
        if handlers.contains(&true) {
            self.both_handle = handlers == [true; 2];
            self.align(tasks, Lane::Handlers);
        }
        self.inputs.finish(&mut self.ledger);
    }

    /// Returns whether each ran signal handlers.
    fn align(&mut self, tasks: [&'t Task; 2], lane: Lane) -> [bool; 2] {
        self.lane = lane;
        self.tracker.begin_tasks();
        std::thread::scope(|scope| {
            let mut aligner = Aligner::new(
                [GOOD, BAD].map(|side| Walker::new(&self.keyed.sides[side], tasks[side], lane)),
            );
            aligner
                .walkers
                .iter_mut()
                .for_each(|walker| walker.read_ahead(scope));
            aligner.run(self);
            self.meet(&aligner.walkers);
            self.clues.parting = None;
            aligner.walkers.map(|walker| walker.ran_handlers)
        })
    }

    /// The descendants of a task without a counterpart are no further news.
    fn unpaired(&mut self, pair: &Pair<'t>, parent: Option<&Pair>) {
        let side = if pair.tasks[GOOD].is_some() {
            GOOD
        } else {
            BAD
        };
        let task = pair.tasks[side].expect("a pair has a task");
        let mut walker = Walker::new(&self.keyed.sides[side], task, Lane::Main);
        walker.skip();
        // The other run may have started it after its trace was cut, or after it was let go.
        let was_let_go =
            parent.and_then(|parent| parent.tasks[1 - side]?.ending()) == Some(Ending::Detached);
        let is_unknown = was_let_go || self.keyed.sides[1 - side].trace.cut().is_some();
        let is_descendant = parent.is_some_and(|parent| parent.tasks.iter().any(Option::is_none));
        if !is_descendant && !is_unknown {
            self.file_unpaired(&walker, side);
        }
        while !matches!(walker.at, At::End) && !self.is_stopped {
            if walker.event().is_some() {
                self.show(
                    [GOOD, BAD].map(|it| (it == side).then_some(&walker)),
                    is_unknown,
                );
            }
            walker.skip();
        }
    }

    fn file_unpaired(&mut self, walker: &Walker<'t>, side: usize) {
        let noun = if is_thread(walker.task()) {
            "thread"
        } else {
            "process"
        };
        let mut steps = [(); 2].map(|()| format!("has no such {noun}"));
        steps[side] = format!("starts this {noun}");
        let first = walker.event().map(|event| event.spot);
        let (stack, name) = (first.as_slice(), noun.to_owned());
        let sighting = Sighting {
            kind: FindingKind::Flow,
            stack,
            bad_line: None,
            variable: None,
            name,
            kinds: Kinds::OTHER,
            reveals: None,
        };
        match self.ledger.file(sighting, walker.nanos().saturating_mul(2)) {
            Filed::New(id) => {
                self.ledger.describe(id, steps, None, Vec::new());
                self.ledger.entries[id].lasting = true;
            }
            Filed::Unstable => self
                .ledger
                .put_aside(Noise::Unstable, first, None, || steps),
            Filed::Again(_) | Filed::Dropped => {}
        }
    }

    fn meet(&mut self, walkers: &[Walker<'t>; 2]) {
        if let Some(mut apart) = self.apart.take() {
            (0..2).for_each(|side| apart.note_writes(&walkers[side], side, &mut self.clues));
            self.clues.parting = Some(apart.status);
            apart.end(walkers, &mut self.ledger);
        }
    }

    /// Ends a row.
    #[inline(always)]
    fn show(&mut self, walkers: [Option<&Walker<'t>>; 2], unknown: bool) {
        if let Some(watcher) = self.watcher.as_mut().filter(|_| !self.is_dismissed) {
            self.is_dismissed = watcher(&AlignedRow::new(
                walkers,
                unknown,
                &self.runs,
                &self.tracker,
                &self.ledger,
            ))
            .is_break();
        }
        (0..2).for_each(|side| self.events[side] += u64::from(walkers[side].is_some()));
        self.ledger.position.row += 1;
        if self.ledger.position.row.is_multiple_of(ROWS_BETWEEN_LOOKS) {
            self.look_at_bound();
        }
    }

    #[inline(never)]
    fn look_at_bound(&mut self) {
        if let Some(bound) = self.ledger.options.bound {
            self.is_stopped |= self.started.elapsed() >= bound.time || (bound.is_interrupted)();
        }
    }
}

impl<'t> Visitor<'t> for Comparer<'_, 't> {
    #[inline]
    fn both(&mut self, walkers: &[Walker<'t>; 2]) {
        let (Some(good), Some(bad)) = (walkers[GOOD].event(), walkers[BAD].event()) else {
            return;
        };
        if self.apart.is_some() {
            self.meet(walkers);
        }
        if self.inputs.has_failures() {
            self.inputs.file_failures(&mut self.ledger);
        }
        self.inputs.is_in_gap = false;
        let here = Here {
            walkers,
            events: [good, bad],
            runs: &self.runs,
        };
        self.tracker
            .step(&here, &mut self.spaces, &mut self.clues, &mut self.ledger);
        self.clues.parting = None;
        self.show([Some(&walkers[GOOD]), Some(&walkers[BAD])], false);
    }

    fn part(&mut self, walkers: &[Walker<'t>; 2], parting: Parting) {
        // Finding where the runs meet again may have read far ahead.
        self.look_at_bound();
        self.inputs.file_failures(&mut self.ledger);
        self.clues.writers.clear();
        self.clues.writers.shrink_to(32);
        let starts_handler = walkers
            .iter()
            .all(|walker| walker.event().is_none_or(|event| event.kept == 0));
        let is_surplus = parting.outcome == Outcome::Apart && parting.lengths.contains(&0);
        if self.lane == Lane::Handlers && self.both_handle && starts_handler && is_surplus {
            return self.ledger.count(Noise::Scheduling, 1);
        }
        self.apart = Some(Apart::begin(
            walkers,
            parting,
            &self.tracker,
            &self.clues,
            &mut self.ledger,
        ));
    }

    fn alone(&mut self, walkers: &[Walker<'t>; 2], side: usize, unknown: bool) {
        let Some(event) = walkers[side].event() else {
            return;
        };
        if let Some(apart) = &mut self.apart {
            let is_unique = !self.reached[1 - side][event.spot.key as usize];
            apart.pass(
                &walkers[side],
                side,
                is_unique,
                &mut self.clues,
                &mut self.ledger,
            );
        }
        // After extra turns of a loop the run is back in frames that stand for those it left.
        if side == GOOD && !self.apart.as_ref().is_some_and(|apart| apart.has_slipped) {
            self.tracker.close_frames(event.kept);
        }
        self.unknown += u64::from(unknown);
        self.show(
            [GOOD, BAD].map(|it| (it == side).then_some(&walkers[side])),
            unknown,
        );
    }

    fn gap(&mut self, walkers: &[Walker<'t>; 2]) {
        self.meet(walkers);
        self.clues.parting = None;
        self.tracker.close_frames(0);
        self.inputs.is_in_gap = true;
    }

    fn asked(&mut self, side: usize, asked: Asked<'t>) {
        if asked.input.call.name() == "getrandom"
            || asked.input.call.name() == "read"
                && asked.input.is_volatile()
                && asked.input.name.ends_with(b"random")
        {
            // `malloc` asks for eight bytes the first time that it is called.
            let is_plain = asked.input.call.name() == "read" || asked.input.result != 8;
            self.clues.random = Some((self.ledger.position.row, asked.depth, is_plain));
        }
        let line = asked
            .stack
            .first()
            .and_then(|spot| spot.probe.text.as_deref());
        if let Some(id) = self.inputs.add(side, asked, &self.runs, &mut self.ledger) {
            self.clues.assigned.extend(
                line.into_iter()
                    .flat_map(source::assigned)
                    .map(|name| (name, id)),
            );
        }
    }

    fn is_done(&self) -> bool {
        self.is_dismissed || self.is_stopped
    }
}
