//! Opens a trace: checks its blocks, loads its definitions, and indexes its events by task.
//!
//! The file is read once from start to end. Reading stops at the first block that is short or
//! damaged, since later ones could depend on it. Events stay on disk until a stream asks for them.
//!
//! A trace from another processor gives its events and notes, which mean the same everywhere. Its
//! variables are left out: their recipes number that processor's registers, and assume its byte
//! order and its size of pointer.

use super::block::{self, BlockHeader, Definition, Trailer};
use super::checkpoint::Checkpoint;
use super::context::{ContentId, FoundFile};
use super::damage::Damage;
use super::decode::{self, DecodedBlock, SlotKeys};
use super::frames::{LiveFrame, SiteShape};
use super::images::Images;
use super::note::Note;
use super::position::FrameHistory;
use super::raw::{SiteId, TaskId};
use super::site::{Recording, Service, Site};
use super::tasks::{RecordedTask, StoredBlock, TaskTable};
use super::unknown::{self, PassedOver};
use crate::arch;
use crate::base::escaped;
use crate::vars::Types;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

/// Definitions may unpack to this much, plus `MAX_RATIO` times what has been read. Real ones reach
/// a ratio of 40, and the limit keeps a small file from filling memory.
const FREE_DEFINITION_BYTES: u64 = 64 << 20;
const MAX_RATIO: u64 = 200;
/// Moving about in a trace returns to the same few blocks: the one at hand, and those in which its
/// callers made their calls. A decoded block takes up to about 8 MiB.
const CACHED_BLOCKS: usize = 4;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}: {source}", path.display())]
    Io { path: PathBuf, source: io::Error },
    #[error("{} is not a stepdiff trace; make one with `stepdiff record -o TRACE -- COMMAND`", path.display())]
    NotATrace { path: PathBuf },
    #[error("{} has trace format {version}, and this release reads format {}; upgrade stepdiff", path.display(), block::VERSION)]
    Version { path: PathBuf, version: u32 },
}

impl Error {
    fn io(path: &Path) -> impl Fn(io::Error) -> Error + Copy {
        move |source| Error::Io {
            path: path.into(),
            source,
        }
    }
}

/// What a stream needs of a site at each hit. It is kept apart from the rest to stay in the cache.
#[derive(Clone, Copy)]
pub(super) struct SiteSummary {
    pub shape: SiteShape,
    pub slots: u32,
    /// Always less than `slots`.
    pub entry_slot: Option<u32>,
    pub probes: u32,
    /// Some probe may stay quiet.
    pub has_guards: bool,
}

/// One recorded run.
pub struct Trace {
    file: File,
    recording: Recording,
    /// The processor that it was recorded on, if that is not ours.
    foreign_architecture: Option<String>,
    trailer: Trailer,
    /// The file is damaged, or stops before its trailer.
    is_broken: bool,
    sites: Vec<Site>,
    summaries: Vec<SiteSummary>,
    keys: SlotKeys,
    types: Types,
    tasks: TaskTable,
    /// The blocks of each kept file, in their order, by its hash.
    contents: FxHashMap<u64, Vec<StoredBlock>>,
    /// By module and file.
    sources: FxHashMap<(String, String), ContentId>,
    passed_over: PassedOver,
    /// By their offsets in the file, the latest last.
    cached_blocks: Mutex<VecDeque<(u64, Arc<DecodedBlock>)>>,
}

impl Trace {
    /// Whether a file that starts with these bytes claims to be a trace. Sixteen are enough.
    pub fn has_signature(start: &[u8]) -> bool {
        let is_cut_within_signature = start.len() > 1 && block::MAGIC.starts_with(start);
        start.starts_with(block::MAGIC) || is_cut_within_signature
    }

    /// Whether there is a file at this path that claims to be a trace.
    pub fn is_at(path: &Path) -> bool {
        let mut start = [0; block::SIGNATURE_BYTES];
        // Opening a named pipe would wait for its other end.
        path.is_file()
            && File::open(path).is_ok_and(|mut file| file.read_exact(&mut start).is_ok())
            && Trace::has_signature(&start)
    }

    pub fn open(path: &Path) -> Result<Trace, Error> {
        let file = File::open(path).map_err(Error::io(path))?;
        Trace::from_file(file, path)
    }

    /// Reads a file that has just been opened, which may be a pipe. `path` is for messages.
    pub fn from_file(file: File, path: &Path) -> Result<Trace, Error> {
        if file.metadata().map_err(Error::io(path))?.is_file() {
            Trace::load(file, path)
        } else {
            Trace::read(file, path)
        }
    }

    /// For a pipe: copies it to a temporary file first. `path` is for messages.
    pub fn read(mut input: impl Read, path: &Path) -> Result<Trace, Error> {
        let failed = Error::io(path);
        let signature = read_signature(&mut input, path)?;
        let mut file = tempfile::tempfile().map_err(failed)?;
        io::copy(&mut signature.as_slice().chain(input), &mut file).map_err(failed)?;
        file.rewind().map_err(failed)?;
        Trace::load(file, path)
    }

    fn load(file: File, path: &Path) -> Result<Trace, Error> {
        let failed = Error::io(path);
        let mut input = BufReader::with_capacity(1 << 18, file.try_clone().map_err(failed)?);
        read_signature(&mut input, path)?;
        let mut scan = TraceScan::new(file);
        scan.read_blocks(&mut input).map_err(failed)?;
        Ok(scan.finish())
    }

    /// Reads a block of events from the file, which may have changed since it was opened.
    pub(super) fn decode(&self, stored: &StoredBlock) -> Result<DecodedBlock, Damage> {
        let bytes = self.unpack(stored)?;
        let nanos = stored.header.origin.nanos;
        decode::decode(&bytes, nanos, &self.keys, &self.passed_over)
    }

    /// As `decode`, but a block that was wanted lately is not decoded again.
    pub(super) fn block(&self, stored: &StoredBlock) -> Result<Arc<DecodedBlock>, Damage> {
        let cached = || {
            self.cached_blocks
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
        };
        let found = cached()
            .iter()
            .find(|(at, _)| *at == stored.offset)
            .cloned();
        let block = match found {
            Some((_, block)) => block,
            None => Arc::new(self.decode(stored)?),
        };
        let mut cached = cached();
        cached.retain(|(at, _)| *at != stored.offset);
        if cached.len() == CACHED_BLOCKS {
            cached.pop_front();
        }
        cached.push_back((stored.offset, block.clone()));
        Ok(block)
    }

    /// Another reader of the same file.
    pub fn reopened(&self) -> io::Result<Trace> {
        let mut file = self.file.try_clone()?;
        file.rewind()?;
        Trace::load(file, Path::new("the trace")).map_err(io::Error::other)
    }

    /// Writes the file as it is to `out`.
    pub fn copy_to(&self, out: &mut File) -> io::Result<()> {
        (&self.file).rewind()?;
        io::copy(&mut &self.file, out).map(drop)
    }

    /// The whole text of a module's source file, if the trace has it.
    pub(super) fn kept_source(&self, module: &str, file: &str) -> Option<Vec<u8>> {
        let id = self.sources.get(&(module.to_owned(), file.to_owned()))?;
        self.contents(*id).ok()
    }

    fn unpack(&self, stored: &StoredBlock) -> Result<Vec<u8>, Damage> {
        let mut packed = vec![0; stored.header.packed_len as usize];
        self.file
            .read_exact_at(&mut packed, stored.offset)
            .map_err(|_| Damage::Unreadable)?;
        block::unpack(&stored.header, &packed)
    }

    /// The contents of a file that was kept in the trace.
    pub fn contents(&self, id: ContentId) -> Result<Vec<u8>, Damage> {
        let mut bytes = Vec::new();
        for stored in self.contents.get(&id.hash).into_iter().flatten() {
            let len = bytes.len() as u64 + u64::from(stored.header.len);
            if len > id.size.min(ContentId::MAX_BYTES) {
                return Err(Damage::Contents);
            }
            bytes.extend(self.unpack(stored)?);
        }
        if ContentId::of(&bytes) != id {
            return Err(Damage::Contents);
        }
        Ok(bytes)
    }

    /// The files whose contents were kept, in the order in which each task came to them.
    pub fn kept_files(&self) -> Vec<&FoundFile> {
        let mut files = Vec::new();
        for fact in self.tasks().iter().flat_map(|task| &task.facts) {
            if let Note::File(file) = &fact.note
                && file.state.contents.is_some()
            {
                files.push(&**file);
            }
        }
        files
    }

    pub fn recording(&self) -> &Recording {
        &self.recording
    }

    /// How the engines served the sites. Empty if the file ends early.
    pub fn service(&self) -> &Service {
        &self.trailer.service
    }

    /// Why the trace stops before the run did, if it does.
    pub fn cut(&self) -> Option<&str> {
        self.trailer.cut.as_deref()
    }

    /// Whether it is cut because the file could not be read to its end, and not by a limit.
    pub fn is_broken(&self) -> bool {
        self.is_broken
    }

    /// What this release has left out of the trace, as sentences that complete "the trace …". Every
    /// command that reads a trace must pass these on, and must ask after it has read the events.
    pub fn omissions(&self) -> Vec<String> {
        let mut omissions = Vec::from_iter(self.passed_over.describe());
        if let Some(architecture) = &self.foreign_architecture {
            omissions.push(format!(
                "was recorded on {}, and its variables are left out because this is {}; read it there to see them",
                escaped(architecture),
                arch::NAME
            ));
        }
        omissions
    }

    /// The sites that were hit, in the order of their first hits. A `SiteId` is an index into
    /// these.
    pub fn sites(&self) -> &[Site] {
        &self.sites
    }

    #[inline]
    pub fn site(&self, id: SiteId) -> &Site {
        &self.sites[id.0 as usize]
    }

    #[inline]
    pub(super) fn summary(&self, id: SiteId) -> &SiteSummary {
        &self.summaries[id.0 as usize]
    }

    pub fn types(&self) -> &Types {
        &self.types
    }

    /// In the order in which they began.
    pub fn tasks(&self) -> &[RecordedTask] {
        self.tasks.all()
    }

    pub fn task(&self, id: TaskId) -> Option<&RecordedTask> {
        self.tasks.get(id)
    }

    /// A task's place among `tasks`, which orders events that have the same time.
    pub(super) fn order_of(&self, id: TaskId) -> Option<usize> {
        self.tasks.order_of(id)
    }

    /// All the tasks of a task's process, in the order in which they began.
    pub fn process_of(&self, task: &RecordedTask) -> impl Iterator<Item = &RecordedTask> + Clone {
        self.tasks.process_of(task)
    }

    pub(super) fn images(&self) -> &Images {
        &self.tasks.images
    }
}

/// A trace that is being opened.
struct TraceScan {
    trace: Trace,
    /// The number of each site in this trace, by the id that the recorder gave it.
    site_numbers: FxHashMap<SiteId, SiteId>,
    /// Thousands of sites name the same module, file and function, so they share one copy.
    names: FxHashSet<Arc<str>>,
    definition_bytes: u64,
}

impl TraceScan {
    fn new(file: File) -> TraceScan {
        TraceScan {
            trace: Trace {
                file,
                recording: Recording::default(),
                foreign_architecture: None,
                trailer: Trailer::default(),
                is_broken: false,
                sites: Vec::new(),
                summaries: Vec::new(),
                keys: SlotKeys::default(),
                types: Types::default(),
                tasks: TaskTable::default(),
                contents: FxHashMap::default(),
                sources: FxHashMap::default(),
                passed_over: PassedOver::default(),
                cached_blocks: Mutex::default(),
            },
            site_numbers: FxHashMap::default(),
            names: FxHashSet::default(),
            definition_bytes: 0,
        }
    }

    /// Reads up to the trailer. If something else stops it, the trace is marked as cut there.
    fn read_blocks(&mut self, input: &mut impl Read) -> io::Result<()> {
        const ENDS_EARLY: &str = "the file ends early: the recorder was killed or is still running, or the disk was full";
        let damaged = |offset, damage| format!("the file is damaged at byte {offset}: {damage}");
        let mut offset = block::SIGNATURE_BYTES as u64;
        let (mut header_bytes, mut packed) = (Vec::new(), Vec::new());
        let cut = loop {
            read_up_to(input, block::HEADER_BYTES, &mut header_bytes)?;
            let Ok(header) = header_bytes[..].try_into().map(BlockHeader::parse) else {
                break ENDS_EARLY.to_owned();
            };
            if header.packed_len.max(header.len) as usize > block::MAX_BLOCK_BYTES {
                break damaged(offset, Damage::OversizedBlock);
            }
            read_up_to(input, header.packed_len as usize, &mut packed)?;
            if packed.len() < header.packed_len as usize {
                break ENDS_EARLY.to_owned();
            }
            if block::checksum(&header_bytes, &packed) != header.checksum {
                break damaged(offset, Damage::Checksum);
            }
            let packed_offset = offset + block::HEADER_BYTES as u64;
            if let Err(damage) = self.add_block(header, &packed, packed_offset) {
                break damaged(offset, damage);
            }
            if header.kind == block::TRAILER {
                return Ok(());
            }
            offset = packed_offset + packed.len() as u64;
        };
        tracing::debug!("reading of the trace stops: {cut}");
        self.trace.trailer.cut = Some(cut);
        self.trace.is_broken = true;
        Ok(())
    }

    fn add_block(&mut self, header: BlockHeader, packed: &[u8], offset: u64) -> Result<(), Damage> {
        match header.kind {
            block::EVENTS => {
                if header.len as usize > decode::MAX_EVENT_BYTES {
                    return Err(Damage::OversizedBlock);
                }
                self.trace.tasks.add_block(StoredBlock { header, offset })?;
            }
            block::DEFINITIONS => {
                self.definition_bytes += u64::from(header.len);
                let bytes_read = offset + packed.len() as u64;
                if self.definition_bytes > FREE_DEFINITION_BYTES + MAX_RATIO * bytes_read {
                    return Err(Damage::OversizedDefinitions);
                }
                self.add_definitions(&block::unpack(&header, packed)?)?;
            }
            block::CONTENTS => {
                let parts = self.trace.contents.entry(header.origin.hits).or_default();
                parts.push(StoredBlock { header, offset });
            }
            block::TRAILER => {
                let json = block::unpack(&header, packed)?;
                self.trace.trailer =
                    serde_json::from_slice(&json).map_err(|_| Damage::MalformedTrailer)?;
            }
            kind => self.trace.passed_over.add("blocks", &kind.to_string()),
        }
        Ok(())
    }

    fn add_definitions(&mut self, mut lines: &[u8]) -> Result<(), Damage> {
        while !lines.is_empty() {
            let len = memchr::memchr(b'\n', lines).map_or(lines.len(), |newline| newline + 1);
            let (line, rest) = lines.split_at(len);
            if let Some(definition) = unknown::read_definition(line, &self.trace.passed_over)? {
                self.define(definition)?;
            }
            lines = rest;
        }
        Ok(())
    }

    fn define(&mut self, definition: Definition) -> Result<(), Damage> {
        let trace = &mut self.trace;
        match definition {
            Definition::Recording {
                architecture,
                recording,
            } => {
                trace.recording = recording;
                if architecture != arch::NAME {
                    trace.foreign_architecture = Some(architecture);
                }
            }
            Definition::Site { id, site } => self.add_site(id, site.into_owned()),
            Definition::Type(ty) => {
                trace.types.push(ty.into_owned());
            }
            Definition::Symbols {
                path,
                build_id,
                symbols,
            } => {
                let images = &mut trace.tasks.images;
                images.add_symbols(&path, build_id.as_deref(), symbols);
            }
            Definition::Fact(fact) => trace.tasks.add_fact(fact)?,
            Definition::Checkpoint(checkpoint) => self.add_checkpoint(*checkpoint),
            Definition::Source {
                module,
                file,
                contents,
            } => {
                let key = (module.into_owned(), file.into_owned());
                trace.sources.insert(key, contents);
            }
        }
        Ok(())
    }

    fn add_checkpoint(&mut self, checkpoint: Checkpoint) {
        let is_defined = |site: SiteId| (site.0 as usize) < self.trace.sites.len();
        let has_defined_sites = |frame: &LiveFrame<FrameHistory>| {
            is_defined(frame.site) && frame.data.latest.is_none_or(|it| is_defined(it.site))
        };
        if checkpoint.frames.are_valid(has_defined_sites) {
            self.trace.tasks.add_checkpoint(checkpoint);
        }
    }

    fn add_site(&mut self, id: SiteId, mut site: Site) {
        self.share(&mut site.module);
        if let Some(build_id) = &mut site.build_id {
            self.share(build_id);
        }
        for probe in &mut site.probes {
            self.share(&mut probe.file);
            self.share(&mut probe.function);
            if self.trace.foreign_architecture.is_some() {
                probe.variables.clear();
                probe.globals.clear();
            }
        }
        let trace = &mut self.trace;
        self.site_numbers
            .insert(id, SiteId(trace.sites.len() as u32));
        trace.keys.add_site(&site.slots);
        let entry_slot = site.entry_slot.filter(|&index| index < site.slots.len());
        trace.summaries.push(SiteSummary {
            shape: site.shape(),
            slots: site.slots.len() as u32,
            entry_slot: entry_slot.map(|index| index as u32),
            probes: site.probes.len() as u32,
            has_guards: site.probes.iter().any(|it| !it.quiet_after.is_empty()),
        });
        trace.sites.push(site);
    }

    fn share(&mut self, name: &mut Arc<str>) {
        if let Some(shared) = self.names.get(name) {
            *name = shared.clone();
        } else {
            self.names.insert(name.clone());
        }
    }

    /// A guard can name sites that are defined after its own, so guards are renumbered last.
    fn finish(mut self) -> Trace {
        for site in &mut self.trace.sites {
            for probe in &mut site.probes {
                let ids = probe.quiet_after.iter();
                probe.quiet_after = ids
                    .filter_map(|id| self.site_numbers.get(id).copied())
                    .collect();
            }
        }
        // Checkpoints count the events that their writer had, of which we may not see all.
        if self.trace.tasks.lacks_blocks() || self.trace.passed_over.describe().is_some() {
            self.trace.tasks.forget_checkpoints();
        }
        self.trace
    }
}

/// Checks the magic bytes and the version, and returns them.
fn read_signature(input: &mut impl Read, path: &Path) -> Result<Vec<u8>, Error> {
    let mut signature = Vec::new();
    read_up_to(input, block::SIGNATURE_BYTES, &mut signature).map_err(Error::io(path))?;
    let Some(&[a, b, c, d]) = signature.strip_prefix(block::MAGIC) else {
        return Err(Error::NotATrace { path: path.into() });
    };
    match u32::from_le_bytes([a, b, c, d]) {
        block::VERSION => Ok(signature),
        version => Err(Error::Version {
            path: path.into(),
            version,
        }),
    }
}

/// Replaces `into` with the next `len` bytes, or with fewer if the input ends.
fn read_up_to(input: &mut impl Read, len: usize, into: &mut Vec<u8>) -> io::Result<()> {
    into.clear();
    input.take(len as u64).read_to_end(into)?;
    Ok(())
}
