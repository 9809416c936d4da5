//! Why a probe point matches nothing: the point is loosened part by part, until something does.

use super::select::Filter;
use crate::dwarf::elf::symbols::Kind;
use crate::dwarf::read::naming;
use crate::dwarf::{Detail, Error, Module, Place};
use crate::matcher::{CodePoint, Glob, SourceSpec, Spec, Suffix, nearest_names};
use std::collections::BTreeSet;

/// Where nothing is near, up to this many names are listed anyway.
const FEW: usize = 12;

impl Module {
    /// Why `point` matches nothing here, with the nearest names or lines, or the package to install.
    pub fn explain_no_match(&self, point: &CodePoint) -> Error {
        let path = self.path().to_owned();
        match (point, point.spec()) {
            (_, Some(Spec::Address(addr))) => Error::NoCode { path, addr: *addr },
            (_, Some(Spec::Source(spec))) => self
                .explain_spec(point, spec)
                .unwrap_or_else(|| self.explain_suffix(point, spec)),
            (CodePoint::Mark { provider, name }, _) => self.explain_mark(provider.as_ref(), name),
            (CodePoint::Plt { name, .. }, _) if !self.stubs().is_empty() => self.no_name(
                "PLT entry",
                name,
                self.stubs()
                    .iter()
                    .map(|stub| naming::demangle(stub.symbol)),
            ),
            _ => Error::Lacks {
                path,
                what: "PLT entries",
                advice: "; it is static or was built with -fno-plt, so probe .function() in its libraries",
            },
        }
    }

    /// `None` if the functions, file and lines are all there.
    fn explain_spec(&self, point: &CodePoint, spec: &SourceSpec) -> Option<Error> {
        let everywhere = Filter {
            files: &[],
            ..Filter::of(spec)
        };
        let homes = self.visit_functions(everywhere, |outline, named| {
            let scopes = outline
                .scopes
                .iter()
                .zip(named)
                .filter(|(_, is_named)| **is_named);
            scopes
                .map(|(scope, _)| {
                    scope
                        .declaration
                        .file
                        .or(outline.rows.first().map(|(row, _)| row.file))
                })
                .collect()
        });
        let needs_lines = spec.file.is_some()
            || matches!(
                point,
                CodePoint::Label { .. }
                    | CodePoint::Function {
                        suffix: Suffix::Inline,
                        ..
                    }
            );
        if let Err(error) = self.require_lines()
            && (needs_lines || homes.is_empty() && self.elf().elf_symbol_table().is_empty())
        {
            return Some(error);
        }
        if homes.is_empty() {
            return Some(self.explain_function(&spec.function));
        }
        let (file, function) = (spec.file.as_ref()?, spec.function.to_string());
        if homes.iter().all(Option::is_none) {
            return Some(self.not_applicable(
                &spec.function,
                "has a symbol but no debug info; rebuild its file with -g, or probe it as .function(\"NAME\")",
            ));
        }
        let lines = self.all_lines(spec);
        if lines.is_empty() {
            let files = self.source_paths();
            if !files.iter().any(|path| file.matches_path(path))
                && !homes.iter().flatten().any(|home| home.matches(file))
            {
                return Some(self.no_name("source file", file, files));
            }
            let files: BTreeSet<String> = homes
                .into_iter()
                .flatten()
                .map(|home| home.path.clone())
                .collect();
            return Some(Error::OtherFile {
                path: self.path().into(),
                function,
                file: file.to_string(),
                files: files.into_iter().take(FEW).collect(),
            });
        }
        let asked = spec
            .lines
            .as_ref()
            .filter(|_| matches!(point, CodePoint::Statement { .. }))?;
        let range = asked.ranges(lines[0].function.as_ref()?.line).next()?;
        let before = lines
            .iter()
            .map(|place| place.line)
            .filter(|line| line < range.start())
            .max();
        let after = lines
            .iter()
            .map(|place| place.line)
            .filter(|line| line > range.end())
            .min();
        let near = before.into_iter().chain(after).collect();
        Some(Error::NoLine {
            path: self.path().into(),
            function,
            file: file.to_string(),
            line: *range.start(),
            near,
        })
    }

    fn explain_function(&self, pattern: &Glob) -> Error {
        let is_named = |name| !pattern.matches_all() && naming::symbol_matches(name, pattern);
        if self
            .raw_symbols()
            .iter()
            .any(|symbol| symbol.kind == Kind::Indirect && is_named(symbol.name))
        {
            return self.not_applicable(
                pattern,
                "is an ifunc whose choices could not be found; probe the implementation by its own name",
            );
        }
        if self.stubs().iter().any(|stub| is_named(stub.symbol)) {
            return self.not_applicable(
                pattern,
                "is only called there, and defined in a library; add .library(\"*\"), or probe the calls with .plt()",
            );
        }
        let described = self.debug().into_iter().flat_map(|debug| {
            debug.map_units(self, |code| {
                let instances = code
                    .routines()
                    .all
                    .iter()
                    .flat_map(|routine| &routine.instances);
                instances
                    .map(|instance| instance.origin.declaration().name.as_str())
                    .collect::<BTreeSet<_>>()
            })
        });
        let symbols = self
            .symbols()
            .iter()
            .filter(|symbol| symbol.is_function)
            .map(|symbol| naming::without_clone_suffix(&symbol.name));
        self.no_name(
            "function",
            pattern,
            described.flatten().chain(symbols).map(str::to_owned),
        )
    }

    fn explain_suffix(&self, point: &CodePoint, spec: &SourceSpec) -> Error {
        let whole = Spec::Source(spec.clone());
        let find = |point| self.places(&point).unwrap_or_default();
        let has = |suffix| {
            !find(CodePoint::Function {
                spec: whole.clone(),
                suffix,
            })
            .is_empty()
        };
        let reason = match point {
            CodePoint::Label { label, .. } => {
                let all = find(CodePoint::Label {
                    spec: whole.clone(),
                    label: Glob::new("*"),
                });
                return self.no_name(
                    "label of that function",
                    label,
                    all.iter().filter_map(label_name),
                );
            }
            CodePoint::Callee { callee, depth, .. } => {
                let any = SourceSpec {
                    function: Glob::new("*"),
                    file: None,
                    lines: None,
                };
                let all = find(CodePoint::Callee {
                    spec: whole.clone(),
                    callee: any,
                    depth: *depth,
                    suffix: Suffix::None,
                });
                let names = all
                    .iter()
                    .filter_map(|place| Some(place.function.as_ref()?.name.clone()));
                return self.no_name("direct callee of that function", &callee.function, names);
            }
            CodePoint::Function {
                suffix: Suffix::Inline,
                ..
            } => "is not inlined anywhere; use .call",
            _ if !has(Suffix::Call) && has(Suffix::Inline) => {
                "exists only inlined, so it has no call or return; use .inline or .statement()"
            }
            CodePoint::Function {
                suffix: Suffix::Exported,
                ..
            } => "is not exported; use .call",
            CodePoint::Function {
                suffix: Suffix::Return,
                ..
            } => "never returns; use .call",
            _ => "has no entry left after optimisation; use .statement()",
        };
        self.not_applicable(&spec.function, reason)
    }

    fn explain_mark(&self, provider: Option<&Glob>, name: &Glob) -> Error {
        let marks: Vec<_> = self.marks().into_iter().map(|(_, mark)| mark).collect();
        match provider {
            _ if marks.is_empty() => Error::Lacks {
                path: self.path().into(),
                what: "static probes",
                advice: "; they come from the macros of <sys/sdt.h>",
            },
            Some(pattern) if !marks.iter().any(|mark| pattern.matches(&mark.provider)) => self
                .no_name(
                    "provider",
                    pattern,
                    marks.into_iter().map(|mark| mark.provider),
                ),
            _ => self.no_name("mark", name, marks.into_iter().map(|mark| mark.name)),
        }
    }

    fn source_paths(&self) -> BTreeSet<String> {
        let files = self
            .debug()
            .into_iter()
            .flat_map(|debug| debug.store.units())
            .flat_map(|unit| unit.files());
        files.map(|file| file.path.clone()).collect()
    }

    fn no_name(
        &self,
        what: &'static str,
        pattern: &Glob,
        names: impl IntoIterator<Item = String>,
    ) -> Error {
        let names: BTreeSet<String> = names.into_iter().collect();
        let mut near = nearest_names(pattern.as_str(), &names);
        if near.is_empty() && names.len() <= FEW {
            near.extend(names);
        }
        Error::NoName {
            path: self.path().into(),
            what,
            pattern: pattern.to_string(),
            near,
        }
    }

    fn not_applicable(&self, function: &Glob, reason: &'static str) -> Error {
        Error::NotApplicable {
            path: self.path().into(),
            function: function.to_string(),
            reason,
        }
    }
}

fn label_name(place: &Place) -> Option<String> {
    if let Detail::Label(name) = place.detail.as_deref()? {
        Some(name.clone())
    } else {
        None
    }
}
