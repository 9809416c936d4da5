//! Bytes to tokens.
//!
//! A probe description such as `syscall::*read*:entry` or `tick-1sec` is not one token. The parser
//! joins the tokens that touch, so a word that starts with a digit is not checked here.

use super::ast::ControlLine;
use crate::script::diagnostic::{Diagnostic, Result, SourceId, SourceMap, Span};
use crate::script::value::{LETTER_ESCAPES, Text};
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
            source,
            text: &text[..part.end],
            start: part.start,
            at: part.start,
        };
        while lexer.skip_blanks()? {
            if self.tokens.len() == MAX_TOKENS {
                return Err(lexer.error(format!("the program has more than {MAX_TOKENS} tokens")));
            }
            if lexer.rest()[0] == b'#' {
                self.control_lines.extend(lexer.control_line()?);
                continue;
            }
            let kind = lexer.token()?;
            self.tokens.push(DToken {
                kind,
                span: lexer.span(),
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
    source: SourceId,
    text: &'a [u8],
    /// Where the current token starts.
    start: usize,
    at: usize,
}

impl<'a> Lexer<'a> {
    fn rest(&self) -> &'a [u8] {
        &self.text[self.at..]
    }

    fn span(&self) -> Span {
        Span {
            source: self.source,
            start: self.start as u32,
            end: self.at as u32,
        }
    }

    fn error(&self, message: impl Into<String>) -> Diagnostic {
        Diagnostic::parse(self.span(), message)
    }

    /// Takes up to `most` ASCII bytes that pass the test.
    fn take(&mut self, most: usize, test: impl Fn(u8) -> bool) -> &'a str {
        let rest = self.rest();
        let len = rest
            .iter()
            .take(most)
            .take_while(|&&byte| test(byte))
            .count();
        self.at += len;
        std::str::from_utf8(&rest[..len]).unwrap_or_default()
    }

    fn skip_line(&mut self) {
        self.at += memchr::memchr(b'\n', self.rest()).unwrap_or(self.rest().len());
    }

    fn skip_comment(&mut self) -> Result<()> {
        self.at += "/*".len();
        let Some(len) = memchr::memmem::find(self.rest(), b"*/") else {
            return Err(self
                .error("this comment never ends")
                .help("close it with `*/`"));
        };
        self.at += len + "*/".len();
        Ok(())
    }

    /// Skips white space and comments, and says whether a token follows.
    fn skip_blanks(&mut self) -> Result<bool> {
        loop {
            self.start = self.at;
            match self.rest() {
                [] => return Ok(false),
                [b' ' | b'\t'..=b'\r', ..] | [b'\\', b'\n' | b'\r', ..] => self.at += 1,
                [b'/', b'/', ..] | [b'#', b'!', ..] => self.skip_line(),
                [b'/', b'*', ..] => self.skip_comment()?,
                _ => return Ok(true),
            }
        }
    }

    /// Takes a line that starts with `#`. An empty one gives `None`.
    fn control_line(&mut self) -> Result<Option<ControlLine>> {
        let mut text = Vec::new();
        self.at += 1;
        loop {
            match *self.rest() {
                [] | [b'\n', ..] | [b'\r', b'\n', ..] => break,
                [b'/', b'/', ..] if text.last() == Some(&b' ') => self.skip_line(),
                [b'/', b'*', ..] => self.skip_comment()?,
                [b'\\', b'\n', ..] => self.at += 2,
                [b'\\', b'\r', b'\n', ..] => self.at += 3,
                [byte, ..] => {
                    text.push(if byte == b'\t' { b' ' } else { byte });
                    self.at += 1;
                }
            }
        }
        let text = String::from_utf8_lossy(&text).trim().to_owned();
        Ok((!text.is_empty()).then(|| ControlLine {
            text,
            span: self.span(),
        }))
    }

    fn token(&mut self) -> Result<DTokenKind> {
        let in_word = |byte: u8| byte.is_ascii_alphanumeric() || b"_$`".contains(&byte);
        let first = self.rest()[0];
        if first == b'"' {
            return Ok(DTokenKind::Text(self.quoted(b'"')?.into()));
        }
        if first == b'\'' {
            let bytes = self.quoted(b'\'')?;
            if !(1..=size_of::<u64>()).contains(&bytes.len()) {
                let error = self.error("a character constant has from 1 to 8 bytes");
                return Err(error.help("write a string in double quotes"));
            }
            let packed = bytes
                .iter()
                .fold(0, |value, &byte| value << 8 | u64::from(byte));
            return Ok(DTokenKind::Character(packed));
        }
        if in_word(first) || first == b'@' {
            self.at += 1;
            let word = format!("{}{}", char::from(first), self.take(usize::MAX, in_word));
            return Ok(DTokenKind::Word(word.into()));
        }
        for operator in OPERATORS {
            if self.rest().starts_with(operator.as_bytes()) {
                self.at += operator.len();
                return Ok(DTokenKind::Operator(operator));
            }
        }
        self.at += 1;
        Err(self.error(format!(
            "the character `{}` means nothing here",
            first.escape_ascii()
        )))
    }

    fn quoted(&mut self, quote: u8) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.at += 1;
        loop {
            match *self.rest() {
                [] | [b'\n', ..] | [b'\\'] => {
                    let help = format!("close it with `{}` on the same line", char::from(quote));
                    return Err(self.error("this quotation never ends").help(help));
                }
                [b'\\', ..] => self.escape(quote, &mut bytes),
                [byte, ..] => {
                    self.at += 1;
                    if byte == quote {
                        return Ok(bytes);
                    }
                    bytes.push(byte);
                }
            }
        }
    }

    /// Takes an escape, and appends what it stands for. As in DTrace, one that is not known keeps
    /// its backslash.
    fn escape(&mut self, quote: u8, bytes: &mut Vec<u8>) {
        self.at += 1;
        let octal = self.take(3, |byte| matches!(byte, b'0'..=b'7'));
        if let Ok(code) = u32::from_str_radix(octal, 8) {
            bytes.push(code as u8);
            return;
        }
        let letter = self.rest()[0];
        self.at += 1;
        match letter {
            b'x' => {
                let digits = self.take(2, |byte| byte.is_ascii_hexdigit());
                bytes.push(u8::from_str_radix(digits, 16).unwrap_or(b'x'));
            }
            // The string goes on in the next line.
            b'\n' => {}
            b'\r' => _ = self.take(1, |byte| byte == b'\n'),
            _ if letter == quote || letter == b'"' || letter == b'\\' => bytes.push(letter),
            _ => match LETTER_ESCAPES.iter().find(|(known, _)| *known == letter) {
                Some(&(_, code)) => bytes.push(code),
                None => bytes.extend([b'\\', letter]),
            },
        }
    }
}
