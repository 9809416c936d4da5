//! The cards beside the runs: the chain, the crash, and then the other findings.

use super::excerpt::{CardSubject, Excerpt};
use super::source::SourceExcerpts;
use super::values::marked;
use crate::base::{Pair, Side, base_name};
use crate::diff::{Crash, Finding, FindingKind, LostUpdate, Report};
use maud::{Markup, html};

/// The findings that get their steps and their source on the page, in the order of the cards. The others
/// have only a card.
pub const MAX_PLACED_FINDINGS: usize = 100;

pub struct Cards<'a> {
    pub report: &'a Report,
    /// Both are `None` for text logs.
    pub excerpt: Option<&'a Excerpt>,
    pub sources: Option<SourceExcerpts<'a>>,
}

impl Cards<'_> {
    pub fn render(&mut self) -> Markup {
        let report = self.report;
        let order = report.chain_first();
        let (chain, others) = order.split_at(report.chain.len());
        html! {
            div #findings {
                @if !chain.is_empty() {
                    h2 { "From the origin to the symptom" }
                    ol #chain { @for &index in chain { (self.finding(index, true)) } }
                }
                @if let Some(lost) = &report.lost_update { (interleaving(lost)) }
                @if let Some(crash) = &report.crash { h2 { "Crash" } ol { (self.crash(crash)) } }
                @if !others.is_empty() {
                    h2 { @if chain.is_empty() { "Findings" } @else { "Other findings" } }
                    ol { @for (rank, &index) in (chain.len()..).zip(others) { (self.finding(index, rank < MAX_PLACED_FINDINGS)) } }
                }
                @if order.is_empty() { p.quiet { "Nothing differs in " @if self.excerpt.is_some() { "the traced code." } @else { "the logs." } } }
            }
        }
    }

    fn finding(&mut self, index: usize, is_placed: bool) -> Markup {
        let finding = &self.report.findings[index];
        let mark = CardSubject::Finding(index);
        let kind = match finding.kind {
            FindingKind::Value => "value",
            FindingKind::Flow => "flow",
            FindingKind::Input => "input",
        };
        let values = Pair::new(finding.good.as_str(), finding.bad.as_str());
        html! {
            li.card #(mark.id()) {
                a.head href=(format!("#{}", mark.id())) {
                    span.number { (mark.label()) }
                    @if let Some(at) = &finding.location {
                        b { (at.function) } " " span.quiet.at title=(format!("{} in {}", at.file, at.module)) { (base_name(&at.file)) ":" (at.line) }
                    }
                    @for role in &finding.roles { " " span.badge { (role.label()) } }
                    @if finding.is_confirmed { " " span.badge.proved { "confirmed" } }
                }
                div {
                    span.quiet { (kind) " " } code { (finding.variable.as_deref().unwrap_or_default()) }
                    @if finding.count > 1 { span.quiet { " " (finding.count) " times" } }
                    (self.task(&finding.task))
                }
                span.values {
                    @for side in Side::BOTH {
                        span class=(side.name()) {
                            b { (side.name()) } " "
                            code { @if finding.kind == FindingKind::Flow { (values[side]) } @else { (marked(values, side)) } }
                        }
                    }
                }
                div.more {
                    @if let Some(at) = &finding.location {
                        @let lines = Pair::new(at.line, finding.bad_line.unwrap_or(at.line));
                        (self.source(&at.file, lines, at.source.as_deref(), is_placed))
                    }
                    @if let Some(detail) = &finding.detail { div { (detail) } }
                    @if let Some(line) = finding.bad_line { div { "In the bad run it is line " (line) "." } }
                    @if let Some(link) = &finding.follows {
                        div {
                            @if let Some(earlier) = link.finding { "Follows from " a href=(format!("#{}", CardSubject::Finding(earlier).id())) { "finding " (earlier + 1) } ": " }
                            (link.reason) " (" (link.certainty.label()) ")"
                        }
                    }
                    @if finding.is_confirmed { div { "Confirmed by re-runs: the bad run passes when it is forced to do here what the good run does." } }
                    @if finding.stack.len() > 1 { div { (finding.stack.join(" ← ")) } }
                    @for (side, number) in [("good", finding.event), ("bad", finding.bad_event)] {
                        @if let Some(number) = number { span { "Event " (number) " of the " (side) " run. " } }
                    }
                    @if self.lacks_step(mark) { div.unplaced { "No step is marked: " (why_unplaced(finding, is_placed)) "." } }
                }
            }
        }
    }

    fn crash(&mut self, crash: &Crash) -> Markup {
        html! {
            li.card #(CardSubject::Crash.id()) {
                a.head href=(format!("#{}", CardSubject::Crash.id())) {
                    span.number { (CardSubject::Crash.label()) } b { (crash.signal) }
                    @if let (Some(file), Some(line)) = (&crash.file, crash.line) { " " span.quiet.at { (base_name(file)) ":" (line) } }
                }
                div {
                    @if let Some(address) = &crash.address { "at address " code { (address) } " " }
                    @if let Some(inside) = &crash.inside { "in " code { (inside) } }
                    " " span.quiet.task { "in " (crash.task) }
                }
                div { @for (name, value) in &crash.vars { code { (name) "=" (value) } " " } }
                div.more {
                    @if let (Some(file), Some(line)) = (&crash.file, crash.line) {
                        (self.source(file, Pair::new(line, line), crash.source.as_deref(), true))
                    }
                    div { (crash.stack.join(" ← ")) }
                    @if self.lacks_step(CardSubject::Crash) { div.unplaced { "No step is marked: the trace has no event of this line." } }
                }
            }
        }
    }

    /// It is named only if there are several.
    fn task(&self, label: &str) -> Markup {
        let has_several = self.excerpt.is_some_and(|it| it.lanes.len() > 1);
        html! { @if has_several { " " span.quiet.task { "in " (label) } } }
    }

    fn source(
        &mut self,
        file: &str,
        lines: Pair<u32>,
        own_text: Option<&str>,
        is_placed: bool,
    ) -> Markup {
        let sources = self.sources.as_mut().filter(|_| is_placed);
        let around = sources
            .map(|it| it.around(file, lines))
            .filter(|it| !it.0.is_empty());
        let secrets = &self.report.secrets;
        around.unwrap_or_else(|| html! { @if let Some(text) = own_text { code.line { (secrets.hide(text.as_bytes())) } } })
    }

    fn lacks_step(&self, mark: CardSubject) -> bool {
        self.excerpt.is_some_and(|excerpt| !excerpt.has(mark))
    }
}

fn why_unplaced(finding: &Finding, is_placed: bool) -> &'static str {
    if finding.location.is_none() {
        "it lies in code that was not traced"
    } else if finding.events.all(Option::is_none) {
        "it was found among the instructions, and the trace has no event or several at its line"
    } else if !is_placed {
        "only the first findings have their steps on this page; `stepdiff show --around EVENT` has it"
    } else {
        "its event lies beyond the part of the runs that this page has"
    }
}

fn interleaving(lost: &LostUpdate) -> Markup {
    html! {
        h2 { "Two threads update " code { (lost.variable) } ", in this order" }
        ol #interleaving {
            @for step in &lost.steps {
                li.entry {
                    b { (step.task) } " " span.quiet { (base_name(&step.location.file)) ":" (step.location.line) } " " (step.action)
                    @if let Some(source) = &step.location.source { br; code.line { (source) } }
                }
            }
        }
    }
}
