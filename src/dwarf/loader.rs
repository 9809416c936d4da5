//! Opens modules, and finds the files that names mean.

use super::cache::DebugCache;
use super::elf::copy::{InodeId, open_file};
use super::elf::file::ElfFile;
use super::error::Error;
use super::find::debug_files::SYSTEM_DEBUG_FOLDER;
use super::find::debuginfod::Debuginfod;
use super::find::locator::{Search, SearchContext};
use super::find::root::{ProcessRoot, relative};
use super::module::Module;
use crate::base::{procfs, shebang};
use crate::matcher::nearest_names;
use rustc_hash::FxHashMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::{ffi::OsStrExt, fs::MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::SystemTime;

/// The kernel's own limit on scripts that are each other's interpreters.
const MAX_INTERPRETERS: usize = 5;

/// The shortest build-ids that linkers make have eight bytes. A shorter name is that of a program.
const MIN_BUILD_ID_DIGITS: usize = 16;

/// Opens modules, each file once. Clones share the modules.
#[derive(Clone)]
pub struct Loader {
    context: Arc<SearchContext>,
    /// Each module that an inode has held, the latest last. None is ever dropped, so the address of
    /// a module identifies it for the whole run.
    opened: Arc<Mutex<FxHashMap<InodeId, Vec<OpenedModule>>>>,
}

struct OpenedModule {
    module: Arc<Module>,
    modified: Option<SystemTime>,
    is_from_earlier_run: bool,
}

impl OpenedModule {
    /// Under another name and with another time, it is a new file that was given a free inode.
    fn may_be(&self, path: &Path, modified: Option<SystemTime>) -> bool {
        let (has_path, has_time) = (self.module.path() == path, self.modified == modified);
        if self.is_from_earlier_run {
            has_path && has_time
        } else {
            has_path || has_time
        }
    }
}

impl Loader {
    pub fn new(search: Search) -> Loader {
        let context = SearchContext {
            search,
            debuginfod: Debuginfod::from_environment(),
            cache: DebugCache::from_environment(),
        };
        Loader {
            context: Arc::new(context),
            opened: Arc::default(),
        }
    }

    /// Forbids downloads from now on, as a target may be stopped while we read.
    pub fn go_offline(&self) {
        self.context.debuginfod.go_offline();
    }

    /// For a loader that serves several runs. A file that has been renamed or built again since an
    /// earlier run is opened anew, as a new loader would.
    pub fn begin_next_run(&self) {
        let mut opened = self.opened.lock().unwrap_or_else(PoisonError::into_inner);
        for known in opened.values_mut().flatten() {
            known.is_from_earlier_run = true;
        }
    }

    /// Whether any debuginfod server is named.
    pub fn has_servers(&self) -> bool {
        self.context.debuginfod.is_enabled()
    }

    /// Whether a debuginfod server has been given up on.
    pub fn has_lost_server(&self) -> bool {
        self.context.debuginfod.has_lost_server()
    }

    /// The module at a path of ours. It goes by that path with its links resolved.
    pub fn open(&self, path: &Path) -> Result<Arc<Module>, Error> {
        let file = open_file(path).map_err(|source| Error::open(path, source))?;
        let real = fs::canonicalize(path).unwrap_or_else(|_| path.into());
        self.module_of(&file, &real, None)
    }

    /// The module in a file that the thread `tid` has mapped, and calls `path`.
    pub fn open_mapped(&self, file: File, path: &Path, tid: i32) -> Result<Arc<Module>, Error> {
        let path = Path::new(procfs::without_deleted(path.as_os_str()));
        self.module_of(&file, path, Some(ProcessRoot::of(tid)))
    }

    /// The program that a process runs, even if its file has been deleted or lies in another mount
    /// namespace.
    pub fn open_process(&self, pid: i32) -> Result<Arc<Module>, Error> {
        let link = procfs::path(pid, "exe");
        let path = fs::read_link(&link).map_err(|source| Error::open(&link, source))?;
        let file = File::open(&link).map_err(|source| Error::open(&link, source))?;
        self.open_mapped(file, &path, pid)
    }

    /// Each file whose code a process has mapped, its program included.
    pub fn open_code_of(&self, pid: i32) -> Result<Vec<Result<Arc<Module>, Error>>, Error> {
        let mut maps =
            procfs::maps(pid).map_err(|source| Error::open(procfs::path(pid, "maps"), source))?;
        maps.retain(|map| map.executable && !map.shared && Path::new(&map.name).is_absolute());
        maps.dedup_by(|a, b| a.name == b.name && a.inode == b.inode);
        let program = self.open_process(pid)?;
        let open = |map: &procfs::Map| {
            let path = Path::new(&map.name);
            if path == program.path() {
                return Ok(program.clone());
            }
            // Whatever has that name now is another file.
            if map.deleted {
                return Err(Error::open(path, io::ErrorKind::NotFound.into()));
            }
            let file = open_file(&procfs::path(pid, "root").join(relative(path)));
            self.open_mapped(file.map_err(|source| Error::open(path, source))?, path, pid)
        };
        Ok(maps.iter().map(open).collect())
    }

    /// The files that `process("name")` means: globs, `PATH`, links and `#!` lines resolved.
    pub fn find(&self, name: impl AsRef<OsStr>) -> Result<Vec<Arc<Module>>, Error> {
        let text = name.as_ref().to_string_lossy();
        if let Some(path) =
            locate(name.as_ref()).or_else(|| by_build_id(&self.context.search, &text))
        {
            return Ok(vec![self.open_program(path)?]);
        }
        let mut modules: Vec<Arc<Module>> = Vec::new();
        // A pattern also matches files that are no programs, which is not an error.
        for path in glob::glob(&text).into_iter().flatten().flatten() {
            if let Ok(module) = self.open_program(path)
                && !modules.iter().any(|known| Arc::ptr_eq(known, &module))
            {
                modules.push(module);
            }
        }
        if modules.is_empty() {
            Err(not_found(&text))
        } else {
            Ok(modules)
        }
    }

    /// A script stands for its interpreter.
    fn open_program(&self, mut path: PathBuf) -> Result<Arc<Module>, Error> {
        for _ in 0..MAX_INTERPRETERS {
            let Some(interpreter) = interpreter_of(&path) else {
                break;
            };
            path = interpreter;
        }
        self.open(&path)
    }

    /// `root` is that of the process that maps the file, if one is known to.
    fn module_of(
        &self,
        file: &File,
        path: &Path,
        root: Option<ProcessRoot>,
    ) -> Result<Arc<Module>, Error> {
        let status = file
            .metadata()
            .map_err(|source| Error::open(path, source))?;
        let modified = status.modified().ok();
        let mut opened = self.opened.lock().unwrap_or_else(PoisonError::into_inner);
        let versions = opened.entry(InodeId::of(&status)).or_default();
        if let Some(latest) = versions.last_mut()
            && latest.may_be(path, modified)
            && latest.module.is_of(file)
        {
            latest.is_from_earlier_run = false;
            if let Some(root) = root {
                latest.module.set_root(root);
            }
            return Ok(latest.module.clone());
        }
        tracing::debug!(?path, size = status.len(), "opening a module");
        let elf = ElfFile::read(file, path)?;
        let module = Arc::new(Module::new(
            elf,
            self.context.clone(),
            root.unwrap_or_default(),
        )?);
        versions.push(OpenedModule {
            module: module.clone(),
            modified,
            is_from_earlier_run: false,
        });
        Ok(module)
    }
}

/// Distributions that index debug files by build-id keep a link to the program beside each.
fn by_build_id(search: &Search, name: &str) -> Option<PathBuf> {
    if name.len() < MIN_BUILD_ID_DIGITS || !name.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return None;
    }
    let (head, tail) = name.split_at(2);
    let given = search.debug_dirs.iter().map(PathBuf::as_path);
    given
        .chain(["/usr/lib", SYSTEM_DEBUG_FOLDER].map(Path::new))
        .map(|folder| folder.join(".build-id").join(head).join(tail))
        .find(|path| path.is_file())
}

fn search_path() -> Vec<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect()
}

/// A bare name is looked for in `PATH` first, and any name is then taken as a path.
fn locate(name: &OsStr) -> Option<PathBuf> {
    if !name.as_bytes().contains(&b'/') {
        for folder in search_path() {
            let path = folder.join(name);
            if path
                .metadata()
                .is_ok_and(|status| status.is_file() && status.mode() & 0o111 != 0)
            {
                return Some(path);
            }
        }
    }
    Some(PathBuf::from(name)).filter(|path| path.exists())
}

/// The program on a script's `#!` line, or the one that `env` would run there.
fn interpreter_of(script: &Path) -> Option<PathBuf> {
    let words = shebang(&open_file(script).ok()?)?;
    let (program, arguments) = words.split_first()?;
    if !program.ends_with("env") {
        return Some(program.clone());
    }
    let is_command =
        |word: &&OsStr| !word.as_bytes().starts_with(b"-") && !word.as_bytes().contains(&b'=');
    locate(
        arguments
            .iter()
            .map(|word| word.as_os_str())
            .find(is_command)?,
    )
}

fn not_found(name: &str) -> Error {
    if name.contains('/')
        && let Err(source) = fs::metadata(name)
    {
        return Error::open(name, source);
    }
    let mut names = Vec::new();
    for folder in search_path().into_iter().chain([".".into()]) {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            names.extend(entry.file_name().into_string());
        }
    }
    Error::NoProgram {
        name: name.to_owned(),
        near: nearest_names(name, names),
    }
}
