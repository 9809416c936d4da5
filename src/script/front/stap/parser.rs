//! Tokens to a syntax tree, by recursive descent.
//!
//! This file moves through the tokens and parses declarations. `points`, `statement` and
//! `expression` add the methods for the rest.

use super::lexer::{Token, TokenKind};
use crate::script::diagnostic::{Diagnostic, Result, Span};
use crate::script::dialect::Dialect;
use crate::script::front::ast::{
    Alias, FunctionDeclaration, GlobalDeclaration, Identifier, ParameterDeclaration,
    ProbeDeclaration, ScriptFile,
};
use crate::script::value::{ScriptType, ScriptValue};

/// How deep statements, brackets and operands may lie within each other. The parser recurses for
/// each, on our own stack.
const MAX_DEPTH: usize = 256;
/// Adjacent strings are joined, and macros can make very many of them.
const MAX_LITERAL_BYTES: usize = 1 << 20;

const KEYWORDS: [&str; 18] = [
    "probe", "global", "private", "function", "if", "else", "for", "foreach", "in", "limit",
    "while", "return", "delete", "break", "continue", "next", "try", "catch",
];

/// `tokens` ends with an `End`.
pub fn parse(tokens: &[Token], dialect: &Dialect) -> Result<ScriptFile> {
    if let Some(token) = tokens
        .iter()
        .find(|token| token.kind == TokenKind::EmbeddedC)
    {
        let opening = Span {
            end: token.span.start + 2,
            ..token.span
        };
        let message = "embedded C is not supported: scripts are interpreted, not compiled";
        let help = "write it as a script function; `@cast` and `user_int` and its kin read the \
                    target's memory";
        return Err(Diagnostic::parse(opening, message).help(help));
    }
    StapParser {
        tokens,
        at: 0,
        depth: 0,
        copied_bytes: 0,
        indexes_pointers: dialect.indexes_pointers(),
    }
    .file()
}

pub(super) struct StapParser<'a> {
    tokens: &'a [Token],
    at: usize,
    /// How deep in the tree the parser is.
    pub(super) depth: usize,
    /// What multiplying out the braces of probe points has copied so far.
    pub(super) copied_bytes: usize,
    pub(super) indexes_pointers: bool,
}

/// Moving through the tokens.
impl<'a> StapParser<'a> {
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

    /// Takes the next token if it is this operator or word, and says whether it was.
    pub(super) fn take(&mut self, text: &str) -> bool {
        let found = self.peek().is(text);
        if found {
            self.at += 1;
        }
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

    /// The error for the next token, which should have been `what`.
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

    /// Parses something one level deeper in the tree.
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

    /// A word that is no keyword. `what` is how the error calls it.
    pub(super) fn name(&mut self, what: &str) -> Result<Identifier> {
        match self.peek().word() {
            Some(word) if !word.starts_with(['@', '$']) && !KEYWORDS.contains(&&**word) => {
                Ok(Identifier {
                    text: word.clone(),
                    span: self.advance().span,
                })
            }
            _ => Err(self.expected(what)),
        }
    }

    /// A number with its sign, or adjacent strings joined.
    pub(super) fn literal(&mut self) -> Result<ScriptValue> {
        let negative = self.take("-");
        match self.peek().kind {
            TokenKind::Number(number) => {
                self.advance();
                Ok(ScriptValue::Long(if negative {
                    number.wrapping_neg()
                } else {
                    number
                }))
            }
            TokenKind::Text(_) if !negative => {
                let mut joined = Vec::new();
                while let TokenKind::Text(text) = &self.peek().kind {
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
            TokenKind::Number(number @ 1..) => {
                self.advance();
                Ok(number)
            }
            _ => Err(self.expected("a number above 0")),
        }
    }
}

/// Declarations.
impl StapParser<'_> {
    fn file(&mut self) -> Result<ScriptFile> {
        let mut file = ScriptFile::default();
        while self.peek().kind != TokenKind::End {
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

    fn global(&mut self, private: bool) -> Result<GlobalDeclaration> {
        let name = self.name("the name of a global")?;
        let wraps = self.take("%");
        let mut capacity = None;
        if self.take("[") {
            capacity = Some(self.positive()? as usize);
            self.expect("]")?;
        }
        let is_array = wraps || capacity.is_some();
        let mut initial = None;
        if !is_array && self.take("=") {
            initial = Some(self.literal()?);
        }
        Ok(GlobalDeclaration {
            name,
            private,
            wraps,
            capacity,
            initial,
        })
    }

    fn function(&mut self, private: bool) -> Result<FunctionDeclaration> {
        let name = self.name("the name of a function")?;
        let returns = self.annotation()?;
        self.expect("(")?;
        let parameters = self.list_to(")", |parser| {
            let name = parser.name("a parameter")?;
            Ok(ParameterDeclaration {
                name,
                ty: parser.annotation()?,
            })
        })?;
        let priority = if self.take(":") {
            Some(self.positive()?)
        } else {
            None
        };
        Ok(FunctionDeclaration {
            name,
            private,
            returns,
            parameters,
            priority,
            body: self.block()?,
        })
    }

    /// `:long` or `:string`, if one comes next.
    fn annotation(&mut self) -> Result<Option<ScriptType>> {
        if !self.take(":") {
            Ok(None)
        } else if self.take("long") {
            Ok(Some(ScriptType::Long))
        } else if self.take("string") {
            Ok(Some(ScriptType::Text))
        } else {
            Err(self.expected("`long` or `string`"))
        }
    }

    /// A probe, or an alias. The block of `names = points { .. }` is a prologue, which an epilogue
    /// may follow after a comma. That of `names += points { .. }` is an epilogue.
    fn probe(&mut self, file: &mut ScriptFile) -> Result<()> {
        let written = self.points()?;
        let has_only_epilogue = self.take("+=");
        if !has_only_epilogue && !self.take("=") {
            let body = self.block()?;
            file.probes.push(ProbeDeclaration {
                points: written,
                body,
            });
            return Ok(());
        }
        let mut alias = Alias {
            names: written,
            points: self.points()?,
            prologue: None,
            epilogue: None,
        };
        if !has_only_epilogue {
            alias.prologue = Some(self.block()?);
        }
        if has_only_epilogue || self.take(",") {
            alias.epilogue = Some(self.block()?);
        }
        file.aliases.push(alias);
        Ok(())
    }
}
