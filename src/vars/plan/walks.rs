//! Plans that find the first items of linked and hashed containers.
//!
//! Each is one counted loop with an item an iteration, and the search for the next item is a counted
//! loop within it. A container that is damaged, or is not constructed yet, ends the walk early or
//! yields unreadable items.

use super::builder::{ObjectLocation, SlotBuilder};
use super::ops::Arithmetic::{Add, DivUnsigned, Mul, RemUnsigned, ShiftLeft, Sub};
use super::ops::Comparison::{AboveOrEqual, Below, Equal, NotEqual};
use super::ops::{Address, Label, Op, Operand, Temp};
use crate::dwarf::Term;
use crate::vars::value::snapshot::FIRST_PAGE_END;
use crate::vars::value::types::{Collection, TypeId, Types};
use crate::vars::value::walk::{
    BTree, BinaryTree, BlockArray, BucketTable, Chain, ItemOffsets, RingBuffer, SwissTable, Walk,
};

/// From one of its first items, the next in a balanced tree is no further away than this.
const MAX_TREE_STEPS: u16 = 16;
/// An inner node of Rust's B-tree has at least six edges, so this allows for sixty million items.
const MAX_BTREE_HEIGHT: u16 = 10;
/// The longest run of empty buckets that is searched.
const MAX_EMPTY_BUCKETS: u16 = 64;
/// In a Swiss table, a control byte below this marks a full bucket.
const SWISS_EMPTY: u64 = 0x80;
/// In Go's table, a byte from this up marks a full entry.
const GO_FIRST_FULL: u64 = 5;
const GO_BUCKET_ENTRIES: u64 = 8;

/// A container to be walked, and what to do with its items.
pub struct WalkRequest<'a> {
    pub types: &'a Types,
    pub collection: &'a Collection,
    pub container: ObjectLocation<'a>,
    pub max_items: u16,
    /// Adds the ops that fetch a key or a value of this type at this address.
    pub fetch: &'a dyn Fn(&mut SlotBuilder, TypeId, Address),
    /// Where the plan goes on after the walk.
    pub end: Label,
}

/// Adds the ops of the walk. `None` if they do not fit in the slot.
pub fn add_walk(builder: &mut SlotBuilder, request: WalkRequest) -> Option<()> {
    let WalkRequest {
        collection,
        container,
        end,
        ..
    } = request;
    let items_left = builder.variable(&collection.len, container)?;
    builder.jump_if(items_left, Equal, 0, end);
    let owner = builder.snapshot_address(container)?;
    let walker = CollectionWalker {
        request,
        owner,
        items_left,
    };
    match collection.walk.as_ref()? {
        Walk::Chain(chain) => walker.chain(builder, chain),
        Walk::Tree(tree) => walker.tree(builder, tree),
        Walk::Swiss(table) => walker.swiss(builder, table),
        Walk::Ring(ring) => walker.ring(builder, ring),
        Walk::Blocks(array) => walker.blocks(builder, array),
        Walk::BTree(tree) => walker.btree(builder, tree),
        Walk::Buckets(table) => walker.buckets(builder, table),
    }
}

struct CollectionWalker<'a> {
    request: WalkRequest<'a>,
    /// The container's address, which is emitted in front of each key and each value.
    owner: Operand,
    items_left: Temp,
}

impl CollectionWalker<'_> {
    fn operand(&self, builder: &mut SlotBuilder, term: &Term) -> Option<Operand> {
        builder.operand(term, self.request.container)
    }

    fn variable(&self, builder: &mut SlotBuilder, term: &Term) -> Option<Temp> {
        builder.variable(term, self.request.container)
    }

    fn item_size(&self) -> u64 {
        self.request.types.size(self.request.collection.key)
    }

    fn emit(&self, builder: &mut SlotBuilder, ty: TypeId, base: Temp, offset: u64) -> Option<()> {
        builder.push(Op::EmitValue(self.owner));
        (self.request.fetch)(builder, ty, Address::at(base).plus(offset)?);
        Some(())
    }

    fn finish_item(&self, builder: &mut SlotBuilder) {
        builder.count_down(self.items_left);
        builder.jump_if(self.items_left, Equal, 0, self.request.end);
    }

    /// Emits an item whose key and value lie in one node.
    fn item(&self, builder: &mut SlotBuilder, node: Temp, offsets: ItemOffsets) -> Option<()> {
        builder.jump_if(node, Below, FIRST_PAGE_END, self.request.end);
        self.emit(builder, self.request.collection.key, node, offsets.key)?;
        if let Some(value) = self.request.collection.value {
            self.emit(builder, value, node, offsets.value)?;
        }
        self.finish_item(builder);
        Some(())
    }

    /// Emits an item whose key and value lie in two arrays of a node, and advances `index`.
    fn split_item(
        &self,
        builder: &mut SlotBuilder,
        node: Temp,
        index: Temp,
        arrays: ItemOffsets,
        scratch: Temp,
    ) -> Option<()> {
        let mut emit = |ty, array| {
            builder.compute(scratch, index, Mul, self.request.types.size(ty));
            builder.add(scratch, node);
            self.emit(builder, ty, scratch, array)
        };
        emit(self.request.collection.key, arrays.key)?;
        if let Some(value) = self.request.collection.value {
            emit(value, arrays.value)?;
        }
        builder.add(index, 1);
        self.finish_item(builder);
        Some(())
    }

    /// Repeats `step`, which jumps to the label that it is given once it has arrived. If it never does,
    /// the walk ends.
    fn search(
        &self,
        builder: &mut SlotBuilder,
        times: u16,
        step: impl FnOnce(&mut SlotBuilder, Label) -> Option<()>,
    ) -> Option<()> {
        let arrived = builder.label();
        builder.repeat(times, |builder| step(builder, arrived))?;
        builder.jump(self.request.end);
        builder.bind(arrived);
        Some(())
    }

    fn chain(&self, builder: &mut SlotBuilder, chain: &Chain) -> Option<()> {
        let node = self.variable(builder, &chain.first)?;
        let last_link = match &chain.end {
            Some(end) => Some(self.operand(builder, end)?),
            None => None,
        };
        let after_items = builder.label();
        builder.repeat(self.request.max_items, |builder| {
            if let Some(last_link) = last_link {
                builder.jump_if(node, Equal, last_link, after_items);
            }
            self.item(builder, node, chain.item)?;
            builder.load(node, node, chain.next, 8)
        })?;
        builder.bind(after_items);
        if let Some(last_link) = last_link {
            // With no count, an item at address 0 tells the decoder that it has seen them all.
            builder.jump_if(node, NotEqual, last_link, self.request.end);
            builder.push(Op::EmitValue(self.owner));
            builder.push(Op::EmitValue(0.into()));
        }
        Some(())
    }

    /// The next node is the leftmost one below the right child. If there is no such child, it is the
    /// first ancestor that is reached from its left.
    fn tree(&self, builder: &mut SlotBuilder, tree: &BinaryTree) -> Option<()> {
        let node = self.variable(builder, &tree.first)?;
        builder.repeat(self.request.max_items, |builder| {
            self.item(builder, node, tree.item)?;
            let next = builder.temp()?;
            let child = builder.temp()?;
            let climb = builder.label();
            let done = builder.label();
            builder.load(next, node, tree.right, 8)?;
            builder.jump_if(next, Equal, 0, climb);
            self.search(builder, MAX_TREE_STEPS, |builder, arrived| {
                builder.set(node, next);
                builder.load(next, node, tree.left, 8)?;
                builder.jump_if(next, Equal, 0, arrived);
                Some(())
            })?;
            builder.jump(done);
            builder.bind(climb);
            self.search(builder, MAX_TREE_STEPS, |builder, arrived| {
                builder.set(child, node);
                builder.load(node, child, tree.parent, 8)?;
                builder.load(next, node, tree.right, 8)?;
                builder.jump_if(next, NotEqual, child, arrived);
                Some(())
            })?;
            builder.bind(done);
            Some(())
        })
    }

    fn swiss(&self, builder: &mut SlotBuilder, table: &SwissTable) -> Option<()> {
        let control = self.operand(builder, &table.control)?;
        let mask = self.operand(builder, &table.mask)?;
        let index = self.variable(builder, &Term::Const(0))?;
        let scratch = builder.temp()?;
        builder.jump_if(control, Below, FIRST_PAGE_END, self.request.end);
        builder.repeat(self.request.max_items, |builder| {
            self.search(builder, MAX_EMPTY_BUCKETS, |builder, arrived| {
                builder.jump_if(mask, Below, index, self.request.end);
                builder.compute(scratch, control, Add, index);
                builder.load(scratch, scratch, 0, 1)?;
                builder.add(index, 1);
                builder.jump_if(scratch, Below, SWISS_EMPTY, arrived);
                Some(())
            })?;
            builder.compute(scratch, index, Mul, table.bucket_bytes);
            builder.compute(scratch, control, Sub, scratch);
            self.item(builder, scratch, table.item)
        })
    }

    fn ring(&self, builder: &mut SlotBuilder, ring: &RingBuffer) -> Option<()> {
        let data = self.operand(builder, &ring.data)?;
        let capacity = self.operand(builder, &ring.capacity)?;
        let index = self.variable(builder, &ring.head)?;
        let item = builder.temp()?;
        builder.repeat(self.request.max_items, |builder| {
            builder.compute(item, index, RemUnsigned, capacity);
            builder.compute(item, item, Mul, self.item_size());
            builder.add(item, data);
            builder.add(index, 1);
            self.item(builder, item, ItemOffsets::default())
        })
    }

    fn blocks(&self, builder: &mut SlotBuilder, array: &BlockArray) -> Option<()> {
        let blocks = self.operand(builder, &array.blocks)?;
        let index = self.variable(builder, &array.skip)?;
        let item = builder.temp()?;
        let within = builder.temp()?;
        builder.repeat(self.request.max_items, |builder| {
            builder.compute(item, index, DivUnsigned, array.per_block);
            builder.compute(item, item, Mul, 8);
            builder.add(item, blocks);
            builder.load(item, item, 0, 8)?;
            builder.compute(within, index, RemUnsigned, array.per_block);
            builder.compute(within, within, Mul, self.item_size());
            builder.add(item, within);
            builder.add(index, 1);
            self.item(builder, item, ItemOffsets::default())
        })
    }

    /// `index` is an edge of `node`. The walk goes down along it to a leaf, and then up to the first
    /// node that has a key left.
    fn btree(&self, builder: &mut SlotBuilder, tree: &BTree) -> Option<()> {
        let node = self.variable(builder, &tree.root)?;
        let height = self.variable(builder, &tree.height)?;
        let index = self.variable(builder, &Term::Const(0))?;
        let scratch = builder.temp()?;
        builder.repeat(self.request.max_items, |builder| {
            self.search(builder, MAX_BTREE_HEIGHT, |builder, arrived| {
                builder.jump_if(height, Equal, 0, arrived);
                builder.compute(scratch, index, Mul, 8);
                builder.add(scratch, node);
                builder.load(node, scratch, tree.edges, 8)?;
                builder.set(index, 0);
                builder.count_down(height);
                Some(())
            })?;
            self.search(builder, MAX_BTREE_HEIGHT, |builder, arrived| {
                builder.jump_if(node, Below, FIRST_PAGE_END, self.request.end);
                builder.load(scratch, node, tree.len, 2)?;
                builder.jump_if(index, Below, scratch, arrived);
                builder.load(index, node, tree.index_in_parent, 2)?;
                builder.add(height, 1);
                builder.load(node, node, tree.parent, 8)
            })?;
            let arrays = ItemOffsets {
                key: tree.keys,
                value: tree.values,
            };
            self.split_item(builder, node, index, arrays, scratch)
        })
    }

    /// Each bucket of the table is the head of a chain of overflow buckets. While the table grows, the
    /// entries that have not moved yet are not found.
    fn buckets(&self, builder: &mut SlotBuilder, table: &BucketTable) -> Option<()> {
        let head = self.variable(builder, &table.first)?;
        let heads_left = self.variable(builder, &table.log_count)?;
        let bucket = builder.temp()?;
        let index = builder.temp()?;
        let scratch = builder.temp()?;
        builder.jump_if(head, Below, FIRST_PAGE_END, self.request.end);
        builder.compute(heads_left, 1, ShiftLeft, heads_left);
        builder.set(bucket, head);
        builder.set(index, 0);
        builder.repeat(self.request.max_items, |builder| {
            self.search(builder, MAX_EMPTY_BUCKETS, |builder, arrived| {
                let within = builder.label();
                builder.jump_if(index, Below, GO_BUCKET_ENTRIES, within);
                builder.set(index, 0);
                builder.load(bucket, bucket, table.overflow, 8)?;
                builder.jump_if(bucket, NotEqual, 0, within);
                builder.count_down(heads_left);
                builder.jump_if(heads_left, Equal, 0, self.request.end);
                builder.add(head, table.size);
                builder.set(bucket, head);
                builder.bind(within);
                builder.compute(scratch, bucket, Add, index);
                builder.load(scratch, scratch, 0, 1)?;
                builder.jump_if(scratch, AboveOrEqual, GO_FIRST_FULL, arrived);
                builder.add(index, 1);
                Some(())
            })?;
            let arrays = ItemOffsets {
                key: table.keys,
                value: table.values,
            };
            self.split_item(builder, bucket, index, arrays, scratch)
        })
    }
}
