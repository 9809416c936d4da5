//! Prints a comparison, to the byte as `wdiff` does, but with control characters escaped.

use super::mask::Words;
use super::{Change, Comparison, Flags};
use crate::base::escaped_lines;
use owo_colors::{OwoColorize, Style};
use std::io::{self, Write};
use std::ops::Range;

/// Stands for words that are left out.
const RULE: &str = "\n======================================================================\n";

/// How the words that only one text has are set off.
struct Emphasis<'a> {
    open: &'a str,
    close: &'a str,
    style: Style,
    each_line: bool,
}

impl Comparison<'_> {
    pub fn write(&self, out: &mut dyn Write, flags: &Flags) -> io::Result<()> {
        if !(flags.no_deleted && flags.no_inserted && flags.no_common) {
            self.write_words(out, flags)?;
        }
        if flags.statistics {
            write_statistics(
                out,
                &self.good,
                "deleted",
                self.changes.iter().map(|c| (c.good.len(), c.bad.len())),
            )?;
            write_statistics(
                out,
                &self.bad,
                "inserted",
                self.changes.iter().map(|c| (c.bad.len(), c.good.len())),
            )?;
        }
        Ok(())
    }

    fn write_words(&self, out: &mut dyn Write, flags: &Flags) -> io::Result<()> {
        let [deleted, inserted] = Emphasis::both(flags);
        // Common words keep the spacing of the bad text, unless only the good one is shown.
        let follows_good = flags.no_inserted && !flags.no_deleted;
        let common = if follows_good { &self.good } else { &self.bad };
        let mut done = 0;
        for Change { good, bad } in &self.changes {
            let here = if follows_good { good } else { bad };
            if !flags.no_common {
                write_plain(out, common, done..here.start)?;
            }
            done = here.end;
            if flags.no_common || (flags.no_deleted && flags.no_inserted) {
                out.write_all(RULE.as_bytes())?;
            }
            if !flags.no_deleted {
                deleted.write(out, &self.good, good.clone())?;
            }
            if !flags.no_inserted {
                inserted.write(out, &self.bad, bad.clone())?;
            }
        }
        if flags.no_common {
            return out.write_all(RULE.as_bytes());
        }
        write_plain(out, common, done..common.keys.len())?;
        out.write_all(common.space_before(common.keys.len()).as_bytes())
    }
}

impl Emphasis<'_> {
    fn both(flags: &Flags) -> [Emphasis<'_>; 2] {
        // Words of one kind alone need no marks.
        let is_alone = flags.no_common && (flags.no_deleted || flags.no_inserted);
        let marks = [
            (&flags.start_delete, "[-"),
            (&flags.end_delete, "-]"),
            (&flags.start_insert, "{+"),
            (&flags.end_insert, "+}"),
        ];
        let [w, x, y, z] = marks.map(|(chosen, usual)| {
            if is_alone {
                ""
            } else {
                chosen.as_deref().unwrap_or(usual)
            }
        });
        [(w, x, Style::new().red()), (y, z, Style::new().green())].map(|(open, close, style)| {
            Emphasis {
                open,
                close,
                style,
                each_line: flags.avoid_wraps,
            }
        })
    }

    fn write(&self, out: &mut dyn Write, words: &Words, range: Range<usize>) -> io::Result<()> {
        if range.is_empty() {
            return Ok(());
        }
        let mut text = escaped_lines(words.stretch(range.clone()));
        if self.each_line {
            text = text.replace('\n', &format!("{}\n{}", self.close, self.open));
        }
        write!(
            out,
            "{}{}{}{}",
            words.space_before(range.start),
            self.open,
            text.style(self.style),
            self.close
        )
    }
}

fn write_plain(out: &mut dyn Write, words: &Words, range: Range<usize>) -> io::Result<()> {
    if range.is_empty() {
        return Ok(());
    }
    write!(
        out,
        "{}{}",
        words.space_before(range.start),
        escaped_lines(words.stretch(range))
    )
}

/// `changes` has, for each change, the number of words in this text and in the other.
fn write_statistics(
    out: &mut dyn Write,
    words: &Words,
    verb: &str,
    changes: impl Iterator<Item = (usize, usize)>,
) -> io::Result<()> {
    let total = words.keys.len();
    write!(
        out,
        "{}: {total} word{}",
        words.log.name,
        if total == 1 { "" } else { "s" }
    )?;
    if total > 0 {
        let (mut alone, mut changed) = (0, 0);
        for (here, there) in changes {
            *(if there == 0 { &mut alone } else { &mut changed }) += here;
        }
        for (count, label) in [
            (total - alone - changed, "common"),
            (alone, verb),
            (changed, "changed"),
        ] {
            write!(
                out,
                "  {count} {:.0}% {label}",
                count as f64 * 100.0 / total as f64
            )?;
        }
    }
    writeln!(out)
}
