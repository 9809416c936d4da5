//! The short names of files.

pub fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// `libssl` for `/lib/libssl.so.3`.
pub fn library_name(path: &str) -> &str {
    let name = base_name(path);
    name.split_once(".so").map_or(name, |(stem, _)| stem)
}
