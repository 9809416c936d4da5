//! The state of the screen, and what each action does to it.
//!
//! Of two runs one *leads*: moves are made in it, and the other goes to the event that pairs with the
//! new one. Where there is none, the other waits at the last event that the runs had in common.

use super::keys::{Action, PromptKind, action_of};
use super::moves::{Direction, Mover, first_statement};
use super::run::{NamedTrace, Run};
use crate::base::{Pair, Side, base_name};
use crate::diff::{Alignment, Finding, Report};
use crate::show::{Error, EventName, FilePattern};
use crate::trace::EventPosition;
use ratatui::crossterm::event::KeyCode;
use std::ops::ControlFlow;

/// Paging moves by this part of all events.
const TIMELINE_PAGES: u64 = 20;
/// About half of the source that a small terminal shows.
const SCROLLED_LINES: i64 = 5;

pub struct ComparedRuns {
    pub report: Report,
    pub alignment: Alignment,
}

/// The good run, and what goes with having two.
pub struct Second<'t> {
    pub good: Run<'t>,
    pub comparison: ComparedRuns,
    pub leader: Side,
    /// The two runs stand at events that pair.
    pub is_paired: bool,
    /// The indexes of the findings in the order in which they are visited, and a place in that.
    pub findings: Vec<usize>,
    pub visited: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Popup {
    Help,
    /// The chosen variable, from this line of its value on.
    Value(u16),
}

pub struct Browser<'t> {
    /// The only run, or the bad one.
    pub run: Run<'t>,
    pub second: Option<Second<'t>>,
    /// The name of the variable that is chosen. It stays so while it is out of scope.
    chosen_name: Option<String>,
    /// How many lines the source is scrolled from the frame's line.
    pub scroll: i64,
    pub popup: Option<Popup>,
    /// What is being asked, and what has been typed.
    pub prompt: Option<(PromptKind, String)>,
    pub message: String,
    search: Option<String>,
}

impl<'t> Browser<'t> {
    pub fn of_one(named: NamedTrace<'t>) -> Result<Browser<'t>, Error> {
        let mut remarks = Vec::from_iter(
            named
                .trace
                .cut()
                .map(|why| format!("the trace was cut short: {why}")),
        );
        remarks.extend(
            named
                .trace
                .omissions()
                .iter()
                .map(|it| format!("the trace {it}")),
        );
        Ok(Browser {
            run: opened(named)?,
            second: None,
            chosen_name: None,
            scroll: 0,
            popup: None,
            prompt: None,
            message: remarks.join("; "),
            search: None,
        })
    }

    /// It opens on the origin.
    pub fn of_two(
        named: Pair<NamedTrace<'t>>,
        comparison: ComparedRuns,
    ) -> Result<Browser<'t>, Error> {
        let mut browser = Browser::of_one(named.bad)?;
        let mut remarks = comparison.report.caveats.clone();
        if comparison.alignment.is_full() {
            remarks
                .push("the runs part so often that later events are not shown in step".to_owned());
        }
        browser.second = Some(Second {
            good: opened(named.good)?,
            findings: comparison.report.chain_first(),
            comparison,
            leader: Side::Bad,
            is_paired: false,
            visited: 0,
        });
        browser.follow_leader();
        browser.go_to_finding();
        if !remarks.is_empty() {
            browser.message = remarks.join("; ");
        }
        Ok(browser)
    }

    pub fn go_to_event(&mut self, event: EventName) -> Result<(), Error> {
        let position = event.position_in(self.run.trace)?;
        if let Some(second) = &mut self.second {
            second.leader = Side::Bad;
        }
        self.go(position);
        Ok(())
    }

    pub fn leader(&self) -> &Run<'t> {
        match &self.second {
            Some(second) if second.leader == Side::Good => &second.good,
            _ => &self.run,
        }
    }

    fn leader_mut(&mut self) -> &mut Run<'t> {
        match &mut self.second {
            Some(second) if second.leader == Side::Good => &mut second.good,
            _ => &mut self.run,
        }
    }

    /// The index of the chosen variable among a run's. It is the first, if the run has none of that name.
    pub fn chosen_variable(&self, run: &Run) -> usize {
        let mut names = run.variables.iter().map(|row| &row.name);
        names
            .position(|name| Some(name) == self.chosen_name.as_ref())
            .unwrap_or(0)
    }

    /// The finding that was visited last.
    pub fn finding(&self) -> Option<&Finding> {
        let second = self.second.as_ref()?;
        second
            .comparison
            .report
            .findings
            .get(*second.findings.get(second.visited)?)
    }

    /// A break is the wish to quit.
    pub fn take_key(&mut self, key: KeyCode, is_cancelled: &dyn Fn() -> bool) -> ControlFlow<()> {
        self.message.clear();
        if let Some((question, mut text)) = self.prompt.take() {
            match key {
                KeyCode::Enter => self.answer(question, text.trim(), is_cancelled),
                KeyCode::Esc => {}
                key => {
                    match key {
                        KeyCode::Char(typed) => text.push(typed),
                        KeyCode::Backspace => drop(text.pop()),
                        _ => {}
                    }
                    self.prompt = Some((question, text));
                }
            }
            return ControlFlow::Continue(());
        }
        match (self.popup.take(), action_of(key)) {
            (Some(Popup::Value(line)), Some(Action::Step(direction))) => {
                self.popup = Some(Popup::Value(
                    line.saturating_add_signed(sign(direction) as i16),
                ));
            }
            (None | Some(Popup::Help), Some(Action::Quit)) => return ControlFlow::Break(()),
            (Some(_), _) => {}
            (None, Some(action)) => self.act(action, is_cancelled),
            (None, None) => self.message = "? lists the keys".to_owned(),
        }
        ControlFlow::Continue(())
    }

    fn act(&mut self, action: Action, is_cancelled: &dyn Fn() -> bool) {
        let run = self.leader();
        let mover = |direction| Mover {
            run,
            direction,
            is_cancelled,
        };
        let (found, wanted, direction) = match action {
            Action::Step(to) => (mover(to).step(), "event of this thread".to_owned(), to),
            Action::StepOver(to) => (mover(to).step_over(), "line of this call".to_owned(), to),
            Action::StepOut(to) => (mover(to).step_out(), "line of a caller".to_owned(), to),
            Action::Thread(to) => (mover(to).other_thread(), "thread".to_owned(), to),
            Action::HitOfLine(to) => {
                let line = run
                    .frame()
                    .map(|it| format!("{}:{}", it.file, it.line))
                    .unwrap_or_default();
                (
                    mover(to).hit_of(&FilePattern::new(&line)),
                    format!("hit of {}", base_name(&line)),
                    to,
                )
            }
            Action::Change(to) => {
                let row = run.variables.get(self.chosen_variable(run));
                let name = row.map(|row| row.name.clone()).unwrap_or_default();
                return self.go_to_change(&name, to, is_cancelled);
            }
            Action::Finding(to) if self.second.is_some() => return self.next_finding(to),
            Action::SearchAgain(to) | Action::Finding(to) => match &self.search {
                Some(text) => (mover(to).text(text), format!("`{text}`"), to),
                None => {
                    return self.message =
                        "there is no search to repeat, and one run has no findings".to_owned();
                }
            },
            Action::End(Direction::Backwards) => (
                first_statement(run.trace),
                String::new(),
                Direction::Backwards,
            ),
            Action::End(to) => (run.trace.position_of(run.events), String::new(), to),
            Action::Timeline(to) => {
                let distance = (run.events / TIMELINE_PAGES).max(1) as i64 * sign(to);
                let number = run
                    .number
                    .saturating_add_signed(distance)
                    .clamp(1, run.events);
                (run.trace.position_of(number), String::new(), to)
            }
            _ => return self.look(action),
        };
        self.arrive(found, &wanted, direction, is_cancelled);
    }

    /// The actions that stay at the event.
    fn look(&mut self, action: Action) {
        match action {
            Action::Ask(question) => self.prompt = Some((question, String::new())),
            Action::Frame(to) => {
                let frame = self
                    .leader()
                    .chosen_frame
                    .saturating_add_signed(sign(to) as isize);
                self.run.choose_frame(frame);
                if let Some(second) = &mut self.second {
                    second.good.choose_frame(frame);
                }
                self.scroll = 0;
            }
            Action::Variable(to) => {
                let run = self.leader();
                let index = self
                    .chosen_variable(run)
                    .saturating_add_signed(sign(to) as isize);
                if let Some(row) = run.variables.get(index) {
                    self.chosen_name = Some(row.name.clone());
                }
            }
            Action::ScrollSource(to) => {
                let run = self.leader();
                let line = i64::from(run.frame().map_or(0, |frame| frame.line));
                let last = i64::from(run.source().map_or(0, |text| text.last_line()));
                self.scroll = (self.scroll + SCROLLED_LINES * sign(to))
                    .min(last - line)
                    .max(-line);
            }
            Action::WholeValue => self.popup = Some(Popup::Value(0)),
            Action::Help => self.popup = Some(Popup::Help),
            Action::OtherRun => match &mut self.second {
                Some(second) => second.leader = second.leader.other(),
                None => self.message = "there is only one run".to_owned(),
            },
            _ => {}
        }
    }

    fn answer(&mut self, question: PromptKind, text: &str, is_cancelled: &dyn Fn() -> bool) {
        match question {
            PromptKind::Search(direction) => {
                if !text.is_empty() {
                    self.search = Some(text.to_owned());
                }
                self.act(Action::SearchAgain(direction), is_cancelled);
            }
            _ if text.is_empty() => {}
            PromptKind::Variable => self.go_to_change(text, Direction::Backwards, is_cancelled),
            PromptKind::Place => self.go_to_place(text, is_cancelled),
        }
    }

    /// A line's next hit, or else its previous one.
    fn go_to_place(&mut self, text: &str, is_cancelled: &dyn Fn() -> bool) {
        let run = self.leader();
        if text.starts_with('#') || text == "last" {
            let event = text.parse::<EventName>().map_err(str::to_owned);
            match event.and_then(|it| it.position_in(run.trace).map_err(|error| error.to_string()))
            {
                Ok(position) => self.go(position),
                Err(message) => self.message = message,
            }
            return;
        }
        let line = match run.frame() {
            Some(frame) if text.parse::<u32>().is_ok() => {
                FilePattern::new(&format!("{}:{text}", frame.file))
            }
            _ => FilePattern::new(text),
        };
        if let Some(message) = line.explain_no_match(run.trace) {
            self.message = message;
            return;
        }
        let hit = |direction| {
            Mover {
                run,
                direction,
                is_cancelled,
            }
            .hit_of(&line)
        };
        let found = hit(Direction::Forwards).or_else(|| hit(Direction::Backwards));
        self.arrive(
            found,
            &format!("hit of {text}"),
            Direction::Forwards,
            is_cancelled,
        );
    }

    fn go_to_change(&mut self, name: &str, direction: Direction, is_cancelled: &dyn Fn() -> bool) {
        let run = self.leader();
        match (Mover {
            run,
            direction,
            is_cancelled,
        })
        .change_of(name)
        {
            Ok(found) => {
                self.chosen_name = Some(name.to_owned());
                self.arrive(found, &format!("change of {name}"), direction, is_cancelled);
                if found.is_some() && direction == Direction::Backwards {
                    self.message = format!("{name} changes after this");
                }
            }
            Err(message) => self.message = message,
        }
    }

    /// `wanted` completes "there is no later …".
    fn arrive(
        &mut self,
        found: Option<EventPosition>,
        wanted: &str,
        direction: Direction,
        is_cancelled: &dyn Fn() -> bool,
    ) {
        match (found, direction) {
            (Some(position), _) => self.go(position),
            _ if is_cancelled() => self.message = "the search was stopped".to_owned(),
            (None, Direction::Forwards) => self.message = format!("there is no later {wanted}"),
            (None, Direction::Backwards) => self.message = format!("there is no earlier {wanted}"),
        }
    }

    fn go(&mut self, position: EventPosition) {
        self.leader_mut().go(position.task, position.index);
        self.scroll = 0;
        self.follow_leader();
    }

    fn follow_leader(&mut self) {
        let here = self.leader().position;
        let Some(second) = &mut self.second else {
            return;
        };
        let counterpart =
            second
                .comparison
                .alignment
                .counterpart(second.leader, here.task, here.index);
        let follower = Pair::new(&mut second.good, &mut self.run).into_side(second.leader.other());
        let arrived = counterpart.filter(|it| follower.go(it.task, it.index).is_some());
        second.is_paired = arrived.is_some_and(|it| it.is_paired);
    }

    fn next_finding(&mut self, direction: Direction) {
        let Some(second) = &mut self.second else {
            return;
        };
        let next = second.visited.checked_add_signed(sign(direction) as isize);
        match next.filter(|&it| it < second.findings.len()) {
            Some(next) => second.visited = next,
            None => self.message = "there is no further finding".to_owned(),
        }
        self.go_to_finding();
    }

    fn go_to_finding(&mut self) {
        let Some(finding) = self.finding() else {
            return;
        };
        let events = finding.events;
        // The variable is the start of a path such as `con->flags`.
        let path = finding
            .variable
            .as_deref()
            .unwrap_or_default()
            .trim_start_matches('*');
        self.chosen_name = path.split(['.', '-', '[']).next().map(str::to_owned);
        let side = if events.bad.is_some() {
            Side::Bad
        } else {
            Side::Good
        };
        let (Some(second), Some(position)) = (&mut self.second, events[side]) else {
            self.message = "this finding has no event".to_owned();
            return;
        };
        second.leader = side;
        self.go(position);
    }
}

fn opened(named: NamedTrace) -> Result<Run, Error> {
    let first = first_statement(named.trace).ok_or(Error::NoEvents)?;
    Run::new(named, first).ok_or(Error::NoEvents)
}

fn sign(direction: Direction) -> i64 {
    match direction {
        Direction::Forwards => 1,
        Direction::Backwards => -1,
    }
}
