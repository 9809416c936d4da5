//! Whether a process goes by a name.
//!
//! The kernel's own name for a process is cut to 15 bytes, and the process can change it, so it is never used. A name
//! matches the path that was passed to exec, the file that this led to, or a file that the name itself leads to now.
//! The last rule has one exception, for multi-call programs: of two links to one file, neither stands for the other.

use super::exec::{Exec, Identity, Runnable};
use super::scan;
use crate::base::procfs;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

/// Names that are at least this alike, from 0 to 1, may be a slip of the user's.
const NEAR: f64 = 0.8;

#[derive(Clone, Debug, Default)]
pub struct Names {
    names: Vec<Name>,
    /// Where bare names are looked for.
    folders: Vec<PathBuf>,
}

#[derive(Clone, Debug)]
enum Name {
    Bare(OsString),
    Path(PathBuf),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Match {
    /// Which of the names.
    pub index: usize,
    /// The name is that of a `#!` script, and the process runs its interpreter.
    pub script: bool,
}

impl Names {
    pub fn new(names: &[OsString]) -> Names {
        let name = |text: &OsString| match text.as_bytes().contains(&b'/') {
            true => Name::Path(absolute(Path::new(text))),
            false => Name::Bare(text.clone()),
        };
        let mut folders: Vec<PathBuf> = std::env::var_os("PATH")
            .iter()
            .flat_map(std::env::split_paths)
            .collect();
        folders.push(".".into());
        Names {
            names: names.iter().map(name).collect(),
            folders: Vec::new(),
        }
        .also_in(&folders)
    }

    /// Looks for bare names in these folders too.
    pub fn also_in(mut self, folders: &[PathBuf]) -> Names {
        for folder in folders
            .iter()
            .map(|folder| absolute(&Path::new(".").join(folder)))
        {
            if !self.folders.contains(&folder) {
                self.folders.push(folder);
            }
        }
        self
    }

    /// The names by which a process goes. `invoked_as` is the path that it passed to exec, if the caller knows.
    pub fn matching(&self, pid: i32, invoked_as: Option<&Path>) -> Vec<Match> {
        if self.names.is_empty() {
            return Vec::new();
        }
        Exec::of_process(pid, invoked_as).map_or_else(Vec::new, |exec| self.matches(&exec))
    }

    pub(super) fn matches(&self, exec: &Exec) -> Vec<Match> {
        let matched = |(index, name)| {
            if self.means(name, &exec.program) {
                return Some(Match {
                    index,
                    script: false,
                });
            }
            exec.script
                .as_ref()
                .filter(|script| self.means(name, script))
                .map(|_| Match {
                    index,
                    script: true,
                })
        };
        self.names.iter().enumerate().filter_map(matched).collect()
    }

    /// Whether some name means the file. Without `invoked_as`, whether some name could.
    pub(super) fn include(&self, file: &Runnable) -> bool {
        self.names.iter().any(|name| self.means(name, file))
    }

    /// Every path at which a program of one of the names may be, now or later.
    pub(super) fn paths(&self) -> impl Iterator<Item = PathBuf> {
        self.names.iter().flat_map(|name| self.paths_of(name))
    }

    /// Why a process that doesn't match might have been meant.
    pub(super) fn near_miss(&self, exec: &Exec) -> Option<String> {
        let file = exec.script.as_ref().unwrap_or(&exec.program);
        let path = file.invoked_as.as_ref().unwrap_or(&file.path);
        let own = path.file_name()?.to_string_lossy().to_lowercase();
        self.names.iter().find_map(|name| {
            let wanted = name.file_name().to_string_lossy().to_lowercase();
            let why = if file.invoked_as.is_some() && self.leading_to(name, file).next().is_some() {
                "it is the same file as"
            } else if own == wanted || strsim::normalized_damerau_levenshtein(&own, &wanted) >= NEAR
            {
                "its name is close to"
            } else if wanted.len() >= 4 && own.starts_with(&wanted) {
                "its name starts like"
            } else {
                return None;
            };
            Some(format!("passed over {path:?}, though {why} {name}"))
        })
    }

    fn means(&self, name: &Name, file: &Runnable) -> bool {
        let spelled = |path: &PathBuf| match name {
            Name::Bare(bare) => path.file_name() == Some(bare),
            Name::Path(wanted) => path == wanted,
        };
        if spelled(&file.path) || file.invoked_as.as_ref().is_some_and(spelled) {
            return true;
        }
        self.leading_to(name, file).any(|path| {
            let Some(called) = file.invoked_as.as_deref().and_then(Path::file_name) else {
                return true;
            };
            called == name.file_name()
                || (matches!(name, Name::Path(_)) && !path.is_symlink())
                || fs::canonicalize(path).is_ok_and(|real| real.file_name() == Some(called))
        })
    }

    /// Asks the file system each time, as a program may be rebuilt at any moment.
    fn leading_to(&self, name: &Name, file: &Runnable) -> impl Iterator<Item = PathBuf> {
        let same = |path: &PathBuf| {
            fs::metadata(path).is_ok_and(|found| Identity::of(&found) == file.identity)
        };
        self.paths_of(name).into_iter().filter(same)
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

/// The processes that run under one of the names, in rising order. Neither we nor a process that we were forked from
/// is among them.
pub fn running(names: &Names) -> Vec<i32> {
    let ours = fs::metadata("/proc/self/exe")
        .map(|found| Identity::of(&found))
        .ok();
    let family = [
        nix::unistd::getpid().as_raw(),
        nix::unistd::getppid().as_raw(),
    ];
    let wanted = |&pid: &i32| {
        Exec::of_process(pid, None).is_some_and(|exec| {
            let ourselves = Some(exec.program.identity) == ours
                && (family.contains(&pid) || scan::is_fork(pid));
            !ourselves && !names.matches(&exec).is_empty()
        })
    };
    procfs::processes().into_iter().filter(wanted).collect()
}

fn absolute(path: &Path) -> PathBuf {
    std::path::absolute(path)
        .unwrap_or_else(|_| path.to_owned())
        .components()
        .collect()
}

impl Name {
    fn file_name(&self) -> &OsStr {
        match self {
            Name::Bare(bare) => bare,
            Name::Path(path) => path.file_name().unwrap_or_default(),
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Name::Bare(bare) => bare.display().fmt(f),
            Name::Path(path) => path.display().fmt(f),
        }
    }
}

impl fmt::Display for Names {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(
            &self
                .names
                .iter()
                .map(Name::to_string)
                .collect::<Vec<_>>()
                .join(" or "),
        )
    }
}
