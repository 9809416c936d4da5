//! Puts a difference between two values into words.

use super::leaves::{Leaf, common_prefix};
use crate::base::escaped;
use crate::diff::align::{BAD, GOOD, Walker};
use crate::diff::source::words;
use crate::trace::context::looks_secret;
use crate::vars::{Captured, Data, Rest, Types, UNKNOWN_LEN};

/// Values that are longer than this are shown around their first difference.
const MAX_SHOWN: usize = 200;
const LEAD: usize = 40;

pub fn shown(leaf: &Leaf, walkers: &[Walker; 2]) -> [String; 2] {
    shortened([GOOD, BAD].map(|side| {
        let hit = walkers[side].hit();
        match leaf.values[side].data {
            Data::Pointer { addr, target: None } if let Some((name, offset)) = hit.symbol(addr) => {
                match offset {
                    0 => format!("&{}", escaped(name)),
                    _ => format!("&{}+{offset}", escaped(name)),
                }
            }
            _ => leaf.values[side].to_string(),
        }
    }))
}

pub fn shortened(texts: [String; 2]) -> [String; 2] {
    if texts.iter().all(|text| text.len() <= MAX_SHOWN) {
        return texts;
    }
    let start = common_prefix(texts.each_ref().map(String::as_bytes)).saturating_sub(LEAD);
    texts.map(|text| {
        let (start, end) = (
            text.floor_char_boundary(start),
            text.floor_char_boundary(start + MAX_SHOWN - LEAD),
        );
        let dots = |is_cut| if is_cut { "..." } else { "" };
        format!(
            "{}{}{}",
            dots(start > 0),
            &text[start..end],
            dots(end < text.len())
        )
    })
}

/// Whether a name in the path, or in a struct that is shown whole, is that of a secret.
pub fn names_secret(text: &str) -> bool {
    text.split(|c: char| !c.is_alphanumeric() && c != '_')
        .any(looks_secret)
}

/// What the two values alone would not make plain.
pub fn detail(leaf: &Leaf, types: &Types, statement: Option<&str>) -> Option<String> {
    if let Some(texts) = leaf.texts() {
        let at = common_prefix(texts);
        return match leaf.both(|data| {
            if let Data::Text { rest, .. } = data {
                *rest
            } else {
                None
            }
        }) {
            Some([Rest::Digest { .. }, _]) if texts[GOOD] == texts[BAD] => {
                Some(format!("they differ after byte {at}"))
            }
            _ => (at > LEAD).then(|| format!("they differ at byte {at}")),
        };
    }
    let length = |data: &Data| match *data {
        Data::List { len, .. } | Data::Map { len, .. } if len != UNKNOWN_LEN => Some(len),
        _ => None,
    };
    if let Some([good, bad]) = leaf.both(length) {
        return (good != bad).then(|| format!("{good} items against {bad}"));
    }
    let [good, bad] = leaf
        .numbers()
        .filter(|numbers| numbers.iter().all(|&number| number >= 0))?;
    let is_named = |names: &[&str]| words(leaf.name).any(|word| names.contains(&&*word));
    let is_mode = types
        .aliases(leaf.values[GOOD].ty)
        .iter()
        .any(|alias| alias.ends_with("mode_t"))
        || is_named(&["umask", "perm", "perms", "permissions"])
        || is_named(&["mode", "mask"])
            && good.max(bad) >= 0o20
            && good.max(bad) <= 0o177777
            && !is_named(&["flags"]);
    let is_flags = is_named(&[
        "flag", "flags", "mask", "bits", "opts", "options", "caps", "events",
    ]) || statement.is_some_and(|text| {
        ["|=", "&=", "^="]
            .iter()
            .any(|operator| text.contains(operator))
    });
    if is_mode {
        Some(format!("0{good:03o} against 0{bad:03o} in octal"))
    } else if is_flags && good.max(bad) > 1 {
        let bits = |bits: i128, run| {
            let noun = if bits.count_ones() == 1 {
                "bit"
            } else {
                "bits"
            };
            (bits != 0).then(|| format!("{noun} {bits:#x} only in the {run} run"))
        };
        Some(
            [bits(good & !bad, "good"), bits(bad & !good, "bad")]
                .into_iter()
                .flatten()
                .collect::<Vec<_>>()
                .join(", "),
        )
    } else {
        None
    }
}
