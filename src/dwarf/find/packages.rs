//! Which package has the debug info of an installed file.

use std::os::unix::ffi::OsStrExt;
use std::{fs, path::Path};

const ELSEWHERE: &str =
    "name the folder of its debug file with --debug-dir, or set DEBUGINFOD_URLS";

/// Reads the package database, so it is called only when a message is shown.
pub fn remedy(path: &Path) -> String {
    let uses_rpm = || {
        ["/var/lib/rpm", "/usr/lib/sysimage/rpm"]
            .iter()
            .any(|folder| Path::new(folder).is_dir())
    };
    match debian_owner(path) {
        Some(package) => format!("install {}, {ELSEWHERE}", debian_debug_package(&package)),
        None if path.starts_with("/usr") && !path.starts_with("/usr/local") && uses_rpm() => {
            format!(
                "run `dnf debuginfo-install $(rpm -qf {})`, {ELSEWHERE}",
                path.display()
            )
        }
        None => format!("rebuild it with -g or install its debug package, {ELSEWHERE}"),
    }
}

fn debian_owner(path: &Path) -> Option<String> {
    let path = path.as_os_str().as_bytes();
    // Packages still list /bin and /lib, which are links into /usr.
    let lines = [path, path.strip_prefix(b"/usr").unwrap_or(path)]
        .map(|path| [b"\n", path, b"\n"].concat());
    let names_it = |list: Vec<u8>| {
        lines
            .iter()
            .any(|line| memchr::memmem::find(&list, line).is_some())
    };
    fs::read_dir("/var/lib/dpkg/info")
        .ok()?
        .flatten()
        .find_map(|entry| {
            let name = entry.file_name().into_string().ok()?;
            let package = name.strip_suffix(".list")?.split(':').next()?;
            fs::read(entry.path())
                .is_ok_and(names_it)
                .then(|| package.to_owned())
        })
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

fn debian_source(package: &str) -> Option<String> {
    let status = fs::read_to_string("/var/lib/dpkg/status").ok()?;
    let heading = format!("Package: {package}\n");
    let stanza = status
        .split("\n\n")
        .find(|stanza| stanza.starts_with(&heading))?;
    Some(
        stanza
            .lines()
            .find_map(|line| line.strip_prefix("Source: "))?
            .split(' ')
            .next()?
            .to_owned(),
    )
}
