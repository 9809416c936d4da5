//! Guarded memory: the mappings in which reading an absent page has an effect.
//!
//! A plan follows pointers that the program itself may never follow. In ordinary memory that is
//! harmless: an untouched page reads as zeros, or comes from a file on a disk. Elsewhere a read can
//! allocate a page of a memory file, take one from the pool of huge pages, reach a device, or wait
//! for a userfaultfd or a FUSE server that is the reading thread itself. So there is one rule: in
//! guarded memory we read only pages that are present in the process's page tables. Any other counts
//! as unreadable.
//!
//! A mapping is guarded unless it is private, is not registered with a userfaultfd, and is anonymous,
//! part of a module, or a file on an ordinary file system. The list comes from `/proc`. It is read
//! when it is next needed, after a system call that may have changed it.
//!
//! A read fills an untouched page with zeros, and a userfaultfd that is registered afterwards never hears
//! of that page. So once a program has made one, its anonymous mappings are guarded too.

use crate::arch::PAGE_BYTES;
use crate::base::procfs::{self, FileSystem, Map};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

/// File systems whose pages are made on demand, or stand for something other than stored data. Those
/// that the kernel keeps to itself, as for memory files, are in no table of mounts at all.
const GUARDED_FILE_SYSTEMS: [&str; 8] = [
    "tmpfs",
    "devtmpfs",
    "rootfs",
    "ramfs",
    "hugetlbfs",
    "sysfs",
    "proc",
    "fuse",
];
/// The flags in `smaps` of a userfaultfd that is told about absent pages: missing and minor faults.
const USERFAULTFD_FLAGS: [&str; 2] = ["um", "ui"];
/// `UFFDIO_REGISTER` and `UFFDIO_UNREGISTER`.
const USERFAULTFD_REQUESTS: [u32; 2] = [0xc020_aa00, 0x8010_aa01];
/// `UFFDIO_API`, with which every use of a userfaultfd begins.
const USERFAULTFD_HANDSHAKE: u32 = 0xc018_aa3f;
/// What the memory that we share with the target is called. Its pages are ours to allocate.
const OUR_MEMORY_FILES: &str = "/memfd:stepdiff";
/// In an entry of `/proc/PID/pagemap`.
const PAGE_IS_PRESENT: u64 = 1 << 63;

/// How a page may be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PageAccess {
    /// By anyone, until the program's mappings change.
    Safe,
    /// It is present, but in the care of a userfaultfd, whose handler may drop it at any moment. So
    /// it is read only in a way that cannot wait.
    WithoutWaiting,
    Forbidden,
}

#[derive(Clone, Debug)]
struct GuardedRange {
    range: Range<u64>,
    has_userfaultfd: bool,
}

/// The guarded memory of one address space. Each method takes any thread of it.
pub struct GuardedMemory {
    /// In rising order.
    ranges: Vec<GuardedRange>,
    /// `ranges` must be read again before it is used.
    is_stale: bool,
    /// Only `smaps` shows a userfaultfd. It is slow to read, so it is used only while there may be one.
    may_have_userfaultfd: bool,
    /// The program has made a userfaultfd, and may register any anonymous mapping with it later.
    uses_userfaultfd: bool,
    /// Read once. A file system that is mounted later counts as guarded, unless it is on a disk.
    ordinary_file_systems: Option<Vec<FileSystem>>,
}

impl Default for GuardedMemory {
    fn default() -> GuardedMemory {
        GuardedMemory {
            ranges: Vec::new(),
            is_stale: true,
            may_have_userfaultfd: true,
            uses_userfaultfd: false,
            ordinary_file_systems: None,
        }
    }
}

impl GuardedMemory {
    /// The guarded addresses, in rising order.
    pub fn ranges(&mut self, tid: i32) -> Vec<Range<u64>> {
        self.refresh(tid);
        let ranges = self.ranges.iter();
        ranges.map(|guarded| guarded.range.clone()).collect()
    }

    /// How the page around `addr` may be read.
    pub fn access(&mut self, tid: i32, addr: u64) -> PageAccess {
        self.refresh(tid);
        match self.first_in(&(addr..addr.saturating_add(1))) {
            None => PageAccess::Safe,
            Some(_) if !is_present(tid, addr) => PageAccess::Forbidden,
            Some(guarded) if guarded.has_userfaultfd => PageAccess::WithoutWaiting,
            Some(_) => PageAccess::Safe,
        }
    }

    /// Whether any of these addresses is guarded.
    pub fn overlaps(&mut self, tid: i32, range: &Range<u64>) -> bool {
        self.refresh(tid);
        self.first_in(range).is_some()
    }

    /// Takes note of a system call that has succeeded. Returns whether earlier answers may have
    /// become wrong.
    pub fn after_syscall(
        &mut self,
        tid: i32,
        number: i64,
        arguments: &[u64; 6],
        result: u64,
    ) -> bool {
        let [first, second, third, flags, fd, _] = *arguments;
        let pages =
            |start: u64, len: u64| start..start.saturating_add(len.next_multiple_of(PAGE_BYTES));
        let changes_mappings = match number {
            libc::SYS_mmap => {
                return self.after_mmap(tid, pages(result, second), flags as i32, fd as i32);
            }
            libc::SYS_munmap => self.first_in(&pages(first, second)).is_some(),
            // With an old length of 0, it makes a second mapping of the same pages.
            libc::SYS_mremap => [pages(first, second.max(1)), pages(result, third)]
                .iter()
                .any(|range| self.first_in(range).is_some()),
            libc::SYS_shmat | libc::SYS_shmdt => true,
            libc::SYS_ioctl if USERFAULTFD_REQUESTS.contains(&(second as u32)) => {
                self.may_have_userfaultfd = true;
                true
            }
            libc::SYS_ioctl if second as u32 == USERFAULTFD_HANDSHAKE => {
                self.uses_userfaultfd = true;
                true
            }
            // These leave the mappings as they are, but can take pages out of them.
            libc::SYS_madvise => return self.first_in(&pages(first, second)).is_some(),
            libc::SYS_fallocate | libc::SYS_ftruncate | libc::SYS_truncate => {
                return !self.ranges.is_empty();
            }
            _ => false,
        };
        self.is_stale |= changes_mappings;
        changes_mappings
    }

    /// A program may map thousands of files, so the usual cases do without reading `/proc/PID/maps`.
    fn after_mmap(&mut self, tid: i32, range: Range<u64>, flags: i32, fd: i32) -> bool {
        if self.is_stale || self.first_in(&range).is_some() {
            self.is_stale = true;
        } else if flags & libc::MAP_SHARED != 0 {
            let index = self.index_from(range.start);
            let has_userfaultfd = false;
            self.ranges.insert(
                index,
                GuardedRange {
                    range,
                    has_userfaultfd,
                },
            );
        } else if flags & libc::MAP_ANONYMOUS != 0 {
            self.is_stale = self.uses_userfaultfd || flags & libc::MAP_HUGETLB != 0;
            return self.is_stale;
        } else {
            let mount = procfs::descriptor_mount(tid, fd);
            let mut ordinary = self.ordinary_file_systems(tid).iter();
            self.is_stale = !ordinary.any(|known| Some(known.mount_id) == mount);
            return self.is_stale;
        }
        true
    }

    /// The index of the first range that ends after `addr`.
    fn index_from(&self, addr: u64) -> usize {
        self.ranges
            .partition_point(|guarded| guarded.range.end <= addr)
    }

    fn first_in(&self, range: &Range<u64>) -> Option<&GuardedRange> {
        let next = self.ranges.get(self.index_from(range.start));
        next.filter(|guarded| guarded.range.start < range.end)
    }

    fn ordinary_file_systems(&mut self, tid: i32) -> &[FileSystem] {
        self.ordinary_file_systems.get_or_insert_with(|| {
            let mut mounted = procfs::file_systems(tid);
            mounted.retain(|known| !GUARDED_FILE_SYSTEMS.contains(&known.kind.as_str()));
            mounted
        })
    }

    fn refresh(&mut self, tid: i32) {
        if !self.is_stale {
            return;
        }
        self.is_stale = false;
        let maps = if self.may_have_userfaultfd {
            procfs::maps_with_flags(tid)
        } else {
            procfs::maps(tid)
        };
        // A process that has made itself undumpable is closed to us. What we knew is still our best
        // knowledge.
        let Ok(maps) = maps else { return };
        self.ranges.clear();
        for map in &maps {
            let has_userfaultfd = USERFAULTFD_FLAGS.iter().any(|flag| map.has_flag(flag));
            if has_userfaultfd || self.is_guarded(tid, map, &maps) {
                let range = map.range.clone();
                self.ranges.push(GuardedRange {
                    range,
                    has_userfaultfd,
                });
            }
        }
        self.may_have_userfaultfd = self.ranges.iter().any(|guarded| guarded.has_userfaultfd);
        tracing::debug!(tid, ranges = self.ranges.len(), "found the guarded memory");
    }

    fn is_guarded(&mut self, tid: i32, map: &Map, all: &[Map]) -> bool {
        if map.shared {
            return map.name != OUR_MEMORY_FILES;
        }
        let is_anonymous = map.device == 0;
        if is_anonymous && self.uses_userfaultfd && map.name.is_empty() {
            return true;
        }
        let is_on_disk = libc::major(map.device) != 0;
        if is_anonymous || is_on_disk {
            return false;
        }
        let mut ordinary = self.ordinary_file_systems(tid).iter();
        if ordinary.any(|known| known.device == map.device) {
            return false;
        }
        // A module's constants must be readable before the program has touched them.
        let is_its_code = |other: &Map| {
            other.executable && (other.device, other.inode) == (map.device, map.inode)
        };
        !all.iter().any(is_its_code)
    }
}

/// False also where that cannot be found out, as in the memory of a device.
fn is_present(tid: i32, addr: u64) -> bool {
    let mut entry = [0; 8];
    let offset = addr / PAGE_BYTES * entry.len() as u64;
    let read = File::open(procfs::path(tid, "pagemap"))
        .and_then(|pagemap| pagemap.read_exact_at(&mut entry, offset));
    read.is_ok() && u64::from_ne_bytes(entry) & PAGE_IS_PRESENT != 0
}
