//! The two runs side by side, in a lane for each pair of threads.

use super::excerpt::{
    ExcerptEvent, ExcerptLane, ExcerptStep, ExcerptVariable, Presence, StepStretch,
};
use super::values::{brief, marked, marked_in_brief};
use crate::base::{Side, base_name, escaped};
use crate::diff::ValueVerdict;
use crate::trace::ProbeKind;
use maud::{Markup, html};

/// The line of a step is cut off long before this. Opening the step shows all.
const MAX_BRIEF_VARIABLES: usize = 12;
const MAX_INDENT: usize = 10;

pub fn render(lanes: &[ExcerptLane]) -> Markup {
    html! {
        section #runs {
            nav #lanes { @for (index, lane) in lanes.iter().enumerate() { (overview(index, lane)) } }
            div #steps {
                @if !lanes.is_empty() { div.row.sides { span.good { "good" } span.bad { "bad" } } }
                @for (index, lane) in lanes.iter().enumerate() {
                    section.lane #(format!("lane-{index}")) {
                        @if lanes.len() > 1 { h3 { (lane.label) } }
                        @let base = lane.stretches.iter().flat_map(|stretch| &stretch.steps).map(|step| step.depth).min();
                        @for stretch in &lane.stretches { (render_stretch(stretch, base.unwrap_or(0))) }
                    }
                }
            }
        }
    }
}

/// The whole lane as a bar, with a tick at each finding.
fn overview(index: usize, lane: &ExcerptLane) -> Markup {
    html! {
        div.overview {
            a href=(format!("#lane-{index}")) { (lane.label) }
            span.bar {
                @for (steps, mark) in &lane.marks {
                    a.tick href=(format!("#{}", mark.id())) aria-label=(mark.id()) title=(mark.id())
                        style=(format!("left:{}%", 100 * steps / lane.steps.max(1))) {}
                }
            }
            span.quiet { (lane.steps) " steps" }
        }
    }
}

fn render_stretch(stretch: &StepStretch, base_depth: usize) -> Markup {
    let steps = html! { @for step in &stretch.steps { (render_step(step, base_depth)) } };
    let Some(presence) = stretch.fold else {
        return steps;
    };
    let noun = if stretch.len == 1 { "step" } else { "steps" };
    let label = match presence {
        Presence::Both => format!("{} matching {noun}", stretch.len),
        Presence::OnlyGood => format!("{} {noun} in the good run only", stretch.len),
        Presence::OnlyBad => format!("{} {noun} in the bad run only", stretch.len),
        Presence::Unknown => format!("{} {noun}", stretch.len),
    };
    html! {
        @if stretch.steps.is_empty() { div.fold { (label) ", not on this page" } }
        @else { details { summary.fold { (label) } (steps) } }
    }
}

fn render_step(step: &ExcerptStep, base_depth: usize) -> Markup {
    let indent = format!("--depth:{}", (step.depth - base_depth).min(MAX_INDENT));
    let is_alone = matches!(step.presence, Presence::OnlyGood | Presence::OnlyBad);
    let first_side = if step.events.good.is_some() {
        Side::Good
    } else {
        Side::Bad
    };
    let named_side = if step.events.bad.is_some() {
        Side::Bad
    } else {
        Side::Good
    };
    let number = step.events[named_side]
        .as_ref()
        .map_or(0, |event| event.number);
    html! {
        details.step.alone[is_alone].found[!step.marks.is_empty()] #(format!("{}-{number}", named_side.name())) style=(indent) {
            summary.row {
                @for side in Side::BOTH {
                    @if let Some(event) = &step.events[side] {
                        span class=(side.name()) {
                            span.place {
                                @for mark in step.marks.iter().filter(|_| side == first_side) {
                                    span.number #(format!("at-{}", mark.id())) { (mark.label()) }
                                }
                                (place(event))
                            }
                            (variables_in_brief(&step.variables, side))
                        }
                    } @else {
                        span.void { @if step.presence == Presence::Unknown { "not recorded" } }
                    }
                }
            }
            div.row.all {
                @for side in Side::BOTH {
                    div class=(side.name()) {
                        @if let Some(event) = &step.events[side] {
                            div.quiet { "event " (event.number) " of the " (side.name()) " run" }
                            @for variable in &step.variables { (whole_variable(variable, side)) }
                        }
                    }
                }
            }
        }
    }
}

fn place(ExcerptEvent { location, kind, .. }: &ExcerptEvent) -> Markup {
    let event = match kind {
        ProbeKind::Statement => String::new(),
        ProbeKind::Call => "call ".to_owned(),
        ProbeKind::Return { .. } => "return ".to_owned(),
        ProbeKind::Mark { name, .. } => format!("mark {} ", escaped(name)),
    };
    html! {
        span.quiet.at { (base_name(&location.file)) ":" (location.line) } " "
        @if let Some(text) = &location.source {
            code.source { (event) (text) } " " span.quiet { (location.function) }
        } @else {
            code.source { (event) (location.function) }
        }
    }
}

/// Those that differ come first and those without a value last, since the line is cut off.
fn variables_in_brief(variables: &[ExcerptVariable], side: Side) -> Markup {
    let mut ordered: Vec<_> = variables
        .iter()
        .filter_map(|it| Some((it, it.values[side].as_ref()?)))
        .collect();
    ordered.sort_by_key(|&(variable, value)| {
        let is_unknown = value == "?" && variable.last_seen[side].is_none();
        (
            variable.verdict != ValueVerdict::Differs,
            is_unknown,
            value == "?",
        )
    });
    html! {
        span.variables {
            @for &(variable, value) in ordered.iter().take(MAX_BRIEF_VARIABLES) {
                @match variable.verdict {
                    ValueVerdict::Differs if !variable.parts.is_empty() => @for part in &variable.parts {
                        span.differs { (part.path) "=" (marked_in_brief(part.values.each_ref().map(String::as_str), side)) } " "
                    },
                    _ => { (with_verdict(variable, side, html! { (brief(value)) }, brief)) " " },
                }
            }
            @if ordered.len() > MAX_BRIEF_VARIABLES { "…" }
        }
    }
}

fn whole_variable(variable: &ExcerptVariable, side: Side) -> Markup {
    let is_only_part = |path: &str| variable.parts.len() == 1 && path == variable.name;
    html! {
        @if let Some(value) = &variable.values[side] {
            @for part in &variable.parts {
                div.differs { (part.path) "=" (marked(part.values.each_ref().map(String::as_str), side)) }
            }
            @if !variable.parts.iter().any(|part| is_only_part(&part.path)) {
                div { (with_verdict(variable, side, html! { (value) }, str::to_owned)) }
            }
        }
    }
}

/// `shorten` is for the value that was last seen.
fn with_verdict(
    variable: &ExcerptVariable,
    side: Side,
    value: Markup,
    shorten: fn(&str) -> String,
) -> Markup {
    let name = &variable.name;
    html! {
        @match (variable.verdict, &variable.last_seen[side]) {
            (_, Some(earlier)) => span.earlier title="optimised out here; this is the last value that was seen" {
                (name) "=" (shorten(earlier)) " (last seen)"
            },
            (ValueVerdict::Differs, _) if variable.parts.is_empty() => span.differs { (name) "=" mark { (value) } },
            (ValueVerdict::Noise(rule), _) => span.noise title=(format!("set aside: {}", rule.label())) { (name) "=" (value) },
            _ => span { (name) "=" (value) },
        }
    }
}
