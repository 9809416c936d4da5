//! The rules that tell noise from a real difference between two values.
//!
//! A rule must have evidence: a type, a name, or a fact of the run that the value matches. Looking random is not
//! enough, as a checksum of a changed input looks random too. No rule may hide a failure, so null against non-null,
//! -1 against a pid and one small number against another all pass.

pub mod calibration;
pub mod hindsight;
mod runs;

pub use runs::Runs;

use super::align::{BAD, GOOD};
use super::observe::values::{Leaf, Spaces, common_prefix, number, text};
use super::report::model::Noise;
use super::source::{called, names, words};
use crate::vars::Data;

type Rule = fn(&Leaf, &Scene) -> bool;

/// The first that applies names the noise.
const RULES: &[(Noise, Rule)] = &[
    (Noise::Pointer, is_pointer),
    (Noise::Pointer, is_part_of_address),
    (Noise::Pid, is_pid),
    (Noise::FileIdentity, is_file_identity),
    (Noise::Clock, is_clock),
    (Noise::Clock, moves_with_clock),
    (Noise::Random, is_canary),
    (Noise::Random, is_seed),
    (Noise::Random, is_temporary_name),
    (Noise::Environment, is_environment),
    (Noise::Environment, is_program_name),
    (Noise::StaleBuffer, ends_in_address),
    (Noise::Scheduling, is_lock_state),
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

/// Below this a number is more likely a count than a pid, unless its name or type says otherwise.
const UNMISTAKABLE_PID: i128 = 1000;
/// Pointers below this are null, or markers such as `SIG_IGN`.
const LOWEST_ADDRESS: u64 = 1 << 16;

/// What a rule may look at, besides the values.
pub struct Scene<'a> {
    pub runs: &'a Runs<'a>,
    pub spaces: &'a Spaces<'a>,
    /// The words of the two captures that are addresses.
    pub addresses: &'a [[u64; 2]],
    /// The symbols that the values point into, if they are pointers.
    pub symbols: Option<[(&'a str, u64); 2]>,
}

pub fn classify(leaf: &Leaf, scene: &Scene) -> Option<Noise> {
    let by_rule = RULES
        .iter()
        .find(|(_, applies)| applies(leaf, scene))
        .map(|(noise, _)| *noise);
    by_rule.or_else(|| scene.runs.noise_in_texts(leaf.texts()?))
}

/// The noise that a statement brings in by itself.
pub fn source_on(line: &str) -> Option<Noise> {
    let source = |name| {
        SOURCES
            .iter()
            .find(|(_, names)| names.contains(&name))
            .map(|(noise, _)| *noise)
    };
    let casts = || {
        names(line).any(|(name, after)| name.ends_with("intptr_t") && after.starts_with([')', '>']))
    };
    called(line)
        .find_map(source)
        .or_else(|| casts().then_some(Noise::Pointer))
}

/// Whether a statement gets or gives up memory from the heap, whose contents are then nobody's.
pub fn allocates(line: &str) -> bool {
    let is_allocator = |name: &str| {
        name.ends_with("malloc") || ["realloc", "aligned_alloc", "alloca", "free"].contains(&name)
    };
    called(line).any(is_allocator) || names(line).any(|(name, _)| name == "delete")
}

/// What a difference looks like. That is no evidence by itself, but it lowers the finding's rank.
pub fn resemblance(leaf: &Leaf) -> Option<Noise> {
    let Some(texts) = leaf.texts() else {
        return looks_random(leaf).then_some(Noise::Random);
    };
    let at = common_prefix(texts);
    let is_code = |text: &&[u8]| {
        text[at..].iter().all(u8::is_ascii_alphanumeric)
            && text[at..].iter().any(u8::is_ascii_uppercase)
    };
    match () {
        _ if texts.iter().any(|text| is_garbled(text)) => Some(Noise::StaleBuffer),
        _ if texts[GOOD].len() == texts[BAD].len() && texts.iter().any(is_code) => {
            Some(Noise::Random)
        }
        _ => None,
    }
}

/// Whether one value is a failure, or nothing, where the other is not.
pub fn shows_failure(leaf: &Leaf) -> bool {
    leaf.values
        .iter()
        .any(|value| matches!(value.data, Data::Signed(-1) | Data::Pointer { addr: 0, .. }))
}

/// Text that holds what no text does.
pub fn is_garbled(bytes: &[u8]) -> bool {
    str::from_utf8(bytes).is_err()
        || bytes
            .iter()
            .any(|byte| matches!(byte, 1..=6 | 0x0e..=0x1a | 0x1c..=0x1f | 0x7f))
}

fn has_alias(leaf: &Leaf, scene: &Scene, aliases: &[&str]) -> bool {
    scene.runs.types[GOOD]
        .aliases(leaf.values[GOOD].ty)
        .iter()
        .any(|it| aliases.contains(&it.trim_start_matches('_')))
}

fn is_named(leaf: &Leaf, names: &[&str]) -> bool {
    words(leaf.name).any(|word| names.contains(&&*word))
}

fn is_pointer(leaf: &Leaf, scene: &Scene) -> bool {
    let address = |data: &Data| match *data {
        Data::Pointer { addr, .. }
        | Data::Function { addr, name: None }
        | Data::Text {
            addr: Some(addr), ..
        } => Some(addr),
        _ => None,
    };
    let is_address = |addr: &u64| (LOWEST_ADDRESS..LOWEST_ADDRESS.wrapping_neg()).contains(addr);
    let are_addresses = leaf.texts().is_none()
        && leaf
            .both(address)
            .is_some_and(|both| both.iter().all(is_address));
    are_addresses && scene.symbols.is_none_or(|[good, bad]| good == bad)
}

/// An address in an integer, or what is left of one in a smaller field.
fn is_part_of_address(leaf: &Leaf, scene: &Scene) -> bool {
    let bits = |data: &Data| match *data {
        Data::Float(float) => Some(float.to_bits()),
        Data::Pointer { addr, .. } | Data::Function { addr, name: None } => Some(addr),
        _ => number(data).map(|number| number as u64),
    };
    let Some(parts) = leaf.both(bits) else {
        return false;
    };
    let size = scene.runs.types[GOOD]
        .size(leaf.values[GOOD].ty)
        .clamp(1, 8) as usize;
    let holds = |words: &[u64; 2], at: usize| {
        [GOOD, BAD].iter().all(|&side| {
            words[side].to_le_bytes()[at..].starts_with(&parts[side].to_le_bytes()[..size])
        })
    };
    scene
        .addresses
        .iter()
        .any(|words| (0..8).step_by(size).any(|at| holds(words, at)))
        || leaf.numbers().is_some() && scene.spaces.are_static(parts)
}

fn is_pid(leaf: &Leaf, scene: &Scene) -> bool {
    let Some(numbers) = leaf.numbers() else {
        return false;
    };
    let is_declared = has_alias(leaf, scene, &["pid_t"])
        || is_named(leaf, &["pid", "tid", "ppid", "pgid", "pgrp", "sid"]);
    let are_paired =
        scene.runs.are_pids(numbers) || scene.runs.are_pids(numbers.map(i128::wrapping_neg));
    is_declared && numbers.iter().all(|&number| number > 1)
        || are_paired
            && (is_declared
                || numbers
                    .iter()
                    .all(|number| number.unsigned_abs() >= UNMISTAKABLE_PID as u128))
}

fn is_file_identity(leaf: &Leaf, scene: &Scene) -> bool {
    let is_file_time = [
        "st_atim",
        "st_mtim",
        "st_ctim",
        "stx_atime",
        "stx_btime",
        "stx_ctime",
        "stx_mtime",
    ];
    let is_inode = has_alias(leaf, scene, &["ino_t", "ino64_t"])
        || ["st_ino", "stx_ino", "d_ino", "d_off"].contains(&leaf.name);
    leaf.numbers().is_some()
        && (is_inode || is_file_time.iter().any(|name| leaf.path.contains(name)))
}

fn is_clock(leaf: &Leaf, scene: &Scene) -> bool {
    let runs = scene.runs;
    let seconds = |data: &Data| {
        if let Data::Float(seconds) = *data {
            Some(seconds as i128)
        } else {
            number(data)
        }
    };
    let Some(numbers) = leaf.both(seconds) else {
        return false;
    };
    // Just after booting, the monotonic clock's seconds are everyday numbers.
    let is_declared = has_alias(leaf, scene, &["time_t"])
        || is_named(leaf, &["now", "time", "sec", "secs", "start", "end"]);
    let is_fraction_of_reading = |whole: &&str| {
        let whole = leaf
            .sibling(whole)
            .and_then(|[good, bad]| Some([number(&good.data)?, number(&bad.data)?]));
        whole.is_some_and(|whole| runs.are_clock_readings(whole, 1))
    };
    runs.are_clock_readings(numbers, if is_declared { 10 } else { 100_000 })
        || is_named(leaf, &["nsec", "usec", "nanos"])
            && ["tv_sec", "secs"].iter().any(is_fraction_of_reading)
        || has_alias(leaf, scene, &["clock_t"]) && !shows_failure(leaf)
        || leaf.path.contains("ru_utime")
        || leaf.path.contains("ru_stime")
}

/// A deadline, or the present broken down by `localtime`. Another time zone moves those by more than the clock did.
fn moves_with_clock(leaf: &Leaf, scene: &Scene) -> bool {
    let Some(numbers) = leaf.numbers() else {
        return false;
    };
    match leaf.name {
        "tm_sec" => scene.runs.are_as_far_apart(numbers, 1, Some(60)),
        "tm_min" => scene.runs.are_as_far_apart(numbers, 60, Some(60)),
        "tm_hour" => scene.runs.are_as_far_apart(numbers, 3600, Some(24)),
        _ => {
            let is_date = |seconds: &i128| *seconds > 1 << 30;
            has_alias(leaf, scene, &["time_t", "time64_t"])
                && numbers.iter().all(is_date)
                && scene.runs.are_as_far_apart(numbers, 1, None)
        }
    }
}

/// Not evidence by itself.
pub fn looks_random(leaf: &Leaf) -> bool {
    leaf.numbers()
        .is_some_and(|[good, bad]| [good, bad, good ^ bad].into_iter().all(is_scrambled))
}

fn is_scrambled(number: i128) -> bool {
    let bits = number.unsigned_abs();
    bits >> 16 != 0 && (bits ^ bits >> 1).count_ones() >= 5
}

/// The stack protector's word is random but for its lowest byte, which is zero.
fn is_canary(leaf: &Leaf, _: &Scene) -> bool {
    let is_canary = |&number: &i128| {
        number & 0xff == 0 && number.unsigned_abs() >> 48 != 0 && number % 1000 != 0
    };
    let is_dense = |&number: &i128| (16..=40).contains(&(number as u64).count_ones());
    leaf.numbers().is_some_and(|numbers| {
        numbers
            .iter()
            .all(|it| is_canary(it) && is_dense(it) && is_scrambled(*it))
    })
}

fn is_seed(leaf: &Leaf, scene: &Scene) -> bool {
    let names = [
        "seed", "rand", "random", "rng", "nonce", "salt", "canary", "cookie", "guard", "entropy",
    ];
    let is_new = |side: usize, number: i128| {
        is_scrambled(number) && !scene.runs.was_given(side, number.to_string().as_bytes())
    };
    (words(&leaf.path).any(|word| names.contains(&&*word)) || ["k0", "k1"].contains(&leaf.name))
        && leaf
            .numbers()
            .is_some_and(|[good, bad]| is_new(GOOD, good) && is_new(BAD, bad))
}

fn is_temporary_name(leaf: &Leaf, scene: &Scene) -> bool {
    leaf.texts()
        .is_some_and(|texts| scene.runs.are_temporary_names(texts))
}

/// An entry of the environment, or the list of them. The report's context already says how those differ.
fn is_environment(leaf: &Leaf, scene: &Scene) -> bool {
    let is_entry = |side: usize| {
        let data = &leaf.values[side].data;
        let first = if let Data::List { items, .. } = data {
            items.first().map(|item| &item.data)
        } else {
            Some(data)
        };
        first
            .and_then(text)
            .is_some_and(|entry| scene.runs.environments[side].contains(entry))
    };
    is_entry(GOOD) && is_entry(BAD)
}

/// Two builds seldom have one name.
fn is_program_name(leaf: &Leaf, scene: &Scene) -> bool {
    leaf.texts().is_some_and(|texts| {
        [GOOD, BAD]
            .iter()
            .all(|&side| scene.runs.programs[side].contains(texts[side]))
    })
}

/// A buffer with no NUL yet, whose text runs on into an address that was there before.
fn ends_in_address(leaf: &Leaf, scene: &Scene) -> bool {
    let Some(texts) = leaf.texts() else {
        return false;
    };
    let start = common_prefix(texts);
    let tails = texts.map(|text| &text[start..]);
    let is_left_by = |words: &[u64; 2], at: usize| {
        [GOOD, BAD].iter().all(|&side| {
            words[side].to_le_bytes()[at..]
                .split(|&byte| byte == 0)
                .next()
                == Some(tails[side])
        })
    };
    let is_top_of_address =
        |tail: &&[u8]| tail.len() <= 6 && matches!(tail.last(), Some(0x55..=0x65 | 0x70..=0x7f));
    scene
        .addresses
        .iter()
        .any(|words| (0..6).any(|at| is_left_by(words, at)))
        || tails.iter().all(is_top_of_address) && tails.iter().any(|tail| is_garbled(tail))
}

/// The insides of glibc's mutexes, condition variables and their kin.
fn is_lock_state(leaf: &Leaf, _: &Scene) -> bool {
    leaf.path.contains("__data.__") || ["__size", "__align"].contains(&leaf.name)
}
