//! The lines of Python, bash, Perl and Lua scripts.

mod comparing;
mod harmless;
mod recording;

use crate::support::{Ran, Scratch, fixture, marked_line};
use serde_json::Value;
use std::collections::BTreeSet;

const PYTHON: &str = "/usr/bin/python3";

/// Each CPython from 3.9 on that is in `PATH` or under pyenv. Versions differ in how they are traced.
fn pythons() -> BTreeSet<String> {
    let home = std::env::var("HOME").unwrap_or_default();
    let mut folders = vec![format!("{home}/.pyenv/versions/*/bin")];
    let path = std::env::var("PATH").unwrap_or_default();
    // A shim is a script that chooses among the versions.
    let others = path.split(':').filter(|it| !it.ends_with("/shims"));
    folders.extend(others.map(String::from));
    let mut found = BTreeSet::new();
    for folder in folders {
        for name in ["python3.9", "python3.1[0-5]"] {
            for program in glob::glob(&format!("{folder}/{name}")).unwrap().flatten() {
                found.insert(program.canonicalize().unwrap().display().to_string());
            }
        }
    }
    assert!(!found.is_empty());
    found
}

/// A folder with copies of these fixtures.
fn scratch_with(names: &[&str]) -> Scratch {
    let scratch = Scratch::new();
    for name in names {
        let source = fixture(&format!("script_lines/{name}"));
        scratch.shell(&format!("cp '{}' .", source.display()));
    }
    scratch
}

fn line_of(name: &str, marker: &str) -> u64 {
    marked_line(&format!("script_lines/{name}"), marker)
}

fn record(scratch: &Scratch, trace: &str, command: &[&str]) -> Ran {
    scratch.stepdiff(&[&["record", "--lines", "script", "-o", trace, "--"], command].concat())
}

/// Whether an event, an input's place or a finding is at a marked line of a fixture.
fn is_at(place: &Value, name: &str, marker: &str) -> bool {
    let file = place["file"].as_str().unwrap_or_default();
    file.ends_with(&format!("/{name}")) && place["line"] == line_of(name, marker)
}

/// The events of one kind at a marked line. There is at least one.
fn events_at<'e>(events: &'e [Value], kind: &str, name: &str, marker: &str) -> Vec<&'e Value> {
    let is_wanted = |event: &&Value| event["kind"] == kind && is_at(event, name, marker);
    let found: Vec<&Value> = events.iter().filter(is_wanted).collect();
    assert!(!found.is_empty(), "no {kind} at @{marker}: {events:#?}");
    found
}
