//! What `/proc` says about a thread.
//!
//! The `procfs` crate parses the files. What is read by hand says why, and the usual reason is that
//! names and paths must stay bytes: the crate fails on any that is not UTF-8.
//!
//! A thread can end at any moment, so most functions give `None`, or nothing, for one that has
//! gone.

use procfs::process::{Process, Syscall};
use procfs::{FromRead, ProcError};
use std::ffi::{OsStr, OsString};
use std::os::unix::{ffi::OsStrExt, fs::FileExt};
use std::{fs, io, ops::Range, path::PathBuf};

pub use procfs::process::{Stat as ThreadStat, Status as ThreadStatus};

/// The path of one of a thread's entries, such as `exe` or `fd/3`.
pub fn path(tid: i32, entry: &str) -> PathBuf {
    format!("/proc/{tid}/{entry}").into()
}

/// Whether `/proc` numbers processes as we do. It does not if it was mounted for another pid
/// namespace, and then all that it says is about other processes than we mean.
pub fn is_our_namespace() -> bool {
    let Ok(ourselves) = Process::myself() else {
        return false;
    };
    // The two numbers can be equal by chance. `NSpid` has one for each namespace from that of
    // `/proc` down to ours.
    let namespaces = status(ourselves.pid).and_then(|status| status.nspid);
    ourselves.pid == std::process::id() as i32 && namespaces.is_none_or(|pids| pids.len() == 1)
}

fn status_text(tid: i32) -> Option<String> {
    let bytes = fs::read(path(tid, "status")).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

/// `/proc/TID/status`. In its sets of signals, bit 0 is signal 1.
pub fn status(tid: i32) -> Option<ThreadStatus> {
    ThreadStatus::from_read(status_text(tid)?.as_bytes()).ok()
}

/// One line of `/proc/TID/status`, for those that the crate lacks, such as `Seccomp_filters`.
pub fn status_field(tid: i32, name: &str) -> Option<String> {
    Some(field(&status_text(tid)?, name)?.to_owned())
}

/// The flags of an open descriptor. The crate does not read `fdinfo`.
pub fn descriptor_flags(pid: i32, fd: i32) -> Option<i32> {
    let bytes = fs::read(path(pid, &format!("fdinfo/{fd}"))).ok()?;
    i32::from_str_radix(field(&String::from_utf8_lossy(&bytes), "flags")?, 8).ok()
}

/// The value in a `Name: value` line.
fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    for line in text.lines() {
        if let Some((label, value)) = line.split_once(':')
            && label == name
        {
            return Some(value.trim());
        }
    }
    None
}

/// The `stat` file of the thread alone. That of its process would sum over all its threads.
pub fn stat(tid: i32) -> Option<ThreadStat> {
    ThreadStat::from_file(path(tid, &format!("task/{tid}/stat"))).ok()
}

/// The processor on which the thread runs, or last ran.
pub fn processor(tid: i32) -> Option<i32> {
    stat(tid)?.processor
}

/// Whether the thread exists, and is no zombie.
pub fn is_alive(tid: i32) -> bool {
    stat(tid).is_some_and(|stat| !matches!(stat.state, 'Z' | 'X'))
}

/// Whether the thread waits for something, in a sleep that a signal would end.
pub fn is_asleep(tid: i32) -> bool {
    stat(tid).is_some_and(|stat| stat.state == 'S')
}

/// The process to which a thread belongs. A thread that has gone stands for itself.
pub fn process_of(tid: i32) -> i32 {
    status(tid).map_or(tid, |status| status.tgid)
}

/// The thread that is attached to this one with ptrace.
pub fn tracer_of(tid: i32) -> Option<i32> {
    match status(tid)?.tracerpid {
        0 => None,
        tracer => Some(tracer),
    }
}

pub fn is_our_tracee(tid: i32) -> bool {
    tracer_of(tid) == Some(std::process::id() as i32)
}

/// What the kernel calls the thread.
pub fn name(tid: i32) -> String {
    stat(tid).map(|stat| stat.comm).unwrap_or_default()
}

/// The file that the thread runs, or an empty path.
pub fn program(tid: i32) -> PathBuf {
    let link = fs::read_link(path(tid, "exe")).unwrap_or_default();
    without_deleted(link.as_os_str()).into()
}

/// Removes what the kernel appends to the name of a file that has been unlinked.
pub fn without_deleted(name: &OsStr) -> &OsStr {
    name.as_bytes()
        .strip_suffix(b" (deleted)")
        .map_or(name, OsStr::from_bytes)
}

/// One entry of the auxiliary vector, such as `AT_BASE`.
pub fn auxiliary(tid: i32, key: u64) -> Option<u64> {
    Process::new(tid).ok()?.auxv().ok()?.get(&key).copied()
}

/// The path that the process's exec was given.
pub fn invoked_as(tid: i32) -> Option<PathBuf> {
    path_at(tid, auxiliary(tid, libc::AT_EXECFN)?)
}

/// The path at an address in the thread's memory, unless it is empty.
pub fn path_at(tid: i32, addr: u64) -> Option<PathBuf> {
    let memory = fs::File::open(path(tid, "mem")).ok()?;
    // Reading the page after the path's end could make the thread's memory grow, or wait for its
    // userfaultfd. So no read crosses a multiple of this, which divides every page size.
    const STEP: u64 = 1024;
    let mut bytes = Vec::new();
    while bytes.len() < libc::PATH_MAX as usize {
        let next = addr.checked_add(bytes.len() as u64)?;
        let mut part = vec![0; (STEP - next % STEP) as usize];
        memory.read_exact_at(&mut part, next).ok()?;
        bytes.extend(part);
        match memchr::memchr(0, &bytes) {
            Some(0) => return None,
            Some(end) => return Some(OsStr::from_bytes(&bytes[..end]).into()),
            None => {}
        }
    }
    None
}

/// The system call in which a thread sleeps.
pub fn syscall(tid: i32) -> Result<Syscall, ProcError> {
    Syscall::from_file(path(tid, "syscall"))
}

/// The crate's lists open each entry, which is too slow for a scan every few milliseconds.
fn numbered_entries(folder: PathBuf) -> Vec<i32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect()
}

pub fn processes() -> Vec<i32> {
    numbered_entries("/proc".into())
}

pub fn threads(pid: i32) -> Vec<i32> {
    numbered_entries(path(pid, "task"))
}

pub fn live_threads(pid: i32) -> impl Iterator<Item = i32> {
    threads(pid).into_iter().filter(|&tid| is_alive(tid))
}

/// The numbers of the open descriptors.
pub fn descriptors(pid: i32) -> Vec<i32> {
    numbered_entries(path(pid, "fd"))
}

pub fn children(pid: i32) -> Vec<i32> {
    let is_child = |other: &i32| stat(*other).is_some_and(|stat| stat.ppid == pid);
    processes().into_iter().filter(is_child).collect()
}

/// One line of `/proc/TID/maps`.
#[derive(Clone, Debug)]
pub struct Map {
    pub range: Range<u64>,
    pub executable: bool,
    pub writable: bool,
    pub shared: bool,
    pub offset: u64,
    /// That of its file, or 0 for anonymous memory.
    pub device: libc::dev_t,
    pub inode: u64,
    /// Without ` (deleted)`. Empty for anonymous memory.
    pub name: OsString,
    /// The file no longer has that name.
    pub deleted: bool,
    /// The kernel's two-letter flags, with blanks between. Only `maps_with_flags` fills this in.
    pub flags: String,
}

impl Map {
    pub fn has_flag(&self, flag: &str) -> bool {
        self.flags.split(' ').any(|own| own == flag)
    }
}

/// By hand, because one file name that is not UTF-8 would make the crate give up the whole list.
pub fn maps(tid: i32) -> io::Result<Vec<Map>> {
    let text = fs::read(path(tid, "maps"))?;
    Ok(text
        .split(|&byte| byte == b'\n')
        .filter_map(parse_map)
        .collect())
}

/// As `maps`, from `smaps`. The kernel walks the page tables for that, which is slow in a large
/// process.
pub fn maps_with_flags(tid: i32) -> io::Result<Vec<Map>> {
    let mut maps: Vec<Map> = Vec::new();
    for line in fs::read(path(tid, "smaps"))?.split(|&byte| byte == b'\n') {
        match (line.strip_prefix(b"VmFlags:"), maps.last_mut()) {
            (Some(flags), Some(map)) => map.flags = String::from_utf8_lossy(flags).into_owned(),
            _ => maps.extend(parse_map(line)),
        }
    }
    Ok(maps)
}

/// `MAJOR:MINOR`, in digits of this radix.
fn parse_device(text: &str, radix: u32) -> Option<libc::dev_t> {
    let (major, minor) = text.split_once(':')?;
    let number = |digits| u32::from_str_radix(digits, radix).ok();
    Some(libc::makedev(number(major)?, number(minor)?))
}

fn parse_map(line: &[u8]) -> Option<Map> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut next = || std::str::from_utf8(fields.next()?).ok();
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let (start, end) = next()?.split_once('-')?;
    let mode = next()?;
    let offset = next()?;
    let device = parse_device(next()?, 16)?;
    let inode = next()?;
    let mut name = fields
        .next()
        .unwrap_or_default()
        .trim_ascii_start()
        .to_vec();
    // A newline is the one byte that the kernel escapes here.
    while let Some(at) = memchr::memmem::find(&name, br"\012") {
        name.splice(at..at + 4, [b'\n']);
    }
    Some(Map {
        range: hex(start)?..hex(end)?,
        executable: mode.contains('x'),
        writable: mode.contains('w'),
        shared: mode.contains('s'),
        offset: hex(offset)?,
        device,
        inode: inode.parse().ok()?,
        deleted: without_deleted(OsStr::from_bytes(&name)).len() < name.len(),
        flags: String::new(),
        name: without_deleted(OsStr::from_bytes(&name)).to_owned(),
    })
}

/// One mount, as a thread sees it.
pub struct FileSystem {
    pub mount_id: u32,
    pub device: libc::dev_t,
    /// Its type without any subtype, such as `ext4` or `fuse`.
    pub kind: String,
}

/// By hand, because the crate needs every path in `mountinfo` to be UTF-8.
pub fn file_systems(tid: i32) -> Vec<FileSystem> {
    let parse = |line: &str| {
        let (mount, file_system) = line.split_once(" - ")?;
        let mut fields = mount.split(' ');
        Some(FileSystem {
            mount_id: fields.next()?.parse().ok()?,
            device: parse_device(fields.nth(1)?, 10)?,
            kind: file_system.split([' ', '.']).next()?.to_owned(),
        })
    };
    let table = fs::read(path(tid, "mountinfo")).unwrap_or_default();
    String::from_utf8_lossy(&table)
        .lines()
        .filter_map(parse)
        .collect()
}

/// The id of the mount through which a descriptor was opened. Unlike `stat`, finding it never waits
/// for the file system's server.
pub fn descriptor_mount(tid: i32, fd: i32) -> Option<u32> {
    let bytes = fs::read(path(tid, &format!("fdinfo/{fd}"))).ok()?;
    field(&String::from_utf8_lossy(&bytes), "mnt_id")?
        .parse()
        .ok()
}

/// One line of our own table of mounts.
pub struct Mount {
    pub point: PathBuf,
    /// The type of the file system, such as `ext4`.
    pub kind: String,
    pub options: Vec<String>,
}

impl Mount {
    pub fn is_noexec(&self) -> bool {
        self.options.iter().any(|option| option == "noexec")
    }
}

/// By hand, because the crate needs UTF-8, and leaves the blanks in a path escaped.
pub fn mounts(tid: i32) -> Vec<Mount> {
    let table = fs::read(path(tid, "mounts")).unwrap_or_default();
    table
        .split(|&byte| byte == b'\n')
        .filter_map(parse_mount)
        .collect()
}

fn parse_mount(line: &[u8]) -> Option<Mount> {
    let mut fields = line.split(|&byte| byte == b' ').skip(1);
    let point = unescape(fields.next()?);
    let kind = fields.next()?;
    let options = String::from_utf8_lossy(fields.next()?);
    Some(Mount {
        point: OsStr::from_bytes(&point).into(),
        kind: String::from_utf8_lossy(kind).into_owned(),
        options: options.split(',').map(str::to_owned).collect(),
    })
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

#[test]
fn a_mount_point_keeps_its_spaces_and_bytes() {
    let mount = parse_mount(b"none /my\\040disk/\xff tmpfs rw,noexec 0 0").unwrap();
    assert_eq!(mount.point.as_os_str().as_bytes(), b"/my disk/\xff");
    assert!(mount.kind == "tmpfs" && mount.is_noexec());
}

#[test]
fn a_mapped_name_keeps_its_spaces_and_bytes() {
    let map = parse_map(b"7f00-7f80 r-xp 00002000 fe:00 42        /opt/my app/\xff.so (deleted)")
        .unwrap();
    assert_eq!(
        (map.range, map.executable, map.offset, map.inode),
        (0x7f00..0x7f80, true, 0x2000, 42)
    );
    assert_eq!(map.name.as_bytes(), b"/opt/my app/\xff.so");
}
