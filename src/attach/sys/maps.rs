//! Asking the kernel for some of a process's mappings, where reading the whole list would take too long.

use super::check;
use crate::base::procfs::{self, Map};
use std::ffi::OsStr;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::{fs::File, io, ops::Range};

/// `PROCMAP_QUERY`, which Linux has had since 6.11.
const QUERY: libc::Ioctl = 0xc068_6611;
/// In `query_flags`: the next mapping will do, if none covers the address.
const COVERING_OR_NEXT: u64 = 0x10;
/// In `mapping_flags`.
const WRITABLE: u64 = 2;
const EXECUTABLE: u64 = 4;
const SHARED: u64 = 8;

/// The kernel's `struct procmap_query`.
#[repr(C)]
#[derive(Default)]
struct MappingQuery {
    size: u64,
    query_flags: u64,
    query_addr: u64,
    start: u64,
    end: u64,
    mapping_flags: u64,
    page_size: u64,
    offset: u64,
    inode: u64,
    device_major: u32,
    device_minor: u32,
    /// The size of the buffer, and then that of the name with its NUL.
    name_size: u32,
    build_id_size: u32,
    name_addr: u64,
    build_id_addr: u64,
}

/// The mappings that have some address in `range`. It fails on older kernels.
pub fn maps_within(tid: i32, range: &Range<u64>) -> io::Result<Vec<Map>> {
    let file = File::open(procfs::path(tid, "maps"))?;
    let mut buffer = [0u8; libc::PATH_MAX as usize];
    let mut maps = Vec::new();
    let mut next = range.start;
    while next < range.end {
        let mut query = MappingQuery {
            size: size_of::<MappingQuery>() as u64,
            query_flags: COVERING_OR_NEXT,
            query_addr: next,
            name_size: buffer.len() as u32,
            name_addr: buffer.as_mut_ptr() as u64,
            ..MappingQuery::default()
        };
        // SAFETY: the kernel writes to `query`, and at most `name_size` bytes to `buffer`.
        check(unsafe { libc::ioctl(file.as_raw_fd(), QUERY, &raw mut query) })?;
        if query.start >= range.end {
            break;
        }
        let name = OsStr::from_bytes(&buffer[..query.name_size.saturating_sub(1) as usize]);
        maps.push(Map {
            range: query.start..query.end,
            executable: query.mapping_flags & EXECUTABLE != 0,
            writable: query.mapping_flags & WRITABLE != 0,
            shared: query.mapping_flags & SHARED != 0,
            offset: query.offset,
            device: libc::makedev(query.device_major, query.device_minor),
            inode: query.inode,
            name: procfs::without_deleted(name).to_owned(),
            deleted: procfs::without_deleted(name) != name,
            flags: String::new(),
        });
        next = query.end;
    }
    Ok(maps)
}
