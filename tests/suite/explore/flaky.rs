//! `why --flaky`

use crate::support::{Ran, Scratch, marked_line};
use serde_json::json;

const RACE: &str = "explore/race.c";

fn flaky(command: &str, flags: &[&str]) -> Ran {
    let scratch = Scratch::new();
    scratch.build("gcc -O0 -pthread", RACE, "race");
    scratch.stepdiff(&[&["why", "--flaky", command, "--file", "race.c"], flags].concat())
}

#[test]
fn what_separates_all_failing_runs_is_found_and_nothing_is_called_confirmed() {
    let report = flaky("./race", &["--json"]).exits(1).json();
    let findings = report["findings"].as_array().unwrap();
    let line = marked_line(RACE, "chance");
    assert!(
        findings
            .iter()
            .any(|it| it["kind"] == "flow" && it["line"] == line),
        "{report:#}"
    );
    // The count of runs differs among those of one kind too.
    assert!(
        findings.iter().all(|it| it["variable"] != "count"),
        "{report:#}"
    );
    assert_ne!(report["cause"]["confirmed"], true);
    assert!(report["lost_update"].is_null());
}

#[test]
fn a_lost_update_shows_the_lines_of_both_threads_in_order() {
    let report = flaky("./race race", &["--json"]).exits(1).json();
    let lost = &report["lost_update"];
    assert_eq!(lost["variable"], "balance", "{report:#}");
    let steps = lost["steps"].as_array().unwrap();
    let (read, write) = (marked_line(RACE, "read"), marked_line(RACE, "write"));
    let lines: Vec<_> = steps.iter().map(|step| &step["line"]).collect();
    assert_eq!(json!(lines), json!([read, read, write, write]), "{lost:#}");
    assert_ne!(steps[0]["task"], steps[1]["task"]);
    // The count of runs differs too, but before the update, so it is no symptom of that.
    let findings = report["findings"].as_array().unwrap();
    for index in report["chain"].as_array().unwrap() {
        let event = &findings[index.as_u64().unwrap() as usize]["bad_event"];
        assert!(
            event.as_u64() >= findings[0]["bad_event"].as_u64(),
            "{report:#}"
        );
    }
}

#[test]
fn a_command_that_never_fails_is_said_to() {
    let ran = flaky("./race; true", &["--max-runs", "6"]).exits(0);
    assert!(ran.stdout.contains("6 runs"), "{}", ran.stdout);
    assert!(!ran.stdout.contains("nothing differs"), "{}", ran.stdout);
}
