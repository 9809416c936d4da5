//! What the command line says about SystemTap's language.
//!
//! Under the name `stap` a script does what it does in SystemTap, also where stepdiff under its own
//! name accepts more or says more. So a script that is written here runs there too, and what reads
//! its output goes on working.

/// The release whose language we speak.
pub const SYSTEMTAP_RELEASE: &str = "4.8";

#[derive(Clone, Default)]
pub struct Dialect {
    /// The command is named `stap`.
    pub is_stap: bool,
    /// `--compatible`
    pub compatible: Option<String>,
    /// `-u`
    pub keeps_unused_code: bool,
    /// `--skip-badvars`
    pub skips_bad_variables: bool,
    /// `-vv`
    pub repeats_warnings: bool,
}

impl Dialect {
    /// The release of SystemTap to pretend to be.
    pub fn release(&self) -> &str {
        self.compatible.as_deref().unwrap_or(SYSTEMTAP_RELEASE)
    }

    /// Whether `(p)[0]` is what `p` points to. Before, it was two statements.
    pub fn indexes_pointers(&self) -> bool {
        self.is_at_least(&[2, 6])
    }

    /// Whether the `@sum` of nothing is 0. Before, it was an error.
    pub fn sums_empty_aggregates(&self) -> bool {
        self.is_at_least(&[1, 5])
    }

    fn is_at_least(&self, release: &[u64]) -> bool {
        self.compatible
            .as_deref()
            .is_none_or(|text| *version_numbers(text) >= *release)
    }
}

/// The numbers in a version such as `6.1.0-18`, by which versions sort.
pub fn version_numbers(text: &str) -> Vec<u64> {
    let runs_of_digits = text.split(|c: char| !c.is_ascii_digit());
    runs_of_digits
        .filter_map(|digits| digits.parse().ok())
        .collect()
}
