//! The command line of `-c`. Where it can, it runs without a shell, so that `target()` is the program itself.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

const SHELL: &str = "/bin/sh";
/// What makes a line more than a list of words, outside quotes.
const SYNTAX: &[u8] = b"|&;<>(){}$`*?[~#\n";

pub fn words(line: &std::ffi::OsStr) -> Vec<OsString> {
    match split(line.as_bytes()) {
        (words, true) if words.first().is_some_and(|first| !is_assignment(first)) => {
            words.into_iter().map(OsString::from_vec).collect()
        }
        _ => vec![SHELL.into(), "-c".into(), line.into()],
    }
}

/// The program that a bare `process` means: the first that the line names, and not the shell that we put around it.
pub fn program(command: &[OsString]) -> OsString {
    let first = match command {
        [shell, flag, line] if shell == SHELL && flag == "-c" => split(line.as_bytes())
            .0
            .into_iter()
            .find(|word| !is_assignment(word) && word != b"exec"),
        _ => None,
    };
    first.map_or_else(|| command[0].clone(), OsString::from_vec)
}

fn is_assignment(word: &[u8]) -> bool {
    let name = word
        .iter()
        .take_while(|&&byte| byte.is_ascii_alphanumeric() || byte == b'_')
        .count();
    name > 0 && word.get(name) == Some(&b'=')
}

/// The words, and whether those are all that there is to the line.
fn split(line: &[u8]) -> (Vec<Vec<u8>>, bool) {
    let (mut words, mut word, mut quote, mut is_plain) = (Vec::new(), None::<Vec<u8>>, None, true);
    let mut bytes = line.iter().copied().peekable();
    while let Some(byte) = bytes.next() {
        let literal = match (quote, byte) {
            (Some(open), _) if byte == open => quote.take().and(None),
            (None, b'\'' | b'"') => quote.replace(byte),
            (None, b'\\') => bytes.next(),
            (Some(b'"'), b'\\') => bytes
                .next_if(|next| b"\"\\$`".contains(next))
                .or(Some(byte)),
            (None, _) if byte == b' ' || byte == b'\t' || SYNTAX.contains(&byte) => {
                is_plain &= !SYNTAX.contains(&byte);
                words.extend(word.take());
                continue;
            }
            _ => {
                is_plain &= quote != Some(b'"') || !b"$`".contains(&byte);
                Some(byte)
            }
        };
        word.get_or_insert_default().extend(literal);
    }
    words.extend(word);
    (words, is_plain && quote.is_none())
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
