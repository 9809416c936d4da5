//! Plans, captures and prints from arbitrary debug info, and prints from arbitrary stored types.

use super::plan::{MAX_CAPTURE_BYTES, Op, Plan};
use super::value::capture;
use super::{Captured, Depth, Group, Machine, Planner, Type, Types, ValueTexts, Variable};
use crate::arch::Reg;
use crate::base::LoadBias;
use crate::dwarf::{Loader, Search};
use std::io::Write;

/// What a trace holds of one hit.
type StoredHit = (Vec<Type>, Vec<Variable>, Vec<u64>);

/// `data` is an ELF file, or a `StoredHit` in JSON.
pub fn fuzz(data: &[u8]) {
    if data.starts_with(b"\x7fELF") {
        return drop(capture_everything(data));
    }
    if let Ok((all, variables, words)) = serde_json::from_slice::<StoredHit>(data) {
        let mut types = Types::default();
        for ty in all {
            types.push(ty);
        }
        ValueTexts::default().join(&variables, &types, &Slots(capture::slots(&words).collect()));
    }
}

/// Runs the plan of every statement on a made-up thread, and returns the hit that emitted most.
fn capture_everything(elf: &[u8]) -> Option<StoredHit> {
    let mut file = tempfile::NamedTempFile::new().ok()?;
    file.write_all(elf).ok()?;
    let module = Loader::new(Search::default()).open(file.path()).ok()?;
    let mut planner = Planner::default();
    let mut largest = (Vec::new(), Vec::new());
    for (index, place) in module.statements(&[], &[]).ok()?.iter().enumerate() {
        let mut plan = Plan::default();
        let mut words = Vec::new();
        let depth = [Depth::Flat, Depth::Deep, Depth::Raw][index % 3];
        let variables = planner.variables(&module, place, Group::Vars, depth, &mut plan);
        planner.listing(&module, place);
        planner.entry_slot(&module, place.addr, &mut plan);
        plan.run(&MadeUpThread, LoadBias(0), &[], &mut words);
        let slots: Vec<_> = capture::slots(&words).collect();
        assert_eq!(slots.len(), plan.slots.len());
        assert!(words.len() * 8 <= plan.max_bytes() && plan.max_bytes() <= MAX_CAPTURE_BYTES);
        for slot in &plan.slots {
            assert_opens_unconditionally(&slot.ops);
        }
        ValueTexts::default().join(&variables, planner.types(), &Slots(slots));
        if words.len() > largest.1.len() {
            largest = (variables, words);
        }
    }
    Some((planner.types().all().to_vec(), largest.0, largest.1))
}

fn assert_opens_unconditionally(ops: &[Op]) {
    let first = ops
        .iter()
        .position(|op| op.max_bytes() > 0)
        .expect("every slot emits");
    for op in &ops[..first] {
        let passes = matches!(op, Op::Jump { to } | Op::JumpIf { to, .. } if to.0 as usize > first);
        assert!(!passes && !matches!(op, Op::Repeat { .. }), "{ops:?}");
    }
}

struct Slots<'a>(Vec<&'a [u64]>);

impl Captured for Slots<'_> {
    fn slot(&self, index: usize) -> &[u64] {
        self.0.get(index).copied().unwrap_or_default()
    }

    fn entry_slot(&self) -> Option<&[u64]> {
        self.0.last().copied()
    }

    fn symbol(&self, _: u64) -> Option<(&str, u64)> {
        None
    }
}

/// A thread with one mapping, whose words are small numbers and pointers back into it.
struct MadeUpThread;

impl MadeUpThread {
    const MAPPED: std::ops::Range<u64> = 0x10000..0x20000;

    fn word(seed: u64) -> u64 {
        let mixed = seed.wrapping_mul(capture::DIGEST_MULTIPLIER) >> 32;
        if mixed.is_multiple_of(3) {
            mixed % 5
        } else {
            MadeUpThread::MAPPED.start + mixed % 0x2000 * 8
        }
    }
}

impl Machine for MadeUpThread {
    fn register(&self, reg: Reg) -> u64 {
        MadeUpThread::MAPPED.start + 0x8000 + u64::from(reg.0) * 8
    }

    fn vector(&self, index: u8) -> Option<[u8; 16]> {
        Some([index; 16])
    }

    fn thread_pointer(&self) -> u64 {
        MadeUpThread::MAPPED.end
    }

    fn read(&self, addr: u64, into: &mut [u8]) -> Option<()> {
        if addr < MadeUpThread::MAPPED.start
            || addr.checked_add(into.len() as u64)? > MadeUpThread::MAPPED.end
        {
            return None;
        }
        for (byte, at) in into.iter_mut().zip(addr..) {
            *byte = (MadeUpThread::word(at / 8) >> (at % 8 * 8)) as u8;
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::vars::fuzz;
    use object::{Object, ObjectSection};
    use proptest::prelude::*;
    use proptest::sample::{Index, select};
    use proptest::test_runner::{Config, RngSeed, TestRunner};

    fn runner(cases: u32) -> TestRunner {
        let cases = std::env::var("PROPTEST_CASES").map_or(cases, |cases| cases.parse().unwrap());
        TestRunner::new(Config {
            cases,
            rng_seed: RngSeed::Fixed(6),
            failure_persistence: None,
            ..Config::default()
        })
    }

    fn built(compiler: &str, flag: &str, source: &str) -> Vec<u8> {
        let (folder, fixtures) = (
            tempfile::tempdir().unwrap(),
            concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/values"),
        );
        let output = folder.path().join("program");
        let mut command = std::process::Command::new(compiler);
        assert!(
            command
                .args(["-g", "-w", flag, source, "-o"])
                .arg(&output)
                .current_dir(fixtures)
                .status()
                .unwrap()
                .success()
        );
        std::fs::read(output).unwrap()
    }

    #[test]
    fn damaged_debug_info_gives_sound_plans() {
        for elf in [
            built("gcc", "-O0", "types.c"),
            built("gcc", "-O2", "optimised.c"),
        ] {
            let file = object::File::parse(&*elf).unwrap();
            let sections = [".debug_info", ".debug_loclists"]
                .into_iter()
                .filter_map(|name| file.section_by_name(name)?.file_range());
            let offsets: Vec<usize> = sections
                .flat_map(|(start, len)| start as usize..(start + len) as usize)
                .collect();
            let edits = proptest::collection::vec((select(offsets), any::<u8>()), 1..6);
            let survives = |edits: Vec<(usize, u8)>| {
                let mut damaged = elf.clone();
                for (at, byte) in edits {
                    damaged[at] = byte;
                }
                fuzz(&damaged);
                Ok(())
            };
            runner(40).run(&edits, survives).unwrap();
        }
    }

    #[test]
    fn damaged_types_and_captures_still_print() {
        let stored = capture_everything(&built("g++", "-std=c++17", "garbage.cc")).unwrap();
        let text = serde_json::to_string(&stored).unwrap();
        let (types, variables, _): StoredHit = serde_json::from_str(&text).unwrap();
        assert!(types.iter().any(Type::is_container) && !variables.is_empty());
        let numbers: Vec<_> = regex::Regex::new(r"[:,\[](\d+)")
            .unwrap()
            .captures_iter(&text)
            .map(|found| found.get(1).unwrap().range())
            .collect();
        let number = prop_oneof![
            0..types.len() as u64,
            Just(255),
            Just(u64::from(u32::MAX)),
            Just(u64::MAX),
            any::<u64>()
        ];
        let survives = |edits: Vec<(Index, u64)>| {
            let edits: std::collections::BTreeMap<_, _> = edits
                .into_iter()
                .map(|(at, number)| (at.index(numbers.len()), number))
                .collect();
            let mut damaged = text.clone();
            for (at, number) in edits.into_iter().rev() {
                damaged.replace_range(numbers[at].clone(), &number.to_string());
            }
            fuzz(damaged.as_bytes());
            Ok(())
        };
        runner(300)
            .run(
                &proptest::collection::vec((any::<Index>(), number), 1..6),
                survives,
            )
            .unwrap();
    }
}
