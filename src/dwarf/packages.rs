//! Which package has the debug info of an installed file.

use std::os::unix::ffi::OsStrExt;
use std::{fs, path::Path};

const ELSEWHERE: &str =
    "name the folder of its debug file with --debug-dir, or set DEBUGINFOD_URLS";

/// Says how to get debug info for the file. This reads the package database, so it is called only
/// when a message is shown.
pub fn remedy(path: &Path) -> String {
    if let Some(package) = debian_owner(path) {
        return format!("install {}, {ELSEWHERE}", debian_debug_package(&package));
    }
    if path.starts_with("/usr") && !path.starts_with("/usr/local") && uses_rpm() {
        let path = path.display();
        return format!("run `dnf debuginfo-install $(rpm -qf {path})`, {ELSEWHERE}");
    }
    format!("rebuild it with -g or install its debug package, {ELSEWHERE}")
}

fn uses_rpm() -> bool {
    Path::new("/var/lib/rpm").is_dir() || Path::new("/usr/lib/sysimage/rpm").is_dir()
}

fn debian_owner(path: &Path) -> Option<String> {
    let path = path.as_os_str().as_bytes();
    // Packages still list /bin and /lib, which are links into /usr.
    let spellings = [path, path.strip_prefix(b"/usr").unwrap_or(path)];
    let lines = spellings.map(|path| [b"\n", path, b"\n"].concat());
    for entry in fs::read_dir("/var/lib/dpkg/info").ok()?.flatten() {
        let name = entry.file_name();
        let Some(stem) = name.to_str().and_then(|name| name.strip_suffix(".list")) else {
            continue;
        };
        let list = fs::read(entry.path()).unwrap_or_default();
        if lines
            .iter()
            .any(|line| memchr::memmem::find(&list, line).is_some())
        {
            // The architecture can follow a colon.
            return stem.split(':').next().map(str::to_owned);
        }
    }
    None
}

/// Most packages have an automatic `-dbgsym`; these sources make a `-dbg` by hand instead.
fn debian_debug_package(package: &str) -> String {
    match debian_source(package).as_deref().unwrap_or(package) {
        "glibc" => "libc6-dbg".to_owned(),
        "binutils" => format!("{package}-dbg"),
        source if source.starts_with("python3.") => format!("{source}-dbg"),
        _ => format!(
            "{package}-dbgsym (from the distribution's debug archive; some call it {package}-dbg)"
        ),
    }
}

/// The source package, if its name is not the package's own.
fn debian_source(package: &str) -> Option<String> {
    let status = fs::read_to_string("/var/lib/dpkg/status").ok()?;
    let heading = format!("Package: {package}\n");
    let stanza = status
        .split("\n\n")
        .find(|stanza| stanza.starts_with(&heading))?;
    let source = stanza
        .lines()
        .find_map(|line| line.strip_prefix("Source: "))?;
    // A version can follow the name.
    source.split(' ').next().map(str::to_owned)
}
