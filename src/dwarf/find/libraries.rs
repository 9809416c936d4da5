//! The libraries that a program loads as it starts, found as the dynamic loader would find them, but without running it.

use crate::dwarf::{Error, Loader, Module};
use crate::matcher::Glob;
use object::elf;
use rustc_hash::FxHashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

const DEFAULT_FOLDERS: [&str; 6] = [
    "/lib/x86_64-linux-gnu",
    "/usr/lib/x86_64-linux-gnu",
    "/lib64",
    "/usr/lib64",
    "/lib",
    "/usr/lib",
];

impl Loader {
    /// The libraries that the dynamic loader would load with the program.
    pub fn dependencies(&self, program: &Module) -> Vec<Arc<Module>> {
        let cache = std::fs::read("/etc/ld.so.cache").unwrap_or_default();
        let mut asked = FxHashSet::default();
        let mut found: Vec<Arc<Module>> = Vec::new();
        let mut next = 0;
        while next <= found.len() {
            let loaded = next.checked_sub(1).map(|index| found[index].clone());
            let user = loaded.as_deref().unwrap_or(program);
            let names = user
                .dynamic_strings(elf::DT_NEEDED)
                .chain(user.interpreter().filter(|_| next == 0));
            for name in names.filter(|name| asked.insert(*name)) {
                let library = candidates(name, user, program, &cache)
                    .into_iter()
                    .find_map(|path| self.open(&path).ok());
                found.extend(
                    library.filter(|new| !found.iter().any(|known| Arc::ptr_eq(known, new))),
                );
            }
            next += 1;
        }
        found
    }

    /// The files that `.library(pattern)` means: those of the program's dependencies that match, or else what the
    /// pattern names as a path or in `LD_LIBRARY_PATH`, which the program may open later.
    pub fn libraries(&self, program: &Module, pattern: &Glob) -> Result<Vec<Arc<Module>>, Error> {
        let (mut matching, others): (Vec<_>, Vec<_>) = self
            .dependencies(program)
            .into_iter()
            .partition(|library| library.answers_to(pattern));
        if matching.is_empty() {
            let folders = environment_folders(program)
                .into_iter()
                .chain([PathBuf::new()]);
            let mut found = folders
                .flat_map(|folder| self.find(Path::new(".").join(folder).join(pattern.as_str())));
            matching = found.next().unwrap_or_default();
            matching.retain(|module| module.is_library());
        }
        if matching.is_empty() {
            let loaded = others
                .iter()
                .filter_map(|library| Some(library.soname()?.to_owned()))
                .collect();
            return Err(Error::NoLibrary {
                path: program.path().into(),
                pattern: pattern.to_string(),
                loaded,
            });
        }
        Ok(matching)
    }
}

fn candidates(name: &[u8], user: &Module, program: &Module, cache: &[u8]) -> Vec<PathBuf> {
    let name = Path::new(OsStr::from_bytes(name));
    if name.components().count() > 1 {
        return vec![name.into()];
    }
    let listed = |module: &Module, tag| {
        module
            .dynamic_strings(tag)
            .flat_map(|list| folders(list, module))
            .collect::<Vec<_>>()
    };
    let runpath = listed(user, elf::DT_RUNPATH);
    let rpath = if runpath.is_empty() {
        [listed(user, elf::DT_RPATH), listed(program, elf::DT_RPATH)].concat()
    } else {
        Vec::new()
    };
    let given = [rpath, environment_folders(program), runpath]
        .into_iter()
        .flatten()
        .map(|folder| folder.join(name));
    // The cache's string table has each library's whole path, and opening it rules out other processors'.
    let ending = [b"/", name.as_os_str().as_bytes(), b"\0"].concat();
    let cached = memchr::memmem::find_iter(cache, &ending).map(|at| {
        let start = memchr::memrchr(0, &cache[..at]).map_or(0, |nul| nul + 1);
        PathBuf::from(OsStr::from_bytes(&cache[start..at + ending.len() - 1]))
    });
    given
        .chain(cached)
        .chain(DEFAULT_FOLDERS.map(|folder| Path::new(folder).join(name)))
        .collect()
}

fn environment_folders(program: &Module) -> Vec<PathBuf> {
    folders(
        std::env::var_os("LD_LIBRARY_PATH")
            .unwrap_or_default()
            .as_bytes(),
        program,
    )
}

fn folders(list: &[u8], module: &Module) -> Vec<PathBuf> {
    let origin = module
        .path()
        .parent()
        .unwrap_or(Path::new("/"))
        .as_os_str()
        .as_bytes();
    let expand = |folder: &[u8]| {
        let rest = folder
            .strip_prefix(b"$ORIGIN")
            .or(folder.strip_prefix(b"${ORIGIN}"));
        PathBuf::from(OsStr::from_bytes(
            &rest.map_or(folder.to_vec(), |rest| [origin, rest].concat()),
        ))
    };
    list.split(|&byte| byte == b':')
        .filter(|folder| !folder.is_empty())
        .map(expand)
        .collect()
}
