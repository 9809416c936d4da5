//! From hits to events: the path that every probed statement takes.

use super::Session;
use super::sites::{Firing, Site};
use super::tasks::{FrameData, Task};
use crate::code::RuntimeAddr;
use crate::dwarf::Detail;
use crate::matcher::ProcessSpec;
use crate::script::event::{Event, Process};
use crate::trace::raw::{Batch, Record, SiteId, TaskId};
use crate::vars::{Machine, capture};

struct Hit<'a> {
    site: &'a Site,
    slots: &'a [&'a [u64]],
    /// The last watched site in the same frame.
    previous: Option<SiteId>,
    thread: Option<&'a dyn Machine>,
}

impl Session<'_> {
    pub(super) fn take_hits(&mut self, id: TaskId, mut batch: Batch<'_>, thread: Option<&dyn Machine>) {
        // The task leaves its table for the batch, so that handlers and timers can have the rest of the session.
        let Some(mut task) = self.tasks.threads.remove(&id) else { return };
        let mut slots = Vec::new();
        let mut is_intact = true;
        for record in &mut batch {
            match record {
                _ if self.runner.is_over() => {}
                Record::Stamp { nanos } => {
                    task.nanos = nanos;
                    self.pass_time(nanos);
                }
                Record::Hit { site: id, frame, capture } => match self.sites.get(id) {
                    Some(site) => {
                        slots.clear();
                        slots.extend(capture::slots(capture));
                        let previous = task.frames.step(id, site.shape, frame).previous;
                        self.take_hit(&mut task, &Hit { site: &site, slots: &slots, previous, thread });
                    }
                    None => is_intact = false,
                },
            }
        }
        if !is_intact || !batch.words.is_empty() {
            self.warn(format!("events were lost: process {} has written over their buffer", task.pid));
        }
        self.tasks.threads.insert(id, task);
    }

    #[inline]
    fn take_hit(&mut self, task: &mut Task, hit: &Hit) {
        let Hit { site, slots, thread, .. } = *hit;
        let (Some(process), Some(frame)) = (self.tasks.processes.get(&task.pid), task.frames.data_mut()) else {
            return;
        };
        if let Some(index) = site.entry_slot {
            frame.entry_slot = slots.get(index).map(|&slot| slot.into());
        }
        for firing in site.firings.iter().filter(|firing| firing.applies(hit, process)) {
            let (index, handler) = (firing.tag.handler, &self.handlers[firing.tag.handler]);
            // A forked child has its parent's sites.
            let is_another =
                handler.found().is_some_and(|it| matches!(it.point.process, ProcessSpec::Pid(pid) if pid != task.pid));
            if is_another || self.runner.is_over() {
                continue;
            }
            let FrameData { entry_slot, saved } = &mut *frame;
            let event = Event {
                site: Some((&site.module, site.addr)),
                slots,
                entry_slot: entry_slot.as_deref(),
                thread,
                ..Event::new(
                    task.nanos,
                    (task.tid, &task.name),
                    process,
                    &firing.probe,
                    self.sites.binder.planner.types(),
                )
            };
            if firing.tag.at_entry {
                saved.retain(|(owner, _)| *owner != index);
                saved.push((index, self.runner.save(handler, &event)));
            } else if handler.entry.roots.is_empty() {
                self.runner.fire(handler, &event);
            } else if let Some((_, saved)) = saved.iter().find(|(owner, _)| *owner == index) {
                self.runner.fire(handler, &Event { saved, ..event });
            } else {
                self.unpaired_returns += 1;
            }
        }
    }
}

impl Firing {
    #[inline]
    fn applies(&self, hit: &Hit, process: &Process) -> bool {
        let is_quiet = hit.previous.is_some_and(|previous| self.quiet_after.contains(&previous));
        !is_quiet
            && self
                .caller
                .as_ref()
                .is_none_or(|(slot, detail)| is_called_from(hit, *slot, detail, process) == Some(true))
    }
}

fn is_called_from(hit: &Hit, slot: usize, detail: &Detail, process: &Process) -> Option<bool> {
    let (Detail::Callee { return_addresses, .. }, [_, word]) = (detail, hit.slots.get(slot)?) else { return None };
    Some(return_addresses.binary_search(&RuntimeAddr(*word).linked(process.space.bias(&hit.site.module)?)).is_ok())
}
