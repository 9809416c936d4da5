//! Prints a comparison, to the byte as `wdiff` does, but with control characters escaped.

use super::compare::{WordChange, WordComparison};
use super::flags::WordFlags;
use super::split::LogWords;
use crate::base::{Side, escaped, escaped_lines};
use owo_colors::{OwoColorize, Style};
use std::io::{self, Write};
use std::ops::Range;

/// Stands for words that are left out.
const SEPARATOR: &str =
    "\n======================================================================\n";

impl WordComparison<'_> {
    pub fn write(&self, out: &mut dyn Write, flags: &WordFlags) -> io::Result<()> {
        if !(flags.no_deleted && flags.no_inserted && flags.no_common) {
            self.write_words(out, flags)?;
        }
        if flags.statistics {
            self.write_statistics(out, Side::Good)?;
            self.write_statistics(out, Side::Bad)?;
        }
        Ok(())
    }

    fn words(&self, side: Side) -> &LogWords<'_> {
        match side {
            Side::Good => &self.good,
            Side::Bad => &self.bad,
        }
    }

    fn write_words(&self, out: &mut dyn Write, flags: &WordFlags) -> io::Result<()> {
        let deleted = Emphasis::new(Side::Good, flags);
        let inserted = Emphasis::new(Side::Bad, flags);
        // Common words keep the spacing of the bad text, unless only the good one is shown.
        let common_side = if flags.no_inserted && !flags.no_deleted {
            Side::Good
        } else {
            Side::Bad
        };
        let common = self.words(common_side);
        let mut next_common = 0;
        for change in &self.changes {
            let changed = change.words(common_side);
            if !flags.no_common {
                write_plain(out, common, next_common..changed.start)?;
            }
            next_common = changed.end;
            if flags.no_common || (flags.no_deleted && flags.no_inserted) {
                out.write_all(SEPARATOR.as_bytes())?;
            }
            if !flags.no_deleted {
                deleted.write(out, &self.good, change.good.clone())?;
            }
            if !flags.no_inserted {
                inserted.write(out, &self.bad, change.bad.clone())?;
            }
        }
        if flags.no_common {
            return out.write_all(SEPARATOR.as_bytes());
        }
        let end = common.keys.len();
        write_plain(out, common, next_common..end)?;
        out.write_all(common.space_before(end).as_bytes())
    }

    /// One text's line of `-s`.
    fn write_statistics(&self, out: &mut dyn Write, side: Side) -> io::Result<()> {
        let words = self.words(side);
        let total = words.keys.len();
        let plural = if total == 1 { "" } else { "s" };
        write!(out, "{}: {total} word{plural}", escaped(&words.log.name))?;
        if total == 0 {
            return writeln!(out);
        }
        let mut only_here = 0;
        let mut changed = 0;
        for change in &self.changes {
            if change.words(side.other()).is_empty() {
                only_here += change.words(side).len();
            } else {
                changed += change.words(side).len();
            }
        }
        let verb = match side {
            Side::Good => "deleted",
            Side::Bad => "inserted",
        };
        let common = total - only_here - changed;
        for (count, label) in [(common, "common"), (only_here, verb), (changed, "changed")] {
            let percent = count as f64 * 100.0 / total as f64;
            write!(out, "  {count} {percent:.0}% {label}")?;
        }
        writeln!(out)
    }
}

impl WordChange {
    fn words(&self, side: Side) -> &Range<usize> {
        match side {
            Side::Good => &self.good,
            Side::Bad => &self.bad,
        }
    }
}

/// How the words that only one text has are set off.
struct Emphasis<'a> {
    open: &'a str,
    close: &'a str,
    style: Style,
    /// The marks are closed at the end of each line, and opened again on the next.
    each_line: bool,
}

impl Emphasis<'_> {
    fn new(side: Side, flags: &WordFlags) -> Emphasis<'_> {
        let mut emphasis = match side {
            Side::Good => Emphasis {
                open: flags.start_delete.as_deref().unwrap_or("[-"),
                close: flags.end_delete.as_deref().unwrap_or("-]"),
                style: Style::new().red(),
                each_line: flags.avoid_wraps,
            },
            Side::Bad => Emphasis {
                open: flags.start_insert.as_deref().unwrap_or("{+"),
                close: flags.end_insert.as_deref().unwrap_or("+}"),
                style: Style::new().green(),
                each_line: flags.avoid_wraps,
            },
        };
        // Where only words of one kind are shown, they need no marks.
        if flags.no_common && (flags.no_deleted || flags.no_inserted) {
            emphasis.open = "";
            emphasis.close = "";
        }
        emphasis
    }

    fn write(&self, out: &mut dyn Write, words: &LogWords, range: Range<usize>) -> io::Result<()> {
        if range.is_empty() {
            return Ok(());
        }
        let Emphasis { open, close, .. } = self;
        let space = words.space_before(range.start);
        let mut text = escaped_lines(words.text_of(range));
        if self.each_line {
            text = text.replace('\n', &format!("{close}\n{open}"));
        }
        write!(out, "{space}{open}{}{close}", text.style(self.style))
    }
}

fn write_plain(out: &mut dyn Write, words: &LogWords, range: Range<usize>) -> io::Result<()> {
    if range.is_empty() {
        return Ok(());
    }
    let space = words.space_before(range.start);
    write!(out, "{space}{}", escaped_lines(words.text_of(range)))
}
