//! Reads the JSON of a trace that a later release may have written.
//!
//! A later release may add kinds of block, definition, note, probe and type, and new ways to find a
//! variable. Whatever is well formed but unknown is passed over, and the rest is read as usual. Two
//! things must hold for that to be safe:
//!
//! - Numbering survives. Sites and types are known by their order, and facts by their marks among
//!   the events, so an unknown one keeps its place with nothing in it.
//! - It is never silent. Each kind of thing that was passed over is kept for a message to the user.
//!
//! JSON that this release knows is parsed once, straight into its type. Only after that has failed
//! is it taken apart to see which piece is new.

use super::block::Definition;
use super::damage::Damage;
use super::note::Note;
use super::site::ProbeKind;
use crate::base::escaped;
use crate::vars::{Type, TypeKind, Variable};
use serde::Deserialize;
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

/// A damaged trace can invent names without end, and the message that lists them is one line.
const MAX_KINDS_LISTED: usize = 12;
const MAX_NAME_CHARS: usize = 40;

/// The kinds of things in a trace that this release does not know.
#[derive(Default)]
pub struct PassedOver {
    /// Notes are found only when their block is decoded, which any thread may do.
    kinds: Mutex<BTreeSet<String>>,
}

impl PassedOver {
    /// `things` is a plural, such as "notes".
    pub fn add(&self, things: &str, kind: &str) {
        let kind: String = kind.chars().take(MAX_NAME_CHARS).collect();
        let mut kinds = self.kinds.lock().unwrap_or_else(PoisonError::into_inner);
        kinds.insert(format!("{things} of kind `{}`", escaped(&kind)));
        // Dropping the last, and not the newest, makes the list independent of the order of
        // reading.
        if kinds.len() > MAX_KINDS_LISTED {
            kinds.pop_last();
        }
    }

    /// Completes "the trace …", unless nothing has been passed over.
    pub fn describe(&self) -> Option<String> {
        let kinds = self.kinds.lock().unwrap_or_else(PoisonError::into_inner);
        if kinds.is_empty() {
            return None;
        }
        let kinds: Vec<&str> = kinds.iter().map(String::as_str).collect();
        Some(format!(
            "holds {}, which this release does not know and has passed over; upgrade stepdiff to read them",
            kinds.join(", ")
        ))
    }
}

/// Reads one line of a block of definitions. Returns `None` if it defines an unknown kind of thing.
pub fn read_definition(
    line: &[u8],
    passed_over: &PassedOver,
) -> Result<Option<Definition<'static>>, Damage> {
    if let Ok(definition) = serde_json::from_slice(line) {
        if let Definition::Type(ty) = &definition {
            notice_unknown_type(ty, line, passed_over);
        }
        return Ok(Some(definition));
    }
    let mut json: Value = serde_json::from_slice(line).map_err(|_| Damage::MalformedDefinition)?;
    let kind = kind_of(&json)
        .ok_or(Damage::MalformedDefinition)?
        .to_owned();
    match (kind.as_str(), json.get_mut(&kind)) {
        ("site", Some(site)) => remove_unknown_probes(site, passed_over),
        ("type", Some(ty)) => make_opaque(ty, passed_over),
        ("fact", Some(fact)) => replace_unknown_note(fact, passed_over),
        ("recording" | "symbols" | "source", _) => {}
        // A reader can do without, by reading what comes before.
        ("checkpoint", _) => return Ok(None),
        _ => {
            passed_over.add("definitions", &kind);
            return Ok(None);
        }
    }
    match Definition::deserialize(json) {
        Ok(definition) => Ok(Some(definition)),
        Err(_) => Err(Damage::MalformedDefinition),
    }
}

/// Reads a note among the events. One that is not even JSON may have been a gap, so it becomes one.
pub fn read_note(bytes: &[u8], passed_over: &PassedOver) -> Note {
    if let Ok(note) = serde_json::from_slice(bytes) {
        return note;
    }
    let json: Value = serde_json::from_slice(bytes).unwrap_or_default();
    match kind_of(&json) {
        Some(kind) if kind != "gap" => {
            passed_over.add("notes", kind);
            Note::Unknown
        }
        _ => Note::Gap {
            lost: 0,
            reason: "a note that this release cannot read".into(),
        },
    }
}

/// The name of an enum's variant, which is written as a string or as the one key of an object.
fn kind_of(json: &Value) -> Option<&str> {
    match json {
        Value::String(kind) => Some(kind),
        Value::Object(object) if object.len() == 1 => object.keys().next().map(String::as_str),
        _ => None,
    }
}

/// A site stays even without probes, since its hits carry frames and slots that others build on.
fn remove_unknown_probes(definition: &mut Value, passed_over: &PassedOver) {
    let Some(Value::Array(probes)) = definition.pointer_mut("/site/probes") else {
        return;
    };
    probes.retain(|probe| {
        let kind = &probe["kind"];
        match kind_of(kind) {
            Some(name) if ProbeKind::deserialize(kind).is_err() => {
                passed_over.add("probes", name);
                false
            }
            _ => true,
        }
    });
    for probe in probes {
        for key in ["variables", "globals"] {
            if let Some(Value::Array(variables)) = probe.get_mut(key) {
                remove_unknown_variables(variables, passed_over);
            }
        }
    }
}

fn remove_unknown_variables(variables: &mut Vec<Value>, passed_over: &PassedOver) {
    variables.retain(|variable| {
        let is_known = Variable::deserialize(variable).is_ok();
        if !is_known {
            let role = kind_of(&variable["role"]).unwrap_or_default();
            let source = kind_of(&variable["source"]).unwrap_or_default();
            passed_over.add("variables", &format!("{role} {source}"));
        }
        is_known
    });
}

/// For a type of a known kind that has an unknown part, such as a new term in its extent.
fn make_opaque(ty: &mut Value, passed_over: &PassedOver) {
    if let Some(kind) = ty.get_mut("kind") {
        passed_over.add("types", kind.as_str().unwrap_or_default());
        *kind = json!("opaque");
    }
}

/// `Type` reads any unknown kind as opaque, so only the line itself shows whether it was one.
fn notice_unknown_type(ty: &Type, line: &[u8], passed_over: &PassedOver) {
    if ty.kind != TypeKind::Opaque {
        return;
    }
    let json: Value = serde_json::from_slice(line).unwrap_or_default();
    if let Some(kind) = json["type"]["kind"].as_str()
        && kind != "opaque"
    {
        passed_over.add("types", kind);
    }
}

fn replace_unknown_note(fact: &mut Value, passed_over: &PassedOver) {
    if let Some(note) = fact.get_mut("note")
        && let Some(kind) = kind_of(note)
    {
        passed_over.add("notes", kind);
        *note = json!("unknown");
    }
}
