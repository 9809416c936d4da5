//! A trace as one JSON object a line.

use super::filter::TraceFilter;
use crate::trace::context::Input;
use crate::trace::note::Note;
use crate::trace::{Hit, Probe, ProbeKind, Site, Stream, StreamItem, Trace};
use crate::vars::ScriptLanguage;
use serde::Serialize;
use serde::ser::{SerializeMap, Serializer};
use std::io::{self, Write};

/// The keys that every line has, and then those of its kind.
#[derive(Serialize)]
struct JsonLine<T> {
    kind: &'static str,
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
    #[serde(skip_serializing_if = "Option::is_none")]
    vars: Option<JsonVariables<'a>>,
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

/// The variables of one event, which are decoded as they are written.
struct JsonVariables<'a> {
    trace: &'a Trace,
    hit: &'a Hit<'a>,
    probe: &'a Probe,
}

/// With `headers_only`, events have no `vars`.
pub fn write(
    trace: &Trace,
    filter: &TraceFilter,
    headers_only: bool,
    out: &mut dyn Write,
) -> io::Result<()> {
    let mut merged = filter.merged();
    // A line is made of many small writes, which cost less in a vector than through `out`.
    let mut lines = Vec::new();
    while let Some((stream, item)) = merged.next() {
        if filter.is_after_period(stream) {
            break;
        }
        if !filter.is_in_period(stream) {
            continue;
        }
        match item {
            StreamItem::Hit(hit) => {
                for (_, probe) in filter.probes(&hit) {
                    let mut event = json_event(&hit, probe);
                    if !headers_only {
                        event.vars = Some(JsonVariables {
                            trace,
                            hit: &hit,
                            probe,
                        });
                    }
                    add_line(&mut lines, kind_name(&probe.kind), stream, event)?;
                }
            }
            StreamItem::Note(Note::Input(input)) if filter.accepts_input(stream) => {
                let mut input = json_input(input);
                if let Some(index) = filter.running_statement(stream) {
                    let site = trace.site(index.site);
                    input.at = Some(json_location(site, &site.probes[index.probe]));
                }
                add_line(&mut lines, "input", stream, input)?;
            }
            StreamItem::Note(Note::Gap { lost, reason }) => {
                add_line(
                    &mut lines,
                    "gap",
                    stream,
                    JsonGap {
                        lost: *lost,
                        reason,
                    },
                )?;
            }
            StreamItem::Note(Note::Tracepoint { name, arguments }) => {
                let arguments = arguments
                    .iter()
                    .map(|(name, value)| (&**name, &**value))
                    .collect();
                add_line(
                    &mut lines,
                    "tracepoint",
                    stream,
                    JsonTracepoint { name, arguments },
                )?;
            }
            StreamItem::Note(_) => {}
        }
        out.write_all(&lines)?;
        lines.clear();
    }
    Ok(())
}

fn add_line(
    lines: &mut Vec<u8>,
    kind: &'static str,
    stream: &Stream,
    rest: impl Serialize,
) -> io::Result<()> {
    let task = stream.task();
    let line = JsonLine {
        kind,
        pid: task.pid,
        tid: task.tid,
        time_ns: stream.nanos(),
        rest,
    };
    serde_json::to_writer(&mut *lines, &line)?;
    lines.push(b'\n');
    Ok(())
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

fn json_event<'a>(hit: &Hit<'a>, probe: &'a Probe) -> JsonEvent<'a> {
    let mut event = JsonEvent {
        address: format!("{:#x}", hit.site.addr.0),
        location: json_location(hit.site, probe),
        depth: hit.step.depth + probe.inlined_into.len(),
        provider: None,
        name: None,
        tail_call: probe.kind == ProbeKind::Return { tail_call: true },
        vars: None,
    };
    if let ProbeKind::Mark { provider, name } = &probe.kind {
        event.provider = Some(provider);
        event.name = Some(name);
    }
    event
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

impl Serialize for JsonVariables<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let variables = &self.probe.variables;
        let mut map = serializer.serialize_map(Some(variables.len()))?;
        for (index, variable) in variables.iter().enumerate() {
            // Keys must be unique, so a second variable of one name is `name#2`.
            let name = &variable.name;
            let earlier = variables[..index]
                .iter()
                .filter(|other| other.name == *name);
            match earlier.count() {
                0 => map.serialize_key(name)?,
                count => map.serialize_key(&format_args!("{name}#{}", count + 1))?,
            }
            map.serialize_value(&variable.value(self.trace.types(), self.hit).to_string())?;
        }
        map.end()
    }
}
