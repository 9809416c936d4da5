//! The listener's threads. They run in a forked helper, so they must not print or log.

use super::held::HeldExecs;
use super::protocol::{HOLD_LIMIT, ListenerReport, MAX_REMARKS, receive, send};
use super::verdict::{ExecVerdict, judge};
use crate::attach::sys::fanotify::{ExecEvent, ExecGroup};
use crate::attach::sys::helper;
use crate::attach::target::wait::folders::{Folders, mount_points};
use crate::attach::target::wait::names::Names;
use crate::attach::target::wait::notifier::Notifier;
use crate::attach::target::wait::trial::Holding;
use crate::base::procfs;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// So many execs can wait for leases or slow files before they delay the others.
const MAX_READERS: usize = 32;
/// Readers beyond this many end when they have nothing to do.
const MAX_IDLE_READERS: usize = 4;
/// Descriptors that held execs may not use up, since with none left the kernel would refuse execs.
/// A reader needs one for its event and up to three to judge it; the rest are for the other
/// threads.
const SPARE_DESCRIPTORS: usize = 4 * MAX_READERS + 16;
/// How long we stay for a reader that waits for a lease. The kernel breaks one after 45 s, unless
/// `fs.lease-break-time` says otherwise.
const EXIT_LIMIT: Duration = Duration::from_secs(60);

struct Listener {
    socket: OwnedFd,
    names: Names,
    folders: Folders,
    holding: Holding,
    group: ExecGroup,
    held: Mutex<HeldExecs>,
    readers: Mutex<ReaderCount>,
    /// Locked by the one idle reader that polls, so that an event does not wake them all.
    polling: Mutex<()>,
    remarks: Mutex<BTreeSet<String>>,
}

#[derive(Default)]
struct ReaderCount {
    idle: usize,
    busy: usize,
}

/// The listener's main thread. Returns when the supervisor has gone.
pub fn run(
    socket: BorrowedFd<'_>,
    names: &Names,
    folders: &Folders,
    holding: Holding,
) -> io::Result<()> {
    let _ = nix::sys::prctl::set_name(c"stepdiff-listen");
    let listener = Arc::new(Listener {
        socket: socket.try_clone_to_owned()?,
        names: names.clone(),
        folders: folders.clone(),
        holding,
        group: ExecGroup::new()?,
        held: Mutex::new(HeldExecs::new(descriptors_for_holding()?)),
        readers: Mutex::default(),
        polling: Mutex::default(),
        remarks: Mutex::default(),
    });
    listener.add_reader(&mut lock(&listener.readers))?;
    let mounts = File::open("/proc/self/mounts")?;
    let marker = listener.clone();
    helper::spawn_thread(move || marker.keep_marking(&mounts))?;
    listener.take_answers();
    listener.shut_down();
    Ok(())
}

fn descriptors_for_holding() -> Result<usize, Errno> {
    let (_, limit) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, limit, limit)?;
    let in_use = procfs::descriptors(std::process::id() as i32).len();
    (limit as usize)
        .checked_sub(in_use + SPARE_DESCRIPTORS)
        .ok_or(Errno::EMFILE)
}

/// A panic in any thread ends the process, so no lock is ever seen poisoned.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The main thread's part.
impl Listener {
    fn take_answers(&self) {
        loop {
            // The readers do not wake us when they hold an exec, so we look before it can be due.
            let limit = lock(&self.held).next_due().unwrap_or(HOLD_LIMIT);
            let mut socket = [PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)];
            let _ = ppoll(&mut socket, Some(limit.into()), None);
            let mut held = lock(&self.held);
            let mut allowed = Vec::new();
            let supervisor_has_gone = loop {
                match receive(self.socket.as_fd()) {
                    Ok(Some(answer)) => allowed.extend(held.answer(answer)),
                    Ok(None) => break false,
                    Err(_) => break true,
                }
            };
            if supervisor_has_gone {
                allowed.extend(held.close());
            } else {
                allowed.extend(held.take_due());
            }
            drop(held);
            for event in allowed {
                self.group.allow(event);
            }
            if supervisor_has_gone {
                return;
            }
        }
    }

    /// Waits for the readers, since the kernel refuses an exec whose reader dies while it opens the
    /// file. Events that nobody has begun to read are allowed when we exit.
    fn shut_down(&self) {
        self.group.remove_marks();
        let start = Instant::now();
        loop {
            let readers = lock(&self.readers);
            if readers.busy == 0 || start.elapsed() > EXIT_LIMIT {
                // While the count stays locked, no reader can take another event.
                std::mem::forget(readers);
                return;
            }
            drop(readers);
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    fn report(&self, report: &ListenerReport) -> bool {
        send(self.socket.as_fd(), report)
    }

    fn remark(&self, text: String) {
        let mut remarks = lock(&self.remarks);
        if remarks.len() < MAX_REMARKS && remarks.insert(text.clone()) {
            self.report(&ListenerReport::Remark(text));
        }
    }
}

/// The marking thread's part.
impl Listener {
    fn keep_marking(&self, mounts: &File) {
        let mut notifier = Notifier::for_changes(&self.folders);
        self.mark();
        self.report(&ListenerReport::Armed);
        loop {
            let mut fds = vec![PollFd::new(mounts.as_fd(), PollFlags::POLLPRI)];
            fds.extend(notifier.fd().map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
            let _ = ppoll(&mut fds, notifier.poll_interval().map(Into::into), None);
            let mounts_changed = fds[0].any().unwrap_or(true);
            let folders_changed = notifier.read(&self.folders).changed;
            if mounts_changed || folders_changed {
                self.mark();
            }
        }
    }

    /// Marks what there is now. Marking twice does no harm.
    fn mark(&self) {
        for folder in self.folders.list() {
            self.check_mark(&folder, self.group.mark_folder(&folder));
        }
        if self.folders.everywhere {
            for point in mount_points() {
                self.check_mark(&point, self.group.mark_file_system(&point));
            }
        }
    }

    fn check_mark(&self, path: &Path, result: Result<(), Errno>) {
        match result {
            // What is not there yet is marked when it appears.
            Ok(()) | Err(Errno::ENOENT | Errno::ENOTDIR) => {}
            Err(errno) => self.remark(format!("cannot watch {path:?}: {}", errno.desc())),
        }
    }
}

/// The readers' part.
impl Listener {
    fn add_reader(self: &Arc<Self>, readers: &mut ReaderCount) -> Result<(), Errno> {
        let listener = self.clone();
        helper::spawn_thread(move || listener.keep_reading())?;
        readers.idle += 1;
        Ok(())
    }

    fn keep_reading(self: &Arc<Self>) {
        loop {
            let polling = lock(&self.polling);
            let _ = ppoll(
                &mut [PollFd::new(self.group.as_fd(), PollFlags::POLLIN)],
                None,
                None,
            );

            let mut readers = lock(&self.readers);
            readers.idle -= 1;
            readers.busy += 1;
            if readers.idle == 0 && readers.busy < MAX_READERS {
                // If no thread can be had, other execs wait until this event is done.
                let _ = self.add_reader(&mut readers);
            }
            drop(readers);
            drop(polling);

            self.read_event();

            let mut readers = lock(&self.readers);
            readers.busy -= 1;
            if readers.idle >= MAX_IDLE_READERS {
                return;
            }
            readers.idle += 1;
        }
    }

    fn read_event(&self) {
        match self.group.read() {
            Ok(Some(event)) => self.handle(event),
            Ok(None) => {}
            Err(errno) => {
                // It would happen again at each exec of that file, so we stop listening.
                self.group.remove_marks();
                self.report(&ListenerReport::Failed(format!(
                    "the kernel refused someone's exec, as it could not open the file for us: {}",
                    errno.desc()
                )));
            }
        }
    }

    fn handle(&self, event: ExecEvent) {
        if lock(&self.held).is_being_seized(event.tid) {
            return self.group.allow(event);
        }
        match judge(&self.names, event.tid, &event.file) {
            ExecVerdict::Unrelated => self.group.allow(event),
            ExecVerdict::NearMiss(text) => {
                self.remark(text);
                self.group.allow(event);
            }
            ExecVerdict::Program => self.hold(event, self.holding.program_is_locked),
            // Every kernel opens an interpreter with the credentials locked.
            ExecVerdict::Interpreter => self.hold(event, true),
        }
    }

    fn hold(&self, event: ExecEvent, is_locked: bool) {
        let tid = event.tid;
        let held = if is_locked && !self.holding.can_seize_locked {
            Err(event)
        } else {
            lock(&self.held).hold(event, |ticket| {
                self.report(&ListenerReport::Held {
                    tid,
                    ticket,
                    is_locked,
                })
            })
        };
        if let Err(event) = held {
            self.group.allow(event);
            self.report(&ListenerReport::Passed { tid });
        }
    }
}
