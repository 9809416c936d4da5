//! Two values on the page, with the characters marked in which they differ.

use crate::base::{Pair, Side};
use maud::{Markup, html};

/// In the one line of a step, a value is cut to about this many bytes.
const BRIEF_BYTES: usize = 60;
/// How much is then kept before the first difference.
const LEAD_BYTES: usize = 16;

/// One side's text, whole.
pub fn marked(texts: Pair<&str>, side: Side) -> Markup {
    let [before, differing, after] = split(texts, side);
    html! { (before) @if !differing.is_empty() { mark { (differing) } } (after) }
}

/// One side's text, cut down to what lies around its difference.
pub fn marked_in_brief(texts: Pair<&str>, side: Side) -> Markup {
    let [before, differing, after] = split(texts, side);
    let lead = &before[before.floor_char_boundary(before.len().saturating_sub(LEAD_BYTES))..];
    html! {
        @if lead.len() < before.len() { "…" }
        (lead) @if !differing.is_empty() { mark { (brief(differing)) } } (cut(after, LEAD_BYTES))
    }
}

pub fn brief(text: &str) -> String {
    cut(text, BRIEF_BYTES)
}

fn cut(text: &str, bytes: usize) -> String {
    match text.floor_char_boundary(bytes) {
        end if end < text.len() => format!("{}…", &text[..end]),
        _ => text.to_owned(),
    }
}

/// What both texts start with, what lies between, and what both end with. A number differs as a whole.
fn split(texts: Pair<&str>, side: Side) -> [&str; 3] {
    let own = texts[side];
    if texts.good == texts.bad {
        return [own, "", ""];
    }
    let shared_len = |pairs: &mut dyn Iterator<Item = (char, char)>| -> usize {
        pairs
            .take_while(|(a, b)| a == b)
            .map(|(a, _)| a.len_utf8())
            .sum()
    };
    let start = shared_len(&mut texts.good.chars().zip(texts.bad.chars()));
    let before = own[..start].trim_end_matches(|c: char| c.is_ascii_digit());
    let rests = texts.map(|text| &text[before.len()..]);
    let end = shared_len(&mut rests.good.chars().rev().zip(rests.bad.chars().rev()));
    let after = own[own.len() - end..].trim_start_matches(|c: char| c.is_ascii_digit());
    [before, &own[before.len()..own.len() - after.len()], after]
}

#[test]
fn only_what_differs_is_marked() {
    let parts = |good, bad| split(Pair::new(good, bad), Side::Bad);
    assert_eq!(
        parts("\"in north, é\"", "\"in south, é\""),
        ["\"in ", "sou", "th, é\""]
    );
    assert_eq!(parts("{.a=100}", "{.a=120}"), ["{.a=", "120", "}"]);
    assert_eq!(parts("aab", "ab"), ["a", "", "b"]);
}
