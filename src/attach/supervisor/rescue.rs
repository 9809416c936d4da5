//! Letting the target go when the supervisor cannot do it in the usual way.
//!
//! That is so after a panic, in the handler of a fatal signal such as the abort after a failed
//! allocation, and when some thread will not stop. The supervisor's own state may then be half
//! changed or out of reach. So this needs only a list of threads with their spaces, and asks the
//! kernel what each is doing. Our mappings stay behind in the target, unused.

use super::space::SharedSpace;
use crate::arch::{self, Registers};
use crate::attach::engine::patcher::Patcher;
use crate::attach::sys::ptrace::{self, Resume, SignalInfo};
use crate::attach::target::restart::hide_interruption;
use crate::base::exit::OUR_FAILURE;
use crate::base::remark;
use crate::trace::context::signal_name;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// How long the threads of one space get to stop. One that has not by then sleeps in the kernel.
const PATIENCE: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(1);

/// A thread whose trap is being served, and the address of that trap. The kernel can no longer tell
/// us, since we may have moved the thread, or made it run calls.
#[derive(Clone, Copy)]
pub struct TrapInHand {
    pub tid: i32,
    pub pc: u64,
}

thread_local! {
    static SPACES: RefCell<BTreeMap<i32, SharedSpace>> = const { RefCell::new(BTreeMap::new()) };
    static TRAP_IN_HAND: Cell<Option<TrapInHand>> = const { Cell::new(None) };
}

/// Notes that a thread runs in a space that we may change.
pub fn register(tid: i32, space: &SharedSpace) {
    SPACES.with_borrow_mut(|spaces| spaces.insert(tid, space.clone()));
}

pub fn unregister(tid: i32) {
    SPACES.with_borrow_mut(|spaces| spaces.remove(&tid));
}

pub fn set_trap_in_hand(trap: Option<TrapInHand>) {
    TRAP_IN_HAND.set(trap);
}

/// Whether exactly these threads are registered.
pub fn has_exactly(mut tids: Vec<i32>) -> bool {
    tids.sort_unstable();
    SPACES.with_borrow(|spaces| spaces.keys().eq(&tids))
}

/// Lets go of everything, for a process that is about to die of `signal`. Returns its exit status.
pub fn before_dying(signal: i32) -> u8 {
    let released = release_all();
    if !released.is_empty() {
        let cause = match signal {
            libc::SIGABRT => "ran out of memory, or aborted".to_owned(),
            _ => format!("was hit by {}", signal_name(signal)),
        };
        remark(format_args!(
            "the tracing process {cause}; the target was let go, and the trace is cut short"
        ));
    }
    OUR_FAILURE
}

/// Lets go of every space. Returns the ids of their threads.
pub fn release_all() -> Vec<i32> {
    let spaces = SPACES.with(|spaces| match spaces.try_borrow_mut() {
        Ok(mut spaces) => std::mem::take(&mut *spaces),
        Err(_) => BTreeMap::new(),
    });
    let mut by_space: BTreeMap<_, (SharedSpace, Vec<i32>)> = BTreeMap::new();
    for (&tid, space) in &spaces {
        let entry = by_space.entry(Rc::as_ptr(space));
        entry.or_insert((space.clone(), Vec::new())).1.push(tid);
    }
    for (space, tids) in by_space.into_values() {
        release(&space, &tids);
    }
    spaces.into_keys().collect()
}

/// Restores a space and lets its threads go, whatever they are doing.
pub fn release(space: &SharedSpace, tids: &[i32]) {
    let restored = match space.try_borrow() {
        Ok(space) => release_threads(&space.patcher, tids),
        Err(_) => Err(std::io::Error::other(
            "we were in the middle of changing it",
        )),
    };
    if let (Err(error), Some(tid)) = (restored, tids.first()) {
        remark(format_args!(
            "the code of process {tid} could not be put back: {error}; restart it"
        ));
    }
}

/// A thread that is out of our code, and the signal that it must still get, or 0.
struct ReadyThread {
    tid: i32,
    signal: i32,
}

fn release_threads(patcher: &Patcher, tids: &[i32]) -> std::io::Result<()> {
    let mut waiting = tids.to_vec();
    // It fails only for a thread that is gone.
    waiting.retain(|&tid| ptrace::interrupt(tid).is_ok());
    let mut ready = Vec::new();
    let start = Instant::now();
    while !waiting.is_empty() && start.elapsed() < PATIENCE {
        for tid in std::mem::take(&mut waiting) {
            // The requests succeed only while the thread is stopped.
            let Ok(info) = ptrace::signal_info(tid) else {
                waiting.push(tid);
                continue;
            };
            if let Some(child) = new_child(tid, &info)
                && !tids.contains(&child)
            {
                if event_of(&info) == Some(libc::PTRACE_EVENT_FORK) {
                    // It fails if the child is gone, or was let go with a space of its own.
                    let _ = release_child(patcher, child);
                } else {
                    waiting.push(child);
                }
            }
            match prepare(patcher, tid, &info) {
                Some(signal) => ready.push(ReadyThread { tid, signal }),
                None => waiting.push(tid),
            }
        }
        std::thread::sleep(POLL);
    }
    let Some(first) = ready.first() else {
        // All are dying, or sleep in the kernel.
        let _ = patcher.restore();
        return Ok(());
    };
    patcher.memory.use_thread(first.tid);
    let restored = patcher.restore();
    for thread in ready {
        let _ = ptrace::resume(thread.tid, Resume::Detach, thread.signal);
    }
    restored
}

/// The event at which a thread has stopped, if it is at one.
fn event_of(info: &SignalInfo) -> Option<i32> {
    let is_event = info.code > 0xff && info.code & 0xff == info.number;
    if is_event { Some(info.code >> 8) } else { None }
}

/// The thread or process that a stopped thread has just made.
fn new_child(tid: i32, info: &SignalInfo) -> Option<i32> {
    match event_of(info)? {
        libc::PTRACE_EVENT_FORK | libc::PTRACE_EVENT_VFORK | libc::PTRACE_EVENT_CLONE => {
            Some(ptrace::event_message(tid).ok()? as i32)
        }
        _ => None,
    }
}

/// Restores a forked child that the supervisor has not met, and which has a copy of our patches.
fn release_child(parent: &Patcher, child: i32) -> std::io::Result<()> {
    ptrace::interrupt(child)?;
    release_threads(&parent.forked(child)?, &[child])
}

/// Takes a stopped thread out of our code. Returns the signal that it must get when it is let go, or
/// `None` if it has to stop once more.
fn prepare(patcher: &Patcher, tid: i32, info: &SignalInfo) -> Option<i32> {
    if event_of(info) == Some(libc::PTRACE_EVENT_EXEC) {
        return Some(0);
    }
    let mut registers = ptrace::registers(tid).ok()?;
    // Older kernels know no such request.
    let selector = ptrace::dispatch_selector(tid).unwrap_or(None);
    let has_own_dispatch = selector.is_some_and(|addr| !patcher.copies.has_selector_at(addr));
    if selector.is_some() && !has_own_dispatch {
        ptrace::set_dispatch_selector(tid, None).ok()?;
    }
    let signal = match TRAP_IN_HAND.get() {
        Some(trap) if trap.tid == tid => {
            registers.set_pc(trap.pc);
            0
        }
        _ if event_of(info).is_some() && ptrace::has_pending_fault(tid) => {
            // The fault may be a trap of ours, and is reported before any instruction runs.
            ptrace::resume(tid, Resume::Run, 0).ok()?;
            return None;
        }
        _ if info.is_dispatched_call() && !has_own_dispatch => {
            registers.repeat_dispatched_call();
            0
        }
        _ => program_signal(patcher, info, &mut registers),
    };
    patcher.roll_back_for_good(&mut registers);
    ptrace::set_registers(tid, &registers).ok()?;
    hide_interruption(tid, &mut registers).ok()?;
    Some(signal)
}

/// The program's own signal for which a thread has stopped, or 0. If it ran into a trap of ours, its
/// pc is set back to that.
fn program_signal(patcher: &Patcher, info: &SignalInfo, registers: &mut Registers) -> i32 {
    if event_of(info).is_some() {
        return 0;
    }
    if info.number == libc::SIGTRAP && info.code == arch::TRAP_SIGNAL_CODE {
        let trap = arch::trap_before(registers.pc());
        if !patcher.has_trap_at(trap) {
            return libc::SIGTRAP;
        }
        registers.set_pc(trap);
        return 0;
    }
    // A system-call stop, or the end of a single step.
    let is_report = info.number == libc::SIGTRAP && info.code > 0;
    if is_report || (info.is_fault() && patcher.is_stub(registers.pc())) {
        return 0;
    }
    info.number
}
