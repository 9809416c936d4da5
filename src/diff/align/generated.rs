//! Tests the aligner on random structured programs, whose interpreter knows which events truly
//! pair.

use super::*;
use crate::base::{LinkAddr, Pair, Side};
use crate::diff::{Options, Report, compare};
use crate::trace::note::Note;
use crate::trace::raw::SiteId;
use crate::trace::{Synthetic, Trace};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rustc_hash::{FxHashMap, FxHashSet};
use std::ops::Range;
use xxhash_rust::xxh3::xxh3_64_with_seed;

const FUNCTIONS: usize = 3;
const MAX_DEPTH: u32 = 4;

#[derive(Clone, Debug)]
enum RandomStatement {
    Plain,
    Call(usize),
    If(Vec<RandomStatement>, Vec<RandomStatement>),
    While(Vec<RandomStatement>),
    Break,
    Continue,
    Return,
}

impl RandomStatement {
    fn lines(&self) -> u32 {
        let lines =
            |block: &[RandomStatement]| block.iter().map(RandomStatement::lines).sum::<u32>();
        match self {
            RandomStatement::If(then, otherwise) => 1 + lines(then) + lines(otherwise),
            RandomStatement::While(body) => 1 + lines(body),
            _ => 1,
        }
    }
}

fn program() -> impl Strategy<Value = Vec<Vec<RandomStatement>>> {
    let leaf = prop_oneof![
        6 => Just(RandomStatement::Plain),
        3 => (0..FUNCTIONS).prop_map(RandomStatement::Call),
        1 => prop_oneof![Just(RandomStatement::Break), Just(RandomStatement::Continue), Just(RandomStatement::Return)],
    ];
    let statement = leaf.prop_recursive(3, 16, 3, |inner| {
        let block = || prop::collection::vec(inner.clone(), 0..4);
        prop_oneof![
            (block(), block()).prop_map(|(a, b)| RandomStatement::If(a, b)),
            block().prop_map(RandomStatement::While)
        ]
    });
    prop::collection::vec(prop::collection::vec(statement, 1..5), FUNCTIONS)
}

/// How a run is made and recorded.
#[derive(Clone, Default)]
struct RunSetting {
    seed: u64,
    /// One decision in this many goes its own way; none if 0.
    mutation: u64,
    /// It is another build, in which each function has moved down by this many lines.
    moved: u32,
    lost: Range<usize>,
}

/// An index is a digest of the calls, iterations and line that lead to an event. Events with equal
/// ones truly pair.
struct RandomInterpreter<'a> {
    program: &'a [Vec<RandomStatement>],
    setting: &'a RunSetting,
    trace: Synthetic,
    sites: FxHashMap<u32, SiteId>,
    indexes: Vec<u64>,
    hits: usize,
}

#[derive(Clone)]
struct InterpreterFrame {
    function: usize,
    depth: u32,
    index: u64,
    loops: Vec<LinkAddr>,
}

fn mix(index: u64, part: u64) -> u64 {
    xxh3_64_with_seed(&part.to_le_bytes(), index)
}

impl RandomInterpreter<'_> {
    fn call(&mut self, function: usize, depth: u32, index: u64) {
        let (frame, first) = (
            InterpreterFrame {
                function,
                depth,
                index,
                loops: Vec::new(),
            },
            1000 * (function as u32 + 1),
        );
        self.hit(&frame, first);
        self.block(&self.program[function], first + 1, &frame);
    }

    /// Returns the jump that ended the block early.
    fn block(
        &mut self,
        block: &[RandomStatement],
        mut line: u32,
        frame: &InterpreterFrame,
    ) -> Option<RandomStatement> {
        for statement in block {
            let jump = match statement {
                RandomStatement::While(body) => self.repeat(body, line, frame),
                _ => self.step(statement, line, frame),
            };
            if jump.is_some() {
                return jump;
            }
            line += statement.lines();
        }
        None
    }

    fn step(
        &mut self,
        statement: &RandomStatement,
        line: u32,
        frame: &InterpreterFrame,
    ) -> Option<RandomStatement> {
        let index = self.hit(frame, line);
        match statement {
            RandomStatement::Call(function)
                if frame.depth < MAX_DEPTH && !index.is_multiple_of(3) =>
            {
                self.call(*function, frame.depth + 1, index)
            }
            RandomStatement::If(then, _) if self.decide(index).is_multiple_of(2) => {
                return self.block(then, line + 1, frame);
            }
            RandomStatement::If(then, otherwise) => {
                return self.block(
                    otherwise,
                    line + 1 + then.iter().map(RandomStatement::lines).sum::<u32>(),
                    frame,
                );
            }
            RandomStatement::Break | RandomStatement::Continue | RandomStatement::Return => {
                return Some(statement.clone());
            }
            _ => {}
        }
        None
    }

    fn repeat(
        &mut self,
        body: &[RandomStatement],
        line: u32,
        frame: &InterpreterFrame,
    ) -> Option<RandomStatement> {
        let start = mix(frame.index, line.into());
        let mut inside = frame.clone();
        inside.loops.push(LinkAddr(line.into()));
        for iteration in 0.. {
            inside.index = mix(start, iteration);
            self.hit(&inside, line);
            if iteration == self.decide(start) % 4 {
                break;
            }
            match self.block(body, line + 1, &inside) {
                Some(RandomStatement::Break) => break,
                Some(RandomStatement::Return) => return Some(RandomStatement::Return),
                _ => {}
            }
        }
        None
    }

    fn decide(&self, index: u64) -> u64 {
        let RunSetting { seed, mutation, .. } = *self.setting;
        mix(
            index,
            if mutation > 0 && mix(index, seed).is_multiple_of(mutation) {
                !seed
            } else {
                0
            },
        )
    }

    fn hit(&mut self, frame: &InterpreterFrame, line: u32) -> u64 {
        let (index, RunSetting { moved, lost, .. }) = (mix(frame.index, line.into()), self.setting);
        let site = *self.sites.entry(line).or_insert_with(|| {
            let mut site = Synthetic::statement(
                &format!("f{}", frame.function),
                line / 1000 * 1000 + moved,
                line + moved,
            );
            site.probes[0].text = Some(format!("statement {line};").into());
            (site.build_id, site.loops) = (Some(moved.to_string().into()), frame.loops.clone());
            self.trace.site(site)
        });
        if self.hits == lost.start && !lost.is_empty() {
            self.trace.note(
                Synthetic::MAIN,
                Note::Gap {
                    lost: lost.len() as u64,
                    reason: "a full buffer".into(),
                },
            );
        }
        if !lost.contains(&self.hits) {
            self.trace.hit(Synthetic::MAIN, site, frame.depth, &[]);
            self.indexes.push(index);
        }
        self.hits += 1;
        index
    }
}

fn run(program: &[Vec<RandomStatement>], setting: &RunSetting) -> (Trace, Vec<u64>) {
    let (trace, sites, indexes) = (Synthetic::new(), FxHashMap::default(), Vec::new());
    let mut interpreter = RandomInterpreter {
        program,
        setting,
        trace,
        sites,
        indexes,
        hits: 0,
    };
    interpreter.call(0, 1, 0);
    interpreter.trace.exit(Synthetic::MAIN, 0);
    (interpreter.trace.finish(), interpreter.indexes)
}

/// The numbers of the events that pair.
#[derive(Default)]
struct PairCollector {
    found: Vec<[usize; 2]>,
    next: Pair<usize>,
}

impl<'t> AlignmentVisitor<'t> for PairCollector {
    fn paired(&mut self, _: &Pair<TaskWalker<'t>>) {
        self.found.push([self.next.good, self.next.bad]);
        self.next = self.next.map(|number| number + 1);
    }
    fn diverged(&mut self, _: &Pair<TaskWalker<'t>>, _: Divergence) {}
    fn unpaired(&mut self, _: &Pair<TaskWalker<'t>>, side: Side, _: bool) {
        self.next[side] += 1;
    }
    fn gap(&mut self, _: &Pair<TaskWalker<'t>>) {}
    fn input(&mut self, _: Side, _: PlacedInput<'t>) {}
}

fn aligned([good, bad]: [&Trace; 2], looks_for_insertions: bool) -> Vec<[usize; 2]> {
    let keyed = KeyedTraces::new(Pair::new(good, bad));
    let sides = keyed.sides.each_ref();
    let walkers = sides.map(|it| TaskWalker::new(it, &it.trace.tasks()[0], AlignmentPass::Main));
    let mut aligner = Aligner::new(walkers);
    aligner.looks_for_insertions = looks_for_insertions;
    let mut pairs = PairCollector::default();
    aligner.run(&mut pairs);
    pairs.found
}

fn true_pairs(good: &[u64], bad: &[u64]) -> Vec<[usize; 2]> {
    let in_bad: FxHashMap<u64, usize> = bad
        .iter()
        .enumerate()
        .map(|(number, &index)| (index, number))
        .collect();
    good.iter()
        .enumerate()
        .filter_map(|(number, index)| Some([number, *in_bad.get(index)?]))
        .collect()
}

fn report(good: &Trace, bad: &Trace) -> Report {
    compare(good, bad, &[], &[], &Options::default())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_aligner_finds_the_true_pairs(program in program(), seed: u64, mutation in 1..8u64, moved in prop_oneof![Just(0), Just(7)]) {
        let (good, good_indexes) = run(&program, &RunSetting::default());
        let (bad, bad_indexes) = run(&program, &RunSetting { seed, mutation, moved, ..RunSetting::default() });
        prop_assert_eq!(aligned([&good, &bad], false), true_pairs(&good_indexes, &bad_indexes));
        prop_assert_eq!(report(&good, &bad).diverged, good_indexes != bad_indexes);
    }

    #[test]
    fn a_trace_against_itself_is_empty(program in program(), seed: u64) {
        let (trace, indexes) = run(&program, &RunSetting { seed, mutation: 1, ..RunSetting::default() });
        let report = report(&trace, &trace);
        prop_assert!(!report.diverged && report.findings.is_empty() && report.caveats.is_empty());
        prop_assert_eq!(report.bad.events, indexes.len() as u64);
    }

    #[test]
    fn swapping_the_runs_mirrors_the_result(program in program(), seed: u64, mutation in 1..8u64) {
        let (good, _) = run(&program, &RunSetting::default());
        let (bad, _) = run(&program, &RunSetting { seed, mutation, ..RunSetting::default() });
        let mirrored: Vec<_> = aligned([&bad, &good], true).into_iter().map(|[bad, good]| [good, bad]).collect();
        prop_assert_eq!(aligned([&good, &bad], true), mirrored);
        let there = report(&good, &bad).findings.into_iter().map(|it| (it.location, it.count, it.good, it.bad));
        let back = report(&bad, &good).findings.into_iter().map(|it| (it.location, it.count, it.bad, it.good));
        prop_assert_eq!(there.collect::<FxHashSet<_>>(), back.collect::<FxHashSet<_>>());
    }

    #[test]
    fn a_gap_is_never_a_difference(program in program(), start in 1..40usize, len in 1..30usize) {
        let (whole, indexes) = run(&program, &RunSetting::default());
        let lost = start.min(indexes.len())..(start + len).min(indexes.len());
        let (holed, holed_indexes) = run(&program, &RunSetting { lost, ..RunSetting::default() });
        prop_assert!(!report(&whole, &holed).diverged && !report(&holed, &whole).diverged);
        prop_assert_eq!(aligned([&whole, &holed], true), true_pairs(&indexes, &holed_indexes));
    }
}
