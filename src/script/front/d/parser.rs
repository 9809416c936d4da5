//! Tokens to a syntax tree, by recursive descent.
//!
//! This file moves through the tokens, and parses clauses. `declaration` and `expression` add the
//! methods for the rest. As in C, the parser must know which names are types.

use super::ast::{DClause, DItem, DStatement};
use super::lexer::{DToken, DTokenKind, Lexed};
use crate::script::diagnostic::{Diagnostic, Result, Span};
use crate::script::front::ast::Identifier;
use rustc_hash::FxHashSet;
use std::rc::Rc;

/// How deep statements, types and operands may lie within each other, with each link of a chain such
/// as `a + b + c` counted as a level. Every later pass recurses over the tree, on our own stack.
const MAX_DEPTH: usize = 256;

const KEYWORDS: &str = "auto break case char const continue default do double else enum extern \
    float for goto if inline int long offsetof register restrict return self short signed sizeof \
    static string stringof struct switch this translator typedef union unsigned void volatile \
    while xlate";

/// `typedefs` has the names that are types so far, and gets those that this program declares.
pub fn parse(lexed: &Lexed, typedefs: &mut FxHashSet<Rc<str>>) -> Result<Vec<DItem>> {
    let mut parser = DParser {
        tokens: &lexed.tokens,
        at: 0,
        depth: 0,
        typedefs,
    };
    let mut items = Vec::new();
    while parser.peek().kind != DTokenKind::End {
        if parser.take(";") {
            continue;
        }
        match parser.starts_declaration() {
            true => items.extend(parser.top_level_declaration()?),
            false => items.push(DItem::Clause(parser.clause()?)),
        }
    }
    Ok(items)
}

pub(super) struct DParser<'a> {
    tokens: &'a [DToken],
    at: usize,
    /// How deep in the tree the parser is.
    pub depth: usize,
    pub typedefs: &'a mut FxHashSet<Rc<str>>,
}

/// Whether the token could name a variable, a type or a function.
pub(super) fn is_name(token: &DToken) -> bool {
    let word = token.spelling();
    word.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_' || first == '`')
        && !KEYWORDS.split(' ').any(|keyword| keyword == word)
}

/// Moving through the tokens.
impl<'a> DParser<'a> {
    pub fn peek(&self) -> &'a DToken {
        self.peek_at(0)
    }

    pub fn peek_at(&self, ahead: usize) -> &'a DToken {
        &self.tokens[(self.at + ahead).min(self.tokens.len() - 1)]
    }

    pub fn advance(&mut self) -> &'a DToken {
        let token = self.peek();
        self.at = (self.at + 1).min(self.tokens.len() - 1);
        token
    }

    /// From `start` to the token last taken.
    pub fn since(&self, start: Span) -> Span {
        start.to(self.tokens[self.at.saturating_sub(1)].span)
    }

    /// Takes the next token if it is this operator or word, and says whether it was.
    pub fn take(&mut self, text: &str) -> bool {
        let found = self.peek().is(text);
        if found {
            self.at += 1;
        }
        found
    }

    pub fn expect(&mut self, text: &str) -> Result<()> {
        if self.take(text) {
            return Ok(());
        }
        Err(self.expected(&format!("`{text}`")))
    }

    /// The error for the next token, which should have been `what`.
    pub fn expected(&self, what: &str) -> Diagnostic {
        let found = self.peek();
        Diagnostic::parse(
            found.span,
            format!("expected {what}, found {}", found.describe()),
        )
    }

    /// Accounts for one more level of the tree. `nested` restores the depth.
    pub fn descend(&mut self) -> Result<()> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            let message = format!("this nests or chains more than {MAX_DEPTH} deep");
            return Err(Diagnostic::parse(self.peek().span, message)
                .help("split it into several statements"));
        }
        Ok(())
    }

    /// Parses something one level deeper in the tree.
    pub fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let depth = self.depth;
        self.descend()?;
        let parsed = parse(self);
        self.depth = depth;
        parsed
    }

    /// Any number with commas between, up to and with `closing`.
    pub fn list_to<T>(
        &mut self,
        closing: &str,
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut items = Vec::new();
        if self.take(closing) {
            return Ok(items);
        }
        loop {
            items.push(item(self)?);
            if !self.take(",") {
                self.expect(closing)?;
                return Ok(items);
            }
        }
    }

    /// A word that is no keyword. `what` is how the error calls it.
    pub fn name(&mut self, what: &str) -> Result<Identifier> {
        if !is_name(self.peek()) {
            return Err(self.expected(what));
        }
        Ok(self.word())
    }

    /// Takes the next token as a name, whatever it is.
    pub fn word(&mut self) -> Identifier {
        let token = self.advance();
        Identifier {
            text: token.spelling().into(),
            span: token.span,
        }
    }

    /// Whether the next token is the `/` that closes a predicate, and not a division.
    pub fn ends_predicate(&self) -> bool {
        let after = self.peek_at(1);
        self.peek().is("/") && (after.is("{") || after.is(";") || after.kind == DTokenKind::End)
    }
}

/// Clauses.
impl DParser<'_> {
    fn clause(&mut self) -> Result<DClause> {
        let mut descriptions = vec![self.description()?];
        while self.take(",") {
            descriptions.push(self.description()?);
        }
        let mut predicate = None;
        if self.take("/") {
            predicate = Some(self.expression()?);
            if !self.take("/") {
                return Err(self.expected("the `/` that ends the predicate"));
            }
        }
        // As in `dtrace -n BEGIN`, the last clause needs no braces.
        let mut body = Vec::new();
        if self.peek().kind != DTokenKind::End {
            body = self.block()?;
        }
        Ok(DClause {
            descriptions,
            predicate,
            body,
        })
    }

    /// A description is all the tokens that touch.
    fn description(&mut self) -> Result<Identifier> {
        let start = self.peek().span;
        let mut text = String::new();
        let mut end = start.start;
        loop {
            let token = self.peek();
            let is_part = match &token.kind {
                DTokenKind::Word(_) => true,
                DTokenKind::Operator(operator) => {
                    !operator.contains(['/', ',', ';', '{', '}', '(', ')', '='])
                }
                _ => false,
            };
            if !is_part || token.span.start != end || token.span.source != start.source {
                break;
            }
            text += token.spelling();
            end = self.advance().span.end;
        }
        if text.is_empty() {
            let error = self.expected("a probe description or a declaration");
            return Err(
                error.help("a clause is `provider:module:function:name /predicate/ { actions }`")
            );
        }
        Ok(Identifier {
            text: text.into(),
            span: self.since(start),
        })
    }

    fn block(&mut self) -> Result<Vec<DStatement>> {
        let opening = self.peek().span;
        self.expect("{")?;
        let mut statements = Vec::new();
        while !self.take("}") {
            if self.peek().kind == DTokenKind::End {
                return Err(self.expected("`}`").related(opening, "to close this"));
            }
            if !self.take(";") {
                statements.push(self.nested(Self::statement)?);
            }
        }
        Ok(statements)
    }

    fn statement(&mut self) -> Result<DStatement> {
        if self.take("if") {
            self.expect("(")?;
            let test = self.expression()?;
            self.expect(")")?;
            let then = self.branch()?;
            let otherwise = if self.take("else") {
                self.branch()?
            } else {
                Vec::new()
            };
            return Ok(DStatement::If {
                test,
                then,
                otherwise,
            });
        }
        if ["for", "while", "do", "goto"].contains(&self.peek().spelling()) {
            let error = Diagnostic::parse(self.peek().span, "D has no loops");
            return Err(
                error.help("repeat the clause, or write the script in SystemTap's language")
            );
        }
        if self.starts_type(0) || self.peek().is("typedef") {
            let error =
                Diagnostic::parse(self.peek().span, "a declaration cannot be inside a clause");
            return Err(error
                .help("move it above the clause; a variable is also declared by assigning to it"));
        }
        let expression = self.expression()?;
        if !self.peek().is("}") {
            self.expect(";")?;
        }
        Ok(DStatement::Expression(expression))
    }

    fn branch(&mut self) -> Result<Vec<DStatement>> {
        if self.peek().is("{") {
            return self.block();
        }
        Ok(vec![self.nested(Self::statement)?])
    }
}
