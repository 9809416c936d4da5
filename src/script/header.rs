//! The types of C headers, for `@cast(p, "stat", "<sys/stat.h>")`.
//!
//! The system's compiler makes a library with no code from the headers, and its debug info is then
//! read like that of any other module. The library is never loaded.

use crate::dwarf::{Loader, Module};
use rustc_hash::FxHashMap;
use std::cell::RefCell;
use std::process::{Command, Stdio};
use std::sync::Arc;

thread_local! {
    /// A cast is bound once for each place, and must not run the compiler each time.
    static COMPILED: RefCell<FxHashMap<String, Result<Arc<Module>, String>>> = RefCell::default();
}

/// The module with the types of `<a.h>`, or of `<a.h><b.h>`.
pub fn types_of(headers: &str, loader: &Loader) -> Result<Arc<Module>, String> {
    COMPILED.with_borrow_mut(|compiled| {
        let module = compiled.entry(headers.to_owned()).or_insert_with(|| {
            compile(headers, loader)
                .map_err(|why| format!("cannot get the types of {headers}: {why}"))
        });
        module.clone()
    })
}

fn compile(headers: &str, loader: &Loader) -> Result<Arc<Module>, String> {
    let list = headers
        .strip_prefix('<')
        .and_then(|list| list.strip_suffix('>'))
        .ok_or("write `<a.h>` or `<a.h><b.h>`")?;
    let folder = tempfile::tempdir().map_err(|error| format!("no temporary folder: {error}"))?;
    let library = folder.path().join("types.so");
    let mut compiler = Command::new("cc");
    compiler.args([
        "-g",
        "-fno-eliminate-unused-debug-types",
        "-shared",
        "-nostdlib",
        "-D_GNU_SOURCE",
    ]);
    for header in list.split("><") {
        compiler.arg("-include").arg(header);
    }
    compiler
        .args(["-xc", "/dev/null", "-o"])
        .arg(&library)
        .stdin(Stdio::null());
    let output = compiler.output().map_err(|error| {
        format!(
            "cannot run `cc`: {error}; install a C compiler, or name a program that has the type"
        )
    })?;
    if !output.status.success() {
        let errors = String::from_utf8_lossy(&output.stderr);
        let first = errors.lines().find(|line| line.contains("error"));
        return Err(first.unwrap_or("`cc` has failed").to_owned());
    }
    let module = loader.open(&library).map_err(|error| error.to_string())?;
    // This reads the debug info, which must happen before the file is removed.
    module.require_lines().map_err(|error| error.to_string())?;
    Ok(module)
}
