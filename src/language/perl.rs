//! Perl 5.

use super::interpreter::{CodeOrigin, Interpreter, constant, starts_with_keyword};
use crate::dwarf::Module;
use crate::vars::ScriptLanguage;

/// `agents/perl/statements.c` has the layout of each.
const VERSIONS: [u32; 2] = [532, 536];
/// Parts of the paths at which distributions and Perl's own installer put its library.
const STANDARD_PATHS: [&str; 5] = [
    "/usr/share/perl/",
    "-linux-gnu/perl/",
    "/perl-base/",
    "/core_perl/",
    "/lib/perl5/5.",
];
const PACKAGE_PATHS: [&str; 2] = ["/perl5/", "/usr/local/share/perl/"];

pub struct Perl;

impl Interpreter for Perl {
    fn language(&self) -> ScriptLanguage {
        ScriptLanguage::Perl
    }

    fn program_name(&self) -> &'static str {
        "perl"
    }

    fn entry_symbols(&self) -> &'static [&'static str] {
        &["perl_parse"]
    }

    fn version(&self, module: &Module) -> Option<Result<u32, String>> {
        let minor = *constant(module, "PL_version")?.first()?;
        let version = 500 + u32::from(minor);
        // Without threads, no function takes the interpreter as its first argument.
        Some(if module.symbol_named("PL_thr_key").is_none() {
            Err(format!("Perl 5.{minor} built without threads"))
        } else if VERSIONS.contains(&version) {
            Ok(version)
        } else {
            Err(format!("Perl 5.{minor}"))
        })
    }

    fn known_versions(&self) -> &'static str {
        "Perl 5.32 or 5.36, built with threads"
    }

    fn agent(&self) -> &'static [u8] {
        include_bytes!(concat!(env!("OUT_DIR"), "/perl.so"))
    }

    fn is_made_up(&self, file: &str) -> bool {
        matches!(file, "" | "-" | "-e") || file.starts_with("(eval ")
    }

    fn origin(&self, path: &str) -> CodeOrigin {
        let has_any = |parts: &[&str]| parts.iter().any(|part| path.contains(part));
        if has_any(&["/site_perl/", "/vendor_perl/"]) {
            CodeOrigin::Package
        } else if has_any(&STANDARD_PATHS) {
            CodeOrigin::Standard
        } else if has_any(&PACKAGE_PATHS) {
            CodeOrigin::Package
        } else {
            CodeOrigin::User
        }
    }

    fn starts_loop(&self, line: &str) -> bool {
        let after_label = match line.split_once(": ") {
            Some((label, rest)) if label.chars().all(|c| c.is_alphanumeric() || c == '_') => rest,
            _ => line,
        };
        let keywords = ["for", "foreach", "while", "until", "do"];
        starts_with_keyword(after_label.trim_start(), &keywords)
    }

    fn goes_back_without_loop(&self) -> bool {
        false
    }
}
