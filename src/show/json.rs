//! A trace as one JSON object a line.

use super::filter::TraceFilter;
use super::stack::StackFrame;
use super::values::ShownVariable;
use super::walk::{Printer, Reason, ShownEvent};
use crate::base::print_json;
use crate::trace::context::Input;
use crate::trace::note::Note;
use crate::trace::{Probe, ProbeKind, Site, Stream};
use crate::vars::{ScriptLanguage, Value};
use serde::Serialize;
use serde::ser::Serializer;
use std::io;

/// The keys that every line has, and then those of its kind.
#[derive(Serialize)]
struct JsonLine<T> {
    kind: &'static str,
    n: Option<u64>,
    pid: i32,
    tid: i32,
    time_ns: u64,
    #[serde(flatten)]
    rest: T,
}

#[derive(Serialize)]
struct JsonLocation<'a> {
    module: &'a str,
    function: &'a str,
    file: &'a str,
    line: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    language: Option<ScriptLanguage>,
}

/// A statement, a call, a return or a mark.
#[derive(Serialize)]
struct JsonEvent<'a> {
    address: String,
    #[serde(flatten)]
    location: JsonLocation<'a>,
    depth: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    provider: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<&'a str>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    tail_call: bool,
    #[serde(flatten)]
    values: Option<JsonValues<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    change: Option<JsonChange<'a>>,
    /// Which call of its function it begins.
    #[serde(skip_serializing_if = "Option::is_none")]
    call: Option<u64>,
}

#[derive(Default, Serialize)]
struct JsonValues<'a> {
    vars: ValuesByName<'a>,
    globals: ValuesByName<'a>,
    last_seen: ValuesByName<'a>,
}

#[derive(Default)]
struct ValuesByName<'a>(Vec<(&'a str, &'a Value)>);

impl Serialize for ValuesByName<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, value)| (name, value.to_string())))
    }
}

#[derive(Serialize)]
struct JsonChange<'a> {
    name: &'a str,
    value: &'a str,
    before: Option<&'a str>,
}

#[derive(Serialize)]
struct JsonInput<'a> {
    call: &'a str,
    name: String,
    fd: Option<i32>,
    result: String,
    errno: Option<i32>,
    value: Option<String>,
    hash: Option<String>,
    /// The statement that asked for it.
    at: Option<JsonLocation<'a>>,
}

#[derive(Serialize)]
struct JsonGap<'a> {
    lost: u64,
    reason: &'a str,
}

#[derive(Serialize)]
struct JsonTracepoint<'a> {
    name: &'a str,
    arguments: std::collections::BTreeMap<&'a str, &'a str>,
}

pub struct JsonPrinter<'a> {
    filter: &'a TraceFilter<'a>,
    lines: Vec<u8>,
}

impl<'a> JsonPrinter<'a> {
    pub fn new(filter: &'a TraceFilter<'a>) -> JsonPrinter<'a> {
        JsonPrinter {
            filter,
            lines: Vec::new(),
        }
    }

    fn add_line(
        &mut self,
        kind: &'static str,
        n: Option<u64>,
        stream: &Stream,
        rest: impl Serialize,
    ) -> io::Result<()> {
        let task = stream.task();
        let line = JsonLine {
            kind,
            n,
            pid: task.pid,
            tid: task.tid,
            time_ns: stream.nanos(),
            rest,
        };
        print_json(&mut self.lines, &line)
    }
}

impl Printer for JsonPrinter<'_> {
    fn event(&mut self, shown: &ShownEvent) -> io::Result<()> {
        let (hit, probe) = (shown.fired.hit, shown.fired.probe);
        let mut event = JsonEvent::new(
            hit.site,
            json_location(hit.site, probe),
            shown.fired.depth(),
        );
        event.tail_call = probe.kind == ProbeKind::Return { tail_call: true };
        event.values = shown.variables.map(json_values);
        if let ProbeKind::Mark { provider, name } = &probe.kind {
            event.provider = Some(provider);
            event.name = Some(name);
        }
        match shown.reason {
            Reason::Changes(change) => {
                event.change = Some(JsonChange {
                    name: &change.name,
                    value: &change.value,
                    before: change.before.as_ref().map(|(value, _)| value.as_str()),
                });
            }
            Reason::Begins(call) => {
                event.call = Some(call.ordinal);
                event.depth = hit.step.depth + call.level;
                if !call.is_innermost {
                    // The event is in a function that is inlined into this one, and has that one's variables.
                    event.location.function = call.function;
                    event.values = event.values.map(|_| JsonValues::default());
                }
            }
            Reason::Passes | Reason::IsNamed | Reason::IsFrame => {}
        }
        self.add_line(
            kind_name(&probe.kind),
            Some(shown.number),
            hit.stream(),
            event,
        )
    }

    fn note(&mut self, number: Option<u64>, stream: &Stream, note: &Note) -> io::Result<()> {
        match note {
            Note::Input(input) => {
                let mut input = json_input(input);
                if let Some(index) = self.filter.running_statement(stream) {
                    let site = stream.trace().site(index.site);
                    input.at = Some(json_location(site, &site.probes[index.probe]));
                }
                self.add_line("input", number, stream, input)
            }
            &Note::Gap { lost, ref reason } => {
                self.add_line("gap", number, stream, JsonGap { lost, reason })
            }
            Note::Tracepoint { name, arguments } => {
                let arguments = arguments
                    .iter()
                    .map(|(name, value)| (&**name, &**value))
                    .collect();
                self.add_line(
                    "tracepoint",
                    number,
                    stream,
                    JsonTracepoint { name, arguments },
                )
            }
            _ => Ok(()),
        }
    }

    fn bare_frame(&mut self, stream: &Stream, frame: &StackFrame) -> io::Result<()> {
        let location = JsonLocation {
            module: &frame.site.module,
            function: frame.function,
            file: frame.file,
            line: frame.line,
            language: None,
        };
        let mut event = JsonEvent::new(frame.site, location, frame.depth);
        event.values = Some(JsonValues::default());
        self.add_line("statement", None, stream, event)
    }

    fn printed(&mut self) -> &mut Vec<u8> {
        &mut self.lines
    }
}

impl<'a> JsonEvent<'a> {
    fn new(site: &Site, location: JsonLocation<'a>, depth: usize) -> JsonEvent<'a> {
        JsonEvent {
            address: format!("{:#x}", site.addr.0),
            location,
            depth,
            provider: None,
            name: None,
            tail_call: false,
            values: None,
            change: None,
            call: None,
        }
    }
}

fn kind_name(kind: &ProbeKind) -> &'static str {
    match kind {
        ProbeKind::Statement => "statement",
        ProbeKind::Call => "call",
        ProbeKind::Return { .. } => "return",
        ProbeKind::Mark { .. } => "mark",
    }
}

fn json_location<'a>(site: &'a Site, probe: &'a Probe) -> JsonLocation<'a> {
    JsonLocation {
        module: &site.module,
        function: &probe.function,
        file: &probe.file,
        line: probe.line,
        language: probe.language,
    }
}

fn json_values<'a>(variables: &'a [ShownVariable]) -> JsonValues<'a> {
    let mut values = JsonValues::default();
    for shown in variables {
        let list = if shown.is_global {
            &mut values.globals
        } else {
            &mut values.vars
        };
        list.0.push((&shown.unique_name, &shown.value));
        if let Some(earlier) = &shown.last_seen {
            values.last_seen.0.push((&shown.unique_name, earlier));
        }
    }
    values
}

fn json_input(input: &Input) -> JsonInput<'_> {
    JsonInput {
        call: input.call.name(),
        name: input.name.to_string(),
        fd: input.fd,
        result: input.result.to_string(),
        errno: input.errno,
        value: input.value.as_ref().map(ToString::to_string),
        hash: input.hash.map(|hash| format!("{hash:016x}")),
        at: None,
    }
}
