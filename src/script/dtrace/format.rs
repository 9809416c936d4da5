//! The formats of D's `printf` and `printa`. Unlike C's, they take each value's size and sign from
//! its type.

use super::datum::{DatumKind, integer, text_of, write_stack};
use super::options::DOptions;
use crate::script::format::{Count, Directive, MAX_WIDTH, count, take};
use crate::script::value::{ScriptValue, escaped};
use jiff::{Timestamp, tz::TimeZone};

/// What `%?` stands for: the digits of a pointer.
const POINTER_WIDTH: usize = 16;

pub struct DFormat(pub Vec<DPiece>);

pub enum DPiece {
    Literal(Vec<u8>),
    Conversion(DConversion),
}

#[derive(Clone, Copy)]
pub struct DConversion {
    pub directive: Directive,
    /// The flag `@`: it prints the value of an aggregation, and not a key.
    pub is_aggregate: bool,
    /// The type of its value, which the checker fills in.
    pub datum: DatumKind,
}

impl DFormat {
    /// The error says what is wrong with the format.
    pub fn parse(mut format: &[u8]) -> Result<DFormat, String> {
        let mut pieces = Vec::new();
        while let Some(at) = memchr::memchr(b'%', format) {
            pieces.push(DPiece::Literal(format[..at].into()));
            format = &format[at + 1..];
            pieces.push(match take(&mut format, b"%") {
                Some(percent) => DPiece::Literal(vec![percent]),
                None => DPiece::Conversion(DConversion::parse(&mut format)?),
            });
        }
        pieces.push(DPiece::Literal(format.into()));
        Ok(DFormat(pieces))
    }

    /// The checker has seen to it that `values` are what the pieces take. `write_aggregate` is
    /// called for each conversion that has an `@`.
    pub fn write(
        &self,
        values: &[ScriptValue],
        options: &DOptions,
        out: &mut Vec<u8>,
        mut write_aggregate: impl FnMut(SizedConversion, &mut Vec<u8>),
    ) {
        let mut values = values.iter();
        let mut next_value = || values.next().expect("the checker counted the values");
        for piece in &self.0 {
            let mut conversion = match piece {
                DPiece::Literal(text) => {
                    out.extend_from_slice(text);
                    continue;
                }
                DPiece::Conversion(conversion) => *conversion,
            };
            let mut resolve = |count| match count {
                None => 0,
                Some(Count::Fixed(count)) => count as i64,
                Some(Count::Given) => next_value()
                    .long()
                    .clamp(-(MAX_WIDTH as i64), MAX_WIDTH as i64),
            };
            let width = resolve(conversion.directive.width);
            let precision = resolve(conversion.directive.precision);
            conversion.directive.left |= width < 0;
            // DTrace takes a precision of 0 for none, except for a floating-point number.
            let is_float = matches!(conversion.datum, DatumKind::Float { .. });
            let has_precision =
                precision > 0 || is_float && conversion.directive.precision.is_some();
            let sized = SizedConversion {
                conversion,
                width: width.unsigned_abs() as usize,
                precision: has_precision.then_some(precision.max(0) as usize),
            };
            match conversion.is_aggregate {
                true => write_aggregate(sized, out),
                false => sized.write(next_value(), options, out),
            }
        }
    }
}

impl DConversion {
    fn parse(rest: &mut &[u8]) -> Result<DConversion, String> {
        let mut directive = Directive::default();
        let mut is_aggregate = false;
        // `'` asks for a locale's separators, and we print as the C locale does.
        while let Some(flag) = take(rest, b"-0#+ '@") {
            match flag {
                b'-' => directive.left = true,
                b'0' => directive.zeros = true,
                b'#' => directive.alternate = true,
                b'@' => is_aggregate = true,
                b'\'' => {}
                _ => directive.sign = directive.sign.max(Some(flag)),
            }
        }
        directive.width = match take(rest, b"?") {
            Some(_) => Some(Count::Fixed(POINTER_WIDTH)),
            None => count(rest),
        };
        if take(rest, b".").is_some() {
            directive.precision = Some(count(rest).unwrap_or(Count::Fixed(0)));
        }
        is_aggregate |= take(rest, b"@").is_some();
        while take(rest, b"hlL").is_some() {}
        directive.conversion =
            take(rest, b"diuoxXpcsSaAkYTeEfgG").ok_or_else(|| match rest.first() {
                Some(byte) => format!("`%{}` is no conversion", byte.escape_ascii()),
                None => "the format ends in the middle of a conversion".into(),
            })?;
        Ok(DConversion {
            directive,
            is_aggregate,
            datum: DatumKind::Integer {
                size: 8,
                signed: true,
            },
        })
    }

    /// What the conversion takes, if that is not a value of this kind.
    pub fn mismatch(self, datum: DatumKind) -> Option<&'static str> {
        let is_integer = matches!(datum, DatumKind::Integer { .. });
        let (fits, wanted) = match self.directive.conversion {
            b's' | b'S' => (
                matches!(datum, DatumKind::String | DatumKind::Symbol),
                "a string",
            ),
            b'a' | b'A' => (
                is_integer || datum == DatumKind::Symbol,
                "an address or a symbol",
            ),
            b'k' => (datum == DatumKind::Stack, "a stack"),
            b'e' | b'E' | b'f' | b'g' | b'G' => (
                matches!(datum, DatumKind::Float { .. }),
                "a `float` or a `double`",
            ),
            _ => (is_integer, "an integer or a pointer"),
        };
        (!fits).then_some(wanted)
    }
}

/// A conversion whose `*` have been filled in.
#[derive(Clone, Copy)]
pub struct SizedConversion {
    conversion: DConversion,
    width: usize,
    precision: Option<usize>,
}

impl SizedConversion {
    pub fn write(self, value: &ScriptValue, options: &DOptions, out: &mut Vec<u8>) {
        let DConversion {
            mut directive,
            datum,
            ..
        } = self.conversion;
        let (size, signed) = match datum {
            DatumKind::Integer { size, signed } => (size, signed),
            DatumKind::Float { size } => {
                let number = match size {
                    4 => f32::from_bits(value.long() as u32).into(),
                    _ => f64::from_bits(value.long() as u64),
                };
                let text = float(number, directive.conversion, self.precision.unwrap_or(6));
                return self.write_text(text.as_bytes(), None, out);
            }
            DatumKind::Stack => return write_stack(text_of(value), options.stack_indent, out),
            _ if directive.conversion == b'S' => {
                return self.write_text(escaped(text_of(value)).as_bytes(), self.precision, out);
            }
            _ => return self.write_text(text_of(value), self.precision, out),
        };
        let is_signed = signed && b"di".contains(&directive.conversion);
        let number = integer(value.long(), size, is_signed) as i64;
        match directive.conversion {
            b'Y' => {
                return self.write_text(
                    local_date(number, "%Y %b %e %H:%M:%S").as_bytes(),
                    self.precision,
                    out,
                );
            }
            b'T' => {
                return self.write_text(
                    local_date(number, "%a, %d %b %Y %H:%M:%S %Z").as_bytes(),
                    self.precision,
                    out,
                );
            }
            b'a' | b'A' => return self.write_text(format!("{number:#x}").as_bytes(), None, out),
            b'd' | b'i' if !signed => directive.conversion = b'u',
            b'p' => directive.conversion = b'x',
            _ => {}
        }
        // As in C, 0 has no prefix, and `#` means nothing for a character.
        directive.alternate &= number != 0 && directive.conversion != b'c';
        directive.write(&number.into(), self.width, self.precision, out);
    }

    fn write_text(self, text: &[u8], precision: Option<usize>, out: &mut Vec<u8>) {
        let directive = Directive {
            conversion: b's',
            ..self.conversion.directive
        };
        directive.write(&text.into(), self.width, precision, out);
    }
}

/// Nanoseconds since 1970, in local time.
pub fn local_date(nanos: i64, format: &str) -> String {
    let time =
        Timestamp::from_nanosecond(nanos.into()).expect("64 bits of nanoseconds end in 2262");
    let zone = TimeZone::system();
    let format = format.replace("%Z", zone.to_offset_info(time).abbreviation());
    zone.to_datetime(time).strftime(&format).to_string()
}

/// As C's `%e`, `%f` and `%g` write it.
fn float(number: f64, conversion: u8, precision: usize) -> String {
    // Rust writes an exponent with no sign and no padding.
    let scientific = |digits: usize| {
        let text = format!("{number:.digits$e}");
        let (mantissa, exponent) = text.split_once('e').unwrap_or((&text, "0"));
        (mantissa.to_owned(), exponent.parse::<i32>().unwrap_or(0))
    };
    let without_zeros = |text: String| match text.contains('.') {
        true => text.trim_end_matches('0').trim_end_matches('.').to_owned(),
        false => text,
    };
    // Rust takes no precision above 16 bits, and a `double` has no more digits than this.
    let precision = precision.min(1100);
    let text = match conversion.to_ascii_lowercase() {
        _ if !number.is_finite() => number.to_string().to_lowercase(),
        b'f' => format!("{number:.precision$}"),
        b'e' => {
            let (mantissa, exponent) = scientific(precision);
            format!("{mantissa}e{exponent:+03}")
        }
        _ => {
            let significant = precision.max(1);
            let (mantissa, exponent) = scientific(significant - 1);
            if (-4..significant as i32).contains(&exponent) {
                let digits = (significant as i32 - 1 - exponent) as usize;
                without_zeros(format!("{number:.digits$}"))
            } else {
                format!("{}e{exponent:+03}", without_zeros(mantissa))
            }
        }
    };
    if conversion.is_ascii_uppercase() {
        text.to_uppercase()
    } else {
        text
    }
}
