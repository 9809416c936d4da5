//! A script as it was written.

use crate::matcher::Component;
use crate::script::diagnostic::Span;
use crate::script::operator::{Binary, Extractor, Unary};
use crate::script::value::{Type, Value};
use crate::vars::Depth;
use std::rc::Rc;

#[derive(Default)]
pub struct File {
    pub globals: Vec<Global>,
    pub functions: Vec<Function>,
    pub aliases: Vec<Alias>,
    pub probes: Vec<Probe>,
}

#[derive(Clone)]
pub struct Name {
    pub text: Rc<str>,
    pub span: Span,
}

pub struct Global {
    pub name: Name,
    pub private: bool,
    pub wraps: bool,
    pub capacity: Option<usize>,
    pub initial: Option<Value>,
}

pub struct Function {
    pub name: Name,
    pub private: bool,
    pub returns: Option<Type>,
    pub parameters: Vec<(Name, Option<Type>)>,
    /// Of functions with one name and arity, the lowest runs first, and `next` passes on to the following one.
    pub priority: Option<i64>,
    pub body: Statement,
}

pub struct Probe {
    pub points: Vec<Point>,
    pub body: Statement,
}

pub struct Alias {
    pub names: Vec<Point>,
    pub points: Vec<Point>,
    pub prologue: Option<Statement>,
    pub epilogue: Option<Statement>,
}

/// One probe point, with its braces multiplied out.
#[derive(Clone)]
pub struct Point {
    pub components: Vec<Component>,
    /// `?` or `!`: it may match nothing.
    pub optional: bool,
    /// `!`: if it matches, the rest of its list is dropped.
    pub sufficient: bool,
    pub gate: Option<Rc<Expr>>,
    pub span: Span,
}

pub struct Statement {
    pub kind: StatementKind,
    pub span: Span,
}

pub enum StatementKind {
    Expr(Expr),
    Block(Vec<Statement>),
    /// A whole chain of `else if`, so that its length adds nothing to the height of the tree.
    If {
        arms: Vec<(Expr, Statement)>,
        otherwise: Option<Box<Statement>>,
    },
    /// Both `for` and `while`.
    Loop {
        start: Option<Expr>,
        test: Option<Expr>,
        step: Option<Expr>,
        body: Box<Statement>,
    },
    Foreach(Box<Foreach>),
    Try {
        body: Box<Statement>,
        message: Option<Name>,
        handler: Box<Statement>,
    },
    Delete(Expr),
    Return(Option<Expr>),
    Next,
    Break,
    Continue,
}

pub struct Foreach {
    pub value: Option<Name>,
    pub keys: Vec<Name>,
    /// An array, a slice of one, or a histogram.
    pub over: Expr,
    pub order: Option<Order>,
    pub limit: Option<Expr>,
    pub body: Statement,
}

#[derive(Clone, Copy, Debug)]
pub struct Order {
    pub by: SortKey,
    pub descending: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum SortKey {
    Key(usize),
    /// Aggregates sort by the extractor, or else by their count.
    Value(Option<Extractor>),
}

pub struct Expr {
    pub kind: ExprKind,
    pub span: Span,
    /// The levels of its tree, itself included.
    pub height: u16,
}

pub enum ExprKind {
    Literal(Value),
    Variable(Rc<str>),
    /// Of an array or a histogram.
    Index(Box<Expr>, Vec<Expr>),
    /// `*` among the keys of a slice.
    Wildcard,
    Unary(Unary, Box<Expr>),
    Binary(Binary, Box<Expr>, Box<Expr>),
    And(Box<Expr>, Box<Expr>),
    Or(Box<Expr>, Box<Expr>),
    Choice(Box<[Expr; 3]>),
    Matches {
        text: Box<Expr>,
        pattern: Box<Expr>,
        negated: bool,
    },
    Contains {
        keys: Vec<Expr>,
        array: Name,
    },
    Assign {
        to: Box<Expr>,
        op: Option<Binary>,
        value: Box<Expr>,
    },
    /// `++` and `--`
    Step {
        variable: Box<Expr>,
        by: i64,
        yields_old: bool,
    },
    /// `<<<`
    Accumulate {
        into: Box<Expr>,
        value: Box<Expr>,
    },
    /// Of a function, or of an operator such as `@count`.
    Call(Name, Vec<Expr>),
    Target(Box<Target>),
}

impl ExprKind {
    /// That of its highest operand.
    pub fn operand_height(&self) -> u16 {
        fn highest<'e>(operands: impl IntoIterator<Item = &'e Expr>) -> u16 {
            operands
                .into_iter()
                .map(|operand| operand.height)
                .max()
                .unwrap_or(0)
        }
        use ExprKind::*;
        match self {
            Literal(_) | Variable(_) | Wildcard => 0,
            Unary(_, operand)
            | Step {
                variable: operand, ..
            } => operand.height,
            Binary(_, left, right)
            | And(left, right)
            | Or(left, right)
            | Matches {
                text: left,
                pattern: right,
                ..
            }
            | Assign {
                to: left,
                value: right,
                ..
            }
            | Accumulate {
                into: left,
                value: right,
            } => left.height.max(right.height),
            Choice(parts) => highest(&**parts),
            Index(base, keys) => highest(keys).max(base.height),
            Contains { keys: operands, .. } | Call(_, operands) => highest(operands),
            Target(target) => {
                highest(target.steps.iter().filter_map(self::Step::index)).max(target.root.height)
            }
        }
    }
}

/// Something in the traced process: `&$p->items[i]`, `$$parms$`.
pub struct Target {
    /// A `Variable` whose name starts with `$`, a call of `@cast` or `@var`, or any expression that gives a pointer.
    pub root: Expr,
    pub steps: Vec<Step>,
    /// Set by a trailing `$` or `$$`.
    pub pretty: Option<Depth>,
    pub address_of: bool,
}

pub enum Step {
    Member(String),
    Index(Expr),
}

impl Step {
    fn index(&self) -> Option<&Expr> {
        if let Step::Index(index) = self {
            Some(index)
        } else {
            None
        }
    }
}
