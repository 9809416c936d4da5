//! Where the files of one module are looked for, and the search among candidates.

use super::debuginfod::{Artifact, ArtifactQuery, Debuginfod};
use super::root::{ProcessRoot, relative};
use crate::base::procfs;
use crate::dwarf::cache::DebugCache;
use crate::dwarf::elf::copy::open_file;
use crate::dwarf::elf::file::ElfFile;
use crate::dwarf::error::{Attempt, Error};
use crate::dwarf::warnings::Warnings;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

/// Where the user has said that debug info and source are.
#[derive(Clone, Debug, Default)]
pub struct Search {
    pub debug_dirs: Vec<PathBuf>,
    pub source_dirs: Vec<PathBuf>,
    /// The old prefix and the new prefix of source paths.
    pub prefix_maps: Vec<(PathBuf, PathBuf)>,
}

/// What all modules share in looking for their files.
pub struct SearchContext {
    pub search: Search,
    pub debuginfod: Debuginfod,
    pub cache: DebugCache,
}

/// Opens files on behalf of one module.
pub struct Locator {
    context: Arc<SearchContext>,
    module: PathBuf,
    /// That of the process that was last seen to map the module, which is the likeliest to live.
    root: Mutex<ProcessRoot>,
    warnings: Arc<Warnings>,
}

impl Locator {
    pub fn new(
        context: Arc<SearchContext>,
        module: &Path,
        root: ProcessRoot,
        warnings: Arc<Warnings>,
    ) -> Locator {
        Locator {
            context,
            module: module.into(),
            root: Mutex::new(root),
            warnings,
        }
    }

    pub fn search(&self) -> &Search {
        &self.context.search
    }

    pub fn cache(&self) -> &DebugCache {
        &self.context.cache
    }

    pub fn root(&self) -> ProcessRoot {
        *self.root.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn set_root(&self, root: ProcessRoot) {
        *self.root.lock().unwrap_or_else(PoisonError::into_inner) = root;
    }

    pub fn can_download(&self) -> bool {
        self.context.debuginfod.is_enabled()
    }

    /// The path of the artifact in debuginfod's cache, to which it is downloaded if need be.
    pub fn download(
        &self,
        build_id: &[u8],
        artifact: Artifact,
        tried: &mut Vec<Attempt>,
    ) -> Option<PathBuf> {
        let query = ArtifactQuery {
            module: &self.module,
            warnings: &self.warnings,
            build_id,
            artifact,
        };
        self.context.debuginfod.fetch(&query, tried)
    }

    /// Opens the very file that `elf` was copied from, with the same contents. If its path no
    /// longer leads to it, a process that maps it may: `tid`, or the last that was seen to.
    pub fn reopen(&self, elf: &ElfFile, tid: Option<i32>) -> io::Result<File> {
        let root = self.root();
        let mut failure = None;
        for opened in root.open_each(elf.path()) {
            match opened {
                Ok(file) if elf.copy().is_of(&file) => return Ok(file),
                Err(error) if !is_absent(&error) => failure = Some(error),
                _ => {}
            }
        }
        for tid in tid.into_iter().chain(root.tid()) {
            for path in paths_through_process(tid, elf.path()) {
                if let Ok(file) = open_file(&path)
                    && elf.copy().is_of(&file)
                {
                    return Ok(file);
                }
            }
        }
        Err(failure.unwrap_or_else(|| {
            io::Error::other("it was deleted, replaced or written over after it was opened")
        }))
    }
}

/// The paths in `/proc` that can lead to a file that the process maps. Those in `map_files` need
/// privileges.
fn paths_through_process(tid: i32, path: &Path) -> Vec<PathBuf> {
    let mut paths = vec![
        procfs::path(tid, "exe"),
        procfs::path(tid, "root").join(relative(path)),
    ];
    for map in procfs::maps(tid).unwrap_or_default() {
        if map.executable && map.inode != 0 {
            let entry = format!("map_files/{:x}-{:x}", map.range.start, map.range.end);
            paths.push(procfs::path(tid, &entry));
        }
    }
    paths
}

fn is_absent(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory
    )
}

/// One search for one ELF file, which notes each candidate that fails.
pub struct CandidateSearch<'l, Check> {
    locator: &'l Locator,
    /// Takes a candidate, or says why it is not the file.
    check: Check,
    pub tried: Vec<Attempt>,
}

impl<'l, Found, Check> CandidateSearch<'l, Check>
where
    Check: Fn(ElfFile, &File) -> Result<Found, String>,
{
    pub fn new(locator: &'l Locator, check: Check) -> Self {
        CandidateSearch {
            locator,
            check,
            tried: Vec::new(),
        }
    }

    /// The first of the paths whose file passes the check.
    pub fn among(&mut self, paths: &[PathBuf]) -> Option<Found> {
        paths.iter().find_map(|path| self.at(path))
    }

    pub fn at(&mut self, path: &Path) -> Option<Found> {
        let place = path.display().to_string();
        if self.tried.iter().any(|attempt| attempt.place == place) {
            return None;
        }
        let mut outcome = "not there".to_owned();
        for opened in self.locator.root().open_each(path) {
            match opened {
                Ok(file) => match self.examine(&file, path) {
                    Ok(found) => {
                        tracing::debug!(module = ?self.locator.module, ?path, "found debug info");
                        return Some(found);
                    }
                    Err(reason) => outcome = reason,
                },
                Err(error) if is_absent(&error) => {}
                Err(error) => outcome = error.to_string(),
            }
        }
        tracing::debug!(module = ?self.locator.module, ?path, outcome, "passed over a candidate");
        self.tried.push(Attempt { place, outcome });
        None
    }

    pub fn through_debuginfod(&mut self, build_id: &[u8]) -> Option<Found> {
        let path = self
            .locator
            .download(build_id, Artifact::DebugInfo, &mut self.tried)?;
        self.at(&path)
    }

    fn examine(&self, file: &File, path: &Path) -> Result<Found, String> {
        let elf = ElfFile::read(file, path).map_err(|error: Error| error.to_string())?;
        (self.check)(elf, file)
    }
}
