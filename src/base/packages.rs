//! Debian's database of installed packages.

use std::os::unix::ffi::OsStrExt;
use std::{fs, path::Path};

/// The package that installed `path` in the system whose root folder is `root`.
pub fn owner(root: &Path, path: &Path) -> Option<String> {
    let path = path.as_os_str().as_bytes();
    // Packages list /bin and /lib with or without the /usr into which they lead.
    let short = path.strip_prefix(b"/usr").unwrap_or(path);
    let lines = [&b""[..], b"/usr"].map(|prefix| [b"\n", prefix, short, b"\n"].concat());
    for (package, list) in file_lists(root) {
        if lines
            .iter()
            .any(|line| memchr::memmem::find(&list, line).is_some())
        {
            return Some(package);
        }
    }
    None
}

/// Each package with the paths that it installed, one on a line.
pub fn file_lists(root: &Path) -> impl Iterator<Item = (String, Vec<u8>)> {
    let entries = fs::read_dir(root.join("var/lib/dpkg/info"));
    entries.into_iter().flatten().flatten().filter_map(|entry| {
        let name = entry.file_name();
        let stem = name.to_str()?.strip_suffix(".list")?;
        // The architecture can follow a colon.
        let package = stem.split(':').next()?.to_owned();
        Some((package, fs::read(entry.path()).ok()?))
    })
}

/// What the database says of each package.
pub struct PackageStatus(String);

impl PackageStatus {
    pub fn read(root: &Path) -> PackageStatus {
        let bytes = fs::read(root.join("var/lib/dpkg/status")).unwrap_or_default();
        PackageStatus(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// One field of a package, such as `Version`.
    pub fn field(&self, package: &str, name: &str) -> Option<&str> {
        let heading = format!("Package: {package}\n");
        let mut stanzas = self.0.split("\n\n");
        let stanza = stanzas.find(|stanza| stanza.starts_with(&heading))?;
        let mut lines = stanza.lines();
        lines.find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    /// Such as `zlib1g 1:1.2.13.dfsg-1`.
    pub fn with_version(&self, package: &str) -> String {
        match self.field(package, "Version") {
            Some(version) => format!("{package} {version}"),
            None => package.to_owned(),
        }
    }
}
