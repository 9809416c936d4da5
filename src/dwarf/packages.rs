//! Which package has the debug info of an installed file.

use crate::base::packages::{self, PackageStatus};
use std::path::Path;

const ELSEWHERE: &str =
    "name the folder of its debug file with --debug-dir, or set DEBUGINFOD_URLS";

/// Says how to get debug info for the file. This reads the package database, so it is called only
/// when a message is shown.
pub fn remedy(path: &Path) -> String {
    if let Some(package) = packages::owner(Path::new("/"), path) {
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
    let status = PackageStatus::read(Path::new("/"));
    let source = status.field(package, "Source")?;
    // A version can follow the name.
    source.split(' ').next().map(str::to_owned)
}
