//! Where an exec of one of the names can happen, and noticing when that changes.

use super::exec::path_of;
use super::names::Names;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

/// File systems that hold no programs, or that do something when they are looked at.
const BARREN: [&str; 8] = [
    "proc", "sysfs", "devpts", "cgroup", "cgroup2", "autofs", "nsfs", "mqueue",
];

#[derive(Clone)]
pub struct Folders {
    paths: Vec<PathBuf>,
    pub everywhere: bool,
}

impl Folders {
    pub fn new(names: &Names, everywhere: bool) -> Folders {
        Folders {
            paths: names.paths().collect(),
            everywhere,
        }
    }

    /// The paths that the names may have, and what those that are symlinks lead to, even if it isn't there yet.
    fn programs(&self) -> Vec<PathBuf> {
        const MAX_LINKS: usize = 40;
        let follow = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
        self.paths
            .iter()
            .flat_map(|path| std::iter::successors(Some(path.clone()), follow).take(MAX_LINKS))
            .collect()
    }

    /// An exec is reported in the folder of the file itself, never in that of a symlink to it.
    pub fn list(&self) -> Vec<PathBuf> {
        let mut seen = BTreeSet::new();
        let parents = self
            .programs()
            .into_iter()
            .filter_map(|path| path.parent().map(Path::to_owned));
        parents.filter(|folder| seen.insert(real(folder))).collect()
    }

    pub fn covers(&self, folder: &Path) -> bool {
        self.everywhere || self.list().iter().any(|watched| real(watched) == folder)
    }
}

fn real(path: &Path) -> PathBuf {
    fs::canonicalize(path).unwrap_or_else(|_| path.to_owned())
}

impl fmt::Display for Folders {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.everywhere {
            return f.write_str("on every mounted file system");
        }
        let (present, absent): (Vec<_>, Vec<_>) =
            self.list().into_iter().partition(|folder| folder.is_dir());
        let join = |folders: &[PathBuf]| {
            folders
                .iter()
                .map(|it| it.to_string_lossy())
                .collect::<Vec<_>>()
                .join(", ")
        };
        match (present.is_empty(), absent.is_empty()) {
            (true, _) => write!(f, "in {}, once created", join(&absent)),
            (false, true) => write!(f, "in {}", join(&present)),
            (false, false) => write!(
                f,
                "in {}, and once created in {}",
                join(&present),
                join(&absent)
            ),
        }
    }
}

/// The mount points of the file systems from which programs can be run.
pub fn mount_points() -> Vec<PathBuf> {
    let table = fs::read("/proc/self/mounts").unwrap_or_default();
    let runnable = |line: &[u8]| {
        let [_, point, kind, options, ..] =
            line.split(|&byte| byte == b' ').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let barren = BARREN.iter().any(|name| name.as_bytes() == kind);
        let noexec = options
            .split(|&byte| byte == b',')
            .any(|option| option == b"noexec");
        (!barren && !noexec).then(|| path_of(&unescape(point)))
    };
    table
        .split(|&byte| byte == b'\n')
        .filter_map(runnable)
        .collect()
}

/// The mount table writes blanks and backslashes as `\` and three octal digits.
fn unescape(text: &[u8]) -> Vec<u8> {
    let mut parts = text.split(|&byte| byte == b'\\');
    let mut plain = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        plain.push(digits.iter().fold(0u8, |byte, digit| byte << 3 | digit & 7));
        plain.extend_from_slice(rest);
    }
    plain
}

/// Hears of programs and folders that appear, and if asked, of programs that are opened.
pub struct Lookout {
    inotify: Inotify,
    opens: bool,
    /// Every component of the paths that matter. Events that name anything else are noise.
    components: BTreeSet<OsString>,
}

impl Lookout {
    pub fn for_changes(folders: &Folders) -> io::Result<Lookout> {
        Lookout::new(folders, false)
    }

    pub fn for_opens(folders: &Folders) -> io::Result<Lookout> {
        Lookout::new(folders, true)
    }

    fn new(folders: &Folders, opens: bool) -> io::Result<Lookout> {
        let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)?;
        let mut lookout = Lookout {
            inotify,
            opens,
            components: BTreeSet::new(),
        };
        lookout.watch(folders);
        Ok(lookout)
    }

    /// Whether anything has happened that concerns the names.
    pub fn stirred(&mut self, folders: &Folders) -> bool {
        let (mut opened, mut changed) = (false, false);
        for event in self.inotify.read_events().unwrap_or_default() {
            if event.mask.contains(AddWatchFlags::IN_OPEN) {
                opened = true;
            } else {
                changed |= event
                    .name
                    .is_none_or(|name| self.components.contains(&name));
            }
        }
        if changed {
            self.watch(folders);
        }
        if self.opens { opened } else { changed }
    }

    fn watch(&mut self, folders: &Folders) {
        let appear =
            AddWatchFlags::IN_CREATE | AddWatchFlags::IN_MOVED_TO | AddWatchFlags::IN_ONLYDIR;
        for program in folders.programs() {
            self.components.extend(program.iter().map(OsString::from));
            // From the root down, so that a folder is either seen to appear or found to be there. What is missing or
            // unreadable is left to the scans.
            for folder in program
                .ancestors()
                .skip(1)
                .collect::<Vec<_>>()
                .into_iter()
                .rev()
            {
                let _ = self.inotify.add_watch(folder, appear);
            }
            if self.opens && program.is_file() {
                let _ = self.inotify.add_watch(&program, AddWatchFlags::IN_OPEN);
            }
        }
    }
}

impl AsFd for Lookout {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inotify.as_fd()
    }
}
