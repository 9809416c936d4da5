//! The two runs side by side, in a lane for each pair of threads.

use super::excerpt::{ExcerptLane, ExcerptStep, Presence, StepStretch};
use crate::base::{Bytes, Pair, Side, base_name};
use crate::diff::{ComparedVariable, ValueVerdict};
use crate::trace::{Probe, ProbeKind};
use maud::{Markup, html};

/// Characters of a value.
const MAX_VALUE: usize = 160;
const MAX_VARIABLES: usize = 24;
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
                @for (position, finding) in &lane.findings {
                    a.tick href=(format!("#finding-{}", finding + 1)) title=(format!("finding {}", finding + 1))
                        style=(format!("left:{}%", 100 * position.row.min(lane.steps) / lane.steps.max(1))) {}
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
    html! {
        div.row.step.alone[is_alone].found[!step.findings.is_empty()] style=(indent) {
            @for side in Side::BOTH {
                @if let Some(probe) = &step.probes[side] {
                    div class=(side.name()) {
                        div.place {
                            @if side == Side::Good || is_alone {
                                @for index in &step.findings { span.number #(format!("at-finding-{}", index + 1)) { (index + 1) } }
                            }
                            (place(probe))
                        }
                        (variables(&step.variables, side))
                    }
                } @else {
                    div.void { @if step.presence == Presence::Unknown { "not recorded" } }
                }
            }
        }
    }
}

fn place(probe: &Probe) -> Markup {
    let shown = |text: &str| Bytes::from(text.trim().replace('\t', " ")).to_string();
    let event = match &probe.kind {
        ProbeKind::Statement => String::new(),
        ProbeKind::Call => "call ".to_owned(),
        ProbeKind::Return { .. } => "return ".to_owned(),
        ProbeKind::Mark { name, .. } => format!("mark {} ", shown(name)),
    };
    html! {
        @if let Some(text) = &probe.text {
            code.source { (event) (shown(text)) } " " span.quiet { (shown(&probe.function)) " " }
        } @else {
            code.source { (event) (shown(&probe.function)) } " "
        }
        span.quiet { (shown(base_name(&probe.file))) ":" (probe.line) }
    }
}

/// Those that differ come first, since the line is cut off until it is clicked.
fn variables(variables: &[ComparedVariable], side: Side) -> Markup {
    let mut ordered: Vec<&ComparedVariable> = variables.iter().collect();
    ordered.sort_by_key(|variable| {
        (
            variable.verdict != ValueVerdict::Differs,
            variable.good.as_deref() == Some("?"),
        )
    });
    html! {
        div.variables {
            @for variable in ordered.iter().take(MAX_VARIABLES) {
                @let values = Pair::new(&variable.good, &variable.bad);
                @if let Some(value) = values[side] {
                    @match (variable.verdict, values[side.other()]) {
                        (ValueVerdict::Differs, Some(other)) => mark { (variable.name) "=" (around_difference(value, other)) },
                        (ValueVerdict::Noise(rule), _) => span.noise title=(format!("set aside: {}", rule.label())) { (variable.name) "=" (shortened(value)) },
                        _ => span { (variable.name) "=" (shortened(value)) },
                    }
                    " "
                }
            }
            @if ordered.len() > MAX_VARIABLES { "and " (ordered.len() - MAX_VARIABLES) " more" }
        }
    }
}

fn shortened(value: &str) -> String {
    value.char_indices().nth(MAX_VALUE).map_or_else(
        || value.to_owned(),
        |(cut, _)| format!("{}…", &value[..cut]),
    )
}

/// Of a structure, the members that differ in more than an address; of a long text, the part where
/// it differs.
fn around_difference(value: &str, other: &str) -> String {
    const LEAD: usize = 30;
    fn members(text: &str) -> Option<Vec<&str>> {
        Some(
            text.strip_prefix('{')?
                .strip_suffix('}')?
                .split(", ")
                .collect(),
        )
    }
    if let Some((own, others)) = members(value)
        .zip(members(other))
        .filter(|(own, others)| own.len() == others.len())
    {
        let is_address = |member: &str| {
            member
                .rsplit_once("=0x")
                .is_some_and(|(_, digits)| digits.len() > 6)
        };
        let differing = own
            .iter()
            .zip(others)
            .filter(|&(a, b)| *a != b && !(is_address(a) && is_address(b)));
        let differing: Vec<&str> = differing.map(|(member, _)| *member).collect();
        if (1..own.len()).contains(&differing.len()) {
            return shortened(&format!("{{{}, …}}", differing.join(", ")));
        }
    }
    let shared = value
        .chars()
        .zip(other.chars())
        .take_while(|(a, b)| a == b)
        .count();
    match value.char_indices().nth(shared.saturating_sub(LEAD)) {
        Some((cut, _)) if value.len() > MAX_VALUE && cut > 0 => {
            format!("…{}", shortened(&value[cut..]))
        }
        _ => shortened(value),
    }
}
