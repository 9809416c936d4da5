//! Opens a trace: checks its blocks, loads its definitions, and indexes its events by task.
//!
//! The file is read once from start to end. Reading stops at the first block that is short or fails its checksum,
//! since later ones could depend on it. Events stay on disk until a stream asks for them.

use super::block::{self, Definition, Fact, Header, Trailer};
use super::decode::{self, Decoded, Keys};

use super::images::{ImageId, Images};
use super::note::{Birth, Ending, Note};
use super::raw::{SiteId, TaskId};
use super::site::{Recording, Service, Site};
use super::stream::{Brief, Stack};
use crate::vars::Types;
use rustc_hash::{FxHashMap, FxHashSet};
use std::fs::File;
use std::io::{self, BufReader, Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

/// Definitions may unpack to this much, and to `MAX_RATIO` times what has been read. Real ones reach a ratio of 40.
const FREE_DEFINITION_BYTES: u64 = 64 << 20;
const MAX_RATIO: u64 = 200;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}: {source}", path.display())]
    Io { path: PathBuf, source: io::Error },
    #[error("{} is not a stepdiff trace; make one with `stepdiff record -o TRACE -- COMMAND`", path.display())]
    NotATrace { path: PathBuf },
    #[error("{} has trace format {version}, and this release reads format {}; upgrade stepdiff", path.display(), block::VERSION)]
    Version { path: PathBuf, version: u32 },
}

/// One thread of the run.
pub struct RecordedTask {
    pub id: TaskId,
    pub pid: i32,
    pub tid: i32,
    /// Always an earlier task.
    pub parent: Option<TaskId>,
    pub birth: Birth,
    /// Its name at its start; `Note::Exec` has later ones.
    pub name: String,
    /// The first task of its process.
    pub process: TaskId,
    /// Its notes, but for inputs, signals and gaps, which only its stream is sure to have. The first is its `Begin`.
    pub facts: Vec<Fact>,
    /// In the first task of a process: the indexes of all its tasks.
    members: Vec<usize>,
    pub(super) blocks: Vec<Stored>,
    /// The modules that it begins with, and has after each exec.
    pub(super) images: Vec<ImageId>,
    /// Its stack at each fork, once a child's stream has asked.
    pub(super) forks: OnceLock<FxHashMap<TaskId, Stack>>,
}

impl RecordedTask {
    /// Its name after its last exec.
    pub fn last_name(&self) -> &str {
        let renamed = self.facts.iter().rev().find_map(|fact| match &fact.note {
            Note::Exec { name, .. } => Some(name),
            _ => None,
        });
        renamed.unwrap_or(&self.name)
    }

    /// How many hits it had, as far as is known without reading them.
    pub fn known_hits(&self) -> u64 {
        let in_blocks = self.blocks.last().map(|stored| stored.header.origin.hits);
        self.facts
            .last()
            .map(|fact| fact.hits)
            .max(in_blocks)
            .unwrap_or(0)
    }

    /// `None` if the trace was cut short before the task ended.
    pub fn ending(&self) -> Option<Ending> {
        match self.facts.last()?.note {
            Note::End { how, .. } => Some(how),
            _ => None,
        }
    }
}

pub(super) struct Stored {
    pub header: Header,
    /// Of its packed bytes.
    offset: u64,
}

pub struct Trace {
    file: File,
    recording: Recording,
    trailer: Trailer,
    sites: Vec<Site>,
    pub(super) briefs: Vec<Brief>,
    keys: Keys,
    types: Types,
    tasks: Vec<RecordedTask>,
    task_index: FxHashMap<TaskId, usize>,
    pub(super) images: Images,
}

/// What is remembered only while a trace is being opened.
#[derive(Default)]
struct Seen {
    /// By the id that the recorder gave.
    numbers: FxHashMap<SiteId, SiteId>,
    /// The first task of the latest process with each pid.
    processes: FxHashMap<i32, TaskId>,
    texts: FxHashSet<Arc<str>>,
}

impl Seen {
    /// Thousands of sites name the same module, file and function.
    fn share_texts(&mut self, site: &mut Site) {
        let of_probes = site
            .probes
            .iter_mut()
            .flat_map(|probe| [&mut probe.file, &mut probe.function]);
        for text in of_probes
            .chain([&mut site.module])
            .chain(&mut site.build_id)
        {
            match self.texts.get(text) {
                Some(shared) => *text = shared.clone(),
                None => drop(self.texts.insert(text.clone())),
            }
        }
    }
}

impl Trace {
    /// Whether a file that starts with these bytes claims to be a trace. Sixteen are enough.
    pub fn has_signature(start: &[u8]) -> bool {
        !start.is_empty()
            && (start.starts_with(block::MAGIC)
                || start.len() > 1 && block::MAGIC.starts_with(start))
    }

    pub fn open(path: &Path) -> Result<Trace, Error> {
        let failed = |source| Error::Io {
            path: path.into(),
            source,
        };
        let file = File::open(path).map_err(failed)?;
        if file.metadata().map_err(failed)?.is_file() {
            Trace::load(file, path)
        } else {
            Trace::read(file, path)
        }
    }

    /// For a pipe: copies it to a temporary file first. `path` is for messages.
    pub fn read(mut input: impl Read, path: &Path) -> Result<Trace, Error> {
        let failed = |source| Error::Io {
            path: path.into(),
            source,
        };
        let start = read_signature(&mut input, path)?;
        let mut file = tempfile::tempfile().map_err(failed)?;
        io::copy(&mut start.chain(input), &mut file)
            .and_then(|_| file.rewind())
            .map_err(failed)?;
        Trace::load(file, path)
    }

    fn load(file: File, path: &Path) -> Result<Trace, Error> {
        let failed = |source| Error::Io {
            path: path.into(),
            source,
        };
        let mut input = BufReader::with_capacity(1 << 18, file.try_clone().map_err(failed)?);
        read_signature(&mut input, path)?;
        let mut trace = Trace {
            file,
            recording: Recording::default(),
            trailer: Trailer::default(),
            sites: Vec::new(),
            briefs: Vec::new(),
            keys: Keys::default(),
            types: Types::default(),
            tasks: Vec::new(),
            task_index: FxHashMap::default(),
            images: Images::default(),
        };
        let mut seen = Seen::default();
        if let Some(cut) = trace.scan(&mut input, &mut seen).map_err(failed)? {
            trace.trailer.cut = Some(cut);
        }
        for probe in trace.sites.iter_mut().flat_map(|site| &mut site.probes) {
            probe.quiet_after = probe
                .quiet_after
                .iter()
                .filter_map(|id| seen.numbers.get(id).copied())
                .collect();
        }
        Ok(trace)
    }

    /// Returns what stopped it, unless that was the trailer.
    fn scan(&mut self, input: &mut impl Read, seen: &mut Seen) -> io::Result<Option<String>> {
        let (mut offset, mut unpacked) = (block::SIGNATURE_BYTES as u64, 0);
        let (mut head, mut packed) = (Vec::new(), Vec::new());
        loop {
            let short = || {
                Ok(Some(
                    "the file ends early: the recorder was killed or is still running, or the disk was full".into(),
                ))
            };
            let damaged = move || Ok(Some(format!("the file is damaged at byte {offset}")));
            read_up_to(input, block::HEADER_BYTES, &mut head)?;
            let Ok(header) = head[..].try_into().map(Header::parse) else {
                return short();
            };
            if header.packed_len.max(header.len) as usize > block::MAX_BLOCK_BYTES {
                return damaged();
            }
            read_up_to(input, header.packed_len as usize, &mut packed)?;
            if packed.len() < header.packed_len as usize {
                return short();
            }
            if block::checksum(&head, &packed) != header.checksum {
                return damaged();
            }
            let stored = Stored {
                header,
                offset: offset + block::HEADER_BYTES as u64,
            };
            offset = stored.offset + packed.len() as u64;
            let understood = match header.kind {
                block::EVENTS => self.add_events(stored),
                block::DEFINITIONS => {
                    unpacked += u64::from(header.len);
                    let plausible = unpacked <= FREE_DEFINITION_BYTES + MAX_RATIO * offset;
                    let lines = plausible.then(|| block::unpack(&header, &packed)).flatten();
                    lines.and_then(|lines| self.add_definitions(&lines, seen))
                }
                block::TRAILER => {
                    let trailer = block::unpack(&header, &packed)
                        .and_then(|json| serde_json::from_slice(&json).ok());
                    let Some(trailer) = trailer else {
                        return damaged();
                    };
                    self.trailer = trailer;
                    return Ok(None);
                }
                _ => Some(()),
            };
            if understood.is_none() {
                return damaged();
            }
        }
    }

    fn add_events(&mut self, stored: Stored) -> Option<()> {
        let origin = stored.header.origin;
        let task = &mut self.tasks[*self.task_index.get(&TaskId(origin.task))?];
        let in_order = task
            .blocks
            .last()
            .is_none_or(|last| last.header.origin.serial < origin.serial);
        (in_order && stored.header.len as usize <= decode::MAX_EVENT_BYTES)
            .then(|| task.blocks.push(stored))
    }

    fn add_definitions(&mut self, lines: &[u8], seen: &mut Seen) -> Option<()> {
        for definition in serde_json::Deserializer::from_slice(lines).into_iter() {
            match definition.ok()? {
                Definition::Recording(recording) => self.recording = recording,
                Definition::Site { id, site } => {
                    let mut site = site.into_owned();
                    seen.share_texts(&mut site);
                    seen.numbers.insert(id, SiteId(self.sites.len() as u32));
                    self.keys.add_site(&site.slots);
                    self.briefs.push(Brief::of(&site));
                    self.sites.push(site);
                }
                Definition::Type(ty) => drop(self.types.push(ty.into_owned())),
                Definition::Symbols {
                    path,
                    build_id,
                    symbols,
                } => {
                    self.images.add_symbols(&path, build_id.as_deref(), symbols);
                }
                Definition::Fact(fact) => self.add_fact(fact, seen)?,
            }
        }
        Some(())
    }

    fn add_fact(&mut self, fact: Fact, seen: &mut Seen) -> Option<()> {
        if let Note::Begin {
            pid,
            tid,
            parent,
            birth,
            ref name,
        } = fact.note
        {
            self.add_task(fact.task, (pid, tid), parent, birth, name.clone(), seen)?;
        }
        let task = &mut self.tasks[*self.task_index.get(&fact.task)?];
        if let Some(image) = self.images.note(task.pid, fact.nanos, &fact.note) {
            task.images.push(image);
        }
        task.facts.push(fact);
        Some(())
    }

    fn add_task(
        &mut self,
        id: TaskId,
        (pid, tid): (i32, i32),
        parent: Option<TaskId>,
        birth: Birth,
        name: String,
        seen: &mut Seen,
    ) -> Option<()> {
        if self.task_index.contains_key(&id) {
            return None;
        }
        let parent = parent.and_then(|parent| self.task(parent));
        if matches!(birth, Birth::Caught | Birth::Fork) {
            seen.processes.remove(&pid);
        }
        let process = *seen.processes.entry(pid).or_insert(id);
        let (forked_from, parent) = (
            parent.filter(|_| birth == Birth::Fork).map(|it| it.pid),
            parent.map(|it| it.id),
        );
        let images = vec![if process == id {
            self.images.begin(pid, forked_from)
        } else {
            self.images.of(pid)
        }];
        self.task_index.insert(id, self.tasks.len());
        let (facts, members, blocks, forks) = Default::default();
        self.tasks.push(RecordedTask {
            id,
            pid,
            tid,
            parent,
            birth,
            name,
            process,
            facts,
            members,
            blocks,
            images,
            forks,
        });
        self.tasks[self.task_index[&process]]
            .members
            .push(self.task_index[&id]);
        Some(())
    }

    /// `None` if the block makes no sense, or the file has changed since it was opened.
    pub(super) fn decode(&self, stored: &Stored) -> Option<Decoded> {
        let mut packed = vec![0; stored.header.packed_len as usize];
        self.file.read_exact_at(&mut packed, stored.offset).ok()?;
        decode::decode(
            &block::unpack(&stored.header, &packed)?,
            stored.header.origin.nanos,
            &self.keys,
        )
    }

    pub fn recording(&self) -> &Recording {
        &self.recording
    }

    /// Empty if the file ends early.
    pub fn service(&self) -> &Service {
        &self.trailer.service
    }

    /// Why the trace stops before the run did, if it does.
    pub fn cut(&self) -> Option<&str> {
        self.trailer.cut.as_deref()
    }

    /// The sites that were hit. Here a `SiteId` is an index into these, in the order of their first hits.
    pub fn sites(&self) -> &[Site] {
        &self.sites
    }

    #[inline]
    pub fn site(&self, id: SiteId) -> &Site {
        &self.sites[id.0 as usize]
    }

    pub fn types(&self) -> &Types {
        &self.types
    }

    /// In the order in which they began.
    pub fn tasks(&self) -> &[RecordedTask] {
        &self.tasks
    }

    pub fn task(&self, id: TaskId) -> Option<&RecordedTask> {
        self.task_index.get(&id).map(|&index| &self.tasks[index])
    }

    /// All the tasks of a task's process, the first one first.
    pub fn process_of(&self, task: &RecordedTask) -> impl Iterator<Item = &RecordedTask> + Clone {
        self.tasks[self.task_index[&task.process]]
            .members
            .iter()
            .map(|&index| &self.tasks[index])
    }
}

fn read_signature(input: &mut impl Read, path: &Path) -> Result<io::Cursor<Vec<u8>>, Error> {
    let mut start = Vec::new();
    read_up_to(input, block::SIGNATURE_BYTES, &mut start).map_err(|source| Error::Io {
        path: path.into(),
        source,
    })?;
    match start
        .strip_prefix(block::MAGIC)
        .and_then(|rest| rest.try_into().ok())
        .map(u32::from_le_bytes)
    {
        Some(block::VERSION) => Ok(io::Cursor::new(start)),
        Some(version) => Err(Error::Version {
            path: path.into(),
            version,
        }),
        None => Err(Error::NotATrace { path: path.into() }),
    }
}

fn read_up_to(input: &mut impl Read, len: usize, into: &mut Vec<u8>) -> io::Result<()> {
    into.clear();
    input.take(len as u64).read_to_end(into).map(drop)
}
