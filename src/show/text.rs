//! A trace as lines to read: a header for each event, and its values indented under it.

use super::{Options, filter::Sieve};
use crate::base::escaped;
use crate::trace::context::signal_name;
use crate::trace::note::{Birth, Ending, Note};
use crate::trace::raw::TaskId;
use crate::trace::{Hit, Item, Probe, ProbeKind, Stream, Trace};
use crate::vars::{Role, Variable};
use owo_colors::Style;
use rustc_hash::FxHashMap;
use std::fmt::{Display, Write as _};
use std::io::{self, Write};
use std::ops::Range;

/// Deep recursion would push the text off the screen.
const MAX_INDENT: usize = 24;

const PLAIN: Style = Style::new();
const QUIET: Style = Style::new().dimmed();
const FUNCTION: Style = Style::new().cyan();
const CHANGED: Style = Style::new().yellow().bold();
const NOTE: Style = Style::new().magenta();
const ALARM: Style = Style::new().red().bold();

#[derive(Default)]
struct Line {
    text: String,
    spans: Vec<(Range<usize>, Style)>,
}

impl Line {
    fn add(&mut self, style: Style, text: impl Display) {
        let start = self.text.len();
        write!(self.text, "{text}").expect("a string takes any text");
        if style != PLAIN {
            self.spans.push((start..self.text.len(), style));
        }
    }

    fn indent(&mut self, depth: usize) {
        self.add(PLAIN, format_args!("{:1$}", "", 2 * depth.min(MAX_INDENT)));
    }
}

/// What a frame last showed of each variable, by its name and the line that declares it.
type Shown<'t> = FxHashMap<(&'t str, u32), String>;

struct Printer<'t, 'o> {
    trace: &'t Trace,
    options: &'o Options,
    out: &'o mut dyn Write,
    line: Line,
    /// The width of the time and the thread, under which values are not put.
    margin: usize,
    stacks: FxHashMap<TaskId, Vec<Shown<'t>>>,
}

pub fn write(
    trace: &Trace,
    sieve: &Sieve,
    options: &Options,
    out: &mut dyn Write,
) -> io::Result<()> {
    let mut printer = Printer {
        trace,
        options,
        out,
        line: Line::default(),
        margin: 0,
        stacks: FxHashMap::default(),
    };
    let mut merged = sieve.merged();
    while let Some((stream, item)) = merged.next().filter(|(stream, _)| !sieve.is_past(stream)) {
        match item {
            _ if !sieve.is_in_time(stream) => {}
            Item::Hit(hit) => printer.hit(&hit, sieve)?,
            Item::Note(Note::Input(_)) if !sieve.takes_input(stream) => {}
            Item::Note(note) => printer.note(stream, note)?,
        }
    }
    Ok(())
}

impl<'t> Printer<'t, '_> {
    fn hit(&mut self, hit: &Hit, sieve: &Sieve) -> io::Result<()> {
        let stack = self.stacks.entry(hit.stream().task().id).or_default();
        stack.truncate(hit.step.kept());
        stack.resize_with(hit.step.depth, Shown::default);
        for (index, _) in sieve.probes(hit) {
            let probe = &self.trace.site(hit.id).probes[index];
            let depth = hit.step.depth - 1 + probe.inlined_into.len();
            self.start(hit.stream(), depth);
            self.header(probe);
            self.end()?;
            if !self.options.headers_only {
                self.values(hit, probe, depth)?;
            }
        }
        Ok(())
    }

    fn header(&mut self, probe: &Probe) {
        match &probe.kind {
            ProbeKind::Statement => {}
            ProbeKind::Call => self.line.add(NOTE, "-> "),
            ProbeKind::Return { tail_call: false } => self.line.add(NOTE, "<- "),
            ProbeKind::Return { tail_call: true } => self.line.add(NOTE, "<- (tail call) "),
            ProbeKind::Mark { provider, name } => {
                let space = if probe.function.is_empty() { "" } else { " " };
                self.line.add(
                    NOTE,
                    format_args!("mark {}:{}{space}", escaped(provider), escaped(name)),
                );
            }
        }
        self.line.add(FUNCTION, escaped(&probe.function));
        if let Some(file) = probe
            .file
            .rsplit('/')
            .next()
            .filter(|file| !file.is_empty())
        {
            self.line
                .add(QUIET, format_args!(" {}:{}", escaped(file), probe.line));
        }
        if let Some(text) = probe
            .text
            .as_ref()
            .filter(|_| probe.kind == ProbeKind::Statement)
        {
            self.line.add(
                PLAIN,
                format_args!("  {}", escaped(&text.trim().replace('\t', " "))),
            );
        }
    }

    fn values(&mut self, hit: &Hit, probe: &'t Probe, depth: usize) -> io::Result<()> {
        let Some(shown) = self
            .stacks
            .get_mut(&hit.stream().task().id)
            .and_then(|stack| stack.last_mut())
        else {
            return Ok(());
        };
        for variable in &probe.variables {
            let value = variable.value(self.trace.types(), hit).to_string();
            let key = (variable.name.as_str(), variable.line);
            let style = match shown.get(&key) {
                Some(old) if *old != value && value != "?" => CHANGED,
                _ if is_ahead(variable, probe) || value == "?" => QUIET,
                None => CHANGED,
                Some(_) => PLAIN,
            };
            if style == CHANGED || !self.options.changes {
                if self.line.text.is_empty() {
                    self.line
                        .add(PLAIN, format_args!("{:1$}", "", self.margin + 1));
                    self.line.indent(depth + 1);
                }
                self.line.add(PLAIN, ' ');
                self.line
                    .add(style, format_args!("{}={value}", escaped(&variable.name)));
            }
            // A value that the optimiser hides for a line or two has not changed when it comes back.
            if value != "?" {
                shown.insert(key, value);
            }
        }
        if self.line.text.is_empty() {
            Ok(())
        } else {
            self.end()
        }
    }

    fn note(&mut self, stream: &Stream, note: &Note) -> io::Result<()> {
        if matches!(note, Note::End { .. }) {
            self.stacks.remove(&stream.task().id);
        }
        let Some((style, text)) = self.describe(stream, note) else {
            return Ok(());
        };
        let is_within = matches!(note, Note::Input(_) | Note::Signal { .. });
        self.start(
            stream,
            if is_within {
                stream.frames().stack().len()
            } else {
                0
            },
        );
        self.line.add(style, escaped(&text));
        self.end()
    }

    fn describe(&self, stream: &Stream, note: &Note) -> Option<(Style, String)> {
        let creator = || {
            stream
                .task()
                .parent
                .and_then(|parent| self.trace.task(parent))
                .map_or(0, |parent| parent.tid)
        };
        Some(match note {
            Note::Begin {
                birth: Birth::Thread,
                ..
            } => (NOTE, format!("thread started by {}", creator())),
            Note::Begin {
                birth: Birth::Fork, ..
            } => (NOTE, format!("process started by {}", creator())),
            Note::Begin {
                birth: Birth::Attached,
                name,
                ..
            } => (NOTE, format!("attached to {name}")),
            Note::Exec { context, .. } => {
                let words: Vec<String> =
                    context.arguments.iter().map(ToString::to_string).collect();
                (
                    NOTE,
                    format!("runs {}: {}", context.program, words.join(" ")),
                )
            }
            Note::Input(input) => (NOTE, format!("input {input}")),
            &Note::Signal {
                number,
                pc,
                fault_addr,
                ..
            } => {
                let place = stream.symbol(pc).map_or_else(
                    || format!("{pc:#x}"),
                    |(name, offset)| format!("{name}+{offset:#x}"),
                );
                let fault = fault_addr
                    .map(|addr| format!(", address {addr:#x}"))
                    .unwrap_or_default();
                (
                    ALARM,
                    format!("signal {} at {place}{fault}", signal_name(number)),
                )
            }
            Note::Gap { lost: 0, reason } => (ALARM, format!("gap: {reason}")),
            Note::Gap { lost, reason } => (ALARM, format!("gap of {lost} hits: {reason}")),
            Note::End { last: false, .. } => (NOTE, "thread ended".into()),
            Note::End { how, .. } => (
                if matches!(how, Ending::Killed(_)) {
                    ALARM
                } else {
                    NOTE
                },
                how.to_string(),
            ),
            _ => return None,
        })
    }

    fn start(&mut self, stream: &Stream, depth: usize) {
        let (seconds, nanos) = (
            stream.nanos() / 1_000_000_000,
            stream.nanos() % 1_000_000_000,
        );
        self.line.add(
            QUIET,
            format_args!("{seconds}.{nanos:09} {}", stream.task().tid),
        );
        self.margin = self.line.text.len();
        self.line.add(PLAIN, ' ');
        self.line.indent(depth);
    }

    fn end(&mut self) -> io::Result<()> {
        self.options
            .painter
            .line(self.out, self.line.text.as_bytes(), &self.line.spans)?;
        self.line.text.clear();
        self.line.spans.clear();
        Ok(())
    }
}

/// Its declaration has yet to run, so it holds whatever was there before.
fn is_ahead(variable: &Variable, probe: &Probe) -> bool {
    variable.role == Role::Local && variable.line >= probe.line
}
