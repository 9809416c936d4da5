//! From hits to events: the path that every probed statement takes.

use super::Session;
use super::sites::{Firing, Role, Site};
use super::tasks::{Away, FrameData, Task};
use crate::base::RuntimeAddr;
use crate::dwarf::Detail;
use crate::matcher::{CodePoint, ProcessSpec, Trigger};
use crate::script::event::{Event, Process};
use crate::script::program::Handler;
use crate::trace::raw::{Batch, Record, SiteId, TaskId};
use crate::vars::Machine;
use crate::vars::capture;
use std::sync::Arc;

/// Functions that call each other in tail position can do so for ever, in one frame.
const MAX_AWAY: usize = 1 << 16;

struct Hit<'a> {
    site: &'a Site,
    frame: u32,
    slots: &'a [&'a [u64]],
    /// The last watched site in the same frame.
    previous: Option<SiteId>,
    thread: Option<&'a dyn Machine>,
}

impl Session<'_> {
    pub(super) fn take_hits(
        &mut self,
        id: TaskId,
        mut batch: Batch<'_>,
        thread: Option<&dyn Machine>,
    ) {
        // The task leaves its table for the batch, so that handlers and timers can have the rest of the session.
        let Some(mut task) = self.tasks.threads.remove(&id) else {
            return;
        };
        let mut slots = Vec::new();
        let mut is_intact = true;
        for record in &mut batch {
            match record {
                _ if self.runner.is_over() => {}
                Record::Stamp { nanos } => {
                    task.nanos = nanos;
                    self.pass_time(nanos);
                }
                Record::Hit {
                    site: id,
                    frame,
                    capture,
                } => match self.sites.get(id) {
                    Some(site) => {
                        slots.clear();
                        slots.extend(capture::slots(capture));
                        let previous = task.frames.step(id, site.shape, frame).previous;
                        self.take_hit(
                            &mut task,
                            &Hit {
                                site: &site,
                                frame,
                                slots: &slots,
                                previous,
                                thread,
                            },
                        );
                    }
                    None => is_intact = false,
                },
            }
        }
        if !is_intact || !batch.words.is_empty() {
            self.warn(format!(
                "events were lost: process {} has written over their buffer",
                task.pid
            ));
        }
        self.tasks.threads.insert(id, task);
    }

    #[inline]
    fn take_hit(&mut self, task: &mut Task, hit: &Hit) {
        let Task {
            pid,
            tid,
            name,
            nanos,
            frames,
            away,
        } = task;
        let (Some(process), Some(frame)) = (self.tasks.processes.get(pid), frames.data_mut())
        else {
            return;
        };
        if let Some(index) = hit.site.entry_slot {
            frame.entry_slot = hit.slots.get(index).map(|&slot| slot.into());
        }
        let FrameData { entry_slot, saved } = frame;
        let types = self.sites.binder.planner.types();
        let event = |probe| Event {
            site: Some((&hit.site.module, hit.site.addr)),
            slots: hit.slots,
            entry_slot: entry_slot.as_deref(),
            thread: hit.thread,
            ..Event::new(*nanos, (*tid, name), process, probe, types)
        };
        let earlier = away.len();
        for firing in &hit.site.firings {
            let (index, handler) = (firing.tag.handler, &self.handlers[firing.tag.handler]);
            if self.runner.is_over() || !firing.applies(handler, hit, process) {
                continue;
            }
            let leave = |saved| Away {
                frame: hit.frame,
                handler: index,
                function: firing.function,
                saved,
            };
            let is_plt = || {
                matches!(
                    handler.trigger(),
                    Some(Trigger::Code(CodePoint::Plt { .. }))
                )
            };
            let in_frame = || {
                saved
                    .iter()
                    .find(|(owner, _)| *owner == index)
                    .map(|(_, saved)| saved.clone())
            };
            let from_entry = match firing.tag.role {
                Role::Resume(_) => continue,
                Role::Entry if is_plt() => {
                    away.retain(|call| !is_below(call.frame, hit.frame));
                    away.push(leave(self.runner.save(handler, &event(&firing.probe))));
                    continue;
                }
                Role::Entry => {
                    saved.retain(|(owner, _)| *owner != index);
                    saved.push((index, self.runner.save(handler, &event(&firing.probe))));
                    continue;
                }
                _ if handler.entry.roots.is_empty() => Some(Vec::new()),
                _ if is_plt() => away
                    .iter()
                    .rposition(|call| firing.ends(call))
                    .map(|at| away.remove(at).saved),
                _ => in_frame(),
            };
            match (from_entry, &firing.tag.role) {
                (Some(saved), Role::Body) => self.runner.fire(
                    handler,
                    &Event {
                        saved: &saved,
                        ..event(&firing.probe)
                    },
                ),
                // They come back in the reverse order, and the handlers of one event should not.
                (Some(saved), _) if away.len() < MAX_AWAY => {
                    away.insert(earlier.min(away.len()), leave(saved))
                }
                _ => self.unpaired_returns += 1,
            }
        }
        if away.is_empty() || !hit.site.shape.returns {
            return;
        }
        // Calls from deeper frames that are still away were left by an exception or a jump.
        while away
            .pop_if(|call| is_below(call.frame, hit.frame))
            .is_some()
        {}
        let resumes = || {
            hit.site
                .firings
                .iter()
                .filter(|firing| matches!(firing.tag.role, Role::Resume(_)))
        };
        while let Some(firing) = away
            .last()
            .filter(|call| call.frame == hit.frame)
            .and_then(|call| resumes().find(|it| it.ends(call)))
        {
            let saved = away.pop().map(|call| call.saved).unwrap_or_default();
            if !self.runner.is_over() {
                self.runner.fire(
                    &self.handlers[firing.tag.handler],
                    &Event {
                        saved: &saved,
                        ..event(&firing.probe)
                    },
                );
            }
        }
    }
}

/// Frame addresses are the low halves of real ones, and are compared by their difference.
fn is_below(frame: u32, other: u32) -> bool {
    (frame.wrapping_sub(other) as i32) < 0
}

impl Firing {
    #[inline]
    fn applies(&self, handler: &Handler, hit: &Hit, process: &Process) -> bool {
        let is_quiet = hit
            .previous
            .is_some_and(|previous| self.quiet_after.contains(&previous));
        // A forked child has its parent's sites.
        let is_another = handler.found().is_some_and(
            |it| matches!(it.point.process, ProcessSpec::Pid(pid) if pid != process.pid),
        );
        let has_caller = |(slot, detail): &(usize, Arc<Detail>)| {
            is_called_from(hit, *slot, detail, process) == Some(true)
        };
        !is_quiet && !is_another && self.caller.as_ref().is_none_or(has_caller)
    }

    fn ends(&self, call: &Away) -> bool {
        (call.handler, call.function) == (self.tag.handler, self.function)
    }
}

fn is_called_from(hit: &Hit, slot: usize, detail: &Detail, process: &Process) -> Option<bool> {
    let (
        Detail::Callee {
            return_addresses, ..
        },
        [_, word],
    ) = (detail, hit.slots.get(slot)?)
    else {
        return None;
    };
    Some(
        return_addresses
            .binary_search(&RuntimeAddr(*word).linked(process.space.bias(&hit.site.module)?))
            .is_ok(),
    )
}
