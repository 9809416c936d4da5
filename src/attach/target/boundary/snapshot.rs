//! Notes the state of each path as the tree first finds it, with the contents of what it reads.
//!
//! This is done at the entry of a call, before the call can change anything. Only regular files and
//! folders are opened, since opening a device or a FIFO has effects.

use super::paths::{FileView, NamedPath, PathEffect, is_absence, path_of_held};
use crate::base::packages::{self, PackageStatus};
use crate::base::{Bytes, is_library_name};
use crate::trace::context::{ContentId, FileKind, FileOwner, FileState, FolderEntry, FoundFile};
use indicatif::HumanBytes;
use nix::fcntl::OFlag;
use rustc_hash::{FxHashMap, FxHashSet};
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

/// The paths of one run, and the entries of one folder. A large build names about 30,000.
const MAX_PATHS: usize = 100_000;
/// The kernel's own files that describe the machine or the process's limits, and that can be read
/// without any effect. Nothing else under `/proc` and `/sys` is noted.
const DESCRIPTIVE_FILES: [&str; 19] = [
    "/proc/1/cgroup",
    "/proc/cgroups",
    "/proc/cpuinfo",
    "/proc/filesystems",
    "/proc/loadavg",
    "/proc/meminfo",
    "/proc/mounts",
    "/proc/self/cgroup",
    "/proc/self/mountinfo",
    "/proc/self/mounts",
    "/proc/self/status",
    "/proc/sys",
    "/proc/uptime",
    "/proc/version",
    "/sys/class/dmi",
    "/sys/class/net",
    "/sys/devices/system",
    "/sys/fs/cgroup",
    "/sys/kernel/mm",
];
/// What is under these is new at each reading, or means another file in each process.
const NEVER_NOTED: [&str; 6] = [
    "/proc/sys/kernel/random",
    "/dev/fd",
    "/dev/pts",
    "/dev/stdin",
    "/dev/stdout",
    "/dev/stderr",
];

/// How much of a path's state is wanted. Each includes its status.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum StateExtent {
    Status,
    Contents,
    Entries,
}

/// What the snapshot has to say.
#[derive(Default)]
pub struct SnapshotNews {
    pub files: Vec<FoundFile>,
    /// Contents that have not been handed over before.
    pub contents: Vec<(ContentId, Vec<u8>)>,
    pub warnings: Vec<String>,
}

/// The paths that the tree has changed.
#[derive(Default)]
pub struct OwnPaths {
    changed: FxHashSet<PathBuf>,
    /// Those that it has made or replaced, so that all beneath them is its own too.
    made: FxHashSet<PathBuf>,
}

impl OwnPaths {
    /// After a successful call. Returns whether the path has become the tree's own by it.
    pub fn add(&mut self, named: &NamedPath) -> bool {
        let path = named.path.as_path();
        let is_new = !self.contains(path);
        if !matches!(named.effect, PathEffect::Update { .. } | PathEffect::Alter) {
            self.made.insert(path.to_owned());
        }
        self.changed.insert(path.to_owned());
        is_new
    }

    /// Whether the tree has changed the file, but has neither made nor replaced it.
    fn is_only_altered(&self, path: &Path) -> bool {
        self.changed.contains(path) && !path.ancestors().any(|folder| self.made.contains(folder))
    }

    pub fn contains(&self, path: &Path) -> bool {
        self.changed.contains(path) || path.ancestors().any(|folder| self.made.contains(folder))
    }
}

#[derive(Default)]
pub struct FileSnapshot {
    noted: FxHashSet<(PathBuf, StateExtent)>,
    /// The size of each file as it was first looked at.
    first_sizes: FxHashMap<PathBuf, u64>,
    kept: FxHashSet<ContentId>,
    kept_bytes: u64,
    /// `None` if packages are not wanted. They are read at the first library.
    packages: Option<std::cell::OnceCell<FxHashMap<PathBuf, String>>>,
    pub news: SnapshotNews,
}

impl FileSnapshot {
    pub fn new(names_packages: bool) -> FileSnapshot {
        FileSnapshot {
            packages: names_packages.then(Default::default),
            ..FileSnapshot::default()
        }
    }

    /// Notes what a call is about to find at a path.
    pub fn before_call(&mut self, view: FileView, named: &NamedPath, own: &OwnPaths) {
        let path = named.path.as_path();
        if named.effect.may_create()
            && let Some(folder) = path.parent()
        {
            self.note(view, folder, StateExtent::Status, own);
        }
        let extent = match named.effect {
            // What was there makes no difference to such a call, and is mostly an earlier run's.
            PathEffect::Replace => return,
            PathEffect::Read | PathEffect::Execute | PathEffect::Update { reads: true } => {
                StateExtent::Contents
            }
            _ => StateExtent::Status,
        };
        self.note(view, path, extent, own);
    }

    pub fn note(&mut self, view: FileView, path: &Path, extent: StateExtent, own: &OwnPaths) {
        // One that was only touched, or given another mode, still holds what it held.
        let is_own = match (extent, self.first_sizes.get(path)) {
            (StateExtent::Contents, Some(&size)) if own.is_only_altered(path) => {
                !view.metadata(path).is_ok_and(|now| now.len() == size)
            }
            _ => own.contains(path),
        };
        if !is_notable(path) || is_own {
            return;
        }
        if self.noted.len() >= MAX_PATHS {
            self.warn(format!(
                "the run names over {MAX_PATHS} paths, and the later ones were not kept"
            ));
            return;
        }
        if !self.noted.insert((path.to_owned(), extent)) {
            return;
        }
        match self.read_state(view, path, extent, own) {
            Ok(state) => {
                if let Some(size) = state.size.filter(|_| extent == StateExtent::Status) {
                    self.first_sizes.insert(path.to_owned(), size);
                }
                let path = path.to_owned().into();
                self.news.files.push(FoundFile { path, state });
            }
            // Mostly a folder that we may not enter. The program's own call then fails too.
            Err(error) => tracing::debug!(?path, %error, "its state is not known"),
        }
    }

    fn read_state(
        &mut self,
        view: FileView,
        path: &Path,
        extent: StateExtent,
        own: &OwnPaths,
    ) -> io::Result<FileState> {
        let unfollowed = view.open(path, OFlag::O_PATH | OFlag::O_NOFOLLOW).ok();
        let link = unfollowed.and_then(|file| nix::fcntl::readlinkat(&file, "").ok());
        let link = link.map(Bytes::from);
        let held = match view.open(path, OFlag::O_PATH) {
            Err(error) if is_absence(&error) => {
                return Ok(FileState {
                    link,
                    ..FileState::default()
                });
            }
            opened => opened?,
        };
        let metadata = held.metadata()?;
        let mut state = FileState {
            link,
            ..status_of(&metadata)
        };
        if extent == StateExtent::Contents && metadata.is_file() {
            state.contents = self.keep(&held, path, metadata.len());
            state.size = state.contents.map(|id| id.size).or(state.size);
            state.package = self.package_of(view, path);
        }
        if extent == StateExtent::Entries && metadata.is_dir() {
            let mut entries = list_folder(&path_of_held(&held))?;
            entries.retain(|entry| !own.contains(&path.join(entry.name.as_path())));
            state.entries = Some(entries);
        }
        Ok(state)
    }

    fn keep(&mut self, held: &File, path: &Path, size: u64) -> Option<ContentId> {
        let shown = Bytes::from(path.to_owned());
        if size > ContentId::MAX_BYTES {
            let limit = HumanBytes(ContentId::MAX_BYTES);
            self.warn(format!("{shown} was not kept: it is larger than {limit}"));
            return None;
        }
        if self.kept_bytes + size > ContentId::MAX_TOTAL_BYTES {
            let limit = HumanBytes(ContentId::MAX_TOTAL_BYTES);
            self.warn(format!(
                "the run reads over {limit} of files, and some of the later ones were not kept"
            ));
            return None;
        }
        let mut bytes = Vec::with_capacity(size as usize);
        let read = File::open(path_of_held(held))
            .and_then(|file| file.take(ContentId::MAX_BYTES).read_to_end(&mut bytes));
        if let Err(error) = read {
            // If we may not read it, the program mostly may not either, and its failure is noted.
            if error.kind() != io::ErrorKind::PermissionDenied {
                self.warn(format!("{shown} was not kept: {error}"));
            }
            return None;
        }
        let id = ContentId::of(&bytes);
        if self.kept.insert(id) {
            self.kept_bytes += id.size;
            self.news.contents.push((id, bytes));
        }
        Some(id)
    }

    fn package_of(&self, view: FileView, path: &Path) -> Option<String> {
        if !is_library_name(path) {
            return None;
        }
        let root = view.outside_path(Path::new("/"));
        let by_path = self.packages.as_ref()?;
        let by_path = by_path.get_or_init(|| packages_of_libraries(&root));
        by_path.get(without_usr(path)).cloned()
    }

    fn warn(&mut self, warning: String) {
        self.news.warnings.push(warning);
    }
}

fn is_notable(path: &Path) -> bool {
    let is_under = |folders: &[&str]| folders.iter().any(|folder| path.starts_with(folder));
    !is_under(&NEVER_NOTED) && (!is_under(&["/proc", "/sys"]) || is_under(&DESCRIPTIVE_FILES))
}

fn status_of(metadata: &Metadata) -> FileState {
    const NANOS_PER_SECOND: i64 = 1_000_000_000;
    let seconds = metadata.mtime().saturating_mul(NANOS_PER_SECOND);
    FileState {
        kind: Some(FileKind::of(metadata.mode(), metadata.rdev())),
        mode: Some(metadata.mode() & !libc::S_IFMT),
        owner: Some(FileOwner {
            user: metadata.uid(),
            group: metadata.gid(),
        }),
        modified: Some(seconds.saturating_add(metadata.mtime_nsec())),
        size: metadata.is_file().then_some(metadata.len()),
        ..FileState::default()
    }
}

/// The entries of a folder in the kernel's order, without `.` and `..`.
pub fn list_folder(folder: &Path) -> io::Result<Vec<FolderEntry>> {
    let mut entries = Vec::new();
    for entry in fs::read_dir(folder)? {
        if entries.len() == MAX_PATHS {
            return Err(io::Error::other("the folder has too many entries"));
        }
        let entry = entry?;
        let kind = match entry.file_type()? {
            kind if kind.is_file() => FileKind::File,
            kind if kind.is_dir() => FileKind::Directory,
            kind if kind.is_symlink() => FileKind::Symlink,
            kind if kind.is_fifo() => FileKind::Pipe,
            kind if kind.is_socket() => FileKind::Socket,
            _ => FileKind::Device,
        };
        let name = entry.file_name().into();
        entries.push(FolderEntry { name, kind });
    }
    Ok(entries)
}

/// `/lib` and `/usr/lib` are one folder, and a package may list either.
fn without_usr(path: &Path) -> &Path {
    let relative = path.strip_prefix("/").unwrap_or(path);
    relative.strip_prefix("usr").unwrap_or(relative)
}

fn packages_of_libraries(root: &Path) -> FxHashMap<PathBuf, String> {
    let status = PackageStatus::read(root);
    let mut by_path = FxHashMap::default();
    for (package, list) in packages::file_lists(root) {
        let mut named = None;
        for line in list.split(|&byte| byte == b'\n').map(Bytes::from) {
            if is_library_name(line.as_path()) {
                let named = named.get_or_insert_with(|| status.with_version(&package));
                by_path.insert(without_usr(line.as_path()).to_owned(), named.clone());
            }
        }
    }
    by_path
}
