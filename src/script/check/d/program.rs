//! Checking a whole D program, which may have several parts.

use super::checker::DChecker;
use super::pragma;
use super::probe::{DescriptionEnd, ListedProbe, ProbeArguments, ProbeMatch};
use super::types::CTypes;
use crate::script::check::budget;
use crate::script::diagnostic::{Diagnostic, Result, SourceMap};
use crate::script::dtrace::{DOptions, DProgram};
use crate::script::find::Finder;
use crate::script::front::d::ast::{DClause, DItem};
use crate::script::front::d::{self, CppCommand, Lexed, ProviderDefinition};
use crate::script::program::{CheckedScript, FiresAt};

/// One `-s` or `-n` of the command line, or one of their kin.
pub struct DSource {
    /// What messages call it.
    pub name: String,
    pub text: Vec<u8>,
    pub descriptions_end: DescriptionEnd,
}

/// A D program, and what the command line says about its language.
#[derive(Default)]
pub struct DRequest {
    pub sources: Vec<DSource>,
    /// `$0` and the rest.
    pub arguments: Vec<Vec<u8>>,
    /// Each is `name` or `name=value`.
    pub options: Vec<String>,
    /// The columns CPU and ID are left out.
    pub omits_ids: bool,
    /// Only the descriptions count, and the actions are not checked.
    pub only_lists: bool,
}

pub struct CheckedD {
    pub script: CheckedScript,
    pub program: DProgram,
    /// The probes that each of the request's sources has matched.
    pub matched: Vec<Vec<ListedProbe>>,
}

fn options_of(request: &DRequest) -> Result<DOptions> {
    let mut options = DOptions {
        omits_ids: request.omits_ids,
        ..DOptions::default()
    };
    for setting in &request.options {
        options
            .apply(setting)
            .map_err(|why| Diagnostic::semantic(None, why))?;
    }
    Ok(options)
}

fn tokens_of(source: &DSource, options: &DOptions, sources: &SourceMap) -> Result<Lexed> {
    if !options.uses_cpp {
        return d::lex_whole(sources, sources.add(&source.name, &source.text));
    }
    // D has none of the extensions that headers use for GCC.
    let ours = [
        "-D__SUNW_D=1",
        "-D__SUNW_D_64=1",
        "-U__GNUC__",
        "-D__attribute__(x)=",
        "-D__asm__(x)=",
        "-D__signed__=signed",
        "-D__inline__=",
        "-D__inline=",
        "-D__builtin_va_list=void *",
    ];
    let flags = ours
        .into_iter()
        .map(Into::into)
        .chain(options.cpp_flags.clone())
        .collect();
    d::preprocess(
        &CppCommand {
            program: options.cpp_program.clone(),
            flags,
        },
        &source.name,
        &source.text,
        sources,
    )
}

/// For `-h` and `-G`: the providers that the request's sources define.
pub fn read_providers(request: &DRequest, sources: &SourceMap) -> Result<Vec<ProviderDefinition>> {
    let options = options_of(request)?;
    let mut providers = Vec::new();
    for source in &request.sources {
        providers.extend(d::providers(&tokens_of(source, &options, sources)?)?);
    }
    Ok(providers)
}

pub fn check(request: &DRequest, finder: &mut Finder, sources: &SourceMap) -> Result<CheckedD> {
    let mut options = options_of(request)?;
    let mut typedefs = Default::default();
    let prelude = d::lex_whole(
        sources,
        sources.add("<prelude>", include_bytes!("prelude.d")),
    )?;
    let prelude = d::parse(&prelude, &mut typedefs)?;
    // An option holds for the whole program, wherever its pragma stands.
    let mut parts = Vec::new();
    for source in &request.sources {
        let lexed = tokens_of(source, &options, sources)?;
        for line in &lexed.control_lines {
            pragma::apply(line, &mut options)?;
        }
        parts.push(d::parse(&lexed, &mut typedefs)?);
    }

    let mut checker = new_checker(request, options, finder);
    let mut clauses = 0;
    let mut check_part = |checker: &mut DChecker, items: &[DItem], end| {
        let mut listed = Vec::new();
        for item in items {
            match item {
                DItem::Declaration(declaration) => checker.declaration(declaration)?,
                DItem::Inline(inline) => checker.declare_inline(inline)?,
                DItem::Translator(translator) => checker.declare_translator(translator)?,
                DItem::Clause(clause) => {
                    listed.extend(check_clause(
                        checker,
                        clause,
                        clauses,
                        end,
                        request.only_lists,
                    )?);
                    clauses += 1;
                }
            }
        }
        Ok(listed)
    };
    check_part(&mut checker, &prelude, DescriptionEnd::Name)?;
    checker.is_in_prelude = false;
    let mut matched = Vec::new();
    for (items, source) in parts.iter().zip(&request.sources) {
        matched.push(check_part(&mut checker, items, source.descriptions_end)?);
    }

    let options = &checker.program.options;
    if clauses == 0 && !options.allows_empty_program {
        return Err(Diagnostic::semantic(None, "the program has no clause")
            .help("add one, such as `BEGIN { trace(1); exit(0); }`"));
    }
    if let Some(unused) = request.arguments.get(checker.last_used_argument + 1)
        && !options.allows_unused_arguments
        && !request.only_lists
    {
        let message = format!(
            "the program does not use the argument `{}`",
            String::from_utf8_lossy(unused)
        );
        return Err(Diagnostic::semantic(None, message)
            .help("put a command or a clause in quotes; `-x argref` allows spare arguments"));
    }
    let script = CheckedScript {
        globals: checker.globals,
        handlers: checker.handlers,
    };
    Ok(CheckedD {
        script,
        program: checker.program,
        matched,
    })
}

fn new_checker<'a>(request: &DRequest, options: DOptions, finder: &'a mut Finder) -> DChecker<'a> {
    DChecker {
        finder,
        budget: Default::default(),
        types: CTypes::new(options.string_size),
        program: DProgram {
            options,
            ..DProgram::default()
        },
        globals: Vec::new(),
        handlers: Vec::new(),
        variables: Default::default(),
        enumerators: Default::default(),
        inlines: Default::default(),
        translators: Vec::new(),
        aggregations: Default::default(),
        own_names: Default::default(),
        is_in_prelude: true,
        arguments: if request.arguments.is_empty() {
            vec![Vec::new()]
        } else {
            request.arguments.clone()
        },
        last_used_argument: 0,
        timers: Vec::new(),
        clause: Default::default(),
        has_met_unknown_variable: false,
        depth: 0,
    }
}

/// Adds the clause's handlers, and gives its probes.
fn check_clause(
    checker: &mut DChecker,
    clause: &DClause,
    number: usize,
    end: DescriptionEnd,
    only_lists: bool,
) -> Result<Vec<ListedProbe>> {
    let mut listed = Vec::new();
    let handlers_before = checker.handlers.len();
    for description in &clause.descriptions {
        let matches = checker.match_description(description, end)?;
        let has_several = matches.len() > 1;
        for mut matched in matches {
            let name = matched.naming.name.clone().unwrap_or_default();
            checker.budget.spend(
                matched.listed.len() * budget::LISTED_PROBE,
                description.span,
            )?;
            listed.append(&mut matched.listed);
            if only_lists {
                continue;
            }
            let uses_own_types = matches!(matched.arguments, ProbeArguments::Tracepoint(_));
            checker
                .add_handler(clause, number, description, matched)
                .map_err(|error| match has_several && uses_own_types {
                    true => error.related(description.span, format!("as the probe `{name}`")),
                    false => error,
                })?;
        }
    }
    // A clause that can never fire still declares its variables.
    if checker.handlers.len() == handlers_before && !only_lists {
        let never = ProbeMatch::single(
            FiresAt::Never,
            ProbeArguments::OfEvent(usize::MAX),
            ListedProbe::new(None, [""; 4]),
        );
        checker.add_handler(clause, number, &clause.descriptions[0], never)?;
    }
    Ok(listed)
}
