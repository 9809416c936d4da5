//! Handlers that fire at no site, and the pairing of a system call's return with its entry.

use super::returns::SavedValues;
use super::runner::HandlerRunner;
use crate::script::event::{BoundProbe, ProbeEvent};
use crate::script::program::ProbeHandler;
use rustc_hash::FxHashMap;

/// Calls that never return, such as `exit`, leave their values behind. When there are so many, they
/// are forgotten, and the returns of any that were alive are counted as not paired.
const MAX_OPEN_CALLS: usize = 1 << 20;

pub struct SitelessHandler<'p> {
    pub handler: &'p ProbeHandler,
    pub probe: BoundProbe,
    /// The same for its entry routine, if it has one.
    pub entry: Option<BoundProbe>,
}

/// What `@entry` has saved at the system calls that have not yet returned.
#[derive(Default)]
pub struct OpenCalls {
    /// By the thread and the handler.
    saved: FxHashMap<(i32, *const ProbeHandler), SavedValues>,
    /// Returns whose entries were not seen.
    pub unpaired: u64,
}

impl OpenCalls {
    /// Runs a handler. If it saves values at a system call's entry, the event may be that too.
    #[inline]
    pub fn fire(
        &mut self,
        runner: &mut HandlerRunner,
        siteless: &SitelessHandler,
        event: &ProbeEvent,
    ) {
        let handler = siteless.handler;
        let (Some(entry), Some(call)) = (&siteless.entry, event.syscall) else {
            return runner.fire(handler, event);
        };
        let key = (event.tid, std::ptr::from_ref(handler));
        if call.result.is_none() {
            if self.saved.len() >= MAX_OPEN_CALLS {
                self.saved.clear();
            }
            self.saved.insert(
                key,
                runner.save(
                    handler,
                    &ProbeEvent {
                        probe: entry,
                        ..*event
                    },
                ),
            );
            return;
        }
        match self.saved.remove(&key) {
            Some(saved) => runner.fire(
                handler,
                &ProbeEvent {
                    saved: &saved,
                    ..*event
                },
            ),
            None => self.unpaired += 1,
        }
    }
}
