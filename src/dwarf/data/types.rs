//! Source types, one level at a time, as far as they are known without a running thread.
//!
//! Their entries can be damaged, so every chain of them is followed only so far.

use super::language::{Language, Producer};
use super::location::Location;
use super::term::{BitField, NumberClass, Operator, Term};
use crate::arch::abi::LONG_DOUBLE_IS_EXTENDED;
use crate::dwarf::Die;
use gimli::{AttributeValue, DwAt, DwAte, DwTag, EvaluationResult};
use std::borrow::Cow;

/// The most typedefs, qualifiers, pointers and array ranks that are followed in a row.
const MAX_CHAIN: usize = 32;
/// The most members that are visited to find an alignment, since a damaged type can contain itself.
const MAX_ALIGNED_MEMBERS: u32 = 256;
/// Compilers give a member's offset in one operation, and that of a virtual base in about six.
const MAX_OFFSET_OPERATIONS: u32 = 16;
/// Stated alignments are cut to this, so that a damaged one cannot make an offset overflow.
const MAX_ALIGNMENT: u64 = 4096;

/// A type other than `void`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TypeDie {
    pub die: Die,
    /// One entry describes all ranks of an array; this many have been indexed.
    rank: u8,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TypeShape {
    Scalar(ScalarEncoding),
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
pub enum ScalarEncoding {
    Integer { signed: bool },
    Char { signed: bool },
    Rune,
    Bool,
    Float,
    Complex,
}

/// A data member, or a base class.
#[derive(Clone, Debug)]
pub struct DataMember {
    pub name: Cow<'static, str>,
    pub ty: TypeDie,
    pub offset: u64,
    pub bits: Option<BitField>,
    pub is_base: bool,
}

/// The alternatives of a Rust enum.
pub struct VariantPart {
    /// An enum with one alternative has none.
    pub tag: Option<DataMember>,
    pub alternatives: Vec<Alternative>,
}

pub struct Alternative {
    /// `None` for the alternative that holds when no other's value matches.
    pub tag_value: Option<u64>,
    pub member: DataMember,
}

pub struct Enumerators {
    pub is_signed: bool,
    /// A negative number is in two's complement.
    pub names: Vec<(String, u64)>,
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

    /// The type itself, and then what each typedef or qualifier stands for, short of `void`.
    fn layers(self) -> impl Iterator<Item = TypeDie> {
        let inner = |ty: &TypeDie| {
            if ty.is_transparent() {
                TypeDie::of(ty.die)
            } else {
                None
            }
        };
        std::iter::successors(Some(self), inner).take(MAX_CHAIN)
    }

    /// Without typedefs and qualifiers; `None` for `void`.
    pub fn peeled(self) -> Option<TypeDie> {
        let mut ty = self;
        for _ in 0..MAX_CHAIN {
            if !ty.is_transparent() {
                return Some(ty);
            }
            ty = TypeDie::of(ty.die)?;
        }
        None
    }

    /// Its typedefs, outermost first.
    pub fn aliases(self) -> Vec<String> {
        let typedefs = self
            .layers()
            .filter(|ty| ty.die.tag() == gimli::DW_TAG_typedef);
        typedefs.map(|ty| ty.name().into_owned()).collect()
    }

    /// As `stap -L` writes it: `char const* const`.
    pub fn spelling(self, language: Language) -> String {
        let is_c = matches!(language, Language::C | Language::Cpp);
        let mut suffixes = String::new();
        let mut layer = Some(self);
        for _ in 0..MAX_CHAIN {
            let Some(ty) = layer else {
                break;
            };
            // Other languages give their pointer types names of their own.
            match suffix(ty.die.tag()) {
                Some(suffix) if is_c || ty.name().is_empty() => suffixes.insert_str(0, suffix),
                _ => return ty.spelling_without_suffixes(is_c) + &suffixes,
            }
            layer = TypeDie::of(ty.die);
        }
        format!("void{suffixes}")
    }

    fn spelling_without_suffixes(self, is_c: bool) -> String {
        let tag = self.die.tag();
        let name = self.name();
        match keyword(tag) {
            Some(keyword) if is_c && name.is_empty() => format!("{keyword} {{...}}"),
            Some(keyword) if is_c => format!("{keyword} {name}"),
            _ if !name.is_empty() => name.into_owned(),
            _ if tag == gimli::DW_TAG_subroutine_type => "<function>".into(),
            _ if tag == gimli::DW_TAG_string_type => "character".into(),
            _ => "<unknown>".into(),
        }
    }

    /// Whether its members are described elsewhere, if at all.
    pub fn is_declaration(self) -> bool {
        self.die.flag(gimli::DW_AT_declaration)
    }

    /// For a float of 16 bytes: whether it has the x87's 80 bits and padding. Only its name tells.
    pub fn is_extended_float(self) -> bool {
        let name = self.name();
        let is_quad = name.contains("128")
            || name.contains("kind=16")
            || Producer::of(self.die).has_flag("-mlong-double-128");
        LONG_DOUBLE_IS_EXTENDED && !is_quad
    }

    /// Whether it is an array that the processor handles as one value, such as `__m128`.
    pub(super) fn is_vector(self) -> bool {
        self.die.flag(gimli::DW_AT_GNU_vector)
    }

    /// In bytes. An array with no length has a size of 0.
    pub fn size(self) -> Option<u64> {
        let mut ty = self.peeled()?;
        let mut count = 1u64;
        for _ in 0..MAX_CHAIN {
            let stated = ty.die.number(gimli::DW_AT_byte_size);
            match (ty.shape(), stated) {
                (TypeShape::Array { of, len }, _) => {
                    ty = of.peeled()?;
                    count = count.checked_mul(len.unwrap_or(0))?;
                }
                (TypeShape::Pointer { .. }, _) => return count.checked_mul(8),
                (_, Some(size)) => return size.checked_mul(count),
                (TypeShape::Enum, None) => ty = TypeDie::of(ty.die)?.peeled()?,
                (_, None) => return None,
            }
        }
        None
    }

    /// The alignment that is stated, or else the natural one: a scalar's size, or the largest within.
    pub fn alignment(self) -> u64 {
        self.alignment_within(&mut { MAX_ALIGNED_MEMBERS })
    }

    fn alignment_within(self, budget: &mut u32) -> u64 {
        if let Some(stated) = self
            .layers()
            .find_map(|ty| ty.die.number(gimli::DW_AT_alignment))
        {
            return stated.clamp(1, MAX_ALIGNMENT);
        }
        let (Some(ty), Some(left)) = (self.peeled(), budget.checked_sub(1)) else {
            return 8;
        };
        *budget = left;
        match ty.shape() {
            TypeShape::Array { .. } if ty.is_vector() => {
                ty.size().unwrap_or(16).clamp(1, MAX_ALIGNMENT)
            }
            TypeShape::Array { of, .. } => of.alignment_within(budget),
            TypeShape::Record { .. } if !ty.is_declaration() => {
                let members = ty.fields().into_iter();
                members
                    .map(|member| member.ty.alignment_within(budget))
                    .max()
                    .unwrap_or(1)
            }
            TypeShape::Scalar(ScalarEncoding::Complex) => {
                (ty.size().unwrap_or(16) / 2).clamp(1, 16)
            }
            _ => ty.size().unwrap_or(8).clamp(1, 16),
        }
    }

    /// The integer or pointer of this type at a location, widened to 64 bits. A float gives the bits
    /// of a `double`.
    pub fn number_at(self, location: &Location, bits: Option<BitField>) -> Option<Term> {
        let size = u8::try_from(self.size()?)
            .ok()
            .filter(|size| (1..=8).contains(size))?;
        let BitField { skip, width } = bits.unwrap_or(BitField {
            skip: 0,
            width: size * 8,
        });
        let term = location.read(skip, width)?;
        let is_signed = match self.shape() {
            TypeShape::Scalar(ScalarEncoding::Float) => {
                return Some(term.convert(NumberClass::Float(size), NumberClass::Float(8)));
            }
            TypeShape::Scalar(
                ScalarEncoding::Integer { signed } | ScalarEncoding::Char { signed },
            ) => signed,
            TypeShape::Scalar(ScalarEncoding::Bool | ScalarEncoding::Rune)
            | TypeShape::Pointer { .. } => false,
            TypeShape::Enum => self.peeled()?.enumerators().is_signed,
            _ => return None,
        };
        if !is_signed || width >= 64 {
            return Some(term);
        }
        let spare = Term::Const(64 - u64::from(width));
        let raised = term.word(Operator::Shl, spare.clone());
        Some(raised.binary(Operator::Shr, NumberClass::SIGNED_WORD, spare))
    }

    /// The shape of the type under its typedefs and qualifiers.
    pub fn shape(self) -> TypeShape {
        let Some(ty) = self.peeled() else {
            return TypeShape::Unknown;
        };
        match ty.die.tag() {
            gimli::DW_TAG_base_type => match ty.die.value(gimli::DW_AT_encoding) {
                Some(AttributeValue::Encoding(encoding)) => {
                    scalar(encoding).map_or(TypeShape::Unknown, TypeShape::Scalar)
                }
                _ => TypeShape::Unknown,
            },
            gimli::DW_TAG_enumeration_type => TypeShape::Enum,
            gimli::DW_TAG_pointer_type | gimli::DW_TAG_unspecified_type => TypeShape::Pointer {
                to: TypeDie::of(ty.die),
                is_reference: false,
            },
            gimli::DW_TAG_reference_type | gimli::DW_TAG_rvalue_reference_type => {
                TypeShape::Pointer {
                    to: TypeDie::of(ty.die),
                    is_reference: true,
                }
            }
            gimli::DW_TAG_subroutine_type => TypeShape::Function,
            gimli::DW_TAG_array_type => ty.array_shape().unwrap_or(TypeShape::Unknown),
            gimli::DW_TAG_string_type => TypeShape::Dynamic { of: None },
            gimli::DW_TAG_structure_type | gimli::DW_TAG_class_type => {
                TypeShape::Record { is_union: false }
            }
            gimli::DW_TAG_union_type => TypeShape::Record { is_union: true },
            _ => TypeShape::Unknown,
        }
    }

    /// The ranks that are not indexed yet, outermost first.
    pub(super) fn ranks(self) -> Vec<Die> {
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

    fn array_shape(self) -> Option<TypeShape> {
        const BOUNDS: [DwAt; 4] = [
            gimli::DW_AT_count,
            gimli::DW_AT_lower_bound,
            gimli::DW_AT_upper_bound,
            gimli::DW_AT_byte_stride,
        ];
        let item = TypeDie::of(self.die)?;
        let ranks = self.ranks();
        let varies = |rank: &Die| {
            BOUNDS
                .iter()
                .any(|&name| rank.attr(name).is_some() && constant(*rank, name).is_none())
        };
        if self.die.attr(gimli::DW_AT_data_location).is_some() || ranks.iter().any(varies) {
            return Some(TypeShape::Dynamic { of: Some(item) });
        }
        let of = if ranks.len() > 1 {
            TypeDie {
                rank: self.rank + 1,
                ..self
            }
        } else {
            item
        };
        let len = ranks.first().and_then(|&rank| self.constant_len(rank));
        Some(TypeShape::Array { of, len })
    }

    fn constant_len(self, rank: Die) -> Option<u64> {
        if let Some(count) = constant(rank, gimli::DW_AT_count) {
            return Some(count);
        }
        let upper = constant(rank, gimli::DW_AT_upper_bound)?;
        let lower = constant(rank, gimli::DW_AT_lower_bound)
            .unwrap_or_else(|| self.language().first_index());
        let len = upper.wrapping_sub(lower).wrapping_add(1) as i64;
        Some(len.max(0) as u64)
    }

    /// Its data members and bases, in the order of declaration. Virtual bases are left out, since
    /// their offset varies.
    pub fn fields(self) -> Vec<DataMember> {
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

    /// `None` unless it is a Rust enum that has data.
    pub fn variants(self) -> Option<VariantPart> {
        let part = self
            .die
            .children()
            .find(|child| child.tag() == gimli::DW_TAG_variant_part)?;
        let mut alternatives = Vec::new();
        for variant in part
            .children()
            .filter(|child| child.tag() == gimli::DW_TAG_variant)
        {
            if let Some(member) = variant.children().find_map(field) {
                let tag_value = constant(variant, gimli::DW_AT_discr_value);
                alternatives.push(Alternative { tag_value, member });
            }
        }
        Some(VariantPart {
            tag: part.follow(gimli::DW_AT_discr).and_then(field),
            alternatives,
        })
    }

    /// The value of an enumerator that a C++ class declares.
    pub fn own_enumerator(self, name: &str) -> Option<u64> {
        let enumerations = self
            .die
            .children()
            .filter(|child| child.tag() == gimli::DW_TAG_enumeration_type);
        let found = enumerations
            .flat_map(|die| die.children())
            .find(|die| die.name().is_some_and(|own| own == name))?;
        constant(found, gimli::DW_AT_const_value)
    }

    pub fn enumerators(self) -> Enumerators {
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
        let is_signed = match TypeDie::of(self.die).map(TypeDie::shape) {
            Some(TypeShape::Scalar(
                ScalarEncoding::Integer { signed } | ScalarEncoding::Char { signed },
            )) => signed,
            _ => enumerators.iter().any(is_negative),
        };
        let named = |die: Die| {
            Some((
                die.name()?.into_owned(),
                constant(die, gimli::DW_AT_const_value)?,
            ))
        };
        Enumerators {
            is_signed,
            names: enumerators.into_iter().filter_map(named).collect(),
        }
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

/// The namespaces, modules and classes around an entry, joined by `::`.
pub(super) fn scope_of(die: Die) -> String {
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

/// An attribute that is a number. A negative one is in two's complement, and a wider one is cut to
/// its low 64 bits.
pub(super) fn constant(die: Die, name: DwAt) -> Option<u64> {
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

fn field(die: Die) -> Option<DataMember> {
    let is_base = die.tag() == gimli::DW_TAG_inheritance;
    if !is_base && (die.tag() != gimli::DW_TAG_member || die.flag(gimli::DW_AT_declaration)) {
        return None;
    }
    let ty = TypeDie::of(die)?;
    let mut offset = match die.attr(gimli::DW_AT_data_member_location) {
        Some(_) => member_offset(die)?,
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
        bits = Some(BitField {
            skip: (first % 8) as u8,
            width: u8::try_from(width).ok()?,
        });
    }
    Some(DataMember {
        name: die.name().unwrap_or_default(),
        ty,
        offset,
        bits,
        is_base,
    })
}

/// `None` if it is not a constant, as for a virtual base.
fn member_offset(member: Die) -> Option<u64> {
    let name = gimli::DW_AT_data_member_location;
    if let Some(offset) = constant(member, name) {
        return Some(offset);
    }
    // Before DWARF 4 it is an expression that adds to the address of the object.
    let mut evaluation = member
        .attr(name)?
        .exprloc_value()?
        .evaluation(member.unit.gimli().encoding());
    evaluation.set_max_iterations(MAX_OFFSET_OPERATIONS);
    evaluation.set_initial_value(0);
    match evaluation.evaluate().ok()? {
        EvaluationResult::Complete => evaluation.value_result()?.to_u64(u64::MAX).ok(),
        _ => None,
    }
}

fn scalar(encoding: DwAte) -> Option<ScalarEncoding> {
    Some(match encoding {
        gimli::DW_ATE_signed => ScalarEncoding::Integer { signed: true },
        gimli::DW_ATE_unsigned | gimli::DW_ATE_address => ScalarEncoding::Integer { signed: false },
        gimli::DW_ATE_signed_char => ScalarEncoding::Char { signed: true },
        gimli::DW_ATE_unsigned_char | gimli::DW_ATE_ASCII => ScalarEncoding::Char { signed: false },
        gimli::DW_ATE_UTF | gimli::DW_ATE_UCS => ScalarEncoding::Rune,
        gimli::DW_ATE_boolean => ScalarEncoding::Bool,
        gimli::DW_ATE_float => ScalarEncoding::Float,
        gimli::DW_ATE_complex_float => ScalarEncoding::Complex,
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

/// The word that C and C++ put before the name of such a type.
pub(super) fn keyword(tag: DwTag) -> Option<&'static str> {
    Some(match tag {
        gimli::DW_TAG_structure_type => "struct",
        gimli::DW_TAG_class_type => "class",
        gimli::DW_TAG_union_type => "union",
        gimli::DW_TAG_enumeration_type => "enum",
        _ => return None,
    })
}
