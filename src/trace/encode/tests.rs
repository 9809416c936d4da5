//! Whatever mix of whole captures and changes is written, the same captures are read back.

use crate::trace::note::Birth;
use crate::trace::raw::{Batch, SiteId, TaskId, Timebase};
use crate::trace::shadow::{
    Cell, ChangeBatch, Mirror, SHADOW_BYTES, ShadowLayout, abandoned_changes, change_tag,
};
use crate::trace::{Site, StreamItem, Synthetic};
use crate::vars::capture::{ChunkKind, Header};
use crate::vars::plan::{Address, Op, Plan, Slot};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const SITES: u32 = 6;
/// More than a byte has bits for.
const SLOTS: usize = 10;
/// Longer than one edit can pass over.
const LONGEST_SLOT: usize = 70;

/// The sites share their keys. A variable is a register at some of them and memory at others, and the largest
/// have so few cells that they take turns in them.
fn plan_of(site: u32) -> Plan {
    let mut slots = Vec::new();
    for position in 0..SLOTS as u32 {
        let bytes = |max| Op::EmitBytes {
            from: Address::at(0),
            len: 0.into(),
            max,
        };
        let (key, ops) = match (site + position) % 3 {
            _ if position == 0 => (100 + site, vec![bytes(8184); 5]),
            0 => (position % 7, vec![Op::EmitValue(0.into())]),
            _ => (position % 7, vec![bytes(8 * LONGEST_SLOT as u16)]),
        };
        slots.push(Slot {
            key: key.into(),
            ops,
        });
    }
    Plan { slots }
}

/// Most seeds give the same slot, or one that differs from that in a word or two.
fn slot_for(cell: Cell, seed: u8) -> Vec<u64> {
    if cell.holds_one_value() {
        return vec![
            Header::new(ChunkKind::Value, 0, 8, true).0,
            u64::from(seed / 128),
        ];
    }
    let mut data = vec![
        7;
        if seed < 240 {
            LONGEST_SLOT
        } else {
            usize::from(seed - 240)
        }
    ];
    for (bit, at) in [(1, 0), (2, 1), (4, LONGEST_SLOT - 1)] {
        if seed > 128 && seed & bit != 0 && at < data.len() {
            data[at] = u64::from(seed) << (seed % 57);
        }
    }
    let header = Header::new(
        ChunkKind::Memory,
        u64::from(seed / 200),
        8 * data.len() as u16,
        true,
    );
    [vec![header.0], data].concat()
}

/// The records that a stub writes. As for a string, it puts a slot's header after its data.
fn stub_records(site: u32, cells: &[Cell], slots: &[Vec<u64>], shadow: &mut [u64]) -> Vec<u64> {
    let mut records = vec![u64::from(SiteId(site).tag(false))];
    for (cell, slot) in cells.iter().zip(slots) {
        let mut words: Vec<_> = (Cell::FIRST_CHUNK_WORD..)
            .zip(slot.iter().copied())
            .collect();
        words.rotate_left(1);
        words.push((Cell::LENGTH_WORD, 8 * slot.len() as u64));
        if cell.holds_one_value() {
            words.truncate(1);
        }
        for (word, value) in words {
            if std::mem::replace(&mut shadow[cell.start as usize + word], value) != value {
                let head = u64::from(cell.start) << 32 | u64::from(change_tag(8 * word as i32));
                records.extend([head, value]);
            }
        }
    }
    records
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 40, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn changes_and_whole_captures_of_two_tasks_are_read_back(
        hits in prop::collection::vec((0..12u8, 0..SITES, 0..10u8, any::<[u8; SLOTS]>()), 1..300),
        budget in prop::sample::select(vec![20_000, u64::MAX]),
    ) {
        let mut trace = Synthetic::with_budget(budget);
        trace.begin(Some(Synthetic::MAIN), Birth::Thread, 100);
        let mut layout = ShadowLayout::default();
        for site in 0..SITES {
            let plan = plan_of(site);
            layout.assign(SiteId(site), &plan).unwrap();
            let slots = plan.slots.iter().map(|slot| slot.key).collect();
            let defined = Site { slots, ..Synthetic::statement("f", 100, site) };
            trace.writer.define_site(SiteId(site), &defined, &trace.types, false);
        }
        let mut threads = [(); 2].map(|()| (vec![0; SHADOW_BYTES / 8], Mirror::default(), Vec::new()));
        for (turn, site, kind, seeds) in hits {
            let task = TaskId(u32::from(turn == 0));
            let (shadow, mirror, written) = &mut threads[task.0 as usize];
            let cells = layout.cells(SiteId(site));
            let slots: Vec<_> = cells.iter().zip(seeds).map(|(&cell, seed)| slot_for(cell, seed)).collect();
            if kind == 0 {
                trace.hit(task, SiteId(site), 1, &slots.concat());
            } else {
                let words = &stub_records(site, cells, &slots, shadow);
                if kind == 1 {
                    mirror.mend(&abandoned_changes(words, shadow, &layout), &layout);
                    continue;
                }
                let timebase = Timebase { origin: 0, nanos_per_tick: 1 };
                let mut batch = ChangeBatch::new(Batch { words, timebase }, &layout, mirror);
                trace.writer.append_changes(task, &mut batch);
                prop_assert!(batch.words.is_empty());
            }
            written.push(slots);
        }

        let trace = trace.finish();
        for (id, (_, _, written)) in (0..).zip(threads) {
            let mut stream = trace.stream(trace.task(TaskId(id)).unwrap());
            let mut read = Vec::new();
            while let Some(item) = stream.next() {
                if let StreamItem::Hit(hit) = item {
                    read.push((0..SLOTS).map(|slot| hit.words(slot).to_vec()).collect::<Vec<_>>());
                }
            }
            prop_assert!(read == written);
        }
    }
}
