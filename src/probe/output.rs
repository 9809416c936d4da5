//! Creates output files, as root too, in folders where others can write.

use nix::fcntl::{OFlag, openat, readlinkat};
use nix::sys::stat::{Mode, SFlag, fstat};
use std::fs::{File, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

/// The kernel's own limit.
const MAX_LINKS: usize = 40;

/// Opens `path` for writing, empty. A regular file gets mode 0600, since traces and reports can hold secrets.
///
/// It refuses a file that is a symbolic link or has a second name, and a file, pipe or linked folder that belongs to
/// another user: any of those could have been planted. The system's links under `/dev` and `/proc` are followed.
pub fn create_output(path: &Path) -> io::Result<File> {
    if ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc/self/fd"].iter().any(|system| path.starts_with(system)) {
        return File::options().append(true).open(path);
    }
    let name = path.file_name().ok_or(io::ErrorKind::IsADirectory)?;
    let folder = open_folder(path.parent().unwrap_or(path))?;
    let look = openat(&folder, name, OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC, Mode::empty());
    // Opening a pipe waits for a reader, so what is there is judged first, and again once it is open.
    let flags = match look {
        Ok(existing) => check_existing(&File::from(existing)).map(|()| OFlag::empty())?,
        Err(_) => OFlag::O_CREAT | OFlag::O_EXCL,
    };
    let flags = flags | OFlag::O_WRONLY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC | OFlag::O_NOCTTY;
    let file = File::from(openat(&folder, name, flags, Mode::S_IRUSR | Mode::S_IWUSR)?);
    if !flags.contains(OFlag::O_EXCL) {
        check_existing(&file)?;
        if file.metadata()?.is_file() {
            file.set_permissions(Permissions::from_mode(0o600))?;
            file.set_len(0)?;
        }
    }
    Ok(file)
}

fn check_existing(file: &File) -> io::Result<()> {
    let found = file.metadata()?;
    let what = if found.is_symlink() {
        "is a symbolic link"
    } else if found.is_file() && found.nlink() > 1 {
        "has other hard links"
    } else if !found.is_dir() && !is_trusted(found.uid()) {
        "belongs to another user"
    } else {
        return Ok(());
    };
    Err(io::Error::new(io::ErrorKind::PermissionDenied, format!("it {what}; remove it, or choose another name")))
}

fn is_trusted(owner: u32) -> bool {
    owner == 0 || owner == nix::unistd::geteuid().as_raw()
}

/// Walks the path one name at a time, so that each link on the way is seen.
fn open_folder(path: &Path) -> io::Result<OwnedFd> {
    let flags = OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
    let mut folder = nix::fcntl::open(".", flags, Mode::empty())?;
    let mut names: Vec<PathBuf> = path.iter().rev().map(PathBuf::from).collect();
    let mut links = 0;
    while let Some(name) = names.pop() {
        let next = openat(&folder, &name, flags, Mode::empty())?;
        let found = fstat(&next)?;
        if SFlag::from_bits_truncate(found.st_mode) & SFlag::S_IFMT != SFlag::S_IFLNK {
            folder = next;
            continue;
        }
        if !is_trusted(found.st_uid) {
            let message = format!("{} is another user's symbolic link; name the real folder", name.display());
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, message));
        }
        links += 1;
        if links > MAX_LINKS {
            return Err(nix::errno::Errno::ELOOP.into());
        }
        names.extend(PathBuf::from(readlinkat(&next, "")?).iter().rev().map(PathBuf::from));
    }
    Ok(folder)
}
