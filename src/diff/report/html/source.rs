//! The lines around a finding: of its source file, or of the two logs.

use super::values::marked;
use crate::base::{Pair, Side, escaped};
use crate::diff::{Finding, Secrets};
use crate::trace::{SourceText, Trace};
use maud::{Markup, html};
use rustc_hash::FxHashMap;

/// Lines shown on either side of a statement, and of a change in a log.
const SOURCE_CONTEXT: u32 = 5;
const LOG_CONTEXT: usize = 2;
/// A generated file or a log can have megabytes on one line.
const MAX_LINE_BYTES: usize = 2000;

pub struct SourceExcerpts<'a> {
    traces: Pair<&'a Trace>,
    secrets: &'a Secrets,
    /// By side, module and file.
    texts: FxHashMap<(Side, String, String), SourceText>,
}

impl<'a> SourceExcerpts<'a> {
    pub fn new(traces: Pair<&'a Trace>, secrets: &'a Secrets) -> SourceExcerpts<'a> {
        SourceExcerpts {
            traces,
            secrets,
            texts: FxHashMap::default(),
        }
    }

    /// `lines` has the statement's line in each run's build.
    pub fn around(&mut self, file: &str, lines: Pair<u32>) -> Markup {
        let keys = Pair::of(|side| {
            // Two builds may have been made in other folders.
            let (module, file) = self.traces[side].source_named(file)?;
            let key = (side, module.to_owned(), file.to_owned());
            let read = || self.traces[side].source_text(module, file);
            self.texts.entry(key.clone()).or_insert_with(read);
            Some(key)
        });
        let texts = keys.map(|key| self.texts.get(&key?));
        let side = if texts.bad.is_some() {
            Side::Bad
        } else {
            Side::Good
        };
        let Some(text) = texts[side] else {
            return html! {};
        };
        let line = lines[side];
        let shown = line.saturating_sub(SOURCE_CONTEXT).max(1)
            ..=line.saturating_add(SOURCE_CONTEXT).min(text.last_line());
        let has_run = |number: u32| {
            Pair::of(|of| {
                let own_number = number.wrapping_add(lines[of]).wrapping_sub(line);
                texts[of].is_some_and(|it| {
                    it.has_run(own_number) && it.line(own_number) == text.line(number)
                })
            })
        };
        html! {
            @if shown.clone().any(|number| text.line(number).is_some()) {
                div.listing tabindex="0" {
                    @for number in shown {
                        @let (class, words) = ran_in(has_run(number));
                        @if let Some(source) = text.line(number) {
                            div.(class).here[number == line] title=(words) {
                                span.gutter { (number) } (self.shown(source))
                            }
                        }
                    }
                }
                div.legend {
                    span.ran-both { "ran in both" } span.ran-good { "good only" } span.ran-bad { "bad only" }
                    @if text.is_whole() { span.ran-not { "no event" } } @else { "the other lines are not in the trace" }
                }
            }
        }
    }

    fn shown(&self, line: &str) -> String {
        let secrets = self.secrets;
        secrets
            .hide(clipped(line).replace('\t', "    ").as_bytes())
            .to_string()
    }
}

fn ran_in(runs: Pair<bool>) -> (&'static str, &'static str) {
    match (runs.good, runs.bad) {
        (true, true) => ("ran-both", "ran in both runs"),
        (true, false) => ("ran-good", "ran in the good run only"),
        (false, true) => ("ran-bad", "ran in the bad run only"),
        (false, false) => ("ran-not", "has no event in either run"),
    }
}

fn clipped(line: &str) -> String {
    match line.floor_char_boundary(MAX_LINE_BYTES) {
        end if end < line.len() => format!("{}…", &line[..end]),
        _ => line.to_owned(),
    }
}

/// The lines of two logs around each change, side by side. The findings are in the order of the logs.
pub fn log_excerpts(texts: Pair<&str>, findings: &[Finding]) -> Markup {
    let last_needed =
        |side| findings.last().and_then(|it| it.line_in(side)).unwrap_or(0) as usize + LOG_CONTEXT;
    let lines: Pair<Vec<&str>> = Pair::of(|side| {
        texts[side]
            .lines()
            .take(last_needed(side).max(LOG_CONTEXT))
            .collect()
    });
    let shown = |side: Side, index: Option<usize>| {
        Some(escaped(&clipped(
            &lines[side].get(index?)?.replace('\t', " "),
        )))
    };
    html! {
        section #runs { div #steps {
            div.row.sides { span.good { "good" } span.bad { "bad" } }
            @for (number, finding) in (1..).zip(findings) {
                @let changed = Pair::of(|side| finding.line_in(side).unwrap_or(1) as usize - 1);
                div.step.found.logs {
                    @for row in 0..=2 * LOG_CONTEXT {
                        @let indexes = changed.map(|index| (index + row).checked_sub(LOG_CONTEXT));
                        @let both = Pair::of(|side| shown(side, indexes[side]));
                        @if both.any(Option::is_some) || row == LOG_CONTEXT {
                            div.row {
                                @for side in Side::BOTH {
                                    div class=(side.name()) {
                                        @if row == LOG_CONTEXT && side == Side::Good { span.number #(format!("at-finding-{number}")) { (number) } }
                                        @if let (Some(text), Some(index)) = (&both[side], indexes[side]) {
                                            span.quiet { (index + 1) " " }
                                            code {
                                                @if row == LOG_CONTEXT { (marked(both.each_ref().map(|it| it.as_deref().unwrap_or_default()), side)) }
                                                @else { (text) }
                                            }
                                        }
                                    }
                                }
                            }
                        }
                    }
                }
            }
        } }
    }
}
