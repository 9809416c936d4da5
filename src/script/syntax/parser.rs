//! Tokens to declarations, probe points and statements, by recursive descent.

use super::ast::*;
use super::lexer::{Kind, Token};
use crate::matcher::{Argument, Component, MAX_COMPONENTS, MAX_POINTS};
use crate::script::diagnostic::{Diagnostic, Result, Span};
use crate::script::operator::Extractor;
use crate::script::value::{Type, Value};
use std::{ffi::OsStr, os::unix::ffi::OsStrExt, rc::Rc};

/// Statements, brackets and operands within each other.
const MAX_DEPTH: usize = 256;
/// What all the braces of a file may multiply out to.
const MAX_COPIED_BYTES: usize = 64 << 20;
const MAX_LITERAL_BYTES: usize = 1 << 20;

const KEYWORDS: [&str; 18] = [
    "probe", "global", "private", "function", "if", "else", "for", "foreach", "in", "limit",
    "while", "return", "delete", "break", "continue", "next", "try", "catch",
];

/// `tokens` ends with an `End`.
pub fn parse(tokens: &[Token]) -> Result<File> {
    if let Some(token) = tokens.iter().find(|token| token.kind == Kind::EmbeddedC) {
        let opening = Span {
            end: token.span.start + 2,
            ..token.span
        };
        return Err(Diagnostic::parse(opening, "embedded C is not supported: scripts are interpreted, not compiled")
            .help("write it as a script function; `@cast` and `user_int` and its kin read the target's memory"));
    }
    Parser {
        tokens,
        at: 0,
        depth: 0,
        copied_bytes: 0,
    }
    .file()
}

pub(super) struct Parser<'a> {
    tokens: &'a [Token],
    at: usize,
    pub(super) depth: usize,
    copied_bytes: usize,
}

/// Moving through the tokens.
impl<'a> Parser<'a> {
    pub(super) fn peek(&self) -> &'a Token {
        self.peek_at(0)
    }

    pub(super) fn peek_at(&self, ahead: usize) -> &'a Token {
        &self.tokens[(self.at + ahead).min(self.tokens.len() - 1)]
    }

    pub(super) fn advance(&mut self) -> &'a Token {
        let token = self.peek();
        self.at = (self.at + 1).min(self.tokens.len() - 1);
        token
    }

    /// From `start` to the token last taken.
    pub(super) fn since(&self, start: Span) -> Span {
        start.to(self.tokens[self.at.saturating_sub(1)].span)
    }

    pub(super) fn take(&mut self, text: &str) -> bool {
        let found = self.peek().is(text);
        self.at += usize::from(found);
        found
    }

    pub(super) fn expect(&mut self, text: &str) -> Result<()> {
        if self.take(text) {
            return Ok(());
        }
        Err(self
            .expected(&format!("`{text}`"))
            .help(format!("add `{text}`")))
    }

    pub(super) fn expected(&self, what: &str) -> Diagnostic {
        Diagnostic::parse(
            self.peek().span,
            format!("expected {what}, found {}", self.peek().describe()),
        )
    }

    /// Accounts for one more level of the tree. The caller restores `depth`.
    pub(super) fn descend(&mut self) -> Result<()> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            let error = Diagnostic::parse(
                self.peek().span,
                format!("this nests more than {MAX_DEPTH} deep"),
            );
            return Err(error.help("split it into several statements"));
        }
        Ok(())
    }

    pub(super) fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let depth = self.depth;
        self.descend()?;
        let parsed = parse(self);
        self.depth = depth;
        parsed
    }

    /// One or more, with commas between.
    pub(super) fn list<T>(
        &mut self,
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.take(",") {
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// Any number, up to and with `closing`.
    pub(super) fn list_to<T>(
        &mut self,
        closing: &str,
        item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let items = if self.peek().is(closing) {
            Vec::new()
        } else {
            self.list(item)?
        };
        self.expect(closing)?;
        Ok(items)
    }

    pub(super) fn name(&mut self, what: &str) -> Result<Name> {
        match self.peek().word() {
            Some(word) if !word.starts_with(['@', '$']) && !KEYWORDS.contains(&&**word) => {
                Ok(Name {
                    text: word.clone(),
                    span: self.advance().span,
                })
            }
            _ => Err(self.expected(what)),
        }
    }

    /// A number with its sign, or adjacent strings joined.
    pub(super) fn literal(&mut self) -> Result<Value> {
        let negative = self.take("-");
        match self.peek().kind {
            Kind::Number(number) => {
                self.advance();
                Ok(Value::Long(if negative {
                    number.wrapping_neg()
                } else {
                    number
                }))
            }
            Kind::Text(_) if !negative => {
                let mut joined = Vec::new();
                while let Kind::Text(text) = &self.peek().kind {
                    if joined.len() + text.len() > MAX_LITERAL_BYTES {
                        let message = format!(
                            "a string literal can have at most {} MiB",
                            MAX_LITERAL_BYTES >> 20
                        );
                        return Err(Diagnostic::parse(self.peek().span, message)
                            .help("print it in several parts"));
                    }
                    joined.extend_from_slice(text);
                    self.advance();
                }
                Ok(joined.into())
            }
            _ => Err(self.expected("a number or a string")),
        }
    }

    fn positive(&mut self) -> Result<i64> {
        match self.peek().kind {
            Kind::Number(number @ 1..) => self.literal().map(|_| number),
            _ => Err(self.expected("a number above 0")),
        }
    }
}

/// Declarations.
impl Parser<'_> {
    fn file(&mut self) -> Result<File> {
        let mut file = File::default();
        while self.peek().kind != Kind::End {
            let private = self.take("private");
            if self.take("function") {
                file.functions.push(self.function(private)?);
            } else if self.take("global") || private {
                file.globals
                    .extend(self.list(|parser| parser.global(private))?);
            } else if self.take("probe") {
                self.probe(&mut file)?;
            } else if !self.take(";") {
                let word = self.peek().word().map_or("", |word| word);
                let error = self.expected("`probe`, `global` or `function`");
                let error = error.help("statements belong in a probe: `probe begin { ... }`");
                return Err(error.suggest(word, ["probe", "global", "function", "private"]));
            }
        }
        Ok(file)
    }

    fn global(&mut self, private: bool) -> Result<Global> {
        let name = self.name("the name of a global")?;
        let wraps = self.take("%");
        let mut capacity = None;
        if self.take("[") {
            capacity = Some(self.positive()? as usize);
            self.expect("]")?;
        }
        let initial = (!wraps && capacity.is_none() && self.take("="))
            .then(|| self.literal())
            .transpose()?;
        Ok(Global {
            name,
            private,
            wraps,
            capacity,
            initial,
        })
    }

    fn function(&mut self, private: bool) -> Result<Function> {
        let name = self.name("the name of a function")?;
        let returns = self.annotation()?;
        self.expect("(")?;
        let parameters = self.list_to(")", |parser| {
            Ok((parser.name("a parameter")?, parser.annotation()?))
        })?;
        let priority = self.take(":").then(|| self.positive()).transpose()?;
        Ok(Function {
            name,
            private,
            returns,
            parameters,
            priority,
            body: self.block()?,
        })
    }

    fn annotation(&mut self) -> Result<Option<Type>> {
        if !self.take(":") {
            Ok(None)
        } else if self.take("long") {
            Ok(Some(Type::Long))
        } else if self.take("string") {
            Ok(Some(Type::Text))
        } else {
            Err(self.expected("`long` or `string`"))
        }
    }

    fn probe(&mut self, file: &mut File) -> Result<()> {
        let points = self.points()?;
        let follows = self.take("+=");
        if !follows && !self.take("=") {
            file.probes.push(Probe {
                points,
                body: self.block()?,
            });
            return Ok(());
        }
        let (names, points, first) = (points, self.points()?, Some(self.block()?));
        let (prologue, epilogue) = if follows {
            (None, first)
        } else {
            (first, self.take(",").then(|| self.block()).transpose()?)
        };
        file.aliases.push(Alias {
            names,
            points,
            prologue,
            epilogue,
        });
        Ok(())
    }
}

/// Probe points.
impl Parser<'_> {
    fn points(&mut self) -> Result<Vec<Point>> {
        Ok(self.list(Self::point)?.into_iter().flatten().collect())
    }

    fn point(&mut self) -> Result<Vec<Point>> {
        let start = self.peek().span;
        let mut points = vec![Point {
            components: Vec::new(),
            optional: false,
            sufficient: false,
            gate: None,
            span: start,
        }];
        loop {
            self.extend_points(&mut points)?;
            if points
                .iter()
                .any(|point| point.components.len() > MAX_COMPONENTS)
            {
                return Err(Diagnostic::parse(
                    start,
                    format!("a probe point has at most {MAX_COMPONENTS} components"),
                ));
            }
            if !self.take(".") {
                break;
            }
        }
        let span = self.since(start);
        let sufficient = self.take("!");
        let optional = sufficient || self.take("?");
        let gate = self
            .take("if")
            .then(|| self.parenthesised())
            .transpose()?
            .map(Rc::new);
        for point in &mut points {
            point.span = span;
            point.optional |= optional;
            point.gate = gate.clone();
        }
        if let Some(last) = points.last_mut() {
            last.sufficient |= sufficient;
        }
        Ok(points)
    }

    /// Adds the next component to each point, or each of the alternatives in braces.
    fn extend_points(&mut self, points: &mut Vec<Point>) -> Result<()> {
        let opening = self.peek().span;
        if !self.take("{") {
            let component = self.component()?;
            self.copy((points.len() - 1) * component.bytes(), opening)?;
            points
                .iter_mut()
                .for_each(|point| point.components.push(component.clone()));
            return Ok(());
        }
        let tails = self.nested(Self::points)?;
        self.expect("}")?;
        if points.len() * tails.len() > MAX_POINTS {
            return Err(Diagnostic::parse(
                opening,
                format!("these braces give more than {MAX_POINTS} probe points"),
            ));
        }
        if let Some(gate) = tails.iter().find_map(|tail| tail.gate.as_ref()) {
            return Err(
                Diagnostic::parse(gate.span, "a gate cannot be inside braces")
                    .help("put it after the `}`"),
            );
        }
        let bytes = |points: &[Point]| {
            points
                .iter()
                .flat_map(|point| &point.components)
                .map(Component::bytes)
                .sum::<usize>()
        };
        self.copy(
            bytes(points) * tails.len() + bytes(&tails) * points.len(),
            opening,
        )?;
        let join = |head: &Point, tail: &Point| Point {
            components: [&head.components[..], &tail.components].concat(),
            optional: head.optional || tail.optional,
            ..tail.clone()
        };
        *points = points
            .iter()
            .flat_map(|head| tails.iter().map(|tail| join(head, tail)))
            .collect();
        Ok(())
    }

    fn copy(&mut self, bytes: usize, span: Span) -> Result<()> {
        self.copied_bytes += bytes;
        if self.copied_bytes > MAX_COPIED_BYTES {
            let message = format!(
                "the script's braces give more than {} MiB of probe points",
                MAX_COPIED_BYTES >> 20
            );
            return Err(Diagnostic::parse(span, message).help("use wildcards"));
        }
        Ok(())
    }

    fn component(&mut self) -> Result<Component> {
        // A name with wildcards is several tokens that touch.
        let mut name = String::new();
        let mut end = self.peek().span.start;
        while self.peek().span.start == end {
            match &self.peek().kind {
                Kind::Word(word) => name += word,
                Kind::Operator("*") => name.push('*'),
                _ => break,
            }
            end = self.advance().span.end;
        }
        if name.is_empty() {
            return Err(self
                .expected("a probe point")
                .help("such as `begin` or `process(\"ls\").function(\"main\")`"));
        }
        let mut argument = None;
        if self.take("(") {
            argument = Some(match self.literal()? {
                Value::Long(number) => Argument::Number(number),
                Value::Text(text) => Argument::Text(OsStr::from_bytes(&text).into()),
            });
            self.expect(")")?;
        }
        Ok(Component { name, argument })
    }
}

/// Statements.
impl Parser<'_> {
    fn block(&mut self) -> Result<Statement> {
        let span = self.peek().span;
        self.expect("{")?;
        let mut statements = Vec::new();
        while !self.take("}") {
            if self.peek().kind == Kind::End || self.peek().is("probe") {
                return Err(self
                    .expected("`}`")
                    .related(span, "to close this")
                    .help("add `}`"));
            }
            if !self.take(";") {
                statements.push(self.statement()?);
            }
        }
        Ok(Statement {
            kind: StatementKind::Block(statements),
            span,
        })
    }

    fn statement(&mut self) -> Result<Statement> {
        let span = self.peek().span;
        let kind = self.nested(Self::statement_kind)?;
        Ok(Statement { kind, span })
    }

    fn statement_kind(&mut self) -> Result<StatementKind> {
        if self.peek().is("{") {
            return Ok(self.block()?.kind);
        } else if self.take(";") {
            return Ok(StatementKind::Block(Vec::new()));
        }
        let parse = match self.peek().word().map_or("", |word| word) {
            "if" => Self::if_statement,
            "while" => Self::while_loop,
            "for" => Self::for_loop,
            "foreach" => Self::foreach,
            "try" => Self::try_catch,
            _ => return self.simple_statement(),
        };
        self.advance();
        parse(self)
    }

    fn simple_statement(&mut self) -> Result<StatementKind> {
        let kind = if self.take("return") {
            let bare = self.peek().is(";") || self.peek().is("}");
            StatementKind::Return((!bare).then(|| self.expression()).transpose()?)
        } else if self.take("delete") {
            StatementKind::Delete(self.expression()?)
        } else if self.take("next") {
            StatementKind::Next
        } else if self.take("break") {
            StatementKind::Break
        } else if self.take("continue") {
            StatementKind::Continue
        } else {
            StatementKind::Expr(self.expression()?)
        };
        self.take(";");
        Ok(kind)
    }

    fn if_statement(&mut self) -> Result<StatementKind> {
        let mut arms = Vec::new();
        loop {
            arms.push((self.parenthesised()?, self.statement()?));
            if self.peek().is(";") && self.peek_at(1).is("else") {
                self.advance();
            }
            if !self.take("else") {
                return Ok(StatementKind::If {
                    arms,
                    otherwise: None,
                });
            }
            if !self.take("if") {
                return Ok(StatementKind::If {
                    arms,
                    otherwise: Some(Box::new(self.statement()?)),
                });
            }
        }
    }

    fn while_loop(&mut self) -> Result<StatementKind> {
        let test = Some(self.parenthesised()?);
        Ok(StatementKind::Loop {
            start: None,
            test,
            step: None,
            body: Box::new(self.statement()?),
        })
    }

    fn for_loop(&mut self) -> Result<StatementKind> {
        self.expect("(")?;
        let mut clause = |closing| {
            let clause = (!self.peek().is(closing))
                .then(|| self.expression())
                .transpose()?;
            self.expect(closing).map(|()| clause)
        };
        let (start, test, step) = (clause(";")?, clause(";")?, clause(")")?);
        Ok(StatementKind::Loop {
            start,
            test,
            step,
            body: Box::new(self.statement()?),
        })
    }

    fn try_catch(&mut self) -> Result<StatementKind> {
        let body = Box::new(self.block()?);
        self.expect("catch")?;
        let mut message = None;
        if self.take("(") {
            message = Some(self.name("a variable for the message")?);
            self.expect(")")?;
        }
        Ok(StatementKind::Try {
            body,
            message,
            handler: Box::new(self.block()?),
        })
    }

    /// `(value- = [a, b+] in array[x, *] @sum- limit n)`, with at most one of the signs.
    fn foreach(&mut self) -> Result<StatementKind> {
        self.expect("(")?;
        let (mut order, mut value) = (None, None);
        let signed = self.peek_at(1).is("+") || self.peek_at(1).is("-");
        if self.peek_at(1 + usize::from(signed)).is("=") {
            value = Some(self.name("a variable")?);
            self.sort_sign(SortKey::Value(None), &mut order)?;
            self.advance();
        }
        let mut index = 0;
        let bracketed = self.take("[");
        let mut key = |parser: &mut Self| {
            let name = parser.name("a variable")?;
            index += 1;
            parser
                .sort_sign(SortKey::Key(index - 1), &mut order)
                .map(|()| name)
        };
        let keys = if bracketed {
            self.list_to("]", key)?
        } else {
            vec![key(self)?]
        };
        self.expect("in")?;
        let over = self.postfix()?;
        let extractor = self.peek().word().and_then(|word| Extractor::named(word));
        self.at += usize::from(extractor.is_some());
        self.sort_sign(SortKey::Value(extractor), &mut order)?;
        let limit = self.take("limit").then(|| self.expression()).transpose()?;
        self.expect(")")?;
        Ok(StatementKind::Foreach(Box::new(Foreach {
            value,
            keys,
            over,
            order,
            limit,
            body: self.statement()?,
        })))
    }

    fn sort_sign(&mut self, by: SortKey, order: &mut Option<Order>) -> Result<()> {
        let span = self.peek().span;
        let descending = self.take("-");
        if (descending || self.take("+")) && order.replace(Order { by, descending }).is_some() {
            return Err(
                Diagnostic::parse(span, "a `foreach` sorts by one thing only")
                    .help("remove one of the signs"),
            );
        }
        Ok(())
    }
}
