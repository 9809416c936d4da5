//! The formats of `printf`: parsing them, and writing values by them.

use super::value::{ScriptType, ScriptValue, escape};

/// A wider field is a mistake, and would be an allocation of any size.
pub const MAX_WIDTH: usize = 1 << 16;

#[derive(Clone, Debug, PartialEq)]
pub enum FormatPiece {
    Literal(Vec<u8>),
    /// A value of either type, as `print` shows it.
    Plain,
    Directive(Directive),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Directive {
    /// The flags `-`, `0` and `#`.
    pub left: bool,
    pub zeros: bool,
    pub alternate: bool,
    /// What stands before a number that is not negative.
    pub sign: Option<u8>,
    pub width: Option<Count>,
    pub precision: Option<Count>,
    pub conversion: u8,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Count {
    Fixed(usize),
    /// `*`: it is the next value.
    Given,
}

/// Splits a format into its pieces. The error says what is wrong with it.
pub fn parse(mut format: &[u8]) -> Result<Vec<FormatPiece>, String> {
    let mut pieces = Vec::new();
    while let Some(at) = memchr::memchr(b'%', format) {
        if at > 0 {
            pieces.push(FormatPiece::Literal(format[..at].into()));
        }
        format = &format[at + 1..];
        pieces.push(match take(&mut format, b"%") {
            Some(percent) => FormatPiece::Literal(vec![percent]),
            None => FormatPiece::Directive(Directive::parse(&mut format)?),
        });
    }
    if !format.is_empty() {
        pieces.push(FormatPiece::Literal(format.into()));
    }
    Ok(pieces)
}

/// Takes the next byte, if it is one of `any_of`.
pub fn take(rest: &mut &[u8], any_of: &[u8]) -> Option<u8> {
    if !any_of.contains(rest.first()?) {
        return None;
    }
    rest.split_off_first().copied()
}

/// Takes a width or a precision, if one comes next.
pub fn count(rest: &mut &[u8]) -> Option<Count> {
    if take(rest, b"*").is_some() {
        return Some(Count::Given);
    }
    let mut number = None;
    while let Some(digit) = take(rest, b"0123456789") {
        let longer = number.unwrap_or(0) * 10 + usize::from(digit - b'0');
        number = Some(longer.min(MAX_WIDTH));
    }
    number.map(Count::Fixed)
}

/// Appends the pieces to `out`, and stops early once that is longer than `most`. The checker has
/// seen to it that `values` are what the pieces take, in number and type.
pub fn write(pieces: &[FormatPiece], values: &[ScriptValue], most: usize, out: &mut Vec<u8>) {
    let mut values = values.iter();
    let mut next_value = || values.next().expect("the checker counted the values");
    for piece in pieces {
        if out.len() > most {
            return;
        }
        match piece {
            FormatPiece::Literal(text) => out.extend_from_slice(text),
            FormatPiece::Plain => next_value().print(out),
            FormatPiece::Directive(directive) => {
                let mut resolve = |count| match count {
                    Count::Fixed(count) => count as i64,
                    Count::Given => next_value()
                        .long()
                        .clamp(-(MAX_WIDTH as i64), MAX_WIDTH as i64),
                };
                // As in C, a negative width means `-`, and a negative precision means none.
                let width = directive.width.map_or(0, &mut resolve);
                let precision = match directive.precision {
                    Some(count) => usize::try_from(resolve(count)).ok(),
                    None => None,
                };
                let directive = Directive {
                    left: directive.left || width < 0,
                    ..*directive
                };
                directive.write(next_value(), width.unsigned_abs() as usize, precision, out);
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
                // A `+` wins over a space.
                _ => directive.sign = directive.sign.max(Some(flag)),
            }
        }
        directive.width = count(rest);
        if take(rest, b".").is_some() {
            directive.precision = Some(count(rest).unwrap_or(Count::Fixed(0)));
        }
        // Every number is a `long` already.
        while take(rest, b"l").is_some() {}
        directive.conversion = take(rest, b"diuoxXpcsbmM").ok_or_else(|| match rest.first() {
            Some(byte) => format!("`%{}` is no conversion", byte.escape_ascii()),
            None => "the format ends in the middle of a conversion".into(),
        })?;
        Ok(directive)
    }

    /// The types of the values that it takes: one for each `*`, and then the one to be written.
    pub fn value_types(self) -> Vec<ScriptType> {
        let mut types = Vec::new();
        for count in [self.width, self.precision] {
            if count == Some(Count::Given) {
                types.push(ScriptType::Long);
            }
        }
        types.push(if self.conversion == b's' {
            ScriptType::Text
        } else {
            ScriptType::Long
        });
        types
    }

    /// `%m` and `%M`. The checker turns their address and precision into the bytes that are there.
    pub fn shows_memory(self) -> bool {
        matches!(self.conversion, b'm' | b'M')
    }

    pub fn write(
        self,
        value: &ScriptValue,
        width: usize,
        precision: Option<usize>,
        out: &mut Vec<u8>,
    ) {
        let start = out.len();
        match self.conversion {
            b's' | b'm' => out.extend(value.text().iter().take(precision.unwrap_or(usize::MAX))),
            b'M' => out.extend(crate::base::hex(value.text()).into_bytes()),
            b'c' if self.alternate => escape(value.long() as u8, b'\'', out),
            b'c' => out.push(value.long() as u8),
            b'b' => {
                // The number is written in binary, and the width is its size.
                let size = match precision.unwrap_or(width) {
                    size @ (1 | 2 | 4) => size,
                    _ => 8,
                };
                out.extend(&value.long().to_le_bytes()[..size]);
                // With a precision, that is the size, and NULs make up the width.
                if precision.is_some() {
                    self.pad(0, start, width, out);
                }
                return;
            }
            _ => self.number(value.long(), width, precision, out),
        }
        self.pad(b' ', start, width, out);
    }

    /// Widens what has been written from `start` on.
    fn pad(self, filler: u8, start: usize, width: usize, out: &mut Vec<u8>) {
        let padding = std::iter::repeat_n(filler, width.saturating_sub(out.len() - start));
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
