//! Parsing a script together with the files that it may draw on: the prelude, and those under `-I`.

use super::diagnostic::{Diagnostic, Result, SourceId, Sources};
use super::syntax::{self, Preprocessor, ast::File};
use std::io::Read;
use std::path::{Path, PathBuf};

const MAX_SOURCE_BYTES: u64 = 16 << 20;
/// So many of `argv_n` exist whether or not they were given.
const ARGUMENT_GLOBALS: usize = 32;

/// Reads a script or a library file, within a bound, since it may be a device.
pub fn read(from: impl Read) -> std::io::Result<Vec<u8>> {
    let too_long = || {
        std::io::Error::other(format!(
            "a script can have at most {} MiB",
            MAX_SOURCE_BYTES >> 20
        ))
    };
    crate::base::read_text(from, MAX_SOURCE_BYTES)?.ok_or_else(too_long)
}

/// The script comes first. Of two files that define a name, the earlier counts.
pub fn parse_all(
    sources: &Sources,
    script: SourceId,
    arguments: &[Vec<u8>],
    folders: &[PathBuf],
    warnings: &mut Vec<Diagnostic>,
) -> Result<Vec<File>> {
    let mut shared = Preprocessor::new(sources, arguments);
    let prelude =
        syntax::parse(&shared.run(sources.add("<prelude>", include_bytes!("prelude.stp")))?)?;
    let paths = folders
        .iter()
        .map(|folder| list(folder))
        .collect::<Result<Vec<_>>>()?
        .concat();
    let with_extension = |wanted| {
        paths
            .iter()
            .filter(move |path| path.extension().is_some_and(|it| it == wanted))
    };
    for path in with_extension("stpm") {
        shared.run(load(sources, path)?)?;
    }
    let parse = |source| syntax::parse(&shared.clone().run(source)?);
    let mut files = vec![parse(script)?];
    for path in with_extension("stp") {
        // The script may not need this file, and then it must not fail because of it.
        match parse(load(sources, path)?) {
            Ok(file) => files.push(file),
            Err(error) => warnings.push(error.into_warning().help("this library file is left out")),
        }
    }
    files.extend([
        prelude,
        parse(sources.add("<arguments>", argument_globals(arguments.len()).as_bytes()))?,
    ]);
    Ok(files)
}

/// The source of `argc`, `argv[n]` and `argv_n`.
fn argument_globals(count: usize) -> String {
    let scalar = |n| {
        if n <= count {
            format!(", argv_{n} = @{n}")
        } else {
            format!(", argv_{n} = \"\"")
        }
    };
    let scalars: String = (1..=count.max(ARGUMENT_GLOBALS)).map(scalar).collect();
    let filling: String = (1..=count)
        .map(|n| format!("; argv[{n}] = argv_{n}"))
        .collect();
    format!(
        "global argc = $#, argv{scalars}\nprobe begin({}) {{ if (0) argv[0] = \"\"{filling} }}",
        i64::MIN
    )
}

/// The files in a folder and in its subfolder for this processor, in the order of their names.
fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = std::fs::read_dir(folder).map_err(|error| {
        Diagnostic::semantic(
            None,
            format!("cannot read -I {}: {error}", folder.display()),
        )
    })?;
    let specific = std::fs::read_dir(folder.join(std::env::consts::ARCH))
        .into_iter()
        .flatten();
    let mut paths: Vec<_> = entries
        .chain(specific)
        .flatten()
        .map(|entry| entry.path())
        .collect();
    paths.retain(|path| path.is_file());
    paths.sort();
    Ok(paths)
}

fn load(sources: &Sources, path: &Path) -> Result<SourceId> {
    let text = (std::fs::File::open(path).and_then(read)).map_err(|error| {
        Diagnostic::semantic(None, format!("cannot read {}: {error}", path.display()))
    })?;
    Ok(sources.add(path.to_string_lossy(), &text))
}
