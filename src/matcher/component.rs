//! The dotted parts of a probe point, and their arguments.

use super::error::PointError;
use super::glob::Glob;
use super::spec::{SourceSpec, Spec};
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

impl Component {
    /// Whether its name, which may hold wildcards, is this one.
    pub fn matches(&self, name: &str) -> bool {
        self.name == name || self.name.contains('*') && Glob::new(&self.name).matches(name)
    }

    /// The memory that a copy takes.
    pub fn bytes(&self) -> usize {
        let argument = match &self.argument {
            Some(Argument::Text(text)) => text.len(),
            Some(Argument::Number(_)) | None => 0,
        };
        size_of::<Component>() + self.name.len() + argument
    }

    /// Like `matches`, but a wildcard never stands for `callees`, which would repeat the calls that
    /// the other suffixes give.
    pub(super) fn stands_for(&self, name: &str) -> bool {
        self.name == name || name != "callees" && self.matches(name)
    }

    /// The argument as text. Names from debug info lose the bytes that are not UTF-8 in the same way.
    pub(super) fn text(&self) -> Result<Cow<'_, str>, PointError> {
        match &self.argument {
            Some(Argument::Text(text)) => Ok(text.to_string_lossy()),
            _ => Err(self.takes("a pattern in double quotes, such as (\"*\")")),
        }
    }

    pub(super) fn glob(&self) -> Result<Glob, PointError> {
        Ok(Glob::new(&self.text()?))
    }

    /// DTrace writes `gc-start` for the note's `gc__start`.
    pub(super) fn mark_name(&self) -> Result<Glob, PointError> {
        let name = self.text()?;
        Ok(if name.contains('[') {
            Glob::new(&name)
        } else {
            Glob::new(&name.replace('-', "__"))
        })
    }

    pub(super) fn spec(&self) -> Result<Spec, PointError> {
        match self.argument {
            Some(Argument::Number(address)) => Ok(Spec::Address(address as u64)),
            _ => SourceSpec::parse(&self.text()?).map(Spec::Source),
        }
    }

    /// The argument of `callees`.
    pub(super) fn depth(&self) -> Result<u32, PointError> {
        match self.argument {
            None => Ok(1),
            Some(Argument::Number(depth @ 1..)) => Ok(u32::try_from(depth).unwrap_or(u32::MAX)),
            _ => Err(self.takes("a depth of 1 or more")),
        }
    }

    /// The error that says what its argument should be.
    pub(super) fn takes(&self, wanted: &'static str) -> PointError {
        PointError::Argument {
            component: self.name.clone(),
            wanted,
        }
    }
}

/// The components as they would be written.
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
