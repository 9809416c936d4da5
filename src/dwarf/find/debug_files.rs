//! Finds a module's debug file and dwz's alternate file.
//!
//! A name never suffices: every candidate must prove by build-id or CRC that it belongs, since stale
//! debug info would put traps into the middle of instructions. One that fails is noted, and the
//! search goes on.

use super::locator::{CandidateSearch, Locator, Search};
use super::root::relative;
use crate::base::hex;
use crate::dwarf::elf::file::{ElfFile, reader};
use crate::dwarf::error::Error;
use gimli::Reader;
use object::Object;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

pub const SYSTEM_DEBUG_FOLDER: &str = "/usr/lib/debug";

/// A file's CRC is taken in pieces of this size, which fit in the processor's cache.
const CHECKSUMMED_BYTES: usize = 64 << 10;

/// The separate file that has the DWARF of `module`.
pub fn find_debug_file(locator: &Locator, module: &ElfFile) -> Result<ElfFile, Error> {
    let link = module.parsed().gnu_debuglink().ok().flatten();
    let mut search = CandidateSearch::new(locator, |candidate: ElfFile, file: &File| {
        if let (Some(ours), Some(theirs)) = (module.build_id(), candidate.build_id()) {
            require_build(ours, Some(theirs))?;
        } else if let Some((_, crc)) = link {
            if crc_of(file).map_err(|error| error.to_string())? != crc {
                return Err("stale: its CRC is not the one in the debuglink".to_owned());
            }
        } else {
            return Err("no build-id or debuglink shows that it belongs".to_owned());
        }
        if !candidate.has_dwarf() {
            return Err("it has no DWARF".to_owned());
        }
        Ok(candidate)
    });
    let link_name = link.map(|(name, _)| Path::new(OsStr::from_bytes(name)));
    search
        .among(&debug_file_candidates(locator.search(), module, link_name))
        .or_else(|| search.through_debuginfod(module.build_id()?))
        .ok_or_else(|| Error::NoDebugInfo {
            path: module.path().into(),
            tried: search.tried,
        })
}

/// The file into which dwz moved what `debug` shares with other programs, if it did.
pub fn find_alternate(
    locator: &Locator,
    module: &Path,
    debug: &ElfFile,
) -> Result<Option<ElfFile>, Error> {
    let gnu_link = debug.parsed().gnu_debugaltlink().ok().flatten();
    let Some((name, id)) = gnu_link.or_else(|| supplement(debug)) else {
        return Ok(None);
    };
    let name = Path::new(OsStr::from_bytes(name));
    let mut search = CandidateSearch::new(locator, |candidate: ElfFile, _: &File| {
        let checksum = supplement(&candidate).map(|(_, checksum)| checksum);
        require_build(id, candidate.build_id().or(checksum))?;
        Ok(candidate)
    });
    // A relative name starts from where the debug file really is, not from a link to it under
    // `.build-id`.
    let real = std::fs::canonicalize(debug.path()).unwrap_or_else(|_| debug.path().into());
    let mut paths = vec![real.with_file_name(name)];
    paths.extend(build_id_paths(locator.search(), id));
    for given in &locator.search().debug_dirs {
        paths.push(
            given.join(
                name.strip_prefix(SYSTEM_DEBUG_FOLDER)
                    .unwrap_or(relative(name)),
            ),
        );
        paths.push(given.join(name.file_name().unwrap_or_default()));
    }
    match search
        .among(&paths)
        .or_else(|| search.through_debuginfod(id))
    {
        Some(found) => Ok(Some(found)),
        None => Err(Error::NoAlternate {
            path: module.into(),
            alternate: name.into(),
            tried: search.tried,
        }),
    }
}

/// In the order that the manual gives. `link` is the name in `.gnu_debuglink`.
fn debug_file_candidates(search: &Search, module: &ElfFile, link: Option<&Path>) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    if let Some(id) = module.build_id() {
        paths.extend(build_id_paths(search, id));
    }
    if let Some(link) = link {
        let folder = module.path().parent().unwrap_or(Path::new("/"));
        paths.push(folder.join(link));
        paths.push(folder.join(".debug").join(link));
        for top in debug_folders(search) {
            paths.push(top.join(relative(folder)).join(link));
        }
    }
    let own = Path::new(module.path().file_name().unwrap_or_default());
    for given in &search.debug_dirs {
        paths.extend(link.map(|link| given.join(link)));
        paths.push(given.join(own.with_added_extension("debug")));
        paths.push(given.join(own));
    }
    paths.retain(|path| path != module.path());
    paths
}

fn debug_folders(search: &Search) -> impl Iterator<Item = &Path> {
    let given = search.debug_dirs.iter().map(PathBuf::as_path);
    given.chain([Path::new(SYSTEM_DEBUG_FOLDER)])
}

fn build_id_paths(search: &Search, build_id: &[u8]) -> Vec<PathBuf> {
    let (head, tail) = build_id.split_at(build_id.len().min(1));
    let name = format!(".build-id/{}/{}.debug", hex(head), hex(tail));
    debug_folders(search)
        .map(|folder| folder.join(&name))
        .collect()
}

fn require_build(ours: &[u8], theirs: Option<&[u8]>) -> Result<(), String> {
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

fn crc_of(file: &File) -> io::Result<u32> {
    let mut hasher = crc32fast::Hasher::new();
    let mut buffer = vec![0; CHECKSUMMED_BYTES];
    let mut offset = 0;
    loop {
        let len = file.read_at(&mut buffer, offset)?;
        if len == 0 {
            return Ok(hasher.finalize());
        }
        hasher.update(&buffer[..len]);
        offset += len as u64;
    }
}

/// The name and the checksum in `.debug_sup`, which `dwz -5` writes in place of the GNU link.
fn supplement(elf: &ElfFile) -> Option<(&'static [u8], &'static [u8])> {
    let (_, bytes) = elf.plain_section(".debug_sup")?;
    let mut input = reader(bytes);
    let _version = input.read_u16().ok()?;
    let _is_supplementary = input.read_u8().ok()?;
    let name = input.read_null_terminated_slice().ok()?.slice();
    let len = input.read_uleb128().ok()?;
    Some((name, input.slice().get(..len as usize)?))
}
