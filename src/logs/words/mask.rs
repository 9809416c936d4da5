//! Splits a log into words, and gives each a key in which pids and addresses are masked.
//!
//! A log has no types, so these are guesses, and they lean towards showing a difference. An address is a number in
//! the ranges that Linux randomises, which leaves null and small values alone. A pid is a number that the log itself
//! calls one, or one that fills a first column; once known, it is masked wherever it stands, if it is too large to
//! be there by chance. Both logs are masked with the pids of both, or a size that happened to equal one run's pid
//! would become a difference.

use super::{Flags, Log};
use crate::diff::Noise;
use regex::Regex;
use rustc_hash::{FxHashMap, FxHashSet};
use std::ops::{Range, RangeInclusive};
use std::sync::LazyLock;

/// 0 and 1 mean something: no process, and init.
const PIDS: RangeInclusive<u64> = 2..=1 << 22;
/// A smaller pid is masked only where the log calls it one.
const DISTINCTIVE_PID: u64 = 1000;
/// Position-independent programs, their heaps, libraries and stacks.
const RANDOMISED: Range<u64> = 0x5500_0000_0000..0x8000_0000_0000;
const KERNEL_HEAP: Range<u64> = 0xffff_8000_0000_0000..0xffff_f000_0000_0000;
/// The heap of a program at a fixed address, which moves by whole pages.
const LOW_HEAP: Range<u64> = 0x40_0000..0x4200_0000;

/// In each branch the one group is the pid.
static NAMED_PID: LazyLock<Regex> = LazyLock::new(|| {
    let branches = [
        r#"(?i:(?:\b|_)(?:p?pid|tid|tgid|pgid|lwp|process)|get(?:p?pid|tid)\(\))"?[ =:#(]+"?([0-9]+)\b"#,
        r"/(?:proc|task)/([0-9]+)\b",
        // syslog, and SystemTap's thread_indent.
        r"(?:^| )[A-Za-z][\w./-]*\[([0-9]+)\]:",
        r"^ *[0-9]+ [\w.-]+\(([0-9]+)\):",
        // Valgrind and the sanitisers.
        r"^==([0-9]+)==",
        // A probe point or a system call after a first column.
        r"^ *([0-9]+) +[a-z_][a-z_0-9]*\(",
    ];
    Regex::new(&format!("(?-u){}", branches.join("|"))).expect("a valid pattern")
});

pub struct Words<'a> {
    pub log: &'a Log,
    spans: Vec<Range<u32>>,
    pub keys: Vec<u64>,
    /// For each word, a rule that masked part of it.
    pub masked: Vec<Option<Noise>>,
}

impl<'a> Words<'a> {
    pub fn word(&self, index: usize) -> &'a str {
        self.stretch(index..index + 1)
    }

    /// From the start of the first word to the end of the last.
    pub fn stretch(&self, words: Range<usize>) -> &'a str {
        if words.is_empty() {
            ""
        } else {
            &self.log.text[self.start(words.start)..self.spans[words.end - 1].end as usize]
        }
    }

    /// The white space before a word, or before the end of the text.
    pub fn space_before(&self, index: usize) -> &'a str {
        let start = index
            .checked_sub(1)
            .map_or(0, |previous| self.spans[previous].end as usize);
        &self.log.text[start..self.start(index)]
    }

    /// Gives the line of each word that it is asked about, in rising order.
    pub fn line_counter(&self) -> impl FnMut(usize) -> u32 {
        let (mut offset, mut line) = (0, 1);
        move |index| {
            let start = self.start(index).min(self.log.text.len().saturating_sub(1));
            line +=
                memchr::memchr_iter(b'\n', &self.log.text.as_bytes()[offset..start]).count() as u32;
            offset = start;
            line
        }
    }

    fn start(&self, index: usize) -> usize {
        self.spans
            .get(index)
            .map_or(self.log.text.len(), |span| span.start as usize)
    }
}

/// Part of a line that counts as the same in any run.
struct Masked {
    span: Range<usize>,
    rule: Noise,
}

pub struct Masks<'a> {
    flags: &'a Flags,
    pids: FxHashSet<u64>,
    first_column_is_pid: bool,
}

impl<'a> Masks<'a> {
    pub fn learn(logs: [&Log; 2], flags: &'a Flags) -> Masks<'a> {
        let mut masks = Masks {
            flags,
            pids: FxHashSet::default(),
            first_column_is_pid: false,
        };
        if flags.no_mask {
            return masks;
        }
        let survey = |log: &Log| {
            let named = log
                .text
                .lines()
                .flat_map(|line| named_pids(line).filter_map(|span| line[span].parse().ok()));
            (named.collect::<FxHashSet<u64>>(), pid_column(log))
        };
        let (good, bad) = rayon::join(|| survey(logs[0]), || survey(logs[1]));
        masks.pids.extend(good.0.into_iter().chain(bad.0));
        // A column of status codes or line numbers would have some number in both logs.
        if let (Some(good), Some(bad)) = (good.1, bad.1)
            && good.is_disjoint(&bad)
        {
            masks.first_column_is_pid = true;
            masks.pids.extend(good.into_iter().chain(bad));
        }
        masks.pids.retain(|&pid| pid >= DISTINCTIVE_PID);
        masks
    }

    pub fn split<'l>(&self, log: &'l Log) -> Words<'l> {
        let mut words = Words {
            log,
            spans: Vec::new(),
            keys: Vec::new(),
            masked: Vec::new(),
        };
        let mut offset = 0;
        for line in log.text.split_terminator('\n') {
            self.split_line(line, offset, &mut words);
            offset += line.len() + 1;
        }
        words
    }

    /// White space inside a mask does not end a word, so a masked date may be padded in any way.
    fn split_line(&self, line: &str, offset: usize, words: &mut Words) {
        let mut masks = self.masks_in(line).into_iter().peekable();
        let (bytes, mut at, mut key) = (line.as_bytes(), 0, Vec::new());
        while at < bytes.len() {
            let (start, mut rule) = (at, None);
            key.clear();
            while at < bytes.len() {
                if let Some(mask) = masks.next_if(|mask| mask.span.start <= at) {
                    // No text holds the byte 0xff.
                    key.extend((mask.span.start == at).then_some(0xff));
                    (at, rule) = (at.max(mask.span.end), Some(mask.rule));
                } else if matches!(bytes[at], b' ' | b'\t' | b'\x0b' | b'\x0c') {
                    break;
                } else {
                    key.push(bytes[at]);
                    at += 1;
                }
            }
            if at > start {
                words
                    .spans
                    .push((offset + start) as u32..(offset + at) as u32);
                words.keys.push(self.hash(&key));
                words.masked.push(rule);
            }
            at += 1;
        }
    }

    fn hash(&self, key: &[u8]) -> u64 {
        if self.flags.ignore_case {
            return xxhash_rust::xxh3::xxh3_64(
                String::from_utf8_lossy(key).to_lowercase().as_bytes(),
            );
        }
        xxhash_rust::xxh3::xxh3_64(key)
    }

    /// In order of their starts; they may overlap.
    fn masks_in(&self, line: &str) -> Vec<Masked> {
        let own = self
            .flags
            .mask
            .iter()
            .flat_map(|mask| mask.find_iter(line))
            .filter(|found| !found.is_empty());
        let mut masks: Vec<_> = own
            .map(|found| Masked {
                span: found.range(),
                rule: Noise::Unstable,
            })
            .collect();
        if !self.flags.no_mask {
            let column = first_column(line)
                .filter(|_| self.first_column_is_pid)
                .map(|(span, _)| span);
            masks.extend(named_pids(line).chain(column).map(|span| Masked {
                span,
                rule: Noise::Pid,
            }));
            masks.extend(
                tokens(line).filter_map(|span| self.mask_number(&line[span.clone()], span)),
            );
        }
        masks.sort_by_key(|mask| (mask.span.start, std::cmp::Reverse(mask.span.end)));
        masks
    }

    fn mask_number(&self, token: &str, span: Range<usize>) -> Option<Masked> {
        let pointer = |span| {
            Some(Masked {
                span,
                rule: Noise::Pointer,
            })
        };
        if let Ok(number) = token.parse::<u64>() {
            if self.pids.contains(&number) {
                return Some(Masked {
                    span,
                    rule: Noise::Pid,
                });
            } else if RANDOMISED.contains(&number) {
                return pointer(span);
            }
        }
        let prefixed = token.strip_prefix("0x").or(token.strip_prefix("0X"));
        let number = u64::from_str_radix(prefixed.unwrap_or(token), 16).ok()?;
        // Twelve bare decimal digits are more likely a count than an address.
        let is_hex = prefixed.is_some() || token.bytes().any(|byte| byte.is_ascii_alphabetic());
        if is_hex && (RANDOMISED.contains(&number) || KERNEL_HEAP.contains(&number)) {
            return pointer(span);
        }
        // Flags and sizes are in this range too, but have few bits set, or are not aligned as a block of memory is.
        let is_block =
            number.is_multiple_of(16) && !number.is_multiple_of(0x1000) && number.count_ones() > 4;
        if prefixed.is_some() && LOW_HEAP.contains(&number) && is_block {
            pointer(span.start..span.end - 3)
        } else {
            None
        }
    }
}

/// The runs of letters and digits.
fn tokens(line: &str) -> impl Iterator<Item = Range<usize>> {
    let mut at = 0;
    line.as_bytes()
        .split(|byte| !byte.is_ascii_alphanumeric())
        .filter_map(move |token| {
            let span = at..at + token.len();
            at = span.end + 1;
            (!token.is_empty()).then_some(span)
        })
}

fn named_pids(line: &str) -> impl Iterator<Item = Range<usize>> {
    // Most lines name none, and asking that alone allocates nothing.
    let matches = NAMED_PID
        .is_match(line)
        .then(|| NAMED_PID.captures_iter(line));
    let groups = matches
        .into_iter()
        .flatten()
        .filter_map(|found| found.iter().skip(1).flatten().next());
    groups
        .filter(|group| group.as_str().parse().is_ok_and(|pid| PIDS.contains(&pid)))
        .map(|group| group.range())
}

/// The number that opens the line, perhaps in brackets, if it could be a pid and more follows.
fn first_column(line: &str) -> Option<(Range<usize>, u64)> {
    let span = tokens(line).next()?;
    let (before, after) = (
        line[..span.start].trim_start(),
        line[span.end..].trim_start_matches([']', ':']),
    );
    let stands_alone =
        matches!(before, "" | "[") && after.starts_with([' ', '\t']) && !after.trim().is_empty();
    let number = line[span.clone()]
        .parse()
        .ok()
        .filter(|number| stands_alone && PIDS.contains(number))?;
    Some((span, number))
}

/// The numbers in the first column, if most lines have one and they repeat as pids do.
fn pid_column(log: &Log) -> Option<FxHashSet<u64>> {
    let mut counts = FxHashMap::<u64, usize>::default();
    log.text
        .lines()
        .filter_map(first_column)
        .for_each(|(_, number)| *counts.entry(number).or_default() += 1);
    let numbered: usize = counts.values().sum();
    let repeats = if counts.keys().all(|&number| number >= DISTINCTIVE_PID) {
        2
    } else {
        5
    };
    let is_column =
        2 * numbered >= log.text.lines().count() && numbered >= repeats * counts.len().max(1);
    is_column.then(|| counts.into_keys().collect())
}
