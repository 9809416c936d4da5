//! The report for a terminal: what differed at the start, then the story in three findings, then
//! the rest in brief.

use super::model::*;
use crate::base::base_name;
use crate::trace::context::ContextKind;
use owo_colors::OwoColorize;
use std::io::{self, Write};

/// The width of the column of headings.
const MARGIN: usize = 9;
/// These keep the report to about one screen. `--json` and `--html` have the rest.
const MAX_CONTEXT_LINES: usize = 6;
const MAX_NAMED: usize = 8;
const MAX_STORY: usize = 5;
const MAX_OTHERS: usize = 6;
const MAX_CALLERS: usize = 3;
const MAX_WIDTH: usize = 100;

/// Writes colours, so `out` should be an `anstream`.
pub fn render(report: &Report, out: &mut impl Write) -> io::Result<()> {
    let mut page = TextReport(out);
    page.context(&report.context)?;
    if report.findings.is_empty() {
        page.line("result", "nothing differs in the traced code".bold())?;
    }
    let story = story(&report.findings);
    for &index in &story {
        page.finding(index, &report.findings[index])?;
    }
    page.others(report, &story)?;
    page.lines("error", &report.new_errors())?;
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
    let mut middle: Vec<usize> = [first_value, with_role(FindingRole::TurningPoint)]
        .into_iter()
        .flatten()
        .collect();
    middle.sort_unstable();
    let mut story = Vec::new();
    for index in (0..findings.len().min(1))
        .chain(middle)
        .chain(with_role(FindingRole::Symptom))
    {
        if !story.contains(&index) {
            story.push(index);
        }
    }
    story
}

struct TextReport<'a, W>(&'a mut W);

impl<W: Write> TextReport<'_, W> {
    fn line(&mut self, heading: &str, text: impl std::fmt::Display) -> io::Result<()> {
        writeln!(self.0, "{}{text}", format!("{heading:MARGIN$}").bold())
    }

    fn lines(&mut self, heading: &str, lines: &[String]) -> io::Result<()> {
        for (index, line) in lines.iter().enumerate() {
            self.line(if index == 0 { heading } else { "" }, line)?;
        }
        Ok(())
    }

    fn context(&mut self, context: &[ContextEntry]) -> io::Result<()> {
        let is_variable = |entry: &&ContextEntry| entry.item.kind() == ContextKind::Env;
        let variables = context.iter().filter(is_variable).count();
        let read = context
            .iter()
            .filter(is_variable)
            .filter(|it| it.read)
            .count();
        // Of many variables, only those that the program read get a line of their own.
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
                .map(|entry| difference(entry)),
        );
        let unshown: Vec<_> = shown
            .iter()
            .skip(MAX_CONTEXT_LINES)
            .chain(&rest)
            .map(|entry| subject(entry))
            .collect();
        if !unshown.is_empty() {
            let mut line = format!(
                "also {}",
                unshown[..unshown.len().min(MAX_NAMED)].join(", ")
            );
            if unshown.len() > MAX_NAMED {
                line += &format!(" and {} more", unshown.len() - MAX_NAMED);
            }
            lines.push(line.dimmed().to_string());
        }
        self.lines("context", &lines)?;
        if !lines.is_empty() {
            writeln!(self.0)?;
        }
        Ok(())
    }

    fn finding(&mut self, index: usize, finding: &Finding) -> io::Result<()> {
        let heading = match finding.roles.first() {
            Some(FindingRole::Origin) => "origin",
            Some(FindingRole::TurningPoint) => "turning",
            Some(FindingRole::Symptom) => "symptom",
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
        let mut remarks = Vec::from_iter(finding.detail.clone());
        if finding.count > 1 {
            remarks.push(format!("{} times", finding.count));
        }
        remarks.extend(finding.follows.as_ref().map(link));
        let joined = remarks.join("; ");
        if MARGIN + joined.len() > MAX_WIDTH {
            for remark in &remarks {
                self.line("", remark.dimmed())?;
            }
        } else if !joined.is_empty() {
            self.line("", joined.dimmed())?;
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

/// A short name for the thing that differs.
fn subject(entry: &ContextEntry) -> String {
    match entry.item.kind() {
        ContextKind::Arg | ContextKind::Fd | ContextKind::Cwd => entry.item.phrase(),
        _ => entry.item.name(),
    }
}

fn difference(entry: &ContextEntry) -> String {
    let kind = entry.item.kind();
    let subject = subject(entry);
    let subject = subject.bold();
    let shown = |value: &String| match kind {
        ContextKind::Env | ContextKind::Arg => format!("\"{}\"", cut(value)),
        _ => cut(value),
    };
    let verb = if kind == ContextKind::Env {
        "set"
    } else {
        "there"
    };
    match (
        entry.good.as_ref().map(shown),
        entry.bad.as_ref().map(shown),
    ) {
        (Some(good), Some(bad)) => format!(
            "{subject}: {} in the good run, {} in the bad",
            good.green(),
            bad.red()
        ),
        (Some(good), None) => format!("{subject} is {verb} only in the good run: {}", good.green()),
        (None, bad) => format!(
            "{subject} is {verb} only in the bad run: {}",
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
    FindingLink {
        finding,
        certainty,
        reason,
    }: &FindingLink,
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
