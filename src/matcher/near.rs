//! Suggestions for a name that matched nothing.

/// More would not fit on the line of the message.
const MAX_SUGGESTIONS: usize = 5;

/// Nobody types a longer name, and counting edits takes the square of its length.
const MAX_TYPED_BYTES: usize = 256;

/// A shorter text is part of too many names to suggest any.
const MIN_PART_BYTES: usize = 3;

/// The few names most like `wanted`, best first; none if nothing is close.
pub fn nearest_names<S: AsRef<str>>(
    wanted: &str,
    names: impl IntoIterator<Item = S>,
) -> Vec<String> {
    let wanted = wanted.replace(['*', '?'], "").to_lowercase();
    let mut close = Vec::new();
    for name in names {
        if let Some(distance) = distance(&wanted, &name.as_ref().to_lowercase()) {
            close.push((distance, name.as_ref().to_owned()));
        }
    }
    close.sort();
    close.dedup();
    close.truncate(MAX_SUGGESTIONS);
    close.into_iter().map(|(_, name)| name).collect()
}

/// The edits to the whole name or to its last component, of which about a third may be wrong. A
/// name that merely contains `wanted` comes after all those.
fn distance(wanted: &str, name: &str) -> Option<usize> {
    let limit = wanted.len() / 3 + 1;
    let last = name.rsplit([':', '/']).next().unwrap_or(name);
    let mut edits = usize::MAX;
    for form in [name, last] {
        if wanted.len() <= MAX_TYPED_BYTES && form.len().abs_diff(wanted.len()) <= limit {
            edits = edits.min(strsim::osa_distance(wanted, form));
        }
    }
    if edits <= limit {
        return Some(edits);
    }
    if wanted.len() >= MIN_PART_BYTES && name.contains(wanted) {
        return Some(limit + name.len());
    }
    None
}
