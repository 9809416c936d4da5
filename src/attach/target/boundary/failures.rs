//! Makes calls fail as they did in another run.

use super::subject;
use super::thread::{CallInProgress, CallingThread};
use crate::arch::syscalls::{self, modern_form};
use crate::attach::sys::ptrace;
use crate::attach::target::context::{FailureSubject, FailureSwap};
use std::io;

pub struct InjectedFailures<'s>(Vec<(i64, &'s FailureSwap)>);

impl<'s> InjectedFailures<'s> {
    pub fn new(swaps: &'s [FailureSwap]) -> InjectedFailures<'s> {
        let mut by_number = Vec::new();
        for swap in swaps {
            if let Some(number) = syscalls::number(&swap.syscall) {
                by_number.push((modern_form(number, [0; 6]).0, swap));
            }
        }
        InjectedFailures(by_number)
    }

    /// At the entry of a call.
    pub fn inject(&self, thread: &CallingThread, call: &mut CallInProgress) -> io::Result<()> {
        for &(number, swap) in &self.0 {
            if number == call.number && applies(swap, thread, call) {
                tracing::debug!(swap.syscall, swap.errno, "making a call fail");
                call.fail(swap.errno);
                if swap.is_fatal {
                    ptrace::signal_thread(thread.tid, libc::SIGSYS)?;
                }
                break;
            }
        }
        Ok(())
    }
}

fn applies(swap: &FailureSwap, thread: &CallingThread, call: &CallInProgress) -> bool {
    let earlier = thread
        .files
        .successes(subject::descriptor(call), call.number);
    // A path or an address says enough, and the program may have another name on this machine.
    let is_named = matches!(&swap.subject, FailureSubject::Exactly(it) if !it.starts_with(b"fd "));
    let is_program = is_named || thread.program.file_name() == Some(swap.program.as_os_str());
    if !is_program || earlier < swap.earlier {
        return false;
    }
    match (&swap.subject, subject::subject(thread, call)) {
        (FailureSubject::Any, _) => true,
        (FailureSubject::Exactly(wanted), Some(own)) => *wanted == own,
        (FailureSubject::Beneath(folder), Some(own)) => {
            let only_reads =
                !call.paths.is_empty() && !call.paths.iter().any(|it| it.effect.changes_file());
            own.as_path().starts_with(folder.as_path()) && !only_reads
        }
        (_, None) => false,
    }
}
