//! Reads arbitrary bytes as a trace.

use super::block::{Block, BlockHeader, DEFINITIONS, HEADER_BYTES, TRAILER};
use super::{BlockStore, EventSearch, SiteSet, SizeLimit, StreamItem, Trace};
use std::path::Path;

pub fn fuzz(data: &[u8]) {
    read(data);
    read(&packed(data));
}

/// Checksums and zstd would stop nearly every mutation. So `data` is also taken as blocks that are
/// not yet packed, each a header and `len` bytes.
pub fn packed(data: &[u8]) -> Vec<u8> {
    let mut file = Vec::new();
    let mut store = BlockStore::new(&mut file, SizeLimit::First(u64::MAX)).unwrap();
    for block in blocks(data) {
        store.put(&block).unwrap();
    }
    file
}

fn blocks(mut rest: &[u8]) -> Vec<Block> {
    let mut blocks = Vec::new();
    while let Some((header, after)) = rest.split_first_chunk::<HEADER_BYTES>() {
        let BlockHeader {
            kind, origin, len, ..
        } = BlockHeader::parse(header);
        let bytes;
        (bytes, rest) = after.split_at(after.len().min(len as usize));
        blocks.push(Block {
            kind,
            origin,
            bytes: bytes.to_vec(),
        });
    }
    blocks
}

/// Reads all events in order, and then some through the index. Returns whether the file opened.
pub fn read(file: &[u8]) -> bool {
    let Ok(trace) = Trace::read(file, Path::new("fuzz")) else {
        return false;
    };
    let mut texts = crate::vars::ValueTexts::default();
    let mut merged = trace.merged(trace.tasks());
    while let Some((_, item)) = merged.next() {
        if let StreamItem::Hit(hit) = item {
            for (_, probe) in hit.probes() {
                texts.join(&probe.variables, trace.types(), &hit);
            }
        }
    }
    let count = trace.event_count();
    for number in [1, count / 2, count] {
        let Some(position) = trace.position_of(number) else {
            continue;
        };
        trace.numbers(&[position]);
        if let Some(task) = trace.task(position.task) {
            let mut cursor = trace.cursor(task);
            cursor.seek(position.index);
            let before = EventSearch::new(0..position.index, SiteSet::ALL);
            cursor.last(&before, |event| event.fired().is_some());
        }
    }
    true
}

/// The inverse of `packed`, for a trace that is whole.
pub fn unpacked(file: &[u8]) -> Vec<u8> {
    let (mut blocks, mut rest) = (Vec::new(), &file[super::block::SIGNATURE_BYTES..]);
    while let Some((head, after)) = rest.split_first_chunk::<HEADER_BYTES>() {
        let packed;
        let header = BlockHeader::parse(head);
        (packed, rest) = after.split_at(header.packed_len as usize);
        blocks.extend(head);
        blocks.extend(super::block::unpack(&header, packed).unwrap());
    }
    blocks
}

/// Takes the checkpoints out of a whole trace. Returns them as lines of JSON, and the trace with `others` in their place.
pub fn swap_index(file: &[u8], others: &[u8]) -> (Vec<u8>, Vec<u8>) {
    let (mut index, mut swapped) = (Vec::new(), Vec::new());
    let mut store = BlockStore::new(&mut swapped, SizeLimit::First(u64::MAX)).unwrap();
    for mut block in blocks(&unpacked(file)) {
        if block.kind == DEFINITIONS {
            for line in std::mem::take(&mut block.bytes).split_inclusive(|&byte| byte == b'\n') {
                if line.starts_with(b"{\"checkpoint\"") {
                    index.extend(line);
                } else {
                    block.bytes.extend(line);
                }
            }
        }
        if block.kind == TRAILER {
            let definitions = Block {
                kind: DEFINITIONS,
                origin: block.origin,
                bytes: others.to_vec(),
            };
            store.put(&definitions).unwrap();
        }
        store.put(&block).unwrap();
    }
    (index, swapped)
}

#[test]
fn a_trace_has_as_many_events_without_its_index() {
    let sample = include_bytes!("../../tests/fixtures/record/format-1-indexed.trace");
    let (index, without) = swap_index(sample, b"");
    let (nothing, with) = swap_index(&without, &index);
    assert!(!index.is_empty() && nothing.is_empty());
    let count = |file: &[u8]| {
        Trace::read(file, Path::new("sample"))
            .unwrap()
            .event_count()
    };
    assert_eq!([count(&without), count(&with)], [count(sample); 2]);
}
