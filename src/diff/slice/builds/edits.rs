//! Compares the sources of two builds line by line.

use crate::base::{Pair, Side};
use crate::diff::slice::code::{CodeLine, JointCode};
use crate::diff::source::assigned;
use crate::trace::steps::SteppedFile;
use indexmap::IndexSet;
use rustc_hash::{FxHashMap, FxHashSet};
use std::cmp::Reverse;
use std::ops::Range;
use std::path::Path;
use std::time::{Duration, Instant};

/// After this long, the comparison of two long files settles for larger edits.
const LONGEST_COMPARISON: Duration = Duration::from_secs(2);
/// Each line of a hunk is compared with at most this many of the other side's.
const MAX_COMPARED_LINES: usize = 200;
/// An edited line may have moved this far out of its hunk, as when an `if` is turned round.
const MAX_MOVED_LINES: usize = 8;
/// Two lines are forms of each other if they share this many percent of their words.
const LEAST_LIKENESS: usize = 45;
/// A local constant is taken to be used within this many lines.
const MAX_LINES_TO_USE: usize = 20;

/// What became of a line in the other build.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LineChange {
    /// It is there unchanged, perhaps moved, with this number.
    Same(u32),
    /// It is there with this number, and differs only in a name that was changed throughout.
    Renamed(u32),
    /// With the number of the line that is most like it, unless it was added or deleted.
    Edited(Option<u32>),
    /// One of the sources is missing.
    Unknown,
}

impl LineChange {
    pub fn is_edit(self) -> bool {
        matches!(self, LineChange::Edited(_) | LineChange::Renamed(_))
    }
}

struct ComparedFile<'c> {
    /// An index among the other run's files.
    other: usize,
    macros: FxHashMap<&'c str, Vec<&'c str>>,
    lines: Vec<&'c str>,
    /// One for each of them.
    changes: Vec<LineChange>,
    /// The edited lines that give a name its value, or declare a function of that name.
    definitions: FxHashMap<String, Vec<Definition>>,
}

struct Definition {
    line: u32,
    /// It stands outside any function, or is a row of a table.
    is_global: bool,
}

pub struct SourceEdits<'c> {
    code: &'c JointCode,
    /// By the index of a file.
    files: Pair<FxHashMap<u32, ComparedFile<'c>>>,
}

impl<'c> SourceEdits<'c> {
    pub fn of(code: &'c JointCode) -> SourceEdits<'c> {
        let mut files: Pair<FxHashMap<u32, ComparedFile>> = Pair::default();
        for (bad, file) in code.files.bad.iter().enumerate() {
            let Some(good) = namesake(file, &code.files.good) else {
                continue;
            };
            let indexes = Pair::new(good, bad);
            let texts = Pair::of(|side| code.files[side][indexes[side]].text.as_deref());
            // Both builds were made in one folder, and the older one's source is gone.
            let both = Pair::of(|side| &code.files[side][indexes[side]]);
            let is_stale = both.good.path == both.bad.path
                && texts.good == texts.bad
                && both.good.is_newer != both.bad.is_newer;
            if let Some(texts) = texts.transpose().filter(|_| !is_stale) {
                let mut changes = compare_texts(texts);
                for side in Side::BOTH {
                    let compared = ComparedFile {
                        other: indexes[side.other()],
                        macros: macros(texts[side]),
                        lines: texts[side].lines().collect(),
                        definitions: definitions(texts[side], &changes[side]),
                        changes: std::mem::take(&mut changes[side]),
                    };
                    files[side].insert(indexes[side] as u32, compared);
                }
            }
        }
        SourceEdits { code, files }
    }

    pub fn change(&self, side: Side, line: CodeLine) -> LineChange {
        let file = line
            .file_index
            .and_then(|index| self.files[side].get(&index));
        let change = file.and_then(|it| it.changes.get((line.number as usize).checked_sub(1)?));
        change.copied().unwrap_or(LineChange::Unknown)
    }

    fn text_of(&self, side: Side, line: CodeLine) -> Option<&'c str> {
        let file = self.files[side].get(&line.file_index?)?;
        file.lines
            .get((line.number as usize).checked_sub(1)?)
            .copied()
    }

    /// The numbers of the edited lines that define a name which this line uses.
    pub fn definitions_used_by(&self, side: Side, line: CodeLine) -> Vec<u32> {
        let file = line
            .file_index
            .and_then(|index| self.files[side].get(&index));
        let Some(file) = file.filter(|it| !it.definitions.is_empty()) else {
            return Vec::new();
        };
        let mut names: IndexSet<&str> = tokens(self.text_of(side, line).unwrap_or_default())
            .into_iter()
            .collect();
        let mut numbers = Vec::new();
        let mut next = 0;
        while let Some(&name) = names.get_index(next) {
            next += 1;
            names.extend(file.macros.get(name).into_iter().flatten());
            for definition in file.definitions.get(name).into_iter().flatten() {
                if definition.is_global || is_in_scope(&file.lines, definition.line, line.number) {
                    numbers.push(definition.line);
                }
            }
        }
        numbers
    }

    /// The other run's version of the file that a line is in, and its index.
    pub fn other_file(&self, side: Side, line: CodeLine) -> Option<(u32, &'c SteppedFile)> {
        let index = self.files[side].get(&line.file_index?)?.other;
        Some((index as u32, &self.code.files[side.other()][index]))
    }
}

/// The file whose path has the longest ending in common with this one's.
fn namesake(file: &SteppedFile, others: &[SteppedFile]) -> Option<usize> {
    let shared = |other: &SteppedFile| {
        let parts = Path::new(&file.path).iter().rev();
        let both = parts.zip(Path::new(&other.path).iter().rev());
        both.take_while(|(own, other)| own == other).count()
    };
    let (index, best) = others
        .iter()
        .enumerate()
        .max_by_key(|(_, other)| shared(other))?;
    (shared(best) > 0).then_some(index)
}

/// Whether a line comes soon after a declaration, and before the end of its block.
fn is_in_scope(lines: &[&str], declaration: u32, line: u32) -> bool {
    let indent = |text: &str| text.len() - text.trim_start().len();
    let between = lines
        .get(declaration as usize - 1..line as usize)
        .unwrap_or_default();
    let mut written = between.iter().filter(|text| !text.trim().is_empty());
    (2..=MAX_LINES_TO_USE).contains(&between.len())
        && written.all(|text| indent(text) >= indent(between[0]))
}

/// The tokens of each macro that is defined in one line.
fn macros(text: &str) -> FxHashMap<&str, Vec<&str>> {
    let mut macros = FxHashMap::default();
    for line in text
        .lines()
        .filter(|line| line.trim_start().starts_with('#'))
    {
        if let ["#", "define", name, ref body @ ..] = tokens(line)[..] {
            macros.insert(name, body.to_vec());
        }
    }
    macros
}

fn definitions(text: &str, changes: &[LineChange]) -> FxHashMap<String, Vec<Definition>> {
    let mut definitions: FxHashMap<String, Vec<Definition>> = FxHashMap::default();
    // The name of the table whose rows these lines are.
    let mut table = None;
    for ((line, text), change) in (1..).zip(text.lines()).zip(changes) {
        let words = tokens(text);
        let is_outermost = !text.starts_with(char::is_whitespace);
        let before_sign = |sign: &str| words.split(|word| *word == sign).next().unwrap_or_default();
        let declared = |sign: &str| {
            before_sign(sign)
                .iter()
                .copied()
                .rfind(|word| is_name(word))
        };
        if matches!(words[..], [.., "="] | [.., "=", "{" | "["]) {
            table = declared(if words.contains(&":") { ":" } else { "[" });
        }
        let name = match words[..] {
            _ if table.is_some() => table,
            ["#", "define", name, ..] | ["const" | "static" | "let", name, ":", ..] => Some(name),
            _ if is_outermost && before_sign("=").contains(&"(") => declared("("),
            _ => assigned(text).find(|name| is_name(name)),
        };
        if let (Some(name), LineChange::Edited(_)) = (name, change) {
            let is_global = is_outermost || table.is_some();
            let all = definitions.entry(name.to_owned()).or_default();
            all.push(Definition { line, is_global });
        }
        table.take_if(|_| words.last() == Some(&";"));
    }
    definitions
}

fn is_name(token: &str) -> bool {
    token.starts_with(|first: char| first.is_alphabetic() || first == '_')
}

/// The words and signs of a line, up to a comment at its end.
fn tokens(line: &str) -> Vec<&str> {
    let is_word = |letter: char| letter.is_alphanumeric() || letter == '_';
    let mut tokens = Vec::new();
    let mut rest = line.trim_start();
    let mut is_in_string = false;
    while let Some(first) = rest.chars().next() {
        let is_comment =
            rest.starts_with("//") || rest.starts_with("/*") && rest.trim_end().ends_with("*/");
        if is_comment && !is_in_string {
            break;
        }
        is_in_string ^= first == '"';
        let len = match is_word(first) {
            true => rest.find(|letter| !is_word(letter)).unwrap_or(rest.len()),
            false => first.len_utf8(),
        };
        tokens.push(&rest[..len]);
        rest = &rest[len..];
        if !is_in_string {
            rest = rest.trim_start();
        }
    }
    tokens
}

fn compare_texts(texts: Pair<&str>) -> Pair<Vec<LineChange>> {
    let lines: Pair<Vec<Vec<&str>>> = texts.map(|text| text.lines().map(tokens).collect());
    let mut changes = lines
        .each_ref()
        .map(|it| vec![LineChange::Edited(None); it.len()]);
    let mut hunks: Vec<Pair<Range<usize>>> = Vec::new();
    let deadline = Some(Instant::now() + LONGEST_COMPARISON);
    let algorithm = similar::Algorithm::Patience;
    for operation in
        similar::capture_diff_slices_deadline(algorithm, &lines.good, &lines.bad, deadline)
    {
        let ranges = Pair::new(operation.old_range(), operation.new_range());
        if operation.tag() != similar::DiffTag::Equal {
            hunks.push(ranges);
            continue;
        }
        for (good, bad) in ranges.good.zip(ranges.bad) {
            changes.good[good] = LineChange::Same(bad as u32 + 1);
            changes.bad[bad] = LineChange::Same(good as u32 + 1);
        }
    }
    let renames = renames(&lines, &hunks);
    for side in Side::BOTH {
        let (own, other) = (&lines[side], &lines[side.other()]);
        let was_edited: Vec<bool> = changes[side.other()]
            .iter()
            .map(|it| !matches!(it, LineChange::Same(_)))
            .collect();
        for hunk in &hunks {
            let theirs = &hunk[side.other()];
            let near = theirs.start.saturating_sub(MAX_MOVED_LINES)
                ..other.len().min(theirs.end + MAX_MOVED_LINES);
            for index in hunk[side].clone() {
                let in_hunk = twin_of(&lines, hunk, side, index);
                let candidates = in_hunk
                    .into_iter()
                    .chain(near.clone().filter(|&it| was_edited[it]));
                let twin = most_alike(&own[index], other, candidates).or(in_hunk);
                let is_renamed = |twin: &usize| {
                    let both = Pair::seen_from(side, &own[index][..], &other[*twin][..]);
                    let changed = changed_names(both);
                    changed
                        .is_some_and(|it| it.iter().all(|it| renames.get(it.good) == Some(&it.bad)))
                };
                changes[side][index] = match twin.filter(is_renamed) {
                    Some(twin) => LineChange::Renamed(twin as u32 + 1),
                    None => LineChange::Edited(twin.map(|it| it as u32 + 1)),
                };
            }
        }
    }
    mark_moved(&lines, &hunks, &mut changes);
    changes
}

/// A line that was taken out in one hunk and put in, with a neighbour, in another has only moved.
fn mark_moved(
    lines: &Pair<Vec<Vec<&str>>>,
    hunks: &[Pair<Range<usize>>],
    changes: &mut Pair<Vec<LineChange>>,
) {
    let mut removed = FxHashMap::default();
    for hunk in hunks {
        for (index, two) in hunk
            .good
            .clone()
            .zip(lines.good[hunk.good.clone()].windows(2))
        {
            removed.insert(two, index);
        }
    }
    for hunk in hunks {
        for (bad, two) in hunk.bad.clone().zip(lines.bad[hunk.bad.clone()].windows(2)) {
            // A brace or a blank line is no sign of a move.
            if let Some(&good) = removed
                .get(two)
                .filter(|_| two.iter().all(|line| line.len() > 1))
            {
                for offset in 0..two.len() {
                    changes.good[good + offset] = LineChange::Same((bad + offset) as u32 + 1);
                    changes.bad[bad + offset] = LineChange::Same((good + offset) as u32 + 1);
                }
            }
        }
    }
}

fn most_alike(
    line: &[&str],
    others: &[Vec<&str>],
    among: impl Iterator<Item = usize>,
) -> Option<usize> {
    // Signs are much the same in all lines.
    fn words<'t>(line: &[&'t str]) -> FxHashSet<&'t str> {
        let is_word =
            |token: &&str| token.starts_with(|it: char| it.is_alphanumeric() || it == '_');
        line.iter().copied().filter(is_word).collect()
    }
    let own = words(line);
    let likeness = |index: &usize| {
        let other = words(&others[*index]);
        200 * own.intersection(&other).count() / (own.len() + other.len()).max(1)
    };
    let best = among
        .take(MAX_COMPARED_LINES)
        .min_by_key(|it| Reverse(likeness(it)))?;
    (likeness(&best) >= LEAST_LIKENESS).then_some(best)
}

/// The line of the other side that a line of a hunk was made from, or into.
fn twin_of(
    lines: &Pair<Vec<Vec<&str>>>,
    hunk: &Pair<Range<usize>>,
    side: Side,
    index: usize,
) -> Option<usize> {
    let (own, other) = (&hunk[side], &hunk[side.other()]);
    let by_position = (own.len() == other.len()).then(|| other.start + index - own.start);
    most_alike(&lines[side][index], &lines[side.other()], other.clone()).or(by_position)
}

/// The names in which two lines differ, if they differ in nothing else.
fn changed_names<'t>(lines: Pair<&[&'t str]>) -> Option<Vec<Pair<&'t str>>> {
    let mut changed = Vec::new();
    for (&good, &bad) in lines.good.iter().zip(lines.bad).filter(|(a, b)| a != b) {
        changed.push(Pair::new(good, bad));
    }
    let are_names = changed.iter().all(|both| both.all(|token| is_name(token)));
    (are_names && lines.good.len() == lines.bad.len()).then_some(changed)
}

/// For each old name, the new name that mostly takes its place. The old file must not have that.
fn renames<'t>(
    lines: &Pair<Vec<Vec<&'t str>>>,
    hunks: &[Pair<Range<usize>>],
) -> FxHashMap<&'t str, &'t str> {
    let old_names: FxHashSet<&str> = lines.good.iter().flatten().copied().collect();
    let mut counts: FxHashMap<Pair<&str>, usize> = FxHashMap::default();
    for hunk in hunks {
        for index in hunk.good.clone() {
            let (good, twin) = (&lines.good[index], twin_of(lines, hunk, Side::Good, index));
            let changed = twin.and_then(|twin| changed_names(Pair::new(good, &lines.bad[twin])));
            for names in changed.into_iter().flatten() {
                *counts.entry(names).or_default() += 1;
            }
        }
    }
    let mut by_old_name: FxHashMap<&str, Vec<(usize, &str)>> = FxHashMap::default();
    for (names, count) in counts {
        let replacements = by_old_name.entry(names.good).or_default();
        replacements.push((count, names.bad));
    }
    let mut renames = FxHashMap::default();
    for (old, mut replacements) in by_old_name {
        replacements.sort_unstable_by_key(|&(count, _)| Reverse(count));
        let (count, new) = replacements[0];
        let has_rival = replacements.get(1).is_some_and(|rival| rival.0 == count);
        // A name is declared and then used, so one occurrence is no renaming.
        if count > 1 && !old_names.contains(new) && !has_rival {
            renames.insert(old, new);
        }
    }
    renames
}

#[cfg(test)]
mod tests {
    use super::LineChange::{Edited, Renamed, Same};
    use super::*;

    #[test]
    fn spaces_and_comments_are_no_edits_but_the_text_of_a_string_is() {
        let good = "a = 1;\r\nputs(\"x // y\");\n";
        let bad = "a=1; // one\nputs(\"x // z\");\n";
        assert_eq!(
            compare_texts(Pair::new(good, bad)).bad,
            [Same(1), Edited(Some(2))]
        );
    }

    #[test]
    fn a_name_that_is_changed_otherwise_in_one_place_is_an_edit() {
        let good = "int n = 2;\nf(n);\ng(n, 1);\nh(1, n);\n";
        let bad = "int size = 2;\nf(size);\ng(old, 1);\nh(1, size);\n";
        let changes = compare_texts(Pair::new(good, bad));
        assert_eq!(
            changes.bad,
            [Renamed(1), Renamed(2), Edited(Some(3)), Renamed(4)]
        );
    }
}
