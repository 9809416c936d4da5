//! Colours lines: by the user's rules, and under those by what the line is.

use super::Error;
use owo_colors::{AnsiColors, DynColors, Style};
use regex::bytes::Regex;
use std::io::{self, Read, Write};
use std::{ops::Range, path::Path, str::FromStr};

const MAX_RULE_FILE_BYTES: u64 = 1 << 20;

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
        let (pattern, words) = text.rsplit_once('=').ok_or("write it as REGEX=COLOR, such as 'lock-\\w+=red'")?;
        let style = words.split(['+', ',']).try_fold(Style::new(), |style, word| {
            styled(style, &word.trim().to_ascii_lowercase()).ok_or_else(|| {
                let names = NAMES.map(|(name, ..)| name).join(", ");
                format!(
                    "{word:?} is not a colour; use {names}, gray, bright-NAME, #RRGGBB, on-COLOR, bold or underline"
                )
            })
        })?;
        Ok(Rule { pattern: Regex::new(pattern).map_err(|error| error.to_string())?, style })
    }
}

impl Rule {
    /// One rule a line. Empty lines, and those that start with `#`, are passed over.
    pub fn read_all(path: &Path) -> Result<Vec<Rule>, Error> {
        let mut bytes = Vec::new();
        let read = std::fs::File::open(path).and_then(|file| file.take(MAX_RULE_FILE_BYTES).read_to_end(&mut bytes));
        let fits = |len| {
            if len as u64 == MAX_RULE_FILE_BYTES { Err(io::Error::other("rules must be under 1 MiB")) } else { Ok(()) }
        };
        read.and_then(fits).map_err(|source| Error::Read { path: path.into(), source })?;
        let text = String::from_utf8_lossy(&bytes);
        let lines = text.trim_start_matches('\u{feff}').lines().zip(1..);
        let rules = lines.filter(|(text, _)| !text.trim().is_empty() && !text.starts_with('#'));
        rules
            .map(|(text, line)| text.parse().map_err(|reason| Error::Rule { path: path.into(), line, reason }))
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
    let bright = word.strip_prefix("bright").map(|name| name.trim_start_matches(['-', '_', ' ']));
    match (word, NAMES.iter().find(|(name, ..)| *name == bright.unwrap_or(word))) {
        (_, Some(&(_, plain, light))) => Some(DynColors::Ansi(if bright.is_some() { light } else { plain })),
        ("gray" | "grey", _) => Some(DynColors::Ansi(AnsiColors::BrightBlack)),
        ("purple", _) => Some(DynColors::Ansi(AnsiColors::Magenta)),
        ("orange", _) => Some(DynColors::Rgb(255, 165, 0)),
        _ => {
            let digits = word.trim_start_matches("0x").trim_start_matches('#').chars();
            match *digits.map(|digit| Some(digit.to_digit(16)? as u8)).collect::<Option<Vec<u8>>>()? {
                [r, g, b] => Some(DynColors::Rgb(r * 17, g * 17, b * 17)),
                [r1, r0, g1, g0, b1, b0] => Some(DynColors::Rgb(r1 << 4 | r0, g1 << 4 | g0, b1 << 4 | b0)),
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
    pub(super) fn line(&self, out: &mut dyn Write, text: &[u8], spans: &[(Range<usize>, Style)]) -> io::Result<()> {
        if !self.colour {
            return out.write_all(text).and_then(|()| out.write_all(b"\n"));
        }
        let matches =
            self.rules.iter().rev().flat_map(|rule| rule.pattern.find_iter(text).map(|it| (it.range(), rule.style)));
        let spans: Vec<(Range<usize>, Style)> = spans.iter().cloned().chain(matches).collect();
        // For each byte, one more than the index of the last span over it.
        let mut topmost = vec![0u32; text.len()];
        spans.iter().zip(1..).for_each(|((range, _), number)| topmost[range.clone()].fill(number));
        let mut rest = text;
        for run in topmost.chunk_by(|a, b| a == b) {
            let style = run[0].checked_sub(1).map_or(Style::new(), |index| spans[index as usize].1);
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
        let painter = Painter { rules: rules.iter().map(|rule| rule.parse().unwrap()).collect(), colour: true };
        let mut out = Vec::new();
        painter.line(&mut out, text.as_bytes(), &[]).unwrap();
        String::from_utf8(out).unwrap().replace('\x1b', "^")
    }

    #[test]
    fn the_first_rule_wins_where_two_match() {
        assert_eq!(painted(&["b=red", "abc=green"], "abc!"), "^[32ma^[0m^[31mb^[0m^[32mc^[0m!\n");
    }

    #[test]
    fn a_pattern_may_hold_an_equals_sign_and_a_colour_may_be_hex() {
        for colour in ["#ff8800", "FF8800", "#f80"] {
            assert_eq!(painted(&[&format!("fd=\\d={colour}")], "fd=3"), "^[38;2;255;136;0mfd=3^[0m\n");
        }
    }

    #[test]
    fn a_bad_rule_says_what_would_do() {
        assert!("x=reed".parse::<Rule>().unwrap_err().contains("red, green"));
        assert!("x".parse::<Rule>().unwrap_err().contains("REGEX=COLOR"));
        assert!("(=red".parse::<Rule>().unwrap_err().contains("unclosed group"));
    }
}
