//! The extent of an array or a Fortran string whose bounds or address are only known at run time.

use super::description::LocationDescription;
use super::evaluate::ExpressionContext;
use super::frame::PlaceFrame;
use super::language::Language;
use super::term::{ArrayExtent, Dimension, NumberClass, Operator, Term};
use super::types::TypeDie;
use crate::dwarf::Die;

/// The most that Fortran 95 allows. Each stride is a product of all the lengths within it.
const MAX_RANKS: usize = 7;

/// For a type of `TypeShape::Dynamic`. A Fortran descriptor holds its own bounds, so a global frame is
/// enough for it. Those of a variable-length array are in the frame of its function.
pub fn array_extent(ty: TypeDie, item_size: u64, frame: &PlaceFrame) -> Option<ArrayExtent> {
    let ty = ty.peeled()?;
    let has = |name| ty.die.attr(name).is_some();
    let present = match [gimli::DW_AT_allocated, gimli::DW_AT_associated]
        .into_iter()
        .find(|&name| has(name))
    {
        Some(name) => Some(frame.property(ty.die, name)?),
        None => None,
    };
    let data = if has(gimli::DW_AT_data_location) {
        frame.property(ty.die, gimli::DW_AT_data_location)?
    } else {
        Term::Object
    };
    let dimensions = if ty.die.tag() == gimli::DW_TAG_string_type {
        let len = string_length(ty.die, frame).or_else(|| ty.size().map(Term::Const))?;
        vec![Dimension {
            len,
            stride: Term::Const(1),
        }]
    } else {
        dimensions(ty, item_size, frame)?
    };
    Some(ArrayExtent {
        present,
        data,
        dimensions,
    })
}

/// Outermost first.
fn dimensions(array: TypeDie, item_size: u64, frame: &PlaceFrame) -> Option<Vec<Dimension>> {
    let ranks = array.ranks();
    if ranks.len() > MAX_RANKS {
        return None;
    }
    let mut dimensions = Vec::new();
    let mut packed_stride = Term::Const(item_size);
    for rank in ranks.into_iter().rev() {
        let len = rank_len(rank, array.language(), frame)?;
        let stride = match rank.attr(gimli::DW_AT_byte_stride) {
            Some(_) => frame.property(rank, gimli::DW_AT_byte_stride)?,
            None => packed_stride.clone(),
        };
        packed_stride = len.clone().word(Operator::Mul, packed_stride);
        dimensions.insert(0, Dimension { len, stride });
    }
    Some(dimensions)
}

fn rank_len(rank: Die, language: Language, frame: &PlaceFrame) -> Option<Term> {
    if rank.attr(gimli::DW_AT_count).is_some() {
        return frame.property(rank, gimli::DW_AT_count);
    }
    let lower = match rank.attr(gimli::DW_AT_lower_bound) {
        Some(_) => frame.property(rank, gimli::DW_AT_lower_bound)?,
        None => Term::Const(language.first_index()),
    };
    let upper = frame.property(rank, gimli::DW_AT_upper_bound)?;
    Some(match upper.word(Operator::Sub, lower).plus(1) {
        Term::Const(len) => Term::Const((len as i64).max(0) as u64),
        // An empty Fortran array can have any upper bound below its lower one.
        len if language == Language::Fortran => {
            let is_negative =
                len.clone()
                    .binary(Operator::Lt, NumberClass::SIGNED_WORD, Term::Const(0));
            is_negative.select(Term::Const(0), len)
        }
        len => len,
    })
}

fn string_length(string: Die, frame: &PlaceFrame) -> Option<Term> {
    if let Some(variable) = string.follow(gimli::DW_AT_string_length) {
        return frame.variable_value(variable);
    }
    let size = string
        .number(gimli::DW_AT_string_length_byte_size)
        .unwrap_or(8)
        .min(8) as u8;
    let description = LocationDescription::in_attribute(string, gimli::DW_AT_string_length);
    frame.location(&description).read(0, size * 8)
}
