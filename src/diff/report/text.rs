//! The report for a terminal: what differed at the start, then the chain from the origin to the
//! symptom, then the rest in brief.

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
/// Of the findings between the origin and the symptom.
const MAX_LINKS: usize = 6;
const MAX_OTHERS: usize = 4;
const MAX_ONE_SIDED: usize = 3;
const MAX_CRASH_FRAMES: usize = 8;
const MAX_CALLERS: usize = 3;
const MAX_WIDTH: usize = 100;
const CONFIRMED: &str =
    "confirmed by re-runs: the bad run passes when it is forced to do here what the good run does";

/// Writes colours, so `out` should be an `anstream`.
pub fn render(report: &Report, out: &mut impl Write) -> io::Result<()> {
    let mut page = TextReport(out);
    page.context(&report.context)?;
    if report.findings.is_empty() {
        page.line("result", "nothing differs in the traced code".bold())?;
    }
    let shown = page.chain(report)?;
    if let Some(lost) = &report.lost_update {
        page.interleaving(lost)?;
    }
    if let Some(crash) = &report.crash {
        page.crash(crash)?;
    }
    page.others(report, &shown)?;
    page.one_sided(&report.one_sided)?;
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

    /// Returns the findings that it has shown.
    fn chain(&mut self, report: &Report) -> io::Result<Vec<usize>> {
        let findings = &report.findings;
        let Some((&origin, later)) = report.chain.split_first() else {
            return Ok(Vec::new());
        };
        let mut shown = Vec::new();
        if let Some(input) = findings[origin].follows.as_ref().and_then(|it| it.finding)
            && findings[input].kind == FindingKind::Input
        {
            self.link("input", input, &findings[input])?;
            writeln!(self.0)?;
            shown.push(input);
        }
        self.finding(origin, &findings[origin], &shown)?;
        shown.push(origin);
        let Some((&last, middle)) = later.split_last() else {
            return Ok(shown);
        };
        // The links next to the two ends say most, and so does the first branch.
        let is_shown = |position: usize, finding: &Finding| {
            let is_near_end =
                position < MAX_LINKS / 2 + 1 || middle.len() - position < MAX_LINKS / 2;
            middle.len() <= MAX_LINKS
                || is_near_end
                || finding.is_confirmed
                || !finding.roles.is_empty()
        };
        let mut left_out = 0;
        for (position, &index) in middle.iter().enumerate() {
            let finding = &findings[index];
            if !is_shown(position, finding) {
                left_out += 1;
                continue;
            }
            if left_out > 0 {
                let text = format!("... {left_out} more; --json and --html have the whole chain");
                self.line("", text.dimmed())?;
                left_out = 0;
            }
            self.link(heading(finding), index, finding)?;
            shown.push(index);
        }
        if !middle.is_empty() {
            writeln!(self.0)?;
        }
        self.finding(last, &findings[last], &shown)?;
        shown.push(last);
        Ok(shown)
    }

    /// A finding in two lines.
    fn link(&mut self, heading: &str, index: usize, finding: &Finding) -> io::Result<()> {
        self.line(heading, brief(index, finding))?;
        self.source(finding)?;
        if finding.is_confirmed {
            self.line("", CONFIRMED.green())?;
        }
        Ok(())
    }

    fn source(&mut self, finding: &Finding) -> io::Result<()> {
        match &finding.location {
            Some(place) if !finding.is_edit => {
                self.source_line(place.line, place.source.as_deref())
            }
            _ => Ok(()),
        }
    }

    fn source_line(&mut self, line: u32, text: Option<&str>) -> io::Result<()> {
        match text {
            Some(text) => self.line(
                "",
                format_args!("{} {}", format!("{line} |").dimmed(), cut(text)),
            ),
            None => Ok(()),
        }
    }

    fn crash(&mut self, crash: &Crash) -> io::Result<()> {
        let mut title = crash.signal.red().to_string();
        if let Some(address) = &crash.address {
            title += &format!(" at address {address}");
        }
        if let Some(inside) = &crash.inside {
            title += &format!(" in {inside}");
        }
        if let (Some(file), Some(line), Some(function)) = (&crash.file, crash.line, &crash.function)
        {
            let joint = if crash.inside.is_some() {
                ", under"
            } else {
                ","
            };
            let place = format!("{}:{line} in {function}", base_name(file));
            title += &format!("{joint} {}", place.cyan());
        }
        let event = crash
            .event
            .map(|it| format!(" event {it}"))
            .unwrap_or_default();
        self.line(
            "crash",
            format_args!("{title} [{}]{}", crash.task, event.dimmed()),
        )?;
        self.source_line(crash.line.unwrap_or(0), crash.source.as_deref())?;
        let values: Vec<String> = crash
            .vars
            .iter()
            .map(|(name, value)| format!("{name}={}", cut(value)))
            .collect();
        if !values.is_empty() {
            self.line("", cut(&values.join(" ")))?;
        }
        if crash.stack.len() > 1 {
            let count = crash.stack.len().min(MAX_CRASH_FRAMES);
            let more = if crash.stack.len() > count {
                " < ..."
            } else {
                ""
            };
            self.line(
                "",
                format!("{}{more}", crash.stack[..count].join(" < ")).dimmed(),
            )?;
        }
        writeln!(self.0)
    }

    fn interleaving(&mut self, lost: &LostUpdate) -> io::Result<()> {
        let variable = lost.variable.bold();
        self.line(
            "race",
            format_args!("two threads update {variable}, in this order:"),
        )?;
        for step in &lost.steps {
            let place = statement(&step.location, None);
            let event = format!("event {}", step.event);
            self.line(
                "",
                format_args!(
                    "[{}] {} {} {}",
                    step.task,
                    place.cyan(),
                    step.action,
                    event.dimmed()
                ),
            )?;
            self.source_line(step.location.line, step.location.source.as_deref())?;
        }
        writeln!(self.0)
    }

    fn one_sided(&mut self, calls: &[OneSidedCall]) -> io::Result<()> {
        let mut lines = Vec::new();
        for call in calls.iter().take(MAX_ONE_SIDED) {
            let mut line = format!(
                "the {} run: {} = {}",
                call.run,
                cut(&call.call),
                call.result
            );
            if let Some(location) = &call.location {
                line += &format!(" at {}", statement(location, None));
            }
            lines.push(line);
        }
        if calls.len() > MAX_ONE_SIDED {
            lines.push(format!(
                "and {} more, which --json lists",
                calls.len() - MAX_ONE_SIDED
            ));
        }
        self.lines("only in", &lines)
    }

    /// `shown` are the findings that it may cite.
    fn finding(&mut self, index: usize, finding: &Finding, shown: &[usize]) -> io::Result<()> {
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
        if finding.position.is_some_and(|position| position.pair > 0) {
            title += &format!(" [{}]", finding.task);
        }
        self.line(heading(finding), title)?;
        self.source(finding)?;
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
        let follows = finding.follows.as_ref();
        remarks.extend(
            follows
                .filter(|it| it.finding.is_none_or(|it| shown.contains(&it)))
                .map(link),
        );
        remarks.extend(match (finding.event, finding.bad_event) {
            (Some(good), Some(bad)) => Some(format!("events {good} and {bad}")),
            (Some(good), None) => Some(format!("event {good} of the good run")),
            (None, bad) => bad.map(|bad| format!("event {bad} of the bad run")),
        });
        let joined = remarks.join("; ");
        if MARGIN + joined.len() > MAX_WIDTH {
            for remark in &remarks {
                self.line("", remark.dimmed())?;
            }
        } else if !joined.is_empty() {
            self.line("", joined.dimmed())?;
        }
        if finding.is_confirmed {
            self.line("", CONFIRMED.green())?;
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
        let mut lines: Vec<String> = others
            .iter()
            .take(MAX_OTHERS)
            .map(|&(index, it)| brief(index, it))
            .collect();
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

fn heading(finding: &Finding) -> &'static str {
    match finding.roles.first() {
        Some(FindingRole::Origin) => "origin",
        Some(FindingRole::TurningPoint) => "turning",
        Some(FindingRole::Symptom) => "symptom",
        None => "then",
    }
}

/// A finding in one line.
fn brief(index: usize, finding: &Finding) -> String {
    let variable = finding
        .variable
        .as_ref()
        .map_or(String::new(), |name| format!("{name} = "));
    format!(
        "{} {}: {variable}{} / {}",
        format!("#{}", index + 1).dimmed(),
        place(finding),
        cut(&finding.good).green(),
        cut(&finding.bad).red()
    )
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
    let moved = match bad_line {
        Some(other) if other != *line => format!(" (line {other} in the bad build)"),
        _ => String::new(),
    };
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
