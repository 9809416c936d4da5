//! Macros, `%( .. %? .. %: .. %)`, and the script's arguments, all in one pass over tokens.
//!
//! Only the chosen branch of a conditional is expanded, so the other may name arguments that were
//! not given.

use super::condition;
use super::lexer::{self, BYTES_PER_TOKEN, MAX_TOKENS, Token, TokenKind};
use crate::script::diagnostic::{Diagnostic, Result, SourceId, SourceMap, Span};
use indexmap::IndexSet;
use rustc_hash::FxHashMap;
use std::rc::Rc;

/// How deep macros and conditionals may lie within each other. It stops a macro that uses itself.
const MAX_DEPTH: usize = 64;

struct Macro {
    parameters: IndexSet<Rc<str>>,
    body: Vec<Token>,
}

#[derive(Clone)]
pub struct Preprocessor<'a> {
    sources: &'a SourceMap,
    /// The release of SystemTap to pretend to be.
    release: &'a str,
    arguments: &'a [Vec<u8>],
    /// By name, with its `@`.
    macros: FxHashMap<Rc<str>, Rc<Macro>>,
    depth: usize,
    /// The tokens that have been gone through for the current file.
    work: usize,
}

impl<'a> Preprocessor<'a> {
    pub fn new(
        sources: &'a SourceMap,
        arguments: &'a [Vec<u8>],
        release: &'a str,
    ) -> Preprocessor<'a> {
        Preprocessor {
            sources,
            release,
            arguments,
            macros: FxHashMap::default(),
            depth: 0,
            work: 0,
        }
    }

    /// The tokens of a source, with an `End`. The macros that it defines stay defined.
    pub fn run(&mut self, source: SourceId) -> Result<Vec<Token>> {
        let tokens = lexer::tokens(source, &self.sources.text(source))?;
        let mut out = Vec::new();
        self.depth = 0;
        self.work = 0;
        self.expand(&tokens, &mut out)?;
        let end = tokens.last().map_or(0, |last| last.span.end);
        out.push(Token {
            kind: TokenKind::End,
            span: Span {
                source,
                start: end,
                end,
            },
        });
        Ok(out)
    }

    fn expand(&mut self, mut rest: &[Token], out: &mut Vec<Token>) -> Result<()> {
        let Some(first) = rest.first() else {
            return Ok(());
        };
        self.depth += 1;
        self.spend(rest.iter().map(Token::weight).sum(), first.span)?;
        while let Some(token) = rest.split_off_first() {
            match &token.kind {
                TokenKind::Operator("%(") => self.conditional(token.span, &mut rest, out)?,
                TokenKind::Word(word) if **word == *"@define" => {
                    self.define(token.span, &mut rest)?
                }
                TokenKind::Word(word) if is_argument(word) => {
                    self.argument(word, token.span, out)?
                }
                TokenKind::Word(word) if self.macros.contains_key(word) => {
                    self.invoke(word, token.span, &mut rest, out)?
                }
                _ => out.push(token.clone()),
            }
        }
        self.depth -= 1;
        Ok(())
    }

    /// Counts so many tokens, and fails if the expansion has grown too large or too deep.
    fn spend(&mut self, work: usize, span: Span) -> Result<()> {
        self.work += work;
        if self.depth > MAX_DEPTH {
            let error = Diagnostic::parse(
                span,
                format!("macros and conditionals nest more than {MAX_DEPTH} deep"),
            );
            return Err(error.help("a macro cannot use itself; a function can"));
        }
        if self.work > MAX_TOKENS {
            return Err(Diagnostic::parse(
                span,
                format!("the script expands to more than {MAX_TOKENS} tokens"),
            ));
        }
        Ok(())
    }

    fn conditional(
        &mut self,
        opening: Span,
        rest: &mut &[Token],
        out: &mut Vec<Token>,
    ) -> Result<()> {
        let (test, _) = section(opening, rest, &["%?"])?;
        let (then, closing) = section(opening, rest, &["%?", "%:", "%)"])?;
        if closing.is("%?") {
            return Err(
                Diagnostic::parse(closing.span, "a conditional has only one `%?`")
                    .help("the other branch follows `%:`"),
            );
        }
        let otherwise = if closing.is("%:") {
            section(opening, rest, &["%)"])?.0
        } else {
            &[]
        };
        let mut expanded = Vec::new();
        self.expand(test, &mut expanded)?;
        let holds = condition::holds(opening, &expanded, self.release)?;
        self.expand(if holds { then } else { otherwise }, out)
    }

    fn define(&mut self, at: Span, rest: &mut &[Token]) -> Result<()> {
        let malformed = || {
            Diagnostic::parse(at, "a malformed macro")
                .help("write `@define name(a, b) %( @a + @b %)`")
        };
        // A macro and its parameters are declared without their `@`, and used with it.
        let name_of = |tokens: &[Token]| {
            if let [token] = tokens
                && let Some(word) = token.word()
                && !word.starts_with('@')
                && **word != *"define"
            {
                return Ok(Rc::from(format!("@{word}")));
            }
            Err(malformed())
        };
        let name = name_of(rest.split_off(..1).unwrap_or_default())?;
        let parameters = parenthesised(at, rest)?
            .into_iter()
            .map(name_of)
            .collect::<Result<_>>()?;
        let opening = rest
            .split_off_first()
            .filter(|token| token.is("%("))
            .ok_or_else(malformed)?;
        let body = section(opening.span, rest, &["%)"])?.0.to_vec();
        self.macros
            .insert(name, Rc::new(Macro { parameters, body }));
        Ok(())
    }

    fn invoke(
        &mut self,
        name: &str,
        at: Span,
        rest: &mut &[Token],
        out: &mut Vec<Token>,
    ) -> Result<()> {
        let called = self.macros[name].clone();
        let wanted = called.parameters.len();
        let has_empty_list = matches!(rest, [open, close, ..] if open.is("(") && close.is(")"));
        let given = if wanted > 0 || has_empty_list {
            parenthesised(at, rest)?
        } else {
            Vec::new()
        };
        if given.len() != wanted {
            let message = format!(
                "the macro `{name}` takes {wanted} argument(s), and is given {}",
                given.len()
            );
            return Err(Diagnostic::parse(at, message));
        }
        let mut body = Vec::new();
        for token in &called.body {
            let parameter = token
                .word()
                .and_then(|word| called.parameters.get_index_of(word));
            let tokens = match parameter {
                Some(index) => given[index],
                None => std::slice::from_ref(token),
            };
            self.spend(tokens.len(), at)?;
            body.extend_from_slice(tokens);
        }
        self.expand(&body, out)
    }

    /// Pastes `$1` as tokens and `@1` as a string; `$#` and `@#` are the count.
    fn argument(&mut self, word: &str, span: Span, out: &mut Vec<Token>) -> Result<()> {
        let (sigil, index) = word.split_at(1);
        let count = self.arguments.len().to_string();
        let text = match index.parse::<usize>() {
            Ok(number) if (1..=self.arguments.len()).contains(&number) => {
                &self.arguments[number - 1]
            }
            _ if index == "#" => count.as_bytes(),
            _ => {
                let message =
                    format!("the script uses `{word}`, and was given {count} argument(s)");
                let help = "put its arguments after it on the command line";
                return Err(Diagnostic::parse(span, message).help(help));
            }
        };
        self.spend(text.len() / BYTES_PER_TOKEN, span)?;
        if sigil == "@" {
            out.push(Token {
                kind: TokenKind::Text(text.into()),
                span,
            });
            return Ok(());
        }
        let source = self.sources.add(format!("<argument {index}>"), text);
        self.expand(&lexer::tokens(source, &self.sources.text(source))?, out)
    }
}

fn is_argument(word: &str) -> bool {
    let index = word.strip_prefix(['$', '@']).unwrap_or_default();
    index == "#" || index.starts_with(|first: char| first.is_ascii_digit())
}

/// Splits off the tokens before the first of `closings` that is in no inner `%( %)`, and that
/// token.
fn section<'t>(
    opening: Span,
    rest: &mut &'t [Token],
    closings: &[&str],
) -> Result<(&'t [Token], &'t Token)> {
    let tokens = *rest;
    let mut depth = 0;
    for (index, token) in tokens.iter().enumerate() {
        if depth == 0 && closings.iter().any(|closing| token.is(closing)) {
            *rest = &tokens[index + 1..];
            return Ok((&tokens[..index], token));
        }
        if token.is("%(") {
            depth += 1;
        } else if token.is("%)") {
            depth -= 1;
        }
    }
    Err(Diagnostic::parse(
        opening,
        format!("this `%(` lacks its `{}`", closings[closings.len() - 1]),
    ))
}

/// Splits off `(a, b)`, if that comes next, and returns its items.
fn parenthesised<'t>(at: Span, rest: &mut &'t [Token]) -> Result<Vec<&'t [Token]>> {
    let tokens = *rest;
    let mut items = Vec::new();
    if !tokens.first().is_some_and(|token| token.is("(")) {
        return Ok(items);
    }
    let mut depth = 0;
    // Where the current item starts.
    let mut start = 1;
    for (index, token) in tokens.iter().enumerate() {
        match token.kind {
            TokenKind::Operator("(" | "[" | "{") => depth += 1,
            TokenKind::Operator(")" | "]" | "}") if depth > 1 => depth -= 1,
            TokenKind::Operator(",") if depth == 1 => {
                items.push(&tokens[start..index]);
                start = index + 1;
            }
            TokenKind::Operator(")") => {
                // `()` has no items, and not one that is empty.
                if index > 1 {
                    items.push(&tokens[start..index]);
                }
                *rest = &tokens[index + 1..];
                return Ok(items);
            }
            _ => {}
        }
    }
    Err(Diagnostic::parse(at, "this macro's `(` lacks its `)`"))
}
