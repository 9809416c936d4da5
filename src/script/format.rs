//! The formats of `printf`: parsing them, and writing values by them.

use super::value::{Type, Value, escape};

/// A wider field is a mistake, and would be an allocation of any size.
const MAX_WIDTH: usize = 1 << 16;

#[derive(Clone, Debug, PartialEq)]
pub enum Piece {
    Literal(Vec<u8>),
    /// A value of either type, as `print` shows it.
    Plain,
    Directive(Directive),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Directive {
    left: bool,
    zeros: bool,
    alternate: bool,
    /// What stands before a number that is not negative.
    sign: Option<u8>,
    pub width: Option<Count>,
    pub precision: Option<Count>,
    conversion: u8,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Count {
    Fixed(usize),
    /// `*`: it is the next value.
    Given,
}

pub fn parse(mut format: &[u8]) -> Result<Vec<Piece>, String> {
    let mut pieces = Vec::new();
    while let Some(at) = memchr::memchr(b'%', format) {
        pieces.extend((at > 0).then(|| Piece::Literal(format[..at].into())));
        format = &format[at + 1..];
        pieces.push(match take(&mut format, b"%") {
            Some(percent) => Piece::Literal(vec![percent]),
            None => Piece::Directive(Directive::parse(&mut format)?),
        });
    }
    pieces.extend((!format.is_empty()).then(|| Piece::Literal(format.into())));
    Ok(pieces)
}

fn take(rest: &mut &[u8], any_of: &[u8]) -> Option<u8> {
    rest.first().filter(|byte| any_of.contains(byte))?;
    rest.split_off_first().copied()
}

fn count(rest: &mut &[u8]) -> Option<Count> {
    if take(rest, b"*").is_some() {
        return Some(Count::Given);
    }
    let digits =
        std::iter::from_fn(|| take(rest, b"0123456789")).map(|digit| usize::from(digit - b'0'));
    digits
        .reduce(|number, digit| (number * 10 + digit).min(MAX_WIDTH))
        .map(Count::Fixed)
}

/// `values` has what the pieces take, in number and type. It stops early once `out` is longer than `most`.
pub fn write(pieces: &[Piece], values: &[Value], most: usize, out: &mut Vec<u8>) {
    let mut values = values.iter();
    let mut next = || values.next().expect("the checker counted the values");
    for piece in pieces {
        match piece {
            _ if out.len() > most => return,
            Piece::Literal(text) => out.extend_from_slice(text),
            Piece::Plain => next().print(out),
            Piece::Directive(directive) => {
                let mut resolve = |count| match count {
                    Count::Fixed(count) => count as i64,
                    Count::Given => next().long().clamp(-(MAX_WIDTH as i64), MAX_WIDTH as i64),
                };
                let width = directive.width.map_or(0, &mut resolve);
                let precision = directive
                    .precision
                    .and_then(|count| usize::try_from(resolve(count)).ok());
                let directive = Directive {
                    left: directive.left || width < 0,
                    ..*directive
                };
                directive.write(next(), width.unsigned_abs() as usize, precision, out);
            }
        }
    }
}

impl Directive {
    fn parse(rest: &mut &[u8]) -> Result<Directive, String> {
        let mut directive = Directive::default();
        while let Some(flag) = take(rest, b"-0#+ ") {
            match flag {
                b'-' => directive.left = true,
                b'0' => directive.zeros = true,
                b'#' => directive.alternate = true,
                _ => directive.sign = directive.sign.max(Some(flag)),
            }
        }
        directive.width = count(rest);
        directive.precision = take(rest, b".").map(|_| count(rest).unwrap_or(Count::Fixed(0)));
        while take(rest, b"l").is_some() {}
        directive.conversion = take(rest, b"diuoxXpcsbmM").ok_or_else(|| match rest.first() {
            Some(byte) => format!("`%{}` is no conversion", byte.escape_ascii()),
            None => "the format ends in the middle of a conversion".into(),
        })?;
        Ok(directive)
    }

    pub fn takes(self) -> Type {
        if self.conversion == b's' {
            Type::Text
        } else {
            Type::Long
        }
    }

    /// `%m` and `%M`. The checker turns their address and precision into the bytes that are there.
    pub fn shows_memory(self) -> bool {
        matches!(self.conversion, b'm' | b'M')
    }

    fn write(self, value: &Value, width: usize, precision: Option<usize>, out: &mut Vec<u8>) {
        let start = out.len();
        match self.conversion {
            b's' | b'm' => out.extend(value.text().iter().take(precision.unwrap_or(usize::MAX))),
            b'M' => out.extend(
                value
                    .text()
                    .iter()
                    .flat_map(|byte| format!("{byte:02x}").into_bytes()),
            ),
            b'c' if self.alternate => escape(value.long() as u8, b'\'', out),
            b'c' => out.push(value.long() as u8),
            b'b' => {
                let size = Some(precision.unwrap_or(width))
                    .filter(|size| matches!(size, 1 | 2 | 4))
                    .unwrap_or(8);
                return out.extend(&value.long().to_le_bytes()[..size]);
            }
            _ => self.number(value.long(), width, precision, out),
        }
        let padding = std::iter::repeat_n(b' ', width.saturating_sub(out.len() - start));
        let at = if self.left { out.len() } else { start };
        out.splice(at..at, padding);
    }

    fn number(self, number: i64, width: usize, precision: Option<usize>, out: &mut Vec<u8>) {
        let sign = if number < 0 { Some(b'-') } else { self.sign };
        let marked = |prefix: &'static [u8]| if self.alternate { prefix } else { b"" };
        let (prefix, digits) = match self.conversion {
            b'd' | b'i' => (sign.as_slice(), number.unsigned_abs().to_string()),
            b'u' => (&b""[..], (number as u64).to_string()),
            b'o' => (
                marked(if number == 0 { b"" } else { b"0" }),
                format!("{number:o}"),
            ),
            b'x' => (marked(b"0x"), format!("{number:x}")),
            b'X' => (marked(b"0X"), format!("{number:X}")),
            _ => (&b"0x"[..], format!("{number:x}")),
        };
        let filled = if self.zeros && !self.left {
            width.saturating_sub(prefix.len())
        } else {
            0
        };
        out.extend_from_slice(prefix);
        out.extend(std::iter::repeat_n(
            b'0',
            precision.unwrap_or(filled).saturating_sub(digits.len()),
        ));
        out.extend_from_slice(digits.as_bytes());
    }
}
