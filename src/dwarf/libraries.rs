//! The libraries that a program loads as it starts, found by the rules of ld.so(8), but without
//! running the dynamic loader.

use super::error::Error;
use super::loader::Loader;
use super::module::Module;
use crate::arch::{DEFAULT_LIBRARY_FOLDERS, LOADER_PLATFORMS};
use crate::matcher::Glob;
use object::elf;
use regex::bytes::{Captures, Regex};
use rustc_hash::FxHashSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

/// What the dynamic loader replaces in a path, written as `$LIB` or as `${LIB}`.
static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?-u)\$(?:(ORIGIN|LIB|PLATFORM)\b|\{(ORIGIN|LIB|PLATFORM)\})")
        .expect("it is well formed")
});

impl Loader {
    /// The libraries that the dynamic loader would load with the program, breadth first.
    pub fn dependencies(&self, program: &Module) -> Vec<Arc<Module>> {
        let search = LibrarySearch::new(program);
        let mut asked = FxHashSet::default();
        let mut add_needs =
            |user: &Module, also: Option<&'static [u8]>, found: &mut Vec<Arc<Module>>| {
                for name in user.layout().dynamic_strings(elf::DT_NEEDED).chain(also) {
                    if asked.insert(name)
                        && let Some(library) = search
                            .candidates(name, user)
                            .iter()
                            .find_map(|path| self.open(path).ok())
                        && !found.iter().any(|known| Arc::ptr_eq(known, &library))
                    {
                        found.push(library);
                    }
                }
            };
        let mut found = Vec::new();
        add_needs(program, program.layout().interpreter(), &mut found);
        let mut next = 0;
        while let Some(user) = found.get(next).cloned() {
            add_needs(&user, None, &mut found);
            next += 1;
        }
        found
    }

    /// The files that `.library(pattern)` means: those of the program's dependencies that match, or
    /// else what the pattern names in `LD_LIBRARY_PATH` or as a path, which it may open later.
    pub fn libraries(&self, program: &Module, pattern: &Glob) -> Result<Vec<Arc<Module>>, Error> {
        let (mut matching, others): (Vec<_>, Vec<_>) = self
            .dependencies(program)
            .into_iter()
            .partition(|library| library.answers_to(pattern));
        if matching.is_empty() {
            let mut folders = LibrarySearch::new(program).environment_folders();
            folders.push(PathBuf::new());
            // The leading dot keeps a bare name from being looked for in `PATH`.
            let find_in = |folder| {
                self.find(Path::new(".").join(folder).join(pattern.as_str()))
                    .ok()
            };
            matching = folders.into_iter().find_map(find_in).unwrap_or_default();
            matching.retain(|module| module.is_library());
        }
        if matching.is_empty() {
            let sonames = others
                .iter()
                .filter_map(|library| library.layout().soname());
            return Err(Error::NoLibrary {
                path: program.path().into(),
                pattern: pattern.to_string(),
                loaded: sonames.map(str::to_owned).collect(),
            });
        }
        Ok(matching)
    }
}

/// Where the libraries of one program are looked for.
struct LibrarySearch<'p> {
    program: &'p Module,
    /// The contents of `/etc/ld.so.cache`.
    cache: Vec<u8>,
    /// What `$LIB` stands for.
    lib: PathBuf,
}

impl<'p> LibrarySearch<'p> {
    fn new(program: &'p Module) -> LibrarySearch<'p> {
        LibrarySearch {
            program,
            cache: std::fs::read("/etc/ld.so.cache").unwrap_or_default(),
            lib: lib_folder(program).unwrap_or_else(|| "lib".into()),
        }
    }

    /// The paths at which a library that `user` needs may be, in the loader's order.
    fn candidates(&self, name: &[u8], user: &Module) -> Vec<PathBuf> {
        if name.contains(&b'/') {
            return self.expand(name, user);
        }
        let runpath = self.listed_folders(user, elf::DT_RUNPATH);
        let mut folders = Vec::new();
        // The older tag counts only without the newer.
        if runpath.is_empty() {
            folders.extend(self.listed_folders(user, elf::DT_RPATH));
            folders.extend(self.listed_folders(self.program, elf::DT_RPATH));
        }
        folders.extend(self.environment_folders());
        folders.extend(runpath);
        let file_name = OsStr::from_bytes(name);
        let mut paths: Vec<PathBuf> = folders
            .iter()
            .map(|folder| folder.join(file_name))
            .collect();
        paths.extend(self.cached_paths(name));
        paths.extend(DEFAULT_LIBRARY_FOLDERS.map(|folder| Path::new(folder).join(file_name)));
        paths
    }

    /// The cache's string table has each library's whole path, so its format need not be known.
    /// Opening a path then rules out the libraries of other processors.
    fn cached_paths(&self, name: &[u8]) -> Vec<PathBuf> {
        let ending = [b"/", name, b"\0"].concat();
        let mut paths = Vec::new();
        for at in memchr::memmem::find_iter(&self.cache, &ending) {
            let start = memchr::memrchr(0, &self.cache[..at]).map_or(0, |nul| nul + 1);
            paths.push(OsStr::from_bytes(&self.cache[start..at + ending.len() - 1]).into());
        }
        paths
    }

    fn listed_folders(&self, module: &Module, tag: elf::DynamicTag) -> Vec<PathBuf> {
        module
            .layout()
            .dynamic_strings(tag)
            .flat_map(|list| self.folders(list, module))
            .collect()
    }

    fn environment_folders(&self) -> Vec<PathBuf> {
        let list = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        self.folders(list.as_bytes(), self.program)
    }

    /// The folders in a list of `module`'s, which are separated by colons.
    fn folders(&self, list: &[u8], module: &Module) -> Vec<PathBuf> {
        let folders = list
            .split(|&byte| byte == b':')
            .filter(|folder| !folder.is_empty());
        folders
            .flat_map(|folder| self.expand(folder, module))
            .collect()
    }

    /// What a path of `module`'s can stand for. There are several only if it has `$PLATFORM`.
    fn expand(&self, path: &[u8], module: &Module) -> Vec<PathBuf> {
        if !path.contains(&b'$') {
            return vec![OsStr::from_bytes(path).into()];
        }
        let origin = module.path().parent().unwrap_or(Path::new("/"));
        let mut paths = Vec::new();
        for platform in LOADER_PLATFORMS {
            let expanded = TOKEN.replace_all(path, |token: &Captures| {
                match token.get(1).or(token.get(2)).map(|name| name.as_bytes()) {
                    Some(b"ORIGIN") => origin.as_os_str().as_bytes(),
                    Some(b"LIB") => self.lib.as_os_str().as_bytes(),
                    _ => platform.as_bytes(),
                }
            });
            paths.push(OsString::from_vec(expanded.into_owned()).into());
        }
        paths.dedup();
        paths
    }
}

/// `$LIB` is built into the dynamic loader, as the folder that it is installed in: `lib64` on
/// Fedora, and on Debian `lib` with a folder below it that is named for the processor.
fn lib_folder(program: &Module) -> Option<PathBuf> {
    let interpreter = OsStr::from_bytes(program.layout().interpreter()?);
    let real = std::fs::canonicalize(interpreter).ok()?;
    let folders: Vec<&OsStr> = real.parent()?.iter().collect();
    let first = folders
        .iter()
        .rposition(|folder| folder.as_bytes().starts_with(b"lib"))?;
    Some(folders[first..].iter().collect())
}
