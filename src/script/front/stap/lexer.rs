//! Bytes to tokens.

use crate::script::diagnostic::{Result, SourceId, Span};
use crate::script::front::scanner::Scanner;
use crate::script::value::{Text, parse_number};
use std::rc::Rc;

/// The most that one file may have, as it is written and as it is expanded. A few nested macros can
/// ask for more than any machine has.
pub const MAX_TOKENS: usize = 4 << 20;
/// A long word or string counts as one more token for each so many bytes.
pub const BYTES_PER_TOKEN: usize = 32;

#[derive(Clone, Debug, PartialEq)]
pub enum TokenKind {
    /// A name or a keyword, with any `$` or `@` that it starts with.
    Word(Rc<str>),
    Number(i64),
    Text(Text),
    Operator(&'static str),
    /// `%{ ... %}`. It is an error only if the preprocessor lets it through.
    EmbeddedC,
    End,
}

#[derive(Clone, Debug)]
pub struct Token {
    pub kind: TokenKind,
    pub span: Span,
}

impl Token {
    /// Whether it is this operator or this word.
    pub fn is(&self, text: &str) -> bool {
        match &self.kind {
            TokenKind::Operator(operator) => *operator == text,
            TokenKind::Word(word) => **word == *text,
            _ => false,
        }
    }

    pub fn word(&self) -> Option<&Rc<str>> {
        if let TokenKind::Word(word) = &self.kind {
            Some(word)
        } else {
            None
        }
    }

    /// How many tokens it counts as.
    pub fn weight(&self) -> usize {
        match &self.kind {
            TokenKind::Word(word) => 1 + word.len() / BYTES_PER_TOKEN,
            TokenKind::Text(text) => 1 + text.len() / BYTES_PER_TOKEN,
            _ => 1,
        }
    }

    /// What a message calls it.
    pub fn describe(&self) -> String {
        match &self.kind {
            TokenKind::Word(word) => format!("`{word}`"),
            TokenKind::Operator(operator) => format!("`{operator}`"),
            TokenKind::Number(number) => format!("the number {number}"),
            TokenKind::Text(_) => "a string".into(),
            TokenKind::EmbeddedC => "embedded C".into(),
            TokenKind::End => "the end of the script".into(),
        }
    }
}

/// Longest first.
const OPERATORS: [&str; 55] = [
    ">>>=", "<<<", ">>>", "<<=", ">>=", "==", "!=", "<=", ">=", "=~", "!~", "&&", "||", "<<", ">>",
    "++", "--", "->", "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=", ".=", "%(", "%?", "%:", "%)",
    "+", "-", "*", "/", "%", "&", "|", "^", "~", "!", "<", ">", "=", ".", ",", ";", ":", "?", "(",
    ")", "[", "]", "{", "}",
];

pub fn tokens(source: SourceId, text: &[u8]) -> Result<Vec<Token>> {
    let mut lexer = Lexer {
        scanner: Scanner {
            source,
            text,
            start: 0,
            at: 0,
        },
    };
    let mut tokens = Vec::new();
    while lexer.skip_blanks()? {
        if tokens.len() == MAX_TOKENS {
            return Err(lexer
                .scanner
                .error(format!("the script has more than {MAX_TOKENS} tokens")));
        }
        let kind = lexer.token()?;
        tokens.push(Token {
            kind,
            span: lexer.scanner.span(),
        });
    }
    Ok(tokens)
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
                [b' ' | b'\t'..=b'\r', ..] => self.scanner.at += 1,
                [b'#', ..] | [b'/', b'/', ..] => self.scanner.skip_line(),
                [b'/', b'*', ..] => self.scanner.skip_until("*/", "this comment")?,
                _ => return Ok(true),
            }
        }
    }

    fn token(&mut self) -> Result<TokenKind> {
        let in_word = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'$';
        match *self.scanner.rest() {
            [sigil @ (b'$' | b'@'), b'#', ..] => {
                self.scanner.at += 2;
                Ok(TokenKind::Word(format!("{}#", char::from(sigil)).into()))
            }
            [b'0'..=b'9', ..] => {
                let digits = self.scanner.take(usize::MAX, in_word);
                parse_number(digits).map(TokenKind::Number).ok_or_else(|| {
                    self.scanner
                        .error(format!("`{digits}` is not a number of 64 bits"))
                        .help("write 42, 0x2a or 052")
                })
            }
            [b'"', ..] => self.string(),
            [b'%', b'{', ..] => {
                self.scanner.skip_until("%}", "this embedded C")?;
                Ok(TokenKind::EmbeddedC)
            }
            [first, ..] if in_word(first) || first == b'@' => {
                self.scanner.at += 1;
                Ok(TokenKind::Word(
                    format!(
                        "{}{}",
                        char::from(first),
                        self.scanner.take(usize::MAX, in_word)
                    )
                    .into(),
                ))
            }
            _ => self.operator(),
        }
    }

    fn operator(&mut self) -> Result<TokenKind> {
        let rest = self.scanner.rest();
        for operator in OPERATORS {
            if rest.starts_with(operator.as_bytes()) {
                self.scanner.at += operator.len();
                return Ok(TokenKind::Operator(operator));
            }
        }
        self.scanner.at += 1;
        if rest[0] == b'\'' {
            let error = self.scanner.error("single quotes mean nothing here");
            return Err(error.help("write strings in double quotes"));
        }
        let character = rest[0].escape_ascii();
        Err(self
            .scanner
            .error(format!("the character `{character}` means nothing here")))
    }

    fn string(&mut self) -> Result<TokenKind> {
        let mut bytes = Vec::new();
        self.scanner.at += 1;
        loop {
            match *self.scanner.rest() {
                [] | [b'\n', ..] | [b'\\'] => {
                    return Err(self
                        .scanner
                        .error("this string never ends")
                        .help("close it with `\"` on the same line"));
                }
                [b'"', ..] => {
                    self.scanner.at += 1;
                    return Ok(TokenKind::Text(bytes.into()));
                }
                [b'\\', ..] => match self.scanner.escape(&mut bytes) {
                    Some(b'e') => bytes.push(0x1b),
                    unknown => bytes.extend(unknown),
                },
                [byte, ..] => {
                    self.scanner.at += 1;
                    bytes.push(byte);
                }
            }
        }
    }
}
