//! One machine function laid out for probing: its inlined instances, its rows and its code.

use super::place::{Place, PlaceKind};
use super::row_scopes::{ScopedRow, read_rows};
use super::scope_tree::{OUTERMOST, ScopeTree};
use crate::arch::Graph;
use crate::base::LinkAddr;
use crate::dwarf::elf::binary::ElfBinary;
use crate::dwarf::find::source_file::SourceFile;
use crate::dwarf::read::info::CodeUnit;
use crate::dwarf::read::lines::LineRow;
use crate::dwarf::read::routine::Routine;
use crate::matcher::SourceSpec;
use std::cell::OnceCell;
use std::sync::Arc;

pub struct Outline<'m> {
    pub binary: &'m ElfBinary,
    pub routine: &'m Routine,
    /// `None` if no unit covers the function.
    pub code: Option<CodeUnit<'m>>,
    pub scopes: ScopeTree<'m>,
    /// By address, and then in table order.
    pub rows: Vec<ScopedRow>,
    graph: OnceCell<Graph>,
}

impl<'m> Outline<'m> {
    pub fn new(
        binary: &'m ElfBinary,
        code: Option<CodeUnit<'m>>,
        routine: &'m Routine,
    ) -> Outline<'m> {
        Outline::for_rows(binary, code, routine, |_| true)
    }

    /// An outline in which only the rows that `matter` are sure to have the right scope. In C++
    /// most rows are the standard library's, and take most of the work.
    pub fn for_rows(
        binary: &'m ElfBinary,
        code: Option<CodeUnit<'m>>,
        routine: &'m Routine,
        matter: impl Fn(&LineRow) -> bool,
    ) -> Outline<'m> {
        let mut scopes = ScopeTree::new(binary.layout(), routine);
        let rows = code
            .map(|code| read_rows(code, &mut scopes, matter))
            .unwrap_or_default();
        Outline {
            binary,
            routine,
            code,
            scopes,
            rows,
            graph: OnceCell::new(),
        }
    }

    /// The first call decodes the function.
    pub fn graph(&self) -> &Graph {
        self.graph
            .get_or_init(|| self.binary.graph(&self.routine.parts, self.routine.entry))
    }

    pub fn language(&self) -> Option<gimli::DwLang> {
        self.code?.unit.language()
    }

    /// Adds a warning that ends with the function's name.
    pub fn warn(&self, message: &str) {
        let name = self.scopes.function(OUTERMOST).name.clone();
        self.binary.warnings().add_about(message, [name]);
    }

    /// The file that declares a scope's function, or else that of the first row.
    pub fn declaring_file(&self, scope: usize) -> Option<&'static Arc<SourceFile>> {
        self.scopes[scope]
            .origin
            .declaration()
            .file
            .or_else(|| Some(self.rows.first()?.row.file))
    }

    /// Whether the file of `spec`, if it has one, declares the scope's function.
    pub fn is_declared_in(&self, scope: usize, spec: &SourceSpec) -> bool {
        match &spec.file {
            Some(pattern) => self
                .declaring_file(scope)
                .is_some_and(|file| file.matches(pattern)),
            None => true,
        }
    }

    /// A place at the line that declares the scope's function.
    pub fn declared_place(&self, addr: LinkAddr, kind: PlaceKind, scope: usize) -> Place {
        let function = self.scopes.function(scope);
        Place {
            file: function.file.clone(),
            line: function.line,
            ..Place::bare(addr, kind, Some(function.clone()))
        }
    }

    /// A place after all the rows at its address, in the innermost function there.
    pub fn innermost_place(&self, addr: LinkAddr, kind: PlaceKind) -> Place {
        self.place_within(addr, kind, self.scopes.at(addr))
    }

    /// A place after all the rows at its address, on the line of `scope` that is then under way.
    pub fn place_within(&self, addr: LinkAddr, kind: PlaceKind, scope: usize) -> Place {
        let mut place = self.declared_place(addr, kind, scope);
        place.view = Place::AFTER_ALL_ROWS;
        let before = &self.rows[..self.rows.partition_point(|scoped| scoped.row.addr <= addr)];
        let Some(last) = before.iter().rfind(|scoped| scoped.row.line != 0) else {
            return place;
        };
        if last.scope == scope {
            place.file = Some(last.row.file.clone());
            place.line = last.row.line;
            place.column = last.row.column.into();
            return place;
        }
        // The row is of a function that is inlined here, so the line under way is that of the call.
        let is_callee = |&inner: &usize| self.scopes[inner].parent == Some(scope);
        if let Some(callee) = self.scopes.chain(last.scope).find(is_callee) {
            let callee = &self.scopes[callee];
            place.line = callee.call_line.unwrap_or(0);
            if let Some(file) = callee
                .die
                .and_then(|die| die.source_file(gimli::DW_AT_call_file))
            {
                place.file = Some(file.clone());
            }
        }
        place
    }
}
