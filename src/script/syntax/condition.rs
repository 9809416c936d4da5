//! The tests of `%( TEST %? .. %)`.

use super::lexer::{Kind, Token};
use crate::matcher::Glob;
use crate::script::diagnostic::{Diagnostic, Result, Span};
use std::cmp::Ordering;

/// The release whose language we speak.
const SYSTEMTAP_VERSION: &str = "4.8";
const FACTS: [&str; 7] = [
    "arch",
    "kernel_v",
    "kernel_vr",
    "systemtap_v",
    "systemtap_privilege",
    "runtime",
    "guru_mode",
];

/// Comparisons joined by `&&` and `||`, of which `&&` binds tighter.
pub fn holds(opening: Span, tokens: &[Token]) -> Result<bool> {
    let mut any = false;
    for alternative in tokens.split(|token| token.is("||")) {
        let mut all = true;
        for comparison in alternative.split(|token| token.is("&&")) {
            all &= compare(opening, comparison)?;
        }
        any |= all;
    }
    Ok(any)
}

fn compare(opening: Span, tokens: &[Token]) -> Result<bool> {
    let malformed = || {
        let span = tokens
            .first()
            .zip(tokens.last())
            .map_or(opening, |(first, last)| first.span.to(last.span));
        Diagnostic::parse(span, "a malformed test")
            .help("compare like with like: `$# > 1`, `arch == \"x86_64\"`")
    };
    let [left, operator, right] = &join_signs(tokens)[..] else {
        return Err(malformed());
    };
    let order = match (&left.kind, &right.kind) {
        (Kind::Number(left), Kind::Number(right)) => left.cmp(right),
        (Kind::Text(left), Kind::Text(right)) => left.cmp(right),
        (Kind::Word(name), Kind::Number(right))
            if **name == *"guru_mode" || name.starts_with("CONFIG_") =>
        {
            0.cmp(right)
        }
        (Kind::Word(one), Kind::Word(other)) => {
            fact(one, left.span)?.cmp(&fact(other, right.span)?)
        }
        (Kind::Word(name), Kind::Text(right)) => {
            let (known, right) = (fact(name, left.span)?, String::from_utf8_lossy(right));
            if Glob::new(&right).matches(&known) {
                Ordering::Equal
            } else {
                version(&known).cmp(&version(&right))
            }
        }
        _ => return Err(malformed()),
    };
    match operator.kind {
        Kind::Operator("==") => Ok(order.is_eq()),
        Kind::Operator("!=") => Ok(order.is_ne()),
        Kind::Operator("<") => Ok(order.is_lt()),
        Kind::Operator("<=") => Ok(order.is_le()),
        Kind::Operator(">") => Ok(order.is_gt()),
        Kind::Operator(">=") => Ok(order.is_ge()),
        _ => Err(malformed()),
    }
}

/// Makes one token of a minus and its number.
fn join_signs(tokens: &[Token]) -> Vec<Token> {
    let mut joined: Vec<Token> = Vec::new();
    for token in tokens {
        match (joined.last_mut(), &token.kind) {
            (Some(sign), Kind::Number(number)) if sign.is("-") => {
                sign.kind = Kind::Number(number.wrapping_neg())
            }
            _ => joined.push(token.clone()),
        }
    }
    joined
}

fn fact(name: &str, span: Span) -> Result<String> {
    let release = || {
        std::fs::read_to_string("/proc/sys/kernel/osrelease")
            .unwrap_or_default()
            .trim()
            .to_owned()
    };
    Ok(match name {
        "arch" => std::env::consts::ARCH.into(),
        "kernel_vr" => release(),
        "kernel_v" => release().split('-').next().unwrap_or_default().into(),
        "systemtap_v" => SYSTEMTAP_VERSION.into(),
        "systemtap_privilege" => "stapusr".into(),
        "runtime" => "stepdiff".into(),
        // Scripts test these two to learn whether user-space probes work.
        "CONFIG_UPROBES" | "CONFIG_64BIT" => "y".into(),
        _ if name.starts_with("CONFIG_") => String::new(),
        _ => {
            return Err(
                Diagnostic::parse(span, format!("`{name}` cannot be tested here"))
                    .suggest(name, FACTS),
            );
        }
    })
}

/// A key by which versions sort: the numbers in the text, and then the text.
fn version(text: &str) -> (Vec<u64>, &str) {
    (
        text.split(|c: char| !c.is_ascii_digit())
            .filter_map(|digits| digits.parse().ok())
            .collect(),
        text,
    )
}
