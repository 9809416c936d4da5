//! Bytes to tokens.

use crate::script::diagnostic::{Diagnostic, Result, SourceId, Span};
use crate::script::value::Text;
use std::rc::Rc;

/// Of one file, as it is written and as it is expanded. A few nested macros can ask for more than any machine has.
pub const MAX_TOKENS: usize = 4 << 20;
/// A long word or string counts as one more token for each so many bytes.
pub const BYTES_A_TOKEN: usize = 32;

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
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
    pub kind: Kind,
    pub span: Span,
}

impl Token {
    /// Whether it is this operator or this word.
    pub fn is(&self, text: &str) -> bool {
        match &self.kind {
            Kind::Operator(operator) => *operator == text,
            Kind::Word(word) => **word == *text,
            _ => false,
        }
    }

    pub fn word(&self) -> Option<&Rc<str>> {
        if let Kind::Word(word) = &self.kind {
            Some(word)
        } else {
            None
        }
    }

    /// How many tokens it counts as.
    pub fn weight(&self) -> usize {
        match &self.kind {
            Kind::Word(word) => 1 + word.len() / BYTES_A_TOKEN,
            Kind::Text(text) => 1 + text.len() / BYTES_A_TOKEN,
            _ => 1,
        }
    }

    pub fn describe(&self) -> String {
        match &self.kind {
            Kind::Word(word) => format!("`{word}`"),
            Kind::Operator(operator) => format!("`{operator}`"),
            Kind::Number(number) => format!("the number {number}"),
            Kind::Text(_) => "a string".into(),
            Kind::EmbeddedC => "embedded C".into(),
            Kind::End => "the end of the script".into(),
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

/// A number as C writes it. Those from 2^63 up wrap around.
pub fn parse_number(text: &str) -> Option<i64> {
    let (negative, text) = text
        .strip_prefix('-')
        .map_or((false, text), |rest| (true, rest));
    let (digits, radix) = match text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        Some(digits) => (digits, 16),
        None => (text, if text.starts_with('0') { 8 } else { 10 }),
    };
    let number = u64::from_str_radix(digits, radix).ok()? as i64;
    Some(if negative {
        number.wrapping_neg()
    } else {
        number
    })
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
        self.at += closing.len()
            + found.ok_or_else(|| {
                self.error(format!("{what} never ends"))
                    .help(format!("close it with `{closing}`"))
            })?;
        Ok(())
    }

    /// Whether a token follows.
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

    fn token(&mut self) -> Result<Kind> {
        let in_word = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'$';
        match *self.rest() {
            [sigil @ (b'$' | b'@'), b'#', ..] => {
                self.at += 2;
                Ok(Kind::Word(format!("{}#", char::from(sigil)).into()))
            }
            [b'0'..=b'9', ..] => {
                let digits = self.take(usize::MAX, in_word);
                parse_number(digits).map(Kind::Number).ok_or_else(|| {
                    self.error(format!("`{digits}` is not a number of 64 bits"))
                        .help("write 42, 0x2a or 052")
                })
            }
            [b'"', ..] => self.string(),
            [b'%', b'{', ..] => {
                self.skip_until("%}", "this embedded C")?;
                Ok(Kind::EmbeddedC)
            }
            [first, ..] if in_word(first) || first == b'@' => {
                self.at += 1;
                Ok(Kind::Word(
                    format!("{}{}", char::from(first), self.take(usize::MAX, in_word)).into(),
                ))
            }
            _ => self.operator(),
        }
    }

    fn operator(&mut self) -> Result<Kind> {
        let rest = self.rest();
        let found = OPERATORS
            .iter()
            .find(|operator| rest.starts_with(operator.as_bytes()));
        self.at += found.map_or(1, |operator| operator.len());
        found
            .map(|operator| Kind::Operator(operator))
            .ok_or_else(|| match rest[0] {
                b'\'' => self
                    .error("single quotes mean nothing here")
                    .help("write strings in double quotes"),
                byte => self.error(format!(
                    "the character `{}` means nothing here",
                    byte.escape_ascii()
                )),
            })
    }

    fn string(&mut self) -> Result<Kind> {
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
                    return Ok(Kind::Text(bytes.into()));
                }
                [b'\\', ..] => self.escape(&mut bytes),
                [byte, ..] => {
                    self.at += 1;
                    bytes.push(byte);
                }
            }
        }
    }

    fn escape(&mut self, bytes: &mut Vec<u8>) {
        self.at += 1;
        if let Ok(code) = u32::from_str_radix(self.take(3, |byte| matches!(byte, b'0'..=b'7')), 8) {
            return bytes.push(code as u8);
        }
        let letter = self.rest()[0];
        self.at += 1;
        match letter {
            b'x' => bytes.push(
                u8::from_str_radix(self.take(2, |byte| byte.is_ascii_hexdigit()), 16)
                    .unwrap_or(b'x'),
            ),
            b'e' => bytes.push(0x1b),
            b'\n' => {}
            b'\r' => drop(self.take(1, |byte| byte == b'\n')),
            _ => bytes.push(
                b"abtnvfr"
                    .iter()
                    .position(|&known| known == letter)
                    .map_or(letter, |at| at as u8 + 7),
            ),
        }
    }
}
