//! The report as one page that needs no network.
//!
//! All markup comes from `maud`, which escapes whatever is put into it, and the page's script reads
//! nothing but the page's structure. So text from the target stays text.
//!
//! `cards` has the findings, with the `source` around each. `excerpt` chooses the steps of the runs, and
//! `lanes` shows them. `values` marks what differs between two texts.

mod cards;
mod excerpt;
mod lanes;
mod source;
mod values;

use crate::base::{Pair, Side, base_name, escaped};
use crate::diff::align::execs;
use crate::diff::{ContextEntry, Options, Report};
use crate::trace::{EventPosition, Trace};
use cards::{Cards, MAX_PLACED_FINDINGS};
use excerpt::{CardSubject, Excerpt};
use maud::{DOCTYPE, Markup, PreEscaped, html};
use source::SourceExcerpts;

const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'";

/// What has been compared.
#[derive(Clone, Copy)]
pub enum Compared<'a> {
    Traces(Pair<&'a Trace>),
    /// The name and the text of each log.
    Logs(Pair<(&'a str, &'a str)>),
}

/// What a page shows.
pub struct HtmlPage<'a> {
    pub report: &'a Report,
    pub compared: Compared<'a>,
    pub options: &'a Options,
    /// Labelled lines that go under the verdict.
    pub proof: &'a [(&'a str, String)],
}

impl HtmlPage<'_> {
    pub fn text(&self) -> String {
        let mut report = self.report.clone();
        let (mut excerpt, mut sources) = (None, None);
        let runs = match self.compared {
            Compared::Traces(traces) => {
                let excerpt = excerpt.insert(Excerpt::new(
                    traces,
                    self.options,
                    &self.marks(),
                    &report.secrets,
                ));
                // The steps may have hidden a variable that does not differ, and so is in no finding.
                report.hide(excerpt.secrets.clone());
                sources = Some(SourceExcerpts::new(traces, &report.secrets));
                lanes::render(&excerpt.lanes)
            }
            Compared::Logs(logs) => {
                source::log_excerpts(logs.map(|(_, text)| text), &report.findings)
            }
        };
        let mut cards = Cards {
            report: &report,
            excerpt: excerpt.as_ref(),
            sources,
        };
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta http-equiv="Content-Security-Policy" content=(POLICY);
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    title { "stepdiff: " (headline(&report)) }
                    style { (PreEscaped(include_str!("page.css"))) }
                }
                body {
                    (self.verdict(&report))
                    main {
                        aside {
                            div #tools {
                                input #search type="search" placeholder="Search (/)" aria-label="Search";
                                output #matches {}
                                span.keys { kbd { "n" } " next " kbd { "p" } " previous" }
                            }
                            (cards.render())
                            (context(&report.context))
                            (remarks(&report))
                        }
                        (runs)
                    }
                    script { (PreEscaped(include_str!("page.js"))) }
                }
            }
        };
        page.0
    }

    fn marks(&self) -> Vec<(CardSubject, Pair<Option<EventPosition>>)> {
        let report = self.report;
        let mut marks = Vec::new();
        for index in report
            .chain_first()
            .into_iter()
            .take(MAX_PLACED_FINDINGS.max(report.chain.len()))
        {
            marks.push((CardSubject::Finding(index), report.findings[index].events));
        }
        marks.extend(
            report
                .crash
                .iter()
                .map(|crash| (CardSubject::Crash, Pair::new(None, crash.position))),
        );
        marks
    }

    /// The command of a run, or the name of a log.
    fn subject(&self, side: Side, report: &Report) -> String {
        match (self.compared, &self.options.calls) {
            (Compared::Logs(logs), _) => escaped(logs[side].0),
            (_, Some(calls)) => calls[side].label.clone(),
            (Compared::Traces(traces), None) => {
                let first = traces[side].tasks().iter().flat_map(execs).next();
                let words = first.iter().flat_map(|(_, context)| &context.arguments);
                let words: Vec<String> = words
                    .map(|word| report.secrets.hide(word).to_string())
                    .collect();
                words.join(" ")
            }
        }
    }

    fn verdict(&self, report: &Report) -> Markup {
        let runs = Pair::new(&report.good, &report.bad);
        html! {
            header #verdict .diverged[report.diverged] {
                button #theme type="button" title="Light or dark (t)" aria-label="Light or dark" { "◐" }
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
                    @for side in Side::BOTH.into_iter().filter(|_| self.proof.is_empty()) {
                        dt { (side.name()) }
                        dd { code.line { (self.subject(side, report)) } " " (runs[side].ending.as_deref().unwrap_or_default()) }
                    }
                    @if let Some(crash) = &report.crash {
                        dt { "crash" }
                        dd { a href=(format!("#{}", CardSubject::Crash.id())) {
                            (crash.signal)
                            @if let (Some(file), Some(line)) = (&crash.file, crash.line) { " at " (base_name(file)) ":" (line) }
                            @if let Some(function) = &crash.function { " in " (function) }
                        } }
                    }
                    @for (label, text) in self.proof {
                        @let text = report.secrets.hide(text.as_bytes());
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
