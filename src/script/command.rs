//! The command line of `-c`. Where it can, it runs without a shell, so that `target()` is the
//! program itself.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

const SHELL: &str = "/bin/sh";
/// What makes a line more than a list of words, outside quotes.
const SYNTAX: &[u8] = b"|&;<>(){}$`*?[~#\n";
/// What the shell expands even within double quotes.
const EXPANDED_IN_DOUBLE_QUOTES: &[u8] = b"$`";
/// What a backslash escapes within double quotes. Before anything else it stands for itself.
const ESCAPED_IN_DOUBLE_QUOTES: &[u8] = b"\"\\$`";

/// The program and the arguments that run this line.
pub fn words(line: &OsStr) -> Vec<OsString> {
    let SplitLine { words, needs_shell } = split(line.as_bytes());
    let starts_with_program = words.first().is_some_and(|first| !is_assignment(first));
    if needs_shell || !starts_with_program {
        return vec![SHELL.into(), "-c".into(), line.into()];
    }
    words.into_iter().map(OsString::from_vec).collect()
}

/// The program that a bare `process` means: the first that the line names, and not the shell that
/// we put around it.
pub fn program(command: &[OsString]) -> OsString {
    if let [shell, flag, line] = command
        && shell == SHELL
        && flag == "-c"
    {
        for word in split(line.as_bytes()).words {
            if !is_assignment(&word) && word != b"exec" {
                return OsString::from_vec(word);
            }
        }
    }
    command[0].clone()
}

/// Whether the word is `NAME=...`.
fn is_assignment(word: &[u8]) -> bool {
    let is_in_name = |byte: &&u8| byte.is_ascii_alphanumeric() || **byte == b'_';
    let name_len = word.iter().take_while(is_in_name).count();
    name_len > 0 && word.get(name_len) == Some(&b'=')
}

struct SplitLine {
    /// Without their quotes.
    words: Vec<Vec<u8>>,
    /// There is more to the line than those words.
    needs_shell: bool,
}

fn split(line: &[u8]) -> SplitLine {
    let mut words = Vec::new();
    let mut needs_shell = false;
    // It is `None` between words. A pair of quotes alone makes an empty word.
    let mut word: Option<Vec<u8>> = None;
    let mut open_quote = None;
    let mut bytes = line.iter().copied().peekable();
    while let Some(byte) = bytes.next() {
        if open_quote.is_none() && (byte == b' ' || byte == b'\t' || SYNTAX.contains(&byte)) {
            needs_shell |= SYNTAX.contains(&byte);
            words.extend(word.take());
            continue;
        }
        let word = word.get_or_insert_default();
        match (open_quote, byte) {
            (Some(quote), _) if byte == quote => open_quote = None,
            (None, b'\'' | b'"') => open_quote = Some(byte),
            (None, b'\\') => word.extend(bytes.next()),
            (Some(b'"'), b'\\') => {
                let escaped = bytes.next_if(|next| ESCAPED_IN_DOUBLE_QUOTES.contains(next));
                word.push(escaped.unwrap_or(byte));
            }
            (Some(b'"'), _) => {
                needs_shell |= EXPANDED_IN_DOUBLE_QUOTES.contains(&byte);
                word.push(byte);
            }
            _ => word.push(byte),
        }
    }
    words.extend(word);
    // The shell has the message for a quote that is never closed.
    needs_shell |= open_quote.is_some();
    SplitLine { words, needs_shell }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_need_no_shell() {
        assert_eq!(
            words(r#"'./a b' "c \"d\" \e" f\ g '' x=1 '$y;'"#.as_ref()),
            ["./a b", r#"c "d" \e"#, "f g", "", "x=1", "$y;"]
        );
    }

    #[test]
    fn shell_syntax_gets_a_shell_and_keeps_its_program() {
        for line in [
            "./a > f",
            "./a|b",
            "X=1 ./a",
            "./a *.c",
            "./a \"$HOME\"",
            "exec ./a; b",
            "./a 'open",
        ] {
            let command = words(line.as_ref());
            assert_eq!(
                (command[0].to_str(), program(&command)),
                (Some(SHELL), "./a".into()),
                "{line}"
            );
        }
    }
}
