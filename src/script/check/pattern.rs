//! The regular expressions of `=~`. Scripts write them in POSIX's extended syntax, which differs
//! from that of the `regex` crate only between brackets.

use super::budget::{self, Budget};
use crate::script::diagnostic::{Diagnostic, Result, Span};
use regex::bytes::{Regex, RegexBuilder};
use rustc_hash::FxHashMap;
use std::rc::Rc;

/// Room for some thousands of characters and classes, with repetitions written out.
const MAX_REGEX_BYTES: usize = 256 << 10;

/// Each pattern is compiled once, however many points its handler has.
#[derive(Default)]
pub struct PatternCache(FxHashMap<Vec<u8>, Rc<Regex>>);

impl PatternCache {
    /// Compiles the pattern that is written at `span`.
    pub fn compile(
        &mut self,
        pattern: &[u8],
        span: Span,
        budget: &mut Budget,
    ) -> Result<Rc<Regex>> {
        if let Some(known) = self.0.get(pattern) {
            return Ok(known.clone());
        }
        budget.spend(budget::REGEX, span)?;
        let built = RegexBuilder::new(&escape_in_brackets(&escape_non_ascii(pattern)))
            .unicode(false)
            .dot_matches_new_line(true)
            .size_limit(MAX_REGEX_BYTES)
            .build();
        let regex = Rc::new(built.map_err(|error| explain(error, span))?);
        self.0.insert(pattern.into(), regex.clone());
        Ok(regex)
    }
}

fn explain(error: regex::Error, span: Span) -> Diagnostic {
    let regex::Error::Syntax(message) = error else {
        return Diagnostic::semantic(span, "this regular expression is too large")
            .help("write `*` or `+` in place of a large count");
    };
    // The lines before the last show the pattern as we rewrote it.
    let last_line = message.lines().last().unwrap_or_default();
    let reason = last_line.trim_start_matches("error: ");
    Diagnostic::semantic(span, format!("a malformed regular expression: {reason}"))
        .help("a special character stands for itself in brackets, as in `[(]`")
}

/// Strings are bytes, and so a pattern's bytes stand for themselves, UTF-8 or not.
fn escape_non_ascii(pattern: &[u8]) -> String {
    let mut text = String::new();
    for &byte in pattern {
        if byte.is_ascii() {
            text.push(char::from(byte));
        } else {
            text += &format!("\\x{byte:02x}");
        }
    }
    text
}

/// Between POSIX's brackets, `[`, `&` and `~` stand for themselves. The `regex` crate makes sets
/// with them, so they get a backslash.
fn escape_in_brackets(pattern: &str) -> String {
    // An escape, or a bracket expression with its members as the group. A `]` may be the first.
    const BRACKETS: &str = r"(?s)\\.|\[\^?(\]?(?:\[:\w+:\]|\\.|[^\]])*)\]";
    // A class such as `[:alpha:]` or an escape as the group, or a character to be escaped.
    const MEMBER: &str = r"(\[:\w+:\]|\\.)|[\[&~]";
    if !pattern.contains('[') {
        return pattern.to_owned();
    }
    let brackets = regex::Regex::new(BRACKETS).expect("it is well formed");
    let member = regex::Regex::new(MEMBER).expect("it is well formed");
    let escape_member = |found: &regex::Captures| match found.get(1) {
        Some(class_or_escape) => class_or_escape.as_str().to_owned(),
        None => format!("\\{}", &found[0]),
    };
    let rewrite_brackets = |found: &regex::Captures| {
        let whole = &found[0];
        let Some(members) = found.get(1) else {
            return whole.to_owned();
        };
        let opening = &whole[..whole.len() - members.len() - "]".len()];
        format!(
            "{opening}{}]",
            member.replace_all(members.as_str(), escape_member)
        )
    };
    brackets.replace_all(pattern, rewrite_brackets).into_owned()
}
