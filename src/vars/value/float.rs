//! FloatFormat-point numbers of every width, each as the shortest decimal that tells it from its neighbours.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FloatFormat {
    /// Bits of exponent, and of fraction: 11 and 52 in a `double`. The x87's format has 15 and 64.
    pub exponent: u8,
    pub fraction: u8,
}

impl FloatFormat {
    pub const HALF: FloatFormat = FloatFormat {
        exponent: 5,
        fraction: 10,
    };
    pub const SINGLE: FloatFormat = FloatFormat {
        exponent: 8,
        fraction: 23,
    };
    pub const DOUBLE: FloatFormat = FloatFormat {
        exponent: 11,
        fraction: 52,
    };
    /// The x87's. Its fraction includes the leading bit, which the other formats imply.
    pub const EXTENDED: FloatFormat = FloatFormat {
        exponent: 15,
        fraction: 64,
    };
    pub const QUAD: FloatFormat = FloatFormat {
        exponent: 15,
        fraction: 112,
    };

    /// Without any padding.
    pub fn bits(self) -> u32 {
        1 + u32::from(self.exponent) + u32::from(self.fraction)
    }

    /// The shortest decimal for a number of this format, which must be one of the constants here.
    pub fn text(self, bits: u128) -> String {
        let sign = if bits >> (self.bits() - 1) & 1 == 1 {
            "-"
        } else {
            ""
        };
        let highest = (1 << self.exponent) - 1;
        let exponent = (bits >> self.fraction) as i32 & highest;
        let point = i32::from(self.fraction) - i32::from(self == FloatFormat::EXTENDED);
        let fraction = bits & ((1 << point) - 1);
        if exponent == highest {
            return format!("{sign}{}", if fraction == 0 { "inf" } else { "nan" });
        }
        let leading = if self == FloatFormat::EXTENDED {
            bits & 1 << point
        } else {
            u128::from(exponent != 0) << point
        };
        match leading | fraction {
            0 => format!("{sign}0"),
            mantissa => {
                let (digits, magnitude) = shortest(mantissa, exponent.max(1) - highest / 2 - point);
                format!("{sign}{}", place_point(&digits, magnitude))
            }
        }
    }
}

/// The digits of `mantissa * 2^exponent`, and how many of them stand before the point.
fn shortest(mantissa: u128, exponent: i32) -> (String, i32) {
    // In quarters of the last place: below a power of two the neighbour is only half as far.
    let below = if mantissa.is_power_of_two() { 1 } else { 2 };
    let [low, exact, high] =
        [4 * mantissa - below, 4 * mantissa, 4 * mantissa + 2].map(|n| expand(n, exponent - 2));
    // One more digit than is needed leaves room for a carry.
    let width = high.len() + 1;
    let [low, exact, high] =
        [low, exact, high].map(|digits| format!("{digits:0>width$}").into_bytes());
    let mut candidates = (1..width).map(|kept| round(&exact, kept));
    let digits = candidates
        .find(|digits| low < *digits && *digits < high)
        .unwrap_or(exact);
    let digits = String::from_utf8_lossy(&digits);
    let digits = digits.trim_start_matches('0');
    (
        digits.trim_end_matches('0').to_owned(),
        digits.len() as i32 + (exponent - 2).min(0),
    )
}

/// The decimal digits of `number * 2^exponent`; for a negative exponent, of that times `10^-exponent`.
fn expand(number: u128, exponent: i32) -> String {
    /// Each limb holds nine digits, and five limbs hold any `u128`.
    const BASE: u64 = 1_000_000_000;
    /// A limb times five to this power still fits in 64 bits.
    const MOST_AT_ONCE: u32 = 13;
    let mut limbs: Vec<u64> = (0..5)
        .map(|place| (number / u128::from(BASE).pow(place) % u128::from(BASE)) as u64)
        .collect();
    let factor: u64 = if exponent < 0 { 5 } else { 2 };
    let mut left = exponent.unsigned_abs();
    while left > 0 {
        let step = left.min(MOST_AT_ONCE);
        let multiplier = factor.pow(step);
        let mut carry = 0;
        for limb in &mut limbs {
            let product = *limb * multiplier + carry;
            *limb = product % BASE;
            carry = product / BASE;
        }
        while carry > 0 {
            limbs.push(carry % BASE);
            carry /= BASE;
        }
        left -= step;
    }
    let digits: String = limbs
        .iter()
        .rev()
        .map(|limb| format!("{limb:09}"))
        .collect();
    digits.trim_start_matches('0').to_owned()
}

/// Rounds decimal digits to the first `kept` of them, and fills up with zeros.
fn round(digits: &[u8], kept: usize) -> Vec<u8> {
    let mut rounded = digits[..kept].to_vec();
    if digits[kept] >= b'5'
        && let Some(last) = rounded.iter().rposition(|&digit| digit != b'9')
    {
        rounded[last] += 1;
        rounded.truncate(last + 1);
    }
    rounded.resize(digits.len(), b'0');
    rounded
}

/// Writes a number plainly unless it is very large or very small, and then with an exponent.
fn place_point(digits: &str, magnitude: i32) -> String {
    let whole = magnitude.max(0) as usize;
    match magnitude {
        -4..=0 => format!(
            "0.{}{digits}",
            "0".repeat(magnitude.unsigned_abs() as usize)
        ),
        1..=21 if digits.len() <= whole => format!("{digits:0<whole$}"),
        1..=21 => format!("{}.{}", &digits[..whole], &digits[whole..]),
        _ if digits.len() == 1 => format!("{digits}e{}", magnitude - 1),
        _ => format!("{}.{}e{}", &digits[..1], &digits[1..], magnitude - 1),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_doubles_get_their_shortest_digits() {
        let text =
            |exponent: u128, mantissa: u128| FloatFormat::EXTENDED.text(exponent << 64 | mantissa);
        assert_eq!(text(0x3ffb, 0xcccc_cccc_cccc_cccd), "0.1");
        assert_eq!(text(0xc000, 0xa000_0000_0000_0000), "-2.5");
        assert_eq!(text(0x3fff, 0x8000_0000_0000_0001), "1.0000000000000000001");
        assert_eq!(
            text(0x7ffe, 0xffff_ffff_ffff_ffff),
            "1.189731495357231765e4932"
        );
        assert_eq!(text(0x7fff, 0x8000_0000_0000_0000), "inf");
    }

    #[test]
    fn digits_read_back_as_the_same_number() {
        let mut bits = 1u64;
        for _ in 0..500 {
            bits = bits.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            let number = f64::from_bits(bits);
            let read: f64 = FloatFormat::DOUBLE.text(bits.into()).parse().unwrap();
            assert!(
                read == number || number.is_nan(),
                "{number:e} came back as {read:e}"
            );
        }
    }
}
