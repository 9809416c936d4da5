//! Bytes to tokens.

use crate::script::diagnostic::{Diagnostic, Result, SourceId, Span};
use crate::script::value::{LETTER_ESCAPES, Text, parse_number};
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
        source,
        text,
        start: 0,
        at: 0,
    };
    let mut tokens = Vec::new();
    while lexer.skip_blanks()? {
        if tokens.len() == MAX_TOKENS {
            return Err(lexer.error(format!("the script has more than {MAX_TOKENS} tokens")));
        }
        let kind = lexer.token()?;
        tokens.push(Token {
            kind,
            span: lexer.span(),
        });
    }
    Ok(tokens)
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

    /// Skips an opening of two bytes, and on past `closing`.
    fn skip_until(&mut self, closing: &str, what: &str) -> Result<()> {
        self.at += 2;
        let found = memchr::memmem::find(self.rest(), closing.as_bytes());
        let Some(len) = found else {
            let error = self.error(format!("{what} never ends"));
            return Err(error.help(format!("close it with `{closing}`")));
        };
        self.at += len + closing.len();
        Ok(())
    }

    /// Skips white space and comments, and says whether a token follows.
    fn skip_blanks(&mut self) -> Result<bool> {
        loop {
            self.start = self.at;
            match self.rest() {
                [] => return Ok(false),
                [b' ' | b'\t'..=b'\r', ..] => self.at += 1,
                [b'#', ..] | [b'/', b'/', ..] => {
                    self.at += memchr::memchr(b'\n', self.rest()).unwrap_or(self.rest().len());
                }
                [b'/', b'*', ..] => self.skip_until("*/", "this comment")?,
                _ => return Ok(true),
            }
        }
    }

    fn token(&mut self) -> Result<TokenKind> {
        let in_word = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'$';
        match *self.rest() {
            [sigil @ (b'$' | b'@'), b'#', ..] => {
                self.at += 2;
                Ok(TokenKind::Word(format!("{}#", char::from(sigil)).into()))
            }
            [b'0'..=b'9', ..] => {
                let digits = self.take(usize::MAX, in_word);
                parse_number(digits).map(TokenKind::Number).ok_or_else(|| {
                    self.error(format!("`{digits}` is not a number of 64 bits"))
                        .help("write 42, 0x2a or 052")
                })
            }
            [b'"', ..] => self.string(),
            [b'%', b'{', ..] => {
                self.skip_until("%}", "this embedded C")?;
                Ok(TokenKind::EmbeddedC)
            }
            [first, ..] if in_word(first) || first == b'@' => {
                self.at += 1;
                Ok(TokenKind::Word(
                    format!("{}{}", char::from(first), self.take(usize::MAX, in_word)).into(),
                ))
            }
            _ => self.operator(),
        }
    }

    fn operator(&mut self) -> Result<TokenKind> {
        let rest = self.rest();
        for operator in OPERATORS {
            if rest.starts_with(operator.as_bytes()) {
                self.at += operator.len();
                return Ok(TokenKind::Operator(operator));
            }
        }
        self.at += 1;
        if rest[0] == b'\'' {
            let error = self.error("single quotes mean nothing here");
            return Err(error.help("write strings in double quotes"));
        }
        let character = rest[0].escape_ascii();
        Err(self.error(format!("the character `{character}` means nothing here")))
    }

    fn string(&mut self) -> Result<TokenKind> {
        let mut bytes = Vec::new();
        self.at += 1;
        loop {
            match *self.rest() {
                [] | [b'\n', ..] | [b'\\'] => {
                    return Err(self
                        .error("this string never ends")
                        .help("close it with `\"` on the same line"));
                }
                [b'"', ..] => {
                    self.at += 1;
                    return Ok(TokenKind::Text(bytes.into()));
                }
                [b'\\', ..] => self.escape(&mut bytes),
                [byte, ..] => {
                    self.at += 1;
                    bytes.push(byte);
                }
            }
        }
    }

    /// Takes an escape in a string, and appends what it stands for. A byte follows the backslash.
    fn escape(&mut self, bytes: &mut Vec<u8>) {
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
            b'e' => bytes.push(0x1b),
            // The string goes on in the next line.
            b'\n' => {}
            b'\r' => {
                self.take(1, |byte| byte == b'\n');
            }
            _ => match LETTER_ESCAPES.iter().find(|(known, _)| *known == letter) {
                Some(&(_, code)) => bytes.push(code),
                None => bytes.push(letter),
            },
        }
    }
}
