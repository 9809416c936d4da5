//! Puts a difference between two values into words.

use crate::base::{Pair, Side, escaped};
use crate::diff::align::TaskWalker;
use crate::diff::parts::{DifferingPart, common_prefix};
use crate::diff::source::words;
use crate::vars::{Captured, Data, Rest, Types, UNKNOWN_LEN};

/// Values that are longer than this are shown around their first difference.
const MAX_SHOWN_BYTES: usize = 200;
/// How much is then shown before that difference.
const LEAD_BYTES: usize = 40;
/// The numbers that are taken for a file's mode if they are called a mode or a mask. Lower ones are
/// more likely an enumeration, and `mode_t` has no higher ones.
const LIKELY_MODES: std::ops::RangeInclusive<i128> = 0o20..=0o177777;

/// Both values as a report shows them. A pointer that is not followed is named by its symbol.
pub fn shown(part: &DifferingPart, walkers: &Pair<TaskWalker>) -> Pair<String> {
    shortened(Pair::of(|side| {
        let hit = walkers[side].hit();
        let symbol = match part.values[side].data {
            Data::Pointer { addr, target: None } => hit.symbol(addr),
            _ => None,
        };
        match symbol {
            Some((name, 0)) => format!("&{}", escaped(name)),
            Some((name, offset)) => format!("&{}+{offset}", escaped(name)),
            None => part.values[side].to_string(),
        }
    }))
}

fn shortened(texts: Pair<String>) -> Pair<String> {
    if texts.all(|text| text.len() <= MAX_SHOWN_BYTES) {
        return texts;
    }
    let from = common_prefix(texts.each_ref().map(String::as_bytes)).saturating_sub(LEAD_BYTES);
    texts.map(|text| {
        let start = text.floor_char_boundary(from);
        let end = text.floor_char_boundary(from + MAX_SHOWN_BYTES - LEAD_BYTES);
        let before = if start > 0 { "..." } else { "" };
        let after = if end < text.len() { "..." } else { "" };
        format!("{before}{}{after}", &text[start..end])
    })
}

/// What the two values alone would not make plain. `statement` is the source line to blame.
pub fn detail(part: &DifferingPart, types: &Types, statement: Option<&str>) -> Option<String> {
    if let Some(texts) = part.texts() {
        return text_detail(part, texts);
    }
    let lengths = part.both(|data| match *data {
        Data::List { len, .. } | Data::Map { len, .. } if len != UNKNOWN_LEN => Some(len),
        _ => None,
    });
    match lengths {
        Some(Pair { good, bad }) if good != bad => Some(format!("{good} items against {bad}")),
        Some(_) => None,
        None => number_detail(part, types, statement.unwrap_or_default()),
    }
}

fn text_detail(part: &DifferingPart, texts: Pair<&[u8]>) -> Option<String> {
    let at = common_prefix(texts);
    let rests = part.both(|data| match data {
        Data::Text { rest, .. } => *rest,
        _ => None,
    });
    let has_digest = rests.is_some_and(|rests| matches!(rests.good, Rest::Digest { .. }));
    if has_digest && texts.good == texts.bad {
        Some(format!("they differ after byte {at}"))
    } else if at > LEAD_BYTES {
        Some(format!("they differ at byte {at}"))
    } else {
        None
    }
}

/// Shows a file's mode in octal, and a set of flags by the bits that differ.
fn number_detail(part: &DifferingPart, types: &Types, statement: &str) -> Option<String> {
    let numbers = part.numbers()?;
    let Pair { good, bad } = numbers;
    if good < 0 || bad < 0 {
        return None;
    }
    let is_named = |names: &[&str]| words(part.name).any(|word| names.contains(&&*word));
    let aliases = types.aliases(part.values.good.ty);
    let is_mode = aliases.iter().any(|alias| alias.ends_with("mode_t"))
        || is_named(&["umask", "perm", "perms", "permissions"])
        || (is_named(&["mode", "mask"])
            && LIKELY_MODES.contains(&good.max(bad))
            && !is_named(&["flags"]));
    if is_mode {
        return Some(format!("0{good:03o} against 0{bad:03o} in octal"));
    }
    let is_flags = is_named(&[
        "flag", "flags", "mask", "bits", "opts", "options", "caps", "events",
    ]) || ["|=", "&=", "^="]
        .iter()
        .any(|operator| statement.contains(operator));
    if !is_flags || good.max(bad) <= 1 {
        return None;
    }
    let mut remarks = Vec::new();
    for side in Side::BOTH {
        let bits = numbers[side] & !numbers[side.other()];
        let noun = match bits.count_ones() {
            0 => continue,
            1 => "bit",
            _ => "bits",
        };
        remarks.push(format!("{noun} {bits:#x} only in the {} run", side.name()));
    }
    Some(remarks.join(", "))
}
