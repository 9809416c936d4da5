//! Lines and values, against what gdb reads.

use crate::require;
use crate::support::{STEPDIFF, Scratch, fixture, installed, run};
use serde_json::Value;
use std::collections::HashMap;

/// The lines in order, without the repeats of a line within one function.
fn line_order<'a>(steps: impl Iterator<Item = (&'a Value, &'a Value)>) -> Vec<&'a Value> {
    let mut last = HashMap::new();
    steps
        .filter(|&(function, line)| last.insert(function, line) != Some(line))
        .map(|(_, line)| line)
        .collect()
}

#[test]
fn lines_and_integers_agree_with_gdb() {
    require!(
        installed("gdb") && installed("clang"),
        "gdb or clang is not installed"
    );
    let (source, oracle) = ("../../bench/hot.c", fixture("values/steps.py"));
    let mut unoptimised = Vec::new();
    for build in ["gcc -O0", "gcc -O2", "clang -O0", "clang -O2"] {
        let scratch = Scratch::new();
        scratch.build(&format!("{build} -no-pie"), source, "program");
        scratch
            .stepdiff(&[
                "record",
                "--file",
                "hot.c",
                "-o",
                "trace",
                "--",
                "./program",
            ])
            .success();
        let mut events = scratch.events("trace");
        events.retain(|event| event["kind"] == "statement");
        let output = run(&mut scratch.command(
            "gdb",
            &["-nx", "-batch", "-x", oracle.to_str().unwrap(), "program"],
        ))
        .success()
        .stdout;
        let stops: Vec<Value> = output
            .lines()
            .filter_map(|line| serde_json::from_str(line.strip_prefix("stop ")?).ok())
            .collect();
        let rows = || {
            stops.iter().flat_map(|stop| {
                stop["lines"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .map(move |line| (stop, line))
            })
        };
        assert_eq!(
            line_order(
                events
                    .iter()
                    .map(|event| (&event["function"], &event["line"]))
            ),
            line_order(rows().map(|(stop, line)| (&stop["function"], line))),
            "{build}"
        );

        let (mut unread, mut compared) = (rows(), 0);
        for event in &events {
            let is_same = |(stop, line): &(&Value, &Value)| {
                stop["address"] == event["address"] && **line == event["line"]
            };
            // A function's opening line is probed after the prologue, where it has no row.
            let Some((stop, _)) = rows().find(is_same).and_then(|_| unread.find(is_same)) else {
                continue;
            };
            for (name, read) in stop["vars"].as_object().unwrap() {
                let (ours, number) = (&event["vars"][name], read[0].as_i64().unwrap());
                if read[1].as_u64() >= event["line"].as_u64() {
                    continue;
                }
                // Where lines share an address gdb sees only the last, and the earlier ones are as if unoptimised.
                let is_earlier = stop["lines"].as_array().unwrap().last() != Some(&event["line"]);
                let as_unoptimised =
                    |other: &Value| other["line"] == event["line"] && other["vars"][name] == *ours;
                let agrees = [number.to_string(), format!("'{}'", number as u8 as char)]
                    .iter()
                    .any(|text| ours == text);
                assert!(
                    agrees || (is_earlier && unoptimised.iter().any(as_unoptimised)),
                    "{build}: {name} in {event} and {stop}"
                );
                compared += 1;
            }
        }
        assert!(compared > 500, "{build}: only {compared} were compared");
        if unoptimised.is_empty() {
            unoptimised = events;
        }
    }
}

#[test]
fn optimised_glibc_agrees_with_gdb() {
    let has_debug_info = std::path::Path::new("/usr/share/doc/libc6-dbg").exists();
    require!(
        installed("gdb") && has_debug_info,
        "gdb or libc6-dbg is not installed"
    );
    let script = fixture("../../bench/gdb_values.py");
    let arguments = [
        "-B",
        script.to_str().unwrap(),
        STEPDIFF,
        "--only",
        "glibc",
        "--sample",
        "800",
    ];
    run(&mut Scratch::new().command("python3", &arguments)).success();
}
