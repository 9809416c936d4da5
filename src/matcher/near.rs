//! Suggestions for a name that matched nothing.

const SUGGESTIONS: usize = 5;
/// Nobody types a longer name, and counting edits takes the square of its length.
const MAX_TYPED_BYTES: usize = 256;

/// The few names most like `wanted`, best first; none if nothing is close.
pub fn nearest_names<S: AsRef<str>>(
    wanted: &str,
    names: impl IntoIterator<Item = S>,
) -> Vec<String> {
    let wanted = wanted.replace(['*', '?'], "").to_lowercase();
    let mut close: Vec<(usize, String)> = names
        .into_iter()
        .filter_map(|name| {
            Some((
                distance(&wanted, &name.as_ref().to_lowercase())?,
                name.as_ref().to_owned(),
            ))
        })
        .collect();
    close.sort();
    close.dedup();
    close
        .into_iter()
        .take(SUGGESTIONS)
        .map(|(_, name)| name)
        .collect()
}

/// Edits to the whole name or to its last component; a name that merely contains `wanted` comes after those.
fn distance(wanted: &str, name: &str) -> Option<usize> {
    let limit = wanted.len() / 3 + 1;
    let last = name.rsplit([':', '/']).next().unwrap_or(name);
    let is_comparable =
        |form: &&str| wanted.len() <= MAX_TYPED_BYTES && form.len().abs_diff(wanted.len()) <= limit;
    let comparable = [name, last].into_iter().filter(is_comparable);
    let edits = comparable
        .map(|form| strsim::osa_distance(wanted, form))
        .min()
        .filter(|&edits| edits <= limit);
    edits.or_else(|| (wanted.len() >= 3 && name.contains(wanted)).then(|| limit + name.len()))
}
