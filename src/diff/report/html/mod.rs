//! The report as one page that needs no network.
//!
//! All markup comes from `maud`, which escapes whatever is put into it, and the page's script reads
//! nothing but the page's structure. So text from the target stays text.

mod excerpt;
mod lanes;

use crate::base::base_name;
use crate::diff::{ContextEntry, Finding, FindingKind, FindingRole, Options, Report};
use crate::trace::Trace;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use std::io::{self, Write};
use std::path::Path;

/// The findings that get a place on the page.
const MAX_FINDINGS: usize = 100;
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'";

/// What a page shows.
pub struct HtmlPage<'a> {
    pub report: &'a Report,
    /// The good and the bad trace; text logs have none.
    pub traces: Option<[&'a Trace; 2]>,
    pub options: &'a Options,
    /// Labelled lines that go under the verdict.
    pub proof: &'a [(&'a str, String)],
}

#[derive(Debug, thiserror::Error)]
#[error("cannot write {path}: {source}")]
pub struct WriteError {
    path: String,
    source: io::Error,
}

impl HtmlPage<'_> {
    pub fn save(&self, path: &Path) -> Result<(), WriteError> {
        let written = crate::base::create_output(path)
            .and_then(|mut file| file.write_all(self.markup().0.as_bytes()));
        written.map_err(|source| WriteError {
            path: path.display().to_string(),
            source,
        })
    }

    fn markup(&self) -> Markup {
        let report = self.report;
        let findings = &report.findings[..report.findings.len().min(MAX_FINDINGS)];
        let lanes = self
            .traces
            .map(|traces| excerpt::lanes(traces, self.options, findings))
            .unwrap_or_default();
        html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta http-equiv="Content-Security-Policy" content=(POLICY);
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    title { "stepdiff: " (headline(report)) }
                    style { (PreEscaped(include_str!("page.css"))) }
                }
                body {
                    (self.verdict())
                    main {
                        aside {
                            h2 { "Findings" span.keys { kbd { "n" } " next " kbd { "p" } " previous" } }
                            ol #findings { @for (index, finding) in findings.iter().enumerate() { (card(index, finding)) } }
                            @if findings.is_empty() { p.quiet { "Nothing differs in the traced code." } }
                            @if report.findings.len() > findings.len() {
                                p.quiet { (report.findings.len() - findings.len()) " more are in the JSON." }
                            }
                            (context(&report.context))
                            (remarks(report))
                        }
                        (lanes::render(&lanes))
                    }
                    script { (PreEscaped(include_str!("page.js"))) }
                }
            }
        }
    }

    fn verdict(&self) -> Markup {
        let report = self.report;
        let endings = [("good run", &report.good), ("bad run", &report.bad)];
        html! {
            header #verdict .diverged[report.diverged] {
                button #theme type="button" title="Light or dark (t)" { "◐" }
                h1 {
                    (headline(report))
                    @if let Some(cause) = &report.cause {
                        " " span.badge.proved[cause.confirmed] { @if cause.confirmed { "proved" } @else { "not proved" } }
                    }
                }
                dl {
                    @for entry in report.context.iter().filter(|entry| is_cause(report, entry)) {
                        dt { (entry.item.name()) }
                        dd { (values(entry.good.as_deref(), entry.bad.as_deref())) }
                    }
                    @for error in report.new_errors() { dt { "error" } dd { (error) } }
                    @if self.proof.is_empty() {
                        @for (label, run) in endings {
                            @if let Some(ending) = &run.ending { dt { (label) } dd { (ending) } }
                        }
                    }
                    @if let Some(crash) = &report.crash {
                        dt { "crash" }
                        dd {
                            (crash.signal)
                            @if let (Some(file), Some(line)) = (&crash.file, crash.line) { " at " (base_name(file)) ":" (line) }
                            @if !crash.stack.is_empty() { " in " (crash.stack.join(" ← ")) }
                        }
                    }
                    @for (label, text) in self.proof {
                        dt { (label) }
                        dd { @if *label == "repro" { code.line { (text) } } @else { (text) } }
                    }
                }
            }
        }
    }
}

fn headline(report: &Report) -> String {
    let place = report
        .findings
        .iter()
        .find_map(|finding| finding.location.as_ref());
    match (&report.cause, place) {
        (Some(cause), _) => format!("The cause is {}", cause.phrase()),
        (None, Some(place)) => {
            format!("The runs part at {}:{}", base_name(&place.file), place.line)
        }
        (None, None) if report.diverged => "The runs differ".to_owned(),
        (None, None) => "The runs do not diverge".to_owned(),
    }
}

fn is_cause(report: &Report, entry: &ContextEntry) -> bool {
    let cause = report.cause.as_ref();
    cause.is_some_and(|cause| cause.items().any(|item| *item == entry.item))
}

fn values(good: Option<&str>, bad: Option<&str>) -> Markup {
    html! {
        span.values {
            @for (side, value) in [("good", good), ("bad", bad)] {
                span class=(side) { b { (side) } " " @if let Some(value) = value { code { (value) } } @else { i { "absent" } } }
            }
        }
    }
}

fn card(index: usize, finding: &Finding) -> Markup {
    let kind = match finding.kind {
        FindingKind::Value => "value",
        FindingKind::Flow => "flow",
        FindingKind::Input => "input",
    };
    let role = |role: &FindingRole| match role {
        FindingRole::Origin => "origin",
        FindingRole::TurningPoint => "turning point",
        FindingRole::Symptom => "symptom",
    };
    html! {
        li.card #(format!("finding-{}", index + 1)) tabindex="0" {
            div.head {
                span.number { (index + 1) }
                @if let Some(at) = &finding.location {
                    b { (at.function) } " " span.quiet title=(format!("{} in {}", at.file, at.module)) { (base_name(&at.file)) ":" (at.line) }
                }
                @for name in finding.roles.iter().map(role) { " " span.badge { (name) } }
            }
            div {
                span.quiet { (kind) " " } code { (finding.variable.as_deref().unwrap_or_default()) }
                @if finding.count > 1 { span.quiet { " " (finding.count) " times" } }
            }
            (values(Some(&finding.good), Some(&finding.bad)))
            div.more {
                @if let Some(source) = finding.location.as_ref().and_then(|at| at.source.as_ref()) { code.line { (source.trim()) } }
                @if let Some(detail) = &finding.detail { div { (detail) } }
                @if let Some(link) = &finding.follows { div { (link.reason) " (" (link.certainty.label()) ")" } }
                @if finding.is_confirmed { div { "Confirmed by re-runs: made to do here as the good run does, the bad run comes good." } }
                @if finding.stack.len() > 1 { div { (finding.stack.join(" ← ")) } }
            }
        }
    }
}

fn context(entries: &[ContextEntry]) -> Markup {
    html! {
        @if !entries.is_empty() {
            details #context open[entries.len() <= 8] {
                summary { "Context: " (entries.len()) " differ, and the program read " (entries.iter().filter(|entry| entry.read).count()) }
                @for entry in entries {
                    div.entry {
                        span.quiet { (entry.item.kind().name()) " " } code { (entry.item.name()) }
                        @if entry.read { " " span.badge { "read" } }
                        (values(entry.good.as_deref(), entry.bad.as_deref()))
                    }
                }
            }
        }
    }
}

fn remarks(report: &Report) -> Markup {
    let set_aside = report
        .set_aside
        .iter()
        .map(|(rule, count)| format!("{count} {}", rule.label()))
        .collect();
    html! {
        @for (title, lines) in [("Where to look next", &report.look_next), ("Caveats", &report.caveats), ("Set aside as noise", &set_aside)] {
            @if !lines.is_empty() { h2 { (title) } ul { @for line in lines { li { (line) } } } }
        }
    }
}
