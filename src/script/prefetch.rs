//! Foresees what handlers will read at an event of the kernel, so that it can be copied then.
//!
//! This runs a handler abstractly. For each variable it keeps the expressions over the event's
//! arguments that the variable *may* equal, and each read adds all the addresses that it may have.
//! A guess costs nothing but time, since the handler later looks its copies up by their addresses.
//! So this can follow a value through a branch, a global or `self->`, where the splitter, which must
//! be certain, has to give up.
//!
//! The handlers of one event are run in their order, with the globals carried along. So are those of
//! a system call's entry and then its return, which has the same arguments.

use super::builtins::{Builtin, BuiltinNeeds, KernelUse};
use super::capture::BuiltinCapture;
use super::diagnostic::Span;
use super::dtrace::OwnMemory;
use super::event::SyscallField;
use super::limits::ScriptLimits;
use super::operator::BinaryOperator;
use super::program::{
    GlobalVariable, HandlerRoutine, Node, Operation, ProbeHandler, StopReason, Storage,
};
use super::value::ScriptValue;
use crate::arch::Reg;
use crate::probe::{AddressSpace, KernelRead, KernelValue, MAX_KERNEL_VALUE_DEPTH, SYSCALL_RESULT};
use crate::vars::plan::Arithmetic;
use rustc_hash::FxHashMap;
use std::rc::Rc;

/// How many expressions are kept for one value. Each doubles the reads that depend on it.
const MAX_GUESSES: usize = 4;

/// The operations in one expression. `x = x + x`, repeated, would double them every time.
const MAX_OPERATIONS: usize = 128;

/// How deep calls of the script's functions are followed, and how many nodes are visited for one
/// handler. A few functions that each call the next twice would have exponentially many.
const MAX_CALL_DEPTH: usize = 8;
const MAX_STEPS: usize = 1 << 16;

/// How many variables are copied, over all branches. Past that a branch counts as taken, since
/// thousands of variables and of branches would take time that grows with their product.
const MAX_COPIED_VARIABLES: usize = 1 << 22;

/// How deep the walk may recurse, through all calls, on our own stack.
const MAX_HEIGHT: usize = 1024;

#[derive(Clone, PartialEq)]
struct Guess {
    value: Rc<KernelValue>,
    /// It is the address of a `copyin` of what the process has at `value`.
    is_copy: bool,
    operations: usize,
    depth: usize,
}

type Guesses = Vec<Guess>;

fn leaf(value: KernelValue) -> Guesses {
    vec![Guess {
        value: Rc::new(value),
        is_copy: false,
        operations: 1,
        depth: 1,
    }]
}

/// Adds the guesses of `more` that are new, while there is room.
fn unite(guesses: &mut Guesses, more: Guesses) {
    for guess in more {
        if guesses.len() < MAX_GUESSES && !guesses.contains(&guess) {
            guesses.push(guess);
        }
    }
}

impl Guess {
    fn number(&self) -> Option<u64> {
        match *self.value {
            KernelValue::Const(number) => Some(number),
            _ => None,
        }
    }

    fn is_small(&self) -> bool {
        self.operations <= MAX_OPERATIONS && self.depth <= MAX_KERNEL_VALUE_DEPTH
    }
}

fn compute(op: Arithmetic, lefts: &Guesses, rights: &Guesses) -> Guesses {
    let mut results = Guesses::new();
    for left in lefts {
        for right in rights {
            let value = match (left.number(), right.number()) {
                (Some(left), Some(right)) => KernelValue::Const(op.apply(left, right)),
                _ => KernelValue::Compute(op, left.value.clone(), right.value.clone()),
            };
            let result = Guess {
                value: Rc::new(value),
                is_copy: left.is_copy || right.is_copy,
                operations: left.operations + right.operations + 1,
                depth: left.depth.max(right.depth) + 1,
            };
            if result.is_small() {
                unite(&mut results, vec![result]);
            }
        }
    }
    results
}

#[derive(Clone, Default)]
struct Variables {
    locals: Vec<Guesses>,
    /// An array counts as one variable that may have any of its elements' values.
    globals: FxHashMap<usize, Guesses>,
}

impl Variables {
    fn unite(&mut self, other: Variables) {
        for (local, more) in self.locals.iter_mut().zip(other.locals) {
            unite(local, more);
        }
        for (global, more) in other.globals {
            unite(self.globals.entry(global).or_default(), more);
        }
    }
}

/// What some handlers need of their event.
#[derive(Default)]
pub struct EventNeeds {
    pub reads: Vec<KernelRead>,
    pub credentials: bool,
    pub command_line: bool,
    pub stack: bool,
    /// A handler reads the kernel, and so cannot be served by ptrace.
    pub reads_kernel: bool,
    pub reads_process: bool,
    /// A handler needs the thread itself, and so can only be served by ptrace.
    pub stops: Option<StopReason>,
}

pub struct Prefetcher<'a> {
    declared: &'a [GlobalVariable],
    limits: ScriptLimits,
    /// How many arguments the event has.
    pub arguments: usize,
    pub needs: EventNeeds,
    variables: Variables,
    /// What the running function may return, and what the handler's entry routine gave.
    returned: Guesses,
    saved: Vec<Guesses>,
    call_depth: usize,
    height: usize,
    steps: usize,
    copied_variables: usize,
}

impl<'a> Prefetcher<'a> {
    pub fn new(declared: &'a [GlobalVariable], limits: ScriptLimits) -> Prefetcher<'a> {
        Prefetcher {
            declared,
            limits,
            arguments: 0,
            needs: EventNeeds::default(),
            variables: Variables::default(),
            returned: Vec::new(),
            saved: Vec::new(),
            call_depth: 0,
            height: 0,
            steps: 0,
            copied_variables: 0,
        }
    }

    /// Runs what a `.return` handler does at the call, and gives what it saves.
    pub fn run_entry(&mut self, handler: &ProbeHandler) -> SavedGuesses {
        self.steps = 0;
        let routine = &handler.entry;
        SavedGuesses(
            routine
                .roots
                .iter()
                .map(|&root| self.call(routine, root, Vec::new()))
                .collect(),
        )
    }

    pub fn run_body(&mut self, handler: &ProbeHandler, saved: SavedGuesses) {
        self.steps = 0;
        self.saved = saved.0;
        self.call(&handler.body, handler.body.roots[0], Vec::new());
    }

    fn call(
        &mut self,
        routine: &HandlerRoutine,
        function: usize,
        mut arguments: Vec<Guesses>,
    ) -> Guesses {
        if self.call_depth > MAX_CALL_DEPTH {
            return Guesses::new();
        }
        let function = &routine.functions[function];
        let passed = arguments.clone();
        arguments.resize(function.locals.len(), Guesses::new());
        let outer_locals = std::mem::replace(&mut self.variables.locals, arguments);
        let outer_returned = std::mem::take(&mut self.returned);
        self.call_depth += 1;
        self.walk(routine, &function.body);
        if let Some(successor) = function.successor {
            let more = self.call(routine, successor, passed);
            unite(&mut self.returned, more);
        }
        self.call_depth -= 1;
        self.variables.locals = outer_locals;
        std::mem::replace(&mut self.returned, outer_returned)
    }

    fn walk(&mut self, routine: &HandlerRoutine, node: &Node) -> Guesses {
        self.steps += 1;
        if self.height >= MAX_HEIGHT || self.steps > MAX_STEPS && self.call_depth > 1 {
            return Guesses::new();
        }
        self.height += 1;
        let guesses = match node.op {
            Operation::If => self.branch(routine, &node.operands),
            Operation::And
            | Operation::Or
            | Operation::Loop
            | Operation::Foreach(_)
            | Operation::Try { .. } => {
                for operand in &node.operands {
                    self.perhaps(routine, operand);
                }
                Guesses::new()
            }
            _ => {
                let operands = node
                    .operands
                    .iter()
                    .map(|operand| self.walk(routine, operand))
                    .collect();
                self.apply(routine, node, operands)
            }
        };
        self.height -= 1;
        guesses
    }

    /// Walks a node that may not run.
    fn perhaps(&mut self, routine: &HandlerRoutine, node: &Node) -> Guesses {
        self.copied_variables += self.variables.locals.len() + self.variables.globals.len();
        if self.copied_variables > MAX_COPIED_VARIABLES {
            return self.walk(routine, node);
        }
        let before = self.variables.clone();
        let guesses = self.walk(routine, node);
        self.variables.unite(before);
        guesses
    }

    fn branch(&mut self, routine: &HandlerRoutine, mut operands: &[Node]) -> Guesses {
        let mut guesses = Guesses::new();
        while let [test, then, rest @ ..] = operands {
            self.walk(routine, test);
            if test.number() != Some(0) {
                let more = self.perhaps(routine, then);
                unite(&mut guesses, more);
            }
            operands = rest;
        }
        let more = self.perhaps(routine, &operands[0]);
        unite(&mut guesses, more);
        guesses
    }

    fn argument(&self, index: usize) -> Guesses {
        if index < self.arguments {
            leaf(KernelValue::Argument(index))
        } else {
            Guesses::new()
        }
    }

    fn apply(
        &mut self,
        routine: &HandlerRoutine,
        node: &Node,
        mut operands: Vec<Guesses>,
    ) -> Guesses {
        match node.op {
            Operation::Const(ScriptValue::Long(number)) => leaf(KernelValue::Const(number as u64)),
            Operation::Argument(index) | Operation::Syscall(SyscallField::Argument(index)) => {
                self.argument(index)
            }
            Operation::Syscall(SyscallField::Result) => self.argument(SYSCALL_RESULT),
            Operation::Saved(index) => self.saved.get(index).cloned().unwrap_or_default(),
            Operation::Load(storage) => self.load(storage),
            Operation::Store(storage, op) => {
                let mut value = operands.swap_remove(0);
                if let Some(op) = op {
                    value = binary(op, &self.load(storage), &value);
                }
                self.store(storage, value.clone());
                value
            }
            Operation::Increment {
                slot,
                by,
                yields_old,
            } => {
                let old = self.load(slot);
                let new = compute(Arithmetic::Add, &old, &leaf(KernelValue::Const(by as u64)));
                self.store(slot, new.clone());
                if yields_old { old } else { new }
            }
            Operation::Binary(op) => binary(op, &operands[0], &operands[1]),
            Operation::Sequence => operands.pop().unwrap_or_default(),
            Operation::Return => {
                unite(&mut self.returned, operands.pop().unwrap_or_default());
                Guesses::new()
            }
            Operation::Call(function) => self.call(routine, function, operands),
            Operation::Builtin { builtin, .. } => self.builtin(builtin, node, operands),
            Operation::Read(_) => {
                self.require_stop(node.span, "it reads the process by its debug info");
                Guesses::new()
            }
            _ => Guesses::new(),
        }
    }

    fn load(&self, storage: Storage) -> Guesses {
        match storage {
            Storage::Local(index) => self.variables.locals[index].clone(),
            Storage::Global(index) | Storage::Element(index) => match &self.declared[index] {
                GlobalVariable {
                    is_written: false,
                    initial: ScriptValue::Long(number),
                    ..
                } => leaf(KernelValue::Const(*number as u64)),
                _ => self
                    .variables
                    .globals
                    .get(&index)
                    .cloned()
                    .unwrap_or_default(),
            },
        }
    }

    fn store(&mut self, storage: Storage, mut value: Guesses) {
        match storage {
            Storage::Local(index) => self.variables.locals[index] = value,
            Storage::Global(index) => _ = self.variables.globals.insert(index, value),
            Storage::Element(index) => {
                unite(&mut value, self.load(storage));
                self.variables.globals.insert(index, value);
            }
        }
    }

    fn require_stop(&mut self, span: Span, why: &'static str) {
        self.needs.stops.get_or_insert(StopReason { span, why });
    }

    fn builtin(&mut self, builtin: &Builtin, node: &Node, mut operands: Vec<Guesses>) -> Guesses {
        let (space, what) = match builtin.needs {
            BuiltinNeeds::Kernel(what) => (AddressSpace::Kernel, what),
            BuiltinNeeds::Capture(BuiltinCapture::Number { size, signed }) => {
                (AddressSpace::User, KernelUse::Number { size, signed })
            }
            BuiltinNeeds::Capture(BuiltinCapture::Text { bounded }) => {
                (AddressSpace::User, KernelUse::Text { bounded })
            }
            BuiltinNeeds::Capture(BuiltinCapture::Bytes) => {
                (AddressSpace::User, KernelUse::Bytes { len_argument: 1 })
            }
            BuiltinNeeds::Capture(BuiltinCapture::Register(_)) => {
                return self.register(builtin, node);
            }
            BuiltinNeeds::SameAsFirstArgument => return operands.swap_remove(0),
            needs => {
                self.needs.credentials |= matches!(needs, BuiltinNeeds::Credentials);
                self.needs.command_line |= matches!(needs, BuiltinNeeds::CommandLine);
                if let BuiltinNeeds::Stop(why) = needs {
                    self.require_stop(node.span, why);
                }
                return Guesses::new();
            }
        };
        self.needs.reads_process |= space == AddressSpace::User;
        let constant = |number: usize| leaf(KernelValue::Const(number as u64));
        let addresses = &operands.first().cloned().unwrap_or_default();
        match what {
            KernelUse::Task => {
                self.needs.reads_kernel = true;
                return leaf(KernelValue::CurrentTask);
            }
            KernelUse::Stack => {
                self.needs.reads_kernel = true;
                self.needs.stack = true;
            }
            KernelUse::Number { size, signed } => {
                self.add_reads(space, addresses, Some(&constant(size.into())), size.into());
                return loaded(space, addresses, size, signed);
            }
            KernelUse::Text { bounded } => {
                let bound = node
                    .operands
                    .get(1)
                    .filter(|_| bounded)
                    .and_then(Node::number);
                let most = bound.map_or(usize::MAX, |bound| bound.max(1) as usize);
                self.add_reads(space, addresses, None, most.min(self.limits.string_len));
            }
            KernelUse::Object { size } => {
                self.add_reads(space, addresses, Some(&constant(size)), size)
            }
            KernelUse::Bytes { len_argument } => {
                let mut lens = operands[len_argument].clone();
                if lens.is_empty() {
                    lens = constant(self.limits.dump);
                }
                self.add_reads(space, addresses, Some(&lens), self.limits.dump);
            }
        }
        if builtin.name() != "copyin" {
            return Guesses::new();
        }
        addresses
            .iter()
            .map(|address| Guess {
                is_copy: true,
                ..address.clone()
            })
            .collect()
    }

    /// At a system call, `returnval()` and `int_arg(1)` and their kin give the call's own values. No
    /// other register is copied.
    fn register(&mut self, builtin: &Builtin, node: &Node) -> Guesses {
        let position = node.operands.first().and_then(Node::number);
        match builtin.name() {
            "returnval" | "returnstr" if self.arguments > SYSCALL_RESULT => {
                self.argument(SYSCALL_RESULT)
            }
            name if name.ends_with("_arg") && self.arguments >= Reg::SYSCALL_ARGUMENTS.len() => {
                position
                    .map(|position| self.argument((position as usize).wrapping_sub(1)))
                    .unwrap_or_default()
            }
            _ => {
                self.require_stop(node.span, "it reads a register");
                Guesses::new()
            }
        }
    }

    /// `lens` is `None` for a string.
    fn add_reads(
        &mut self,
        space: AddressSpace,
        addresses: &Guesses,
        lens: Option<&Guesses>,
        max: usize,
    ) {
        for address in addresses {
            let is_pointless =
                |addr: u64| addr < crate::arch::PAGE_BYTES || OwnMemory::is_own(addr);
            if address.is_copy || address.number().is_some_and(is_pointless) {
                continue;
            }
            self.needs.reads_kernel |= space == AddressSpace::Kernel;
            let lens = lens.map_or(vec![None], |lens| lens.iter().map(Some).collect());
            for len in lens {
                let max = len
                    .and_then(Guess::number)
                    .map_or(max, |len| max.min(len as usize));
                let read = KernelRead {
                    space,
                    address: address.value.clone(),
                    len: len.map(|len| len.value.clone()),
                    max,
                };
                if max > 0 && !self.needs.reads.contains(&read) {
                    self.needs.reads.push(read);
                }
            }
        }
    }
}

/// What a `.return` handler may have saved at the call.
#[derive(Default)]
pub struct SavedGuesses(Vec<Guesses>);

fn binary(op: BinaryOperator, left: &Guesses, right: &Guesses) -> Guesses {
    match op.arithmetic() {
        Some(op) => compute(op, left, right),
        None => Guesses::new(),
    }
}

/// The numbers at these addresses.
fn loaded(space: AddressSpace, addresses: &Guesses, size: u8, signed: bool) -> Guesses {
    let mut numbers = Guesses::new();
    for address in addresses {
        let space = if address.is_copy {
            AddressSpace::User
        } else {
            space
        };
        numbers.push(Guess {
            value: Rc::new(KernelValue::Load(space, address.value.clone(), size)),
            is_copy: false,
            operations: address.operations + 1,
            depth: address.depth + 1,
        });
    }
    numbers.retain(Guess::is_small);
    let unused_bits = 64 - 8 * u64::from(size);
    if !signed || unused_bits == 0 {
        return numbers;
    }
    let shift = leaf(KernelValue::Const(unused_bits));
    compute(
        Arithmetic::ShiftRightSigned,
        &compute(Arithmetic::ShiftLeft, &numbers, &shift),
        &shift,
    )
}
