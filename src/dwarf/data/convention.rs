//! Where a function's result is at a return, and its arguments at its first instruction.
//!
//! DWARF never says where a result is. For unoptimised code it says only where a parameter will be
//! once the prologue has stored it. Both follow from the calling convention, so three things must be
//! certain: which convention the function has, how that passes the type, and that the optimiser has
//! not changed the function's signature. Otherwise the value is absent.

use super::callers::{CallIndex, CompiledFunction};
use super::description::LocationDescription;
use super::frame::{PlaceFrame, stack_offset};
use super::language::{Language, Producer};
use super::location::Location;
use super::passing::{abi_type, by_address};
use super::term::{NumberClass, Term, ValuePart};
use super::types::{ScalarEncoding, TypeDie, TypeShape};
use crate::arch::Reg;
use crate::arch::abi::{AbiScalar, AbiType, Convention, Passed, TypeForm, windows_home_offset};
use crate::dwarf::{Die, Module, Place, PlaceKind};

/// LLVM's values of `DW_AT_calling_convention`, from its `Dwarf.def`.
const LLVM_WIN64: u8 = 0xc1;
const LLVM_SYSV: u8 = 0xc2;

/// With one of these flags gcc passes some types in a way of its own.
const FLAGS_THAT_CHANGE_THE_ABI: [&str; 2] = ["-ff2c", "-mlong-double-128"];

/// A function's result at one of its returns.
pub struct FunctionResult {
    pub ty: TypeDie,
    pub location: Location,
}

/// The type of the result, if the place is a return of a function that has one.
pub fn result_type(place: &Place) -> Option<TypeDie> {
    if !matches!(place.kind, PlaceKind::Return { .. }) {
        return None;
    }
    declared_result(place.function.as_ref()?.outermost().die?)
}

/// The result, if the place is a return of a function that has one. At a tail call it is absent.
pub fn function_result(
    module: &Module,
    place: &Place,
    calls: &mut CallIndex,
) -> Option<FunctionResult> {
    let ty = result_type(place)?;
    let location = result_location(module, place, ty, calls);
    if location.is_none() {
        tracing::debug!(
            addr = place.addr.0,
            "the result is not certain at this return"
        );
    }
    Some(FunctionResult {
        ty,
        location: location.unwrap_or(Location::Absent),
    })
}

fn declared_result(function: Die) -> Option<TypeDie> {
    if Language::of(function) == Language::Go {
        let is_result = |die: &Die| {
            die.origins()
                .any(|die| die.flag(gimli::DW_AT_variable_parameter))
        };
        return TypeDie::of(function.children().find(is_result)?);
    }
    TypeDie::of(function).filter(|ty| ty.peeled().is_some())
}

fn result_location(
    module: &Module,
    place: &Place,
    ty: TypeDie,
    calls: &mut CallIndex,
) -> Option<Location> {
    if matches!(place.kind, PlaceKind::Return { tail_call: true }) {
        return None;
    }
    let function = CompiledFunction::around(module, place.addr)?;
    let signature = Signature::new(module, place)?;
    let passed = signature
        .convention()?
        .result(&signature.result_abi_type(ty)?)?;
    if signature.language == Language::Go || function.keeps_its_signature(module) {
        return Some(location(&passed));
    }
    let is_there = match &passed {
        Passed::Registers(pieces) => {
            let mut registers = pieces.iter().filter_map(|piece| piece.reg);
            registers.all(|reg| calls.has_result_in(module, &function, reg))
        }
        _ => function.returns_address_at(module, place.addr),
    };
    if !is_there {
        return None;
    }
    Some(location(&passed))
}

/// Where the parameters are at `place`, which is their function's first instruction. The list is
/// empty or ends early where that is not certain.
pub(super) fn entry_arguments(module: &Module, place: &Place) -> Vec<(Die, Location)> {
    let Some(signature) = Signature::new(module, place) else {
        return Vec::new();
    };
    let is_unoptimised = signature
        .parameters
        .iter()
        .all(|&die| LocationDescription::of(die).is_single());
    let is_unchanged = || {
        CompiledFunction::around(module, place.addr)
            .is_some_and(|function| function.keeps_its_signature(module))
    };
    if !is_unoptimised && !is_unchanged() {
        return Vec::new();
    }
    let Some(convention) = signature.convention() else {
        return Vec::new();
    };
    let mut arguments = Vec::new();
    for (&parameter, passed) in signature
        .parameters
        .iter()
        .zip(signature.arguments(convention))
    {
        let mut location = location(&passed);
        if is_promoted_float(signature.function, parameter) {
            let narrowed = location
                .read(0, 64)
                .map(|term| term.convert(NumberClass::Float(8), NumberClass::Float(4)));
            location = narrowed.map_or(Location::Absent, |term| Location::value(term, 4));
        }
        arguments.push((parameter, location));
    }
    arguments
}

fn location(passed: &Passed) -> Location {
    match passed {
        Passed::Registers(pieces) => {
            let parts = pieces.iter().map(|piece| ValuePart {
                bits: piece.bytes.saturating_mul(8),
                term: piece.reg.map(Term::reg),
            });
            Location::Parts(parts.collect())
        }
        Passed::Stack(offset) => Location::Memory(Term::reg(Reg::STACK_POINTER).plus(*offset)),
        Passed::Indirect(address) => location(address).target(),
    }
}

/// The children of a function or a block, with the parameters of a C++ pack in the place of the pack.
pub(super) fn scope_members(scope: Die) -> Vec<Die> {
    let mut members = Vec::new();
    for child in scope.children() {
        if child.tag() == gimli::DW_TAG_GNU_formal_parameter_pack {
            members.extend(child.children());
        } else {
            members.push(child);
        }
    }
    members
}

/// What the debug info declares of one function.
struct Signature<'m> {
    function: Die,
    language: Language,
    producer: Producer,
    parameters: Vec<Die>,
    entry_frame: PlaceFrame<'m>,
}

impl<'m> Signature<'m> {
    /// For the real function around the place.
    fn new(module: &'m Module, place: &Place) -> Option<Signature<'m>> {
        let outermost = place.function.as_ref()?.outermost();
        let function = outermost.die?;
        let mut parameters = scope_members(function);
        parameters.retain(|die| die.tag() == gimli::DW_TAG_formal_parameter);
        let entry = Place::bare(outermost.entry, PlaceKind::Call, place.function.clone());
        Some(Signature {
            function,
            language: Language::of(function),
            producer: Producer::of(function),
            parameters,
            entry_frame: PlaceFrame::new(module, &entry),
        })
    }

    /// `None` if it is one that we do not know.
    fn convention(&self) -> Option<Convention> {
        if self.language == Language::Go {
            // Before Go 1.17, and in assembly, everything is passed on the stack.
            return if self.producer.has_flag("regabi") {
                Some(Convention::Go)
            } else {
                None
            };
        }
        if FLAGS_THAT_CHANGE_THE_ABI
            .iter()
            .any(|flag| self.producer.has_flag(flag))
        {
            return None;
        }
        let stated = self
            .function
            .origins()
            .find_map(|die| die.attr(gimli::DW_AT_calling_convention));
        match stated
            .and_then(|attribute| attribute.raw_value().u8_value())
            .map(gimli::DwCc)
        {
            Some(gimli::DwCc(LLVM_WIN64)) => Some(Convention::Windows),
            // LLVM says `nocall` of a function whose signature it has changed, which is checked later.
            Some(
                gimli::DW_CC_normal
                | gimli::DW_CC_program
                | gimli::DW_CC_nocall
                | gimli::DwCc(LLVM_SYSV),
            ) => Some(Convention::C),
            Some(_) => None,
            None if self.producer.is_gcc() && self.language != Language::Fortran => {
                Some(self.inferred_convention())
            }
            None => Some(Convention::C),
        }
    }

    /// gcc does not state a function's convention, so it is the one that better explains where the
    /// debug info has the parameters.
    fn inferred_convention(&self) -> Convention {
        let stated: Vec<Location> = self
            .parameters
            .iter()
            .map(|&die| {
                self.entry_frame
                    .stated_location(&LocationDescription::of(die))
            })
            .collect();
        let (mut for_c, mut for_windows) = (0, 0);
        for (stated, passed) in stated.iter().zip(self.arguments(Convention::C)) {
            for_c += u32::from(starts_alike(stated, &location(&passed)));
        }
        for (index, (stated, passed)) in stated
            .iter()
            .zip(self.arguments(Convention::Windows))
            .enumerate()
        {
            // Unoptimised code stores an argument in a slot that its caller provides. It is the next
            // slot if the address for the result came first.
            let homes =
                [index, index + 1].map(|position| Some(windows_home_offset(position) as i64));
            let is_at_home =
                !matches!(passed, Passed::Indirect(_)) && homes.contains(&stack_offset(stated));
            for_windows += u32::from(is_at_home || starts_alike(stated, &location(&passed)));
        }
        if for_windows > for_c || (for_windows == for_c && self.producer.has_flag("-mabi=ms")) {
            Convention::Windows
        } else {
            Convention::C
        }
    }

    fn result_abi_type(&self, ty: TypeDie) -> Option<AbiType> {
        let described = abi_type(ty, self.language)?;
        if described.form == TypeForm::Aggregate && self.producer.has_flag("-fpcc-struct-return") {
            return Some(by_address());
        }
        Some(described)
    }

    fn arguments(&self, convention: Convention) -> Vec<Passed> {
        let result = match declared_result(self.function).map(|ty| self.result_abi_type(ty)) {
            // Its address may come before the arguments, or may not.
            Some(None) => return Vec::new(),
            known => known.flatten(),
        };
        let types: Vec<AbiType> = self
            .parameters
            .iter()
            .map_while(|&die| self.parameter_abi_type(die))
            .collect();
        convention.arguments(result.as_ref(), &types)
    }

    fn parameter_abi_type(&self, parameter: Die) -> Option<AbiType> {
        let ty = TypeDie::of(parameter)?;
        if self.language == Language::Fortran {
            let stated = self
                .entry_frame
                .stated_location(&LocationDescription::of(parameter));
            if matches!(stated, Location::Memory(Term::Load(..))) {
                return Some(by_address());
            }
        }
        let described = abi_type(ty, self.language)?;
        if is_promoted_float(self.function, parameter) {
            let double = AbiScalar {
                size: 8,
                alignment: 8,
                ..*described.scalars?.first()?
            };
            return Some(AbiType {
                size: 8,
                alignment: 8,
                form: TypeForm::Scalar,
                scalars: Some(vec![double]),
            });
        }
        Some(described)
    }
}

/// A C function that is defined without a prototype is given a `double` for each `float`.
pub(super) fn is_promoted_float(function: Die, parameter: Die) -> bool {
    let is_float = |ty: TypeDie| {
        ty.shape() == TypeShape::Scalar(ScalarEncoding::Float) && ty.size() == Some(4)
    };
    function.holder(gimli::DW_AT_prototyped).is_none()
        && Language::of(function) == Language::C
        && TypeDie::of(parameter).is_some_and(is_float)
}

/// Whether two locations begin at the same address or in the same register.
fn starts_alike(left: &Location, right: &Location) -> bool {
    match (left, right) {
        (Location::Parts(left), Location::Parts(right)) => left
            .first()
            .zip(right.first())
            .is_some_and(|(left, right)| left.term.is_some() && left.term == right.term),
        _ => left == right,
    }
}
