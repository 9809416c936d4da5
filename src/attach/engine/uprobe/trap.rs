//! A trap: one uprobe, and what is done when a thread comes to it.

use super::record::RecordKind;
use super::scratch::HIT_OVERHEAD_BYTES;
use crate::base::LinkAddr;
use crate::dwarf::CfaRule;
use crate::probe::Armed;
use crate::vars::plan::Plan;
use std::sync::Arc;

pub struct UprobeTrap {
    pub addr: LinkAddr,
    /// In firing order.
    pub actions: Vec<TrapAction>,
}

pub enum TrapAction {
    Capture(PlannedSite),
    Hook(ReaderHook),
}

/// A place where a thread waits until the reader has looked at its process.
#[derive(Clone, Copy, PartialEq)]
pub struct ReaderHook {
    pub addr: LinkAddr,
    /// What its record tells the reader.
    pub kind: RecordKind,
}

pub struct PlannedSite {
    pub armed: Armed,
    pub plan: Arc<Plan>,
    pub frame: CfaRule,
}

impl UprobeTrap {
    pub fn sites(&self) -> Vec<Armed> {
        self.actions.iter().filter_map(TrapAction::site).collect()
    }

    pub fn semaphore(&self) -> Option<LinkAddr> {
        self.actions
            .iter()
            .find_map(|action| action.site()?.semaphore)
    }
}

impl TrapAction {
    /// Where it was asked for. Its trap may stand elsewhere.
    pub fn addr(&self) -> LinkAddr {
        match self {
            TrapAction::Capture(site) => site.armed.addr,
            TrapAction::Hook(hook) => hook.addr,
        }
    }

    pub fn site(&self) -> Option<Armed> {
        match self {
            TrapAction::Capture(site) => Some(site.armed),
            TrapAction::Hook(_) => None,
        }
    }

    /// The most that it adds to a record.
    pub fn max_bytes(&self) -> usize {
        match self {
            TrapAction::Capture(site) => site.plan.max_bytes().saturating_add(HIT_OVERHEAD_BYTES),
            TrapAction::Hook(_) => 0,
        }
    }
}
