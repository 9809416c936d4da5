//! The messages between the supervisor and the listener: one JSON value in each packet.

use crate::attach::target::wait::locked::Pinning;
use nix::errno::Errno;
use nix::sys::socket::{self, MsgFlags};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

/// Near misses beyond this many would only bury the first ones.
pub const MAX_REMARKS: usize = 10;
/// How long an exec waits for a supervisor that does not answer. It must outlast the arming of a
/// large program, during which the supervisor hears nothing.
pub const HOLD_LIMIT: Duration = Duration::from_secs(4);
/// Room for a remark that quotes a few paths of the greatest length.
const MAX_MESSAGE_BYTES: usize = 16 << 10;

/// From the listener.
#[derive(Serialize, Deserialize)]
pub enum ListenerReport {
    /// The first marks are set.
    Armed,
    /// The listener is of no more use, for this reason.
    Failed(String),
    /// An exec that matches waits for an `SupervisorAnswer`.
    Held {
        tid: i32,
        ticket: Ticket,
        /// Whether it has locked the thread's credentials, so that seizing will block.
        is_locked: bool,
    },
    /// An exec that matches was let through.
    Passed {
        tid: i32,
    },
    Remark(String),
}

/// From the supervisor.
#[derive(Serialize, Deserialize)]
pub enum SupervisorAnswer {
    /// The supervisor is done with this exec.
    Release(Ticket),
    /// Let the exec go on once the thread `seizer` sleeps. A `Release` follows; if it does not, the
    /// listener undoes the pinning.
    AllowWhenAsleep {
        ticket: Ticket,
        seizer: i32,
        pinning: Option<Pinning>,
    },
}

/// Stands for one held exec.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ticket {
    number: u64,
    /// On the monotonic clock, which both processes read alike.
    deadline: Duration,
}

impl Ticket {
    pub(super) fn new(number: u64) -> Ticket {
        Ticket {
            number,
            deadline: now().saturating_add(HOLD_LIMIT),
        }
    }

    pub(super) fn time_left(self) -> Duration {
        self.deadline.saturating_sub(now())
    }

    /// Whether the exec is still held.
    pub fn is_valid(self) -> bool {
        !self.time_left().is_zero()
    }
}

fn now() -> Duration {
    nix::time::ClockId::CLOCK_MONOTONIC
        .now()
        .map_or(Duration::MAX, Duration::from)
}

/// Never waits. Returns whether the message was sent.
pub fn send(socket: BorrowedFd<'_>, message: &impl Serialize) -> bool {
    let Ok(bytes) = serde_json::to_vec(message) else {
        return false;
    };
    let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
    socket::send(socket.as_raw_fd(), &bytes, flags).is_ok()
}

/// Never waits. Gives `None` if nothing has come, and an error once the other end has gone.
pub fn receive<T: DeserializeOwned>(socket: BorrowedFd<'_>) -> Result<Option<T>, Errno> {
    let mut bytes = [0; MAX_MESSAGE_BYTES];
    match socket::recv(socket.as_raw_fd(), &mut bytes, MsgFlags::MSG_DONTWAIT) {
        Ok(0) => Err(Errno::EPIPE),
        Ok(length) => Ok(serde_json::from_slice(&bytes[..length]).ok()),
        Err(Errno::EAGAIN) => Ok(None),
        Err(errno) => Err(errno),
    }
}
