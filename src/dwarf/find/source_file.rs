//! The name of a source file, as a line table gives it.

use crate::dwarf::elf::file::Reader;
use crate::matcher::Glob;
use serde::{Deserialize, Serialize};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use xxhash_rust::xxh3::xxh3_64;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SourceFile {
    /// The line table's folder joined to its name, not normalised.
    pub path: String,
    pub compile_dir: Option<String>,
    /// `path` from the compiler's working directory, normalised.
    pub full_path: String,
    /// Where it was compiled, byte for byte, if that is not UTF-8.
    pub exact_path: Option<OsString>,
    /// The same for one file in any unit, however each spells it.
    pub key: u64,
    /// The same for files of one name. gcc's LTO units escape `-ffile-prefix-map`, so their folders
    /// can differ from those of the units that declare their functions.
    pub name_key: u64,
}

impl SourceFile {
    /// Reads one entry of the file table in the unit's line program.
    pub fn read(unit: gimli::UnitRef<Reader>, index: u64) -> Option<SourceFile> {
        let header = unit.line_program.as_ref()?.header();
        let entry = header.file(index)?;
        let name = unit.attr_string(entry.path_name()).ok()?;
        let folder = entry
            .directory(header)
            .and_then(|value| unit.attr_string(value).ok());
        let folder_text = folder
            .map(|folder| folder.to_string_lossy())
            .unwrap_or_default();
        let path = join(&folder_text, &name.to_string_lossy());
        let compile_dir = unit
            .comp_dir
            .map(|folder| folder.to_string_lossy().into_owned());
        // Folder 0 is the working directory itself.
        let is_in_compile_dir = entry.directory_index() == 0;
        let full_path = match &compile_dir {
            Some(base) if !is_in_compile_dir => normalised(&join(base, &path)),
            _ => normalised(&path),
        };
        let mut exact_path = None;
        if full_path.contains(char::REPLACEMENT_CHARACTER) {
            let folder = if is_in_compile_dir { None } else { folder };
            let parts = [unit.comp_dir, folder, Some(name)].into_iter().flatten();
            let joined: PathBuf = parts.map(|part| OsStr::from_bytes(part.slice())).collect();
            exact_path = Some(joined.into());
        }
        Some(SourceFile {
            key: xxh3_64(full_path.as_bytes()),
            name_key: xxh3_64(crate::base::base_name(&path).as_bytes()),
            path,
            compile_dir,
            full_path,
            exact_path,
        })
    }

    /// The file at a path that already includes the compiler's working directory.
    pub fn at(path: &str) -> SourceFile {
        let full_path = normalised(path);
        SourceFile {
            key: xxh3_64(full_path.as_bytes()),
            name_key: xxh3_64(crate::base::base_name(path).as_bytes()),
            path: path.to_owned(),
            compile_dir: None,
            full_path,
            exact_path: None,
        }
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

#[cfg(test)]
mod tests {
    #[test]
    fn normalising_keeps_the_root_and_leading_parents() {
        assert_eq!(super::normalised("/a/./b//../c.c"), "/a/c.c");
        assert_eq!(super::normalised("./posix/../../x.h"), "../x.h");
    }
}
