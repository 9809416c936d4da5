//! What a bad run says about its failure, and whether another run has failed in the same way.
//!
//! Nearly any change can make a program exit with 1. So a run counts as a bad one only if it also
//! complains as the bad ones do. Lines are compared by their words, without numbers and paths, since
//! those vary with the differences that do not matter. Only a file that the good runs read too must be
//! the same file.

use crate::base::{Pair, Side};
use crate::why::run::rerun::{ObservedRun, OutputStream};
use std::collections::BTreeSet;

/// Only so many lines at the end of a stream are looked at, since each is compared with each.
const MAX_LINES: usize = 300;
/// How programs say that something is wrong, in English. A line in another language still counts, as
/// one that only the bad runs print.
const COMPLAINING: [&str; 22] = [
    "abort",
    "can't",
    "cannot",
    "corrupt",
    "could not",
    "couldn't",
    "denied",
    "error",
    "exceeded",
    "exception",
    "fail",
    "fatal",
    "fault",
    "illegal",
    "invalid",
    "missing",
    "no such",
    "not found",
    "overflow",
    "panic",
    "refused",
    "unable",
];

#[derive(Clone)]
pub struct OutputLine {
    pub stream: OutputStream,
    pub text: Vec<u8>,
    words: BTreeSet<String>,
}

impl OutputLine {
    fn new(stream: OutputStream, text: &[u8]) -> OutputLine {
        let mut words = BTreeSet::new();
        let lower = String::from_utf8_lossy(text).to_lowercase();
        for token in lower.split_whitespace().filter(|it| !it.contains('/')) {
            let parts = token.split(|it: char| !it.is_alphanumeric() && it != '_');
            let plain = parts.filter(|it| !it.is_empty() && !it.contains(char::is_numeric));
            words.extend(plain.map(str::to_owned));
        }
        let text = text.to_vec();
        OutputLine {
            stream,
            text,
            words,
        }
    }

    /// At least three quarters of the words of the two are in both.
    fn is_like(&self, other: &OutputLine) -> bool {
        let shared = self.words.intersection(&other.words).count();
        4 * 2 * shared >= 3 * (self.words.len() + other.words.len())
    }

    fn is_among(&self, lines: &[OutputLine]) -> bool {
        lines.iter().any(|line| self.is_like(line))
    }

    /// An indented line is part of a backtrace, or of quoted source.
    fn complains(&self) -> bool {
        let lower = String::from_utf8_lossy(&self.text).to_lowercase();
        !lower.starts_with([' ', '\t'])
            && !lower.contains("warning:")
            && COMPLAINING.iter().any(|word| lower.contains(word))
    }
}

fn lines_of(run: &ObservedRun, stream: OutputStream) -> Vec<OutputLine> {
    let last = run.output.lines(stream).rev().take(MAX_LINES);
    let mut lines: Vec<OutputLine> = last.map(|text| OutputLine::new(stream, text)).collect();
    lines.reverse();
    lines
}

/// Of the lines that say something new, the one that best says what went wrong. A compiler's first
/// error is the cause of its others. A traceback, or a script's progress, ends with it.
fn most_telling(lines: &[OutputLine]) -> Option<&OutputLine> {
    let is_traceback = lines.iter().any(|line| line.text.starts_with(b"Traceback"));
    let first = lines.iter().find(|line| line.complains());
    // A line that ends in a colon only heads the indented ones after it.
    let unindented = lines
        .iter()
        .rfind(|it| !it.text[0].is_ascii_whitespace() && !it.text.ends_with(b":"));
    first
        .filter(|_| !is_traceback)
        .or(unindented)
        .or(lines.last())
}

/// The line that best tells how a side's runs went: one that all of them print and none of the other
/// side's does. Errors come first.
pub fn telling_line(runs: &Pair<Vec<&ObservedRun>>, side: Side) -> Option<OutputLine> {
    for stream in [OutputStream::Stderr, OutputStream::Stdout] {
        let printed: Pair<Vec<BTreeSet<&[u8]>>> = Pair::of(|side| {
            let runs = runs[side].iter();
            runs.map(|run| run.output.lines(stream).collect()).collect()
        });
        let is_own = |text: &&[u8]| {
            printed[side].iter().all(|run| run.contains(text))
                && !printed[side.other()].iter().any(|run| run.contains(text))
        };
        let own = runs[side][0].output.lines(stream).filter(is_own);
        let own: Vec<_> = own
            .take(MAX_LINES)
            .map(|it| OutputLine::new(stream, it))
            .collect();
        let found = match stream {
            OutputStream::Stderr => most_telling(&own).cloned(),
            OutputStream::Stdout => own
                .iter()
                .find(|it| it.complains())
                .or(own.first())
                .cloned(),
        };
        // A message that holds a pid or a temporary name is new in each run.
        let found = found.or_else(|| {
            let is_stderr = stream == OutputStream::Stderr;
            is_stderr.then(|| most_telling(&own_lines(runs, side, stream)).cloned())?
        });
        if found.is_some() {
            return found;
        }
    }
    None
}

/// The lines that all runs of a side print in some form, and no run of the other.
fn own_lines(runs: &Pair<Vec<&ObservedRun>>, side: Side, stream: OutputStream) -> Vec<OutputLine> {
    let lines: Pair<Vec<Vec<OutputLine>>> =
        Pair::of(|side| runs[side].iter().map(|it| lines_of(it, stream)).collect());
    let mut own = lines[side][0].clone();
    own.retain(|line| {
        !line.words.is_empty()
            && lines[side].iter().all(|run| line.is_among(run))
            && !lines[side.other()].iter().any(|run| line.is_among(run))
    });
    own
}

pub struct Complaint {
    /// What only the bad runs say.
    own: Vec<OutputLine>,
    /// All that any run has said on stderr.
    known: Vec<OutputLine>,
    /// The names of the files that the telling line is about, as far as the good runs have them too.
    files: Vec<String>,
}

/// The last component of each word of a line, any of which may name a file.
fn base_names(line: &OutputLine) -> Vec<String> {
    let text = String::from_utf8_lossy(&line.text);
    let words = text.split(|it: char| it.is_whitespace() || "'\"`:,()".contains(it));
    words
        .filter_map(|word| Some(word.rsplit('/').next()?.to_owned()))
        .collect()
}

impl Complaint {
    pub fn learn(runs: &Pair<Vec<&ObservedRun>>) -> Complaint {
        let mut own = own_lines(runs, Side::Bad, OutputStream::Stderr);
        if own.is_empty() {
            // What else differs on stdout is mostly results, which other differences change too.
            own = own_lines(runs, Side::Bad, OutputStream::Stdout);
            own.retain(OutputLine::complains);
        }
        let all = runs.iter().flatten();
        let known = all.flat_map(|run| lines_of(run, OutputStream::Stderr));
        let mut files = most_telling(&own).map(base_names).unwrap_or_default();
        let mut read = BTreeSet::new();
        for (path, record) in runs.good.iter().flat_map(|run| &run.survey.files.records) {
            if record.state.contents.is_some() || !record.reads.is_empty() {
                read.extend(path.as_path().file_name().and_then(|name| name.to_str()));
            }
        }
        files.retain(|name| read.contains(name.as_str()));
        Complaint {
            own,
            known: known.collect(),
            files,
        }
    }

    pub fn is_made_by(&self, run: &ObservedRun) -> bool {
        let stderr = lines_of(run, OutputStream::Stderr);
        let stdout = lines_of(run, OutputStream::Stdout);
        let says = |line: &OutputLine| line.is_among(&stderr) || line.is_among(&stdout);
        let is_new = |line: &OutputLine| !line.words.is_empty() && !line.is_among(&self.known);
        let says_something_new = stderr.iter().any(is_new);
        let says_some = self.own.iter().any(says);
        match most_telling(&self.own) {
            Some(main) if says(main) => {
                let mut alike = stderr
                    .iter()
                    .chain(&stdout)
                    .filter(|line| line.is_like(main));
                alike.any(|line| {
                    self.files
                        .iter()
                        .all(|file| base_names(line).contains(file))
                })
            }
            Some(main) if main.complains() => says_some && !says_something_new,
            // The bad runs may only be more talkative, because of some other difference.
            _ => !says_something_new,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::why::run::rerun::{RunOutput, RunStatus};

    fn saying(stderr: &str) -> ObservedRun {
        ObservedRun {
            status: RunStatus::Exited(1),
            output: RunOutput {
                stdout: Vec::new(),
                stderr: stderr.into(),
            },
            passed_check: None,
            written: Vec::new(),
            survey: Default::default(),
        }
    }

    fn is_same_failure(bad: &str, other: &str) -> bool {
        let (good, bad) = (saying("starting\n"), saying(bad));
        Complaint::learn(&Pair::new(vec![&good], vec![&bad])).is_made_by(&saying(other))
    }

    #[test]
    fn another_message_with_the_same_status_is_another_failure() {
        let full = "starting\napp: cannot write /tmp/a7Qz: No space left on device\n";
        assert!(is_same_failure(
            full,
            "app: cannot write /tmp/k2: No space left on device"
        ));
        assert!(!is_same_failure(
            full,
            "app: cannot write /tmp/k2: Permission denied"
        ));
        assert!(!is_same_failure(full, "starting\n"));
        assert!(is_same_failure("", "starting\n"));
        assert!(!is_same_failure("", "usage: app FILE\n"));
    }

    #[test]
    fn a_traceback_is_told_by_its_last_line_and_a_build_by_its_first_error() {
        let told = |bad: &str| {
            let (good, bad) = (saying(""), saying(bad));
            let line = telling_line(&Pair::new(vec![&good], vec![&bad]), Side::Bad);
            String::from_utf8(line.unwrap().text).unwrap()
        };
        assert_eq!(
            told("Traceback:\n  raise error\nKeyError: 3\n"),
            "KeyError: 3"
        );
        assert_eq!(
            told("a.c: warning: x\na.c: error: y\nmake: Error 1"),
            "a.c: error: y"
        );
    }
}
