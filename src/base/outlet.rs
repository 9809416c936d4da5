//! Output that runs beside the target, and cannot hold it for ever.
//!
//! While an observer waits for its output, the target's buffers fill and the target waits too. That
//! is what makes a trace lossless, but a daemon must not hang on a pager that nobody reads. So
//! output goes through a short queue to a thread of its own, and a sender gives up once that thread
//! has made no progress for a while.

use crossbeam_channel::{
    Receiver, RecvTimeoutError, SendTimeoutError, Sender, TryRecvError, bounded,
};
use nix::sys::signal::{SigSet, SigmaskHow};
use std::convert::Infallible;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

/// Enough messages to bridge a slow write, and few enough to bound the memory that waits.
const QUEUE_LEN: usize = 16;
/// The capacity of a pipe, so that one write can fill it.
const CHUNK_BYTES: usize = 64 << 10;
/// How often a waiting sender looks for a stop request.
const POLL: Duration = Duration::from_millis(50);
/// After a stop request, how long each further message may take. Output that still flows is kept.
const GRACE: Duration = Duration::from_secs(1);

/// How long a stalled reader is waited for.
#[derive(Clone, Copy)]
pub struct Patience {
    pub limit: Duration,
    pub stop_requested: fn() -> bool,
}

impl Patience {
    fn has_run_out(self, last_progress: Instant) -> bool {
        let idle = last_progress.elapsed();
        idle >= self.limit || (idle >= GRACE && (self.stop_requested)())
    }
}

/// The thread's end of a `Relay`: yields messages until the relay is finished.
pub struct Inbox<M> {
    messages: Receiver<M>,
    taken: Arc<AtomicU64>,
    /// Dropping it tells the relay that the thread has ended.
    _running: Sender<Infallible>,
}

impl<M> Iterator for Inbox<M> {
    type Item = M;

    fn next(&mut self) -> Option<M> {
        let message = self.messages.recv().ok();
        self.taken.fetch_add(1, Ordering::Relaxed);
        message
    }
}

/// Why a message was dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendFailure {
    /// The thread has returned; `Relay::finish` has its result.
    Ended,
    /// The thread has taken nothing for too long.
    Stalled,
}

/// Hands messages to a thread, which in the end returns an `R`.
pub struct Relay<M, R> {
    messages: Sender<M>,
    /// How many messages the thread has taken. Once the queue is closed, only this shows progress.
    taken: Arc<AtomicU64>,
    running: Receiver<Infallible>,
    thread: thread::JoinHandle<R>,
    patience: Patience,
}

impl<M: Send + 'static, R: Send + 'static> Relay<M, R> {
    pub fn spawn(
        patience: Patience,
        work: impl FnOnce(&mut Inbox<M>) -> R + Send + 'static,
    ) -> io::Result<Self> {
        let (sender, receiver) = bounded(QUEUE_LEN);
        let (still_running, running) = bounded(1);
        let taken = Arc::new(AtomicU64::new(0));
        let mut inbox = Inbox {
            messages: receiver,
            taken: taken.clone(),
            _running: still_running,
        };
        // Signals are for the thread that supervises the target.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        let thread = thread::Builder::new()
            .name("output".into())
            .spawn(move || work(&mut inbox));
        mask.thread_set_mask()?;
        Ok(Relay {
            messages: sender,
            taken,
            running,
            thread: thread?,
            patience,
        })
    }

    /// Waits for room in the queue. A message that finds none is dropped.
    pub fn send(&self, mut message: M) -> Result<(), SendFailure> {
        let start = Instant::now();
        loop {
            match self.messages.send_timeout(message, POLL) {
                Ok(()) => return Ok(()),
                Err(SendTimeoutError::Disconnected(_)) => return Err(SendFailure::Ended),
                Err(SendTimeoutError::Timeout(unsent)) => message = unsent,
            }
            if self.patience.has_run_out(start) {
                return Err(SendFailure::Stalled);
            }
        }
    }

    pub fn has_ended(&self) -> bool {
        self.running.try_recv() == Err(TryRecvError::Disconnected)
    }

    /// Sends a last message and waits for the thread. No target waits by now, so only a stop
    /// request ends the wait early, with `None`.
    pub fn finish(mut self, last: M) -> Option<R> {
        self.patience.limit = Duration::MAX;
        if self.send(last) == Err(SendFailure::Stalled) {
            return None;
        }
        drop(self.messages);
        let mut taken = self.taken.load(Ordering::Relaxed);
        let mut last_progress = Instant::now();
        while self.running.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) {
            let taken_now = self.taken.load(Ordering::Relaxed);
            if taken_now != taken {
                taken = taken_now;
                last_progress = Instant::now();
            } else if self.patience.has_run_out(last_progress) {
                return None;
            }
        }
        match self.thread.join() {
            Ok(result) => Some(result),
            Err(panic) => std::panic::resume_unwind(panic),
        }
    }
}

/// A buffered `Write` over a `Relay`. `flush` hands the buffer over, and does not wait for it to be
/// written.
///
/// After the first error all writes fail: stop tracing, and let `finish` say what went wrong.
pub struct Outlet {
    relay: Relay<Vec<u8>, io::Result<()>>,
    buffer: Vec<u8>,
    failure: Option<SendFailure>,
}

impl Outlet {
    pub fn new(mut out: impl Write + Send + 'static, patience: Patience) -> io::Result<Outlet> {
        let relay = Relay::spawn(patience, move |chunks: &mut Inbox<Vec<u8>>| {
            for chunk in chunks {
                out.write_all(&chunk)?;
                out.flush()?;
            }
            Ok(())
        })?;
        Ok(Outlet {
            relay,
            buffer: Vec::new(),
            failure: None,
        })
    }

    /// The reader has gone or stalled, or a write has failed.
    pub fn has_failed(&self) -> bool {
        self.failure.is_some() || self.relay.has_ended()
    }

    /// Waits until all is written. The error is that of the write that failed, such as
    /// `BrokenPipe`, or `TimedOut` if output was dropped because the reader stalled.
    pub fn finish(self) -> io::Result<()> {
        match self.relay.finish(self.buffer) {
            Some(written) => written?,
            None => return Err(SendFailure::Stalled.into()),
        }
        self.failure.map_or(Ok(()), |failure| Err(failure.into()))
    }
}

impl Write for Outlet {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.buffer.len() >= CHUNK_BYTES || self.failure.is_some() {
            self.flush()?;
        }
        self.buffer.extend_from_slice(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.failure.is_none() && !self.buffer.is_empty() {
            let next = Vec::with_capacity(self.buffer.len());
            self.failure = self
                .relay
                .send(std::mem::replace(&mut self.buffer, next))
                .err();
        }
        self.failure.map_or(Ok(()), |failure| Err(failure.into()))
    }
}

impl From<SendFailure> for io::Error {
    fn from(failure: SendFailure) -> io::Error {
        match failure {
            SendFailure::Ended => io::Error::other("the output has failed"),
            SendFailure::Stalled => io::Error::new(
                io::ErrorKind::TimedOut,
                "the output was not being read, so tracing stopped",
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Read;

    const SHORT: Patience = Patience {
        limit: Duration::from_millis(100),
        stop_requested: || false,
    };
    const ENDLESS: Patience = Patience {
        limit: Duration::MAX,
        ..SHORT
    };

    fn fill(outlet: &mut Outlet) -> io::Error {
        std::iter::repeat_with(|| outlet.write_all(&[7; 4096]))
            .find_map(Result::err)
            .unwrap()
    }

    #[test]
    fn all_arrives_in_order() {
        let (mut reader, writer) = io::pipe().unwrap();
        let reading = thread::spawn(move || io::read_to_string(&mut reader).unwrap());
        let mut outlet = Outlet::new(writer, ENDLESS).unwrap();
        for number in 0..300_000 {
            writeln!(outlet, "{number}").unwrap();
        }
        outlet.finish().unwrap();
        assert!(
            reading
                .join()
                .unwrap()
                .lines()
                .map(|line| line.parse::<u32>().unwrap())
                .eq(0..300_000)
        );
    }

    #[test]
    fn a_stalled_reader_is_given_up_and_still_gets_what_was_queued() {
        let (mut reader, writer) = io::pipe().unwrap();
        let mut outlet = Outlet::new(writer, SHORT).unwrap();
        assert!(fill(&mut outlet).kind() == io::ErrorKind::TimedOut && outlet.has_failed());
        let reading = thread::spawn(move || reader.read_to_end(&mut Vec::new()).unwrap());
        assert_eq!(outlet.finish().unwrap_err().kind(), io::ErrorKind::TimedOut);
        assert!(reading.join().unwrap() >= QUEUE_LEN * CHUNK_BYTES);
    }

    #[test]
    fn a_stop_request_ends_any_wait() {
        let (_reader, writer) = io::pipe().unwrap();
        let mut outlet = Outlet::new(
            writer,
            Patience {
                stop_requested: || true,
                ..ENDLESS
            },
        )
        .unwrap();
        fill(&mut outlet);
        assert_eq!(outlet.finish().unwrap_err().kind(), io::ErrorKind::TimedOut);
    }

    #[test]
    fn a_closed_pipe_is_reported_as_such() {
        let mut outlet = Outlet::new(io::pipe().unwrap().1, ENDLESS).unwrap();
        fill(&mut outlet);
        assert_eq!(
            outlet.finish().unwrap_err().kind(),
            io::ErrorKind::BrokenPipe
        );
    }
}
