//! What a probe point matched, and what SystemTap calls it.

use crate::base::LinkAddr;
use crate::dwarf::{Die, Module, SourceFile};
use crate::matcher::{CodePoint, ProbePoint, Spec, Suffix, Trigger};
use std::sync::Arc;

/// A function, or one inlined instance of it.
#[derive(Debug)]
pub struct Function {
    /// Demangled, with its scope: `gold::Input_file::find_file`.
    pub name: String,
    pub linkage_name: Option<String>,
    pub file: Option<Arc<SourceFile>>,
    pub line: u32,
    pub entry: LinkAddr,
    /// For an inlined instance: the function that it is inlined into, and the line of the call.
    pub inlined_into: Option<(Arc<Function>, u32)>,
    /// Its `DW_TAG_subprogram` or `DW_TAG_inlined_subroutine`; `None` if only a symbol tells of it.
    pub die: Option<Die>,
}

impl Function {
    /// One that no debug info describes.
    pub fn named(name: String, entry: LinkAddr) -> Arc<Function> {
        Arc::new(Function {
            name,
            linkage_name: None,
            file: None,
            line: 0,
            entry,
            inlined_into: None,
            die: None,
        })
    }

    /// The real function that this is inlined into, or else itself.
    pub fn outermost(&self) -> &Function {
        let mut function = self;
        while let Some((caller, _)) = &function.inlined_into {
            function = caller;
        }
        function
    }

    fn declared(&self) -> String {
        spec(&self.name, self.file.as_deref(), self.line)
    }
}

/// One thing that can happen at an address.
#[derive(Clone, Debug)]
pub struct Place {
    pub addr: LinkAddr,
    pub kind: PlaceKind,
    /// The innermost function. At a PLT stub, the one that the stub leads to.
    pub function: Option<Arc<Function>>,
    pub file: Option<Arc<SourceFile>>,
    pub line: u32,
    pub column: u32,
    pub discriminator: u32,
    /// Which of the line-table rows at this address it is, as location views count them; `u32::MAX` is after all.
    pub view: u32,
    /// Whether it fires depends on how control came here.
    pub guard: Option<Arc<Guard>>,
    pub detail: Option<Arc<Detail>>,
}

#[derive(Clone, Debug)]
pub enum PlaceKind {
    Statement,
    Call,
    /// The entry of an inlined instance.
    Inline,
    /// At a `ret`, or at the jump of a tail call. For `.plt.return`, at the instruction after the call.
    Return {
        tail_call: bool,
    },
    Mark(Arc<Mark>),
}

/// What some kinds of probe point add to their places.
#[derive(Debug)]
pub enum Detail {
    Label(String),
    /// The line that `.nearest` was asked for.
    Nearest(u32),
    /// The place fires only if its frame's return address is one of these, which are sorted. There are none for an
    /// inlined callee, which needs no check.
    Callee {
        caller: Arc<Function>,
        return_addresses: Vec<LinkAddr>,
    },
}

/// A line can have several rows, and fires only when control enters it. Where that depends on the path taken, the
/// place names the rows that can come just before it in the same frame, and all of those must be watched.
#[derive(Clone, Debug)]
pub struct Guard {
    /// Coming from one of these, control is still in the same line, and the place stays quiet.
    pub quiet_after: Vec<LinkAddr>,
    /// The other rows, and the function's entry, from which control can come.
    pub fires_after: Vec<LinkAddr>,
}

/// A static probe, from an SDT note.
#[derive(Debug)]
pub struct Mark {
    pub provider: String,
    pub name: String,
    pub semaphore: Option<LinkAddr>,
    /// As the note has them, in the assembler's syntax: `-4@%edi 8@16(%rsp)`.
    pub arguments: String,
}

impl Place {
    pub fn bare(addr: LinkAddr, kind: PlaceKind, function: Option<Arc<Function>>) -> Place {
        Place {
            addr,
            kind,
            function,
            file: None,
            line: 0,
            column: 0,
            discriminator: 0,
            view: 0,
            guard: None,
            detail: None,
        }
    }

    /// A stable sort by this puts the places of any number of points in the order in which they fire: at one address
    /// the call, then statements and inlined entries in table order, then marks, then the return.
    pub fn firing_order(&self) -> (LinkAddr, u8, u32, bool) {
        let stage = match self.kind {
            PlaceKind::Call => 0,
            PlaceKind::Statement | PlaceKind::Inline => 1,
            PlaceKind::Mark(_) => 2,
            PlaceKind::Return { .. } => 3,
        };
        (
            self.addr,
            stage,
            self.view,
            matches!(self.kind, PlaceKind::Statement),
        )
    }

    /// SystemTap's `pp()` for this place, found in `module` by `point`.
    pub fn pp(&self, module: &Module, point: &ProbePoint) -> String {
        let tail = match &point.trigger {
            Trigger::Code(CodePoint::Statement {
                spec: Spec::Source(_),
                ..
            }) => {
                format!("statement(\"{}\")", self.at(self.line))
            }
            Trigger::Code(CodePoint::Label { .. }) => {
                format!("function(\"{}\")", self.at(self.line))
            }
            Trigger::Code(
                CodePoint::Function { suffix, .. } | CodePoint::Callee { suffix, .. },
            ) => {
                format!("function(\"{}\"){suffix}", self.declared())
            }
            Trigger::Code(CodePoint::Plt {
                suffix: Suffix::Return,
                ..
            }) => {
                format!(
                    "statement({:#x}).return",
                    self.function
                        .as_ref()
                        .map_or(self.addr, |stub| stub.entry)
                        .0
                )
            }
            _ => format!("statement({:#x})", self.addr.0),
        };
        format!("process(\"{}\").{tail}", module.path().display())
    }

    /// SystemTap's `pn()`, which `-l` prints. `program` differs from `module` under `.library()`.
    pub fn pn(&self, program: &Module, module: &Module, point: &ProbePoint) -> String {
        let Trigger::Code(code) = &point.trigger else {
            return self.pp(module, point);
        };
        let tail = match (code, self.detail.as_deref(), &self.kind) {
            (_, Some(Detail::Nearest(asked)), _) => {
                format!("statement(\"{}\").nearest", self.at(*asked))
            }
            (_, Some(Detail::Label(label)), _) => {
                format!("function(\"{}\").label(\"{label}\")", self.at(self.line))
            }
            (CodePoint::Callee { suffix, .. }, Some(Detail::Callee { caller, .. }), _) => {
                format!(
                    "function(\"{}\").callee(\"{}\"){suffix}",
                    caller.declared(),
                    self.declared()
                )
            }
            (
                CodePoint::Mark {
                    provider: Some(_), ..
                },
                _,
                PlaceKind::Mark(mark),
            ) => {
                format!("provider(\"{}\").mark(\"{}\")", mark.provider, mark.name)
            }
            (.., PlaceKind::Mark(mark)) => format!("mark(\"{}\")", mark.name),
            (CodePoint::Plt { suffix, .. }, ..) => format!("plt(\"{}\"){suffix}", self.declared()),
            (CodePoint::Function { suffix, .. }, ..) => {
                format!("function(\"{}\"){suffix}", self.declared())
            }
            (
                CodePoint::Statement {
                    spec: Spec::Source(_),
                    ..
                },
                ..,
            ) => {
                format!("statement(\"{}\")", self.at(self.line))
            }
            _ => format!("statement({:#x})", self.addr.0),
        };
        match point.library {
            Some(_) => {
                format!(
                    "process(\"{}\").library(\"{}\").{tail}",
                    program.path().display(),
                    module.path().display()
                )
            }
            None => format!("process(\"{}\").{tail}", module.path().display()),
        }
    }

    fn at(&self, line: u32) -> String {
        spec(
            self.function.as_ref().map_or("", |function| &function.name),
            self.file.as_deref(),
            line,
        )
    }

    fn declared(&self) -> String {
        self.function
            .as_deref()
            .map(Function::declared)
            .unwrap_or_default()
    }
}

fn spec(function: &str, file: Option<&SourceFile>, line: u32) -> String {
    match file {
        Some(file) if line != 0 => format!("{function}@{}:{line}", file.path),
        Some(file) => format!("{function}@{}", file.path),
        None => function.to_owned(),
    }
}
