//! Calls that can be noted from their result and their data alone, and so need no stop when they come again.
//!
//! A thread that we do not stop at its calls must still be interrupted now and then. So a call qualifies only if
//! the program cannot tell that: it never blocks, or it has moved nothing by the time that it does.

use super::descriptors::OpenFiles;
use super::streams::SharedStream;
use super::thread::CallingThread;
use crate::attach::target::context::{descriptor, hash_of_data};
use crate::probe::Syscall;
use crate::trace::context::{FileKind, Input};
use crate::trace::note::Note;
use std::cell::Cell;

/// A larger call would soon fill the log, and costs about as much as its stops do.
const MAX_BYTES: u64 = 16 << 10;
/// A pipe takes this much all at once, and a device gives it without looking for signals in between.
const MAX_ATOMIC_BYTES: u64 = libc::PIPE_BUF as u64;
/// The devices that never block and have no state.
const SIMPLE_DEVICES: [&[u8]; 3] = [b"/dev/null", b"/dev/zero", b"/dev/urandom"];

pub struct RepeatableCall {
    pub number: i64,
    pub descriptor: i32,
    /// The most that its third argument may be.
    pub max_bytes: u64,
    /// What is noted of a success, but for its result and its hash. `None` if nothing is.
    pub(super) input: Option<Input>,
    /// The standard stream that it reads or writes, if that is noted.
    pub(super) stream: Option<SharedStream>,
    /// Those that the process's `OpenFiles` have not counted yet.
    successes: Cell<u64>,
}

impl RepeatableCall {
    /// Whether a call with this number can be one, on some descriptor.
    pub fn has_number(number: u64) -> bool {
        use libc::{SYS_lseek, SYS_pread64, SYS_pwrite64, SYS_read, SYS_write};
        [SYS_read, SYS_pread64, SYS_write, SYS_pwrite64, SYS_lseek].contains(&(number as i64))
    }

    /// Whether a call with this number may change what a descriptor is, or what its calls do.
    pub fn is_outdated_by(call: &Syscall) -> bool {
        use libc::{
            SYS_close, SYS_close_range, SYS_dup3, SYS_fcntl, SYS_ioctl, SYS_prctl, SYS_seccomp,
        };
        let (number, _) = crate::arch::syscalls::modern_form(call.number as i64, call.arguments);
        [
            SYS_close,
            SYS_close_range,
            SYS_dup3,
            SYS_fcntl,
            SYS_ioctl,
            SYS_prctl,
            SYS_seccomp,
        ]
        .contains(&number)
    }

    /// `None` unless its descriptor qualifies. Nothing is noted of the result yet.
    pub(super) fn new(thread: &CallingThread, call: &Syscall) -> Option<RepeatableCall> {
        let file = descriptor(thread.tid, call.arguments[0] as i32)?;
        let max_bytes = match file.kind {
            FileKind::File => MAX_BYTES,
            FileKind::Pipe if call.number as i64 == libc::SYS_read => MAX_BYTES,
            FileKind::Pipe => MAX_ATOMIC_BYTES,
            FileKind::Device if SIMPLE_DEVICES.contains(&&file.path[..]) => MAX_ATOMIC_BYTES,
            _ => return None,
        };
        Some(RepeatableCall {
            number: call.number as i64,
            descriptor: file.number,
            max_bytes,
            input: None,
            stream: None,
            successes: Cell::new(0),
        })
    }

    /// Whether `call` is this one again.
    pub fn is(&self, call: &Syscall) -> bool {
        (self.number, self.descriptor) == (call.number as i64, call.arguments[0] as i32)
    }

    pub fn needs_data(&self) -> bool {
        self.input.is_some() || self.stream.is_some()
    }

    /// What is noted of one more success.
    pub fn notes(&self, result: u64, data: Vec<u8>) -> impl Iterator<Item = Note> {
        self.successes.set(self.successes.get() + 1);
        let input = self.input.as_ref().map(|like| Input {
            result: result as i64,
            hash: Some(hash_of_data(&data)),
            ..like.clone()
        });
        let stream = self.stream.as_ref().and_then(|stream| {
            stream
                .borrow_mut()
                .note(data.len(), |len| Some(data[..len].to_vec()))
        });
        input.map(Note::Input).into_iter().chain(stream)
    }

    pub fn count_successes_in(&self, files: &mut OpenFiles) {
        files.count_successes(self.descriptor, self.number, self.successes.take());
    }
}
