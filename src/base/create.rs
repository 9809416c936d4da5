//! Creates output files, as root too, in folders where others can write.

use nix::fcntl::{AtFlags, OFlag, openat, readlinkat};
use nix::sys::stat::{Mode, SFlag, fstat};
use nix::unistd::{AccessFlags, UnlinkatFlags, faccessat, geteuid, unlinkat};
use std::ffi::OsStr;
use std::fs::{File, Permissions};
use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

/// The kernel's own limit on the symbolic links in one path.
const MAX_LINKS: usize = 40;

/// The system's links to our own descriptors, which are safe to follow.
const OWN_DESCRIPTORS: [&str; 4] = ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc/self/fd"];

/// Opens `path` for writing, empty. A regular file gets mode 0600, since traces and reports can
/// hold secrets.
///
/// Another user could have planted what is in the way. So a file that has a second name or another
/// owner is replaced, not written to. A symbolic link is refused, as are another user's pipe and
/// another user's link among the folders.
pub fn create_output(path: &Path) -> io::Result<File> {
    open_output(path, false)
}

/// The same, but a file that is there keeps what it has, and is added to.
pub fn append_output(path: &Path) -> io::Result<File> {
    open_output(path, true)
}

fn open_output(path: &Path, appends: bool) -> io::Result<File> {
    if OWN_DESCRIPTORS.iter().any(|link| path.starts_with(link)) {
        return File::options().append(true).open(path);
    }
    let name = path.file_name().ok_or(io::ErrorKind::IsADirectory)?;
    let folder = open_folder(path.parent().unwrap_or(path))?;
    let open = |flags| {
        let flags = flags | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC | OFlag::O_NOCTTY;
        openat(&folder, name, flags, Mode::S_IRUSR | Mode::S_IWUSR).map(File::from)
    };
    // Opening a pipe waits for a reader. So what is there is judged first, and again once open.
    if let Ok(existing) = open(OFlag::O_PATH) {
        if is_program(&existing) {
            return Err(refusal("it is a program or a library"));
        }
        if may_write_to(&existing)? {
            let position = if appends {
                OFlag::O_APPEND
            } else {
                OFlag::empty()
            };
            let file = open(OFlag::O_WRONLY | position)?;
            if !may_write_to(&file)? {
                return Err(refusal("it was replaced just now"));
            }
            return if appends { Ok(file) } else { emptied(file) };
        }
        if appends {
            return Err(refusal(
                "it is another user's file, or has another name too",
            ));
        }
        unlinkat(&folder, name, UnlinkatFlags::NoRemoveDir)?;
    }
    Ok(open(OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL)?)
}

/// Fails as `create_output` would, as far as can be told without changing anything.
pub fn check_output(path: &Path) -> io::Result<()> {
    if OWN_DESCRIPTORS.iter().any(|link| path.starts_with(link)) {
        return Ok(());
    }
    let name = path.file_name().ok_or(io::ErrorKind::IsADirectory)?;
    let folder = open_folder(path.parent().unwrap_or(path))?;
    let flags = OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
    let mut to_write = OsStr::new(".");
    if let Ok(existing) = openat(&folder, name, flags, Mode::empty()).map(File::from) {
        if existing.metadata()?.is_dir() {
            return Err(io::ErrorKind::IsADirectory.into());
        }
        if is_program(&existing) {
            return Err(refusal("it is a program or a library"));
        }
        if may_write_to(&existing)? {
            to_write = name;
        }
    }
    Ok(faccessat(
        &folder,
        to_write,
        AccessFlags::W_OK,
        AtFlags::AT_EACCESS,
    )?)
}

/// Whether an `O_PATH` descriptor leads to an ELF file. The mistake `record -o prog -- ./prog`
/// would otherwise destroy the very program that is to be traced.
fn is_program(located: &File) -> bool {
    if !located.metadata().is_ok_and(|found| found.is_file()) {
        return false;
    }
    let Ok(mut file) = File::open(format!("/proc/self/fd/{}", located.as_raw_fd())) else {
        return false;
    };
    let mut magic = [0; 4];
    file.read_exact(&mut magic).is_ok() && magic == object::elf::ELFMAG
}

/// If not, it may be replaced. An error means that neither is safe.
fn may_write_to(file: &File) -> io::Result<bool> {
    let found = file.metadata()?;
    if found.is_symlink() {
        Err(refusal("it is a symbolic link"))
    } else if found.is_file() {
        Ok(found.nlink() == 1 && found.uid() == geteuid().as_raw())
    } else if found.file_type().is_fifo() && !is_trusted(found.uid()) {
        Err(refusal("it is another user's pipe"))
    } else {
        Ok(true)
    }
}

fn emptied(file: File) -> io::Result<File> {
    if file.metadata()?.is_file() {
        file.set_permissions(Permissions::from_mode(0o600))?;
        file.set_len(0)?;
    }
    Ok(file)
}

fn refusal(reason: &str) -> io::Error {
    io::Error::new(
        io::ErrorKind::PermissionDenied,
        format!("{reason}; remove it, or choose another name"),
    )
}

/// Root, ourselves, or whoever ran us through sudo.
fn is_trusted(owner: u32) -> bool {
    owner == 0
        || owner == geteuid().as_raw()
        || std::env::var("SUDO_UID").is_ok_and(|uid| uid.parse() == Ok(owner))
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
            let message = format!(
                "{} is another user's symbolic link; name the real folder",
                name.display()
            );
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, message));
        }
        links += 1;
        if links > MAX_LINKS {
            return Err(nix::errno::Errno::ELOOP.into());
        }
        names.extend(
            PathBuf::from(readlinkat(&next, "")?)
                .iter()
                .rev()
                .map(PathBuf::from),
        );
    }
    Ok(folder)
}
