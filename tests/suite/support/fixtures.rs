//! The fixtures' sources, and a cache of the programs that are built from them.

use super::process::run;
use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Mutex;

/// Flags that neither read another file from the test's folder nor write one there.
const PLAIN_FLAGS: [&str; 11] = [
    "-c",
    "-w",
    "-pthread",
    "-static",
    "-static-pie",
    "-shared",
    "-pie",
    "-no-pie",
    "-fPIC",
    "-fPIE",
    "-fno-pic",
];

/// The same, for flags that go on with a value.
const PLAIN_PREFIXES: [&str; 11] = [
    "-O",
    "-D",
    "-m",
    "-gdwarf-",
    "-std=",
    "-fno-",
    "-fsanitize=",
    "-ftls-model=",
    "-fuse-ld=",
    "--edition=",
    "-Copt-level=",
];

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/fixtures")
        .join(name)
}

/// The number of the fixture's line that ends with `/* @marker */` or `// @marker`.
#[track_caller]
pub fn marked_line(name: &str, marker: &str) -> u64 {
    let source = std::fs::read_to_string(fixture(name)).unwrap();
    let endings = [
        format!("/* @{marker} */"),
        format!("// @{marker}"),
        format!("# @{marker}"),
        format!("-- @{marker}"),
    ];
    for (number, line) in (1..).zip(source.lines()) {
        if endings.iter().any(|ending| line.ends_with(ending)) {
            return number;
        }
    }
    panic!("{name} has no line marked @{marker}");
}

/// A folder that is kept from one run of the tests to the next, until `cargo clean`.
pub(super) fn cache_folder(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    std::fs::create_dir_all(&folder).unwrap();
    folder
}

/// One run of a compiler on a fixture.
pub(super) struct Compilation<'a> {
    compiler: &'a str,
    flags: Vec<&'a str>,
    source: PathBuf,
}

impl<'a> Compilation<'a> {
    pub fn new(command: &'a str, source: &str) -> Compilation<'a> {
        let mut words = command.split_whitespace();
        Compilation {
            compiler: words.next().unwrap(),
            flags: words.collect(),
            source: fixture(source),
        }
    }

    /// Whether it gives the same single file in whichever folder it runs, so that it may be cached.
    pub fn is_self_contained(&self) -> bool {
        let is_plain = |flag: &&str| {
            PLAIN_FLAGS.contains(flag)
                || PLAIN_PREFIXES.iter().any(|prefix| flag.starts_with(prefix))
        };
        self.source.starts_with(fixture("")) && self.flags.iter().all(is_plain)
    }

    pub fn run_in(&self, folder: &Path, output: &str) {
        let mut command = Command::new(self.compiler);
        command
            .args(["-g", "-o", output])
            .arg(&self.source)
            .args(&self.flags);
        run(command.current_dir(folder).stdin(Stdio::null())).success();
    }

    /// The result in the cache, which is built first if it is not there.
    pub fn cached(&self) -> PathBuf {
        let cache = cache_folder("fixtures");
        let result = cache.join(format!("{:016x}", self.key()));
        if !result.exists() {
            // Two tests may build it at once. A link shows neither of them half a file, and never
            // replaces one that is being copied.
            let folder = tempfile::tempdir_in(&cache).unwrap();
            self.run_in(folder.path(), "program");
            if let Err(error) = std::fs::hard_link(folder.path().join("program"), &result) {
                assert_eq!(error.kind(), std::io::ErrorKind::AlreadyExists, "{error}");
            }
        }
        result
    }

    /// A hash of the command, the compiler's version, and the files that it reads.
    fn key(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        (self.compiler, &self.flags, &self.source).hash(&mut hasher);
        version_of(self.compiler).hash(&mut hasher);
        hash_with_includes(&self.source, &mut Vec::new(), &mut hasher);
        hasher.finish()
    }
}

/// Hashes a source file, and the files that it names in `#include "..."` lines.
fn hash_with_includes(file: &Path, seen: &mut Vec<Vec<u8>>, hasher: &mut DefaultHasher) {
    // A header that is not beside its source is the system's.
    let Ok(text) = std::fs::read(file) else {
        return;
    };
    if seen.contains(&text) {
        return;
    }
    text.hash(hasher);
    seen.push(text.clone());
    for line in String::from_utf8_lossy(&text).lines() {
        if let Some(rest) = line.strip_prefix("#include \"")
            && let Some((name, _)) = rest.split_once('"')
        {
            hash_with_includes(&file.with_file_name(name), seen, hasher);
        }
    }
}

fn version_of(compiler: &str) -> String {
    static VERSIONS: Mutex<BTreeMap<String, String>> = Mutex::new(BTreeMap::new());
    if let Some(version) = VERSIONS.lock().unwrap().get(compiler) {
        return version.clone();
    }
    let version = run(Command::new(compiler).arg("--version"))
        .success()
        .stdout;
    VERSIONS
        .lock()
        .unwrap()
        .insert(compiler.to_owned(), version.clone());
    version
}
