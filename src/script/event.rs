//! What a handler can learn of the event that it runs for.

use super::bind::{Bound, Scene};
use super::diagnostic::Diagnostic;
use super::program::SyscallField;
use super::value::{Text, Value};
use crate::arch::Reg;
use crate::base::{LinkAddr, LoadBias, RuntimeAddr};
use crate::dwarf::{Module, Stack};
use crate::probe::Syscall;
use crate::trace::context::Context;
use crate::vars::{Captured, Machine, Types};
use std::{ops::Range, rc::Rc, sync::Arc};

#[derive(Clone, Copy)]
pub struct Event<'a> {
    /// Since tracing began.
    pub nanos: u64,
    pub tid: i32,
    pub execname: &'a Text,
    /// In `begin`, `end` and timers it is our own.
    pub process: &'a Process,
    /// The modules by which addresses are named. Where no traced process is at hand, those of the first one.
    pub space: &'a Space,
    pub probe: &'a Probe,
    pub site: Option<(&'a Module, LinkAddr)>,
    /// The slots that the site's plan captured.
    pub slots: &'a [&'a [u64]],
    pub entry_slot: Option<&'a [u64]>,
    /// What the handler's entry routine gave for this frame.
    pub saved: &'a [Result<Value, Diagnostic>],
    /// It is set while the thread waits.
    pub thread: Option<&'a dyn Machine>,
    pub syscall: Option<&'a Syscall>,
    pub types: &'a Types,
}

/// A handler as it is at one place, or at none.
pub struct Probe {
    pub pp: Text,
    pub pn: Text,
    pub function: Text,
    pub is_return: bool,
    /// One for each read of the routine.
    pub reads: Vec<Bound>,
}

#[derive(Clone, Default)]
pub struct Process {
    pub pid: i32,
    pub parent: Option<i32>,
    /// As it was at the exec, or when we attached.
    pub context: Rc<Context>,
    pub space: Space,
}

/// The modules that a process has mapped.
#[derive(Clone, Default)]
pub struct Space(pub Vec<Mapped>);

#[derive(Clone)]
pub struct Mapped {
    pub path: String,
    pub range: Range<u64>,
    pub bias: LoadBias,
    /// `None` if the file could not be read.
    pub module: Option<Arc<Module>>,
}

impl Space {
    pub fn at(&self, addr: u64) -> Option<&Mapped> {
        self.0.iter().find(|mapped| mapped.range.contains(&addr))
    }

    pub fn locate(&self, addr: u64) -> Option<(&Module, LinkAddr)> {
        let mapped = self.at(addr)?;
        Some((
            mapped.module.as_deref()?,
            RuntimeAddr(addr).linked(mapped.bias),
        ))
    }

    pub fn bias(&self, module: &Module) -> Option<LoadBias> {
        let path = module.path().to_string_lossy();
        self.0
            .iter()
            .find(|mapped| mapped.path == path)
            .map(|mapped| mapped.bias)
    }
}

impl<'a> Event<'a> {
    /// One at no site, and with no waiting thread.
    #[inline]
    pub fn new(
        nanos: u64,
        (tid, execname): (i32, &'a Text),
        process: &'a Process,
        probe: &'a Probe,
        types: &'a Types,
    ) -> Self {
        Event {
            nanos,
            tid,
            execname,
            process,
            space: &process.space,
            probe,
            site: None,
            slots: &[],
            entry_slot: None,
            saved: &[],
            thread: None,
            syscall: None,
            types,
        }
    }

    /// `inputs` are the operands of the node that reads.
    pub fn read(&self, index: usize, inputs: &[Value]) -> Result<Value, String> {
        let scene = Scene {
            captured: self,
            types: self.types,
            thread: self.thread,
            space: self.space,
        };
        self.probe.reads[index].read(&scene, inputs)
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

    pub fn pc(&self) -> Option<u64> {
        match self.site {
            Some((module, addr)) => Some(addr.loaded_at(self.space.bias(module)?).0),
            None => Some(self.thread?.register(Reg::PC)),
        }
    }
}

/// A waiting thread, for the unwinder.
pub struct Waiting<'a>(pub &'a dyn Machine, pub &'a Space);

impl Stack for Waiting<'_> {
    fn register(&self, reg: Reg) -> Option<u64> {
        Some(self.0.register(reg))
    }

    fn word(&self, addr: u64) -> Option<u64> {
        self.0.read_word(addr)
    }

    fn module(&self, addr: RuntimeAddr) -> Option<(Arc<Module>, LoadBias)> {
        self.1
            .at(addr.0)
            .and_then(|mapped| Some((mapped.module.clone()?, mapped.bias)))
    }
}

impl Captured for Event<'_> {
    fn slot(&self, index: usize) -> &[u64] {
        self.slots.get(index).copied().unwrap_or_default()
    }

    fn entry_slot(&self) -> Option<&[u64]> {
        self.entry_slot
    }

    fn symbol(&self, addr: u64) -> Option<(&str, u64)> {
        let (module, addr) = self.space.locate(addr)?;
        module
            .symbol_at(addr)
            .map(|symbol| (symbol.name.as_str(), addr.0 - symbol.addr.0))
    }
}
