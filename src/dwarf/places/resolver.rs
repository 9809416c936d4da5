//! Answers a probe point with places.

use super::callees::CalleeSearch;
use super::entries::{call_place, function_places, label_places};
use super::exits::{TailCallRoute, return_places, tail_callee};
use super::filter::{SourceFilter, remembered};
use super::outline::Outline;
use super::place::{Detail, Function, Place, PlaceKind};
use super::row_scopes::ScopedRow;
use super::scope_tree::OUTERMOST;
use super::select::FunctionSelector;
use super::standard::StandardLibrary;
use super::statements::{StatementChoice, line_places, statement_places};
use super::stubs::{plt_calls, plt_returns};
use crate::base::LinkAddr;
use crate::dwarf::elf::binary::ElfBinary;
use crate::dwarf::elf::marks::marks;
use crate::dwarf::elf::symbols::{RawSymbol, Symbol};
use crate::dwarf::error::Error;
use crate::dwarf::read::declaration::Declaration;
use crate::dwarf::read::info::LazyDebugInfo;
use crate::dwarf::read::routine::Routine;
use crate::matcher::{CodePoint, Glob, Lines, SourceSpec, Spec, Suffix};
use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::Arc;

/// How many lines `.nearest` looks in each direction. Further off, a line is about something else.
const NEAREST_REACH: u32 = 5;

/// What places are wanted for.
#[derive(Clone, Copy, PartialEq)]
enum PlaceUse {
    Probing,
    /// Only their names matter, which is cheaper: a line has one place, whose address is not to be
    /// probed, and a mark needs no debug info.
    Naming,
}

/// A line of the source. Its file is known by `SourceFile::key`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct KeyedLine {
    file: u64,
    line: u32,
}

/// Finds places in one module. It keeps nothing, so one is made for each question.
#[derive(Clone, Copy)]
pub struct Resolver<'m> {
    binary: &'m ElfBinary,
    debug: &'m LazyDebugInfo,
    functions: FunctionSelector<'m>,
}

impl<'m> Resolver<'m> {
    pub fn new(binary: &'m ElfBinary, debug: &'m LazyDebugInfo) -> Resolver<'m> {
        Resolver {
            binary,
            debug,
            functions: FunctionSelector::new(binary, debug),
        }
    }

    /// The places of a point, in firing order.
    pub fn places(&self, point: &CodePoint) -> Result<Vec<Place>, Error> {
        let mut places = self.resolve(point, PlaceUse::Probing)?;
        places.sort_by_key(Place::firing_order);
        Ok(places)
    }

    /// Like `places`, for when only their names matter. Their addresses are not to be probed.
    pub fn named_places(&self, point: &CodePoint) -> Result<Vec<Place>, Error> {
        self.resolve(point, PlaceUse::Naming)
    }

    /// Every statement that the filter allows, by address. Those of the standard library are left
    /// out unless the filter names it.
    pub fn statements(&self, filter: SourceFilter) -> Result<Vec<Place>, Error> {
        let debug = match self.debug.get() {
            Ok(debug) => debug,
            Err(Error::NoDebugInfo { .. }) => return Ok(Vec::new()),
            Err(error) => return Err(error.clone()),
        };
        let standard = StandardLibrary::unless_named(self.binary, debug, filter);
        let mut places = self.functions.visit_matching(filter, |outline, named| {
            let is_allowed = remembered(|file| filter.allows_file(file));
            let choice = StatementChoice {
                is_hidden: &remembered(|file| standard.hides(file)),
                is_wanted: &|scoped| named[scoped.scope] && is_allowed(scoped.row.file),
            };
            statement_places(outline, &choice)
        })?;
        places.sort_by_key(|place| place.addr);
        Ok(places)
    }

    /// One place for each line of the functions and files of `spec`, whichever lines it asks for.
    pub fn all_lines(&self, spec: &SourceSpec) -> Result<Vec<Place>, Error> {
        self.statements_where(spec, PlaceUse::Naming, |_, _| true)
    }

    /// The entry and the returns of a function, in firing order, without reading debug info.
    pub fn symbol_places(&self, symbol: &Symbol) -> Vec<Place> {
        let code = symbol.addr..LinkAddr(symbol.addr.0.saturating_add(symbol.size));
        let routine = Routine::of_symbol(self.binary, &RawSymbol::unnamed(code));
        let mut outline = Outline::new(self.binary, None, &routine);
        outline.scopes[OUTERMOST].function =
            Function::named(symbol.name.clone(), symbol.addr).into();
        let mut places = vec![call_place(&outline)];
        places.extend(return_places(&outline));
        places.sort_by_key(Place::firing_order);
        places
    }

    /// Follows the call that leaves at `tail_call` through the function jumped to, and those that it
    /// jumps to in turn. `None` if the jump is indirect or into another module.
    pub fn tail_call_route(&self, tail_call: &Place) -> Option<TailCallRoute> {
        let mut targets = vec![self.tail_call_target(tail_call)?];
        let mut visited = FxHashSet::default();
        let mut route = TailCallRoute::default();
        while let Some(target) = targets.pop() {
            if !visited.insert(target) {
                continue;
            }
            let exits = self.functions.visit_at(target, |outline| {
                let arrival = outline.place_within(target, PlaceKind::Call, OUTERMOST);
                route.waypoints.push(arrival);
                return_places(outline)
            });
            for exit in exits.unwrap_or_default() {
                if let Some(next) = self.tail_call_target(&exit) {
                    targets.push(next);
                    route.waypoints.push(exit);
                } else {
                    route.ends.push(exit);
                }
            }
        }
        // Two jumps may lead into one function.
        route.ends.sort_by_key(|place| place.addr);
        route.ends.dedup_by_key(|place| place.addr);
        Some(route)
    }

    fn tail_call_target(&self, exit: &Place) -> Option<LinkAddr> {
        let target = tail_callee(self.binary, exit.addr)?;
        self.functions.visit_at(target, |_| target)
    }

    fn resolve(&self, point: &CodePoint, purpose: PlaceUse) -> Result<Vec<Place>, Error> {
        let functions = self.functions;
        match point {
            CodePoint::Statement { spec, nearest } => {
                self.resolve_statement(spec, *nearest, purpose)
            }
            CodePoint::Function { spec, suffix } => functions
                .visit_declared(spec, |outline, scopes| {
                    function_places(outline, scopes, *suffix)
                }),
            CodePoint::Label { spec, label } => functions
                .visit_declared(spec, |outline, scopes| label_places(outline, scopes, label)),
            CodePoint::Callee {
                spec,
                callee,
                depth,
                suffix,
            } => {
                let search = CalleeSearch {
                    binary: self.binary,
                    functions,
                    callee,
                    suffix: *suffix,
                };
                search.run(spec, *depth)
            }
            CodePoint::Mark { provider, name } => {
                Ok(self.mark_places(provider.as_ref(), name, purpose))
            }
            CodePoint::Plt {
                name,
                suffix: Suffix::Return,
            } => Ok(plt_returns(self.binary, self.debug, name)),
            CodePoint::Plt { name, .. } => Ok(plt_calls(self.binary, name)),
        }
    }

    fn resolve_statement(
        &self,
        spec: &Spec,
        nearest: bool,
        purpose: PlaceUse,
    ) -> Result<Vec<Place>, Error> {
        let source = match spec {
            Spec::Address(addr) => return Ok(vec![self.statement_at(LinkAddr(*addr))?]),
            Spec::Source(source) => source,
        };
        match &source.lines {
            Some(lines) if nearest => self.nearest_statements(source, lines, purpose),
            Some(lines) => self.statements_where(source, purpose, |at, function| {
                lines.contains(at.line, function.line)
            }),
            // Without lines it means where the function is entered.
            None => self.functions.visit_declared(spec, |outline, scopes| {
                let mut places = function_places(outline, scopes, Suffix::None);
                for place in &mut places {
                    place.kind = PlaceKind::Statement;
                }
                places
            }),
        }
    }

    /// The statements of the functions and files of `spec` whose lines pass a test.
    fn statements_where(
        &self,
        spec: &SourceSpec,
        purpose: PlaceUse,
        is_wanted_line: impl Fn(KeyedLine, &Declaration) -> bool + Sync,
    ) -> Result<Vec<Place>, Error> {
        let filter = SourceFilter::of(spec);
        self.functions.visit_matching(filter, |outline, named| {
            let is_allowed = remembered(|file| filter.allows_file(file));
            let is_wanted = |&ScopedRow { ref row, scope }: &ScopedRow| {
                let line = KeyedLine {
                    file: row.file.key,
                    line: row.line,
                };
                named[scope]
                    && is_wanted_line(line, outline.scopes[scope].origin.declaration())
                    && is_allowed(row.file)
            };
            let choice = StatementChoice {
                is_hidden: &|_| false,
                is_wanted: &is_wanted,
            };
            match purpose {
                PlaceUse::Probing => statement_places(outline, &choice),
                PlaceUse::Naming => line_places(outline, &choice),
            }
        })
    }

    /// Each single line that has no statement is replaced by the nearest that has. A tie goes to
    /// the later one.
    fn nearest_statements(
        &self,
        spec: &SourceSpec,
        lines: &Lines,
        purpose: PlaceUse,
    ) -> Result<Vec<Place>, Error> {
        let mut nearest: FxHashMap<KeyedLine, u32> = FxHashMap::default();
        for place in self.all_lines(spec)? {
            let (Some(file), Some(function)) = (&place.file, &place.function) else {
                continue;
            };
            for range in lines.ranges(function.line) {
                let asked = *range.start();
                if asked != *range.end() || asked.abs_diff(place.line) > NEAREST_REACH {
                    continue;
                }
                let remoteness = |line: u32| (asked.abs_diff(line), line < asked);
                let best = nearest
                    .entry(KeyedLine {
                        file: file.key,
                        line: asked,
                    })
                    .or_insert(place.line);
                if remoteness(place.line) < remoteness(*best) {
                    *best = place.line;
                }
            }
        }
        let mut asked_for: FxHashMap<KeyedLine, u32> = FxHashMap::default();
        for (asked, line) in nearest {
            asked_for.insert(
                KeyedLine {
                    file: asked.file,
                    line,
                },
                asked.line,
            );
        }
        let mut places = self.statements_where(spec, purpose, |at, function| {
            lines.contains(at.line, function.line) || asked_for.contains_key(&at)
        })?;
        for place in &mut places {
            let found = place.file.as_ref().map(|file| KeyedLine {
                file: file.key,
                line: place.line,
            });
            let asked = found.and_then(|found| asked_for.get(&found).copied());
            place.detail = Some(Arc::new(Detail::Nearest(asked.unwrap_or(place.line))));
        }
        Ok(places)
    }

    fn statement_at(&self, addr: LinkAddr) -> Result<Place, Error> {
        let path = || self.binary.path().to_owned();
        let no_code = || Error::NoCode {
            path: path(),
            addr: addr.0,
        };
        let place = self.functions.visit_at(addr, |outline| {
            let mut instructions = outline.graph().instructions.iter();
            let around = instructions
                .find(|one| (one.addr..one.end()).contains(&addr))
                .ok_or_else(no_code)?;
            if around.addr != addr {
                return Err(Error::MidInstruction {
                    path: path(),
                    addr: addr.0,
                    start: around.addr.0,
                    end: around.end().0,
                });
            }
            Ok(outline.innermost_place(addr, PlaceKind::Statement))
        });
        place.ok_or_else(no_code)?
    }

    fn mark_places(&self, provider: Option<&Glob>, name: &Glob, purpose: PlaceUse) -> Vec<Place> {
        let mut places = Vec::new();
        for mark in marks(self.binary) {
            if !name.matches(&mark.name)
                || provider.is_some_and(|pattern| !pattern.matches(&mark.provider))
            {
                continue;
            }
            let mut place = Place::bare(mark.addr, PlaceKind::Mark(Arc::new(mark)), None);
            place.view = Place::AFTER_ALL_ROWS;
            if purpose == PlaceUse::Probing {
                self.functions.visit_at(place.addr, |outline| {
                    place = outline.innermost_place(place.addr, place.kind.clone());
                });
            }
            places.push(place);
        }
        places
    }
}
