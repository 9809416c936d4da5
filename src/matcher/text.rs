//! Probe points as they are typed on the command line, split into components.

use super::{Argument, Component, PointError};
use std::{ffi::OsString, os::unix::ffi::OsStringExt};

/// Braces multiply, so a short text can stand for very many points.
pub const MAX_POINTS: usize = 4096;
pub const MAX_COMPONENTS: usize = 32;
const MAX_NESTING: usize = 16;

type Points = Vec<Vec<Component>>;

pub(super) fn components(text: &str) -> Result<Points, PointError> {
    let mut parser = Parser { text, rest: text };
    let points = parser.list(0)?;
    if parser.rest.trim().is_empty() {
        Ok(points)
    } else {
        Err(parser.expected("`.`, `,` or the end"))
    }
}

struct Parser<'t> {
    text: &'t str,
    rest: &'t str,
}

impl<'t> Parser<'t> {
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
            points = points
                .iter()
                .flat_map(|head| tails.iter().map(move |tail| [&head[..], tail].concat()))
                .collect();
            if points.iter().any(|point| point.len() > MAX_COMPONENTS) {
                return Err(PointError::TooLong {
                    components: MAX_COMPONENTS,
                });
            }
        }
        // Outside a script, a list of points is met if any of them matches, so every point is optional already.
        let _ = self.eat('?') || self.eat('!');
        Ok(points)
    }

    fn part(&mut self, depth: usize) -> Result<Points, PointError> {
        if self.eat('{') {
            check_size(0, depth + 1)?;
            let points = self.list(depth + 1)?;
            return self.close('}', "`}`").map(|()| points);
        }
        let name = self
            .word(|c| c.is_ascii_alphanumeric() || matches!(c, '_' | '*'))
            .to_owned();
        if name.is_empty() {
            return Err(self.expected("a name such as `process` or `function`"));
        }
        let argument = self.eat('(').then(|| self.argument()).transpose()?;
        Ok(vec![vec![Component { name, argument }]])
    }

    fn argument(&mut self) -> Result<Argument, PointError> {
        let argument = if self.eat('"') {
            Argument::Text(self.string()?)
        } else {
            Argument::Number(self.number()?)
        };
        self.close(')', "`)`").map(|()| argument)
    }

    /// Any other backslash than those of `\"`, `\\` and `\200` to `\377` is left for the pattern.
    fn string(&mut self) -> Result<OsString, PointError> {
        let (mut text, mut rest) = (Vec::new(), self.rest.as_bytes());
        while !rest.is_empty() {
            let byte;
            (byte, rest) = match rest {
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
                ] => ((high & 3) << 6 | (middle & 7) << 3 | low & 7, after),
                [b'\\', escaped @ (b'"' | b'\\'), after @ ..] => (*escaped, after),
                _ => (rest[0], &rest[1..]),
            };
            text.push(byte);
        }
        self.rest = "";
        Err(self.expected("a closing `\"`"))
    }

    fn number(&mut self) -> Result<i64, PointError> {
        let error = self
            .expected("a number, or text in double quotes (put the whole point in single quotes)");
        let word = self.word(|c| c.is_ascii_alphanumeric());
        word.strip_prefix("0x")
            .map_or_else(|| word.parse(), |hex| i64::from_str_radix(hex, 16))
            .or(Err(error))
    }

    fn word(&mut self, belongs: impl Fn(char) -> bool) -> &'t str {
        let rest = self.rest.trim_start();
        let word;
        (word, self.rest) = rest.split_at(rest.find(|c| !belongs(c)).unwrap_or(rest.len()));
        word
    }

    fn eat(&mut self, c: char) -> bool {
        self.rest
            .trim_start()
            .strip_prefix(c)
            .map(|rest| self.rest = rest)
            .is_some()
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
