//! What a handler can learn of the event that it runs for.

use super::bound::{BoundRead, ReadContext};
use super::diagnostic::Diagnostic;
use super::process::{ModuleMap, ScriptProcess};
use super::value::{ScriptValue, Text};
use crate::arch::Reg;
use crate::base::LinkAddr;
use crate::dwarf::{Mark, Module};
use crate::probe::{KernelEvent, Syscall};
use crate::vars::{Captured, Machine, Types};
use std::sync::Arc;

pub const NOT_COPIED: &str = "it was not copied when the probe fired, since the address does not follow from the probe's arguments alone";

/// What `@entry(..)` computed at a call. An error is raised only if the value is used.
pub type SavedValue = Result<ScriptValue, Diagnostic>;

#[derive(Clone, Copy)]
pub struct ProbeEvent<'a> {
    /// Since tracing began.
    pub nanos: u64,
    pub tid: i32,
    pub execname: &'a Text,
    /// In `begin`, `end` and timers it is our own.
    pub process: &'a ScriptProcess,
    /// The modules by which addresses are named. Where the event belongs to no traced process,
    /// they are those of the first one.
    pub modules: &'a ModuleMap,
    pub probe: &'a BoundProbe,
    pub site: Option<(&'a Module, LinkAddr)>,
    /// The slots that the site's plan captured.
    pub slots: &'a [&'a [u64]],
    /// The registers that were captured at the entry of this frame.
    pub entry_slot: Option<&'a [u64]>,
    /// What the handler's entry routine gave for this frame.
    pub saved: &'a [SavedValue],
    /// It is set while the thread is stopped.
    pub thread: Option<&'a dyn Machine>,
    pub syscall: Option<&'a Syscall>,
    /// What `Operation::Argument` gives.
    pub arguments: &'a [u64],
    /// It is set if the kernel has served the probe, and has the memory that was copied then.
    pub kernel: Option<&'a KernelEvent<'a>>,
    /// How many events it stands for. It is 1 unless the kernel has only counted them.
    pub repeats: i64,
    pub types: &'a Types,
}

/// A handler as it is at one place, or at none.
pub struct BoundProbe {
    /// What the built-ins `pp()`, `pn()` and `ppfunc()` give.
    pub pp: Text,
    pub pn: Text,
    pub function: Text,
    pub is_return: bool,
    /// The static probe that it is at.
    pub mark: Option<Arc<Mark>>,
    /// One for each read of the routine.
    pub reads: Vec<BoundRead>,
}

/// A variable of a `process.syscall` probe.
#[derive(Clone, Copy)]
pub enum SyscallField {
    Number,
    /// Counted from 0.
    Argument(usize),
    Result,
}

impl<'a> ProbeEvent<'a> {
    /// An event at no site, and with no stopped thread.
    #[inline]
    pub fn new(
        nanos: u64,
        tid: i32,
        execname: &'a Text,
        process: &'a ScriptProcess,
        probe: &'a BoundProbe,
        types: &'a Types,
    ) -> Self {
        ProbeEvent {
            nanos,
            tid,
            execname,
            process,
            modules: &process.modules,
            probe,
            site: None,
            slots: &[],
            entry_slot: None,
            saved: &[],
            thread: None,
            syscall: None,
            arguments: &[],
            kernel: None,
            repeats: 1,
            types,
        }
    }

    /// The value of one of the routine's reads. `inputs` are the operands of the node that reads.
    pub fn read(&self, index: usize, inputs: &[ScriptValue]) -> Result<ScriptValue, String> {
        let context = ReadContext {
            captured: self,
            types: self.types,
            thread: self
                .thread
                .or(self.kernel.map(|kernel| kernel as &dyn Machine)),
            modules: self.modules,
        };
        let result = self.probe.reads[index].read(&context, inputs);
        result.map_err(|why| match self.why_not_copied(inputs) {
            Some(reason) => format!("{why}: {reason}"),
            None => why,
        })
    }

    /// Why the kernel has not copied the process's memory at the address that is the first input.
    fn why_not_copied(&self, inputs: &[ScriptValue]) -> Option<&'static str> {
        let kernel = self.kernel?;
        let &ScriptValue::Long(addr) = inputs.first()? else {
            return None;
        };
        if (addr as u64) < crate::arch::PAGE_BYTES {
            return None;
        }
        if kernel.has_failed_at(addr as u64) {
            return Some(
                "the page is not mapped, or not resident, and the kernel cannot wait for it here",
            );
        }
        Some(NOT_COPIED)
    }

    pub fn syscall_field(&self, field: SyscallField) -> u64 {
        let call = self
            .syscall
            .expect("only a system call's handler has its fields");
        match field {
            SyscallField::Number => call.number,
            SyscallField::Argument(index) => call.arguments[index],
            SyscallField::Result => call.result.unwrap_or(0) as u64,
        }
    }

    /// The address at which the probe fired, if it fired in a traced thread.
    pub fn pc(&self) -> Option<u64> {
        match self.site {
            Some((module, addr)) => Some(addr.loaded_at(self.modules.bias(module)?).0),
            None => Some(self.thread?.register(Reg::PC)),
        }
    }
}

impl Captured for ProbeEvent<'_> {
    fn slot(&self, index: usize) -> &[u64] {
        self.slots.get(index).copied().unwrap_or_default()
    }

    fn entry_slot(&self) -> Option<&[u64]> {
        self.entry_slot
    }

    fn symbol(&self, addr: u64) -> Option<(&str, u64)> {
        let (module, addr) = self.modules.locate(addr)?;
        let symbol = module.symbol_at(addr)?;
        Some((symbol.name.as_str(), addr.0 - symbol.addr.0))
    }
}
