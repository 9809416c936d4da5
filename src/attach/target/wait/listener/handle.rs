//! The supervisor's end of the listener.

use super::process;
use super::protocol::{ListenerReport, SupervisorAnswer, Ticket, receive, send};
use crate::attach::sys::helper;
use crate::attach::target::wait::folders::Folders;
use crate::attach::target::wait::locked::Pinning;
use crate::attach::target::wait::names::Names;
use crate::attach::target::wait::trial::{Holding, Obstacle};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

/// Setting the marks takes this long only if a watched folder's file system hangs.
const START_LIMIT_MILLIS: u16 = 30_000;

/// Dropping it ends the listener, which removes all marks and lets go whatever is held.
pub struct ExecListener {
    socket: OwnedFd,
    /// What was reported while the marks were still being set.
    early: Vec<ListenerReport>,
}

impl ExecListener {
    /// Returns once the marks are set.
    pub fn start(
        names: &Names,
        folders: &Folders,
        holding: Holding,
    ) -> Result<ExecListener, Obstacle> {
        let (ours, theirs) = socket::socketpair(
            AddressFamily::Unix,
            SockType::SeqPacket,
            None,
            SockFlag::SOCK_CLOEXEC,
        )?;
        helper::detach(&[theirs.as_fd()], || {
            if let Err(error) = process::run(theirs.as_fd(), names, folders, holding) {
                send(theirs.as_fd(), &ListenerReport::Failed(error.to_string()));
            }
        })?;
        drop(theirs);
        let mut listener = ExecListener {
            socket: ours,
            early: Vec::new(),
        };
        listener.wait_until_armed()?;
        Ok(listener)
    }

    fn wait_until_armed(&mut self) -> Result<(), Obstacle> {
        loop {
            let mut socket = [PollFd::new(self.as_fd(), PollFlags::POLLIN)];
            match poll(&mut socket, START_LIMIT_MILLIS) {
                Ok(0) => {
                    return Err(Obstacle::Failed(
                        "a watched folder does not answer".to_owned(),
                    ));
                }
                Ok(_) | Err(Errno::EINTR) => {}
                Err(errno) => return Err(errno.into()),
            }
            match receive(self.as_fd())? {
                Some(ListenerReport::Armed) => return Ok(()),
                Some(ListenerReport::Failed(reason)) => return Err(Obstacle::Failed(reason)),
                Some(report) => self.early.push(report),
                None => {}
            }
        }
    }

    /// What the listener has reported since the last call.
    pub fn reports(&mut self) -> Vec<ListenerReport> {
        let mut reports = std::mem::take(&mut self.early);
        loop {
            match receive(self.as_fd()) {
                Ok(Some(report)) => reports.push(report),
                Ok(None) => return reports,
                Err(_) => {
                    reports.push(ListenerReport::Failed("its listener has ended".to_owned()));
                    return reports;
                }
            }
        }
    }

    pub fn release(&self, ticket: Ticket) {
        send(self.as_fd(), &SupervisorAnswer::Release(ticket));
    }

    /// Has the exec go on once the calling thread sleeps.
    pub fn allow_when_asleep(&self, ticket: Ticket, pinning: Option<Pinning>) {
        let seizer = nix::unistd::gettid().as_raw();
        send(
            self.as_fd(),
            &SupervisorAnswer::AllowWhenAsleep {
                ticket,
                seizer,
                pinning,
            },
        );
    }
}

impl AsFd for ExecListener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for ExecListener {
    fn drop(&mut self) {
        // A child that we forked may still have a copy of our end, so closing it is not enough.
        let _ = socket::shutdown(self.socket.as_raw_fd(), socket::Shutdown::Both);
    }
}
