//! The record of one event, as a program writes it into the ring.
//!
//! It has the words of the header, then the probe's arguments, then the credentials and the stack if
//! they are wanted, and then a part for each read: its address, its length or a negative errno, and
//! room for its bytes. All records of a probe have the same size, so that a program can write in place.

use crate::probe::{
    KernelCapture, KernelEvent, KernelHook, KernelProbe, KernelRead, MemoryCopy, SYSCALL_RESULT,
    THREAD_NAME_BYTES, ThreadCredentials,
};

// The words of the header.
/// By `CLOCK_MONOTONIC`.
pub const NANOS: usize = 0;
/// The index of the probe, and above it the processor.
pub const PROBE_AND_CPU: usize = 1;
pub const IDS: usize = 2;
pub const TASK: usize = 3;
pub const NAME: usize = 4;
pub const ARGUMENTS: usize = NAME + THREAD_NAME_BYTES / 8;

/// The parent's ids, and then these members of `struct cred`.
pub const CREDENTIAL_FIELDS: [&str; 4] = ["uid", "euid", "gid", "egid"];

/// The words before the bytes of a read.
pub const READ_HEADER_WORDS: usize = 2;

pub fn argument_count(hook: KernelHook) -> usize {
    match hook {
        KernelHook::Tracepoint { arguments, .. } => arguments,
        KernelHook::Syscall { returns, .. } => SYSCALL_RESULT + usize::from(returns),
    }
}

/// The bytes that the kernel may write for a read. It always ends a string with a NUL of its own.
pub fn room_for(read: &KernelRead) -> usize {
    read.max + usize::from(read.len.is_none())
}

pub fn words_of_read(read: &KernelRead) -> usize {
    READ_HEADER_WORDS + room_for(read).div_ceil(8)
}

/// The index of the word that has the length of the stack. The frames follow it.
pub fn stack(arguments: usize, capture: &KernelCapture) -> usize {
    let credentials = if capture.credentials {
        1 + CREDENTIAL_FIELDS.len()
    } else {
        0
    };
    ARGUMENTS + arguments + credentials
}

/// The index of the word at which the reads start.
pub fn first_read(arguments: usize, capture: &KernelCapture) -> usize {
    match capture.stack_frames {
        0 => stack(arguments, capture),
        frames => stack(arguments, capture) + 1 + frames,
    }
}

/// Turns records into events. It keeps its buffers from one to the next.
#[derive(Default)]
pub struct RecordDecoder {
    name: [u8; THREAD_NAME_BYTES],
    copies: Vec<MemoryCopy>,
}

impl RecordDecoder {
    /// `words` is a record that one of our programs wrote for one of `probes`.
    pub fn decode<'a>(
        &'a mut self,
        words: &'a [u64],
        probes: &[KernelProbe],
        nanos: u64,
    ) -> KernelEvent<'a> {
        let probe = words[PROBE_AND_CPU] as u32 as usize;
        let KernelProbe { hook, capture } = &probes[probe];
        let after_arguments = ARGUMENTS + argument_count(*hook);
        let mut credentials = None;
        if capture.credentials {
            let field = |index: usize| words[after_arguments + 1 + index] as u32;
            credentials = Some(ThreadCredentials {
                parent: (words[after_arguments] >> 32) as i32,
                uid: field(0),
                euid: field(1),
                gid: field(2),
                egid: field(3),
            });
        }
        let mut frames = &[][..];
        if capture.stack_frames > 0 {
            let at = stack(argument_count(*hook), capture);
            let count = (words[at] as i64).max(0) as usize / 8;
            frames = &words[at + 1..][..count.min(capture.stack_frames)];
        }
        if self.copies.len() < capture.reads.len() {
            self.copies
                .resize_with(capture.reads.len(), MemoryCopy::default);
        }
        let mut at = first_read(argument_count(*hook), capture);
        for (read, copy) in capture.reads.iter().zip(&mut self.copies) {
            let result = words[at + 1] as i64;
            // This drops the kernel's NUL from a string that it has cut.
            let len = (result.max(0) as usize).min(read.max);
            copy.address = words[at];
            copy.has_failed = result < 0;
            copy.bytes.clear();
            for word in &words[at + READ_HEADER_WORDS..][..len.div_ceil(8)] {
                copy.bytes.extend_from_slice(&word.to_ne_bytes());
            }
            copy.bytes.truncate(len);
            at += words_of_read(read);
        }
        self.name[..8].copy_from_slice(&words[NAME].to_ne_bytes());
        self.name[8..].copy_from_slice(&words[NAME + 1].to_ne_bytes());
        let name_len = self.name.iter().position(|&byte| byte == 0);
        KernelEvent {
            probe,
            nanos,
            pid: (words[IDS] >> 32) as i32,
            tid: words[IDS] as i32,
            cpu: (words[PROBE_AND_CPU] >> 32) as u32,
            name: &self.name[..name_len.unwrap_or(THREAD_NAME_BYTES)],
            task: words[TASK],
            credentials,
            arguments: &words[ARGUMENTS..after_arguments],
            stack: frames,
            copies: &self.copies[..capture.reads.len()],
        }
    }
}
