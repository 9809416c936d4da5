//! The providers that are in a process: `pid123`, and its static probes such as `python123`.

use super::checker::DChecker;
use super::probe::{DescriptionPattern, ListedProbe, ProbeArguments, ProbeMatch, fits};
use crate::base::base_name;
use crate::dwarf::{Module, Place, PlaceKind, is_loader_name};
use crate::matcher::{CodePoint, Glob, ProbePoint, ProcessSpec, SourceSpec, Spec, Suffix, Trigger};
use crate::probe::Root;
use crate::script::command;
use crate::script::diagnostic::{Diagnostic, Result, Span};
use crate::script::dtrace::ProbeNaming;
use crate::script::find::{KnownPlaces, MatchedPoint};
use crate::script::program::FiresAt;
use std::rc::Rc;
use std::sync::Arc;

/// One kind of place that a description asks for.
struct Wanted {
    code: CodePoint,
    /// The probes' name, unless each has its own.
    name: Option<String>,
    /// `code` names functions, and the probes lie so many bytes into each.
    offset: Option<u64>,
}

fn file_name(module: &Module) -> String {
    base_name(&module.path().to_string_lossy()).to_owned()
}

/// `libc`, `libc.so` and `libc.so.6` all name `libc.so.6`. The loader must be asked for by name.
fn names_module(pattern: &str, module: &Module, is_program: bool) -> bool {
    let name = file_name(module);
    if pattern.is_empty() {
        return is_program || !is_loader_name(&name);
    }
    let mut stems = name.match_indices('.').map(|(at, _)| &name[..at]);
    is_program && pattern == "a.out"
        || fits(pattern, &name)
        || stems.any(|stem| fits(pattern, stem))
        || module.answers_to(&Glob::new(pattern))
}

/// A note has `__` where D writes `-`.
fn note_pattern(pattern: &str) -> Glob {
    match pattern {
        "" => Glob::new("*"),
        _ if pattern.contains('[') => Glob::new(pattern),
        _ => Glob::new(&pattern.replace('-', "__")),
    }
}

fn wanted(provider: &str, description: &DescriptionPattern, span: Span) -> Result<Vec<Wanted>> {
    if provider != "pid" {
        let code = CodePoint::Mark {
            provider: Some(note_pattern(provider)),
            name: note_pattern(&description.name),
        };
        return Ok(vec![Wanted {
            code,
            name: None,
            offset: None,
        }]);
    }
    let function = if description.function.is_empty() {
        "*"
    } else {
        &description.function
    };
    let spec = SourceSpec::parse(function)
        .map_err(|error| Diagnostic::semantic(span, error.to_string()))?;
    let functions = |suffix| CodePoint::Function {
        spec: Spec::Source(spec.clone()),
        suffix,
    };
    if let Ok(offset) = u64::from_str_radix(&description.name, 16) {
        return Ok(vec![Wanted {
            code: functions(Suffix::Call),
            name: Some(format!("{offset:x}")),
            offset: Some(offset),
        }]);
    }
    let mut all = Vec::new();
    for (name, suffix) in [("entry", Suffix::Call), ("return", Suffix::Return)] {
        if fits(&description.name, name) {
            all.push(Wanted {
                code: functions(suffix),
                name: Some(name.into()),
                offset: None,
            });
        }
    }
    Ok(all)
}

/// The point of the instruction that lies `offset` bytes into the function that is entered at `entry`.
fn point_in_function(module: &Module, entry: &Place, offset: u64, span: Span) -> Result<CodePoint> {
    match module.symbol_at(entry.addr) {
        Some(symbol) if offset < symbol.size => Ok(CodePoint::Statement {
            spec: Spec::Address(symbol.addr.0 + offset),
            nearest: false,
        }),
        _ => {
            let message = format!("`{}` has no offset {offset:x}", function_at(module, entry));
            Err(Diagnostic::semantic(span, message)
                .help("an offset is in hex; `objdump -d` shows the instructions"))
        }
    }
}

fn function_at(module: &Module, place: &Place) -> String {
    match (&place.kind, &place.function) {
        (PlaceKind::Mark(_), _) | (_, None) => module
            .symbol_at(place.addr)
            .map(|it| it.name.clone())
            .unwrap_or_default(),
        (_, Some(function)) => function.name.clone(),
    }
}

impl DChecker<'_> {
    /// The provider's name without its pid, and the process that it is in.
    fn provider_in_process<'d>(&self, provider: &'d str) -> Option<(&'d str, ProcessSpec)> {
        if let Some(name) = provider.strip_suffix("$target") {
            return Some((name, ProcessSpec::Target));
        }
        // `name*` means the provider in any process, and only the target is within reach.
        if provider.len() > 1 && provider.ends_with('*') && self.finder.target.root.is_some() {
            return Some((provider, ProcessSpec::Target));
        }
        // A provider's own name may end in a digit, so the target's pid is tried first.
        if let Some(Root::Pids(pids)) = &self.finder.target.root
            && let Some(name) = provider.strip_suffix(&pids[0].to_string())
        {
            return Some((name, ProcessSpec::Pid(pids[0])));
        }
        let name = provider.trim_end_matches(|last: char| last.is_ascii_digit());
        let pid = provider[name.len()..].parse().ok().filter(|&pid| pid > 0)?;
        Some((name, ProcessSpec::Pid(pid)))
    }

    pub fn process_probes(
        &mut self,
        description: &DescriptionPattern,
        span: Span,
    ) -> Result<Vec<ProbeMatch>> {
        let Some((provider, process)) = self.provider_in_process(&description.provider) else {
            return Ok(Vec::new());
        };
        let program = self
            .finder
            .programs(&process)
            .map_err(|why| Diagnostic::semantic(span, why))?
            .remove(0);
        let mut modules = vec![program.clone()];
        let libraries = match (&process, &self.finder.target.root) {
            (ProcessSpec::Pid(pid), _) => self
                .finder
                .loader
                .open_code_of(*pid)
                .unwrap_or_default()
                .into_iter()
                .flatten()
                .collect(),
            _ => self.finder.loader.dependencies(&program),
        };
        modules.extend(
            libraries
                .into_iter()
                .filter(|module| module.path() != program.path()),
        );
        modules.retain(|module| {
            names_module(&description.module, module, Arc::ptr_eq(module, &program))
        });

        // A shell that we put around the command is `$target` too, and the program is its child.
        let runs_directly = matches!(&self.finder.target.root, Some(Root::Command(words)) if command::program(words) == words[0]);
        let only_in_target = runs_directly && description.provider.ends_with("$target");
        let mut matches = Vec::new();
        for Wanted { code, name, offset } in wanted(provider, description, span)? {
            let name = name.as_deref();
            let mut add = |code: &CodePoint, library: Option<Glob>, known: Vec<KnownPlaces>| {
                let mut listed = Vec::new();
                let mut counts = Vec::new();
                for KnownPlaces { module, places } in &known {
                    for place in places {
                        let mut parts = [
                            description.provider.clone(),
                            file_name(module),
                            function_at(module, place),
                            name.unwrap_or("").into(),
                        ];
                        if let PlaceKind::Mark(mark) = &place.kind {
                            counts.push(mark.arguments.split_whitespace().count());
                            parts[0] = parts[0].replacen(provider, &mark.provider, 1);
                            parts[3] = mark.name.replace("__", "-");
                        }
                        listed.push(ListedProbe::new(None, parts.each_ref().map(String::as_str)));
                    }
                }
                // A function has many returns, and is one probe.
                let mut seen = rustc_hash::FxHashSet::default();
                listed.retain(|probe| {
                    seen.insert([
                        probe.provider.clone(),
                        probe.function.clone(),
                        probe.name.clone(),
                    ])
                });
                let arguments = match name {
                    Some("return") => ProbeArguments::FunctionReturn,
                    // At an offset they are what the registers of the arguments hold by then.
                    Some(_) => ProbeArguments::FunctionEntry,
                    None => ProbeArguments::Mark {
                        fewest: counts.iter().copied().min().unwrap_or(usize::MAX),
                        most: counts.iter().copied().max().unwrap_or(usize::MAX),
                    },
                };
                let point = ProbePoint {
                    process: process.clone(),
                    library,
                    trigger: Trigger::Code(code.clone()),
                };
                let when = FiresAt::Process(Rc::new(MatchedPoint {
                    point,
                    programs: vec![program.clone()],
                    known,
                }));
                let naming = ProbeNaming {
                    id: None,
                    provider: None,
                    module: None,
                    function: None,
                    name: name.map(String::from),
                };
                matches.push(ProbeMatch {
                    when,
                    naming,
                    arguments,
                    derived: None,
                    only_in_target,
                    listed,
                });
            };
            let mut has_matched = false;
            for module in &modules {
                // A module without symbols has no probes, like one whose symbols do not match.
                let mut places = module.places(&code).unwrap_or_default();
                places.retain(|place| {
                    name.is_some() || fits(&description.function, &function_at(module, place))
                });
                if places.is_empty() {
                    continue;
                }
                has_matched = true;
                let library = (!Arc::ptr_eq(module, &program))
                    .then(|| Glob::new(&module.path().to_string_lossy()));
                let known = |places| {
                    vec![KnownPlaces {
                        module: module.clone(),
                        places,
                    }]
                };
                let Some(offset) = offset else {
                    add(&code, library, known(places));
                    continue;
                };
                for entry in &places {
                    let code = point_in_function(module, entry, offset, span)?;
                    let places = module
                        .places(&code)
                        .map_err(|error| Diagnostic::semantic(span, error.to_string()))?;
                    add(&code, library.clone(), known(places));
                }
            }
            // With -Z the probes may be in a library that the process has yet to open.
            if !has_matched
                && offset.is_none()
                && self.program.options.allows_no_match
                && description.module != "a.out"
            {
                add(
                    &code,
                    Some(Glob::new(&format!("{}*", description.module))),
                    Vec::new(),
                );
            }
        }
        Ok(matches)
    }
}
