//! The argument of `.function()` and `.statement()`: `FUNCTION[@FILE[:LINES|+LINES]]`, or an address.

use super::error::PointError;
use super::glob::Glob;
use std::ops::RangeInclusive;

#[derive(Clone, Debug, PartialEq)]
pub enum Spec {
    Source(SourceSpec),
    Address(u64),
}

#[derive(Clone, Debug, PartialEq)]
pub struct SourceSpec {
    pub function: Glob,
    pub file: Option<Glob>,
    pub lines: Option<Lines>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Lines {
    /// Counted from the line that declares the function.
    relative: bool,
    ranges: Vec<RangeInclusive<u32>>,
}

impl SourceSpec {
    pub fn parse(text: &str) -> Result<SourceSpec, PointError> {
        let bad = |reason| PointError::Spec {
            text: text.to_owned(),
            reason,
        };
        let (function, place) = match text.split_once('@') {
            Some((function, place)) => (function, Some(place)),
            None => (text, None),
        };
        if function.is_empty() {
            return Err(bad("the function is missing; `*` stands for any"));
        }
        let function = Glob::new(function);
        let Some(place) = place else {
            return Ok(SourceSpec {
                function,
                file: None,
                lines: None,
            });
        };
        let (file, lines) = split_lines(place).ok_or(bad(
            "lines are written `:12`, `:12-20`, `:3,7-9`, `:*` or `+2`",
        ))?;
        if file.is_empty() {
            return Err(bad("the file is missing; `*` stands for any"));
        }
        Ok(SourceSpec {
            function,
            file: Some(Glob::new(file)),
            lines,
        })
    }
}

/// A `+` or `:` can also be part of the file's name, as in `c++/12/vector`.
fn split_lines(place: &str) -> Option<(&str, Option<Lines>)> {
    let Some(at) = place.rfind([':', '+']) else {
        return Some((place, None));
    };
    let relative = place[at..].starts_with('+');
    let rest = &place[at + 1..];
    match Lines::parse(rest, relative) {
        Some(lines) => Some((&place[..at], Some(lines))),
        None if relative || rest.contains(['/', '.']) => Some((place, None)),
        None => None,
    }
}

impl Lines {
    fn parse(text: &str, relative: bool) -> Option<Lines> {
        let range = |text: &str| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            Some(first.trim().parse().ok()?..=last.trim().parse().ok()?)
                .filter(|range| !range.is_empty())
        };
        let ranges = if text == "*" && !relative {
            vec![0..=u32::MAX]
        } else {
            text.split(',').map(range).collect::<Option<_>>()?
        };
        Some(Lines { relative, ranges })
    }

    /// Whether it was written `:*`.
    pub fn is_all(&self) -> bool {
        self.ranges == [0..=u32::MAX]
    }

    /// `declared` is the line that declares the function.
    pub fn contains(&self, line: u32, declared: u32) -> bool {
        self.ranges(declared).any(|range| range.contains(&line))
    }

    /// As absolute lines, in a function declared at `declared`.
    pub fn ranges(&self, declared: u32) -> impl Iterator<Item = RangeInclusive<u32>> {
        let base = if self.relative { declared } else { 0 };
        self.ranges
            .iter()
            .map(move |range| range.start().saturating_add(base)..=range.end().saturating_add(base))
    }
}

#[cfg(test)]
mod tests {
    use super::SourceSpec;

    #[test]
    fn lines_come_as_lists_ranges_and_offsets() {
        let chosen = |text| {
            let lines = SourceSpec::parse(text).unwrap().lines.unwrap();
            (1..=14)
                .filter(|&line| lines.contains(line, 10))
                .collect::<Vec<_>>()
        };
        assert_eq!(chosen("f@a.c:3,7-9"), [3, 7, 8, 9]);
        assert_eq!(chosen("ns::f@a.c+2"), [12]);
        assert_eq!(chosen("f@a.c:*").len(), 14);
    }

    #[test]
    fn a_plus_can_belong_to_the_file() {
        let spec = SourceSpec::parse("f@c++/vector").unwrap();
        assert_eq!(
            (spec.file.unwrap().as_str(), spec.lines),
            ("c++/vector", None)
        );
    }

    #[test]
    fn malformed_parts_are_refused() {
        for text in [
            "",
            "@a.c",
            "f@",
            "f@:3",
            "f@a.c:",
            "f@a.c:x",
            "f@a.c:9-3",
            "f@a.c:99999999999",
        ] {
            assert!(SourceSpec::parse(text).is_err(), "{text}");
        }
    }
}
