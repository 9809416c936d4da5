//! Puts the browser's state on the screen. All text from a trace is escaped on its way here.

use super::browser::{Browser, Popup, Second};
use super::keys::{HELP, PromptKind};
use super::moves::Direction;
use super::run::{Run, VariableRow};
use crate::base::{Pair, Side, base_name, escaped};
use crate::diff::{ShownPart, shown_parts};
use indicatif::HumanCount;
use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, Borders, Clear, Paragraph, Wrap};

/// From this width on, the stack and the variables of one run stand beside its source.
const WIDE_COLUMNS: u16 = 120;
const HINT: &str = "j/k step  l/h over  o out  ] next hit  c last change  / search  ? keys  q quit";
const HINT_FOR_TWO: &str =
    "n/p findings  j/k step  l/h over  Tab other run  / search  ? keys  q quit";

pub fn draw(frame: &mut Frame, browser: &Browser) {
    let [body, status] = Layout::vertical([Fill(1), Length(1)]).areas(frame.area());
    match &browser.second {
        None => draw_one(frame, body, browser),
        Some(second) => draw_two(frame, body, browser, second),
    }
    match browser.popup {
        Some(Popup::Help) => draw_help(frame, body),
        Some(Popup::Value(scroll)) => draw_value(frame, body, browser, scroll),
        None => {}
    }
    draw_status(frame, status, browser);
}

fn draw_one(frame: &mut Frame, area: Rect, browser: &Browser) {
    let run = &browser.run;
    let [title, panes, timeline] = Layout::vertical([Length(1), Fill(1), Length(1)]).areas(area);
    frame.render_widget(title_of(run, "").reversed(), title);
    let (source, stack, variables);
    if area.width >= WIDE_COLUMNS {
        let beside;
        [source, beside] = Layout::horizontal([Fill(3), Fill(2)])
            .spacing(1)
            .areas(panes);
        [variables, stack] = Layout::vertical([Fill(2), Fill(1)]).areas(beside);
    } else {
        let below;
        [source, below] = Layout::vertical([Fill(3), Fill(2)]).areas(panes);
        [stack, variables] = Layout::horizontal([Fill(2), Fill(3)])
            .spacing(1)
            .areas(below);
    }
    draw_source(frame, source, run, browser.scroll);
    draw_stack(frame, stack, run);
    draw_variables(
        frame,
        variables,
        run,
        Some(browser.chosen_variable(run)),
        None,
    );
    frame.render_widget(timeline_of(run, timeline.width, &[]), timeline);
}

fn draw_two(frame: &mut Frame, area: Rect, browser: &Browser, second: &Second) {
    let [finding, both] = Layout::vertical([Length(3), Fill(1)]).areas(area);
    frame.render_widget(Paragraph::new(finding_lines(browser, second)), finding);
    let [left, right] = Layout::horizontal([Fill(1), Fill(1)])
        .spacing(1)
        .areas(both);
    let runs = Pair::new(&second.good, &browser.run);
    for side in Side::BOTH {
        let (run, leads) = (runs[side], second.leader == side);
        let parts = [Length(1), Fill(5), Fill(3), Fill(2), Length(1)];
        let column = Pair::new(left, right)[side];
        let [title, source, variables, stack, timeline] = Layout::vertical(parts).areas(column);
        let label = match (leads, second.is_paired) {
            (false, false) => format!("{} (waits) ", side.name()),
            _ => format!("{} ", side.name()),
        };
        let style = Style::new().fg(colour_of(side));
        frame.render_widget(
            title_of(run, &label).style(if leads { style.reversed() } else { style }),
            title,
        );
        draw_source(frame, source, run, browser.scroll);
        let against = second.is_paired.then_some((side, runs[side.other()]));
        draw_variables(
            frame,
            variables,
            run,
            leads.then(|| browser.chosen_variable(run)),
            against,
        );
        draw_stack(frame, stack, run);
        let findings = second.comparison.report.findings.iter();
        let marks: Vec<u64> = findings
            .filter_map(|it| Pair::new(it.event, it.bad_event)[side])
            .collect();
        frame.render_widget(timeline_of(run, timeline.width, &marks), timeline);
    }
}

fn colour_of(side: Side) -> Color {
    Pair::new(Color::Green, Color::Red)[side]
}

fn title_of(run: &Run, label: &str) -> Line<'static> {
    let (number, events) = (run.number, run.events);
    let seconds = run.position.nanos as f64 / 1e9;
    let name = escaped(base_name(&run.name));
    Line::from(format!(
        "{label}#{number} of {events}  {name}  thread {}  {seconds:.6} s",
        run.task.tid
    ))
}

fn finding_lines(browser: &Browser, second: &Second) -> Vec<Line<'static>> {
    let report = &second.comparison.report;
    let Some(finding) = browser.finding() else {
        let endings = report.differing_endings();
        let endings =
            endings.map(|(good, bad)| format!("{good} in the good run, {bad} in the bad"));
        return vec![
            "nothing differs in the traced code".bold().into(),
            endings.unwrap_or_default().into(),
        ];
    };
    let roles: Vec<&str> = finding.roles.iter().map(|role| role.label()).collect();
    let (count, chain) = (second.findings.len(), report.chain.len());
    let mut heading = match second.visited + 1 {
        visited if visited <= chain => format!("chain {visited} of {chain}"),
        visited => format!("finding {visited} of {count}"),
    };
    if !roles.is_empty() {
        heading += &format!(", {}", roles.join(" and "));
    }
    let place = finding
        .location
        .as_ref()
        .map(|it| format!(": {}:{} in {}", base_name(&it.file), it.line, it.function));
    let variable = finding
        .variable
        .as_ref()
        .map(|name| format!("{name} = "))
        .unwrap_or_default();
    let values = Pair::new(&finding.good, &finding.bad);
    let value = |side: Side| {
        Line::from(
            format!(
                "{:5} {variable}{}",
                format!("{}:", side.name()),
                values[side]
            )
            .fg(colour_of(side)),
        )
    };
    let heading = Line::from(vec![heading.bold(), place.unwrap_or_default().cyan()]);
    vec![heading, value(Side::Good), value(Side::Bad)]
}

/// Draws the heading of a pane, and returns the room under it.
fn pane(frame: &mut Frame, area: Rect, heading: String) -> Rect {
    let block = Block::new()
        .borders(Borders::TOP)
        .border_style(Style::new().dim())
        .title(heading.bold().not_dim());
    let inner = block.inner(area);
    frame.render_widget(block, area);
    inner
}

fn draw_source(frame: &mut Frame, area: Rect, run: &Run, scroll: i64) {
    let place = run
        .frame()
        .map(|it| format!("{}:{} in {} ", base_name(it.file), it.line, it.function));
    let mut area = pane(
        frame,
        area,
        escaped(&place.unwrap_or_else(|| "no traced function is running ".to_owned())),
    );
    let ending = run.ending().map(|ending| format!("after this: {ending}"));
    for note in run.note.iter().chain(&ending) {
        let last;
        [area, last] = Layout::vertical([Fill(1), Length(1)]).areas(area);
        frame.render_widget(escaped(note).magenta(), last);
    }
    let (Some(here), Some(text)) = (run.frame().map(|it| it.line), run.source()) else {
        return;
    };
    if text.line(here).is_none() {
        let missing =
            "The trace has no source for this file. To have it, record with --source-dir.";
        return frame.render_widget(
            Paragraph::new(missing).dim().wrap(Wrap { trim: true }),
            area,
        );
    }
    let (height, last) = (i64::from(area.height), i64::from(text.last_line()));
    let first = (i64::from(here) + scroll - height / 2)
        .min(last - height + 1)
        .max(1) as u32;
    let numbers = (first..=text.last_line()).take(area.height.into());
    let width = text.last_line().to_string().len();
    let mut lines = Vec::new();
    for number in numbers {
        let source = escaped(&text.line(number).unwrap_or("…").replace('\t', "    "));
        let marker = if number == here { '>' } else { ' ' };
        let line = Line::from(format!("{marker}{number:width$} {source}"));
        lines.push(match (number == here, text.has_run(number)) {
            (true, _) => line.reversed(),
            (false, true) => line,
            (false, false) => line.dim(),
        });
    }
    frame.render_widget(Paragraph::new(lines), area);
}

/// The first row to draw, so that the chosen one is in sight.
fn first_in_sight(chosen: usize, area: Rect) -> usize {
    (chosen + 1).saturating_sub(area.height.into())
}

fn draw_stack(frame: &mut Frame, area: Rect, run: &Run) {
    let area = pane(frame, area, format!("stack ({}) ", run.frames.len()));
    let mut lines = Vec::new();
    let frames = run
        .frames
        .iter()
        .enumerate()
        .skip(first_in_sight(run.chosen_frame, area));
    for (index, it) in frames.take(area.height.into()) {
        let marker = if index == run.chosen_frame {
            "> "
        } else {
            "  "
        };
        let place = escaped(&format!(" {}:{}", base_name(it.file), it.line));
        lines.push(Line::from(vec![
            marker.into(),
            escaped(it.function).cyan(),
            place.dim(),
        ]));
    }
    frame.render_widget(Paragraph::new(lines), area);
}

/// The parts in which a variable differs from its namesake in the other run.
fn differences(row: &VariableRow, side: Side, other: &Run) -> Vec<ShownPart> {
    match other.variables.iter().find(|it| it.name == row.name) {
        Some(namesake) if !row.is_unset && !namesake.is_unset => shown_parts(
            &row.name,
            Pair::seen_from(side, &row.value, &namesake.value),
        ),
        _ => Vec::new(),
    }
}

fn value_spans(row: &VariableRow) -> Vec<Span<'static>> {
    let mut spans = vec![format!("{} = ", escaped(&row.name)).into()];
    match &row.last_seen {
        Some(earlier) => {
            spans.extend(["? ".into(), format!("(last seen {earlier})").italic().dim()])
        }
        None => spans.push(row.value.to_string().into()),
    }
    if row.is_global {
        spans.push(" (global)".dim());
    }
    spans
}

/// `against` has this run's side and the other run, if they stand at events that pair.
fn draw_variables(
    frame: &mut Frame,
    area: Rect,
    run: &Run,
    chosen: Option<usize>,
    against: Option<(Side, &Run)>,
) {
    let area = pane(frame, area, format!("variables ({}) ", run.variables.len()));
    let mut lines = Vec::new();
    let rows = run
        .variables
        .iter()
        .enumerate()
        .skip(first_in_sight(chosen.unwrap_or(0), area));
    for (index, row) in rows.take(area.height.into()) {
        let mut spans = vec![Span::from(if chosen == Some(index) { ">" } else { " " })];
        let parts = against.map(|(side, other)| (side, differences(row, side, other)));
        match parts.filter(|(_, parts)| !parts.is_empty()) {
            Some((side, parts)) => {
                let texts: Vec<String> = parts
                    .iter()
                    .map(|it| format!("{} = {}", it.path, it.values[side]))
                    .collect();
                spans.push(format!("*{}", texts.join(", ")).fg(colour_of(side)).bold());
            }
            None => {
                spans.push(" ".into());
                spans.extend(value_spans(row));
            }
        }
        lines.push(Line::from(spans));
    }
    frame.render_widget(Paragraph::new(lines), area);
}

/// All events as a bar, with this one and those that are marked.
fn timeline_of(run: &Run, width: u16, marks: &[u64]) -> Line<'static> {
    let label = format!(
        " {}%",
        u128::from(run.number) * 100 / u128::from(run.events.max(1))
    );
    let width = usize::from(width).saturating_sub(" 100%".len());
    let column = |number: u64| {
        (u128::from(number.saturating_sub(1)) * width as u128 / u128::from(run.events.max(1)))
            as usize
    };
    let mut spans = Vec::new();
    for at in 0..width {
        spans.push(if at == column(run.number) {
            "●".bold()
        } else if marks.iter().any(|&mark| column(mark) == at) {
            "┃".yellow()
        } else {
            "━".dim()
        });
    }
    spans.push(label.into());
    Line::from(spans)
}

fn draw_help(frame: &mut Frame, area: Rect) {
    frame.render_widget(Clear, area);
    let area = pane(frame, area, "keys ".to_owned());
    let lines =
        HELP.map(|(keys, meaning)| Line::from(vec![format!(" {keys:17}").bold(), meaning.into()]));
    frame.render_widget(Paragraph::new(lines.to_vec()), area);
}

fn draw_value(frame: &mut Frame, area: Rect, browser: &Browser, scroll: u16) {
    frame.render_widget(Clear, area);
    let area = pane(
        frame,
        area,
        "value: j and k scroll, and any other key goes back ".to_owned(),
    );
    let leader = browser.leader();
    let chosen = leader
        .variables
        .get(browser.chosen_variable(leader))
        .map(|row| &row.name);
    let good = browser.second.as_ref().map(|second| &second.good);
    let mut lines = Vec::new();
    for run in good.into_iter().chain([&browser.run]) {
        let row = run.variables.iter().find(|row| Some(&row.name) == chosen);
        lines.push(
            Line::from(format!(
                "{}, event {}",
                escaped(&run.name),
                HumanCount(run.number)
            ))
            .dim(),
        );
        lines.push(row.map_or_else(
            || Line::from("no such variable"),
            |row| Line::from(value_spans(row)),
        ));
        lines.push(Line::default());
    }
    frame.render_widget(
        Paragraph::new(lines)
            .wrap(Wrap { trim: false })
            .scroll((scroll, 0)),
        area,
    );
}

fn draw_status(frame: &mut Frame, area: Rect, browser: &Browser) {
    let line = match &browser.prompt {
        Some((question, typed)) => {
            let asked = match question {
                PromptKind::Place => "go to LINE, FILE:LINE or #EVENT: ",
                PromptKind::Search(Direction::Forwards) => "search forwards: ",
                PromptKind::Search(Direction::Backwards) => "search backwards: ",
                PromptKind::Variable => "last change of: ",
            };
            let line = Line::from(vec![asked.bold(), escaped(typed).into()]);
            frame.set_cursor_position((
                area.x + (line.width() as u16).min(area.width.saturating_sub(1)),
                area.y,
            ));
            line
        }
        None if !browser.message.is_empty() => escaped(&browser.message).yellow().into(),
        None if browser.second.is_some() => HINT_FOR_TWO.dim().into(),
        None => HINT.dim().into(),
    };
    frame.render_widget(line, area);
}
