//! The rules that tell noise from a real difference between two values.
//!
//! A rule must have evidence: a type, or a fact of the run that the value matches. A name is enough
//! only if it is the system's own, as `st_mtim` and `getpid` are. Looking random is not enough, as a checksum of a changed input does too; that only lowers a
//! finding's rank. No rule may hide a failure, so null against non-null, -1 against a pid and one
//! small number against another all pass.

use super::facts::RunFacts;
use crate::arch::{ADDRESS_BYTES, is_top_byte_of_address};
use crate::base::{Pair, Side};
use crate::diff::addresses::AddressSpaces;
use crate::diff::parts::{DifferingPart, common_prefix, number, text};
use crate::diff::report::model::Noise;
use crate::diff::source::{called, names, words};
use crate::vars::Data;

type NoiseRule = fn(&DifferingPart, &RuleEvidence) -> bool;

/// The first that applies names the noise.
const RULES: &[(Noise, NoiseRule)] = &[
    (Noise::Pointer, is_pointer),
    (Noise::Pointer, is_part_of_address),
    (Noise::Pid, is_pid),
    (Noise::FileIdentity, is_file_identity),
    (Noise::Clock, is_clock),
    (Noise::Clock, moves_with_clock),
    (Noise::Random, is_temporary_name),
    (Noise::Environment, is_environment),
    (Noise::Environment, is_program_name),
    (Noise::StaleBuffer, ends_in_address),
];

/// Functions whose result is new in each run.
const SOURCES: &[(Noise, &[&str])] = &[
    (
        Noise::Pid,
        &["getpid", "getppid", "gettid", "getpgrp", "getsid", "Getpid"],
    ),
    (
        Noise::Clock,
        &[
            "time",
            "clock",
            "times",
            "clock_gettime",
            "gettimeofday",
            "timespec_get",
            "getrusage",
        ],
    ),
    (
        Noise::Clock,
        &[
            "now",
            "Now",
            "elapsed",
            "rdtsc",
            "__rdtsc",
            "__builtin_ia32_rdtsc",
            "cpu_time",
            "system_clock",
        ],
    ),
    (
        Noise::Random,
        &[
            "rand",
            "random",
            "rand_r",
            "drand48",
            "lrand48",
            "mrand48",
            "getrandom",
            "getentropy",
        ],
    ),
    (
        Noise::Random,
        &[
            "arc4random",
            "arc4random_uniform",
            "mkstemp",
            "mkostemp",
            "mkstemps",
            "mkdtemp",
            "tmpnam",
        ],
    ),
    (Noise::Scheduling, &["sched_getcpu"]),
];

const PID_NAMES: [&str; 6] = ["pid", "tid", "ppid", "pgid", "pgrp", "sid"];
/// Below this a number is more likely a count than a pid, unless its name or type says otherwise.
const UNMISTAKABLE_PID: i128 = 1000;
/// Below this a number may equal a clock's reading by chance. One that is named or typed as a time
/// needs less.
const MIN_CLOCK: i128 = 100_000;
const MIN_DECLARED_CLOCK: i128 = 10;
/// Pointers below this are null, or markers such as `SIG_IGN`.
const LOWEST_ADDRESS: u64 = 1 << 16;

/// What a rule may look at, besides the values.
pub struct RuleEvidence<'a> {
    pub facts: &'a RunFacts<'a>,
    pub spaces: &'a AddressSpaces<'a>,
    /// The words of the two captures that are addresses.
    pub addresses: &'a [Pair<u64>],
    /// The symbols that the values point into, if they are pointers.
    pub symbols: Option<Pair<(&'a str, u64)>>,
}

/// The noise that a pair of values is in itself, if any.
pub fn classify(part: &DifferingPart, evidence: &RuleEvidence) -> Option<Noise> {
    for (noise, applies) in RULES {
        if applies(part, evidence) {
            return Some(*noise);
        }
    }
    evidence.facts.noise_in_texts(part.texts()?)
}

/// The noise that a statement brings in by itself.
pub fn source_on(line: &str) -> Option<Noise> {
    for function in called(line) {
        for (noise, functions) in SOURCES {
            if functions.contains(&function) {
                return Some(*noise);
            }
        }
    }
    None
}

/// Whether one value is a failure, or nothing, where the other is not.
pub fn shows_failure(part: &DifferingPart) -> bool {
    part.values
        .iter()
        .any(|value| matches!(value.data, Data::Signed(-1) | Data::Pointer { addr: 0, .. }))
}

/// Whether it is not UTF-8, or has control characters that text does not use.
pub fn is_garbled(bytes: &[u8]) -> bool {
    str::from_utf8(bytes).is_err()
        || bytes
            .iter()
            .any(|byte| matches!(byte, 1..=6 | 0x0e..=0x1a | 0x1c..=0x1f | 0x7f))
}

fn has_alias(part: &DifferingPart, evidence: &RuleEvidence, aliases: &[&str]) -> bool {
    evidence
        .facts
        .types
        .good
        .aliases(part.values.good.ty)
        .iter()
        .any(|it| aliases.contains(&it.trim_start_matches('_')))
}

fn is_named(part: &DifferingPart, names: &[&str]) -> bool {
    words(part.name).any(|word| names.contains(&&*word))
}

/// Two real addresses, unless they are known to point at different symbols.
fn is_pointer(part: &DifferingPart, evidence: &RuleEvidence) -> bool {
    let address = |data: &Data| match *data {
        Data::Pointer { addr, .. }
        | Data::Function { addr, name: None }
        | Data::Text {
            addr: Some(addr), ..
        } => Some(addr),
        _ => None,
    };
    let is_address = |addr: &u64| (LOWEST_ADDRESS..LOWEST_ADDRESS.wrapping_neg()).contains(addr);
    let are_addresses =
        part.texts().is_none() && part.both(address).is_some_and(|both| both.all(is_address));
    are_addresses
        && evidence
            .symbols
            .is_none_or(|Pair { good, bad }| good == bad)
}

/// An address in an integer, or what is left of one in a smaller field.
fn is_part_of_address(part: &DifferingPart, evidence: &RuleEvidence) -> bool {
    let bits = |data: &Data| match *data {
        Data::Float(float) => Some(float.to_bits()),
        Data::Pointer { addr, .. } | Data::Function { addr, name: None } => Some(addr),
        _ => number(data).map(|number| number as u64),
    };
    let Some(values) = part.both(bits) else {
        return false;
    };
    let size = evidence
        .facts
        .types
        .good
        .size(part.values.good.ty)
        .clamp(1, 8) as usize;
    let holds = |words: &Pair<u64>, at: usize| {
        Side::BOTH.iter().all(|&side| {
            words[side].to_le_bytes()[at..].starts_with(&values[side].to_le_bytes()[..size])
        })
    };
    evidence
        .addresses
        .iter()
        .any(|words| (0..8).step_by(size).any(|at| holds(words, at)))
        || part.numbers().is_some() && evidence.spaces.are_static(values)
}

fn is_pid(part: &DifferingPart, evidence: &RuleEvidence) -> bool {
    let Some(numbers) = part.numbers() else {
        return false;
    };
    let is_declared = has_alias(part, evidence, &["pid_t"]);
    let are_paired = evidence.facts.are_pids(numbers)
        || evidence.facts.are_pids(numbers.map(i128::wrapping_neg));
    is_declared && numbers.all(|&number| number > 1)
        || are_paired
            && (is_named(part, &PID_NAMES)
                || numbers.all(|number| number.unsigned_abs() >= UNMISTAKABLE_PID as u128))
}

fn is_file_identity(part: &DifferingPart, evidence: &RuleEvidence) -> bool {
    let is_file_time = [
        "st_atim",
        "st_mtim",
        "st_ctim",
        "stx_atime",
        "stx_btime",
        "stx_ctime",
        "stx_mtime",
    ];
    let is_inode = has_alias(part, evidence, &["ino_t", "ino64_t"])
        || ["st_ino", "stx_ino", "d_ino", "d_off"].contains(&part.name);
    part.numbers().is_some() && (is_inode || lies_in(part, &is_file_time))
}

fn is_clock(part: &DifferingPart, evidence: &RuleEvidence) -> bool {
    let facts = evidence.facts;
    let seconds = |data: &Data| {
        if let Data::Float(seconds) = *data {
            Some(seconds as i128)
        } else {
            number(data)
        }
    };
    let Some(numbers) = part.both(seconds) else {
        return false;
    };
    // Just after booting, the monotonic clock's seconds are everyday numbers.
    let is_declared = has_alias(part, evidence, &["time_t"])
        || is_named(part, &["now", "time", "sec", "secs", "start", "end"]);
    let is_fraction_of_reading = |whole: &&str| {
        let whole = part
            .sibling(whole)
            .and_then(|values| values.map(|value| number(&value.data)).transpose());
        whole.is_some_and(|whole| facts.are_clock_readings(whole, 1))
    };
    facts.are_clock_readings(
        numbers,
        if is_declared {
            MIN_DECLARED_CLOCK
        } else {
            MIN_CLOCK
        },
    ) || is_named(part, &["nsec", "usec", "nanos"])
        && ["tv_sec", "secs"].iter().any(is_fraction_of_reading)
        || has_alias(part, evidence, &["clock_t"]) && !shows_failure(part)
        || lies_in(part, &["ru_utime", "ru_stime"])
}

/// Whether the part is one of these members of the C library's structs, or lies within one.
fn lies_in(part: &DifferingPart, members: &[&str]) -> bool {
    // `st_mtim` is also spelt `st_mtime` and `st_mtime_ns`.
    let is_member = |name: &str| members.iter().any(|member| name.starts_with(member));
    names(&part.path).any(|(name, _)| is_member(name))
}

/// A deadline, or the present broken down by `localtime`. Another time zone moves those by more
/// than the clock did.
fn moves_with_clock(part: &DifferingPart, evidence: &RuleEvidence) -> bool {
    let Some(numbers) = part.numbers() else {
        return false;
    };
    match part.name {
        "tm_sec" => evidence.facts.are_as_far_apart(numbers, 1, Some(60)),
        "tm_min" => evidence.facts.are_as_far_apart(numbers, 60, Some(60)),
        "tm_hour" => evidence.facts.are_as_far_apart(numbers, 3600, Some(24)),
        _ => {
            let is_date = |seconds: &i128| *seconds > 1 << 30;
            has_alias(part, evidence, &["time_t", "time64_t"])
                && numbers.all(is_date)
                && evidence.facts.are_as_far_apart(numbers, 1, None)
        }
    }
}

/// Whether both numbers and their difference look random. That is no evidence by itself.
pub fn looks_random(part: &DifferingPart) -> bool {
    part.numbers()
        .is_some_and(|Pair { good, bad }| [good, bad, good ^ bad].into_iter().all(is_scrambled))
}

/// Whether it is large and its bits change often, unlike those of a size, a mask or a limit.
fn is_scrambled(number: i128) -> bool {
    let bits = number.unsigned_abs();
    bits >> 16 != 0 && (bits ^ bits >> 1).count_ones() >= 5
}

fn is_temporary_name(part: &DifferingPart, evidence: &RuleEvidence) -> bool {
    part.texts()
        .is_some_and(|texts| evidence.facts.are_temporary_names(texts))
}

/// An entry of the environment, or the list of them. The report's context already says how those
/// differ.
fn is_environment(part: &DifferingPart, evidence: &RuleEvidence) -> bool {
    let is_entry = |side: Side| {
        let data = &part.values[side].data;
        let first = if let Data::List { items, .. } = data {
            items.first().map(|item| &item.data)
        } else {
            Some(data)
        };
        first
            .and_then(text)
            .is_some_and(|entry| evidence.facts.is_environment_entry(side, entry))
    };
    is_entry(Side::Good) && is_entry(Side::Bad)
}

/// Two builds seldom have one name.
fn is_program_name(part: &DifferingPart, evidence: &RuleEvidence) -> bool {
    part.texts().is_some_and(|texts| {
        Side::BOTH
            .iter()
            .all(|&side| evidence.facts.is_program_name(side, texts[side]))
    })
}

/// A buffer with no NUL yet, whose text runs on into an address that was there before.
fn ends_in_address(part: &DifferingPart, evidence: &RuleEvidence) -> bool {
    // Long texts may differ only beyond what was captured, and then there is no tail to judge.
    let Some(texts) = part.texts().filter(|texts| texts.good != texts.bad) else {
        return false;
    };
    let start = common_prefix(texts);
    let tails = texts.map(|text| &text[start..]);
    let is_left_by = |words: &Pair<u64>, at: usize| {
        Side::BOTH.iter().all(|&side| {
            words[side].to_le_bytes()[at..]
                .split(|&byte| byte == 0)
                .next()
                == Some(tails[side])
        })
    };
    let is_top_of_address = |tail: &&[u8]| {
        tail.len() <= ADDRESS_BYTES && tail.last().copied().is_some_and(is_top_byte_of_address)
    };
    evidence
        .addresses
        .iter()
        .any(|words| (0..ADDRESS_BYTES).any(|at| is_left_by(words, at)))
        || tails.all(is_top_of_address) && tails.any(|tail| is_garbled(tail))
}
