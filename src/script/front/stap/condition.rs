//! The tests of `%( TEST %? .. %)`.

use super::lexer::{Token, TokenKind};
use crate::arch;
use crate::matcher::Glob;
use crate::script::diagnostic::{Diagnostic, Result, Span};
use crate::script::dialect::version_numbers;
use std::cmp::Ordering;

/// The names that can be tested, besides those that start with `CONFIG_`.
const FACTS: [&str; 7] = [
    "arch",
    "kernel_v",
    "kernel_vr",
    "systemtap_v",
    "systemtap_privilege",
    "runtime",
    "guru_mode",
];

/// Those that are no numbers and no versions.
const UNORDERED_FACTS: [&str; 3] = ["arch", "runtime", "guru_mode"];

/// Comparisons joined by `&&` and `||`, of which `&&` binds tighter.
pub fn holds(opening: Span, tokens: &[Token], release: &str) -> Result<bool> {
    let mut any = false;
    for alternative in tokens.split(|token| token.is("||")) {
        let mut all = true;
        for comparison in alternative.split(|token| token.is("&&")) {
            all &= compare(opening, comparison, release)?;
        }
        any |= all;
    }
    Ok(any)
}

fn compare(opening: Span, tokens: &[Token], release: &str) -> Result<bool> {
    let malformed = || {
        let span = match (tokens.first(), tokens.last()) {
            (Some(first), Some(last)) => first.span.to(last.span),
            _ => opening,
        };
        Diagnostic::parse(span, "a malformed test").help(format!(
            "compare like with like: `$# > 1`, `arch == \"{}\"`",
            arch::NAME
        ))
    };
    let [left, operator, right] = &join_signs(tokens)[..] else {
        return Err(malformed());
    };
    if UNORDERED_FACTS.iter().any(|name| left.is(name)) && !operator.is("==") && !operator.is("!=")
    {
        return Err(Diagnostic::parse(operator.span, "this has no order")
            .help("compare it with `==` or `!=`"));
    }
    let order = match (&left.kind, &right.kind) {
        (TokenKind::Number(left), TokenKind::Number(right)) => left.cmp(right),
        (TokenKind::Text(left), TokenKind::Text(right)) => left.cmp(right),
        (TokenKind::Word(name), TokenKind::Number(2..)) if **name == *"guru_mode" => {
            return Err(malformed());
        }
        (TokenKind::Word(name), TokenKind::Number(right))
            if **name == *"guru_mode" || name.starts_with("CONFIG_") =>
        {
            0.cmp(right)
        }
        (TokenKind::Word(one), TokenKind::Word(other)) => {
            fact(one, left.span, release)?.cmp(&fact(other, right.span, release)?)
        }
        (TokenKind::Word(name), TokenKind::Text(right)) => {
            let known = fact(name, left.span, release)?;
            let right = String::from_utf8_lossy(right);
            if Glob::new(&right).matches(&known) {
                Ordering::Equal
            } else {
                version(&known).cmp(&version(&right))
            }
        }
        _ => return Err(malformed()),
    };
    match operator.kind {
        TokenKind::Operator("==") => Ok(order.is_eq()),
        TokenKind::Operator("!=") => Ok(order.is_ne()),
        TokenKind::Operator("<") => Ok(order.is_lt()),
        TokenKind::Operator("<=") => Ok(order.is_le()),
        TokenKind::Operator(">") => Ok(order.is_gt()),
        TokenKind::Operator(">=") => Ok(order.is_ge()),
        _ => Err(malformed()),
    }
}

/// Makes one token of a minus and its number.
fn join_signs(tokens: &[Token]) -> Vec<Token> {
    let mut joined: Vec<Token> = Vec::new();
    for token in tokens {
        match (joined.last_mut(), &token.kind) {
            (Some(sign), TokenKind::Number(number)) if sign.is("-") => {
                sign.kind = TokenKind::Number(number.wrapping_neg())
            }
            _ => joined.push(token.clone()),
        }
    }
    joined
}

/// What a name in a test stands for on this machine.
fn fact(name: &str, span: Span, systemtap_release: &str) -> Result<String> {
    let release = || {
        std::fs::read_to_string("/proc/sys/kernel/osrelease")
            .unwrap_or_default()
            .trim()
            .to_owned()
    };
    Ok(match name {
        "arch" => arch::NAME.into(),
        "kernel_vr" => release(),
        "kernel_v" => release().split('-').next().unwrap_or_default().into(),
        "systemtap_v" => systemtap_release.into(),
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
    (version_numbers(text), text)
}
