//! Bytes to tokens.
//!
//! A probe description such as `syscall::*read*:entry` or `tick-1sec` is not one token. The parser
//! joins the tokens that touch, so a word that starts with a digit is not checked here.

use super::ast::ControlLine;
use crate::script::diagnostic::{Result, SourceId, SourceMap, Span};
use crate::script::front::scanner::Scanner;
use crate::script::value::Text;
use std::ops::Range;
use std::rc::Rc;

/// Far more than a program has with all the headers that it may include.
const MAX_TOKENS: usize = 4 << 20;

#[derive(Clone, Debug, PartialEq)]
pub enum DTokenKind {
    /// A name, a keyword or a number, with any `$` or `@` that it starts with.
    Word(Rc<str>),
    Text(Text),
    /// What stands between single quotes, the first byte highest.
    Character(u64),
    Operator(&'static str),
    End,
}

#[derive(Clone, Debug)]
pub struct DToken {
    pub kind: DTokenKind,
    pub span: Span,
}

impl DToken {
    /// How it is written, if it is a word or an operator.
    pub fn spelling(&self) -> &str {
        match &self.kind {
            DTokenKind::Word(word) => word,
            DTokenKind::Operator(operator) => operator,
            _ => "",
        }
    }

    pub fn is(&self, text: &str) -> bool {
        self.spelling() == text
    }

    /// What a message calls it.
    pub fn describe(&self) -> String {
        match &self.kind {
            DTokenKind::Word(_) | DTokenKind::Operator(_) => format!("`{}`", self.spelling()),
            DTokenKind::Text(_) => "a string".into(),
            DTokenKind::Character(_) => "a character".into(),
            DTokenKind::End => "the end of the program".into(),
        }
    }
}

/// Longest first.
const OPERATORS: [&str; 48] = [
    "<<=", ">>=", "...", "==", "!=", "<=", ">=", "&&", "||", "^^", "<<", ">>", "++", "--", "->",
    "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=", "+", "-", "*", "/", "%", "&", "|", "^", "~",
    "!", "<", ">", "=", ".", ",", ";", ":", "?", "(", ")", "[", "]", "{", "}", "\\",
];

/// A program as tokens. Its control lines may stand anywhere, and are kept apart.
#[derive(Default)]
pub struct Lexed {
    pub(super) tokens: Vec<DToken>,
    pub control_lines: Vec<ControlLine>,
}

pub fn lex_whole(sources: &SourceMap, source: SourceId) -> Result<Lexed> {
    let mut lexed = Lexed::default();
    let text = sources.text(source);
    lexed.add(source, &text, 0..text.len())?;
    Ok(lexed.ended(source))
}

impl Lexed {
    /// Adds the tokens of a part of a source.
    pub(super) fn add(&mut self, source: SourceId, text: &[u8], part: Range<usize>) -> Result<()> {
        let mut lexer = Lexer {
            scanner: Scanner {
                source,
                text: &text[..part.end],
                start: part.start,
                at: part.start,
            },
        };
        while lexer.skip_blanks()? {
            if self.tokens.len() == MAX_TOKENS {
                return Err(lexer
                    .scanner
                    .error(format!("the program has more than {MAX_TOKENS} tokens")));
            }
            if lexer.scanner.rest()[0] == b'#' {
                self.control_lines.extend(lexer.control_line()?);
                continue;
            }
            let kind = lexer.token()?;
            self.tokens.push(DToken {
                kind,
                span: lexer.scanner.span(),
            });
        }
        Ok(())
    }

    /// Adds the `End`. If there is no token for it to follow, it is in `source`.
    pub(super) fn ended(mut self, source: SourceId) -> Lexed {
        let span = match self.tokens.last() {
            Some(last) => Span {
                start: last.span.end,
                ..last.span
            },
            None => Span {
                source,
                start: 0,
                end: 0,
            },
        };
        self.tokens.push(DToken {
            kind: DTokenKind::End,
            span,
        });
        self
    }
}

struct Lexer<'a> {
    scanner: Scanner<'a>,
}

impl<'a> Lexer<'a> {
    /// Skips white space and comments, and says whether a token follows.
    fn skip_blanks(&mut self) -> Result<bool> {
        loop {
            self.scanner.start = self.scanner.at;
            match self.scanner.rest() {
                [] => return Ok(false),
                [b' ' | b'\t'..=b'\r', ..] | [b'\\', b'\n' | b'\r', ..] => self.scanner.at += 1,
                [b'/', b'/', ..] | [b'#', b'!', ..] => self.scanner.skip_line(),
                [b'/', b'*', ..] => self.scanner.skip_until("*/", "this comment")?,
                _ => return Ok(true),
            }
        }
    }

    /// Takes a line that starts with `#`. An empty one gives `None`.
    fn control_line(&mut self) -> Result<Option<ControlLine>> {
        let mut text = Vec::new();
        self.scanner.at += 1;
        loop {
            match *self.scanner.rest() {
                [] | [b'\n', ..] | [b'\r', b'\n', ..] => break,
                [b'/', b'/', ..] if text.last() == Some(&b' ') => self.scanner.skip_line(),
                [b'/', b'*', ..] => self.scanner.skip_until("*/", "this comment")?,
                [b'\\', b'\n', ..] => self.scanner.at += 2,
                [b'\\', b'\r', b'\n', ..] => self.scanner.at += 3,
                [byte, ..] => {
                    text.push(if byte == b'\t' { b' ' } else { byte });
                    self.scanner.at += 1;
                }
            }
        }
        let text = String::from_utf8_lossy(&text).trim().to_owned();
        Ok((!text.is_empty()).then(|| ControlLine {
            text,
            span: self.scanner.span(),
        }))
    }

    fn token(&mut self) -> Result<DTokenKind> {
        let in_word = |byte: u8| byte.is_ascii_alphanumeric() || b"_$`".contains(&byte);
        let first = self.scanner.rest()[0];
        if first == b'"' {
            return Ok(DTokenKind::Text(self.quoted(b'"')?.into()));
        }
        if first == b'\'' {
            let bytes = self.quoted(b'\'')?;
            if !(1..=size_of::<u64>()).contains(&bytes.len()) {
                let error = self
                    .scanner
                    .error("a character constant has from 1 to 8 bytes");
                return Err(error.help("write a string in double quotes"));
            }
            let packed = bytes
                .iter()
                .fold(0, |value, &byte| value << 8 | u64::from(byte));
            return Ok(DTokenKind::Character(packed));
        }
        if in_word(first) || first == b'@' {
            self.scanner.at += 1;
            let word = format!(
                "{}{}",
                char::from(first),
                self.scanner.take(usize::MAX, in_word)
            );
            return Ok(DTokenKind::Word(word.into()));
        }
        for operator in OPERATORS {
            if self.scanner.rest().starts_with(operator.as_bytes()) {
                self.scanner.at += operator.len();
                return Ok(DTokenKind::Operator(operator));
            }
        }
        self.scanner.at += 1;
        Err(self.scanner.error(format!(
            "the character `{}` means nothing here",
            first.escape_ascii()
        )))
    }

    fn quoted(&mut self, quote: u8) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.scanner.at += 1;
        loop {
            match *self.scanner.rest() {
                [] | [b'\n', ..] | [b'\\'] => {
                    let help = format!("close it with `{}` on the same line", char::from(quote));
                    return Err(self.scanner.error("this quotation never ends").help(help));
                }
                [b'\\', ..] => match self.scanner.escape(&mut bytes) {
                    Some(letter) if letter == quote => bytes.push(letter),
                    // As in DTrace, an escape that is not known keeps its backslash.
                    Some(letter) => bytes.extend([b'\\', letter]),
                    None => {}
                },
                [byte, ..] => {
                    self.scanner.at += 1;
                    if byte == quote {
                        return Ok(bytes);
                    }
                    bytes.push(byte);
                }
            }
        }
    }
}
