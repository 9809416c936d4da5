//! CPython.

use super::interpreter::{CodeOrigin, Interpreter, constant, starts_with_keyword};
use crate::dwarf::Module;
use crate::vars::ScriptLanguage;
use std::ops::RangeInclusive;

/// `agents/python/frames.c` has a row for each.
const VERSIONS: RangeInclusive<u32> = 309..=315;

pub struct Python;

impl Interpreter for Python {
    fn language(&self) -> ScriptLanguage {
        ScriptLanguage::Python
    }

    fn program_name(&self) -> &'static str {
        "python"
    }

    fn entry_symbols(&self) -> &'static [&'static str] {
        &["Py_BytesMain", "Py_Main"]
    }

    fn version(&self, module: &Module) -> Option<Result<u32, String>> {
        let has = |name| module.symbol_named(name).is_some();
        if !has("Py_GetVersion") {
            return None;
        }
        // Before 3.11 the version is only in text, but each release added functions.
        let version = match constant(module, "Py_Version") {
            Some(&[_, _, minor, major, ..]) => u32::from(major) * 100 + u32::from(minor),
            _ if has("Py_NewRef") => 310,
            _ if has("PyFrame_GetCode") => 309,
            _ => return Some(Err("a Python older than 3.9".to_owned())),
        };
        let name = format!("Python {}.{}", version / 100, version % 100);
        // Both of these builds have a longer header in each object.
        Some(if has("_Py_DecRefShared") {
            Err(format!("{name} without the GIL"))
        } else if has("_Py_PrintReferences") || has("_Py_GetObjects") {
            Err(format!("{name} built with --with-trace-refs"))
        } else if VERSIONS.contains(&version) {
            Ok(version)
        } else {
            Err(name)
        })
    }

    fn known_versions(&self) -> &'static str {
        "Python 3.9 to 3.15"
    }

    fn agent(&self) -> &'static [u8] {
        include_bytes!(concat!(env!("OUT_DIR"), "/python.so"))
    }

    fn is_made_up(&self, file: &str) -> bool {
        file.starts_with('<') && file.ends_with('>')
    }

    fn origin(&self, path: &str) -> CodeOrigin {
        if path.contains("/site-packages/") || path.contains("/dist-packages/") {
            CodeOrigin::Package
        } else if path.contains("/lib/python3.") || path.contains("/lib64/python3.") {
            CodeOrigin::Standard
        } else {
            CodeOrigin::User
        }
    }

    fn starts_loop(&self, line: &str) -> bool {
        let line = line.strip_prefix("async ").unwrap_or(line);
        starts_with_keyword(line, &["for", "while"])
    }

    fn goes_back_without_loop(&self) -> bool {
        true
    }
}
