//! Whether a process goes by a name.
//!
//! The kernel's own name for a process is cut to 15 bytes, and the process can change it, so it is
//! never used. A name matches the path that was passed to exec, the file that this led to, or a
//! file that the name itself leads to now. The last rule has one exception, for multi-call
//! programs: of two links to one file, neither stands for the other. A name with wildcards is also a
//! pattern for the first two.

use super::exec::{Exec, Inode, Runnable};
use super::scan;
use crate::base::procfs;
use crate::matcher::Glob;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

/// Names that are at least this alike, from 0 to 1, may differ by a typing mistake. It allows one
/// wrong letter in five.
const MIN_SIMILARITY: f64 = 0.8;
/// A shorter name, such as `ls`, is the start of too many others to be worth a remark.
const MIN_PREFIX_BYTES: usize = 4;

#[derive(Clone, Debug, Default)]
pub struct Names {
    names: Vec<Name>,
    /// Where bare names are looked for.
    folders: Vec<PathBuf>,
}

#[derive(Clone, Debug)]
enum Name {
    /// It has no slash.
    Bare(OsString),
    /// Made absolute.
    Path(PathBuf),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NameMatch {
    /// Which of the names.
    pub index: usize,
    /// The name is that of a `#!` script, and the process runs its interpreter.
    pub script: bool,
}

impl Names {
    /// Bare names are looked for in the folders of our `PATH`, and in the working directory.
    pub fn new(texts: &[OsString]) -> Names {
        let mut names = Names::default();
        for text in texts {
            if text.as_bytes().contains(&b'/') {
                names.names.push(Name::Path(absolute(Path::new(text))));
            } else {
                names.names.push(Name::Bare(text.clone()));
            }
        }
        let mut folders = Vec::new();
        if let Some(path) = std::env::var_os("PATH") {
            folders.extend(std::env::split_paths(&path));
        }
        folders.push(".".into());
        names.also_in(&folders)
    }

    /// Looks for bare names in these folders too.
    pub fn also_in(mut self, folders: &[PathBuf]) -> Names {
        for folder in folders {
            // An empty entry of `PATH` means the working directory.
            let folder = absolute(&Path::new(".").join(folder));
            if !self.folders.contains(&folder) {
                self.folders.push(folder);
            }
        }
        self
    }

    /// The names by which a process goes. `invoked_as` is the path that it passed to exec, if the
    /// caller has read it already.
    pub fn matching(&self, pid: i32, invoked_as: Option<&Path>) -> Vec<NameMatch> {
        if self.names.is_empty() {
            return Vec::new();
        }
        match Exec::of_process(pid, invoked_as) {
            Some(exec) => self.matches(&exec),
            None => Vec::new(),
        }
    }

    pub(super) fn matches(&self, exec: &Exec) -> Vec<NameMatch> {
        let mut matches = Vec::new();
        for (index, name) in self.names.iter().enumerate() {
            if self.means(name, &exec.program) {
                matches.push(NameMatch {
                    index,
                    script: false,
                });
            } else if exec
                .script
                .as_ref()
                .is_some_and(|script| self.means(name, script))
            {
                matches.push(NameMatch {
                    index,
                    script: true,
                });
            }
        }
        matches
    }

    /// Whether some name means the file. If its `invoked_as` is unknown, whether some name could.
    pub(super) fn include(&self, file: &Runnable) -> bool {
        self.names.iter().any(|name| self.means(name, file))
    }

    /// Every path at which a program of one of the names may be, now or later.
    pub(super) fn paths(&self) -> Vec<PathBuf> {
        let mut paths = Vec::new();
        for name in &self.names {
            for path in self.paths_of(name) {
                let matching = name.pattern().and(path.to_str()).map(glob::glob);
                paths.extend(matching.into_iter().flatten().flatten().flatten());
                paths.push(path);
            }
        }
        paths
    }

    /// Why a process that does not match might have been meant.
    pub(super) fn near_miss(&self, exec: &Exec) -> Option<String> {
        let file = exec.started();
        let path = file.invoked_as.as_ref().unwrap_or(&file.path);
        let own = path.file_name()?.to_string_lossy().to_lowercase();
        for name in &self.names {
            let wanted = name.file_name().to_string_lossy().to_lowercase();
            let why = if file.invoked_as.is_some() && !self.paths_to(name, file).is_empty() {
                "it is the same file as"
            } else if strsim::normalized_damerau_levenshtein(&own, &wanted) >= MIN_SIMILARITY {
                "its name is close to"
            } else if wanted.len() >= MIN_PREFIX_BYTES && own.starts_with(&wanted) {
                "its name starts like"
            } else {
                continue;
            };
            return Some(format!("passed over {path:?}, though {why} {name}"));
        }
        None
    }

    fn means(&self, name: &Name, file: &Runnable) -> bool {
        let pattern = name.pattern();
        let is_spelled = |path: &PathBuf| {
            let spelling = match name {
                Name::Bare(_) => path.file_name().unwrap_or_default(),
                Name::Path(_) => path.as_os_str(),
            };
            let matches = |glob: &Glob| glob.matches(&spelling.to_string_lossy());
            Path::new(spelling) == Path::new(name.text()) || pattern.as_ref().is_some_and(matches)
        };
        if is_spelled(&file.path) || file.invoked_as.as_ref().is_some_and(is_spelled) {
            return true;
        }
        let paths = self.paths_to(name, file);
        let Some(called) = file.invoked_as.as_deref().and_then(Path::file_name) else {
            return !paths.is_empty();
        };
        // The name leads to this file, but the file may be a multi-call program.
        paths.iter().any(|path| {
            let called_by_this_name = called == name.file_name();
            let names_the_file_itself = matches!(name, Name::Path(_)) && !path.is_symlink();
            let called_by_its_own_name =
                fs::canonicalize(path).is_ok_and(|real| real.file_name() == Some(called));
            called_by_this_name || names_the_file_itself || called_by_its_own_name
        })
    }

    /// Those of the name's paths that lead to the file. It asks the file system each time, as a
    /// program may be rebuilt at any moment.
    fn paths_to(&self, name: &Name, file: &Runnable) -> Vec<PathBuf> {
        let mut paths = self.paths_of(name);
        paths.retain(|path| Inode::at(path) == Some(file.inode));
        paths
    }

    fn paths_of(&self, name: &Name) -> Vec<PathBuf> {
        match name {
            Name::Bare(bare) => self
                .folders
                .iter()
                .map(|folder| folder.join(bare))
                .collect(),
            Name::Path(path) => vec![path.clone()],
        }
    }
}

/// The processes that run under one of the names, in rising order. Neither we nor a process that we
/// were forked from is among them.
pub fn running(names: &Names) -> Vec<i32> {
    let our_program = Inode::at(Path::new("/proc/self/exe"));
    let back_and_front = [
        nix::unistd::getpid().as_raw(),
        nix::unistd::getppid().as_raw(),
    ];
    let mut found = Vec::new();
    for pid in procfs::processes() {
        let Some(exec) = Exec::of_process(pid, None) else {
            continue;
        };
        let is_ours = Some(exec.program.inode) == our_program
            && (back_and_front.contains(&pid) || scan::is_fork(pid));
        if !is_ours && !names.matches(&exec).is_empty() {
            found.push(pid);
        }
    }
    found
}

/// Without `.` components, and without resolving symlinks.
fn absolute(path: &Path) -> PathBuf {
    let absolute = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    absolute.components().collect()
}

impl Name {
    fn text(&self) -> &OsStr {
        match self {
            Name::Bare(bare) => bare,
            Name::Path(path) => path.as_os_str(),
        }
    }

    /// `None` if it has no wildcard.
    fn pattern(&self) -> Option<Glob> {
        Some(Glob::new(self.text().to_str()?)).filter(|glob| !glob.is_literal())
    }

    fn file_name(&self) -> &OsStr {
        match self {
            Name::Bare(bare) => bare,
            Name::Path(path) => path.file_name().unwrap_or_default(),
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text().display().fmt(f)
    }
}

impl fmt::Display for Names {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<String> = self.names.iter().map(Name::to_string).collect();
        f.write_str(&names.join(" or "))
    }
}
