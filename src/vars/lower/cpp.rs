//! The containers of libstdc++, under both its ABIs, and the strings, vectors and pointers of libc++.
//!
//! Where two names are tried, the first is libstdc++'s and the second is libc++'s.

use super::layout::{
    CollectionLayout, LibraryLayout, MAX_MEMBERS, NamedMember, NestedMember, SequenceLength,
    VariantLayout, numbered, stem,
};
use crate::dwarf::{Operator, ScalarEncoding, Term, TypeDie, TypeShape};
use crate::vars::value::types::size_mask;
use crate::vars::value::walk::{BinaryTree, BlockArray, Chain, ItemOffsets, Walk};

/// `_Rb_tree_node_base` is a colour and these three links. The item follows it.
const TREE_PARENT: u64 = 8;
const TREE_LEFT: u64 = 16;
const TREE_RIGHT: u64 = 24;
const TREE_LINKS_BYTES: u64 = 32;
/// The links in front of the item in a node of a doubly and of a singly linked list.
const LIST_LINKS_BYTES: u64 = 16;
const CHAIN_LINK_BYTES: u64 = 8;
/// `_GLIBCXX_DEQUE_BUF_SIZE`
const DEQUE_BLOCK_BYTES: u64 = 512;
/// Under the old ABI a string points at its characters. Its length, its capacity and a count of
/// references lie in front of them.
const OLD_STRING_HEADER_BYTES: u64 = 24;

/// Gives a type with its members, which may be in another unit than its declaration.
pub type Completer<'a> = dyn FnMut(TypeDie) -> Option<TypeDie> + 'a;

pub fn is_standard(ty: TypeDie) -> bool {
    let scope = ty.scope();
    scope == "std" || scope.starts_with("std::")
}

/// The size and the layout of `std::string`. It is instantiated in the library, so clang describes
/// none of its members, but the ABI fixes them.
pub fn narrow_string(ty: TypeDie) -> Option<(u64, LibraryLayout)> {
    if !ty.name().starts_with("basic_string<char,") {
        return None;
    }
    let first_word = Term::Field(0, 8);
    let (size, data, len) = match ty.scope().as_str() {
        "std::__cxx11" => (32, first_word, Term::Field(8, 8)),
        "std" => (8, first_word.clone(), old_string_length(first_word)),
        "std::__1" => {
            // The lowest bit tells a string on the heap from one that is stored in place.
            let is_long = Term::Field(0, 1).word(Operator::And, Term::Const(1));
            let short_len = Term::Field(0, 1).word(Operator::Shr, Term::Const(1));
            let data = is_long
                .clone()
                .select(Term::Field(16, 8), Term::Object.plus(1));
            (24, data, is_long.select(Term::Field(8, 8), short_len))
        }
        _ => return None,
    };
    // An allocator with state makes it larger, and moves the members.
    if ty.size().is_some_and(|stated| stated != size) {
        return None;
    }
    Some((size, LibraryLayout::Text { data, len }))
}

fn old_string_length(data: Term) -> Term {
    data.plus(OLD_STRING_HEADER_BYTES.wrapping_neg()).load(8)
}

pub fn layout(ty: TypeDie, complete: &mut Completer) -> Option<LibraryLayout> {
    let name = ty.name();
    // Finding a scope is slow, and all the types here but one are templates.
    if (!name.contains('<') && name != "path") || !is_standard(ty) {
        return None;
    }
    let whole = NestedMember::whole(ty);
    Some(match stem(&name) {
        "basic_string" => string(whole)?,
        "basic_string_view" => string_view(whole)?,
        "vector" if name.starts_with("vector<bool,") => bit_vector(whole)?,
        "vector" => {
            let start = whole.find_any(&["_M_start", "__begin_"])?;
            let finish = whole.find_any(&["_M_finish", "__end_"])?;
            LibraryLayout::Sequence {
                item: start.pointee()?,
                data: start.word(),
                len: SequenceLength::Bytes(bytes_between(start, finish)),
            }
        }
        "span" => sequence(whole.find("_M_ptr")?, whole.find("_M_extent_value")?)?,
        "initializer_list" => sequence(whole.find("_M_array")?, whole.find("_M_len")?)?,
        "array" => LibraryLayout::Wrapper(whole.find_any(&["_M_elems", "__elems_"])?),
        "atomic" => LibraryLayout::Wrapper(whole.find("_M_i").or_else(|| whole.find("_M_p"))?),
        "stack" | "queue" | "priority_queue" => LibraryLayout::Wrapper(whole.find("c")?),
        "path" => LibraryLayout::Wrapper(whole.find("_M_pathname")?),
        "pair" => LibraryLayout::OpenStruct,
        "tuple" => tuple(whole)?,
        "unique_ptr" => unique_pointer(whole)?,
        "shared_ptr" => smart_pointer(whole.find_any(&["_M_ptr", "__ptr_"])?),
        "reference_wrapper" => smart_pointer(whole.find("_M_data")?),
        "weak_ptr" => LibraryLayout::Address {
            at: whole.find_any(&["_M_ptr", "__ptr_"])?.at,
        },
        "optional" => optional(whole)?,
        "variant" => variant(whole)?,
        "map" | "multimap" => tree(whole, true, complete)?,
        "set" | "multiset" => tree(whole, false, complete)?,
        "unordered_map" | "unordered_multimap" => hash_table(whole, true, complete)?,
        "unordered_set" | "unordered_multiset" => hash_table(whole, false, complete)?,
        "list" => list(whole, complete)?,
        "forward_list" => forward_list(whole, complete)?,
        "deque" => deque(whole, complete)?,
        _ => return None,
    })
}

fn bytes_between(from: NestedMember, to: NestedMember) -> Term {
    to.word().word(Operator::Sub, from.word())
}

fn sequence(data: NestedMember, len: NestedMember) -> Option<LibraryLayout> {
    Some(LibraryLayout::Sequence {
        item: data.pointee()?,
        data: data.word(),
        len: SequenceLength::Items(len.word()),
    })
}

fn string(whole: NestedMember) -> Option<LibraryLayout> {
    // For the strings that the library instantiates, clang does not describe the struct around the
    // pointer. Their allocator is empty, so the pointer is all that it holds.
    let data = whole.find_any(&["_M_p", "_M_dataplus"])?.word();
    let len = match whole.find("_M_string_length") {
        Some(len) => len.word(),
        None if whole.ty.scope() == "std" => old_string_length(data.clone()),
        None => return None,
    };
    characters(whole.ty.argument(0)?, data, len)
}

fn string_view(whole: NestedMember) -> Option<LibraryLayout> {
    let data = whole.find_any(&["_M_str", "__data"])?;
    let len = whole.find_any(&["_M_len", "__size"])?;
    characters(data.pointee()?, data.word(), len.word())
}

/// Text if its units are bytes, and otherwise a list of them.
fn characters(unit: TypeDie, data: Term, len: Term) -> Option<LibraryLayout> {
    let is_character = matches!(
        unit.shape(),
        TypeShape::Scalar(ScalarEncoding::Char { .. } | ScalarEncoding::Rune)
    );
    if is_character && unit.size()? == 1 {
        return Some(LibraryLayout::Text { data, len });
    }
    Some(LibraryLayout::Sequence {
        item: unit,
        data,
        len: SequenceLength::Items(len),
    })
}

fn bit_vector(whole: NestedMember) -> Option<LibraryLayout> {
    let start = whole.find("_M_start")?.find("_M_p")?;
    let finish = whole.find("_M_finish")?;
    let in_whole_words =
        bytes_between(start, finish.find("_M_p")?).word(Operator::Mul, Term::Const(8));
    let len = in_whole_words.word(Operator::Add, finish.find("_M_offset")?.number()?);
    Some(LibraryLayout::Bits {
        data: start.word(),
        len,
    })
}

fn smart_pointer(pointer: NestedMember) -> LibraryLayout {
    match pointer.pointee() {
        Some(of) => LibraryLayout::Owner {
            of,
            at: pointer.at,
            skip: 0,
        },
        None => LibraryLayout::Address { at: pointer.at },
    }
}

/// It holds a pair of the pointer and the deleter, which may be a pointer to a function.
fn unique_pointer(whole: NestedMember) -> Option<LibraryLayout> {
    let mut parts = whole.all("_M_head_impl").chain(whole.all("__value_"));
    let pointer = parts.find(|part| {
        part.pointee()
            .is_some_and(|to| to.shape() != TypeShape::Function)
    })?;
    Some(smart_pointer(pointer))
}

/// Each `_Tuple_impl` derives from the one for the later items, and from a `_Head_base` that holds its own.
fn tuple(whole: NestedMember) -> Option<LibraryLayout> {
    let base = |class: NestedMember, prefix: &str| {
        let fields = class.ty.fields();
        let base = fields
            .iter()
            .find(|field| field.is_base && field.ty.name().starts_with(prefix))?;
        Some(class.child(base))
    };
    let mut items = Vec::new();
    let mut level = whole;
    while let Some(next) = base(level, "_Tuple_impl<")
        && items.len() < MAX_MEMBERS
    {
        let head = base(next, "_Head_base<")?;
        // An item of an empty class may be the base of its `_Head_base`.
        items.push(head.find("_M_head_impl").or_else(|| base(head, ""))?);
        level = next;
    }
    if items.is_empty() && whole.ty.name() != "tuple<>" {
        return None;
    }
    Some(LibraryLayout::Tuple(numbered(items)))
}

fn optional(whole: NestedMember) -> Option<LibraryLayout> {
    let tag = whole.find_any(&["_M_engaged", "__engaged_"])?.number()?;
    let value = NamedMember {
        name: String::new(),
        member: whole.find_any(&["_M_value", "__val_"])?,
    };
    let empty = VariantLayout {
        tag: Some(0),
        name: Some("nullopt".into()),
        members: Vec::new(),
    };
    let full = VariantLayout {
        tag: Some(1),
        name: None,
        members: vec![value],
    };
    Some(LibraryLayout::Variants {
        tag,
        variants: vec![empty, full],
    })
}

/// Its storage is a union of the first alternative and of the union of the rest.
fn variant(whole: NestedMember) -> Option<LibraryLayout> {
    let tag = whole.find("_M_index")?;
    let storage = whole.find("_M_u")?;
    let unions = std::iter::successors(Some(storage), |union| union.find("_M_rest"));
    let types = unions.map_while(|union| union.find("_M_first")?.ty.argument(0));
    let mut variants = Vec::new();
    for (index, member) in (0..).zip(numbered(
        types.map(|ty| NestedMember { at: storage.at, ty }),
    )) {
        variants.push(VariantLayout {
            tag: Some(index),
            name: None,
            members: vec![member],
        });
    }
    variants.push(VariantLayout {
        tag: Some(size_mask(tag.ty.size()?)),
        name: Some("valueless".into()),
        members: Vec::new(),
    });
    Some(LibraryLayout::Variants {
        tag: tag.number()?,
        variants,
    })
}

/// The item in a node of a linked container, split into a key and a value if it is a map's.
struct NodeItem {
    key: NestedMember,
    value: Option<NestedMember>,
}

impl NodeItem {
    /// The item follows `links` bytes of links, at its own alignment.
    fn new(item: TypeDie, is_map: bool, links: u64, complete: &mut Completer) -> Option<NodeItem> {
        let defined = complete(item)?;
        let at = links.next_multiple_of(defined.alignment());
        if !is_map {
            return Some(NodeItem {
                key: NestedMember { at, ty: item },
                value: None,
            });
        }
        let pair = NestedMember { at, ty: defined };
        Some(NodeItem {
            key: pair.find("first")?,
            value: Some(pair.find("second")?),
        })
    }

    fn offsets(&self) -> ItemOffsets {
        ItemOffsets {
            key: self.key.at,
            value: self.value.map_or(0, |value| value.at),
        }
    }

    fn collection(&self, len: Option<Term>, ordered: bool, walk: Walk) -> LibraryLayout {
        LibraryLayout::Collection(CollectionLayout {
            key: self.key.ty,
            value: self.value.map(|value| value.ty),
            len,
            ordered,
            walk,
        })
    }
}

fn tree(whole: NestedMember, is_map: bool, complete: &mut Completer) -> Option<LibraryLayout> {
    let tree = whole.find("_M_t")?;
    let item = NodeItem::new(tree.ty.argument(1)?, is_map, TREE_LINKS_BYTES, complete)?;
    let walk = Walk::Tree(BinaryTree {
        first: tree.find("_M_header")?.find("_M_left")?.word(),
        parent: TREE_PARENT,
        left: TREE_LEFT,
        right: TREE_RIGHT,
        item: item.offsets(),
    });
    Some(item.collection(Some(tree.find("_M_node_count")?.word()), true, walk))
}

fn hash_table(
    whole: NestedMember,
    is_map: bool,
    complete: &mut Completer,
) -> Option<LibraryLayout> {
    let table = whole.find("_M_h")?;
    let item = NodeItem::new(table.ty.argument(1)?, is_map, CHAIN_LINK_BYTES, complete)?;
    let walk = Walk::Chain(Chain {
        first: table.find("_M_before_begin")?.word(),
        next: 0,
        end: None,
        item: item.offsets(),
    });
    Some(item.collection(Some(table.find("_M_element_count")?.word()), false, walk))
}

/// Its nodes form a ring with a head that is in the list itself. The old ABI keeps no count.
fn list(whole: NestedMember, complete: &mut Completer) -> Option<LibraryLayout> {
    let head = whole.find("_M_node")?;
    let item = NodeItem::new(whole.ty.argument(0)?, false, LIST_LINKS_BYTES, complete)?;
    let len = head.find("_M_size").map(NestedMember::word);
    let end = if len.is_some() {
        None
    } else {
        Some(Term::Object.plus(head.at))
    };
    let walk = Walk::Chain(Chain {
        first: head.word(),
        next: 0,
        end,
        item: item.offsets(),
    });
    Some(item.collection(len, true, walk))
}

fn forward_list(whole: NestedMember, complete: &mut Completer) -> Option<LibraryLayout> {
    let item = NodeItem::new(whole.ty.argument(0)?, false, CHAIN_LINK_BYTES, complete)?;
    let walk = Walk::Chain(Chain {
        first: whole.find("_M_head")?.word(),
        next: 0,
        end: Some(Term::Const(0)),
        item: item.offsets(),
    });
    Some(item.collection(None, true, walk))
}

/// Each end is an iterator, which points at a block, at that block's start and at an item in it.
fn deque(whole: NestedMember, complete: &mut Completer) -> Option<LibraryLayout> {
    let start = whole.find("_M_start")?;
    let finish = whole.find("_M_finish")?;
    let item = start.find("_M_cur")?.pointee()?;
    let size = match narrow_string(item.peeled()?) {
        Some((size, _)) => size,
        None => complete(item)?.size()?,
    };
    let per_block = DEQUE_BLOCK_BYTES.checked_div(size)?.max(1);
    let index_in_block = |end: NestedMember| {
        Some(
            bytes_between(end.find("_M_first")?, end.find("_M_cur")?)
                .word(Operator::Div, Term::Const(size)),
        )
    };
    let first_block = start.find("_M_node")?;
    let len = bytes_between(first_block, finish.find("_M_node")?)
        .word(Operator::Div, Term::Const(8))
        .word(Operator::Mul, Term::Const(per_block))
        .word(Operator::Add, index_in_block(finish)?)
        .word(Operator::Sub, index_in_block(start)?);
    Some(LibraryLayout::Collection(CollectionLayout {
        key: item,
        value: None,
        len: Some(len),
        ordered: true,
        walk: Walk::Blocks(BlockArray {
            blocks: first_block.word(),
            skip: index_in_block(start)?,
            per_block,
        }),
    }))
}
