//! From hits to runs of handlers: the path that every probed statement takes.

use super::Session;
use super::returns::{FrameData, PendingReturn};
use super::sites::{BoundSite, CallerTest, Firing, PlaceRole};
use super::tasks::ScriptTask;
use crate::base::RuntimeAddr;
use crate::dwarf::Detail;
use crate::matcher::ProcessSpec;
use crate::probe::{GoroutineHit, GoroutineId};
use crate::script::event::ProbeEvent;
use crate::script::process::ScriptProcess;
use crate::script::program::ProbeHandler;
use crate::trace::raw::{Batch, Record, SiteId, TaskId};
use crate::vars::Machine;
use crate::vars::capture;

/// One hit, with its capture split into slots.
struct SiteHit<'a> {
    site: &'a BoundSite,
    frame: u32,
    slots: &'a [&'a [u64]],
    /// The last watched site in the same frame.
    previous: Option<SiteId>,
    /// The thread, if it is stopped at the site.
    thread: Option<&'a dyn Machine>,
}

impl SiteHit<'_> {
    /// `None` outside Go code.
    fn goroutine(&self) -> Option<GoroutineHit> {
        GoroutineHit::read(self.slots.get(self.site.goroutine_slot?)?, self.frame)
    }

    /// Only at the return of a call through the PLT.
    fn stack_pointer(&self) -> Option<u64> {
        match self.slots.get(self.site.stack_pointer_slot?)? {
            [_header, stack_pointer] => Some(*stack_pointer),
            _ => None,
        }
    }
}

impl Session<'_> {
    /// Runs the handlers for a batch of one task's hits, and the timers that fall between them.
    pub(super) fn take_hits(
        &mut self,
        id: TaskId,
        mut batch: Batch<'_>,
        thread: Option<&dyn Machine>,
    ) {
        // The task leaves its table for the batch, so that handlers and timers can borrow the rest
        // of the session.
        let Some(mut task) = self.tasks.threads.remove(&id) else {
            return;
        };
        self.coverage.has_hits |= !batch.words.is_empty();
        let mut slots = Vec::new();
        let mut is_intact = true;
        for record in &mut batch {
            if self.runner.is_over() {
                continue;
            }
            match record {
                Record::Stamp { nanos } => {
                    task.nanos = nanos;
                    self.pass_time(nanos);
                }
                Record::Hit {
                    site: site_id,
                    frame,
                    capture,
                } => {
                    let Some(site) = self.sites.get(site_id) else {
                        is_intact = false;
                        continue;
                    };
                    slots.clear();
                    slots.extend(capture::slots(capture));
                    let mut hit = SiteHit {
                        site: &site,
                        frame,
                        slots: &slots,
                        previous: None,
                        thread,
                    };
                    // A goroutine's frames take the place of the thread's for this one hit.
                    let goroutine = hit.goroutine();
                    if let Some(found) = goroutine {
                        hit.frame = found.frame;
                        self.swap_frames(&mut task, found.goroutine);
                    }
                    hit.previous = task.frames.step(site_id, site.shape, hit.frame).previous;
                    self.take_hit(&mut task, &hit);
                    if let Some(found) = goroutine {
                        self.swap_frames(&mut task, found.goroutine);
                    }
                }
            }
        }
        if !is_intact || !batch.words.is_empty() {
            let pid = task.pid;
            self.warn(format!(
                "events were lost: process {pid} has written over their buffer"
            ));
        }
        self.tasks.threads.insert(id, task);
    }

    fn swap_frames(&mut self, task: &mut ScriptTask, goroutine: GoroutineId) {
        std::mem::swap(
            &mut task.frames,
            self.tasks.goroutines.of(task.pid, goroutine),
        );
    }

    #[inline]
    fn take_hit(&mut self, task: &mut ScriptTask, hit: &SiteHit) {
        let ScriptTask {
            pid,
            tid,
            name,
            nanos,
            frames,
            plt_calls,
        } = task;
        let Some(process) = self.tasks.processes.get(pid) else {
            return;
        };
        let Some(FrameData {
            entry_slot,
            saved: saved_in_frame,
            tail_callers,
            is_jumping,
        }) = frames.data_mut()
        else {
            return;
        };
        *is_jumping = hit.site.is_tail_call;
        if let Some(index) = hit.site.entry_slot {
            *entry_slot = hit.slots.get(index).map(|&slot| slot.into());
        }
        let types = self.sites.binder.planner.types();
        let event_of = |probe| ProbeEvent {
            site: Some((&hit.site.module, hit.site.addr)),
            slots: hit.slots,
            entry_slot: entry_slot.as_deref(),
            thread: hit.thread,
            ..ProbeEvent::new(*nanos, *tid, name, process, probe, types)
        };

        let pending_before = tail_callers.len();
        for firing in &hit.site.firings {
            let key = firing.return_key();
            let handler = &self.handlers[key.handler];
            if self.runner.is_over() || !applies(firing, handler, hit, process) {
                continue;
            }
            match firing.tag.role {
                // These run below, after the handlers of the function that returns here.
                PlaceRole::TailCallReturn(_) => {}
                PlaceRole::TailCallRoute => {}
                PlaceRole::Entry => {
                    let saved = self.runner.save(handler, &event_of(&firing.probe));
                    if handler.probes_plt() {
                        plt_calls.enter(key, hit.frame, saved);
                    } else {
                        saved_in_frame.set(key.handler, saved);
                    }
                }
                PlaceRole::Body | PlaceRole::TailCall => {
                    let saved = if handler.entry.roots.is_empty() {
                        Some(Vec::new())
                    } else if handler.probes_plt() {
                        hit.stack_pointer().and_then(|at| plt_calls.leave(key, at))
                    } else {
                        saved_in_frame.get(key.handler)
                    };
                    let Some(saved) = saved else {
                        self.unpaired_returns += 1;
                        continue;
                    };
                    if matches!(firing.tag.role, PlaceRole::Body) {
                        let event = ProbeEvent {
                            saved: &saved,
                            ..event_of(&firing.probe)
                        };
                        self.runner.fire(handler, &event);
                        continue;
                    }
                    let call = PendingReturn { key, saved };
                    if !call.defer(tail_callers, pending_before) {
                        self.unpaired_returns += 1;
                    }
                }
            }
        }

        if !hit.site.shape.returns {
            return;
        }
        // The functions that came here by tail calls return too, innermost first.
        while let Some(innermost) = tail_callers.last()
            && let Some(firing) = hit.site.tail_call_return(innermost.key)
            && let Some(PendingReturn { key, saved }) = tail_callers.pop()
        {
            if !self.runner.is_over() {
                let event = ProbeEvent {
                    saved: &saved,
                    ..event_of(&firing.probe)
                };
                self.runner.fire(&self.handlers[key.handler], &event);
            }
        }
    }
}

/// Whether a handler is to run for this hit of its site.
#[inline]
fn applies(
    firing: &Firing,
    handler: &ProbeHandler,
    hit: &SiteHit,
    process: &ScriptProcess,
) -> bool {
    // Control has only moved on within one line.
    if let Some(previous) = hit.previous
        && firing.quiet_after.contains(&previous)
    {
        return false;
    }
    // A forked child has its parent's sites, but `process(PID)` names only the parent.
    if let Some(matched) = handler.matched_point()
        && let ProcessSpec::Pid(pid) = matched.point.process
        && pid != process.pid
    {
        return false;
    }
    match &firing.caller {
        Some(test) => has_wanted_caller(test, hit, process),
        None => true,
    }
}

/// For a `.callee` probe: whether the call came from the function that the point names.
fn has_wanted_caller(test: &CallerTest, hit: &SiteHit, process: &ScriptProcess) -> bool {
    let Detail::Callee {
        return_addresses, ..
    } = &*test.detail
    else {
        return false;
    };
    let Some([_header, return_address]) = hit.slots.get(test.slot) else {
        return false;
    };
    let Some(bias) = process.modules.bias(&hit.site.module) else {
        return false;
    };
    let return_address = RuntimeAddr(*return_address).linked(bias);
    return_addresses.binary_search(&return_address).is_ok()
}
