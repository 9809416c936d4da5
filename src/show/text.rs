//! A trace as lines to read: a header for each event, and its values indented under it.

use super::highlight::StyledSpan;
use super::history::Change;
use super::options::ShowOptions;
use super::stack::StackFrame;
use super::values::ShownVariable;
use super::walk::{Printer, Reason, ShownEvent};
use crate::base::{base_name, escaped};
use crate::trace::context::signal_name;
use crate::trace::note::{Birth, Ending, Note};
use crate::trace::raw::TaskId;
use crate::trace::{Call, FiredProbe, FrameStart, Probe, ProbeKind, RecordedTask, Stream, Trace};
use crate::vars::Role;
use owo_colors::Style;
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::fmt::{Display, Write as _};
use std::hash::BuildHasher;
use std::io;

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

/// What a frame last showed of each variable, by a hash of its name and the line that declares it.
#[derive(Default)]
struct ShownValues {
    start: Option<FrameStart>,
    by_variable: FxHashMap<u64, String>,
}

pub struct TextPrinter<'o> {
    options: &'o ShowOptions,
    lines: Vec<u8>,
    line: StyledLine,
    /// The width of the column of event numbers.
    number_width: usize,
    /// The width of the time, the thread id and the number in the latest header. Values start to their
    /// right.
    margin: usize,
    /// For each task, an entry for each of its frames.
    stacks: FxHashMap<TaskId, Vec<ShownValues>>,
}

impl Printer for TextPrinter<'_> {
    fn event(&mut self, shown: &ShownEvent) -> io::Result<()> {
        let fired = &shown.fired;
        let depth = match shown.reason {
            Reason::Begins(call) => fired.hit.step.depth - 1 + call.level,
            Reason::Changes(_) | Reason::IsFrame => 0,
            Reason::Passes | Reason::IsNamed => fired.depth() - 1,
        };
        self.start_line(fired.hit.stream(), Some(shown.number), depth);
        if let Reason::Begins(call) = shown.reason {
            self.add_call(call, fired.probe, shown.variables.unwrap_or_default());
            return self.end_line();
        }
        self.add_header(fired.probe);
        if matches!(shown.reason, Reason::IsNamed) {
            self.line.add(ALARM, "  <==");
        }
        self.end_line()?;
        match (shown.reason, shown.variables) {
            (Reason::Changes(change), _) => self.print_change(change),
            (_, Some(variables)) => self.print_values(fired, variables, depth),
            (_, None) => Ok(()),
        }
    }

    fn note(&mut self, number: Option<u64>, stream: &Stream, note: &Note) -> io::Result<()> {
        if matches!(note, Note::End { .. }) {
            self.stacks.remove(&stream.task().id);
        }
        let Some(text) = describe_note(stream, note) else {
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
        self.start_line(stream, number, depth);
        self.line.add(style, escaped(&text));
        self.end_line()
    }

    fn bare_frame(&mut self, stream: &Stream, frame: &StackFrame) -> io::Result<()> {
        self.start_line(stream, None, 0);
        self.line.add(FUNCTION, escaped(frame.function));
        let file = escaped(base_name(frame.file));
        self.line.add(
            QUIET,
            format_args!(
                " {file}:{}  (no values were recorded at this line)",
                frame.line
            ),
        );
        self.end_line()
    }

    fn printed(&mut self) -> &mut Vec<u8> {
        &mut self.lines
    }
}

impl<'o> TextPrinter<'o> {
    pub fn new(trace: &Trace, options: &'o ShowOptions) -> TextPrinter<'o> {
        // Counting the events would hold up the first line. There are mostly about as many as hits.
        let hits = trace.tasks().iter().map(RecordedTask::known_hits);
        let hits = hits.fold(0, u64::saturating_add).saturating_mul(2);
        TextPrinter {
            options,
            lines: Vec::new(),
            line: StyledLine::default(),
            number_width: format!("#{}", hits.max(100)).len(),
            margin: 0,
            stacks: FxHashMap::default(),
        }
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

    /// The function, with the parameters that its first event has.
    fn add_call(&mut self, call: Call, probe: &Probe, variables: &[ShownVariable]) {
        self.line.add(FUNCTION, escaped(call.function));
        let mut parameters = Vec::new();
        for shown in variables
            .iter()
            .filter(|it| it.variable.role == Role::Parameter)
        {
            parameters.push(format!("{}={}", escaped(&shown.variable.name), shown.value));
        }
        if call.is_innermost {
            let file = escaped(base_name(&probe.file));
            self.line
                .add(PLAIN, format_args!("({})", parameters.join(", ")));
            self.line.add(QUIET, format_args!(" {file}:{}", probe.line));
        }
        self.line.add(QUIET, format_args!(" call {}", call.ordinal));
    }

    fn print_change(&mut self, change: &Change) -> io::Result<()> {
        self.line.add_spaces(self.margin + 4);
        self.line.add(
            CHANGED,
            format_args!("{}={}", escaped(&change.name), change.value),
        );
        if let Some((value, probe)) = &change.before {
            let file = escaped(base_name(&probe.file));
            self.line.add(
                QUIET,
                format_args!("  (it was {value} before {file}:{})", probe.line),
            );
        }
        self.end_line()
    }

    fn print_values(
        &mut self,
        fired: &FiredProbe,
        variables: &[ShownVariable],
        depth: usize,
    ) -> io::Result<()> {
        let stack = self.stacks.entry(fired.hit.stream().task().id).or_default();
        stack.resize_with(fired.hit.step.depth, ShownValues::default);
        let frame = &mut stack[fired.hit.step.depth - 1];
        if std::mem::replace(&mut frame.start, fired.hit.frame_start()) != frame.start {
            frame.by_variable.clear();
        }
        let mut has_global = false;
        for shown in variables {
            let (variable, value) = (shown.variable, shown.value.to_string());
            let key = FxBuildHasher.hash_one((&variable.name, variable.line));
            let is_known = value != UNKNOWN_VALUE && !fired.is_unset(variable);
            let style = match frame.by_variable.get(&key) {
                _ if !is_known => QUIET,
                Some(before) if *before == value => PLAIN,
                _ => CHANGED,
            };
            if style == CHANGED || !self.options.changes {
                if self.line.text.is_empty() {
                    self.line.add_spaces(self.margin + 1);
                    self.line.indent(depth + 1);
                }
                if shown.is_global && !std::mem::replace(&mut has_global, true) {
                    self.line.add(QUIET, " global:");
                }
                self.line.add_spaces(1);
                self.line
                    .add(style, format_args!("{}={value}", escaped(&variable.name)));
                if let Some(earlier) = &shown.last_seen {
                    self.line.add(QUIET, format_args!(" (last seen {earlier})"));
                }
            }
            // A value that the optimiser hides for a line or two has not changed when it is back. One that
            // is not set yet must not keep the first real value from being shown.
            if is_known {
                frame.by_variable.insert(key, value);
            }
        }
        if self.line.text.is_empty() {
            return Ok(());
        }
        self.end_line()
    }

    fn start_line(&mut self, stream: &Stream, number: Option<u64>, depth: usize) {
        let seconds = stream.nanos() / NANOS_PER_SECOND;
        let nanos = stream.nanos() % NANOS_PER_SECOND;
        let (tid, width) = (stream.task().tid, self.number_width);
        let number = number
            .map(|number| format!("#{number}"))
            .unwrap_or_default();
        self.line.add(
            QUIET,
            format_args!("{seconds}.{nanos:09} {tid} {number:width$}"),
        );
        self.margin = self.line.text.len();
        self.line.add_spaces(1);
        self.line.indent(depth);
    }

    fn end_line(&mut self) -> io::Result<()> {
        let StyledLine { text, spans } = &mut self.line;
        self.options
            .highlighter
            .write_line(&mut self.lines, text.as_bytes(), spans)?;
        text.clear();
        spans.clear();
        Ok(())
    }
}

/// `None` for a note that only serves other readers of the trace.
pub fn describe_note(stream: &Stream, note: &Note) -> Option<String> {
    let text = match note {
        Note::Begin { birth, name, .. } => match birth {
            Birth::Thread => format!("thread started by {}", creator_tid(stream)),
            Birth::Fork => format!("process started by {}", creator_tid(stream)),
            Birth::Attached => format!("attached to {name}"),
            _ => return None,
        },
        Note::Exec { context, .. } => {
            let words: Vec<String> = context.arguments.iter().map(ToString::to_string).collect();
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
fn creator_tid(stream: &Stream) -> i32 {
    let parent = stream.task().parent;
    let creator = parent.and_then(|parent| stream.trace().task(parent));
    creator.map_or(0, |creator| creator.tid)
}
