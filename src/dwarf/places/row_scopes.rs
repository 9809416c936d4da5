//! Puts each row of a function under the inlined instance that it belongs to.
//!
//! LLVM and Go derive rows and ranges from the same instructions, so there the address decides. gcc
//! also writes rows for statements that left no instruction. Several then share an address, some
//! the caller's and some the callee's, and an inlined function's rows can lie outside its ranges
//! altogether. For gcc the source decides instead: a row belongs to the function declared last
//! before its line, and the address only picks among that function's instances.

use super::scope_tree::{InlineScope, OUTERMOST, ScopeTree, ViewAddr};
use crate::base::LinkAddr;
use crate::dwarf::read::info::CodeUnit;
use crate::dwarf::read::lines::LineRow;
use rustc_hash::FxHashSet;

/// How far past the last line that is known to be a function's a stray row may lie, and still count
/// as its. Without a limit, a helper at the top of a bison grammar would claim all the actions below.
const STRAY_LINES: u32 = 40;

#[derive(Clone, Copy)]
pub struct ScopedRow {
    pub row: LineRow,
    pub scope: usize,
}

/// A line of the source. Its file is known by `SourceFile::name_key`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct NamedLine {
    file: u64,
    line: u32,
}

impl NamedLine {
    fn of(row: &LineRow) -> NamedLine {
        NamedLine {
            file: row.file.name_key,
            line: row.line,
        }
    }

    fn declaring(scope: &InlineScope) -> Option<NamedLine> {
        let declaration = scope.origin.declaration();
        Some(NamedLine {
            file: declaration.file?.name_key,
            line: declaration.line,
        })
    }
}

/// The rows of the function, by address and then in table order. Where the compiler states no
/// views, this also gives the entries of the scopes theirs.
///
/// Only the rows that `matter` are sure to get the right scope.
pub fn read_rows(
    code: CodeUnit,
    scopes: &mut ScopeTree,
    matter: impl Fn(&LineRow) -> bool,
) -> Vec<ScopedRow> {
    // Of the sequences of folded functions, ours is the first to start after our declaration.
    let declared = NamedLine::declaring(&scopes[OUTERMOST]);
    let remoteness = |row: &LineRow| {
        let NamedLine { file, line } = declared?;
        Some((
            row.file.name_key != file,
            row.line < line,
            row.line.abs_diff(line),
        ))
    };
    let mut rows = Vec::new();
    for part in &scopes[OUTERMOST].ranges {
        let candidates = code.lines().rows_in(part);
        let own = candidates
            .min_by_key(|rows| remoteness(&rows[0]))
            .unwrap_or_default();
        rows.extend(own.iter().map(|&row| ScopedRow {
            row,
            scope: scopes.at(row.addr),
        }));
    }
    if scopes.all().len() == 1 {
        return rows;
    }
    if code.routines().is_from_gcc {
        let mattering = rows.iter().filter(|scoped| matter(&scoped.row));
        let files = mattering.map(|scoped| scoped.row.file.name_key).collect();
        assign_by_source(&mut rows, scopes, &files);
    } else {
        assign_by_address(&mut rows, scopes);
    }
    rows
}

/// Those of the rows that are at exactly this address.
pub fn rows_at(rows: &[ScopedRow], addr: LinkAddr) -> &[ScopedRow] {
    let rest = &rows[rows.partition_point(|scoped| scoped.row.addr < addr)..];
    &rest[..rest
        .iter()
        .take_while(|scoped| scoped.row.addr == addr)
        .count()]
}

/// The last row at an address is that of the instruction there. Rows of other lines before it
/// belong to the caller of whatever is entered at that address.
fn assign_by_address(rows: &mut [ScopedRow], scopes: &mut ScopeTree) {
    for scope in 1..scopes.all().len() {
        if let Some(entry) = &mut scopes[scope].entry {
            entry.view = rows_at(rows, entry.addr)
                .last()
                .map_or(0, |last| last.row.view);
        }
    }
    for index in 1..rows.len() {
        let ScopedRow { row, scope } = rows[index - 1];
        let next = rows[index].row;
        if row.addr == next.addr && row.line != next.line {
            let has_begun = |&scope: &usize| {
                scopes[scope]
                    .entry
                    .is_none_or(|entry| entry.addr != row.addr)
            };
            rows[index - 1].scope = scopes.chain(scope).find(has_begun).unwrap_or(OUTERMOST);
        }
    }
}

/// A function of the source, with its instances in one machine function.
struct DeclaredFunction {
    declared: NamedLine,
    instances: Vec<usize>,
    /// The last line that is known to be its.
    last_line: u32,
}

/// Assigns the rows of these files, which are known by `SourceFile::name_key`.
fn assign_by_source(rows: &mut [ScopedRow], scopes: &ScopeTree, files: &FxHashSet<u64>) {
    let mut functions = declared_functions(scopes, files);
    let mut entries = Vec::new();
    for (index, scope) in scopes.all().iter().enumerate() {
        if NamedLine::declaring(scope).is_some_and(|declared| files.contains(&declared.file)) {
            entries.extend(scope.entry.map(|entry| (entry, index)));
        }
    }
    entries.sort_unstable();

    // Rows that no instance of their function covers, each with the index of that function.
    let mut strays = Vec::new();
    for scoped in rows {
        let line = NamedLine::of(&scoped.row);
        if !files.contains(&line.file) {
            continue;
        }
        let after = functions.partition_point(|function| function.declared <= line);
        let Some(function) = functions[..after].last_mut() else {
            continue;
        };
        if line.line == 0 || function.declared.file != line.file {
            continue;
        }
        match active_instance(scopes, &entries, scoped, function.declared) {
            Some(scope) => {
                scoped.scope = scope;
                function.last_line = function.last_line.max(line.line);
            }
            None => strays.push((scoped, after - 1)),
        }
    }
    for (stray, index) in strays {
        let function = &functions[index];
        if stray.row.line <= function.last_line.saturating_add(STRAY_LINES) {
            let instances = function.instances.iter().copied();
            let nearest = instances.min_by_key(|&scope| distance(&scopes[scope], stray.row.addr));
            stray.scope = nearest.unwrap_or(OUTERMOST);
        }
    }
}

/// In the order of the source. Inlined lambdas are left out, as they lie within other functions.
fn declared_functions(scopes: &ScopeTree, files: &FxHashSet<u64>) -> Vec<DeclaredFunction> {
    let mut instances = Vec::new();
    for (index, scope) in scopes.all().iter().enumerate() {
        if let Some(declared) = NamedLine::declaring(scope)
            && files.contains(&declared.file)
            && (index == OUTERMOST || !scope.origin.is_nested())
        {
            instances.push((declared, index));
        }
    }
    instances.sort_unstable();
    let mut functions: Vec<DeclaredFunction> = Vec::new();
    for (declared, index) in instances {
        match functions.last_mut() {
            Some(function) if function.declared == declared => function.instances.push(index),
            _ => functions.push(DeclaredFunction {
                declared,
                instances: vec![index],
                last_line: declared.line,
            }),
        }
    }
    functions
}

/// The instance of the function that is `declared`, or of a lambda within it, that is under way at
/// a row: one just entered, one that covers the address, or one that covered the instruction before.
///
/// `entries` has the entry and the index of each scope that may be meant, in rising order.
fn active_instance(
    scopes: &ScopeTree,
    entries: &[(ViewAddr, usize)],
    &ScopedRow {
        row,
        scope: covering,
    }: &ScopedRow,
    declared: NamedLine,
) -> Option<usize> {
    let here = ViewAddr {
        addr: row.addr,
        view: row.view,
    };
    let entered = &entries[..entries.partition_point(|&(entry, _)| entry <= here)];
    let just_entered = entered
        .iter()
        .rev()
        .take_while(|(entry, _)| entry.addr == row.addr);
    let has_begun = |&scope: &usize| {
        scopes[scope]
            .entry
            .is_none_or(|entry| entry.addr != row.addr || entry.view <= row.view)
    };
    let covered = scopes.at(LinkAddr(row.addr.0.saturating_sub(1)));
    just_entered
        .map(|&(_, scope)| scope)
        .chain(scopes.chain(covering).filter(has_begun))
        .chain(scopes.chain(covered).filter(has_begun))
        .find(|&scope| {
            NamedLine::declaring(&scopes[scope]) == Some(declared)
                || is_lambda_around(scopes, scope, declared, row.line)
        })
}

/// Whether `scope` is a lambda that holds `line`, within the function that is `declared`.
fn is_lambda_around(scopes: &ScopeTree, scope: usize, declared: NamedLine, line: u32) -> bool {
    let Some(start) = NamedLine::declaring(&scopes[scope]) else {
        return false;
    };
    if start.file != declared.file || start < declared || !scopes[scope].origin.is_nested() {
        return false;
    }
    // A lambda ends before the line that uses it, unless it is written right there.
    let is_below_function = |&outer: &usize| NamedLine::declaring(&scopes[outer]) != Some(declared);
    let user = scopes.chain(scope).take_while(is_below_function).last();
    let end = match user.and_then(|user| scopes[user].call_line) {
        Some(used) if used > start.line => used,
        _ => u32::MAX,
    };
    (start.line..end).contains(&line)
}

/// How far an address lies from the nearest end of a scope's ranges, or from its entry.
fn distance(scope: &InlineScope, addr: LinkAddr) -> u64 {
    let edges = scope
        .ranges
        .iter()
        .flat_map(|range| [range.start, range.end]);
    edges
        .chain(scope.entry.map(|entry| entry.addr))
        .map(|edge| edge.0.abs_diff(addr.0))
        .min()
        .unwrap_or(u64::MAX)
}
