//! The arguments of a static probe, which its note gives in the assembler's syntax: `-4@%edi 8@16(%rsp,%rax,8)`.

use super::locations::Location;
use super::term::{Class, Operator, Term};
use crate::arch::Reg;
use crate::base::LinkAddr;

/// One argument. A form that is not understood makes only that one absent.
#[derive(Debug, PartialEq)]
pub struct MarkArgument {
    pub class: Class,
    pub location: Location,
}

/// `symbol` gives the address of a name in the module.
pub fn mark_arguments(text: &str, symbol: &dyn Fn(&str) -> Option<LinkAddr>) -> Vec<MarkArgument> {
    let argument = |text: &str| {
        let (class, operand) = match text
            .split_once('@')
            .and_then(|(size, operand)| Some((class(size)?, operand)))
        {
            Some(sized) => sized,
            None => (Class::SIGNED_WORD, text),
        };
        MarkArgument {
            class,
            location: operand_location(operand, symbol).unwrap_or(Location::Absent),
        }
    };
    text.split_whitespace().map(argument).collect()
}

fn class(size: &str) -> Option<Class> {
    let bytes = size
        .trim_start_matches('-')
        .trim_end_matches('f')
        .parse()
        .ok()
        .filter(|bytes| (1..=16).contains(bytes))?;
    Some(match (size.starts_with('-'), size.ends_with('f')) {
        (_, true) => Class::Float(bytes),
        (true, _) => Class::Signed(bytes),
        _ => Class::Unsigned(bytes),
    })
}

fn operand_location(operand: &str, symbol: &dyn Fn(&str) -> Option<LinkAddr>) -> Option<Location> {
    if let Some(constant) = operand.strip_prefix('$') {
        return Some(Location::value(sum(constant, symbol)?, 8));
    }
    if let Some(low) = operand
        .strip_suffix('h')
        .filter(|name| ["%a", "%b", "%c", "%d"].contains(name))
    {
        return Some(Location::register(register(&format!("{low}l"))?).plus(1));
    }
    if operand.starts_with('%') {
        return Some(Location::register(register(operand)?));
    }
    let (displacement, registers) = operand
        .strip_suffix(')')
        .map_or(Some((operand, "")), |open| open.split_once('('))?;
    let mut address = sum(displacement, symbol)?;
    let mut registers = registers.split(',');
    match registers.next()? {
        "%rip" if matches!(address, Term::Const(_)) => return None,
        "%rip" | "" => {}
        base => address = Term::reg(register(base)?).word(Operator::Add, address),
    }
    if let Some(index) = registers.next() {
        let scale = registers.next().map_or(Some(1), number)?;
        address = address.word(
            Operator::Add,
            Term::reg(register(index)?).word(Operator::Mul, Term::Const(scale)),
        );
    }
    Some(Location::Memory(address))
}

/// Numbers and at most one symbol: `table+8`, `-16`, `4+table`.
fn sum(text: &str, symbol: &dyn Fn(&str) -> Option<LinkAddr>) -> Option<Term> {
    let (mut base, mut offset) = (None, 0u64);
    for word in text
        .replace('-', "+-")
        .split('+')
        .filter(|word| !word.is_empty())
    {
        match (word.strip_prefix('-'), number(word)) {
            (Some(negative), _) => offset = offset.wrapping_sub(number(negative)?),
            (None, Some(number)) => offset = offset.wrapping_add(number),
            (None, None) if base.is_none() => base = Some(Term::module(symbol(word)?)),
            (None, None) => return None,
        }
    }
    Some(base.unwrap_or(Term::Const(0)).plus(offset))
}

fn number(text: &str) -> Option<u64> {
    text.strip_prefix("0x")
        .map_or_else(|| text.parse(), |hex| u64::from_str_radix(hex, 16))
        .ok()
}

fn register(name: &str) -> Option<Reg> {
    /// In DWARF's order.
    const NAMED: [[&str; 2]; 8] = [
        ["ax", "al"],
        ["dx", "dl"],
        ["cx", "cl"],
        ["bx", "bl"],
        ["si", "sil"],
        ["di", "dil"],
        ["bp", "bpl"],
        ["sp", "spl"],
    ];
    let name = name.strip_prefix('%')?;
    if let Some(index) = name.strip_prefix("xmm") {
        return index
            .parse()
            .ok()
            .filter(|&index: &u16| index < 16)
            .map(|index| Reg(17 + index));
    }
    let stem = name.strip_prefix(['r', 'e']).unwrap_or(name);
    let named = NAMED
        .iter()
        .position(|names| names.contains(&stem))
        .map(|index| index as u16);
    named
        .or_else(|| {
            stem.trim_end_matches(['d', 'w', 'b'])
                .parse()
                .ok()
                .filter(|number| (8..16).contains(number))
        })
        .map(Reg)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Vec<MarkArgument> {
        mark_arguments(text, &|name| (name == "table").then_some(LinkAddr(0x4000)))
    }

    #[test]
    fn each_addressing_form_is_understood() {
        let table = |offset: u64| Term::module(LinkAddr(0x4000 + offset));
        let scaled = Term::reg(Reg(9)).word(Operator::Mul, Term::Const(4));
        let expected = [
            (Class::Signed(1), Location::register(Reg::RSI)),
            (Class::Unsigned(4), Location::register(Reg(12))),
            (Class::Float(8), Location::register(Reg(18))),
            (
                Class::Signed(4),
                Location::value(Term::Const(-5i64 as u64), 8),
            ),
            (
                Class::WORD,
                Location::Memory(Term::reg(Reg::RBP).plus(-24i64 as u64)),
            ),
            (Class::Signed(4), Location::Memory(table(8))),
            (
                Class::Signed(4),
                Location::Memory(table(0).word(Operator::Add, scaled)),
            ),
        ];
        let parsed =
            parse("-1@%sil 4@%r12d 8f@%xmm1 -4@$-5 8@-24(%rbp) -4@8+table(%rip) -4@table(,%r9,4)");
        assert_eq!(
            parsed,
            expected.map(|(class, location)| MarkArgument { class, location })
        );
    }

    #[test]
    fn an_unknown_form_spoils_only_its_own_argument() {
        let parsed = parse("-4@%fs:count@tpoff 8@missing(%rip) 8@%rax");
        let locations: Vec<_> = parsed
            .into_iter()
            .map(|argument| argument.location)
            .collect();
        assert_eq!(
            locations,
            [
                Location::Absent,
                Location::Absent,
                Location::register(Reg::RAX)
            ]
        );
    }
}
