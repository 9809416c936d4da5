//! The syntax tree that a front end produces. Macros have been expanded, and names mean nothing
//! yet.

use crate::matcher::Component;
use crate::script::diagnostic::Span;
use crate::script::operator::{BinaryOperator, Extractor, UnaryOperator};
use crate::script::value::{ScriptType, ScriptValue};
use crate::vars::Depth;
use std::rc::Rc;

#[derive(Default)]
pub struct ScriptFile {
    pub globals: Vec<GlobalDeclaration>,
    pub functions: Vec<FunctionDeclaration>,
    pub aliases: Vec<Alias>,
    pub probes: Vec<ProbeDeclaration>,
}

#[derive(Clone)]
pub struct Identifier {
    pub text: Rc<str>,
    pub span: Span,
}

pub struct GlobalDeclaration {
    pub name: Identifier,
    /// Only its own file sees it.
    pub private: bool,
    /// When the array is full, a new entry takes the place of the oldest.
    pub wraps: bool,
    pub capacity: Option<usize>,
    pub initial: Option<ScriptValue>,
}

pub struct FunctionDeclaration {
    pub name: Identifier,
    pub private: bool,
    pub returns: Option<ScriptType>,
    pub parameters: Vec<ParameterDeclaration>,
    /// Of functions with one name and arity, the lowest runs first, and `next` passes on to the
    /// following one.
    pub priority: Option<i64>,
    pub body: Statement,
}

pub struct ParameterDeclaration {
    pub name: Identifier,
    /// `None` leaves it to be inferred.
    pub ty: Option<ScriptType>,
}

pub struct ProbeDeclaration {
    pub points: Vec<Point>,
    pub body: Statement,
}

/// New names for some probe points, with code that runs before or after any handler of theirs.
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
    /// `if (..)`: the handler runs only while this holds.
    pub condition: Option<Rc<Expression>>,
    pub span: Span,
}

pub struct Statement {
    pub kind: StatementKind,
    pub span: Span,
}

impl Statement {
    /// The statements that are directly within it.
    pub fn inner_statements(&self) -> Vec<&Statement> {
        match &self.kind {
            StatementKind::Block(statements) => statements.iter().collect(),
            StatementKind::If { arms, otherwise } => arms
                .iter()
                .map(|(_, then)| then)
                .chain(otherwise.as_deref())
                .collect(),
            StatementKind::Loop { body, .. } => vec![body],
            StatementKind::Foreach(foreach) => vec![&foreach.body],
            StatementKind::Try { body, handler, .. } => vec![body, handler],
            _ => Vec::new(),
        }
    }

    /// Its own expressions, without those of its inner statements.
    pub fn expressions(&self) -> Vec<&Expression> {
        match &self.kind {
            StatementKind::Expression(value) | StatementKind::Delete(value) => vec![value],
            StatementKind::Return(value) => value.iter().collect(),
            StatementKind::If { arms, .. } => arms.iter().map(|(test, _)| test).collect(),
            StatementKind::Loop {
                start, test, step, ..
            } => [start, test, step].into_iter().flatten().collect(),
            StatementKind::Foreach(foreach) => {
                foreach.limit.iter().chain([&foreach.over]).collect()
            }
            _ => Vec::new(),
        }
    }
}

pub enum StatementKind {
    Expression(Expression),
    Block(Vec<Statement>),
    /// A whole chain of `else if`, so that its length adds nothing to the height of the tree.
    If {
        arms: Vec<(Expression, Statement)>,
        otherwise: Option<Box<Statement>>,
    },
    /// Both `for` and `while`.
    Loop {
        start: Option<Expression>,
        test: Option<Expression>,
        step: Option<Expression>,
        body: Box<Statement>,
    },
    Foreach(Box<ForeachStatement>),
    Try {
        body: Box<Statement>,
        message: Option<Identifier>,
        handler: Box<Statement>,
    },
    Delete(Expression),
    Return(Option<Expression>),
    Next,
    Break,
    Continue,
}

pub struct ForeachStatement {
    pub value: Option<Identifier>,
    pub keys: Vec<Identifier>,
    /// An array, a slice of one, or a histogram.
    pub over: Expression,
    pub order: Option<Order>,
    pub limit: Option<Expression>,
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

pub struct Expression {
    pub kind: ExpressionKind,
    pub span: Span,
    /// The levels of its tree, itself included. A front end must bound it, since every later pass
    /// recurses over the tree.
    pub height: u16,
}

impl Expression {
    /// The number, if it is written as one.
    pub fn literal_number(&self) -> Option<i64> {
        match self.kind {
            ExpressionKind::Literal(ScriptValue::Long(number)) => Some(number),
            _ => None,
        }
    }
}

pub enum ExpressionKind {
    Literal(ScriptValue),
    Variable(Rc<str>),
    /// Of an array or a histogram.
    Index(Box<Expression>, Vec<Expression>),
    /// `*` among the keys of a slice.
    Wildcard,
    Unary(UnaryOperator, Box<Expression>),
    Binary(BinaryOperator, Box<Expression>, Box<Expression>),
    And(Box<Expression>, Box<Expression>),
    Or(Box<Expression>, Box<Expression>),
    /// `test ? then : otherwise`
    Choice(Box<[Expression; 3]>),
    /// `=~` and `!~`
    Matches {
        text: Box<Expression>,
        pattern: Box<Expression>,
        negated: bool,
    },
    Contains {
        keys: Vec<Expression>,
        array: Identifier,
    },
    Assign {
        to: Box<Expression>,
        op: Option<BinaryOperator>,
        value: Box<Expression>,
    },
    /// `++` and `--`
    Increment {
        variable: Box<Expression>,
        by: i64,
        yields_old: bool,
    },
    /// `<<<`
    Accumulate {
        into: Box<Expression>,
        value: Box<Expression>,
    },
    /// Of a function, or of an operator such as `@count`.
    Call(Identifier, Vec<Expression>),
    Target(Box<TargetAccess>),
}

impl ExpressionKind {
    pub fn operands(&self) -> Vec<&Expression> {
        use ExpressionKind::*;
        match self {
            Literal(_) | Variable(_) | Wildcard => Vec::new(),
            Unary(_, operand)
            | Increment {
                variable: operand, ..
            } => vec![operand],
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
            } => vec![left, right],
            Choice(parts) => parts.iter().collect(),
            Index(base, keys) => std::iter::once(&**base).chain(keys).collect(),
            Contains { keys: operands, .. } | Call(_, operands) => operands.iter().collect(),
            Target(target) => {
                let indices = target.steps.iter().filter_map(AccessStep::index);
                std::iter::once(&target.root).chain(indices).collect()
            }
        }
    }
}

/// Something in the traced process: `&$p->items[i]`, `$$parms$`.
pub struct TargetAccess {
    /// A `Variable` whose name starts with `$`, a call of `@cast` or `@var`, or any expression that
    /// gives a pointer.
    pub root: Expression,
    pub steps: Vec<AccessStep>,
    /// Set by a trailing `$` or `$$`.
    pub pretty: Option<Depth>,
    pub address_of: bool,
}

pub enum AccessStep {
    Member(String),
    Index(Expression),
}

impl AccessStep {
    pub fn index(&self) -> Option<&Expression> {
        if let AccessStep::Index(index) = self {
            Some(index)
        } else {
            None
        }
    }
}
