//! The execs that wait for the supervisor, and when each may go on.

use super::protocol::{SupervisorAnswer, Ticket};
use crate::attach::sys::fanotify::ExecEvent;
use crate::attach::target::wait::locked::Pinning;
use crate::base::procfs;
use std::collections::VecDeque;
use std::time::Duration;

/// How often we look whether the supervisor has gone to sleep, which takes it a few system calls.
const SLEEP_POLL: Duration = Duration::from_micros(50);

pub struct HeldExecs {
    /// Oldest first.
    queue: VecDeque<HeldExec>,
    capacity: usize,
    tickets_given: u64,
    /// A deadline has passed, and the supervisor has not spoken since. Nothing is held for it until
    /// it does.
    is_unanswered: bool,
    /// The supervisor blocks while it seizes a locked exec, so there is at most one.
    seizure: Option<Seizure>,
}

struct HeldExec {
    ticket: Ticket,
    event: ExecEvent,
}

/// The supervisor is seizing a thread whose exec has locked it.
struct Seizure {
    ticket: Ticket,
    tid: i32,
    /// The supervisor's thread, until it has been seen asleep.
    seizer: Option<i32>,
    pinning: Option<Pinning>,
}

impl HeldExecs {
    pub fn new(capacity: usize) -> HeldExecs {
        HeldExecs {
            queue: VecDeque::new(),
            capacity,
            tickets_given: 0,
            is_unanswered: false,
            seizure: None,
        }
    }

    /// Whether the supervisor is waiting for this thread's exec to end. The event for the program's
    /// interpreter must then not wait for the supervisor.
    pub fn is_being_seized(&self, tid: i32) -> bool {
        self.seizure
            .as_ref()
            .is_some_and(|seizure| seizure.tid == tid)
    }

    /// Holds the exec if there is room, and if `announce` can tell the supervisor. Otherwise the
    /// event is given back.
    pub fn hold(
        &mut self,
        event: ExecEvent,
        announce: impl FnOnce(Ticket) -> bool,
    ) -> Result<(), ExecEvent> {
        if self.is_unanswered || self.queue.len() >= self.capacity {
            return Err(event);
        }
        self.tickets_given += 1;
        let ticket = Ticket::new(self.tickets_given);
        if !announce(ticket) {
            return Err(event);
        }
        self.queue.push_back(HeldExec { ticket, event });
        Ok(())
    }

    /// Returns the exec that may go on now, if there is one.
    pub fn answer(&mut self, answer: SupervisorAnswer) -> Option<ExecEvent> {
        self.is_unanswered = false;
        match answer {
            SupervisorAnswer::Release(ticket) => {
                self.seizure.take_if(|seizure| seizure.ticket == ticket);
                self.remove(ticket)
            }
            SupervisorAnswer::AllowWhenAsleep {
                ticket,
                seizer,
                pinning,
            } => {
                let held = self.queue.iter().find(|held| held.ticket == ticket)?;
                self.seizure = Some(Seizure {
                    ticket,
                    tid: held.event.tid,
                    seizer: Some(seizer),
                    pinning,
                });
                None
            }
        }
    }

    /// Removes the execs that may go on without another answer.
    pub fn take_due(&mut self) -> Vec<ExecEvent> {
        let mut due = Vec::new();
        if let Some(seizure) = &mut self.seizure
            && seizure.seizer.is_some_and(procfs::is_asleep)
        {
            seizure.seizer = None;
            let ticket = seizure.ticket;
            due.extend(self.remove(ticket));
        }
        if self
            .seizure
            .as_ref()
            .is_some_and(|seizure| !seizure.ticket.is_valid())
        {
            self.abandon_seizure();
        }
        while let Some(held) = self.queue.pop_front_if(|held| !held.ticket.is_valid()) {
            self.is_unanswered = true;
            due.push(held.event);
        }
        due
    }

    /// How soon `take_due` may have something.
    pub fn next_due(&self) -> Option<Duration> {
        let oldest = self.queue.front().map(|held| held.ticket.time_left());
        let seizure = self.seizure.as_ref().map(|seizure| match seizure.seizer {
            Some(_) => SLEEP_POLL,
            None => seizure.ticket.time_left(),
        });
        oldest.into_iter().chain(seizure).min()
    }

    /// Removes all the execs, and holds no more.
    pub fn close(&mut self) -> Vec<ExecEvent> {
        self.abandon_seizure();
        self.capacity = 0;
        self.queue.drain(..).map(|held| held.event).collect()
    }

    /// The supervisor has died or been suspended, so we clean up for it.
    fn abandon_seizure(&mut self) {
        if let Some(Seizure {
            pinning: Some(pinning),
            ..
        }) = self.seizure.take()
        {
            pinning.undo();
        }
    }

    fn remove(&mut self, ticket: Ticket) -> Option<ExecEvent> {
        let index = self.queue.iter().position(|held| held.ticket == ticket)?;
        Some(self.queue.remove(index)?.event)
    }
}
