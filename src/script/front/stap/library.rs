//! Parsing a script together with the files that it may draw on: the prelude, and those under `-I`.

use super::preprocessor::Preprocessor;
use super::{parser, syscalls};
use crate::script::diagnostic::{Diagnostic, Result, SourceId, SourceMap, read_source};
use crate::script::dialect::Dialect;
use crate::script::front::ast::ScriptFile;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

/// So many of `argv_n` exist whether or not they were given, as in SystemTap.
const ARGUMENT_GLOBALS: usize = 32;

/// SystemTap has `@this1` to `@this8`, and `@prints1` to `@prints9`.
const THREAD_VARIABLES: usize = 8;
const MAX_PRINTED_KEYS: usize = 9;

/// A script, and what the command line says of reading it.
pub struct StapInput<'a> {
    pub script: SourceId,
    /// More scripts, which count as part of it.
    pub additions: Vec<SourceId>,
    pub arguments: &'a [Vec<u8>],
    pub folders: &'a [PathBuf],
    pub dialect: &'a Dialect,
}

/// The trees of the script, which comes first, and of its libraries. Of two files that define a
/// name, the earlier counts.
pub fn parse_with_libraries(
    sources: &SourceMap,
    input: &StapInput,
    warnings: &mut Vec<Diagnostic>,
) -> Result<Vec<ScriptFile>> {
    // The macros of the prelude and of `.stpm` files are defined in every file.
    let mut shared_macros = Preprocessor::new(sources, input.arguments, input.dialect.release());
    let prelude = sources.add("<prelude>", prelude_source().as_bytes());
    let prelude = parser::parse(&shared_macros.run(prelude)?, input.dialect)?;
    let mut paths = Vec::new();
    for folder in input.folders {
        paths.extend(files_in(folder)?);
    }
    for path in &paths {
        if has_extension(path, "stpm") {
            shared_macros.run(load(sources, path)?)?;
        }
    }

    // Any other file's macros are its own.
    let parse = |source| parser::parse(&shared_macros.clone().run(source)?, input.dialect);
    let mut files = vec![parse(input.script)?];
    for &source in &input.additions {
        let ScriptFile {
            globals,
            functions,
            aliases,
            probes,
        } = parse(source)?;
        files[0].globals.extend(globals);
        files[0].functions.extend(functions);
        files[0].aliases.extend(aliases);
        files[0].probes.extend(probes);
    }
    for path in &paths {
        if !has_extension(path, "stp") {
            continue;
        }
        // The script may not need this file, and then it must not fail because of it.
        match parse(load(sources, path)?) {
            Ok(file) => files.push(file),
            Err(error) => warnings.push(error.into_warning().help("this library file is left out")),
        }
    }
    files.push(parse(sources.add("<kernel>", kernel_library().as_bytes()))?);
    files.push(parse(
        sources.add("<queues>", include_bytes!("queues.stp")),
    )?);
    let aliases = syscalls::aliases_for(&files);
    files.push(parse(sources.add("<syscalls>", aliases.as_bytes()))?);
    files.push(prelude);
    let argument_globals = argument_globals(input.arguments.len());
    files.push(parse(
        sources.add("<arguments>", argument_globals.as_bytes()),
    )?);
    Ok(files)
}

/// The source of the prelude, with its numbered macros.
fn prelude_source() -> String {
    let mut text = include_str!("prelude.stp").to_owned();
    for n in 1..=THREAD_VARIABLES {
        text += &format!("global __this{n}% @define this{n} %( __this{n}[tid()] %)\n");
    }
    for n in 1..=MAX_PRINTED_KEYS {
        let keys: Vec<String> = (1..=n).map(|key| format!("__key{n}_{key}")).collect();
        let (index, printed) = (keys.join(", "), keys.join(", \",\", "));
        text += &format!(
            "@define prints{n}(array) %( foreach ([{index}] in @array-) \
             {{ print(\"[\", {printed}, \"] \"); @prints(@array[{index}]) }} %)\n"
        );
    }
    text
}

/// The source of the aliases and functions that are built on the kernel's tracepoints.
fn kernel_library() -> String {
    let is_first = u8::from(crate::kernel::is_in_first_pid_namespace());
    format!(
        "@define __is_in_first_pid_namespace %( {is_first} %) {}",
        include_str!("kernel.stp")
    )
}

/// The source of a library that defines `argc`, `argv[n]` and `argv_n`.
fn argument_globals(count: usize) -> String {
    let mut text = String::from("global argc = $#, argv");
    for n in 1..=count {
        text += &format!(", argv_{n} = @{n}");
    }
    for n in count + 1..=ARGUMENT_GLOBALS {
        text += &format!(", argv_{n} = \"\"");
    }
    // This runs before any other probe. The `if` gives `argv` its types if there are no arguments.
    text += &format!("\nprobe begin({}) {{ if (0) argv[0] = \"\"", i64::MIN);
    // `-G argc=N` can make more of them count.
    for n in 1..=count.max(ARGUMENT_GLOBALS) {
        text += &format!("; if (argc >= {n}) argv[{n}] = argv_{n}");
    }
    text + " }"
}

/// The files in a folder and in its subfolder for this processor, in the order of their names.
fn files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut listings = Vec::new();
    match fs::read_dir(folder) {
        Ok(listing) => listings.push(listing),
        Err(error) => {
            let message = format!("cannot read -I {}: {error}", folder.display());
            return Err(Diagnostic::semantic(None, message));
        }
    }
    if let Ok(listing) = fs::read_dir(folder.join(crate::arch::NAME)) {
        listings.push(listing);
    }
    let mut paths = Vec::new();
    for listing in listings {
        paths.extend(listing.flatten().map(|entry| entry.path()));
    }
    paths.retain(|path| path.is_file());
    paths.sort();
    Ok(paths)
}

fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension()
        .is_some_and(|extension| extension == wanted)
}

fn load(sources: &SourceMap, path: &Path) -> Result<SourceId> {
    match File::open(path).and_then(read_source) {
        Ok(text) => Ok(sources.add(path.to_string_lossy(), &text)),
        Err(error) => {
            let message = format!("cannot read {}: {error}", path.display());
            Err(Diagnostic::semantic(None, message))
        }
    }
}
