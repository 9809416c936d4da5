//! Goes through the events that the options ask for, and hands each to a printer.

use super::error::Error;
use super::filter::{ProbeIndex, TraceFilter};
use super::history::{Change, History};
use super::options::{EventName, Extent, Question, ShowOptions};
use super::stack::{StackFrame, frames_at};
use super::values::{ShownVariable, shown_variables};
use crate::trace::note::Note;
use crate::trace::{
    Call, CallCounter, EventPosition, FiredProbe, LastSeen, Stream, StreamItem, Trace,
};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::io::{self, Write};

/// The last events that pass are looked for in this many times as many, and then in this many times
/// more, until there are enough.
const WINDOW_GROWTH: u64 = 16;
/// Each earlier value of a dropped variable takes a search, and so does each inlined call. A stack that
/// has overflowed gets those only in this many frames at either end.
const FRAMES_WITH_SEARCHES: usize = 32;

/// Why an event is shown.
#[derive(Clone, Copy)]
pub enum Reason<'a> {
    Passes,
    /// The others are shown for being around it.
    IsNamed,
    Changes(&'a Change<'a>),
    Begins(Call<'a>),
    /// It is the last event of a frame of the stack.
    IsFrame,
}

pub struct ShownEvent<'a> {
    pub number: u64,
    pub fired: FiredProbe<'a>,
    pub reason: Reason<'a>,
    /// `None` under `--headers-only`.
    pub variables: Option<&'a [ShownVariable<'a>]>,
}

/// Turns events into lines, which it holds until they are taken.
pub trait Printer {
    fn event(&mut self, event: &ShownEvent) -> io::Result<()>;
    /// Only inputs, tracepoints and gaps have a number.
    fn note(&mut self, number: Option<u64>, stream: &Stream, note: &Note) -> io::Result<()>;
    /// A frame without an event at its line. `stream` is at the event whose stack that is.
    fn bare_frame(&mut self, stream: &Stream, frame: &StackFrame) -> io::Result<()>;
    /// What has been printed and not yet taken.
    fn printed(&mut self) -> &mut Vec<u8>;
}

/// What `EventWalk::visit` finds.
enum Found<'a, 't> {
    Probe(FiredProbe<'a>, Reason<'a>, &'a mut LastSeen<'t>),
    Note(&'a Stream<'t>, &'a Note),
}

pub struct EventWalk<'a, 't> {
    pub trace: &'t Trace,
    pub filter: &'a TraceFilter<'t>,
    pub options: &'a ShowOptions,
}

impl<'t> EventWalk<'_, 't> {
    /// Returns how many events it has printed.
    pub fn print(&self, printer: &mut dyn Printer, out: &mut dyn Write) -> Result<u64, Error> {
        if let Question::Stack(name) = self.options.question {
            return self.print_stack(name, printer, out);
        }
        let (mut named, mut after_named) = (None, u64::MAX);
        let first = match self.options.extent {
            Extent::All => 1,
            Extent::Tail(count) => {
                self.first_of(count, self.trace.event_count().saturating_add(1))?
            }
            Extent::Around(name, count) => {
                let number = self.number_of(name)?;
                (named, after_named) = (Some(number), count);
                self.first_of(count, number)?
            }
        };
        let mut printed = 0;
        self.visit(first, !self.options.headers_only, |number, found| {
            if number.is_some() && named.is_some() && number > named {
                let Some(left) = after_named.checked_sub(1) else {
                    return Ok(false);
                };
                after_named = left;
            }
            printed += u64::from(number.is_some());
            match found {
                Found::Note(stream, note) => printer.note(number, stream, note)?,
                Found::Probe(fired, mut reason, last_seen) => {
                    if number == named && matches!(reason, Reason::Passes) {
                        reason = Reason::IsNamed;
                    }
                    self.print_event(
                        number.unwrap_or_default(),
                        fired,
                        reason,
                        last_seen,
                        printer,
                    )?;
                }
            }
            out.write_all(printer.printed())?;
            printer.printed().clear();
            Ok(true)
        })?;
        Ok(printed)
    }

    fn print_event(
        &self,
        number: u64,
        fired: FiredProbe,
        reason: Reason,
        last_seen: &mut LastSeen,
        printer: &mut dyn Printer,
    ) -> io::Result<()> {
        let variables = (!self.options.headers_only).then(|| shown_variables(&fired, last_seen));
        printer.event(&ShownEvent {
            number,
            fired,
            reason,
            variables: variables.as_deref(),
        })
    }

    /// With filters, `last` is the last event that passes.
    fn number_of(&self, name: EventName) -> Result<u64, Error> {
        let number = name.number_in(self.trace)?;
        match name {
            EventName::Last => Ok(self.first_of(1, number.saturating_add(1))?.min(number)),
            EventName::Number(_) => Ok(number),
        }
    }

    /// The number of the first of the last `count` events that are shown before the one numbered `end`.
    fn first_of(&self, count: u64, end: u64) -> io::Result<u64> {
        let shows_all = self.options.filter.is_empty() && !self.needs_all_events();
        if shows_all || count == 0 {
            return Ok(end.saturating_sub(count).max(1));
        }
        let mut window = if self.needs_all_events() { end } else { count };
        loop {
            window = window.saturating_mul(WINDOW_GROWTH);
            let start = end.saturating_sub(window).max(1);
            let mut latest = VecDeque::new();
            self.visit_until(start, end, false, |number, _| {
                latest.extend(number);
                if latest.len() as u64 > count {
                    latest.pop_front();
                }
                Ok(true)
            })?;
            if latest.len() as u64 == count || start == 1 {
                return Ok(latest.front().copied().unwrap_or(end));
            }
        }
    }

    /// Whether what is shown depends on the events before it.
    fn needs_all_events(&self) -> bool {
        matches!(
            self.options.question,
            Question::History(_) | Question::Tree(_)
        )
    }

    fn visit(
        &self,
        first: u64,
        needs_values: bool,
        take: impl FnMut(Option<u64>, Found<'_, 't>) -> io::Result<bool>,
    ) -> io::Result<()> {
        self.visit_until(first, u64::MAX, needs_values, take)
    }

    /// Gives `take` what is shown from the event numbered `first` to the one before `end`, for as long as
    /// it returns true.
    fn visit_until(
        &self,
        first: u64,
        end: u64,
        needs_values: bool,
        mut take: impl FnMut(Option<u64>, Found<'_, 't>) -> io::Result<bool>,
    ) -> io::Result<()> {
        let (trace, filter) = (self.trace, self.filter);
        let mut last_seen =
            LastSeen::new(trace, |it| needs_values && self.options.filter.accepts(it));
        let (mut history, mut calls, mut max_depth) = (None, None, usize::MAX);
        match &self.options.question {
            Question::History(name) => history = Some(History::new(trace, name)),
            Question::Tree(depth) => (calls, max_depth) = (Some(CallCounter::new(trace)), *depth),
            Question::Events | Question::Stack(_) => {}
        }
        let mut merged = trace.merged_from(if self.needs_all_events() { 1 } else { first });
        while let Some((number, stream, item)) = merged.next_numbered() {
            if filter.is_after_period(stream) || number >= end {
                break;
            }
            let is_in_sight = filter.has_task(stream.task()) && filter.is_in_period(stream);
            let hit = match item {
                StreamItem::Hit(hit) => hit,
                StreamItem::Note(note) => {
                    if matches!(note, Note::End { .. }) {
                        let task = stream.task().id;
                        last_seen.forget(task);
                        history.iter_mut().for_each(|history| history.forget(task));
                        calls.iter_mut().for_each(|calls| calls.forget(task));
                    }
                    let is_event = stream.events() > stream.position().index;
                    if is_in_sight
                        && number >= first
                        && self.shows_note(stream, note)
                        && !take(is_event.then_some(number), Found::Note(stream, note))?
                    {
                        break;
                    }
                    continue;
                }
            };
            for (fired, number) in hit.fired().zip(number..end) {
                last_seen.observe(&fired);
                let index = ProbeIndex {
                    site: hit.id,
                    probe: fired.index,
                };
                let passes = is_in_sight && number >= first && filter.accepts(index);
                let mut show = |reason: Reason| {
                    take(Some(number), Found::Probe(fired, reason, &mut last_seen))
                };
                let mut goes_on = true;
                if let Some(history) = &mut history {
                    if let Some(change) = history.follow(&fired).filter(|_| passes) {
                        goes_on = show(Reason::Changes(&change))?;
                    }
                } else if let Some(calls) = &mut calls {
                    for &call in calls.follow(&fired) {
                        if passes && hit.step.depth + call.level <= max_depth {
                            goes_on &= show(Reason::Begins(call))?;
                        }
                    }
                } else if passes {
                    goes_on = show(Reason::Passes)?;
                }
                if !goes_on {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    fn shows_note(&self, stream: &Stream, note: &Note) -> bool {
        match (note, &self.options.question) {
            // A gap may hide part of any answer.
            (Note::Gap { .. }, _) => true,
            (_, Question::History(_)) | (Note::Input(_), Question::Tree(_)) => false,
            (Note::Input(_), _) => self.filter.accepts_input(stream),
            _ => true,
        }
    }

    fn print_stack(
        &self,
        name: EventName,
        printer: &mut dyn Printer,
        out: &mut dyn Write,
    ) -> Result<u64, Error> {
        let trace = self.trace;
        let position = EventName::Number(self.number_of(name)?).position_in(trace)?;
        let mut cursor = trace.cursor(trace.task(position.task).ok_or(Error::NoEvents)?);
        let event = cursor.seek(position.index).ok_or(Error::NoEvents)?;
        let mut frames = frames_at(trace, &event);
        let middle = FRAMES_WITH_SEARCHES..frames.len().saturating_sub(FRAMES_WITH_SEARCHES);

        // Reading goes forwards, so the frames are looked at from the outermost in.
        let mut cursors = FxHashMap::default();
        let mut found = Vec::new();
        for (index, frame) in frames.iter_mut().enumerate().rev() {
            let searches = !middle.contains(&index);
            let mut own = None;
            if searches {
                *frame = frame.with_file(trace);
            }
            if (searches || !frame.is_inlining())
                && let Some((task, index)) = frame.event(trace)
                && let Some(task) = trace.task(task)
            {
                let cursor = cursors.entry(task.id).or_insert_with(|| trace.cursor(task));
                own = cursor.seek(index).map(|event| event.position);
            }
            found.push(own);
        }
        let positions: Vec<EventPosition> = found.iter().flatten().copied().collect();
        let mut numbers = trace.numbers(&positions).into_iter();
        let mut printed = Vec::new();
        for (frame, own) in frames.iter().rev().zip(found) {
            let own = own
                .and_then(|it| Some((numbers.next()?, cursors.get_mut(&it.task)?.seek(it.index)?)));
            let searches = !middle.contains(&(frames.len() - frame.depth));
            match own.and_then(|(number, event)| Some((number, event.fired()?))) {
                Some((number, fired)) => {
                    let mut last_seen = LastSeen::by_searching(trace);
                    last_seen.searches = searches;
                    self.print_event(number, fired, Reason::IsFrame, &mut last_seen, printer)?;
                }
                None => printer.bare_frame(event.stream, frame)?,
            }
            printed.push(std::mem::take(printer.printed()));
        }
        for text in printed.iter().rev() {
            out.write_all(text)?;
        }
        Ok(frames.len() as u64)
    }
}
