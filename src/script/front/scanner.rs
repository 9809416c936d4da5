//! A place in a script's text, for the lexers of both languages.

use crate::script::diagnostic::{Diagnostic, SourceId, Span};
use crate::script::value::LETTER_ESCAPES;

pub struct Scanner<'a> {
    pub source: SourceId,
    pub text: &'a [u8],
    /// Where the current token starts.
    pub start: usize,
    pub at: usize,
}

impl<'a> Scanner<'a> {
    pub fn rest(&self) -> &'a [u8] {
        &self.text[self.at..]
    }

    pub fn span(&self) -> Span {
        Span {
            source: self.source,
            start: self.start as u32,
            end: self.at as u32,
        }
    }

    pub fn error(&self, message: impl Into<String>) -> Diagnostic {
        Diagnostic::parse(self.span(), message)
    }

    /// Takes up to `most` ASCII bytes that pass the test.
    pub fn take(&mut self, most: usize, test: impl Fn(u8) -> bool) -> &'a str {
        let rest = self.rest();
        let len = rest
            .iter()
            .take(most)
            .take_while(|&&byte| test(byte))
            .count();
        self.at += len;
        std::str::from_utf8(&rest[..len]).unwrap_or_default()
    }

    /// Skips to the end of the line.
    pub fn skip_line(&mut self) {
        self.at += memchr::memchr(b'\n', self.rest()).unwrap_or(self.rest().len());
    }

    /// Takes a backslash, which is not the last byte, and what follows it. If that is one of C's
    /// escapes, it appends what it stands for. Otherwise it gives the byte after the backslash.
    pub fn escape(&mut self, bytes: &mut Vec<u8>) -> Option<u8> {
        self.at += 1;
        let octal = self.take(3, |byte| matches!(byte, b'0'..=b'7'));
        if let Ok(code) = u32::from_str_radix(octal, 8) {
            bytes.push(code as u8);
            return None;
        }
        let letter = self.rest()[0];
        self.at += 1;
        match letter {
            b'x' => {
                let digits = self.take(2, |byte| byte.is_ascii_hexdigit());
                bytes.push(u8::from_str_radix(digits, 16).unwrap_or(b'x'));
            }
            b'"' | b'\\' => bytes.push(letter),
            // The string goes on in the next line.
            b'\n' => {}
            b'\r' => _ = self.take(1, |byte| byte == b'\n'),
            _ => match LETTER_ESCAPES.iter().find(|(known, _)| *known == letter) {
                Some(&(_, code)) => bytes.push(code),
                None => return Some(letter),
            },
        }
        None
    }

    /// Skips an opening of two bytes, and on past `closing`.
    pub fn skip_until(&mut self, closing: &str, what: &str) -> Result<(), Diagnostic> {
        self.at += 2;
        let found = memchr::memmem::find(self.rest(), closing.as_bytes());
        let Some(len) = found else {
            let error = self.error(format!("{what} never ends"));
            return Err(error.help(format!("close it with `{closing}`")));
        };
        self.at += len + closing.len();
        Ok(())
    }
}
