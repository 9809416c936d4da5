//! Probe points: what `process("x").statement("f@a.c:*")` means.

use super::component::{Argument, Component, dotted};
use super::error::PointError;
use super::glob::Glob;
use super::spec::{SourceSpec, Spec};
use super::text::split_into_components;
use std::{ffi::OsString, fmt};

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

/// The part of a probe point that picks addresses in a module, such as `.function(..).return`.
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
    /// Parses a comma-separated list. Braces give several points, and so do wildcard components, as
    /// in `.function("f").*`.
    pub fn parse(text: &str) -> Result<Vec<ProbePoint>, PointError> {
        let mut points = Vec::new();
        for components in split_into_components(text)? {
            points.extend(ProbePoint::from_components(&components)?);
        }
        Ok(points)
    }

    /// The points that components starting with `process` stand for.
    pub fn from_components(components: &[Component]) -> Result<Vec<ProbePoint>, PointError> {
        let (process, mut rest) = match components {
            [first, rest @ ..] if first.name == "process" => (process_spec(first)?, rest),
            _ => {
                return Err(PointError::NotProcess {
                    found: dotted(components),
                });
            }
        };
        let mut library = None;
        let mut forms = FORMS;
        if let [first, after @ ..] = rest
            && first.name == "library"
        {
            library = Some(first.glob()?);
            forms = &FORMS[..FORMS.len() - FORMS_OF_PROCESS_ONLY];
            rest = after;
        }
        let mut points = Vec::new();
        let mut first_error = None;
        for form in forms.iter().filter(|form| fits(rest, form)) {
            match trigger(form, rest) {
                Ok(trigger) => points.push(ProbePoint {
                    process: process.clone(),
                    library: library.clone(),
                    trigger,
                }),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        if points.is_empty() {
            return Err(first_error.unwrap_or_else(|| explain_mismatch(components, rest, forms)));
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
    const MAX_PID: i64 = i32::MAX as i64;
    match &component.argument {
        None => Ok(ProcessSpec::Target),
        Some(Argument::Text(name)) if !name.is_empty() => Ok(ProcessSpec::Name(name.clone())),
        Some(Argument::Number(pid @ 1..=MAX_PID)) => Ok(ProcessSpec::Pid(*pid as i32)),
        Some(_) => Err(component.takes("a name, a path or a pid")),
    }
}

/// Whether the components spell a form. `**` at the end stands for one component or more.
fn fits(components: &[Component], form: &[&str]) -> bool {
    let Some(last) = components.last() else {
        return false;
    };
    let is_open = last.name == "**" && form.len() > components.len();
    if form.len() != components.len() && !is_open {
        return false;
    }
    let padded = components.iter().chain(std::iter::repeat(last));
    padded
        .zip(form)
        .all(|(component, name)| component.stands_for(name))
}

/// Names the first component at which every form fails. `rest` is the end of `all` that follows the
/// process and the library.
fn explain_mismatch(
    all: &[Component],
    rest: &[Component],
    forms: &[&[&'static str]],
) -> PointError {
    let agreed = |form: &[&str]| {
        rest.iter()
            .zip(form)
            .take_while(|(component, name)| component.stands_for(name))
            .count()
    };
    let known = forms.iter().map(|form| agreed(form)).max().unwrap_or(0);
    let before = &all[..all.len() - rest.len() + known];
    let mut choices = Vec::new();
    let follows_process = before.len() == 1;
    if follows_process {
        choices.push("library");
    }
    for form in forms {
        if agreed(form) == known {
            choices.extend(form.get(known));
        }
    }
    choices.dedup();
    let point = dotted(before);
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
    for (component, name) in components.iter().zip(form) {
        if component.argument.is_some() && !WITH_ARGUMENT.contains(name) {
            return Err(component.takes("no argument"));
        }
    }
    // After `**` there are fewer components than the form has.
    let first = &components[0];
    let second = components.get(1).unwrap_or(first);
    Ok(match form {
        ["begin"] => Trigger::Begin,
        ["end"] => Trigger::End,
        ["thread", "begin"] => Trigger::ThreadBegin,
        ["thread", "end"] => Trigger::ThreadEnd,
        ["syscall"] => Trigger::Syscall,
        ["syscall", "return"] => Trigger::SyscallReturn,
        _ => Trigger::Code(code_point(form, first, second)?),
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
