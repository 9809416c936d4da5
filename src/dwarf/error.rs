//! Why a module cannot be opened, or a probe point matches nothing in it.

use super::packages;
use crate::arch;
use std::{io, path::PathBuf, sync::Arc};

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}: {source}{}", path.display(), access_advice(source))]
    Open {
        path: PathBuf,
        source: Arc<io::Error>,
    },
    #[error(
        "found no program \"{name}\" in PATH or the working directory; give its path{}",
        suggest(near)
    )]
    NoProgram { name: String, near: Vec<String> },
    #[error("{} is not an ELF program or library, nor a script with a #! line", path.display())]
    NotElf { path: PathBuf },
    #[error("{} is {what}; stepdiff traces only 64-bit {} programs and libraries", path.display(), arch::DISPLAY_NAME)]
    Foreign { path: PathBuf, what: String },
    #[error("{} is damaged: {reason}; rebuild or reinstall it", path.display())]
    Damaged { path: PathBuf, reason: String },
    #[error(
        "section {section} of {} uses an unknown compression method ({method}); zlib and zstd can be read, \
         so try `objcopy --decompress-debug-sections`",
        path.display()
    )]
    UnknownCompression {
        path: PathBuf,
        section: &'static str,
        method: u32,
    },
    #[error("{} has no debug info; {}{}", path.display(), packages::remedy(path), attempts(tried))]
    NoDebugInfo { path: PathBuf, tried: Vec<Attempt> },
    #[error(
        "the debug info of {} needs the shared dwz file {}, which was not found; install it, or name its folder \
         with --debug-dir{}",
        path.display(), alternate.display(), attempts(tried)
    )]
    NoAlternate {
        path: PathBuf,
        alternate: PathBuf,
        tried: Vec<Attempt>,
    },
    #[error(
        "{} loads no library that matches \"{pattern}\"; give the path of one that it opens later{}",
        path.display(), listing("it loads", loaded)
    )]
    NoLibrary {
        path: PathBuf,
        pattern: String,
        loaded: Vec<String>,
    },
    #[error("no {what} in {} matches \"{pattern}\"{}", path.display(), suggest(near))]
    NoName {
        path: PathBuf,
        what: &'static str,
        pattern: String,
        near: Vec<String>,
    },
    #[error("\"{function}\" in {} has no code in \"{file}\"{}", path.display(), listing("it is in", files))]
    OtherFile {
        path: PathBuf,
        function: String,
        file: String,
        files: Vec<String>,
    },
    #[error("no statement of \"{function}\" in {} is at {file}:{line}{}", path.display(), nearest_lines(near))]
    NoLine {
        path: PathBuf,
        function: String,
        file: String,
        line: u32,
        near: Vec<u32>,
    },
    #[error("\"{function}\" in {} {reason}", path.display())]
    NotApplicable {
        path: PathBuf,
        function: String,
        reason: &'static str,
    },
    #[error(
        "\"{function}\" in {} was folded into the identical \"{survivor}\"; probe that, \
         or link without --icf",
        path.display()
    )]
    Folded {
        path: PathBuf,
        function: String,
        survivor: String,
    },
    #[error(
        "there is not enough memory to trace {}; raise the limit (ulimit -v or -d), \
         or select less of it",
        path.display()
    )]
    OutOfMemory { path: PathBuf },
    #[error("{} has no {what}{advice}", path.display())]
    Lacks {
        path: PathBuf,
        what: &'static str,
        advice: &'static str,
    },
    #[error("{addr:#x} is in no function of {}; give an address as `objdump -d` shows it", path.display())]
    NoCode { path: PathBuf, addr: u64 },
    #[error("{addr:#x} in {} is inside an instruction; try {start:#x} or {end:#x}", path.display())]
    MidInstruction {
        path: PathBuf,
        addr: u64,
        start: u64,
        end: u64,
    },
}

impl Error {
    pub(super) fn open(path: impl Into<PathBuf>, source: io::Error) -> Error {
        let path = path.into();
        if source.kind() == io::ErrorKind::OutOfMemory {
            return Error::OutOfMemory { path };
        }
        Error::Open {
            path,
            source: Arc::new(source),
        }
    }

    pub(super) fn damaged(path: impl Into<PathBuf>, reason: impl std::fmt::Display) -> Error {
        Error::Damaged {
            path: path.into(),
            reason: reason.to_string(),
        }
    }
}

/// One place where a file was looked for in vain.
#[derive(Clone, Debug)]
pub struct Attempt {
    pub place: String,
    pub outcome: String,
}

fn attempts(tried: &[Attempt]) -> String {
    tried
        .iter()
        .map(|Attempt { place, outcome }| format!("\n  tried {place}: {outcome}"))
        .collect()
}

fn access_advice(source: &io::Error) -> &'static str {
    match source.kind() {
        io::ErrorKind::PermissionDenied => "; run as a user who may read it",
        _ => "",
    }
}

fn suggest(near: &[String]) -> String {
    listing("nearest", near)
}

fn listing(heading: &str, names: &[String]) -> String {
    if names.is_empty() {
        String::new()
    } else {
        format!("; {heading}: {}", names.join(", "))
    }
}

fn nearest_lines(near: &[u32]) -> String {
    let lines: Vec<String> = near.iter().map(|line| format!(":{line}")).collect();
    if lines.is_empty() {
        String::new()
    } else {
        format!(" (try {})", lines.join(" or "))
    }
}
