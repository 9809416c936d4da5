//! What can be told from a line of source without parsing it, in any of the languages that are
//! traced.

use crate::vars::ScriptLanguage;

/// A script's line up to its comment. It may end early, at a comment's mark within a string.
pub fn without_script_comment(line: &str, language: Option<ScriptLanguage>) -> &str {
    let mark = match language {
        None => return line,
        Some(ScriptLanguage::Lua) => "--",
        // Without a space before it, `#` has other meanings in a shell and in Perl.
        Some(_) => " #",
    };
    line.split_once(mark).map_or(line, |(code, _)| code)
}

fn is_name_char(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

/// The names on a line outside its strings and comments, each with the text that follows it.
pub fn names(line: &str) -> impl Iterator<Item = (&str, &str)> {
    let mut rest = line;
    std::iter::from_fn(move || {
        loop {
            rest = &rest[rest.find(|c| is_name_char(c) || c == '"' || c == '/')?..];
            if rest.starts_with("//") {
                return None;
            } else if let Some(comment) = rest.strip_prefix("/*") {
                rest = comment.split_once("*/")?.1;
            } else if let Some(string) = rest.strip_prefix('"') {
                rest = string.split_once('"')?.1;
            } else if let Some(after) = rest.strip_prefix('/') {
                rest = after;
            } else {
                let name;
                (name, rest) = rest.split_at(rest.find(|c| !is_name_char(c)).unwrap_or(rest.len()));
                return Some((name, rest.trim_start()));
            }
        }
    })
}

fn is_assignment(after: &str) -> bool {
    let operand = after.trim_start_matches(['+', '-', '*', '/', '%', '|', '&', '^', ':']);
    after.starts_with("++")
        || after.starts_with("--")
        || after.starts_with("<<=")
        || after.starts_with(">>=")
        || operand.starts_with('=') && !operand.starts_with("==") && !operand.starts_with("=>")
}

/// The names that the line assigns to, increments or decrements.
pub fn assigned(line: &str) -> impl Iterator<Item = &str> {
    names(line)
        .filter(|(_, after)| is_assignment(after))
        .map(|(name, _)| name)
}

/// The names that an opening parenthesis follows.
pub fn called(line: &str) -> impl Iterator<Item = &str> {
    names(line)
        .filter(|(_, after)| after.starts_with('('))
        .map(|(name, _)| name)
}

/// Whether the line may read the part `field` of a variable: it names the field, or uses the
/// variable whole.
pub fn reads(line: &str, variable: &str, field: &str) -> bool {
    let is_read = |after: &str| !after.starts_with('=') || after.starts_with("==");
    let is_whole =
        |after: &str| variable == field || !after.starts_with("->") && !after.starts_with('.');
    names(line).any(|(name, after)| {
        is_read(after) && (name == variable && is_whole(after) || name == field)
    })
}

/// A line's use of a variable, or of a member that is reached through one.
#[derive(Debug, PartialEq)]
pub struct PathUse<'l> {
    /// Such as `account` and `balance` for `account->balance`.
    pub names: Vec<&'l str>,
    pub reads: bool,
    pub writes: bool,
}

/// Each path on a line that ends in neither an index nor a call.
pub fn path_uses(line: &str) -> Vec<PathUse<'_>> {
    let mut uses = Vec::new();
    let mut path = Vec::new();
    let mut before = "";
    for (name, after) in names(line) {
        if path.is_empty() {
            before = line[..line.len() - after.len()]
                .trim_end()
                .trim_end_matches(name)
                .trim_end();
        }
        path.push(name);
        if after.starts_with("->") || after.starts_with('.') {
            continue;
        }
        let names = std::mem::take(&mut path);
        let is_address = before.ends_with('&') && !before.ends_with("&&");
        if !after.starts_with(['[', '(']) && !is_address {
            let writes = is_assignment(after) || before.ends_with("++") || before.ends_with("--");
            let reads = !(writes && after.starts_with('='));
            uses.push(PathUse {
                names,
                reads,
                writes,
            });
        }
    }
    uses
}

/// The text that follows each mention of a variable on a script's line. Scripts name variables within
/// their strings too, and have other comments than C has, so the whole line counts.
fn script_mentions<'l>(line: &'l str, variable: &str) -> Vec<&'l str> {
    // Perl writes `$list[0]` for an item of `@list`, and a shell `${1}` for `$1`.
    let name = variable.trim_start_matches(['$', '@', '%']);
    let is_word = name.starts_with(|c: char| c.is_alphabetic() || c == '_');
    let braced = format!("${{{name}");
    let spellings = match variable {
        "@_" => vec!["_", "shift"],
        "$@" => vec!["$@", "${@", "$*", "$#"],
        _ if is_word => vec![name],
        _ => vec![variable, &braced],
    };
    let mut mentions = Vec::new();
    for spelling in spellings.into_iter().filter(|it| !it.is_empty()) {
        for (at, _) in line.match_indices(spelling) {
            let (before, after) = (&line[..at], &line[at + spelling.len()..]);
            if !is_word || !(before.ends_with(is_name_char) || after.starts_with(is_name_char)) {
                mentions.push(after.trim_start());
            }
        }
    }
    mentions
}

/// Whether a script's line names a variable.
pub fn script_names(line: &str, variable: &str) -> bool {
    !script_mentions(line, variable).is_empty()
}

/// As `reads`, for a script's line.
pub fn script_reads(line: &str, variable: &str, field: &str) -> bool {
    let is_read =
        |after: &str| !after.starts_with('=') || after.starts_with("==") || after.starts_with("=~");
    let is_whole = |after: &str| variable == field || !after.starts_with('.');
    let mut uses = script_mentions(line, variable).into_iter();
    let mut field_uses = script_mentions(line, field).into_iter();
    uses.any(|after| is_read(after) && is_whole(after)) || field_uses.any(is_read)
}

/// The words of a name in snake case or camel case, in lower case.
pub fn words(name: &str) -> impl Iterator<Item = String> {
    let mut spaced = String::new();
    let mut previous = '_';
    for c in name.chars() {
        if c.is_uppercase() && previous.is_lowercase() {
            spaced.push('_');
        }
        spaced.extend(c.to_lowercase());
        previous = c;
    }
    let words = spaced
        .split(|c: char| !c.is_alphabetic())
        .filter(|word| !word.is_empty());
    words.map(str::to_owned).collect::<Vec<_>>().into_iter()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn strings_and_comments_name_nothing() {
        let line = r#"con->flags |= f("rand()", a / b); /* time() */ n++; // x = 1"#;
        assert_eq!(called(line).collect::<Vec<_>>(), ["f"]);
        assert_eq!(assigned(line).collect::<Vec<_>>(), ["flags", "n"]);
        assert_eq!(assigned("a <<= 1; b <= c >> d;").collect::<Vec<_>>(), ["a"]);
    }

    #[test]
    fn another_field_is_not_a_read() {
        assert!(reads("if (con->flags & 4)", "con", "flags"));
        assert!(reads("use(con);", "con", "flags"));
        assert!(!reads("if (con->next == 0)", "con", "flags"));
        assert!(!reads("total = 0;", "total", "total"));
    }

    #[test]
    fn names_split_into_words() {
        assert_eq!(
            words("__hashSeed_k0").collect::<Vec<_>>(),
            ["hash", "seed", "k"]
        );
    }
}
