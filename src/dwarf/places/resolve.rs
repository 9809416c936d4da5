//! Answers a probe point with places.

use super::outline::Outline;
use super::select::Filter;
use super::standard::StandardLibrary;
use super::statements::Choice;
use crate::base::LinkAddr;
use crate::dwarf::elf::symbols::{Kind, RawSymbol};
use crate::dwarf::read::routine::Routine;
use crate::dwarf::{Detail, Error, Function, Module, Place, PlaceKind, SourceFile, Symbol};
use crate::matcher::{CodePoint, Glob, Lines, SourceSpec, Spec, Suffix};
use rustc_hash::FxHashMap;
use std::{cell::Cell, sync::Arc};

/// How many lines `.nearest` looks in each direction.
const NEAREST_REACH: u32 = 5;

/// A way to turn a function's rows into places: `Outline::statements`, or the cheaper `Outline::lines`.
type Placer = for<'m> fn(&Outline<'m>, &Choice) -> Vec<Place>;
const EXACT: Placer = |outline, choice| outline.statements(choice);
const ONE_A_LINE: Placer = |outline, choice| outline.lines(choice);

impl Module {
    /// Sorted by address and then in firing order. No match is an empty list; see `explain_no_match`.
    pub fn places(&self, point: &CodePoint) -> Result<Vec<Place>, Error> {
        let mut places = self.resolve(point, EXACT)?;
        places.sort_by_key(Place::firing_order);
        Ok(places)
    }

    /// Like `places`, for when only their names matter: a line has one place, whose address is not to be probed.
    pub fn named_places(&self, point: &CodePoint) -> Result<Vec<Place>, Error> {
        match point {
            CodePoint::Mark { provider, name } => {
                Ok(self.bare_mark_places(provider.as_ref(), name))
            }
            _ => self.resolve(point, ONE_A_LINE),
        }
    }

    /// Every statement in these files and functions (all, if empty), the standard library's aside unless named.
    pub fn statements(&self, files: &[Glob], functions: &[Glob]) -> Result<Vec<Place>, Error> {
        match self.debug() {
            Err(Error::NoDebugInfo { .. }) => return Ok(Vec::new()),
            Err(error) => return Err(error.clone()),
            Ok(_) => {}
        }
        let filter = Filter { functions, files };
        let standard = StandardLibrary::unless_named(self, filter);
        let mut places = self.visit_functions(filter, |outline, named| {
            let is_hidden = remembering(|file| standard.has(file));
            let is_allowed = remembering(|file| filter.allows_file(file));
            outline.statements(&Choice {
                is_hidden: &is_hidden,
                is_wanted: &|row, scope| named[scope] && is_allowed(row.file),
            })
        });
        places.sort_by_key(|place| place.addr);
        Ok(places)
    }

    /// The entry and the returns of a function found by `symbol_named`, without debug info.
    pub fn symbol_places(&self, symbol: &Symbol) -> Vec<Place> {
        let raw = RawSymbol {
            name: "",
            addr: symbol.addr,
            size: symbol.size,
            kind: Kind::Function,
            is_global: true,
        };
        let routine = Routine::of_symbol(self, &raw);
        let mut outline = Outline::new(self, None, &routine);
        outline.scopes[0].function = Function::named(symbol.name.clone(), symbol.addr);
        let mut places: Vec<Place> = outline
            .entry_place(0)
            .into_iter()
            .chain(outline.returns())
            .collect();
        places.sort_by_key(Place::firing_order);
        places
    }

    fn resolve(&self, point: &CodePoint, placer: Placer) -> Result<Vec<Place>, Error> {
        Ok(match point {
            CodePoint::Statement { spec: Spec::Address(addr), .. } => vec![self.statement_at(LinkAddr(*addr))?],
            CodePoint::Statement { spec: Spec::Source(spec @ SourceSpec { lines: Some(lines), .. }), nearest } => {
                if *nearest {
                    self.nearest_statements(spec, lines, placer)
                } else {
                    self.statements_on(spec, lines, placer)
                }
            }
            CodePoint::Statement { spec, .. } => self.visit_declared(spec, |outline, scopes| {
                let entries = outline.function_places(scopes, Suffix::None).into_iter();
                entries.map(|place| Place { kind: PlaceKind::Statement, ..place }).collect()
            }),
            CodePoint::Function { spec, suffix } => {
                self.visit_declared(spec, |outline, scopes| outline.function_places(scopes, *suffix))
            }
            CodePoint::Label { spec, label } => self.visit_declared(spec, |outline, scopes| {
                let is_named =
                    |place: &Place| matches!(place.detail.as_deref(), Some(Detail::Label(name)) if label.matches(name));
                outline
                    .labels()
                    .filter(|(place, scope)| scopes.contains(scope) && is_named(place))
                    .map(|(place, _)| place)
                    .collect()
            }),
            CodePoint::Callee { spec, callee, depth, suffix } => self.callee_places(spec, callee, *depth, *suffix),
            CodePoint::Mark { provider, name } => self.mark_places(provider.as_ref(), name),
            CodePoint::Plt { name, suffix: Suffix::Return } => self.plt_returns(name),
            CodePoint::Plt { name, .. } => self.plt_calls(name),
        })
    }

    /// Visits the functions that `spec` means, with those of their scopes whose name and declaring file match.
    pub fn visit_declared<T: Send>(
        &self,
        spec: &Spec,
        visit: impl Fn(&Outline, &[usize]) -> Vec<T> + Sync,
    ) -> Vec<T> {
        let spec = match spec {
            Spec::Address(addr) => {
                return self
                    .visit_function_at(LinkAddr(*addr), |outline| visit(outline, &[0]))
                    .unwrap_or_default();
            }
            Spec::Source(spec) => spec,
        };
        if !spec.function.is_literal() && spec.lines.as_ref().is_some_and(|lines| !lines.is_all()) {
            self.warn(
                "a line number does not narrow .function(); to probe a line, use .statement()",
            );
        }
        self.visit_functions(Filter::of(spec), |outline, named| {
            let scopes: Vec<usize> = (0..named.len())
                .filter(|&scope| named[scope] && outline.is_declared_in(scope, spec))
                .collect();
            if scopes.is_empty() {
                Vec::new()
            } else {
                visit(outline, &scopes)
            }
        })
    }

    fn statements_on(&self, spec: &SourceSpec, lines: &Lines, placer: Placer) -> Vec<Place> {
        self.statements_where(spec, placer, |_, line, function| {
            lines.contains(line, function.line)
        })
    }

    /// One place for each line of the functions and files of `spec`, whichever lines it asks for.
    pub fn all_lines(&self, spec: &SourceSpec) -> Vec<Place> {
        self.statements_where(spec, ONE_A_LINE, |_, _, _| true)
    }

    fn statements_where(
        &self,
        spec: &SourceSpec,
        placer: Placer,
        is_on: impl Fn(&SourceFile, u32, &Function) -> bool + Sync,
    ) -> Vec<Place> {
        let filter = Filter::of(spec);
        self.visit_functions(filter, |outline, named| {
            let is_allowed = remembering(|file| filter.allows_file(file));
            let is_wanted = |row: &crate::dwarf::read::lines::Row, scope: usize| {
                named[scope]
                    && is_on(row.file, row.line, &outline.scopes[scope].function)
                    && is_allowed(row.file)
            };
            placer(
                outline,
                &Choice {
                    is_hidden: &|_| false,
                    is_wanted: &is_wanted,
                },
            )
        })
    }

    /// Each single line that has no statement is replaced by the nearest that has; a tie goes to the later one.
    fn nearest_statements(&self, spec: &SourceSpec, lines: &Lines, placer: Placer) -> Vec<Place> {
        let mut nearest: FxHashMap<(u64, u32), u32> = FxHashMap::default();
        for place in self.all_lines(spec) {
            let (Some(file), Some(function)) = (&place.file, &place.function) else {
                continue;
            };
            let singles = lines
                .ranges(function.line)
                .filter(|range| range.start() == range.end())
                .map(|range| *range.start());
            for asked in singles.filter(|asked| asked.abs_diff(place.line) <= NEAREST_REACH) {
                let best = nearest.entry((file.key, asked)).or_insert(place.line);
                *best = std::cmp::min_by_key(*best, place.line, |&line| {
                    (asked.abs_diff(line), line < asked)
                });
            }
        }
        let asked_for: FxHashMap<(u64, u32), u32> = nearest
            .into_iter()
            .map(|((file, asked), found)| ((file, found), asked))
            .collect();
        let is_on = |file: &SourceFile, line, function: &Function| {
            lines.contains(line, function.line) || asked_for.contains_key(&(file.key, line))
        };
        let mut places = self.statements_where(spec, placer, is_on);
        for place in &mut places {
            let asked = place
                .file
                .as_ref()
                .and_then(|file| asked_for.get(&(file.key, place.line)));
            place.detail = Some(Arc::new(Detail::Nearest(
                asked.copied().unwrap_or(place.line),
            )));
        }
        places
    }

    fn statement_at(&self, addr: LinkAddr) -> Result<Place, Error> {
        let path = || self.path().to_owned();
        let place = self.visit_function_at(addr, |outline| {
            let around = outline
                .graph()
                .instructions
                .iter()
                .find(|instruction| (instruction.addr..instruction.end()).contains(&addr))?;
            Some(match around.addr == addr {
                true => {
                    Ok(outline.place_within(addr, PlaceKind::Statement, outline.scope_at(addr)))
                }
                false => Err(Error::MidInstruction {
                    path: path(),
                    addr: addr.0,
                    start: around.addr.0,
                    end: around.end().0,
                }),
            })
        });
        place.flatten().unwrap_or_else(|| {
            Err(Error::NoCode {
                path: path(),
                addr: addr.0,
            })
        })
    }
}

impl Outline<'_> {
    pub fn is_declared_in(&self, scope: usize, spec: &SourceSpec) -> bool {
        let declared = self.scopes[scope]
            .declaration
            .file
            .or_else(|| Some(self.rows.first()?.0.file));
        spec.file
            .as_ref()
            .is_none_or(|pattern| declared.is_some_and(|file| file.matches(pattern)))
    }

    pub fn function_places(&self, scopes: &[usize], suffix: Suffix) -> Vec<Place> {
        let aliases = self.module.aliases(self.routine.entry);
        // gcc's `f.part.0` is the second half of a call that has been counted already.
        let is_whole = !aliases.iter().any(|symbol| symbol.name.contains(".part."));
        let is_wanted = |&&scope: &&usize| match (suffix, scope) {
            (Suffix::Exported, 0) => is_whole && aliases.iter().any(|symbol| symbol.is_global),
            (Suffix::None | Suffix::Call | Suffix::Return, 0) => is_whole,
            (Suffix::None | Suffix::Inline, 1..) => true,
            _ => false,
        };
        let mut wanted = scopes.iter().filter(is_wanted);
        match suffix {
            Suffix::Return => wanted.next().map(|_| self.returns()).unwrap_or_default(),
            _ => wanted
                .filter_map(|&scope| self.entry_place(scope))
                .collect(),
        }
    }
}

/// Rows come in long runs from one file, so the last answer is kept.
fn remembering(judge: impl Fn(&SourceFile) -> bool) -> impl Fn(&SourceFile) -> bool {
    let last = Cell::new(None);
    move |file| {
        let verdict = last
            .get()
            .filter(|&(key, _)| key == file.key)
            .map_or_else(|| judge(file), |(_, verdict)| verdict);
        last.set(Some((file.key, verdict)));
        verdict
    }
}
