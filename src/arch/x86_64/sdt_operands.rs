//! The operands in the note of a static probe, which are in the syntax of the assembler.
//!
//! That is AT&T's by default, as in `16(%rsp,%rax,8)`, and Intel's under `-masm=intel`, as in
//! `QWORD PTR 16[rsp+rax*8]` from gcc and `qword ptr [rsp + 8*rax + 16]` from clang.

use super::regs::Reg;

#[derive(Debug, PartialEq, Eq)]
pub enum SdtOperand {
    /// `skip` bytes of the register lie below the operand, as one does below `ah`.
    Register { reg: Reg, skip: u8 },
    /// The value is the sum itself.
    Immediate(SdtSum),
    /// The value is in memory, at the address that is the sum.
    Memory(SdtSum),
}

/// A number that is made of at most one symbol, a constant, and registers.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct SdtSum {
    pub symbol: Option<SdtSymbol>,
    pub constant: u64,
    /// Each with the number by which it is multiplied.
    pub registers: Vec<(Reg, u64)>,
    pub adds_thread_pointer: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum SdtSymbol {
    Address(String),
    /// The distance from the thread pointer to this thread-local of the program.
    ThreadDistance(String),
}

/// Parses all the operands of one note, since one alone may not show its syntax: `5` is a constant
/// to Intel and an address to AT&T. An operand that is not understood is `None`.
pub fn parse_sdt_operands(operands: &[&str]) -> Vec<Option<SdtOperand>> {
    let is_att = operands.iter().any(|operand| operand.contains(['%', '$']));
    let parse = if is_att { att_operand } else { intel_operand };
    operands
        .iter()
        .map(|operand| parse(operand.trim()))
        .collect()
}

/// How many bytes an operand has that is only a part of a register, such as `%ah` or `%eax`.
pub fn sdt_register_bytes(operand: &str) -> Option<u8> {
    let name = operand.strip_prefix('%')?;
    register_operand(name)?;
    match Reg::from_name(name) {
        Some((_, bytes)) => Some(bytes).filter(|&bytes| bytes < 8),
        None if name.starts_with("xmm") => None,
        None => Some(1),
    }
}

fn att_operand(text: &str) -> Option<SdtOperand> {
    if let Some(constant) = text.strip_prefix('$') {
        return Some(SdtOperand::Immediate(parse_sum(constant, |_| None)?));
    }
    let in_thread = text.strip_prefix("%fs:");
    if in_thread.is_none()
        && let Some(name) = text.strip_prefix('%')
    {
        return register_operand(name);
    }
    let text = in_thread.unwrap_or(text);
    let (displacement, registers) = match text.strip_suffix(')') {
        Some(open) => open.rsplit_once('(')?,
        None => (text, ""),
    };
    let mut sum = parse_sum(displacement, |_| None)?;
    sum.adds_thread_pointer = in_thread.is_some();
    let register = |name: &str| address_register(name.strip_prefix('%')?);
    let mut words = registers.split(',').map(str::trim);
    let base = words.next()?;
    if !base.is_empty() {
        sum.registers.push((register(base)?, 1));
    }
    if let Some(index) = words.next() {
        let scale = words.next().map_or(Some(1), number)?;
        sum.registers.push((register(index)?, scale));
    }
    memory_operand(sum)
}

fn intel_operand(text: &str) -> Option<SdtOperand> {
    if let Some(register) = register_operand(text) {
        return Some(register);
    }
    for prefix in ["OFFSET FLAT:", "offset "] {
        if let Some(address) = text.strip_prefix(prefix) {
            return Some(SdtOperand::Immediate(parse_sum(address, |_| None)?));
        }
    }
    let sized = text
        .split_once(" PTR ")
        .or_else(|| text.split_once(" ptr "));
    let text = sized.map_or(text, |(_, address)| address);
    let in_thread = text.strip_prefix("fs:");
    let text = in_thread
        .or_else(|| text.strip_prefix("ds:"))
        .unwrap_or(text);
    let mut sum = parse_sum(&text.replace(['[', ']'], "+"), address_register)?;
    sum.adds_thread_pointer = in_thread.is_some();
    // A note that is one bare symbol has nothing to show that it is AT&T's, but it is in memory in both.
    if sized.is_none() && !text.contains('[') && sum.symbol.is_none() {
        return Some(SdtOperand::Immediate(sum));
    }
    memory_operand(sum)
}

/// The pc only says how a symbol is encoded. Without a symbol it would be that of an unknown instruction.
fn memory_operand(mut sum: SdtSum) -> Option<SdtOperand> {
    if sum.symbol.is_some() {
        sum.registers.retain(|&(reg, _)| reg != Reg::PC);
    }
    if sum.registers.iter().any(|&(reg, _)| reg == Reg::PC) {
        return None;
    }
    Some(SdtOperand::Memory(sum))
}

/// Parses `table+8`, `-16` or `rsp + 8*rax - 4`. `register` says which names are registers.
fn parse_sum(text: &str, register: fn(&str) -> Option<Reg>) -> Option<SdtSum> {
    let mut sum = SdtSum::default();
    let text = text.replace(' ', "").replace('-', "+-");
    for word in text.split('+').filter(|word| !word.is_empty()) {
        if let Some(negative) = word.strip_prefix('-') {
            sum.constant = sum.constant.wrapping_sub(number(negative)?);
        } else if let Some(constant) = number(word) {
            sum.constant = sum.constant.wrapping_add(constant);
        } else if let Some((left, right)) = word.split_once('*') {
            let scaled = register(left).zip(number(right));
            sum.registers
                .push(scaled.or_else(|| register(right).zip(number(left)))?);
        } else if let Some(reg) = register(word) {
            sum.registers.push((reg, 1));
        } else if sum.symbol.is_none() {
            sum.symbol = Some(symbol(word)?);
        } else {
            return None;
        }
    }
    Some(sum)
}

fn symbol(word: &str) -> Option<SdtSymbol> {
    match word.split_once('@') {
        None => Some(SdtSymbol::Address(word.to_owned())),
        Some((name, "tpoff" | "TPOFF")) => Some(SdtSymbol::ThreadDistance(name.to_owned())),
        Some(_) => None,
    }
}

fn number(text: &str) -> Option<u64> {
    match text.strip_prefix("0x") {
        Some(hex) => u64::from_str_radix(hex, 16).ok(),
        None => text.parse().ok(),
    }
}

/// A register within an address, which must be a whole one.
fn address_register(name: &str) -> Option<Reg> {
    match Reg::from_name(name)? {
        (reg, 8) => Some(reg),
        _ => None,
    }
}

fn register_operand(name: &str) -> Option<SdtOperand> {
    if let Some(index) = name.strip_prefix("xmm") {
        let index = index
            .parse()
            .ok()
            .filter(|&index| index < Reg::VECTOR_COUNT)?;
        return Some(SdtOperand::Register {
            reg: Reg::vector(index),
            skip: 0,
        });
    }
    // `Reg` knows no names of single bytes, so they are turned into those of wider parts.
    let (wider, skip) = match name {
        "al" | "bl" | "cl" | "dl" => (format!("{}x", &name[..1]), 0),
        "ah" | "bh" | "ch" | "dh" => (format!("{}x", &name[..1]), 1),
        "sil" | "dil" | "bpl" | "spl" => (name[..2].to_owned(), 0),
        _ => (name.strip_suffix('b').unwrap_or(name).to_owned(), 0),
    };
    let (reg, _) = Reg::from_name(&wider).filter(|(reg, _)| reg.is_general())?;
    Some(SdtOperand::Register { reg, skip })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_three_spellings_mean_the_same() {
        let att = parse_sdt_operands(&[
            "%sil",
            "%r12d",
            "%ah",
            "%xmm1",
            "$-5",
            "$table",
            "-24(%rbp)",
            "8+table(%rip)",
            "table(,%r9,4)",
            "%fs:count@tpoff",
        ]);
        let gcc = parse_sdt_operands(&[
            "sil",
            "r12d",
            "ah",
            "xmm1",
            "-5",
            "OFFSET FLAT:table",
            "QWORD PTR -24[rbp]",
            "DWORD PTR table[rip+8]",
            "DWORD PTR table[0+r9*4]",
            "DWORD PTR fs:count@tpoff",
        ]);
        let clang = parse_sdt_operands(&[
            "sil",
            "r12d",
            "ah",
            "xmm1",
            "-5",
            "offset table",
            "qword ptr [rbp - 24]",
            "dword ptr [rip + table+8]",
            "dword ptr [4*r9 + table]",
            "dword ptr fs:[count@TPOFF]",
        ]);
        assert!(att.iter().all(Option::is_some), "{att:?}");
        assert_eq!(att, gcc);
        assert_eq!(att, clang);
        let below_the_frame = SdtSum {
            constant: 24u64.wrapping_neg(),
            registers: vec![(Reg::RBP, 1)],
            ..SdtSum::default()
        };
        assert_eq!(att[6], Some(SdtOperand::Memory(below_the_frame)));
    }

    #[test]
    fn an_unknown_form_spoils_only_its_own_operand() {
        let parsed = parse_sdt_operands(&["%gs:8", "8(%rip)", "x@gottpoff(%rip)", "%rax"]);
        let last = SdtOperand::Register {
            reg: Reg::RAX,
            skip: 0,
        };
        assert_eq!(parsed, [None, None, None, Some(last)]);
    }
}
