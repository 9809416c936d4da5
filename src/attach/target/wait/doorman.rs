//! The process that answers fanotify.
//!
//! Every exec in a watched folder waits for this process, so it must never wait for anything itself. It has a session
//! of its own, which job control doesn't reach. It writes to no terminal, and its messages to the supervisor are
//! dropped if they don't fit. It alone holds the fanotify descriptor, so its death lets everything through, and it
//! exits when the supervisor's end of the socket closes.

use super::exec::{self, Exec, Runnable};
use super::folders::{self, Folders, Lookout};
use super::holding::{self, Obstacle};
use super::names::Names;
use crate::attach::sys::helper;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::fanotify::{
    Fanotify, FanotifyEvent, FanotifyResponse, MarkFlags, MaskFlags, Response,
};
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockType};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeSet, VecDeque};
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

/// How long a candidate waits for a supervisor that doesn't answer.
const PATIENCE: Duration = Duration::from_secs(4);
/// Each held exec costs a descriptor, as does each of the up to 170 events of one read. With none left, the kernel
/// would refuse execs.
const SPARE_DESCRIPTORS: u64 = 200;
const MAX_MESSAGE_BYTES: usize = 16 << 10;

#[derive(Serialize, Deserialize)]
pub enum Report {
    Armed,
    Failed(String),
    Held {
        tid: i32,
        ticket: Ticket,
    },
    /// An exec that matches, and that was let through.
    Passed {
        tid: i32,
    },
    Remark(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ticket {
    number: u64,
    /// On the monotonic clock, which both processes read alike.
    deadline: Duration,
}

impl Ticket {
    pub fn is_valid(self) -> bool {
        now() < self.deadline
    }
}

fn now() -> Duration {
    nix::time::ClockId::CLOCK_MONOTONIC
        .now()
        .map_or(Duration::MAX, Duration::from)
}

/// The supervisor's end.
pub struct Doorman(OwnedFd);

impl Doorman {
    pub fn start(names: &Names, folders: &Folders) -> Result<Doorman, Obstacle> {
        let (ours, theirs) = socket::socketpair(
            AddressFamily::Unix,
            SockType::SeqPacket,
            None,
            SockFlag::SOCK_CLOEXEC,
        )?;
        helper::detach(&[theirs.as_fd()], || {
            let failure = Door::open(theirs.as_fd(), names, folders)
                .and_then(Door::serve)
                .err();
            failure.map(|error| send(theirs.as_fd(), &Report::Failed(error.to_string())));
        })?;
        drop(theirs);
        let doorman = Doorman(ours);
        // A remark can come first, and is left for `reports`.
        match receive(doorman.as_fd(), MsgFlags::MSG_PEEK) {
            Ok(Some(Report::Failed(reason))) => Err(Obstacle::Failed(reason)),
            Ok(_) => Ok(doorman),
            Err(errno) => Err(errno.into()),
        }
    }

    pub fn reports(&self) -> Vec<Report> {
        let mut reports = Vec::new();
        loop {
            match receive(self.as_fd(), MsgFlags::MSG_DONTWAIT) {
                Ok(Some(report)) => reports.push(report),
                Ok(None) => return reports,
                Err(_) => {
                    reports.push(Report::Failed("its listener has ended".to_owned()));
                    return reports;
                }
            }
        }
    }

    pub fn release(&self, ticket: Ticket) -> bool {
        let in_time = ticket.is_valid();
        send(self.as_fd(), &ticket);
        in_time
    }
}

impl AsFd for Doorman {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Doorman {
    fn drop(&mut self) {
        // A child that we forked may still have a copy of our end, so closing it isn't enough.
        let _ = socket::shutdown(self.0.as_raw_fd(), socket::Shutdown::Both);
    }
}

fn send(socket: BorrowedFd<'_>, message: &impl Serialize) -> bool {
    let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
    serde_json::to_vec(message)
        .is_ok_and(|bytes| socket::send(socket.as_raw_fd(), &bytes, flags).is_ok())
}

/// `None` if nothing has come, and an error once the other end has gone.
fn receive<T: serde::de::DeserializeOwned>(
    socket: BorrowedFd<'_>,
    flags: MsgFlags,
) -> Result<Option<T>, Errno> {
    let mut bytes = [0; MAX_MESSAGE_BYTES];
    loop {
        return match socket::recv(socket.as_raw_fd(), &mut bytes, flags) {
            Ok(0) => Err(Errno::EPIPE),
            Ok(length) => Ok(serde_json::from_slice(&bytes[..length]).ok()),
            Err(Errno::EINTR) => continue,
            Err(Errno::EAGAIN) => Ok(None),
            Err(errno) => Err(errno),
        };
    }
}

/// The doorman's own state.
struct Door<'a> {
    socket: BorrowedFd<'a>,
    names: &'a Names,
    folders: &'a Folders,
    fanotify: Fanotify,
    lookout: Lookout,
    mounts: File,
    /// Oldest first.
    held: VecDeque<(Ticket, FanotifyEvent)>,
    max_held: usize,
    tickets: u64,
    /// A deadline has passed, and the supervisor hasn't spoken since. Nothing is held for it until it does.
    unanswered: bool,
    remarks: BTreeSet<String>,
}

enum Verdict {
    Unrelated,
    Hold,
    /// It matches, but this is the event for an interpreter, during which seizing blocks on every kernel.
    Pass,
}

impl<'a> Door<'a> {
    fn open(
        socket: BorrowedFd<'a>,
        names: &'a Names,
        folders: &'a Folders,
    ) -> std::io::Result<Door<'a>> {
        use nix::sys::resource::{Resource, getrlimit, setrlimit};
        let _ = nix::sys::prctl::set_name(c"stepdiff-door");
        let (_, descriptors) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, descriptors, descriptors)?;
        let mut door = Door {
            socket,
            names,
            folders,
            fanotify: holding::listener()?,
            lookout: Lookout::for_changes(folders)?,
            mounts: File::open("/proc/self/mounts")?,
            held: VecDeque::new(),
            max_held: descriptors
                .checked_sub(SPARE_DESCRIPTORS)
                .ok_or(Errno::EMFILE)? as usize,
            tickets: 0,
            unanswered: false,
            remarks: BTreeSet::new(),
        };
        let refusals = door.mark();
        send(socket, &Report::Armed);
        refusals.into_iter().for_each(|text| door.remark(text));
        Ok(door)
    }

    /// Marks what there is now, and returns what could not be marked. Marking twice does no harm.
    fn mark(&self) -> Vec<String> {
        let mark = |path: &std::path::PathBuf, flags, mask| {
            let mask = mask | MaskFlags::FAN_OPEN_EXEC_PERM;
            let marked = self.fanotify.mark(
                MarkFlags::FAN_MARK_ADD | flags,
                mask,
                nix::fcntl::AT_FDCWD,
                Some(path),
            );
            let errno = marked
                .err()
                .filter(|errno| !matches!(errno, Errno::ENOENT | Errno::ENOTDIR))?;
            Some(format!("cannot watch {path:?}: {}", errno.desc()))
        };
        let folder = |path| {
            mark(
                &path,
                MarkFlags::FAN_MARK_ONLYDIR,
                MaskFlags::FAN_EVENT_ON_CHILD,
            )
        };
        let mut refusals: Vec<String> =
            self.folders.list().into_iter().filter_map(folder).collect();
        if self.folders.everywhere {
            // A mark on a mount would miss the same files in another mount namespace.
            let whole = |path| mark(&path, MarkFlags::FAN_MARK_FILESYSTEM, MaskFlags::empty());
            refusals.extend(folders::mount_points().into_iter().filter_map(whole));
        }
        refusals
    }

    fn serve(mut self) -> std::io::Result<()> {
        loop {
            let [answers, changes, mounted, execs] = self.sleep()?;
            if (changes && self.lookout.stirred(self.folders)) || mounted {
                self.mark().into_iter().for_each(|text| self.remark(text));
            }
            if answers && self.take_answers().is_err() {
                return Ok(());
            }
            if execs {
                self.fanotify
                    .read_events()
                    .unwrap_or_default()
                    .into_iter()
                    .for_each(|event| self.admit(event));
            }
            while let Some((_, event)) = self.held.pop_front_if(|(ticket, _)| !ticket.is_valid()) {
                self.unanswered = true;
                self.allow(&event);
            }
        }
    }

    fn sleep(&self) -> Result<[bool; 4], Errno> {
        let left = self
            .held
            .front()
            .map(|(ticket, _)| ticket.deadline.saturating_sub(now()).as_millis() as u16 + 1);
        let mut fds = [
            PollFd::new(self.socket, PollFlags::POLLIN),
            PollFd::new(self.lookout.as_fd(), PollFlags::POLLIN),
            PollFd::new(self.mounts.as_fd(), PollFlags::POLLPRI),
            PollFd::new(self.fanotify.as_fd(), PollFlags::POLLIN),
        ];
        match poll(&mut fds, PollTimeout::from(left)) {
            Ok(_) | Err(Errno::EINTR) => Ok(fds.map(|fd| fd.any().unwrap_or(true))),
            Err(errno) => Err(errno),
        }
    }

    fn take_answers(&mut self) -> Result<(), Errno> {
        while let Some(answer) = receive::<Ticket>(self.socket, MsgFlags::MSG_DONTWAIT)? {
            self.unanswered = false;
            let index = self.held.iter().position(|(ticket, _)| *ticket == answer);
            if let Some((_, event)) = index.and_then(|index| self.held.remove(index)) {
                self.allow(&event);
            }
        }
        Ok(())
    }

    fn admit(&mut self, event: FanotifyEvent) {
        let tid = event.pid();
        // A thread outside our pid namespace has the number 0 here.
        let file = event
            .fd()
            .filter(|_| tid > 0)
            .and_then(|fd| fd.try_clone_to_owned().ok())
            .map(File::from);
        let verdict = file
            .and_then(|file| self.judge(tid, &file))
            .unwrap_or(Verdict::Unrelated);
        if matches!(verdict, Verdict::Hold) && !self.unanswered && self.held.len() < self.max_held {
            self.tickets += 1;
            let ticket = Ticket {
                number: self.tickets,
                deadline: now() + PATIENCE,
            };
            if send(self.socket, &Report::Held { tid, ticket }) {
                return self.held.push_back((ticket, event));
            }
        }
        self.allow(&event);
        if !matches!(verdict, Verdict::Unrelated) {
            send(self.socket, &Report::Passed { tid });
        }
    }

    fn judge(&mut self, tid: i32, file: &File) -> Option<Verdict> {
        let mut opened = Runnable::of(file, None)?;
        let interpreter = exec::shebang(file).and_then(|line| {
            let path = line.into_iter().next()?;
            Runnable::of(&exec::open_for(tid, &path)?, Some(path))
        });
        let for_interpreter = interpreter.is_some_and(|program| self.names.include(&program));
        // The thread's memory is read only once the file is known to be of interest.
        if for_interpreter || self.names.include(&opened) {
            let asked_for = exec::exec_path_of_call(tid);
            if asked_for
                .as_ref()
                .and_then(|path| exec::open_for(tid, path))
                .is_some_and(|it| !alike(&it, file))
            {
                return Some(Verdict::Pass);
            }
            opened.invoked_as = asked_for;
            if for_interpreter || self.names.include(&opened) {
                return Some(Verdict::Hold);
            }
        }
        let remark = self.names.near_miss(&Exec {
            program: opened,
            script: None,
        })?;
        self.remark(remark);
        None
    }

    fn allow(&self, event: &FanotifyEvent) {
        if let Some(fd) = event.fd() {
            // It fails only if the thread has been killed meanwhile.
            let _ = self
                .fanotify
                .write_response(FanotifyResponse::new(fd, Response::FAN_ALLOW));
        }
    }

    fn remark(&mut self, text: String) {
        if self.remarks.len() < super::MAX_REMARKS && self.remarks.insert(text.clone()) {
            send(self.socket, &Report::Remark(text));
        }
    }
}

/// Device and inode would not do: under overlayfs an event can carry the file of the layer below.
fn alike(one: &File, other: &File) -> bool {
    let traits = |file: &File| {
        file.metadata()
            .ok()
            .map(|it| (it.size(), it.mtime(), it.mtime_nsec()))
    };
    traits(one) == traits(other)
}
