//! Patterns for names, paths and scoped function names.

use std::fmt;

/// The matcher recurses once for each `*`. A pattern with more than this is taken literally.
const MAX_STARS: usize = 64;

/// An fnmatch pattern in which `*` crosses slashes. The text is tried literally first, as C++ names
/// contain `[]` and `*`.
#[derive(Clone, Debug, PartialEq)]
pub struct Glob {
    text: Box<str>,
    /// `None` if it has no wildcard, or cannot be read as a pattern.
    wild: Option<Box<Wildcards>>,
    /// Where its last component starts, if it is a literal that ends in a plain identifier.
    identifier: Option<u32>,
}

#[derive(Clone, Debug, PartialEq)]
struct Wildcards {
    whole: glob::Pattern,
    /// The same behind `*/`.
    after_slash: glob::Pattern,
}

impl Wildcards {
    fn compile(pattern: &str) -> Option<Box<Wildcards>> {
        let whole = translate(pattern);
        Some(Box::new(Wildcards {
            whole: glob::Pattern::new(&whole).ok()?,
            after_slash: glob::Pattern::new(&format!("*/{whole}")).ok()?,
        }))
    }
}

impl Glob {
    pub fn new(pattern: &str) -> Glob {
        let text = pattern.into();
        if pattern.contains(['*', '?', '[', '\\']) && pattern.matches('*').count() <= MAX_STARS {
            Glob {
                text,
                wild: Wildcards::compile(pattern),
                identifier: None,
            }
        } else {
            Glob {
                text,
                wild: None,
                identifier: last_identifier(pattern),
            }
        }
    }

    /// Whether a function's name, bare, scoped or mangled, lacks the identifier that any match would
    /// have. This is far cheaper than demangling it or finding its scope.
    pub fn rules_out(&self, name: &str) -> bool {
        self.identifier
            .is_some_and(|start| !name.contains(&self.text[start as usize..]))
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub fn is_literal(&self) -> bool {
        self.wild.is_none()
    }

    pub fn matches_all(&self) -> bool {
        self.as_str() == "*"
    }

    /// Whether it speaks of a function's namespace or class too.
    pub fn is_scoped(&self) -> bool {
        self.text.contains("::")
    }

    pub fn matches(&self, text: &str) -> bool {
        self.matches_all()
            || self.as_str() == text
            || self
                .wild
                .as_ref()
                .is_some_and(|wild| wild.whole.matches(text))
    }

    /// Matches the whole path, or any part of it that follows a slash.
    pub fn matches_path(&self, path: &str) -> bool {
        self.matches(path)
            || path
                .strip_suffix(self.as_str())
                .is_some_and(|folder| folder.ends_with('/'))
            || self
                .wild
                .as_ref()
                .is_some_and(|wild| wild.after_slash.matches(path))
    }

    /// Matches whole trailing components of a name such as `ns::List<int>::push`, with or without
    /// template arguments. A pattern with no scope of its own sees only the last component.
    pub fn matches_function(&self, name: &str) -> bool {
        if self.matches_all() || !name.contains([':', '<']) {
            return self.matches(name);
        }
        if self.rules_out(name) {
            return false;
        }
        let matches_tail = |name: &str| {
            let starts = component_starts(name);
            let first = if self.is_scoped() {
                0
            } else {
                starts.len() - 1
            };
            starts[first..]
                .iter()
                .any(|&start| self.matches(&name[start..]))
        };
        matches_tail(name) || matches_tail(&without_arguments(name))
    }
}

impl fmt::Display for Glob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// Where the last component of a name starts, if that is a plain identifier. Mangling spells those
/// out, but not operators.
fn last_identifier(name: &str) -> Option<u32> {
    let before = name.trim_end_matches(|c: char| c.is_ascii_alphanumeric() || c == '_');
    let is_component = before.is_empty() || before.ends_with([':', '~']);
    if before.len() == name.len() || !is_component || name.contains("operator") {
        return None;
    }
    u32::try_from(before.len()).ok()
}

/// From fnmatch's syntax to the `glob` crate's, which has no backslash or `[^`, and has another
/// meaning for `**`.
fn translate(pattern: &str) -> String {
    let mut translated = String::new();
    let mut chars = pattern.chars();
    while let Some(c) = chars.next() {
        match c {
            '\\' => translated += &glob::Pattern::escape(&chars.next().unwrap_or('\\').to_string()),
            '*' if translated.ends_with('*') => {}
            '^' if translated.ends_with('[') => translated.push('!'),
            c => translated.push(c),
        }
    }
    translated
}

/// The characters that are not part of a `<...>` list, with their positions. The brackets of
/// `operator<<` and of `->` open and close no list.
fn outside_arguments(name: &str) -> impl Iterator<Item = (usize, char)> {
    let mut depth = 0usize;
    let mut in_operator = false;
    name.char_indices().filter(move |&(at, c)| {
        let before = &name[..at];
        in_operator =
            matches!(c, '<' | '>' | '=' | '-') && (in_operator || before.ends_with("operator"));
        let was_outside = depth == 0;
        match c {
            '<' if !in_operator => depth += 1,
            '>' if !in_operator && !before.ends_with('-') => depth = depth.saturating_sub(1),
            _ => {}
        }
        was_outside && depth == 0
    })
}

fn component_starts(name: &str) -> Vec<usize> {
    let mut starts = vec![0];
    for (at, _) in outside_arguments(name) {
        if name[at..].starts_with("::") {
            starts.push(at + "::".len());
        }
    }
    starts
}

/// The name of a function without the arguments of its templates.
pub fn without_arguments(name: &str) -> String {
    let kept: String = outside_arguments(name).map(|(_, c)| c).collect();
    // Rust's `f::<T>` leaves its separator behind, and C++'s `operator< <T>` a space.
    kept.trim_end_matches([':', ' ']).to_owned()
}

#[cfg(test)]
mod tests {
    use super::Glob;

    #[test]
    fn wildcards_are_those_of_fnmatch() {
        for (pattern, text, expected) in [
            ("a*c", "a/b/c", true),
            ("a**c", "abc", true),
            ("a?c", "ac", false),
            ("[^a]x", "bx", true),
            ("[!a]x", "ax", false),
            (r"a\*", "a*", true),
            (r"a\*", "ab", false),
            ("operator[]", "operator[]", true),
        ] {
            assert_eq!(
                Glob::new(pattern).matches(text),
                expected,
                "{pattern} against {text}"
            );
        }
    }

    #[test]
    fn paths_match_from_a_slash() {
        assert!(Glob::new("opt.c").matches_path("src/opt.c"));
        assert!(Glob::new("getopt*.c").matches_path("./posix/getopt1.c"));
        assert!(!Glob::new("opt.c").matches_path("src/getopt.c"));
    }

    #[test]
    fn functions_match_by_whole_components() {
        for (pattern, name, expected) in [
            ("push", "ns::List<a::b>::push", true),
            ("List::push", "ns::List<a::b>::push", true),
            ("List<a::b>::*", "ns::List<a::b>::push", true),
            ("ist::push", "ns::List::push", false),
            ("List*", "ns::List::push", false),
            ("id", "id<std::string>", true),
            ("operator<<", "ns::operator<< <int>", true),
            ("K::operator->", "ns::K<int>::operator->", true),
        ] {
            assert_eq!(
                Glob::new(pattern).matches_function(name),
                expected,
                "{pattern} against {name}"
            );
        }
    }

    #[test]
    fn only_a_missing_plain_identifier_rules_a_name_out() {
        let rules_out = |pattern| Glob::new(pattern).rules_out("_ZN2ns1K3getEi");
        assert_eq!(["ns::K::put", "put", "K::~L"].map(rules_out), [true; 3]);
        assert_eq!(
            ["ns::K::get", "K::~K", "p*t", "K::operator new", "put(int)"].map(rules_out),
            [false; 5]
        );
    }
}
