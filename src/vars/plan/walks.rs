//! Plans that find the first items of linked and hashed containers.
//!
//! Each is one counted loop with an item a turn, and the search for the next item is a counted loop within it. A
//! container that is damaged, or is not constructed yet, ends the walk early or yields unreadable items.

use super::Arithmetic::{Add, DivUnsigned, Mul, RemUnsigned, ShiftLeft, Sub};
use super::Comparison::{AboveOrEqual, Below, Equal, NotEqual};
use super::builder::{Builder, Spot};
use super::fetch::{Fetch, Limits};
use super::{Address, Label, Op, Operand, Temp};
use crate::dwarf::Term;
use crate::vars::value::snapshot::FIRST_PAGE_END;
use crate::vars::value::types::{BTree, Buckets, Collection, Walk};

/// From one of its first items, the next in a balanced tree is no further away than this.
const MAX_TREE_STEPS: u16 = 16;
const MAX_BTREE_HEIGHT: u16 = 10;
/// The longest run of empty buckets that is searched.
const MAX_EMPTY_BUCKETS: u16 = 64;
/// In a Swiss table, a control byte below this marks a full bucket.
const SWISS_EMPTY: u64 = 0x80;
/// In Go's table, a byte from this up marks a full entry.
const GO_FIRST_FULL: u64 = 5;
const GO_BUCKET_ENTRIES: u64 = 8;

struct Walker<'a> {
    fetch: &'a Fetch<'a>,
    collection: &'a Collection,
    spot: Spot<'a>,
    limits: Limits,
    owner: Operand,
    /// How many items are still to come.
    left: Temp,
    end: Label,
}

impl Fetch<'_> {
    pub fn collection(
        &self,
        builder: &mut Builder,
        collection: &Collection,
        spot: Spot,
        limits: Limits,
        end: Label,
    ) -> Option<()> {
        let left = builder.variable(&collection.len, spot)?;
        builder.jump_if(left, Equal, 0, end);
        let walker = Walker {
            fetch: self,
            collection,
            spot,
            limits,
            owner: builder.identity(spot)?,
            left,
            end,
        };
        match collection.walk.as_ref()? {
            Walk::Chain {
                first,
                next,
                key,
                value,
            } => walker.chain(builder, first, *next, [*key, *value]),
            Walk::Tree {
                first,
                parent,
                left,
                right,
                key,
                value,
            } => walker.tree(builder, first, [*parent, *left, *right], [*key, *value]),
            Walk::Swiss {
                control,
                mask,
                bucket,
                key,
                value,
            } => walker.swiss(builder, control, mask, *bucket, [*key, *value]),
            Walk::Ring {
                data,
                head,
                capacity,
            } => walker.ring(builder, data, head, capacity),
            Walk::Blocks {
                blocks,
                skip,
                per_block,
            } => walker.blocks(builder, blocks, skip, *per_block),
            Walk::BTree(tree) => walker.btree(builder, tree),
            Walk::Buckets(buckets) => walker.buckets(builder, buckets),
        }
    }
}

impl Walker<'_> {
    fn sizes(&self) -> [u64; 2] {
        [Some(self.collection.key), self.collection.value]
            .map(|ty| ty.map_or(0, |ty| self.fetch.types.get(ty).size))
    }

    /// Emits the key (0) or the value (1) of an item, which lies `offset` bytes from `base`.
    fn emit(&self, builder: &mut Builder, part: usize, base: Temp, offset: u64) -> Option<()> {
        if let Some(ty) = [Some(self.collection.key), self.collection.value][part] {
            builder.push(Op::EmitValue(self.owner));
            self.fetch.object(
                builder,
                ty,
                Address::at(base).plus(offset)?,
                self.limits.halved(),
            );
        }
        Some(())
    }

    fn finish_item(&self, builder: &mut Builder) {
        builder.count_down(self.left);
        builder.jump_if(self.left, Equal, 0, self.end);
    }

    fn item(&self, builder: &mut Builder, base: Temp, [key, value]: [u64; 2]) -> Option<()> {
        builder.jump_if(base, Below, FIRST_PAGE_END, self.end);
        self.emit(builder, 0, base, key)?;
        self.emit(builder, 1, base, value)?;
        self.finish_item(builder);
        Some(())
    }

    /// An item whose key and value lie in two arrays.
    fn split_item(
        &self,
        builder: &mut Builder,
        node: Temp,
        index: Temp,
        arrays: [u64; 2],
        scratch: Temp,
    ) -> Option<()> {
        for (part, size) in self.sizes().into_iter().enumerate() {
            builder.compute(scratch, index, Mul, size);
            builder.add(scratch, node);
            self.emit(builder, part, scratch, arrays[part])?;
        }
        builder.add(index, 1);
        self.finish_item(builder);
        Some(())
    }

    /// Repeats `step`, which jumps to the label that it is given once it has arrived. If it never does, the walk ends.
    fn search(
        &self,
        builder: &mut Builder,
        times: u16,
        step: impl FnOnce(&mut Builder, Label) -> Option<()>,
    ) -> Option<()> {
        let arrived = builder.label();
        builder.repeat(times, |builder| step(builder, arrived))?;
        builder.jump(self.end);
        builder.bind(arrived);
        Some(())
    }

    fn chain(&self, builder: &mut Builder, first: &Term, next: u64, item: [u64; 2]) -> Option<()> {
        let node = builder.variable(first, self.spot)?;
        builder.repeat(self.limits.items, |builder| {
            self.item(builder, node, item)?;
            builder.load(node, node, next, 8)
        })
    }

    fn tree(
        &self,
        builder: &mut Builder,
        first: &Term,
        [parent, left, right]: [u64; 3],
        item: [u64; 2],
    ) -> Option<()> {
        let node = builder.variable(first, self.spot)?;
        builder.repeat(self.limits.items, |builder| {
            self.item(builder, node, item)?;
            let (next, child, climb, done) = (
                builder.temp()?,
                builder.temp()?,
                builder.label(),
                builder.label(),
            );
            builder.load(next, node, right, 8)?;
            builder.jump_if(next, Equal, 0, climb);
            self.search(builder, MAX_TREE_STEPS, |builder, arrived| {
                builder.set(node, next);
                builder.load(next, node, left, 8)?;
                builder.jump_if(next, Equal, 0, arrived);
                Some(())
            })?;
            builder.jump(done);
            builder.bind(climb);
            self.search(builder, MAX_TREE_STEPS, |builder, arrived| {
                builder.set(child, node);
                builder.load(node, child, parent, 8)?;
                builder.load(next, node, right, 8)?;
                builder.jump_if(next, NotEqual, child, arrived);
                Some(())
            })?;
            builder.bind(done);
            Some(())
        })
    }

    fn swiss(
        &self,
        builder: &mut Builder,
        control: &Term,
        mask: &Term,
        bucket: u64,
        item: [u64; 2],
    ) -> Option<()> {
        let (control, mask) = (
            builder.operand(control, self.spot)?,
            builder.operand(mask, self.spot)?,
        );
        let (index, scratch) = (
            builder.variable(&Term::Const(0), self.spot)?,
            builder.temp()?,
        );
        builder.jump_if(control, Below, FIRST_PAGE_END, self.end);
        builder.repeat(self.limits.items, |builder| {
            self.search(builder, MAX_EMPTY_BUCKETS, |builder, arrived| {
                builder.jump_if(mask, Below, index, self.end);
                builder.compute(scratch, control, Add, index);
                builder.load(scratch, scratch, 0, 1)?;
                builder.add(index, 1);
                builder.jump_if(scratch, Below, SWISS_EMPTY, arrived);
                Some(())
            })?;
            builder.compute(scratch, index, Mul, bucket);
            builder.compute(scratch, control, Sub, scratch);
            self.item(builder, scratch, item)
        })
    }

    fn ring(&self, builder: &mut Builder, data: &Term, head: &Term, capacity: &Term) -> Option<()> {
        let (data, capacity) = (
            builder.operand(data, self.spot)?,
            builder.operand(capacity, self.spot)?,
        );
        let (index, item) = (builder.variable(head, self.spot)?, builder.temp()?);
        builder.repeat(self.limits.items, |builder| {
            builder.compute(item, index, RemUnsigned, capacity);
            builder.compute(item, item, Mul, self.sizes()[0]);
            builder.add(item, data);
            builder.add(index, 1);
            self.item(builder, item, [0, 0])
        })
    }

    fn blocks(
        &self,
        builder: &mut Builder,
        blocks: &Term,
        skip: &Term,
        per_block: u64,
    ) -> Option<()> {
        let (blocks, index) = (
            builder.operand(blocks, self.spot)?,
            builder.variable(skip, self.spot)?,
        );
        let (item, within) = (builder.temp()?, builder.temp()?);
        builder.repeat(self.limits.items, |builder| {
            builder.compute(item, index, DivUnsigned, per_block);
            builder.compute(item, item, Mul, 8);
            builder.add(item, blocks);
            builder.load(item, item, 0, 8)?;
            builder.compute(within, index, RemUnsigned, per_block);
            builder.compute(within, within, Mul, self.sizes()[0]);
            builder.add(item, within);
            builder.add(index, 1);
            self.item(builder, item, [0, 0])
        })
    }

    /// `index` is an edge of `node`. Go down along it to a leaf, and then up to the first node that has a key left.
    fn btree(&self, builder: &mut Builder, tree: &BTree) -> Option<()> {
        let (node, height) = (
            builder.variable(&tree.root, self.spot)?,
            builder.variable(&tree.height, self.spot)?,
        );
        let (index, scratch) = (
            builder.variable(&Term::Const(0), self.spot)?,
            builder.temp()?,
        );
        builder.repeat(self.limits.items, |builder| {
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
                builder.jump_if(node, Below, FIRST_PAGE_END, self.end);
                builder.load(scratch, node, tree.len, 2)?;
                builder.jump_if(index, Below, scratch, arrived);
                builder.load(index, node, tree.index_in_parent, 2)?;
                builder.add(height, 1);
                builder.load(node, node, tree.parent, 8)
            })?;
            self.split_item(builder, node, index, [tree.keys, tree.values], scratch)
        })
    }

    /// While the table grows, the entries that have not moved yet are not found.
    fn buckets(&self, builder: &mut Builder, table: &Buckets) -> Option<()> {
        let (head, heads_left) = (
            builder.variable(&table.first, self.spot)?,
            builder.variable(&table.log_count, self.spot)?,
        );
        let (bucket, index, scratch) = (builder.temp()?, builder.temp()?, builder.temp()?);
        builder.jump_if(head, Below, FIRST_PAGE_END, self.end);
        builder.compute(heads_left, 1, ShiftLeft, heads_left);
        builder.set(bucket, head);
        builder.set(index, 0);
        builder.repeat(self.limits.items, |builder| {
            self.search(builder, MAX_EMPTY_BUCKETS, |builder, arrived| {
                let within = builder.label();
                builder.jump_if(index, Below, GO_BUCKET_ENTRIES, within);
                builder.set(index, 0);
                builder.load(bucket, bucket, table.overflow, 8)?;
                builder.jump_if(bucket, NotEqual, 0, within);
                builder.count_down(heads_left);
                builder.jump_if(heads_left, Equal, 0, self.end);
                builder.add(head, table.size);
                builder.set(bucket, head);
                builder.bind(within);
                builder.compute(scratch, bucket, Add, index);
                builder.load(scratch, scratch, 0, 1)?;
                builder.jump_if(scratch, AboveOrEqual, GO_FIRST_FULL, arrived);
                builder.add(index, 1);
                Some(())
            })?;
            self.split_item(builder, bucket, index, [table.keys, table.values], scratch)
        })
    }
}
