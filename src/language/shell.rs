//! bash.

use super::interpreter::{CodeOrigin, Interpreter, starts_with_keyword};
use crate::dwarf::Module;
use crate::vars::{Data, ScriptLanguage, Value};
use object::{Object, ObjectSection};
use std::ops::RangeInclusive;

const VERSIONS: RangeInclusive<u32> = 500..=502;
/// The version follows this, for the sake of what(1).
const VERSION_MARK: &[u8] = b"@(#)Bash version ";
/// Where packages keep what scripts source, and the start-up files of a login.
const PACKAGE_PATHS: [&str; 5] = [
    "/usr/share/",
    "/usr/lib/",
    "/lib/",
    "/etc/profile",
    "/etc/bash",
];

pub struct Bash;

impl Interpreter for Bash {
    fn language(&self) -> ScriptLanguage {
        ScriptLanguage::Shell
    }

    fn program_name(&self) -> &'static str {
        "bash"
    }

    fn entry_symbols(&self) -> &'static [&'static str] {
        &["execute_command_internal"]
    }

    fn version(&self, module: &Module) -> Option<Result<u32, String>> {
        module.symbol_named("execute_command_internal")?;
        let section = module.elf().section_by_name(".rodata");
        let constants = section.and_then(|it| it.data().ok()).unwrap_or_default();
        let found = memchr::memmem::find(constants, VERSION_MARK);
        let digits = found.map(|at| &constants[at + VERSION_MARK.len()..]);
        let Some(&[major @ b'0'..=b'9', b'.', minor @ b'0'..=b'9', b'.', ..]) = digits else {
            return Some(Err("a bash of unknown version".to_owned()));
        };
        let (major, minor) = (u32::from(major - b'0'), u32::from(minor - b'0'));
        let version = major * 100 + minor;
        Some(if VERSIONS.contains(&version) {
            Ok(version)
        } else {
            Err(format!("bash {major}.{minor}"))
        })
    }

    fn known_versions(&self) -> &'static str {
        "bash 5.0 to 5.2"
    }

    fn agent(&self) -> &'static [u8] {
        include_bytes!(concat!(env!("OUT_DIR"), "/shell.so"))
    }

    fn is_made_up(&self, file: &str) -> bool {
        file == "(command line)"
    }

    fn origin(&self, path: &str) -> CodeOrigin {
        if PACKAGE_PATHS.iter().any(|start| path.starts_with(start)) {
            CodeOrigin::Package
        } else {
            CodeOrigin::User
        }
    }

    fn starts_loop(&self, line: &str) -> bool {
        let mut commands = line.split(['|', ';']).map(str::trim_start);
        commands.any(|it| starts_with_keyword(it, &["for", "while", "until", "select"]))
    }

    fn goes_back_without_loop(&self) -> bool {
        false
    }

    fn describe_error(&self, error: &Value) -> String {
        match error.data {
            Data::Signed(status) => format!("a command failed with status {status} under set -e"),
            _ => "the shell gave up, as it does for an unset variable under set -u".to_owned(),
        }
    }
}
