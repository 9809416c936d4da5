//! What `/proc` says about a thread. Names and paths stay bytes, as they need not be UTF-8.

use std::ffi::{OsStr, OsString};
use std::os::unix::{ffi::OsStrExt, fs::FileExt};
use std::{fs, io, ops::Range, path::PathBuf};

pub fn path(tid: i32, entry: &str) -> PathBuf {
    format!("/proc/{tid}/{entry}").into()
}

/// A file of `Name: value` lines: `/proc/TID/status`, as a rule.
#[derive(Default)]
pub struct Status(String);

impl Status {
    pub fn of(tid: i32) -> Option<Status> {
        Status::read(tid, "status")
    }

    pub fn read(tid: i32, entry: &str) -> Option<Status> {
        fs::read(path(tid, entry))
            .ok()
            .map(|bytes| Status(String::from_utf8_lossy(&bytes).into_owned()))
    }

    pub fn field(&self, name: &str) -> Option<&str> {
        self.0
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
            .map(str::trim)
    }

    /// The first word of a field.
    fn word(&self, field: &str) -> Option<&str> {
        self.field(field)?.split_whitespace().next()
    }

    pub fn octal(&self, field: &str) -> Option<u32> {
        u32::from_str_radix(self.word(field)?, 8).ok()
    }

    pub fn number(&self, field: &str) -> Option<i32> {
        self.word(field)?.parse().ok()
    }

    /// A set of capabilities, or of signals, of which bit 0 is signal 1.
    pub fn bits(&self, field: &str) -> u64 {
        self.word(field)
            .and_then(|word| u64::from_str_radix(word, 16).ok())
            .unwrap_or(0)
    }

    pub fn is_dead(&self) -> bool {
        matches!(self.word("State"), Some("Z" | "X"))
    }

    pub fn has_shadow_stack(&self) -> bool {
        self.word("x86_Thread_features") == Some("shstk")
    }
}

/// `/proc/TID/stat`
pub struct Stat {
    /// The id and the name, which may hold anything.
    pub head: Vec<u8>,
    rest: String,
}

impl Stat {
    pub fn of(tid: i32) -> Option<Stat> {
        let mut head = fs::read(path(tid, "stat")).ok()?;
        let rest = head.split_off(memchr::memrchr(b')', &head)? + 1);
        Some(Stat {
            head,
            rest: String::from_utf8(rest).ok()?,
        })
    }

    /// Numbered as in proc(5), where the first after the name is 3.
    pub fn field(&self, number: usize) -> Option<&str> {
        self.rest.split_ascii_whitespace().nth(number - 3)
    }
}

pub fn is_alive(tid: i32) -> bool {
    Status::of(tid).is_some_and(|status| !status.is_dead())
}

/// A thread that has gone stands for itself.
pub fn process_of(tid: i32) -> i32 {
    Status::of(tid)
        .and_then(|status| status.number("Tgid"))
        .unwrap_or(tid)
}

/// What the kernel calls the thread.
pub fn name(tid: i32) -> String {
    let name = fs::read(path(tid, "comm")).unwrap_or_default();
    String::from_utf8_lossy(name.strip_suffix(b"\n").unwrap_or(&name)).into_owned()
}

pub fn program(tid: i32) -> PathBuf {
    without_deleted(
        fs::read_link(path(tid, "exe"))
            .unwrap_or_default()
            .as_os_str(),
    )
    .into()
}

pub fn without_deleted(name: &OsStr) -> &OsStr {
    name.as_bytes()
        .strip_suffix(b" (deleted)")
        .map_or(name, OsStr::from_bytes)
}

fn numbered_entries(folder: PathBuf) -> Vec<i32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect()
}

pub fn is_our_tracee(tid: i32) -> bool {
    Status::of(tid).and_then(|status| status.number("TracerPid")) == Some(std::process::id() as i32)
}

/// The path that the process's exec was given.
pub fn invoked_as(tid: i32) -> Option<PathBuf> {
    path_at(tid, auxiliary(tid, libc::AT_EXECFN)?)
}

/// The path at an address in the thread's memory, unless it is empty.
pub fn path_at(tid: i32, addr: u64) -> Option<PathBuf> {
    let mut bytes = [0; libc::PATH_MAX as usize];
    let read = fs::File::open(path(tid, "mem"))
        .ok()?
        .read_at(&mut bytes, addr)
        .ok()?;
    let end = memchr::memchr(0, &bytes[..read]).filter(|&end| end > 0)?;
    Some(OsStr::from_bytes(&bytes[..end]).into())
}

pub fn threads(pid: i32) -> Vec<i32> {
    numbered_entries(path(pid, "task"))
}

pub fn live_threads(pid: i32) -> impl Iterator<Item = i32> {
    threads(pid).into_iter().filter(|&tid| is_alive(tid))
}

pub fn processes() -> Vec<i32> {
    numbered_entries("/proc".into())
}

pub fn children(pid: i32) -> Vec<i32> {
    let is_child =
        |other: &i32| Status::of(*other).and_then(|status| status.number("PPid")) == Some(pid);
    processes().into_iter().filter(is_child).collect()
}

/// One entry of the auxiliary vector.
pub fn auxiliary(tid: i32, key: u64) -> Option<u64> {
    let bytes = fs::read(path(tid, "auxv")).ok()?;
    let (words, _) = bytes.as_chunks::<8>();
    let pair = words
        .as_chunks::<2>()
        .0
        .iter()
        .find(|[name, _]| u64::from_le_bytes(*name) == key)?;
    Some(u64::from_le_bytes(pair[1]))
}

/// One line of `/proc/TID/maps`.
#[derive(Clone, Debug)]
pub struct Map {
    pub range: Range<u64>,
    pub executable: bool,
    pub shared: bool,
    pub offset: u64,
    pub inode: u64,
    pub name: OsString,
}

pub fn maps(tid: i32) -> io::Result<Vec<Map>> {
    Ok(fs::read(path(tid, "maps"))?
        .split(|&byte| byte == b'\n')
        .filter_map(parse_map)
        .collect())
}

fn parse_map(line: &[u8]) -> Option<Map> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut next = || std::str::from_utf8(fields.next()?).ok();
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let (range, mode, offset, _device, inode) = (next()?, next()?, next()?, next()?, next()?);
    let (start, end) = range.split_once('-')?;
    let mut name = fields
        .next()
        .unwrap_or_default()
        .trim_ascii_start()
        .to_vec();
    // The one byte that the kernel escapes here.
    while let Some(at) = memchr::memmem::find(&name, br"\012") {
        name.splice(at..at + 4, [b'\n']);
    }
    Some(Map {
        range: hex(start)?..hex(end)?,
        executable: mode.contains('x'),
        shared: mode.contains('s'),
        offset: hex(offset)?,
        inode: inode.parse().ok()?,
        name: without_deleted(OsStr::from_bytes(&name)).to_owned(),
    })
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
