//! Source files: their names in line tables, and their text.

use super::search::relative;
use crate::dwarf::read::unit::{Reader, Unit};
use crate::dwarf::{Module, Place};
use crate::matcher::Glob;
use rustc_hash::FxHashSet;
use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

/// SQLite's amalgamation is 9 MB.
const MAX_SOURCE_BYTES: u64 = 64 << 20;

#[derive(Debug)]
pub struct SourceFile {
    /// The line table's folder joined to its name, not normalised.
    pub path: String,
    pub compile_dir: Option<String>,
    /// `path` from the compiler's working directory, normalised.
    pub full_path: String,
    /// Where it was compiled, byte for byte, if that is not UTF-8.
    exact: Option<PathBuf>,
    /// The same for one file in any unit, however each spells it.
    pub key: u64,
    /// The same for files of one name. gcc's LTO units escape `-ffile-prefix-map`, so their folders can differ from
    /// those of the units that declare their functions.
    pub name_key: u64,
}

impl SourceFile {
    fn read(
        unit: &Unit,
        header: &gimli::LineProgramHeader<Reader>,
        index: u64,
    ) -> Option<SourceFile> {
        let text = |value| Some(unit.gimli().attr_string(value).ok()?.to_string_lossy());
        let entry = header.file(index)?;
        let path = join(
            &entry.directory(header).and_then(text).unwrap_or_default(),
            &text(entry.path_name())?,
        );
        let compile_dir = unit
            .raw
            .comp_dir
            .map(|folder| folder.to_string_lossy().into_owned());
        // Folder 0 is the working directory itself.
        let base = compile_dir
            .as_deref()
            .filter(|_| entry.directory_index() != 0)
            .unwrap_or_default();
        let full_path = normalised(&join(base, &path));
        let hash = |text: &str| xxhash_rust::xxh3::xxh3_64(text.as_bytes());
        let name_key = hash(path.rsplit('/').next().unwrap_or_default());
        let exact = full_path.contains(char::REPLACEMENT_CHARACTER).then(|| {
            let parts = entry
                .directory(header)
                .filter(|_| entry.directory_index() != 0)
                .into_iter()
                .chain([entry.path_name()]);
            let parts = unit
                .raw
                .comp_dir
                .into_iter()
                .chain(parts.flat_map(|part| unit.gimli().attr_string(part)));
            parts.map(|part| OsStr::from_bytes(part.slice())).collect()
        });
        Some(SourceFile {
            path,
            compile_dir,
            exact,
            key: hash(&full_path),
            name_key,
            full_path,
        })
    }

    pub fn matches(&self, pattern: &Glob) -> bool {
        pattern.matches_path(&self.path) || pattern.matches_path(&self.full_path)
    }
}

fn join(folder: &str, name: &str) -> String {
    if folder.is_empty() || name.starts_with('/') {
        name.to_owned()
    } else {
        [folder.trim_end_matches('/'), "/", name].concat()
    }
}

fn normalised(path: &str) -> String {
    let mut kept: Vec<&str> = Vec::new();
    for (index, part) in path.split('/').enumerate() {
        match part {
            "" if index > 0 => {}
            "." => {}
            ".." if kept.last().is_some_and(|last| !["", ".."].contains(last)) => drop(kept.pop()),
            _ => kept.push(part),
        }
    }
    kept.join("/")
}

/// A unit's file table, each entry read when it is first needed.
pub type Files = OnceLock<Box<[OnceLock<Option<Arc<SourceFile>>>]>>;

impl Unit {
    /// The file that `DW_AT_decl_file` or a line-table row means by `index`.
    pub fn file(&'static self, index: u64) -> Option<&'static Arc<SourceFile>> {
        let unit = self.with_lines();
        let header = unit.raw.line_program.as_ref()?.header();
        let files = unit.files.get_or_init(|| {
            (0..=header.file_names().len())
                .map(|_| OnceLock::new())
                .collect()
        });
        files
            .get(index as usize)?
            .get_or_init(|| SourceFile::read(unit, header, index).map(Arc::new))
            .as_ref()
    }

    pub fn files(&'static self) -> impl Iterator<Item = &'static Arc<SourceFile>> {
        let count = self
            .with_lines()
            .raw
            .line_program
            .as_ref()
            .map_or(0, |program| program.header().file_names().len());
        (0..=count as u64).filter_map(|index| self.file(index))
    }

    fn with_lines(&'static self) -> &'static Unit {
        self.store.links.skeleton.unwrap_or(self)
    }
}

impl Module {
    /// The text of a source file: through the prefix maps, where it was compiled, in the source folders, or from
    /// debuginfod.
    pub fn source(&self, file: &SourceFile) -> Option<Arc<[u8]>> {
        let read = |path: PathBuf| {
            let mut text = Vec::new();
            self.root
                .open_each(&path)
                .flatten()
                .next()?
                .take(MAX_SOURCE_BYTES)
                .read_to_end(&mut text)
                .ok()?;
            Some(text.into())
        };
        let download = || {
            self.shared.debuginfod.source(
                self,
                Some(&file.full_path).filter(|path| path.starts_with('/'))?,
            )
        };
        self.source_candidates(file)
            .into_iter()
            .find_map(read)
            .or_else(|| read(download()?))
    }

    /// Downloads what debuginfod has of these places' sources, so that `source` has them after `Loader::go_offline`.
    pub fn fetch_sources<'p>(&self, places: impl IntoIterator<Item = &'p Place>) {
        if self.shared.debuginfod.is_enabled() {
            let mut seen = FxHashSet::default();
            let files = places.into_iter().filter_map(|place| place.file.as_deref());
            files
                .filter(|file| seen.insert(file.key))
                .for_each(|file| drop(self.source(file)));
        }
    }

    fn source_candidates(&self, file: &SourceFile) -> Vec<PathBuf> {
        let search = &self.shared.search;
        let (full, spelled) = (Path::new(&file.full_path), Path::new(&file.path));
        let mut paths = Vec::new();
        for (old, new) in &search.prefix_maps {
            // A relative path is under `.`, which is what `-ffile-prefix-map=$PWD=.` leaves.
            let forms = [
                full.to_owned(),
                spelled.to_owned(),
                Path::new(".").join(full),
            ];
            paths.extend(
                forms
                    .iter()
                    .filter_map(|form| Some(new.join(form.strip_prefix(old).ok()?))),
            );
        }
        let tails = |path| {
            std::iter::successors(Some(relative(path)), |tail: &&Path| {
                tail.strip_prefix(tail.iter().next()?).ok()
            })
        };
        let moved = tails(full).flat_map(|tail| {
            search
                .source_dirs
                .iter()
                .map(move |folder| folder.join(tail))
        });
        // `..` after a symbolic link leads elsewhere than the normalised path does.
        let original = [
            Path::new(file.compile_dir.as_deref().unwrap_or_default()).join(spelled),
            full.to_owned(),
        ];
        paths
            .into_iter()
            .chain(moved)
            .chain(original)
            .chain(file.exact.clone())
            .collect()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn normalising_keeps_the_root_and_leading_parents() {
        assert_eq!(super::normalised("/a/./b//../c.c"), "/a/c.c");
        assert_eq!(super::normalised("./posix/../../x.h"), "../x.h");
    }
}
