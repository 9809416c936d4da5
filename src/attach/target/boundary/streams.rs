//! Notes what the tree writes to the stdout and stderr with which it started, and what it reads from
//! a piped stdin.

use super::thread::{CallInProgress, CallingThread};
use crate::attach::target::context::gather;
use crate::base::Bytes;
use crate::trace::note::Note;
use std::cell::RefCell;
use std::rc::Rc;

/// For each output stream. It holds a long build's log, and is little beside the events.
const MAX_OUTPUT_BYTES: usize = 1 << 20;
/// Each note costs the target some microseconds, so a stream of tiny writes is cut sooner.
const MAX_OUTPUT_NOTES: usize = 10_000;
/// Input is stored as JSON, and is all held in memory by `why`.
const MAX_INPUT_BYTES: usize = 16 << 20;

#[derive(Default)]
pub struct StandardStream {
    number: i32,
    /// What `/proc` calls the file. `None` if the stream is not noted, or no longer.
    link: Option<Bytes>,
    bytes: usize,
    notes: usize,
}

pub type SharedStream = Rc<RefCell<StandardStream>>;

impl StandardStream {
    /// The note for `len` more bytes. `read` is told how many of them are wanted.
    pub fn note(
        &mut self,
        len: usize,
        read: impl FnOnce(usize) -> Option<Vec<u8>>,
    ) -> Option<Note> {
        if self.link.is_none() || len == 0 {
            return None;
        }
        let (max_bytes, max_notes) = match self.number {
            libc::STDIN_FILENO => (MAX_INPUT_BYTES, MAX_INPUT_BYTES),
            _ => (MAX_OUTPUT_BYTES, MAX_OUTPUT_NOTES),
        };
        let len = len.min(max_bytes.saturating_sub(self.bytes));
        let bytes = read(len);
        self.bytes += len;
        self.notes += 1;
        let is_last = bytes.is_none() || self.bytes >= max_bytes || self.notes >= max_notes;
        if is_last {
            self.link = None;
        }
        Some(Note::Stream {
            number: self.number,
            bytes: Bytes(bytes.unwrap_or_default()),
            is_last,
        })
    }
}

/// By their numbers.
#[derive(Default)]
pub struct StandardStreams([SharedStream; 3]);

impl StandardStreams {
    /// For a process that has just been caught. Its stdin is noted only `with_input`.
    pub fn start(&mut self, thread: &CallingThread, with_input: bool) {
        for (number, stream) in (0..).zip(&self.0) {
            let mut stream = stream.borrow_mut();
            stream.number = number;
            stream.link = thread.view().link(&format!("fd/{number}"));
        }
        // A file is kept whole, under its path.
        let is_stream = |link: &mut Bytes| !link.starts_with(b"/");
        let input = &mut self.0[0].borrow_mut().link;
        *input = input.take_if(is_stream).filter(|_| with_input);
    }

    /// The stream that a call reads or writes, if that is being noted.
    pub fn moved_by(
        &self,
        thread: &mut CallingThread,
        call: &CallInProgress,
    ) -> Option<SharedStream> {
        let is_input = match call.number {
            libc::SYS_read | libc::SYS_readv => true,
            libc::SYS_write | libc::SYS_writev => false,
            _ => return None,
        };
        let fd = call.arguments[0];
        if fd > libc::STDERR_FILENO as u64 {
            return None;
        }
        let number = self.stream_of(thread, fd as i32)?;
        let stream = &self.0[number as usize];
        let is_noted = stream.borrow().link.is_some() && is_input == (number == libc::STDIN_FILENO);
        is_noted.then(|| stream.clone())
    }

    /// After a successful call that has moved `len` bytes.
    pub fn after_call(
        &self,
        thread: &mut CallingThread,
        call: &CallInProgress,
        len: usize,
    ) -> Option<Note> {
        let stream = self.moved_by(thread, call)?;
        let [_, addr, count, ..] = call.arguments;
        stream.borrow_mut().note(len, |len| match call.number {
            libc::SYS_readv | libc::SYS_writev => gather(&thread.stopped(), addr, count, len),
            _ => thread.bytes(addr, len),
        })
    }

    /// A shell's `echo >&2` writes to stderr through descriptor 1, and a child's descriptor 1 may be
    /// a pipe within the tree.
    fn stream_of(&self, thread: &mut CallingThread, fd: i32) -> Option<i32> {
        if let Some(known) = thread.files.get(fd).stream {
            return known;
        }
        let link = thread.view().link(&format!("fd/{fd}"));
        let found = [fd, libc::STDERR_FILENO, libc::STDOUT_FILENO]
            .into_iter()
            .find(|&number| link.is_some() && self.0[number as usize].borrow().link == link);
        thread.files.get(fd).stream = Some(found);
        found
    }
}
