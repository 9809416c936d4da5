//! BTF, the kernel's description of its own types: where the fields that we read lie in this very kernel.

use std::{fs, io};

const MAGIC_AND_VERSION: u32 = 0x0001_eb9f;
const HEADER_WORDS: usize = 6;
const INT: u32 = 1;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const FUNC: u32 = 12;
const FUNC_PROTO: u32 = 13;
/// Of unnamed structures within each other.
const MAX_DEPTH: usize = 8;

/// The type that `own_types` gives to every function of ours.
pub const FUNCTION_TYPE: u32 = 3;

/// Offsets in bytes. Those without a prefix are in `task_struct`.
#[derive(Clone, Copy)]
pub struct Layout {
    pub group_leader: i32,
    pub thread_pid: i32,
    pub exit_code: i32,
    pub fs_base: i32,
    pub pid_level: i32,
    pub pid_numbers: i32,
}

impl Layout {
    pub fn of_this_kernel() -> io::Result<Layout> {
        Layout::parse(&fs::read("/sys/kernel/btf/vmlinux")?)
            .ok_or(io::ErrorKind::InvalidData.into())
    }

    fn parse(bytes: &[u8]) -> Option<Layout> {
        let types = Types::parse(bytes)?;
        let task = |field| types.offset("task_struct", field);
        Some(Layout {
            group_leader: task("group_leader")?,
            thread_pid: task("thread_pid")?,
            exit_code: task("exit_code")?,
            fs_base: task("thread")?.checked_add(types.offset("thread_struct", "fsbase")?)?,
            pid_level: types.offset("pid", "level")?,
            pid_numbers: types.offset("pid", "numbers")?,
        })
    }
}

type Word = [u8; 4];

struct Types<'a> {
    /// By id, which counts from 1. Each has a name, a kind and a count, a size, and then what its kind brings.
    types: Vec<&'a [Word]>,
    strings: &'a [u8],
}

fn word(words: &[Word], index: usize) -> Option<u32> {
    words.get(index).copied().map(u32::from_le_bytes)
}

fn kind(words: &[Word]) -> Option<u32> {
    Some(word(words, 1)? >> 24 & 0x1f)
}

impl<'a> Types<'a> {
    fn parse(bytes: &'a [u8]) -> Option<Types<'a>> {
        let header = bytes.as_chunks().0;
        word(header, 0).filter(|first| first & 0xff_ffff == MAGIC_AND_VERSION)?;
        let body = bytes.get(word(header, 1)? as usize..)?;
        let section = |at| {
            body.get(word(header, at)? as usize..)?
                .get(..word(header, at + 1)? as usize)
        };
        let (mut rest, mut types) = (section(2)?.as_chunks().0, Vec::new());
        while let Some(info) = word(rest, 1) {
            let count = info as usize & 0xffff;
            let extra = match kind(rest)? {
                INT | 14 | 17 => 1,
                3 => 3,
                STRUCT | UNION | 15 | 19 => 3 * count,
                6 | FUNC_PROTO => 2 * count,
                2 | 7..=FUNC | 16 | 18 => 0,
                // A kind of the future has an unknown length. What we need comes early.
                _ => break,
            };
            types.push(rest.split_off(..3 + extra)?);
        }
        Some(Types {
            types,
            strings: section(4)?,
        })
    }

    fn is_named(&self, words: &[Word], name: &str) -> bool {
        let text = word(words, 0).and_then(|at| self.strings.get(at as usize..));
        text.and_then(|text| text.strip_prefix(name.as_bytes()))
            .is_some_and(|rest| rest.first() == Some(&0))
    }

    fn offset(&self, structure: &str, field: &str) -> Option<i32> {
        let found = self
            .types
            .iter()
            .find(|words| kind(words) == Some(STRUCT) && self.is_named(words, structure))?;
        let mut open = vec![(*found, 0u32, 0)];
        // Bounded, since a damaged structure could hold itself many times over.
        for _ in 0..self.types.len() {
            let (words, base, depth) = open.pop()?;
            for member in words[3..].chunks_exact(3) {
                let bits = base.checked_add(word(member, 2)? & 0xff_ffff)?;
                if self.is_named(member, field) {
                    return Some((bits / 8) as i32);
                }
                let inner = (word(member, 1)? as usize)
                    .checked_sub(1)
                    .and_then(|index| self.types.get(index));
                let inner = inner.filter(|inner| {
                    matches!(kind(inner), Some(STRUCT | UNION)) && depth < MAX_DEPTH
                });
                open.extend(
                    inner
                        .filter(|_| self.is_named(member, ""))
                        .map(|inner| (*inner, bits, depth + 1)),
                );
            }
        }
        None
    }
}

/// The least that lets a program have callbacks: `int`, `int ()`, and a static function of that type.
pub fn own_types() -> Vec<u8> {
    const STRINGS: &[u8] = b"\0int\0stepdiff\0";
    let types = [
        1,
        INT << 24,
        4,
        32,
        0,
        FUNC_PROTO << 24,
        1,
        5,
        FUNC << 24,
        2,
    ];
    let length = size_of_val(&types) as u32;
    let header: [u32; HEADER_WORDS] = [
        MAGIC_AND_VERSION,
        4 * HEADER_WORDS as u32,
        0,
        length,
        length,
        STRINGS.len() as u32,
    ];
    header
        .into_iter()
        .chain(types)
        .flat_map(u32::to_le_bytes)
        .chain(STRINGS.iter().copied())
        .collect()
}

#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    let _ = Layout::parse(data);
    let _ = Types::parse(data).map(|types| types.offset("s", "x"));
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    /// `struct s { int a; struct { int a; int x; }; }`
    fn sample() -> Vec<u8> {
        let strings = b"\0s\0a\0x\0";
        let outer = [1, STRUCT << 24 | 2, 12, 3, 1, 0, 0, 3, 32];
        let inner = [0, STRUCT << 24 | 2, 8, 3, 1, 0, 5, 1, 32];
        let words = [
            &[MAGIC_AND_VERSION, 24, 0, 88, 88, 7, 0, INT << 24, 4, 32][..],
            &outer,
            &inner,
        ]
        .concat();
        words
            .into_iter()
            .flat_map(u32::to_le_bytes)
            .chain(*strings)
            .collect()
    }

    #[test]
    fn a_field_is_found_inside_an_unnamed_structure() {
        assert_eq!(Types::parse(&sample()).unwrap().offset("s", "x"), Some(8));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]
        #[test]
        fn damaged_types_cause_no_panic(changes in vec((0..sample().len(), any::<u8>()), 1..6)) {
            let mut bytes = sample();
            changes.into_iter().for_each(|(at, byte)| bytes[at] = byte);
            fuzz(&bytes);
        }
    }
}
