//! Colours lines: by the user's rules, and where none of those matches, by what each part is.

use super::error::Error;
use owo_colors::{AnsiColors, DynColors, Style};
use regex::bytes::{Regex, RegexBuilder};
use std::io::{self, Write};
use std::{fs::File, ops::Range, path::Path, str::FromStr};

/// A file of rules is read whole, and may be a device that never ends.
const MAX_RULE_FILE_BYTES: u64 = 1 << 20;
/// Every rule is tried on every line.
const MAX_RULES: usize = 1000;
/// The size of one compiled pattern. A `\w` takes about 50 KiB.
const MAX_PATTERN_BYTES: usize = 10 << 20;
/// The size of all the compiled patterns of a file, which get equal shares of it.
const MAX_FILE_PATTERN_BYTES: usize = 256 << 20;

/// Each name, with its plain and its bright colour.
const NAMES: [(&str, AnsiColors, AnsiColors); 8] = [
    ("black", AnsiColors::Black, AnsiColors::BrightBlack),
    ("red", AnsiColors::Red, AnsiColors::BrightRed),
    ("green", AnsiColors::Green, AnsiColors::BrightGreen),
    ("yellow", AnsiColors::Yellow, AnsiColors::BrightYellow),
    ("blue", AnsiColors::Blue, AnsiColors::BrightBlue),
    ("magenta", AnsiColors::Magenta, AnsiColors::BrightMagenta),
    ("cyan", AnsiColors::Cyan, AnsiColors::BrightCyan),
    ("white", AnsiColors::White, AnsiColors::BrightWhite),
];

/// `REGEX=COLOR`
#[derive(Clone, Debug)]
pub struct HighlightRule {
    pattern: Regex,
    style: Style,
}

impl FromStr for HighlightRule {
    type Err = String;

    fn from_str(text: &str) -> Result<HighlightRule, String> {
        HighlightRule::parse(text, MAX_PATTERN_BYTES)
    }
}

impl HighlightRule {
    fn parse(text: &str, max_pattern_bytes: usize) -> Result<HighlightRule, String> {
        let Some((pattern, words)) = text.rsplit_once('=') else {
            return Err("write it as REGEX=COLOR, such as 'lock-\\w+=red'".into());
        };
        let style = parse_style(words)?;
        match RegexBuilder::new(pattern)
            .size_limit(max_pattern_bytes)
            .build()
        {
            Ok(pattern) => Ok(HighlightRule { pattern, style }),
            Err(regex::Error::Syntax(reason)) => Err(reason),
            Err(_) => Err(
                "the pattern is too large; write + in place of a count, or start it with (?-u)"
                    .into(),
            ),
        }
    }

    /// Reads a file with one rule a line. It passes over empty lines and those that start with `#`.
    pub fn read_all(path: &Path) -> Result<Vec<HighlightRule>, Error> {
        let text = read_rule_file(path).map_err(|source| Error::Read {
            path: path.into(),
            source,
        })?;
        let mut numbered_lines = Vec::new();
        for (number, line) in (1..).zip(text.split(|&byte| byte == b'\n')) {
            if !line.trim_ascii().is_empty() && !line.starts_with(b"#") {
                numbered_lines.push((number, line));
            }
        }
        let refuse = |line, reason| Error::Rule {
            path: path.into(),
            line,
            reason,
        };
        if let Some(&(number, _)) = numbered_lines.get(MAX_RULES) {
            let advice = "join the patterns of one colour with |";
            return Err(refuse(
                number,
                format!("a file can have {MAX_RULES} rules; {advice}"),
            ));
        }
        let share = MAX_PATTERN_BYTES.min(MAX_FILE_PATTERN_BYTES / numbered_lines.len().max(1));
        let mut rules = Vec::new();
        for (number, line) in numbered_lines {
            let rule = match str::from_utf8(line) {
                Ok(line) => HighlightRule::parse(line, share),
                Err(_) => Err("this is not UTF-8; save the file as that".into()),
            };
            rules.push(rule.map_err(|reason| refuse(number, reason))?);
        }
        Ok(rules)
    }
}

fn read_rule_file(path: &Path) -> io::Result<Vec<u8>> {
    match crate::base::read_text(File::open(path)?, MAX_RULE_FILE_BYTES)? {
        Some(text) => Ok(text),
        None => {
            let mebibytes = MAX_RULE_FILE_BYTES >> 20;
            Err(io::Error::other(format!(
                "a file of rules can have at most {mebibytes} MiB"
            )))
        }
    }
}

/// Words such as `bold+red+on-white`.
fn parse_style(words: &str) -> Result<Style, String> {
    let mut style = Style::new();
    for word in words.split(['+', ',']) {
        let Some(extended) = add_to_style(style, &word.trim().to_ascii_lowercase()) else {
            let names = NAMES.map(|(name, ..)| name).join(", ");
            return Err(format!(
                "{word:?} is not a colour; use {names}, gray, bright-NAME, #RRGGBB, on-COLOR, \
                 bold or underline"
            ));
        };
        style = extended;
    }
    Ok(style)
}

fn add_to_style(style: Style, word: &str) -> Option<Style> {
    if let Some(background) = word.strip_prefix("on-") {
        return Some(style.on_color(parse_colour(background)?));
    }
    match word {
        "bold" => Some(style.bold()),
        "underline" => Some(style.underline()),
        _ => Some(style.color(parse_colour(word)?)),
    }
}

fn parse_colour(word: &str) -> Option<DynColors> {
    let after_bright = word
        .strip_prefix("bright")
        .map(|rest| rest.trim_start_matches(['-', '_', ' ']));
    for (name, plain, bright) in NAMES {
        if word == name {
            return Some(DynColors::Ansi(plain));
        }
        if after_bright == Some(name) {
            return Some(DynColors::Ansi(bright));
        }
    }
    match word {
        "gray" | "grey" => Some(DynColors::Ansi(AnsiColors::BrightBlack)),
        "purple" => Some(DynColors::Ansi(AnsiColors::Magenta)),
        "orange" => Some(DynColors::Rgb(255, 165, 0)),
        _ => parse_hex_colour(word.trim_start_matches("0x").trim_start_matches('#')),
    }
}

/// `RRGGBB`, or `RGB` in which each digit stands for two.
fn parse_hex_colour(text: &str) -> Option<DynColors> {
    let mut digits = Vec::new();
    for digit in text.chars() {
        digits.push(digit.to_digit(16)? as u8);
    }
    let byte = |high: u8, low: u8| high << 4 | low;
    match digits[..] {
        [r, g, b] => Some(DynColors::Rgb(byte(r, r), byte(g, g), byte(b, b))),
        [r1, r0, g1, g0, b1, b0] => Some(DynColors::Rgb(byte(r1, r0), byte(g1, g0), byte(b1, b0))),
        _ => None,
    }
}

/// The style that part of a line has where no rule matches.
pub struct StyledSpan {
    pub range: Range<usize>,
    pub style: Style,
}

#[derive(Default)]
pub struct Highlighter {
    /// Where they overlap, the earlier one wins.
    pub rules: Vec<HighlightRule>,
    pub colour: bool,
}

impl Highlighter {
    /// Writes a line and its newline.
    pub fn write_line(
        &self,
        out: &mut dyn Write,
        text: &[u8],
        spans: &[StyledSpan],
    ) -> io::Result<()> {
        if !self.colour {
            out.write_all(text)?;
            return out.write_all(b"\n");
        }
        // Each byte gets the index of its style. What is applied later replaces what was earlier.
        let mut styles = vec![Style::new()];
        let mut style_of_byte = vec![0u32; text.len()];
        for span in spans {
            style_of_byte[span.range.clone()].fill(styles.len() as u32);
            styles.push(span.style);
        }
        for rule in self.rules.iter().rev() {
            for found in rule.pattern.find_iter(text) {
                style_of_byte[found.range()].fill(styles.len() as u32);
            }
            styles.push(rule.style);
        }
        let mut start = 0;
        for run in style_of_byte.chunk_by(|a, b| a == b) {
            let style = styles[run[0] as usize];
            write!(out, "{}", style.prefix_formatter())?;
            out.write_all(&text[start..start + run.len()])?;
            write!(out, "{}", style.suffix_formatter())?;
            start += run.len();
        }
        out.write_all(b"\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn painted(rules: &[&str], text: &str) -> String {
        let highlighter = Highlighter {
            rules: rules.iter().map(|rule| rule.parse().unwrap()).collect(),
            colour: true,
        };
        let mut out = Vec::new();
        highlighter
            .write_line(&mut out, text.as_bytes(), &[])
            .unwrap();
        String::from_utf8(out).unwrap().replace('\x1b', "^")
    }

    #[test]
    fn the_first_rule_wins_where_two_match() {
        assert_eq!(
            painted(&["b=red", "abc=green"], "abc!"),
            "^[32ma^[0m^[31mb^[0m^[32mc^[0m!\n"
        );
    }

    #[test]
    fn a_pattern_may_hold_an_equals_sign_and_a_colour_may_be_hex() {
        for colour in ["#ff8800", "FF8800", "#f80"] {
            assert_eq!(
                painted(&[&format!("fd=\\d={colour}")], "fd=3"),
                "^[38;2;255;136;0mfd=3^[0m\n"
            );
        }
    }

    #[test]
    fn a_bad_rule_says_what_would_do() {
        assert!(
            "x=reed"
                .parse::<HighlightRule>()
                .unwrap_err()
                .contains("red, green")
        );
        assert!(
            "x".parse::<HighlightRule>()
                .unwrap_err()
                .contains("REGEX=COLOR")
        );
        assert!(
            "(=red"
                .parse::<HighlightRule>()
                .unwrap_err()
                .contains("unclosed group")
        );
    }
}
