//! Files as the process that maps a module sees them.
//!
//! A process in a container or a chroot has a root folder of its own. That is reached through
//! `/proc` each time, and never held open, which would keep its mount busy after the process had
//! ended. So what is needed from under it must be read while the process lives.

use crate::base::procfs;
use crate::dwarf::elf::copy::{InodeId, open_file, require_regular};
use nix::fcntl::{OFlag, OpenHow, ResolveFlag};
use std::fs::{self, File};
use std::io;
use std::path::Path;

/// The default is our own view, with no process.
#[derive(Clone, Copy, Default)]
pub struct ProcessRoot {
    tid: Option<i32>,
    /// The process's root folder, if it may see other files than we do.
    foreign: Option<InodeId>,
}

impl ProcessRoot {
    pub fn of(tid: i32) -> ProcessRoot {
        let inode = |path: &Path| fs::metadata(path).ok().map(|status| InodeId::of(&status));
        let theirs = inode(&procfs::path(tid, "root"));
        let is_ours = theirs == inode(Path::new("/"))
            && inode(&procfs::path(tid, "ns/mnt")) == inode(Path::new("/proc/self/ns/mnt"));
        ProcessRoot {
            tid: Some(tid),
            foreign: if is_ours { None } else { theirs },
        }
    }

    pub fn tid(&self) -> Option<i32> {
        self.tid
    }

    pub fn is_foreign(&self) -> bool {
        self.foreign.is_some()
    }

    /// Opens the path as the process sees it, and then as we do. Relative paths are ours alone.
    pub fn open_each(self, path: &Path) -> impl Iterator<Item = io::Result<File>> {
        let mut theirs = None;
        if path.is_absolute()
            && let Some(folder) = self.open_folder()
        {
            theirs = Some(open_under(&folder, path));
        }
        theirs
            .into_iter()
            .chain(std::iter::once_with(|| open_file(path)))
    }

    /// `None` once the process has ended, even if another has its id by then.
    fn open_folder(&self) -> Option<File> {
        let expected = self.foreign?;
        let folder = File::open(procfs::path(self.tid?, "root")).ok()?;
        if InodeId::of(&folder.metadata().ok()?) == expected {
            Some(folder)
        } else {
            None
        }
    }
}

fn open_under(root: &File, path: &Path) -> io::Result<File> {
    let flags = OFlag::O_RDONLY | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK;
    let how = OpenHow::new()
        .flags(flags)
        .resolve(ResolveFlag::RESOLVE_IN_ROOT);
    let opened = match nix::fcntl::openat2(root, path, how) {
        // The call is missing before Linux 5.6, and old seccomp profiles deny it. Without it, only
        // absolute symbolic links are resolved wrongly.
        Err(nix::Error::ENOSYS | nix::Error::EPERM) => {
            nix::fcntl::openat(root, relative(path), flags, nix::sys::stat::Mode::empty())
        }
        opened => opened,
    };
    require_regular(opened?.into())
}

/// The path without its leading slash, so that it can be joined to a folder.
pub fn relative(path: &Path) -> &Path {
    path.strip_prefix("/").unwrap_or(path)
}
