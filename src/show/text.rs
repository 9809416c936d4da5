//! A trace as lines to read: a header for each event, and its values indented under it.

use super::filter::TraceFilter;
use super::highlight::StyledSpan;
use super::options::ShowOptions;
use crate::base::{base_name, escaped};
use crate::trace::context::signal_name;
use crate::trace::note::{Birth, Ending, Note};
use crate::trace::raw::TaskId;
use crate::trace::{Hit, Probe, ProbeKind, Stream, StreamItem, Trace};
use crate::vars::{Role, Variable};
use owo_colors::Style;
use rustc_hash::FxHashMap;
use std::fmt::{Display, Write as _};
use std::io::{self, Write};

/// Deeper frames are indented no further, or recursion would push the text off the screen.
const MAX_INDENT: usize = 24;

const NANOS_PER_SECOND: u64 = 1_000_000_000;

/// How a value is printed that could not be read.
const UNKNOWN_VALUE: &str = "?";

const PLAIN: Style = Style::new();
const QUIET: Style = Style::new().dimmed();
const FUNCTION: Style = Style::new().cyan();
const CHANGED: Style = Style::new().yellow().bold();
const NOTE: Style = Style::new().magenta();
const ALARM: Style = Style::new().red().bold();

#[derive(Default)]
struct StyledLine {
    text: String,
    spans: Vec<StyledSpan>,
}

impl StyledLine {
    fn add(&mut self, style: Style, text: impl Display) {
        let start = self.text.len();
        write!(self.text, "{text}").expect("a string takes any text");
        if style != PLAIN {
            self.spans.push(StyledSpan {
                range: start..self.text.len(),
                style,
            });
        }
    }

    fn add_spaces(&mut self, count: usize) {
        self.text.extend(std::iter::repeat_n(' ', count));
    }

    fn indent(&mut self, depth: usize) {
        self.add_spaces(2 * depth.min(MAX_INDENT));
    }
}

/// What a frame last showed of each variable, by its name and the line that declares it.
type ShownValues<'t> = FxHashMap<(&'t str, u32), String>;

struct TracePrinter<'t, 'o> {
    trace: &'t Trace,
    options: &'o ShowOptions,
    out: &'o mut dyn Write,
    line: StyledLine,
    /// The width of the time and the thread id in the latest header. Values start to their right.
    margin: usize,
    /// For each task, an entry for each of its frames.
    stacks: FxHashMap<TaskId, Vec<ShownValues<'t>>>,
}

pub fn write(
    trace: &Trace,
    filter: &TraceFilter,
    options: &ShowOptions,
    out: &mut dyn Write,
) -> io::Result<()> {
    let mut printer = TracePrinter {
        trace,
        options,
        out,
        line: StyledLine::default(),
        margin: 0,
        stacks: FxHashMap::default(),
    };
    let mut merged = filter.merged();
    while let Some((stream, item)) = merged.next() {
        if filter.is_after_period(stream) {
            break;
        }
        if !filter.is_in_period(stream) {
            continue;
        }
        match item {
            StreamItem::Hit(hit) => printer.print_hit(&hit, filter)?,
            StreamItem::Note(Note::Input(_)) if !filter.accepts_input(stream) => {}
            StreamItem::Note(note) => printer.print_note(stream, note)?,
        }
    }
    Ok(())
}

impl<'t> TracePrinter<'t, '_> {
    fn print_hit(&mut self, hit: &Hit, filter: &TraceFilter) -> io::Result<()> {
        let stack = self.stacks.entry(hit.stream().task().id).or_default();
        stack.truncate(hit.step.kept());
        stack.resize_with(hit.step.depth, ShownValues::default);
        for (index, _) in filter.probes(hit) {
            // Taken from the trace, so that the names of its variables outlive the hit.
            let probe = &self.trace.site(hit.id).probes[index];
            let depth = hit.step.depth - 1 + probe.inlined_into.len();
            self.start_line(hit.stream(), depth);
            self.add_header(probe);
            self.end_line()?;
            if !self.options.headers_only {
                self.print_values(hit, probe, depth)?;
            }
        }
        Ok(())
    }

    fn add_header(&mut self, probe: &Probe) {
        match &probe.kind {
            ProbeKind::Statement => {}
            ProbeKind::Call => self.line.add(NOTE, "-> "),
            ProbeKind::Return { tail_call: false } => self.line.add(NOTE, "<- "),
            ProbeKind::Return { tail_call: true } => self.line.add(NOTE, "<- (tail call) "),
            ProbeKind::Mark { .. } if probe.is_raise() => self.line.add(ALARM, "raise "),
            ProbeKind::Mark { provider, name } => {
                let space = if probe.function.is_empty() { "" } else { " " };
                self.line
                    .add(NOTE, escaped(&format!("mark {provider}:{name}{space}")));
            }
        }
        self.line.add(FUNCTION, escaped(&probe.function));
        let file = base_name(&probe.file);
        if !file.is_empty() {
            self.line
                .add(QUIET, format_args!(" {}:{}", escaped(file), probe.line));
        }
        if probe.kind == ProbeKind::Statement
            && let Some(source) = &probe.text
        {
            let source = escaped(&source.trim().replace('\t', " "));
            self.line.add(PLAIN, format_args!("  {source}"));
        }
    }

    fn print_values(&mut self, hit: &Hit, probe: &'t Probe, depth: usize) -> io::Result<()> {
        let stack = self.stacks.get_mut(&hit.stream().task().id);
        let Some(shown) = stack.and_then(|stack| stack.last_mut()) else {
            return Ok(());
        };
        for variable in &probe.variables {
            let value = variable.value(self.trace.types(), hit).to_string();
            let key = (variable.name.as_str(), variable.line);
            let style = value_style(variable, probe, shown.get(&key), &value);
            if style == CHANGED || !self.options.changes {
                if self.line.text.is_empty() {
                    self.line.add_spaces(self.margin + 1);
                    self.line.indent(depth + 1);
                }
                self.line.add_spaces(1);
                self.line
                    .add(style, format_args!("{}={value}", escaped(&variable.name)));
            }
            // A value that the optimiser hides for a line or two has not changed when it is back.
            if value != UNKNOWN_VALUE {
                shown.insert(key, value);
            }
        }
        if self.line.text.is_empty() {
            return Ok(());
        }
        self.end_line()
    }

    fn print_note(&mut self, stream: &Stream, note: &Note) -> io::Result<()> {
        if matches!(note, Note::End { .. }) {
            self.stacks.remove(&stream.task().id);
        }
        let Some(text) = self.describe(stream, note) else {
            return Ok(());
        };
        let depth = match note {
            Note::Input(_) | Note::Signal { .. } | Note::Tracepoint { .. } => {
                stream.frames().stack().len()
            }
            _ => 0,
        };
        let style = match note {
            Note::Signal { .. } | Note::Gap { .. } | Note::Uncaught(_) => ALARM,
            Note::End {
                how: Ending::Killed(_),
                last: true,
                ..
            } => ALARM,
            _ => NOTE,
        };
        self.start_line(stream, depth);
        self.line.add(style, escaped(&text));
        self.end_line()
    }

    /// `None` for a note that only serves other readers of the trace.
    fn describe(&self, stream: &Stream, note: &Note) -> Option<String> {
        let text = match note {
            Note::Begin { birth, name, .. } => match birth {
                Birth::Thread => format!("thread started by {}", self.creator_tid(stream)),
                Birth::Fork => format!("process started by {}", self.creator_tid(stream)),
                Birth::Attached => format!("attached to {name}"),
                _ => return None,
            },
            Note::Exec { context, .. } => {
                let words: Vec<String> =
                    context.arguments.iter().map(ToString::to_string).collect();
                format!("runs {}: {}", context.program, words.join(" "))
            }
            Note::Input(input) => format!("input {input}"),
            Note::Signal {
                number,
                pc,
                fault_addr,
                ..
            } => {
                let mut text = format!("signal {} at ", signal_name(*number));
                match stream.symbol(*pc) {
                    Some((name, offset)) => text += &format!("{name}+{offset:#x}"),
                    None => text += &format!("{pc:#x}"),
                }
                if let Some(addr) = fault_addr {
                    text += &format!(", address {addr:#x}");
                }
                text
            }
            Note::Tracepoint { name, arguments } => {
                let mut text = format!("tracepoint {name}");
                for (name, value) in arguments {
                    text += &format!(" {name}={value}");
                }
                text
            }
            Note::Uncaught(error) => format!("the script fails at {error}"),
            Note::Gap { lost: 0, reason } => format!("gap: {reason}"),
            Note::Gap { lost, reason } => format!("gap of {lost} hits: {reason}"),
            // A thread that we let go runs on, whether or not it is the last of its process.
            Note::End { how, last, .. } if *last || *how == Ending::Detached => how.to_string(),
            Note::End { .. } => "thread ended".into(),
            _ => return None,
        };
        Some(text)
    }

    /// The thread that started this one, or 0 if it is not in the trace.
    fn creator_tid(&self, stream: &Stream) -> i32 {
        let parent = stream.task().parent;
        let creator = parent.and_then(|parent| self.trace.task(parent));
        creator.map_or(0, |creator| creator.tid)
    }

    fn start_line(&mut self, stream: &Stream, depth: usize) {
        let seconds = stream.nanos() / NANOS_PER_SECOND;
        let nanos = stream.nanos() % NANOS_PER_SECOND;
        let tid = stream.task().tid;
        self.line
            .add(QUIET, format_args!("{seconds}.{nanos:09} {tid}"));
        self.margin = self.line.text.len();
        self.line.add_spaces(1);
        self.line.indent(depth);
    }

    fn end_line(&mut self) -> io::Result<()> {
        let StyledLine { text, spans } = &mut self.line;
        self.options
            .highlighter
            .write_line(self.out, text.as_bytes(), spans)?;
        text.clear();
        spans.clear();
        Ok(())
    }
}

/// How a value stands out, given what the same frame showed of its variable before.
fn value_style(variable: &Variable, probe: &Probe, before: Option<&String>, value: &str) -> Style {
    if value == UNKNOWN_VALUE {
        return QUIET;
    }
    if before.is_some_and(|before| before != value) {
        return CHANGED;
    }
    // Until its declaration has run, a local holds whatever was there before.
    if variable.role == Role::Local && variable.line >= probe.line {
        return QUIET;
    }
    if before.is_none() { CHANGED } else { PLAIN }
}
