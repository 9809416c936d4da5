//! Colours lines: by the user's rules, and under those by what the line is.

use super::Error;
use owo_colors::{AnsiColors, DynColors, Style};
use regex::bytes::{Regex, RegexBuilder};
use std::io::{self, Write};
use std::{ops::Range, path::Path, str::FromStr};

const MAX_RULE_FILE_BYTES: u64 = 1 << 20;
const MAX_RULES: usize = 1000;
/// For one compiled pattern, and for those of a file, which get equal shares. A `\w` takes about 50 KiB.
const MAX_PATTERN_BYTES: usize = 10 << 20;
const MAX_FILE_PATTERN_BYTES: usize = 256 << 20;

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
pub struct Rule {
    pattern: Regex,
    style: Style,
}

impl FromStr for Rule {
    type Err = String;

    fn from_str(text: &str) -> Result<Rule, String> {
        Rule::parse(text, MAX_PATTERN_BYTES)
    }
}

impl Rule {
    fn parse(text: &str, pattern_bytes: usize) -> Result<Rule, String> {
        let (pattern, words) = text
            .rsplit_once('=')
            .ok_or("write it as REGEX=COLOR, such as 'lock-\\w+=red'")?;
        let style = words.split(['+', ',']).try_fold(Style::new(), |style, word| {
            styled(style, &word.trim().to_ascii_lowercase()).ok_or_else(|| {
                let names = NAMES.map(|(name, ..)| name).join(", ");
                format!(
                    "{word:?} is not a colour; use {names}, gray, bright-NAME, #RRGGBB, on-COLOR, bold or underline"
                )
            })
        })?;
        match RegexBuilder::new(pattern).size_limit(pattern_bytes).build() {
            Ok(pattern) => Ok(Rule { pattern, style }),
            Err(regex::Error::Syntax(reason)) => Err(reason),
            Err(_) => Err(
                "the pattern is too large; write + in place of a count, or start it with (?-u)"
                    .into(),
            ),
        }
    }

    /// One rule a line. Empty lines, and those that start with `#`, are passed over.
    pub fn read_all(path: &Path) -> Result<Vec<Rule>, Error> {
        let too_long = || {
            io::Error::other(format!(
                "a file of rules can have at most {} MiB",
                MAX_RULE_FILE_BYTES >> 20
            ))
        };
        let read = |file| crate::base::read_text(file, MAX_RULE_FILE_BYTES)?.ok_or_else(too_long);
        let bytes = std::fs::File::open(path)
            .and_then(read)
            .map_err(|source| Error::Read {
                path: path.into(),
                source,
            })?;
        let lines = bytes.split(|&byte| byte == b'\n').zip(1..);
        let rules: Vec<_> = lines
            .filter(|(text, _)| !text.trim_ascii().is_empty() && !text.starts_with(b"#"))
            .collect();
        let refuse = |line, reason| Error::Rule {
            path: path.into(),
            line,
            reason,
        };
        if let Some(&(_, line)) = rules.get(MAX_RULES) {
            return Err(refuse(
                line,
                format!(
                    "a file can have {MAX_RULES} rules; join the patterns of one colour with |"
                ),
            ));
        }
        let share = MAX_PATTERN_BYTES.min(MAX_FILE_PATTERN_BYTES / rules.len().max(1));
        let parse = |text| {
            Rule::parse(
                str::from_utf8(text).map_err(|_| "this is not UTF-8; save the file as that")?,
                share,
            )
        };
        rules
            .into_iter()
            .map(|(text, line)| parse(text).map_err(|reason| refuse(line, reason)))
            .collect()
    }
}

fn styled(style: Style, word: &str) -> Option<Style> {
    match word {
        "bold" => Some(style.bold()),
        "underline" => Some(style.underline()),
        _ => match word.strip_prefix("on-") {
            Some(background) => Some(style.on_color(colour(background)?)),
            None => Some(style.color(colour(word)?)),
        },
    }
}

fn colour(word: &str) -> Option<DynColors> {
    let bright = word
        .strip_prefix("bright")
        .map(|name| name.trim_start_matches(['-', '_', ' ']));
    match (
        word,
        NAMES
            .iter()
            .find(|(name, ..)| *name == bright.unwrap_or(word)),
    ) {
        (_, Some(&(_, plain, light))) => Some(DynColors::Ansi(if bright.is_some() {
            light
        } else {
            plain
        })),
        ("gray" | "grey", _) => Some(DynColors::Ansi(AnsiColors::BrightBlack)),
        ("purple", _) => Some(DynColors::Ansi(AnsiColors::Magenta)),
        ("orange", _) => Some(DynColors::Rgb(255, 165, 0)),
        _ => {
            let digits = word
                .trim_start_matches("0x")
                .trim_start_matches('#')
                .chars();
            match *digits
                .map(|digit| Some(digit.to_digit(16)? as u8))
                .collect::<Option<Vec<u8>>>()?
            {
                [r, g, b] => Some(DynColors::Rgb(r * 17, g * 17, b * 17)),
                [r1, r0, g1, g0, b1, b0] => {
                    Some(DynColors::Rgb(r1 << 4 | r0, g1 << 4 | g0, b1 << 4 | b0))
                }
                _ => None,
            }
        }
    }
}

pub struct Painter {
    /// Where they overlap, the earlier one wins.
    pub rules: Vec<Rule>,
    pub colour: bool,
}

impl Painter {
    /// Writes a line and its newline. `spans` are the styles that it has where no rule matches.
    pub fn line(
        &self,
        out: &mut dyn Write,
        text: &[u8],
        spans: &[(Range<usize>, Style)],
    ) -> io::Result<()> {
        if !self.colour {
            return out.write_all(text).and_then(|()| out.write_all(b"\n"));
        }
        let styles = [Style::new()]
            .into_iter()
            .chain(spans.iter().map(|&(_, style)| style));
        let styles: Vec<Style> = styles
            .chain(self.rules.iter().rev().map(|rule| rule.style))
            .collect();
        // For each byte, the index of the last of those styles that lies over it.
        let (mut topmost, mut indices) = (vec![0u32; text.len()], 1..);
        spans
            .iter()
            .zip(&mut indices)
            .for_each(|((range, _), index)| topmost[range.clone()].fill(index));
        for (rule, index) in self.rules.iter().rev().zip(indices) {
            rule.pattern
                .find_iter(text)
                .for_each(|found| topmost[found.range()].fill(index));
        }
        let mut rest = text;
        for run in topmost.chunk_by(|a, b| a == b) {
            let style = styles[run[0] as usize];
            write!(out, "{}", style.prefix_formatter())?;
            out.write_all(rest.split_off(..run.len()).unwrap_or_default())?;
            write!(out, "{}", style.suffix_formatter())?;
        }
        out.write_all(b"\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn painted(rules: &[&str], text: &str) -> String {
        let painter = Painter {
            rules: rules.iter().map(|rule| rule.parse().unwrap()).collect(),
            colour: true,
        };
        let mut out = Vec::new();
        painter.line(&mut out, text.as_bytes(), &[]).unwrap();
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
        assert!("x=reed".parse::<Rule>().unwrap_err().contains("red, green"));
        assert!("x".parse::<Rule>().unwrap_err().contains("REGEX=COLOR"));
        assert!(
            "(=red"
                .parse::<Rule>()
                .unwrap_err()
                .contains("unclosed group")
        );
    }
}
