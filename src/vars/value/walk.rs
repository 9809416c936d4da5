//! How a plan finds the items of a container whose items are scattered. A trace does not store this.
//!
//! Terms are relative to the container. All other numbers are offsets or sizes in bytes.

use crate::dwarf::Term;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Walk {
    Chain(Chain),
    Tree(BinaryTree),
    Swiss(SwissTable),
    Ring(RingBuffer),
    Blocks(BlockArray),
    BTree(BTree),
    Buckets(BucketTable),
}

/// Where the key and the value are in a node or a bucket. A list or a set has only keys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct ItemOffsets {
    pub key: u64,
    pub value: u64,
}

/// Nodes that each point to the next.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Chain {
    pub first: Term,
    pub next: u64,
    /// In a container that keeps no count, the address that its last node points to.
    pub end: Option<Term>,
    pub item: ItemOffsets,
}

/// A binary tree whose nodes know their parents. `first` is its leftmost node.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct BinaryTree {
    pub first: Term,
    pub parent: u64,
    pub left: u64,
    pub right: u64,
    pub item: ItemOffsets,
}

/// hashbrown's table: control bytes, with the buckets below them in falling order.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SwissTable {
    pub control: Term,
    /// One less than the number of buckets.
    pub mask: Term,
    pub bucket_bytes: u64,
    pub item: ItemOffsets,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RingBuffer {
    pub data: Term,
    /// The index of the first item.
    pub head: Term,
    pub capacity: Term,
}

/// Blocks of `per_block` items, found through an array of pointers. The first `skip` items are unused.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct BlockArray {
    pub blocks: Term,
    pub skip: Term,
    pub per_block: u64,
}

/// Rust's B-tree. Each node has arrays of keys and values, and an inner node one of edges too.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct BTree {
    pub root: Term,
    pub height: Term,
    pub parent: u64,
    pub index_in_parent: u64,
    pub len: u64,
    pub keys: u64,
    pub values: u64,
    pub edges: u64,
}

/// Go's table: buckets of eight entries, each with a byte that tells whether it is used.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct BucketTable {
    pub first: Term,
    pub log_count: Term,
    pub size: u64,
    pub keys: u64,
    pub values: u64,
    pub overflow: u64,
}
