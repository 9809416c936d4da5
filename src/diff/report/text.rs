//! The report for a terminal: what differed at the start, then the story in three findings, then the rest in brief.

use super::model::*;
use crate::base::base_name;
use crate::trace::context::{Difference, Kind};
use owo_colors::OwoColorize;
use std::io::{self, Write};

/// The width of the column of headings.
const MARGIN: usize = 9;
const MAX_CONTEXT_LINES: usize = 6;
const MAX_NAMED: usize = 8;
const MAX_STORY: usize = 5;
const MAX_OTHERS: usize = 6;
const MAX_CALLERS: usize = 3;
const MAX_WIDTH: usize = 100;

/// Writes colours, so `out` should be an `anstream`.
pub fn render(report: &Report, out: &mut impl Write) -> io::Result<()> {
    let mut page = Page(out);
    page.context(&report.context)?;
    if report.findings.is_empty() {
        page.line("result", "nothing differs in the traced code".bold())?;
    }
    let story = story(&report.findings);
    story
        .iter()
        .try_for_each(|&index| page.finding(index, &report.findings[index]))?;
    page.others(report, &story)?;
    if let Some((good, bad)) = report.differing_endings() {
        page.line(
            "ending",
            format_args!("{} in the good run, {} in the bad", good.green(), bad.red()),
        )?;
    }
    page.lines("next", &report.look_next)?;
    page.lines("caveat", &report.caveats)?;
    page.noise(report)
}

/// The findings that have a part, and the first values that follow from the origin.
fn story(findings: &[Finding]) -> Vec<usize> {
    let with_role = |role| {
        findings
            .iter()
            .position(|finding| finding.roles.contains(&role))
    };
    let first_value = findings
        .iter()
        .take(MAX_STORY)
        .position(|finding| finding.kind == FindingKind::Value);
    let mut middle: Vec<usize> = [first_value, with_role(Role::TurningPoint)]
        .into_iter()
        .flatten()
        .collect();
    middle.sort_unstable();
    let mut story = Vec::new();
    for index in (0..findings.len().min(1))
        .chain(middle)
        .chain(with_role(Role::Symptom))
    {
        if !story.contains(&index) {
            story.push(index);
        }
    }
    story
}

struct Page<'a, W>(&'a mut W);

impl<W: Write> Page<'_, W> {
    fn line(&mut self, heading: &str, text: impl std::fmt::Display) -> io::Result<()> {
        writeln!(self.0, "{}{text}", format!("{heading:MARGIN$}").bold())
    }

    fn lines(&mut self, heading: &str, lines: &[String]) -> io::Result<()> {
        lines
            .iter()
            .enumerate()
            .try_for_each(|(index, line)| self.line(if index == 0 { heading } else { "" }, line))
    }

    fn context(&mut self, context: &[ContextEntry]) -> io::Result<()> {
        let is_variable = |entry: &&ContextEntry| entry.difference.kind == Kind::Env;
        let (variables, read) = (
            context.iter().filter(is_variable),
            context.iter().filter(is_variable).filter(|it| it.read),
        );
        let (variables, read) = (variables.count(), read.count());
        let is_brief = variables > MAX_CONTEXT_LINES / 2;
        let (shown, rest): (Vec<_>, Vec<_>) = context
            .iter()
            .partition(|entry| !is_brief || entry.read || !is_variable(entry));
        let mut lines = Vec::new();
        if is_brief {
            lines.push(match read {
                0 => format!(
                    "{variables} variables differ; the program was not seen to read any of them"
                ),
                1 => format!("{variables} variables differ; the program read one of them"),
                _ => format!("{variables} variables differ; the program read {read} of them"),
            });
        }
        lines.extend(
            shown
                .iter()
                .take(MAX_CONTEXT_LINES)
                .map(|entry| difference(&entry.difference)),
        );
        let unshown: Vec<_> = shown
            .iter()
            .skip(MAX_CONTEXT_LINES)
            .chain(&rest)
            .map(|entry| subject(&entry.difference))
            .collect();
        if !unshown.is_empty() {
            let more = unshown
                .len()
                .checked_sub(MAX_NAMED + 1)
                .map_or(String::new(), |more| format!(" and {} more", more + 1));
            lines.push(
                format!(
                    "also {}{more}",
                    unshown[..unshown.len().min(MAX_NAMED)].join(", ")
                )
                .dimmed()
                .to_string(),
            );
        }
        self.lines("context", &lines)?;
        if lines.is_empty() {
            Ok(())
        } else {
            writeln!(self.0)
        }
    }

    fn finding(&mut self, index: usize, finding: &Finding) -> io::Result<()> {
        let heading = match finding.roles.first() {
            Some(Role::Origin) => "origin",
            Some(Role::TurningPoint) => "turning",
            Some(Role::Symptom) => "symptom",
            None => "then",
        };
        let callers: Vec<&str> = finding.stack.iter().skip(1).map(String::as_str).collect();
        let mut title = format!(
            "{} {}",
            format!("#{}", index + 1).dimmed(),
            place(finding).cyan()
        );
        if !callers.is_empty() {
            let fits = |&count: &usize| {
                MARGIN + place(finding).len() + callers[..count].join(" < ").len() + 12 <= MAX_WIDTH
            };
            let count = (2..=callers.len().min(MAX_CALLERS))
                .rfind(fits)
                .unwrap_or(1);
            let more = if callers.len() > count { " < ..." } else { "" };
            title += &format!(" < {}{more}", callers[..count].join(" < "))
                .dimmed()
                .to_string();
        }
        if finding.position.pair > 0 {
            title += &format!(" [{}]", finding.task);
        }
        self.line(heading, title)?;
        if let Some(SourceLocation {
            line,
            source: Some(source),
            ..
        }) = &finding.location
        {
            self.line(
                "",
                format_args!("{} {}", format!("{line} |").dimmed(), cut(source)),
            )?;
        }
        let variable = finding
            .variable
            .as_ref()
            .map_or(String::new(), |name| format!("{} = ", name.bold()));
        self.line(
            "",
            format_args!("{} {variable}{}", "good:".green(), finding.good.green()),
        )?;
        self.line(
            "",
            format_args!("{}  {variable}{}", "bad:".red(), finding.bad.red()),
        )?;
        let times = (finding.count > 1).then(|| format!("{} times", finding.count));
        let remarks: Vec<_> = [
            finding.detail.clone(),
            times,
            finding.follows.as_ref().map(link),
        ]
        .into_iter()
        .flatten()
        .collect();
        match remarks.join("; ") {
            line if line.is_empty() => {}
            line if MARGIN + line.len() <= MAX_WIDTH => self.line("", line.dimmed())?,
            _ => remarks
                .iter()
                .try_for_each(|remark| self.line("", remark.dimmed()))?,
        }
        writeln!(self.0)
    }

    fn others(&mut self, report: &Report, story: &[usize]) -> io::Result<()> {
        let others: Vec<_> = report
            .findings
            .iter()
            .enumerate()
            .filter(|(index, _)| !story.contains(index))
            .collect();
        let brief = |(index, finding): &(usize, &Finding)| {
            let variable = finding
                .variable
                .as_ref()
                .map_or(String::new(), |name| format!("{name} = "));
            let (number, good, bad) = (
                format!("#{}", index + 1),
                cut(&finding.good),
                cut(&finding.bad),
            );
            format!(
                "{} {}: {variable}{} / {}",
                number.dimmed(),
                place(finding),
                good.green(),
                bad.red()
            )
        };
        let mut lines: Vec<String> = others.iter().take(MAX_OTHERS).map(brief).collect();
        if others.len() > MAX_OTHERS {
            lines.push(format!(
                "and {} more, which --json and --html list",
                others.len() - MAX_OTHERS
            ));
        }
        self.lines("also", &lines)
    }

    fn noise(&mut self, report: &Report) -> io::Result<()> {
        let counts: Vec<_> = report
            .set_aside
            .iter()
            .map(|(rule, count)| format!("{count} {}", rule.label()))
            .collect();
        if !counts.is_empty() {
            let hint = if report.noise.is_empty() {
                " (--show-noise lists them)"
            } else {
                ""
            };
            self.line(
                "noise",
                format!("set aside: {}{hint}", counts.join(", ")).dimmed(),
            )?;
        }
        for SetAside {
            rule,
            location,
            variable,
            good,
            bad,
        } in &report.noise
        {
            let place = location
                .as_ref()
                .map_or_else(|| "untraced code".to_owned(), |it| statement(it, None));
            let variable = variable
                .as_ref()
                .map_or(String::new(), |name| format!("{name} = "));
            self.line(
                "",
                format_args!(
                    "{place}: {variable}{} / {} ({})",
                    cut(good),
                    cut(bad),
                    rule.label()
                ),
            )?;
        }
        Ok(())
    }
}

fn subject(Difference { kind, name, .. }: &Difference) -> String {
    match kind {
        Kind::Arg => format!("argument {name}"),
        Kind::Fd => format!("descriptor {name}"),
        Kind::Cwd => "the working directory".to_owned(),
        _ => name.clone(),
    }
}

fn difference(difference: &Difference) -> String {
    let (subject, is_text) = (
        subject(difference),
        matches!(difference.kind, Kind::Env | Kind::Arg),
    );
    let quoted = |value: &String| {
        if is_text {
            format!("\"{}\"", cut(value))
        } else {
            cut(value)
        }
    };
    let verb = if difference.kind == Kind::Env {
        "set"
    } else {
        "there"
    };
    match (
        difference.good.as_ref().map(quoted),
        difference.bad.as_ref().map(quoted),
    ) {
        (Some(good), Some(bad)) => {
            format!(
                "{}: {} in the good run, {} in the bad",
                subject.bold(),
                good.green(),
                bad.red()
            )
        }
        (Some(good), None) => format!(
            "{} is {verb} only in the good run: {}",
            subject.bold(),
            good.green()
        ),
        (None, bad) => format!(
            "{} is {verb} only in the bad run: {}",
            subject.bold(),
            bad.unwrap_or_default().red()
        ),
    }
}

fn place(finding: &Finding) -> String {
    finding.location.as_ref().map_or_else(
        || "in untraced code".to_owned(),
        |location| statement(location, finding.bad_line),
    )
}

fn statement(
    SourceLocation {
        file,
        line,
        function,
        ..
    }: &SourceLocation,
    bad_line: Option<u32>,
) -> String {
    let moved = bad_line.map_or(String::new(), |line| {
        format!(" (line {line} in the bad build)")
    });
    format!("{}:{line}{moved} in {function}", base_name(file))
}

fn link(
    Link {
        finding,
        certainty,
        reason,
    }: &Link,
) -> String {
    let certainty = certainty.label();
    match finding {
        Some(index) => format!("follows from #{}: {reason} ({certainty})", index + 1),
        None => format!("{reason} ({certainty})"),
    }
}

fn cut(text: &str) -> String {
    match text.char_indices().nth(MAX_WIDTH) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}
