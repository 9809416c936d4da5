//! The thread that packs blocks and writes the file.

use super::progress::Progress;
use crate::base::{Inbox, Patience, Refusal, Relay};
use crate::trace::{Block, BlockSink, Limit, Store, StoreError, Trailer};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs::File, io};

enum Message {
    Block(Block),
    End(Trailer),
}

#[derive(Default)]
pub struct Written {
    pub bytes: u64,
    /// Why blocks were left out.
    pub cut: Option<String>,
    pub error: Option<io::Error>,
}

pub struct Spool {
    relay: Relay<Message, Written>,
    /// No more blocks are taken: after one is left out, later ones could not be read.
    closed: Arc<AtomicBool>,
    stalled: bool,
}

impl Spool {
    pub fn start(
        file: File,
        limit: Limit,
        patience: Patience,
        progress: bool,
    ) -> io::Result<Spool> {
        let store = Store::new(file, limit)?;
        let closed = Arc::new(AtomicBool::new(false));
        let (flag, progress) = (closed.clone(), Progress::new(progress));
        let relay = Relay::spawn(patience, move |inbox| write(inbox, store, &flag, progress))?;
        Ok(Spool {
            relay,
            closed,
            stalled: false,
        })
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Relaxed)
    }

    pub fn finish(self, mut trailer: Trailer) -> Written {
        let stall = || io::Error::from(Refusal::Stalled);
        if self.stalled {
            trailer.cut = Some(stall().to_string());
        }
        self.relay
            .finish(Message::End(trailer))
            .unwrap_or_else(|| Written {
                error: Some(stall()),
                ..Written::default()
            })
    }
}

impl BlockSink for Spool {
    fn put(&mut self, block: Block) {
        if !self.is_closed()
            && let Err(refusal) = self.relay.send(Message::Block(block))
        {
            self.stalled = refusal == Refusal::Stalled;
            self.closed.store(true, Ordering::Relaxed);
        }
    }
}

fn write(
    inbox: &mut Inbox<Message>,
    mut store: Store<File>,
    closed: &AtomicBool,
    mut progress: Progress,
) -> Written {
    let mut written = Written::default();
    let mut trailer = loop {
        match inbox.next() {
            Some(Message::Block(_)) if written.cut.is_some() => {}
            Some(Message::Block(block)) => {
                if let Err(error) = store.put(&block) {
                    closed.store(true, Ordering::Relaxed);
                    written.cut = Some(error.to_string());
                    if let StoreError::Io(error) = error {
                        // A trailer after part of a block would never be found.
                        return Written {
                            error: Some(error),
                            bytes: store.bytes(),
                            ..written
                        };
                    }
                }
                progress.show(store.bytes());
            }
            Some(Message::End(trailer)) => break trailer,
            None => return written,
        }
    };
    trailer.cut = written.cut.or(trailer.cut);
    let error = store.finish(&trailer).err();
    Written {
        bytes: store.bytes(),
        cut: trailer.cut,
        error,
    }
}
