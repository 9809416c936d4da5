//! How SystemTap spells one place that a probe point matched.

use super::point::{CodePoint, ProbePoint, Suffix, Trigger};
use super::spec::Spec;
use crate::base::LinkAddr;
use std::fmt;
use std::path::Path;

/// Written as `FUNCTION@FILE:LINE`, without the parts that are not known.
#[derive(Clone, Copy, Default)]
pub struct SourceLine<'p> {
    pub function: &'p str,
    pub file: Option<&'p str>,
    /// 0 if it is not known.
    pub line: u32,
}

pub struct MarkName<'p> {
    pub provider: &'p str,
    pub name: &'p str,
}

/// All that the names of a place are made of.
#[derive(Default)]
pub struct MatchedPlace<'p> {
    pub addr: LinkAddr,
    /// The entry of its function or PLT stub.
    pub entry: LinkAddr,
    /// Its own line.
    pub at: SourceLine<'p>,
    /// The line that declares its function.
    pub declared: SourceLine<'p>,
    pub label: Option<&'p str>,
    /// The line that `.nearest` was asked for.
    pub nearest_to: Option<u32>,
    /// The declaration of the caller that `.callee` follows.
    pub caller: Option<SourceLine<'p>>,
    pub mark: Option<MarkName<'p>>,
}

impl MatchedPlace<'_> {
    /// `pp()`: the place in the lowest terms, which name the module that it is in.
    pub fn pp(&self, module: &Path, point: &ProbePoint) -> String {
        let tail = match &point.trigger {
            Trigger::Code(CodePoint::Statement {
                spec: Spec::Source(_),
                ..
            }) => format!("statement(\"{}\")", self.at),
            Trigger::Code(CodePoint::Label { .. }) => format!("function(\"{}\")", self.at),
            Trigger::Code(
                CodePoint::Function { suffix, .. } | CodePoint::Callee { suffix, .. },
            ) => {
                format!("function(\"{}\"){suffix}", self.declared)
            }
            Trigger::Code(CodePoint::Plt {
                suffix: Suffix::Return,
                ..
            }) => {
                format!("statement({:#x}).return", self.entry.0)
            }
            _ => format!("statement({:#x})", self.addr.0),
        };
        format!("process(\"{}\").{tail}", module.display())
    }

    /// `pn()`: the point as it was written, with its wildcards filled in.
    pub fn pn(&self, program: &Path, module: &Path, point: &ProbePoint) -> String {
        let Trigger::Code(code) = &point.trigger else {
            return self.pp(module, point);
        };
        let tail = self.filled_in(code);
        let module = module.display();
        if point.library.is_some() {
            format!(
                "process(\"{}\").library(\"{module}\").{tail}",
                program.display()
            )
        } else {
            format!("process(\"{module}\").{tail}")
        }
    }

    fn filled_in(&self, code: &CodePoint) -> String {
        let MatchedPlace { at, declared, .. } = self;
        if let Some(line) = self.nearest_to {
            return format!("statement(\"{}\").nearest", SourceLine { line, ..*at });
        }
        if let Some(label) = self.label {
            return format!("function(\"{at}\").label(\"{label}\")");
        }
        if let (CodePoint::Callee { suffix, .. }, Some(caller)) = (code, self.caller) {
            return format!("function(\"{caller}\").callee(\"{declared}\"){suffix}");
        }
        if let Some(MarkName { provider, name }) = self.mark {
            return match code {
                CodePoint::Mark {
                    provider: Some(_), ..
                } => format!("provider(\"{provider}\").mark(\"{name}\")"),
                _ => format!("mark(\"{name}\")"),
            };
        }
        match code {
            CodePoint::Plt { suffix, .. } => format!("plt(\"{declared}\"){suffix}"),
            CodePoint::Function { suffix, .. } => format!("function(\"{declared}\"){suffix}"),
            CodePoint::Statement {
                spec: Spec::Source(_),
                ..
            } => format!("statement(\"{at}\")"),
            _ => format!("statement({:#x})", self.addr.0),
        }
    }
}

impl fmt::Display for SourceLine<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let SourceLine {
            function,
            file,
            line,
        } = *self;
        match file {
            Some(file) if line != 0 => write!(f, "{function}@{file}:{line}"),
            Some(file) => write!(f, "{function}@{file}"),
            None => f.write_str(function),
        }
    }
}
