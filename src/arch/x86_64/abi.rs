//! Where the calling conventions of x86-64 put arguments and results.
//!
//! The caller describes each type as an `AbiType`, which knows nothing of DWARF, and gets back
//! registers and stack offsets. Whatever is not certain is `None`. An argument of uncertain class
//! makes all later ones uncertain too, since it is not known which registers it took.

use super::regs::Reg;

/// How far below the stack pointer memory stays intact when a signal is delivered.
pub const INTACT_BELOW_STACK_POINTER: i64 = 128;

/// Once a prologue has set the frame pointer, the canonical frame address is this far above it.
/// The saved frame pointer and the return address lie between them.
pub const CFA_ABOVE_FRAME_POINTER: u64 = 16;

/// At a function's first instruction, the canonical frame address is this far above the stack
/// pointer. The return address lies between them.
pub const CFA_ABOVE_ENTRY_STACK_POINTER: u64 = 8;

/// All the registers that can carry an argument. A trace stores their values at a function's entry
/// in this order, so the order is part of its format.
pub const ENTRY_REGISTERS: [Reg; 14] = [
    Reg::RDI,
    Reg::RSI,
    Reg::RDX,
    Reg::RCX,
    Reg::R8,
    Reg::R9,
    Reg::vector(0),
    Reg::vector(1),
    Reg::vector(2),
    Reg::vector(3),
    Reg::vector(4),
    Reg::vector(5),
    Reg::vector(6),
    Reg::vector(7),
];

/// Whether a `long double` of 16 bytes has the x87's format of 80 bits, and not IEEE's of 128.
pub const LONG_DOUBLE_IS_EXTENDED: bool = true;

const VECTOR_ARGUMENTS: u8 = 8;
const RESULT_REGISTERS: [Reg; 2] = [Reg::RAX, Reg::RDX];
const WINDOWS_ARGUMENTS: [Reg; 4] = [Reg::RCX, Reg::RDX, Reg::R8, Reg::R9];
const GO_VECTORS: u8 = 15;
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Convention {
    /// The System V psABI.
    C,
    /// `__attribute__((ms_abi))`, as in Wine and UEFI code.
    Windows,
    /// Go's internal one, since Go 1.17.
    Go,
}

/// As much of a type as a calling convention asks about.
#[derive(Clone, Debug)]
pub struct AbiType {
    pub size: u64,
    pub alignment: u64,
    pub form: TypeForm,
    /// The scalars within it, in rising order. `None` if they are too many or not all known.
    pub scalars: Option<Vec<AbiScalar>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TypeForm {
    /// A number, a pointer, a vector, or the two words of a fat pointer.
    Scalar,
    Complex,
    /// A struct or a union.
    Aggregate,
    /// The language passes its address, whatever its size.
    ByAddress,
}

#[derive(Clone, Copy, Debug)]
pub struct AbiScalar {
    pub offset: u64,
    pub size: u64,
    pub alignment: u64,
    pub class: ScalarClass,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScalarClass {
    Integer,
    /// In one of IEEE's formats.
    Float,
    /// In the x87's format.
    ExtendedFloat,
    Vector,
}

/// Where a value is at a function's first instruction, or at its return.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Passed {
    /// From its lowest byte up.
    Registers(Vec<RegisterPiece>),
    /// So many bytes above the stack pointer.
    Stack(u64),
    /// In memory, at an address that is itself passed like this.
    Indirect(Box<Passed>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RegisterPiece {
    pub bytes: u32,
    /// `None` for padding.
    pub reg: Option<Reg>,
}

impl Passed {
    fn in_register(reg: Reg) -> Passed {
        let bytes = if reg.is_general() { 8 } else { 16 };
        Passed::Registers(vec![RegisterPiece {
            bytes,
            reg: Some(reg),
        }])
    }

    /// A result in memory. The function returns the address that its caller gave it.
    fn result_in_memory() -> Passed {
        Passed::Indirect(Box::new(Passed::in_register(Reg::RAX)))
    }
}

impl Convention {
    /// Where a result is at the function's return.
    pub fn result(self, ty: &AbiType) -> Option<Passed> {
        match self {
            Convention::C => match classify(ty)? {
                Passing::Registers(words) => Allocator::new(&RESULT_REGISTERS).registers(&words),
                Passing::Memory | Passing::ByAddress => Some(Passed::result_in_memory()),
                // No engine reads the x87's registers.
                Passing::X87 => None,
            },
            Convention::Windows => windows_result(ty),
            Convention::Go => go_result(ty),
        }
    }

    /// Where the arguments are at the function's first instruction, for as many as that is certain.
    /// `result` is `None` for a function that returns nothing.
    pub fn arguments(self, result: Option<&AbiType>, arguments: &[AbiType]) -> Vec<Passed> {
        let passed = match self {
            Convention::C => c_arguments(result, arguments),
            Convention::Windows => windows_arguments(result, arguments),
            // Go's debug info describes its arguments from the first instruction on.
            Convention::Go => None,
        };
        passed.unwrap_or_default()
    }
}

/// The return address of a thread that is at a function's first instruction.
pub fn entry_return_address(
    register: impl Fn(Reg) -> Option<u64>,
    word: impl Fn(u64) -> Option<u64>,
) -> Option<u64> {
    word(register(Reg::RSP)?)
}

/// Where the Windows convention lets a function store the argument with this index, above the stack
/// pointer at its entry.
pub fn windows_home_offset(index: usize) -> u64 {
    CFA_ABOVE_ENTRY_STACK_POINTER + 8 * index as u64
}

/// The psABI's class for eight bytes of a value.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Eightbyte {
    Padding,
    Integer,
    Sse,
    /// The upper half of the vector register that holds the eight bytes before.
    SseUp,
    X87,
    X87Up,
    Memory,
}

impl Eightbyte {
    /// The class of eight bytes that two members share, by the psABI's rules in their order.
    fn merge(self, other: Eightbyte) -> Eightbyte {
        use Eightbyte::{Integer, Memory, Padding, Sse, X87, X87Up};
        match (self, other) {
            _ if self == other => self,
            (Padding, only) | (only, Padding) => only,
            (Memory, _) | (_, Memory) => Memory,
            (Integer, _) | (_, Integer) => Integer,
            (X87 | X87Up, _) | (_, X87 | X87Up) => Memory,
            _ => Sse,
        }
    }
}

enum Passing {
    Registers(Vec<Eightbyte>),
    /// An argument is on the stack, and a result on the x87's stack.
    X87,
    Memory,
    ByAddress,
}

fn classify(ty: &AbiType) -> Option<Passing> {
    if ty.form == TypeForm::ByAddress {
        return Some(Passing::ByAddress);
    }
    if ty.size > 16 {
        return classify_large(ty);
    }
    let mut words = vec![Eightbyte::Padding; ty.size.div_ceil(8) as usize];
    for scalar in ty.scalars.as_ref()? {
        if !scalar.offset.is_multiple_of(scalar.alignment) {
            return Some(Passing::Memory);
        }
        let (first, later) = match scalar.class {
            ScalarClass::Integer => (Eightbyte::Integer, Eightbyte::Integer),
            // gcc and clang disagree about vectors that are smaller than `__m64`.
            ScalarClass::Vector if scalar.size < 8 => return None,
            ScalarClass::Float | ScalarClass::Vector => (Eightbyte::Sse, Eightbyte::SseUp),
            ScalarClass::ExtendedFloat => (Eightbyte::X87, Eightbyte::X87Up),
        };
        let start = (scalar.offset / 8) as usize;
        let end = scalar.offset.checked_add(scalar.size)?.div_ceil(8) as usize;
        for (index, word) in words.get_mut(start..end)?.iter_mut().enumerate() {
            *word = word.merge(if index == 0 { first } else { later });
        }
    }
    if words == [Eightbyte::X87, Eightbyte::X87Up] {
        return Some(Passing::X87);
    }
    let is_unfit =
        |word: &Eightbyte| matches!(word, Eightbyte::Memory | Eightbyte::X87 | Eightbyte::X87Up);
    if words.iter().any(is_unfit) {
        return Some(Passing::Memory);
    }
    if let [first, second @ Eightbyte::SseUp] = &mut words[..]
        && *first != Eightbyte::Sse
    {
        *second = Eightbyte::Sse;
    }
    Some(Passing::Registers(words))
}

/// For a value of more than 16 bytes.
fn classify_large(ty: &AbiType) -> Option<Passing> {
    let scalars = ty.scalars.as_deref().unwrap_or_default();
    let is_extended = |scalar: &AbiScalar| scalar.class == ScalarClass::ExtendedFloat;
    if ty.form == TypeForm::Complex && scalars.iter().any(is_extended) {
        return Some(Passing::X87);
    }
    // One `__m256` or `__m512` is in a register if the function was compiled for AVX, and in memory
    // if not. Debug info does not say which, and no engine reads the upper parts of those registers.
    let fills_it =
        |scalar: &AbiScalar| scalar.class == ScalarClass::Vector && scalar.size == ty.size;
    if scalars.iter().any(fills_it) {
        return None;
    }
    Some(Passing::Memory)
}

/// Hands out registers and stack slots in the order of the arguments.
struct Allocator<'a> {
    free_integers: &'a [Reg],
    used_vectors: u8,
    used_stack: u64,
}

impl<'a> Allocator<'a> {
    fn new(integers: &'a [Reg]) -> Allocator<'a> {
        Allocator {
            free_integers: integers,
            used_vectors: 0,
            used_stack: 0,
        }
    }

    fn integer(&mut self) -> Option<Reg> {
        self.free_integers.split_off_first().copied()
    }

    fn vector(&mut self) -> Reg {
        self.used_vectors += 1;
        Reg::vector(self.used_vectors - 1)
    }

    /// Takes registers for all of the words, or for none of them.
    fn registers(&mut self, words: &[Eightbyte]) -> Option<Passed> {
        let count = |class| words.iter().filter(|&&word| word == class).count();
        let free_vectors = usize::from(VECTOR_ARGUMENTS - self.used_vectors);
        if count(Eightbyte::Integer) > self.free_integers.len()
            || count(Eightbyte::Sse) > free_vectors
        {
            return None;
        }
        let mut pieces: Vec<RegisterPiece> = Vec::new();
        for word in words {
            let reg = match word {
                Eightbyte::Integer => self.integer(),
                Eightbyte::Sse => Some(self.vector()),
                Eightbyte::SseUp => {
                    pieces.last_mut()?.bytes += 8;
                    continue;
                }
                _ => None,
            };
            pieces.push(RegisterPiece { bytes: 8, reg });
        }
        Some(Passed::Registers(pieces))
    }

    fn stack(&mut self, size: u64, alignment: u64) -> Option<Passed> {
        let offset = self.used_stack.checked_next_multiple_of(alignment.max(8))?;
        self.used_stack = offset.checked_add(size)?;
        Some(Passed::Stack(
            offset.checked_add(CFA_ABOVE_ENTRY_STACK_POINTER)?,
        ))
    }

    fn argument(&mut self, ty: &AbiType) -> Option<Passed> {
        match classify(ty)? {
            Passing::ByAddress => {
                let address = match self.integer() {
                    Some(reg) => Passed::in_register(reg),
                    None => self.stack(8, 8)?,
                };
                return Some(Passed::Indirect(Box::new(address)));
            }
            Passing::Registers(words) => {
                if let Some(passed) = self.registers(&words) {
                    return Some(passed);
                }
                // gcc and LLVM disagree about whether an `__int128` or a fat pointer takes the last
                // register, and about its alignment on the stack.
                if ty.form == TypeForm::Scalar && words == [Eightbyte::Integer; 2] {
                    let needs_padding = !self
                        .used_stack
                        .next_multiple_of(8)
                        .is_multiple_of(ty.alignment);
                    if !self.free_integers.is_empty() || needs_padding {
                        return None;
                    }
                }
            }
            Passing::X87 | Passing::Memory => {}
        }
        self.stack(ty.size, ty.alignment)
    }
}

fn c_arguments(result: Option<&AbiType>, arguments: &[AbiType]) -> Option<Vec<Passed>> {
    let mut allocator = Allocator::new(&Reg::ARGUMENTS);
    if let Some(result) = result
        && matches!(classify(result)?, Passing::Memory | Passing::ByAddress)
    {
        // The address for the result comes first.
        allocator.integer();
    }
    Some(
        arguments
            .iter()
            .map_while(|ty| allocator.argument(ty))
            .collect(),
    )
}

/// The class of a value that is one scalar.
fn only_class(ty: &AbiType) -> Option<ScalarClass> {
    match (ty.form, ty.scalars.as_deref()?) {
        (TypeForm::Scalar, [only]) => Some(only.class),
        _ => None,
    }
}

fn fits_a_windows_register(ty: &AbiType) -> bool {
    ty.form != TypeForm::ByAddress && [1, 2, 4, 8].contains(&ty.size)
}

fn windows_result(ty: &AbiType) -> Option<Passed> {
    match only_class(ty) {
        Some(ScalarClass::Float) if ty.size <= 8 => Some(Passed::in_register(Reg::vector(0))),
        Some(ScalarClass::Integer | ScalarClass::Vector) if ty.size == 16 => {
            Some(Passed::in_register(Reg::vector(0)))
        }
        // Microsoft has no such scalars, and gcc and clang each made up their own rules.
        Some(_) if ty.size > 8 => None,
        _ if fits_a_windows_register(ty) => Some(Passed::in_register(Reg::RAX)),
        _ => Some(Passed::result_in_memory()),
    }
}

/// Each argument has one position, which stands for an integer and for a vector register alike.
fn windows_arguments(result: Option<&AbiType>, arguments: &[AbiType]) -> Option<Vec<Passed>> {
    let first_position = match result {
        Some(result) => usize::from(windows_result(result)? == Passed::result_in_memory()),
        None => 0,
    };
    let mut all = Vec::new();
    for (position, ty) in (first_position..).zip(arguments) {
        let is_float = only_class(ty) == Some(ScalarClass::Float) && ty.size <= 8;
        let passed = match WINDOWS_ARGUMENTS.get(position) {
            Some(_) if is_float => Passed::in_register(Reg::vector(position as u8)),
            Some(&reg) => Passed::in_register(reg),
            None => Passed::Stack(windows_home_offset(position)),
        };
        if fits_a_windows_register(ty) {
            all.push(passed);
        } else {
            all.push(Passed::Indirect(Box::new(passed)));
        }
    }
    Some(all)
}

/// Each scalar in the first result of a Go function has a register of its own.
fn go_result(ty: &AbiType) -> Option<Passed> {
    let mut allocator = Allocator::new(&GO_REGISTERS);
    let mut pieces = Vec::new();
    let mut end = 0;
    for scalar in ty.scalars.as_ref()? {
        let padding = u32::try_from(scalar.offset.checked_sub(end)?).ok()?;
        if padding > 0 {
            pieces.push(RegisterPiece {
                bytes: padding,
                reg: None,
            });
        }
        let reg = match scalar.class {
            _ if scalar.size > 8 => return None,
            ScalarClass::Integer => allocator.integer()?,
            ScalarClass::Float if allocator.used_vectors < GO_VECTORS => allocator.vector(),
            _ => return None,
        };
        pieces.push(RegisterPiece {
            bytes: scalar.size as u32,
            reg: Some(reg),
        });
        end = scalar.offset.checked_add(scalar.size)?;
    }
    Some(Passed::Registers(pieces))
}
