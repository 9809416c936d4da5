//! Describes a source type to the calling convention, and adds the rules of each language.

use super::language::Language;
use super::types::{ScalarEncoding, TypeDie, TypeShape};
use crate::arch::abi::{AbiScalar, AbiType, ScalarClass, TypeForm};
use crate::dwarf::Die;

/// Members visited in one type. One that has more is far too large for registers, or is damaged.
const MAX_MEMBERS: u32 = 512;
/// LLVM passes no Rust value that is larger than this in registers.
const LARGEST_DIRECT_RUST_VALUE: u64 = 16;

/// `None` if it is not certain how the language passes the type.
pub fn abi_type(ty: TypeDie, language: Language) -> Option<AbiType> {
    let ty = ty.peeled()?;
    let form = match (ty.shape(), language) {
        (TypeShape::Record { .. }, Language::Rust) => rust_record_form(ty)?,
        (TypeShape::Record { .. }, Language::Cpp) if is_non_trivial(ty, &mut { MAX_MEMBERS })? => {
            return Some(by_address());
        }
        (TypeShape::Record { .. }, _) => TypeForm::Aggregate,
        (TypeShape::Scalar(ScalarEncoding::Complex), _) => TypeForm::Complex,
        (TypeShape::Scalar(_) | TypeShape::Enum | TypeShape::Pointer { .. }, _) => TypeForm::Scalar,
        (TypeShape::Array { .. }, _) if ty.is_vector() => TypeForm::Scalar,
        _ => return None,
    };
    Some(AbiType {
        size: ty.size()?,
        alignment: ty.alignment(),
        form,
        scalars: scalars(ty, language),
    })
}

/// For a value of any type whose address is passed in its place.
pub fn by_address() -> AbiType {
    AbiType {
        size: 8,
        alignment: 8,
        form: TypeForm::ByAddress,
        scalars: None,
    }
}

/// Rust promises nothing, but has always passed fat pointers as two words and large values by address.
fn rust_record_form(ty: TypeDie) -> Option<TypeForm> {
    let names: Vec<_> = ty.fields().into_iter().map(|field| field.name).collect();
    let is_fat_pointer = names == ["data_ptr", "length"] || names == ["pointer", "vtable"];
    let size = ty.size()?;
    if size == 0 {
        Some(TypeForm::Aggregate)
    } else if is_fat_pointer && size == 16 {
        Some(TypeForm::Scalar)
    } else if size > LARGEST_DIRECT_RUST_VALUE && ty.alignment() < 16 {
        // With a higher alignment it may be a pair of scalars, one of them an `i128`.
        Some(TypeForm::ByAddress)
    } else {
        None
    }
}

/// The scalars within a type, in the order of their declaration.
fn scalars(ty: TypeDie, language: Language) -> Option<Vec<AbiScalar>> {
    let mut found = Vec::new();
    add_scalars(ty, 0, language, &mut { MAX_MEMBERS }, &mut found)?;
    Some(found)
}

fn add_scalars(
    ty: TypeDie,
    offset: u64,
    language: Language,
    budget: &mut u32,
    found: &mut Vec<AbiScalar>,
) -> Option<()> {
    *budget = budget.checked_sub(1)?;
    let ty = ty.peeled()?;
    let size = ty.size()?;
    let whole = |class| AbiScalar {
        offset,
        size,
        alignment: ty.alignment(),
        class,
    };
    let float_class = |size| {
        if size == 16 && ty.is_extended_float() {
            ScalarClass::ExtendedFloat
        } else {
            ScalarClass::Float
        }
    };
    match ty.shape() {
        TypeShape::Record { .. } if !ty.is_declaration() => {
            for field in ty.fields() {
                let offset = offset.checked_add(field.offset)?;
                match field.bits {
                    Some(bits) => found.push(AbiScalar {
                        offset,
                        size: bits.bytes(),
                        alignment: 1,
                        class: ScalarClass::Integer,
                    }),
                    None => add_scalars(field.ty, offset, language, budget, found)?,
                }
            }
        }
        TypeShape::Array { .. } if ty.is_vector() => found.push(whole(ScalarClass::Vector)),
        // Go passes whatever holds a longer array on the stack.
        TypeShape::Array { len: Some(2..), .. } if language == Language::Go => return None,
        TypeShape::Array { of, len } => {
            for index in 0..len.unwrap_or(0) {
                add_scalars(
                    of,
                    offset.checked_add(index.checked_mul(of.size()?)?)?,
                    language,
                    budget,
                    found,
                )?;
            }
        }
        TypeShape::Scalar(ScalarEncoding::Complex) => {
            let real = AbiScalar {
                size: size / 2,
                ..whole(float_class(size / 2))
            };
            found.extend([
                real,
                AbiScalar {
                    offset: offset.checked_add(real.size)?,
                    ..real
                },
            ]);
        }
        TypeShape::Scalar(ScalarEncoding::Float) => found.push(whole(float_class(size))),
        TypeShape::Scalar(_) | TypeShape::Enum | TypeShape::Pointer { .. } => {
            found.push(whole(ScalarClass::Integer))
        }
        _ => return None,
    }
    Some(())
}

/// Whether a C++ class is passed by address because copying or destroying it runs code. clang says so.
/// For gcc it is worked out from the members, and is `None` if they do not settle it.
fn is_non_trivial(ty: TypeDie, budget: &mut u32) -> Option<bool> {
    *budget = budget.checked_sub(1)?;
    let ty = ty.peeled()?;
    match ty.shape() {
        TypeShape::Array { of, .. } => return is_non_trivial(of, budget),
        TypeShape::Record { .. } => {}
        _ => return Some(false),
    }
    if let Some(convention) = ty.die.attr(gimli::DW_AT_calling_convention) {
        return Some(
            convention.raw_value().udata_value()? == u64::from(gimli::DW_CC_pass_by_reference.0),
        );
    }
    if ty.is_declaration() {
        return ty.name().starts_with("basic_string<").then_some(true);
    }
    let mut is_unclear = false;
    for child in ty.die.children() {
        let is_virtual = child.attr(gimli::DW_AT_virtuality).is_some();
        let is_special = child.tag() == gimli::DW_TAG_subprogram && copies_or_destroys(child, ty);
        let is_trivial =
            child.flag(gimli::DW_AT_artificial) || child.number(gimli::DW_AT_defaulted) == Some(1);
        if is_special && child.flag(gimli::DW_AT_deleted) {
            is_unclear = true;
        } else if is_virtual || (is_special && !is_trivial) {
            return Some(true);
        }
    }
    for field in ty.fields() {
        if is_non_trivial(field.ty, budget)? {
            return Some(true);
        }
    }
    (!is_unclear).then_some(false)
}

fn copies_or_destroys(method: Die, class: TypeDie) -> bool {
    let (name, class_name) = (method.name().unwrap_or_default(), class.name());
    let parameters = method
        .children()
        .filter(|child| child.tag() == gimli::DW_TAG_formal_parameter);
    let takes_own_class = |parameter| match TypeDie::of(parameter).map(TypeDie::shape) {
        Some(TypeShape::Pointer {
            to: Some(to),
            is_reference: true,
        }) => to.peeled().is_some_and(|to| to.name() == class_name),
        _ => false,
    };
    name.starts_with('~')
        || (class_name.split('<').next() == Some(&name)
            && parameters.skip(1).take(1).any(takes_own_class))
}
