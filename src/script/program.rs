//! A checked script: names are indices, types are known to agree, and the reads of the target are
//! listed apart. The checker makes it, and the interpreter runs it.

use super::builtins::Builtin;
use super::capture::BuiltinCapture;
use super::diagnostic::{Diagnostic, Span};
use super::event::SyscallField;
use super::find::MatchedPoint;
use super::format::FormatPiece;
use super::front::ast::Order;
use super::operator::{BinaryOperator, Extractor, UnaryOperator};
use super::value::ScriptValue;
use crate::dwarf::{Module, Place};
use crate::kernel::Tracepoint;
use crate::matcher::{CodePoint, Trigger};
use crate::vars::{self, Depth, Group};
use std::rc::Rc;

pub struct CheckedScript {
    pub globals: Vec<GlobalVariable>,
    /// In the order of the script, which is the order in which those of one event run.
    pub handlers: Vec<ProbeHandler>,
}

pub struct GlobalVariable {
    pub name: Rc<str>,
    /// Of a scalar, its first value; of an array, what a missing key reads as.
    pub initial: ScriptValue,
    /// The number of keys.
    pub arity: usize,
    pub capacity: usize,
    /// When it is full, a new entry takes the place of the oldest.
    pub wraps: bool,
    /// An element that is set to 0 is deleted, as in D.
    pub drops_zeros: bool,
    pub is_aggregate: bool,
    pub histogram: Option<HistogramShape>,
    pub is_written: bool,
    /// It is written and never read, so it is printed at the end.
    pub is_reported: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HistogramShape {
    Log,
    Linear { low: i64, high: i64, step: i64 },
}

/// What runs for one probe point.
pub struct ProbeHandler {
    pub when: FiresAt,
    /// The point as it was written, with aliases expanded.
    pub point: String,
    /// The alias through which it was named.
    pub alias: Option<String>,
    pub span: Span,
    pub body: HandlerRoutine,
    /// For a `.return` probe: what is worked out when the function is entered. Each of its roots
    /// gives one `Operation::Saved`.
    pub entry: HandlerRoutine,
}

/// Which of a handler's two routines is meant.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum RoutineKind {
    Body,
    Entry,
}

/// Why a thread must be stopped while a handler runs, and the part of the script that needs it.
#[derive(Clone, Copy)]
pub struct StopReason {
    pub span: Span,
    pub why: &'static str,
}

impl ProbeHandler {
    pub fn routine(&self, kind: RoutineKind) -> &HandlerRoutine {
        match kind {
            RoutineKind::Body => &self.body,
            RoutineKind::Entry => &self.entry,
        }
    }

    /// What its point matches, if that is a `process` point.
    pub fn matched_point(&self) -> Option<&MatchedPoint> {
        match &self.when {
            FiresAt::Process(matched) => Some(matched),
            _ => None,
        }
    }

    /// What its `process` point waits for.
    pub fn trigger(&self) -> Option<&Trigger> {
        Some(&self.matched_point()?.point.trigger)
    }

    pub fn fires_at_sites(&self) -> bool {
        matches!(self.trigger(), Some(Trigger::Code(_)))
    }

    pub fn probes_plt(&self) -> bool {
        matches!(self.trigger(), Some(Trigger::Code(CodePoint::Plt { .. })))
    }

    pub fn probes_syscalls(&self) -> bool {
        matches!(
            self.trigger(),
            Some(Trigger::Syscall | Trigger::SyscallReturn)
        )
    }

    /// Why a thread must be stopped at its sites, if it must.
    pub fn stops(&self) -> Option<StopReason> {
        self.body.stops.or(self.entry.stops)
    }

    /// Whether it runs on a thread that is stopped at no site: at a system call, or for a sample.
    pub fn stops_at_no_site(&self) -> bool {
        matches!(self.when, FiresAt::Profile { .. }) || self.probes_syscalls()
    }

    /// Whether only an engine that holds processes can serve it.
    pub fn needs_traced_process(&self) -> bool {
        matches!(
            self.when,
            FiresAt::Process(_) | FiresAt::Profile { .. } | FiresAt::Task(_)
        )
    }

    /// The places at which a `.return` handler saves what it needs from the call. There are none
    /// if it needs nothing.
    pub fn entry_places(&self, module: &Module) -> Result<Vec<Place>, Diagnostic> {
        if self.entry.roots.is_empty() {
            return Ok(Vec::new());
        }
        let Some(entry) = self.matched_point().and_then(MatchedPoint::entry_point) else {
            return Ok(Vec::new());
        };
        let places = module.places(&entry);
        places.map_err(|error| Diagnostic::semantic(self.span, error.to_string()))
    }
}

/// The event that a handler is for.
#[derive(Clone)]
pub enum FiresAt {
    /// Those of one kind run in rising order of their numbers.
    Begin(i64),
    End(i64),
    Error(i64),
    Never,
    /// In nanoseconds. Each wait is `period`, give or take up to `spread`.
    Timer {
        period: u64,
        spread: u64,
    },
    /// At intervals, in each traced thread that is running.
    Profile {
        period: u64,
    },
    Process(Rc<MatchedPoint>),
    Task(TaskMilestone),
    /// System calls by name, which either ptrace or the kernel serves.
    Syscalls(Rc<SyscallSet>),
    Tracepoint(&'static Tracepoint),
    /// D's `ERROR`: each time that another handler has failed.
    Fault,
}

/// What happens to a traced thread, as D's proc provider tells it. Each brings one argument.
#[derive(Clone, Copy, PartialEq)]
pub enum TaskMilestone {
    /// In the parent. The argument is the new pid or tid.
    CreatesProcess,
    CreatesThread,
    ProcessStarts,
    ThreadStarts,
    HasExecuted,
    /// The argument is `CLD_EXITED` or `CLD_KILLED`.
    ProcessEnds,
    ThreadEnds,
    /// The argument is its number.
    GetsSignal,
}

pub struct SyscallSet {
    /// In rising order.
    pub numbers: Vec<u32>,
    pub returns: bool,
}

/// Code that runs at one event, with its own copy of every function that it calls.
#[derive(Default)]
pub struct HandlerRoutine {
    pub functions: Vec<CheckedFunction>,
    /// The functions that are run, in this order.
    pub roots: Vec<usize>,
    pub reads: Vec<TargetRead>,
    pub stops: Option<StopReason>,
    pub reads_clock: bool,
    /// What it does depends on what ran before it, in any thread.
    pub shares_state: bool,
}

impl HandlerRoutine {
    /// Whether each hit needs a time of its own, to be read or to be put in order by.
    pub fn needs_exact_time(&self) -> bool {
        self.reads_clock || self.shares_state
    }
}

#[derive(Clone)]
pub struct CheckedFunction {
    /// The first value of each local. The parameters come first.
    pub locals: Vec<ScriptValue>,
    pub body: Node,
    /// The result if it ends without a `return`.
    pub fallthrough: ScriptValue,
    /// The overload to which `next` passes on.
    pub successor: Option<usize>,
}

/// An expression or a statement. One shape for all lets a pass name only the operations that it
/// cares about.
#[derive(Clone)]
pub struct Node {
    pub op: Operation,
    pub operands: Vec<Node>,
    pub span: Span,
}

/// Where a variable of the script is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Storage {
    Local(usize),
    Global(usize),
    /// Of this global. The keys are the node's last operands.
    Element(usize),
}

/// What a node does. A bare `usize` is the index of a global, unless the comment says otherwise.
#[derive(Clone)]
pub enum Operation {
    Const(ScriptValue),
    /// Gives a variable. Operands: its keys.
    Load(Storage),
    /// `=`, or with an operator `+=` and the like. Operands: the value, then the keys.
    Store(Storage, Option<BinaryOperator>),
    /// `++` and `--`. Operands: the keys.
    Increment {
        slot: Storage,
        by: i64,
        yields_old: bool,
    },
    /// Operands: the keys, which may be wildcards.
    Delete(Storage),
    /// `in`. Operands: the keys, which may be wildcards.
    Contains(usize),
    /// `*` in place of a key.
    Wildcard,
    /// `<<<`. Operands: the value, then the keys.
    Accumulate(usize),
    /// `@count` and the like. Operands: the keys.
    Extract(usize, Extractor),
    /// Gives a histogram, drawn as text. Operands: the keys.
    Histogram(usize),
    /// Gives the count of one bucket of a histogram. Operands: its index, then the keys.
    Bucket(usize),

    Unary(UnaryOperator),
    Binary(BinaryOperator),
    And,
    Or,
    /// `=~` and `!~`. Operand: the text.
    Matches {
        pattern: Rc<regex::bytes::Regex>,
        negated: bool,
    },
    /// Calls the routine's function with this index. Operands: the arguments.
    Call(usize),
    /// Operands: the arguments. `read` is the index of what it captures among the routine's reads.
    Builtin {
        builtin: &'static Builtin,
        read: Option<usize>,
    },
    /// `printf`, `sprint` and the like. Operands: the values that the pieces take.
    Print {
        pieces: Rc<[FormatPiece]>,
        to_string: bool,
    },

    /// Operands: the statements.
    Block,
    /// Runs its operands, and gives the value of the last.
    Sequence,
    /// A chain of `if`s, or `?:`. Operands: each test followed by its branch, and then the `else`.
    If,
    /// Operands: the test, the body, and the step.
    Loop,
    /// Operands: the body, the limit, and then the keys of a slice or a histogram.
    Foreach(Rc<ForeachLoop>),
    /// Operands: the body, and the `catch` block. The error's text is stored in `message`.
    Try {
        message: Option<Storage>,
    },
    /// Operand: the value, if there is one.
    Return,
    Next,
    Break,
    Continue,

    /// Something that `check::split` replaces with one of the three that follow.
    Unplanned(Rc<Unplanned>),
    /// Gives the routine's read with this index. Operands: the inputs of that read.
    Read(usize),
    /// Gives what the root of `ProbeHandler::entry` with this index computed.
    Saved(usize),
    Syscall(SyscallField),
    /// An argument of an event that is at no site, such as a tracepoint. They count from 0.
    Argument(usize),
}

pub struct ForeachLoop {
    pub global: usize,
    /// It runs over the buckets of the global's histogram, and not over its entries.
    pub buckets: bool,
    pub keys: Vec<Storage>,
    pub value: Option<Storage>,
    pub order: Option<Order>,
}

/// A use of the target's variables, as the script wrote it.
pub enum Unplanned {
    /// Operands: the value of the root if it has one, and then the indices.
    Access(Access),
    /// `$$vars` and the like, `$$name` and `$$provider`.
    Whole(ReadForm),
    /// `@defined`. Operand: the expression, which is never run.
    Defined,
    /// `@entry`. Operand: the expression.
    Entry,
}

/// A chain of members and indices, such as `&$p->items[i]`.
pub struct Access {
    pub root: AccessRoot,
    /// A member's name, or `None` for an index.
    pub steps: Vec<Option<String>>,
    pub address_of: bool,
    pub pretty: Option<Depth>,
}

/// An empty `module` is the probe's own.
pub enum AccessRoot {
    Variable(String),
    Global {
        name: String,
        file: Option<String>,
        module: Rc<str>,
    },
    Cast {
        ty: String,
        module: Rc<str>,
    },
    /// A value that has its type from where it was read.
    Pointer,
}

/// One thing that a routine takes from the target.
pub struct TargetRead {
    pub form: ReadForm,
    /// For a pointer that was kept in a local: an expression that has its type. The form then
    /// starts at a cast that names no type, and binding fills that in.
    pub typed_like: Option<vars::Expr>,
    /// The module whose types and globals it names, if not the probe's own.
    pub module: Option<Rc<str>>,
    /// It needs the thread itself, since it depends on the script's state.
    pub live: bool,
    /// Where one of these is false, control never comes to it.
    pub conditions: Vec<Condition>,
    pub span: Span,
}

#[derive(Clone)]
pub enum ReadForm {
    Number(vars::Expr),
    Pretty(vars::Expr, Depth),
    /// `limit`, if it is known ahead, spares a read past the end of a buffer that holds no NUL.
    Text {
        address: vars::Expr,
        bounded: bool,
        limit: Option<vars::Expr>,
    },
    Bytes {
        address: vars::Expr,
        len: vars::Expr,
    },
    /// What a built-in captures, taken straight from the waiting thread.
    Direct(BuiltinCapture),
    Group(Group, Depth),
    MarkName,
    MarkProvider,
    /// 1 if the expression can be read at the place, and otherwise 0.
    Defined(vars::Expr),
}

impl ReadForm {
    /// What its chain of members and indices starts at, if it is such a chain.
    pub fn origin(&self) -> Option<&vars::Expr> {
        use vars::Expr::{AddressOf, Index, Member};
        let (ReadForm::Number(chain) | ReadForm::Pretty(chain, _) | ReadForm::Defined(chain)) =
            self
        else {
            return None;
        };
        let mut expr = chain;
        while let Member(inner, _) | Index(inner, _) | AddressOf(inner) = expr {
            expr = inner;
        }
        Some(expr)
    }

    pub fn origin_mut(&mut self) -> Option<&mut vars::Expr> {
        use vars::Expr::{AddressOf, Index, Member};
        let (ReadForm::Number(chain) | ReadForm::Pretty(chain, _) | ReadForm::Defined(chain)) =
            self
        else {
            return None;
        };
        let mut expr = chain;
        while let Member(inner, _) | Index(inner, _) | AddressOf(inner) = expr {
            expr = inner;
        }
        Some(expr)
    }
}

/// What is known of a test before the script runs.
#[derive(Clone, Default)]
pub enum Condition {
    #[default]
    Unknown,
    Fixed(bool),
    /// The result of a `ReadForm::Defined` read, by its index in one of the handler's routines.
    Defined {
        read: usize,
        routine: RoutineKind,
    },
    Not(Rc<Condition>),
    And(Rc<(Condition, Condition)>),
}

impl Condition {
    /// Whether it holds, if that can be told. `is_defined` answers for the `Defined` reads.
    pub fn decide(&self, is_defined: &impl Fn(usize, RoutineKind) -> Option<bool>) -> Option<bool> {
        match self {
            Condition::Unknown => None,
            Condition::Fixed(truth) => Some(*truth),
            Condition::Defined { read, routine } => is_defined(*read, *routine),
            Condition::Not(inner) => Some(!inner.decide(is_defined)?),
            Condition::And(both) => match (both.0.decide(is_defined), both.1.decide(is_defined)) {
                (Some(false), _) | (_, Some(false)) => Some(false),
                (Some(true), Some(true)) => Some(true),
                _ => None,
            },
        }
    }

    pub fn negated(self) -> Condition {
        match self {
            Condition::Unknown => Condition::Unknown,
            Condition::Fixed(truth) => Condition::Fixed(!truth),
            _ => Condition::Not(Rc::new(self)),
        }
    }

    pub fn and(self, other: Condition) -> Condition {
        match (self, other) {
            (Condition::Unknown, Condition::Unknown) => Condition::Unknown,
            both => Condition::And(Rc::new(both)),
        }
    }
}

impl Node {
    pub fn new(op: Operation, operands: Vec<Node>, span: Span) -> Node {
        Node { op, operands, span }
    }

    pub fn constant(value: impl Into<ScriptValue>, span: Span) -> Node {
        Node::new(Operation::Const(value.into()), Vec::new(), span)
    }

    pub fn call(builtin: &'static Builtin, operands: Vec<Node>, span: Span) -> Node {
        Node::new(
            Operation::Builtin {
                builtin,
                read: None,
            },
            operands,
            span,
        )
    }

    /// Runs `setup`, and then gives `last`.
    pub fn sequence(mut setup: Vec<Node>, last: Node) -> Node {
        if setup.is_empty() {
            return last;
        }
        let span = last.span;
        setup.push(last);
        Node::new(Operation::Sequence, setup, span)
    }

    /// The number, if it is a constant.
    pub fn number(&self) -> Option<i64> {
        match self.op {
            Operation::Const(ScriptValue::Long(number)) => Some(number),
            _ => None,
        }
    }

    /// Applies an operator, at once if both operands are constants.
    pub fn binary(self, op: BinaryOperator, right: Node) -> Node {
        use BinaryOperator::*;
        let span = self.span;
        if let (Some(left), Some(right)) = (self.number(), right.number())
            && let Some(result) = op.apply(left, right)
        {
            return Node::constant(result, span);
        }
        match (op, right.number()) {
            (Add | Subtract | ShiftLeft | ShiftRight | ShiftRightUnsigned, Some(0))
            | (Multiply, Some(1)) => self,
            _ => Node::new(Operation::Binary(op), vec![self, right], span),
        }
    }

    /// The `width` bits that lie `shift` above the lowest, extended to 64.
    pub fn bit_field(self, shift: u32, width: u32, signed: bool) -> Node {
        let down = if signed {
            BinaryOperator::ShiftRight
        } else {
            BinaryOperator::ShiftRightUnsigned
        };
        let [above, unused] = [i64::BITS - shift - width, i64::BITS - width]
            .map(|bits| Node::constant(bits, self.span));
        self.binary(BinaryOperator::ShiftLeft, above)
            .binary(down, unused)
    }

    /// The low `size` bytes, extended to 64 bits.
    pub fn narrowed(self, size: u8, signed: bool) -> Node {
        self.bit_field(0, 8 * u32::from(size), signed)
    }

    /// A statement that does nothing.
    pub fn nothing(span: Span) -> Node {
        Node::new(Operation::Block, Vec::new(), span)
    }

    /// The variable that it loads or changes.
    pub fn slot(&self) -> Option<Storage> {
        match self.op {
            Operation::Load(slot)
            | Operation::Store(slot, _)
            | Operation::Increment { slot, .. } => Some(slot),
            _ => None,
        }
    }

    /// Visits this node and all under it.
    pub fn each(&self, visit: &mut impl FnMut(&Node)) {
        visit(self);
        for operand in &self.operands {
            operand.each(visit);
        }
    }
}
