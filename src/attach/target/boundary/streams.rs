//! Notes what the tree writes to the stdout and stderr with which it started, and what it reads from
//! a piped stdin.

use super::thread::{CallInProgress, CallingThread};
use crate::attach::target::context::gather;
use crate::base::Bytes;
use crate::trace::note::Note;

/// For each output stream. It holds a long build's log, and is little beside the events.
const MAX_OUTPUT_BYTES: usize = 1 << 20;
/// Each note costs the target some microseconds, so a stream of tiny writes is cut sooner.
const MAX_OUTPUT_NOTES: usize = 10_000;
/// Input is stored as JSON, and is all held in memory by `why`.
const MAX_INPUT_BYTES: usize = 16 << 20;

#[derive(Default)]
struct StandardStream {
    /// What `/proc` calls the file. `None` if the stream is not noted, or no longer.
    link: Option<Bytes>,
    bytes: usize,
    notes: usize,
}

/// By their numbers.
#[derive(Default)]
pub struct StandardStreams([StandardStream; 3]);

impl StandardStreams {
    /// For a process that has just been caught. Its stdin is noted only `with_input`.
    pub fn start(&mut self, thread: &CallingThread, with_input: bool) {
        for (number, stream) in self.0.iter_mut().enumerate() {
            stream.link = thread.view().link(&format!("fd/{number}"));
        }
        // A file is kept whole, under its path.
        let is_stream = |link: &mut Bytes| !link.starts_with(b"/");
        let input = &mut self.0[0].link;
        *input = input.take_if(is_stream).filter(|_| with_input);
    }

    /// After a successful call that has moved `len` bytes.
    pub fn after_call(
        &mut self,
        thread: &mut CallingThread,
        call: &CallInProgress,
        len: usize,
    ) -> Option<Note> {
        let [fd, addr, count, ..] = call.arguments;
        let (is_input, is_scattered) = match call.number {
            libc::SYS_read => (true, false),
            libc::SYS_readv => (true, true),
            libc::SYS_write => (false, false),
            libc::SYS_writev => (false, true),
            _ => return None,
        };
        if fd > libc::STDERR_FILENO as u64 || len == 0 {
            return None;
        }
        let number = self.stream_of(thread, fd as i32)?;
        let stream = &mut self.0[number as usize];
        if stream.link.is_none() || is_input != (number == libc::STDIN_FILENO) {
            return None;
        }
        let (max_bytes, max_notes) = match is_input {
            true => (MAX_INPUT_BYTES, MAX_INPUT_BYTES),
            false => (MAX_OUTPUT_BYTES, MAX_OUTPUT_NOTES),
        };
        let len = len.min(max_bytes.saturating_sub(stream.bytes));
        let bytes = match is_scattered {
            true => gather(&thread.stopped(), addr, count, len),
            false => thread.bytes(addr, len),
        };
        stream.bytes += len;
        stream.notes += 1;
        let is_last = bytes.is_none() || stream.bytes >= max_bytes || stream.notes >= max_notes;
        if is_last {
            stream.link = None;
        }
        Some(Note::Stream {
            number,
            bytes: Bytes(bytes.unwrap_or_default()),
            is_last,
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
            .find(|&number| link.is_some() && self.0[number as usize].link == link);
        thread.files.get(fd).stream = Some(found);
        found
    }
}
