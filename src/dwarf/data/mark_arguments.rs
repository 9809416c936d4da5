//! The arguments of a static probe. Its note gives each as a size and an operand: `-4@%edi`.

use super::location::Location;
use super::term::{NumberClass, Operator, Term, TermLeaf};
use super::tls;
use crate::arch::sdt_operands::{
    SdtOperand, SdtSum, SdtSymbol, parse_sdt_operands, sdt_register_bytes,
};
use crate::base::LinkAddr;
use crate::dwarf::{Module, Place, PlaceKind};

/// One argument. An operand that is not understood makes only that argument absent.
pub struct MarkArgument {
    pub class: NumberClass,
    pub location: Location,
}

/// The arguments of the place, if it is a mark.
pub fn mark_arguments(module: &Module, place: &Place) -> Vec<MarkArgument> {
    let PlaceKind::Mark(mark) = &place.kind else {
        return Vec::new();
    };
    let (classes, texts): (Vec<NumberClass>, Vec<String>) =
        split_arguments(&mark.arguments).into_iter().unzip();
    let texts: Vec<&str> = texts.iter().map(String::as_str).collect();
    let mut arguments = Vec::new();
    for (class, operand) in classes.into_iter().zip(parse_sdt_operands(&texts)) {
        let location = operand.and_then(|operand| operand_location(module, operand));
        if location.is_none() {
            tracing::debug!(
                mark = mark.name,
                note = mark.arguments,
                "an argument is not understood"
            );
        }
        arguments.push(MarkArgument {
            class,
            location: location.unwrap_or(Location::Absent),
        });
    }
    arguments
}

/// The class and the operand of each argument. An operand may have spaces in it, so the next argument
/// starts at the next size. The oldest notes have no sizes, and each of their words is an argument.
pub fn split_arguments(note: &str) -> Vec<(NumberClass, String)> {
    let mut arguments: Vec<(NumberClass, String)> = Vec::new();
    let mut has_sizes = false;
    for word in note.split_whitespace() {
        if let Some((size, operand)) = word.split_once('@')
            && let Some(class) = parse_class(size)
        {
            has_sizes = true;
            arguments.push((class, operand.to_owned()));
        } else if has_sizes && let Some((_, operand)) = arguments.last_mut() {
            operand.push(' ');
            operand.push_str(word);
        } else {
            let class =
                sdt_register_bytes(word).map_or(NumberClass::SIGNED_WORD, NumberClass::Unsigned);
            arguments.push((class, word.to_owned()));
        }
    }
    arguments
}

/// A number of bytes, with `-` in front if it is signed and `f` behind if it is a float.
fn parse_class(size: &str) -> Option<NumberClass> {
    let bytes: u8 = size
        .trim_start_matches('-')
        .trim_end_matches('f')
        .parse()
        .ok()?;
    if !(1..=16).contains(&bytes) {
        None
    } else if size.ends_with('f') {
        Some(NumberClass::Float(bytes))
    } else if size.starts_with('-') {
        Some(NumberClass::Signed(bytes))
    } else {
        Some(NumberClass::Unsigned(bytes))
    }
}

fn operand_location(module: &Module, operand: SdtOperand) -> Option<Location> {
    Some(match operand {
        SdtOperand::Register { reg, skip } => Location::register(reg).plus(skip.into()),
        SdtOperand::Immediate(sum) => Location::value(sum_term(module, sum)?, 8),
        SdtOperand::Memory(sum) => Location::Memory(sum_term(module, sum)?),
    })
}

fn sum_term(module: &Module, sum: SdtSum) -> Option<Term> {
    let mut addends = Vec::new();
    if sum.adds_thread_pointer {
        addends.push(Term::Leaf(TermLeaf::ThreadPointer));
    }
    for (reg, scale) in sum.registers {
        addends.push(Term::reg(reg).word(Operator::Mul, Term::Const(scale)));
    }
    let displacement = match &sum.symbol {
        Some(SdtSymbol::Address(name)) => Term::module(symbol_address(module, name)?),
        Some(SdtSymbol::ThreadDistance(name)) => Term::Const(tls::symbol_distance(module, name)?),
        None => Term::Const(0),
    };
    addends.push(displacement.plus(sum.constant));
    addends
        .into_iter()
        .reduce(|left, right| left.word(Operator::Add, right))
}

/// Two files can each have a static variable of one name, and the note does not say which it means.
fn symbol_address(module: &Module, name: &str) -> Option<LinkAddr> {
    let named = module
        .binary()
        .symbols()
        .raw()
        .iter()
        .filter(|symbol| symbol.name == name);
    let addresses: Vec<LinkAddr> = named.map(|symbol| symbol.addr).collect();
    match addresses[..] {
        [only] => Some(only),
        _ => None,
    }
}
