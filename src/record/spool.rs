//! The thread that packs blocks and writes the file.

use super::progress::SizeProgress;
use crate::base::{Inbox, Patience, Relay, SendFailure};
use crate::trace::{Block, BlockSink, BlockStore, SizeLimit, StoreError, Trailer};
use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

enum SpoolMessage {
    Block(Block),
    End(Trailer),
}

/// What became of the file.
#[derive(Default)]
pub struct WrittenTrace {
    pub bytes: u64,
    /// Why blocks were left out.
    pub cut: Option<String>,
    pub error: Option<io::Error>,
}

pub struct Spool {
    relay: Relay<SpoolMessage, WrittenTrace>,
    /// No more blocks are taken: after one is left out, later ones could not be read.
    closed: Arc<AtomicBool>,
    /// The thread took too long over a write.
    has_stalled: bool,
}

impl Spool {
    /// `patience` bounds how long the target is kept waiting for a slow file.
    pub fn start(file: File, limit: SizeLimit, patience: Patience) -> io::Result<Spool> {
        let store = BlockStore::new(file, limit)?;
        let closed = Arc::new(AtomicBool::new(false));
        let closed_for_thread = closed.clone();
        let relay = Relay::spawn(patience, move |inbox| {
            write(inbox, store, &closed_for_thread)
        })?;
        Ok(Spool {
            relay,
            closed,
            has_stalled: false,
        })
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Relaxed)
    }

    /// Writes the trailer, and waits for the thread.
    pub fn finish(self, mut trailer: Trailer) -> WrittenTrace {
        let stall = io::Error::from(SendFailure::Stalled);
        if self.has_stalled {
            trailer.cut = Some(stall.to_string());
        }
        self.relay
            .finish(SpoolMessage::End(trailer))
            .unwrap_or(WrittenTrace {
                error: Some(stall),
                ..WrittenTrace::default()
            })
    }
}

impl BlockSink for Spool {
    fn put(&mut self, block: Block) {
        if !self.is_closed()
            && let Err(failure) = self.relay.send(SpoolMessage::Block(block))
        {
            self.has_stalled = failure == SendFailure::Stalled;
            self.closed.store(true, Ordering::Relaxed);
        }
    }
}

/// The thread's main function.
fn write(
    inbox: &mut Inbox<SpoolMessage>,
    mut store: BlockStore<File>,
    closed: &AtomicBool,
) -> WrittenTrace {
    let mut progress = SizeProgress::new();
    let mut written = WrittenTrace::default();
    for message in inbox.by_ref() {
        match message {
            SpoolMessage::Block(_) if written.cut.is_some() => {}
            SpoolMessage::Block(block) => {
                if let Err(error) = store.put(&block) {
                    tracing::debug!(%error, "the trace takes no more blocks");
                    closed.store(true, Ordering::Relaxed);
                    written.cut = Some(error.to_string());
                    if let StoreError::Io(error) = error {
                        // A trailer after part of a block would never be found.
                        written.error = Some(error);
                        break;
                    }
                }
                progress.show(store.bytes());
            }
            SpoolMessage::End(mut trailer) => {
                trailer.cut = written.cut.or(trailer.cut);
                written.error = store.finish(&trailer).err();
                written.cut = trailer.cut;
                break;
            }
        }
    }
    written.bytes = store.bytes();
    written
}
