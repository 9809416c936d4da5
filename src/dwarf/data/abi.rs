//! Where the calling convention puts arguments and results.
//!
//! DWARF never says where a result is, and for unoptimised code it says only where a parameter will be once the
//! prologue has stored it. Whatever is not certain is `None`: after an argument of uncertain class, all later ones.

use super::locations::Location;
use super::term::{Part, Term};
use super::types::{Language, Scalar, Shape, TypeDie};
use crate::arch::Reg;
use crate::dwarf::Die;

const XMM0: u16 = 17;
const VECTOR_ARGUMENTS: u16 = 8;
/// Members visited in one type, which only damaged debug info reaches.
const MAX_MEMBERS: u32 = 512;
/// Go's integer registers, for arguments and for results.
const GO_REGISTERS: [Reg; 9] = [
    Reg::RAX,
    Reg::RBX,
    Reg::RCX,
    Reg::RDI,
    Reg::RSI,
    Reg::R8,
    Reg::R9,
    Reg(10),
    Reg(11),
];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Word {
    Padding,
    Vector,
    Integer,
}

#[derive(Clone, PartialEq)]
enum Passing {
    /// One for each eight bytes.
    Registers(Vec<Word>),
    /// Sixteen bytes in one vector register.
    WideVector,
    /// An argument is on the stack, and a result on the x87's stack.
    X87,
    Memory,
    /// The caller passes an address.
    Reference,
}

/// Hands out registers and stack slots.
struct Allocator<'a> {
    integers: &'a [Reg],
    vectors: u16,
    stack: u64,
}

impl Allocator<'_> {
    fn registers(&mut self, words: &[Word]) -> Option<Location> {
        let count = |class| words.iter().filter(|&&word| word == class).count();
        if count(Word::Integer) > self.integers.len()
            || self.vectors + count(Word::Vector) as u16 > VECTOR_ARGUMENTS
        {
            return None;
        }
        let parts = words
            .iter()
            .map(|word| Part(64, self.register(*word).map(Term::reg)));
        Some(Location::Parts(parts.collect()))
    }

    fn register(&mut self, word: Word) -> Option<Reg> {
        match word {
            Word::Padding => None,
            Word::Integer => self.integers.split_off_first().copied(),
            Word::Vector => {
                self.vectors += 1;
                Some(Reg(XMM0 + self.vectors - 1))
            }
        }
    }

    fn on_stack(&mut self, size: u64, alignment: u64) -> Option<Location> {
        let offset = self.stack.checked_next_multiple_of(alignment.max(8))?;
        self.stack = offset.checked_add(size)?;
        Some(Location::Memory(
            Term::reg(Reg::RSP).plus(offset.wrapping_add(8)),
        ))
    }

    fn argument(&mut self, passing: &Passing, ty: TypeDie) -> Option<Location> {
        let in_registers = match passing {
            Passing::Reference => {
                let pointer = self
                    .registers(&[Word::Integer])
                    .or_else(|| self.on_stack(8, 8))?;
                return Some(Location::Memory(pointer.read(0, 64)?));
            }
            Passing::Registers(words) => self.registers(words),
            Passing::WideVector if self.vectors < VECTOR_ARGUMENTS => {
                self.register(Word::Vector).map(Location::register)
            }
            _ => None,
        };
        // Compilers disagree about an `__int128` or a Rust pair for which one register is left.
        let is_split = self.integers.len() == 1
            && matches!(passing, Passing::Registers(words) if words.len() > 1);
        let is_certain = !is_split
            || (ty.language() != Language::Rust && matches!(ty.shape(), Shape::Record { .. }));
        in_registers.or_else(|| self.on_stack(ty.size().filter(|_| is_certain)?, ty.alignment()))
    }
}

/// Where the parameters are at the function's first instruction, for as many as that is certain.
/// `is_indirect` tells of a Fortran argument whether its address is passed.
pub fn arguments(
    function: Die,
    parameters: &[Die],
    is_indirect: impl Fn(Die) -> bool,
) -> Vec<Location> {
    let language = Language::of(function);
    let mut allocator = Allocator {
        integers: &Reg::ARGUMENTS,
        vectors: 0,
        stack: 0,
    };
    match TypeDie::of(function).map(|ty| classify(ty, language)) {
        _ if language == Language::Go => return Vec::new(),
        Some(None) => return Vec::new(),
        Some(Some(Passing::Memory | Passing::Reference)) => drop(allocator.register(Word::Integer)),
        _ => {}
    }
    let locate = |&parameter: &Die| {
        let ty = TypeDie::of(parameter)?;
        let by_reference = language == Language::Fortran && is_indirect(parameter);
        allocator.argument(
            &if by_reference {
                Passing::Reference
            } else {
                classify(ty, language)?
            },
            ty,
        )
    };
    parameters.iter().map_while(locate).collect()
}

/// Where a result of this type is at a `ret`.
pub fn result(ty: TypeDie, language: Language) -> Option<Location> {
    let mut allocator = Allocator {
        integers: &[Reg::RAX, Reg::RDX],
        vectors: 0,
        stack: 0,
    };
    match classify(ty, language)? {
        Passing::Registers(words) => allocator.registers(&words),
        Passing::WideVector => Some(Location::register(Reg(XMM0))),
        Passing::Memory | Passing::Reference => Some(Location::Memory(Term::reg(Reg::RAX))),
        Passing::X87 => None,
    }
}

/// Where the first result of a Go function is at a `ret`: each scalar in it has a register of its own.
pub fn go_result(ty: TypeDie) -> Option<Location> {
    let mut allocator = Allocator {
        integers: &GO_REGISTERS,
        vectors: 0,
        stack: 0,
    };
    let (mut parts, mut end) = (Vec::new(), 0);
    for (offset, ty) in scalars(ty, false)? {
        let size = ty.size().filter(|&size| size <= 8)?;
        let word = if ty.shape() == Shape::Scalar(Scalar::Float) {
            Word::Vector
        } else {
            Word::Integer
        };
        parts.push(Part(
            u32::try_from(offset.checked_sub(end)?.checked_mul(8)?).ok()?,
            None,
        ));
        parts.extend(allocator.registers(&[word])?.parts(0..size * 8));
        end = offset.checked_add(size)?;
    }
    parts.retain(|part| part.0 > 0);
    Some(Location::Parts(parts))
}

fn classify(ty: TypeDie, language: Language) -> Option<Passing> {
    let ty = ty.peeled()?;
    if matches!(ty.shape(), Shape::Record { .. }) {
        match language {
            Language::Rust => return classify_rust_record(ty),
            Language::Cpp if is_non_trivial(ty, &mut { MAX_MEMBERS })? => {
                return Some(Passing::Reference);
            }
            _ => {}
        }
    }
    let size = ty.size()?;
    match ty.shape() {
        Shape::Scalar(Scalar::Float) if size == 16 && !ty.is_x87() => {
            return Some(Passing::WideVector);
        }
        Shape::Scalar(Scalar::Complex) if size == 32 && ty.is_x87() => return Some(Passing::X87),
        Shape::Array { .. } | Shape::Dynamic { .. } | Shape::Function | Shape::Unknown => {
            return None;
        }
        _ if size > 16 => return Some(Passing::Memory),
        _ => {}
    }
    let mut words = vec![Word::Padding; size.div_ceil(8) as usize];
    for (offset, part) in scalars(ty, true)? {
        let size = part.size()?;
        let class = match part.shape() {
            Shape::Scalar(Scalar::Float) if size == 16 => {
                return part.is_x87().then_some(Passing::X87);
            }
            Shape::Scalar(Scalar::Float | Scalar::Complex) => Word::Vector,
            _ => Word::Integer,
        };
        if offset % part.alignment() != 0 {
            return Some(Passing::Memory);
        }
        let covered = (offset / 8) as usize..offset.checked_add(size)?.div_ceil(8) as usize;
        words
            .get_mut(covered)?
            .iter_mut()
            .for_each(|word| *word = class.max(*word));
    }
    Some(Passing::Registers(words))
}

/// Rust promises nothing, but has always passed fat pointers as two words and large values by address.
fn classify_rust_record(ty: TypeDie) -> Option<Passing> {
    let names: Vec<_> = ty.fields().into_iter().map(|field| field.name).collect();
    match ty.size()? {
        0 => Some(Passing::Registers(Vec::new())),
        16 if names == ["data_ptr", "length"] || names == ["pointer", "vtable"] => {
            Some(Passing::Registers(vec![Word::Integer; 2]))
        }
        17.. if ty.alignment() < 16 => Some(Passing::Reference),
        _ => None,
    }
}

/// The scalars within a type, with their offsets. A bit-field counts as the unit that it lies in.
fn scalars(ty: TypeDie, enter_arrays: bool) -> Option<Vec<(u64, TypeDie)>> {
    let (mut found, mut pending) = (Vec::new(), vec![(0u64, ty)]);
    for _ in 0..MAX_MEMBERS {
        let Some((offset, ty)) = pending.pop() else {
            return Some(found);
        };
        match ty.shape() {
            Shape::Record { .. } if !ty.peeled()?.is_declaration() => {
                for field in ty.fields().into_iter().rev() {
                    let misfit = if field.bits.is_some() {
                        field.offset % field.ty.alignment()
                    } else {
                        0
                    };
                    pending.push((offset.checked_add(field.offset - misfit)?, field.ty));
                }
            }
            Shape::Array { of, len }
                if enter_arrays && ty.peeled()?.die.attr(gimli::DW_AT_GNU_vector).is_none() =>
            {
                for index in (0..len.unwrap_or(0).min(16)).rev() {
                    pending.push((offset.checked_add(index.checked_mul(of.size()?)?)?, of));
                }
            }
            Shape::Scalar(_) | Shape::Enum | Shape::Pointer { .. } => {
                found.push((offset, ty.peeled()?))
            }
            _ => return None,
        }
    }
    None
}

/// Whether a C++ class is passed by address because copying or destroying it runs code. clang says; gcc does not.
fn is_non_trivial(ty: TypeDie, budget: &mut u32) -> Option<bool> {
    *budget = budget.checked_sub(1)?;
    let ty = ty.peeled()?;
    match ty.shape() {
        Shape::Array { of, .. } => return is_non_trivial(of, budget),
        Shape::Record { .. } => {}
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
        Some(Shape::Pointer {
            to: Some(to),
            is_reference: true,
        }) => to.peeled().is_some_and(|to| to.name() == class_name),
        _ => false,
    };
    name.starts_with('~')
        || (class_name.split('<').next() == Some(&name)
            && parameters.skip(1).take(1).any(takes_own_class))
}
