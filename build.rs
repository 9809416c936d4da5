//! Compiles the agents in `agents/`, which `src/language/` embeds.

use std::path::{Path, PathBuf};

/// Each is a folder of `agents/`.
const AGENTS: [&str; 4] = ["python", "shell", "perl", "lua"];

/// An agent has no C library and no thread-local storage, and the tracer links it through its global
/// offset table alone. It reads the interpreter's structures through types of its own.
const FLAGS: [&str; 15] = [
    "-std=gnu11",
    "-O2",
    "-Wall",
    "-Wextra",
    "-shared",
    "-fPIC",
    "-nostdlib",
    "-ffreestanding",
    "-fno-plt",
    "-fno-stack-protector",
    "-fno-strict-aliasing",
    "-fno-asynchronous-unwind-tables",
    "-fvisibility=hidden",
    "-Wl,-Bsymbolic",
    "-Wl,-z,norelro",
];

fn sources_in(folder: &Path) -> Vec<PathBuf> {
    let mut sources = Vec::new();
    for entry in folder.read_dir().expect("the agents' folders exist") {
        let path = entry.expect("the agents' folders can be read").path();
        if path.extension().is_some_and(|extension| extension == "c") {
            sources.push(path);
        }
    }
    sources.sort();
    sources
}

fn main() {
    println!("cargo::rerun-if-changed=agents");
    let output = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    // Only its path is used: CFLAGS may ask for sanitizers or hardening, which need a C library.
    let compiler = cc::Build::new().get_compiler();
    for agent in AGENTS {
        let result = std::process::Command::new(compiler.path())
            .args(FLAGS)
            .args(sources_in(Path::new("agents")))
            .args(sources_in(&Path::new("agents").join(agent)))
            .arg("-o")
            .arg(output.join(format!("{agent}.so")))
            .output()
            .expect("a C compiler is installed");
        for line in String::from_utf8_lossy(&result.stderr).lines() {
            println!("cargo::warning={line}");
        }
        assert!(
            result.status.success(),
            "the {agent} agent does not compile"
        );
    }
}
