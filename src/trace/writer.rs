//! Turns hits and notes into blocks.
//!
//! Definitions always go out before the events that use them, so any run of whole blocks from the start is a trace.

use super::block::{self, Block, Definition, Fact, Origin, Trailer};
use super::encode::{self, Draft, Encoder, RawHit};
use super::note::Note;
use super::raw::{Batch, SiteId, TaskId};
use super::site::{Recording, Site};
use crate::dwarf::Symbol;
use crate::vars::Types;
use rustc_hash::FxHashMap;
use std::borrow::Cow;

const SYMBOLS_A_LINE: usize = 1024;
/// The open blocks of all tasks share this, as a reader that merges them holds one block of each too.
const OPEN_BYTES: usize = 8 << 20;
const SMALLEST_BLOCK_BYTES: usize = 256;

const ALWAYS_JSON: &str = "what a trace holds has no map with keys that are not text";

/// Takes blocks in order. What becomes of a failure is its own affair.
pub trait BlockSink {
    fn put(&mut self, block: Block);
}

impl BlockSink for Vec<Block> {
    fn put(&mut self, block: Block) {
        self.push(block);
    }
}

/// A task's open block.
struct Lane {
    origin: Origin,
    draft: Draft,
}

pub struct TraceWriter<S> {
    pub sink: S,
    encoder: Encoder,
    lanes: FxHashMap<TaskId, Lane>,
    definitions: Vec<u8>,
    block_bytes: usize,
    drafts: u64,
    types: usize,
    hits: u64,
}

impl<S: BlockSink> TraceWriter<S> {
    /// `budget` is the size that the file must keep to, of which a block should be a small part.
    pub fn new(sink: S, recording: Recording, budget: u64) -> TraceWriter<S> {
        let mut writer = TraceWriter {
            sink,
            encoder: Encoder::new(),
            lanes: FxHashMap::default(),
            definitions: Vec::new(),
            block_bytes: (budget / 8).clamp(SMALLEST_BLOCK_BYTES as u64, encode::BLOCK_BYTES as u64)
                as usize,
            drafts: 0,
            types: 0,
            hits: 0,
        };
        writer.define(&Definition::Recording(recording));
        writer.flush_definitions();
        writer
    }

    /// Must come before the site's first hit. The hits of a `diverted` site are still handed back by `append`.
    pub fn define_site(&mut self, id: SiteId, site: &Site, types: &Types, diverted: bool) {
        for ty in &types.all()[self.types..] {
            self.define(&Definition::Type(Cow::Borrowed(ty)));
        }
        self.types = types.all().len();
        self.encoder.define(id, &site.slots, diverted);
        self.define(&Definition::Site {
            id,
            site: Cow::Borrowed(site),
        });
    }

    pub fn is_defined(&self, site: SiteId) -> bool {
        self.encoder.is_defined(site)
    }

    /// `path` and `build_id` are those of the module's `Note::Load`.
    pub fn define_symbols(&mut self, path: &str, build_id: Option<&str>, symbols: &[Symbol]) {
        for part in symbols.chunks(SYMBOLS_A_LINE) {
            let symbols = part
                .iter()
                .map(|symbol| (symbol.addr.0, symbol.size, Cow::from(&symbol.name)))
                .collect();
            self.define(&Definition::Symbols {
                path: path.into(),
                build_id: build_id.map(Cow::from),
                symbols,
            });
        }
    }

    /// Writes records up to the end of the batch, or returns a hit whose site is undefined or diverted. Nothing of
    /// that hit has been written; `hit` does so.
    pub fn append<'a>(&mut self, task: TaskId, batch: &mut Batch<'a>) -> Option<RawHit<'a>> {
        loop {
            let limit = self.limit();
            let draft = &mut Self::lane(&mut self.lanes, &mut self.drafts, task).draft;
            let refused = self.encoder.run(draft, limit, batch);
            if !self.close_if_full(task) || refused.is_some() {
                return refused;
            }
        }
    }

    pub fn hit(&mut self, task: TaskId, hit: RawHit) {
        self.encoder.one(
            &mut Self::lane(&mut self.lanes, &mut self.drafts, task).draft,
            hit,
        );
        self.close_if_full(task);
    }

    /// A note that is earlier than what the task has written gets the time of that.
    pub fn note(&mut self, task: TaskId, nanos: u64, note: Note) {
        let Lane { origin, draft } = Self::lane(&mut self.lanes, &mut self.drafts, task);
        draft.stamp(nanos);
        let ends = matches!(note, Note::End { .. });
        let is_passing = matches!(
            note,
            Note::Input(_) | Note::Signal { .. } | Note::SignalReturn | Note::Gap { .. }
        );
        // One that no block of events could hold, such as the listing of a huge folder, is stored as a fact.
        if let Some(json) = is_passing
            .then(|| to_json(&note))
            .filter(|json| json.len() <= encode::BLOCK_BYTES)
        {
            draft.tagged(encode::NOTE, json.len() as u64);
            draft.bytes.extend(json);
        } else {
            draft.bytes.push(encode::FACT);
            let fact = Fact {
                task,
                nanos: draft.nanos,
                hits: origin.hits + draft.hits,
                block: origin.serial,
                note,
            };
            self.define(&Definition::Fact(fact));
        }
        if ends {
            self.close(task);
            self.lanes.remove(&task);
        } else {
            self.close_if_full(task);
        }
    }

    /// The hits in the blocks that have been handed over.
    pub fn hits(&self) -> u64 {
        self.hits
    }

    /// Hands over all partial blocks.
    pub fn flush(&mut self) {
        self.flush_definitions();
        let mut tasks: Vec<TaskId> = self.lanes.keys().copied().collect();
        tasks.sort_unstable();
        tasks.into_iter().for_each(|task| self.close(task));
    }

    fn lane<'l>(
        lanes: &'l mut FxHashMap<TaskId, Lane>,
        drafts: &mut u64,
        task: TaskId,
    ) -> &'l mut Lane {
        lanes.entry(task).or_insert_with(|| {
            *drafts += 1;
            Lane {
                origin: Origin {
                    task: task.0,
                    ..Origin::default()
                },
                draft: Draft::new(*drafts, 0),
            }
        })
    }

    /// The size at which a block is closed.
    fn limit(&self) -> usize {
        (OPEN_BYTES / self.lanes.len().max(1)).clamp(SMALLEST_BLOCK_BYTES, self.block_bytes)
    }

    fn close_if_full(&mut self, task: TaskId) -> bool {
        let full = self
            .lanes
            .get(&task)
            .is_some_and(|lane| lane.draft.is_full(self.limit()));
        if full {
            self.close(task);
        }
        full
    }

    fn close(&mut self, task: TaskId) {
        let Some(lane) = self
            .lanes
            .get_mut(&task)
            .filter(|lane| !lane.draft.bytes.is_empty())
        else {
            return;
        };
        self.drafts += 1;
        let (origin, nanos) = (lane.origin, lane.draft.nanos);
        let Draft { bytes, hits, .. } =
            std::mem::replace(&mut lane.draft, Draft::new(self.drafts, nanos));
        lane.origin = Origin {
            serial: origin.serial + 1,
            hits: origin.hits + hits,
            nanos,
            ..origin
        };
        self.hits += hits;
        self.flush_definitions();
        self.sink.put(Block {
            kind: block::EVENTS,
            origin,
            bytes,
        });
    }

    fn define(&mut self, definition: &Definition) {
        serde_json::to_writer(&mut self.definitions, definition).expect(ALWAYS_JSON);
        self.definitions.push(b'\n');
        if self.definitions.len() >= 4 * self.block_bytes {
            self.flush_definitions();
        }
    }

    fn flush_definitions(&mut self) {
        if !self.definitions.is_empty() {
            let bytes = std::mem::take(&mut self.definitions);
            self.sink.put(Block {
                kind: block::DEFINITIONS,
                origin: Origin::default(),
                bytes,
            });
        }
    }
}

impl From<&Trailer> for Block {
    fn from(trailer: &Trailer) -> Block {
        Block {
            kind: block::TRAILER,
            origin: Origin::default(),
            bytes: to_json(trailer),
        }
    }
}

fn to_json(value: &impl serde::Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect(ALWAYS_JSON)
}
