//! BTF, the kernel's description of its own types: where the fields that we read lie.

use crate::arch::uprobe_state::KERNEL_THREAD_POINTER_FIELD;
use std::{fs, io};

const MAGIC_AND_VERSION: u32 = 0x0001_eb9f;
const HEADER_WORDS: usize = 6;
/// How deep we look into unnamed structures and unions within each other.
const MAX_DEPTH: usize = 8;

// The kinds of type, as in `linux/btf.h`.
const INT: u32 = 1;
const POINTER: u32 = 2;
const ARRAY: u32 = 3;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const ENUM: u32 = 6;
const FORWARD: u32 = 7;
const FUNC: u32 = 12;
const FUNC_PROTO: u32 = 13;
const VARIABLE: u32 = 14;
const DATA_SECTION: u32 = 15;
const FLOAT: u32 = 16;
const DECLARATION_TAG: u32 = 17;
const TYPE_TAG: u32 = 18;
const ENUM64: u32 = 19;

/// The type that `own_types` gives to every function of ours.
pub const FUNCTION_TYPE: u32 = 3;

/// The offsets of fields in the kernel's structures, in bytes.
#[derive(Clone, Copy)]
pub struct KernelLayout {
    pub task_group_leader: i32,
    pub task_pid: i32,
    pub task_exit_code: i32,
    pub task_thread_pointer: i32,
    pub pid_level: i32,
    pub pid_numbers: i32,
    pub mapping_flags: i32,
    pub mapping_file: i32,
    pub file_inode: i32,
    pub inode_number: i32,
    pub inode_superblock: i32,
    pub superblock_magic: i32,
}

impl KernelLayout {
    pub fn of_this_kernel() -> io::Result<KernelLayout> {
        KernelLayout::parse(&fs::read("/sys/kernel/btf/vmlinux")?)
            .ok_or(io::ErrorKind::InvalidData.into())
    }

    fn parse(bytes: &[u8]) -> Option<KernelLayout> {
        let types = BtfTypes::parse(bytes)?;
        let task = |field| types.offset("task_struct", field);
        let thread_pointer = types.offset("thread_struct", KERNEL_THREAD_POINTER_FIELD)?;
        Some(KernelLayout {
            task_group_leader: task("group_leader")?,
            task_pid: task("thread_pid")?,
            task_exit_code: task("exit_code")?,
            task_thread_pointer: task("thread")?.checked_add(thread_pointer)?,
            pid_level: types.offset("pid", "level")?,
            pid_numbers: types.offset("pid", "numbers")?,
            mapping_flags: types.offset("vm_area_struct", "vm_flags")?,
            mapping_file: types.offset("vm_area_struct", "vm_file")?,
            file_inode: types.offset("file", "f_inode")?,
            inode_number: types.offset("inode", "i_ino")?,
            inode_superblock: types.offset("inode", "i_sb")?,
            superblock_magic: types.offset("super_block", "s_magic")?,
        })
    }
}

type Word = [u8; 4];

struct BtfTypes<'a> {
    /// By id, which counts from 1. Each has a name, a kind and a count, a size, and then what its
    /// kind brings.
    types: Vec<&'a [Word]>,
    strings: &'a [u8],
}

fn word(words: &[Word], index: usize) -> Option<u32> {
    words.get(index).copied().map(u32::from_le_bytes)
}

fn kind(words: &[Word]) -> Option<u32> {
    Some(word(words, 1)? >> 24 & 0x1f)
}

impl<'a> BtfTypes<'a> {
    fn parse(bytes: &'a [u8]) -> Option<BtfTypes<'a>> {
        let header = bytes.as_chunks().0;
        if word(header, 0)? & 0xff_ffff != MAGIC_AND_VERSION {
            return None;
        }
        let body = bytes.get(word(header, 1)? as usize..)?;
        let section = |at| {
            body.get(word(header, at)? as usize..)?
                .get(..word(header, at + 1)? as usize)
        };
        let mut rest = section(2)?.as_chunks().0;
        let mut types = Vec::new();
        while let Some(info) = word(rest, 1) {
            let count = info as usize & 0xffff;
            let extra = match kind(rest)? {
                INT | VARIABLE | DECLARATION_TAG => 1,
                ARRAY => 3,
                STRUCT | UNION | DATA_SECTION | ENUM64 => 3 * count,
                ENUM | FUNC_PROTO => 2 * count,
                POINTER | FORWARD..=FUNC | FLOAT | TYPE_TAG => 0,
                // A kind of the future has an unknown length. What we need comes early.
                _ => break,
            };
            types.push(rest.split_off(..3 + extra)?);
        }
        Some(BtfTypes {
            types,
            strings: section(4)?,
        })
    }

    fn is_named(&self, words: &[Word], name: &str) -> bool {
        let text = word(words, 0).and_then(|at| self.strings.get(at as usize..));
        text.and_then(|text| text.strip_prefix(name.as_bytes()))
            .is_some_and(|rest| rest.first() == Some(&0))
    }

    /// The type with this id, if it is a structure or a union.
    fn aggregate(&self, id: u32) -> Option<&'a [Word]> {
        let words = *self.types.get((id as usize).checked_sub(1)?)?;
        match kind(words)? {
            STRUCT | UNION => Some(words),
            _ => None,
        }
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
                if depth < MAX_DEPTH
                    && self.is_named(member, "")
                    && let Some(inner) = self.aggregate(word(member, 1)?)
                {
                    open.push((inner, bits, depth + 1));
                }
            }
        }
        None
    }
}

/// The least that lets a program have callbacks: `int`, `int ()`, and a static function of that
/// type.
pub fn own_types() -> Vec<u8> {
    const STRINGS: &[u8] = b"\0int\0stepdiff\0";
    // Each starts with the offset of its name among the strings, and its kind.
    let int = [1, INT << 24, 4, 32];
    let prototype = [0, FUNC_PROTO << 24, 1];
    let function = [5, FUNC << 24, 2];
    let types = [&int[..], &prototype, &function].concat();
    let length = size_of_val(&types[..]) as u32;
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
    let _ = KernelLayout::parse(data);
    let _ = BtfTypes::parse(data).map(|types| types.offset("s", "x"));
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
        assert_eq!(
            BtfTypes::parse(&sample()).unwrap().offset("s", "x"),
            Some(8)
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]
        #[test]
        fn damaged_types_cause_no_panic(changes in vec((0..sample().len(), any::<u8>()), 1..6)) {
            let mut bytes = sample();
            for (at, byte) in changes {
                bytes[at] = byte;
            }
            fuzz(&bytes);
        }
    }
}
