//! Source types, one level at a time. Their entries can be damaged, so every chain is followed only so far.

use super::locations::Frame;
use super::term::{Class, Dimension, Extent, Operator, Term};
use crate::dwarf::Die;
use gimli::{AttributeValue, DwAt, DwAte, DwTag};
use std::borrow::Cow;

/// The most typedefs, qualifiers, pointers and array ranks that are followed in a row.
const MAX_CHAIN: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Language {
    C,
    Cpp,
    Rust,
    Go,
    Fortran,
}

impl Language {
    /// Under LTO a function's own unit is an artificial one, so the unit of its origin counts.
    pub fn of(die: Die) -> Language {
        match die.origins().filter_map(|die| die.unit.language()).last() {
            Some(
                gimli::DW_LANG_C_plus_plus
                | gimli::DW_LANG_C_plus_plus_03
                | gimli::DW_LANG_C_plus_plus_11,
            ) => Language::Cpp,
            Some(
                gimli::DW_LANG_C_plus_plus_14
                | gimli::DW_LANG_C_plus_plus_17
                | gimli::DW_LANG_C_plus_plus_20,
            ) => Language::Cpp,
            Some(gimli::DW_LANG_Rust) => Language::Rust,
            Some(gimli::DW_LANG_Go) => Language::Go,
            Some(
                gimli::DW_LANG_Fortran77 | gimli::DW_LANG_Fortran90 | gimli::DW_LANG_Fortran95,
            ) => Language::Fortran,
            Some(
                gimli::DW_LANG_Fortran03 | gimli::DW_LANG_Fortran08 | gimli::DW_LANG_Fortran18,
            ) => Language::Fortran,
            _ => Language::C,
        }
    }
}

/// A type other than `void`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TypeDie {
    pub die: Die,
    /// One entry describes all ranks of an array; this many have been indexed.
    rank: u8,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    Scalar(Scalar),
    Enum,
    Pointer {
        to: Option<TypeDie>,
        is_reference: bool,
    },
    Function,
    /// A flexible array has no `len`.
    Array {
        of: TypeDie,
        len: Option<u64>,
    },
    /// An array or, with no `of`, a Fortran string whose bounds or address are only known at run time.
    Dynamic {
        of: Option<TypeDie>,
    },
    Record {
        is_union: bool,
    },
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scalar {
    Integer { signed: bool },
    Char { signed: bool },
    Rune,
    Bool,
    Float,
    Complex,
}

/// A data member, or a base class.
#[derive(Clone, Debug)]
pub struct Field {
    pub name: Cow<'static, str>,
    pub ty: TypeDie,
    pub offset: u64,
    /// For a bit-field: its first bit, counted from `offset`, and its width.
    pub bits: Option<(u8, u8)>,
    pub is_base: bool,
}

/// The alternatives of a Rust enum, each with its value of the tag; the default has none.
pub struct Variants {
    pub tag: Option<Field>,
    pub alternatives: Vec<(Option<u64>, Field)>,
}

impl TypeDie {
    pub fn new(die: Die) -> TypeDie {
        TypeDie {
            die: die.follow(gimli::DW_AT_signature).unwrap_or(die),
            rank: 0,
        }
    }

    /// The type that an entry or its origin names.
    pub fn of(die: Die) -> Option<TypeDie> {
        die.origins()
            .find_map(|die| die.follow(gimli::DW_AT_type))
            .map(TypeDie::new)
    }

    pub fn name(self) -> Cow<'static, str> {
        self.die.name().unwrap_or_default()
    }

    pub fn language(self) -> Language {
        Language::of(self.die)
    }

    /// The namespaces and classes around it: `std::__cxx11`.
    pub fn scope(self) -> String {
        scope_of(self.die)
    }

    fn is_transparent(self) -> bool {
        self.die.tag() == gimli::DW_TAG_typedef || qualifier(self.die.tag()).is_some()
    }

    fn layers(self) -> impl Iterator<Item = Option<TypeDie>> {
        let inner = |layer: &Option<TypeDie>| {
            layer
                .filter(|ty| ty.is_transparent())
                .map(|ty| TypeDie::of(ty.die))
        };
        std::iter::successors(Some(Some(self)), inner).take(MAX_CHAIN)
    }

    /// Without typedefs and qualifiers; `None` for `void`.
    pub fn peeled(self) -> Option<TypeDie> {
        self.layers().last().flatten()
    }

    /// Its typedefs, outermost first.
    pub fn aliases(self) -> Vec<String> {
        let typedefs = self
            .layers()
            .flatten()
            .filter(|ty| ty.die.tag() == gimli::DW_TAG_typedef);
        typedefs.map(|ty| ty.name().into_owned()).collect()
    }

    /// As `stap -L` writes it: `char const* const`.
    pub fn spelling(self, language: Language) -> String {
        let mut suffixes = Vec::new();
        let mut layer = Some(self);
        while let Some(ty) = layer.filter(|_| suffixes.len() < MAX_CHAIN) {
            let (tag, name) = (ty.die.tag(), ty.name());
            let is_c = matches!(language, Language::C | Language::Cpp);
            let stem = match (suffix(tag), keyword(tag).filter(|_| is_c)) {
                (Some(suffix), _) if is_c || name.is_empty() => {
                    suffixes.push(suffix);
                    layer = TypeDie::of(ty.die);
                    continue;
                }
                (_, Some(keyword)) if name.is_empty() => format!("{keyword} {{...}}"),
                (_, Some(keyword)) => format!("{keyword} {name}"),
                _ if !name.is_empty() => name.into_owned(),
                _ if tag == gimli::DW_TAG_subroutine_type => "<function>".into(),
                _ if tag == gimli::DW_TAG_string_type => "character".into(),
                _ => "<unknown>".into(),
            };
            return suffixes.iter().rfold(stem, |text, suffix| text + suffix);
        }
        suffixes
            .iter()
            .rfold("void".to_owned(), |text, suffix| text + suffix)
    }

    /// Whether its members are described elsewhere, if at all.
    pub fn is_declaration(self) -> bool {
        self.die.flag(gimli::DW_AT_declaration)
    }

    /// For a float of 16 bytes: whether it is the x87's, with six of padding. Only its name tells.
    pub fn is_x87(self) -> bool {
        !self.name().contains("128") && !self.name().contains("kind=16")
    }

    pub fn size(self) -> Option<u64> {
        let (mut ty, mut count) = (self.peeled()?, 1u64);
        for _ in 0..MAX_CHAIN {
            match ty.shape() {
                Shape::Array { of, len } => {
                    (ty, count) = (of.peeled()?, count.checked_mul(len.unwrap_or(0))?)
                }
                Shape::Pointer { .. } => return count.checked_mul(8),
                _ => match ty.die.number(gimli::DW_AT_byte_size) {
                    Some(size) => return size.checked_mul(count),
                    None if ty.die.tag() == gimli::DW_TAG_enumeration_type => {
                        ty = TypeDie::of(ty.die)?.peeled()?
                    }
                    None => return None,
                },
            }
        }
        None
    }

    /// As the psABI has it, unless it is stated.
    pub fn alignment(self) -> u64 {
        self.alignment_within(&mut 256)
    }

    fn alignment_within(self, budget: &mut u32) -> u64 {
        let stated = self
            .layers()
            .flatten()
            .find_map(|ty| ty.die.number(gimli::DW_AT_alignment));
        let Some(ty) = self.peeled().filter(|_| stated.is_none() && *budget > 0) else {
            return stated.unwrap_or(8).clamp(1, 4096);
        };
        *budget -= 1;
        match ty.shape() {
            Shape::Array { of, .. } => of.alignment_within(budget),
            Shape::Record { .. } if !ty.is_declaration() => ty
                .fields()
                .iter()
                .map(|field| field.ty.alignment_within(budget))
                .max()
                .unwrap_or(1),
            Shape::Scalar(Scalar::Complex) => (ty.size().unwrap_or(16) / 2).clamp(1, 16),
            _ => ty.size().unwrap_or(8).clamp(1, 16),
        }
    }

    /// The shape of the type under its typedefs and qualifiers.
    pub fn shape(self) -> Shape {
        let Some(ty) = self.peeled() else {
            return Shape::Unknown;
        };
        match ty.die.tag() {
            gimli::DW_TAG_base_type => match ty.die.value(gimli::DW_AT_encoding) {
                Some(AttributeValue::Encoding(encoding)) => {
                    scalar(encoding).map_or(Shape::Unknown, Shape::Scalar)
                }
                _ => Shape::Unknown,
            },
            gimli::DW_TAG_enumeration_type => Shape::Enum,
            gimli::DW_TAG_pointer_type | gimli::DW_TAG_unspecified_type => Shape::Pointer {
                to: TypeDie::of(ty.die),
                is_reference: false,
            },
            gimli::DW_TAG_reference_type | gimli::DW_TAG_rvalue_reference_type => Shape::Pointer {
                to: TypeDie::of(ty.die),
                is_reference: true,
            },
            gimli::DW_TAG_subroutine_type => Shape::Function,
            gimli::DW_TAG_array_type => ty.array_shape().unwrap_or(Shape::Unknown),
            gimli::DW_TAG_string_type => Shape::Dynamic { of: None },
            gimli::DW_TAG_structure_type | gimli::DW_TAG_class_type => {
                Shape::Record { is_union: false }
            }
            gimli::DW_TAG_union_type => Shape::Record { is_union: true },
            _ => Shape::Unknown,
        }
    }

    /// The ranks that are not indexed yet, outermost first.
    fn ranks(self) -> Vec<Die> {
        let ranks = self
            .die
            .children()
            .filter(|child| child.tag() == gimli::DW_TAG_subrange_type);
        let mut ranks: Vec<Die> = ranks.take(MAX_CHAIN).collect();
        if self.language() == Language::Fortran {
            ranks.reverse();
        }
        ranks.split_off(usize::from(self.rank).min(ranks.len()))
    }

    fn array_shape(self) -> Option<Shape> {
        const BOUNDS: [DwAt; 4] = [
            gimli::DW_AT_count,
            gimli::DW_AT_lower_bound,
            gimli::DW_AT_upper_bound,
            gimli::DW_AT_byte_stride,
        ];
        let (item, ranks) = (TypeDie::of(self.die)?, self.ranks());
        let varies = |rank: &Die| {
            BOUNDS
                .iter()
                .any(|&name| rank.attr(name).is_some() && constant(*rank, name).is_none())
        };
        if self.die.attr(gimli::DW_AT_data_location).is_some() || ranks.iter().any(varies) {
            return Some(Shape::Dynamic { of: Some(item) });
        }
        let of = if ranks.len() > 1 {
            TypeDie {
                rank: self.rank + 1,
                ..self
            }
        } else {
            item
        };
        let len = match ranks.first().and_then(|&rank| self.rank_len(rank, None)) {
            Some(Term::Const(len)) => Some(len),
            _ => None,
        };
        Some(Shape::Array { of, len })
    }

    fn rank_len(self, rank: Die, frame: Option<&Frame>) -> Option<Term> {
        let property = |name| Frame::property(frame, rank, name);
        if rank.attr(gimli::DW_AT_count).is_some() {
            return property(gimli::DW_AT_count);
        }
        let is_fortran = self.language() == Language::Fortran;
        let lower = match rank.attr(gimli::DW_AT_lower_bound) {
            Some(_) => property(gimli::DW_AT_lower_bound)?,
            None => Term::Const(is_fortran.into()),
        };
        let len = property(gimli::DW_AT_upper_bound)?
            .word(Operator::Sub, lower)
            .plus(1);
        Some(match len {
            Term::Const(len) => Term::Const((len as i64).max(0) as u64),
            // An empty Fortran array can have any upper bound below its lower one.
            _ if is_fortran => len
                .clone()
                .binary(Operator::Lt, Class::SIGNED_WORD, Term::Const(0))
                .select(Term::Const(0), len),
            _ => len,
        })
    }

    /// For `Shape::Dynamic`. Bounds that are not in the object itself need the frame.
    pub fn extent(self, item_size: u64, frame: Option<&Frame>) -> Option<Extent> {
        let ty = self.peeled()?;
        let optional = |name| {
            ty.die.attr(name).map_or(Some(None), |_| {
                Frame::property(frame, ty.die, name).map(Some)
            })
        };
        let present = optional(gimli::DW_AT_allocated)?.or(optional(gimli::DW_AT_associated)?);
        let data = optional(gimli::DW_AT_data_location)?.unwrap_or(Term::Object);
        if ty.die.tag() == gimli::DW_TAG_string_type {
            let len = Frame::string_length(frame, ty.die).or_else(|| ty.size().map(Term::Const))?;
            return Some(Extent {
                present,
                ..Extent::contiguous(data, len, 1)
            });
        }
        let mut dimensions = Vec::new();
        let mut packed = Term::Const(item_size);
        for rank in ty.ranks().into_iter().rev().take(7) {
            let len = ty.rank_len(rank, frame)?;
            let stride = match rank.attr(gimli::DW_AT_byte_stride) {
                Some(_) => Frame::property(frame, rank, gimli::DW_AT_byte_stride)?,
                None => packed.clone(),
            };
            packed = len.clone().word(Operator::Mul, packed);
            dimensions.insert(0, Dimension { len, stride });
        }
        Some(Extent {
            present,
            data,
            dimensions,
        })
    }

    /// Its data members and bases, in the order of declaration. Virtual bases, whose offset varies, are left out.
    pub fn fields(self) -> Vec<Field> {
        self.peeled()
            .map_or_else(Vec::new, |ty| ty.die.children().filter_map(field).collect())
    }

    pub fn has_virtual_base(self) -> bool {
        let is_virtual = |base: Die| {
            base.tag() == gimli::DW_TAG_inheritance && base.attr(gimli::DW_AT_virtuality).is_some()
        };
        self.peeled()
            .is_some_and(|ty| ty.die.children().any(is_virtual))
    }

    pub fn variants(self) -> Option<Variants> {
        let part = self
            .die
            .children()
            .find(|child| child.tag() == gimli::DW_TAG_variant_part)?;
        let variants = part
            .children()
            .filter(|child| child.tag() == gimli::DW_TAG_variant);
        let alternative = |variant: Die| {
            Some((
                constant(variant, gimli::DW_AT_discr_value),
                variant.children().find_map(field)?,
            ))
        };
        let alternatives = variants.filter_map(alternative).collect();
        Some(Variants {
            tag: part.follow(gimli::DW_AT_discr).and_then(field),
            alternatives,
        })
    }

    /// Whether an enum is signed, and its enumerators.
    pub fn enumerators(self) -> (bool, Vec<(String, u64)>) {
        let enumerators: Vec<Die> = self
            .die
            .children()
            .filter(|child| child.tag() == gimli::DW_TAG_enumerator)
            .collect();
        let is_negative = |die: &Die| {
            matches!(
                die.value(gimli::DW_AT_const_value),
                Some(AttributeValue::Sdata(..0))
            )
        };
        let signed = match TypeDie::of(self.die).map(TypeDie::shape) {
            Some(Shape::Scalar(Scalar::Integer { signed } | Scalar::Char { signed })) => signed,
            _ => enumerators.iter().any(is_negative),
        };
        let named = |die: Die| {
            Some((
                die.name()?.into_owned(),
                constant(die, gimli::DW_AT_const_value)?,
            ))
        };
        (signed, enumerators.into_iter().filter_map(named).collect())
    }

    /// The argument of a template or generic type, counting types only.
    pub fn argument(self, index: usize) -> Option<TypeDie> {
        let children = self.peeled()?.die.children();
        TypeDie::of(
            children
                .filter(|child| child.tag() == gimli::DW_TAG_template_type_parameter)
                .nth(index)?,
        )
    }
}

pub fn scope_of(die: Die) -> String {
    let declared = die.origins().last().unwrap_or(die);
    let parents = std::iter::successors(declared.parent(), |die| die.parent()).take(MAX_CHAIN);
    let scopes = parents.filter(|die| {
        matches!(die.tag(), gimli::DW_TAG_namespace | gimli::DW_TAG_module)
            || keyword(die.tag()).is_some()
    });
    let mut names: Vec<_> = scopes.filter_map(Die::name).collect();
    names.reverse();
    names.join("::")
}

/// An attribute that is a number, with a negative one in two's complement. Of a wider one, the low 64 bits.
pub fn constant(die: Die, name: DwAt) -> Option<u64> {
    match die.attr(name)?.raw_value() {
        AttributeValue::Sdata(number) => Some(number as u64),
        AttributeValue::Data16(number) => Some(number as u64),
        AttributeValue::Block(bytes)
            if name == gimli::DW_AT_const_value || name == gimli::DW_AT_discr_value =>
        {
            Some(
                bytes
                    .iter()
                    .take(8)
                    .rfold(0, |sum, &byte| sum << 8 | u64::from(byte)),
            )
        }
        value => value.udata_value(),
    }
}

fn field(die: Die) -> Option<Field> {
    let is_base = die.tag() == gimli::DW_TAG_inheritance;
    if !is_base && (die.tag() != gimli::DW_TAG_member || die.flag(gimli::DW_AT_declaration)) {
        return None;
    }
    let ty = TypeDie::of(die)?;
    let mut offset = match die.attr(gimli::DW_AT_data_member_location) {
        Some(_) => Frame::member_offset(die)?,
        None => 0,
    };
    let mut bits = None;
    if let Some(width) = die.number(gimli::DW_AT_bit_size) {
        // Before DWARF 4, and in gcc before 5, bits count down from the top of the storage unit.
        let first = match (
            die.number(gimli::DW_AT_data_bit_offset),
            constant(die, gimli::DW_AT_bit_offset),
        ) {
            (Some(first), _) => first,
            (None, Some(from_top)) => {
                let unit = die.number(gimli::DW_AT_byte_size).or_else(|| ty.size())?;
                unit.wrapping_mul(8)
                    .wrapping_sub(from_top)
                    .wrapping_sub(width)
            }
            (None, None) => 0,
        };
        offset = offset.wrapping_add(first / 8);
        bits = Some(((first % 8) as u8, u8::try_from(width).ok()?));
    }
    Some(Field {
        name: die.name().unwrap_or_default(),
        ty,
        offset,
        bits,
        is_base,
    })
}

fn scalar(encoding: DwAte) -> Option<Scalar> {
    Some(match encoding {
        gimli::DW_ATE_signed => Scalar::Integer { signed: true },
        gimli::DW_ATE_unsigned | gimli::DW_ATE_address => Scalar::Integer { signed: false },
        gimli::DW_ATE_signed_char => Scalar::Char { signed: true },
        gimli::DW_ATE_unsigned_char | gimli::DW_ATE_ASCII => Scalar::Char { signed: false },
        gimli::DW_ATE_UTF | gimli::DW_ATE_UCS => Scalar::Rune,
        gimli::DW_ATE_boolean => Scalar::Bool,
        gimli::DW_ATE_float => Scalar::Float,
        gimli::DW_ATE_complex_float => Scalar::Complex,
        _ => return None,
    })
}

fn qualifier(tag: DwTag) -> Option<&'static str> {
    Some(match tag {
        gimli::DW_TAG_const_type => " const",
        gimli::DW_TAG_volatile_type => " volatile",
        gimli::DW_TAG_restrict_type => " restrict",
        gimli::DW_TAG_atomic_type => " _Atomic",
        _ => return None,
    })
}

fn suffix(tag: DwTag) -> Option<&'static str> {
    match tag {
        gimli::DW_TAG_pointer_type => Some("*"),
        gimli::DW_TAG_reference_type => Some("&"),
        gimli::DW_TAG_rvalue_reference_type => Some("&&"),
        gimli::DW_TAG_array_type => Some("[]"),
        _ => qualifier(tag),
    }
}

pub fn keyword(tag: DwTag) -> Option<&'static str> {
    Some(match tag {
        gimli::DW_TAG_structure_type => "struct",
        gimli::DW_TAG_class_type => "class",
        gimli::DW_TAG_union_type => "union",
        gimli::DW_TAG_enumeration_type => "enum",
        _ => return None,
    })
}
