//! Opens modules, and finds the files that names mean.

use super::debuginfod::Debuginfod;
use super::search::{Root, Search, relative};
use crate::dwarf::elf::file::{Elf, open_file};
use crate::dwarf::{Error, Module};
use crate::matcher::nearest_names;
use rustc_hash::FxHashMap;
use std::ffi::OsStr;
use std::os::unix::{ffi::OsStrExt, fs::FileExt, fs::MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::{fs, fs::File};

/// The kernel's own limits on `#!` lines.
const MAX_INTERPRETERS: usize = 5;
const MAX_SHEBANG: usize = 256;

/// Opens modules, each file once. Clones share the cache.
#[derive(Clone)]
pub struct Loader {
    shared: Arc<Shared>,
    known: Arc<Mutex<Known>>,
}

/// What every module needs to find its other files.
#[derive(Default)]
pub struct Shared {
    pub search: Search,
    pub debuginfod: Debuginfod,
}

#[derive(Default)]
struct Known {
    modules: FxHashMap<Identity, Arc<Module>>,
    /// The libraries of a process come one after another, and can share one descriptor.
    last_root: Option<(PathBuf, Root)>,
}

/// Changes when a file is replaced or written over.
#[derive(PartialEq, Eq, Hash)]
struct Identity {
    device: u64,
    inode: u64,
    size: u64,
    modified: (i64, i64),
}

impl Loader {
    pub fn new(search: Search) -> Loader {
        Loader {
            shared: Arc::new(Shared {
                search,
                debuginfod: Debuginfod::from_environment(),
            }),
            known: Arc::default(),
        }
    }

    pub fn open(&self, path: &Path) -> Result<Arc<Module>, Error> {
        let file = open_file(path).map_err(|source| Error::open(path, source))?;
        self.open_mapped(
            file,
            &fs::canonicalize(path).unwrap_or_else(|_| path.into()),
            Path::new("/"),
        )
    }

    /// A file that a process has mapped and calls `path`; `root` is that process's root folder.
    pub fn open_mapped(&self, file: File, path: &Path, root: &Path) -> Result<Arc<Module>, Error> {
        let status = file
            .metadata()
            .map_err(|source| Error::open(path, source))?;
        let modified = (status.mtime(), status.mtime_nsec());
        let identity = Identity {
            device: status.dev(),
            inode: status.ino(),
            size: status.size(),
            modified,
        };
        let mut known = self.known.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(module) = known.modules.get(&identity) {
            return Ok(module.clone());
        }
        let last = known.last_root.take().filter(|(last, _)| last == root);
        let (_, root) = known
            .last_root
            .insert(last.unwrap_or_else(|| (root.into(), Root::hold(root))));
        let elf = Elf::map(&file, without_deleted(path))?;
        let module = Arc::new(Module::new(file, elf, root.clone(), self.shared.clone())?);
        known.modules.insert(identity, module.clone());
        Ok(module)
    }

    /// The program that a process runs, even if its file has been deleted or lies in another mount namespace.
    pub fn open_process(&self, pid: i32) -> Result<Arc<Module>, Error> {
        let link = PathBuf::from(format!("/proc/{pid}/exe"));
        let opened = fs::read_link(&link).and_then(|path| Ok((File::open(&link)?, path)));
        let (file, path) = opened.map_err(|source| Error::open(&link, source))?;
        self.open_mapped(file, &path, &link.with_file_name("root"))
    }

    /// Each file whose code a process has mapped, its program included.
    pub fn open_code_of(&self, pid: i32) -> Result<Vec<Result<Arc<Module>, Error>>, Error> {
        let (maps, root) = (
            format!("/proc/{pid}/maps"),
            PathBuf::from(format!("/proc/{pid}/root")),
        );
        let maps = fs::read(&maps).map_err(|source| Error::open(&maps, source))?;
        let is_code = |line: &&[u8]| line.split(|&byte| byte == b' ').nth(1) == Some(b"r-xp");
        let code = maps.split(|&byte| byte == b'\n').filter(is_code);
        let mut paths: Vec<&Path> = code
            .filter_map(|line| {
                Some(OsStr::from_bytes(&line[memchr::memchr(b'/', line)?..]).as_ref())
            })
            .collect();
        paths.dedup();
        let program = self.open_process(pid)?;
        let open = |path: &Path| {
            if without_deleted(path) == program.path() {
                return Ok(program.clone());
            }
            let file = open_file(&root.join(relative(path)))
                .map_err(|source| Error::open(path, source))?;
            self.open_mapped(file, path, &root)
        };
        Ok(paths.into_iter().map(open).collect())
    }

    /// The files that `process("name")` means: globs, `PATH`, symlinks and `#!` lines resolved.
    pub fn find(&self, name: impl AsRef<OsStr>) -> Result<Vec<Arc<Module>>, Error> {
        let (exact, name) = (name.as_ref(), &*name.as_ref().to_string_lossy());
        if let Some(path) = locate(exact).or_else(|| self.by_build_id(name)) {
            return Ok(vec![self.open_program(path)?]);
        }
        let mut modules: Vec<Arc<Module>> = Vec::new();
        for module in glob::glob(name)
            .into_iter()
            .flatten()
            .flatten()
            .flat_map(|path| self.open_program(path))
        {
            if !modules.iter().any(|known| Arc::ptr_eq(known, &module)) {
                modules.push(module);
            }
        }
        if modules.is_empty() {
            Err(not_found(name))
        } else {
            Ok(modules)
        }
    }

    /// Forbids downloads from now on, as a target may be stopped while we read.
    pub fn go_offline(&self) {
        self.shared.debuginfod.go_offline();
    }

    fn open_program(&self, mut path: PathBuf) -> Result<Arc<Module>, Error> {
        for _ in 0..MAX_INTERPRETERS {
            let Some(interpreter) = interpreter_of(&path) else {
                break;
            };
            path = interpreter;
        }
        self.open(&path)
    }

    /// Distributions that index debug files by build-id keep a link to the program beside each.
    fn by_build_id(&self, name: &str) -> Option<PathBuf> {
        let (head, tail) = name
            .split_at_checked(2)
            .filter(|_| name.len() >= 16 && name.bytes().all(|c| c.is_ascii_hexdigit()))?;
        let folders = self
            .shared
            .search
            .debug_dirs
            .iter()
            .map(PathBuf::as_path)
            .chain(["/usr/lib", "/usr/lib/debug"].map(Path::new));
        folders
            .map(|folder| folder.join(".build-id").join(head).join(tail))
            .find(|path| path.is_file())
    }
}

/// The kernel marks the path of a file that has been unlinked.
fn without_deleted(path: &Path) -> &Path {
    path.as_os_str()
        .as_bytes()
        .strip_suffix(b" (deleted)")
        .map_or(path, |bytes| Path::new(OsStr::from_bytes(bytes)))
}

fn search_path() -> Vec<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect()
}

fn locate(name: &OsStr) -> Option<PathBuf> {
    let folders = if name.as_bytes().contains(&b'/') {
        Vec::new()
    } else {
        search_path()
    };
    let is_program = |path: &PathBuf| {
        path.metadata()
            .is_ok_and(|status| status.is_file() && status.mode() & 0o111 != 0)
    };
    let in_path = folders
        .iter()
        .map(|folder| folder.join(name))
        .find(is_program);
    in_path.or_else(|| Some(PathBuf::from(name)).filter(|path| path.exists()))
}

fn interpreter_of(script: &Path) -> Option<PathBuf> {
    let mut start = [0; MAX_SHEBANG];
    let len = open_file(script).ok()?.read_at(&mut start, 0).ok()?;
    let line = start[..len]
        .strip_prefix(b"#!")?
        .split(|&byte| byte == b'\n')
        .next()?;
    let mut words = line
        .split(u8::is_ascii_whitespace)
        .filter(|word| !word.is_empty());
    let program = Path::new(OsStr::from_bytes(words.next()?));
    if !program.ends_with("env") {
        return Some(program.into());
    }
    locate(OsStr::from_bytes(words.find(|word| {
        !word.starts_with(b"-") && !word.contains(&b'=')
    })?))
}

fn not_found(name: &str) -> Error {
    if let (true, Err(source)) = (name.contains('/'), fs::metadata(name)) {
        return Error::open(name, source);
    }
    let entries = search_path()
        .into_iter()
        .chain([".".into()])
        .flat_map(fs::read_dir)
        .flatten()
        .flatten();
    let near = nearest_names(
        name,
        entries.flat_map(|entry| entry.file_name().into_string()),
    );
    Error::NoProgram {
        name: name.to_owned(),
        near,
    }
}
