//! Tokens to expressions, by precedence climbing.

use super::ast::{Expr, ExprKind, Name, Step, Target};
use super::lexer::{Kind, Token};
use super::parser::Parser;
use crate::script::diagnostic::{Diagnostic, Result, Span};
use crate::script::operator::{Binary, Unary};
use crate::vars::Depth;

/// The parser's own depth does not bound this, since it reads a chain such as `a || b || c` in a loop. Every later
/// pass recurses over the tree.
const MAX_HEIGHT: u16 = 1024;

/// Loosest first.
const LEVELS: [&[&str]; 11] = [
    &["||"],
    &["&&"],
    &["|"],
    &["^"],
    &["&"],
    &["in"],
    &["==", "!=", "<", "<=", ">", ">=", "=~", "!~"],
    &["<<", ">>", ">>>"],
    &["."],
    &["+", "-"],
    &["*", "/", "%"],
];

fn infix(token: &Token) -> Option<(usize, &'static str)> {
    let find = |(level, symbols): (usize, &&[&'static str])| {
        Some((level, *symbols.iter().find(|it| token.is(it))?))
    };
    LEVELS.iter().enumerate().find_map(find)
}

/// Splits the `$` or `$$` that asks for pretty-printing off a name.
fn split_pretty(word: &str) -> (&str, Option<Depth>) {
    let name = word.trim_end_matches('$');
    (
        name,
        [None, Some(Depth::Flat), Some(Depth::Deep)][(word.len() - name.len()).min(2)],
    )
}

impl Parser<'_> {
    fn finish(&self, start: Span, kind: ExprKind) -> Result<Expr> {
        let height = kind.operand_height() + 1;
        if height > MAX_HEIGHT {
            let error = Diagnostic::parse(
                self.peek().span,
                format!("this expression chains more than {MAX_HEIGHT} operators"),
            );
            return Err(
                error.help("split it into several statements, or look the values up in an array")
            );
        }
        Ok(Expr {
            kind,
            span: self.since(start),
            height,
        })
    }

    pub(super) fn parenthesised(&mut self) -> Result<Expr> {
        self.expect("(")?;
        let inner = self.expression()?;
        self.expect(")")?;
        Ok(inner)
    }

    pub(super) fn expression(&mut self) -> Result<Expr> {
        self.nested(Self::assignment)
    }

    fn assignment(&mut self) -> Result<Expr> {
        let left = self.binary(0)?;
        let start = left.span;
        let Kind::Operator(symbol) = self.peek().kind else {
            return Ok(left);
        };
        let op = symbol.strip_suffix('=').and_then(Binary::from_symbol);
        if op.is_none() && !matches!(symbol, "?" | "<<<" | "=") {
            return Ok(left);
        }
        self.advance();
        let right = self.expression()?;
        let kind = match symbol {
            "?" => {
                self.expect(":")?;
                ExprKind::Choice(Box::new([left, right, self.expression()?]))
            }
            "<<<" => ExprKind::Accumulate {
                into: Box::new(left),
                value: Box::new(right),
            },
            _ => ExprKind::Assign {
                to: Box::new(left),
                op,
                value: Box::new(right),
            },
        };
        self.finish(start, kind)
    }

    /// Operators of `LEVELS[loosest]` and tighter.
    fn binary(&mut self, loosest: usize) -> Result<Expr> {
        let mut left = self.unary()?;
        while let Some((level, symbol)) = infix(self.peek()).filter(|&(level, _)| level >= loosest)
        {
            self.advance();
            let start = left.span;
            let kind = if symbol == "in" {
                ExprKind::Contains {
                    keys: vec![left],
                    array: self.name("an array")?,
                }
            } else {
                join(
                    symbol,
                    Box::new(left),
                    Box::new(self.nested(|parser| parser.binary(level + 1))?),
                )
            };
            left = self.finish(start, kind)?;
        }
        Ok(left)
    }

    fn unary(&mut self) -> Result<Expr> {
        let start = self.peek().span;
        let Kind::Operator(symbol @ ("+" | "-" | "!" | "~" | "++" | "--" | "&")) = self.peek().kind
        else {
            return self.stepped();
        };
        if symbol == "-" && matches!(self.peek_at(1).kind, Kind::Number(_)) {
            let literal = self.literal()?;
            return self.finish(start, ExprKind::Literal(literal));
        }
        self.advance();
        let operand = Box::new(self.nested(Self::unary)?);
        let kind = match symbol {
            "+" => ExprKind::Unary(Unary::Plus, operand),
            "-" => ExprKind::Unary(Unary::Negate, operand),
            "!" => ExprKind::Unary(Unary::Not, operand),
            "~" => ExprKind::Unary(Unary::Complement, operand),
            "++" => ExprKind::Step {
                variable: operand,
                by: 1,
                yields_old: false,
            },
            "--" => ExprKind::Step {
                variable: operand,
                by: -1,
                yields_old: false,
            },
            _ => address_of(*operand)?,
        };
        self.finish(start, kind)
    }

    fn stepped(&mut self) -> Result<Expr> {
        let operand = self.postfix()?;
        // Statements need no separator, so after anything else `++` starts the next one.
        let assignable = matches!(operand.kind, ExprKind::Variable(_) | ExprKind::Index(..));
        let by = match self.peek().kind {
            Kind::Operator("++") if assignable => 1,
            Kind::Operator("--") if assignable => -1,
            _ => return Ok(operand),
        };
        self.advance();
        self.finish(
            operand.span,
            ExprKind::Step {
                variable: Box::new(operand),
                by,
                yields_old: true,
            },
        )
    }

    pub(super) fn postfix(&mut self) -> Result<Expr> {
        let start = self.peek().span;
        if let Some(word) = self.peek().word().filter(|word| word.starts_with('$')) {
            let (name, pretty) = split_pretty(word);
            if name.is_empty() {
                return Err(self.expected("an expression"));
            }
            self.advance();
            return self.target(
                Expr {
                    kind: ExprKind::Variable(name.into()),
                    span: start,
                    height: 1,
                },
                pretty,
            );
        }
        let mut base = self.primary()?;
        let called = if let ExprKind::Call(name, _) = &base.kind {
            &*name.text
        } else {
            ""
        };
        if matches!(called, "@cast" | "@var") {
            return self.target(base, None);
        }
        let indexable = called.starts_with("@hist_") || matches!(base.kind, ExprKind::Variable(_));
        if indexable && self.take("[") {
            let keys = self.list_to("]", Self::key)?;
            base = self.finish(start, ExprKind::Index(Box::new(base), keys))?;
        }
        if self.peek().is("->") {
            self.target(base, None)
        } else {
            Ok(base)
        }
    }

    /// The members, indices and `$` that follow `root`.
    fn target(&mut self, root: Expr, mut pretty: Option<Depth>) -> Result<Expr> {
        let depth = self.depth;
        let mut steps = Vec::new();
        while pretty.is_none() {
            self.descend()?;
            if self.take("->") {
                let word = self
                    .peek()
                    .word()
                    .ok_or_else(|| self.expected("the name of a member"))?;
                let member;
                (member, pretty) = split_pretty(word);
                steps.push(Step::Member(member.into()));
                self.advance();
            } else if self.take("[") {
                steps.push(Step::Index(self.expression()?));
                self.expect("]")?;
            } else if self.take("$") {
                pretty = Some(Depth::Flat);
            } else if self.take("$$") {
                pretty = Some(Depth::Deep);
            } else {
                break;
            }
        }
        self.depth = depth;
        self.finish(
            root.span,
            ExprKind::Target(Box::new(Target {
                root,
                steps,
                pretty,
                address_of: false,
            })),
        )
    }

    fn key(&mut self) -> Result<Expr> {
        let start = self.peek().span;
        if self.take("*") {
            self.finish(start, ExprKind::Wildcard)
        } else {
            self.expression()
        }
    }

    fn primary(&mut self) -> Result<Expr> {
        let token = self.peek();
        let kind = match &token.kind {
            Kind::Number(_) | Kind::Text(_) => ExprKind::Literal(self.literal()?),
            Kind::Operator("(") => self.parenthesised()?.kind,
            Kind::Operator("[") => {
                self.advance();
                let keys = self.list_to("]", Self::key)?;
                self.expect("in")?;
                ExprKind::Contains {
                    keys,
                    array: self.name("an array")?,
                }
            }
            Kind::Word(word) if word.starts_with('@') => {
                self.advance();
                let arguments = if self.take("(") {
                    self.list_to(")", Self::expression)?
                } else {
                    Vec::new()
                };
                ExprKind::Call(
                    Name {
                        text: word.clone(),
                        span: token.span,
                    },
                    arguments,
                )
            }
            _ => match (self.name("an expression")?, self.take("(")) {
                (name, true) => ExprKind::Call(name, self.list_to(")", Self::expression)?),
                (name, false) => ExprKind::Variable(name.text),
            },
        };
        self.finish(token.span, kind)
    }
}

fn join(symbol: &str, left: Box<Expr>, right: Box<Expr>) -> ExprKind {
    match (Binary::from_symbol(symbol), symbol) {
        (Some(op), _) => ExprKind::Binary(op, left, right),
        (None, "&&") => ExprKind::And(left, right),
        (None, "||") => ExprKind::Or(left, right),
        (None, _) => ExprKind::Matches {
            text: left,
            pattern: right,
            negated: symbol == "!~",
        },
    }
}

fn address_of(operand: Expr) -> Result<ExprKind> {
    match operand.kind {
        ExprKind::Target(mut target) if target.pretty.is_none() && !target.address_of => {
            target.address_of = true;
            Ok(ExprKind::Target(target))
        }
        _ => Err(Diagnostic::parse(operand.span, "this has no address")
            .help("`&` applies to the target's variables: `&$x`, `&@cast(p, \"node\")->next`")),
    }
}
