//! One pass over two traces: each pair of tasks is aligned, and what differs goes into the ledger.
//!
//! A *row* is a pair of events, or one event without a counterpart. Rows are numbered within each
//! pair of tasks, and the observers tell by those numbers what came before what.

use super::addresses::AddressSpaces;
use super::align::{
    Aligner, Alignment, AlignmentPass, AlignmentVisitor, Divergence, KeyedTraces, PlacedInput,
    Rejoining, TaskPair, TaskWalker, WalkerAt, is_thread,
};
use super::context::ContextDifferences;
use super::finding::Occurrence;
use super::ledger::{Filed, Ledger, LedgerContents};
use super::noise::calibration::Instability;
use super::noise::facts::RunFacts;
use super::observe::flow::OpenDivergence;
use super::observe::inputs::InputMatcher;
use super::observe::values::{PairedEvents, Provenance, ValueTracker};
use super::options::Options;
use super::report::model::{FindingKind, Noise};
use super::row::{AlignedRow, RowVisitor};
use crate::base::{Pair, Side};
use crate::trace::RecordedTask;
use crate::trace::context::ContextKind;
use crate::trace::note::Ending;
use std::time::Instant;

/// Reading the clock at every row would double the cost of most.
const ROWS_BETWEEN_CLOCK_READS: u64 = 1024;

/// The result of a pass.
pub struct TraceComparison {
    pub ledger: LedgerContents,
    pub events: Pair<u64>,
    /// Events that a gap in the other run left without a counterpart.
    pub unknown_events: u64,
    /// One run asked so many more questions than the other that not all were compared.
    pub has_dropped_inputs: bool,
    /// The bound in the options was reached.
    pub is_stopped: bool,
}

/// Who is told of a pass as it goes, apart from its ledger.
#[derive(Default)]
pub struct Onlookers<'a> {
    pub row_visitor: Option<RowVisitor<'a>>,
    pub alignment: Option<&'a mut Alignment>,
}

pub struct Comparer<'a, 't> {
    keyed: &'t KeyedTraces<'t>,
    facts: RunFacts<'t>,
    /// By key, whether the run ever reaches that statement.
    reached: Pair<Vec<bool>>,
    ledger: Ledger<'a>,
    values: ValueTracker<'t>,
    provenance: Provenance<'t>,
    inputs: InputMatcher<'t>,
    spaces: AddressSpaces<'t>,
    /// Set while the runs are apart.
    divergence: Option<OpenDivergence>,
    /// Signal handlers are being aligned, and both tasks ran some.
    is_comparing_handlers: bool,
    events: Pair<u64>,
    unknown_events: u64,
    onlookers: Onlookers<'a>,
    /// The row visitor has seen enough of the current pair of tasks.
    skips_tasks: bool,
    started: Instant,
    is_stopped: bool,
}

impl<'a, 't> Comparer<'a, 't> {
    /// `instability` is `None` if the runs are of one side, and are compared to learn it.
    pub fn run(
        keyed: &'t KeyedTraces<'t>,
        pairs: &[TaskPair<'t>],
        options: &'a Options,
        instability: Option<&'a Instability>,
        onlookers: Onlookers<'a>,
    ) -> TraceComparison {
        let reached = keyed.sides.each_ref().map(|side| {
            let mut reached = vec![false; keyed.key_count];
            for probe in side.probes().iter().filter(|it| !it.is_left_out) {
                reached[probe.key as usize] = true;
            }
            reached
        });
        let mut comparer = Comparer {
            keyed,
            facts: RunFacts::new(keyed.traces(), pairs),
            reached,
            ledger: Ledger::new(options, instability, ContextDifferences::new(pairs)),
            values: ValueTracker::default(),
            provenance: Provenance::default(),
            inputs: InputMatcher::default(),
            spaces: AddressSpaces::default(),
            divergence: None,
            is_comparing_handlers: false,
            events: Pair::default(),
            unknown_events: 0,
            onlookers,
            skips_tasks: false,
            started: Instant::now(),
            is_stopped: false,
        };
        for index in 0..pairs.len() {
            comparer.compare_pair(pairs, index);
            if comparer.is_stopped {
                break;
            }
        }
        if !options.no_mask {
            let address_changes = comparer.values.address_changes();
            comparer.ledger.count(Noise::Pointer, address_changes);
            if instability.is_some() {
                comparer.ledger.review(comparer.have_same_inputs(pairs));
            }
        }
        TraceComparison {
            ledger: comparer.ledger.into_contents(),
            events: comparer.events,
            unknown_events: comparer.unknown_events,
            has_dropped_inputs: comparer.inputs.has_overflowed(),
            is_stopped: comparer.is_stopped,
        }
    }

    /// Whether nothing that the runs were given or told differs, and they end alike.
    fn have_same_inputs(&self, pairs: &[TaskPair]) -> bool {
        let were_watched = self.keyed.traces().all(|trace| trace.service().inputs);
        // A descriptor that is never used does not count, since two runs mostly write to two files.
        let mut context = self.ledger.context().entries.iter();
        let were_given_same =
            context.all(|entry| entry.item.kind() == ContextKind::Fd && !entry.read);
        let mut findings = self.ledger.findings().iter();
        let were_told_same = findings.all(|draft| draft.finding.kind != FindingKind::Input);
        let end_alike = pairs.iter().all(|pair| {
            let endings = pair.tasks.map(|task| task.map(RecordedTask::ending));
            endings.good == endings.bad
        });
        were_watched
            && self.ledger.options().calls.is_none()
            && self.keyed.builds.are_same()
            && were_given_same
            && were_told_same
            && end_alike
    }

    fn compare_pair(&mut self, pairs: &[TaskPair<'t>], index: usize) {
        let pair = &pairs[index];
        let traces = self.keyed.traces();
        let has_threads =
            (pair.tasks.good).is_some_and(|task| traces.good.process_of(task).nth(1).is_some());
        self.ledger.begin_tasks(index, &pair.label, has_threads);
        self.provenance.begin_tasks();
        self.skips_tasks = false;
        let Some(tasks) = pair.tasks.transpose() else {
            return self.pass_unpaired_task(pair, pair.parent.map(|parent| &pairs[parent]));
        };
        self.spaces.enter(traces, tasks);
        self.is_comparing_handlers = false;
        let ran_handlers = self.align(tasks, AlignmentPass::Main);
        if ran_handlers.good || ran_handlers.bad {
            self.is_comparing_handlers = ran_handlers.good && ran_handlers.bad;
            self.align(tasks, AlignmentPass::SignalHandlers);
        }
        self.inputs.finish_tasks(&mut self.ledger);
        if let Some(alignment) = &mut self.onlookers.alignment {
            alignment.finish_tasks(tasks.map(|task| task.id));
        }
    }

    /// Returns whether each task ran signal handlers.
    fn align(&mut self, tasks: Pair<&'t RecordedTask>, pass: AlignmentPass) -> Pair<bool> {
        self.values.begin_tasks();
        self.note_parting();
        let keyed = self.keyed;
        std::thread::scope(|scope| {
            let walkers = Pair::of(|side| TaskWalker::new(&keyed.sides[side], tasks[side], pass));
            let mut aligner = Aligner::new(walkers);
            for walker in aligner.walkers.iter_mut() {
                walker.read_ahead(scope);
            }
            aligner.run(self);
            self.end_divergence(&aligner.walkers);
            self.provenance.just_rejoined = None;
            aligner.walkers.map(|walker| walker.has_run_handlers)
        })
    }

    fn pass_unpaired_task(&mut self, pair: &TaskPair<'t>, parent: Option<&TaskPair>) {
        let side = match pair.tasks.good {
            Some(_) => Side::Good,
            None => Side::Bad,
        };
        let task = pair.tasks[side].expect("a pair has a task");
        let mut walker = TaskWalker::new(&self.keyed.sides[side], task, AlignmentPass::Main);
        walker.skip();
        // The other run may have started it after its trace was cut, or after we had detached.
        let other_parent = parent.and_then(|parent| parent.tasks[side.other()]);
        let was_detached = other_parent.and_then(RecordedTask::ending) == Some(Ending::Detached);
        let is_unknown = was_detached || self.keyed.traces()[side.other()].cut().is_some();
        // The descendants of a task without a counterpart are no further news.
        let is_descendant = parent.is_some_and(|parent| parent.tasks.any(Option::is_none));
        if !is_descendant && !is_unknown {
            self.file_unpaired_task(&walker, side);
        }
        while !matches!(walker.at, WalkerAt::End) && !self.is_stopped {
            if walker.event().is_some() {
                self.end_row(Pair::seen_from(side, Some(&walker), None), is_unknown);
            }
            walker.skip();
        }
    }

    /// `walker` is at the task's first event.
    fn file_unpaired_task(&mut self, walker: &TaskWalker<'t>, side: Side) {
        let noun = if is_thread(walker.task()) {
            "thread"
        } else {
            "process"
        };
        let actions = Pair::seen_from(
            side,
            format!("starts this {noun}"),
            format!("has no such {noun}"),
        );
        let first = walker.event().map(|event| event.probe);
        let occurrence = Occurrence {
            name: noun.to_owned(),
            events: Pair::seen_from(side, walker.position(), None),
            ..Occurrence::of_flow(first.as_slice())
        };
        match self
            .ledger
            .file(occurrence, walker.nanos().saturating_mul(2))
        {
            Filed::New(id) => {
                self.ledger.complete(id, actions.into());
                self.ledger.mark_lasting(id);
            }
            Filed::Unstable => self
                .ledger
                .set_aside(Noise::Unstable, first, None, || actions),
            Filed::Again(_) | Filed::Dropped => {}
        }
    }

    fn note_parting(&mut self) {
        if let Some(alignment) = &mut self.onlookers.alignment {
            alignment.part();
        }
    }

    fn end_divergence(&mut self, walkers: &Pair<TaskWalker<'t>>) {
        if let Some(divergence) = self.divergence.take() {
            divergence.end(walkers, &mut self.provenance, &mut self.ledger);
        }
    }

    #[inline(always)]
    fn end_row(&mut self, walkers: Pair<Option<&TaskWalker<'t>>>, is_unknown: bool) {
        if let Some(visit) = &mut self.onlookers.row_visitor
            && !self.skips_tasks
        {
            let row = AlignedRow::new(walkers, is_unknown, &self.facts, &self.values, &self.ledger);
            self.skips_tasks = visit(&row).is_break();
        }
        self.events.good += u64::from(walkers.good.is_some());
        self.events.bad += u64::from(walkers.bad.is_some());
        self.ledger.next_row();
        if self
            .ledger
            .position()
            .row
            .is_multiple_of(ROWS_BETWEEN_CLOCK_READS)
        {
            self.check_bound();
        }
    }

    #[inline(never)]
    fn check_bound(&mut self) {
        if let Some(bound) = self.ledger.options().bound {
            self.is_stopped |= self.started.elapsed() >= bound.time || (bound.is_interrupted)();
        }
    }
}

impl<'t> AlignmentVisitor<'t> for Comparer<'_, 't> {
    #[inline]
    fn paired(&mut self, walkers: &Pair<TaskWalker<'t>>) {
        let (Some(good), Some(bad)) = (walkers.good.event(), walkers.bad.event()) else {
            return;
        };
        if self.divergence.is_some() {
            self.end_divergence(walkers);
        }
        if let Some(alignment) = &mut self.onlookers.alignment {
            alignment.add(Pair::new(good.index, bad.index));
        }
        self.inputs.reach_paired_events(&mut self.ledger);
        let here = PairedEvents {
            walkers,
            events: Pair::new(good, bad),
            facts: &self.facts,
        };
        self.values.compare(
            &here,
            &mut self.spaces,
            &mut self.provenance,
            &mut self.ledger,
        );
        self.provenance.just_rejoined = None;
        self.end_row(walkers.each_ref().map(Some), false);
    }

    fn diverged(&mut self, walkers: &Pair<TaskWalker<'t>>, divergence: Divergence) {
        // Finding where the runs rejoin may have read far ahead.
        self.check_bound();
        self.inputs.file_failures(&mut self.ledger);
        self.provenance.begin_divergence();
        // How many signals of a timer arrive, for one, depends on timing alone.
        let starts_handler =
            walkers.all(|walker| walker.event().is_none_or(|event| event.kept == 0));
        let is_surplus =
            divergence.rejoining == Rejoining::Never && divergence.lengths.any(|&len| len == 0);
        let masks = !self.ledger.options().no_mask;
        if masks && self.is_comparing_handlers && starts_handler && is_surplus {
            return self.ledger.count(Noise::Scheduling, 1);
        }
        self.divergence = Some(OpenDivergence::begin(
            walkers,
            divergence,
            &self.values,
            &self.provenance,
            &mut self.ledger,
        ));
    }

    fn unpaired(&mut self, walkers: &Pair<TaskWalker<'t>>, side: Side, is_unknown: bool) {
        let walker = &walkers[side];
        let Some(event) = walker.event() else {
            return;
        };
        let mut is_insertion = false;
        if let Some(divergence) = &mut self.divergence {
            let is_unique = !self.reached[side.other()][event.probe.key as usize];
            divergence.pass(
                walker,
                side,
                is_unique,
                &mut self.provenance,
                &mut self.ledger,
            );
            is_insertion = divergence.is_insertion();
        }
        // After extra iterations of a loop, the run is back in frames that stand for those it left.
        if side == Side::Good && !is_insertion {
            self.values.close_frames(event.kept);
        }
        self.unknown_events += u64::from(is_unknown);
        self.note_parting();
        self.end_row(Pair::seen_from(side, Some(walker), None), is_unknown);
    }

    fn gap(&mut self, walkers: &Pair<TaskWalker<'t>>) {
        self.end_divergence(walkers);
        self.provenance.just_rejoined = None;
        self.values.close_frames(0);
        self.inputs.begin_gap();
    }

    fn input(&mut self, side: Side, input: PlacedInput<'t>) {
        self.provenance
            .note_input(&input, self.ledger.position().row);
        let line = input.stack.first().and_then(|probe| probe.source());
        let finding = self.inputs.add(side, input, &self.facts, &mut self.ledger);
        if let (Some(finding), Some(line)) = (finding, line) {
            self.provenance.note_assignments(line, finding, &[]);
        }
    }

    fn is_done(&self) -> bool {
        self.skips_tasks || self.is_stopped
    }
}
