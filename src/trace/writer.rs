//! Turns hits and notes into blocks.
//!
//! Definitions always go out before the events that use them, so any run of whole blocks from the
//! start is a trace.

use super::block::{self, Block, BlockOrigin, Definition, Fact, Trailer};
use super::context::ContentId;
use super::encode::{self, BlockDraft, Encoder, RawHit};
use super::frames::Frames;
use super::note::{Birth, Note};
use super::position::FrameHistory;
use super::raw::{Batch, SiteId, TaskId};
use super::shadow::ChangeBatch;
use super::site::{Recording, Site};
use super::store::SizeLimit;
use super::tally::EventTally;
use crate::dwarf::Symbol;
use crate::vars::Types;
use rustc_hash::{FxHashMap, FxHashSet};
use std::borrow::Cow;
use std::sync::Arc;

/// Keeps each definition far below the size of a block, however many symbols a module has.
const SYMBOLS_A_LINE: usize = 1024;
/// The open blocks of all tasks share this, as a reader that merges them holds one block of each
/// too.
const OPEN_BYTES: usize = 8 << 20;
/// Below this, the header and the zstd frame would take a large part of each block.
const SMALLEST_BLOCK_BYTES: usize = 256;

/// A kept file is cut into blocks of this size, so that few megabytes wait to be written.
const CONTENT_PART_BYTES: usize = 1 << 20;

/// Source files may take one part in this many of a size limit, so that a small trace still has events.
const SOURCE_SHARE: u64 = 16;

const ALWAYS_JSON: &str = "what a trace holds has no map with keys that are not text";

/// Takes blocks in order. It must handle and report its own failures.
pub trait BlockSink {
    fn put(&mut self, block: Block);
}

impl BlockSink for Vec<Block> {
    fn put(&mut self, block: Block) {
        self.push(block);
    }
}

/// A task's open block.
struct OpenBlock {
    origin: BlockOrigin,
    draft: BlockDraft,
    /// `None` if there are to be no checkpoints.
    tally: Option<EventTally>,
}

pub struct TraceWriter<S> {
    pub sink: S,
    encoder: Encoder,
    open_blocks: FxHashMap<TaskId, OpenBlock>,
    definitions: Vec<u8>,
    /// Definitions that no block waits for, which pack better together. `None` if there are to be none.
    checkpoints: Option<Vec<u8>>,
    /// The frames of a task at its `Spawn`, by the child, until that begins.
    inherited: FxHashMap<TaskId, Frames<FrameHistory>>,
    kept_contents: FxHashSet<ContentId>,
    /// By module and file.
    kept_sources: FxHashSet<(Arc<str>, Arc<str>)>,
    /// How many bytes source files may still take.
    source_allowance: u64,
    block_bytes: usize,
    /// How many blocks have been started, which gives each its identity.
    drafts: u64,
    /// How many types have been defined.
    types: usize,
    hits: u64,
}

impl<S: BlockSink> TraceWriter<S> {
    /// A block should be a small part of the `limit` that the file must keep to.
    pub fn new(sink: S, recording: Recording, limit: SizeLimit) -> TraceWriter<S> {
        let budget = limit.bytes();
        let mut writer = TraceWriter {
            sink,
            encoder: Encoder::new(),
            open_blocks: FxHashMap::default(),
            definitions: Vec::new(),
            checkpoints: Some(Vec::new()),
            inherited: FxHashMap::default(),
            kept_contents: FxHashSet::default(),
            kept_sources: FxHashSet::default(),
            source_allowance: budget / SOURCE_SHARE,
            block_bytes: (budget / 8).clamp(SMALLEST_BLOCK_BYTES as u64, encode::BLOCK_BYTES as u64)
                as usize,
            drafts: 0,
            types: 0,
            hits: 0,
        };
        writer.define(&Definition::Recording {
            architecture: crate::arch::NAME.to_owned(),
            recording,
        });
        writer.flush_definitions();
        // Blocks may be dropped, and a checkpoint counts all that came before it.
        if matches!(limit, SizeLimit::Last(_)) {
            writer.leave_index_to_readers();
        }
        writer
    }

    /// Writes no checkpoints, and so need not follow any stack.
    pub fn leave_index_to_readers(&mut self) {
        self.checkpoints = None;
    }

    /// Must come before the site's first hit. The hits of a `diverted` site are still handed back
    /// by `append`.
    pub fn define_site(&mut self, id: SiteId, site: &Site, types: &Types, diverted: bool) {
        for ty in &types.all()[self.types..] {
            self.define(&Definition::Type(Cow::Borrowed(ty)));
        }
        self.types = types.all().len();
        self.encoder.define(id, site, diverted);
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

    /// Stores the source file of a module, unless that has been done or there is no room. Readers
    /// then show the lines around those that ran. `text` is asked only once for a file.
    pub fn keep_source<T: AsRef<[u8]>>(
        &mut self,
        module: &Arc<str>,
        file: &Arc<str>,
        text: impl FnOnce() -> Option<T>,
    ) {
        if self.kept_sources.insert((module.clone(), file.clone()))
            && let Some(text) = text()
            && let Some(left) = self
                .source_allowance
                .checked_sub(text.as_ref().len() as u64)
        {
            self.source_allowance = left;
            let contents = ContentId::of(text.as_ref());
            self.keep_contents(contents, text.as_ref());
            self.define(&Definition::Source {
                module: Cow::Borrowed(module),
                file: Cow::Borrowed(file),
                contents,
            });
        }
    }

    /// Stores the contents of a file, unless they are there already.
    pub fn keep_contents(&mut self, id: ContentId, bytes: &[u8]) {
        if !self.kept_contents.insert(id) {
            return;
        }
        for (serial, part) in (0..).zip(bytes.chunks(CONTENT_PART_BYTES)) {
            self.sink.put(Block {
                kind: block::CONTENTS,
                origin: BlockOrigin {
                    serial,
                    hits: id.hash,
                    ..BlockOrigin::default()
                },
                bytes: part.to_vec(),
            });
        }
    }

    /// Writes records up to the end of the batch, or returns a hit whose site is undefined or
    /// diverted. Nothing of that hit has been written; `hit` does so.
    pub fn append<'a>(&mut self, task: TaskId, batch: &mut Batch<'a>) -> Option<RawHit<'a>> {
        loop {
            let limit = self.limit();
            let (encoder, open) = self.block_of(task);
            let refused = encoder.run(&mut open.draft, open.tally.as_mut(), limit, batch);
            if !self.close_if_full(task) || refused.is_some() {
                return refused;
            }
        }
    }

    /// As `append`, for the records of stubs. A hit that it does not write is left at the start of the batch.
    pub fn append_changes(&mut self, task: TaskId, batch: &mut ChangeBatch) {
        loop {
            let limit = self.limit();
            let (encoder, open) = self.block_of(task);
            encoder.run_changes(&mut open.draft, open.tally.as_mut(), limit, batch);
            if !self.close_if_full(task) {
                return;
            }
        }
    }

    pub fn hit(&mut self, task: TaskId, hit: RawHit) {
        let (encoder, open) = self.block_of(task);
        encoder.one(&mut open.draft, open.tally.as_mut(), hit);
        self.close_if_full(task);
    }

    /// The task's next hits are on another stack, which has these frames. Their sites must be
    /// defined.
    pub fn switch_stack(&mut self, task: TaskId, frames: &Frames<()>) {
        let mut numbered = Vec::new();
        for frame in frames.stack() {
            numbered.push((SiteId(self.encoder.number(frame.site)), frame.address));
        }
        self.note(task, 0, Note::StackSwitch(numbered));
    }

    /// A note that is earlier than what the task has written gets the time of that.
    pub fn note(&mut self, task: TaskId, nanos: u64, note: Note) {
        let ends = matches!(note, Note::End { .. });
        let json = json_among_events(&note);
        self.tally_note(task, &note, json.is_none());
        let (_, OpenBlock { origin, draft, .. }) = self.block_of(task);
        draft.stamp(nanos);
        if let Some(json) = json {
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
            self.close(task, true);
            self.open_blocks.remove(&task);
        } else {
            self.close_if_full(task);
        }
    }

    fn tally_note(&mut self, task: TaskId, note: &Note, is_fact: bool) {
        let inherited = match note {
            Note::Begin { .. } => self.inherited.remove(&task),
            _ => None,
        };
        let (encoder, open) = self.block_of(task);
        let Some(tally) = &mut open.tally else {
            return;
        };
        tally.note(&encoder.tallied, note, is_fact);
        match *note {
            Note::Spawn { child } => {
                let frames = tally.frames.clone();
                self.inherited.insert(child, frames);
            }
            Note::Begin { birth, .. } => {
                tally.frames = inherited
                    .filter(|_| birth == Birth::Fork)
                    .unwrap_or_default();
            }
            _ => {}
        }
    }

    /// The hits in the blocks that have been handed over.
    pub fn hits(&self) -> u64 {
        self.hits
    }

    /// Hands over all partial blocks.
    pub fn flush(&mut self) {
        self.flush_definitions();
        let mut tasks: Vec<TaskId> = self.open_blocks.keys().copied().collect();
        tasks.sort_unstable();
        for task in tasks {
            self.close(task, false);
        }
        self.flush_checkpoints();
    }

    /// The task's open block, and the encoder that writes to it.
    fn block_of(&mut self, task: TaskId) -> (&mut Encoder, &mut OpenBlock) {
        let open = self.open_blocks.entry(task).or_insert_with(|| {
            self.drafts += 1;
            OpenBlock {
                origin: BlockOrigin {
                    task: task.0,
                    ..BlockOrigin::default()
                },
                draft: BlockDraft::new(self.drafts, 0),
                tally: self.checkpoints.is_some().then(|| EventTally::new(task)),
            }
        });
        (&mut self.encoder, open)
    }

    /// The size at which a block is closed.
    fn limit(&self) -> usize {
        (OPEN_BYTES / self.open_blocks.len().max(1)).clamp(SMALLEST_BLOCK_BYTES, self.block_bytes)
    }

    /// Returns whether the task's block was full.
    fn close_if_full(&mut self, task: TaskId) -> bool {
        let open = self.open_blocks.get(&task);
        let is_full = open.is_some_and(|open| open.draft.is_full(self.limit()));
        if is_full {
            self.close(task, false);
        }
        is_full
    }

    /// Hands over the task's block, unless it is empty, and starts the next.
    fn close(&mut self, task: TaskId, is_last: bool) {
        let Some(open) = self.open_blocks.get_mut(&task) else {
            return;
        };
        if open.draft.bytes.is_empty() {
            return;
        }
        self.drafts += 1;
        let origin = open.origin;
        let nanos = open.draft.nanos;
        let BlockDraft { bytes, hits, .. } =
            std::mem::replace(&mut open.draft, BlockDraft::new(self.drafts, nanos));
        open.origin = BlockOrigin {
            task: origin.task,
            serial: origin.serial + 1,
            hits: origin.hits + hits,
            nanos,
        };
        self.hits += hits;
        if let Some(checkpoints) = &mut self.checkpoints
            && let Some(tally) = &mut open.tally
            && (is_last || tally.is_due())
        {
            let checkpoint = tally.checkpoint(&self.encoder.tallied, origin.serial, nanos);
            add_line(checkpoints, &Definition::Checkpoint(Box::new(checkpoint)));
        }
        self.flush_definitions();
        self.sink.put(Block {
            kind: block::EVENTS,
            origin,
            bytes,
        });
        let waiting = self.checkpoints.as_ref().map_or(0, Vec::len);
        if waiting >= self.block_bytes {
            self.flush_checkpoints();
        }
    }

    fn flush_checkpoints(&mut self) {
        if let Some(checkpoints) = &mut self.checkpoints {
            self.definitions.append(checkpoints);
            self.flush_definitions();
        }
    }

    fn define(&mut self, definition: &Definition) {
        add_line(&mut self.definitions, definition);
        if self.definitions.len() >= 4 * self.block_bytes {
            self.flush_definitions();
        }
    }

    fn flush_definitions(&mut self) {
        if !self.definitions.is_empty() {
            let bytes = std::mem::take(&mut self.definitions);
            self.sink.put(Block {
                kind: block::DEFINITIONS,
                origin: BlockOrigin::default(),
                bytes,
            });
        }
    }
}

fn add_line(lines: &mut Vec<u8>, definition: &Definition) {
    serde_json::to_writer(&mut *lines, definition).expect(ALWAYS_JSON);
    lines.push(b'\n');
}

impl From<&Trailer> for Block {
    fn from(trailer: &Trailer) -> Block {
        Block {
            kind: block::TRAILER,
            origin: BlockOrigin::default(),
            bytes: to_json(trailer),
        }
    }
}

/// The JSON of a note that goes among the events, or `None` if it is stored as a fact. That is so
/// for those that give the run its structure, and for any that is too long for a block of events,
/// such as the listing of a huge folder.
fn json_among_events(note: &Note) -> Option<Vec<u8>> {
    match note {
        Note::Input(_)
        | Note::Tracepoint { .. }
        | Note::Stream { .. }
        | Note::Changed { .. }
        | Note::Signal { .. }
        | Note::SignalReturn
        | Note::StackSwitch(_)
        | Note::Gap { .. } => Some(to_json(note)).filter(|json| json.len() <= encode::BLOCK_BYTES),
        _ => None,
    }
}

fn to_json(value: &impl serde::Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect(ALWAYS_JSON)
}
