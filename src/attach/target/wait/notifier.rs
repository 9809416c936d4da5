//! Hears from inotify of programs and folders that appear, and of programs that are opened.
//!
//! A user may have only so many inotify instances and watches. Where they have run out, waiting
//! still works: the caller is told at short intervals that anything may have changed.

use super::folders::Folders;
use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::time::Duration;

/// Without inotify, how long a new folder can go unnoticed. Each look costs a few system calls for
/// each folder, and building a program into a new folder takes longer than this.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub struct Notifier {
    inotify: Option<Inotify>,
    /// Whether some change could go unreported, for lack of an instance or a watch.
    is_incomplete: bool,
    reports_opens: bool,
    /// Every component of the paths that matter. Events that name anything else are ignored.
    components: BTreeSet<OsString>,
}

/// What has happened that concerns the names.
#[derive(Default)]
pub struct Activity {
    /// A program or a folder may have appeared.
    pub changed: bool,
    /// One of the programs was opened, perhaps to be run.
    pub opened: bool,
}

impl Notifier {
    pub fn for_changes(folders: &Folders) -> Notifier {
        Notifier::new(folders, false)
    }

    pub fn for_opens(folders: &Folders) -> Notifier {
        Notifier::new(folders, true)
    }

    fn new(folders: &Folders, reports_opens: bool) -> Notifier {
        let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK).ok();
        let mut notifier = Notifier {
            is_incomplete: inotify.is_none(),
            inotify,
            reports_opens,
            components: BTreeSet::new(),
        };
        notifier.watch(folders);
        notifier
    }

    /// Readable when `read` may have something.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.inotify.as_ref().map(AsFd::as_fd)
    }

    /// How often to call `read` even if `fd` does not become readable.
    pub fn poll_interval(&self) -> Option<Duration> {
        if self.is_incomplete {
            Some(POLL_INTERVAL)
        } else {
            None
        }
    }

    /// What has happened since the last call. It never waits.
    pub fn read(&mut self, folders: &Folders) -> Activity {
        let mut activity = Activity::default();
        if let Some(inotify) = &self.inotify {
            for event in inotify.read_events().unwrap_or_default() {
                if event.mask.contains(AddWatchFlags::IN_OPEN) {
                    activity.opened = true;
                } else if event
                    .name
                    .is_none_or(|name| self.components.contains(&name))
                {
                    activity.changed = true;
                }
            }
        }
        if activity.changed {
            self.watch(folders);
        }
        activity.changed |= self.is_incomplete;
        activity
    }

    fn watch(&mut self, folders: &Folders) {
        let appearing =
            AddWatchFlags::IN_CREATE | AddWatchFlags::IN_MOVED_TO | AddWatchFlags::IN_ONLYDIR;
        for program in folders.programs() {
            self.components.extend(program.iter().map(OsString::from));
            // From the root down, so that a folder is either seen to appear or found to be there.
            let ancestors: Vec<&Path> = program.ancestors().skip(1).collect();
            for folder in ancestors.into_iter().rev() {
                self.add_watch(folder, appearing);
            }
            if self.reports_opens && program.is_file() {
                self.add_watch(&program, AddWatchFlags::IN_OPEN);
            }
        }
    }

    /// A path that is missing is watched when it appears in its parent.
    fn add_watch(&mut self, path: &Path, events: AddWatchFlags) {
        if let Some(inotify) = &self.inotify
            && inotify.add_watch(path, events) == Err(Errno::ENOSPC)
        {
            self.is_incomplete = true;
        }
    }
}
