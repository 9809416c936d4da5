//! A place in a script's text, for the lexers of both languages.

use crate::script::diagnostic::{Diagnostic, SourceId, Span};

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
