//! The cache's folder: whether it can be trusted, and how it is kept within its limit.

use nix::sys::resource::{Resource, getrlimit};
use nix::sys::statfs::{self, fstatfs};
use nix::unistd::geteuid;
use std::fs::{self, DirBuilder, File, Metadata};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use tempfile::NamedTempFile;

/// How the name of every file of ours ends, whole or not. No other file is ever removed.
const SUFFIX: &str = ".entry";

/// The bits of a mode that let the group or others write.
const WRITABLE_BY_OTHERS: u32 = 0o022;
/// Those that let them do anything.
const OPEN_TO_OTHERS: u32 = 0o077;

/// Here a file can be taken away from under its mapping, which would kill us with SIGBUS.
const REMOTE_FILE_SYSTEMS: [statfs::FsType; 7] = [
    statfs::NFS_SUPER_MAGIC,
    statfs::FUSE_SUPER_MAGIC,
    statfs::SMB_SUPER_MAGIC,
    statfs::FsType(0xff53_4d42), // CIFS
    statfs::FsType(0xfe53_4d42), // SMB2
    statfs::FsType(0x0102_1997), // 9p
    statfs::FsType(0x5346_414f), // AFS
];

/// An open folder that only we can write to. Its path is not used again, so it cannot be swapped.
pub struct CacheFolder(File);

impl CacheFolder {
    /// Makes the folder if need be, and the folder of all caches above it. A missing home is not made, since that may
    /// be why the target fails.
    ///
    /// Under sudo, `path` may be in another user's home. Nothing there is trusted, and nothing is
    /// made there, since its owner could not remove it.
    pub fn open(path: &Path) -> io::Result<CacheFolder> {
        for step in Vec::from_iter(path.ancestors()).into_iter().rev() {
            if (step == path || Some(step) == path.parent()) && !step.exists() {
                // Another run may be making it too. If neither can, the next line fails.
                let _ = DirBuilder::new().mode(0o700).create(step);
            }
            for owner in [step.symlink_metadata()?.uid(), step.metadata()?.uid()] {
                if owner != 0 && owner != geteuid().as_raw() {
                    let step = step.display();
                    return Err(io::Error::other(format!("{step} is another user's")));
                }
            }
        }
        let folder = File::options()
            .read(true)
            .custom_flags(libc::O_DIRECTORY)
            .open(path)?;
        require_private(&folder.metadata()?)?;
        if REMOTE_FILE_SYSTEMS.contains(&fstatfs(&folder)?.filesystem_type()) {
            return Err(io::Error::other("it is not on a local file system"));
        }
        Ok(CacheFolder(folder))
    }

    /// Opens an entry, and marks it as used just now.
    pub fn open_entry(&self, name: &str) -> io::Result<File> {
        let file = File::options()
            .read(true)
            .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
            .open(self.path_of(name))?;
        require_private(&file.metadata()?)?;
        // A read-only cache is still of use.
        let _ = file.set_modified(SystemTime::now());
        Ok(file)
    }

    /// Makes a file for an entry of `size` bytes, and room for it within `limit`.
    pub fn start_entry(&self, size: u64, limit: u64) -> io::Result<NamedTempFile> {
        // To write past `ulimit -f` would kill us with SIGXFSZ.
        if size > limit || size > getrlimit(Resource::RLIMIT_FSIZE)?.0 {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.shrink_to(limit - size)?;
        // The trace may be on the same disk, and matters more.
        let disk = fstatfs(&self.0)?;
        let free = disk
            .blocks_available()
            .saturating_mul(disk.block_size() as u64);
        if size > free / 4 {
            return Err(io::ErrorKind::StorageFull.into());
        }
        let file = tempfile::Builder::new()
            .prefix("partial-")
            .suffix(SUFFIX)
            .tempfile_in(self.path())?;
        // Some file systems ignore the mode, and the program's debug info may be private.
        if file.as_file().metadata()?.mode() & OPEN_TO_OTHERS != 0 {
            return Err(io::Error::other("another user could read it"));
        }
        Ok(file)
    }

    pub fn finish_entry(&self, file: NamedTempFile, name: &str) -> io::Result<()> {
        file.persist(self.path_of(name))?;
        Ok(())
    }

    /// Removes entries, those used longest ago first. What a killed run left behind is among them.
    fn shrink_to(&self, allowed: u64) -> io::Result<()> {
        let mut entries = Vec::new();
        for file in fs::read_dir(self.path())?.flatten() {
            if file.file_name().to_string_lossy().ends_with(SUFFIX)
                && let Ok(status) = file.metadata()
            {
                entries.push((status.modified()?, status.len(), file.path()));
            }
        }
        entries.sort();
        let mut kept: u64 = 0;
        for (_, size, path) in entries.into_iter().rev() {
            kept = kept.saturating_add(size);
            if kept > allowed {
                tracing::debug!(entry = ?path.file_name(), "removing from the cache");
                // Another run may have been quicker.
                let _ = fs::remove_file(path);
            }
        }
        Ok(())
    }

    fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }

    fn path_of(&self, name: &str) -> PathBuf {
        self.path().join(format!("{name}{SUFFIX}"))
    }
}

fn require_private(status: &Metadata) -> io::Result<()> {
    if status.uid() != geteuid().as_raw() || status.mode() & WRITABLE_BY_OTHERS != 0 {
        return Err(io::Error::other("another user can write to it"));
    }
    Ok(())
}
