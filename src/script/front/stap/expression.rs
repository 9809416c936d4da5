//! Tokens to expressions, by precedence climbing.

use super::lexer::{Token, TokenKind};
use super::parser::StapParser;
use crate::script::diagnostic::{Diagnostic, Result, Span};
use crate::script::front::ast::{AccessStep, Expression, ExpressionKind, Identifier, TargetAccess};
use crate::script::operator::{BinaryOperator, UnaryOperator};
use crate::vars::Depth;

/// Every later pass recurses over the tree. The parser's own depth does not bound its height, since
/// a chain such as `a || b || c` is read in a loop.
const MAX_HEIGHT: u16 = 1024;

/// The infix operators by precedence, loosest first.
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

/// If the token is an infix operator: its index in `LEVELS`, and its symbol.
fn infix(token: &Token) -> Option<(usize, &'static str)> {
    for (level, symbols) in LEVELS.iter().enumerate() {
        if let Some(symbol) = symbols.iter().find(|symbol| token.is(symbol)) {
            return Some((level, symbol));
        }
    }
    None
}

/// Splits the `$` or `$$` that asks for pretty-printing off a name.
fn split_pretty(word: &str) -> (&str, Option<Depth>) {
    let name = word.trim_end_matches('$');
    let depth = match word.len() - name.len() {
        0 => None,
        1 => Some(Depth::Flat),
        _ => Some(Depth::Deep),
    };
    (name, depth)
}

impl StapParser<'_> {
    /// Makes the expression that runs from `start` to the token last taken.
    fn finish(&self, start: Span, kind: ExpressionKind) -> Result<Expression> {
        let height = 1 + kind
            .operands()
            .iter()
            .map(|operand| operand.height)
            .max()
            .unwrap_or(0);
        if height > MAX_HEIGHT {
            let error = Diagnostic::parse(
                self.peek().span,
                format!("this expression chains more than {MAX_HEIGHT} operators"),
            );
            return Err(
                error.help("split it into several statements, or look the values up in an array")
            );
        }
        Ok(Expression {
            kind,
            span: self.since(start),
            height,
        })
    }

    pub(super) fn parenthesised(&mut self) -> Result<Expression> {
        self.expect("(")?;
        let inner = self.expression()?;
        self.expect(")")?;
        Ok(inner)
    }

    pub(super) fn expression(&mut self) -> Result<Expression> {
        self.nested(Self::assignment)
    }

    /// The operators that group to the right: assignments, `<<<` and `?:`.
    fn assignment(&mut self) -> Result<Expression> {
        let left = self.binary(0)?;
        let start = left.span;
        let TokenKind::Operator(symbol) = self.peek().kind else {
            return Ok(left);
        };
        let op = symbol
            .strip_suffix('=')
            .and_then(BinaryOperator::from_symbol);
        if op.is_none() && !matches!(symbol, "?" | "<<<" | "=") {
            return Ok(left);
        }
        self.advance();
        let right = self.expression()?;
        let kind = match symbol {
            "?" => {
                self.expect(":")?;
                ExpressionKind::Choice(Box::new([left, right, self.expression()?]))
            }
            "<<<" => ExpressionKind::Accumulate {
                into: Box::new(left),
                value: Box::new(right),
            },
            _ => ExpressionKind::Assign {
                to: Box::new(left),
                op,
                value: Box::new(right),
            },
        };
        self.finish(start, kind)
    }

    /// Operators of `LEVELS[loosest]` and tighter.
    fn binary(&mut self, loosest: usize) -> Result<Expression> {
        let mut left = self.unary()?;
        while let Some((level, symbol)) = infix(self.peek())
            && level >= loosest
        {
            self.advance();
            let start = left.span;
            let kind = if symbol == "in" {
                ExpressionKind::Contains {
                    keys: vec![left],
                    array: self.name("an array")?,
                }
            } else {
                let right = self.nested(|parser| parser.binary(level + 1))?;
                join(symbol, Box::new(left), Box::new(right))
            };
            left = self.finish(start, kind)?;
        }
        Ok(left)
    }

    fn unary(&mut self) -> Result<Expression> {
        let start = self.peek().span;
        let TokenKind::Operator(symbol @ ("+" | "-" | "!" | "~" | "++" | "--" | "&")) =
            self.peek().kind
        else {
            return self.post_increment();
        };
        if symbol == "-" && matches!(self.peek_at(1).kind, TokenKind::Number(_)) {
            let literal = self.literal()?;
            return self.finish(start, ExpressionKind::Literal(literal));
        }
        self.advance();
        let operand = Box::new(self.nested(Self::unary)?);
        let kind = match symbol {
            "+" => ExpressionKind::Unary(UnaryOperator::Plus, operand),
            "-" => ExpressionKind::Unary(UnaryOperator::Negate, operand),
            "!" => ExpressionKind::Unary(UnaryOperator::Not, operand),
            "~" => ExpressionKind::Unary(UnaryOperator::Complement, operand),
            "++" => ExpressionKind::Increment {
                variable: operand,
                by: 1,
                yields_old: false,
            },
            "--" => ExpressionKind::Increment {
                variable: operand,
                by: -1,
                yields_old: false,
            },
            _ => address_of(*operand)?,
        };
        self.finish(start, kind)
    }

    /// An operand, with any `++` or `--` after it.
    fn post_increment(&mut self) -> Result<Expression> {
        let operand = self.postfix()?;
        // Statements need no separator, so after anything else `++` starts the next one.
        let assignable = matches!(
            operand.kind,
            ExpressionKind::Variable(_) | ExpressionKind::Index(..)
        );
        let by = match self.peek().kind {
            TokenKind::Operator("++") if assignable => 1,
            TokenKind::Operator("--") if assignable => -1,
            _ => return Ok(operand),
        };
        self.advance();
        self.finish(
            operand.span,
            ExpressionKind::Increment {
                variable: Box::new(operand),
                by,
                yields_old: true,
            },
        )
    }

    pub(super) fn postfix(&mut self) -> Result<Expression> {
        let start = self.peek().span;
        if let Some(word) = self.peek().word().filter(|word| word.starts_with('$')) {
            let (name, pretty) = split_pretty(word);
            if name.is_empty() {
                return Err(self.expected("an expression"));
            }
            self.advance();
            return self.target(
                Expression {
                    kind: ExpressionKind::Variable(name.into()),
                    span: start,
                    height: 1,
                },
                pretty,
            );
        }
        let is_in_parentheses = self.peek().is("(");
        let mut base = self.primary()?;
        if is_in_parentheses && !self.indexes_pointers && self.peek().is("[") {
            return Ok(base);
        }
        // `a[0]` is an element of an array of the script's, and `(a)[0]` is what `a` points to.
        if is_in_parentheses
            && self.peek().is("[")
            && self.peek().span.start == self.since(start).end
        {
            return self.target(base, None);
        }
        let called = if let ExpressionKind::Call(name, _) = &base.kind {
            &*name.text
        } else {
            ""
        };
        if matches!(called, "@cast" | "@var") {
            return self.target(base, None);
        }
        let indexable =
            called.starts_with("@hist_") || matches!(base.kind, ExpressionKind::Variable(_));
        if indexable && self.take("[") {
            let keys = self.list_to("]", Self::key)?;
            base = self.finish(start, ExpressionKind::Index(Box::new(base), keys))?;
        }
        if self.peek().is("->") {
            self.target(base, None)
        } else {
            Ok(base)
        }
    }

    /// The members, indices and `$` that follow `root`.
    fn target(&mut self, root: Expression, mut pretty: Option<Depth>) -> Result<Expression> {
        let depth = self.depth;
        let mut steps = Vec::new();
        while pretty.is_none() {
            self.descend()?;
            if self.take("->") {
                let word = self
                    .peek()
                    .word()
                    .ok_or_else(|| self.expected("the name of a member"))?;
                let (member, depth) = split_pretty(word);
                pretty = depth;
                steps.push(AccessStep::Member(member.into()));
                self.advance();
            } else if self.take("[") {
                steps.push(AccessStep::Index(self.expression()?));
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
            ExpressionKind::Target(Box::new(TargetAccess {
                root,
                steps,
                pretty,
                address_of: false,
            })),
        )
    }

    fn key(&mut self) -> Result<Expression> {
        let start = self.peek().span;
        if self.take("*") {
            self.finish(start, ExpressionKind::Wildcard)
        } else {
            self.expression()
        }
    }

    fn primary(&mut self) -> Result<Expression> {
        let token = self.peek();
        let kind = match &token.kind {
            TokenKind::Number(_) | TokenKind::Text(_) => ExpressionKind::Literal(self.literal()?),
            TokenKind::Operator("(") => self.parenthesised()?.kind,
            TokenKind::Operator("[") => {
                self.advance();
                let keys = self.list_to("]", Self::key)?;
                self.expect("in")?;
                ExpressionKind::Contains {
                    keys,
                    array: self.name("an array")?,
                }
            }
            TokenKind::Word(word) if word.starts_with('@') => {
                self.advance();
                let arguments = if self.take("(") {
                    self.list_to(")", Self::expression)?
                } else {
                    Vec::new()
                };
                ExpressionKind::Call(
                    Identifier {
                        text: word.clone(),
                        span: token.span,
                    },
                    arguments,
                )
            }
            _ => {
                let name = self.name("an expression")?;
                if self.take("(") {
                    let arguments = self.list_to(")", Self::expression)?;
                    ExpressionKind::Call(name, arguments)
                } else {
                    ExpressionKind::Variable(name.text)
                }
            }
        };
        self.finish(token.span, kind)
    }
}

fn join(symbol: &str, left: Box<Expression>, right: Box<Expression>) -> ExpressionKind {
    match (BinaryOperator::from_symbol(symbol), symbol) {
        (Some(op), _) => ExpressionKind::Binary(op, left, right),
        (None, "&&") => ExpressionKind::And(left, right),
        (None, "||") => ExpressionKind::Or(left, right),
        (None, _) => ExpressionKind::Matches {
            text: left,
            pattern: right,
            negated: symbol == "!~",
        },
    }
}

fn address_of(operand: Expression) -> Result<ExpressionKind> {
    match operand.kind {
        ExpressionKind::Target(mut target) if target.pretty.is_none() && !target.address_of => {
            target.address_of = true;
            Ok(ExpressionKind::Target(target))
        }
        ExpressionKind::Target(_) => Err(Diagnostic::parse(operand.span, "this has no address")),
        // The grammar allows this, and the checker refuses it.
        _ => Ok(ExpressionKind::Target(Box::new(TargetAccess {
            root: operand,
            steps: Vec::new(),
            pretty: None,
            address_of: true,
        }))),
    }
}
