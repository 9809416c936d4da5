//! Output that runs beside the target, and cannot hold it for ever.
//!
//! While an observer waits for its output, the target's buffers fill and the target waits too. That is what makes a
//! trace lossless, but a daemon must not hang on a pager that nobody reads. So output goes through a short queue to
//! a thread of its own, and a sender gives up once that thread has made no progress for a while.

use nix::sys::signal::{SigSet, SigmaskHow};
use std::io::{self, Write};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{collections::VecDeque, thread};

const QUEUE_LEN: usize = 16;
const CHUNK_BYTES: usize = 64 << 10;
/// How often a waiting sender looks for a stop request.
const POLL: Duration = Duration::from_millis(50);
/// After a stop request, output that still flows is worth this wait for each step.
const GRACE: Duration = Duration::from_secs(1);

/// How long a stalled reader is waited for.
#[derive(Clone, Copy)]
pub struct Patience {
    pub limit: Duration,
    pub stop_requested: fn() -> bool,
}

struct Queue<M> {
    messages: VecDeque<M>,
    taken: u64,
    closed: bool,
    /// The thread has ended.
    ended: bool,
}

struct Shared<M> {
    queue: Mutex<Queue<M>>,
    changed: Condvar,
}

impl<M> Shared<M> {
    fn lock(&self) -> MutexGuard<'_, Queue<M>> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The thread's end of a `Relay`: yields messages until the relay is finished.
pub struct Inbox<M>(Arc<Shared<M>>);

impl<M> Iterator for Inbox<M> {
    type Item = M;

    fn next(&mut self) -> Option<M> {
        let waiting = |queue: &mut Queue<M>| queue.messages.is_empty() && !queue.closed;
        let mut queue = self
            .0
            .changed
            .wait_while(self.0.lock(), waiting)
            .unwrap_or_else(PoisonError::into_inner);
        queue.taken += 1;
        self.0.changed.notify_all();
        queue.messages.pop_front()
    }
}

impl<M> Drop for Inbox<M> {
    fn drop(&mut self) {
        self.0.lock().ended = true;
        self.0.changed.notify_all();
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The thread has returned; `Relay::finish` has its result.
    Ended,
    Stalled,
}

/// Hands messages to a thread, which in the end returns an `R`.
pub struct Relay<M, R> {
    shared: Arc<Shared<M>>,
    thread: thread::JoinHandle<R>,
    patience: Patience,
}

impl<M: Send + 'static, R: Send + 'static> Relay<M, R> {
    pub fn spawn(
        patience: Patience,
        work: impl FnOnce(&mut Inbox<M>) -> R + Send + 'static,
    ) -> io::Result<Self> {
        let queue = Queue {
            messages: VecDeque::new(),
            taken: 0,
            closed: false,
            ended: false,
        };
        let shared = Arc::new(Shared {
            queue: Mutex::new(queue),
            changed: Condvar::new(),
        });
        let mut inbox = Inbox(shared.clone());
        // Signals are for the thread that supervises the target.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        let thread = thread::Builder::new()
            .name("output".into())
            .spawn(move || work(&mut inbox));
        mask.thread_set_mask()?;
        Ok(Relay {
            shared,
            thread: thread?,
            patience,
        })
    }

    /// Waits for room in the queue. A message that is refused is dropped.
    pub fn send(&self, message: M) -> Result<(), Refusal> {
        let mut queue = self.wait(self.patience.limit, |queue| {
            queue.messages.len() < QUEUE_LEN
        })?;
        queue.messages.push_back(message);
        self.shared.changed.notify_all();
        Ok(())
    }

    pub fn has_ended(&self) -> bool {
        self.shared.lock().ended
    }

    /// Sends a last message and waits for the thread. No target waits by now, so only a stop request ends the wait
    /// early, with `None`.
    pub fn finish(self, last: M) -> Option<R> {
        let mut queue = self.shared.lock();
        queue.messages.push_back(last);
        queue.closed = true;
        drop(queue);
        self.shared.changed.notify_all();
        let ended = self.wait(Duration::MAX, |_| false).err() == Some(Refusal::Ended);
        ended.then(|| {
            self.thread
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    fn wait(
        &self,
        limit: Duration,
        ready: impl Fn(&Queue<M>) -> bool,
    ) -> Result<MutexGuard<'_, Queue<M>>, Refusal> {
        let mut queue = self.shared.lock();
        let mut progress = (queue.taken, Instant::now());
        loop {
            if queue.ended {
                return Err(Refusal::Ended);
            }
            if ready(&queue) {
                return Ok(queue);
            }
            if queue.taken != progress.0 {
                progress = (queue.taken, Instant::now());
            }
            let idle = progress.1.elapsed();
            if idle >= limit || idle >= GRACE && (self.patience.stop_requested)() {
                return Err(Refusal::Stalled);
            }
            queue = self
                .shared
                .changed
                .wait_timeout(queue, POLL)
                .unwrap_or_else(PoisonError::into_inner)
                .0;
        }
    }
}

/// A buffered `Write` over a `Relay`. `flush` hands the buffer over, and does not wait for it to be written.
///
/// After the first error all writes fail: stop tracing, and let `finish` say what went wrong.
pub struct Outlet {
    relay: Relay<Vec<u8>, io::Result<()>>,
    buffer: Vec<u8>,
    refusal: Option<Refusal>,
}

impl Outlet {
    pub fn new(mut out: impl Write + Send + 'static, patience: Patience) -> io::Result<Outlet> {
        let relay = Relay::spawn(patience, move |chunks: &mut Inbox<Vec<u8>>| {
            chunks.try_for_each(|chunk| out.write_all(&chunk).and_then(|()| out.flush()))
        })?;
        Ok(Outlet {
            relay,
            buffer: Vec::new(),
            refusal: None,
        })
    }

    /// The reader has gone or stalled, or a write has failed.
    pub fn has_failed(&self) -> bool {
        self.refusal.is_some() || self.relay.has_ended()
    }

    /// Waits until all is written. The error is that of the write that failed, such as `BrokenPipe`, or `TimedOut`
    /// if output was dropped because the reader stalled.
    pub fn finish(self) -> io::Result<()> {
        self.relay
            .finish(self.buffer)
            .unwrap_or_else(|| Err(Refusal::Stalled.into()))?;
        self.refusal.map_or(Ok(()), |refusal| Err(refusal.into()))
    }
}

impl Write for Outlet {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.buffer.len() >= CHUNK_BYTES || self.refusal.is_some() {
            self.flush()?;
        }
        self.buffer.extend_from_slice(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.refusal.is_none() && !self.buffer.is_empty() {
            let next = Vec::with_capacity(self.buffer.len());
            self.refusal = self
                .relay
                .send(std::mem::replace(&mut self.buffer, next))
                .err();
        }
        self.refusal.map_or(Ok(()), |refusal| Err(refusal.into()))
    }
}

impl From<Refusal> for io::Error {
    fn from(refusal: Refusal) -> io::Error {
        match refusal {
            Refusal::Ended => io::Error::other("the output has failed"),
            Refusal::Stalled => io::Error::new(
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
        (0..300_000).for_each(|number| writeln!(outlet, "{number}").unwrap());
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
