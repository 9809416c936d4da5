//! A comparison of words in the form of `diff`'s report, for `--json`.

use super::compare::WordComparison;
use crate::diff::{Finding, FindingKind, Report, SourceLocation};

/// Two unrelated logs have a change for nearly every word.
const MAX_FINDINGS: usize = 1000;

impl WordComparison<'_> {
    /// The changes in order, as findings at lines of the good text.
    pub fn report(&self) -> Report {
        let mut report = Report {
            diverged: self.differs(),
            set_aside: self.set_aside.clone(),
            ..Report::default()
        };
        if let Some(caveat) = self.caveat() {
            report.caveats.push(caveat.into());
        }
        let count = self.changes.len();
        if count > MAX_FINDINGS {
            report.caveats.push(format!(
                "only the first {MAX_FINDINGS} of {count} changes are listed"
            ));
        }
        let mut good_line = self.good.line_counter();
        let mut bad_line = self.bad.line_counter();
        for change in self.changes.iter().take(MAX_FINDINGS) {
            let is_one_sided = change.good.is_empty() || change.bad.is_empty();
            let location = SourceLocation {
                file: self.good.log.name.clone(),
                line: good_line(change.good.start),
                ..SourceLocation::default()
            };
            let kind = if is_one_sided {
                FindingKind::Flow
            } else {
                FindingKind::Value
            };
            report.findings.push(Finding {
                bad_line: Some(bad_line(change.bad.start)),
                good: self.good.text_of(change.good.clone()).to_owned(),
                bad: self.bad.text_of(change.bad.clone()).to_owned(),
                ..Finding::new(kind, Some(location))
            });
        }
        report
    }
}
