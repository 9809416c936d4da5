//! The containers of libstdc++, and the strings, vectors and pointers of libc++.

use super::layout::{Found, stem, text};
use super::{Lowering, Reach};
use crate::dwarf::{Language, Operator, Scalar, Shape, Term, TypeDie};
use crate::vars::value::types::{Kind, Member, Variant, Walk};

/// `_Rb_tree_node_base` is a colour and these three links; the item follows it.
const TREE_PARENT: u64 = 8;
const TREE_LEFT: u64 = 16;
const TREE_RIGHT: u64 = 24;
const TREE_NODE: u64 = 32;
const DEQUE_BLOCK_BYTES: u64 = 512;

impl Lowering<'_> {
    pub(super) fn is_standard(&self, ty: TypeDie) -> bool {
        let scope = ty.scope();
        self.language == Language::Cpp && (scope == "std" || scope.starts_with("std::"))
    }

    /// `std::string` is instantiated in the library, so clang describes none of it. Its layout is fixed by the ABI.
    pub(super) fn declared_only(&self, ty: TypeDie) -> Option<(u64, Kind)> {
        if !ty.name().starts_with("basic_string<char,") {
            return None;
        }
        match ty.scope().as_str() {
            "std::__cxx11" => Some((
                ty.size().unwrap_or(32),
                text(Term::Field(0, 8), Term::Field(8, 8)),
            )),
            "std::__1" => {
                // The lowest bit tells a string on the heap from one that is stored in place.
                let is_long = || Term::Field(0, 1).word(Operator::And, Term::Const(1));
                let short_len = Term::Field(0, 1).word(Operator::Shr, Term::Const(1));
                let data = is_long().select(Term::Field(16, 8), Term::Object.plus(1));
                Some((
                    ty.size().unwrap_or(24),
                    text(data, is_long().select(Term::Field(8, 8), short_len)),
                ))
            }
            _ => None,
        }
    }

    pub(super) fn cpp(&mut self, ty: TypeDie, reach: Reach) -> Option<Kind> {
        let name = ty.name();
        if (!name.contains('<') && name != "path") || !self.is_standard(ty) {
            return None;
        }
        let whole = Found::whole(ty);
        let either = |gnu, llvm| whole.find(gnu).or_else(|| whole.find(llvm));
        Some(match stem(&name) {
            "basic_string" => {
                self.characters(whole.find("_M_p")?, whole.find("_M_string_length")?, reach)?
            }
            "basic_string_view" => self.characters(
                either("_M_str", "__data")?,
                either("_M_len", "__size")?,
                reach,
            )?,
            "vector" if name.starts_with("vector<bool,") => {
                let (data, finish) = (
                    whole.find("_M_start")?.find("_M_p")?.word(),
                    whole.find("_M_finish")?,
                );
                let bytes = finish
                    .find("_M_p")?
                    .word()
                    .word(Operator::Sub, data.clone());
                let len = bytes
                    .word(Operator::Mul, Term::Const(8))
                    .word(Operator::Add, finish.find("_M_offset")?.number()?);
                Kind::Bits {
                    of: self.table.synthetic("bool", 1, Kind::Bool),
                    data,
                    len,
                }
            }
            "vector" => {
                let (start, finish) = (
                    either("_M_start", "__begin_")?,
                    either("_M_finish", "__end_")?,
                );
                let len = |size| {
                    finish
                        .word()
                        .word(Operator::Sub, start.word())
                        .word(Operator::Div, Term::Const(size))
                };
                self.sequence(start.pointee()?, start.word(), len, reach)
            }
            "span" | "initializer_list" => {
                let (data, len) = (
                    either("_M_ptr", "_M_array")?,
                    either("_M_extent_value", "_M_len")?,
                );
                self.sequence(data.pointee()?, data.word(), |_| len.word(), reach)
            }
            "array" => self.wrapper(either("_M_elems", "__elems_")?, reach),
            "atomic" => self.wrapper(either("_M_i", "_M_p")?, reach),
            "stack" | "queue" | "priority_queue" => self.wrapper(whole.find("c")?, reach),
            "path" => self.wrapper(whole.find("_M_pathname")?, reach),
            "pair" => self.plain_record(ty, reach.part()),
            "tuple" => Kind::Struct {
                members: self.numbered(tuple_items(whole), reach),
                is_union: false,
                cut: false,
            },
            "unique_ptr" => {
                let mut parts = whole.all("_M_head_impl").chain(whole.all("__value_"));
                self.smart_pointer(
                    parts.find(|part| {
                        part.pointee()
                            .is_some_and(|to| to.shape() != Shape::Function)
                    })?,
                    reach,
                )
            }
            "shared_ptr" => self.smart_pointer(either("_M_ptr", "__ptr_")?, reach),
            "reference_wrapper" => self.smart_pointer(whole.find("_M_data")?, reach),
            "weak_ptr" => self.address_at(either("_M_ptr", "__ptr_")?.at),
            "optional" => self.optional(
                either("_M_engaged", "__engaged_")?,
                either("_M_value", "__val_")?,
                reach,
            )?,
            "variant" => self.variant(whole, reach)?,
            "map" | "multimap" => self.tree(whole, true, reach)?,
            "set" | "multiset" => self.tree(whole, false, reach)?,
            "unordered_map" | "unordered_multimap" => self.hash_table(whole, true, reach)?,
            "unordered_set" | "unordered_multiset" => self.hash_table(whole, false, reach)?,
            "list" => {
                let (item, head) = (ty.argument(0)?, whole.find("_M_node")?);
                let key = 16u64.next_multiple_of(item.alignment());
                let walk = Walk::Chain {
                    first: head.word(),
                    next: 0,
                    key,
                    value: 0,
                };
                self.collection(
                    (item, None),
                    head.find("_M_size")?.word(),
                    true,
                    walk,
                    reach,
                )
            }
            "deque" => self.deque(whole, reach)?,
            _ => return None,
        })
    }

    fn characters(&mut self, data: Found, len: Found, reach: Reach) -> Option<Kind> {
        let unit = data.pointee()?;
        Some(match (unit.shape(), unit.size()?) {
            (Shape::Scalar(Scalar::Char { .. } | Scalar::Rune), 1) => text(data.word(), len.word()),
            _ => self.sequence(unit, data.word(), |_| len.word(), reach),
        })
    }

    fn smart_pointer(&mut self, pointer: Found, reach: Reach) -> Kind {
        match pointer.pointee() {
            Some(to) => self.pointer_to(to, reach.contents(), pointer.at, 0),
            None => self.address_at(pointer.at),
        }
    }

    fn optional(&mut self, engaged: Found, value: Found, reach: Reach) -> Option<Kind> {
        let member = Member {
            name: String::new(),
            ty: self.lower(value.ty, reach.part()),
            at: value.at,
            bits: None,
        };
        let variants = vec![
            Variant {
                tag: Some(0),
                name: Some("nullopt".into()),
                members: Vec::new(),
            },
            Variant {
                tag: Some(1),
                name: None,
                members: vec![member],
            },
        ];
        Some(Kind::Variants {
            tag: engaged.number()?,
            variants,
        })
    }

    /// Its storage is a union of the first alternative and of the union of the rest.
    fn variant(&mut self, whole: Found, reach: Reach) -> Option<Kind> {
        let (tag, storage) = (whole.find("_M_index")?, whole.find("_M_u")?);
        let unions = std::iter::successors(Some(storage), |union| union.find("_M_rest"));
        let alternatives = unions.map_while(|union| {
            Some(Found {
                at: storage.at,
                ty: union.find("_M_first")?.ty.argument(0)?,
            })
        });
        let alternative = |(index, member)| Variant {
            tag: Some(index as u64),
            name: None,
            members: vec![member],
        };
        let mut variants: Vec<_> = self
            .numbered(alternatives, reach)
            .into_iter()
            .enumerate()
            .map(alternative)
            .collect();
        let valueless = u64::MAX >> (64 - tag.ty.size()?.clamp(1, 8) * 8);
        variants.push(Variant {
            tag: Some(valueless),
            name: Some("valueless".into()),
            members: Vec::new(),
        });
        Some(Kind::Variants {
            tag: tag.number()?,
            variants,
        })
    }

    /// The key and the value in a node whose item, the second argument of `table`, follows `links` bytes of links.
    fn node(&mut self, table: Found, is_map: bool, links: u64) -> Option<(Found, Option<Found>)> {
        let item = table.ty.argument(1)?;
        let at = links.next_multiple_of(item.alignment());
        if !is_map {
            return Some((Found { at, ty: item }, None));
        }
        let pair = self.names.complete(self.module, item)?;
        let pair = Found {
            at: links.next_multiple_of(pair.alignment()),
            ty: pair,
        };
        Some((pair.find("first")?, Some(pair.find("second")?)))
    }

    fn tree(&mut self, whole: Found, is_map: bool, reach: Reach) -> Option<Kind> {
        let tree = whole.find("_M_t")?;
        let (key, value) = self.node(tree, is_map, TREE_NODE)?;
        let first = tree.find("_M_header")?.find("_M_left")?.word();
        let value_at = value.map_or(0, |value| value.at);
        let walk = Walk::Tree {
            first,
            parent: TREE_PARENT,
            left: TREE_LEFT,
            right: TREE_RIGHT,
            key: key.at,
            value: value_at,
        };
        Some(self.collection(
            (key.ty, value.map(|value| value.ty)),
            tree.find("_M_node_count")?.word(),
            true,
            walk,
            reach,
        ))
    }

    fn hash_table(&mut self, whole: Found, is_map: bool, reach: Reach) -> Option<Kind> {
        let table = whole.find("_M_h")?;
        let (key, value) = self.node(table, is_map, 8)?;
        let first = table.find("_M_before_begin")?.word();
        let walk = Walk::Chain {
            first,
            next: 0,
            key: key.at,
            value: value.map_or(0, |value| value.at),
        };
        Some(self.collection(
            (key.ty, value.map(|value| value.ty)),
            table.find("_M_element_count")?.word(),
            false,
            walk,
            reach,
        ))
    }

    fn deque(&mut self, whole: Found, reach: Reach) -> Option<Kind> {
        let (start, finish) = (whole.find("_M_start")?, whole.find("_M_finish")?);
        let item = start.find("_M_cur")?.pointee()?;
        let lowered = self.lower(item, reach.contents()?);
        let size = Some(self.get(lowered).size).filter(|&size| size > 0)?;
        let per_block = (DEQUE_BLOCK_BYTES / size).max(1);
        let distance = |from: Found, to: Found, unit| {
            to.word()
                .word(Operator::Sub, from.word())
                .word(Operator::Div, Term::Const(unit))
        };
        let used = |end: Found| Some(distance(end.find("_M_first")?, end.find("_M_cur")?, size));
        let blocks = start.find("_M_node")?;
        let whole_blocks = distance(blocks, finish.find("_M_node")?, 8)
            .word(Operator::Mul, Term::Const(per_block));
        let len = whole_blocks
            .word(Operator::Add, used(finish)?)
            .word(Operator::Sub, used(start)?);
        Some(self.collection(
            (item, None),
            len,
            true,
            Walk::Blocks {
                blocks: blocks.word(),
                skip: used(start)?,
                per_block,
            },
            reach,
        ))
    }
}

/// Each `_Tuple_impl` derives from the one for the later items and from a `_Head_base` that holds its own.
fn tuple_items(whole: Found) -> Vec<Found> {
    let base = |found: Found, prefix: &str| {
        let field = found
            .ty
            .fields()
            .into_iter()
            .find(|field| field.is_base && field.ty.name().starts_with(prefix))?;
        Some(Found {
            at: found.at.wrapping_add(field.offset),
            ty: field.ty,
        })
    };
    let levels = std::iter::successors(base(whole, "_Tuple_impl<"), |&level| {
        base(level, "_Tuple_impl<")
    });
    levels
        .take(super::MAX_MEMBERS)
        .map_while(|level| base(level, "_Head_base<")?.find("_M_head_impl"))
        .collect()
}
