//! Makes up the listing of a folder whose order is swapped, or which has swapped entries.

use super::snapshot::list_folder;
use super::thread::{CallInProgress, CallingThread};
use crate::attach::target::context::StandIn;
use crate::base::{Bytes, procfs};
use crate::trace::context::{FileKind, FolderEntry};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::io;
use std::mem::offset_of;

/// Each record of `getdents64` starts at a multiple of this.
const RECORD_ALIGNMENT: usize = 8;

/// At the entry of a `getdents64`. `swapped` are the folder's swapped entries, and `order` has the
/// names in the order that is wanted.
pub fn answer(
    thread: &mut CallingThread,
    call: &mut CallInProgress,
    swapped: &[(Bytes, &StandIn)],
    order: Option<&[Bytes]>,
) -> io::Result<()> {
    let [fd, addr, room, ..] = call.arguments;
    let mut unlisted = match thread.files.get(fd as i32).unlisted.take() {
        Some(rest) => rest,
        None => {
            let real = list_folder(&procfs::path(thread.tid, &format!("fd/{fd}")))?;
            whole_listing(real, swapped, order)
        }
    };
    let mut records = Vec::new();
    while let Some(entry) = unlisted.front() {
        let record = record_of(entry, unlisted.len() as u64);
        if records.len() + record.len() > room as u32 as usize {
            break;
        }
        records.extend(record);
        unlisted.pop_front();
    }
    if records.is_empty() && !unlisted.is_empty() {
        call.fail(libc::EINVAL);
    } else {
        thread.memory.write(addr, &records)?;
        call.skip(records.len() as i64);
    }
    thread.files.get(fd as i32).unlisted = Some(unlisted);
    Ok(())
}

fn whole_listing(
    mut entries: Vec<FolderEntry>,
    swapped: &[(Bytes, &StandIn)],
    order: Option<&[Bytes]>,
) -> VecDeque<FolderEntry> {
    for (name, stand_in) in swapped {
        let position = entries.iter().position(|entry| entry.name == *name);
        let kind = match stand_in {
            StandIn::Missing => None,
            StandIn::DanglingLink => Some(FileKind::Symlink),
            StandIn::Folder => Some(FileKind::Directory),
            StandIn::File { .. } => Some(FileKind::File),
        };
        let name = name.clone();
        match (position, kind) {
            (Some(position), Some(kind)) => entries[position].kind = kind,
            (Some(position), None) => _ = entries.remove(position),
            (None, Some(kind)) => entries.push(FolderEntry { name, kind }),
            (None, None) => {}
        }
    }
    if let Some(order) = order {
        let ranks: FxHashMap<&Bytes, usize> = order.iter().zip(0..).collect();
        entries.sort_by_key(|entry| ranks.get(&entry.name).copied().unwrap_or(usize::MAX));
    }
    let dots = [".", ".."].map(|name| FolderEntry {
        name: name.into(),
        kind: FileKind::Directory,
    });
    dots.into_iter().chain(entries).collect()
}

/// `left` counts the entries from this one to the last. The inode number and the offset are made of
/// it, and rise through the listing for a program that sorts by them.
fn record_of(entry: &FolderEntry, left: u64) -> Vec<u8> {
    let kind = match entry.kind {
        FileKind::File => libc::DT_REG,
        FileKind::Directory => libc::DT_DIR,
        FileKind::Symlink => libc::DT_LNK,
        _ => libc::DT_UNKNOWN,
    };
    let len = offset_of!(libc::dirent64, d_name) + entry.name.len() + 1;
    let len = len.next_multiple_of(RECORD_ALIGNMENT);
    let number = i32::MAX as u64 - left;
    let mut record = Vec::with_capacity(len);
    record.extend(number.to_ne_bytes());
    record.extend(number.to_ne_bytes());
    record.extend((len as u16).to_ne_bytes());
    record.push(kind);
    record.extend(&entry.name[..]);
    record.resize(len, 0);
    record
}
