//! Rust's enums, tuples and fat pointers, and the containers of its standard library.

use super::layout::{Found, named, stem, text};
use super::{Lowering, Reach};
use crate::dwarf::{Field, Shape, Term, TypeDie, Variants};
use crate::vars::value::types::{BTree, Kind, Member, Variant, Walk};

/// The two counts in front of what an `Rc` or `Arc` holds.
const COUNTS: u64 = 16;
/// Unsized types that are bytes of text.
const TEXTS: [&str; 4] = [
    "str",
    "std::path::Path",
    "std::ffi::os_str::OsStr",
    "core::ffi::c_str::CStr",
];

impl Lowering<'_> {
    pub(super) fn rust(&mut self, ty: TypeDie, reach: Reach) -> Option<Kind> {
        if let Some(variants) = ty.variants() {
            return self.enumeration(variants, reach);
        }
        let (name, fields) = (ty.name(), ty.fields());
        let whole = Found::whole(ty);
        match fields.iter().map(|field| &*field.name).collect::<Vec<_>>()[..] {
            ["data_ptr", "length"] => return self.fat_pointer(&name, whole, reach),
            ["pointer", "vtable"] => return Some(self.address_at(whole.find("pointer")?.at)),
            _ => {}
        }
        let scope = ty.scope();
        if ["core", "alloc", "std"].contains(&scope.split("::").next().unwrap_or_default())
            && let Some(kind) = self.standard(stem(&name), &scope, whole, reach)
        {
            return Some(kind);
        }
        let is_tuple = fields.first().is_none_or(|field| field.name == "__0")
            && ty.shape() == Shape::Record { is_union: false };
        is_tuple.then(|| {
            match (
                self.variant_members(&fields, 0, reach),
                name.starts_with('('),
            ) {
                (members, true) if !members.is_empty() => Kind::Struct {
                    members,
                    is_union: false,
                    cut: false,
                },
                (members, _) => named(stem(&name).to_owned(), members),
            }
        })
    }

    fn enumeration(
        &mut self,
        Variants { tag, alternatives }: Variants,
        reach: Reach,
    ) -> Option<Kind> {
        let (tag, mask) = match tag {
            Some(tag) => (
                Found {
                    at: tag.offset,
                    ty: tag.ty,
                }
                .number()?,
                u64::MAX >> (64 - tag.ty.size()?.clamp(1, 8) * 8),
            ),
            None => (Term::Const(0), 0),
        };
        let variant = |(tag, field): (Option<u64>, Field)| Variant {
            tag: tag.map(|tag| tag & mask),
            name: Some(field.name.to_string()),
            members: self.variant_members(&field.ty.fields(), field.offset, reach),
        };
        Some(Kind::Variants {
            tag,
            variants: alternatives.into_iter().map(variant).collect(),
        })
    }

    /// Tuples and variants cost no level, so that `Some(point)` shows as much as `point`.
    fn variant_members(&mut self, fields: &[Field], start: u64, reach: Reach) -> Vec<Member> {
        let member = |field: &Field| {
            let number = field
                .name
                .strip_prefix("__")
                .filter(|number| number.parse::<u32>().is_ok());
            let name = number.unwrap_or(&field.name).to_owned();
            Member {
                name,
                at: start.wrapping_add(field.offset),
                ..self.member(field, reach)
            }
        };
        fields.iter().take(super::MAX_MEMBERS).map(member).collect()
    }

    /// `&[T]`, `&str`, `Box<str>` and their kin.
    fn fat_pointer(&mut self, name: &str, whole: Found, reach: Reach) -> Option<Kind> {
        let (data, len) = (whole.find("data_ptr")?, whole.find("length")?.word());
        let target = ["&mut ", "&", "alloc::boxed::Box<"]
            .iter()
            .find_map(|prefix| name.strip_prefix(prefix))?;
        if is_text(target) {
            return Some(text(data.word(), len));
        }
        target.starts_with('[').then_some(self.sequence(
            data.pointee()?,
            data.word(),
            |_| len,
            reach,
        ))
    }

    fn standard(&mut self, name: &str, scope: &str, whole: Found, reach: Reach) -> Option<Kind> {
        let argument = |index| whole.ty.argument(index);
        Some(match name {
            "String" | "PathBuf" | "OsString" => {
                text(whole.find("pointer")?.word(), whole.find("len")?.word())
            }
            "CString" => Kind::Wrapper {
                of: self.table.synthetic("*const c_char", 8, Kind::CString),
                at: whole.find("data_ptr")?.at,
            },
            "Vec" => {
                let len = whole.find("len")?.word();
                self.sequence(argument(0)?, whole.find("pointer")?.word(), |_| len, reach)
            }
            "VecDeque" => {
                let (data, head, capacity) = (
                    whole.find("pointer")?.word(),
                    whole.find("head")?.word(),
                    whole.find("cap")?.word(),
                );
                self.collection(
                    (argument(0)?, None),
                    whole.find("len")?.word(),
                    true,
                    Walk::Ring {
                        data,
                        head,
                        capacity,
                    },
                    reach,
                )
            }
            "Rc" | "Arc" => self.counted(
                &whole.ty.name()[name.len()..],
                whole.find("pointer")?,
                reach,
            )?,
            "Weak" | "NonNull" => self.address_at(whole.find("pointer")?.at),
            "HashMap" | "HashSet" if scope.contains("collections") => {
                self.hash_map(whole, name == "HashMap", reach)?
            }
            "BTreeMap" => self.btree(whole, true, reach)?,
            "BTreeSet" => self.btree(whole.find("map")?, false, reach)?,
            "Cell" | "RefCell" | "UnsafeCell" | "ManuallyDrop" => {
                self.wrapper(whole.find("value")?, reach)
            }
            "Mutex" | "RwLock" | "BinaryHeap" => self.wrapper(whole.find("data")?, reach),
            "Pin" => self.wrapper(
                whole.find("pointer").or_else(|| whole.find("__pointer"))?,
                reach,
            ),
            "NonZero" => self.wrapper(Found::whole(argument(0)?), reach),
            "Range" | "RangeInclusive" | "Duration" => self.plain_record(whole.ty, reach.part()),
            _ if name.starts_with("Atomic") => self.wrapper(whole.find("value")?, reach),
            _ => return None,
        })
    }

    /// `arguments` is the type's name from its `<` on.
    fn counted(&mut self, arguments: &str, pointer: Found, reach: Reach) -> Option<Kind> {
        let held = |inner: TypeDie| {
            inner
                .fields()
                .into_iter()
                .find(|field| field.name == "value" || field.name == "data")
        };
        if let Some(inner) = pointer.pointee() {
            let held = held(inner)?;
            return Some(self.pointer_to(held.ty, reach.contents(), pointer.at, held.offset));
        }
        let (Some(data), Some(len)) = (pointer.find("data_ptr"), pointer.find("length")) else {
            return Some(self.address_at(pointer.find("pointer")?.at));
        };
        let target = arguments.strip_prefix('<')?;
        if is_text(target) {
            return Some(text(data.word().plus(COUNTS), len.word()));
        }
        let items = held(data.pointee()?).filter(|_| target.starts_with('['))?;
        Some(self.sequence(
            items.ty,
            data.word().plus(items.offset),
            |_| len.word(),
            reach,
        ))
    }

    fn hash_map(&mut self, whole: Found, is_map: bool, reach: Reach) -> Option<Kind> {
        let table = whole.find("table")?;
        let entry = Found::whole(table.ty.argument(0)?);
        let (key, value) = (entry.find("__0")?, entry.find("__1")?);
        let (control, mask) = (
            table.find("ctrl")?.word(),
            table.find("bucket_mask")?.word(),
        );
        let walk = Walk::Swiss {
            control,
            mask,
            bucket: entry.ty.size()?,
            key: key.at,
            value: value.at,
        };
        Some(self.collection(
            (key.ty, is_map.then_some(value.ty)),
            table.find("items")?.word(),
            false,
            walk,
            reach,
        ))
    }

    fn btree(&mut self, map: Found, is_map: bool, reach: Reach) -> Option<Kind> {
        let root = map.find("root")?;
        let node = root.find("node")?.find("pointer")?;
        let leaf = Found::whole(node.pointee()?);
        let at = |name| {
            Some(
                leaf.ty
                    .fields()
                    .iter()
                    .find(|field| field.name == name)?
                    .offset,
            )
        };
        let tree = BTree {
            root: node.word(),
            height: root.find("height")?.word(),
            parent: at("parent")?,
            index_in_parent: at("parent_idx")?,
            len: at("len")?,
            keys: at("keys")?,
            values: at("vals")?,
            // An inner node is a leaf followed by its edges.
            edges: leaf.ty.size()?,
        };
        let types = (map.ty.argument(0)?, map.ty.argument(1).filter(|_| is_map));
        Some(self.collection(
            types,
            map.find("length")?.word(),
            true,
            Walk::BTree(tree),
            reach,
        ))
    }
}

/// `target` may go on with further arguments.
fn is_text(target: &str) -> bool {
    TEXTS.contains(&target.split([',', '>']).next().unwrap_or(target))
}
