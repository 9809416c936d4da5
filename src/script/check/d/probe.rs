//! What a probe description matches.

use crate::kernel::Tracepoint;
use crate::matcher::Glob;
use crate::script::dtrace::ProbeNaming;
use crate::script::program::FiresAt;

/// The part of a probe's name that a description ends with. `-n` and `-s` take whole names, and `-P`,
/// `-m` and `-f` take less.
#[derive(Clone, Copy)]
pub enum DescriptionEnd {
    Provider = 1,
    Module = 2,
    Function = 3,
    Name = 4,
}

/// The four patterns of a description. An empty one matches anything.
pub struct DescriptionPattern {
    pub provider: String,
    pub module: String,
    pub function: String,
    pub name: String,
}

pub fn fits(pattern: &str, text: &str) -> bool {
    pattern.is_empty() || pattern == text || Glob::new(pattern).matches(text)
}

/// A line of `-l`.
#[derive(Clone)]
pub struct ListedProbe {
    /// `None` for a probe in a process, which gets its id when it first fires.
    pub id: Option<u32>,
    pub provider: String,
    pub module: String,
    pub function: String,
    pub name: String,
    /// The types of `args[]`.
    pub arguments: Vec<String>,
}

impl ListedProbe {
    pub fn new(id: Option<u32>, [provider, module, function, name]: [&str; 4]) -> ListedProbe {
        ListedProbe {
            id,
            provider: provider.into(),
            module: module.into(),
            function: function.into(),
            name: name.into(),
            arguments: Vec::new(),
        }
    }
}

/// Where `arg0` and `args[0]` come from.
#[derive(Clone, Copy, Default)]
pub enum ProbeArguments {
    #[default]
    None,
    /// So many numbers that the event brings.
    OfEvent(usize),
    Profile,
    Syscall {
        returns: bool,
    },
    FunctionEntry,
    FunctionReturn,
    /// The marks that were matched have from `fewest` to `most` arguments.
    Mark {
        fewest: usize,
        most: usize,
    },
    Tracepoint(&'static Tracepoint),
}

/// A probe of the proc provider, by the names of inlines in the prelude. Those are written in terms
/// of the arguments of the probe that serves it.
#[derive(Clone, Copy)]
pub struct DerivedProbe {
    pub condition: Option<&'static str>,
    pub arguments: &'static [&'static str],
}

/// Probes that one handler can serve.
pub struct ProbeMatch {
    pub when: FiresAt,
    pub naming: ProbeNaming,
    pub arguments: ProbeArguments,
    pub derived: Option<DerivedProbe>,
    /// It fires only in the process `$target`, and not in its children.
    pub only_in_target: bool,
    pub listed: Vec<ListedProbe>,
}

impl ProbeMatch {
    /// A match of one probe.
    pub fn single(when: FiresAt, arguments: ProbeArguments, probe: ListedProbe) -> ProbeMatch {
        let naming = ProbeNaming {
            id: probe.id,
            provider: Some(probe.provider.clone()),
            module: Some(probe.module.clone()),
            function: Some(probe.function.clone()),
            name: Some(probe.name.clone()),
        };
        ProbeMatch {
            when,
            naming,
            arguments,
            derived: None,
            only_in_target: false,
            listed: vec![probe],
        }
    }
}
