//! What a probe point matched.

use crate::base::LinkAddr;
use crate::dwarf::elf::marks::Mark;
use crate::dwarf::find::source_file::SourceFile;
use crate::dwarf::read::die::Die;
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
    /// Which of the line-table rows at this address it is, as location views count them, or
    /// `AFTER_ALL_ROWS`.
    pub view: u32,
    /// Present if whether it fires depends on how control came here.
    pub guard: Option<Arc<Guard>>,
    pub detail: Option<Arc<Detail>>,
}

#[derive(Clone, Debug)]
pub enum PlaceKind {
    Statement,
    Call,
    /// The entry of an inlined instance.
    Inline,
    /// At a return instruction, or at the jump of a tail call. For `.plt.return`, at the
    /// instruction after the call.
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
    /// The place fires only if its frame's return address is one of these, which are sorted. There
    /// are none for an inlined callee, which needs no check.
    Callee {
        caller: Arc<Function>,
        return_addresses: Vec<LinkAddr>,
    },
}

/// A line can have several rows, and fires only when control enters it. Where that depends on the
/// path taken, the place names the rows that can come just before it in the same frame, and all of
/// those must be watched.
#[derive(Clone, Debug)]
pub struct Guard {
    /// Coming from one of these, control is still in the same line, and the place stays quiet.
    pub quiet_after: Vec<LinkAddr>,
    /// The other rows, and the function's entry, from which control can come.
    pub fires_after: Vec<LinkAddr>,
}

/// A stable sort by this puts the places of any number of points in the order in which they fire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FiringOrder {
    addr: LinkAddr,
    stage: FiringStage,
    view: u32,
    /// An inlined function is entered before its first statement runs.
    is_statement: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum FiringStage {
    Call,
    /// Statements and the entries of inlined functions, which go by the order of the line table.
    Rows,
    Mark,
    Return,
}

impl Place {
    /// The view of a place that is at the instruction itself, not at one of the rows before it.
    pub const AFTER_ALL_ROWS: u32 = u32::MAX;

    /// A place with no position in the source.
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

    pub fn firing_order(&self) -> FiringOrder {
        FiringOrder {
            addr: self.addr,
            stage: match self.kind {
                PlaceKind::Call => FiringStage::Call,
                PlaceKind::Statement | PlaceKind::Inline => FiringStage::Rows,
                PlaceKind::Mark(_) => FiringStage::Mark,
                PlaceKind::Return { .. } => FiringStage::Return,
            },
            view: self.view,
            is_statement: matches!(self.kind, PlaceKind::Statement),
        }
    }

    /// The label of the source that it stands for, if it was found by `.label`.
    pub fn label(&self) -> Option<&str> {
        match self.detail.as_deref()? {
            Detail::Label(name) => Some(name),
            _ => None,
        }
    }
}
