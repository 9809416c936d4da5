//! Probe points: what `process("x").statement("f@a.c:*")` means.

use super::{Glob, SourceSpec, Spec, nearest_names};
use std::{borrow::Cow, ffi::OsString, fmt};

/// One dotted part of a probe point, as written: `statement("f@a.c:*")`.
#[derive(Clone, Debug, PartialEq)]
pub struct Component {
    pub name: String,
    pub argument: Option<Argument>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Argument {
    Text(OsString),
    Number(i64),
}

#[derive(Clone, Debug, PartialEq)]
pub struct ProbePoint {
    pub process: ProcessSpec,
    pub library: Option<Glob>,
    pub trigger: Trigger,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ProcessSpec {
    /// A bare `process`: the target's program.
    Target,
    /// A name or a path, of a program or a library.
    Name(OsString),
    Pid(i32),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Trigger {
    Code(CodePoint),
    Begin,
    End,
    ThreadBegin,
    ThreadEnd,
    Syscall,
    SyscallReturn,
}

/// The part of a probe point that picks addresses in a module: `.statement(..)`, `.function(..).return`, `.mark(..)`.
#[derive(Clone, Debug, PartialEq)]
pub enum CodePoint {
    Statement {
        spec: Spec,
        nearest: bool,
    },
    Function {
        spec: Spec,
        suffix: Suffix,
    },
    Label {
        spec: Spec,
        label: Glob,
    },
    /// The functions named `callee` that `spec` calls, through at most `depth` levels.
    Callee {
        spec: Spec,
        callee: SourceSpec,
        depth: u32,
        suffix: Suffix,
    },
    Mark {
        provider: Option<Glob>,
        name: Glob,
    },
    /// `suffix` is `None` or `Return`.
    Plt {
        name: Glob,
        suffix: Suffix,
    },
}

/// What follows `.function(..)`. `Display` writes it with its dot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Suffix {
    /// Calls and inlined instances.
    None,
    Call,
    Exported,
    Inline,
    Return,
}

#[derive(Debug, thiserror::Error)]
pub enum PointError {
    #[error("cannot read the probe point `{text}`: expected {expected} at column {column}")]
    Syntax {
        text: String,
        column: usize,
        expected: &'static str,
    },
    #[error(
        "the braces stand for more than {points} probe points or nest more than {nesting} deep; use wildcards"
    )]
    TooLarge { points: usize, nesting: usize },
    #[error("a probe point has at most {components} components")]
    TooLong { components: usize },
    #[error("cannot read \"{text}\" as FUNCTION@FILE:LINE: {reason}")]
    Spec { text: String, reason: &'static str },
    #[error(
        "`{found}` is not a point in a process; write one such as process(\"NAME\").function(\"main\")"
    )]
    NotProcess { found: String },
    #[error("`{component}` takes {wanted}")]
    Argument {
        component: String,
        wanted: &'static str,
    },
    #[error("`.{found}` cannot follow `{after}`; {}", advice(found, choices))]
    Unknown {
        after: String,
        found: String,
        choices: Vec<&'static str>,
    },
    #[error("`{point}` is not a whole probe point; add one of .{}", choices.join(", ."))]
    Incomplete {
        point: String,
        choices: Vec<&'static str>,
    },
}

fn advice(found: &str, choices: &[&str]) -> String {
    match nearest_names(found, choices).first() {
        Some(nearest) => format!("did you mean `.{nearest}`?"),
        None if choices.is_empty() => "the point ends there".to_owned(),
        None => format!("the choices are .{}", choices.join(", .")),
    }
}

/// What may follow `process`, or `process.library`. The last six cannot follow a library.
const FORMS: &[&[&str]] = &[
    &["statement"],
    &["statement", "nearest"],
    &["function"],
    &["function", "call"],
    &["function", "exported"],
    &["function", "inline"],
    &["function", "return"],
    &["function", "label"],
    &["function", "callee"],
    &["function", "callee", "call"],
    &["function", "callee", "return"],
    &["function", "callees"],
    &["function", "callees", "call"],
    &["function", "callees", "return"],
    &["mark"],
    &["provider", "mark"],
    &["plt"],
    &["plt", "return"],
    &["begin"],
    &["end"],
    &["thread", "begin"],
    &["thread", "end"],
    &["syscall"],
    &["syscall", "return"],
];
const FORMS_OF_PROCESS_ONLY: usize = 6;

impl ProbePoint {
    /// Parses a comma-separated list. Braces and wildcard components, such as `.function("f").*`, give several points.
    pub fn parse(text: &str) -> Result<Vec<ProbePoint>, PointError> {
        let mut points = Vec::new();
        for components in super::text::components(text)? {
            points.extend(ProbePoint::from_components(&components)?);
        }
        Ok(points)
    }

    /// The points that components starting with `process` stand for.
    pub fn from_components(components: &[Component]) -> Result<Vec<ProbePoint>, PointError> {
        let Some((first, rest)) = components
            .split_first()
            .filter(|(first, _)| first.name == "process")
        else {
            return Err(PointError::NotProcess {
                found: dotted(components),
            });
        };
        let process = process_spec(first)?;
        let (library, rest, forms) = match rest {
            [library, rest @ ..] if library.name == "library" => (
                Some(library.glob()?),
                rest,
                &FORMS[..FORMS.len() - FORMS_OF_PROCESS_ONLY],
            ),
            _ => (None, rest, FORMS),
        };
        let mut points = Vec::new();
        let mut refusal = None;
        for form in forms.iter().filter(|form| fits(rest, form)) {
            match trigger(form, rest) {
                Ok(trigger) => points.push(ProbePoint {
                    process: process.clone(),
                    library: library.clone(),
                    trigger,
                }),
                Err(error) => refusal = refusal.or(Some(error)),
            }
        }
        if points.is_empty() {
            return Err(refusal.unwrap_or_else(|| misfit(components, rest, forms)));
        }
        Ok(points)
    }
}

impl CodePoint {
    /// The functions that it speaks of.
    pub fn spec(&self) -> Option<&Spec> {
        match self {
            CodePoint::Statement { spec, .. }
            | CodePoint::Function { spec, .. }
            | CodePoint::Label { spec, .. }
            | CodePoint::Callee { spec, .. } => Some(spec),
            CodePoint::Mark { .. } | CodePoint::Plt { .. } => None,
        }
    }
}

fn process_spec(component: &Component) -> Result<ProcessSpec, PointError> {
    match &component.argument {
        None => Some(ProcessSpec::Target),
        Some(Argument::Text(name)) => (!name.is_empty()).then(|| ProcessSpec::Name(name.clone())),
        Some(Argument::Number(pid)) => i32::try_from(*pid)
            .ok()
            .filter(|&pid| pid > 0)
            .map(ProcessSpec::Pid),
    }
    .ok_or_else(|| component.takes("a name, a path or a pid"))
}

/// `**` at the end stands for one component or more.
fn fits(components: &[Component], form: &[&str]) -> bool {
    let is_open = components.last().is_some_and(|last| last.name == "**");
    (form.len() == components.len() || is_open && form.len() > components.len())
        && form
            .iter()
            .enumerate()
            .all(|(at, name)| components[at.min(components.len() - 1)].is(name))
}

/// Explains the first component at which every form fails.
fn misfit(all: &[Component], rest: &[Component], forms: &[&[&'static str]]) -> PointError {
    let agreed = |form: &[&str]| {
        rest.iter()
            .zip(form)
            .take_while(|(component, name)| component.is(name))
            .count()
    };
    let known = forms.iter().map(|form| agreed(form)).max().unwrap_or(0);
    let best = forms.iter().filter(|form| agreed(form) == known);
    let mut choices: Vec<_> = best.filter_map(|form| form.get(known).copied()).collect();
    choices.dedup();
    if all.len() == rest.len() + 1 && known == 0 {
        choices.insert(0, "library");
    }
    let point = dotted(&all[..all.len() - rest.len() + known]);
    match rest.get(known) {
        Some(found) => PointError::Unknown {
            after: point,
            found: found.name.clone(),
            choices,
        },
        None => PointError::Incomplete { point, choices },
    }
}

fn trigger(form: &[&str], components: &[Component]) -> Result<Trigger, PointError> {
    const WITH_ARGUMENT: [&str; 8] = [
        "statement",
        "function",
        "label",
        "callee",
        "callees",
        "provider",
        "mark",
        "plt",
    ];
    let mut named = components.iter().zip(form);
    if let Some((extra, _)) =
        named.find(|(given, name)| given.argument.is_some() && !WITH_ARGUMENT.contains(name))
    {
        return Err(extra.takes("no argument"));
    }
    Ok(match form {
        ["begin"] => Trigger::Begin,
        ["end"] => Trigger::End,
        ["thread", "begin"] => Trigger::ThreadBegin,
        ["thread", "end"] => Trigger::ThreadEnd,
        ["syscall"] => Trigger::Syscall,
        ["syscall", "return"] => Trigger::SyscallReturn,
        _ => Trigger::Code(code_point(
            form,
            &components[0],
            &components[1.min(components.len() - 1)],
        )?),
    })
}

fn code_point(
    form: &[&str],
    first: &Component,
    second: &Component,
) -> Result<CodePoint, PointError> {
    let suffix = match form.last() {
        Some(&"call") => Suffix::Call,
        Some(&"exported") => Suffix::Exported,
        Some(&"inline") => Suffix::Inline,
        Some(&"return") => Suffix::Return,
        _ => Suffix::None,
    };
    Ok(match form {
        ["statement", ..] => CodePoint::Statement {
            spec: first.spec()?,
            nearest: form.len() > 1,
        },
        [_, "label"] => CodePoint::Label {
            spec: first.spec()?,
            label: second.glob()?,
        },
        [_, "callee", ..] => CodePoint::Callee {
            spec: first.spec()?,
            callee: SourceSpec::parse(&second.text()?)?,
            depth: 1,
            suffix,
        },
        [_, "callees", ..] => CodePoint::Callee {
            spec: first.spec()?,
            callee: SourceSpec::parse("*")?,
            depth: second.depth()?,
            suffix,
        },
        ["mark"] => CodePoint::Mark {
            provider: None,
            name: first.mark_name()?,
        },
        ["provider", _] => CodePoint::Mark {
            provider: Some(first.glob()?),
            name: second.mark_name()?,
        },
        ["plt", ..] if first.argument.is_none() => CodePoint::Plt {
            name: Glob::new("*"),
            suffix,
        },
        ["plt", ..] => CodePoint::Plt {
            name: first.glob()?,
            suffix,
        },
        _ => CodePoint::Function {
            spec: first.spec()?,
            suffix,
        },
    })
}

impl Component {
    /// Whether its name, which may hold wildcards, is this one.
    pub fn matches(&self, name: &str) -> bool {
        self.name == name || self.name.contains('*') && Glob::new(&self.name).matches(name)
    }

    /// The memory that a copy takes.
    pub fn bytes(&self) -> usize {
        size_of::<Component>()
            + self.name.len()
            + if let Some(Argument::Text(text)) = &self.argument {
                text.len()
            } else {
                0
            }
    }

    /// A wildcard never stands for `callees`, which would repeat the calls that the other suffixes give.
    fn is(&self, name: &str) -> bool {
        self.name == name || name != "callees" && self.matches(name)
    }

    /// Names from debug info lose the bytes that are not UTF-8 in the same way.
    fn text(&self) -> Result<Cow<'_, str>, PointError> {
        match &self.argument {
            Some(Argument::Text(text)) => Ok(text.to_string_lossy()),
            _ => Err(self.takes("a pattern in double quotes, such as (\"*\")")),
        }
    }

    fn glob(&self) -> Result<Glob, PointError> {
        Ok(Glob::new(&self.text()?))
    }

    /// DTrace writes `gc-start` for the note's `gc__start`.
    fn mark_name(&self) -> Result<Glob, PointError> {
        let name = self.text()?;
        Ok(if name.contains('[') {
            Glob::new(&name)
        } else {
            Glob::new(&name.replace('-', "__"))
        })
    }

    fn spec(&self) -> Result<Spec, PointError> {
        match self.argument {
            Some(Argument::Number(address)) => Ok(Spec::Address(address as u64)),
            _ => SourceSpec::parse(&self.text()?).map(Spec::Source),
        }
    }

    fn depth(&self) -> Result<u32, PointError> {
        match self.argument {
            None => Ok(1),
            Some(Argument::Number(depth @ 1..)) => Ok(u32::try_from(depth).unwrap_or(u32::MAX)),
            _ => Err(self.takes("a depth of 1 or more")),
        }
    }

    fn takes(&self, wanted: &'static str) -> PointError {
        PointError::Argument {
            component: self.name.clone(),
            wanted,
        }
    }
}

pub fn dotted(components: &[Component]) -> String {
    components
        .iter()
        .map(Component::to_string)
        .collect::<Vec<_>>()
        .join(".")
}

impl fmt::Display for Component {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.argument {
            None => f.write_str(&self.name),
            Some(Argument::Text(text)) => write!(f, "{}({text:?})", self.name),
            Some(Argument::Number(number)) => write!(f, "{}({number})", self.name),
        }
    }
}

impl fmt::Display for Suffix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Suffix::None => "",
            Suffix::Call => ".call",
            Suffix::Exported => ".exported",
            Suffix::Inline => ".inline",
            Suffix::Return => ".return",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(text: &str) -> String {
        ProbePoint::parse(text).unwrap_err().to_string()
    }

    #[test]
    fn a_star_after_a_function_stands_for_four_suffixes() {
        let points = ProbePoint::parse(r#"process("p").library("l").function("f").*"#).unwrap();
        let suffixes = points.iter().map(|point| match &point.trigger {
            Trigger::Code(CodePoint::Function { suffix, .. }) => suffix.to_string(),
            other => panic!("{other:?}"),
        });
        assert_eq!(suffixes.collect::<String>(), ".call.exported.inline.return");
    }

    #[test]
    fn braces_and_commas_multiply() {
        let points =
            ProbePoint::parse(r#"{process(7), process}.{begin,thread.{begin,end}}, process.plt?"#)
                .unwrap();
        assert_eq!(points.len(), 7);
        assert_eq!(
            (&points[2].process, &points[2].trigger),
            (&ProcessSpec::Pid(7), &Trigger::ThreadEnd)
        );
    }

    #[test]
    fn mistakes_are_explained() {
        assert!(refusal(r#"process.fucntion("f")"#).contains("did you mean `.function`"));
        assert!(refusal(r#"process("p")"#).contains("add one of .library, .statement"));
        assert!(refusal("process(ls).begin").contains("single quotes"));
        assert!(refusal(r#"process.function("f").return(1)"#).contains("no argument"));
        assert!(refusal(r#"process.library("l").begin"#).contains("cannot follow"));
        assert!(refusal(&"{".repeat(100)).contains("nest"));
        assert!(refusal(&format!("process{}", ".{a,b}".repeat(40))).contains("4096"));
    }
}
