//! `stepdiff record`: what it selects, what it refuses, and how it stops.

use crate::require;
use crate::support::*;
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::os::unix::fs::{PermissionsExt, symlink};

fn with(source: &str) -> Scratch {
    let scratch = Scratch::new();
    scratch.build("gcc -O0", &format!("record/{source}.c"), source);
    scratch
}

/// Records into `t`. The line's words are split at spaces.
fn record(scratch: &Scratch, line: &str) -> Ran {
    scratch.stepdiff(
        &["record", "-o", "t"]
            .into_iter()
            .chain(line.split(' '))
            .collect::<Vec<_>>(),
    )
}

fn of_kind(scratch: &Scratch, kind: &str) -> Vec<Value> {
    scratch
        .events("t")
        .into_iter()
        .filter(|event| event["kind"] == kind)
        .collect()
}

fn values_at(scratch: &Scratch, source: &str, marker: &str, variable: &str) -> Vec<String> {
    let (file, line) = (
        format!("{source}.c"),
        marked_line(&format!("record/{source}.c"), marker),
    );
    let events = of_kind(scratch, "statement");
    let there = events
        .iter()
        .filter(|event| event["line"] == line && event["file"].as_str().unwrap().ends_with(&file));
    there
        .map(|event| event["vars"][variable].as_str().unwrap().into())
        .collect()
}

fn functions(scratch: &Scratch) -> Vec<String> {
    let names = scratch
        .events("t")
        .into_iter()
        .filter_map(|event| Some(event["function"].as_str()?.to_owned()));
    names.collect::<BTreeSet<_>>().into_iter().collect()
}

fn size(scratch: &Scratch) -> u64 {
    scratch.path("t").metadata().unwrap().len()
}

#[test]
fn a_trace_is_private_and_needs_neither_program_nor_source() {
    let scratch = Scratch::new();
    scratch.write("t", "an older file, which anyone may read");
    std::fs::copy(fixture("record/steps.c"), scratch.path("steps.c")).unwrap();
    scratch.shell("gcc -g -o steps steps.c");
    let ran = record(&scratch, "-- ./steps 3 7").exits(7);
    assert_eq!((&*ran.stdout, &*ran.stderr), ("5\n", ""));
    scratch.shell("rm steps steps.c");
    assert_eq!(
        scratch.path("t").metadata().unwrap().permissions().mode() & 0o777,
        0o600
    );
    assert_eq!(
        values_at(&scratch, "steps", "area", "area"),
        ["0", "1", "4"]
    );
    assert!(values_at(&scratch, "steps", "print", "step")[0].contains("square"));
    assert!(
        scratch
            .stepdiff(&["show", "t"])
            .success()
            .stdout
            .contains("sum += step(i);")
    );
    let summary = scratch.summary("t");
    assert_eq!(summary["events"], of_kind(&scratch, "statement").len());
    assert_eq!(
        ["lost", "processes", "threads", "complete"].map(|key| summary[key].clone()),
        [json!(0), json!(1), json!(1), json!(true)]
    );
}

#[test]
fn the_status_is_that_of_the_command_or_as_env_gives_it() {
    let scratch = with("steps");
    scratch
        .stepdiff(&[
            "record",
            "-o",
            "t",
            "--",
            "sh",
            "-c",
            "./steps; kill -TERM $$",
        ])
        .exits(143);
    record(&scratch, "-- ./missing")
        .exits(127)
        .says("./missing");
    scratch.shell("chmod -x steps");
    record(&scratch, "-- ./steps").exits(126);
    record(&scratch, "--vars some -- ./steps").exits(125);
    scratch
        .stepdiff(&["record", "-o", "t"])
        .exits(125)
        .says("--name");
}

#[test]
fn flags_narrow_the_selection() {
    let scratch = with("steps");
    record(&scratch, "--function squ* --vars none -- ./steps").success();
    assert_eq!(functions(&scratch), ["square"]);
    assert!(
        of_kind(&scratch, "statement")
            .iter()
            .all(|event| event["vars"] == json!({}) && event["depth"] == 1)
    );
    record(
        &scratch,
        "--file steps.c --function main --function sqare -- ./steps",
    )
    .success()
    .says("square");
    assert_eq!(functions(&scratch), ["main"]);
}

#[test]
fn overlapping_probe_points_fire_once_and_in_order() {
    let scratch = with("steps");
    let points =
        r#"--probe process.function("square").return --probe process("./steps").function("sq*").*"#;
    record(&scratch, &format!("--inputs off {points} -- ./steps 3")).success();
    let events: Vec<Value> = scratch
        .events("t")
        .iter()
        .map(|event| json!([event["kind"], event["vars"]]))
        .collect();
    let expected = [("0", "0"), ("1", "1"), ("2", "4")];
    let expected = expected.map(|(side, area)| {
        [
            json!(["call", {"side": side}]),
            json!(["return", {"return": area}]),
        ]
    });
    assert_eq!(events, expected.concat());
}

#[test]
fn a_hopeless_selection_runs_nothing() {
    let scratch = with("steps");
    scratch.shell("strip -o bare steps");
    for (line, remedy) in [
        ("-- ./bare", "-g"),
        ("--function sqare -- ./steps", "square"),
        ("--file step.c -- ./steps", "steps.c"),
        (r#"--probe process.function("sqare") -- ./steps"#, "square"),
        (
            r#"--probe process("./steps").function("sqare") -- sh -c ./steps"#,
            "square",
        ),
        ("--file getopt.c -- ./steps", "--lib"),
        (
            r#"--probe process("/no/such.so").function("f") -- ./steps"#,
            "libc.so.6",
        ),
        ("--probe process.begin -- ./steps", "script"),
        ("--probe process.function( -- ./steps", "--probe"),
        ("--function sqare --name ./steps", "square"),
    ] {
        assert_eq!(
            record(&scratch, line).exits(125).says(remedy).stdout,
            "",
            "{line}"
        );
        assert!(!scratch.path("t").exists(), "{line}");
    }
}

#[test]
fn behind_a_wrapper_the_verdict_comes_at_the_end() {
    let scratch = with("steps");
    record(&scratch, "--function square -- sh -c ./steps").success();
    assert_eq!(functions(&scratch), ["square"]);
    assert_eq!(
        record(&scratch, "--function sqare -- sh -c ./steps")
            .exits(125)
            .says("square")
            .stdout,
        "5\n"
    );
    record(&scratch, "--lib libnone -- ./steps")
        .success()
        .says("libc.so.6");
}

#[test]
fn a_library_is_traced_when_it_is_loaded() {
    let scratch = with("host");
    scratch.build("gcc -shared -fPIC", "record/plugin.c", "libplug.so.1.2");
    scratch.shell("ln -s libplug.so.1.2 libplug.so; strip host");
    let by_path = format!(
        r#"--probe process("{}").statement("*@*:*")"#,
        scratch.path("libplug.so").display()
    );
    let by_library = r#"--probe process("host").library("libplug*").statement("*@*:*")"#;
    for flags in ["--vars flat", "--file plugin.c", &by_path, by_library] {
        assert_eq!(
            record(&scratch, &format!("{flags} -- ./host ./libplug.so"))
                .success()
                .stdout,
            "42\n"
        );
        assert_eq!(
            values_at(&scratch, "plugin", "result", "doubled"),
            ["40"],
            "{flags}"
        );
    }
}

#[test]
fn getenv_is_an_input_even_without_debug_info() {
    let scratch = with("steps");
    let asked = |line: &str| {
        run(scratch
            .command(STEPDIFF, &["record", "-o", "t"])
            .args(line.split(' '))
            .env("STEPS_MOOD", "calm"))
        .success();
        let inputs = of_kind(&scratch, "input").into_iter();
        let ours = inputs.filter(|input| {
            input["call"] == "getenv" && input["name"].as_str().unwrap().starts_with("STEPS")
        });
        ours.map(|input| json!([input["name"], input["value"], input["at"]["line"]]))
            .collect::<Vec<_>>()
    };
    let lines = ["getenv", "secure"].map(|marker| marked_line("record/steps.c", marker));
    assert_eq!(
        asked("-- ./steps"),
        [
            json!(["STEPS_MOOD", "calm", lines[0]]),
            json!(["STEPS_ABSENT", null, lines[1]])
        ]
    );
    assert_eq!(functions(&scratch), ["main", "square"]);
    assert!(asked("--inputs off -- ./steps").is_empty());

    scratch.shell("strip steps");
    let unplaced = [
        json!(["STEPS_MOOD", "calm", null]),
        json!(["STEPS_ABSENT", null, null]),
    ];
    assert_eq!(asked("--allow-empty -- ./steps"), unplaced);
    assert_eq!(asked("--name steps -- sh -c ./steps"), unplaced);
}

#[test]
fn probing_getenv_itself_gives_both_events_and_inputs() {
    let scratch = with("steps");
    let point = r#"--probe process.library("libc.so*").function("getenv").*"#;
    record(&scratch, &format!("{point} -- ./steps")).success();
    let getenv = of_kind(&scratch, "input")
        .into_iter()
        .filter(|input| input["call"] == "getenv")
        .count();
    assert!(getenv >= 2);
    assert_eq!(
        [
            of_kind(&scratch, "call").len(),
            of_kind(&scratch, "return").len()
        ],
        [getenv; 2]
    );
}

#[test]
fn frames_follow_threads_forks_handlers_and_longjmp() {
    let scratch = with("family");
    record(&scratch, "-- ./family").success();
    let line = marked_line("record/family.c", "leaf");
    let events = of_kind(&scratch, "statement");
    let depths: Vec<String> = events
        .iter()
        .filter(|it| it["line"] == line)
        .map(|it| it["depth"].to_string())
        .collect();
    assert_eq!(depths, ["2", "3", "3", "5", "2"]);
    assert_eq!(values_at(&scratch, "family", "leaf", "depth"), depths);
    assert!(events.is_sorted_by_key(|event| event["time_ns"].as_u64()));
    let summary = scratch.summary("t");
    assert_eq!([&summary["processes"], &summary["threads"]], [2, 3]);
}

#[test]
fn at_its_size_limit_the_trace_stops_and_the_target_runs_on() {
    let scratch = with("noise");
    let alone = run(&mut scratch.command("./noise", &["20000000"])).stdout;
    assert_eq!(
        record(&scratch, "--max-size 32K -- ./noise 20000000")
            .exits(3)
            .says("--max-size")
            .stdout,
        alone
    );
    assert!(
        (16 << 10..=32 << 10).contains(&size(&scratch)),
        "{}",
        size(&scratch)
    );
    assert_eq!(scratch.summary("t")["complete"], false);
    let turns = values_at(&scratch, "noise", "turn", "turn");
    assert!(
        turns.len() > 500
            && turns
                .iter()
                .zip(0..)
                .all(|(turn, expected)| turn.parse() == Ok(expected))
    );
    assert_eq!(scratch.events("t").last().unwrap()["kind"], "gap");
}

#[test]
fn a_flight_recorder_keeps_the_end() {
    let scratch = with("noise");
    let ran = record(&scratch, "--last 32K -- ./noise 10000").exits(3);
    assert!(size(&scratch) <= 32 << 10);
    assert_eq!(
        values_at(&scratch, "noise", "print", "state"),
        [ran.stdout.trim()]
    );
    let turns = values_at(&scratch, "noise", "turn", "turn");
    assert!(
        turns.len() < 5000
            && turns
                .iter()
                .rev()
                .zip((0..10000).rev())
                .all(|(turn, expected)| turn.parse() == Ok(expected))
    );
    assert_eq!(scratch.events("t")[0]["kind"], "gap");
    assert!(scratch.summary("t")["lost"].as_u64().unwrap() > 10000);
}

#[test]
fn a_full_disk_loses_nothing_that_was_written() {
    require!(is_root(), "mounting a small file system needs root");
    let scratch = with("noise");
    let line = format!(
        "mount -t tmpfs -o size=512k none small; {STEPDIFF} record -o small/t -- ./noise 20000000; echo $?; cp small/t t"
    );
    scratch.shell("mkdir small");
    let ran = run(&mut scratch.command("unshare", &["--mount", "sh", "-c", &line]))
        .success()
        .says("No space left");
    assert_eq!(
        ran.stdout,
        run(&mut scratch.command("./noise", &["20000000"])).stdout + "125\n"
    );
    let summary = scratch.summary("t");
    assert!(
        summary["complete"] == false && summary["events"].as_u64().unwrap() > 1000,
        "{summary}"
    );
}

#[test]
fn a_trace_can_be_read_while_it_is_written_and_a_signal_finishes_it() {
    let scratch = with("steps");
    let mut command = scratch.command(
        STEPDIFF,
        &["record", "-o", "t", "--", "sh", "-c", "./steps; read line"],
    );
    let mut recording = Running::start(command.stdin(std::process::Stdio::piped()));
    wait_until("the last line is on disk", || {
        scratch.stepdiff(&["show", "t"]).stdout.contains("@end")
    });
    assert_eq!(scratch.summary("t")["complete"], false);
    let _keeps_the_shell_waiting = recording.child.stdin.take();
    recording.signal(Signal::SIGTERM);
    assert_eq!(recording.exit_status(), 143);
    assert_eq!(scratch.summary("t")["complete"], true);
}

#[test]
fn a_trace_never_replaces_a_program() {
    let scratch = with("steps");
    scratch
        .stepdiff(&["record", "-o", "steps", "--", "./steps"])
        .exits(125)
        .says("it is a program");
    assert_eq!(scratch.shell("./steps").stdout, "5\n");
}

#[test]
fn planted_links_are_not_followed() {
    let scratch = with("steps");
    let victim = scratch.write("victim", "precious");
    symlink(&victim, scratch.path("t")).unwrap();
    record(&scratch, "-- ./steps")
        .exits(125)
        .says("symbolic link");
    scratch.shell("rm t; ln victim t");
    record(&scratch, "-- ./steps").success();
    scratch.shell("mkdir real; ln -s real mine");
    scratch
        .stepdiff(&["record", "-o", "mine/t", "--", "./steps"])
        .success();
    assert_eq!(std::fs::read_to_string(victim).unwrap(), "precious");
}

#[test]
fn a_folder_link_of_another_user_is_not_followed() {
    require!(is_root(), "making another user's link needs root");
    let scratch = with("steps");
    let victim = scratch.write("victim", "precious");
    scratch.shell("ln -s . theirs; chown -h nobody theirs");
    scratch
        .stepdiff(&["record", "-o", "theirs/victim", "--", "./steps"])
        .exits(125)
        .says("another user");
    assert_eq!(std::fs::read_to_string(victim).unwrap(), "precious");
}

#[test]
fn a_run_that_reaches_no_selected_line_is_no_failure() {
    let scratch = with("steps");
    let ran = record(&scratch, "--function square -- ./steps 0 7").exits(7);
    assert_eq!(ran.stderr, "");
    assert!(of_kind(&scratch, "statement").is_empty());
}

#[test]
fn a_command_that_cannot_be_traced_is_a_failure_with_its_reason() {
    require!(is_root(), "running as another user needs root");
    let scratch = with("steps");
    scratch.shell("chmod 711 steps");
    let words = ["record", "-o", "t", "--", "./steps"];
    let ran = run(scratch.unprivileged().args(words)).exits(125);
    assert_eq!(
        ran.says("nothing could be traced")
            .says("may not read it")
            .stdout,
        "5\n"
    );

    let words = ["record", "-o", "t", "--allow-empty", "--", "./steps"];
    run(scratch.unprivileged().args(words))
        .success()
        .says("is not traced");
}

#[test]
fn mappings_do_not_fill_a_flight_recorder() {
    let scratch = Scratch::new();
    scratch.write(
        "maps.c",
        "#include <sys/mman.h>\nint main(void) { for (long pages = 1; pages < 4000; pages++) \
         munmap(mmap(0, pages << 12, 1, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), pages << 12); }",
    );
    scratch.shell("gcc -g maps.c -o maps");
    scratch
        .stepdiff(&[
            "record", "-o", "t", "--last", "16K", "--vars", "none", "--", "./maps",
        ])
        .success();
    assert!(scratch.path("t").metadata().unwrap().len() <= 16 << 10);
}
