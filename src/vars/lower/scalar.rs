//! How numbers, characters and enums are shown.

use crate::dwarf::{Language, ScalarEncoding, TypeDie};
use crate::vars::value::float::FloatFormat;
use crate::vars::value::types::{TypeKind, size_mask};

/// A complex number of two `__float128`s.
const LARGEST_SCALAR: u64 = 32;

/// `declared` is the type with its typedefs, since in C only those tell a `wchar_t`.
pub fn scalar_kind(encoding: ScalarEncoding, declared: TypeDie, language: Language) -> TypeKind {
    let Some(ty) = declared.peeled() else {
        return TypeKind::Opaque;
    };
    let size = ty.size().unwrap_or(0);
    let is_wide_char =
        || ty.name() == "wchar_t" || declared.aliases().iter().any(|alias| alias == "wchar_t");
    match encoding {
        // Rust's `()` and `!`.
        _ if size == 0 => TypeKind::named(ty.name().into_owned()),
        _ if size > LARGEST_SCALAR => TypeKind::Opaque,
        ScalarEncoding::Float => float_format(ty, size).map_or(TypeKind::Opaque, TypeKind::Float),
        ScalarEncoding::Complex => {
            float_format(ty, size / 2).map_or(TypeKind::Opaque, TypeKind::Complex)
        }
        ScalarEncoding::Char { .. } | ScalarEncoding::Rune if size == 1 => TypeKind::Char,
        ScalarEncoding::Rune => TypeKind::Rune,
        _ if is_wide_char() => TypeKind::Rune,
        // SystemTap's 0 and 1, which are also C's.
        ScalarEncoding::Bool if language == Language::C => TypeKind::Unsigned,
        ScalarEncoding::Bool => TypeKind::Bool,
        ScalarEncoding::Integer { signed: true } | ScalarEncoding::Char { signed: true } => {
            TypeKind::Signed
        }
        ScalarEncoding::Integer { signed: false } | ScalarEncoding::Char { signed: false } => {
            TypeKind::Unsigned
        }
    }
}

fn float_format(ty: TypeDie, size: u64) -> Option<FloatFormat> {
    match size {
        2 if ty.name().contains("bf16") => None,
        2 => Some(FloatFormat::HALF),
        4 => Some(FloatFormat::SINGLE),
        8 => Some(FloatFormat::DOUBLE),
        16 if ty.is_extended_float() => Some(FloatFormat::EXTENDED),
        16 => Some(FloatFormat::QUAD),
        _ => None,
    }
}

pub fn enum_kind(ty: TypeDie) -> TypeKind {
    let enumerators = ty.enumerators();
    let mask = size_mask(ty.size().unwrap_or(0));
    let mut names = enumerators.names;
    for (_, number) in &mut names {
        *number &= mask;
    }
    let numbers: Vec<u64> = names.iter().map(|&(_, number)| number).collect();
    TypeKind::Enum {
        signed: enumerators.is_signed,
        flags: are_flags(&numbers),
        names,
    }
}

/// Whether the enumerators are single bits and fewer unions of those, and do not just count up.
fn are_flags(numbers: &[u64]) -> bool {
    let single_bits = numbers.iter().filter(|number| number.is_power_of_two());
    let all_bits = single_bits.fold(0, |all, bit| all | bit);
    if numbers.iter().any(|number| number & !all_bits != 0) {
        return false;
    }
    let unions = numbers
        .iter()
        .filter(|number| number.count_ones() > 1)
        .count();
    if (all_bits.count_ones() as usize) < unions.max(2) {
        return false;
    }
    let counts_up = unions > 0 && numbers.iter().all(|&number| number <= numbers.len() as u64);
    !counts_up
}
