//! One machine function laid out for probing: its inlined instances, and its rows, each under its innermost function.
//!
//! LLVM and Go derive rows and ranges from the same instructions, so there the address decides. gcc also writes rows for
//! statements that left no instruction. Several then share an address, some the caller's and some the callee's, and an
//! inlined function's rows can lie outside its ranges altogether. For gcc the source decides instead: a row belongs to
//! the function declared last before its line, and the address only picks among that function's instances.

use crate::arch::Graph;
use crate::base::LinkAddr;
use crate::dwarf::read::info::CodeUnit;
use crate::dwarf::read::lines::Row;
use crate::dwarf::read::naming;
use crate::dwarf::read::naming::Declaration;
use crate::dwarf::read::routine::{Routine, address};
use crate::dwarf::{Function, Module, Place, PlaceKind, SourceFile};
use std::cell::OnceCell;
use std::{ops::Range, sync::Arc};

/// How far past the last line that is known to be a function's a stray row may lie, and still count as its. Without a
/// limit, a helper at the top of a bison grammar would claim all the actions below it.
const STRAY_LINES: u32 = 40;

pub struct Outline<'m> {
    pub module: &'m Module,
    pub routine: &'m Routine,
    pub code: Option<CodeUnit<'m>>,
    /// One for each of the routine's instances.
    pub scopes: Vec<Scope<'m>>,
    /// By address and then in table order, each with the index of its scope.
    pub rows: Vec<(Row, usize)>,
    /// From each address on, the innermost scope whose ranges cover it.
    innermost: Vec<(LinkAddr, usize)>,
    graph: OnceCell<Graph>,
}

pub struct Scope<'m> {
    pub function: Arc<Function>,
    pub declaration: &'m Declaration,
    pub parent: Option<usize>,
    ranges: Vec<Range<LinkAddr>>,
    /// Where it is entered, and at which view. `None` if nothing is left of it.
    pub entry: Option<(LinkAddr, u16)>,
}

/// A function in the source, by its file's `name_key` and its line.
type Start = (u64, u32);

impl Scope<'_> {
    fn start(&self) -> Option<Start> {
        Some((self.declaration.file?.name_key, self.declaration.line))
    }

    fn distance(&self, addr: LinkAddr) -> u64 {
        let edges = self
            .ranges
            .iter()
            .flat_map(|range| [range.start, range.end])
            .chain(self.entry.map(|(entry, _)| entry));
        edges
            .map(|edge| edge.0.abs_diff(addr.0))
            .min()
            .unwrap_or(u64::MAX)
    }
}

impl<'m> Outline<'m> {
    pub fn new(
        module: &'m Module,
        code: Option<CodeUnit<'m>>,
        routine: &'m Routine,
    ) -> Outline<'m> {
        let (scopes, rows, innermost) = Default::default();
        let mut outline = Outline {
            module,
            routine,
            code,
            scopes,
            rows,
            innermost,
            graph: OnceCell::new(),
        };
        (0..routine.instances.len()).for_each(|index| outline.add_scope(index));
        outline.index_scopes();
        if let Some(code) = code {
            outline.add_rows(code);
        }
        outline
    }

    pub fn graph(&self) -> &Graph {
        self.graph
            .get_or_init(|| self.module.graph(&self.routine.parts, self.routine.entry))
    }

    pub fn scope_at(&self, addr: LinkAddr) -> usize {
        let before = &self.innermost[..self.innermost.partition_point(|&(start, _)| start <= addr)];
        before.last().map_or(0, |&(_, scope)| scope)
    }

    /// The scope, and then those that it is inlined into.
    pub fn chain(&self, scope: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(scope), |&scope| self.scopes[scope].parent)
    }

    pub fn rows_at(&self, addr: LinkAddr) -> &[(Row, usize)] {
        let rest = &self.rows[self.rows.partition_point(|(row, _)| row.addr < addr)..];
        &rest[..rest.iter().take_while(|(row, _)| row.addr == addr).count()]
    }

    /// A place at the line that declares the scope's function.
    pub fn declared_place(&self, addr: LinkAddr, kind: PlaceKind, scope: usize) -> Place {
        let function = &self.scopes[scope].function;
        Place {
            file: function.file.clone(),
            line: function.line,
            ..Place::bare(addr, kind, Some(function.clone()))
        }
    }

    /// A place after all the rows at its address, on the line of `scope` that is then under way.
    pub fn place_within(&self, addr: LinkAddr, kind: PlaceKind, scope: usize) -> Place {
        let mut place = Place {
            view: u32::MAX,
            ..self.declared_place(addr, kind, scope)
        };
        let before = &self.rows[..self.rows.partition_point(|(row, _)| row.addr <= addr)];
        let Some(&(row, inner)) = before.iter().rfind(|(row, _)| row.line != 0) else {
            return place;
        };
        if inner == scope {
            (place.file, place.line, place.column) =
                (Some(row.file.clone()), row.line, row.column.into());
        } else if let Some(callee) = self
            .chain(inner)
            .find(|&callee| self.scopes[callee].parent == Some(scope))
        {
            place.line = self.scopes[callee]
                .function
                .inlined_into
                .as_ref()
                .map_or(0, |(_, line)| *line);
            place.file = self.call_file(callee).cloned().or(place.file);
        }
        place
    }

    fn call_file(&self, scope: usize) -> Option<&'static Arc<SourceFile>> {
        naming::file_of(self.routine.instances[scope].die?, gimli::DW_AT_call_file)
    }

    fn add_scope(&mut self, index: usize) {
        let instance = &self.routine.instances[index];
        let declaration = instance.origin.declaration();
        let inlined = instance.die.filter(|_| index > 0);
        let ranges = inlined.map_or_else(
            || self.routine.parts.clone(),
            |die| self.module.code_ranges(die),
        );
        let number = |name| inlined.and_then(|die| die.number(name)).unwrap_or(0);
        let entry = inlined.map_or(Some(self.routine.entry), |die| {
            let stated =
                address(die, gimli::DW_AT_entry_pc).or_else(|| address(die, gimli::DW_AT_low_pc));
            stated
                .or(ranges.first().map(|range| range.start))
                .filter(|entry| self.routine.parts.iter().any(|part| part.contains(entry)))
        });
        let function = Arc::new(Function {
            name: declaration.name.clone(),
            linkage_name: declaration.linkage_name.as_deref().map(str::to_owned),
            file: declaration.file.cloned(),
            line: declaration.line,
            entry: entry.unwrap_or(self.routine.entry),
            inlined_into: instance.parent.map(|parent| {
                (
                    self.scopes[parent].function.clone(),
                    number(gimli::DW_AT_call_line) as u32,
                )
            }),
            die: instance.die,
        });
        let entry = entry.map(|entry| (entry, number(gimli::DW_AT_GNU_entry_view) as u16));
        self.scopes.push(Scope {
            function,
            declaration,
            parent: instance.parent,
            ranges,
            entry,
        });
    }

    /// Children follow their parents, so of the scopes that cover an address the last is the innermost.
    fn index_scopes(&mut self) {
        let inlined = self.scopes.iter().enumerate().skip(1);
        let ranges =
            inlined.flat_map(|(index, scope)| scope.ranges.iter().map(move |range| (range, index)));
        let mut edges: Vec<_> = ranges
            .flat_map(|(range, index)| [(range.start, true, index), (range.end, false, index)])
            .collect();
        edges.sort_unstable();
        let mut open: Vec<usize> = Vec::new();
        for (addr, opens, index) in edges {
            match (open.binary_search(&index), opens) {
                (Ok(at) | Err(at), true) => open.insert(at, index),
                (Ok(at), false) => drop(open.remove(at)),
                (Err(_), false) => {}
            }
            self.innermost
                .push((addr, open.last().copied().unwrap_or(0)));
        }
    }

    fn add_rows(&mut self, code: CodeUnit) {
        let own = self.scopes[0].start();
        let remoteness = |row: &Row| {
            own.map(|(file, line)| {
                (
                    file != row.file.name_key,
                    row.line < line,
                    row.line.abs_diff(line),
                )
            })
        };
        let rows = self
            .routine
            .parts
            .iter()
            .flat_map(|part| code.lines().rows_in(part, remoteness));
        self.rows = rows.map(|row| (*row, self.scope_at(row.addr))).collect();
        if self.scopes.len() == 1 {
            return;
        }
        if code.routines().is_from_gcc {
            return self.assign_by_source();
        }
        // Only gcc states views; for the others, the last row at an address is the one of the instruction there.
        for index in 1..self.scopes.len() {
            let last_view = |addr| self.rows_at(addr).last().map_or(0, |(row, _)| row.view);
            self.scopes[index].entry = self.scopes[index]
                .entry
                .map(|(addr, _)| (addr, last_view(addr)));
        }
        for index in 1..self.rows.len() {
            let ((row, scope), (next, _)) = (self.rows[index - 1], self.rows[index]);
            let has_begun = |&scope: &usize| {
                self.scopes[scope]
                    .entry
                    .is_none_or(|(entry, _)| entry != row.addr)
            };
            if row.addr == next.addr && row.line != next.line {
                let caller = self.chain(scope).find(has_begun);
                self.rows[index - 1].1 = caller.unwrap_or(0);
            }
        }
    }

    fn assign_by_source(&mut self) {
        let unnested = self
            .scopes
            .iter()
            .enumerate()
            .filter(|(index, scope)| *index == 0 || !scope.declaration.is_nested);
        let mut instances: Vec<(Start, usize)> = unnested
            .filter_map(|(index, scope)| Some((scope.start()?, index)))
            .collect();
        instances.sort_unstable();
        let functions: Vec<&[(Start, usize)]> = instances.chunk_by(|a, b| a.0 == b.0).collect();
        let mut last_lines: Vec<u32> = functions.iter().map(|instances| instances[0].0.1).collect();
        let mut entries: Vec<_> = self
            .scopes
            .iter()
            .enumerate()
            .filter_map(|(index, scope)| Some((scope.entry?, index)))
            .collect();
        entries.sort_unstable();

        let mut strays = Vec::new();
        for index in 0..self.rows.len() {
            let (row, covering) = self.rows[index];
            let declared_before = functions
                .partition_point(|instances| instances[0].0 <= (row.file.name_key, row.line));
            let function = declared_before
                .checked_sub(1)
                .filter(|&function| functions[function][0].0.0 == row.file.name_key);
            let Some(function) = function.filter(|_| row.line != 0) else {
                continue;
            };
            match self.active_instance(&row, covering, functions[function][0].0, &entries) {
                Some(scope) => {
                    (self.rows[index].1, last_lines[function]) =
                        (scope, last_lines[function].max(row.line))
                }
                None => strays.push((index, function)),
            }
        }
        for (index, function) in strays {
            let row = self.rows[index].0;
            if row.line <= last_lines[function].saturating_add(STRAY_LINES) {
                let instances = functions[function].iter().map(|&(_, scope)| scope);
                self.rows[index].1 = instances
                    .min_by_key(|&scope| self.scopes[scope].distance(row.addr))
                    .unwrap_or(0);
            }
        }
    }

    /// The instance of the function at `start`, or of a lambda within it, that is under way at this row: one just
    /// entered, one that covers the address, or one that covered the instruction before.
    fn active_instance(
        &self,
        row: &Row,
        covering: usize,
        start: Start,
        entries: &[((LinkAddr, u16), usize)],
    ) -> Option<usize> {
        let has_begun = |&scope: &usize| {
            self.scopes[scope]
                .entry
                .is_none_or(|(addr, view)| addr != row.addr || view <= row.view)
        };
        let is_its = |&scope: &usize| self.scopes[scope].start() == Some(start);
        let is_lambda_in_it = |&scope: &usize| {
            let Some((file, first)) = self.scopes[scope]
                .start()
                .filter(|_| self.scopes[scope].declaration.is_nested)
            else {
                return false;
            };
            // A lambda ends before the line that uses it, unless it is written right there.
            let used = self.chain(scope).take_while(|scope| !is_its(scope)).last();
            let end = used
                .and_then(|used| Some(self.scopes[used].function.inlined_into.as_ref()?.1))
                .filter(|&line| line > first);
            start <= (file, first)
                && file == start.0
                && (first..end.unwrap_or(u32::MAX)).contains(&row.line)
        };
        let entered =
            &entries[..entries.partition_point(|&(entry, _)| entry <= (row.addr, row.view))];
        let just_entered = entered
            .iter()
            .rev()
            .take_while(|((addr, _), _)| *addr == row.addr)
            .map(|&(_, scope)| scope);
        let covers = self.chain(covering).filter(has_begun);
        let covered = self
            .chain(self.scope_at(LinkAddr(row.addr.0.saturating_sub(1))))
            .filter(has_begun);
        just_entered
            .chain(covers)
            .chain(covered)
            .find(|scope| is_its(scope) || is_lambda_in_it(scope))
    }
}
