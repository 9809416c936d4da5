//! Follows the goroutines of Go programs, so that a trace has their stacks.
//!
//! A trace is read one thread at a time, and a goroutine may have begun its calls on another. So
//! whenever a thread turns to a goroutine, it gets a note with the frames that this one is in.

use crate::probe::{GoroutineHit, GoroutineId, Goroutines};
use crate::trace::note::Note;
use crate::trace::raw::{SiteId, TaskId};
use crate::trace::{BlockSink, Frames, RawHit, SiteShape, TraceWriter};
use crate::vars::capture;
use rustc_hash::FxHashMap;

#[derive(Default)]
pub struct GoroutineSwitches {
    /// The sites whose plans end with `GoroutineHit::slot`.
    sites: FxHashMap<SiteId, SiteShape>,
    goroutines: Goroutines<RecordedGoroutine>,
    threads: FxHashMap<TaskId, GoThread>,
}

#[derive(Default)]
struct RecordedGoroutine {
    frames: Frames<()>,
    last_thread: Option<TaskId>,
}

struct GoThread {
    pid: i32,
    last_goroutine: Option<GoroutineId>,
}

impl GoroutineSwitches {
    pub fn add_site(&mut self, site: SiteId, shape: SiteShape) {
        self.sites.insert(site, shape);
    }

    /// Takes every note of every task.
    pub fn note(&mut self, task: TaskId, note: &Note) {
        if let Note::Begin { pid, .. } = *note {
            let last_goroutine = None;
            self.threads.insert(
                task,
                GoThread {
                    pid,
                    last_goroutine,
                },
            );
        }
        if let Some(thread) = self.threads.get(&task) {
            self.goroutines.note(thread.pid, note);
        }
        if let Note::End { .. } = note {
            self.threads.remove(&task);
        }
    }

    /// Writes a hit of a defined site, in Go or not.
    pub fn write_hit(
        &mut self,
        task: TaskId,
        mut hit: RawHit,
        writer: &mut TraceWriter<impl BlockSink>,
    ) {
        if let Some(&shape) = self.sites.get(&hit.site)
            && let Some(thread) = self.threads.get_mut(&task)
            && let Some(slot) = capture::slots(hit.capture).last()
            && let Some(found) = GoroutineHit::read(slot, hit.frame)
        {
            let goroutine = self.goroutines.of(thread.pid, found.goroutine);
            let goes_on = thread.last_goroutine == Some(found.goroutine)
                && goroutine.last_thread == Some(task);
            let is_first_of_both =
                thread.last_goroutine.is_none() && goroutine.last_thread.is_none();
            if !goes_on && !is_first_of_both {
                writer.switch_stack(task, &goroutine.frames);
            }
            thread.last_goroutine = Some(found.goroutine);
            goroutine.last_thread = Some(task);
            goroutine.frames.step(hit.site, shape, found.frame);
            hit.frame = found.frame;
        }
        writer.hit(task, hit);
    }
}
