//! Which system calls name paths, what they do to them, and the files that those paths mean.

use crate::base::{Bytes, cleaned, procfs};
use nix::fcntl::{OFlag, OpenHow, ResolveFlag};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

/// What a call does to the file at a path, if it succeeds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PathEffect {
    /// It looks at its status, or only at whether it is there.
    Inspect,
    Read,
    Execute,
    /// It opens it for writing and keeps what is in it. It may create it.
    Update {
        reads: bool,
    },
    /// It changes its mode, owner, times or length.
    Alter,
    /// It makes it, and fails if it is there.
    Create,
    /// It puts something else in its place, whatever was there.
    Replace,
    Remove,
}

impl PathEffect {
    pub fn changes_file(self) -> bool {
        !matches!(
            self,
            PathEffect::Inspect | PathEffect::Read | PathEffect::Execute
        )
    }

    pub fn may_create(self) -> bool {
        matches!(
            self,
            PathEffect::Update { .. } | PathEffect::Create | PathEffect::Replace
        )
    }
}

/// The numbers are indexes of the arguments of a call's modern form.
#[derive(Clone, Copy, Debug)]
pub struct PathArgument {
    pub path: usize,
    /// The descriptor of the folder to which the path is relative, if not the working directory.
    pub folder: Option<usize>,
    pub effect: PathEffect,
}

/// The paths that a call names. `open_flags` are those of an `openat` or an `openat2`.
pub fn path_arguments(number: i64, open_flags: i32) -> Vec<PathArgument> {
    use PathEffect::{Alter, Create, Execute, Inspect, Remove, Replace};
    let plain = |path, effect| PathArgument {
        path,
        folder: None,
        effect,
    };
    // The folder's descriptor comes just before the path.
    let at = |path: usize, effect| PathArgument {
        path,
        folder: Some(path - 1),
        effect,
    };
    match number {
        libc::SYS_openat | libc::SYS_openat2 => vec![at(1, effect_of_open(open_flags))],
        libc::SYS_newfstatat
        | libc::SYS_statx
        | libc::SYS_faccessat
        | libc::SYS_faccessat2
        | libc::SYS_readlinkat => vec![at(1, Inspect)],
        libc::SYS_statfs
        | libc::SYS_chdir
        | libc::SYS_getxattr
        | libc::SYS_lgetxattr
        | libc::SYS_listxattr
        | libc::SYS_llistxattr => vec![plain(0, Inspect)],
        libc::SYS_inotify_add_watch => vec![plain(1, Inspect)],
        libc::SYS_execve => vec![plain(0, Execute)],
        libc::SYS_execveat => vec![at(1, Execute)],
        libc::SYS_fchmodat | libc::SYS_fchmodat2 | libc::SYS_fchownat | libc::SYS_utimensat => {
            vec![at(1, Alter)]
        }
        libc::SYS_truncate
        | libc::SYS_setxattr
        | libc::SYS_lsetxattr
        | libc::SYS_removexattr
        | libc::SYS_lremovexattr => vec![plain(0, Alter)],
        libc::SYS_mkdirat | libc::SYS_mknodat => vec![at(1, Create)],
        libc::SYS_symlinkat => vec![at(2, Create)],
        libc::SYS_linkat => vec![at(1, Inspect), at(3, Create)],
        libc::SYS_unlinkat => vec![at(1, Remove)],
        libc::SYS_renameat2 => vec![at(1, Remove), at(3, Replace)],
        libc::SYS_mount => vec![plain(1, Replace)],
        libc::SYS_umount2 => vec![plain(0, Replace)],
        _ => Vec::new(),
    }
}

fn effect_of_open(flags: i32) -> PathEffect {
    let has = |wanted: i32| flags & wanted == wanted;
    let access = flags & libc::O_ACCMODE;
    // The path of a nameless temporary file is that of its folder.
    if has(libc::O_PATH) || has(libc::O_TMPFILE) {
        PathEffect::Inspect
    } else if has(libc::O_CREAT | libc::O_EXCL) {
        PathEffect::Create
    } else if has(libc::O_TRUNC) {
        PathEffect::Replace
    } else if access == libc::O_RDONLY && !has(libc::O_CREAT) {
        PathEffect::Read
    } else {
        PathEffect::Update {
            reads: access != libc::O_WRONLY,
        }
    }
}

/// A path that a call names.
#[derive(Clone, Debug)]
pub struct NamedPath {
    pub argument: usize,
    pub effect: PathEffect,
    /// Absolute and cleaned, as the process sees it.
    pub path: Bytes,
}

/// The file system as one thread sees it, which may be under a root folder of its own.
#[derive(Clone, Copy)]
pub struct FileView {
    pub tid: i32,
}

impl FileView {
    /// Where one of the thread's links in `/proc` leads, such as `cwd` or `fd/3`. A pipe or a socket
    /// has a name that is no path.
    pub fn link(self, entry: &str) -> Option<Bytes> {
        let target = fs::read_link(procfs::path(self.tid, entry)).ok()?;
        let target = Path::new(procfs::without_deleted(target.as_os_str()));
        if !target.is_absolute() {
            return Some(target.to_owned().into());
        }
        // The kernel gives paths as we see them, so under `chroot` they start with the root's.
        let root = fs::read_link(procfs::path(self.tid, "root")).ok()?;
        Some(cleaned(target.strip_prefix(root).unwrap_or(target)).into())
    }

    /// Opens a path as the thread would, but with our rights.
    pub fn open(self, path: &Path, flags: OFlag) -> io::Result<File> {
        let flags = flags | OFlag::O_CLOEXEC;
        // These are links into `/proc/self`, which would be ours.
        let is_mount_table = ["/proc/mounts", "/etc/mtab"].map(Path::new).contains(&path);
        let path = if is_mount_table {
            Path::new("/proc/self/mounts")
        } else {
            path
        };
        if let Ok(rest) = path.strip_prefix("/proc/self") {
            let own = procfs::path(self.tid, "").join(rest);
            return Ok(nix::fcntl::open(&own, flags, nix::sys::stat::Mode::empty())?.into());
        }
        let root = File::open(procfs::path(self.tid, "root"))?;
        let how = OpenHow::new()
            .flags(flags)
            .resolve(ResolveFlag::RESOLVE_IN_ROOT);
        match nix::fcntl::openat2(&root, path, how) {
            // The call is missing before Linux 5.6, and old seccomp profiles deny it. Without it,
            // only absolute symbolic links under another root are resolved wrongly.
            Err(nix::Error::ENOSYS | nix::Error::EPERM | nix::Error::EAGAIN) => {
                let flat = self.outside_path(path);
                Ok(nix::fcntl::open(&flat, flags, nix::sys::stat::Mode::empty())?.into())
            }
            opened => Ok(opened?.into()),
        }
    }

    /// An absolute path without `.` and `..`. After a symbolic link, `..` is the parent of its target.
    pub fn cleaned(self, path: &Path) -> PathBuf {
        let mut ancestors = path.ancestors();
        let resolve = |upwards: &Path| {
            let held = self.open(upwards, OFlag::O_PATH).ok()?;
            let real = fs::read_link(path_of_held(&held)).ok()?;
            let root = fs::read_link(procfs::path(self.tid, "root")).ok()?;
            let inside = real.strip_prefix(root).unwrap_or(&real);
            Some(cleaned(&inside.join(path.strip_prefix(upwards).ok()?)))
        };
        let upwards = ancestors.find(|it| it.ends_with(".."));
        upwards.and_then(resolve).unwrap_or_else(|| cleaned(path))
    }

    /// The status of what is at a path, with symbolic links followed. Nothing is really opened.
    pub fn metadata(self, path: &Path) -> io::Result<fs::Metadata> {
        self.open(path, OFlag::O_PATH)?.metadata()
    }

    /// A path by which we reach the thread's, if no absolute symbolic link lies on the way.
    pub fn outside_path(self, path: &Path) -> PathBuf {
        procfs::path(self.tid, "root").join(path.strip_prefix("/").unwrap_or(path))
    }
}

/// A path by which a file that we hold, even with `O_PATH`, can be opened again.
pub fn path_of_held(file: &File) -> PathBuf {
    use std::os::fd::AsRawFd;
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Whether an error of opening a path says that nothing is there.
pub fn is_absence(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENOTDIR))
}
