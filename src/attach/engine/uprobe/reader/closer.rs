//! Closes links on threads of their own.
//!
//! Each close waits for the kernel's grace periods, which take tens of milliseconds. Closes that
//! run at once share them.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::thread::{Builder, JoinHandle};

/// Bounds the threads that a target which forks without a pause can cost us.
const MAX_THREADS: usize = 128;
/// The thread makes one system call.
const STACK_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct LinkCloser(VecDeque<JoinHandle<()>>);

impl LinkCloser {
    pub fn close(&mut self, link: OwnedFd) {
        self.0.retain(|thread| !thread.is_finished());
        if self.0.len() >= MAX_THREADS
            && let Some(oldest) = self.0.pop_front()
        {
            let _ = oldest.join();
        }
        // If no thread can be had, the link is closed here, with the closure that owns it.
        if let Ok(thread) = Builder::new().stack_size(STACK_BYTES).spawn(|| drop(link)) {
            self.0.push_back(thread);
        }
    }

    /// Waits until every link is closed.
    pub fn wait(&mut self) {
        for thread in self.0.drain(..) {
            let _ = thread.join();
        }
    }
}
