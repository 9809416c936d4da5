//! Event numbers, and the questions that `show` answers.

use super::{SUMS, line, number_of, numbered, shown, sums};
use crate::require;
use crate::support::{STEPDIFF, Scratch, fixture, installed};
use serde_json::{Value, json};

fn column(events: &[Value], pointer: &str) -> Value {
    events
        .iter()
        .map(|event| event.pointer(pointer).cloned().unwrap_or_default())
        .collect()
}

/// Whatever is reached directly must be what reading from the start gives.
fn agrees_with_reading_all(scratch: &Scratch, trace: &str) {
    let all = numbered(scratch, trace);
    let numbers: Vec<u64> = all
        .iter()
        .map(|event| event["n"].as_u64().unwrap())
        .collect();
    assert_eq!(numbers, Vec::from_iter(1..=all.len() as u64));
    assert_eq!(
        numbered(scratch, &format!("{trace} --tail 5")),
        all[all.len() - 5..]
    );
    for index in (2..all.len() - 2).step_by(all.len() / 9) {
        let around = numbered(
            scratch,
            &format!("{trace} --around {} --context 2", index + 1),
        );
        assert_eq!(around, all[index - 2..=index + 2], "around {}", index + 1);
        if all[index]["kind"] != "statement" {
            continue;
        }
        // Each frame is the last event of the thread at its depth.
        let mut expected: Vec<&Value> = Vec::new();
        for event in all[..=index].iter().rev() {
            let is_outer = |inner: &&Value| event["depth"].as_u64() < inner["depth"].as_u64();
            if event["kind"] == "statement"
                && event["tid"] == all[index]["tid"]
                && expected.last().is_none_or(is_outer)
            {
                expected.push(event);
            }
        }
        let stack = numbered(scratch, &format!("{trace} --stack {}", index + 1));
        assert_eq!(
            Vec::from_iter(&stack),
            expected,
            "the stack at {}",
            index + 1
        );
    }
}

#[test]
fn any_event_of_two_long_threads_is_reached_directly() {
    let scratch = Scratch::new();
    scratch.build("gcc -O0 -pthread", "explore/deep.c", "deep");
    scratch
        .stepdiff(&["record", "-o", "t", "--file", "deep.c", "--", "./deep"])
        .success();
    agrees_with_reading_all(&scratch, "t");
}

#[test]
fn a_trace_without_checkpoints_is_indexed_on_reading() {
    let scratch = Scratch::new();
    std::fs::copy(fixture("record/format-1.trace"), scratch.path("old")).unwrap();
    agrees_with_reading_all(&scratch, "old");
}

#[test]
fn a_filter_leaves_the_numbers_as_they_are() {
    let scratch = sums("gcc -O0");
    let all = numbered(&scratch, "t");
    let squares = numbered(&scratch, "t --function square");
    assert!(squares.len() > 20);
    for event in &squares {
        assert_eq!(event, &all[event["n"].as_u64().unwrap() as usize - 1]);
    }
    assert_eq!(
        numbered(&scratch, "t --function square --tail 2"),
        squares[squares.len() - 2..]
    );
}

#[test]
fn the_stack_has_the_locals_that_gdb_shows() {
    require!(installed("gdb"), "gdb is not installed");
    let scratch = sums("gcc -O0");
    let stack = shown(
        &scratch,
        &format!("t --stack {}", number_of(&scratch, "squared", 2)),
    );
    assert_eq!(
        column(&stack, "/function"),
        json!(["square", "sum", "main"])
    );
    assert_eq!(
        column(&stack, "/line"),
        json!([line("squared"), line("call"), line("first")])
    );
    let oracle = scratch.shell(&format!(
        "gdb -q -batch -ex 'break sums.c:{}' -ex 'ignore 1 2' -ex run -ex 'bt full' ./sums",
        line("squared")
    ));
    for (frame, name) in [(0, "product"), (1, "so_far"), (1, "i"), (2, "limit")] {
        let ours = format!(
            "{name} = {}\n",
            stack[frame]["vars"][name].as_str().unwrap()
        );
        assert!(oracle.stdout.contains(&ours), "{ours} {}", oracle.stdout);
    }
}

#[test]
fn the_history_has_each_change_of_a_local_a_global_or_a_member() {
    let scratch = sums("gcc -O0");
    let local = shown(&scratch, "t --history so_far");
    assert_eq!(
        column(&local, "/vars/so_far"),
        json!(["0", "1", "5", "0", "1"])
    );
    let global = shown(&scratch, "t --history total");
    assert_eq!(column(&global, "/globals/total"), json!(["0", "1", "5"]));
    scratch.shell(&format!(
        "LOUD=1 {STEPDIFF} record -o loud -- ./sums || true"
    ));
    let member = scratch
        .stepdiff(&["show", "loud", "--history", "config.level"])
        .success();
    assert!(
        member.stdout.contains("config.level=2  (it was 1 before"),
        "{}",
        member.stdout
    );
}

#[test]
fn the_tree_has_each_call_with_its_arguments() {
    let scratch = sums("gcc -O0");
    let tree = scratch.stepdiff(&["show", "t", "--tree"]).success().stdout;
    assert_eq!(tree.matches(" square(n=").count(), 5, "{tree}");
    assert!(
        tree.contains("sum(limit=2, label=\"second\")") && tree.contains("call 5"),
        "{tree}"
    );
    let shallow = scratch
        .stepdiff(&["show", "t", "--tree", "--depth", "2"])
        .success()
        .stdout;
    assert!(
        shallow.contains("sum(") && !shallow.contains("square("),
        "{shallow}"
    );
}

fn a_statement_has_the_globals_that_it_uses(compiler: &str) {
    let scratch = sums(compiler);
    let adding = numbered(&scratch, &format!("t --file sums.c:{}", line("total")));
    assert_eq!(
        column(&adding, "/globals/total"),
        json!(["0", "0", "1", "5", "5"])
    );
    assert!(adding.iter().all(|event| event["vars"]["total"].is_null()));
    let first = &numbered(&scratch, &format!("t --file sums.c:{}", line("limit")))[0];
    assert_eq!(first["globals"], json!({}));
}

crate::test_each!(a_statement_has_the_globals_that_it_uses {
    gcc("gcc -O0"),
    gcc_optimised("gcc -O2"),
    fixed_addresses("gcc -O1 -fno-pie -no-pie"),
    clang("clang -O0"),
});

#[test]
fn a_dropped_variable_shows_the_value_that_it_had_last() {
    let scratch = sums("gcc -O2");
    let last = &numbered(&scratch, &format!("t --file sums.c:{}", line("last")))[0];
    assert_eq!(last["vars"]["limit"], "?");
    assert_eq!(last["last_seen"]["limit"], "3");
    // Reached directly, the value is searched for backwards.
    let direct = scratch
        .stepdiff(&["show", "t", "--stack", &last["n"].to_string()])
        .success();
    assert!(
        direct.stdout.contains("limit=? (last seen 3)"),
        "{}",
        direct.stdout
    );
}

#[test]
fn a_question_without_an_answer_says_so() {
    let scratch = sums("gcc -O0");
    for (flag, value, advice) in [
        ("--file", "sums.c:2", "the nearest that ran"),
        ("--file", "other.c", "sums.c"),
        ("--function", "sqare", "square"),
        ("--history", "totl", "did you mean total?"),
        ("--around", "9999", "numbered from 1"),
    ] {
        scratch.stepdiff(&["show", "t", flag, value]).says(advice);
    }
}

#[test]
fn the_source_is_kept_in_the_trace() {
    let scratch = Scratch::new();
    std::fs::copy(fixture(SUMS), scratch.path("gone.c")).unwrap();
    scratch.shell("gcc -g gone.c -o gone");
    scratch
        .stepdiff(&["record", "-o", "t", "--", "./gone"])
        .success();
    scratch.shell("rm gone gone.c");
    let last = scratch
        .stepdiff(&["show", "t", "--tail", "2"])
        .success()
        .stdout;
    assert!(last.contains("return first + second < 0"), "{last}");
}

#[test]
fn findings_cite_the_events_of_both_runs() {
    let scratch = sums("gcc -O0");
    scratch.shell(&format!(
        "LOUD=1 {STEPDIFF} record -o loud -- ./sums || true"
    ));
    let report = scratch
        .stepdiff(&["diff", "--json", "t", "loud"])
        .exits(1)
        .json();
    let findings = report["findings"].as_array().unwrap();
    assert!(findings.len() >= 3, "{report:#}");
    for finding in findings {
        for (trace, key) in [("t", "event"), ("loud", "bad_event")] {
            let event = &numbered(
                &scratch,
                &format!("{trace} --around {} --context 0", finding[key]),
            )[0];
            // A value is seen at the statement after the one that set it.
            let is_right = match finding["kind"].as_str().unwrap() {
                "input" | "flow" => event["line"] == finding["line"],
                _ => event["function"] == finding["function"],
            };
            assert!(is_right, "{finding} cites {event}");
        }
    }
}
