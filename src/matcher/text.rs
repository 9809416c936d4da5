//! Probe points as they are typed on the command line, split into components.

use super::component::{Argument, Component};
use super::error::PointError;
use std::{ffi::OsString, os::unix::ffi::OsStringExt};

/// Braces multiply, so a short text can stand for very many points.
pub const MAX_POINTS: usize = 4096;
/// No real point has a quarter as many, and each is copied into every point that braces make.
pub const MAX_COMPONENTS: usize = 32;
/// The parser recurses once for each level of braces.
const MAX_NESTING: usize = 16;

type Points = Vec<Vec<Component>>;

/// The components of each point in a list, with its braces multiplied out.
pub(super) fn split_into_components(text: &str) -> Result<Points, PointError> {
    let mut parser = PointParser { text, rest: text };
    let points = parser.list(0)?;
    if parser.rest.trim().is_empty() {
        Ok(points)
    } else {
        Err(parser.expected("`.`, `,` or the end"))
    }
}

struct PointParser<'t> {
    text: &'t str,
    rest: &'t str,
}

impl<'t> PointParser<'t> {
    fn list(&mut self, depth: usize) -> Result<Points, PointError> {
        let mut points = self.point(depth)?;
        while self.eat(',') {
            points.extend(self.point(depth)?);
            check_size(points.len(), depth)?;
        }
        Ok(points)
    }

    fn point(&mut self, depth: usize) -> Result<Points, PointError> {
        let mut points = self.part(depth)?;
        while self.eat('.') {
            let tails = self.part(depth)?;
            check_size(points.len() * tails.len(), depth)?;
            for head in std::mem::take(&mut points) {
                points.extend(tails.iter().map(|tail| [&head[..], tail].concat()));
            }
            if points.iter().any(|point| point.len() > MAX_COMPONENTS) {
                return Err(PointError::TooLong {
                    components: MAX_COMPONENTS,
                });
            }
        }
        // Outside a script, a list of points is met if any of them matches, so every point is
        // optional already, and these marks mean nothing.
        if !self.eat('?') {
            self.eat('!');
        }
        Ok(points)
    }

    fn part(&mut self, depth: usize) -> Result<Points, PointError> {
        if self.eat('{') {
            check_size(0, depth + 1)?;
            let points = self.list(depth + 1)?;
            self.close('}', "`}`")?;
            return Ok(points);
        }
        let name = self
            .word(|c| c.is_ascii_alphanumeric() || matches!(c, '_' | '*'))
            .to_owned();
        if name.is_empty() {
            return Err(self.expected("a name such as `process` or `function`"));
        }
        let argument = if self.eat('(') {
            Some(self.argument()?)
        } else {
            None
        };
        Ok(vec![vec![Component { name, argument }]])
    }

    fn argument(&mut self) -> Result<Argument, PointError> {
        let argument = if self.eat('"') {
            Argument::Text(self.string()?)
        } else {
            Argument::Number(self.number()?)
        };
        self.close(')', "`)`")?;
        Ok(argument)
    }

    /// Any other backslash than those of `\"`, `\\` and `\200` to `\377` is left for the pattern.
    fn string(&mut self) -> Result<OsString, PointError> {
        let mut text = Vec::new();
        let mut rest = self.rest.as_bytes();
        loop {
            let (byte, after) = match rest {
                [] => break,
                [b'"', after @ ..] => {
                    self.rest = &self.rest[self.rest.len() - after.len()..];
                    return Ok(OsString::from_vec(text));
                }
                [
                    b'\\',
                    high @ b'2'..=b'3',
                    middle @ b'0'..=b'7',
                    low @ b'0'..=b'7',
                    after @ ..,
                ] => (
                    (high - b'0') * 64 + (middle - b'0') * 8 + (low - b'0'),
                    after,
                ),
                [b'\\', escaped @ (b'"' | b'\\'), after @ ..] => (*escaped, after),
                [byte, after @ ..] => (*byte, after),
            };
            text.push(byte);
            rest = after;
        }
        self.rest = "";
        Err(self.expected("a closing `\"`"))
    }

    fn number(&mut self) -> Result<i64, PointError> {
        let error = self
            .expected("a number, or text in double quotes (put the whole point in single quotes)");
        let word = self.word(|c| c.is_ascii_alphanumeric());
        let number = match word.strip_prefix("0x") {
            Some(digits) => i64::from_str_radix(digits, 16),
            None => word.parse(),
        };
        number.map_err(|_| error)
    }

    fn word(&mut self, belongs: impl Fn(char) -> bool) -> &'t str {
        let rest = self.rest.trim_start();
        let (word, after) = rest.split_at(rest.find(|c| !belongs(c)).unwrap_or(rest.len()));
        self.rest = after;
        word
    }

    /// Takes the character if it comes next, and says whether it did.
    fn eat(&mut self, c: char) -> bool {
        let Some(after) = self.rest.trim_start().strip_prefix(c) else {
            return false;
        };
        self.rest = after;
        true
    }

    fn close(&mut self, c: char, what: &'static str) -> Result<(), PointError> {
        if self.eat(c) {
            Ok(())
        } else {
            Err(self.expected(what))
        }
    }

    fn expected(&self, expected: &'static str) -> PointError {
        let column = self.text[..self.text.len() - self.rest.len()]
            .chars()
            .count()
            + 1;
        PointError::Syntax {
            text: self.text.to_owned(),
            column,
            expected,
        }
    }
}

fn check_size(points: usize, depth: usize) -> Result<(), PointError> {
    if points > MAX_POINTS || depth > MAX_NESTING {
        return Err(PointError::TooLarge {
            points: MAX_POINTS,
            nesting: MAX_NESTING,
        });
    }
    Ok(())
}
