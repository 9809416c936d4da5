//! A trace as one JSON object a line.

use super::filter::Sieve;
use crate::trace::context::Input;
use crate::trace::note::Note;
use crate::trace::{Hit, Item, Probe, ProbeKind, Site, Stream, Trace};
use serde::Serialize;
use serde::ser::{SerializeMap, Serializer};
use std::io::{self, Write};

#[derive(Serialize)]
struct Event<T> {
    kind: &'static str,
    pid: i32,
    tid: i32,
    time_ns: u64,
    #[serde(flatten)]
    rest: T,
}

#[derive(Serialize)]
struct Location<'a> {
    module: &'a str,
    function: &'a str,
    file: &'a str,
    line: u32,
}

#[derive(Serialize)]
struct Fired<'a> {
    address: String,
    #[serde(flatten)]
    location: Location<'a>,
    depth: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    provider: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<&'a str>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    tail_call: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    vars: Option<Values<'a>>,
}

#[derive(Serialize)]
struct Asked<'a> {
    call: &'a str,
    name: String,
    fd: Option<i32>,
    result: String,
    errno: Option<i32>,
    value: Option<String>,
    hash: Option<String>,
    at: Option<Location<'a>>,
}

#[derive(Serialize)]
struct Missing<'a> {
    lost: u64,
    reason: &'a str,
}

struct Values<'a> {
    trace: &'a Trace,
    hit: &'a Hit<'a>,
    probe: &'a Probe,
}

pub fn write(
    trace: &Trace,
    sieve: &Sieve,
    headers_only: bool,
    out: &mut dyn Write,
) -> io::Result<()> {
    let (mut merged, mut lines) = (sieve.merged(), Vec::new());
    while let Some((stream, item)) = merged.next().filter(|(stream, _)| !sieve.is_past(stream)) {
        match item {
            _ if !sieve.is_in_time(stream) => {}
            Item::Hit(hit) => {
                for (_, probe) in sieve.probes(&hit) {
                    let vars = (!headers_only).then_some(Values {
                        trace,
                        hit: &hit,
                        probe,
                    });
                    event(
                        &mut lines,
                        kind_name(&probe.kind),
                        stream,
                        fired(&hit, probe, vars),
                    )?;
                }
            }
            Item::Note(Note::Input(input)) if sieve.takes_input(stream) => {
                let at = sieve.asker(stream).map(|(site, probe)| {
                    location(trace.site(site), &trace.site(site).probes[probe])
                });
                event(&mut lines, "input", stream, asked(input, at))?;
            }
            Item::Note(&Note::Gap { lost, ref reason }) => {
                event(&mut lines, "gap", stream, Missing { lost, reason })?
            }
            Item::Note(_) => {}
        }
        out.write_all(&lines)?;
        lines.clear();
    }
    Ok(())
}

fn event(
    lines: &mut Vec<u8>,
    kind: &'static str,
    stream: &Stream,
    rest: impl Serialize,
) -> io::Result<()> {
    let task = stream.task();
    serde_json::to_writer(
        &mut *lines,
        &Event {
            kind,
            pid: task.pid,
            tid: task.tid,
            time_ns: stream.nanos(),
            rest,
        },
    )?;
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

fn location<'a>(site: &'a Site, probe: &'a Probe) -> Location<'a> {
    Location {
        module: &site.module,
        function: &probe.function,
        file: &probe.file,
        line: probe.line,
    }
}

fn fired<'a>(hit: &Hit<'a>, probe: &'a Probe, vars: Option<Values<'a>>) -> Fired<'a> {
    let (provider, name) = match &probe.kind {
        ProbeKind::Mark { provider, name } => (Some(provider.as_str()), Some(name.as_str())),
        _ => (None, None),
    };
    let (depth, tail_call) = (
        hit.step.depth + probe.inlined_into.len(),
        probe.kind == ProbeKind::Return { tail_call: true },
    );
    Fired {
        address: format!("{:#x}", hit.site.addr.0),
        location: location(hit.site, probe),
        depth,
        provider,
        name,
        tail_call,
        vars,
    }
}

fn asked<'a>(input: &'a Input, at: Option<Location<'a>>) -> Asked<'a> {
    Asked {
        call: input.call.name(),
        name: input.name.to_string(),
        fd: input.fd,
        result: input.result.to_string(),
        errno: input.errno,
        value: input.value.as_ref().map(ToString::to_string),
        hash: input.hash.map(|hash| format!("{hash:016x}")),
        at,
    }
}

impl Serialize for Values<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let variables = &self.probe.variables;
        let mut map = serializer.serialize_map(Some(variables.len()))?;
        for (index, variable) in variables.iter().enumerate() {
            match variables[..index]
                .iter()
                .filter(|earlier| earlier.name == variable.name)
                .count()
            {
                0 => map.serialize_key(&variable.name)?,
                shadows => map.serialize_key(&format_args!("{}#{}", variable.name, shadows + 1))?,
            }
            map.serialize_value(&variable.value(self.trace.types(), self.hit).to_string())?;
        }
        map.end()
    }
}
