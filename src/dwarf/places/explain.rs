//! Why a probe point matches nothing: the point is loosened part by part, until something does.

use super::filter::SourceFilter;
use super::folding::folded_by_rows;
use super::place::Place;
use super::resolver::Resolver;
use super::select::FunctionSelector;
use crate::dwarf::elf::binary::ElfBinary;
use crate::dwarf::elf::demangle::{demangle, symbol_matches, without_clone_suffix};
use crate::dwarf::elf::marks::marks;
use crate::dwarf::elf::symbols::SymbolKind;
use crate::dwarf::error::Error;
use crate::dwarf::find::source_file::SourceFile;
use crate::dwarf::read::info::{CodeUnit, DebugInfo, LazyDebugInfo};
use crate::matcher::{CodePoint, Glob, Lines, SourceSpec, Spec, Suffix, nearest_names};
use std::collections::BTreeSet;
use std::path::PathBuf;

/// Where no name is near, up to this many are listed anyway, which still fit on a few lines.
const MAX_LISTED: usize = 12;

/// Why `point` matches nothing, with the nearest names or lines, or the package to install.
pub fn explain_no_match(binary: &ElfBinary, debug: &LazyDebugInfo, point: &CodePoint) -> Error {
    let explainer = NoMatchExplainer {
        binary,
        debug,
        resolver: Resolver::new(binary, debug),
    };
    match point {
        CodePoint::Mark { provider, name } => explainer.explain_mark(provider.as_ref(), name),
        CodePoint::Plt { name, .. } => explainer.explain_plt(name),
        CodePoint::Statement { spec, .. }
        | CodePoint::Function { spec, .. }
        | CodePoint::Label { spec, .. }
        | CodePoint::Callee { spec, .. } => match spec {
            Spec::Address(addr) => Error::NoCode {
                path: explainer.path(),
                addr: *addr,
            },
            Spec::Source(spec) => match explainer.check_spec(point, spec) {
                Ok(()) => explainer.explain_suffix(point, spec),
                Err(error) => error,
            },
        },
    }
}

struct NoMatchExplainer<'m> {
    binary: &'m ElfBinary,
    debug: &'m LazyDebugInfo,
    resolver: Resolver<'m>,
}

impl NoMatchExplainer<'_> {
    /// `Ok` if the functions, the file and the lines are all there.
    fn check_spec(&self, point: &CodePoint, spec: &SourceSpec) -> Result<(), Error> {
        let homes = self.declaring_files(&spec.function)?;
        if let Err(error) = self.debug.get() {
            let needs_debug_info = spec.file.is_some()
                || matches!(
                    point,
                    CodePoint::Label { .. }
                        | CodePoint::Function {
                            suffix: Suffix::Inline,
                            ..
                        }
                );
            let is_stripped = self.binary.elf().parsed().elf_symbol_table().is_empty();
            if needs_debug_info || homes.is_empty() && is_stripped {
                return Err(error.clone());
            }
        }
        if homes.is_empty() {
            return Err(self.explain_function(&spec.function));
        }
        let Some(file) = &spec.file else {
            return Ok(());
        };
        let homes: Vec<&SourceFile> = homes.into_iter().flatten().collect();
        if homes.is_empty() {
            return Err(self.not_applicable(
                &spec.function,
                "has a symbol but no debug info; rebuild its file with -g, \
                 or probe it as .function(\"NAME\")",
            ));
        }
        let places = self.resolver.all_lines(spec)?;
        if places.is_empty() {
            return Err(self.explain_file(&spec.function, file, &homes));
        }
        if let CodePoint::Statement { .. } = point
            && let Some(asked) = &spec.lines
            && let Some(error) = self.explain_lines(&spec.function, file, asked, &places)
        {
            return Err(error);
        }
        Ok(())
    }

    /// For each function that matches, in any file, the file that declares it if that is known.
    fn declaring_files(&self, function: &Glob) -> Result<Vec<Option<&'static SourceFile>>, Error> {
        let anywhere = SourceFilter {
            functions: std::slice::from_ref(function),
            files: &[],
        };
        FunctionSelector::new(self.binary, self.debug).visit_matching(anywhere, |outline, named| {
            let scopes = (0..named.len()).filter(|&scope| named[scope]);
            scopes
                .map(|scope| outline.declaring_file(scope).map(|file| &**file))
                .collect()
        })
    }

    /// The function is declared in `homes`, and has no code in `file`.
    fn explain_file(&self, function: &Glob, file: &Glob, homes: &[&SourceFile]) -> Error {
        let known = self
            .debug
            .get()
            .into_iter()
            .flat_map(DebugInfo::source_files);
        let paths: BTreeSet<String> = known.map(|known| known.path.clone()).collect();
        if !paths.iter().any(|path| file.matches_path(path))
            && !homes.iter().any(|home| home.matches(file))
        {
            return self.no_name("source file", file, paths);
        }
        let files: BTreeSet<String> = homes.iter().map(|home| home.path.clone()).collect();
        Error::OtherFile {
            path: self.path(),
            function: function.to_string(),
            file: file.to_string(),
            files: files.into_iter().take(MAX_LISTED).collect(),
        }
    }

    /// The function has the lines of `places` in the file, but not those that were asked for.
    fn explain_lines(
        &self,
        function: &Glob,
        file: &Glob,
        asked: &Lines,
        places: &[Place],
    ) -> Option<Error> {
        let range = asked
            .ranges(places.first()?.function.as_ref()?.line)
            .next()?;
        let lines = places.iter().map(|place| place.line);
        let before = lines.clone().filter(|line| line < range.start()).max();
        let after = lines.filter(|line| line > range.end()).min();
        Some(Error::NoLine {
            path: self.path(),
            function: function.to_string(),
            file: file.to_string(),
            line: *range.start(),
            near: before.into_iter().chain(after).collect(),
        })
    }

    /// No function has the name.
    fn explain_function(&self, pattern: &Glob) -> Error {
        let symbols = self.binary.symbols();
        let is_named = |name| !pattern.matches_all() && symbol_matches(name, pattern);
        if symbols
            .raw()
            .iter()
            .any(|symbol| symbol.kind == SymbolKind::Indirect && is_named(symbol.name))
        {
            return self.not_applicable(
                pattern,
                "is an ifunc whose choices could not be found; \
                 probe the implementation by its own name",
            );
        }
        if self.binary.stubs().iter().any(|stub| is_named(stub.symbol)) {
            return self.not_applicable(
                pattern,
                "is only called there, and defined in a library; add .library(\"*\"), \
                 or probe the calls with .plt()",
            );
        }
        let mut names: Vec<&str> = Vec::new();
        if let Ok(debug) = self.debug.get() {
            if let Some(survivor) = folded_into(debug, pattern) {
                return Error::Folded {
                    path: self.path(),
                    function: pattern.to_string(),
                    survivor,
                };
            }
            names.extend(debug.map_units(function_names).into_iter().flatten());
        }
        for symbol in symbols.demangled_by(|| symbols.demangle_all()) {
            if symbol.is_function {
                names.push(without_clone_suffix(&symbol.name));
            }
        }
        self.no_name("function", pattern, names.into_iter().map(str::to_owned))
    }

    /// The function is there, but not what follows it in the point.
    fn explain_suffix(&self, point: &CodePoint, source: &SourceSpec) -> Error {
        let spec = || Spec::Source(source.clone());
        let find = |point| self.resolver.places(&point).unwrap_or_default();
        let has = |suffix| {
            !find(CodePoint::Function {
                spec: spec(),
                suffix,
            })
            .is_empty()
        };
        let suffix = match point {
            CodePoint::Label { label, .. } => {
                let all = find(CodePoint::Label {
                    spec: spec(),
                    label: Glob::new("*"),
                });
                let names = all.iter().filter_map(Place::label).map(str::to_owned);
                return self.no_name("label of that function", label, names);
            }
            CodePoint::Callee { callee, depth, .. } => {
                let any = SourceSpec {
                    function: Glob::new("*"),
                    file: None,
                    lines: None,
                };
                let all = find(CodePoint::Callee {
                    spec: spec(),
                    callee: any,
                    depth: *depth,
                    suffix: Suffix::None,
                });
                let names = all
                    .iter()
                    .filter_map(|place| Some(place.function.as_ref()?.name.clone()));
                return self.no_name("direct callee of that function", &callee.function, names);
            }
            CodePoint::Function { suffix, .. } => *suffix,
            _ => Suffix::None,
        };
        let reason = match suffix {
            Suffix::Inline => "is not inlined anywhere; use .call",
            _ if !has(Suffix::Call) && has(Suffix::Inline) => {
                "exists only inlined, so it has no call or return; use .inline or .statement()"
            }
            Suffix::Exported => "is not exported; use .call",
            Suffix::Return => "never returns; use .call",
            Suffix::None | Suffix::Call => "has no entry left after optimisation; use .statement()",
        };
        self.not_applicable(&source.function, reason)
    }

    fn explain_mark(&self, provider: Option<&Glob>, name: &Glob) -> Error {
        let marks = marks(self.binary);
        if marks.is_empty() {
            return Error::Lacks {
                path: self.path(),
                what: "static probes",
                advice: "; they come from the macros of <sys/sdt.h>",
            };
        }
        if let Some(pattern) = provider
            && !marks.iter().any(|mark| pattern.matches(&mark.provider))
        {
            return self.no_name(
                "provider",
                pattern,
                marks.into_iter().map(|mark| mark.provider),
            );
        }
        self.no_name("mark", name, marks.into_iter().map(|mark| mark.name))
    }

    fn explain_plt(&self, name: &Glob) -> Error {
        let stubs = self.binary.stubs();
        if stubs.is_empty() {
            return Error::Lacks {
                path: self.path(),
                what: "PLT entries",
                advice: "; it is static or was built with -fno-plt, \
                         so probe .function() in its libraries",
            };
        }
        self.no_name(
            "PLT entry",
            name,
            stubs.iter().map(|stub| demangle(stub.symbol)),
        )
    }

    fn no_name(
        &self,
        what: &'static str,
        pattern: &Glob,
        names: impl IntoIterator<Item = String>,
    ) -> Error {
        let names: BTreeSet<String> = names.into_iter().collect();
        let mut near = nearest_names(pattern.as_str(), &names);
        if near.is_empty() && names.len() <= MAX_LISTED {
            near.extend(names);
        }
        Error::NoName {
            path: self.path(),
            what,
            pattern: pattern.to_string(),
            near,
        }
    }

    fn not_applicable(&self, function: &Glob, reason: &'static str) -> Error {
        Error::NotApplicable {
            path: self.path(),
            function: function.to_string(),
            reason,
        }
    }

    fn path(&self) -> PathBuf {
        self.binary.path().into()
    }
}

/// The names of a unit's functions, inlined ones included.
fn function_names(code: CodeUnit<'_>) -> BTreeSet<&str> {
    let instances = code
        .routines()
        .all
        .iter()
        .flat_map(|routine| routine.instances());
    instances
        .map(|instance| instance.origin.name().full.as_str())
        .collect()
}

/// The name of the function into which one that matches was folded.
fn folded_into(debug: &DebugInfo, pattern: &Glob) -> Option<String> {
    debug.prepare_lookups();
    let mut folded = debug
        .map_units(|code| folded_by_rows(debug, code))
        .into_iter()
        .flatten();
    let wanted = folded.find(|one| one.origin.matches(std::slice::from_ref(pattern)))?;
    Some(wanted.survivor.origin.name().full.clone())
}
