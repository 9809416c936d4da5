//! BTF, the kernel's description of its own types.
//!
//! The file has a list of types and a table of strings. A type's id is its position in the list,
//! counted from 1, and 0 is `void`. Each has three words (a name, a kind with a count, and a size or
//! the id of another type), and then what its kind brings. Opening the file only finds where each
//! type starts. A type is decoded when it is asked for, and one that is damaged is `Unknown`.
//!
//! Each module has a file whose ids and strings go on where the kernel's own end. They are renumbered
//! and added, so that there is one list.

use rustc_hash::FxHashMap;
use std::path::Path;
use std::sync::OnceLock;

const FOLDER: &str = "/sys/kernel/btf";
const PATH: &str = "/sys/kernel/btf/vmlinux";
const MAGIC_AND_VERSION: u32 = 0x0001_eb9f;

/// How far we follow types that name other types. A damaged one could name itself.
const MAX_DEPTH: usize = 16;

// The kinds of type, as in `linux/btf.h`.
const INT: u32 = 1;
const POINTER: u32 = 2;
const ARRAY: u32 = 3;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const ENUM: u32 = 6;
const FORWARD: u32 = 7;
const TYPEDEF: u32 = 8;
const VOLATILE: u32 = 9;
const RESTRICT: u32 = 11;
const FUNC: u32 = 12;
const FUNC_PROTO: u32 = 13;
const VARIABLE: u32 = 14;
const DATA_SECTION: u32 = 15;
const FLOAT: u32 = 16;
const DECLARATION_TAG: u32 = 17;
const TYPE_TAG: u32 = 18;
const ENUM64: u32 = 19;

/// The words that every type starts with.
const COMMON_WORDS: usize = 3;

/// In the fourth word of an `INT`.
const INT_IS_SIGNED: u32 = 1 << 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BtfId(u32);

/// C keeps the names of each of these apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BtfTag {
    Struct,
    Union,
    Enum,
    /// A typedef, or a type such as `int`.
    Plain,
}

/// One type. Qualifiers such as `const` are left out.
#[derive(Clone, Copy, Debug)]
pub enum BtfType<'a> {
    Void,
    Integer {
        name: &'a str,
        size: u32,
        signed: bool,
    },
    Enum {
        name: &'a str,
        size: u32,
        signed: bool,
    },
    Pointer(BtfId),
    Array {
        element: BtfId,
        len: u32,
    },
    /// `size` is `None` if it is only declared.
    Record {
        name: &'a str,
        is_union: bool,
        size: Option<u32>,
    },
    Typedef {
        name: &'a str,
        target: BtfId,
    },
    Function,
    Unknown,
}

#[derive(Clone, Copy, Debug)]
pub struct BtfMember<'a> {
    /// Empty for a structure or union whose members count as those of the outer one.
    pub name: &'a str,
    pub ty: BtfId,
    pub bit_offset: u32,
    /// The width of a bit-field, or 0.
    pub bits: u32,
}

pub struct Btf {
    bytes: Vec<u8>,
    /// Where each type starts in `bytes`.
    starts: Vec<u32>,
    strings: Vec<u8>,
    /// Where the types are, by the hash of their names. Many runs never look one up.
    by_name: OnceLock<FxHashMap<(BtfTag, u64), BtfId>>,
    enumerator_values: OnceLock<FxHashMap<Box<str>, i64>>,
}

fn word_at(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?))
}

fn hash(name: &str) -> u64 {
    xxhash_rust::xxh3::xxh3_64(name.as_bytes())
}

/// In the order of their names. A module that is unloaded meanwhile is left out.
fn read_modules() -> impl Iterator<Item = Btf> {
    let entries = std::fs::read_dir(FOLDER).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries
        .map(|entry| entry.path())
        .filter(|path| path != Path::new(PATH))
        .collect();
    paths.sort();
    paths
        .into_iter()
        .filter_map(|path| Btf::parse(std::fs::read(path).ok()?))
}

impl Btf {
    /// The types of the running kernel and of its modules. The files are read once.
    pub fn of_this_kernel() -> Result<&'static Btf, String> {
        static LOADED: OnceLock<Result<Btf, String>> = OnceLock::new();
        let loaded = LOADED.get_or_init(|| {
            let advice = "the kernel must be built with CONFIG_DEBUG_INFO_BTF";
            match std::fs::read(PATH) {
                Ok(bytes) => match Btf::parse(bytes) {
                    Some(own) => Ok(own.with_modules(read_modules())),
                    None => Err(format!("{PATH} is not BTF; {advice}")),
                },
                Err(error) => Err(format!("cannot read {PATH}: {error}; {advice}")),
            }
        });
        loaded.as_ref().map_err(String::clone)
    }

    fn parse(mut bytes: Vec<u8>) -> Option<Btf> {
        let header = |index: usize| Some(word_at(&bytes, 4 * index)? as usize);
        if header(0)? as u32 & 0xff_ffff != MAGIC_AND_VERSION {
            return None;
        }
        let section = |index: usize| {
            let start = header(1)? + header(index)?;
            let range = start..start + header(index + 1)?;
            bytes.get(range.clone()).map(|_| range)
        };
        let (types, strings) = (section(2)?, section(4)?);
        let mut starts = Vec::new();
        let mut at = types.start;
        while at < types.end {
            let info = word_at(&bytes, at + 4)?;
            let count = info as usize & 0xffff;
            let extra_words = match info >> 24 & 0x1f {
                INT | VARIABLE | DECLARATION_TAG => 1,
                ARRAY => 3,
                STRUCT | UNION | DATA_SECTION | ENUM64 => 3 * count,
                ENUM | FUNC_PROTO => 2 * count,
                POINTER | FORWARD..=FUNC | FLOAT | TYPE_TAG => 0,
                // A kind of the future has an unknown length, so nothing after it can be found.
                _ => break,
            };
            let end = at + 4 * (COMMON_WORDS + extra_words);
            if end > types.end {
                break;
            }
            starts.push(u32::try_from(at).ok()?);
            at = end;
        }
        let strings = bytes[strings].to_vec();
        bytes.truncate(types.end);
        bytes.shrink_to_fit();
        Some(Btf {
            bytes,
            starts,
            strings,
            by_name: OnceLock::new(),
            enumerator_values: OnceLock::new(),
        })
    }

    fn with_modules(mut self, modules: impl Iterator<Item = Btf>) -> Btf {
        let (first_id, first_string) = (self.starts.len() + 1, self.strings.len());
        for mut module in modules {
            for id in module.ids() {
                let (names, types) = module.references(id);
                module.renumber(id, &names, first_string, self.strings.len());
                module.renumber(id, &types, first_id, self.starts.len() + 1);
            }
            let offset = self.bytes.len() as u32;
            self.starts
                .extend(module.starts.iter().map(|start| start + offset));
            self.bytes.append(&mut module.bytes);
            self.strings.append(&mut module.strings);
        }
        self
    }

    /// Which of a type's words are the offsets of names, and which are the ids of types.
    fn references(&self, id: BtfId) -> (Vec<usize>, Vec<usize>) {
        let (mut names, mut types) = (vec![0], Vec::new());
        let kind = self.kind(id);
        match kind {
            POINTER | TYPEDEF..=VARIABLE | DECLARATION_TAG | TYPE_TAG => types.push(2),
            ARRAY => types.push(3),
            _ => {}
        }
        let (words_of_each, each_has_type) = match kind {
            STRUCT | UNION => (3, true),
            FUNC_PROTO => (2, true),
            ENUM => (2, false),
            ENUM64 => (3, false),
            _ => return (names, types),
        };
        for index in 0..self.count(id) {
            let at = COMMON_WORDS + words_of_each * index;
            names.push(at);
            if each_has_type {
                types.push(at + 1);
            }
        }
        (names, types)
    }

    /// Makes those of a type's `words` that count from `old_first` count from `new_first`.
    fn renumber(&mut self, id: BtfId, words: &[usize], old_first: usize, new_first: usize) {
        for &index in words {
            let at = self.starts[id.0 as usize - 1] as usize + 4 * index;
            if let Some(distance) = (self.word(id, index) as usize).checked_sub(old_first) {
                let renumbered = (new_first + distance) as u32;
                self.bytes[at..at + 4].copy_from_slice(&renumbered.to_le_bytes());
            }
        }
    }

    /// One of a type's words, or 0 if there is no such type.
    fn word(&self, id: BtfId, index: usize) -> u32 {
        let Some(&start) = self.starts.get((id.0 as usize).wrapping_sub(1)) else {
            return 0;
        };
        word_at(&self.bytes, start as usize + 4 * index).unwrap_or(0)
    }

    fn kind(&self, id: BtfId) -> u32 {
        self.word(id, 1) >> 24 & 0x1f
    }

    /// The number of members, enumerators or parameters.
    fn count(&self, id: BtfId) -> usize {
        self.word(id, 1) as usize & 0xffff
    }

    /// A bit whose meaning depends on the kind.
    fn flag(&self, id: BtfId) -> bool {
        self.word(id, 1) >> 31 == 1
    }

    fn strings_from(&self, offset: u32) -> &[u8] {
        self.strings.get(offset as usize..).unwrap_or_default()
    }

    fn string(&self, offset: u32) -> &str {
        let rest = self.strings_from(offset);
        let len = memchr::memchr(0, rest).unwrap_or(0);
        std::str::from_utf8(&rest[..len]).unwrap_or_default()
    }

    fn ids(&self) -> impl Iterator<Item = BtfId> + use<> {
        (1..=self.starts.len() as u32).map(BtfId)
    }

    /// The id without its qualifiers.
    pub fn unqualified(&self, mut id: BtfId) -> BtfId {
        for _ in 0..MAX_DEPTH {
            match self.kind(id) {
                VOLATILE..=RESTRICT | TYPE_TAG => id = BtfId(self.word(id, 2)),
                _ => break,
            }
        }
        id
    }

    /// The id without its qualifiers and typedefs.
    pub fn underlying(&self, mut id: BtfId) -> BtfId {
        for _ in 0..MAX_DEPTH {
            match self.get(id) {
                BtfType::Typedef { target, .. } => id = target,
                _ => break,
            }
        }
        self.unqualified(id)
    }

    pub fn get(&self, id: BtfId) -> BtfType<'_> {
        let id = self.unqualified(id);
        if id.0 == 0 {
            return BtfType::Void;
        }
        let name = self.string(self.word(id, 0));
        let size = self.word(id, 2);
        let target = BtfId(size);
        match self.kind(id) {
            INT => BtfType::Integer {
                name,
                size,
                signed: self.word(id, 3) & INT_IS_SIGNED != 0,
            },
            ENUM | ENUM64 => BtfType::Enum {
                name,
                size,
                signed: self.flag(id),
            },
            POINTER => BtfType::Pointer(target),
            ARRAY => BtfType::Array {
                element: BtfId(self.word(id, 3)),
                len: self.word(id, 5),
            },
            kind @ (STRUCT | UNION) => BtfType::Record {
                name,
                is_union: kind == UNION,
                size: Some(size),
            },
            FORWARD => BtfType::Record {
                name,
                is_union: self.flag(id),
                size: None,
            },
            TYPEDEF => BtfType::Typedef { name, target },
            FUNC_PROTO => BtfType::Function,
            _ => BtfType::Unknown,
        }
    }

    /// What a type is once its typedefs are followed.
    pub fn resolve(&self, id: BtfId) -> BtfType<'_> {
        self.get(self.underlying(id))
    }

    /// `None` for a type that has no size, such as `void`.
    pub fn size(&self, mut id: BtfId) -> Option<u64> {
        let mut elements = 1u64;
        for _ in 0..MAX_DEPTH {
            let size = match self.resolve(id) {
                BtfType::Integer { size, .. } | BtfType::Enum { size, .. } => size,
                BtfType::Record { size, .. } => size?,
                BtfType::Pointer(_) => size_of::<u64>() as u32,
                BtfType::Array { element, len } => {
                    elements = elements.checked_mul(len.into())?;
                    id = element;
                    continue;
                }
                _ => return None,
            };
            return elements.checked_mul(size.into());
        }
        None
    }

    /// The type as C writes it, such as `struct sk_buff*`.
    pub fn spell(&self, mut id: BtfId) -> String {
        let mut suffix = String::new();
        for _ in 0..MAX_DEPTH {
            let base = match self.get(id) {
                BtfType::Pointer(target) => {
                    suffix.insert(0, '*');
                    id = target;
                    continue;
                }
                BtfType::Array { element, len } => {
                    suffix += &format!("[{len}]");
                    id = element;
                    continue;
                }
                BtfType::Void => "void".to_owned(),
                BtfType::Integer { name, .. } | BtfType::Typedef { name, .. } => name.to_owned(),
                BtfType::Enum { name, .. } => format!("enum {name}"),
                BtfType::Record {
                    name,
                    is_union: true,
                    ..
                } => format!("union {name}"),
                BtfType::Record { name, .. } => format!("struct {name}"),
                BtfType::Function => "function".to_owned(),
                BtfType::Unknown => break,
            };
            return base + &suffix;
        }
        "?".to_owned()
    }

    /// The first type of this name.
    pub fn named(&self, tag: BtfTag, name: &str) -> Option<BtfId> {
        let by_name = self.by_name.get_or_init(|| {
            let mut by_name = FxHashMap::default();
            for id in self.ids() {
                let tag = match self.kind(id) {
                    STRUCT => BtfTag::Struct,
                    UNION => BtfTag::Union,
                    ENUM | ENUM64 => BtfTag::Enum,
                    TYPEDEF | INT => BtfTag::Plain,
                    _ => continue,
                };
                let key = (tag, hash(self.string(self.word(id, 0))));
                by_name.entry(key).or_insert(id);
            }
            by_name
        });
        let id = *by_name.get(&(tag, hash(name)))?;
        (!name.is_empty() && self.string(self.word(id, 0)) == name).then_some(id)
    }

    /// The members of a structure or union. Any other type has none.
    pub fn members(&self, id: BtfId) -> Vec<BtfMember<'_>> {
        let id = self.underlying(id);
        let mut members = Vec::new();
        if !matches!(self.kind(id), STRUCT | UNION) {
            return members;
        }
        for index in 0..self.count(id) {
            let at = COMMON_WORDS + 3 * index;
            let position = self.word(id, at + 2);
            // With the flag, the top byte of the position is the width of a bit-field.
            let (bit_offset, bits) = match self.flag(id) {
                true => (position & 0xff_ffff, position >> 24),
                false => (position, 0),
            };
            let name = self.string(self.word(id, at));
            members.push(BtfMember {
                name,
                ty: BtfId(self.word(id, at + 1)),
                bit_offset,
                bits,
            });
        }
        members
    }

    /// The named members of a structure or union, with those of the unnamed ones within it.
    pub fn visible_members(&self, id: BtfId) -> Vec<BtfMember<'_>> {
        /// Ten times what the kernel's largest structure has. A damaged one could hold itself.
        const MAX_VISITS: usize = 4096;
        let mut visible = Vec::new();
        let mut unvisited = self.members(id);
        unvisited.reverse();
        for _ in 0..MAX_VISITS {
            let Some(member) = unvisited.pop() else { break };
            if !member.name.is_empty() {
                visible.push(member);
                continue;
            }
            for inner in self.members(member.ty).into_iter().rev() {
                let bit_offset = inner.bit_offset.saturating_add(member.bit_offset);
                unvisited.push(BtfMember {
                    bit_offset,
                    ..inner
                });
            }
        }
        visible
    }

    pub fn member(&self, id: BtfId, name: &str) -> Option<BtfMember<'_>> {
        let mut members = self.visible_members(id).into_iter();
        members.find(|member| member.name == name)
    }

    /// Where a member of `struct structure` lies, in bytes.
    pub fn offset(&self, structure: &str, member: &str) -> Option<i32> {
        let member = self.member(self.named(BtfTag::Struct, structure)?, member)?;
        Some((member.bit_offset / 8) as i32)
    }

    /// The names and values of an enumeration. Any other type has none.
    pub fn enumerators(&self, id: BtfId) -> Vec<(&str, i64)> {
        let words = match self.kind(id) {
            ENUM => 2,
            ENUM64 => 3,
            _ => return Vec::new(),
        };
        let mut enumerators = Vec::new();
        for index in 0..self.count(id) {
            let at = COMMON_WORDS + words * index;
            let low = self.word(id, at + 1);
            let value = match (words, self.flag(id)) {
                (3, _) => i64::from(self.word(id, at + 2)) << 32 | i64::from(low),
                (_, true) => i64::from(low as i32),
                (_, false) => i64::from(low),
            };
            enumerators.push((self.string(self.word(id, at)), value));
        }
        enumerators
    }

    /// The value of the first enumerator of this name.
    pub fn enumerator(&self, name: &str) -> Option<i64> {
        let values = self.enumerator_values.get_or_init(|| {
            let mut values = FxHashMap::default();
            for (name, value) in self.ids().flat_map(|id| self.enumerators(id)) {
                values.entry(name.into()).or_insert(value);
            }
            values
        });
        values.get(name).copied()
    }

    /// The typedefs and functions whose names start with `prefix`, each with the rest of its name
    /// and the type that it has.
    pub(super) fn declared_with_prefix(&self, prefix: &str) -> Vec<(&str, BtfId)> {
        let mut found = Vec::new();
        for id in self.ids() {
            if !matches!(self.kind(id), TYPEDEF | FUNC) {
                continue;
            }
            let name = self.word(id, 0);
            if self.strings_from(name).starts_with(prefix.as_bytes())
                && let Some(rest) = self.string(name).strip_prefix(prefix)
            {
                found.push((rest, BtfId(self.word(id, 2))));
            }
        }
        found
    }

    /// The names and types of the parameters of a function, or of a pointer to one.
    pub(super) fn parameters(&self, id: BtfId) -> Vec<(&str, BtfId)> {
        let id = match self.get(id) {
            BtfType::Pointer(function) => function,
            _ => id,
        };
        let mut parameters = Vec::new();
        if self.kind(id) == FUNC_PROTO {
            for index in 0..self.count(id) {
                let at = COMMON_WORDS + 2 * index;
                parameters.push((self.string(self.word(id, at)), BtfId(self.word(id, at + 1))));
            }
        }
        parameters
    }
}

/// Parses the bytes as the BTF of a kernel and of a module, and asks everything of its first types.
#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    let Some(types) = Btf::parse(data.to_vec()) else {
        return;
    };
    let types = types.with_modules(Btf::parse(data.to_vec()).into_iter());
    types.offset("s", "x");
    types.enumerator("x");
    types.declared_with_prefix("s");
    for id in types.ids().take(64) {
        let _ = (
            types.size(id),
            types.spell(id),
            types.parameters(id),
            types.member(id, "x"),
        );
    }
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
        let start = [MAGIC_AND_VERSION, 24, 0, 88, 88, 7, 0, INT << 24, 4, 32];
        let words = [&start[..], &outer, &inner].concat();
        words
            .into_iter()
            .flat_map(u32::to_le_bytes)
            .chain(*strings)
            .collect()
    }

    #[test]
    fn a_field_is_found_inside_an_unnamed_structure() {
        assert_eq!(Btf::parse(sample()).unwrap().offset("s", "x"), Some(8));
    }

    /// A module of `sample`: `struct NAME { struct NAME *x; int a; }`
    fn module(name: u8) -> Btf {
        let header = [MAGIC_AND_VERSION, 24, 0, 48, 48, 2];
        let structure = [7, STRUCT << 24 | 2, 16, 5, 5, 0, 3, 1, 64];
        let words = [&header[..], &structure, &[0, POINTER << 24, 4]].concat();
        let bytes = words.into_iter().flat_map(u32::to_le_bytes);
        Btf::parse(bytes.chain([name, 0]).collect()).unwrap()
    }

    #[test]
    fn each_module_keeps_its_own_types_and_names() {
        let modules = [module(b'm'), module(b'n')];
        let types = Btf::parse(sample())
            .unwrap()
            .with_modules(modules.into_iter());
        for name in ["m", "n"] {
            let members = types.members(types.named(BtfTag::Struct, name).unwrap());
            assert_eq!(types.spell(members[0].ty), format!("struct {name}*"));
            assert_eq!((members[1].name, members[1].ty), ("a", BtfId(1)));
        }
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
