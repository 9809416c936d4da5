//! Where an exec of one of the names can happen.

use super::exec::MAX_LINKS;
use super::names::Names;
use crate::base::procfs;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

/// File systems that hold no programs, or that do something when they are looked at.
const NEVER_WATCHED: [&str; 8] = [
    "proc", "sysfs", "devpts", "cgroup", "cgroup2", "autofs", "nsfs", "mqueue",
];

#[derive(Clone)]
pub struct Folders {
    /// Every path at which a program of one of the names may be.
    paths: Vec<PathBuf>,
    /// Whether whole file systems are watched too.
    pub everywhere: bool,
}

impl Folders {
    pub fn new(names: &Names, everywhere: bool) -> Folders {
        Folders {
            paths: names.paths(),
            everywhere,
        }
    }

    /// The paths that the names may have, and what those that are symlinks lead to, even if it is
    /// not there yet.
    pub fn programs(&self) -> Vec<PathBuf> {
        let follow = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
        let mut programs = Vec::new();
        for path in &self.paths {
            programs.extend(std::iter::successors(Some(path.clone()), follow).take(MAX_LINKS));
        }
        programs
    }

    /// The folders to watch, each once. An exec is reported in the folder of the file itself, never
    /// in that of a symlink to it.
    pub fn list(&self) -> Vec<PathBuf> {
        let mut seen = BTreeSet::new();
        let mut folders = Vec::new();
        for program in self.programs() {
            if let Some(folder) = program.parent()
                && seen.insert(canonical(folder))
            {
                folders.push(folder.to_owned());
            }
        }
        folders
    }

    /// Whether an exec in this folder, whose path has no symlinks, would be seen.
    pub fn covers(&self, folder: &Path) -> bool {
        self.everywhere
            || self
                .list()
                .iter()
                .any(|watched| canonical(watched) == folder)
    }
}

fn canonical(path: &Path) -> PathBuf {
    fs::canonicalize(path).unwrap_or_else(|_| path.to_owned())
}

impl fmt::Display for Folders {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.everywhere {
            return f.write_str("on every mounted file system");
        }
        let mut present = Vec::new();
        let mut absent = Vec::new();
        for folder in self.list() {
            let list = if folder.is_dir() {
                &mut present
            } else {
                &mut absent
            };
            list.push(folder.display().to_string());
        }
        if present.is_empty() {
            return write!(f, "in {}, once created", absent.join(", "));
        }
        write!(f, "in {}", present.join(", "))?;
        if !absent.is_empty() {
            write!(f, ", and once created in {}", absent.join(", "))?;
        }
        Ok(())
    }
}

/// The mount points of the file systems from which programs can be run.
pub fn mount_points() -> Vec<PathBuf> {
    let mut points = Vec::new();
    for mount in procfs::mounts(std::process::id() as i32) {
        if !mount.is_noexec() && !NEVER_WATCHED.contains(&mount.kind.as_str()) {
            points.push(mount.point);
        }
    }
    points
}
