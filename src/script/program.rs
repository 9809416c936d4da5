//! A checked script: names are indices, types are known to agree, and the reads of the target are listed apart.

use super::builtins::Builtin;
use super::diagnostic::Span;
use super::find::Found;
use super::format::Piece;
use super::operator::{Binary, Extractor, Unary};
use super::syntax::ast::Order;
use super::value::Value;
use crate::matcher::Trigger;
use crate::vars::{self, Depth, Group};
use std::rc::Rc;

/// The tick of `timer.jiffies`, `timer.profile` and `jiffies()`.
pub const JIFFY_NANOS: u64 = 4_000_000;

pub struct Program {
    pub globals: Vec<Global>,
    /// In the order of the script, which is the order in which those of one event run.
    pub handlers: Vec<Handler>,
}

pub struct Global {
    pub name: Rc<str>,
    /// Of a scalar, its first value; of an array, what a missing key reads as.
    pub initial: Value,
    /// The number of keys.
    pub arity: usize,
    pub capacity: usize,
    /// When it is full, a new entry takes the place of the oldest.
    pub wraps: bool,
    pub is_aggregate: bool,
    pub histogram: Option<Shape>,
    pub is_written: bool,
    /// It is written and never read, so it is printed at the end.
    pub is_reported: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    Log,
    Linear { low: i64, high: i64, step: i64 },
}

/// What runs for one probe point.
pub struct Handler {
    pub when: When,
    /// The point as it was written, with aliases expanded.
    pub point: String,
    /// The alias through which it was named.
    pub alias: Option<String>,
    pub span: Span,
    pub body: Routine,
    /// For a `.return` probe: what is worked out when the function is entered. Each root gives one `Op::Saved`.
    pub entry: Routine,
}

impl Handler {
    pub fn found(&self) -> Option<&Found> {
        if let When::Process(found) = &self.when {
            Some(found)
        } else {
            None
        }
    }

    pub fn trigger(&self) -> Option<&Trigger> {
        self.found().map(|found| &found.point.trigger)
    }

    /// Why a thread must wait at its sites, if it must.
    pub fn stops(&self) -> Option<(Span, &'static str)> {
        self.body.stops.or(self.entry.stops)
    }

    /// It runs on a waiting thread, and at no site.
    pub fn waits_everywhere(&self) -> bool {
        matches!(self.when, When::Profile)
            || matches!(
                self.trigger(),
                Some(Trigger::Syscall | Trigger::SyscallReturn)
            )
    }
}

#[derive(Clone)]
pub enum When {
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
    Profile,
    Process(Rc<Found>),
}

/// Code that runs at one event, with its own copy of every function that it calls.
#[derive(Default)]
pub struct Routine {
    pub functions: Vec<Function>,
    /// The functions that are run, in this order.
    pub roots: Vec<usize>,
    pub reads: Vec<Read>,
    /// Why the thread must wait while this runs, if it must.
    pub stops: Option<(Span, &'static str)>,
    pub reads_clock: bool,
    /// What it does depends on what ran before it, in any thread.
    pub shares_state: bool,
}

#[derive(Clone)]
pub struct Function {
    /// The first value of each local. The parameters come first.
    pub locals: Vec<Value>,
    pub body: Node,
    /// The result if it ends without a `return`.
    pub fallthrough: Value,
    /// The overload to which `next` passes on.
    pub successor: Option<usize>,
}

/// An expression or a statement. One shape for all lets a pass name only the operations that it cares about.
#[derive(Clone)]
pub struct Node {
    pub op: Op,
    pub operands: Vec<Node>,
    pub span: Span,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Slot {
    Local(usize),
    Global(usize),
    /// Of this global. The keys are the node's last operands.
    Element(usize),
}

/// Each comment lists the operands. A bare `usize` is a global, unless it says otherwise.
#[derive(Clone)]
pub enum Op {
    Const(Value),
    /// keys
    Load(Slot),
    /// value, keys
    Store(Slot, Option<Binary>),
    /// keys
    Step {
        slot: Slot,
        by: i64,
        yields_old: bool,
    },
    /// keys, which may be wildcards
    Delete(Slot),
    /// keys, which may be wildcards
    Contains(usize),
    Wildcard,
    /// value, keys
    Accumulate(usize),
    /// keys
    Extract(usize, Extractor),
    /// keys. It gives the histogram's picture.
    Histogram(usize),
    /// index, keys
    Bucket(usize),

    Unary(Unary),
    Binary(Binary),
    And,
    Or,
    /// text
    Matches {
        pattern: Rc<regex::bytes::Regex>,
        negated: bool,
    },
    /// the arguments of the function with this index
    Call(usize),
    /// arguments
    Builtin {
        builtin: &'static Builtin,
        read: Option<usize>,
    },
    /// the values that the pieces take
    Print {
        pieces: Rc<[Piece]>,
        to_string: bool,
    },

    /// statements
    Block,
    /// a test and its branch for each `if` of a chain, then the `else`; also for `?:`
    If,
    /// test, body, step
    Loop,
    /// body, limit, and the keys of any slice
    Foreach(Rc<Foreach>),
    /// body, handler
    Try {
        message: Option<Slot>,
    },
    /// any value
    Return,
    Next,
    Break,
    Continue,

    /// Something that `check::split` replaces with one of the three that follow.
    Unplanned(Rc<Unplanned>),
    /// the inputs of the routine's read with this index
    Read(usize),
    /// What the root of `Handler::entry` with this index gave.
    Saved(usize),
    Syscall(SyscallField),
}

#[derive(Clone, Copy)]
pub enum SyscallField {
    Number,
    Argument(usize),
    Result,
}

pub struct Foreach {
    pub global: usize,
    /// It runs over the buckets of the global's histogram, and not over its entries.
    pub buckets: bool,
    pub keys: Vec<Slot>,
    pub value: Option<Slot>,
    pub order: Option<Order>,
}

pub enum Unplanned {
    /// any value of the root, and then the indices
    Access(Access),
    /// `$$vars` and its kin, `$$name` and `$$provider`.
    Whole(Form),
    /// the expression, which is never run
    Defined,
    /// the expression
    Entry,
}

pub struct Access {
    pub root: Root,
    /// A member's name, or `None` for an index.
    pub steps: Vec<Option<String>>,
    pub address_of: bool,
    pub pretty: Option<Depth>,
}

/// An empty `module` is the probe's own.
pub enum Root {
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
pub struct Read {
    pub form: Form,
    /// If it is set, the form starts at a cast that names no type, and means the type that this points to.
    pub like: Option<vars::Expr>,
    /// The module whose types and globals it names, if not the probe's own.
    pub module: Option<Rc<str>>,
    /// It needs the thread itself, since it depends on the script's state.
    pub live: bool,
    /// Where one of these fails, control never comes to it.
    pub reached: Vec<Condition>,
    pub span: Span,
}

#[derive(Clone)]
pub enum Form {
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
    Direct(super::builtins::Capture),
    Group(Group, Depth),
    MarkName,
    MarkProvider,
    /// 1 if the expression can be read at the place, and otherwise 0.
    Defined(vars::Expr),
}

/// What is known of a test before the script runs.
#[derive(Clone, Default)]
pub enum Condition {
    #[default]
    Unknown,
    Fixed(bool),
    /// The result of this `Form::Defined` read, of the handler's body or of its entry.
    Defined {
        read: usize,
        at_entry: bool,
    },
    Not(Rc<Condition>),
    And(Rc<(Condition, Condition)>),
}

impl Condition {
    pub fn decide(&self, defined: &impl Fn(usize, bool) -> Option<bool>) -> Option<bool> {
        match self {
            Condition::Unknown => None,
            Condition::Fixed(truth) => Some(*truth),
            Condition::Defined { read, at_entry } => defined(*read, *at_entry),
            Condition::Not(inner) => inner.decide(defined).map(|truth| !truth),
            Condition::And(both) => match (both.0.decide(defined), both.1.decide(defined)) {
                (Some(false), _) | (_, Some(false)) => Some(false),
                (left, right) => left.and(right),
            },
        }
    }
}

impl Node {
    pub fn new(op: Op, operands: Vec<Node>, span: Span) -> Node {
        Node { op, operands, span }
    }

    pub fn constant(value: impl Into<Value>, span: Span) -> Node {
        Node::new(Op::Const(value.into()), Vec::new(), span)
    }

    pub fn nothing(span: Span) -> Node {
        Node::new(Op::Block, Vec::new(), span)
    }

    /// The variable that it loads or changes.
    pub fn slot(&self) -> Option<Slot> {
        match self.op {
            Op::Load(slot) | Op::Store(slot, _) | Op::Step { slot, .. } => Some(slot),
            _ => None,
        }
    }

    /// Visits this node and all under it.
    pub fn each(&self, visit: &mut impl FnMut(&Node)) {
        visit(self);
        self.operands.iter().for_each(|operand| operand.each(visit));
    }
}
