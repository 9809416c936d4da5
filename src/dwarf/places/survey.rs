//! Finds the sites of all statements of a module, and leaves their places for later.
//!
//! A large program has a million places, each with the names of its functions, and a run reaches one
//! in a hundred. To arm a module takes only addresses. So each unit is read in turn, the addresses
//! are noted, and the rest is freed. The places of a function are made when one of its sites is first
//! asked about, by the same steps, so they are at just those addresses.

use super::filter::{SourceFilter, remembered};
use super::folding::warn_of_folding;
use super::outline::Outline;
use super::place::Place;
use super::select::require_memory_to_probe;
use super::standard::{StandardLibrary, go_root};
use super::statements::{StatementChoice, firing_rows, statement_places};
use crate::base::LinkAddr;
use crate::dwarf::cache::release_pages;
use crate::dwarf::elf::binary::ElfBinary;
use crate::dwarf::error::Error;
use crate::dwarf::find::source_file::SourceFile;
use crate::dwarf::read::info::{CodeUnit, DebugInfo};
use crate::dwarf::read::lines::LineRow;
use crate::dwarf::read::routine::Routine;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

/// Where the statements of a module are, but for those of the standard library. It is plain data,
/// so the cache can keep it.
#[derive(Default, Serialize, Deserialize)]
pub struct StatementSurvey {
    /// Those that have statements.
    pub functions: Vec<SurveyedFunction>,
    /// The files of the statements.
    pub(in crate::dwarf) files: Vec<SourceFile>,
    go_root: Option<String>,
    /// How many bytes of code the module's functions have.
    code_size: u64,
}

#[derive(Serialize, Deserialize)]
pub struct SurveyedFunction {
    pub entry: LinkAddr,
    /// The addresses of its places, in rising order.
    pub statements: Vec<LinkAddr>,
    /// The addresses that the guards of those name, in rising order.
    pub guards: Vec<LinkAddr>,
    /// The position of its unit, and its own among the routines of that.
    unit: usize,
    routine: usize,
}

/// A unit, and the positions of those of its routines that no unit before it has.
struct OwnRoutines<'m> {
    code: CodeUnit<'m>,
    positions: Vec<usize>,
}

#[derive(Default)]
struct UnitSurvey {
    functions: Vec<SurveyedFunction>,
    files: FxHashMap<u64, &'static SourceFile>,
}

impl StatementSurvey {
    /// This fails only for lack of memory.
    pub(in crate::dwarf) fn of(
        binary: &ElfBinary,
        debug: &DebugInfo,
    ) -> Result<StatementSurvey, Error> {
        // What is known of a function depends on whether the symbols have been read.
        binary.symbols();
        let may_keep = |survey: &Option<_>| survey.is_some() && !debug.is_split();
        let survey = debug.cached(
            "statements",
            || StatementSurvey::read(binary, debug),
            may_keep,
        );
        let survey = survey.ok_or_else(|| Error::OutOfMemory {
            path: binary.path().into(),
        })?;
        require_memory_to_probe(binary, survey.code_size)?;
        Ok(survey)
    }

    /// `None` if there is not enough memory.
    fn read(binary: &ElfBinary, debug: &DebugInfo) -> Option<StatementSurvey> {
        let mut survey = StatementSurvey {
            go_root: go_root(binary, debug),
            ..StatementSurvey::default()
        };
        let mut units = Vec::new();
        // Each unit that uses a template can describe the one copy that the linker kept.
        let mut entries = FxHashSet::default();
        for (code, routines) in debug.map_units(|code| (code, code.routines())) {
            let mut positions = Vec::new();
            for (position, routine) in routines.all.iter().enumerate() {
                if entries.insert(routine.entry) {
                    positions.push(position);
                    survey.code_size += routine.code_size();
                }
            }
            units.push(OwnRoutines { code, positions });
        }
        require_memory_to_probe(binary, survey.code_size).ok()?;

        let by_unit = debug.spread(&units, |own| {
            own.code
                .without_keeping(|code| survey.read_unit(binary, code, &own.positions))
        });
        let mut probed = Vec::new();
        let mut files = FxHashMap::default();
        for (own, found) in units.iter().zip(by_unit) {
            for function in found.functions {
                probed.push(&own.code.routines().all[function.routine]);
                survey.functions.push(function);
            }
            files.extend(found.files);
        }
        survey.files = files.into_values().cloned().collect();
        tracing::debug!(module = ?binary.path(), functions = probed.len(), "surveyed the statements");

        let everything = SourceFilter {
            functions: &[],
            files: &[],
        };
        let units: Vec<CodeUnit> = units.iter().map(|own| own.code).collect();
        warn_of_folding(binary, debug, everything, &units, &probed);
        Some(survey)
    }

    fn read_unit(&self, binary: &ElfBinary, code: CodeUnit, positions: &[usize]) -> UnitSurvey {
        let is_hidden = self.hidden_files();
        let mut found = UnitSurvey::default();
        for &position in positions {
            release_pages();
            let routine = &code.routines().all[position];
            let mut function = SurveyedFunction {
                entry: routine.entry,
                statements: Vec::new(),
                guards: Vec::new(),
                unit: code.unit.position,
                routine: position,
            };
            for firing in visit_statements(binary, code, routine, &is_hidden, firing_rows) {
                function.statements.push(firing.row.addr);
                found.files.insert(firing.row.file.key, firing.row.file);
                if let Some(guard) = firing.guard {
                    function.guards.extend(&guard.quiet_after);
                    function.guards.extend(&guard.fires_after);
                }
            }
            for addresses in [&mut function.statements, &mut function.guards] {
                addresses.sort_unstable();
                addresses.dedup();
            }
            if !function.statements.is_empty() {
                found.functions.push(function);
            }
        }
        found
    }

    /// The places of one of its functions, by address.
    pub(in crate::dwarf) fn places(
        &self,
        binary: &ElfBinary,
        debug: &DebugInfo,
        function: &SurveyedFunction,
    ) -> Vec<Place> {
        release_pages();
        let read = || {
            let code = debug.code_unit(function.unit)?;
            let routine = code.routines().all.get(function.routine)?;
            Some(visit_statements(
                binary,
                code,
                routine,
                &self.hidden_files(),
                statement_places,
            ))
        };
        // The survey has given these warnings already.
        let (places, _) = binary.warnings().intercept(read);
        let mut places = places.unwrap_or_default();
        places.sort_by_key(|place| place.addr);
        places
    }

    fn hidden_files(&self) -> impl Fn(&SourceFile) -> bool + use<> {
        let standard = StandardLibrary::unnamed(self.go_root.clone());
        remembered(move |file| standard.hides(file))
    }
}

/// What `visit` makes of all the statements of a function that are not hidden.
fn visit_statements<T>(
    binary: &ElfBinary,
    code: CodeUnit,
    routine: &Routine,
    is_hidden: &dyn Fn(&SourceFile) -> bool,
    visit: fn(&Outline, &StatementChoice) -> Vec<T>,
) -> Vec<T> {
    let is_visible = |row: &LineRow| row.is_statement && !is_hidden(row.file);
    // Many functions are all the standard library's, and their entries need not be read.
    let mut rows = routine
        .parts
        .iter()
        .flat_map(|part| code.lines().rows_in(part))
        .flatten();
    if !rows.any(is_visible) {
        return Vec::new();
    }
    let choice = StatementChoice {
        is_hidden,
        is_wanted: &|_| true,
    };
    visit(
        &Outline::for_rows(binary, Some(code), routine, is_visible),
        &choice,
    )
}
