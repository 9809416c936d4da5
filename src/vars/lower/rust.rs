//! Rust's enums, tuples and fat pointers, and the containers of its standard library.

use super::layout::{
    CollectionLayout, LibraryLayout, MAX_MEMBERS, NamedMember, NestedMember, SequenceLength,
    VariantLayout, stem,
};
use crate::dwarf::{Term, TypeDie, TypeShape, VariantPart};
use crate::vars::value::types::size_mask;
use crate::vars::value::walk::{BTree, ItemOffsets, RingBuffer, SwissTable, Walk};

/// The size of the two counts in front of what an `Rc` or an `Arc` holds.
const REFERENCE_COUNTS_BYTES: u64 = 16;
/// Unsized types that are bytes of text.
const TEXT_TYPES: [&str; 4] = [
    "str",
    "std::path::Path",
    "std::ffi::os_str::OsStr",
    "core::ffi::c_str::CStr",
];
const STANDARD_CRATES: [&str; 3] = ["core", "alloc", "std"];

pub fn layout(ty: TypeDie) -> Option<LibraryLayout> {
    let whole = NestedMember::whole(ty);
    if let Some(variants) = ty.variants() {
        return enumeration(whole, variants);
    }
    let names: Vec<_> = ty.fields().into_iter().map(|field| field.name).collect();
    if names == ["data_ptr", "length"] {
        return fat_pointer(whole);
    }
    if names == ["pointer", "vtable"] {
        return Some(LibraryLayout::Address {
            at: whole.find("pointer")?.at,
        });
    }
    let scope = ty.scope();
    let is_standard = STANDARD_CRATES.contains(&scope.split("::").next().unwrap_or_default());
    if is_standard && let Some(layout) = standard(whole, &scope) {
        return Some(layout);
    }
    let has_numbered_members = names.first().is_none_or(|first| first == "__0");
    if has_numbered_members && ty.shape() == (TypeShape::Record { is_union: false }) {
        return Some(tuple(whole));
    }
    None
}

/// A tuple, or a tuple struct, which is shown with its name in front: `Meters(5)`.
fn tuple(whole: NestedMember) -> LibraryLayout {
    let name = whole.ty.name();
    let members = members(whole);
    if name.starts_with('(') && !members.is_empty() {
        return LibraryLayout::Tuple(members);
    }
    let only = VariantLayout {
        tag: None,
        name: Some(stem(&name).to_owned()),
        members,
    };
    LibraryLayout::Variants {
        tag: Term::Const(0),
        variants: vec![only],
    }
}

fn enumeration(whole: NestedMember, part: VariantPart) -> Option<LibraryLayout> {
    let (tag, mask) = match &part.tag {
        Some(tag) => (whole.child(tag).number()?, size_mask(tag.ty.size()?)),
        None => (Term::Const(0), 0),
    };
    let variants = part.alternatives.iter().map(|alternative| VariantLayout {
        tag: alternative.tag_value.map(|value| value & mask),
        name: Some(alternative.member.name.to_string()),
        members: members(whole.child(&alternative.member)),
    });
    Some(LibraryLayout::Variants {
        tag,
        variants: variants.collect(),
    })
}

/// The members of a tuple or a variant, with `__0` renamed to `0`.
fn members(record: NestedMember) -> Vec<NamedMember> {
    let mut members = Vec::new();
    for field in record.ty.fields().iter().take(MAX_MEMBERS) {
        let number = field
            .name
            .strip_prefix("__")
            .filter(|number| number.parse::<u32>().is_ok());
        members.push(NamedMember {
            name: number.unwrap_or(&field.name).to_owned(),
            member: record.child(field),
        });
    }
    members
}

/// `&[T]`, `&str`, `Box<str>` and their kin.
fn fat_pointer(whole: NestedMember) -> Option<LibraryLayout> {
    let name = whole.ty.name();
    let target = ["&mut ", "&", "alloc::boxed::Box<"]
        .iter()
        .find_map(|prefix| name.strip_prefix(prefix))?;
    let data = whole.find("data_ptr")?;
    let len = whole.find("length")?.word();
    if is_text(target) {
        Some(LibraryLayout::Text {
            data: data.word(),
            len,
        })
    } else if target.starts_with('[') {
        Some(LibraryLayout::Sequence {
            item: data.pointee()?,
            data: data.word(),
            len: SequenceLength::Items(len),
        })
    } else {
        None
    }
}

fn standard(whole: NestedMember, scope: &str) -> Option<LibraryLayout> {
    let word = |name| Some(whole.find(name)?.word());
    Some(match stem(&whole.ty.name()) {
        "String" | "PathBuf" | "OsString" => LibraryLayout::Text {
            data: word("pointer")?,
            len: word("len")?,
        },
        "CString" => LibraryLayout::CString {
            at: whole.find("data_ptr")?.at,
        },
        "Vec" => LibraryLayout::Sequence {
            item: whole.ty.argument(0)?,
            data: word("pointer")?,
            len: SequenceLength::Items(word("len")?),
        },
        "VecDeque" => LibraryLayout::Collection(CollectionLayout {
            key: whole.ty.argument(0)?,
            value: None,
            len: Some(word("len")?),
            ordered: true,
            walk: Walk::Ring(RingBuffer {
                data: word("pointer")?,
                head: word("head")?,
                capacity: word("cap")?,
            }),
        }),
        "Rc" | "Arc" => counted(whole)?,
        "Weak" | "NonNull" => LibraryLayout::Address {
            at: whole.find("pointer")?.at,
        },
        name @ ("HashMap" | "HashSet") if scope.contains("collections") => {
            hash_table(whole, name == "HashMap")?
        }
        "BTreeMap" => btree(whole, true)?,
        "BTreeSet" => btree(whole.find("map")?, false)?,
        "Cell" | "RefCell" | "UnsafeCell" | "ManuallyDrop" => {
            LibraryLayout::Wrapper(whole.find("value")?)
        }
        "Mutex" | "RwLock" | "BinaryHeap" => LibraryLayout::Wrapper(whole.find("data")?),
        "Pin" => LibraryLayout::Wrapper(whole.find_any(&["pointer", "__pointer"])?),
        "NonZero" => LibraryLayout::Wrapper(NestedMember::whole(whole.ty.argument(0)?)),
        "Range" | "RangeInclusive" | "Duration" => LibraryLayout::OpenStruct,
        name if name.starts_with("Atomic") => LibraryLayout::Wrapper(whole.find("value")?),
        _ => return None,
    })
}

/// `Rc` and `Arc`, whose pointer is a fat one if they hold text, a slice or a trait object.
fn counted(whole: NestedMember) -> Option<LibraryLayout> {
    let held_by = |inner: TypeDie| {
        inner
            .fields()
            .into_iter()
            .find(|field| field.name == "value" || field.name == "data")
    };
    let pointer = whole.find("pointer")?;
    if let Some(inner) = pointer.pointee() {
        let held = held_by(inner)?;
        return Some(LibraryLayout::Owner {
            of: held.ty,
            at: pointer.at,
            skip: held.offset,
        });
    }
    let (Some(data), Some(len)) = (pointer.find("data_ptr"), pointer.find("length")) else {
        return Some(LibraryLayout::Address {
            at: pointer.find("pointer")?.at,
        });
    };
    let name = whole.ty.name();
    let (_, target) = name.split_once('<')?;
    if is_text(target) {
        return Some(LibraryLayout::Text {
            data: data.word().plus(REFERENCE_COUNTS_BYTES),
            len: len.word(),
        });
    }
    if !target.starts_with('[') {
        return None;
    }
    let items = held_by(data.pointee()?)?;
    Some(LibraryLayout::Sequence {
        item: items.ty,
        data: data.word().plus(items.offset),
        len: SequenceLength::Items(len.word()),
    })
}

fn hash_table(whole: NestedMember, is_map: bool) -> Option<LibraryLayout> {
    let table = whole.find("table")?;
    let entry = NestedMember::whole(table.ty.argument(0)?);
    let key = entry.find("__0")?;
    let value = entry.find("__1")?;
    Some(LibraryLayout::Collection(CollectionLayout {
        key: key.ty,
        value: if is_map { Some(value.ty) } else { None },
        len: Some(table.find("items")?.word()),
        ordered: false,
        walk: Walk::Swiss(SwissTable {
            control: table.find("ctrl")?.word(),
            mask: table.find("bucket_mask")?.word(),
            bucket_bytes: entry.ty.size()?,
            item: ItemOffsets {
                key: key.at,
                value: value.at,
            },
        }),
    }))
}

fn btree(map: NestedMember, is_map: bool) -> Option<LibraryLayout> {
    let root = map.find("root")?;
    let node = root.find("node")?.find("pointer")?;
    let leaf = node.pointee()?;
    let offset = |name| {
        Some(
            leaf.fields()
                .iter()
                .find(|field| field.name == name)?
                .offset,
        )
    };
    Some(LibraryLayout::Collection(CollectionLayout {
        key: map.ty.argument(0)?,
        value: if is_map { map.ty.argument(1) } else { None },
        len: Some(map.find("length")?.word()),
        ordered: true,
        walk: Walk::BTree(BTree {
            root: node.word(),
            height: root.find("height")?.word(),
            parent: offset("parent")?,
            index_in_parent: offset("parent_idx")?,
            len: offset("len")?,
            keys: offset("keys")?,
            values: offset("vals")?,
            // An inner node is a leaf followed by its edges.
            edges: leaf.size()?,
        }),
    }))
}

/// `target` is the name of a type, and may go on with further arguments.
fn is_text(target: &str) -> bool {
    TEXT_TYPES.contains(&target.split([',', '>']).next().unwrap_or(target))
}
