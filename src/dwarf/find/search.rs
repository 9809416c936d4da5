//! Finds a module's debug file and dwz's alternate file.
//!
//! A name never suffices: every candidate must prove by build-id or CRC that it belongs, since stale debug info would
//! put traps into the middle of instructions. One that fails is noted, and the search goes on.

use crate::dwarf::elf::file::{Elf, hex, open_file, regular};
use crate::dwarf::error::Attempt;
use crate::dwarf::{Error, Module};
use nix::fcntl::{OFlag, OpenHow, ResolveFlag};
use object::Object;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs::File, io, sync::Arc};

const SYSTEM_FOLDER: &str = "/usr/lib/debug";

/// Where debug info and source are looked for.
#[derive(Clone, Debug, Default)]
pub struct Search {
    pub debug_dirs: Vec<PathBuf>,
    pub source_dirs: Vec<PathBuf>,
    /// Old prefix and new prefix of source paths.
    pub prefix_maps: Vec<(PathBuf, PathBuf)>,
}

/// The root folder of the process that mapped a module, held open so that it outlasts that process.
#[derive(Clone)]
pub struct Root(Option<Arc<File>>);

impl Root {
    pub fn hold(path: &Path) -> Root {
        Root(
            (path != Path::new("/"))
                .then(|| File::open(path).ok().map(Arc::new))
                .flatten(),
        )
    }

    /// The path as the process sees it, and then as we do. Relative paths are ours alone.
    pub fn open_each(&self, path: &Path) -> impl Iterator<Item = io::Result<File>> {
        let theirs = self
            .0
            .iter()
            .filter(|_| path.is_absolute())
            .map(move |root| regular(open_under(root, path)?));
        theirs.chain(std::iter::once_with(|| open_file(path)))
    }
}

fn open_under(root: &File, path: &Path) -> io::Result<File> {
    let flags = OFlag::O_RDONLY | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK;
    let opened = match nix::fcntl::openat2(
        root,
        path,
        OpenHow::new()
            .flags(flags)
            .resolve(ResolveFlag::RESOLVE_IN_ROOT),
    ) {
        // Before Linux 5.6, and under old seccomp profiles. Only absolute symlinks are then resolved wrongly.
        Err(nix::Error::ENOSYS | nix::Error::EPERM) => {
            nix::fcntl::openat(root, relative(path), flags, nix::sys::stat::Mode::empty())
        }
        opened => opened,
    };
    Ok(opened?.into())
}

/// So that it can be joined to a folder.
pub fn relative(path: &Path) -> &Path {
    path.strip_prefix("/").unwrap_or(path)
}

/// One search for one file.
pub struct Hunt<'m, Check> {
    module: &'m Module,
    /// Says why a candidate is not the file.
    check: Check,
    pub tried: Vec<Attempt>,
}

impl<'m, Found, Check: Fn(Elf) -> Result<Found, String>> Hunt<'m, Check> {
    pub fn new(module: &'m Module, check: Check) -> Self {
        Hunt {
            module,
            check,
            tried: Vec::new(),
        }
    }

    pub fn among(&mut self, paths: impl IntoIterator<Item = PathBuf>) -> Option<Found> {
        paths.into_iter().find_map(|path| self.at(&path))
    }

    fn at(&mut self, path: &Path) -> Option<Found> {
        let place = path.display().to_string();
        if self.tried.iter().any(|attempt| attempt.place == place) {
            return None;
        }
        let mut outcome = "not there".to_owned();
        for opened in self.module.root.open_each(path) {
            match opened.map(|file| {
                Elf::map(&file, path)
                    .map_err(|error| error.to_string())
                    .and_then(&self.check)
            }) {
                Ok(Ok(found)) => return Some(found),
                Ok(Err(reason)) => outcome = reason,
                Err(error)
                    if matches!(
                        error.kind(),
                        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory
                    ) => {}
                Err(error) => outcome = error.to_string(),
            }
        }
        self.tried.push(Attempt { place, outcome });
        None
    }

    fn through_debuginfod(&mut self, build_id: &[u8]) -> Option<Found> {
        let debuginfod = &self.module.shared.debuginfod;
        let is_right = |file: &File| {
            Elf::map(file, self.module.path()).is_ok_and(|elf| elf.build_id() == Some(build_id))
        };
        let path = debuginfod.debug_file(build_id, self.module, &is_right, &mut self.tried)?;
        self.at(&path)
    }
}

impl Module {
    /// The file that has the DWARF, which may be the module's own.
    pub fn debug_elf(&self) -> Result<&Elf, &Error> {
        let find = || {
            if has_dwarf(&self.elf) {
                Ok(None)
            } else {
                self.find_debug_file().map(Some)
            }
        };
        Ok(self
            .debug_file
            .get_or_init(find)
            .as_ref()?
            .as_ref()
            .unwrap_or(&self.elf))
    }

    fn find_debug_file(&self) -> Result<Elf, Error> {
        let link = self.elf().gnu_debuglink().ok().flatten();
        let mut hunt = Hunt::new(self, |candidate: Elf| {
            match (self.build_id(), candidate.build_id(), link) {
                (Some(ours), Some(theirs), _) => same_build(ours, Some(theirs))?,
                (.., Some((_, crc))) if crc32fast::hash(candidate.data()) == crc => {}
                (.., Some(_)) => {
                    return Err("stale: its CRC is not the one in the debuglink".to_owned());
                }
                _ => return Err("no build-id or debuglink shows that it belongs".to_owned()),
            }
            if has_dwarf(&candidate) {
                Ok(candidate)
            } else {
                Err("it has no DWARF".to_owned())
            }
        });
        let found = hunt
            .among(self.debug_candidates(link.map(|(name, _)| Path::new(OsStr::from_bytes(name)))));
        let found = found.or_else(|| hunt.through_debuginfod(self.build_id()?));
        found.ok_or_else(|| Error::NoDebugInfo {
            path: self.path().into(),
            tried: hunt.tried,
        })
    }

    fn debug_candidates(&self, link: Option<&Path>) -> Vec<PathBuf> {
        let folder = self.path().parent().unwrap_or(Path::new("/"));
        let mut paths = self
            .build_id()
            .map(|id| self.build_id_paths(id))
            .unwrap_or_default();
        if let Some(link) = link {
            paths.extend([folder.join(link), folder.join(".debug").join(link)]);
            paths.extend(
                self.debug_folders()
                    .map(|top| top.join(relative(folder)).join(link)),
            );
        }
        let own = Path::new(self.path().file_name().unwrap_or_default());
        let with_suffix = own.with_added_extension("debug");
        for given in &self.shared.search.debug_dirs {
            paths.extend(
                link.into_iter()
                    .chain([&with_suffix, own])
                    .map(|name| given.join(name)),
            );
        }
        paths.retain(|path| path != self.path());
        paths
    }

    fn debug_folders(&self) -> impl Iterator<Item = &Path> {
        self.shared
            .search
            .debug_dirs
            .iter()
            .map(PathBuf::as_path)
            .chain([Path::new(SYSTEM_FOLDER)])
    }

    fn build_id_paths(&self, build_id: &[u8]) -> Vec<PathBuf> {
        let (head, tail) = build_id.split_at(build_id.len().min(1));
        let name = format!(".build-id/{}/{}.debug", hex(head), hex(tail));
        self.debug_folders()
            .map(|folder| folder.join(&name))
            .collect()
    }

    /// The file into which dwz moved what `debug` shares with other programs, if it did.
    pub fn find_alternate(&self, debug: &Elf) -> Result<Option<Elf>, Error> {
        let Some((name, id)) = debug
            .parsed
            .gnu_debugaltlink()
            .ok()
            .flatten()
            .or_else(|| supplement(debug))
        else {
            return Ok(None);
        };
        let name = Path::new(OsStr::from_bytes(name));
        let mut hunt = Hunt::new(self, |candidate: Elf| {
            let theirs = candidate
                .build_id()
                .or_else(|| Some(supplement(&candidate)?.1));
            same_build(id, theirs).map(|()| candidate)
        });
        // A relative name starts from where the debug file really is, not from a link to it under `.build-id`.
        let real = std::fs::canonicalize(&debug.path).unwrap_or_else(|_| debug.path.clone());
        let mut paths = vec![real.with_file_name(name)];
        paths.extend(self.build_id_paths(id));
        let tails = [
            name.strip_prefix(SYSTEM_FOLDER).unwrap_or(relative(name)),
            Path::new(name.file_name().unwrap_or_default()),
        ];
        paths.extend(
            self.shared
                .search
                .debug_dirs
                .iter()
                .flat_map(|given| tails.map(|tail| given.join(tail))),
        );
        match hunt.among(paths).or_else(|| hunt.through_debuginfod(id)) {
            Some(found) => Ok(Some(found)),
            None => Err(Error::NoAlternate {
                path: self.path().into(),
                alternate: name.into(),
                tried: hunt.tried,
            }),
        }
    }
}

fn has_dwarf(elf: &Elf) -> bool {
    elf.has_section(".debug_info") && elf.has_section(".debug_line")
}

fn same_build(ours: &[u8], theirs: Option<&[u8]>) -> Result<(), String> {
    match theirs {
        Some(theirs) if theirs == ours => Ok(()),
        Some(theirs) => Err(format!(
            "stale: its build-id is {}, not {}",
            hex(theirs),
            hex(ours)
        )),
        None => Err("it has no build-id".to_owned()),
    }
}

/// The name and checksum in `.debug_sup`, which `dwz -5` writes in place of the GNU link.
fn supplement(elf: &Elf) -> Option<(&'static [u8], &'static [u8])> {
    use gimli::Reader;
    const VERSION_AND_ROLE: usize = 3;
    let mut input = crate::dwarf::read::unit::reader(
        elf.plain_section(".debug_sup")?.1.get(VERSION_AND_ROLE..)?,
    );
    let name = input.read_null_terminated_slice().ok()?.slice();
    let len = input.read_uleb128().ok()?;
    Some((name, input.slice().get(..len as usize)?))
}
