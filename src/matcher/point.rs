//! Probe points: what `process("x").statement("f@a.c:*")` means.

/// One dotted part of a probe point, as written: `statement("f@a.c:*")`.
#[derive(Clone, Debug, PartialEq)]
pub struct Component {
    pub name: String,
    pub argument: Option<Argument>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Argument {
    Text(String),
    Number(i64),
}

/// An fnmatch pattern in which `*` crosses slashes. The text is tried literally first.
#[derive(Clone, Debug, PartialEq)]
pub struct Glob(String);

impl Glob {
    pub fn new(_pattern: &str) -> Glob {
        todo!()
    }

    pub fn matches(&self, _text: &str) -> bool {
        todo!()
    }

    /// Matches the whole path, or any part of it that follows a slash.
    pub fn matches_path(&self, _path: &str) -> bool {
        todo!()
    }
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
    Name(String),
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
pub enum CodePoint {}

#[derive(Debug, thiserror::Error)]
pub enum PointError {}

impl ProbePoint {
    /// Parses a comma-separated list. Braces and wildcard components, such as `.function("f").*`, give several points.
    pub fn parse(_text: &str) -> Result<Vec<ProbePoint>, PointError> {
        todo!()
    }

    /// The points that components starting with `process` stand for.
    pub fn from_components(_components: &[Component]) -> Result<Vec<ProbePoint>, PointError> {
        todo!()
    }
}
