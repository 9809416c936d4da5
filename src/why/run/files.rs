//! The files that one run found, as far as its trace tells.
//!
//! A trace with kept files has the state of each path. From any other we know only what the kernel
//! answered the program: whether the file was there, its status, and hashes of what was read.

use crate::base::{Bytes, cleaned};
use crate::trace::context::{Context, FileKind, FileState, FoundFile, Input, InputCall};
use indexmap::IndexMap;
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;

/// A file that differs mostly does so within its first megabyte, which this many reads cover.
const MAX_READS: usize = 256;
pub const NANOS_PER_SECOND: i64 = 1_000_000_000;

#[derive(Clone, Debug, Default)]
pub struct FileRecord {
    pub state: FileState,
    /// `state` is from a note of the file itself. Otherwise its time is in whole seconds.
    pub is_kept: bool,
    /// The length and the hash of each read through the first descriptor.
    pub reads: Vec<(i64, u64)>,
    /// The index of the program that came to it first.
    pub program: usize,
}

impl FileRecord {
    /// To a linker or to `cp`, a library is a file like any other.
    pub fn was_read_by_loader(&self) -> bool {
        // The loaders of glibc and of musl begin with a read of this many bytes, for the headers.
        const HEADER_READS: [i64; 2] = [832, 960];
        let first = self.reads.first();
        first.is_some_and(|(len, _)| HEADER_READS.contains(len))
    }

    /// Whether two regular files are known to have other contents.
    pub fn has_other_contents(&self, other: &FileRecord) -> bool {
        if let (Some(own), Some(other)) = (self.state.contents, other.state.contents) {
            return own != other;
        }
        let was_read = |it: &FileRecord| it.state.contents.is_some() || !it.reads.is_empty();
        if !was_read(self) || !was_read(other) {
            return false;
        }
        if let (Some(own), Some(other)) = (self.state.size, other.state.size)
            && own != other
        {
            return true;
        }
        // One run may have read further than the other.
        let mut pairs = self.reads.iter().zip(&other.reads);
        pairs.any(|(own, other)| own != other)
    }
}

#[derive(Default)]
pub struct FileTable {
    /// By absolute path, in the order in which the run came to them.
    pub records: IndexMap<Bytes, FileRecord>,
    /// The paths that the run changed, and in a trace with kept files also the addresses it used.
    pub changed: BTreeSet<Bytes>,
    /// The path of each descriptor of each program, while that is the file's first descriptor.
    opened: FxHashMap<(usize, i32), Bytes>,
}

impl FileTable {
    pub fn add_kept(&mut self, file: &FoundFile, program: usize) {
        match self.records.get_mut(&file.path) {
            Some(record) if record.is_kept => record.state.complete_with(&file.state),
            _ => {
                let record = FileRecord {
                    state: file.state.clone(),
                    is_kept: true,
                    reads: Vec::new(),
                    program,
                };
                self.records.insert(file.path.clone(), record);
            }
        }
    }

    /// A program's build id stands in for its contents, since the kernel reads those unseen.
    pub fn add_program(&mut self, path: Bytes, build_id: &str, program: usize) {
        if let Some(record) = self.existing(path, program)
            && record.reads.is_empty()
        {
            record.reads = vec![(0, xxhash_rust::xxh3::xxh3_64(build_id.as_bytes()))];
        }
    }

    /// `context` is that of the program that asked.
    pub fn add_input(&mut self, input: &Input, program: usize, context: &Context) {
        use InputCall::{Access, Chdir, Create, Exec, Mkdir, Open, Read, Readlink, Stat};
        let path = match input.fd {
            Some(fd) => self.opened.get(&(program, fd)).cloned(),
            None => absolute_path(input, context),
        };
        if matches!(input.call, Open | Create) && input.errno.is_none() {
            self.opened.remove(&(program, input.result as i32));
        }
        let Some(path) = path else {
            return;
        };
        match (&input.call, input.errno) {
            _ if input.creates_file() => _ = self.changed.insert(path),
            (Open | Stat | Access | Readlink | Exec | Chdir, Some(libc::ENOENT)) => {
                self.missing(path, program);
            }
            (Create | Mkdir, Some(libc::ENOENT)) => {
                let folder = path.as_path().parent().unwrap_or(path.as_path());
                self.missing(folder.to_owned().into(), program);
            }
            (Access, None) | (Create, Some(libc::EEXIST)) => _ = self.existing(path, program),
            (Open, None) => {
                let record = self.existing(path.clone(), program);
                if record.is_some_and(|record| record.reads.is_empty()) {
                    self.opened.insert((program, input.result as i32), path);
                }
            }
            (Stat, None) => {
                if let Some(record) = self.existing(path, program) {
                    add_status(record, input);
                }
            }
            (Read, None) => {
                if let Some(record) = self.records.get_mut(&path)
                    && record.reads.len() < MAX_READS
                {
                    record.reads.extend(input.hash.map(|it| (input.result, it)));
                }
            }
            _ => {}
        }
    }

    /// `None` for a file that the run has changed itself, or that the kernel makes up.
    fn record(&mut self, path: Bytes, program: usize, state: FileState) -> Option<&mut FileRecord> {
        let is_own = (path.as_path().ancestors())
            .any(|folder| self.changed.contains(&Bytes::from(folder.to_owned())));
        if is_made_by_kernel(&path) || is_own {
            return None;
        }
        Some(self.records.entry(path).or_insert(FileRecord {
            state,
            program,
            ..FileRecord::default()
        }))
    }

    fn missing(&mut self, path: Bytes, program: usize) {
        self.record(path, program, FileState::default());
    }

    fn existing(&mut self, path: Bytes, program: usize) -> Option<&mut FileRecord> {
        let state = FileState {
            kind: Some(FileKind::Other),
            ..FileState::default()
        };
        let record = self.record(path, program, state)?;
        (!record.state.is_missing()).then_some(record)
    }

    /// What the run found at a path, or what it would have found as its other findings tell.
    pub fn state_at(&self, path: &Bytes) -> Option<FileRecord> {
        if let Some(record) = self.records.get(path) {
            return Some(record.clone());
        }
        if self.changed.contains(path) {
            return None;
        }
        let mut below = path.as_path();
        for folder in path.as_path().ancestors().skip(1) {
            let folder_path = Bytes::from(folder.to_owned());
            if self.changed.contains(&folder_path) {
                return None;
            }
            if let Some(record) = self.records.get(&folder_path) {
                let entries = record.state.entries.as_ref();
                let is_below = |name: &Bytes| Some(name.as_os_str()) == below.file_name();
                let kind = match entries.map(|all| all.iter().find(|it| is_below(&it.name))) {
                    _ if record.state.is_missing() => None,
                    Some(None) => None,
                    Some(Some(entry)) if below == path.as_path() => Some(entry.kind),
                    _ => return None,
                };
                return Some(FileRecord {
                    state: FileState {
                        kind,
                        ..FileState::default()
                    },
                    program: record.program,
                    ..FileRecord::default()
                });
            }
            below = folder;
        }
        None
    }

    /// Takes the contents of files from a re-run, where that has read the same as this run.
    pub fn borrow_contents(&mut self, rerun: &FileTable) {
        for (path, record) in &mut self.records {
            let Some(other) = rerun.records.get(path) else {
                continue;
            };
            let seconds = |it: &FileRecord| it.state.modified.map(|it| it / NANOS_PER_SECOND);
            let has_read_all = record.reads.last().is_some_and(|&(len, _)| len == 0);
            let is_unchanged = seconds(record).is_some() && seconds(record) == seconds(other);
            if record.state.contents.is_none()
                && !record.reads.is_empty()
                && record.reads == other.reads
                && (has_read_all || is_unchanged)
            {
                record.state.contents = other.state.contents;
                record.state.mode = record.state.mode.or(other.state.mode);
            }
        }
    }
}

/// Whether a path is in one of the file systems whose files the kernel makes up.
pub fn is_made_by_kernel(path: &Bytes) -> bool {
    let is_beneath = |folder| path.as_path().starts_with(folder);
    ["/proc", "/sys", "/dev"].into_iter().any(is_beneath)
}

fn add_status(record: &mut FileRecord, input: &Input) {
    let kind = input.mode.map(|mode| FileKind::of(mode, 0));
    // Only the first status counts, and that of a link says nothing of what it leads to.
    if record.is_kept || record.state.mode.is_some() || kind == Some(FileKind::Symlink) {
        return;
    }
    let state = &mut record.state;
    state.kind = kind.or(state.kind);
    state.mode = input.mode.map(|mode| mode & !libc::S_IFMT);
    state.size = input.size;
    state.modified = input.modified.map(|it| it.saturating_mul(NANOS_PER_SECOND));
}

/// The first release did not store the absolute path, so it is taken to be relative to the directory
/// at the exec.
pub fn absolute_path(input: &Input, context: &Context) -> Option<Bytes> {
    let path = input.subject().as_path();
    if path.is_absolute() {
        return Some(cleaned(path).into());
    }
    if input.path.is_some() || input.syscall.is_some() || !input.is_about_file() {
        return None;
    }
    Some(cleaned(&context.directory.as_ref()?.as_path().join(path)).into())
}
