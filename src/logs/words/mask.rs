//! Finds the pids and the addresses in a log, which differ from run to run and mean nothing.
//!
//! A log has no types, so these are guesses, and they lean towards showing a difference. An address
//! is a number in the ranges that Linux randomises, which leaves null and small values alone. A pid
//! is a number that the log itself calls one, or one that fills a first column. Once known, a pid
//! is masked wherever it stands, if it is too large to be there by chance. Both logs are masked
//! with the pids of both, or a size that happened to equal one run's pid would become a difference.

use super::flags::WordFlags;
use super::log::Log;
use crate::arch::{
    FIXED_PROGRAM_HEAP, KERNEL_HEAP, OTHER_MAPPINGS, PAGE_BYTES, RANDOMISED_ADDRESSES,
};
use crate::diff::Noise;
use regex::Regex;
use rustc_hash::{FxHashMap, FxHashSet};
use std::cmp::Reverse;
use std::ops::{Range, RangeInclusive};
use std::sync::LazyLock;

/// Up to the kernel's `PID_MAX_LIMIT`. 0 and 1 mean something: no process, and init.
const PIDS: RangeInclusive<u64> = 2..=1 << 22;
/// A smaller pid could be any count or size, so it is masked only where the log calls it one.
const DISTINCTIVE_PID: u64 = 1000;
/// How many lines a number must start, on average, for the first column to be one of pids. Small
/// numbers need more, since they repeat by chance.
const MIN_LINES_PER_PID: usize = 2;
const MIN_LINES_PER_SMALL_PID: usize = 5;

/// `malloc` aligns its blocks to this.
const BLOCK_ALIGNMENT: u64 = 16;
/// A number with no more bits set than this is more likely a set of flags than an address.
const MAX_FLAG_BITS: u32 = 4;
/// The last hexadecimal digits of an address, which are its offset in a page.
const PAGE_OFFSET_DIGITS: usize = PAGE_BYTES.ilog(16) as usize;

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

/// Part of a line that counts as the same in any run.
pub struct MaskedSpan {
    pub span: Range<usize>,
    pub rule: Noise,
}

/// What to mask in one pair of logs.
pub struct Masks<'a> {
    flags: &'a WordFlags,
    /// The pids that are masked wherever they stand.
    pids: FxHashSet<u64>,
    first_column_is_pid: bool,
}

/// The pids that one log seems to have.
struct LogPids {
    named: FxHashSet<u64>,
    /// The numbers in its first column, if they look like pids.
    first_column: Option<FxHashSet<u64>>,
}

impl LogPids {
    fn of(log: &Log) -> LogPids {
        let mut named = FxHashSet::default();
        for line in log.text.lines() {
            named.extend(named_pids(line).iter().map(|pid| pid.number));
        }
        LogPids {
            named,
            first_column: pid_column(log),
        }
    }
}

impl<'a> Masks<'a> {
    pub fn learn(good: &Log, bad: &Log, flags: &'a WordFlags) -> Masks<'a> {
        let mut masks = Masks {
            flags,
            pids: FxHashSet::default(),
            first_column_is_pid: false,
        };
        if flags.no_mask {
            return masks;
        }
        let (good, bad) = rayon::join(|| LogPids::of(good), || LogPids::of(bad));
        masks.pids.extend(good.named);
        masks.pids.extend(bad.named);
        // A column of status codes or line numbers would have some number in both logs.
        if let (Some(good), Some(bad)) = (good.first_column, bad.first_column)
            && good.is_disjoint(&bad)
        {
            masks.first_column_is_pid = true;
            masks.pids.extend(good);
            masks.pids.extend(bad);
        }
        masks.pids.retain(|&pid| pid >= DISTINCTIVE_PID);
        masks
    }

    /// The masks of a line, in order of their starts. They may overlap.
    pub fn in_line(&self, line: &str) -> Vec<MaskedSpan> {
        let mut masks = Vec::new();
        for pattern in &self.flags.mask {
            for found in pattern.find_iter(line) {
                if !found.is_empty() {
                    masks.push(MaskedSpan {
                        span: found.range(),
                        rule: Noise::Unstable,
                    });
                }
            }
        }
        if !self.flags.no_mask {
            let mut pids = named_pids(line);
            if self.first_column_is_pid {
                pids.extend(first_column(line));
            }
            for pid in pids {
                masks.push(MaskedSpan {
                    span: pid.span,
                    rule: Noise::Pid,
                });
            }
            for span in tokens(line) {
                masks.extend(self.mask_number(line, span));
            }
        }
        masks.sort_by_key(|mask| (mask.span.start, Reverse(mask.span.end)));
        masks
    }

    /// The mask for the token at `span`, if that is a known pid or an address.
    fn mask_number(&self, line: &str, span: Range<usize>) -> Option<MaskedSpan> {
        let token = &line[span.clone()];
        let pointer = |span| {
            Some(MaskedSpan {
                span,
                rule: Noise::Pointer,
            })
        };
        if let Ok(decimal) = token.parse::<u64>() {
            if self.pids.contains(&decimal) {
                return Some(MaskedSpan {
                    span,
                    rule: Noise::Pid,
                });
            }
            if RANDOMISED_ADDRESSES.contains(&decimal) {
                return pointer(span);
            }
        }
        let after_prefix = token.strip_prefix("0x").or(token.strip_prefix("0X"));
        let number = u64::from_str_radix(after_prefix.unwrap_or(token), 16).ok()?;
        // Twelve bare decimal digits are more likely a count than an address.
        let is_hex = after_prefix.is_some() || token.bytes().any(|byte| byte.is_ascii_alphabetic());
        if is_hex && (RANDOMISED_ADDRESSES.contains(&number) || KERNEL_HEAP.contains(&number)) {
            return pointer(span);
        }
        // Sizes and sets of flags are more often as low as these.
        let is_in_other_mappings = OTHER_MAPPINGS.iter().any(|range| range.contains(&number));
        if is_hex && is_in_other_mappings && number.count_ones() > MAX_FLAG_BITS {
            return pointer(span);
        }
        // This heap moves by whole pages, so the offset in the page is still compared.
        if after_prefix.is_some() && is_block_in_fixed_program_heap(number) {
            return pointer(span.start..span.end - PAGE_OFFSET_DIGITS);
        }
        None
    }
}

/// Flags and sizes lie in the same range as that heap. They have few bits set, or are whole pages,
/// or are not aligned as a block of memory is.
fn is_block_in_fixed_program_heap(number: u64) -> bool {
    FIXED_PROGRAM_HEAP.contains(&number)
        && number.is_multiple_of(BLOCK_ALIGNMENT)
        && !number.is_multiple_of(PAGE_BYTES)
        && number.count_ones() > MAX_FLAG_BITS
}

/// The runs of letters and digits.
fn tokens(line: &str) -> impl Iterator<Item = Range<usize>> {
    let mut start = 0;
    let pieces = line.as_bytes().split(|byte| !byte.is_ascii_alphanumeric());
    let spans = pieces.map(move |piece| {
        let span = start..start + piece.len();
        start = span.end + 1;
        span
    });
    spans.filter(|span| !span.is_empty())
}

/// A number that could be a pid, and where it stands in its line.
struct PidInLine {
    span: Range<usize>,
    number: u64,
}

impl PidInLine {
    fn parse(line: &str, span: Range<usize>) -> Option<PidInLine> {
        let number = line[span.clone()].parse().ok()?;
        if PIDS.contains(&number) {
            Some(PidInLine { span, number })
        } else {
            None
        }
    }
}

/// The numbers that the line itself calls pids.
fn named_pids(line: &str) -> Vec<PidInLine> {
    let mut pids = Vec::new();
    // Most lines name none, and asking only that allocates nothing.
    if !NAMED_PID.is_match(line) {
        return pids;
    }
    for found in NAMED_PID.captures_iter(line) {
        let mut groups = found.iter().skip(1).flatten();
        if let Some(group) = groups.next() {
            pids.extend(PidInLine::parse(line, group.range()));
        }
    }
    pids
}

/// The number that opens the line, perhaps in brackets, if it could be a pid and more follows.
fn first_column(line: &str) -> Option<PidInLine> {
    let span = tokens(line).next()?;
    let before = line[..span.start].trim_start();
    let after = line[span.end..].trim_start_matches([']', ':']);
    let stands_alone = matches!(before, "" | "[") && after.starts_with([' ', '\t']);
    if !stands_alone || after.trim().is_empty() {
        return None;
    }
    PidInLine::parse(line, span)
}

/// The numbers in the first column, if most lines have one and they repeat as pids do.
fn pid_column(log: &Log) -> Option<FxHashSet<u64>> {
    let mut lines_by_number = FxHashMap::<u64, usize>::default();
    let mut all_lines = 0;
    for line in log.text.lines() {
        all_lines += 1;
        if let Some(pid) = first_column(line) {
            *lines_by_number.entry(pid.number).or_default() += 1;
        }
    }
    let numbered_lines: usize = lines_by_number.values().sum();
    if 2 * numbered_lines < all_lines {
        return None;
    }
    let are_distinctive = lines_by_number
        .keys()
        .all(|&number| number >= DISTINCTIVE_PID);
    let min_lines_each = if are_distinctive {
        MIN_LINES_PER_PID
    } else {
        MIN_LINES_PER_SMALL_PID
    };
    if numbered_lines < min_lines_each * lines_by_number.len().max(1) {
        return None;
    }
    Some(lines_by_number.into_keys().collect())
}
