//! All that the supervisor tells its client: hits from the threads' buffers, notes and warnings.
//!
//! We read a buffer while its thread goes on writing, so encoding runs beside the target. Only a
//! thread that reaches the end of its buffer waits for us.

use super::delivery::Delivery;
use super::space::Purpose;
use super::task::{Task, Tasks};
use crate::arch::{Registers, ticks_now};
use crate::attach::engine::promote::Clocks;
use crate::attach::engine::rewrite::Area;
use crate::attach::engine::trap::TrapSite;
use crate::attach::overhead::ProbeCosts;
use crate::attach::tally::Tally;
use crate::attach::target::memory::Stopped;
use crate::probe::{EngineClock, Observer, ScriptBatch, ScriptFiles};
use crate::trace::Service;
use crate::trace::note::Note;
use crate::trace::raw::{Batch, TaskId, Timebase};
use crate::trace::shadow::{ChangeBatch, ShadowLayout};

/// A drain of fewer words than this is no sign that more is coming.
const BUSY_WORDS: usize = 512;
const OVERWRITTEN: &str = "the program wrote over its trace buffer";

pub struct EventOutput<'o> {
    delivery: Delivery<'o>,
    pub clocks: Clocks,
    pub tally: Tally,
    /// `None` if the probes may cost what they will.
    pub costs: Option<ProbeCosts>,
    exact_time: bool,
    records_steps: bool,
    /// Reused for each trap's record.
    record: Vec<u64>,
}

impl<'o> EventOutput<'o> {
    pub fn new(observer: &'o mut dyn Observer, timebase: Timebase) -> EventOutput<'o> {
        observer.use_clock(EngineClock {
            timebase,
            ticks: ticks_now,
        });
        EventOutput {
            exact_time: observer.needs().exact_time,
            records_steps: observer.needs().steps,
            delivery: Delivery::new(observer, timebase),
            clocks: Clocks::default(),
            tally: Tally::default(),
            costs: None,
            record: Vec::new(),
        }
    }

    pub fn observer(&mut self) -> &mut dyn Observer {
        self.delivery.observer
    }

    /// The time since the run began.
    pub fn nanos(&self) -> u64 {
        self.delivery.timebase.nanos(ticks_now())
    }

    /// Hands over what is new in a task's buffer, and returns the number of words. `None` means that
    /// the program has written over the buffer.
    fn hand_over(&mut self, task: &Task) -> Option<usize> {
        let Some(area) = &task.area else {
            return Some(0);
        };
        // It is read first, so that no call that comes later lies before it.
        let mut cursor = area.cursor();
        let mut words = 0;
        let logged = task.calls.take_entries(area, |call, entry| {
            words += self.hits_up_to(task, area, entry.cursor)?;
            cursor = cursor.max(entry.cursor);
            for note in call.notes(entry.result, entry.data) {
                self.delivery.note(task.id, entry.ticks, note);
            }
            Some(())
        })?;
        Some(words + logged + self.hits_up_to(task, area, cursor)?)
    }

    fn hits_up_to(&mut self, task: &Task, area: &Area, cursor: u64) -> Option<usize> {
        let words = area.take_up_to(cursor)?;
        if words.is_empty() {
            return Some(0);
        }
        if self.records_steps {
            self.delivery.hits(task.id, words);
            return Some(words.len());
        }
        if let Some(costs) = &mut self.costs {
            let timebase = self.delivery.timebase;
            let (batch, mirror) = (Batch { words, timebase }, &mut area.mirror.borrow_mut());
            costs.add_stubs(
                task.id,
                &mut ChangeBatch::new(batch, &self.delivery.shadow, mirror),
            );
        }
        self.delivery.changes(task.id, words, &area.mirror);
        if area.mirror.borrow().is_lost {
            return None;
        }
        Some(words.len())
    }

    pub fn shadow_layout(&mut self) -> &mut ShadowLayout {
        &mut self.delivery.shadow
    }

    /// For a stopped task that will not go on in the stub that it is in. Its buffer is emptied.
    pub fn abandon_stub(&mut self, task: &Task) {
        self.drain(task);
        if let Some(area) = &task.area {
            self.start_afresh(task.id, area);
        }
    }

    /// Empties an area whose records have been taken, and whose last stub may not have been finished.
    pub fn start_afresh(&mut self, user: TaskId, area: &Area) {
        let changes = area.abandoned_changes(&self.delivery.shadow);
        if !changes.is_empty() {
            self.delivery.mend(user, ticks_now(), changes, &area.mirror);
        }
        area.rewind();
    }

    /// Hands over all that a stopped task has recorded.
    pub fn drain(&mut self, task: &Task) {
        if self.hand_over(task).is_none() {
            self.delivery.note(task.id, ticks_now(), gap(OVERWRITTEN));
            task.space.borrow_mut().fall_back_to_traps(OVERWRITTEN);
        }
    }

    /// Hands over what running tasks have recorded. Returns whether they are busy recording.
    pub fn drain_all(&mut self, tasks: &Tasks) -> bool {
        let mut words = 0;
        for task in tasks.iter() {
            words += self.hand_over(task).unwrap_or(0);
        }
        words >= BUSY_WORDS
    }

    /// Hands over everything up to now, and returns that time. A task that is not among `tasks` must
    /// have been drained.
    pub fn flush(&mut self, tasks: &mut Tasks) -> u64 {
        let mut new_stamps: u64 = 0;
        for task in tasks.iter_mut() {
            if let Some(area) = &task.area {
                let stamps = area.stamps();
                new_stamps = new_stamps.saturating_add(stamps.wrapping_sub(task.stamps_seen));
                task.stamps_seen = stamps;
            }
        }
        let ticks = ticks_now();
        let nanos = self.delivery.timebase.nanos(ticks);
        self.clocks.review(nanos, new_stamps, self.exact_time);
        self.clocks.advance(ticks);
        self.drain_all(tasks);
        self.delivery.release(ticks);
        nanos
    }

    /// Puts a note after all that the stopped task has recorded.
    pub fn note(&mut self, task: &Task, note: Note) {
        self.drain(task);
        let ticks = ticks_now();
        self.delivery.note(task.id, ticks, note);
        self.clocks.advance(ticks);
    }

    /// Hands over an agent's messages, and returns the observer's answer to the last.
    pub fn script_messages(
        &mut self,
        writer: TaskId,
        words: &[u64],
        files: &mut dyn ScriptFiles,
    ) -> u32 {
        let timebase = self.delivery.timebase;
        let batch = ScriptBatch { words, timebase };
        self.observer().script_messages(writer, batch, files)
    }

    /// Says that events are missing from here on: with a gap in the trace, and with a warning.
    pub fn note_gap(&mut self, task: &Task, warning: String) {
        tracing::debug!(tid = task.tid, warning, "a gap");
        self.note(task, gap(&warning));
        self.tally.warn(warning);
    }

    /// Has a task's whole space let go, because we cannot trace it safely.
    pub fn give_up_on(&mut self, task: &Task, reason: impl std::fmt::Display) {
        if task.space.borrow().is_being_left() {
            return;
        }
        self.note_gap(task, format!("process {} was let go: {reason}", task.pid));
        task.space.borrow_mut().request(Purpose::Leave);
    }

    /// Records one hit of a thread that is stopped at a site, with the program's own registers.
    pub fn hit(&mut self, task: &Task, site: &TrapSite, registers: &Registers, others: &mut Tasks) {
        self.drain(task);
        let memory = task.memory();
        let thread = Stopped::new(task.tid, registers, &memory);
        let ticks = ticks_now();
        let mut record = std::mem::take(&mut self.record);
        record.clear();
        site.record(&thread, ticks, &mut record);
        if let Some(costs) = &mut self.costs {
            costs.add_trap(task.id, site.armed.site);
        }
        if site.armed.stopping {
            self.flush(others);
            let batch = Batch {
                words: &record,
                timebase: self.delivery.timebase,
            };
            self.observer().stopped(task.id, batch, &thread);
        } else {
            self.delivery.hits(task.id, &record);
        }
        self.clocks.advance(ticks);
        self.record = record;
    }

    /// Shows the observer a stopped thread with the program's own registers, after all that came
    /// before. `look` is also given the time.
    pub fn show_thread(
        &mut self,
        task: &Task,
        mut registers: Registers,
        others: &mut Tasks,
        look: impl FnOnce(&mut dyn Observer, TaskId, u64, &Stopped),
    ) {
        task.space.borrow().patcher.roll_back(&mut registers);
        self.drain(task);
        let nanos = self.flush(others);
        let memory = task.memory();
        let thread = Stopped::new(task.tid, &registers, &memory);
        look(self.observer(), task.id, nanos, &thread);
    }

    /// Hands over what was held back, and gives the account of the run.
    pub fn finish(mut self, has_inputs: bool) -> Service {
        self.delivery.release(u64::MAX);
        self.tally.into_service(has_inputs)
    }
}

fn gap(reason: &str) -> Note {
    Note::Gap {
        lost: 0,
        reason: reason.to_owned(),
    }
}
