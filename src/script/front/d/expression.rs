//! Tokens to expressions, by precedence climbing.

use super::ast::{DExpr, DExprKind, IntegerLiteral, TypeName, VariableScope};
use super::lexer::DTokenKind;
use super::parser::DParser;
use crate::script::diagnostic::{Diagnostic, Result, Span};
use crate::script::front::ast::Identifier;

/// The infix operators by precedence, loosest first.
const LEVELS: [&[&str]; 11] = [
    &["||"],
    &["^^"],
    &["&&"],
    &["|"],
    &["^"],
    &["&"],
    &["==", "!="],
    &["<", "<=", ">", ">="],
    &["<<", ">>"],
    &["+", "-"],
    &["*", "/", "%"],
];

const ASSIGNMENTS: [&str; 11] = [
    "=", "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=", "<<=", ">>=",
];

impl DParser<'_> {
    /// Makes the expression that runs from `start` to the token last taken.
    fn finish(&self, start: Span, kind: DExprKind) -> DExpr {
        DExpr {
            kind,
            span: self.since(start),
        }
    }

    /// Assignments with commas between.
    pub fn expression(&mut self) -> Result<DExpr> {
        let depth = self.depth;
        let mut left = self.assignment()?;
        while self.take(",") {
            self.descend()?;
            let (start, right) = (left.span, self.assignment()?);
            left = self.finish(
                start,
                DExprKind::Binary(",", Box::new(left), Box::new(right)),
            );
        }
        self.depth = depth;
        Ok(left)
    }

    pub fn assignment(&mut self) -> Result<DExpr> {
        let to = self.conditional()?;
        let Some(symbol) = ASSIGNMENTS
            .into_iter()
            .find(|symbol| self.peek().is(symbol))
        else {
            return Ok(to);
        };
        self.advance();
        let op = symbol.strip_suffix('=').filter(|op| !op.is_empty());
        let value = Box::new(self.nested(Self::assignment)?);
        Ok(self.finish(
            to.span,
            DExprKind::Assign {
                to: Box::new(to),
                op,
                value,
            },
        ))
    }

    pub fn conditional(&mut self) -> Result<DExpr> {
        let test = self.nested(|parser| parser.binary(0))?;
        if !self.take("?") {
            return Ok(test);
        }
        let then = self.nested(Self::expression)?;
        self.expect(":")?;
        let otherwise = self.nested(Self::conditional)?;
        Ok(self.finish(
            test.span,
            DExprKind::Choice(Box::new([test, then, otherwise])),
        ))
    }

    /// If an infix operator comes next: its index in `LEVELS`, and its symbol.
    fn infix(&self) -> Option<(usize, &'static str)> {
        let DTokenKind::Operator(symbol) = self.peek().kind else {
            return None;
        };
        if self.ends_predicate() {
            return None;
        }
        Some((
            LEVELS
                .iter()
                .position(|symbols| symbols.contains(&symbol))?,
            symbol,
        ))
    }

    /// Operators of `LEVELS[loosest]` and tighter.
    fn binary(&mut self, loosest: usize) -> Result<DExpr> {
        let mut left = self.unary()?;
        while let Some((level, symbol)) = self.infix()
            && level >= loosest
        {
            self.advance();
            self.descend()?;
            let right = Box::new(self.nested(|parser| parser.binary(level + 1))?);
            left = self.finish(left.span, DExprKind::Binary(symbol, Box::new(left), right));
        }
        Ok(left)
    }

    fn bracketed_type(&mut self, opening: &str, closing: &str) -> Result<Box<TypeName>> {
        self.expect(opening)?;
        let ty = self.type_name()?;
        self.expect(closing)?;
        Ok(Box::new(ty))
    }

    fn operand(&mut self) -> Result<Box<DExpr>> {
        self.nested(Self::unary).map(Box::new)
    }

    fn unary(&mut self) -> Result<DExpr> {
        const PREFIXES: [&str; 8] = ["+", "-", "!", "~", "*", "&", "sizeof", "stringof"];
        let start = self.peek().span;
        let kind = if self.starts_cast(false) {
            DExprKind::Cast(self.bracketed_type("(", ")")?, self.operand()?)
        } else if let Some(by) = self.take_increment() {
            DExprKind::Increment {
                variable: self.operand()?,
                by,
                yields_old: false,
            }
        } else if let Some(symbol) = PREFIXES.into_iter().find(|symbol| self.peek().is(symbol)) {
            self.advance();
            match symbol == "sizeof" && self.starts_cast(true) {
                true => DExprKind::SizeOfType(self.bracketed_type("(", ")")?),
                false => DExprKind::Unary(symbol, self.operand()?),
            }
        } else {
            return self.nested(Self::postfix);
        };
        Ok(self.finish(start, kind))
    }

    /// Takes `++` or `--` if one comes next, and gives what it adds.
    fn take_increment(&mut self) -> Option<i64> {
        if self.take("++") {
            return Some(1);
        }
        self.take("--").then_some(-1)
    }

    fn postfix(&mut self) -> Result<DExpr> {
        let mut base = self.primary()?;
        loop {
            let start = base.span;
            let through_pointer = self.peek().is("->");
            let kind = if self.take("[") {
                if self.peek().is("]") {
                    return Err(self.expected("an index or a key"));
                }
                DExprKind::Index(Box::new(base), self.list_to("]", Self::assignment)?)
            } else if self.take("->") || self.take(".") {
                DExprKind::Member {
                    of: Box::new(base),
                    name: self.member_name()?,
                    through_pointer,
                }
            } else if let Some(by) = self.take_increment() {
                DExprKind::Increment {
                    variable: Box::new(base),
                    by,
                    yields_old: true,
                }
            } else {
                return Ok(base);
            };
            self.descend()?;
            base = self.finish(start, kind);
        }
    }

    /// The kernel's structures have members that are named as D's keywords are.
    fn member_name(&mut self) -> Result<Identifier> {
        if !self
            .peek()
            .spelling()
            .starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
        {
            return Err(self.expected("a name"));
        }
        Ok(self.word())
    }

    fn primary(&mut self) -> Result<DExpr> {
        let token = self.peek();
        let word = token.spelling();
        let kind = match &token.kind {
            DTokenKind::Text(_) => {
                let mut joined = Vec::new();
                while let DTokenKind::Text(text) = &self.peek().kind {
                    joined.extend_from_slice(text);
                    self.advance();
                }
                DExprKind::Text(joined.into())
            }
            &DTokenKind::Character(value) => {
                self.advance();
                DExprKind::Integer(IntegerLiteral {
                    value,
                    is_decimal: true,
                    is_unsigned: false,
                    is_long: false,
                })
            }
            DTokenKind::Operator("(") => {
                self.advance();
                let inner = self.expression()?;
                self.expect(")")?;
                inner.kind
            }
            _ if word.starts_with(|first: char| first.is_ascii_digit()) => self.number()?,
            _ if word.starts_with('$') => DExprKind::Macro(self.word().text),
            _ if word.starts_with('@') => DExprKind::Aggregation(self.word().text),
            _ => self.named()?,
        };
        Ok(self.finish(token.span, kind))
    }

    fn number(&mut self) -> Result<DExprKind> {
        let word = self.word();
        if self.peek().is(".") && self.peek().span.start == word.span.end {
            return Err(
                Diagnostic::parse(word.span, "D computes only with integers")
                    .help("scale the numbers up"),
            );
        }
        match IntegerLiteral::parse(&word.text) {
            Some(literal) => Ok(DExprKind::Integer(literal)),
            None => Err(Diagnostic::parse(
                word.span,
                format!("`{}` is not a number of 64 bits", word.text),
            )
            .help("write 42, 0x2a or 052")),
        }
    }

    /// An operand that starts with a word.
    fn named(&mut self) -> Result<DExprKind> {
        for (keyword, scope) in [
            ("self", VariableScope::Thread),
            ("this", VariableScope::Clause),
        ] {
            if self.take(keyword) {
                self.expect("->")?;
                return Ok(DExprKind::Name(scope, self.member_name()?.text));
            }
        }
        if self.take("offsetof") {
            self.expect("(")?;
            let ty = Box::new(self.type_name()?);
            self.expect(",")?;
            let member = self.member_name()?;
            self.expect(")")?;
            return Ok(DExprKind::OffsetOf(ty, member));
        }
        if self.take("xlate") {
            let ty = self.bracketed_type("<", ">")?;
            self.expect("(")?;
            let input = Box::new(self.expression()?);
            self.expect(")")?;
            return Ok(DExprKind::Translate(ty, input));
        }
        let name = self.name("an expression")?;
        if self.take("(") {
            return Ok(DExprKind::Call(name, self.list_to(")", Self::assignment)?));
        }
        Ok(DExprKind::Name(VariableScope::Global, name.text))
    }
}
