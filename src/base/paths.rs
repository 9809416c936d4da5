//! The names of files.

use std::path::{Component, Path, PathBuf};

/// An absolute path without `.` and `..`. It goes by the text alone, and looks at no file.
pub fn cleaned(path: &Path) -> PathBuf {
    let mut clean = PathBuf::from("/");
    for component in path.components() {
        match component {
            Component::Normal(name) => clean.push(name),
            Component::ParentDir => _ = clean.pop(),
            Component::RootDir | Component::CurDir | Component::Prefix(_) => {}
        }
    }
    clean
}

/// Whether a file's name is that of a shared library, such as `libz.so` or `libz.so.1`.
pub fn is_library_name(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    match name.split_once(".so") {
        Some((_, version)) => version.bytes().all(|it| it == b'.' || it.is_ascii_digit()),
        None => false,
    }
}

pub fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// `libssl` for `/lib/libssl.so.3`.
pub fn library_name(path: &str) -> &str {
    let name = base_name(path);
    name.split_once(".so").map_or(name, |(stem, _)| stem)
}

/// The folder in which programs keep this user's caches, by the XDG base directory specification.
pub fn user_cache_folder() -> Option<PathBuf> {
    let absolute =
        |name| Some(PathBuf::from(std::env::var_os(name)?)).filter(|it| it.is_absolute());
    absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(".cache")))
}
