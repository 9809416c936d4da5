//! What we know of each descriptor of one process.

use crate::base::Bytes;
use crate::trace::context::FolderEntry;
use rustc_hash::FxHashMap;
use std::collections::VecDeque;

/// Calls that take no descriptor are counted under this one.
pub const NO_DESCRIPTOR: i32 = -1;

#[derive(Clone, Default)]
pub struct OpenFile {
    /// The path by which it was opened, if we were watching paths then.
    pub path: Option<Bytes>,
    /// Which of the tree's standard streams it is, once that has been looked up.
    pub stream: Option<Option<i32>>,
    /// The rest of a listing that we make up.
    pub unlisted: Option<VecDeque<FolderEntry>>,
    /// For each call's number, how often it has succeeded on this descriptor.
    successes: FxHashMap<i64, u64>,
}

/// A forked child gets a copy, and an exec starts afresh.
#[derive(Clone, Default)]
pub struct OpenFiles(FxHashMap<i32, OpenFile>);

impl OpenFiles {
    pub(super) fn get(&mut self, fd: i32) -> &mut OpenFile {
        self.0.entry(fd).or_default()
    }

    pub(super) fn path(&self, fd: i32) -> Option<&Bytes> {
        self.0.get(&fd)?.path.as_ref()
    }

    pub(super) fn successes(&self, fd: i32, number: i64) -> u64 {
        let count = self.0.get(&fd).and_then(|file| file.successes.get(&number));
        count.copied().unwrap_or(0)
    }

    pub(super) fn count_successes(&mut self, fd: i32, number: i64, count: u64) {
        *self.get(fd).successes.entry(number).or_default() += count;
    }

    /// `fd` is new, and refers to the file at `path` if that is known.
    pub(super) fn opened(&mut self, fd: i32, path: Option<Bytes>) {
        let file = OpenFile {
            path,
            ..OpenFile::default()
        };
        self.0.insert(fd, file);
    }

    /// Follows a successful call that closes, copies or rewinds a descriptor.
    pub(super) fn follow(&mut self, number: i64, arguments: &[u64; 6], result: i64) {
        let fd = arguments[0] as i32;
        let is_copy = matches!(number, libc::SYS_dup | libc::SYS_dup3)
            || (number == libc::SYS_fcntl
                && matches!(arguments[1] as i32, libc::F_DUPFD | libc::F_DUPFD_CLOEXEC));
        if is_copy {
            self.opened(result as i32, self.path(fd).cloned());
        } else if number == libc::SYS_close {
            self.0.remove(&fd);
        } else if number == libc::SYS_close_range {
            let closed = arguments[0] as u32..=arguments[1] as u32;
            self.0
                .retain(|&fd, _| fd == NO_DESCRIPTOR || !closed.contains(&(fd as u32)));
        } else if number == libc::SYS_lseek {
            self.get(fd).unlisted = None;
        }
    }
}
