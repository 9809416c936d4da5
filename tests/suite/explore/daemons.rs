//! Two calls in one trace, what is compared, a master's workers, and names with a pattern.

use super::numbered;
use crate::support::{Running, STEPDIFF, Scratch, marked_line, unique_name};
use serde_json::Value;
use std::collections::BTreeSet;

const REQUESTS: &str = "explore/requests.c";

fn requests(compiler: &str) -> Scratch {
    let scratch = Scratch::new();
    scratch.build(compiler, REQUESTS, "requests");
    scratch
        .stepdiff(&["record", "-o", "t", "--", "./requests"])
        .success();
    scratch
}

fn functions_of_findings(scratch: &Scratch, flags: &[&str]) -> BTreeSet<String> {
    let args = [&["diff", "--json", "--call", "handle:2,3", "t"], flags].concat();
    let report = scratch.stepdiff(&args).exits(1).json();
    let findings = report["findings"].as_array().unwrap().iter();
    findings
        .map(|it| it["function"].as_str().unwrap().to_owned())
        .collect()
}

#[test]
fn two_calls_part_at_the_check_that_refuses_one() {
    let scratch = requests("gcc -O0");
    let report = scratch
        .stepdiff(&["diff", "--json", "--call", "handle:2,last", "t"])
        .exits(1)
        .json();
    let findings = report["findings"].as_array().unwrap();
    let is_limit =
        |it: &&Value| it["kind"] == "flow" && it["line"] == marked_line(REQUESTS, "limit");
    let limit = findings
        .iter()
        .find(is_limit)
        .expect("a finding at the limit");
    let size_at = |key: &str| {
        numbered(&scratch, &format!("t --stack {}", limit[key]))[0]["vars"]["size"].clone()
    };
    assert_eq!([size_at("event"), size_at("bad_event")], ["10", "500"]);
    assert!(
        findings.iter().all(|it| it["function"] != "main"),
        "{report:#}"
    );
}

#[test]
fn a_serial_number_in_a_request_is_not_the_origin() {
    let scratch = Scratch::new();
    scratch.build("gcc -O0", "explore/counted.c", "counted");
    scratch
        .stepdiff(&["record", "-o", "t", "--", "./counted"])
        .success();
    let args = ["diff", "--json", "--call", "handle:1,2", "t"];
    let report = scratch.stepdiff(&args).exits(1).json();
    let origin = report["findings"][0]["variable"].as_str().unwrap();
    assert!(origin.ends_with("key"), "{report:#}");
}

#[test]
fn like_calls_agree_and_a_missing_call_is_named() {
    let scratch = requests("gcc -O0");
    let diff = |calls: &str| scratch.stepdiff(&["diff", "--call", calls, "t"]);
    diff("is_too_large:1,2").exits(0);
    diff("handle:1,4").exits(2).says("3");
    diff("handel:1,2").exits(2).says("handle");
    diff("handle").exits(2).says("FUNCTION:I,J");
}

#[test]
fn only_the_chosen_code_is_compared() {
    let scratch = requests("gcc -O0");
    assert!(functions_of_findings(&scratch, &[]).contains("note"));
    let without = functions_of_findings(&scratch, &["--exclude", "no*"]);
    assert!(
        !without.contains("note") && without.contains("is_too_large"),
        "{without:?}"
    );
    let only = functions_of_findings(&scratch, &["--function", "note"]);
    assert_eq!(Vec::from_iter(only), ["note"]);
    scratch
        .stepdiff(&["diff", "--call", "handle:2,3", "--file", "other.c", "t"])
        .exits(2)
        .says("other.c");
}

#[test]
fn excluded_code_is_not_recorded() {
    let scratch = requests("gcc -O0");
    scratch
        .stepdiff(&[
            "record",
            "-o",
            "less",
            "--exclude",
            "note",
            "--",
            "./requests",
        ])
        .success();
    let has = |function: &str| {
        numbered(&scratch, "less")
            .iter()
            .any(|it| it["function"] == function)
    };
    assert!(has("handle") && !has("note"));
}

#[test]
fn a_master_brings_its_running_workers() {
    let scratch = Scratch::new();
    scratch.build("gcc -O0", "explore/master.c", "master");
    let master = Running::start(&mut scratch.command("./master", &[])).until_ready();
    let pid = master.pid().to_string();
    let recorder =
        scratch.stepdiff_ready(&["record", "-o", "t", "--pid", &pid, "--function", "serve"]);
    scratch.write("stop", "");
    master.finish().success();
    recorder.finish().success();
    let served = numbered(&scratch, "t --function serve");
    let pids: BTreeSet<_> = served.iter().map(|it| it["pid"].as_u64()).collect();
    assert_eq!(pids.len(), 2);
}

#[test]
fn a_name_may_be_a_pattern() {
    let scratch = Scratch::new();
    let stem = unique_name("unit");
    scratch.build("gcc -O0", REQUESTS, &format!("{stem}-5f3a9c01"));
    scratch.shell(&format!(
        "{STEPDIFF} record -o t --name '{stem}-*' -- sh -c '/bin/true; ./{stem}-5f3a9c01; exit'"
    ));
    assert!(!numbered(&scratch, "t --function handle").is_empty());
}
