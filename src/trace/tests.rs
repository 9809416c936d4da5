//! What is written must be read back, and what is damaged must do no harm.

use super::note::{Birth, Note};
use super::raw::{Batch, STAMP, SiteId, TaskId, Timebase};
use super::*;
use crate::vars::Captured;
use crate::vars::capture::{ChunkKind, Header};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use std::path::Path;

const MAIN: TaskId = Synthetic::MAIN;

fn slot(words: &[u64]) -> Vec<u64> {
    [
        &[Header::new(ChunkKind::Memory, 0x1000, 8 * words.len() as u16, true).0],
        words,
    ]
    .concat()
}

fn read(bytes: &[u8]) -> Trace {
    Trace::read(bytes, Path::new("test")).unwrap()
}

/// For each item of a task, `line@depth` if a probe fires, or a gap.
fn story(trace: &Trace, task: TaskId) -> String {
    let (mut stream, mut words) = (trace.stream(trace.task(task).unwrap()), Vec::new());
    while let Some(item) = stream.next() {
        match item {
            StreamItem::Hit(hit) => words.extend(
                hit.probes()
                    .map(|(_, probe)| format!("{}@{}", probe.line, hit.step.depth)),
            ),
            StreamItem::Note(Note::Gap { lost, .. }) => words.push(format!("gap:{lost}")),
            StreamItem::Note(_) => {}
        }
    }
    words.join(" ")
}

/// Lines 10 to 13 are one function, 20 to 23 the next, and so on; the id of a site is its line.
fn with_lines(budget: u64) -> Synthetic {
    let mut trace = Synthetic::with_budget(budget);
    for line in 0..50 {
        trace.site(Synthetic::statement("f", line / 10 * 10, line));
    }
    trace
}

fn walk(trace: &mut Synthetic, task: TaskId, steps: &[(u32, u32)]) {
    for &(line, depth) in steps {
        trace.hit(task, SiteId(line), depth, &[]);
    }
}

fn signal() -> Note {
    Note::Signal {
        number: 10,
        pc: 0,
        fault_addr: None,
        handled: true,
    }
}

#[test]
fn calls_recursion_tail_calls_and_jumps_give_their_depths() {
    let mut trace = with_lines(u64::MAX);
    // The addresses of the deepest frames wrap below zero.
    walk(
        &mut trace,
        MAIN,
        &[
            (10, 1),
            (20, 2),
            (20, 60),
            (20, 70),
            (31, 70),
            (21, 60),
            (11, 1),
            (20, 2),
            (20, 2),
        ],
    );
    assert_eq!(
        story(&trace.finish(), MAIN),
        "10@1 20@2 20@3 20@4 31@4 21@3 11@1 20@2 20@2"
    );
}

#[test]
fn a_handler_on_a_higher_stack_closes_nothing_until_it_jumps_out() {
    let mut trace = with_lines(u64::MAX);
    walk(&mut trace, MAIN, &[(10, 5), (20, 6)]);
    trace.note(MAIN, signal());
    walk(&mut trace, MAIN, &[(30, 0), (40, 1)]);
    trace.note(MAIN, Note::SignalReturn);
    walk(&mut trace, MAIN, &[(21, 6)]);
    trace.note(MAIN, signal());
    walk(&mut trace, MAIN, &[(30, 0), (11, 5), (40, 5)]);
    assert_eq!(
        story(&trace.finish(), MAIN),
        "10@1 20@2 30@3 40@4 21@2 30@3 11@1 40@1"
    );
}

#[test]
fn a_coroutine_has_the_same_depths_wherever_its_stack_lies() {
    // In units of 64 bytes under the first frame: within that frame, far below it, and far above
    // it.
    for stack in [200, 1 << 22, 60 << 20] {
        let mut trace = with_lines(u64::MAX);
        walk(
            &mut trace,
            MAIN,
            &[(10, 0), (20, stack), (30, stack + 1), (11, 0)],
        );
        walk(&mut trace, MAIN, &[(31, stack + 1), (21, stack), (12, 0)]);
        assert_eq!(
            story(&trace.finish(), MAIN),
            "10@1 20@2 30@3 11@1 31@3 21@2 12@1"
        );
    }
}

#[test]
fn a_frame_that_has_returned_holds_no_later_call() {
    let mut trace = with_lines(u64::MAX);
    let exit = trace.site(Site {
        exit: true,
        probes: Vec::new(),
        ..Synthetic::statement("f", 10, 12)
    });
    walk(&mut trace, MAIN, &[(10, 1), (exit.0, 1), (20, 4)]);
    assert_eq!(story(&trace.finish(), MAIN), "10@1 20@1");
}

#[test]
fn a_guard_looks_at_its_own_frame_even_across_a_fork() {
    let mut trace = with_lines(u64::MAX);
    let mut guarded = Synthetic::statement("f", 10, 11);
    guarded.probes[0].quiet_after = vec![SiteId(11), SiteId(13)];
    let guarded = trace.site(guarded).0;
    walk(&mut trace, MAIN, &[(10, 1), (11, 1), (20, 2)]);
    let child = trace.begin(Some(MAIN), Birth::Fork, 101);
    walk(&mut trace, MAIN, &[(12, 1), (guarded, 1)]);
    walk(&mut trace, child, &[(21, 2), (guarded, 1), (12, 1)]);
    let trace = trace.finish();
    assert_eq!(
        [story(&trace, MAIN), story(&trace, child)],
        ["10@1 11@1 20@2 12@1 11@1", "21@2 12@1"]
    );
}

#[test]
fn each_frame_keeps_its_own_entry_values() {
    let mut trace = Synthetic::new();
    let entry = trace.site(Site {
        slots: vec![1],
        entry_slot: Some(0),
        ..Synthetic::statement("f", 10, 10)
    });
    let later = trace.site(Synthetic::statement("f", 10, 11));
    trace.hit(MAIN, entry, 1, &slot(&[7]));
    trace.hit(MAIN, entry, 2, &slot(&[8]));
    walk(
        &mut trace,
        MAIN,
        &[(later.0, 2), (later.0, 1), (later.0, 0)],
    );
    let trace = trace.finish();
    let (mut stream, mut seen) = (trace.stream(&trace.tasks()[0]), Vec::new());
    while let Some(item) = stream.next() {
        if let StreamItem::Hit(hit) = item {
            seen.push(hit.entry_slot().map(|words| words[1]));
        }
    }
    assert_eq!(seen, [Some(7), Some(8), Some(8), Some(7), None]);
}

#[test]
fn tasks_merge_by_their_stamps() {
    let mut trace = with_lines(u64::MAX);
    let thread = trace.begin(Some(MAIN), Birth::Thread, 100);
    walk(&mut trace, MAIN, &[(1, 1), (2, 1), (3, 1), (4, 1)]);
    for (task, stamps) in [
        (MAIN, [(5000, 1), (8000, 4)]),
        (thread, [(6000, 2), (7000, 3)]),
    ] {
        let words = stamps
            .map(|(nanos, line)| [STAMP.into(), nanos, SiteId(line).tag(false).into()])
            .concat();
        let timebase = Timebase {
            origin: 0,
            nanos_per_tick: 1 << 32,
        };
        assert!(
            trace
                .writer
                .append(
                    task,
                    &mut Batch {
                        words: &words,
                        timebase
                    }
                )
                .is_none()
        );
    }
    let trace = trace.finish();
    let (mut merged, mut order) = (trace.merged(trace.tasks()), Vec::new());
    while let Some((stream, item)) = merged.next() {
        if let (StreamItem::Hit(hit), 5000..) = (item, stream.nanos()) {
            order.push((stream.nanos(), hit.site.probes[0].line));
        }
    }
    assert_eq!(order, [(5000, 1), (6000, 2), (7000, 3), (8000, 4)]);
}

/// Two tasks, and values that do not compress.
fn long_run() -> Synthetic {
    let mut trace = Synthetic::with_budget(4096);
    let site = trace.site(Site {
        slots: vec![1],
        ..Synthetic::statement("f", 10, 11)
    });
    let thread = trace.begin(Some(MAIN), Birth::Thread, 100);
    for (task, iterations) in [(thread, 100), (MAIN, 1000u64)] {
        for count in 0..iterations {
            let scrambled = count.pow(2).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            trace.hit(task, site, 1, &slot(&[count, scrambled]));
        }
        trace.note(task, signal());
        trace.exit(task, 0);
    }
    trace
}

#[test]
fn dropped_blocks_are_counted_and_their_facts_kept() {
    let bytes = long_run().into_bytes(SizeLimit::Last(4096));
    let trace = read(&bytes);
    assert!(bytes.len() <= 4096 && trace.cut().is_none());
    assert_eq!(story(&trace, TaskId(1)), "gap:100");
    let main = story(&trace, MAIN);
    assert_eq!(
        main.split(' ').next(),
        Some(&*format!("gap:{}", 1000 - main.matches("11@1").count()))
    );
    assert!(trace.tasks().iter().all(|task| task.ending().is_some()));
}

#[test]
fn a_file_cut_anywhere_gives_a_start_of_the_run_and_a_gap() {
    let bytes = long_run().into_bytes(SizeLimit::First(u64::MAX));
    let mut longest = 0;
    for len in (16..bytes.len() - 200).step_by(97) {
        let trace = read(&bytes[..len]);
        assert!(trace.cut().is_some());
        if trace.task(MAIN).is_some() {
            let main = story(&trace, MAIN);
            let is_whole = main.matches("11@1").count() == 1000;
            assert!(
                main.matches("11@1").count() >= longest
                    && (is_whole || main.matches("gap").count() == 1),
                "{main}"
            );
            longest = main.matches("11@1").count();
        }
    }
    assert!(longest > 900);
}

fn seeded() -> ProptestConfig {
    ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        cases: 100,
        ..ProptestConfig::default()
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn hits_come_back_as_written_from_any_position(
        hits in prop::collection::vec(
            (0..2u32, 0..300u32, prop_oneof![0..3u32, 0..60_000_000u32], 0..70usize, prop_oneof![0..2u64, any::<u64>()]),
            1..300,
        ),
    ) {
        let mut trace = Synthetic::with_budget(8000);
        trace.begin(Some(MAIN), Birth::Thread, 100);
        for line in 0..300 {
            trace.site(Site { slots: (0..u64::from(line) % 11).map(|key| key % 9).collect(), ..Synthetic::statement("f", 0, line) });
        }
        let mut expected = [Vec::new(), Vec::new()];
        for (task, line, depth, len, word) in hits {
            let slots: Vec<_> = (0..line as usize % 11).map(|n| slot(&[vec![5; len * (n % 2)], vec![word]].concat())).collect();
            trace.hit(TaskId(task), SiteId(line), depth, &slots.concat());
            expected[task as usize].push((line, 0x1000u32.wrapping_sub(depth * 64), slots));
        }
        let trace = trace.finish();
        for (task, expected) in trace.tasks().iter().zip(expected) {
            let (mut stream, mut clones, mut last) = (trace.stream(task), Vec::new(), std::collections::HashMap::new());
            stream.next();
            for (line, frame, slots) in &expected {
                let (id, step) = loop {
                    let before = stream.clone();
                    if let StreamItem::Hit(hit) = stream.next().unwrap() {
                        clones.push(before);
                        break (hit.id, hit.step);
                    }
                };
                let hit = stream.hit_at(id, step);
                prop_assert_eq!((hit.site.probes[0].line, hit.stack().last().unwrap().address), (*line, *frame));
                for (index, words) in slots.iter().enumerate() {
                    prop_assert_eq!(hit.words(index), words);
                    prop_assert!(last.insert(hit.site.slots[index], words) == Some(words) || hit.changed(index));
                }
            }
            for (mut stream, (line, ..)) in clones.into_iter().zip(&expected).step_by(7) {
                stream.unload();
                prop_assert!(stream.reload().is_none());
                prop_assert!(matches!(stream.next(), Some(StreamItem::Hit(hit)) if hit.site.probes[0].line == *line));
            }
        }
    }

    #[test]
    fn the_writers_checkpoints_are_those_that_reading_gives(
        steps in prop::collection::vec((0..2u32, 0..51u32, 0..4u32), 20..200),
    ) {
        let mut trace = with_lines(8000);
        let guarded = &mut Synthetic::statement("f", 10, 13);
        guarded.probes[0].quiet_after = vec![SiteId(11), SiteId(12)];
        trace.site(guarded.clone());
        trace.begin(Some(MAIN), Birth::Thread, 100);
        for (count, &(task, site, depth)) in steps.iter().cycle().take(40_000).enumerate() {
            trace.hit(TaskId(task), SiteId(site), depth, &[]);
            if count % 3001 == 0 {
                trace.note(TaskId(task), signal());
            }
        }
        let trace = trace.finish();
        let mut compared = 0;
        for task in trace.tasks() {
            let mut stream = trace.stream(task);
            for stored in &task.checkpoints {
                while stream.finished_block() != Some(stored.block) {
                    prop_assert!(stream.next().is_some());
                }
                let read = stream.checkpoint(stored.block, stored.sites);
                prop_assert_eq!(serde_json::json!(read), serde_json::json!(stored));
                compared += 1;
            }
        }
        prop_assert!(compared >= 4);
    }

    #[test]
    fn a_mutated_index_never_panics(edits in prop::collection::vec(any::<(usize, u8)>(), 1..6)) {
        let mut trace = with_lines(8000);
        for count in 0..13_000 {
            trace.hit(MAIN, SiteId(10 + count % 37), count % 5, &[]);
        }
        let mut bytes = super::fuzz::unpacked(&trace.into_bytes(SizeLimit::First(u64::MAX)));
        let mut digits = Vec::new();
        for start in memchr::memmem::find_iter(&bytes, b"\"in_gap\"") {
            let around = start - 60..bytes.len().min(start + 600);
            digits.extend(around.filter(|&at| bytes[at].is_ascii_digit()));
        }
        for (at, byte) in edits {
            bytes[digits[at % digits.len()]] = b'0' + byte % 10;
            super::fuzz::fuzz(&bytes);
        }
    }

    #[test]
    fn a_mutated_trace_never_panics(edits in prop::collection::vec(any::<(usize, u8)>(), 1..6)) {
        let mut bytes = super::fuzz::unpacked(include_bytes!("../../tests/fixtures/record/format-1.trace"));
        for (at, byte) in edits {
            let at = at % bytes.len();
            bytes[at] = if bytes[at].is_ascii_digit() { b'0' + byte % 10 } else { byte };
            super::fuzz::fuzz(&bytes);
        }
    }
}
