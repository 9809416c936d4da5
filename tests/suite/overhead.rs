//! `--max-overhead`: what happens when the probes take too much of a running process's time.

use crate::require;
use crate::support::{NO_UPROBES, Running, Scratch, has_uprobes};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

/// Runs stepdiff on a busy process until it has said `text`, and then to the end of that process.
fn traced_until(scratch: &Scratch, args: &[&str], text: &str) -> String {
    scratch.build("gcc -O0", "engines/busy.c", "busy");
    let target = Running::start(&mut scratch.command("./busy", &[])).until_ready();
    let pid = target.pid().to_string();
    let tracer = scratch.stepdiff_ready(&[args, &[&pid]].concat());
    let tracer = tracer.until_stderr(text, |said| said.contains(text));
    crate::support::wait_until("the rewrite engine's buffer", || {
        std::fs::read_to_string(format!("/proc/{pid}/maps"))
            .unwrap()
            .contains("memfd:stepdiff")
    });
    scratch.write("stop", "");
    target.finish().success();
    let ran = tracer.finish().success();
    ran.stderr + &ran.stdout
}

fn last_events(scratch: &Scratch, flags: &[&str]) -> Vec<Value> {
    let shown = scratch
        .stepdiff(&[&["show", "--json", "t"], flags].concat())
        .success()
        .stdout;
    shown
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

#[test]
fn uprobes_give_way_to_the_rewrite_engine() {
    require!(has_uprobes(), NO_UPROBES);
    let scratch = Scratch::new();
    traced_until(
        &scratch,
        &["record", "-o", "t", "--pid"],
        "the rewrite engine takes over",
    );
    let summary = scratch.summary("t");
    assert_eq!(summary["engines"], json!(["uprobe", "rewrite"]));
    let events = last_events(&scratch, &["--function", "seldom"]);
    let gap = events
        .iter()
        .position(|it| it["kind"] == "gap")
        .expect("a gap");
    assert!(events[gap..].iter().any(|it| it["function"] == "seldom"));
    assert!(events.is_sorted_by_key(|it| it["time_ns"].as_u64()));
}

#[test]
fn a_script_goes_on_under_the_other_engine() {
    require!(has_uprobes(), NO_UPROBES);
    let script = "global begins, calls probe begin, process.begin { begins++ } \
                  probe process.function(\"hot\") { calls++ } probe end { println(\"begun \", begins, \" \", calls > 0) }";
    let said = traced_until(
        &Scratch::new(),
        &["-e", script, "-x"],
        "the rewrite engine takes over",
    );
    assert!(said.contains("begun 2 1"), "{said}");
}

#[test]
fn past_the_users_limit_the_hottest_sites_are_dropped() {
    let scratch = Scratch::new();
    let args = ["record", "-o", "t", "--max-overhead", "1", "--pid"];
    let said = traced_until(&scratch, &args, "no longer traced");
    assert!(said.contains("hot"), "{said}");
    let events = last_events(&scratch, &["--function", "seldom"]);
    let gap = events
        .iter()
        .rposition(|it| it["kind"] == "gap")
        .expect("a gap");
    assert!(
        events[gap]["reason"]
            .as_str()
            .unwrap()
            .contains("no longer traced")
    );
    assert!(events[gap..].iter().any(|it| it["function"] == "seldom"));
    assert_ne!(scratch.summary("t")["skipped"], json!({}));
}

#[test]
fn an_engine_that_was_named_is_left_alone() {
    let scratch = Scratch::new();
    scratch.build("gcc -O0", "engines/busy.c", "busy");
    let target = Running::start(&mut scratch.command("./busy", &[])).until_ready();
    let script = "probe process.function(\"hot\") { } probe timer.ms(800) { warn(\"later\") }";
    let pid = target.pid().to_string();
    let tracer = scratch.stepdiff_ready(&[
        "--engine",
        "ptrace",
        "--max-overhead",
        "1",
        "-e",
        script,
        "-x",
        &pid,
    ]);
    let tracer = tracer.until_stderr("three windows", |said| said.contains("later"));
    tracer.signal(Signal::SIGINT);
    assert!(!tracer.finish().stderr.contains("no longer traced"));
    scratch
        .stepdiff(&["record", "--max-overhead", "0", "-o", "t", "--", "true"])
        .says("a percentage above 0");
}
