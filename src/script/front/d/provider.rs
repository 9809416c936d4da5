//! The definitions of static probes: `provider name { probe event(int, char *); };`
//!
//! The types of the arguments are those of the program that is being built, and need not be declared
//! in the file. So they are not checked, and all that is not a provider is passed over.

use super::lexer::{DToken, DTokenKind, Lexed};
use super::parser::is_name;
use crate::script::diagnostic::{Diagnostic, Result};
use rustc_hash::FxHashSet;

pub struct ProviderDefinition {
    pub name: String,
    pub probes: Vec<StaticProbe>,
}

pub struct StaticProbe {
    pub name: String,
    /// The type of each argument, as its words.
    pub arguments: Vec<Vec<String>>,
}

pub fn providers(lexed: &Lexed) -> Result<Vec<ProviderDefinition>> {
    let mut rest = &lexed.tokens[..];
    let mut found = Vec::new();
    while let [first, after @ ..] = rest {
        if first.kind == DTokenKind::End && found.is_empty() {
            let help = "write `provider NAME { probe EVENT(int, char *); };`";
            return Err(Diagnostic::parse(first.span, "this file defines no provider").help(help));
        }
        rest = after;
        if first.is("provider")
            && let [name, opening, body @ ..] = rest
            && is_name(name)
            && opening.is("{")
        {
            rest = body;
            let mut probes = Vec::new();
            let mut names = FxHashSet::default();
            while !rest[0].is("}") {
                let span = rest[0].span;
                let probe = probe(&mut rest)?;
                if !names.insert(probe.name.clone()) {
                    return Err(Diagnostic::parse(
                        span,
                        format!("the probe `{}` is defined twice", probe.name),
                    ));
                }
                probes.push(probe);
            }
            found.push(ProviderDefinition {
                name: name.spelling().to_owned(),
                probes,
            });
        }
    }
    Ok(found)
}

/// Takes the next token if it passes the test. The `End` never does.
fn expect<'t>(
    rest: &mut &'t [DToken],
    what: &str,
    test: impl Fn(&DToken) -> bool,
) -> Result<&'t DToken> {
    let token = &rest[0];
    if token.kind == DTokenKind::End || !test(token) {
        return Err(Diagnostic::parse(
            token.span,
            format!("expected {what}, found {}", token.describe()),
        ));
    }
    *rest = &rest[1..];
    Ok(token)
}

fn probe(rest: &mut &[DToken]) -> Result<StaticProbe> {
    let is_word = |token: &DToken| {
        token
            .spelling()
            .starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
    };
    expect(rest, "`probe` or `}`", |token| token.is("probe"))?;
    let name = expect(rest, "the name of a probe", is_word)?
        .spelling()
        .to_owned();
    let arguments = arguments(rest)?;
    // What follows a colon is the arguments as a script would see them after a translator.
    if rest[0].is(":") {
        *rest = &rest[1..];
        self::arguments(rest)?;
    }
    expect(rest, "`;`", |token| token.is(";"))?;
    Ok(StaticProbe { name, arguments })
}

fn arguments(rest: &mut &[DToken]) -> Result<Vec<Vec<String>>> {
    expect(rest, "`(`", |token| token.is("("))?;
    let mut arguments = vec![Vec::new()];
    let mut open = 0;
    loop {
        let token = expect(rest, "`)`", |token| !token.is(";"))?;
        match token.spelling() {
            ")" if open == 0 => break,
            "," if open == 0 => arguments.push(Vec::new()),
            word => {
                open += i32::from(word == "(") - i32::from(word == ")");
                arguments
                    .last_mut()
                    .expect("there is one from the start")
                    .push(word.to_owned());
            }
        }
    }
    arguments.retain(|words| !words.is_empty() && *words != ["void"]);
    Ok(arguments)
}
