//! The filters of `show`, for a log. A log has no fields, so each filter is met by any word of a
//! record's header.

use crate::matcher::Glob;
use crate::show::{EventFilter, FilePattern};

/// Whether there is a filter other than by time.
pub fn looks_at_words(filter: &EventFilter) -> bool {
    !filter.pids.is_empty()
        || !filter.threads.is_empty()
        || !filter.functions.is_empty()
        || !filter.files.is_empty()
}

pub fn accepts_header(filter: &EventFilter, header: &[u8]) -> bool {
    if !looks_at_words(filter) {
        return true;
    }
    let header = String::from_utf8_lossy(header);
    has_id(&header, &filter.pids)
        && has_id(&header, &filter.threads)
        && has_function(&header, &filter.functions)
        && has_file(&header, &filter.files)
}

/// The runs of letters, digits and `punctuation`.
fn words<'h>(header: &'h str, punctuation: &'static str) -> impl Iterator<Item = &'h str> {
    header.split(move |c: char| !c.is_alphanumeric() && !punctuation.contains(c))
}

fn has_id(header: &str, ids: &[i32]) -> bool {
    // A dot is part of a word here, so that neither half of a timestamp is taken for an id.
    let is_wanted = |word: &str| word.parse().is_ok_and(|id| ids.contains(&id));
    ids.is_empty() || words(header, "_.").any(is_wanted)
}

fn has_function(header: &str, globs: &[Glob]) -> bool {
    let is_wanted = |name: &str| globs.iter().any(|glob| glob.matches(name));
    // A colon separates DTrace's `function:probe`, and is part of C++'s `Class::~Class`.
    globs.is_empty()
        || words(header, "_").any(is_wanted)
        || words(header, "_:~").any(|word| is_wanted(word.trim_matches(':')))
}

fn has_file(header: &str, patterns: &[FilePattern]) -> bool {
    let is_wanted = |word: &str| {
        let (path, after) = word.split_once(':').unwrap_or((word, ""));
        let line = after.split(':').next().and_then(|line| line.parse().ok());
        patterns.iter().any(|pattern| {
            let has_line = pattern.lines.is_none() || line.is_some_and(|it| pattern.has_line(it));
            pattern.glob.matches_path(path) && has_line
        })
    };
    patterns.is_empty()
        || words(header, "_./-+").any(is_wanted)
        || words(header, "_./-+:").any(is_wanted)
}
